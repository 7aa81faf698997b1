"""The hunt for a counterexample to exact sides, at one size.

Float64 only nominates instances. High precision decides whether they refute, and checks some that
seem to pass.
"""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from dropreg.claims import ascent, verdicts
from dropreg.claims.confirming import SLIGHT, confirm
from dropreg.claims.shrinking import shrink
from dropreg.claims.space import SearchSpace
from dropreg.claims.trials import BATCH, SMALLEST, Measured, Points, as_points, count, join, take
from dropreg.claims.variables import Sizes
from dropreg.claims.verdicts import Comparison, Findings

_INSTANCES, _ROUNDS, _NUDGES = 1024, 48, 4
# Up to this cost of one instance, a search is as long as it gets.
_CHEAP = 20_000
# What confirming may cost at one stage.
_CONFIRMING = 3_000_000
_CLEAR_SHARE = 0.01
# How many instances that seem to pass are checked at one stage: at first, and once float64 has
# erred by this share of a side.
_AUDITED, _MOST_AUDITED, _LOST = 8, 64, 1e-6
# How many infinite violations are examined at one stage, and from what distances.
_INFINITE, _APPROACH = 16, np.geomspace(1e-3, 1e-12, 4)


@dataclasses.dataclass
class ExactSearch:
    """`patience` multiplies the length of the search."""

    space: SearchSpace
    patience: float = 1.0

    def measure(self, points: Points, repeats: int = 2, link: int | None = None) -> Measured:
        return self.space.trial.measure(self.space.rng, points, repeats, link)

    def _effort(self, points: Points) -> float:
        return float(
            np.clip(
                self.patience * _CHEAP / self.space.trial.traced(points).cost, 0.1, self.patience
            )
        )

    def _stages(
        self, points: Points, climbs: bool, notes: list[str]
    ) -> Iterator[tuple[str, Points]]:
        """Ever better instances."""
        # A link that is always tight would otherwise draw the whole search to itself.
        links = np.unique(self.space.trial.traced(points).links).tolist()
        points = join(*(self.evolve(points, link) for link in links))
        yield "mutation", points
        if climbs:
            half, ranking = ascent.STARTS // 2, self.measure(points).ranking()
            rows = np.resize(np.r_[ranking[:half], ranking[half::3][:half]], ascent.STARTS)
            try:
                peaks = ascent.ascend(self.space, take(points, rows), np.zeros(len(rows)), 1)
            except ascent.NO_GRADIENT as error:
                notes.append(ascent.excuse(error))
            else:
                yield "ascent", peaks

    def evolve(self, points: Points, link: int | None = None) -> Points:
        """Half a batch of hill climbers, from the best instances and from others.

        They cannot stand on an infinite violation, so the first that they meet are added.
        """
        space, chains, infinite = self.space, BATCH // 2, take(points, slice(0))
        strength = np.nan_to_num(self.measure(points, link=link).strength, nan=-np.inf)
        others = space.rng.integers(len(strength), size=chains // 2)
        rows = np.resize(np.r_[np.argsort(-strength, kind="stable")[: chains // 2], others], chains)
        points, strength = take(points, rows), strength[rows]
        for step in range(round(_ROUNDS * self._effort(points))):
            tries = space.mutate(join(points, points))
            measured, allowed = self.measure(tries, link=link), space.allows(tries)
            rows = allowed & (measured.violation(space.trial.relation) == np.inf)
            infinite = take(join(infinite, take(tries, rows)), slice(_INFINITE))
            found = np.nan_to_num(measured.strength, nan=-np.inf)
            found = np.r_[np.where(allowed, found, -np.inf), strength]
            # A tie goes to the newcomer, so that a chain can cross a plateau.
            best = found.reshape(3, chains).argmax(0) * chains + np.arange(chains)
            best = np.where(found[best] > -np.inf, best, 2 * chains + np.arange(chains))
            if step % 4 == 3:
                order = np.argsort(found[best], kind="stable")
                best[order[: chains // 8]] = best[order[-chains // 8 :]]
            points, strength = take(join(tries, points), best), found[best]
        return join(points, infinite)

    def _affordable(self, points: Points) -> int:
        """How many instances to compute in high precision."""
        return round(self.patience * _CONFIRMING / self.space.trial.traced(points).slow_cost)

    def _audit(self, source: str, points: Points, measured: Measured) -> list[Comparison]:
        """A violation that float64 hid: most likely where a side is 0, or tiny, or all but tied."""
        rng, sides = self.space.rng, np.abs([measured.left, measured.right])
        groups = (
            rng.permutation(np.flatnonzero((sides == 0).any(0))),
            np.argsort(np.where(sides > 0, sides, np.inf).min(0)),
            rng.permutation(count(points)),
            measured.ranking(),
        )
        rows = dict.fromkeys(itertools.chain(*itertools.zip_longest(*groups)))
        rows.pop(None, None)
        most, wanted = max(self._affordable(points) // 4, 1), _AUDITED
        for done, row in enumerate(rows):
            if done >= min(wanted, most):
                break
            if found := confirm(self.space.trial, source, take(points, [row]), False, True):
                if found.verdict != "holds":
                    return [found]
                true = np.abs([found.left, found.right])
                if (np.abs(true - sides[:, row]) > _LOST * true + found.jitter).any():
                    wanted = _MOST_AUDITED
        return []

    @np.errstate(all="ignore")
    def _diverges(self, point: Points, entry: int) -> bool:
        """Whether the violation grows without bound on the way to this instance."""
        trial = self.space.trial
        left, right = trial.evaluate(self.space.rng, self.space.near(point, _APPROACH))[..., entry]
        excess = verdicts.violation(left, trial.relation, right)
        rises = np.diff(excess)
        return bool((excess == np.inf).any() or (rises > np.r_[0, rises[:-1] / 2]).all())

    def _infinite(self, source: str, points: Points, measured: Measured) -> list[Comparison]:
        """An infinite violation that is real, or else one that could not be cleared."""
        trial, doubts = self.space.trial, list[Comparison]()
        rows = self.space.rng.permutation(
            np.flatnonzero(measured.violation(trial.relation) == np.inf)
        )
        for row in rows[: np.clip(self._affordable(points), 2, _INFINITE)]:
            point = take(points, [row])
            found = confirm(trial, source, point, True)
            if found and found.verdict == "refuted":
                return [found]
            # The sides of an identity may be undefined, as at a singular matrix.
            if found is None and trial.relation == "≤":
                (found,) = trial.comparisons(source, point, Measured(*(f[[row]] for f in measured)))
            # At a pole, rounding may give the infinity either sign.
            if found and found.verdict != "holds" and self._diverges(point, measured.entry[row]):
                doubts.append(found)
        return doubts[:1]

    def judge(self, source: str, points: Points, audits: bool) -> list[Comparison]:
        """The instance nearest to failing, unless high precision shows one that does."""
        measured, found = self.measure(points, _NUDGES), list[Comparison]()
        for check in [self._nominated, self._infinite] + [self._audit] * audits:
            found += check(source, points, measured)
            if found and found[-1].verdict == "refuted":
                return found[-1:]
        return found

    def _nominated(self, source: str, points: Points, measured: Measured) -> list[Comparison]:
        trial = self.space.trial
        ranking, traced = measured.ranking(), trial.traced(points)
        excess = measured.violation(trial.relation) - measured.allowance
        steady = ranking[measured.strength[ranking] > verdicts.RELATIVE_ROUNDING]
        slight = ranking[(measured.strength[ranking] > SLIGHT) & (not traced.accuracy)][:2]
        # A violation that a nudge removes may be a jump, as at an exact threshold.
        size = np.maximum(np.abs(measured.left), np.abs(measured.right))
        jumpy = np.flatnonzero(excess > 1e-6 * size + verdicts.RELATIVE_ROUNDING)
        jumpy = np.r_[jumpy[np.argsort(-excess[jumpy])[:4]], self.space.rng.permutation(jumpy)[:4]]
        tiny = np.flatnonzero((size <= SMALLEST) & (excess > 1e-6 * size))[:2]
        # What the library's approximations would excuse anyway comes last, and leaves no doubt.
        clear = steady[(excess[steady] > SLIGHT) | (not traced.accuracy)]
        suspects = [*dict.fromkeys(np.r_[clear[:4], jumpy, slight, tiny, clear, steady].tolist())]
        most = max(self._affordable(points), 6)
        doubts, cleared = list[Comparison](), list[Comparison]()
        for row in suspects[:most]:
            if found := confirm(trial, source, take(points, [row]), row in steady):
                if found.verdict == "refuted":
                    return [found]
                (cleared if found.verdict == "holds" else doubts).append(found)
        unchecked = [row for row in suspects[most:] if row in clear][:1]
        quiet = [
            row
            for row in ranking[: len(suspects) + 1]
            if row not in suspects and not excess[row] > 0
        ]
        rows = (unchecked + quiet)[:1]
        rest = trial.comparisons(source, take(points, rows), Measured(*(f[rows] for f in measured)))
        if unchecked:
            rest = [dataclasses.replace(rest[0], jitter=2 * rest[0].violation, excused=True)]
        shown = doubts[:1] + [each for each in rest if np.isfinite(each.violation)]
        return shown or cleared[:1] or self._rounding_only(source, points, measured)

    def _rounding_only(self, source: str, points: Points, measured: Measured) -> list[Comparison]:
        rows = measured.ranking()[:1]
        shown = self.space.trial.comparisons(
            source, take(points, rows), Measured(*(f[rows] for f in measured))
        )
        return [each for each in shown if each.verdict == "holds"]

    def at(
        self, sizes: Sizes, climbs: bool, seeds: Points | None = None, proved: bool = False
    ) -> Findings:
        """If `proved`, only random instances are tried, and only a sure violation is heeded."""
        space, trial = self.space, self.space.trial
        effort = min(self._effort(trial.draw(space.rng, 1, sizes)), 4)
        number = max(round(_INSTANCES * effort / 2 / BATCH), 1) * BATCH
        ordinary, awkward = space.draw(number, sizes), space.draw(number, sizes, awkward=True)
        if seeds:
            awkward = join(take(seeds, space.allows(seeds)), awkward)
        points = join(ordinary, awkward)
        if not count(points):
            return Findings([], [], False, [])
        measured, notes = self.measure(points), list[str]()
        explored = trial.comparisons("random", ordinary, measured)
        informative = bool((np.abs(measured.left) + np.abs(measured.right) > 0).any())
        audits = climbs or not trial.traced(points).has_route
        found = self.judge("random", points, audits)
        if proved:  # what could not be cleared is rounding error, or a denominator of 0
            found = [
                dataclasses.replace(each, excused=False, jitter=max(each.jitter, each.violation))
                if each.verdict == "inconclusive"
                else each
                for each in found
                if each.unbounded or np.isfinite(each.violation)
            ]
        if undefined := [each for each in explored if not np.isfinite(each.violation)]:
            is_refuted = any(each.verdict == "refuted" for each in found)
            if not is_refuted and not np.isfinite(measured.left + measured.right).any():
                raise FloatingPointError("a side is NaN or infinite on every instance")
            notes.append(f"A side is NaN or infinite on {len(undefined)} ordinary instances.")
            # Overflow in float64 need not be one in high precision.
            again = confirm(trial, "random", as_points(undefined[0].instance), False)
            found.append(again or undefined[0])
        stages = iter(()) if proved else self._stages(points, climbs, notes)
        while not any(each.verdict == "refuted" for each in found) and (
            stage := next(stages, None)
        ):
            found += self.judge(*stage, audits)
        return Findings(found, explored, informative, notes)

    def shrunk(self, found: Comparison, sizes: Sizes) -> list[Comparison]:
        point = as_points(found.instance)
        bar = np.clip(
            self.measure(point, _NUDGES).strength / 4, verdicts.RELATIVE_ROUNDING, _CLEAR_SHARE
        )

        def fails(points: Points) -> np.ndarray:
            return self.measure(points, _NUDGES).strength > bar

        small = confirm(self.space.trial, "shrunk", shrink(self.space, point, sizes, fails), True)
        return [small] if small and small.verdict == "refuted" else []
