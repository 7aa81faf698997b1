"""The conjecture tester beside Hypothesis and plain random search, on false and true claims.

The peers get the same jitted functions, ranges and sizes, and at least as much time. They count a
violation above 1e-9 of the larger side plus 1e-12, as a careful user would.
"""

import contextlib
import time

import conjecture_set
import hypothesis
import jax
import numpy as np
from hypothesis import strategies
from hypothesis.extra import numpy as arrays
from timing import at_most, describe_machine, print_header, print_row

import dropreg
from dropreg.claims import Conjecture
from dropreg.claims.sweep import all_sizes

LEAST_SECONDS = 5


class Refuted(Exception):
    pass


def failing(conjecture: Conjecture, left: np.ndarray, right: np.ndarray) -> bool:
    with np.errstate(invalid="ignore"):
        gap = left - right if conjecture.relation == "≤" else np.abs(left - right)
        return bool((gap > 1e-9 * np.maximum(np.abs(left), np.abs(right)) + 1e-12).any())


def by_hypothesis(conjecture: Conjecture, deadline: float) -> bool:
    sides = jax.jit(lambda point: conjecture.trial.sides(point, None))

    def points(sizes: dict[str, int]) -> strategies.SearchStrategy:
        return strategies.fixed_dictionaries(
            {
                name: arrays.arrays(
                    float, each.shape(sizes), elements=strategies.floats(each.low, each.high)
                )
                for name, each in conjecture.variables.items()
            }
        )

    @hypothesis.settings(
        max_examples=10**6,
        deadline=None,
        database=None,
        derandomize=True,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.target],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategies.sampled_from(all_sizes(conjecture.sizes)).flatmap(points))
    def test(point: dict[str, np.ndarray]) -> None:
        if failing(conjecture, *np.asarray(sides(point))):
            raise Refuted
        if time.perf_counter() > deadline:
            raise KeyboardInterrupt

    try:
        with contextlib.suppress(KeyboardInterrupt):
            test()
    except Refuted:
        return True
    return False


def at_random(conjecture: Conjecture, deadline: float) -> bool:
    sides = jax.jit(jax.vmap(lambda point: conjecture.trial.sides(point, None), out_axes=1))
    rng, variables = np.random.default_rng(0), conjecture.variables.items()
    while time.perf_counter() < deadline:
        for sizes in all_sizes(conjecture.sizes):
            points = {
                name: rng.uniform(v.low, v.high, (512, *v.shape(sizes))) for name, v in variables
            }
            if failing(conjecture, *np.asarray(sides(points))):
                return True
    return False


def main() -> None:
    print(describe_machine("hypothesis"))
    print_header("claim", "truth", "dropreg", "seconds", "Hypothesis", "random search")
    for conjecture in (v for v in vars(conjecture_set).values() if isinstance(v, Conjecture)):
        start = time.perf_counter()
        result = dropreg.verify(conjecture)[conjecture.name]
        seconds, peers = time.perf_counter() - start, []
        with jax.enable_x64(True):
            for peer in by_hypothesis, at_random:
                found = peer(conjecture, time.perf_counter() + max(seconds, LEAST_SECONDS))
                peers.append("refuted" if found else "holds")
        verdict = result.verdict + ", proved" * bool(result.proof)
        print_row(conjecture.name, conjecture.expected, verdict, at_most(seconds, 5, " s"), *peers)


if __name__ == "__main__":
    main()
