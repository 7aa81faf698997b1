"""The one choice between a formula, enumeration and sampling."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from jax import Array

from dropreg.core.estimate import Estimate, Tolerance
from dropreg.models.linear import is_linear
from dropreg.routes import central_limit, enumeration, exact, integral
from dropreg.routes.case import Case
from dropreg.routes.entry import call_route
from dropreg.routes.enumeration import MAX_UNITS
from dropreg.routes.gaussian import gaussian_penalties
from dropreg.routes.sampling import sample_penalty
from dropreg.routes.scout import Concern, call_sampled
from dropreg.routes.second_order import taylor_terms

# Up to here, all masks are fewer than the integral's nodes times its terms.
_NARROW = 10
# An exact value is worth this many times the masks that were asked for.
_MASKS_FOR_A_SAMPLE = 16

TOO_SPREAD = (
    "no exact value can be computed: under dropout the loss overflows, or the logits spread "
    f"too far for an integral of {integral.MAX_NODES} nodes; use penalty.monte_carlo"
)


class ExactMethod(NamedTuple):
    """Formulas for the penalty's terms and for the inference gaps, and how they take a case."""

    form: Callable[[Case], Case]
    terms: Callable[[Case], Array]
    gaps: Callable[[Case], Array]


def choose(case: Case, budget: int | None, *, for_gaps: bool = False) -> ExactMethod | None:
    """An exact method, or None if `budget` masks for each example are to be sampled instead.

    The first that applies is taken:

    1. Logits linear in one mask: a closed form for identity and exp; under Gaussian noise,
       quadrature for any output that separates; else an integral for sigmoid and tanh.
    2. A deep linear network: no inference gap, and a recursion for the squared loss.
    3. Bernoulli masks of up to 24 units: their sum, if they are at most 16 times the budget.
    4. Sampling. Without a budget, this raises.
    """
    objective, units = case.objective, case.model.units
    if not all(law.has_formulas for law in case.noise):
        if budget is None:
            raise ValueError(
                "this noise has no exact formula; use penalty.monte_carlo, or pass key="
            )
        return None
    normal = any(law.normal for law in case.noise)
    named = not callable(objective.activation) and (for_gaps or objective.built_in)
    listable = not normal and units <= MAX_UNITS
    listable &= budget is None or 2**units <= _MASKS_FOR_A_SAMPLE * budget

    def on_head(terms: Callable[[Case], Array], gaps: Callable[[Case], Array]) -> ExactMethod:
        each = (partial(Case.by_position, formula=formula) for formula in (terms, gaps))
        return ExactMethod(Case.as_linear, *each)

    if named and is_linear(case.model):
        if objective.activation == "identity":
            return on_head(exact.linear_terms, exact.no_gaps)
        if objective.activation == "exp":
            return on_head(exact.exp_terms, exact.exp_gaps)
        if normal and objective.phi.elementwise:
            return on_head(central_limit.separate_terms, central_limit.separate_gaps)
        if objective.activation in ("sigmoid", "tanh") and not (listable and units <= _NARROW):
            return on_head(integral.logistic_terms, integral.logistic_gaps)
    elif named and objective.activation == "identity" and exact.is_deep_linear(case, for_gaps):
        return ExactMethod(Case.unrolled, exact.deep_linear_terms, exact.no_gaps)
    if listable:
        return ExactMethod(Case.simplest, enumeration.enumerated_terms, enumeration.enumerated_gaps)
    if budget is not None:
        return None
    kind = "inputs" if case.is_head else "dropped units"
    reason = (
        "Gaussian noise cannot be enumerated"
        if normal
        else f"its {units} {kind} are too many to enumerate (the limit is {MAX_UNITS})"
    )
    raise ValueError(
        f"this model has no exact formula, and {reason}; use penalty.monte_carlo, or for l2_gap "
        "and inference_gap pass key="
    )


def _exactly(case: Case, method: ExactMethod) -> Array:
    return method.form(case).map(lambda block: block.total(method.terms(block)))


def best_penalty(
    case: Case, key: Array | None, tolerance: Tolerance | None, *, num_samples: int
) -> Estimate:
    """Exact if it can be within the budget, or must be for lack of a key."""
    if method := choose(case, None if key is None else num_samples):
        return Estimate.exact(_exactly(case, method).mean())
    assert key is not None
    return sample_penalty(case, key, tolerance, num_samples=num_samples)


def call_within_budget[Result](
    route: Callable[..., Result],
    case: Case,
    key: Array | None,
    num_samples: int,
    concern: Concern,
    tolerance: Tolerance | None = None,
    **static: Any,
) -> Result:
    """Calls a route that calls `choose` with this budget."""
    if key is None or choose(case, num_samples, for_gaps=concern is not Concern.MEAN_LOSS):
        return call_route(
            route, case, key, tolerance, failure=TOO_SPREAD, num_samples=num_samples, **static
        )
    return call_sampled(
        route, case, key, tolerance, concern=concern, num_samples=num_samples, **static
    )


def _exact(case: Case) -> Array:
    method = choose(case, None)
    assert method is not None
    return _exactly(case, method)


def _gaussian(case: Case, **options: Any) -> Array:
    if drifting := next((site for site in case.model.sites if site.drifts), None):
        raise ValueError(
            f"moments cannot be propagated through {drifting.name!r}, whose noise moves its units' "
            "mean; use penalty.taylor or penalty.monte_carlo"
        )
    return case.as_linear().unrolled().map(partial(gaussian_penalties, **options))


def _taylor(case: Case, **options: Any) -> Array:
    return case.simplest().map(lambda block: taylor_terms(block, **options).sum(1))


# The routes that draw no masks, by name. Each gives every example's penalty.
PENALTIES: dict[str, Callable[..., Array]] = {
    "exact": _exact,
    "gaussian": _gaussian,
    "taylor": _taylor,
}
