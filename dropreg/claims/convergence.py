"""Measuring the order at which a conjecture's two sides meet."""

import contextlib
from collections.abc import Iterator

import numpy as np

from dropreg.claims import kinks, verdicts
from dropreg.claims.arithmetic import intervals
from dropreg.claims.instances import Instance
from dropreg.claims.space import SearchSpace
from dropreg.claims.trials import Points, Trial, as_points, count, take
from dropreg.claims.variables import Sizes, by_instance
from dropreg.claims.verdicts import Findings

_INSTANCES, _NUDGES = 64, 4
# Moving the inputs by this share of their range shows rounding error, even that of float32.
_NUDGE = 1e-6
_STEPS = 2.0 ** -np.arange(30)
# After a change of sign, a true claim's slope can look too shallow for three halvings but not four.
_HALVINGS = 4
_CLEAR_OF_ROUNDING = 100
_LAST = slice(-_HALVINGS - 1, None)


def _clear_run(
    errors: np.ndarray, floor: np.ndarray, atol: float
) -> tuple[np.ndarray, np.ndarray] | None:
    """The first steps whose errors stand clear of `floor`, and those errors, if enough do."""
    clear = errors > _CLEAR_OF_ROUNDING * floor + atol
    start = clear.argmax()
    stop = start + np.append(clear[start:], False).argmin()
    # With the step after them, as the error may fall all at once, when a kink is cleared.
    run = slice(start, stop + 1)
    path = _STEPS[run], np.maximum(errors, floor + 1e-300)[run]
    return path if stop - start > _HALVINGS else None


def _nudged(trial: Trial, rng: np.random.Generator, paths: Points) -> Points:
    """Each instance several times over, the first of them as it is."""
    nudged = take(paths, np.arange(count(paths)).repeat(_NUDGES))
    sizes = _NUDGE * (np.arange(count(nudged)) % _NUDGES > 0)
    nudged["t"] = nudged["t"] * (1 + rng.uniform(-1, 1, len(sizes)) * sizes)
    for name, variable in trial.variables.items():
        if variable.continuous:
            # One way along a whole path, or a jump beside it would always pass for rounding.
            values, each = nudged[name], len(_STEPS) * _NUDGES
            way = rng.uniform(-1, 1, values[::each].shape).repeat(each, 0)
            change = way * by_instance(sizes * rng.uniform(0.1, 1, len(sizes)), values)
            change *= variable.high - variable.low
            leaves = (values + change < variable.low) | (values + change > variable.high)
            nudged[name] = variable.project(values + np.where(leaves, -change, change))
    return nudged


def _persists(trial: Trial, point: Points, t: float, error: float) -> bool:
    """Whether high precision sees this error too, so that no blurred tie has caused it."""
    point = point | {"t": np.array([t])}
    errors = {name: each.errors(point[name][0]) for name, each in trial.variables.items()}
    inputs = [(np.asarray(point[name][0]), errors.get(name, 0)) for name in sorted(point)]
    gaps, _ = intervals.enclose(
        trial.traced(point).jaxpr, inputs, lambda sides, _: intervals.midpoints(sides[0] - sides[1])
    )
    return not np.abs(gaps).max() < error / 2


@np.errstate(all="ignore")
def measure_order(
    trial: Trial, rng: np.random.Generator, stated: float, points: Points, source: str = "random"
) -> Findings:
    """Halves t until rounding takes over, and reads each instance's order off the last halvings."""
    if not (number := count(points)):
        return Findings([], [], False, [])
    paths = take(points, np.arange(number).repeat(len(_STEPS))) | {"t": np.tile(_STEPS, number)}
    values = trial.evaluate(rng, _nudged(trial, rng, paths))
    if not np.isfinite(values).any():
        raise FloatingPointError("a side is NaN or infinite on every instance")
    values = values.reshape(2, number, len(_STEPS), _NUDGES, -1).swapaxes(-1, -2)
    differences = values[0] - values[1]
    errors = np.abs(differences[..., 0]).max(-1)
    movement = np.ptp(differences, axis=-1).max(-1)
    size = np.abs(values[..., 0]).max((0, -1))
    # The library's own approximations are less accurate than rounding.
    least = max(1e-15, trial.traced(paths).accuracy / _CLEAR_OF_ROUNDING) * size
    atol = max(trial.atol, 1e-12)

    comparisons, curves = [], []
    for row in range(number):
        instance = Instance(
            source,
            {name: np.asarray(each[row]) for name, each in points.items()},
        )
        if not np.isfinite(errors[row]).all():
            comparisons.append(verdicts.Comparison(instance, stated, "≤", np.nan, of_orders=True))
            continue
        # A nudge shows rounding error, but near a kink it also moves the true error, and would end
        # the path too soon. So an order fails only if it also does so down to the least rounding.
        if measured := _clear_run(errors[row], movement[row] + least[row], atol):
            for steps, path in (
                measured,
                _clear_run(errors[row], least[row], atol) or measured,
            ):
                comparison = verdicts.compare_orders(instance, stated, steps[_LAST], path[_LAST])
                if comparison.verdict != "refuted":
                    break
            if comparison.verdict == "refuted" and not _persists(
                trial, take(points, [row]), steps[-2], path[-2]
            ):
                continue
            comparisons.append(comparison)
            curves.append((comparison.right, instance, steps[::-1], path[::-1]))

    notes = []
    if len(comparisons) < number:
        notes.append(
            "On some instances, the sides are too close to rounding error to show an order."
        )
    comparisons.sort(key=lambda each: np.nan_to_num(each.right))
    curve = None
    if curves:
        _, instance, steps, path = min(curves, key=lambda each: each[0])
        curve = verdicts.order_curve(instance, stated, steps, path)
    return Findings(comparisons, [], bool(size.any()), notes, curve)


def _at_kinks(
    space: SearchSpace, stated: float, sizes: Sizes, ordinary: Points
) -> Iterator[Findings]:
    def on(points: Points, source: str) -> Findings:
        with contextlib.suppress(FloatingPointError):
            return measure_order(space.trial, space.rng, stated, points, source)
        return Findings([], [], False, [])

    yield on(space.draw_coarse(_INSTANCES, sizes), "zeros and ties")
    if pairs := kinks.brackets(space, ordinary):
        near, far = pairs
        # A kink lies between two floats, and may belong to either branch, so both must fail.
        for each in on(near, "kink").comparisons:
            if each.verdict == "refuted":
                point = as_points(each.instance)
                same = [(near[n] == point[n]).reshape(count(near), -1).all(1) for n in near]
                yield on(take(far, [np.all(same, 0).argmax()]), "kink")


def search(space: SearchSpace, stated: float, sizes: Sizes) -> Findings:
    """On ordinary instances, and then where the sides may not be smooth."""
    ordinary = space.draw(_INSTANCES, sizes)
    found = measure_order(space.trial, space.rng, stated, ordinary)
    if not found.counterexample and count(ordinary):
        for special in _at_kinks(space, stated, sizes, ordinary):
            if special.counterexample:
                return special._replace(comparisons=[special.counterexample], notes=[])
    return found
