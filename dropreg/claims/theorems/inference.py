"""Claims about replacing the ensemble of thinned networks by the single network."""

from collections.abc import Iterable
from itertools import chain

import numpy as np
from jax import Array
from scipy import special

from dropreg.claims import witnesses
from dropreg.claims.claim import Claim, Relation, Without
from dropreg.claims.instances import Instance, chain_of_two, one_unit
from dropreg.claims.routes import quieter, row_by_row
from dropreg.claims.supply import Supply
from dropreg.claims.theorems.linear import LINEAR
from dropreg.claims.theorems.nonlinear import LOGISTIC, SOFTMAX
from dropreg.models.head import Head
from dropreg.penalty.gaps import inference_gap

_CLASSIFIERS = [LOGISTIC, SOFTMAX]


def _quiet_heads(supply: Supply) -> Iterable[Instance]:
    return (quieter(each, 0.002) for each in supply.heads([*_CLASSIFIERS, ("tanh", "squared")]))


def _taylor_gap(head: Head, x: Array, _: Array, *, keep: Array) -> Array:
    return inference_gap(head, x, keep=keep).taylor


def _normalised(instance: Instance, mean_logs: np.ndarray) -> np.ndarray:
    mean = special.softmax(mean_logs, axis=-1)
    return mean if instance.activation == "softmax" else mean[..., 0]


def _geometric_mean(instance: Instance) -> np.ndarray:
    logs = witnesses.mean_over_masks(lambda z: witnesses.log_probabilities(instance, z), instance)
    return _normalised(instance, logs)


def _geometric_mean_past_relu(instance: Instance) -> np.ndarray:
    def logs(z: np.ndarray) -> np.ndarray:
        return witnesses.log_probabilities(instance, np.maximum(z, 0))

    return _normalised(instance, witnesses.mean_over_masks(logs, instance))


def _single_head(instance: Instance) -> Array:
    return instance.head(instance.x)


def _ensemble(instance: Instance) -> np.ndarray:
    multipliers, chances = witnesses.network_masks(instance)
    return np.tensordot(chances, witnesses.forward(instance, multipliers).z, axes=1)


def _mean_squared_distance(instance: Instance) -> np.ndarray:
    output = witnesses.output(instance)
    clean = output(witnesses.logits(instance))
    return witnesses.mean_over_masks(lambda z: ((output(z) - clean) ** 2).sum(-1), instance)


def _squared_gap(instance: Instance) -> np.ndarray:
    return (np.asarray(inference_gap(instance.head, instance.x, keep=instance.keep).gap) ** 2).sum(
        1
    )


CLAIMS = (
    Claim(
        name="inference-gap-taylor",
        statement="For small noise, E φ(z) − φ(μ) ≈ ½φ″(μ)s²: once s ≤ 0.002, within 5% of the "
        "largest gap among the examples.",
        tex=r"\mathbb{E}\,\varphi(z) - \varphi(\mu) \approx \frac{1}{2}\varphi''(\mu)\,s^2",
        assumptions="φ has a bounded third derivative, and the noise is small.",
        source="Soumare et al. 2021, the proof of eq. 19",
        expected="approximate",
        sides=("inference gap", "Taylor term"),
        instances=_quiet_heads,
        witness=lambda each: witnesses.mean_change(witnesses.output(each), each),
        relation=Relation("≈", 0.05),
        formula=row_by_row(_taylor_gap),
        without=Without("a smooth activation", quieter(one_unit("relu", bias=-1, y=0), 0.002)),
    ),
    Claim(
        name="weight-scaling-geometric",
        statement="For a sigmoid or softmax head, the normalised geometric mean over masks "
        "is φ(μ).",
        tex=r"\frac{\exp \mathbb{E} \log \varphi_c(z)}{\sum_k \exp \mathbb{E} \log \varphi_k(z)}"
        r" = \varphi_c(\mu)",
        assumptions="The logits are linear in the masks.",
        source="Soumare et al. 2021, section 4.2, read as a geometric mean. Often credited to "
        "Baldi and Sadowski 2013, which we could not confirm",
        sides=("geometric mean", "single network"),
        instances=lambda supply: supply.heads(_CLASSIFIERS),
        witness=_geometric_mean,
        formula=_single_head,
        without=Without(
            "logits linear in the masks", one_unit("sigmoid", -1, 1), _geometric_mean_past_relu
        ),
    ),
    Claim(
        name="weight-scaling-arithmetic",
        statement="For a sigmoid or softmax head, the arithmetic mean over masks is φ(μ).",
        tex=r"\mathbb{E}\,\varphi(z) = \varphi(\mu)",
        assumptions="The logits are linear in the masks.",
        source="Soumare et al. 2021, section 4.2, read as an arithmetic mean",
        expected="refuted",
        sides=("arithmetic mean", "single network"),
        instances=lambda supply: chain(
            supply.synthetic([one_unit("sigmoid", bias=0, y=1)]), supply.heads(_CLASSIFIERS)
        ),
        witness=lambda each: witnesses.mean_over_masks(witnesses.output(each), each),
        formula=_single_head,
        note="The two differ by the inference gap.",
    ),
    Claim(
        name="inference-gap-linear",
        statement="A linear network of any depth has no inference gap.",
        tex=r"\mathbb{E}\,F(x;\,\xi) = F(x;\,1)",
        assumptions="Linear layers, with independent masks that are each used once.",
        source="a standard fact; the inference gap is the subject of Ma et al. 2017",
        sides=("mean output", "single network"),
        instances=lambda supply: supply.networks(LINEAR, (3, 3, 3, 2)),
        witness=_ensemble,
        formula=lambda each: witnesses.forward(each).z,
        without=Without("linear layers", chain_of_two("relu", bias=-1, y=0)),
    ),
    Claim(
        name="inference-gap-penalty",
        statement="The squared inference gap is at most the mean squared distance from the thinned "
        "networks to the single one, so that distance can serve as a penalty on the gap.",
        tex=r"\Vert \mathbb{E}\,\varphi(z) - \varphi(\mu)\Vert^2"
        r" \leq \mathbb{E}\,\Vert \varphi(z) - \varphi(\mu)\Vert^2",
        assumptions="None.",
        source="Jensen's inequality; Ma et al. 2017 regularise with a measure of the gap",
        sides=("squared gap", "mean squared distance"),
        instances=lambda supply: chain(
            supply.synthetic(one_unit("sigmoid", 0, 0, keep=keep) for keep in (0.05, 0.95)),
            supply.random([SOFTMAX]),
            supply.fitted(_CLASSIFIERS),
        ),
        witness=_mean_squared_distance,
        relation=Relation("≥"),
        formula=_squared_gap,
    ),
)
