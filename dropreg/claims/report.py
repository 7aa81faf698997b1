"""The results of a run of `verify`, as text and as JSON."""

import textwrap
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from dropreg.claims.instances import Instance
from dropreg.claims.verdicts import Comparison, Result

_LEGEND = (
    "R is the dropout penalty, f the loss, φ the activation, μ and s² the mean and variance of the "
    "pre-activation, and v = (1 − keep)/keep. Shapes are rows×inputs×outputs. Each data source "
    "shows its comparison nearest to failing, with a standard error (±) if it was sampled, or the "
    "error that the claim allows (to). Proofs are in theory/NAME.md."
)
_fill = partial(textwrap.fill, width=98, break_on_hyphens=False)


@dataclass(frozen=True, repr=False)
class Report:
    """Results by claim. Print it, iterate over it, or index it by a claim's name."""

    results: tuple[Result, ...]
    seed: int

    def __iter__(self) -> Iterator[Result]:
        return iter(self.results)

    def __getitem__(self, name: str) -> Result:
        return {result.name: result for result in self.results}[name]

    @property
    def surprises(self) -> list[str]:
        """The claims whose verdict contradicts their proof."""
        return [result.name for result in self.results if result.surprise]

    def to_dict(self) -> dict[str, Any]:
        claims = [_result_to_dict(result) for result in self.results]
        return {"seed": self.seed, "surprises": self.surprises, "claims": claims}

    def __repr__(self) -> str:
        counts = Counter(result.verdict for result in self.results)
        tally = ", ".join(f"{verdict}: {count}" for verdict, count in counts.items())
        summary = f"{tally}. Surprises: {', '.join(self.surprises) or 'none'}. Seed {self.seed}."
        sections = map(_result_to_text, self.results)
        return "\n\n".join([_fill(_LEGEND), *sections, summary])


def _arrays(instance: Instance) -> dict[str, Any]:
    arrays = {
        "x": instance.x,
        "kernel": instance.head.kernel,
        "bias": instance.head.bias,
        "y": instance.y,
    }
    return {name: array.tolist() for name, array in arrays.items()}


def _comparison_to_dict(comparison: Comparison) -> dict[str, Any]:
    fields = "left", "relation", "right", "stderr", "allowance", "verdict"
    return {"instance": str(comparison.instance)} | {
        field: getattr(comparison, field) for field in fields
    }


def _result_to_dict(result: Result) -> dict[str, Any]:
    claim, found = result.claim, result.counterexample
    fields = "name", "statement", "source", "sides", "note", "expected"
    return {field: getattr(claim, field) for field in fields} | {
        "verdict": result.verdict,
        "surprise": result.surprise,
        "counterexample": found and _comparison_to_dict(found) | _arrays(found.instance),
        "comparisons": [_comparison_to_dict(each) for each in result.comparisons],
    }


def _most_telling(result: Result) -> list[Comparison]:
    """For each data source, the comparison nearest to failing."""

    def closeness(each: Comparison) -> tuple[bool, bool, float]:
        relative = each.violation / max(abs(each.left), abs(each.right), 1e-300)
        return each.verdict == "refuted", each.verdict == "inconclusive", relative

    groups: dict[str, list[Comparison]] = {}
    for each in result.comparisons:
        groups.setdefault(each.instance.source, []).append(each)
    return [max(group, key=closeness) for group in groups.values()]


def _row(each: Comparison) -> str:
    error = f"± {each.stderr:.1e}" if each.stderr else "exact"
    if each.allowance:
        error = f"to {each.allowance:.2g}"
    sides = f"{each.left:>12.6g} {each.relation} {each.right:<12.6g}"
    return f"  {each.instance!s:<57}{sides} {error:<10} {each.verdict}"


def _result_to_text(result: Result) -> str:
    claim, found = result.claim, result.counterexample
    expectation = f"SURPRISE: expected {claim.expected}" if result.surprise else "as expected"
    if result.verdict == "inconclusive":
        expectation = f"too little evidence; expected {claim.expected}"
    failed = sum(each.verdict == "refuted" for each in result.comparisons)
    before = [
        f"{claim.statement} [{claim.source}]",
        f"{failed} of {len(result.comparisons)} comparisons fail. "
        f"Left: {claim.sides[0]}. Right: {claim.sides[1]}.",
    ]
    after = [claim.note] if claim.note else []
    if found:
        numbers = ", ".join(f"{name} = {value}" for name, value in _arrays(found.instance).items())
        shown = f" with {numbers}" if found.instance.source == "minimal" else ""
        after.insert(
            0,
            f"Smallest counterexample: {found.instance}{shown}: "
            f"left {found.left:.6g}, right {found.right:.6g}.",
        )

    def wrap(texts: list[str]) -> list[str]:
        return [textwrap.indent(_fill(text), "  ") for text in texts]

    title = f"{claim.name}: {result.verdict} ({expectation})"
    return "\n".join([title, *wrap(before), *map(_row, _most_telling(result)), *wrap(after)])
