"""Linear models solved to a tolerance, all of a cohort at once. See theory/solving.md."""

import warnings
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dropreg.core.noise import Bernoulli
from dropreg.core.numerics import matmul
from dropreg.core.objective import Objective
from dropreg.models.linear import Linear
from dropreg.networks.network import INPUT, OUTPUT, Network
from dropreg.routes.case import Case
from dropreg.routes.central_limit import hermite_terms
from dropreg.routes.method import PENALTIES
from dropreg.training import quasi_newton
from dropreg.training.cohorts import Cohort
from dropreg.training.history import Log
from dropreg.training.response import Weighted
from dropreg.training.scaling import float_type, scale_block
from dropreg.training.step import model_targets, row_accuracies
from dropreg.training.workspace import Outcome, Workspace

# Of each weight's gradient, relative to the sizes of its input and of the targets' spread.
TOLERANCE = 1e-5
_HERMITE_POINTS = 32
_METRICS = "loss", "accuracy", "validation_loss", "validation_accuracy", "l1", "l2"


class _SolverInputs(NamedTuple):
    """Scaled inputs and dense targets, with shares of the rows that sum to 1.

    Attributes:
        shares: (4, n): for the loss and the accuracy, in training and then in validation.
        slopes: The loss's gradient in the logits when only the bias is fitted.
    """

    x: Array | np.ndarray
    y: Array | np.ndarray
    shares: Array | np.ndarray
    slopes: Array | np.ndarray


def _data(
    model: Network, workspace: Workspace, path: str, *parts: np.ndarray | None
) -> _SolverInputs:
    space, dtype = workspace.space(path), float_type(workspace.x)
    x = np.asarray(scale_block(space.inputs, space.scaling, dtype))
    y, weights = workspace.y if isinstance(workspace.y, Weighted) else (workspace.y, 1)
    y = model_targets(model, y, len(x), dtype).y
    y = y if y.dtype == dtype else np.eye(model.outputs, dtype=dtype)[y[:, 0]]
    counts = [np.bincount([] if rows is None else rows, minlength=len(x)) for rows in parts]
    shares = [each / max(each.sum(), 1) * own for each in counts for own in (weights, 1)]
    slopes = (shares[0] @ y - y) * (2 if model.objective.loss == "squared" else 1)
    return _SolverInputs(x, y, np.array(shares, dtype), slopes.astype(dtype))


def _scores(data: _SolverInputs, slopes: np.ndarray) -> np.ndarray:
    """The size of each input's largest gradient, (..., d), from slopes in the logits."""
    return np.abs(np.tensordot(slopes * data.shares[0][:, None], data.x, (-2, 0))).max(-2)


def largest_l1(model: Network, workspace: Workspace, rows: np.ndarray) -> float:
    """The weakest L1 under which every weight is 0."""
    data = _data(model, workspace, "direct", rows)
    return float(_scores(data, data.slopes).max())


@partial(jax.jit, static_argnums=(0, 1))
def _solve(
    objective: Objective,
    penalty: str | None,
    data: _SolverInputs,
    numbers: dict[str, Array],
    start: Array,
) -> tuple[quasi_newton.Solution, Array, Array]:
    """Weights are (runs, d + 1, k), with the bias last. Also gives the logits and their slopes."""
    x, y, shares, slopes = data

    def logits(weights: Array) -> Array:
        return matmul(x, weights[:-1]) + weights[-1:]

    def losses(z: Array, kernel: Array, keep: Array) -> tuple[Array, Array]:
        clean = objective.value(z, y).sum(1)
        if penalty is None:
            return clean, clean
        noise = (Bernoulli(keep, 1 - keep),)
        case = Case(Linear(kernel), noise, objective, x, y, jnp.ones_like(clean), z)
        if (penalty, objective.activation) == ("gaussian", "sigmoid"):
            return clean + hermite_terms(case, _HERMITE_POINTS).sum(1), clean
        return clean + PENALTIES[penalty](case), clean

    def one(weights: Array, numbers: dict[str, Array]) -> tuple[Array, Array]:
        z, kernel = logits(weights), weights[:-1]
        (noisy, clean), right = losses(z, kernel, numbers["keep"]), row_accuracies(objective, z, y)
        # A row that is held out may overflow.
        rows = jnp.stack([noisy, right, clean, right])
        means = (shares * jnp.where(shares > 0, rows, 0)).sum(1)
        l1, l2 = numbers["l1"] * jnp.abs(kernel).sum(), numbers["l2"] * (kernel**2).sum()
        return means[0] + l2, jnp.append(means, jnp.stack([l1, l2]))

    def each(column: Array) -> Array:
        return jnp.broadcast_to(column[..., None], start.shape).reshape(len(start), -1)

    squares = jnp.append(matmul(shares[0], x**2), 1)[None]
    squares, is_kernel = jnp.where(squares > 0, squares, 1), jnp.ones_like(squares).at[0, -1].set(0)
    # Without a regulariser wide data has many optima. Steps of one scale reach the smallest.
    bare = (numbers["l1"] + numbers["l2"] == 0) & (numbers["keep"] == 1)
    ambiguous = bare[:, None] & (x.shape[1] >= (shares[0] > 0).sum()) & (is_kernel > 0)
    squares = jnp.where(ambiguous, squares[:, :-1].mean(), squares)
    spread = jnp.sqrt(matmul(shares[0], slopes**2).max())
    l2 = numbers["l2"][:, None] * is_kernel
    solution = quasi_newton.minimise(
        lambda flat: jax.vmap(one)(flat.reshape(start.shape), numbers),
        start.reshape(len(start), -1),
        each(numbers["l1"][:, None] * is_kernel),
        each(squares * (2 if objective.loss == "squared" else 0.25) + 2 * l2),
        # Without the L2, an input that is nearly 0 would need a gradient finer than rounding.
        each(TOLERANCE * jnp.sqrt(squares + l2) * jnp.where(spread > 0, spread, 1)),
    )

    def at_end(weights: Array, keep: Array) -> tuple[Array, Array]:
        z = logits(weights)
        return z, jax.grad(lambda z: losses(z, weights[:-1], keep)[0].sum())(z)

    weights = solution.weights.reshape(start.shape)
    return solution._replace(weights=weights), *jax.vmap(at_end)(weights, numbers["keep"])


def solve(
    cohort: Cohort, workspace: Workspace, train: np.ndarray, validation: np.ndarray | None
) -> list[Outcome]:
    model, penalty = cohort.recipes.model, cohort.recipes.penalty
    data = _data(model, workspace, cohort.path, train, validation)
    (rows, features), dtype, given = data.x.shape, data.x.dtype, cohort.recipes.numbers
    numbers = {
        field: np.broadcast_to(np.asarray(given.get((field, layer), off), dtype), cohort.size)
        for field, layer, off in (("l1", OUTPUT, 0), ("l2", OUTPUT, 0), ("keep", INPUT, 1))
    }
    scores = _scores(data, data.slopes)
    relative = np.array([run.relative_l1 for run in cohort.places])
    l1 = numbers["l1"] = numbers["l1"] * np.where(relative, scores.max(), 1).astype(dtype)

    # Under L1 few weights are not 0, so only the likeliest inputs are solved for.
    weights = np.zeros((cohort.size, features + 1, model.outputs), dtype)
    size, solutions = 2 ** (4 * rows).bit_length() if l1.all() else features, []
    while True:
        size = features if 2 * size > features else size
        columns = np.sort(np.argpartition(-scores, size - 1)[:size])
        part, places = data.x if size == features else data.x[:, columns], np.append(columns, -1)
        solution, logits, slopes = jax.device_get(
            _solve(model.objective, penalty, data._replace(x=part), numbers, weights[:, places])
        )
        weights[:, places] = solution.weights
        solutions.append(solution)
        if size == features:
            break
        scores = (_scores(data, np.nan_to_num(slopes)) / l1[:, None]).max(0)
        if not (np.delete(scores, columns) > 1).any():
            break
        used = weights[:, :-1].any((0, 2))
        scores[used] = np.inf
        if used.sum() > 0.75 * size or len(solutions) % 8 == 0:
            size *= 4  # each size is compiled, so they are few
    if not solution.converged.all():
        warnings.warn(
            f"the solver stopped short of its tolerance after {quasi_newton.MAX_STEPS} steps; "
            "standardize the inputs, or add a little L2",
            RuntimeWarning,
            stacklevel=2,
        )

    def outcome(place: int) -> Outcome:
        table = np.concatenate([each.metrics[: each.steps[place], place] for each in solutions])
        history = {
            name: values.tolist()
            for name, values in zip(_METRICS, table.T, strict=True)
            if validation is not None or "validation" not in name
            if model.objective.classifies or "accuracy" not in name
        }
        layer = {"kernel": weights[place, :-1], "bias": weights[place, -1]}
        found = {"params": {OUTPUT: layer}}, Log(None, history), logits[place]
        return Outcome(cohort.runs[place], workspace, cohort.path, *found)

    return list(map(outcome, range(len(cohort.runs))))
