"""Time to bring logistic regression under dropout to within 1e-3 of its optimum.

Takes expression files with a column named class; without any, simulates one. Both sides use SGD
with the best of the same rates and momenta: ours on all rows with `penalty.gaussian`, and the peer
on batches of 32 with sampled masks. Both are judged by the exact expected loss, which is not timed.
On such wide data the optimum is within 1e-4 of 0, as is checked, so the goal is a loss of 1e-3.
"""

import itertools
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.preprocessing import scale
from timing import at_least, cold_and_warm, describe_machine, print_header, print_row, seconds
from trained_heads import expression_like

import dropreg
from dropreg import penalty

TOLERANCE = 1e-3
KEEPS = (0.8, 0.5)
SETTINGS = list(itertools.product((0.003, 0.03, 0.3, 3.0), (0.0, 0.9)))


def expected_loss(route: Callable[..., Any], weights: Any, x: Any, y: Any, keep: float) -> Any:
    head = dropreg.Head(*weights, "sigmoid", "cross_entropy")
    return head.clean_loss(x, y) + route(head, x, y, keep=keep)


def marginal_loss(weights: Any, x: Any, y: Any, keep: float, _: jax.Array) -> jax.Array:
    return expected_loss(penalty.gaussian, weights, x, y, keep)


def sampled_loss(weights: Any, x: Any, y: Any, keep: float, key: jax.Array) -> jax.Array:
    rows = jax.random.randint(jax.random.fold_in(key, 0), (32,), 0, len(x))
    dropped = jnp.where(jax.random.bernoulli(key, keep, x[rows].shape), x[rows] / keep, 0)
    z = dropped @ weights[0][:, 0] + weights[1]
    return optax.sigmoid_binary_cross_entropy(z, y[rows]).mean()


@partial(jax.jit, static_argnums=0)
def sgd(loss: Any, problem: tuple, rate: float, momentum: float, steps: int) -> Any:
    """The rate falls linearly to 0, so that sampling noise dies out."""
    optimizer = optax.sgd(lambda count: rate * (1 - count / steps), momentum)

    def step(index: int, carry: Any) -> Any:
        gradient = jax.grad(loss)(carry[0], *problem, jax.random.fold_in(jax.random.key(0), index))
        updates, state = optimizer.update(gradient, carry[1])
        return optax.apply_updates(carry[0], updates), state

    start = jnp.zeros((problem[0].shape[1], 1)), jnp.zeros(1)
    return jax.lax.fori_loop(0, steps, step, (start, optimizer.init(start)))[0]


def fewest_steps(loss: Any, problem: tuple, goal: float) -> tuple[Callable[[], Any], int]:
    for steps in (round(2 * 1.4**power) for power in range(20)):
        for setting in SETTINGS:
            solve = partial(sgd, loss, problem, *setting, steps)
            # The exact loss is dearer, so it is taken only where the Gaussian one is close.
            losses = (
                expected_loss(route, solve(), *problem)
                for route in (penalty.gaussian, penalty.exact)
            )
            if next(losses) <= 2 * goal and next(losses) <= goal:
                return solve, steps
    raise RuntimeError(f"no setting reached a loss of {goal}")


def data_sets(files: list[str]) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    for file in files:
        data = dropreg.read(file, "class")
        yield Path(file).name.split(".")[0], scale(data.x.astype(float)), data.y
    if not files:
        x, y = expression_like(2)
        yield "simulated", x[:120], y[:120]


def compare(files: list[str]) -> None:
    print_header("data", "keep", "`gaussian`", "compile, s", "sampled", "compile, s", "gain")
    for (name, x, y), keep in itertools.product(data_sets(files), KEEPS):
        problem = jnp.asarray(x, jnp.float32), jnp.asarray(y, jnp.float32), keep
        cells, times = [], []
        for loss in (marginal_loss, sampled_loss):
            compiling = seconds(partial(sgd, loss, problem, 0.1, 0.0, 1))
            solve, steps = fewest_steps(loss, problem, TOLERANCE)
            times.append(cold_and_warm(solve)[1])
            cells += [f"{times[-1] * 1e3:.0f} ms, {steps} steps", f"{compiling:.1f}"]
        fewest_steps(marginal_loss, problem, TOLERANCE / 10)
        print_row(
            f"{name}, {len(x)} × {x.shape[1]:,}", keep, *cells, at_least(times[1] / times[0], 10)
        )


if __name__ == "__main__":
    print(describe_machine("optax"))
    compare(sys.argv[1:])
