"""How often 95% intervals hold the truth on confident models, and the bias of mutual information.

The truth is enumerated or integrated where that is possible. Elsewhere it is a far longer run,
which the last table checks against plain masks. `python error_bars.py SEED` trains other models.
"""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from confident_models import Confident, confident_models
from timing import describe_machine, print_header, print_row

import dropreg
from dropreg import penalty

KEEPS = (0.5, 0.8, 0.95, 0.99)
LONG = 2**18
TRUTH_KEY = jax.random.key(1)


def repeated(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    keys = jax.random.split(jax.random.key(0), count)
    job = jax.jit(lambda *arguments: jax.lax.map(lambda key: function(key, *arguments), keys))
    return lambda *arguments: jax.device_get(job(*arguments))


def covered(mean: Any, stderr: Any, truth: Any, its_error: Any) -> Any:
    return np.mean(abs(mean - truth) <= 1.96 * np.hypot(stderr, its_error), 0)


def true_penalty(case: Confident, x: Any, y: Any, keep: Any) -> tuple[float, float]:
    if case.exact:
        return float(penalty.exact(case.model, x, y, keep=keep)), 0.0
    samples = LONG // min(len(x), 16)
    found = penalty.monte_carlo(TRUTH_KEY, case.model, x, y, keep=keep, num_samples=samples)
    return float(found.mean), float(found.stderr)


def cell(rates: list[float]) -> str:
    return f"{np.mean(rates):.0%} ({min(rates):.0%})"


def measure(case: Confident) -> list[str]:
    model, repeats = case.model, 100 if case.exact else 50
    rates: dict[str, list[float]] = {name: [] for name in ("1", "rtol", "10", "60", "gap", "site")}
    doubted, biases = [], []

    def sampler(**options: Any) -> Callable[..., Any]:
        return repeated(
            lambda key, x, y, keep: penalty.monte_carlo(key, model, x, y, keep=keep, **options),
            repeats,
        )

    fixed, stopped = sampler(), sampler(rtol=0.05)
    gap = partial(dropreg.inference_gap, model, case.x[:3])
    gaps = repeated(lambda key, keep: gap(keep=keep, key=key), repeats)
    predict = partial(dropreg.mc_dropout, model=model, x=case.x[:40])
    predictions = repeated(lambda key, keep: predict(key, keep=keep), 4 * repeats)
    for index, keep in enumerate(KEEPS):
        for size, start in [*((1, 4 * index + row) for row in range(4)), (10, 20), (60, 30)]:
            x, y = case.x[start : start + size], case.y[start : start + size]
            truth = true_penalty(case, x, y, keep)
            for name, job in {str(size): fixed, **({"rtol": stopped} if size == 1 else {})}.items():
                found = job(x, y, keep)
                rates[name].append(covered(found.mean, found.stderr, *truth))
                doubted.append(1 - found.converged.mean())

        found = gaps(keep)
        if found.stderr.any():
            true_gap = gap(keep=keep, key=None if case.exact else TRUTH_KEY, num_samples=LONG // 4)
            rates["gap"] += list(
                covered(found.gap, found.stderr, true_gap.gap, true_gap.stderr).mean(1)
            )
        if predict(TRUTH_KEY, keep=keep).entropy is not None:
            truth = predict(TRUTH_KEY, keep=keep, num_samples=LONG // 2).mutual_information.mean()
            biases.append(predictions(keep).mutual_information.mean() / truth - 1)

    # The table's total is the penalty of `l2_gap` too.
    x, y, keys = case.x[:1], case.y[:1], jax.random.split(jax.random.key(0), repeats)
    tables = [dropreg.by_layer(key, model, x, y, keep=0.95) for key in keys]
    for site in [*tables[0].sites, None] if tables[0].total.stderr else ():
        keep = {name: 0.95 if site in (name, None) else 1.0 for name in tables[0].sites}
        parts = np.array([(each.sites[site] if site else each.total)[:2] for each in tables])
        rates["site"].append(covered(*parts.T, *true_penalty(case, x, y, keep)))
    bias = f"{max(biases, key=abs):+.1%}" if biases else ""
    return [
        *(cell(each) if each else "exact" for each in rates.values()),
        f"{np.mean(doubted):.1%}",
        bias,
    ]


def beside_plain_masks(case: Confident) -> list[str]:
    """On ten rows at keep 0.8, where very many plain masks can find the truth."""
    x, y = case.x[20:30], case.y[20:30]
    plain = penalty.monte_carlo(
        TRUTH_KEY, case.model, x, y, keep=0.8, num_samples=2 * LONG, variance_reduction=False
    )
    return [
        f"{mean:.4g} ± {error:.1g}" for mean, error in (true_penalty(case, x, y, 0.8), plain[:2])
    ]


if __name__ == "__main__":
    warnings.simplefilter("ignore", RuntimeWarning)
    print(describe_machine())
    print("Each cell is the mean coverage over rows and keeps, with the lowest in brackets.")
    print("The targets are 92% (80%), under 5% not converged, and a bias under 3%.")
    print_header(
        *("model", "one row", "to `rtol=0.05`", "10 rows", "60 rows", "`inference_gap`"),
        *("`by_layer`", "not converged", "largest bias of the mutual information"),
    )
    cases = list(confident_models(int(sys.argv[1]) if sys.argv[1:] else 1))
    for case in cases:
        print_row(case.name, *measure(case))
    print_header("model", "long run", "plain masks")
    for case in cases:
        if not case.exact:
            print_row(case.name, *beside_plain_masks(case))
