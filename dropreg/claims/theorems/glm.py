"""Claims about generalised linear models, whose loss is A(z) − y·z."""

from itertools import chain

import numpy as np
from scipy import special

from dropreg import penalty
from dropreg.claims import witnesses
from dropreg.claims.claim import Claim, Relation, Without
from dropreg.claims.instances import Instance, model, one_unit
from dropreg.claims.routes import logit_variance, on_head, quieter
from dropreg.claims.theorems.nonlinear import LOGISTIC, SOFTMAX

_POISSON = "exp", "poisson"
_WAGER = "Wager, Wang and Liang 2013, who treat dropout in these models"


def _log_partition_gap(instance: Instance) -> float:
    def log_partition(z: np.ndarray) -> np.ndarray:
        if instance.activation == "softmax":
            return special.logsumexp(z, axis=-1)
        return np.logaddexp(0, z).sum(-1)

    return witnesses.mean_change(log_partition, instance).mean()


def _fisher_weighted_l2(instance: Instance) -> float:
    mean = witnesses.output(instance)(witnesses.logits(instance))
    curvature = mean if instance.activation == "exp" else mean * (1 - mean)
    fisher = (instance.x**2).T @ curvature / len(instance.x)
    return instance.noise_variance / 2 * (fisher * instance["kernel"] ** 2).sum()


def _penalty_under_one_mask(instance: Instance) -> float:
    loss = witnesses.loss(instance)
    return (witnesses.mean_over_one_mask(loss, instance) - loss(witnesses.logits(instance))).mean()


CLAIMS = (
    Claim(
        name="glm-label-free",
        statement="For a generalised linear model with log-partition A, R = E A(z) − A(μ), "
        "whatever the labels are.",
        tex=r"R = \mathbb{E}\,A(z) - A(\mu)",
        assumptions="The loss is A(z) − y·z: the link is the canonical one.",
        source=_WAGER,
        sides=("penalty, given the labels", "E A(z) − A(μ)"),
        instances=lambda supply: supply.heads([LOGISTIC, SOFTMAX]),
        witness=witnesses.true_penalty,
        formula=_log_partition_gap,
        without=Without("the canonical link", one_unit("sigmoid", bias=-1, y=0.5)),
    ),
    Claim(
        name="glm-fisher-l2",
        statement="For small noise, a generalised linear model's penalty is L2 weighted by the "
        "diagonal of the Fisher information: within 2% once s ≤ 0.01.",
        tex=r"R \approx \frac{v}{2} \sum_j \mathrm{mean}(A''(\mu)\,x_j^2)\,W_j^2",
        assumptions="The canonical link, small noise, and a keep from 0.05 to 0.95.",
        source="Wager, Wang and Liang 2013, abstract",
        expected="approximate",
        sides=("penalty", "Fisher-weighted L2"),
        instances=lambda supply: (quieter(e, 0.01) for e in supply.heads([LOGISTIC, _POISSON])),
        witness=witnesses.true_penalty,
        relation=Relation("≈", 0.02),
        formula=_fisher_weighted_l2,
        without=Without("small noise", one_unit("sigmoid", -1, 1, loss="cross_entropy")),
    ),
    Claim(
        name="logistic-bound",
        statement="The penalty of logistic regression lies between 0 and s²/8.",
        tex=r"0 \leq R \leq \frac{1}{8}\,\mathrm{mean}\,s^2",
        assumptions="A sigmoid head under cross-entropy. Several outputs add up.",
        source=_WAGER,
        sides=("0 or penalty", "penalty or s²/8"),
        instances=lambda supply: chain(
            supply.synthetic([quieter(one_unit("sigmoid", -1, 1, loss="cross_entropy"), 0.1)]),
            supply.heads([LOGISTIC], full_width=True),
        ),
        witness=witnesses.true_penalty,
        relation=Relation("∈"),
        formula=lambda each: (0, logit_variance(each).sum(1).mean() / 8),
        without=Without("cross-entropy", one_unit("sigmoid", bias=-3, y=1)),
    ),
    Claim(
        name="poisson-product",
        statement="The penalty of Poisson regression is exactly a product over the inputs.",
        tex=r"R = e^{b} \prod_j (q + p\,e^{x_j W_j/p}) - e^{\mu}",
        assumptions="An exp head under the Poisson loss, and independent masks.",
        source=_WAGER,
        sides=("penalty", "product"),
        instances=lambda supply: supply.random([_POISSON]),
        witness=witnesses.true_penalty,
        formula=on_head(penalty.exact),
        without=Without(
            "independent masks",
            model("minimal", [[1, 1]], [[0]], [([[0.5], [0.5]], [0])], 0.5, *_POISSON),
            _penalty_under_one_mask,
        ),
    ),
)
