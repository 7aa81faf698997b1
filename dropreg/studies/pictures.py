"""Learning curves, a confusion matrix and a comparison of regularisers."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from dropreg.studies.scores import Scores


def _figure(width: float, height: float) -> Figure:
    return Figure((width, height), dpi=110, layout="constrained")


def learning_curves(histories: list[dict[str, np.ndarray]], title: str) -> Figure:
    figure = _figure(9, 3.6)
    for axis, metric in zip(figure.subplots(1, 2), ("loss", "accuracy"), strict=True):
        for prefix, label in (("", "training"), ("validation_", "held out")):
            curves = np.array([history[prefix + metric] for history in histories])
            epochs = np.arange(1, curves.shape[1] + 1)
            axis.plot(epochs, curves.mean(0), label=label)
            axis.fill_between(epochs, curves.min(0), curves.max(0), alpha=0.2)
        axis.set(xlabel="epoch", ylabel=metric.replace("loss", "log loss, without penalties"))
        axis.legend(frameon=False)
    figure.suptitle(f"{title}: mean and range over {len(histories)} folds")
    return figure


def confusion_matrix(counts: np.ndarray, classes: list[str]) -> Figure:
    side = min(3.5 + 0.22 * len(classes), 18)
    figure = _figure(side + 0.8, side)
    axis = figure.subplots()
    shares = counts / counts.sum(1, keepdims=True)
    image = axis.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(image, label="share of the true class", shrink=0.7)
    # Class names are the user's text, not formulas.
    names = [name if len(name) <= 24 else name[:23] + "…" for name in classes]
    axis.set_xticks(
        range(len(names)), names, rotation=90 if len(names) > 3 else 0, parse_math=False
    )
    axis.set_yticks(range(len(names)), names, parse_math=False)
    for row, column in np.argwhere(counts) if len(classes) <= 60 else ():
        colour = "white" if shares[row, column] > 0.5 else "black"
        size = 11 if len(classes) < 12 else 7
        axis.text(
            column, row, counts[row, column], ha="center", va="center", color=colour, size=size
        )
    axis.set(xlabel="predicted", ylabel="true", title="Held-out predictions")
    return figure


def comparison(rows: list[tuple[str, Scores, bool]], nested: Scores) -> Figure:
    """Rows are a name, its scores, and whether it is within noise of the first."""
    figure = _figure(7.5, 1.9 + 0.27 * len(rows))
    axis = figure.subplots()
    for alike, colour, label in (
        (True, "tab:blue", "within noise of the first"),
        (False, "0.55", "different"),
    ):
        places = [index for index, row in enumerate(rows) if row[2] == alike]
        if places:
            ends = np.array([rows[index][1].accuracy_interval for index in places]).T
            axis.hlines(places, *ends, color=colour)
            axis.plot(
                [rows[index][1].accuracy for index in places],
                places,
                "o",
                color=colour,
                label=label,
            )
    axis.axvline(
        nested.accuracy, color="black", linestyle="--", label=f"nested: {nested.accuracy:.1%}"
    )
    axis.set_yticks(range(len(rows)), [row[0] for row in rows])
    axis.invert_yaxis()
    axis.xaxis.set_major_formatter(PercentFormatter(1))
    axis.set(xlabel="held-out accuracy with its 95% interval", title="Regularisers, best first")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure
