"""What the experiments share: arguments, the baseline, and Markdown tables."""

import argparse
from collections.abc import Iterable, Sequence

import numpy as np
from sklearn import impute, linear_model, model_selection, pipeline, preprocessing
from sklearn.base import BaseEstimator

import dropreg


def parser(description: str | None, epochs: int) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--target", help="the column of classes")
    options.add_argument("--labels", help="a second file that holds it")
    options.add_argument("--epochs", type=int, default=epochs)
    options.add_argument("--folds", type=int, default=5)
    options.add_argument("--seed", type=int, default=0)
    return options


def standardize(data: dropreg.Dataset) -> dropreg.Standardize:
    return dropreg.Standardize(missing=data.missing)


def describe(data: dropreg.Dataset, papers_own: bool) -> str:
    origin = (
        "the size of the paper's data" if papers_own else "**a stand-in, not the paper's data**"
    )
    shape = f"{len(data.x):,} × {data.x.shape[1]:,}, {len(data.classes)} classes"
    return f"Data: `{data.source}`, {shape}; {origin}."


def spread(values: Iterable[float], factor: float = 100) -> str:
    """The mean and standard deviation, as percentages by default."""
    array = factor * np.array(list(values))
    digits = 1 if factor == 100 else 3
    if np.isnan(array).any():
        return "diverged"
    return f"{array.mean():.{digits}f} ± {array.std(ddof=1):.{digits}f}"


def baseline(data: dropreg.Dataset, fold: np.ndarray, model: BaseEstimator | None = None) -> str:
    """A scikit-learn model's accuracy on the same folds; logistic regression by default."""
    steps = pipeline.make_pipeline(
        impute.SimpleImputer(missing_values=data.missing),
        preprocessing.StandardScaler(),
        linear_model.LogisticRegression(max_iter=1000) if model is None else model,
    )
    folds = model_selection.PredefinedSplit(fold)
    return spread(model_selection.cross_val_score(steps, data.x.astype("f"), data.y, cv=folds))


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n## {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
