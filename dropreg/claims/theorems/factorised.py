"""Claims about y ≈ xUW, with dropout on the one linear hidden layer."""

import dataclasses
from collections.abc import Iterator

import numpy as np
from scipy import optimize

from dropreg.claims import witnesses
from dropreg.claims.claim import Claim, Relation, Without
from dropreg.claims.instances import Instance, model
from dropreg.claims.supply import Supply
from dropreg.claims.theorems.linear import LINEAR

_ASSUMED = (
    "One linear hidden layer, at least as wide as the target's rank; white inputs, squared loss, "
    "and no biases."
)
# Training stops where the loss no longer falls in float64, so the weights have half the digits.
_TRAINED = Relation("=", 1e-5)
_SHAKE = 0.05


def _white(supply: Supply) -> Iterator[Instance]:
    for each in supply.networks(LINEAR, (4, 4, 3), keeps=(0.3, 0.5, 0.8)):
        x = np.linalg.qr(each.x)[0] * np.sqrt(len(each.x))
        kernel = each["kernel"][: x.shape[1]]
        yield each.with_arrays(x=x, kernel=kernel, bias=np.zeros(4), bias_2=np.zeros(3))


def _two_units(x: float, keep: float) -> Instance:
    return model("minimal", [[x]], [[1]], [([[1, 0]], [0, 0]), ([[1], [0.1]], [0])], keep)


def _dropout_loss(
    instance: Instance, first: np.ndarray, second: np.ndarray
) -> tuple[float, np.ndarray]:
    """The mean loss over all masks, and its gradient in both kernels."""
    multipliers, chances = witnesses.all_masks(len(second), instance.keep)
    hidden = multipliers[:, None] * (instance.x @ first)
    residual = hidden @ second - instance.y
    error = 2 * chances[:, None, None] * residual / len(instance.x)
    into_hidden = (multipliers[:, None] * (error @ second.T)).sum(0)
    gradients = instance.x.T @ into_hidden, (hidden.mT @ error).sum(0)
    return (error * residual).sum() / 2, np.concatenate(gradients, axis=None)


def _true_penalty(instance: Instance) -> float:
    clean = witnesses.network_loss(instance, witnesses.forward(instance).z).mean()
    return _dropout_loss(instance, instance["kernel"], instance["kernel_2"])[0] - clean


def _train(instance: Instance) -> tuple[np.ndarray, np.ndarray]:
    first, second = instance["kernel"], instance["kernel_2"]

    def unpack(flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return flat[: first.size].reshape(first.shape), flat[first.size :].reshape(second.shape)

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        return _dropout_loss(instance, *unpack(flat))

    def descend(start: np.ndarray) -> optimize.OptimizeResult:
        options = {"ftol": 0, "gtol": 1e-12, "maxcor": 30}
        return optimize.minimize(objective, start, jac=True, method="L-BFGS-B", options=options)

    def balanced(flat: np.ndarray) -> np.ndarray:
        """The same network, with each unit's incoming and outgoing norms equal."""
        into, out = unpack(flat)
        factors = np.sqrt(np.hypot(np.linalg.norm(out, axis=1), 1e-9))
        factors /= np.sqrt(np.hypot(np.linalg.norm(into, axis=0), 1e-9))
        return np.concatenate([into * factors, out / factors[:, None]], axis=None)

    # A run can stall near a saddle, or where a unit's two norms have drifted far apart. So it is
    # balanced, shaken and resumed for as long as that helps.
    rng = np.random.default_rng(instance.seed)
    best = descend(np.concatenate([first, second], axis=None))
    while (shaken := descend(rng.normal(balanced(best.x), _SHAKE))).fun < best.fun - 1e-14:
        best = shaken
    return unpack(best.x)


def _unit_sizes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.linalg.norm(first, axis=0) * np.linalg.norm(second, axis=1)


def _sum_over_units(instance: Instance) -> float:
    sizes = _unit_sizes(instance["kernel"], instance["kernel_2"])
    return instance.noise_variance * (sizes**2).sum()


def _with_two_copies(instance: Instance, adapted: bool = True) -> float:
    copies = {name: np.tile(instance[name], 2) for name in ("kernel", "bias")}
    doubled = instance.with_arrays(**copies, kernel_2=np.tile(instance["kernel_2"] / 2, (2, 1)))
    keep = instance.keep / (2 - instance.keep) if adapted else instance.keep
    return _true_penalty(dataclasses.replace(doubled, keep=keep))


def _shrunk_values(instance: Instance) -> np.ndarray:
    values = np.linalg.svdvals(instance.x.T @ instance.y / len(instance.x))
    v, width = instance.noise_variance, len(instance["kernel_2"])
    # One threshold for each count of survivors. The consistent one is the largest.
    thresholds = v * values.cumsum() / (width + v * np.arange(1, len(values) + 1))
    return np.maximum(values - thresholds.max(), 0)


CLAIMS = (
    Claim(
        name="hidden-linear-penalty",
        statement="With one linear hidden layer, R = v·Σ_i ‖u_i‖²‖w_i‖² over the hidden units' "
        "incoming and outgoing weights.",
        tex=r"R = v \sum_i \Vert u_i\Vert^2\,\Vert w_i\Vert^2",
        assumptions="White inputs, squared loss, no hidden bias, and dropout on the hidden layer.",
        source="Mianjy, Arora and Vidal 2018",
        sides=("penalty", "sum over units"),
        instances=_white,
        witness=_true_penalty,
        formula=_sum_over_units,
        without=Without("white inputs", _two_units(x=2, keep=0.5)),
    ),
    Claim(
        name="adaptive-rate",
        statement="Splitting each hidden unit into c copies divides the penalty by c, unless keep "
        "is lowered to p/(c − (c − 1)p), which leaves it as it was.",
        tex=r"p(c) = \frac{p}{c - (c - 1)\,p} \ \Rightarrow\ R_c = R_1",
        assumptions="One linear hidden layer, squared loss, and dropout on that layer.",
        source="Cavazza et al. 2018",
        sides=("penalty of two copies", "penalty of one"),
        instances=_white,
        witness=_with_two_copies,
        formula=_sum_over_units,
        without=Without(
            "the adapted keep",
            _two_units(x=1, keep=0.5),
            lambda each: _with_two_copies(each, False),
        ),
    ),
    Claim(
        name="equalised-weights",
        statement="Training with dropout gives each of the r hidden units the same ‖u_i‖‖w_i‖: "
        "the nuclear norm of the optimal UW, over r.",
        tex=r"\Vert u_i\Vert\,\Vert w_i\Vert = \frac{1}{r}\Vert UW\Vert_*,"
        r"\qquad R = \frac{v}{r}\Vert UW\Vert_*^2",
        assumptions=f"Keep is below 1. {_ASSUMED}",
        source="Mianjy, Arora and Vidal 2018",
        sides=("trained ‖u_i‖‖w_i‖", "predicted"),
        instances=_white,
        witness=lambda each: _unit_sizes(*_train(each)),
        relation=_TRAINED,
        formula=lambda each: _shrunk_values(each).sum() / len(each["kernel_2"]),
        without=Without("dropout", _two_units(x=1, keep=1).with_arrays(kernel_2=[[1], [0]])),
    ),
    Claim(
        name="nuclear-norm-shrinkage",
        statement="Training with dropout soft-thresholds the singular values σ_i of the "
        "least-squares map, at a level set by the ρ that survive.",
        tex=r"\sigma_i(UW) = (\sigma_i - \alpha)_+,"
        r"\qquad \alpha = \frac{v\,(\sigma_1 + \cdots + \sigma_\rho)}{r + v\rho}",
        assumptions=_ASSUMED,
        source="Mianjy, Arora and Vidal 2018",
        sides=("trained singular value", "predicted"),
        instances=_white,
        witness=lambda each: np.linalg.svdvals(np.matmul(*_train(each))),
        relation=_TRAINED,
        formula=_shrunk_values,
        without=Without("white inputs", _two_units(x=2, keep=0.5)),
    ),
)
