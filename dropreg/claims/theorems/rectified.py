"""Ways in which dropout in ReLU networks is unlike L2."""

from collections.abc import Iterator
from itertools import chain, product

import numpy as np

from dropreg import penalty
from dropreg.claims import witnesses
from dropreg.claims.claim import Claim, Relation, Without
from dropreg.claims.instances import Instance, chain_of_two, model, one_unit
from dropreg.claims.routes import on_network
from dropreg.claims.supply import Supply

_RELU, _WIDTHS = ("relu", "squared"), (3, 4, 2)
_HELMBOLD = "Helmbold and Long 2017, abstract"


def _averaging(source: str, width: int, depth: int, keep: float, inputs: np.ndarray) -> Instance:
    """Every unit takes the mean of the layer before, whose units are all equal."""
    layers = [(np.full((width, k), 1 / width), np.zeros(k)) for k in [width] * (depth - 1) + [1]]
    return model(
        source, np.outer(inputs, np.ones(width)), 0 * inputs[:, None], layers, keep, *_RELU
    )


def _deepening(supply: Supply) -> Iterator[Instance]:
    shapes = [(1, 1), (1, 10), (3, 3), (2, 2), (2, 5)]
    for (width, depth), keep in product(shapes, (0.3, 0.8)):
        yield _averaging("random", width, depth, keep, supply.rng.uniform(0, 2, 4))


def _growth(instance: Instance) -> float:
    factor = 1 + instance.noise_variance / instance.x.shape[1]
    return (instance.x.mean(1) ** 2).mean() * (factor ** len(instance.layers) - 1)


def _with_factors(supply: Supply) -> Iterator[Instance]:
    for each in supply.networks(_RELU, _WIDTHS):
        yield each.with_arrays(factors=10 ** supply.rng.uniform(-1, 1, _WIDTHS[1]))


def _rescaled_penalty(instance: Instance) -> float:
    factors = instance["factors"]
    rescaled = instance.with_arrays(
        kernel=instance["kernel"] * factors,
        bias=instance["bias"] * factors,
        kernel_2=instance["kernel_2"] / factors[:, None],
    )
    return on_network(penalty.exact, rescaled)


CLAIMS = (
    Claim(
        name="relu-penalty-nonnegative",
        statement="In a ReLU network the penalty is never negative, as L2 is not.",
        tex=r"R \geq 0",
        assumptions="ReLU layers and squared loss.",
        source="its failure is often credited to Helmbold and Long 2017, whose abstract does not "
        "state it",
        expected="refuted",
        sides=("0", "penalty"),
        instances=lambda supply: chain(
            supply.synthetic([one_unit("relu", bias=-1, y=1)]), supply.heads([_RELU])
        ),
        witness=witnesses.true_penalty,
        relation=Relation("≥"),
        formula=lambda _: 0.0,
        note="Noise can wake a unit that is off, and so move the output towards the target.",
    ),
    Claim(
        name="relu-penalty-depth",
        statement="In a ReLU network of width K whose weights are all 1/K, the penalty grows "
        "exponentially with the depth L, while ‖W‖² grows linearly.",
        tex=r"R = \mathrm{mean}(x^2)\,[(1 + v/K)^L - 1],\qquad \Vert W\Vert^2 = L - 1 + 1/K",
        assumptions="Equal inputs that are not negative, no biases, squared loss, and dropout on "
        "the input of every layer, with each mask used once.",
        source=f"{_HELMBOLD}, for the exponential growth",
        sides=("penalty", "exponential"),
        instances=lambda supply: supply.synthetic(_deepening(supply)),
        witness=witnesses.network_penalty,
        formula=_growth,
        without=Without("inputs of at least 0", _averaging("minimal", 1, 2, 0.5, -np.ones(1))),
    ),
    Claim(
        name="relu-rescaling",
        statement="Multiplying a ReLU unit's incoming weights by c > 0 and dividing its outgoing "
        "ones by c leaves the penalty unchanged, though it changes ‖W‖².",
        tex=r"R(c\,u_i,\ c\,b_i,\ w_i/c) = R(u_i,\ b_i,\ w_i)",
        assumptions="A positively homogeneous activation.",
        source=_HELMBOLD,
        sides=("penalty", "penalty after rescaling"),
        instances=_with_factors,
        witness=witnesses.network_penalty,
        formula=_rescaled_penalty,
        without=Without("ReLU", chain_of_two("tanh", bias=0, y=0).with_arrays(factors=[2])),
    ),
)
