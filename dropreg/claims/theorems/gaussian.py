"""Claims that put normal noise in place of masks."""

import dataclasses
from collections.abc import Iterator
from itertools import chain

import numpy as np
from scipy import special, stats

from dropreg import penalty
from dropreg.claims import witnesses
from dropreg.claims.claim import Claim, Order, Relation, Sampled, Without
from dropreg.claims.instances import Instance, model, one_unit
from dropreg.claims.routes import logit_variance, on_head, quieter, row_by_row
from dropreg.claims.supply import Supply
from dropreg.claims.theorems.linear import LINEAR
from dropreg.claims.theorems.nonlinear import LOGISTIC

_WANG = "the approximation is Wang and Manning's (2013), and its error is a standard one"


def _rectified(supply: Supply) -> Iterator[Instance]:
    # The bound is at its sharpest when the inputs share the noise evenly.
    even = model("minimal", np.ones((1, 10)), [[0]], [(np.ones((10, 1)), [-10])], 0.2)
    for each in chain(supply.synthetic([even]), supply.heads([LINEAR])):
        yield dataclasses.replace(each, activation="relu")


def _normal_relu_interval(instance: Instance) -> tuple[np.ndarray, np.ndarray]:
    mean, keep = witnesses.logits(instance), instance.keep
    variance = np.maximum(logit_variance(instance), 1e-100)
    ratio = mean / np.sqrt(variance)
    centre = mean * special.ndtr(ratio) + np.sqrt(variance) * stats.norm.pdf(ratio)
    third = instance.noise_variance * (keep**2 + (1 - keep) ** 2) / keep
    radius = third * np.abs(instance.x) ** 3 @ np.abs(instance["kernel"]) ** 3 / variance
    return centre - radius, centre + radius


def _two_inputs(supply: Supply) -> Iterator[Instance]:
    for each in supply.networks(LOGISTIC, (2, 1)):
        yield quieter(each, 1.0).with_arrays(split=np.ones(each.x.shape[1]))


def _penalty_of_copies(instance: Instance) -> np.ndarray:
    """Each split input becomes m copies of weight W/√m, so the number that stay is binomial."""
    keep, z, chances = instance.keep, witnesses.logits(instance)[None], np.ones(1)
    for term, copies in zip((instance.x * instance["kernel"].T).T, instance["copies"], strict=True):
        staying = np.arange(copies + 1)
        chance = stats.binom.pmf(staying, copies, keep)
        noise = ((staying / keep - copies) / np.sqrt(copies))[chance > 1e-18]
        z = (z[:, None] + noise[:, None, None] * term[:, None]).reshape(-1, len(term), 1)
        chances = np.outer(chances, chance[chance > 1e-18]).ravel()
    loss = witnesses.loss(instance)
    return chances @ (loss(z) - loss(witnesses.logits(instance)))


def _split(instance: Instance, t: float) -> Instance:
    return instance.with_arrays(copies=np.where(instance["split"], round(t**-2), 1))


def _under_normal_noise(instance: Instance) -> Sampled:
    def mirrored(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        # The pair cancels the loss's linear term, which would drown a small penalty.
        noise = rng.normal(0, np.sqrt(instance.noise_variance), shape)
        return 1 + np.stack([noise, -noise])

    return witnesses.sampled_penalty(instance, mirrored)


CLAIMS = (
    Claim(
        name="gaussian-relu-mean",
        statement="E relu(z) is within Σ_j E|Δ_j|³/s² of its value for a normal z, "
        "μΦ(μ/s) + s·pdf(μ/s), where Δ_j is input j's share of the noise.",
        tex=r"|\mathbb{E}\,\mathrm{relu}(z) - \mu\,\Phi(\mu/s) - s\,\phi(\mu/s)|"
        r" \leq \frac{1}{s^2} \sum_j \mathbb{E}|\Delta_j|^3",
        assumptions="Independent masks.",
        source=_WANG,
        sides=("lower bound or mean", "mean or upper bound"),
        instances=_rectified,
        witness=lambda each: witnesses.mean_over_masks(witnesses.output(each), each),
        relation=Relation("∈"),
        formula=_normal_relu_interval,
        without=Without(
            "independent masks",
            model("minimal", [[1] * 8], [[0]], [([[1]] * 8, [-8])], 0.5, "relu"),
            lambda each: witnesses.mean_over_one_mask(witnesses.output(each), each),
        ),
    ),
    Claim(
        name="gaussian-error-order",
        statement="When m equal terms share the noise, the Gaussian approximation of the penalty "
        "errs by O(t) with t = 1/√m, and by O(t²) at keep ½.",
        tex=r"R - R_{\mathrm{normal}} = O(m^{-1/2})",
        assumptions="A smooth loss, and no input that keeps a fixed share of the variance.",
        source=_WANG,
        sides=("stated order", "measured order"),
        instances=_two_inputs,
        witness=_penalty_of_copies,
        relation=Order(lambda each: 2 if each.keep == 0.5 else 1, _split, (1 / 16, 1 / 32)),
        formula=row_by_row(penalty.gaussian),
        without=Without(
            "evenly shared noise",
            model("minimal", [[1, 1]], [[1]], [([[1], [1]], [[-2]])], 0.5, *LOGISTIC).with_arrays(
                split=[1, 0]
            ),
        ),
    ),
    Claim(
        name="gaussian-noise-linear",
        statement="A linear head has the same penalty under normal multipliers N(1, v) as under "
        "dropout.",
        tex=r"\xi \sim \mathcal{N}(1, v) \ \Rightarrow\ "
        r"R = v \sum_j \mathrm{mean}(x_j^2)\,\Vert W_j\Vert^2",
        assumptions="A linear head and squared loss.",
        source="Srivastava et al. 2014, known to us second-hand",
        sides=("penalty under normal noise", "penalty under dropout"),
        instances=lambda supply: supply.heads([LINEAR]),
        witness=_under_normal_noise,
        formula=on_head(penalty.exact),
        without=Without("a linear head", one_unit("relu", bias=-1, y=1)),
    ),
)
