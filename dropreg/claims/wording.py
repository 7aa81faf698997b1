"""The sentences that the text report and the page share."""

import json
import unicodedata
from collections.abc import Iterable

import numpy as np

from dropreg.claims.claim import Claim
from dropreg.claims.instances import Instance
from dropreg.claims.verdicts import ORDER_ALLOWANCE, Comparison, Result, describe_sizes

_NOTATION = (
    "R is the dropout penalty, f the loss, φ the activation, μ and s² the mean and variance of the "
    "pre-activation, p = keep, q = 1 − p and v = q/p. Shapes are rows×inputs×…×outputs. "
)
_READING = (
    "Each source of instances shows its comparison nearest to failing, with a standard error (±) "
    "if it was sampled, or the error that the claim allows (to). A verdict of holds is evidence, "
    "unless it says that it was proved."
)
_MOST_NUMBERS_SHOWN = 60


def printable(text: str) -> str:
    """Spells out control characters, so that a user's text cannot drive a terminal."""
    return "".join(
        ascii(each)[1:-1] if unicodedata.category(each) in ("Cc", "Cf", "Cs") else each
        for each in text
    )


def legend(results: Iterable[Result]) -> str:
    return _NOTATION * any(isinstance(each.claim, Claim) for each in results) + _READING


def expectation(result: Result) -> str:
    if result.verdict == "inconclusive":
        return f"too little evidence; expected {result.claim.expected}"
    if result.surprise:
        return f"SURPRISE: expected {result.claim.expected}"
    if result.verdict == result.claim.expected:
        return "as expected"
    return f"here; in general it is {result.claim.expected}"


def most_telling(result: Result) -> list[Comparison]:
    """For each data source, the comparison nearest to failing."""

    def closeness(each: Comparison) -> tuple[bool, bool, float]:
        return each.verdict == "refuted", each.verdict == "inconclusive", each.violation / each.size

    groups: dict[str, list[Comparison]] = {}
    for each in result.comparisons:
        groups.setdefault(each.instance.source, []).append(each)
    return [max(group, key=closeness) for group in groups.values()]


def error_bar(each: Comparison) -> str:
    if each.stderr:
        return f"± {each.stderr:.1e}"
    return f"to {each.allowance:.2g}" if each.allowance > each.uncertainty * 100 else "exact"


def searched(result: Result) -> str | None:
    if (where := result.searched) is None or not where.sizes:
        return None
    ranges = ", ".join(f"{name} {words}" for name, words in where.ranges.items())
    text = f"Searched {ranges}, at {describe_sizes(where.sizes)}, "
    text += f"from {where.instances:,} random instances."
    if where.met is not None:
        text += f" The assumption held on {where.met:,} of them, "
        text += f"and {where.steered:,} more were steered into it."
    if where.first_failing and len(where.sizes) > 1:
        text += f" The first that fails is {describe_sizes([where.first_failing])}."
    return text


def proof(result: Result) -> str | None:
    if result.proof is None:
        return None
    sizes = describe_sizes(result.proof.sizes)
    return f"Proved in exact arithmetic at {sizes}. {result.proof.statement}"


def groups(results: Iterable[Result]) -> dict[str, list[Result]]:
    found: dict[str, list[Result]] = {}
    for result in results:
        found.setdefault(result.claim.group, []).append(result)
    return found


def tally(result: Result) -> str:
    failed = sum(each.verdict == "refuted" for each in result.comparisons)
    link = result.counterexample.link if result.counterexample else 0
    left, right, *_ = result.claim.sides[link if len(result.claim.sides) > link + 1 else 0 :]
    named = "" if (left, right) == ("left", "right") else f" Left: {left}. Right: {right}."
    named += f" In the chain, sides {link + 1} and {link + 2} fail." * (link > 0)
    return f"{failed} of {len(result.comparisons)} comparisons fail.{named}"


def _numbers(instance: Instance) -> str:
    if instance.size > _MOST_NUMBERS_SHOWN:
        return ""
    arrays = {name: json.dumps(np.asarray(a).tolist()) for name, a in instance.arrays.items()}
    return " with " + ", ".join(f"{name} = {text}" for name, text in arrays.items())


def _case(found: Comparison) -> str:
    sides = f"left {found.left:.6g}, right {found.right:.6g}"
    return f"{found.instance}{_numbers(found.instance)}: {sides}"


def counterexample(result: Result) -> str | None:
    found = result.counterexample
    return f"Smallest counterexample: {_case(found)}." if found else None


def remarks(result: Result) -> list[str]:
    """How far the evidence reaches, what an assumption is worth, and the claim's own note."""
    lines = [
        *result.doubts,
        *filter(None, [proof(result), searched(result), " ".join(result.notes)]),
    ]
    doubts = [each for each in result.comparisons if result.verdict == "inconclusive"]
    if any(each.excused and each.violation < np.inf for each in doubts):
        lines.append(
            "A violation was seen that is too slight to be sure of, or that the library's own "
            "approximations could have caused. If it is an error that you allow, pass rtol."
        )
    if any(each.violation == np.inf for each in doubts):
        lines.append(
            "An infinite violation was seen, which an overflow or a division by 0 could have "
            "caused. If the claim is not meant for such instances, leave them out with assume=."
        )
    if result.verdict != "error" and (missed := result.could_miss):
        if any(each.of_orders for each in result.comparisons):
            lines.append(
                f"An order lower by {ORDER_ALLOWANCE} would have passed, as would a term of any "
                "order that stays smaller than the others until they sink into rounding error."
            )
        else:
            lines.append(
                f"A violation of {missed.relative:.2g} of the larger side could have been missed "
                f"on a typical instance; on the worst, {missed.absolute:.2g} where that side is "
                f"{missed.size:.2g}."
            )
    if result.verdict == "inconclusive" and any(each.stderr for each in result.comparisons):
        lines.append("More samples (--samples, or num_samples) may settle it.")
    if result.relaxed:
        assumption, found = result.relaxed
        outcome = "fails" if found.verdict == "refuted" else "was not seen to fail"
        lines.append(f"Without {assumption} it {outcome}: {_case(found)}.")
    return lines + [result.claim.note] * bool(result.claim.note)
