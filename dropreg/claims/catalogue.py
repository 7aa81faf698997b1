"""Choosing claims and conjectures, and running them."""

import dataclasses
import os
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from threadpoolctl import threadpool_limits

from dropreg.claims import files
from dropreg.claims.claim import Claim
from dropreg.claims.conjectures import Conjecture
from dropreg.claims.precision import float64_device, in_float64
from dropreg.claims.report import Report
from dropreg.claims.supply import Supply, scaled_rows
from dropreg.claims.theorems import CLAIMS
from dropreg.claims.verdicts import FALSE_ALARM, Result
from dropreg.core.aliases import PathLike
from dropreg.core.checks import check_count, check_name
from dropreg.core.progress import progress_bar

if TYPE_CHECKING:
    from dropreg.data.dataset import Dataset

Choice = PathLike | Claim | Conjecture

_THREADS = 3


def verify(
    claims: Choice | Iterable[Choice] | None = None,
    *,
    seed: int = 0,
    num_samples: int = 256,
    false_alarm: float = FALSE_ALARM,
    data: "Dataset | None" = None,
    save_to: PathLike | None = None,
    replay: PathLike | None = None,
    progress: bool = False,
) -> Report:
    """Checks claims in float64. One that raises gets the verdict "error", and the rest still run.

    Args:
        claims: Names from the catalogue, conjectures, or Python files of them. None is the
            whole catalogue.
        seed: Sets the random instances and masks.
        num_samples: Plain masks per example, where a head is too wide to enumerate. Other sampled
            checks scale with it.
        false_alarm: For each claim, the chance that sampling refutes it although it is true.
        data: From `dropreg.read`. The claims that apply are run on it, and on nothing else.
        save_to: A folder for the counterexamples that were not expected.
        replay: A saved counterexample. Only its claim is run, on that instance.
        progress: Show a bar on standard error.

    Returns:
        A `Report`. It prints as the command does, and ``report["name"]`` is one claim's `Result`.

    Example:
        >>> from dropreg import verify
        >>> report = verify("logistic-bound")
        >>> report["logistic-bound"].verdict, report.surprises
        ('holds', [])
    """
    check_count("seed", seed, minimum=0)
    check_count("num_samples", num_samples, minimum=2)
    if not 0 < false_alarm < 1:
        raise ValueError(f"false_alarm is a probability between 0 and 1, got {false_alarm}")
    if data is not None and (replay or not hasattr(data, "features")):
        raise ValueError(
            "data must be what dropreg.read returns, and cannot be combined with replay"
        )
    device = float64_device()
    with in_float64(device):
        chosen = _choose(claims)
    sample, instance = None if data is None else scaled_rows(data, seed), None
    if replay:
        name, instance = files.load_counterexample(replay)
        if name not in chosen:
            raise ValueError(
                f"{replay} is a counterexample to {name!r}; give the file that states it"
            )
        chosen = {name: chosen[name]}

    def run(claim: Claim | Conjecture) -> Result:
        # A claim gets the same instances whichever others run with it.
        rng = np.random.default_rng([seed, zlib.crc32(claim.name.encode())])
        try:
            with in_float64(device):
                return claim.run(Supply(rng, num_samples, sample), false_alarm, instance)
        except (Exception, SystemExit) as error:
            return Result(claim, error=files.describe_error(error))

    # Most of the time goes to compiling, which threads can share out. BLAS's own would only spin.
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(_THREADS) as pool:
        jobs = [pool.submit(run, claim) for claim in chosen.values()]
        try:
            list(progress_bar(progress, iterable=as_completed(jobs), total=len(jobs), unit="claim"))
        finally:
            pool.shutdown(cancel_futures=True)
    results = [job.result() for job in jobs]

    named = tuple(chosen) if claims or replay else ()
    report = Report(tuple(results), seed, device, num_samples, false_alarm, named=named)
    if data is not None and sample:
        ran = tuple(each for each in results if each.comparisons or each.error or each.searched)
        if not ran:
            raise ValueError(f"none of these claims can be run on data: {', '.join(chosen)}")
        used = "{} of {} rows and {} of {} features".format(
            *np.ravel([sample.x.shape, data.x.shape], order="F")
        )
        skipped = tuple(each.name for each in results if each not in ran)
        report = dataclasses.replace(
            report, results=ran, skipped=skipped, data=f"{data.source}: {used}"
        )
    return report if save_to is None or replay else report.save_counterexamples(save_to)


def check(conjecture: Conjecture, **options: Any) -> Result:
    """Checks one conjecture in a test.

    Args:
        conjecture: From `identity`, `inequality` or `order`.
        **options: Those of `dropreg.verify`.

    Returns:
        Its `Result`.

    Raises:
        AssertionError: With the report, unless the verdict is the expected one. An inconclusive
            verdict fails too.

    Example:
        >>> from dropreg import claims
        >>> from dropreg.claims import check
        >>> @claims.inequality(a=claims.Real(3))
        ... def mean_square(a):
        ...     return a.mean() ** 2, (a**2).mean()
        >>> check(mean_square).verdict
        'holds'
    """
    __tracebackhide__ = True
    if not isinstance(conjecture, Conjecture):
        raise TypeError(f"check takes one conjecture, got {type(conjecture).__name__}")
    report = verify(conjecture, **options)
    result = report[conjecture.name]
    if result.verdict != conjecture.expected:
        raise AssertionError(f"{conjecture.name!r}: {result.verdict}\n\n{report}")
    return result


def _choose(claims: Choice | Iterable[Choice] | None) -> dict[str, Claim | Conjecture]:
    single = isinstance(claims, str | os.PathLike | Claim | Conjecture)
    chosen: dict[str, Claim | Conjecture] = {}
    for choice in [claims] if single else claims or CLAIMS:  # type: ignore[union-attr]
        found: Iterable[Claim | Conjecture]
        if isinstance(choice, Claim | Conjecture):
            found = [choice]
        elif isinstance(choice, os.PathLike) or str(choice).endswith(".py"):
            found = files.load_conjectures(Path(choice))  # type: ignore[arg-type]
        else:
            check_name("claim", choice, CLAIMS)
            found = [CLAIMS[str(choice)]]
        for claim in found:
            if chosen.setdefault(claim.name, claim) is not claim:
                raise ValueError(f"two claims are named {claim.name!r}; rename one")
    return chosen
