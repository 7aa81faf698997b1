"""Claims about dropout beside batch norm."""

from collections.abc import Iterator

import flax.linen as nn
import jax
import numpy as np
from jax import Array

from dropreg.claims import witnesses
from dropreg.claims.claim import Claim, Sampled, Without
from dropreg.claims.instances import Instance, model
from dropreg.claims.supply import Supply
from dropreg.claims.theorems.linear import LINEAR

_EPSILON = 1e-3


def _variance_in_training(instance: Instance) -> np.ndarray:
    multipliers, chances = witnesses.all_masks(1, instance.keep)
    values = multipliers[:, None] * instance.x
    return chances @ ((values - chances @ values.mean(1)) ** 2).mean(1)


def _shifted_variance(instance: Instance) -> np.ndarray:
    variance, mean = instance.x.var(0), instance.x.mean(0)
    return (variance + mean**2) / instance.keep - mean**2


def _unequal_inputs(supply: Supply) -> Iterator[Instance]:
    for each in supply.heads([LINEAR]):
        width, rng = each.x.shape[1], supply.rng
        x = each.x * 10 ** rng.uniform(-1, 2, width)
        yield each.with_arrays(x=x, gain=rng.uniform(0.5, 1.5, width), shift=rng.normal(size=width))


@jax.jit
def _batch_norm(x: Array, gain: Array, shift: Array) -> Array:
    layer = nn.BatchNorm(
        False,
        epsilon=_EPSILON,
        param_dtype=x.dtype,
        use_fast_variance=False,
        force_float32_reductions=False,
    )
    statistics = {"mean": 0 * gain, "var": 0 * gain}
    variables = {"params": {"scale": gain, "bias": shift}, "batch_stats": statistics}
    return layer.apply(variables, x, mutable=["batch_stats"])[0]


def _penalty_after_batch_norm(instance: Instance) -> float | Sampled:
    normalised = _batch_norm(instance.x, instance["gain"], instance["shift"])
    return witnesses.true_penalty(instance.with_arrays(x=normalised))


def _scale_free_penalty(instance: Instance) -> float:
    variance = instance.x.var(0)
    weights = instance["gain"] ** 2 * variance / (variance + _EPSILON) + instance["shift"] ** 2
    return instance.noise_variance * weights @ (instance["kernel"] ** 2).sum(1)


CLAIMS = (
    Claim(
        name="variance-shift",
        statement="Batch norm after dropout records the variance (u + c²)/p − c² for a unit of "
        "mean c, whose variance at test time is u.",
        tex=r"\mathrm{Var}(\xi\,x) = \frac{u + c^2}{p} - c^2",
        assumptions="The mask is independent of the unit's value.",
        source="Li, Chen, Hu and Yang 2019",
        sides=("variance under dropout", "formula"),
        instances=lambda supply: supply.heads([LINEAR], full_width=True),
        witness=_variance_in_training,
        formula=_shifted_variance,
        without=Without(
            "a mask that ignores the values",
            model("minimal", [[1], [-1]], [[0], [0]], [([[1]], [0])], 0.5),
            lambda each: (each.x * (each.x > 0) / each.keep).var(0),
        ),
    ),
    Claim(
        name="batch-norm-shrinkage",
        statement="After batch norm, dropout no longer shrinks the weights of high-variance inputs "
        "more: each input counts by its gain and shift alone.",
        tex=r"R = v \sum_j \left(\gamma_j^2 \frac{u_j}{u_j + \epsilon} + \beta_j^2\right)"
        r"\Vert W_j\Vert^2",
        assumptions="Batch norm, then dropout, then a linear head with squared loss.",
        source="Soumare et al. 2021, section 4.2.3, made exact here",
        sides=("penalty", "formula"),
        instances=_unequal_inputs,
        witness=_penalty_after_batch_norm,
        formula=_scale_free_penalty,
        without=Without(
            "batch norm",
            model("minimal", [[3], [-3]], [[0], [0]], [([[1]], [0])], 0.5).with_arrays(
                gain=[1], shift=[0]
            ),
            witnesses.true_penalty,
        ),
    ),
)
