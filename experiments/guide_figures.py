"""Draws the pictures in docs/guide, each from the variables that its page's own examples leave."""

import contextlib
import doctest
import io
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

import dropreg
from dropreg import penalty

GUIDE = Path(__file__).parents[1] / "docs/guide"
FIGURES = GUIDE / "figures"
# The pages use this flag of pytest's.
doctest.register_optionflag("NUMBER")


def variables_of(page: Path) -> dict[str, Any]:
    names: dict[str, Any] = {}
    with contextlib.redirect_stdout(io.StringIO()):
        for example in doctest.DocTestParser().get_examples(page.read_text(encoding="utf-8")):
            exec(example.source, names)
    return names


@contextlib.contextmanager
def drawing(name: str, **labels: Any) -> Any:
    figure = Figure((7, 3.6), dpi=110, layout="constrained")
    axes: Axes = figure.subplots()
    yield axes
    axes.set(**labels)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(FIGURES / f"{name}.png")


def parts(model: Any, x: Any, y: Any, **_: Any) -> None:
    keeps = np.linspace(0.99, 0.2, 30)
    gaps = [dropreg.l2_gap(model, x, y, keep=keep) for keep in keeps]
    title = "Logistic regression on the breast cancer data"
    labels = {"xlabel": "keep (dropout grows to the right)", "ylabel": "share of the penalty"}
    with drawing("parts", title=title, xlim=(1, 0.2), **labels) as axes:
        for level in 0, 1:
            axes.axhline(level, color="0.8", linewidth=0.8)
        for field, label in ("l2", "L2"), ("anisotropy",) * 2, ("nonlinearity",) * 2:
            axes.plot(keeps, [getattr(gap, field) / gap.penalty for gap in gaps], label=label)
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def layers(table: dropreg.Breakdown, **_: Any) -> None:
    table.figure().savefig(FIGURES / "layers.png")


def routes(train: Any, shares: Any, **_: Any) -> None:
    epochs = 1, 2, 5, 10, 20, 50, 100, 200
    models = list(map(train, epochs))
    labels = {"xlabel": "epochs of training", "ylabel": "approximation / true penalty"}
    title = "A network of 64 and 64 units on the digits"
    with drawing("routes", title=title, xscale="log", yscale="log", **labels) as axes:
        axes.axhline(1, color="0.8", linewidth=0.8)
        for keep, style in (0.95, "o-"), (0.8, ".--"):
            curves = np.transpose([shares(model, keep) for model in models])
            for curve, name, colour in zip(curves, ("taylor", "gaussian"), "10", strict=True):
                axes.plot(epochs, curve, style, color=f"C{colour}", label=f"{name}, keep {keep}")


def conjecture(**_: Any) -> None:
    weights, one = np.linspace(0, 8, 81), np.ones((1, 1))
    heads = [dropreg.Head(weight * one, None, "sigmoid", "cross_entropy") for weight in weights]
    left, right = (
        np.array([route(head, one, one, keep=0.5) for head in heads])
        for route in (penalty.exact, penalty.taylor)
    )
    title = "One input of 1, at keep 0.5"
    with drawing("conjecture", title=title, xlabel="weight", ylabel="added to the loss") as axes:
        axes.plot(weights, left, label="penalty")
        axes.plot(weights, right, label="second-order term")
        axes.fill_between(
            weights, left, right, left > right, color="C3", alpha=0.15, label="the claim fails"
        )


def comparison(study: dropreg.Study, **_: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        study.save(folder)
        for name in "comparison.png", "weights.png":
            shutil.copy(Path(folder, name), FIGURES)


if __name__ == "__main__":
    FIGURES.mkdir(exist_ok=True)
    pages = sorted(GUIDE.glob("*.md"))
    for page, draw in zip(pages, (parts, layers, routes, conjecture, comparison), strict=True):
        if page.name[0] in sys.argv[1:] or not sys.argv[1:]:
            draw(**variables_of(page))
