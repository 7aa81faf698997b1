"""The time of `dropreg verify`, and how often its verdicts are wrong over many seeds.

python experiments/benchmarks/verify.py [times | catalogue | conjectures] [--seeds N]
"""

import argparse
import subprocess
import sys
import tempfile
from collections import Counter

import jax
from timing import at_most, describe_machine, print_header, print_row, seconds

import dropreg
from dropreg import claims
from dropreg.claims import Keep, Real

VERDICTS = "holds", "inconclusive", "refuted"


def times(_: int) -> None:
    print_header("`dropreg verify`, from a cold start", "seconds")
    with tempfile.TemporaryDirectory() as folder:
        single = "logistic-bound", "nuclear-norm-shrinkage", "taylor-bound-corrected"
        for words in ([], ["--report", "report.html"], *([name] for name in single)):
            command = [sys.executable, "-m", "dropreg", "verify", *words]
            options = {"check": True, "capture_output": True, "cwd": folder}
            took = seconds(lambda c=command, o=options: subprocess.run(c, **o).returncode)
            print_row(
                " ".join(words) or "the whole catalogue",
                at_most(took, 5 if len(words) == 1 else 120, " s"),
            )


def catalogue(seeds: int) -> None:
    print_header("seed", "claims", "verdicts other than the expected one")
    for seed in range(seeds):
        results = dropreg.verify(seed=seed).results
        odd = [f"{r.name}: {r.verdict}" for r in results if r.verdict != r.claim.expected]
        print_row(seed, len(results), ", ".join(odd) or "none")


def one_mask_variance(factor: float) -> claims.Conjecture:
    """The linear closed form, times `factor`, against a skewed sample from a single mask."""

    @claims.identity(x=Real(4), keep=Keep())
    def sides(key: jax.Array, x: jax.Array, keep: jax.Array) -> tuple[jax.Array, jax.Array]:
        noise = jax.random.bernoulli(key, keep, x.shape) / keep - 1
        return (noise @ x) ** 2, factor * (1 - keep) / keep * (x @ x)

    return sides


def conjectures(seeds: int) -> None:
    print_header("sampled identity", "false_alarm", "num_samples", *VERDICTS)
    # A loose rate can be measured, given many more runs, which few samples make cheap.
    cases = (1, 0.05, 4, 50), (1, 1e-6, 4, 50), (1, 1e-6, 256, 1), (1.02, 1e-6, 256, 1)
    for factor, rate, samples, runs in (*cases, (1.1, 1e-6, 256, 1)):
        conjecture = one_mask_variance(factor)
        counts: Counter[str] = Counter()
        for seed in range(seeds * runs):
            options = {"seed": seed, "false_alarm": rate, "num_samples": samples}
            counts += dropreg.verify(conjecture, **options).counts
        label = "true" if factor == 1 else f"{factor - 1:.0%} too large"
        print_row(label, rate, samples, *(counts[verdict] for verdict in VERDICTS))


def main() -> None:
    parts = {part.__name__: part for part in (times, catalogue, conjectures)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts)
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    print(describe_machine("flax"))
    for name in [options.part] if options.part else parts:
        parts[name](options.seeds)


if __name__ == "__main__":
    main()
