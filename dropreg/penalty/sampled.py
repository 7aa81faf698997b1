"""The Monte-Carlo route."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from dropreg.core.aliases import PyTree
from dropreg.core.checks import as_real_array, check_count, check_key, check_name, is_traced
from dropreg.core.devices import check_mesh, replicate
from dropreg.core.estimate import Estimate, Tolerance
from dropreg.models.sites import KeepLike, check_masks
from dropreg.routes.batches import Question, pool_batches
from dropreg.routes.case import Case
from dropreg.routes.common_masks import average_given, sample_shared
from dropreg.routes.entry import Model, call_route, check_case
from dropreg.routes.sampling import sample_penalty
from dropreg.routes.scout import Concern, call_sampled

DEFAULT_SAMPLES = 1024
_DEFAULT_LIMIT = 2**20
# For a large model: on arrays, and on batches.
_LARGE_RTOL, _LARGE_SAMPLES = 0.05, 64


@dataclasses.dataclass
class Budget:
    """How long to sample. If `adaptive`, a large model does not get the full default."""

    num_samples: int | None
    tolerance: Tolerance | None
    adaptive: bool
    in_batches: bool
    # Whether some case was given a tolerance.
    may_stop: bool = False

    @staticmethod
    def of(
        question: Question,
        num_samples: int | None,
        rtol: ArrayLike | None,
        atol: ArrayLike | None = None,
        adaptive: bool = False,
    ) -> "Budget":
        tolerance = None
        if rtol is not None or atol is not None:
            if question.in_batches:
                raise ValueError(
                    "batches are read once, so they cannot be sampled to a tolerance; "
                    "pass num_samples"
                )
            tolerance = _check_tolerance("rtol", rtol), _check_tolerance("atol", atol)
        if num_samples is not None:
            num_samples = check_count("num_samples", num_samples, minimum=2)
        return Budget(num_samples, tolerance, adaptive, question.in_batches, bool(tolerance))

    def for_case(self, case: Case) -> tuple[int, Tolerance | None]:
        if self.num_samples or self.tolerance:
            return self.num_samples or _DEFAULT_LIMIT, self.tolerance
        if not (self.adaptive and case.model.is_large):
            return DEFAULT_SAMPLES, None
        if self.in_batches:
            return _LARGE_SAMPLES, None
        self.may_stop = True
        return DEFAULT_SAMPLES, (
            _check_tolerance("rtol", _LARGE_RTOL),
            _check_tolerance("atol", None),
        )


def monte_carlo(
    key: Array,
    head: Model,
    x: PyTree | Iterable[PyTree],
    y: ArrayLike | None = None,
    *,
    keep: KeepLike = None,
    weights: ArrayLike | None = None,
    num_samples: int | None = None,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    noise: str | None = None,
    variance_reduction: bool = True,
    masks: str | Mapping[str, ArrayLike] = "independent",
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Estimate:
    r"""An unbiased estimate of the penalty, with its standard error, for any head or network.

    .. math::
        \hat R = \operatorname{mean}_i \operatorname{mean}_m w_m
        \big[\, f_i(z_{im}) - f_i(\mu_i) - c_{im} \,\big]

    The mean is over sampled masks m. Their weights w undo any bias in how they were drawn, and the
    control variates c have mean 0. With a fixed `num_samples`, the gradient in the model is
    unbiased too. A gradient in `keep` would be wrong, and is refused.

    Where a few rare masks carry the penalty, as in a confident model, they are searched for and
    drawn more often, with weights that keep the estimate unbiased. If the samples still cannot
    vouch for their error bar, `converged` is false and there is a warning. Memory does not grow
    with the number of samples.

    Args:
        key: A JAX random key.
        head, x, y, keep, weights, noise: As for `exact`.
        num_samples: The mean number of masks per example, 1,024 by default. It may be rounded up.
            With a tolerance it is the most to draw, 2²⁰ by default.
        rtol, atol: Sample until ``stderr <= atol + rtol * abs(mean)``.
        variance_reduction: Search for rare masks, subtract control variates, and give noisy
            examples more masks. This takes 64 to about 1,000 further masks per example, which
            `num_samples` does not count.
        masks: "independent" for each example; "shared" by all examples; or your own, by site, as
            ``(samples, n, *shape)`` or ``(samples, *shape)``. The last two have no variance
            reduction. A head's site is named "input".
        mesh: Devices to spread the samples over. The result is the same up to rounding.
        progress: Show a bar for a large model or for batches; by default, only on a terminal.

    Returns:
        An `Estimate`, with `mean`, `stderr`, `num_samples` and `converged`.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> from dropreg import Head
        >>> from dropreg.penalty import monte_carlo
        >>> head = Head(jnp.array([[1.0], [2.0]]))
        >>> x, y = jnp.ones((1, 2)), jnp.zeros((1, 1))
        >>> estimate = monte_carlo(jax.random.key(0), head, x, y, keep=0.8, rtol=1e-3)
        >>> print(f"{estimate.mean:.2f}")
        1.25

    References:
        The derivation is in :doc:`/theory/monte-carlo`.
    """
    key, question = check_key(key), Question(head, x, y, keep, noise, weights)
    if isinstance(masks, Mapping):
        options = num_samples, rtol, atol, mesh
        if noise == "gaussian" or y is None or any(each is not None for each in options):
            raise ValueError("given masks take no num_samples, rtol, atol, noise, mesh or batches")
        estimate = _average_given(check_case(*question), masks)
        warn_unless(estimate.converged, "the mean over these masks", "give more of them")
        return estimate
    check_name("masks", masks, ("independent", "shared"))
    budget, mesh = Budget.of(question, num_samples, rtol, atol), check_mesh(mesh)

    def sample(case: Case, key: Array) -> Estimate:
        num_samples, tolerance = budget.for_case(case)
        options: dict[str, Any] = {"num_samples": num_samples, "mesh": mesh}
        if masks == "shared":
            found = call_route(sample_shared, case, key, tolerance, **options)
        elif variance_reduction:
            found = call_sampled(
                sample_penalty, case, key, tolerance, concern=Concern.MEAN_LOSS, **options
            )
        else:
            found = call_route(
                sample_penalty, case, key, tolerance, variance_reduction=False, **options
            )
        return replicate(found, mesh)

    estimate, tolerance = pool_batches(sample, question, key, progress), budget.tolerance
    if not is_traced(estimate.converged) and not estimate.converged:
        found = f"{estimate.mean:.6g} ± {estimate.stderr:.2g}"
        if tolerance and estimate.stderr > tolerance[1] + tolerance[0] * abs(float(estimate.mean)):
            warnings.warn(
                f"the tolerance was not reached in {estimate.num_samples} samples: the estimate is "
                f"{found}; raise num_samples, rtol or atol",
                RuntimeWarning,
                stacklevel=2,
            )
        else:
            searched = variance_reduction and masks != "shared"
            advice = "pass rtol=" if searched else "use the default masks and variance_reduction"
            warn_unless(estimate.converged, found, f"raise num_samples, or {advice}")
    return estimate


def warn_unless(
    vouched: bool | Array, what: str, advice: str = "raise num_samples", tolerance: bool = False
) -> None:
    """For a public function to call on a result that may be traced."""
    if not is_traced(vouched) and not vouched:
        wide = "is wider than the tolerance, or " * tolerance
        warnings.warn(
            f"the error bar of {what} {wide}rests on a few rare masks, so it may be too small; "
            + advice,
            RuntimeWarning,
            stacklevel=3,
        )


def _check_tolerance(argument: str, value: ArrayLike | None) -> Array | np.ndarray:
    array = as_real_array(argument, 0.0 if value is None else value)
    if array.shape or not (value is None or is_traced(array) or 0 < array < np.inf):
        raise ValueError(f"{argument} must be one positive number, got {value!r}")
    return array


def _average_given(case: Case, masks: Mapping[str, ArrayLike]) -> Estimate:
    given = check_masks(case.model.sites, masks, len(case), samples=True)
    for index, site in enumerate(case.model.named_sites):
        law = site.of(case.noise)
        if index not in given and (is_traced(law.drop) or law.drop.any()):
            raise ValueError(f"masks lacks the site {site.name!r}; give it masks, or a keep of 1")
    if any(law.normal and law.drop.any() for law in case.noise):
        raise ValueError("the model's noise is Gaussian; to drop its units, pass noise='bernoulli'")
    counts = {len(mask) for mask in given.values()}
    if len(counts) != 1 or min(counts) < 2:
        raise ValueError(f"all masks need the same number of samples, at least 2; got {counts}")
    return call_route(average_given, case, given)
