"""Claims about replacing the ensemble of thinned networks by the single network."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, Literal

import numpy as np
from scipy import special

from dropreg.claims import witnesses
from dropreg.claims.instances import Instance, Instances, one_unit
from dropreg.claims.nonlinear import quieter, row_by_row
from dropreg.claims.verdicts import Claim, Comparison
from dropreg.penalty.gaps import inference_gap

_CLASSIFIERS = [("sigmoid", "cross_entropy"), ("softmax", "cross_entropy")]


def _worst_entry(
    instance: Instance, left: Any, relation: Literal["=", "≈"], right: Any, allowance: float = 0
) -> Comparison:
    left, right = np.ravel(left), np.ravel(right)
    worst = np.abs(left - right).argmax()
    return Comparison(instance, float(left[worst]), relation, float(right[worst]), 0, allowance)


def _taylor_gap(head: Any, x: Any, _: Any, *, keep: Any) -> Any:
    return inference_gap(head, x, keep=keep).taylor


def _gap_expansion(supply: Instances) -> Iterator[Comparison]:
    for each in supply.all([*_CLASSIFIERS, ("tanh", "squared")]):
        quiet = quieter(each, deviation=0.002)
        truth = witnesses.mean_change(witnesses.output(quiet), quiet)
        allowance = 0.05 * float(np.abs(truth).max())
        yield _worst_entry(each, truth, "≈", row_by_row(_taylor_gap, quiet), allowance)


def _geometric_mean(instance: Instance) -> np.ndarray:
    logs = witnesses.mean_over_masks(lambda z: witnesses.log_probabilities(instance, z), instance)
    mean = special.softmax(logs, axis=-1)
    return mean if instance.head.activation == "softmax" else mean[..., 0]


def _geometric(supply: Instances) -> Iterator[Comparison]:
    for each in supply.all(_CLASSIFIERS):
        yield _worst_entry(each, _geometric_mean(each), "=", each.head(each.x))


def _arithmetic(supply: Instances) -> Iterator[Comparison]:
    for each in chain([one_unit("sigmoid", bias=0, y=1)], supply.all(_CLASSIFIERS)):
        mean = witnesses.mean_over_masks(witnesses.output(each), each)
        yield _worst_entry(each, mean, "=", each.head(each.x))


CLAIMS = (
    Claim(
        "inference-gap-taylor",
        "For small noise, E φ(z) − φ(μ) ≈ ½φ″(μ)s²: within 5% once s ≤ 0.002.",
        "Soumare et al. 2021, the proof of eq. 19",
        "approximate",
        ("inference gap", "Taylor term"),
        _gap_expansion,
    ),
    Claim(
        "weight-scaling-geometric",
        "For a sigmoid or softmax head, the normalised geometric mean over masks is φ(μ).",
        "Soumare et al. 2021, section 4.2, read as a geometric mean",
        "holds",
        ("geometric mean", "single network"),
        _geometric,
    ),
    Claim(
        "weight-scaling-arithmetic",
        "For a sigmoid or softmax head, the arithmetic mean over masks is φ(μ).",
        "Soumare et al. 2021, section 4.2, read as an arithmetic mean",
        "refuted",
        ("arithmetic mean", "single network"),
        _arithmetic,
        note="The two differ by the inference gap.",
    ),
)
