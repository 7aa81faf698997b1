"""Times whole networks beside `vmap` of the model's own `apply`, and PyTorch. Needs torch.

A penalty's gain is the peer's variance × time over ours. Each peer gets its fastest chunk size, and
runs the layers before the first dropout only once.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
import numpy as np
import optax
import torch
from timing import at_least, cold_and_warm, describe_machine, print_header, print_row, torch_device
from trained_networks import Case, cases, in_torch

import dropreg
from dropreg import penalty

KEY = jax.random.key(0)
PEER_SAMPLES = 128
CHUNKS = (2, 16) if jax.default_backend() == "cpu" else (16, PEER_SAMPLES)


@partial(jax.jit, static_argnums=(0, 1))
def flax_samples(model: Any, chunk: int, variables: Any, x: jax.Array, y: jax.Array | None) -> Any:
    """Each example's variance of the loss; or without `y`, the four statistics of a prediction."""

    def sample(key: jax.Array) -> jax.Array:
        logits = model.apply(variables, x, True, rngs={"dropout": key})
        if y is None:
            return jax.nn.softmax(logits)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y)

    samples = jax.lax.map(sample, jax.random.split(KEY, PEER_SAMPLES), batch_size=chunk)
    if y is not None:
        return samples.var(0, ddof=1)
    entropy = jax.scipy.special.entr
    mean = samples.mean(0)
    return mean, samples.var(0), entropy(mean).sum(1), entropy(samples).sum(2).mean(0)


@torch.inference_mode()
def torch_prediction(first: Any, rest: Any, chunk: int, x: torch.Tensor) -> None:
    hidden = first(x)
    copies = hidden.repeat(chunk, *[1] * (hidden.ndim - 1))
    parts = [rest(copies).softmax(1) for _ in range(PEER_SAMPLES // chunk)]
    samples = torch.cat(parts).reshape(PEER_SAMPLES, len(x), -1)
    entropy = torch.special.entr
    (entropy(samples.mean(0)).sum(1) - entropy(samples).sum(2).mean(0)).cpu(), samples.var(0).cpu()


def fastest(job: Any, *arguments: Any) -> float:
    return min(cold_and_warm(partial(job, chunk, *arguments), repeats=2)[1] for chunk in CHUNKS)


def compare(networks: Iterable[Case]) -> None:
    device = torch_device()
    print_header(
        *("network", "peer, ms a sample", "1,024 samples, ms", "compile, s", "penalty gain"),
        *("prediction, ms", "compile, s", "Flax, ms", f"PyTorch ({device}), ms", "prediction gain"),
    )
    for name, model, variables, x, y in networks:
        net = dropreg.from_flax(model, variables, loss="cross_entropy")
        sample = fastest(partial(flax_samples, model), variables, x, y) / PEER_SAMPLES
        estimate = partial(penalty.monte_carlo, KEY, net, x, y)
        cold, warm = cold_and_warm(estimate)
        # Plain samples have the peer's variance, and many more of them can be afforded.
        plain = estimate(variance_reduction=False, num_samples=2048).stderr ** 2 * 2048
        gain = plain * sample / (estimate().stderr ** 2 * warm)
        target = (30 if len(net.sites(x)) > 1 else 10) if name.startswith("MLP") else 3
        cells = [
            f"{sample * 1e3:.2f}",
            f"{warm * 1e3:.0f}",
            f"{cold - warm:.1f}",
            at_least(gain, target),
        ]

        cold, warm = cold_and_warm(
            partial(dropreg.mc_dropout, KEY, net, x, num_samples=PEER_SAMPLES)
        )
        flax = fastest(partial(flax_samples, model), variables, x, None)
        layers = (part.to(device) for part in in_torch(model))
        pytorch = fastest(
            partial(torch_prediction, *layers), torch.tensor(np.array(x), device=device)
        )
        cells += [
            f"{warm * 1e3:.0f}",
            f"{cold - warm:.1f}",
            f"{flax * 1e3:.0f}",
            f"{pytorch * 1e3:.0f}",
        ]
        print_row(name, *cells, at_least(min(flax, pytorch) / warm, 2))


if __name__ == "__main__":
    print(describe_machine("flax", "torch"))
    compare(cases())
