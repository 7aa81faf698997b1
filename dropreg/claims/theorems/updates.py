"""Soumare et al.'s equations for training without dropout, on C = ½·mean ‖y − a‖²."""

import dataclasses
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import jax
import numpy as np
from jax import Array
from scipy import special

from dropreg.claims import witnesses
from dropreg.claims.claim import Claim, Relation, Without
from dropreg.claims.instances import Instance, KernelAndBias, model, one_unit
from dropreg.claims.routes import network_function
from dropreg.claims.supply import Supply
from dropreg.claims.theorems.linear import LINEAR
from dropreg.networks.models import LinearRegression
from dropreg.networks.regularizer import Regularizer
from dropreg.training.step import make_step

_NO_DATA_TERM = model("minimal", [[0], [0]], [[0], [0]], [([[1]], [0])], None).with_arrays(
    rate=0.1, strength=1
)


def _without_dropout(instances: Iterable[Instance]) -> Iterator[Instance]:
    return (dataclasses.replace(each, keep=None) for each in instances)


def _sigmoid_networks(supply: Supply) -> Iterator[Instance]:
    return _without_dropout(supply.networks(("sigmoid", "squared"), (4, 5, 4, 3)))


@jax.jit
def _autodiff(layers: list[KernelAndBias], x: Array, y: Array) -> list[tuple[Array, Array]]:
    def cost(layers: list[KernelAndBias]) -> Array:
        z = network_function("sigmoid")(layers, x, lambda _, inputs: inputs)
        return ((y - jax.nn.sigmoid(z)) ** 2).sum(1).mean() / 2

    return jax.grad(cost)(layers)


def _true_gradients(instance: Instance) -> list[np.ndarray]:
    return jax.tree.leaves(jax.device_get(_autodiff(instance.layers, instance.x, instance.y)))


def _published_output_error(instance: Instance) -> np.ndarray:
    output = special.expit(witnesses.forward(instance).z)
    return (instance.y - output) * witnesses.SLOPES["sigmoid"](output)


def _backpropagated(instance: Instance) -> np.ndarray:
    passed = witnesses.forward(instance)
    errors = witnesses.backward(instance, passed, -_published_output_error(instance))
    pairs = zip(passed.inputs, errors, strict=True)
    gradients = [part for a, error in pairs for part in (a.T @ error / len(a), error.mean(0))]
    return np.concatenate(gradients, axis=None)


def _regressions(supply: Supply) -> Iterator[Instance]:
    for each in _without_dropout(supply.networks(LINEAR, (4, 3))):
        yield each.with_arrays(
            rate=supply.rng.uniform(0.01, 0.5), strength=supply.rng.uniform(1, 5)
        )


def _sgd_step(instance: Instance, norm: str, per_row: bool = True) -> np.ndarray:
    """One step of the library's own SGD on C + (λ/n)·Ω, or on C + λΩ."""
    strength = float(instance["strength"]) / (len(instance.x) if per_row else 1)
    # The library's loss is 2C, and its L2 has no ½.
    regularizer = Regularizer(l2=strength) if norm == "l2" else Regularizer(l1=2 * strength)
    network, rate = LinearRegression(instance.y.shape[1]), float(instance["rate"]) / 2
    start, step = make_step(network, regularizer=regularizer, learning_rate=rate)
    state = start({"params": {"output": {name: instance[name] for name in ("kernel", "bias")}}})
    state, _ = step(jax.random.key(0), state, instance.x, instance.y)
    return np.asarray(state.variables["params"]["output"]["kernel"])


def _published_step(instance: Instance, norm: str) -> np.ndarray:
    kernel, rate, rows = instance["kernel"], instance["rate"], len(instance.x)
    gradient = instance.x.T @ (witnesses.logits(instance) - instance.y) / rows
    pull = kernel if norm == "l2" else np.sign(kernel)
    return kernel - rate * instance["strength"] / rows * pull - rate * gradient


def _as_printed(norm: str, tex: str, equation: int) -> Claim:
    return Claim(
        name=f"{norm}-update-published",
        statement=f"Under the loss C + λΩ with an {norm.upper()} penalty, a step pulls each weight "
        "towards 0 at the rate αλ/n.",
        tex=tex,
        assumptions="The loss is C + λΩ, as the paper defines it.",
        source=f"Soumare et al. 2021, eq. {equation}",
        expected="refuted",
        sides=("after a step of SGD", "published rule"),
        instances=lambda supply: chain(supply.synthetic([_NO_DATA_TERM]), _regressions(supply)),
        witness=partial(_sgd_step, norm=norm, per_row=False),
        formula=partial(_published_step, norm=norm),
        note=f"The rule is out by a factor of n. {norm}-update-rule has the loss that it needs.",
    )


def _ridge_problems(supply: Supply) -> Iterator[Instance]:
    for each in _without_dropout(supply.networks(LINEAR, (4, 1))):
        yield from (each.with_arrays(strength=strength) for strength in (0.1, 10, 1000))


def _ridge_norm(instance: Instance, factor: float = 1) -> float:
    """At the least of C + ½λ‖W‖², with the instance's own logits as targets."""
    x, targets = instance.x, witnesses.logits(instance)
    prior = np.sqrt(factor * instance["strength"] * len(x)) * np.eye(x.shape[1])
    padded = np.vstack([targets, np.zeros((x.shape[1], 1))])
    return float(np.linalg.norm(np.linalg.lstsq(np.vstack([x, prior]), padded)[0]))


def _slope_over_strength(instance: Instance) -> float:
    slope = instance.x.T @ witnesses.logits(instance) / len(instance.x)
    return np.linalg.norm(slope) / instance["strength"]


_L2_STEP = r"w \leftarrow \left(1 - \frac{\alpha\lambda}{n}\right) w - \alpha\,\partial_w C"
_L1_STEP = r"w \leftarrow w - \frac{\alpha\lambda}{n}\,\mathrm{sgn}\,w - \alpha\,\partial_w C"


def _update_rule(norm: str, **declared: Any) -> Claim:
    return Claim(
        name=f"{norm}-update-rule",
        assumptions="The loss is C + (λ/n)·Ω, where n is the number of examples.",
        sides=("after a step of SGD", "published rule"),
        instances=_regressions,
        witness=partial(_sgd_step, norm=norm),
        formula=partial(_published_step, norm=norm),
        without=Without(
            "the factor 1/n", _NO_DATA_TERM, partial(_sgd_step, norm=norm, per_row=False)
        ),
        note="The paper defines the loss as C + λΩ, for which the rule is out by a factor of n.",
        **declared,
    )


CLAIMS = (
    Claim(
        name="backprop-output-published",
        statement="The output layer's error, ∂C/∂z, is (y − a)·φ′(z).",
        tex=r"\delta^L = (y - a^L)\,\varphi'(z^L)",
        assumptions="The cost is ½‖y − a‖².",
        source="Soumare et al. 2021, eq. 10",
        expected="refuted",
        sides=("autodiff", "published error"),
        instances=lambda supply: chain(
            supply.synthetic(_without_dropout([one_unit("sigmoid", bias=-1, y=1)])),
            _sigmoid_networks(supply),
        ),
        witness=lambda each: _true_gradients(each)[-1],
        formula=lambda each: _published_output_error(each).mean(0),
        note="The sign is reversed: with it, eq. 12 would climb the cost.",
    ),
    Claim(
        name="backprop-corrected",
        statement="With the sign of eq. 10 corrected, the backpropagation equations give the "
        "gradient in every weight and bias.",
        tex=r"\delta^L = (a^L - y)\,\varphi'(z^L),\quad \delta^l = \varphi'(z^l) \odot W^{l+1}"
        r"\delta^{l+1},\quad \nabla_{W^l} C = \mathrm{mean}\ a^{l-1} (\delta^l)^\top",
        assumptions="The cost is ½‖y − a‖², and φ is differentiable and elementwise.",
        source="Soumare et al. 2021, eqs. 10 to 12",
        sides=("autodiff", "backpropagation"),
        instances=_sigmoid_networks,
        witness=lambda each: np.concatenate(_true_gradients(each), axis=None),
        formula=_backpropagated,
    ),
    _as_printed("l2", _L2_STEP, 13),
    _update_rule(
        "l2",
        statement="Under the loss C + (λ/n)·Ω with an L2 penalty, a step multiplies each weight by "
        "1 − αλ/n, then descends on C.",
        tex=_L2_STEP,
        source="Soumare et al. 2021, eq. 13, with its loss corrected",
    ),
    _as_printed("l1", _L1_STEP, 14),
    _update_rule(
        "l1",
        statement="Under the loss C + (λ/n)·Ω with an L1 penalty, a step moves each weight αλ/n "
        "towards 0, then descends on C.",
        tex=_L1_STEP,
        source="Soumare et al. 2021, eq. 14, with its loss corrected",
    ),
    Claim(
        name="l2-radius-proportional",
        statement="Under L2, the norm of the best weights is inversely proportional to λ.",
        tex=r"\Vert W^*(2\lambda)\Vert = \frac{1}{2}\Vert W^*(\lambda)\Vert",
        assumptions="A linear model under squared loss.",
        source="Soumare et al. 2021, the remarks around eqs. 13 and 14, read as an equality",
        expected="refuted",
        sides=("norm at 2λ", "half the norm at λ"),
        instances=lambda supply: chain(
            supply.synthetic(
                [model("minimal", [[1]], [[1]], [([[1]], [0])], None).with_arrays(strength=1)]
            ),
            _ridge_problems(supply),
        ),
        witness=partial(_ridge_norm, factor=2),
        formula=lambda each: _ridge_norm(each) / 2,
        note="It becomes true as λ grows, and l2-radius-bound holds at any λ.",
    ),
    Claim(
        name="l2-radius-bound",
        statement="Under L2, the best weights lie in a ball whose radius is inversely proportional "
        "to λ.",
        tex=r"\Vert W^*\Vert \leq \Vert \nabla C(0)\Vert\,/\,\lambda",
        assumptions="The loss is C + ½λ‖W‖², and C is convex.",
        source="Soumare et al. 2021, the remarks around eqs. 13 and 14, read as a bound",
        sides=("norm", "radius"),
        instances=_ridge_problems,
        witness=_ridge_norm,
        relation=Relation("≤"),
        formula=_slope_over_strength,
    ),
)
