"""The list of claims, and running them."""

import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed

import jax
import numpy as np

from dropreg.claims import inference, linear, nonlinear
from dropreg.claims.instances import Instances
from dropreg.claims.report import Report
from dropreg.claims.verdicts import Claim, Result
from dropreg.core.checks import check_count, check_name
from dropreg.core.progress import progress_bar

CLAIMS = {claim.name: claim for module in (linear, nonlinear, inference) for claim in module.CLAIMS}
_THREADS = 3


def verify(
    claims: str | Iterable[str] | None = None,
    *,
    seed: int = 0,
    num_samples: int = 256,
    progress: bool = False,
) -> Report:
    """Checks claims in float64, on random heads and on heads fitted to real data.

    Args:
        claims: One name, several, or None for all.
        seed: Sets the random heads and masks.
        num_samples: Plain masks per example, where a head is too wide to enumerate.
        progress: Show a bar on standard error.

    >>> report = verify("weight-scaling-geometric")
    >>> report["weight-scaling-geometric"].verdict, report.surprises
    ('holds', [])
    """
    names = list(dict.fromkeys([claims] if isinstance(claims, str) else claims or CLAIMS))
    for name in names:
        check_name("claim", name, CLAIMS)
    check_count("seed", seed, minimum=0)
    check_count("num_samples", num_samples, minimum=2)

    # Most of the time goes to compiling, which threads can share out.
    with ThreadPoolExecutor(_THREADS) as pool:
        jobs = [pool.submit(_check, CLAIMS[name], seed, num_samples) for name in names]
        bar = progress_bar(progress, iterable=as_completed(jobs), total=len(jobs), unit="claim")
        try:
            results = {result.name: result for result in (job.result() for job in bar)}
        finally:
            pool.shutdown(cancel_futures=True)
    return Report(tuple(results[name] for name in names), seed)


def _check(claim: Claim, seed: int, num_samples: int) -> Result:
    # A claim gets the same instances whichever others run with it.
    rng = np.random.default_rng([seed, zlib.crc32(claim.name.encode())])
    with jax.enable_x64(True):
        return Result(claim, tuple(claim.compare(Instances(rng, num_samples))))
