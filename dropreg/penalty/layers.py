"""The penalty broken down by dropout site."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dropreg.core.checks import check_count, check_key
from dropreg.models.sites import Keep
from dropreg.penalty.sampled import DEFAULT_SAMPLES, warn_unless
from dropreg.routes.entry import Model, check_case, run
from dropreg.routes.matching import matched_sites, matching_l2
from dropreg.routes.method import best_penalty, run_within_budget
from dropreg.routes.scout import Concern

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class LayerPenalty(NamedTuple):
    """Dropout at one site alone, or at all of them.

    Attributes:
        penalty, stderr: What it adds to the loss; the error is 0 if that is exact.
        second_order: The Gauss–Newton penalty.
        strength: The matching L2 strength λ on the kernel that reads the site; NaN if none does.
        l2: λ‖W‖²; 0 if no kernel reads the site.
    """

    penalty: float
    stderr: float
    second_order: float
    strength: float
    l2: float


def _rate(keep: float | np.ndarray) -> str:
    low, high = np.min(keep), np.max(keep)
    return f"{low:g}" if low == high else f"{low:.2g}–{high:.2g}"


@dataclasses.dataclass(frozen=True, repr=False)
class Breakdown:
    """Each site's penalty when only it drops units, and the penalty when all do. Print it."""

    keep: dict[str, float | np.ndarray]
    sites: dict[str, LayerPenalty]
    total: LayerPenalty

    @property
    def interaction(self) -> float:
        """The total minus the sum over sites."""
        return self.total.penalty - sum(site.penalty for site in self.sites.values())

    @property
    def interaction_stderr(self) -> float:
        parts = [self.total, *self.sites.values()] if len(self.sites) > 1 else []
        return math.hypot(*(part.stderr for part in parts))

    def __repr__(self) -> str:
        def cells(part: LayerPenalty) -> list[str]:
            missed = (part.penalty - part.second_order) / part.penalty if part.penalty else 0
            strength = "none" if math.isnan(part.strength) else f"{part.strength:.3g}"
            formulas = f"{part.second_order:.4g}", f"{missed:z.0%}", strength, f"{part.l2:.4g}"
            return [f"{part.penalty:.4g}", f"{part.stderr:.1g}", *formulas]

        rows = [["site", "keep", "penalty", "±", "2nd order", "it misses", "L2 λ", "λ‖W‖²"]]
        rows += [[name, _rate(self.keep[name]), *cells(part)] for name, part in self.sites.items()]
        rows.append(
            ["interaction", "", f"{self.interaction:.4g}", f"{self.interaction_stderr:.1g}"]
        )
        rows.append(["all", "", *cells(self.total)])
        width = max(len(row[0]) for row in rows)
        return "\n".join(
            row[0].ljust(width) + "".join(f"{cell:>11}" for cell in row[1:]) for row in rows
        )

    def figure(self) -> "Figure":
        """A bar for each site; save it with `.savefig(path)`."""
        from matplotlib.figure import Figure  # slow to import

        parts = [
            *self.sites.values(),
            LayerPenalty(self.interaction, self.interaction_stderr, *[math.nan] * 3),
            self.total,
        ]
        penalty, stderr, second_order, strength, l2 = np.array(parts).T
        places = np.arange(len(parts))
        figure = Figure((9, 1.6 + 0.4 * len(parts)), dpi=110, layout="constrained")
        left, right = figure.subplots(1, 2, sharey=True, width_ratios=(2, 1))
        colours = ["#9ecae1"] * len(self.sites) + ["0.8", "#6baed6"]
        left.barh(
            places,
            penalty,
            xerr=1.96 * stderr,
            color=colours,
            label="penalty, with its 95% interval",
        )
        left.plot(second_order, places, "D", color="tab:orange", label="second order")
        left.plot(
            np.where(np.isnan(strength), np.nan, l2),
            places,
            "o",
            color="tab:green",
            label="matching L2",
        )
        left.axvline(0, color="black", linewidth=0.8)
        names = [f"{name}, keep {_rate(keep)}" for name, keep in self.keep.items()]
        left.set_yticks(places, [*names, "interaction", "all"], parse_math=False)
        left.invert_yaxis()
        left.set_xlabel("added to the loss")
        right.barh(places, np.nan_to_num(strength), color="#a1d99b")
        right.locator_params(axis="x", nbins=4)
        right.set_xlabel("matching L2 strength λ")
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
        return figure


def by_layer(
    key: Array,
    model: Model,
    x: Any,
    y: ArrayLike,
    *,
    keep: Keep = None,
    weights: ArrayLike | None = None,
    noise: str = "bernoulli",
    num_samples: int = DEFAULT_SAMPLES,
) -> Breakdown:
    """Measures each site alone and all together, exactly where that is possible.

    Arguments are those of `penalty.monte_carlo`. The result holds plain numbers, so this does not
    work under `jit`.
    """
    case = check_case(model, x, y, keep, noise, weights)
    num_samples = check_count("num_samples", num_samples, minimum=2)
    names = [site.name for site in case.model.sites]
    keys = jax.random.split(check_key(key), len(names) + 1)

    doubtful: list[str] = []

    def measure(key: Array, on: np.ndarray) -> tuple[float, float]:
        laws = zip(case.noise, on, strict=True)
        alone = case.replace(noise=tuple(law if acts else law.off() for law, acts in laws))
        estimate = run_within_budget(
            best_penalty, alone, key, num_samples, concern=Concern.MEAN_LOSS
        )
        if not estimate.converged:
            doubtful.append("all" if on.all() else names[on.argmax()])
        return float(estimate.mean), float(estimate.stderr)

    match, read = jax.device_get(run(matching_l2, case)), matched_sites(case)
    total = measure(keys[-1], np.ones(len(names), bool))
    sites = {
        name: LayerPenalty(
            *(measure(keys[index], np.arange(len(names)) == index) if len(names) > 1 else total),
            float(match.gauss_newton[index]),
            float(match.strength[index]) if index in read else math.nan,
            float(match.l2[index]),
        )
        for index, name in enumerate(names)
    }
    warn_unless(not doubtful, ", ".join(map(repr, doubtful)))
    strength = float(match.total_strength) if read else math.nan
    overall = LayerPenalty(*total, float(match.gauss_newton.sum()), strength, float(match.l2.sum()))
    keeps = (law.keep if law.keep.ndim else float(str(law.keep)) for law in case.noise)
    return Breakdown(dict(zip(names, keeps, strict=True)), sites, overall)
