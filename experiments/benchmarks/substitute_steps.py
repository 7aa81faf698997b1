"""Times a step with each substitute beside a plain Flax step, and checks the implicit term.

The target for the explicit term is 3× a plain step without dropout. The implicit term's gradient
should have dropout's variance when the rate is small.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
import trained_networks
from timing import at_most, cold_and_warm, describe_machine, print_header, print_row

import dropreg
from dropreg import substitutes

KEY, OPTIMIZER, STEPS = jax.random.key(0), optax.sgd(1e-3), 20


class Wide(nn.Module):
    widths: tuple[int, ...]
    classes: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for width in self.widths:
            x = nn.Dropout(0.3, deterministic=not train)(nn.relu(nn.Dense(width)(x)))
        return nn.Dense(self.classes)(x)


class Language(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array, train: bool) -> jax.Array:
        dropout = nn.Dropout(0.3, deterministic=not train)
        states = nn.RNN(nn.OptimizedLSTMCell(128))(dropout(nn.Embed(2000, 128)(tokens)))
        return nn.Dense(2000)(dropout(states))


def jobs() -> dict[str, tuple[nn.Module, np.ndarray, np.ndarray]]:
    rng = np.random.default_rng(0)

    def table(features: int) -> tuple[np.ndarray, np.ndarray]:
        return rng.normal(size=(128, features)).astype("f"), rng.integers(10, size=128)

    return {
        "MLP 784-512-512, 10 classes": (Wide((512, 512), 10), *table(784)),
        "MLP 256-256, 10,000 classes": (Wide((256, 256), 10_000), *table(256)),
        "MLP of 12 layers of 256": (Wide((256,) * 12, 10), *table(256)),
        "convolutional": (trained_networks.ConvNet(), *table(64)),
        "transformer block": (trained_networks.Transformer(), *table(64)),
        "LSTM, 2,000 words": (Language(), *rng.integers(2000, size=(2, 32, 35))),
    }


def step_times(loss: Callable[..., jax.Array], variables: Any, *batch: Any) -> tuple[float, float]:
    @jax.jit
    def step(variables: Any, key: jax.Array, x: jax.Array, y: jax.Array) -> Any:
        updates, _ = OPTIMIZER.update(jax.grad(loss)(variables, key, x, y), OPTIMIZER.init(None))
        return optax.apply_updates(variables, updates)

    def steps(variables: Any) -> Any:
        for _ in range(STEPS):
            variables = step(variables, KEY, *batch)
        return variables

    cold, warm = cold_and_warm(partial(steps, variables), 5)
    return cold - warm, warm / STEPS


def time_steps() -> None:
    print_header(
        "model", "plain, ms", "with dropout", "explicit", "explicit and implicit", "compile, s"
    )
    for name, (model, x, y) in jobs().items():
        variables = model.init(KEY, x, False)
        net = dropreg.from_flax(model, variables, loss="cross_entropy")

        def plain(train: bool, variables: Any, key: Any, x: Any, y: Any, model: Any = model) -> Any:
            logits = model.apply(variables, x, train, rngs={"dropout": key})
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

        def ours(implicit: int, variables: Any, key: Any, x: Any, y: Any, net: Any = net) -> Any:
            return substitutes.loss(key, net.with_variables(variables), x, y, implicit=implicit)

        losses = [partial(each, on) for each in (plain, ours) for on in (False, True)]
        (_, base), *others = [
            step_times(each, variables, *jax.device_put((x, y))) for each in losses
        ]
        ratios = [
            at_most(warm / base, most)
            for (_, warm), most in zip(others, (None, 3, None), strict=True)
        ]
        print_row(name, f"{base * 1e3:.2f}", *ratios, f"{others[-1][0]:.1f}")


def compare_noise() -> None:
    keeps = 0.95, 0.8, 0.5
    print_header("implicit term's variance over dropout's", *(f"keep {keep}" for keep in keeps))
    for name, model, variables, x, y in trained_networks.cases(quick=True):
        net, cells = dropreg.from_flax(model, variables, loss="cross_entropy"), []
        for keep in keeps:
            found = dropreg.gradient_noise(KEY, net, x, y, keep=keep)
            ratio = found.implicit.mean / found.total.mean
            errors = [each.stderr / each.mean for each in (found.implicit, found.total)]
            cells.append(f"{ratio:.2f} ± {ratio * np.hypot(*errors):.2f}")
        print_row(name, *cells)


if __name__ == "__main__":
    print(describe_machine("flax"))
    time_steps()
    compare_noise()
