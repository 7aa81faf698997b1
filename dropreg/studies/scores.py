"""How good predictions are, and how sure we can be of that.

This is all that differs between a target of classes and a numeric one.
"""

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy  # its stats, which `predict` does not need, load on first use
from scipy import special

from dropreg.data.cells import some
from dropreg.data.table import NameIndex
from dropreg.training.response import ClassWeight, row_weights

_NEGATIVE = re.compile(
    r"0|n|no|not?\b.*|non.*|false|neg(ative)?|-|controls?|ctr?l|normal|healthy|well|benign|absent"
    r"|unaffected|alive",
    re.IGNORECASE,
)
_TEMPERATURES = np.geomspace(0.25, 8, 16).tolist()


class Scores(NamedTuple):
    """Of predicted classes. With two, the last three fields say how the positive one fares."""

    accuracy: float
    accuracy_interval: tuple[float, float]
    balanced_accuracy: float
    auc: float | None
    log_loss: float
    positive: str | None = None
    sensitivity: float | None = None
    specificity: float | None = None

    def summary(self, selection_loss: float) -> dict[str, str]:
        """A row of the ranking. The first column is the headline."""
        return {
            "accuracy": f"{self.accuracy:.1%}",
            "log loss": f"{self.log_loss:.3f}",
            "Brier": f"{selection_loss:.4f}",
        }

    def __str__(self) -> str:
        low, high = self.accuracy_interval
        area = "" if self.auc is None else f"AUC {self.auc:.3f}, "
        text = (
            f"accuracy {self.accuracy:.1%} (95% interval {low:.1%} to {high:.1%})\n"
            f"balanced accuracy {self.balanced_accuracy:.1%}, {area}log loss {self.log_loss:.3f}"
        )
        rates = {"sensitivity": self.sensitivity, "specificity": self.specificity}
        found = ", ".join(f"{name} {rate:.1%}" for name, rate in rates.items() if rate is not None)
        return f"{text}\n{found}, with {self.positive!r} as positive" if found else text


class RegressionScores(NamedTuple):
    """Of predicted numbers. `r2` is None if the true ones do not vary."""

    r2: float | None
    r2_interval: tuple[float, float] | None
    rmse: float
    mae: float

    def summary(self, selection_loss: float) -> dict[str, str]:
        return {"R²": f"{self.r2:.3f}", "RMSE": f"{self.rmse:.4g}"}

    def __str__(self) -> str:
        errors = f"RMSE {self.rmse:.4g}, mean absolute error {self.mae:.4g}"
        if self.r2 is None:
            return errors
        ends = (
            " (95% interval {:.3f} to {:.3f})".format(*self.r2_interval) if self.r2_interval else ""
        )
        return f"R² {self.r2:.3f}{ends}\n{errors}"


def class_logits(logits: np.ndarray) -> np.ndarray:
    """A logit for each class, (n, classes), from a model that may have a single output."""
    logits = np.asarray(logits, float)
    return np.hstack([0 * logits, logits]) if logits.shape[1] == 1 else logits


def log_loss(logits: np.ndarray, y: np.ndarray) -> float:
    return float(-special.log_softmax(logits, 1)[np.arange(len(y)), y].mean())


def _by_group(values: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Sums that are independent, as the rows of one person are not."""
    return (
        values if groups is None else np.bincount(np.unique(groups, return_inverse=True)[1], values)
    )


def _wilson(hits: np.ndarray, groups: np.ndarray | None) -> tuple[float, float]:
    """Over as many independent rows as would give the variance that the groups show."""
    p, count, z = hits.mean(), float(len(hits)), special.ndtri(0.975)
    if groups is not None:
        sums = _by_group(hits - p, groups)
        variance = (sums**2).sum() / count**2
        count = min(p * (1 - p) / variance, count) if variance else len(sums)
    middle, half = p + z * z / (2 * count), z * np.sqrt(p * (1 - p) / count + (z / count / 2) ** 2)
    low, high = np.clip(np.array([middle - half, middle + half]) / (1 + z * z / count), 0, 1)
    return float(low), float(high)


def _area(is_class: np.ndarray, score: np.ndarray) -> float:
    """The chance that a row of the class outranks another row, with ties as half."""
    others = np.sort(score[~is_class])
    below = sum(np.searchsorted(others, score[is_class], side) for side in ("left", "right"))
    return float(np.mean(below) / (2 * len(others)))


def usual_positive(classes: list[str], y: np.ndarray | None) -> int | None:
    """Of two classes: the larger number, the one that is not called a control, or the rarer."""
    if len(classes) != 2:
        return None
    negative = [bool(_NEGATIVE.fullmatch(name)) for name in classes]
    if sum(negative) == 1:
        return negative.index(False)
    numbered = all(name.lstrip("+-").isdecimal() for name in classes)
    return 1 if numbered or y is None else int(np.mean(y) <= 0.5)


def class_index(classes: Collection[object], name: object) -> int:
    found = NameIndex(list(map(str, classes))).find(str(name))
    if len(found) != 1:
        raise ValueError(f"unknown class {str(name)!r}; the classes are {some(classes)}")
    return found[0]


def class_weights(
    classes: Collection[object], given: str | Mapping[Any, float] | None
) -> ClassWeight:
    if given is None or given == "balanced":
        return given
    if not isinstance(given, Mapping) or not all(0 < each < np.inf for each in given.values()):
        raise ValueError(
            f"class_weight is 'balanced' or maps classes to positive numbers: {given!r}"
        )
    weights = {class_index(classes, name): float(weight) for name, weight in given.items()}
    return tuple(weights.get(index, 1.0) for index in range(len(classes)))


@dataclasses.dataclass(frozen=True)
class Classes:
    """Outputs are logits, (n, classes), and y holds indices."""

    names: list[str]
    positive: int | None = None
    class_weight: ClassWeight = None

    def outputs(self, logits: np.ndarray) -> np.ndarray:
        return class_logits(logits)

    def columns(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        """A table of the predictions."""
        p = special.softmax(outputs, 1)
        chances = {f"P({name})": p[:, index] for index, name in enumerate(self.names)}
        return {"class": self.spell(outputs.argmax(1)), **chances}

    def spell(self, y: np.ndarray) -> np.ndarray:
        return np.array(self.names, object)[y]

    def score(self, outputs: np.ndarray, y: np.ndarray, groups: np.ndarray | None = None) -> Scores:
        y = y.astype(int)
        hits, log_p = outputs.argmax(1) == y, special.log_softmax(outputs, 1)
        # Of two classes, the difference of logits still ranks rows whose probability rounds to 1.
        ranks = outputs - outputs[:, ::-1] if len(self.names) == 2 else log_p
        found = {int(label): float(hits[y == label].mean()) for label in np.unique(y)}
        areas = [_area(y == label, ranks[:, label]) for label in found if len(found) > 1]
        scores = Scores(
            float(hits.mean()),
            _wilson(hits, groups),
            float(np.mean([*found.values()])),
            float(np.mean(areas)) if areas else None,
            log_loss(outputs, y),
        )
        if self.positive is None:
            return scores
        return scores._replace(
            positive=self.names[self.positive],
            sensitivity=found.get(self.positive),
            specificity=found.get(1 - self.positive),
        )

    def selection_loss(self, outputs: np.ndarray, y: np.ndarray) -> float:
        """The Brier score at the best temperature.

        It is steadier than accuracy, and unlike the log loss it neither favours weak regularisers
        for their confidence nor hangs on a few outliers.
        """
        if not np.isfinite(outputs).all():
            return np.inf
        targets, weights = np.eye(outputs.shape[1])[:, y], row_weights(self.class_weight, y)
        # NumPy is far quicker with the rows last.
        below = np.ascontiguousarray(outputs.T) - outputs.max(1)

        def brier(factor: float) -> float:
            odds = np.exp(factor * below)
            return float(((odds / odds.sum(0) - targets) ** 2).sum(0) @ weights / len(y))

        return min(map(brier, _TEMPERATURES))

    def chance_of_gap(
        self, first: np.ndarray, second: np.ndarray, y: np.ndarray, groups: np.ndarray | None
    ) -> float:
        """Of so different an accuracy by luck, by a sign test. Over rows, that is McNemar's."""
        gaps = _by_group(1.0 * (first.argmax(1) == y) - (second.argmax(1) == y), groups)
        differing = np.count_nonzero(gaps)
        return scipy.stats.binomtest(int((gaps > 0).sum()), differing).pvalue if differing else 1.0


@dataclasses.dataclass(frozen=True)
class Numbers:
    """Outputs are predictions, (n, 1). With `counts`, the model's logits are their logarithms."""

    counts: bool = False

    def outputs(self, logits: np.ndarray) -> np.ndarray:
        logits = np.asarray(logits, float)
        return np.exp(logits) if self.counts else logits

    def columns(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        return {"prediction": outputs[:, 0]}

    def spell(self, y: np.ndarray) -> np.ndarray:
        return y

    def score(
        self, outputs: np.ndarray, y: np.ndarray, groups: np.ndarray | None = None
    ) -> RegressionScores:
        errors, spread = (outputs[:, 0] - y) ** 2, (y - y.mean()) ** 2
        scores = RegressionScores(
            None, None, float(errors.mean() ** 0.5), float(np.sqrt(errors).mean())
        )
        if not np.ptp(y):
            return scores
        ratio, interval = errors.sum() / spread.sum(), None
        # The delta method, on the logarithm of the ratio.
        sums = _by_group(errors / (errors.sum() or 1) - spread / spread.sum(), groups)
        if (count := len(sums)) > 2:
            half = special.stdtrit(count - 1, 0.975) * np.sqrt(
                (sums**2).sum() * count / (count - 1)
            )
            interval = float(1 - ratio * np.exp(half)), float(1 - ratio * np.exp(-half))
        return scores._replace(r2=float(1 - ratio), r2_interval=interval)

    def selection_loss(self, outputs: np.ndarray, y: np.ndarray) -> float:
        return float(np.mean((outputs[:, 0] - y) ** 2)) if np.isfinite(outputs).all() else np.inf

    def chance_of_gap(
        self, first: np.ndarray, second: np.ndarray, y: np.ndarray, groups: np.ndarray | None
    ) -> float:
        """Of so different a squared error by luck, by a paired t-test."""
        gaps = _by_group((first[:, 0] - y) ** 2 - (second[:, 0] - y) ** 2, groups)
        return scipy.stats.ttest_1samp(gaps, 0).pvalue if gaps.any() else 1.0


Scoring = Classes | Numbers
