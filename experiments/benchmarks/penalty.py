"""Times the penalty routes beside plain sampling in JAX and PyTorch. Needs torch.

A gain is the peer's variance × time over ours. The peer is the fastest of `vmap`, `lax.map` and
PyTorch. Its variance is that of plain samples, and ours is the squared standard error.
"""

from collections.abc import Callable, Iterable
from functools import partial

import jax
import numpy as np
import torch
from timing import (
    at_least,
    cold_and_warm,
    describe_machine,
    print_header,
    print_row,
    seconds,
    torch_device,
)
from trained_heads import Case, cases

import dropreg
from dropreg import penalty

KEEPS = (0.5, 0.9)
KEY = jax.random.key(0)


@partial(jax.jit, static_argnames=("count", "vectorised"))
def jax_samples(
    head: dropreg.Head, x: jax.Array, y: jax.Array, keep: float, count: int, vectorised: bool
) -> jax.Array:
    def sample(key: jax.Array) -> jax.Array:
        z = (jax.random.bernoulli(key, keep, x.shape) * x / keep) @ head.kernel + head.bias
        if head.loss == "squared":
            return ((getattr(jax.nn, str(head.activation))(z) - y) ** 2).sum(1).mean()
        if head.activation == "sigmoid":
            return (jax.nn.softplus(z) - y * z).sum(1).mean()
        return -(y * jax.nn.log_softmax(z)).sum(1).mean()

    keys = jax.random.split(KEY, count)
    return jax.vmap(sample)(keys) if vectorised else jax.lax.map(sample, keys)


def torch_job(head: dropreg.Head, x: jax.Array, y: jax.Array, count: int) -> Callable[[], None]:
    kernel, bias, inputs, targets = (
        torch.tensor(np.asarray(array), device=torch_device())
        for array in (head.kernel, head.bias, x, y)
    )
    batch = max(1, (2**25 if inputs.is_cuda else 2**19) // x.size)

    def job() -> None:
        for start in range(0, count, batch):
            copies = inputs.expand(min(batch, count - start), *inputs.shape)
            z = (copies * (torch.rand(copies.shape, device=inputs.device) < 0.8)) @ (
                kernel / 0.8
            ) + bias
            if head.loss == "squared":
                output = z.softmax(-1) if head.activation == "softmax" else z
                if head.activation != "softmax":
                    output = getattr(torch, str(head.activation))(z)
                ((output - targets) ** 2).mean((1, 2))
            elif head.activation == "sigmoid":
                (torch.nn.functional.softplus(z) - targets * z).mean((1, 2))
            else:
                (targets * z.log_softmax(-1)).mean((1, 2))
        z[0, 0, 0].item()  # waits for the device

    return job


def peer_seconds(head: dropreg.Head, x: jax.Array, y: jax.Array) -> tuple[str, float]:
    """The fastest peer, and its time for one mask per example."""
    count = max(4, 2 ** (23 if jax.default_backend() == "cpu" else 28) // x.size)
    jobs = {
        "vmap": partial(jax_samples, head, x, y, 0.8, count, True),
        "lax.map": partial(jax_samples, head, x, y, 0.8, count, False),
        "torch": torch_job(head, x, y, count),
    }
    times = {name: cold_and_warm(job)[1] / count for name, job in jobs.items()}
    return min(times.items(), key=lambda item: item[1])


def compare(heads: Iterable[Case]) -> None:
    gains = [f"{kind} gain, keep {keep}" for kind in ("default", "plain") for keep in KEEPS]
    print_header("head", "data", "peer, ms a sample", "1,024 samples, ms", "compile, s", *gains)
    exact_rows = []
    for name, head, x, y in heads:
        peer, sample_time = peer_seconds(head, x, y)
        columns = {}
        for reduced in (False, True):
            estimate = partial(penalty.monte_carlo, KEY, head, x, y, variance_reduction=reduced)
            cold = seconds(partial(estimate, keep=0.8))
            for keep in KEEPS:
                variance = float(estimate(keep=keep).stderr) ** 2
                warm = seconds(partial(estimate, keep=keep))
                if warm < 0.5:
                    warm = cold_and_warm(partial(estimate, keep=keep))[1]
                columns[reduced, keep] = variance, warm
        peer_cost = {keep: columns[False, keep][0] * 1024 * sample_time for keep in KEEPS}
        target = 20 if head.activation == "relu" else 100
        cells = [
            at_least(peer_cost[keep] / np.prod(columns[reduced, keep]), target if reduced else 2)
            for reduced in (True, False)
            for keep in KEEPS
        ]
        timing = f"{sample_time * 1e3:.2f} ({peer})", f"{warm * 1e3:.0f}", f"{cold - warm:.1f}"
        print_row(name, *timing, *cells)
        if (head.activation, head.loss) == ("sigmoid", "cross_entropy"):
            times = [cold_and_warm(partial(penalty.exact, head, x, y, keep=k)) for k in KEEPS]
            costs = [f"{warm * 1e3:.0f} ms = {warm / sample_time:.1f} samples" for _, warm in times]
            exact_rows.append((name, f"{times[0][0] - times[0][1]:.1f}", *costs))

    print_header("head", "data", "compile, s", *(f"`exact`, keep {keep}" for keep in KEEPS))
    for row in exact_rows:
        print_row(*row)
    print("\nThe target for `exact` on the widest head is 32 samples.")


if __name__ == "__main__":
    print(describe_machine("torch"))
    compare(cases())
