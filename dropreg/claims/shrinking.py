"""Making a counterexample small: shorter axes first, then rounder numbers."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from dropreg.claims.space import SearchSpace
from dropreg.claims.trials import Points, count, join, take

# Which of these instances still violate the conjecture clearly.
Test = Callable[[Points], np.ndarray]

_CANDIDATES = 64
# Past this many numbers, arrays are rounded only as wholes.
_MOST_ENTRIES = 100


def shrink(space: SearchSpace, point: Points, sizes: Mapping[str, int], fails: Test) -> Points:
    def allowed_and_fails(points: Points) -> np.ndarray:
        return space.allows(points) & fails(points)

    return _round(space, _shorten(space, point, dict(sizes), allowed_and_fails), allowed_and_fails)


def cuts(
    space: SearchSpace, point: Points, sizes: Mapping[str, int], wanted: Mapping[str, int]
) -> Points:
    """Random parts of an instance, which keep the order of its entries."""

    def part() -> Points:
        kept = {
            axis: np.sort(np.resize(space.rng.permutation(sizes[axis]), size))
            for axis, size in wanted.items()
        }
        cut = dict(point)
        for name, variable in space.trial.variables.items():
            for position, axis in enumerate(variable.axes, 1):
                if isinstance(axis, str):
                    cut[name] = cut[name].take(kept[axis], position)
        return cut

    return space.project(join(*(part() for _ in range(_CANDIDATES))))


def _first(candidates: Points, fails: Test) -> Points | None:
    failing = np.flatnonzero(fails(candidates))
    return take(candidates, failing[:1]) if len(failing) else None


def _shorten(space: SearchSpace, point: Points, sizes: dict[str, int], fails: Test) -> Points:
    # Each shape costs a compilation, so only a few are tried.
    shorter = [dict.fromkeys(sizes, 1), *({axis: size} for axis in sizes for size in (1, 2))]
    tried = [sizes]
    for cut in shorter:
        smaller = {axis: min(size, cut.get(axis, size)) for axis, size in sizes.items()}
        if smaller in tried:
            continue
        tried.append(smaller)
        try:
            found = _first(
                join(
                    cuts(space, point, sizes, smaller),
                    dataclasses.replace(space).draw(_CANDIDATES, smaller),
                ),
                fails,
            )
        except (ValueError, TypeError, IndexError):
            continue  # the conjecture is not defined at this shape, as softmax on one class
        if found:
            point, sizes = found, smaller
    return point


def _round(space: SearchSpace, point: Points, fails: Test) -> Points:
    places: list[tuple[str, tuple[int, ...]]] = [(name, ()) for name in space.free]
    if sum(values.size for values in point.values()) <= _MOST_ENTRIES:
        places += [
            (name, at) for name in space.free for at in np.ndindex(point[name].shape[1:]) if at
        ]
    # Twice, as one number's rounding can make room for another's.
    for name, at in places * 2:
        now, variable = point[name][0][at], space.trial.variables[name]
        rounder = [0 * now, np.sign(now), np.round(now), np.round(2 * now) / 2]
        rounder += [np.round(now, digits) for digits in (1, 2, 3)]
        allowed = [new for new in rounder if np.all((variable.low <= new) & (new <= variable.high))]
        candidates = take(point, np.zeros(len(allowed), int))
        for row, new in enumerate(allowed):
            candidates[name][(row, *at)] = new
        point = (count(candidates) and _first(space.project(candidates), fails)) or point
    return point
