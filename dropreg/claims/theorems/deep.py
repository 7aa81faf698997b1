"""Claims about networks with dropout on the input of every layer."""

import dataclasses
from collections.abc import Iterator
from functools import partial, reduce
from itertools import chain, combinations, pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

from dropreg import penalty
from dropreg.claims import witnesses
from dropreg.claims.claim import Claim, Order, Relation, Without
from dropreg.claims.instances import Instance, KernelAndBias, chain_of_two
from dropreg.claims.routes import network_function, on_network
from dropreg.claims.supply import Supply
from dropreg.claims.theorems.linear import LINEAR

_WIDTHS, _ROWS = (3, 4, 3), 16
_RELU = "relu", "cross_entropy"
_WEI = "Wei, Kakade and Ma 2020"
_THIRD_ORDER = Order(
    lambda _: 3, lambda each, t: each.with_arrays(amplitude=t), (0.016, 0.008, 0.004, 0.002, 0.001)
)
# Logits (x, 0) for x = 1, through one hidden unit.
_TWO_CLASSES = dataclasses.replace(
    chain_of_two("relu", 0, 0).with_arrays(kernel_2=[[1, 0]], bias_2=[0, 0], y=[[0, 1]]),
    loss="cross_entropy",
)


def _recursion(instance: Instance) -> float:
    return on_network(penalty.exact, dataclasses.replace(instance, activation="identity"))


def _white_without_biases(supply: Supply) -> Iterator[Instance]:
    for each in supply.networks(LINEAR, (3, 3, 3, 2)):
        x = np.linalg.qr(each.x)[0] * np.sqrt(len(each.x))
        biases = {name: 0 * array for name, array in each.arrays.items() if name.startswith("bias")}
        yield each.with_arrays(x=x, kernel=each["kernel"][: x.shape[1]], **biases)


def _over_paths(instance: Instance) -> float:
    kernels, total = [kernel for kernel, _ in instance.layers], 0.0
    for count in range(1, len(kernels) + 1):
        for layers in combinations(range(len(kernels)), count):
            stretches = [
                reduce(np.matmul, kernels[start:end], np.eye(len(kernels[start]))) ** 2
                for start, end in pairwise((0, *layers, len(kernels)))
            ]
            total += instance.noise_variance**count * reduce(np.matmul, stretches).sum()
    return total


def _at_one_layer(instance: Instance, layer: int) -> float:
    multipliers, chances = witnesses.network_masks(instance)
    alone = [each if depth == layer else 1 for depth, each in enumerate(multipliers)]
    clean, noisy = (
        witnesses.network_loss(instance, witnesses.forward(instance, each).z)
        for each in (None, alone)
    )
    return (chances @ noisy - clean).mean()


def _by_activity(instance: Instance) -> float:
    activity = (witnesses.forward(instance).inputs[-1] ** 2).mean(0)
    return instance.noise_variance * activity @ (instance.layers[-1][0] ** 2).sum(1)


def _away_from_kinks(supply: Supply) -> Iterator[Instance]:
    for each in supply.networks(_RELU, _WIDTHS, rows=4 * _ROWS):
        margins = np.abs(witnesses.logits(each)).min(1)
        rows = np.argsort(-margins)[:_ROWS]
        if (witnesses.logits(each)[rows] > 0).any():
            yield each.with_arrays(x=each.x[rows], y=each.y[rows])


def _gauss_newton(instance: Instance) -> float:
    amplitude = instance.arrays.get("amplitude", 1)
    return amplitude**2 * on_network(penalty.taylor, instance, hessian="gauss_newton")


def _squared_sensitivity(instance: Instance, labels: np.ndarray) -> np.ndarray:
    """(v/2)·Σ (h·∂loss/∂h)² over all dropped units, for each example with these one-hot labels."""
    passed = witnesses.forward(instance)
    errors = witnesses.backward(instance, passed, special.softmax(passed.z, axis=-1) - labels)
    layers = zip(passed.inputs, errors, instance.layers, strict=True)
    total = sum(((inputs * (error @ w.T)) ** 2).sum(-1) for inputs, error, (w, _) in layers)
    return instance.noise_variance / 2 * total


def _over_model_labels(instance: Instance) -> float:
    chances = special.softmax(witnesses.forward(instance).z, axis=-1)
    by_label = _squared_sensitivity(instance, np.eye(chances.shape[1])[:, None])
    return (chances.T * by_label).sum(0).mean()


def _gradient_variance(instance: Instance) -> np.ndarray:
    """For each example, the variance over masks of its gradient, summed over the kernels."""
    multipliers, chances = witnesses.network_masks(instance)
    passed = witnesses.forward(instance, multipliers)
    error = special.softmax(passed.z, axis=-1) - instance.y
    errors, total = witnesses.backward(instance, passed, error, multipliers), np.zeros(1)
    for factor, inputs, error in zip(multipliers, passed.inputs, errors, strict=True):
        gradients = (factor * inputs)[..., None] * error[..., None, :]
        spread = gradients - np.tensordot(chances, gradients, axes=1)
        total = total + chances @ (spread**2).sum((-1, -2))
    return total


@partial(jax.jit, static_argnums=0)
def _mixed_derivatives(activation: str, layers: list[KernelAndBias], x: Array, y: Array) -> Array:
    """Σ (∂²loss/∂kernel ∂ξ)² at ξ = 1, for each example."""

    def loss(layers: list[KernelAndBias], multipliers: list[Array], x: Array, y: Array) -> Array:
        z = network_function(activation)(layers, x[None], lambda at, h: h * multipliers[at])
        return -(y * jax.nn.log_softmax(z[0])).sum()

    def one_row(x: Array, y: Array) -> Array:
        ones = [jnp.ones((1, len(kernel))) for kernel, _ in layers]
        mixed = jax.jacfwd(jax.grad(loss), 1)(layers, ones, x, y)
        return jnp.stack([(block**2).sum() for by_site, _ in mixed for block in by_site]).sum()

    return jax.vmap(one_row)(x, y)


def _first_order_noise(instance: Instance) -> np.ndarray:
    squares = _mixed_derivatives(instance.activation, instance.layers, instance.x, instance.y)
    return instance["amplitude"] ** 2 * instance.noise_variance * np.asarray(squares)


CLAIMS = (
    Claim(
        name="deep-linear-recursion",
        statement="A deep linear network's penalty follows exactly from the recursion "
        "C ← Wᵀ(C + v·diag C)W on second moments.",
        tex=r"C_{l+1} = W_l^\top (C_l + v\,\mathrm{diag}\,C_l)\,W_l",
        assumptions="Linear layers, squared loss, and independent masks, each used once.",
        source="a standard calculation; Mianjy and Arora 2019 study this penalty",
        sides=("penalty", "recursion"),
        instances=lambda supply: supply.networks(LINEAR, (3, 3, 3, 2)),
        witness=witnesses.network_penalty,
        formula=_recursion,
        without=Without("linear layers", chain_of_two("relu", bias=-1, y=0)),
    ),
    Claim(
        name="path-regulariser",
        statement="A deep linear network's penalty has a term for each set of layers. That of all "
        "L layers is vᴸ times the sum, over paths, of the product of their squared weights.",
        tex=r"R = \sum_{S \neq \emptyset} v^{|S|} P_S,\qquad"
        r" P_{\mathrm{all}} = \sum_{\mathrm{paths}} \prod_l (W_l)_{i_l i_{l+1}}^2",
        assumptions="White inputs, no biases, squared loss, and masks that are each used once.",
        source="Mianjy and Arora 2019",
        sides=("penalty", "sum over sets of layers"),
        instances=_white_without_biases,
        witness=witnesses.network_penalty,
        formula=_over_paths,
        without=Without("white inputs", chain_of_two("identity", 0, 0).with_arrays(x=[[2]])),
    ),
    Claim(
        name="layers-superadditive",
        statement="In a deep linear network, the penalty of all layers is at least the sum of "
        "their penalties alone.",
        tex=r"R \geq \sum_l R_l",
        assumptions="Linear layers, squared loss, and independent masks, each used once.",
        source="a corollary of deep-linear-recursion",
        sides=("sum over layers", "penalty"),
        instances=lambda supply: supply.networks(LINEAR, (3, 3, 3, 2)),
        witness=witnesses.network_penalty,
        relation=Relation("≥"),
        formula=lambda each: sum(_at_one_layer(each, layer) for layer in range(len(each.layers))),
        without=Without("linear layers", chain_of_two("tanh", bias=0, y=0)),
    ),
    Claim(
        name="data-dependent-regulariser",
        statement="With dropout on the last hidden layer of any network, "
        "R = v·Σ_i mean(a_i²)·‖w_i‖² over its activities and outgoing weights.",
        tex=r"R = v \sum_i \mathrm{mean}(a_i^2)\,\Vert w_i\Vert^2",
        assumptions="Squared loss, and dropout on the last hidden layer alone.",
        source="Arora, Bartlett, Mianjy and Srebro 2021",
        sides=("penalty", "sum over units"),
        instances=lambda supply: supply.networks(("relu", "squared"), _WIDTHS),
        witness=lambda each: _at_one_layer(each, 1),
        formula=_by_activity,
        without=Without(
            "a clean first layer", chain_of_two("relu", bias=0, y=0), witnesses.network_penalty
        ),
    ),
    Claim(
        name="explicit-regulariser-dropout",
        statement="Under real dropout, a ReLU network's penalty is within 10% of the explicit "
        "regulariser.",
        tex=r"R \approx \frac{v}{2} \sum_l"
        r" \langle J_l^\top H J_l,\ \mathrm{diag}\,h_l^2 \rangle",
        assumptions="ReLU layers and cross-entropy, at any keep.",
        source="explicit-regulariser at t = 1, as it is used in practice",
        expected="refuted",
        sides=("penalty", "Gauss–Newton term"),
        instances=lambda supply: chain(
            supply.synthetic([_TWO_CLASSES.with_arrays(bias=[-1])]),
            supply.networks(_RELU, _WIDTHS, rows=_ROWS),
        ),
        witness=witnesses.network_penalty,
        relation=Relation("≈", 0.1),
        formula=_gauss_newton,
        note="Dropping a unit is a whole step however rarely it happens, and it crosses kinks.",
    ),
    Claim(
        name="explicit-regulariser",
        statement="With the noise scaled by t, a ReLU network's penalty is "
        "t²(v/2)·Σ_layers ⟨JᵀHJ, diag h²⟩ + O(t³).",
        tex=r"R = \frac{t^2 v}{2} \sum_l \langle J_l^\top H J_l,\ \mathrm{diag}\,h_l^2 \rangle"
        r" + O(t^3)",
        assumptions="Piecewise linear layers, no pre-activation at a kink, and masks "
        "that are each used once.",
        source=_WEI,
        sides=("stated order", "measured order"),
        instances=_away_from_kinks,
        witness=witnesses.network_penalty,
        relation=_THIRD_ORDER,
        formula=_gauss_newton,
        without=Without("a margin from the kinks", _TWO_CLASSES.with_arrays(bias=[-1])),
    ),
    Claim(
        name="explicit-regulariser-labels",
        statement="Under cross-entropy the explicit regulariser is a mean of squared gradients, "
        "over labels drawn from the model itself.",
        tex=r"\langle J^\top H J,\ \mathrm{diag}\,h^2 \rangle = \mathbb{E}_{c \sim P}"
        r"\,\Vert h \odot \nabla_h \ell_c \Vert^2",
        assumptions="Softmax cross-entropy, and labels drawn from the model's probabilities.",
        source=_WEI,
        sides=("mean squared gradient", "Gauss–Newton term"),
        instances=lambda supply: supply.networks(_RELU, _WIDTHS, rows=_ROWS),
        witness=_over_model_labels,
        formula=_gauss_newton,
        without=Without(
            "the model's own labels",
            _TWO_CLASSES,
            lambda each: _squared_sensitivity(each, each.y).mean(),
        ),
    ),
    Claim(
        name="implicit-gradient-noise",
        statement="Sampling masks adds noise to the gradient that the mean loss does not have. "
        "With the noise scaled by t, its variance is t²v·Σ_j ‖∇_W (h_j·∂loss/∂h_j)‖² + O(t³).",
        tex=r"\mathrm{tr}\,\mathrm{Cov}\,\nabla_W \ell = t^2 v \sum_j"
        r" \Vert \nabla_W (h_j\,\partial_{h_j} \ell) \Vert^2 + O(t^3)",
        assumptions="Smooth layers and a smooth loss.",
        source=_WEI,
        sides=("stated order", "measured order"),
        instances=lambda supply: supply.networks(("tanh", "cross_entropy"), _WIDTHS, rows=_ROWS),
        witness=_gradient_variance,
        relation=_THIRD_ORDER,
        formula=_first_order_noise,
        without=Without("smooth layers", _TWO_CLASSES.with_arrays(bias=[-1])),
    ),
)
