"""Everything that defines one training run, apart from its data and its key."""

import dataclasses
from typing import Any

import numpy as np
import optax

from dropreg.core.aliases import PyTree
from dropreg.core.checks import check_count, check_name, is_traced
from dropreg.networks.network import Network, layers_of
from dropreg.networks.regularizer import Regularizer, Strengths
from dropreg.training.optimizers import DEFAULT_LEARNING_RATES

LEARNING_RATE, MOMENTUM = ("learning_rate", ""), ("momentum", "")
SOLVE = "solve"


@dataclasses.dataclass(frozen=True, eq=False)
class Setting:
    """A model and how to train it. `fit` takes these fields as keywords, and `sweep` a list.

    Attributes:
        model: One of dropreg's models.
        regularizer: Its regularisers.
        optimizer: "sgd", "adam", or any optax transformation. For a linear model, "solve" finds
            the optimum, and has no use for a rate, epochs, batches or `init`.
        learning_rate: 0.01 for SGD and 0.001 for Adam by default. An optax transformation has its
            own, and this one then only scales `weight_decay`.
        momentum: For SGD.
        epochs: The most passes over the data.
        batch_size: Rows in a step. The last batch of an epoch may be shorter.
        patience: Stop after this many epochs without a lower validation loss, and return the
            weights that had the lowest.
        shuffle: Visit rows in a new order each epoch.
        init: A fitted model or Flax variables. Layers of the same name start from its weights.
        row_space: Allow the row-space path, where it is exact.
        compute_dtype: "float32", or "bfloat16" for the training steps' matrix products. Weights,
            losses and the optimiser's state stay in float32.
    """

    model: Network
    _: dataclasses.KW_ONLY
    regularizer: Regularizer = dataclasses.field(default_factory=Regularizer)
    optimizer: str | optax.GradientTransformation = "sgd"
    learning_rate: float | None = None
    momentum: float = 0.0
    epochs: int = 100
    batch_size: int = 32
    patience: int | None = None
    shuffle: bool = True
    init: PyTree = dataclasses.field(default=None, repr=False)
    row_space: bool = True
    compute_dtype: str = "float32"

    def __post_init__(self) -> None:
        if not isinstance(self.model, Network):
            raise TypeError(
                f"model must be one of dropreg's models, such as MLP; got {self.model!r}"
            )
        if self.regularizer is None:
            object.__setattr__(self, "regularizer", Regularizer())
        if not isinstance(self.regularizer, Regularizer):
            raise TypeError(f"regularizer must be a dropreg.Regularizer, got {self.regularizer!r}")
        if isinstance(self.optimizer, optax.MultiSteps):
            object.__setattr__(self, "optimizer", self.optimizer.gradient_transformation())
        for field in ("epochs", "batch_size"):
            check_count(field, getattr(self, field))
        if self.patience is not None:
            check_count("patience", self.patience)
        check_name("compute_dtype", self.compute_dtype, ("float32", "bfloat16"))
        rate = self.learning_rate
        if callable(rate):
            raise TypeError("learning_rate is a number; for a schedule pass an optax optimizer")
        if rate is not None and not is_traced(rate) and not 0 < rate < np.inf:
            raise ValueError(f"learning_rate must be positive and finite, got {rate}")
        if not is_traced(self.momentum) and not 0 <= self.momentum < 1:
            raise ValueError(f"momentum must lie in [0, 1), got {self.momentum}")

        numbers = self.numbers()
        if MOMENTUM in numbers and self.optimizer != "sgd":
            raise ValueError("momentum applies only to optimizer='sgd'")
        decays = any(field == "weight_decay" for field, _ in numbers)
        if not isinstance(self.optimizer, optax.GradientTransformation):
            check_name("optimizer", self.optimizer, [*DEFAULT_LEARNING_RATES, SOLVE])
            if self.solves and (obstacle := self.why_unsolvable()):
                raise ValueError(f"optimizer='solve' {obstacle}")
        elif decays != (rate is not None):
            raise ValueError(
                "an optax optimizer has its own learning rate; give learning_rate with it only, "
                "and always, to scale weight_decay"
            )

    @property
    def solves(self) -> bool:
        return isinstance(self.optimizer, str) and self.optimizer == SOLVE

    def why_unsolvable(self) -> str | None:
        fields = {field for field, _ in self.regularizer.strengths(self.model)}
        objective, penalty = self.model.objective, self.regularizer.penalty
        # Softmax's Gaussian rule is not smooth, and the Taylor term is convex only if it is exact.
        convex = ["exact"] + ["gaussian"] * objective.separable
        convex += ["taylor"] * (objective.loss == "squared")
        obstacles = {
            "is for linear, logistic, softmax and Poisson regression": (
                len(layers_of(self.model)) > 1
                or (objective.loss == "squared" and objective.activation != "identity")
            ),
            "takes only l1, l2 and keep as regularisers": fields - {"l1", "l2", "keep"},
            f"draws no masks, so this model's dropout needs a penalty among {convex}": (
                "keep" in fields and penalty not in convex
            ),
            "takes no learning_rate or patience": self.learning_rate or self.patience,
        }
        return next((reason for reason, applies in obstacles.items() if applies), None)

    def numbers(self) -> Strengths:
        """What is traced, so that settings which differ only in these share a compiled program."""
        numbers = self.regularizer.strengths(self.model)
        default = DEFAULT_LEARNING_RATES.get(str(self.optimizer), 0.0)
        numbers[LEARNING_RATE] = default if self.learning_rate is None else self.learning_rate
        if is_traced(self.momentum) or self.momentum:
            numbers[MOMENTUM] = self.momentum
        return numbers

    def summary(self) -> dict[str, Any]:
        """The options as plain values, to be saved with the result."""
        if self.solves:
            return {"optimizer": SOLVE}
        fields = "momentum", "epochs", "batch_size", "patience", "shuffle"
        named = isinstance(self.optimizer, str)
        unusual = {} if self.compute_dtype == "float32" else {"compute_dtype": self.compute_dtype}
        return (
            {field: getattr(self, field) for field in fields}
            | unusual
            | {
                "optimizer": self.optimizer if named else "optax",
                "learning_rate": self.numbers()[LEARNING_RATE] if named else self.learning_rate,
            }
        )
