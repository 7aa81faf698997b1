"""Times `fit` and `sweep` beside ordinary Flax and PyTorch loops, with the data on the device.

All sides are warm. The peers' sweep is their one run times the number of settings.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from timing import at_least, cold_and_warm, describe_machine, print_header, print_row, torch_device
from trained_networks import MLP, in_torch

import dropreg

KEY, RATE, KEEP = jax.random.key(0), 0.01, 0.8
# Name, hidden widths, rows, batch size, epochs, settings.
JOBS = (
    ("one small model", (100,), 2048, 32, 20, 1),
    ("one larger model", (512, 512), 16_384, 256, 2, 1),
    ("a sweep of 64 small ones", (32,), 2048, 32, 20, 64),
)


@partial(jax.jit, static_argnums=0)
def flax_step(model: MLP, variables: Any, x: Any, y: Any, rows: Any, step: int) -> Any:
    def loss(variables: Any) -> jax.Array:
        logits = model.apply(
            variables, x[rows], True, rngs={"dropout": jax.random.fold_in(KEY, step)}
        )
        return optax.softmax_cross_entropy_with_integer_labels(logits, y[rows]).mean()

    return jax.tree.map(
        lambda weight, slope: weight - RATE * slope, variables, jax.grad(loss)(variables)
    )


def flax_run(model: MLP, variables: Any, x: Any, y: Any, batches: np.ndarray) -> Any:
    for step, rows in enumerate(batches):
        variables = flax_step(model, variables, x, y, rows, step)
    return variables


def torch_run(model: Any, x: torch.Tensor, y: torch.Tensor, batches: torch.Tensor) -> float:
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for rows in batches:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x[rows]), y[rows])
        loss.backward()
        optimizer.step()
    return loss.item()


def main() -> None:
    rng, device = np.random.default_rng(0), torch_device()
    print_header("job", "dropreg, s", "compile, s", "Flax, s", f"PyTorch ({device}), s", "gain")
    for name, hidden, rows, batch_size, epochs, count in JOBS:
        x, y = rng.normal(size=(rows, 64)).astype("f"), rng.integers(10, size=rows)
        options = {
            "epochs": epochs,
            "batch_size": batch_size,
            "regularizer": dropreg.Regularizer(keep=KEEP),
        }
        rates = np.geomspace(RATE, RATE / 10, count)
        settings = [
            dropreg.Setting(dropreg.MLP(hidden, 10), learning_rate=rate, **options)
            for rate in rates
        ]
        cold, warm = cold_and_warm(partial(dropreg.sweep, KEY, settings, x, y, progress=False), 4)

        batches = np.concatenate([rng.permutation(rows) for _ in range(epochs)]).reshape(
            -1, batch_size
        )
        model = MLP(hidden, 1 - KEEP)
        start = model, model.init(KEY, x[:1], False), jnp.asarray(x), jnp.asarray(y)
        tensors = (torch.tensor(array, device=device) for array in (x, y, batches))
        jobs = (
            partial(flax_run, *start, batches),
            partial(torch_run, torch.nn.Sequential(*in_torch(model)).to(device), *tensors),
        )
        peers = [count * cold_and_warm(job, 4)[1] for job in jobs]
        print_row(
            name,
            f"{warm:.2f}",
            f"{cold - warm:.1f}",
            *(f"{each:.2f}" for each in peers),
            at_least(min(peers) / warm, (20 if count > 1 else 2) if device == "cuda" else None),
        )


if __name__ == "__main__":
    print(describe_machine("flax", "torch"))
    main()
