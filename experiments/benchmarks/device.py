"""Checks the results on whatever device is present, then runs a few cases of each benchmark.

Needs torch. The exit status is 1 if a check fails. Gains are over the faster of plain Flax and
PyTorch; the table says where PyTorch ran.
"""

import itertools
import sys
import time
from collections.abc import Iterator

import jax
import marginal
import networks
import numpy as np
import penalty as heads
import plain_training
import trained_heads
import trained_networks
from scipy import special
from timing import describe_machine, print_header, print_row

import dropreg
from dropreg import penalty

KEY = jax.random.key(0)


def relative(found: object, truth: object) -> float:
    return float(np.abs(np.subtract(found, truth)).max() / np.abs(truth).max())


def checks() -> Iterator[tuple[str, float, float]]:
    """A name, an error in float32 on the default device, and the most that it may be."""
    rng, keep = np.random.default_rng(0), 0.7
    x, kernel, y = rng.normal(size=(16, 12)), rng.normal(size=(12, 1)), rng.integers(2, size=16)
    masks = np.array(list(itertools.product([0, 1], repeat=12)))
    losses = -special.log_expit(
        np.concatenate([x[None], masks[:, None] * x / keep]) @ kernel[:, 0] * (2 * y - 1)
    ).mean(1)
    truth = np.where(masks, keep, 1 - keep).prod(1) @ losses[1:] - losses[0]
    head = dropreg.Head(kernel, None, "sigmoid", "cross_entropy")
    yield "the integral against NumPy", relative(penalty.exact(head, x, y, keep=keep), truth), 3e-5
    for masks in ("independent", "shared"):
        estimate = penalty.monte_carlo(KEY, head, x, y, keep=keep, masks=masks)
        yield (
            f"{masks} masks, in standard errors",
            float(abs(estimate.mean - truth) / estimate.stderr),
            5,
        )

    wide, model = rng.normal(size=(16, 200)).astype("f"), dropreg.MLP((6, 6), 1)
    options = {"epochs": 5, "batch_size": 5, "regularizer": dropreg.Regularizer(keep=keep)}
    fitted = dropreg.fit(KEY, model, wide, y, **options)
    estimate = penalty.monte_carlo(KEY, fitted, wide, y)
    yield (
        "a network, in standard errors",
        float(abs(estimate.mean - penalty.exact(fitted, wide, y)) / estimate.stderr),
        5,
    )
    mesh = jax.make_mesh((jax.device_count(),), ("all",))
    for name, change, limit in (
        ("the direct path against the row space", {"row_space": False}, 1e-3),
        (f"a mesh of {mesh.size} against one device", {"mesh": mesh}, 1e-3),
        ("bfloat16 against float32", {"compute_dtype": "bfloat16"}, 0.2),
    ):
        other = dropreg.fit(KEY, model, wide, y, **options | change)
        yield name, relative(other.logits(wide), fitted.logits(wide)), limit
    report = dropreg.verify()
    yield (
        "claims with another verdict than their proof's",
        sum(each.verdict != each.claim.expected for each in report),
        0,
    )


def main() -> int:
    start, failed = time.perf_counter(), False
    print(describe_machine("flax", "torch"))
    print_header("check", "error", "limit", "")
    for name, error, limit in checks():
        failed |= not error <= limit
        print_row(name, f"{error:.2g}", limit, "passed" if error <= limit else "**FAILED**")
    plain_training.main()
    heads.compare(trained_heads.cases(quick=True))
    networks.compare(trained_networks.cases(quick=True))
    marginal.compare([])
    print(f"\n{time.perf_counter() - start:.0f} s in all; the target is 480 s")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
