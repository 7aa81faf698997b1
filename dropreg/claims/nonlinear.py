"""Claims about the penalty of nonlinear heads."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import jax
import numpy as np

from dropreg import penalty
from dropreg.claims import witnesses
from dropreg.claims.instances import Instance, Instances, one_unit
from dropreg.claims.verdicts import Claim, Comparison

_CROSS_ENTROPY = [("sigmoid", "cross_entropy"), ("softmax", "cross_entropy")]
_SMOOTH_SQUARED = [("sigmoid", "squared"), ("tanh", "squared")]


def quieter(instance: Instance, deviation: float) -> Instance:
    """Shrinks the kernel until no logit's deviation exceeds this. Each row's bias restores μ."""
    head, keep = instance.head, instance.keep
    largest = np.sqrt(instance.x**2 @ head.kernel**2 * (1 - keep) / keep).max()
    kernel = head.kernel * deviation / largest
    bias = witnesses.logits(instance) - instance.x @ kernel
    return dataclasses.replace(instance, head=dataclasses.replace(head, kernel=kernel, bias=bias))


def row_by_row(route: Callable[..., Any], instance: Instance) -> np.ndarray:
    """`route(head, x, y, keep=...)` on each example of a `quieter` instance."""
    return np.asarray(_map_rows(route, instance.head, instance.x, instance.y, instance.keep))


@partial(jax.jit, static_argnums=0)
def _map_rows(route: Callable[..., Any], head: Any, x: Any, y: Any, keep: Any) -> Any:
    def one_row(bias: Any, x: Any, y: Any) -> Any:
        return route(dataclasses.replace(head, bias=bias), x[None], y[None], keep=keep)

    return jax.vmap(one_row)(head.bias, x, y)


def _published_bound(supply: Instances) -> Iterator[Comparison]:
    minimal = [one_unit("identity", bias=0, y=1), one_unit("sigmoid", bias=-1, y=0.5)]
    for each in chain(minimal, supply.all(_SMOOTH_SQUARED, full_width=True)):
        truth, stderr = witnesses.true_penalty(each, supply.num_samples)
        term = penalty.published_eq19(each.head, each.x, each.y, keep=each.keep)
        yield Comparison(each, truth, "≤", float(term), stderr)


def _corrected_bound(supply: Instances) -> Iterator[Comparison]:
    minimal = [one_unit("identity", bias=0, y=1), one_unit("sigmoid", bias=-1, y=0.5)]
    fitted = supply.fitted([("sigmoid", "squared"), ("softmax", "cross_entropy")], full_width=True)
    others = [(activation, "squared") for activation in ("relu", "softmax")]
    for each in chain(minimal, supply.random([*_SMOOTH_SQUARED, *_CROSS_ENTROPY, *others]), fitted):
        truth, stderr = witnesses.true_penalty(each, supply.num_samples)
        lower, upper = penalty.bounds(each.head, each.x, each.y, keep=each.keep)
        yield Comparison(each, float(lower), "≤", truth, stderr)
        yield Comparison(each, truth, "≤", float(upper), stderr)


def _taylor_error(instance: Instance) -> float:
    truth = witnesses.mean_change(witnesses.loss(instance), instance)
    # Absolute errors, so that one example's cannot cancel another's.
    return float(np.abs(truth - row_by_row(penalty.taylor, instance)).mean())


def _error_order(supply: Instances) -> Iterator[Comparison]:
    for each in supply.all([("sigmoid", "squared"), ("softmax", "cross_entropy")]):
        coarse, fine = (_taylor_error(quieter(each, deviation)) for deviation in (0.02, 0.01))
        stated = 4 if each.keep == 0.5 else 3
        yield Comparison(each, stated, "≤", math.log2(coarse / fine), allowance=0.25)


CLAIMS = (
    Claim(
        "taylor-bound-published",
        "For squared loss and a smooth activation φ, R ≤ mean ‖½φ″(μ)s²‖².",
        "Soumare et al. 2021, eq. 19",
        "refuted",
        ("penalty", "published term"),
        _published_bound,
        note="The printed equation is illegible in our copy, so we state what its proof derives. "
        "That proof applies the triangle inequality to squared norms and loses Var φ(z). Any term "
        "built on φ″ is 0 for the identity, where the paper's own eq. 16 is positive. Its Taylor "
        "step is right (inference-gap-taylor), and taylor-bound-corrected gives a true bound.",
    ),
    Claim(
        "taylor-bound-corrected",
        "R lies in penalty.bounds: for one output, in "
        "½f″s² + f‴κ₃/6 + [inf f⁗, sup f⁗]·(κ₄ + 3s⁴)/24.",
        "Taylor's theorem",
        "holds",
        ("lower bound or penalty", "penalty or upper bound"),
        _corrected_bound,
    ),
    Claim(
        "taylor-error-order",
        "As the weights shrink at fixed μ, R − ½f″s² is of order 3 or more; 4 or more at keep ½.",
        "Taylor's theorem",
        "holds",
        ("stated order", "measured order"),
        _error_order,
    ),
)
