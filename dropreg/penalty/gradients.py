"""The noise that dropout adds to a gradient, beside that of mini-batches."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dropreg.core import progress as reporting
from dropreg.core.aliases import PyTree
from dropreg.core.checks import check_count, check_key
from dropreg.core.estimate import Estimate
from dropreg.models.head import Head
from dropreg.models.net import DropoutNet
from dropreg.models.sites import KeepLike
from dropreg.penalty.breakdown import aligned
from dropreg.penalty.sampled import warn_unless
from dropreg.routes.case import Case
from dropreg.routes.entry import Model, call_route, check_case, shared_sites
from dropreg.routes.gauss_newton import has_derivatives
from dropreg.routes.gradients import Variances, variances

# Unless told, each row of the table takes about this much work in its forward passes.
_WORK, _FEWEST_SAMPLES, _MOST_SAMPLES = 2**32, 8, 4096


@dataclasses.dataclass(frozen=True, repr=False)
class GradientNoise:
    """Variances of one mini-batch's gradient, summed over the trainable weights. Print it.

    Attributes:
        sites: Over masks, on a fixed batch, when only that site drops units.
        total: The same when all do.
        implicit: The same for `substitutes.implicit`; None if the model has no second derivatives.
        batches: Over batches, of the gradient's mean over masks. With `total`, it is all the noise.
        clean_batches: Over batches, without dropout.
        signal: The squared norm of the mean gradient under dropout.
    """

    batch_size: int
    sites: dict[str, Estimate]
    total: Estimate
    implicit: Estimate | None
    batches: Estimate
    clean_batches: Estimate
    signal: Estimate

    def _rows(self) -> dict[str, Estimate]:
        rows = {f"masks at {name}": each for name, each in self.sites.items()}
        rows["masks at all sites"] = self.total
        if self.implicit is not None:
            rows["the implicit term"] = self.implicit
        rows[f"batches of {self.batch_size}"] = self.batches
        return rows | {"batches without dropout": self.clean_batches}

    def __repr__(self) -> str:
        batches = float(self.batches.mean)
        rows = [["noise from", "variance", "±", "against batches"]] + [
            [name, f"{mean:.3g}", f"{stderr:.1g}", f"{mean / batches:.2f}×" if batches > 0 else ""]
            for name, (mean, stderr, *_) in self._rows().items()
        ]
        signal = ["squared mean gradient", f"{self.signal.mean:.3g}", f"{self.signal.stderr:.1g}"]
        return "\n".join(aligned([*rows, signal]))


def _trained(model: Model, case: Case) -> tuple[bool, ...]:
    if isinstance(model, Head):
        return True, model.bias is not None
    if isinstance(model, DropoutNet):
        return tuple(model.forward.trainable(model.variables))
    paths = [path for path, _ in jax.tree.leaves_with_path(model.variables)]
    scaling = len(case.runner.weights) - len(paths)
    return *(path[0].key == "params" for path in paths), *[False] * scaling


def gradient_noise(
    key: Array,
    model: Model,
    x: PyTree,
    y: ArrayLike,
    *,
    batch_size: int = 32,
    keep: KeepLike = None,
    weights: ArrayLike | None = None,
    noise: str | None = None,
    num_samples: int | None = None,
    progress: bool | None = None,
) -> GradientNoise:
    r"""Estimates how much of the noise in a training step comes from each site's masks.

    .. math::
        \operatorname{Var} g = \mathbb{E}_B \operatorname{Var}_\xi g
        + \operatorname{Var}_B \mathbb{E}_\xi\, g

    Here g is the gradient on a batch B under masks ξ. The two parts are `total` and `batches`.

    Args:
        key, model, x, y, keep, weights, noise, progress: As for `penalty.monte_carlo`, on arrays.
        batch_size: Batches are drawn with replacement, so each variance is proportional to its
            inverse, unless the model draws one mask for the whole batch.
        num_samples: How many pairs of batches each row of the table takes: by default from 8 for
            a large model to 4,096 for a small one.

    Returns:
        A `GradientNoise` of unbiased estimates. This does not work under `jit`.

    Example:
        >>> import jax, numpy as np
        >>> from dropreg import Head, gradient_noise
        >>> head, x, y = Head(np.zeros((1, 1))), np.ones((9, 1)), np.ones((9, 1))
        >>> found = gradient_noise(jax.random.key(0), head, x, y, keep=0.8, batch_size=10)
        >>> round(float(found.total.mean), 1)  # 2²·(0.2/0.8)/10
        0.1

    References:
        Wei, Kakade and Ma (2020), *The implicit and explicit regularization effects of dropout*.
    """
    case, key = check_case(model, x, y, keep, noise, weights), check_key(key)
    case = case.replace(shared=shared_sites(model, x))
    work = (case.kernel.size if case.is_head else case.model.work) + 32 * case.model.units
    batch_size = check_count("batch_size", batch_size)
    default = min(max(_WORK // (work * batch_size), _FEWEST_SAMPLES), _MOST_SAMPLES)
    options: dict[str, Any] = {
        "trained": _trained(model, case),
        "batch_size": batch_size,
        "num_samples": check_count(
            "num_samples", default if num_samples is None else num_samples, 2
        ),
    }
    if not any(options["trained"]):
        raise ValueError("the model has no trainable weights among its variables")
    names = [site.name for site in case.model.named_sites]
    places = np.arange(len(names))

    def measured(on: np.ndarray, implicit: bool = False) -> Variances:
        return jax.device_get(
            call_route(variances, case.only(on), key, implicit=implicit, **options)
        )

    with reporting.tracking(progress, case.model.is_large):
        together, clean = measured(places >= 0), measured(places < 0)
        alone = [measured(places == place) if len(names) > 1 else together for place in places]
        implicit = measured(places >= 0, True).masks if has_derivatives(case) else None
    sites = {name: each.masks for name, each in zip(names, alone, strict=True)}
    result = GradientNoise(
        batch_size,
        sites,
        together.masks,
        implicit,
        together.batches,
        clean.batches,
        together.signal,
    )
    doubtful = [name for name, each in result._rows().items() if not each.converged]
    warn_unless(not doubtful, ", ".join(map(repr, doubtful)))
    return result
