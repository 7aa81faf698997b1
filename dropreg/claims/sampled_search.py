"""The hunt for a counterexample to sampled sides, at one size: explore, climb, confirm, shrink.

Exploring and climbing only nominate instances. A verdict comes from a fixed number of finalists,
measured afresh, so however hard the search tries it cannot raise the rate of false refutations.
"""

import dataclasses

import numpy as np

from dropreg.claims import ascent, verdicts
from dropreg.claims.shrinking import shrink
from dropreg.claims.space import SearchSpace
from dropreg.claims.trials import Measured, Points, as_points, count, take
from dropreg.claims.variables import Sizes
from dropreg.claims.verdicts import Comparison, Findings

_INSTANCES = 128
_FINALISTS = 4  # from the random instances, and again from the ascent
_FEWEST_REPEATS, _FEWEST_TO_CONFIRM = 16, 1024
_CONFIDENCE, _CLEAR_SIGMAS = 0.95, 4.0


@dataclasses.dataclass
class SampledSearch:
    space: SearchSpace
    false_alarm: float
    num_samples: int
    # Evaluations of an instance while exploring, and the typical size of the sides.
    repeats: int = _FEWEST_REPEATS
    scale: float = 0.0

    def _measure(self, points: Points, repeats: int) -> Measured:
        return self.space.trial.measure(self.space.rng, points, repeats)

    def at(self, sizes: Sizes) -> Findings:
        if not count(points := self.space.draw(_INSTANCES, sizes)):
            return Findings([], [], False, [])
        measured, explored = self._explore(points)
        notes, undefined = [], np.flatnonzero(np.isnan(measured.strength))
        if len(undefined) == count(points):
            raise FloatingPointError("a side is NaN or infinite on every instance")
        finalists = self._confirm("random", take(points, measured.ranking()[:_FINALISTS]))
        if len(undefined):
            notes.append(f"A side is NaN or infinite on {len(undefined)} ordinary instances.")
            finalists.append(explored[undefined[0]])
        if not any(each.verdict == "refuted" for each in finalists):
            try:
                peaks = self._climb(points, measured)
            except (ValueError, TypeError, NotImplementedError) as error:
                notes.append(ascent.excuse(error))
            else:
                finalists += self._confirm("ascent", peaks)
        informative = bool((np.abs(measured.left) + np.abs(measured.right) > 0).any())
        return Findings(finalists, explored, informative, notes + self._method(finalists))

    def replay(self, point: Points) -> Findings:
        self.repeats = 16 * self.num_samples
        found = self._confirm("replayed", point)
        return Findings(found, [], True, self._method(found))

    def _explore(self, points: Points) -> tuple[Measured, list[Comparison]]:
        """Samples until most instances could show a violation, or until the budget is spent."""
        self.repeats = _FEWEST_REPEATS
        while True:
            measured = self._measure(points, self.repeats)
            sigmas = verdicts.threshold(1 - _CONFIDENCE, measured.entries.sum())
            explored = self.space.trial.comparisons("random", points, measured, sigmas)
            defined = [each for each in explored if np.isfinite(each.violation)]
            blunt = sum(each.blunt for each in defined)
            if 4 * blunt <= len(defined) or 4 * self.repeats > 16 * self.num_samples:
                self.scale = float(np.median([each.size for each in defined] or [0]))
                return measured, explored
            self.repeats *= 4

    def _climb(self, points: Points, measured: Measured) -> Points:
        # The worst instances, and as many others, in case those all lie in one basin.
        half = ascent.STARTS // 2
        rows = np.r_[np.resize(measured.ranking(), half), np.arange(half) % count(points)]
        noise = measured.stderr[rows] * np.sqrt(self.repeats)
        samples = int(np.clip(self.repeats // _FEWEST_REPEATS, 1, 16))
        peaks = ascent.ascend(self.space, take(points, rows), noise, samples)
        return take(peaks, self._measure(peaks, self.repeats).ranking()[:_FINALISTS])

    @property
    def _confirming_repeats(self) -> int:
        return max(4 * self.repeats, _FEWEST_TO_CONFIRM)

    def _confirm(self, source: str, points: Points) -> list[Comparison]:
        measured = self._measure(points, self._confirming_repeats)
        sigmas = verdicts.threshold(self.false_alarm, 2 * _FINALISTS * measured.entries[0])
        # Student's correction, for a standard error that is itself estimated.
        sigmas *= 1 + (sigmas**2 + 1) / (4 * self._confirming_repeats)
        return self.space.trial.comparisons(source, points, measured, sigmas, self.scale)

    def shrunk(self, found: Comparison, sizes: Sizes) -> list[Comparison]:
        def fails(points: Points) -> np.ndarray:
            measured = self._measure(points, self.repeats)
            return measured.trusted & (measured.strength > _CLEAR_SIGMAS)

        small = self._confirm("shrunk", shrink(self.space, as_points(found.instance), sizes, fails))
        return [each for each in small if each.verdict == "refuted"]

    @staticmethod
    def _method(finalists: list[Comparison]) -> list[str]:
        notes = [f"The worst were judged on at least {_FEWEST_TO_CONFIRM} fresh samples each."]
        if any(each.stderr and not each.trusted for each in finalists):
            notes.append(
                "On some, rare samples carry the mean, so its error bar cannot be trusted. Narrow "
                "the ranges, or enumerate with mean_over_masks."
            )
        return notes
