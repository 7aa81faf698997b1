"""Progress bars, which compiled programs can move too."""

import contextlib
from collections.abc import Iterator
from functools import partial

import jax
from tqdm import tqdm

# A call that is over sooner shows nothing.
_QUIET_SECONDS = 2


def progress_bar(show: bool | None, **options: object) -> tqdm:
    """A bar on standard error that leaves no trace. None shows it only on a terminal."""
    return tqdm(disable=None if show is None else not show, leave=False, **options)


class _Tracker:
    """One bar, which shows whichever stage moved last."""

    def __init__(self, bar: tqdm) -> None:
        self.bar, self.stage, self.counts = bar, "", dict[str, int]()

    def advance(self, stage: str, unit: str, amount: int, total: int | None) -> None:
        done = self.counts.get(stage, 0)
        if stage != self.stage or done == total:
            done *= total is None or done < total
            self.stage, self.bar.desc, self.bar.unit = stage, stage, f" {unit}"
            self.bar.total, self.bar.n, self.bar.last_print_n = total, done, done
        # Blocks are padded, so they can add up to more than the total.
        amount = amount if total is None else min(amount, total - done)
        self.counts[stage] = done + amount
        self.bar.update(amount)


# Programs call back on threads of their own, which a context variable would not reach.
_trackers: list[_Tracker] = []


@contextlib.contextmanager
def tracking(show: bool | None, slow: bool) -> Iterator[None]:
    """Shows what is reported inside, from the start if the work is known to be `slow`."""
    options: dict[str, object] = {
        "desc": "compiling",
        "delay": 0 if slow or show else _QUIET_SECONDS,
        "miniters": 0,
    }
    with progress_bar(show, **options) as bar:
        _trackers.append(tracker := _Tracker(bar))
        try:
            yield
        finally:
            _trackers.remove(tracker)


def advance(stage: str, unit: str, amount: int, total: int | None = None) -> None:
    for tracker in _trackers[-1:]:
        tracker.advance(stage, unit, amount, total)


def label(text: str) -> None:
    for tracker in _trackers[-1:]:
        tracker.counts.clear()
        tracker.bar.set_postfix_str(text, refresh=False)
        tracker.advance("measuring", "batches", 0, None)


def report(wanted: bool, stage: str, unit: str, amount: int, total: int | None = None) -> None:
    """`advance`, from a compiled program. That costs too much for a small model to want it."""
    if wanted:
        jax.debug.callback(partial(advance, stage, unit, amount, total))
