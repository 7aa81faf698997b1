"""Claims about linear heads under squared loss."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import numpy as np

from dropreg import penalty
from dropreg.claims.instances import Instance, Instances
from dropreg.claims.verdicts import Claim, Comparison
from dropreg.claims.witnesses import true_penalty
from dropreg.core.head import Head
from dropreg.penalty.gaps import l2_gap

_LINEAR = [("identity", "squared")]


def _closed_form(supply: Instances) -> Iterator[Comparison]:
    for each in supply.all(_LINEAR, full_width=True):
        truth, stderr = true_penalty(each, supply.num_samples)
        formula = penalty.exact(each.head, each.x, each.y, keep=each.keep)
        yield Comparison(each, truth, "=", float(formula), stderr)


def _rescaled(supply: Instances, spread: Callable[[np.ndarray], np.ndarray]) -> Iterator[Instance]:
    """The same predictions from inputs that all have the same `spread`."""
    for each in supply.all(_LINEAR, full_width=True):
        scale = spread(each.x)
        yield each.with_arrays(each.x / scale, each.head.kernel * scale[:, None])


def _against_l2(instances: Iterable[Instance], num_samples: int) -> Iterator[Comparison]:
    for each in instances:
        truth, stderr = true_penalty(each, num_samples)
        l2 = l2_gap(each.head, each.x, each.y, keep=each.keep).l2
        yield Comparison(each, truth, "=", float(l2), stderr)


def _equal_second_moments(supply: Instances) -> Iterator[Comparison]:
    return _against_l2(_rescaled(supply, lambda x: np.sqrt((x**2).mean(0))), supply.num_samples)


def _equal_variances(supply: Instances) -> Iterator[Comparison]:
    head = Head(np.array([[1.0], [0.0]]), np.zeros(1))
    minimal = Instance("minimal", head, np.array([[1.0, 2.0], [-1.0, 0.0]]), np.zeros((2, 1)), 0.5)
    instances = chain([minimal], _rescaled(supply, lambda x: x.std(0)))
    return _against_l2(instances, supply.num_samples)


CLAIMS = (
    Claim(
        "linear-closed-form",
        "For a linear head with squared loss, R = v·Σ_j mean(x_j²)·‖W_j‖².",
        "Soumare et al. 2021, eq. 16",
        "holds",
        ("penalty", "closed form"),
        _closed_form,
    ),
    Claim(
        "l2-equal-second-moments",
        "If all inputs of a linear head have the same second moment, R = λ‖W‖².",
        "a corollary of eq. 16",
        "holds",
        ("penalty", "λ‖W‖²"),
        _equal_second_moments,
    ),
    Claim(
        "l2-equal-variances",
        "If all inputs of a linear head have the same variance, R = λ‖W‖².",
        "the remark after eq. 16, if inputs are not centred",
        "refuted",
        ("penalty", "λ‖W‖²"),
        _equal_variances,
        note="Dropout weights each input by its variance plus its squared mean. The remark is "
        "right for centred inputs.",
    ),
)
