"""The hunt for a counterexample to exact sides, at one size.

Float64 only nominates instances. High precision decides whether they refute.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from dropreg.claims import ascent, verdicts
from dropreg.claims.confirming import SLIGHT, confirm
from dropreg.claims.shrinking import shrink
from dropreg.claims.space import Space
from dropreg.claims.trials import BATCH, Measured, Points, as_points, count, join, take
from dropreg.claims.variables import Sizes
from dropreg.claims.verdicts import Comparison, Findings

_INSTANCES, _ROUNDS, _NUDGES = 1024, 48, 4
# Up to this cost of one instance, a search is as long as it gets.
_CHEAP = 20_000
# What confirming may cost at one stage.
_CONFIRMING = 3_000_000
_CLEAR_SHARE = 0.01


@dataclasses.dataclass
class ExactSearch:
    """`patience` multiplies the length of the search."""

    space: Space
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
            except (ValueError, TypeError, NotImplementedError) as error:
                notes.append(ascent.excuse(error))
            else:
                yield "ascent", peaks

    def evolve(self, points: Points, link: int | None = None) -> Points:
        """Half a batch of hill climbers, from the best instances and from others."""
        space, chains = self.space, BATCH // 2
        strength = np.nan_to_num(self.measure(points, link=link).strength, nan=-np.inf)
        others = space.rng.integers(len(strength), size=chains // 2)
        rows = np.resize(np.r_[np.argsort(-strength, kind="stable")[: chains // 2], others], chains)
        points, strength = take(points, rows), strength[rows]
        for step in range(round(_ROUNDS * self._effort(points))):
            tries = space.mutate(join(points, points))
            found = np.nan_to_num(self.measure(tries, link=link).strength, nan=-np.inf)
            found = np.r_[np.where(space.allows(tries), found, -np.inf), strength]
            # A tie goes to the newcomer, so that a chain can cross a plateau.
            best = found.reshape(3, chains).argmax(0) * chains + np.arange(chains)
            best = np.where(found[best] > -np.inf, best, 2 * chains + np.arange(chains))
            if step % 4 == 3:
                order = np.argsort(found[best], kind="stable")
                best[order[: chains // 8]] = best[order[-chains // 8 :]]
            points, strength = take(join(tries, points), best), found[best]
        return points

    def judge(self, source: str, points: Points) -> list[Comparison]:
        """The instance nearest to failing, unless high precision shows one that does."""
        trial, measured = self.space.trial, self.measure(points, _NUDGES)
        ranking, traced = measured.ranking(), trial.traced(points)
        with np.errstate(invalid="ignore"):
            excess = (
                verdicts.violation(measured.left, trial.relation, measured.right)
                - measured.allowance
            )
        steady = ranking[measured.strength[ranking] > verdicts.RELATIVE_ROUNDING]
        slight = ranking[(measured.strength[ranking] > SLIGHT) & (not traced.accuracy)][:2]
        # A violation that a nudge removes may be a jump, as at an exact threshold.
        size = np.maximum(np.abs(measured.left), np.abs(measured.right))
        jumpy = np.flatnonzero(excess > 1e-6 * size + verdicts.RELATIVE_ROUNDING)
        jumpy = np.r_[jumpy[np.argsort(-excess[jumpy])[:4]], self.space.rng.permutation(jumpy)[:4]]
        suspects = list(dict.fromkeys(np.r_[steady[:4], jumpy, slight, steady].tolist()))
        most = max(round(self.patience * _CONFIRMING / traced.slow_cost), 6)
        doubts, cleared = list[Comparison](), list[Comparison]()
        for row in suspects[:most]:
            if found := confirm(trial, source, take(points, [row]), row in steady):
                if found.verdict == "refuted":
                    return [found]
                (cleared if found.verdict == "holds" else doubts).append(found)
        unchecked = [row for row in suspects[most:] if row in steady][:1]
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
        self, sizes: Sizes, climbs: bool, seeds: Points | None = None, brief: bool = False
    ) -> Findings:
        """With `brief`, as where the claim is proved, only random instances are tried."""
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
        found = self.judge("random", points)
        if undefined := [each for each in explored if not np.isfinite(each.violation)]:
            if not np.isfinite(measured.left + measured.right).any():
                raise FloatingPointError("a side is NaN or infinite on every instance")
            notes.append(f"A side is NaN or infinite on {len(undefined)} ordinary instances.")
            # Overflow in float64 need not be one in high precision.
            again = confirm(trial, "random", as_points(undefined[0].instance), False)
            found.append(again or undefined[0])
        stages = iter(()) if brief else self._stages(points, climbs, notes)
        while not any(each.verdict == "refuted" for each in found) and (
            stage := next(stages, None)
        ):
            found += self.judge(*stage)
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
