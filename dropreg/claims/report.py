"""The results of a run of `verify`, as text and as JSON."""

import dataclasses
import math
import platform
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax

from dropreg.claims import files, wording
from dropreg.claims.verdicts import Comparison, Result
from dropreg.core.aliases import PathLike

_fill = partial(textwrap.fill, width=98, break_on_hyphens=False)


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Results by claim. Print it, iterate over it, or index it by a claim's name.

    Attributes:
        data: The user's data and how much of it was used, if any was given.
        skipped: The claims that do not apply to that data.
        saved: By claim, the file that holds its counterexample.
        named: The claims that were asked for by name, which are printed in full.
    """

    results: tuple[Result, ...]
    seed: int
    device: jax.Device
    num_samples: int
    false_alarm: float
    data: str | None = None
    skipped: tuple[str, ...] = ()
    saved: Mapping[str, Path] = dataclasses.field(default_factory=dict)
    named: tuple[str, ...] = ()

    def __iter__(self) -> Iterator[Result]:
        return iter(self.results)

    def __getitem__(self, name: str) -> Result:
        return {result.name: result for result in self.results}[name]

    @property
    def surprises(self) -> list[str]:
        """The claims that raised, or whose verdict contradicts the expected one."""
        return [result.name for result in self.results if result.surprise]

    @property
    def counts(self) -> Counter[str]:
        return Counter(result.verdict for result in self.results)

    @property
    def settings(self) -> dict[str, Any]:
        """What another run needs to give the same numbers."""
        packages = "dropreg", "jax", "flax", "numpy", "scipy", "scikit-learn"
        kind = dict.fromkeys([self.device.platform, self.device.device_kind])
        return {
            "seed": self.seed,
            "num_samples": self.num_samples,
            "false_alarm": self.false_alarm,
            "data": self.data,
            "device": ": ".join(kind),
            "versions": {name: version(name) for name in packages}
            | {"python": platform.python_version()},
        }

    def save_counterexamples(self, folder: PathLike) -> "Report":
        """Saves each unexpected counterexample, and gives a report that says where."""
        saved = {
            each.name: files.save_counterexample(folder, each.name, each.counterexample.instance)
            for each in self.results
            if each.surprise and each.counterexample
        }
        return dataclasses.replace(self, saved=saved)

    def save_html(self, path: PathLike) -> None:
        """Writes one self-contained page. It replaces an earlier report, and no other file."""
        from dropreg.claims import page  # Matplotlib is slow to import

        page.write(self, path)

    def to_dict(self) -> dict[str, Any]:
        claims = [_result_to_dict(each, self.saved.get(each.name)) for each in self.results]
        lists = {"surprises": self.surprises, "skipped": list(self.skipped), "claims": claims}
        return self.settings | lists

    def __repr__(self) -> str:
        tally = ", ".join(f"{verdict}: {count}" for verdict, count in self.counts.items())
        surprises = ", ".join(self.surprises) or "none"
        ending = [f"{tally}. Surprises: {surprises}. Seed {self.seed}."]
        if self.data:
            ending.insert(
                0, f"Data: {self.data}. Not run on it: {', '.join(self.skipped) or 'none'}."
            )
        shown = [
            r
            for r in self.results
            if r.name in self.named
            or (r.verdict != r.claim.expected and (r.surprise or not r.partial))
        ]
        sections = [_result_to_text(each, self.saved.get(each.name)) for each in shown]
        if len(shown) < len(self.results):
            ending.append(
                "Name a claim to see its evidence, or add --report FILE.html for a page with "
                "all of it and the proofs."
            )
        legend = [_fill(wording.legend(shown))] * bool(shown)
        summary = [_summary(self.results)] * (len(self.results) > 1)
        ending = ["\n".join(_fill(wording.printable(line)) for line in ending)]
        return "\n\n".join([*legend, *sections, *summary, *ending])


def _summary(results: Sequence[Result]) -> str:
    width, lines = max(len(wording.printable(each.name)) for each in results), []
    for group, members in wording.groups(results).items():
        lines.append(group)
        for each in members:
            remark = wording.expectation(each) + ", and proved at small sizes" * bool(each.proof)
            lines.append(f"  {wording.printable(each.name):<{width}}  {each.verdict:<12}  {remark}")
    return "\n".join(lines)


def _comparison_to_dict(comparison: Comparison, arrays: bool = False) -> dict[str, Any]:
    names = "left", "relation", "right", "stderr", "allowance", "sigmas", "link", "verdict"
    fields = {name: getattr(comparison, name) for name in names}
    # JSON has no NaN.
    fields |= {k: None for k, v in fields.items() if isinstance(v, float) and not math.isfinite(v)}
    fields = {"instance": str(comparison.instance)} | fields
    if not arrays:
        return fields
    values = {name: array.tolist() for name, array in comparison.instance.arrays.items()}
    return values | fields | {"arrays": values}


def _result_to_dict(result: Result, saved: Path | None) -> dict[str, Any]:
    claim, found, missed = result.claim, result.counterexample, result.could_miss
    fields = "name", "statement", "assumptions", "source", "sides", "note", "expected"
    return {field: getattr(claim, field) for field in fields} | {
        "verdict": result.verdict,
        "surprise": result.surprise,
        "error": result.error,
        "could_miss": missed and missed._asdict(),
        "search": [*result.doubts, *filter(None, [wording.searched(result)]), *result.notes],
        "searched": result.searched and result.searched._asdict(),
        "proof": result.proof and result.proof._asdict(),
        "without": result.relaxed
        and {"assumption": result.relaxed[0]} | _comparison_to_dict(result.relaxed[1], True),
        "counterexample": found and _comparison_to_dict(found, True),
        "saved": saved and str(saved),
        "comparisons": [_comparison_to_dict(each) for each in result.comparisons],
    }


def _row(each: Comparison) -> str:
    sides = f"{each.left:>12.6g} {each.relation} {each.right:<12.6g}"
    return f"  {each.instance!s:<57}{sides} {wording.error_bar(each):<10} {each.verdict}"


def _result_to_text(result: Result, saved: Path | None) -> str:
    claim = result.claim

    def wrap(*texts: str | None) -> list[str]:
        return [textwrap.indent(_fill(wording.printable(text)), "  ") for text in texts if text]

    lines = [
        wording.printable(f"{claim.name}: {result.verdict} ({wording.expectation(result)})"),
        *wrap(f"{claim.statement} [{claim.source}]" if claim.source else claim.statement),
        *wrap(claim.assumptions and f"Assumptions: {claim.assumptions}"),
        *wrap(result.error or wording.tally(result)),
        *(wording.printable(_row(each)) for each in wording.most_telling(result)),
        *wrap(wording.counterexample(result)),
        *(
            [wording.printable(f"  Saved. To check it again, add --replay {saved}")]
            if saved
            else []
        ),
        *wrap(*wording.remarks(result)),
    ]
    return "\n".join(lines)
