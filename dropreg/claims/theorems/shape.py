"""Claims about the penalty's shape, as a function of the weights, of keep and of the masks."""

import dataclasses
from collections.abc import Iterable
from itertools import chain

import numpy as np

from dropreg import penalty
from dropreg.claims import witnesses
from dropreg.claims.claim import Claim, Relation, Without
from dropreg.claims.instances import Instance, model, one_unit
from dropreg.claims.routes import on_head
from dropreg.claims.supply import Supply
from dropreg.claims.theorems.linear import LINEAR
from dropreg.claims.theorems.nonlinear import LOGISTIC, SOFTMAX

_HELMBOLD = "Helmbold and Long 2015 show that it fails"
_exact = on_head(penalty.exact)


def _logistic(supply: Supply, weights: list[float]) -> Iterable[Instance]:
    minimal = model("minimal", [[1] * len(weights)], [[1]], [(np.c_[weights], [0])], 0.5, *LOGISTIC)
    return chain(supply.synthetic([minimal]), supply.heads([LOGISTIC]))


def _doubled(instance: Instance, rows: slice) -> Instance:
    kernel = instance["kernel"].copy()
    kernel[rows] *= 2
    return instance.with_arrays(kernel=kernel)


def _under_dropconnect(instance: Instance) -> float:
    kernel, loss = instance["kernel"], witnesses.loss(instance)
    multipliers, chances = witnesses.all_masks(kernel.size, instance.keep)
    z = instance.x @ (multipliers.reshape(-1, *kernel.shape) * kernel) + instance["bias"]
    return (chances @ loss(z) - loss(witnesses.logits(instance))).mean()


CLAIMS = (
    Claim(
        name="logistic-penalty-monotone",
        statement="The logistic penalty grows with the size of each weight, as L2 does.",
        tex=r"R(2W_1, W_2, \ldots) \geq R(W_1, W_2, \ldots)",
        assumptions="A sigmoid head under cross-entropy.",
        source=_HELMBOLD,
        expected="refuted",
        sides=("penalty", "penalty with one weight doubled"),
        instances=lambda supply: _logistic(supply, [1, 4]),
        witness=lambda each: witnesses.true_penalty(_doubled(each, slice(1))),
        relation=Relation("≥"),
        formula=_exact,
        note="A larger weight can make the prediction so confident that noise matters less.",
    ),
    Claim(
        name="logistic-penalty-convex",
        statement="The logistic penalty is convex in the weights, as L2 is.",
        tex=r"R(W) \leq \frac{1}{2}\,[R(0) + R(2W)]",
        assumptions="A sigmoid head under cross-entropy.",
        source=_HELMBOLD,
        expected="refuted",
        sides=("penalty", "mean of the ends"),
        instances=lambda supply: _logistic(supply, [2]),
        witness=witnesses.true_penalty,
        relation=Relation("≤"),
        formula=lambda each: _exact(_doubled(each, slice(None))) / 2,
        note="The loss plus the penalty is convex all the same.",
    ),
    Claim(
        name="keep-monotone",
        statement="If a head's loss is convex in its logits, its penalty grows as keep falls.",
        tex=r"p' \leq p \ \Rightarrow\ R(p) \leq R(p')",
        assumptions="A loss that is convex in the logits, and logits that are linear in the masks.",
        source="Jensen's inequality",
        sides=("penalty", "penalty at a keep 1% lower"),
        instances=lambda supply: supply.heads([LINEAR, LOGISTIC, SOFTMAX]),
        witness=witnesses.true_penalty,
        relation=Relation("≤"),
        formula=lambda each: _exact(dataclasses.replace(each, keep=0.99 * each.keep)),
        without=Without("a convex loss", one_unit("relu", bias=-1, y=1, keep=0.8)),
    ),
    Claim(
        name="dropconnect-separable",
        statement="If a head's loss is a sum over its outputs, DropConnect has the same penalty as "
        "dropout at the same keep.",
        tex=r"\mathbb{E}\,f(x\,(M \odot W) + b) = \mathbb{E}\,f((\xi \odot x)\,W + b)",
        assumptions="Each term of the loss depends on one logit.",
        source="DropConnect is from Wan et al. 2013",
        sides=("under DropConnect", "under dropout"),
        instances=lambda supply: chain(
            *(supply.networks(kind, (3, 3)) for kind in (LINEAR, LOGISTIC, ("relu", "squared")))
        ),
        witness=_under_dropconnect,
        formula=_exact,
        without=Without(
            "a loss that separates",
            model("minimal", [[1]], [[1, 0]], [([[1, 1]], [0, 0])], 0.5, *SOFTMAX),
        ),
    ),
)
