"""The pictures of a study. Names are the user's text, and are never taken for formulas."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from dropreg.studies.scores import RegressionScores, Scores


def _figure(width: float, height: float) -> Figure:
    return Figure((width, height), dpi=110, layout="constrained")


def _short(name: str, most: int = 24) -> str:
    return name if len(name) <= most else name[: most - 1] + "…"


def learning_curves(histories: list[dict[str, np.ndarray]], title: str, unit: str) -> Figure:
    """A fold that stops early keeps its last value."""
    steps = max(len(history["loss"]) for history in histories)
    metrics = {"loss": "loss on the standardised target"}
    if "accuracy" in histories[0]:
        metrics = {"loss": "log loss, without penalties", "accuracy": "accuracy"}
    figure = _figure(3 + 3 * len(metrics), 3.6)
    for axis, metric in zip(
        figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True
    ):
        for prefix, label in (("", "training"), ("validation_", "held out")):
            curves = np.array(
                [each[prefix + metric].take(range(steps), mode="clip") for each in histories]
            )
            epochs = np.arange(1, steps + 1)
            axis.plot(epochs, curves.mean(0), label=label)
            axis.fill_between(epochs, curves.min(0), curves.max(0), alpha=0.2)
        axis.set(xlabel=unit, ylabel=metrics[metric])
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
    names = list(map(_short, classes))
    axis.set_xticks(
        range(len(names)), names, rotation=90 if len(names) > 3 else 0, parse_math=False
    )
    axis.set_yticks(range(len(names)), names, parse_math=False)
    for row, column in np.argwhere(counts).tolist() if len(classes) <= 60 else ():
        colour = "white" if shares[row, column] > 0.5 else "black"
        size = 11 if len(classes) < 12 else 7
        axis.text(
            column, row, counts[row, column], ha="center", va="center", color=colour, size=size
        )
    axis.set(xlabel="predicted", ylabel="true", title="Held-out predictions")
    return figure


def roc(positive: np.ndarray, margins: np.ndarray, scores: Scores) -> Figure:
    from sklearn.metrics import roc_curve

    figure = _figure(4.8, 4.8)
    axis = figure.subplots()
    axis.plot([0, 1], [0, 1], color="0.7", linestyle=":")
    axis.plot(*roc_curve(positive, margins)[:2], label=f"AUC {scores.auc:.3f}")
    called = margins > 0
    axis.plot(called[~positive].mean(), called[positive].mean(), "ko", label="the likelier class")
    axis.set(xlabel="1 − specificity", ylabel="sensitivity", aspect="equal")
    axis.set_title(f"Finding {_short(str(scores.positive))!r} in held-out rows", parse_math=False)
    axis.legend(frameon=False, loc="lower right")
    return figure


def predicted_against_true(y: np.ndarray, predicted: np.ndarray, target: str) -> Figure:
    figure = _figure(4.8, 4.8)
    axis = figure.subplots()
    axis.axline((y[0], y[0]), slope=1, color="0.7", linestyle=":")
    axis.plot(y, predicted, ".", alpha=min(max(20 / len(y) ** 0.5, 0.05), 0.8))
    axis.set(xlabel="true", ylabel="predicted")
    axis.set_aspect("equal", "datalim")
    axis.set_title(f"Held-out predictions of {_short(target)!r}", parse_math=False)
    return figure


def weights(
    table: pd.DataFrame, classes: list[str], target: str, folds: int, beats_chance: bool
) -> Figure:
    """Of two `classes`, the positive one comes last."""
    top = table.head(20)
    names = [_short(name, 32) for name in top["feature"]]
    effect = f"change in {_short(target)!r}"
    sides = [f"{verb} {_short(target)!r}" for verb in ("lowers", "raises")]
    if "class" in top:
        names = [f"{name} → {_short(each)}" for name, each in zip(names, top["class"], strict=True)]
        effect = "change in the class's logit"
        sides = ["counts against the class", "favours the class"]
    elif classes:
        effect = f"change in the log-odds of {_short(classes[1])!r}"
        sides = [f"favours {_short(target)} = {_short(each)}" for each in classes]
    figure = _figure(8.5, 2.1 + 0.26 * len(top))
    bars, shares = figure.subplots(1, 2, sharey=True, width_ratios=[4, 1])
    places = np.arange(len(top))
    bars.barh(places, top["weight"], color=np.where(top["weight"] > 0, "tab:blue", "tab:orange"))
    bars.axvline(0, color="black", linewidth=0.8)
    bars.set_yticks(places, names, parse_math=False)
    bars.invert_yaxis()
    bars.set_xlabel(f"{effect} per standard deviation", parse_math=False)
    shares.barh(places, top["chosen"] * folds, color="0.55")
    shares.set(
        xlim=(0, folds), xticks=range(0, folds + 1, -(-folds // 5)), xlabel="folds that chose it"
    )
    title = f"The {len(top)} largest of {len(table):,} weights" if len(table) > 20 else "Weights"
    doubt = "" if beats_chance else ", which may be noise: the model does not clearly beat chance"
    figure.suptitle(title + doubt)
    keys = [Patch(color="tab:orange"), Patch(color="tab:blue")]
    labels = [f"a higher value {side}" for side in sides]
    for text in figure.legend(keys, labels, loc="outside lower center").get_texts():
        text.set_parse_math(False)
    return figure


def comparison(
    rows: list[tuple[str, Scores | RegressionScores, bool]], nested: Scores | RegressionScores
) -> Figure:
    """Rows are a name, its scores, and whether it is within noise of the first."""
    (metric, headline), *_ = nested.summary(0).items()
    figure = _figure(7.5, 1.9 + 0.27 * len(rows))
    axis = figure.subplots()
    for alike, colour, label in (
        (True, "tab:blue", "within noise of the first"),
        (False, "0.55", "different"),
    ):
        places = [index for index, row in enumerate(rows) if row[2] == alike]
        if places:
            ends = np.array([rows[index][1][1] for index in places]).T
            axis.hlines(places, *ends, color=colour)
            axis.plot(
                [rows[index][1][0] or 0 for index in places],
                places,
                "o",
                color=colour,
                label=label,
            )
    axis.axvline(nested[0] or 0, color="black", linestyle="--", label=f"nested: {headline}")
    axis.set_yticks(range(len(rows)), [row[0] for row in rows])
    axis.invert_yaxis()
    if isinstance(nested, Scores):
        axis.xaxis.set_major_formatter(PercentFormatter(1))
    axis.set(xlabel=f"held-out {metric} with its 95% interval", title="Regularisers, best first")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure
