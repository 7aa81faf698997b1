"""Searching a conjecture at one size after another, and saying what was searched."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from dropreg.claims import convergence, proofs
from dropreg.claims.exact_search import ExactSearch
from dropreg.claims.sampled_search import SampledSearch
from dropreg.claims.shrinking import cuts
from dropreg.claims.space import SearchSpace
from dropreg.claims.trials import as_points
from dropreg.claims.variables import Sizes
from dropreg.claims.verdicts import (
    Comparison,
    Findings,
    Proof,
    Result,
    Searched,
    Statement,
    describe_sizes,
    profile,
)

DEFAULT_SIZES = tuple(range(1, 13))
# For a conjecture that is slow to compile or to sample. Its ascent is tried only at 4.
_FEW, _CLIMBED = (1, 2, 4, 7, 12), 4
_MANY_OPERATIONS = 200
_UNEQUAL = (1, 3), (2, 5)


def all_sizes(sizes: Mapping[str, Sequence[int]]) -> list[dict[str, int]]:
    """All axes grow together, and each is also tried longer and shorter than the others."""
    longest = max(map(len, sizes.values()), default=1)

    def at(places: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(each[min(places[axis], len(each)) - 1] for axis, each in sizes.items())

    found = [at(dict.fromkeys(sizes, place)) for place in range(1, longest + 1)]
    for axis, pair in itertools.product(sizes, _UNEQUAL):
        if sum(len(each) > 1 for each in sizes.values()) > 1:
            found += [at(dict.fromkeys(sizes, a) | {axis: b}) for a, b in (pair, pair[::-1])]
    return [dict(zip(sizes, each, strict=True)) for each in sorted(dict.fromkeys(found), key=sum)]


class Sweep:
    """A size at which the function raises, or is undefined throughout, is left out."""

    def __init__(
        self, claim: Statement, space: SearchSpace, sizes: Mapping[str, Sequence[int]]
    ) -> None:
        self.claim, self.space, self.sizes = claim, space, all_sizes(sizes)
        self._swept = [axis for axis, each in sizes.items() if each == DEFAULT_SIZES]
        self.findings: dict[int, Findings] = {}
        self._errors: dict[int, Exception] = {}
        self._proved: list[Sizes] = []
        self._is_order = False

    def _length(self, place: int) -> int:
        return max((self.sizes[place][axis] for axis in self._swept), default=_CLIMBED)

    def few(self) -> list[int]:
        return [place for place in range(len(self.sizes)) if self._length(place) in _FEW]

    def _operations(self, place: int) -> int | None:
        try:
            return self.space.check_defined(self.sizes[place], self._is_order)
        except Exception as error:  # the user's function can raise anything
            self._errors[place] = error
            return None

    def visit(self, place: int, search: Callable[[Sizes], Findings]) -> bool:
        """Whether the conjecture fails at this size."""
        if self._operations(place) is None:
            return False
        try:
            self.findings[place] = search(self.sizes[place])
        except FloatingPointError as error:
            self._errors[place] = error
            return False
        return self.findings[place].counterexample is not None

    def raise_if_undefined(self) -> None:
        if not self.findings:
            raise self._errors[min(self._errors, key=lambda at: abs(self._length(at) - _CLIMBED))]

    def places(self) -> list[int]:
        """All, unless each is slow to compile."""
        few = self.few()
        is_slow = (self._operations(few[len(few) // 2]) or 0) > _MANY_OPERATIONS
        return few if is_slow else list(range(len(self.sizes)))

    def exactly(self) -> Result:
        places = self.places()
        is_quick = len(places) == len(self.sizes)
        search, provable = ExactSearch(self.space, 1 if len(places) > 2 else 8), True

        def at(sizes: Sizes) -> Findings:
            nonlocal provable
            outcome = proofs.prove(self.space.trial, sizes) if provable else None
            provable = outcome in ("proved", "not proved")
            place = self.sizes.index(dict(sizes))
            climbs = self._length(place) == _CLIMBED or (place == places[-1] and is_quick)
            found = search.at(sizes, climbs, proved=outcome == "proved")
            # A proof that the numbers do not bear out is not reported.
            if outcome == "proved" and all(each.verdict == "holds" for each in found.comparisons):
                self._proved.append(sizes)
            return found

        failed = next((place for place in places if self.visit(place, at)), None)
        # A counterexample shows where to look at the sizes that were passed.
        while failed and self.sizes[failed - 1] not in self._proved:
            found = self.findings[failed].counterexample
            assert found is not None
            seeds = cuts(
                self.space, as_points(found.instance), *self.sizes[failed - 1 : failed + 1][::-1]
            )
            if not self.visit(failed - 1, partial(search.at, climbs=False, seeds=seeds)):
                break
            failed -= 1
        note = "Violations were recomputed in interval arithmetic of 384 bits."
        return self._result(failed, search.shrunk, note, ordinary=False)

    def by_sampling(self, false_alarm: float, num_samples: int) -> Result:
        places = self.few()
        search = SampledSearch(self.space, false_alarm / len(places), num_samples)
        failed = next((place for place in places if self.visit(place, search.at)), None)
        return self._result(failed, search.shrunk, "", ordinary=True)

    def by_order(self, stated: float) -> Result:
        self._is_order = True

        at = partial(convergence.search, self.space, stated)
        failed = next((place for place in self.few() if self.visit(place, at)), None)
        return self._result(failed, lambda *_: [], "", ordinary=True)

    def _result(
        self,
        failed: int | None,
        shrunk: Callable[..., list[Comparison]],
        method: str,
        ordinary: bool,
    ) -> Result:
        if not all(isinstance(error, FloatingPointError) for error in self._errors.values()):
            self.raise_if_undefined()
        places = [place for place in sorted(self.findings) if failed is None or place <= failed]
        parts, space = [self.findings[place] for place in places], self.space
        comparisons = [each for part in parts for each in part.comparisons]
        if failed is not None:
            comparisons = (
                shrunk(self.findings[failed].counterexample, self.sizes[failed]) + comparisons
            )
        doubts = []
        if not self.findings:
            doubts.append("A side is NaN or infinite on every instance, so nothing was tested.")
        elif not space.met + space.steered:
            doubts.append("No instance met the assumption and the ranges, so nothing was tested.")
        elif not any(part.informative for part in parts) and not self._proved:
            doubts.append(
                "Both sides were 0 on every instance, so nothing was tested. If they are "
                "switched off by a hypothesis, state it with assume=."
            )
        searched = Searched(
            {
                name: each.describe(ordinary) if name in space.free else "from the data"
                for name, each in space.trial.variables.items()
            },
            [self.sizes[place] for place in places],
            None if failed is None else self.sizes[failed],
            space.drawn,
            space.met if space.trial.assumption else None,
            space.steered,
        )
        notes = [*dict.fromkeys(note for part in parts for note in part.notes), method]
        if left_out := [at for at in sorted(self._errors) if failed is None or at < failed]:
            where = describe_sizes([self.sizes[at] for at in left_out])
            reason = str(self._errors[left_out[0]]).strip().partition("\n")[0]
            notes.insert(
                0,
                f"It is not defined at {where}: {reason}.",
            )
        curve = next((part.curve for part in reversed(parts) if part.curve), None)
        explored = [each for part in parts for each in part.explored]
        statement = (
            "The sides are equal for all values of the variables at which no denominator is 0."
        )
        return Result(
            self.claim,
            comparisons,
            explored,
            notes=[note for note in notes if note],
            partial=space.data is not None,
            curve=(lambda: curve or profile(explored)) if curve or explored else None,
            searched=searched,
            doubts=doubts,
            proof=Proof(statement, self._proved) if self._proved and failed is None else None,
        )
