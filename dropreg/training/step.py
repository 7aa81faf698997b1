"""One training step, as a pure function."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from dropreg.core.aliases import PyTree
from dropreg.core.checks import as_real_array, check_finite, check_inputs, check_key, valid_keep
from dropreg.core.masks import as_threefry
from dropreg.core.numerics import full_precision
from dropreg.core.objective import Objective
from dropreg.core.targets import Targets, check_targets
from dropreg.networks.network import INPUT, Network, Training, Wiring
from dropreg.networks.regularizer import Regularizer, Strengths, constrain, decay, penalties
from dropreg.training.marginal import marginal_penalties
from dropreg.training.optimizers import get_optimizer
from dropreg.training.response import Weighted
from dropreg.training.setting import LEARNING_RATE, MOMENTUM, Setting

Metrics = dict[str, Array]


class State(NamedTuple):
    """Flax variables ("params", and "batch_stats" under batch norm) and the optimiser's state."""

    variables: dict[str, PyTree]
    optimizer: optax.OptState


def model_targets(
    model: Network, y: ArrayLike, rows: int, dtype: DTypeLike, argument: str = "y"
) -> Targets:
    shape = rows, model.outputs
    return check_targets(model.objective, y, shape, dtype, argument=argument, may_ignore=False)


def check_model_targets(
    model: Network, y: ArrayLike | None, rows: int, argument: str = "y"
) -> Array | np.ndarray | None:
    """They stay in the form in which they were given."""
    if model.unsupervised != (y is None):
        need = "takes no targets" if model.unsupervised else "needs targets"
        raise ValueError(f"{argument}: {type(model).__name__} {need}")
    if y is not None:
        y = as_real_array(argument, y)
        model_targets(model, y, rows, np.float32, argument)
    return y


def row_accuracies(objective: Objective, z: Array, y: Array) -> Array:
    if objective.activation == "softmax":
        return (z.argmax(1) == y.argmax(1)).astype(z.dtype)
    return ((z > 0) == (y > 0.5)).astype(z.dtype).mean(1)


def batch_metrics(
    model: Network,
    variables: PyTree,
    x: Array,
    y: PyTree,
    mask: Array,
    training: Training | None = None,
    penalty: str | None = None,
    bfloat16: bool = False,
) -> tuple[Metrics, PyTree]:
    """Means over the real rows of a batch, and the new batch statistics.

    With `penalty`, that route's value is added to the loss, and no masks are drawn.
    """
    wiring = Wiring(None if penalty else training, bfloat16)
    outputs, statistics = model.apply(
        variables, x, wiring, method="forward", mutable=["batch_stats"]
    )
    z, rows = outputs.logits, {}
    y, weights = y if isinstance(y, Weighted) else (y, None)
    if model.unsupervised:
        rows["loss"] = ((z - x) ** 2).mean(1)
    else:
        targets = model_targets(model, y, len(z), z.dtype)
        y = model.objective.dense(targets.y, z)
        rows["loss"] = model.objective.value(z, y).sum(1) * targets.weights
    if penalty and training and training.keep:
        rows["loss"] += marginal_penalties(penalty, model, variables, training, x, targets, outputs)
    if weights is not None:
        rows["loss"] *= weights.astype(z.dtype)
    if model.objective.classifies:
        rows["accuracy"] = row_accuracies(model.objective, z, y)
    if outputs.reconstruction is not None:
        rows["reconstruction"] = ((outputs.reconstruction - x) ** 2).mean(1)
    real = mask.astype(z.dtype)
    return {name: (real * values).sum() / real.sum() for name, values in rows.items()}, statistics


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Recipe:
    """A setting as a pytree: the structure is static and the numbers are traced."""

    numbers: Strengths
    model: Network = dataclasses.field(metadata={"static": True})
    optimizer: str | optax.GradientTransformation = dataclasses.field(metadata={"static": True})
    penalty: str | None = dataclasses.field(metadata={"static": True})
    compute_dtype: str = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(setting: Setting) -> "Recipe":
        return Recipe(
            setting.numbers(),
            setting.model,
            setting.optimizer,
            setting.regularizer.penalty,
            setting.compute_dtype,
        )

    def _prepare(self, params: PyTree) -> tuple[Strengths, optax.GradientTransformationExtraArgs]:
        dtype = jax.tree.leaves(params)[0].dtype
        numbers = {place: jnp.asarray(value, dtype) for place, value in self.numbers.items()}
        return numbers, get_optimizer(self.optimizer, numbers[LEARNING_RATE], numbers.get(MOMENTUM))

    def start(self, variables: PyTree) -> State:
        return State(variables, self._prepare(variables["params"])[1].init(variables["params"]))

    def step(
        self, key: Array, state: State, x: Array, y: PyTree, mask: Array
    ) -> tuple[State, Metrics]:
        params = state.variables["params"]
        numbers, optimizer = self._prepare(params)
        keep = {layer: value for (field, layer), value in numbers.items() if field == "keep"}

        def objective(params: PyTree) -> tuple[Array, tuple[Metrics, PyTree]]:
            variables = state.variables | {"params": params}
            metrics, statistics = batch_metrics(
                self.model,
                variables,
                x,
                y,
                mask,
                Training(key, keep, mask),
                self.penalty,
                self.compute_dtype == "bfloat16",
            )
            metrics |= penalties(params, numbers)
            total = metrics["loss"] + metrics["l1"] + metrics["l2"]
            if ("gamma", INPUT) in numbers:
                total += numbers["gamma", INPUT] * metrics["reconstruction"]
            return total, (metrics, statistics)

        (value, (metrics, statistics)), gradients = jax.value_and_grad(objective, has_aux=True)(
            params
        )
        updates, optimizer_state = optimizer.update(
            gradients,
            state.optimizer,
            params,
            value=value,
            grad=gradients,
            value_fn=lambda params: objective(params)[0],
        )
        params = optax.apply_updates(decay(params, numbers, numbers[LEARNING_RATE]), updates)
        variables = state.variables | statistics | {"params": constrain(params, numbers)}
        return State(variables, optimizer_state), metrics


@jax.jit
def _checked_step(
    recipe: Recipe, key: Array, state: State, x: Array, y: PyTree, mask: Array
) -> tuple[State, Metrics]:
    dtype = jax.tree.leaves(state.variables["params"])[0].dtype
    valid = jnp.array(True)
    for (field, _), value in recipe.numbers.items():
        valid &= valid_keep(value) if field == "keep" else jnp.asarray(value, dtype) >= 0
    # Padding may hold anything, and a bad traced number must not pass for a good one.
    first = mask.argmax()
    x, y = jax.tree.map(lambda rows: jnp.where(mask, rows.T, rows[first][..., None]).T, (x, y))
    with full_precision():
        return recipe.step(
            as_threefry(key), state, jnp.where(valid, x.astype(dtype), jnp.nan), y, mask
        )


def make_step(
    model: Network,
    *,
    regularizer: Regularizer | None = None,
    optimizer: str | optax.GradientTransformation = "sgd",
    learning_rate: float | None = None,
    momentum: float = 0.0,
    compute_dtype: str = "float32",
) -> tuple[Callable[[PyTree], State], Callable[..., tuple[State, Metrics]]]:
    """The pure functions under `fit`, for a loop of your own.

    Args:
        model: One of dropreg's models.
        regularizer, optimizer, learning_rate, momentum, compute_dtype: As for a `Setting`. Their
            numbers may be traced.

    Returns:
        ``start(variables)``, which gives a state, and ``step(key, state, x, y, mask=None)``, which
        gives the next state and the batch's metrics before the update. The mask marks the real rows
        of a padded batch.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> from dropreg import LinearRegression, make_step
        >>> model, key, x = LinearRegression(), jax.random.key(0), jnp.ones((4, 2))
        >>> start, step = make_step(model, learning_rate=0.1)
        >>> state = start(model.init(key, x))
        >>> for _ in range(20):
        ...     state, metrics = step(key, state, x, jnp.full(4, 3.0))
        >>> bool(metrics["loss"] < 1e-6)
        True
    """
    setting = Setting(
        model,
        regularizer=regularizer or Regularizer(),
        optimizer=optimizer,
        learning_rate=learning_rate,
        momentum=momentum,
        compute_dtype=compute_dtype,
    )
    if setting.solves:
        raise ValueError("optimizer='solve' takes no steps; pass it to fit")
    recipe = Recipe.of(setting)

    def step(
        key: Array, state: State, x: ArrayLike, y: PyTree = None, mask: ArrayLike | None = None
    ) -> tuple[State, Metrics]:
        x = check_inputs(x)
        if mask is None:
            check_finite("x", x)
            mask = np.ones(len(x), bool)
        elif np.shape(mask) != (len(x),):
            raise ValueError(f"mask must have shape ({len(x)},), got {np.shape(mask)}")
        y = check_model_targets(model, y, len(x))
        return _checked_step(recipe, check_key(key), state, x, y, jnp.asarray(mask, bool))

    return recipe.start, step
