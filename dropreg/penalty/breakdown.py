"""The table of `by_layer`: printed, grouped, as a data frame, and drawn."""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dropreg.core.checks import check_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

NO_MATCH = "none"
_WHY_NO_MATCH = (
    f"{NO_MATCH}: no kernel reads these units, and they are not linear in any weights, so no L2 "
    "penalty has the form of theirs"
)


class LayerPenalty(NamedTuple):
    """Dropout at one site alone, or at all of them.

    Attributes:
        penalty, stderr: What it adds to the loss; the error is 0 if that is exact.
        second_order: The Gauss–Newton penalty.
        strength: The matching L2 strength λ; NaN if there is no match.
        l2: λ‖W‖²; 0 if there is no match.
        second_order_stderr, l2_stderr: 0 unless they were probed. λ has the relative error of l2.
    """

    penalty: float
    stderr: float
    second_order: float
    strength: float
    l2: float
    second_order_stderr: float = 0.0
    l2_stderr: float = 0.0


class Place(NamedTuple):
    """Where a site is in its model.

    Attributes:
        block: The repeated module that holds it, or else its own name.
        kind: "input", "embedding", "attention", "residual", "weights", "hidden", "word" or "layer".
        match: Which weights its L2 is on: "reader", "writer", "embedding", "gain", "values",
            "dropped" or "none".
        weights: Equal for sites whose L2 is on the same weights.
    """

    block: str
    kind: str
    match: str
    weights: Hashable


def _rate(keep: float | np.ndarray) -> str:
    low, high = np.min(keep), np.max(keep)
    return f"{low:g}" if low == high else f"{low:.2g}–{high:.2g}"


def aligned(rows: list[list[str]]) -> list[str]:
    """A table's lines, with names on the left. Rows may be shorter than the first."""
    widths = [max(len(row[at]) for row in rows if row[at:]) for at in range(len(rows[0]))]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    ]


def _common(words: list[str]) -> str:
    return words[0] if len(set(words)) == 1 else "several"


@dataclasses.dataclass(frozen=True, repr=False)
class Breakdown:
    """Each site's penalty when only it drops units, and the penalty when all do. Print it.

    Attributes:
        keep: Each site's rate.
        sites: Each site's row, with only that site dropping. It has `penalty`, `stderr`,
            `second_order` (Gauss–Newton), `strength` (NaN without a match), `l2`, and the errors
            `second_order_stderr` and `l2_stderr`.
        total: The same with all sites dropping.
        places: Each site's `block`, `kind` and `match`.
    """

    keep: dict[str, float | np.ndarray]
    sites: dict[str, LayerPenalty]
    total: LayerPenalty
    places: dict[str, Place]

    @property
    def interaction(self) -> float:
        """The total minus the sum over sites."""
        return self.total.penalty - sum(site.penalty for site in self.sites.values())

    @property
    def interaction_stderr(self) -> float:
        parts = [self.total, *self.sites.values()]
        return math.hypot(*(part.stderr for part in parts)) if self.interaction else 0.0

    def group(self, by: str | Callable[[str], str] = "block") -> "Breakdown":
        """The same table with a row for each group, which is the sum of its sites' rows.

        Args:
            by: "block", "kind", or a function from a site's name to its group's.
        """
        if not callable(by):
            check_name("grouping", by, ("block", "kind"))
        groups: dict[str, list[str]] = {}
        for name, place in self.places.items():
            groups.setdefault(by(name) if callable(by) else getattr(place, by), []).append(name)
        keep, sites, places = {}, {}, {}
        for group, names in groups.items():
            rates = np.unique(np.concatenate([np.ravel(self.keep[name]) for name in names]))
            keep[group] = rates if len(rates) > 1 else float(rates[0])
            sites[group] = self._sum(names)
            *words, weights = zip(*(self.places[name] for name in names), strict=True)
            places[group] = Place(*map(_common, words), frozenset(weights))  # type: ignore[call-arg, arg-type]
        return Breakdown(keep, sites, self.total, places)

    def _sum(self, names: list[str]) -> LayerPenalty:
        rows = {name: self.sites[name] for name in names}
        # Probes serve all sites at once, so their errors may well add up in full.
        total = LayerPenalty(*map(math.fsum, zip(*rows.values(), strict=True)))
        matched = {name: row for name, row in rows.items() if not math.isnan(row.strength)}
        norms = {
            self.places[name].weights: r.l2 / r.strength for name, r in matched.items() if r.l2
        }
        strength = total.l2 / sum(norms.values()) if norms else 0.0 if matched else math.nan
        stderr = math.hypot(*(row.stderr for row in rows.values()))
        return total._replace(stderr=stderr, strength=strength)

    def to_frame(self) -> "DataFrame":
        """A row for each site, with its place, its mean `keep` and the fields of its penalty."""
        from pandas import DataFrame  # slow to import

        rows = [
            {"site": name, "block": block, "kind": kind, "match": match}
            | {"keep": float(np.mean(self.keep[name])), **self.sites[name]._asdict()}
            for name, (block, kind, match, _) in self.places.items()
        ]
        return DataFrame(rows).set_index("site")

    def __repr__(self) -> str:
        probed = self.total.second_order_stderr > 0

        def cells(part: LayerPenalty) -> list[str]:
            missed = (part.penalty - part.second_order) / part.penalty if part.penalty else 0
            return [
                *(f"{part.penalty:.4g}", f"{part.stderr:.1g}", f"{part.second_order:.4g}"),
                *[f"{part.second_order_stderr:.1g}"] * probed,
                f"{missed:z.0%}",
                NO_MATCH if math.isnan(part.strength) else f"{part.strength:.3g}",
                f"{part.l2:.4g}",
                *[f"{part.l2_stderr:.1g}"] * probed,
            ]

        error = ["±"] * probed
        header = ["penalty", "±", "2nd order", *error, "it misses", "L2 λ", "λ‖W‖²", *error]
        rows = [["site", "keep", *header, "W"]]
        rows += [
            [name, _rate(self.keep[name]), *cells(part), self.places[name].match]
            for name, part in self.sites.items()
        ]
        rows.append(
            ["interaction", "", f"{self.interaction:.4g}", f"{self.interaction_stderr:.1g}"]
        )
        rows.append(["all", "", *cells(self.total)])
        unmatched = any(place.match == NO_MATCH for place in self.places.values())
        return "\n".join(aligned(rows) + [_WHY_NO_MATCH] * unmatched)

    def figure(self) -> "Figure":
        """A bar for each site; save it with `.savefig(path)`."""
        from matplotlib.figure import Figure  # slow to import

        parts = [
            *self.sites.values(),
            LayerPenalty(self.interaction, self.interaction_stderr, *[math.nan] * 3),
            self.total,
        ]
        penalty, stderr, second_order, strength, l2, *errors = np.array(parts).T
        names = [f"{name}, keep {_rate(keep)}" for name, keep in self.keep.items()]
        rows = np.arange(len(parts))
        size = (
            7.5 + 0.075 * max(map(len, names)),
            1.6 + min(0.4 * len(parts), 2 + 0.22 * len(parts)),
        )
        figure = Figure(size, dpi=110, layout="constrained")
        left, right = figure.subplots(1, 2, sharey=True, width_ratios=(2, 1))
        colours = ["#9ecae1"] * len(self.sites) + ["0.8", "#6baed6"]
        label = "penalty, with its 95% interval"
        left.barh(rows, penalty, xerr=1.96 * stderr, color=colours, label=label)
        left.errorbar(
            second_order, rows, None, 1.96 * errors[0], "D", color="C1", ms=5, label="second order"
        )
        l2 = np.where(np.isnan(strength), np.nan, l2)
        left.errorbar(l2, rows, None, 1.96 * errors[1], "o", color="C2", ms=5, label="matching L2")
        left.axvline(0, color="black", linewidth=0.8)
        left.set_yticks(rows, [*names, "interaction", "all"], parse_math=False)
        left.set_ylim(len(parts) - 0.3, -0.7)
        left.set_xlabel("added to the loss")
        right.barh(rows, np.nan_to_num(strength), color="#a1d99b")
        right.locator_params(axis="x", nbins=4)
        right.xaxis.set_major_formatter("{x:.2g}")
        right.set_xlabel("matching L2 strength λ")
        # One site of a large model can dwarf all the others.
        for axes, values in (left, np.r_[penalty, second_order, l2]), (right, strength):
            sizes = np.abs(values[np.isfinite(values) & (values != 0)])
            if len(sizes) and sizes.max() > 30 * np.median(sizes):
                axes.set_xscale(
                    "symlog", linthresh=10 ** np.floor(np.log10(np.quantile(sizes, 0.2)))
                )
                axes.autoscale(axis="x")
                axes.set_xlabel(axes.get_xlabel() + " (log scale)")
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
        return figure
