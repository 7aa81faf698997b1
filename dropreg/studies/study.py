"""The result of `train` or `compare`, as text, JSON and a folder."""

import contextlib
import dataclasses
import itertools
import json
import os
import tempfile
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from dropreg.core.aliases import PathLike
from dropreg.data.dataset import Dataset
from dropreg.studies.predictor import MODEL_FILE, Predictor
from dropreg.studies.scores import RegressionScores, Scores
from dropreg.studies.sheets import write_csv
from dropreg.training.response import ClassWeight
from dropreg.training.setting import SOLVE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# What only some studies write, and so would be left over from an earlier one.
_OPTIONAL = "comparison.png", "confusion.png", "roc.png", "fit.png", "weights.png", "weights.csv"


class Ranked(NamedTuple):
    """One candidate's plain cross-validation.

    Attributes:
        selection_loss: What the ranking goes by.
        picked: In how many outer folds the inner loop chose it.
        within_noise: Whether its score cannot be told from the first candidate's.
    """

    name: str
    scores: Scores | RegressionScores
    selection_loss: float
    picked: int
    within_noise: bool


def check_folder(folder: PathLike, overwrite: bool) -> None:
    path = Path(folder)
    if path.exists() and not path.is_dir():
        raise FileExistsError(f"{path} is a file, not a folder")
    # Hidden entries, such as a killed run leaves, are never written over.
    if any(path.glob("[!.]*")) and not overwrite:
        raise FileExistsError(f"{path} is not empty; name another folder, or pass --overwrite")
    if not os.access(
        next(each for each in (path, *path.absolute().parents) if each.exists()), os.W_OK
    ):
        raise PermissionError(f"{path} cannot be written to")


def new_folder(stem: str) -> Path:
    """Makes the first of stem-1, stem-2, ... that does not exist, even beside other processes."""
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (path := Path(f"{stem}-{number}")).mkdir()
            break
    return path


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Study:
    """Held-out scores, and a model of all the data.

    Attributes:
        data: The data set.
        model: The chosen candidate, fitted to all rows.
        chosen: Its name.
        logits: Each row's held-out logits by class, or its prediction, (n, 1). After `compare`,
            they come from the nested procedure.
        scores: Their scores.
        histories: The chosen candidate's learning curves in each fold.
        fold: The one in which each row was held out.
        weights: For a linear model, a table of its features, the weightiest first.
        notes: On wild cells and targets.
        ranking: After `compare`, every candidate that did not diverge, best first.
        nested: Whether the regulariser was chosen, in each fold by the other folds alone.
    """

    data: Dataset
    model: Predictor
    chosen: str
    logits: np.ndarray
    scores: Scores | RegressionScores
    histories: list[dict[str, np.ndarray]]
    seed: int
    fold: np.ndarray
    weights: pd.DataFrame | None
    notes: list[str]
    class_weight: ClassWeight
    ranking: list[Ranked] = dataclasses.field(default_factory=list)
    diverged: list[str] = dataclasses.field(default_factory=list)
    nested: bool = False

    @property
    def confusion(self) -> np.ndarray:
        """Counts by true class (rows) and predicted class (columns)."""
        counts = np.zeros((len(self.data.classes),) * 2, int)
        np.add.at(counts, (self.data.y, self.logits.argmax(1)), 1)
        return counts

    @property
    def chance(self) -> float:
        """The accuracy of always naming the largest class."""
        return float(np.bincount(self.data.y).max() / len(self.data.y))

    @property
    def out_of_fold(self) -> pd.DataFrame:
        """Each row's held-out prediction, beside the truth."""
        scoring, ids = self.model.scoring, self.data.ids
        ids = np.arange(1, len(self.fold) + 1) if ids is None else ids
        known = {"id": ids, "fold": self.fold + 1, "true": scoring.spell(self.data.y)}
        return pd.DataFrame(known | scoring.columns(self.logits))

    def to_dict(self) -> dict[str, Any]:
        data, fitted = self.data, self.model.fitted
        ranking = [each._asdict() | each.scores._asdict() for each in self.ranking]
        by_class = {}
        if data.classes:
            by_class = {
                "chance": self.chance,
                "confusion": self.confusion.tolist(),
                "class_weight": self.class_weight,
            }
        return {
            "source": data.source,
            "target": data.target,
            "samples": len(data.x),
            "features": data.x.shape[1],
            "classes": data.classes,
            "groups": None if data.groups is None else len(set(data.groups)),
            "notes": data.notes + self.notes,
            "model": type(fitted.model).__name__,
            "regularizer": self.chosen,
            "options": fitted.options,
            "folds": len(self.histories),
            "seed": self.seed,
            "nested": self.nested,
            **self.scores._asdict(),
            **by_class,
            "ranking": [{k: v for k, v in each.items() if k != "scores"} for each in ranking],
            "diverged": self.diverged,
        }

    def __repr__(self) -> str:
        model, folds = type(self.model.fitted.model).__name__, len(self.histories)
        title = f"{model} with {self.chosen}, by {folds}-fold cross-validation:"
        if self.nested:
            title = (
                f"{model}, choosing its L2 ({self.chosen}) by nested {folds}-fold cross-validation:"
            )
        if self.ranking:
            title = (
                f"Choosing {model}'s regulariser this way, by nested {folds}-fold cross-validation:"
            )
        if self.data.groups is not None:
            title = f"{title[:-1]} over {len(set(self.data.groups))} groups:"
        return "\n\n".join([*self._ranking_text(), f"{title}\n{self.scores}\n{self._verdict()}"])

    @property
    def _beats_chance(self) -> bool:
        return (self.scores[1] or (0,))[0] > (self.chance if self.data.classes else 0)

    def _verdict(self) -> str:
        verdict = "always predicting the mean scores 0"
        if self.data.classes:
            verdict = f"always naming the largest class scores {self.chance:.1%}"
        if not self._beats_chance:
            verdict += ", and the model is not clearly better"
        if self.model.positive is None:
            return verdict
        counts = self.confusion
        rare = np.argmin(counts.sum(1))
        if (
            2 * counts[rare, rare] < counts[rare].sum() < len(self.fold) / 3
            and not self.class_weight
        ):
            verdict += (
                f"\nit finds only {counts[rare, rare]} of the {counts[rare].sum()} rows of "
                f"{self.data.classes[rare]!r}; --class-weight balanced trades accuracy for more"
            )
        return verdict

    def _ranking_text(self) -> list[str]:
        if not self.ranking:
            return []
        width = max(len(each.name) for each in self.ranking) + 2
        rows = [
            each.scores.summary(each.selection_loss) | {"picked": str(each.picked)}
            for each in self.ranking
        ]
        lines = [f"{'regulariser':<{width + 2}}" + "".join(f"{name:>10}" for name in rows[0])]
        lines += [
            f"{'=' if each.within_noise else ' '} {each.name:<{width}}"
            + "".join(f"{cell:>10}" for cell in row.values())
            for each, row in zip(self.ranking, rows, strict=True)
        ]
        lines += [f"  {name:<{width}}  diverged" for name in self.diverged]
        alike = sum(each.within_noise for each in self.ranking[1:])
        summary = (
            f"Chosen: {self.chosen}. {alike} of the other {len(self.ranking) - 1} (=) are within "
            f"noise of it in {next(iter(rows[0]))}.\n"
            "The table's top score is optimistic; report the nested one."
        )
        return ["\n".join(lines), summary]

    def _pictures(self) -> "dict[str, Figure]":
        from dropreg.studies import pictures  # matplotlib is slow to import

        data, title = self.data, self.chosen.removesuffix(", recalibrated")
        unit = "step of the solver" if self.model.fitted.options["optimizer"] == SOLVE else "epoch"
        drawn = {"learning-curves.png": pictures.learning_curves(self.histories, title, unit)}
        if data.classes:
            drawn["confusion.png"] = pictures.confusion_matrix(self.confusion, data.classes)
        else:
            drawn["fit.png"] = pictures.predicted_against_true(
                data.y, self.logits[:, 0], data.target
            )
        if isinstance(self.scores, Scores) and (positive := self.model.positive) is not None:
            margins = self.logits[:, positive] - self.logits[:, 1 - positive]
            drawn["roc.png"] = pictures.roc(data.y == positive, margins, self.scores)
        if self.weights is not None:
            sides = data.classes[:: 1 if self.model.positive else -1]
            drawn["weights.png"] = pictures.weights(
                self.weights, sides, data.target, len(self.histories), self._beats_chance
            )
        if self.ranking:
            rows = [(each.name, each.scores, each.within_noise) for each in self.ranking]
            drawn["comparison.png"] = pictures.comparison(rows, self.scores)
        return drawn

    def save(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """Writes the model, results, tables and pictures. A folder in use needs `overwrite`."""
        check_folder(folder, overwrite)
        Path(folder).mkdir(parents=True, exist_ok=True)
        # Earlier results are replaced only once all the new ones exist.
        with tempfile.TemporaryDirectory(dir=folder, prefix=".") as name:
            staging = Path(name)
            self.model.save(staging / MODEL_FILE)
            (staging / "results.json").write_text(json.dumps(self.to_dict(), indent=2))
            write_csv(self.out_of_fold, staging / "out-of-fold.csv")
            if self.weights is not None:
                write_csv(self.weights, staging / "weights.csv")
            # A user's names may hold characters that the font lacks.
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                for picture, figure in self._pictures().items():
                    figure.savefig(staging / picture)
            if Path(folder, MODEL_FILE).exists():
                for stale in set(_OPTIONAL) - {file.name for file in staging.iterdir()}:
                    Path(folder, stale).unlink(missing_ok=True)
            for file in staging.iterdir():
                file.replace(Path(folder, file.name))
