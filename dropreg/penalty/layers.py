"""The penalty broken down by dropout site."""

import math
import re
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dropreg.core import progress as reporting
from dropreg.core.aliases import PyTree
from dropreg.core.checks import check_key
from dropreg.core.estimate import Estimate, Tolerance
from dropreg.models import links
from dropreg.models.linear import Connections
from dropreg.models.sites import KeepLike, NamedSite
from dropreg.penalty.breakdown import NO_MATCH, Breakdown, LayerPenalty, Place
from dropreg.penalty.sampled import Budget, warn_unless
from dropreg.routes.alone import each_site_alone
from dropreg.routes.batches import Question, pool_batches
from dropreg.routes.case import Case
from dropreg.routes.entry import OVERFLOW, Model, call_route
from dropreg.routes.matching import MatchingL2, matching_l2, num_probes
from dropreg.routes.method import best_penalty, call_within_budget, choose
from dropreg.routes.plans import has_unseen_outcomes
from dropreg.routes.scout import Concern

# In a large model, a site alone is so much quieter than all of them that it needs fewer masks.
_MASKS_FOR_ONE_AT_A_SITE = 8
_ALL = ""


def _blocks(named: list[NamedSite]) -> list[str]:
    """Each name up to its first module that is one of a numbered series."""

    def numbered(name: str) -> list[tuple[str, str]]:
        return [(name[: at.start()], at[0]) for at in re.finditer(r"\d+(?=[./])", name)]

    pairs = {pair for site in named for pair in numbered(site.name)}

    def block(site: NamedSite) -> str:
        if site.step is not None:
            return re.split("[./#]", site.name)[0] + f"#{site.step + 1}"
        series = (
            stem + number
            for stem, number in numbered(site.name)
            if sum(other == stem for other, _ in pairs) > 1
        )
        return next(series, site.name)

    return list(map(block, named))


def _places(case: Case) -> list[Place]:
    named = case.model.named_sites
    if case.is_head:
        role = (
            ("weights", "dropped") if isinstance(case.model, Connections) else ("input", "reader")
        )
        return [Place(named[0].name, *role, 0)]
    graph = case.runner.graph
    kinds = [links.kind_of(graph, index) for index in range(len(graph.sites))]

    def place(site: NamedSite, block: str) -> Place:
        own = [link for link in links.links(graph) if link.site == site.site]
        weights = frozenset(
            (links.stored_weights(graph, link.weights), graph.loops[link.weights] and site.step)
            for link in own
        )
        match = "+".join(dict.fromkeys(link.role for link in own))
        return Place(block, kinds[site.site], match or NO_MATCH, weights)

    return list(map(place, named, _blocks(named)))


def _penalties(case: Case, key: Array, budget: Budget) -> list[Estimate]:
    """Of each named site alone, and last of all."""
    sites = len(case.model.named_sites)
    keys, (num_samples, tolerance) = jax.random.split(key, sites + 1), budget.for_case(case)

    def sample(key: Array, on: np.ndarray, tolerance: Tolerance | None) -> Estimate:
        found = call_within_budget(
            best_penalty, case.only(on), key, num_samples, Concern.MEAN_LOSS, tolerance
        )
        return jax.device_get(found)

    total = sample(keys[-1], np.ones(sites, bool), tolerance)
    if sites == 1:
        return [total, total]
    sampled = case.model.is_large and not (choose(case, num_samples) or case.runner.graph.has_gains)
    if sampled and not has_unseen_outcomes(case, int(total.num_samples) * len(case)):
        alone = each_site_alone(case, keys[0], int(total.num_samples) // _MASKS_FOR_ONE_AT_A_SITE)
        if not all(np.isfinite(each.mean) for each in alone):
            raise FloatingPointError(OVERFLOW)
        return [*alone, total]
    if tolerance:  # so that the sites' sum is about as precise as the total
        tolerance = tolerance[0], tolerance[0] * abs(float(total.mean)) / math.sqrt(sites)
    alone = []
    for place in range(sites):
        alone.append(sample(keys[place], np.arange(sites) == place, tolerance))
        reporting.advance("each site", "sites", 1, sites)
    return [*alone, total]


def by_layer(
    key: Array,
    model: Model,
    x: PyTree | Iterable[PyTree],
    y: ArrayLike | None = None,
    *,
    keep: KeepLike = None,
    weights: ArrayLike | None = None,
    noise: str | None = None,
    num_samples: int | None = None,
    rtol: float | None = None,
    progress: bool | None = None,
) -> Breakdown:
    r"""Measures each site alone and all together, exactly where that is possible.

    .. math::
        R = \sum_s R_s + \text{interaction}

    Each site's own penalty is taken while no other site drops anything. Its row also has the
    second-order term and the matching L2, as in `l2_gap`.

    Args:
        key, model, x, y, keep, weights, noise, progress: As for `penalty.monte_carlo`.
        num_samples, rtol: As for `l2_gap`. In a large model, each site alone gets about an eighth
            as many masks as the total took.

    Returns:
        A `Breakdown`, which prints as a table. It holds plain numbers, so this does not work under
        `jit`.

    Example:
        >>> import dropreg, jax
        >>> from dropreg import by_layer
        >>> iris = dropreg.read("iris")
        >>> x, y = iris.x, iris.y
        >>> key, dropout = jax.random.key(0), dropreg.Regularizer(keep=0.8)
        >>> fitted = dropreg.fit(key, dropreg.MLP((4, 4), 3), x, y, regularizer=dropout, epochs=1)
        >>> list(by_layer(key, fitted, x, y).sites)
        ['hidden_0', 'hidden_1']

    References:
        The derivation is in :doc:`/theory/networks`.
    """
    question = Question(model, x, y, keep, noise, weights)
    budget = Budget.of(question, num_samples, rtol, adaptive=True)
    keeps: dict[str, float | np.ndarray] = {}
    places: dict[str, Place] = {}

    def rows(case: Case, key: Array) -> dict[str, dict[str, Any]]:
        names = [*(site.name for site in case.model.named_sites), _ALL]
        for site, place in zip(case.model.named_sites, _places(case), strict=True):
            rate = site.of(case.noise).keep
            keeps[site.name], places[site.name] = rate if rate.ndim else float(str(rate)), place
        probes = num_probes(case, key, budget.for_case(case)[0])
        match = jax.device_get(call_route(matching_l2, case, key, num_probes=probes))
        return {
            "penalties": dict(zip(names, _penalties(case, key, budget), strict=True)),
            "matches": dict(zip(names, map(MatchingL2, *match), strict=True)),
        }

    found = pool_batches(rows, question, check_key(key), progress)
    for name in places.keys() - found["penalties"].keys():  # steps that only padding had
        del places[name], keeps[name]
    doubtful = [name or "all" for name, each in found["penalties"].items() if not each.converged]
    warn_unless(not doubtful, ", ".join(map(repr, doubtful)), tolerance=budget.may_stop)

    def row(name: str) -> LayerPenalty:
        penalty, match = found["penalties"][name], found["matches"][name]
        # A scan's last step may lack the kernel that its other steps have.
        if name and match.l2 == 0 < match.second_order:
            places[name] = places[name]._replace(match=NO_MATCH)
        matched = any(places[each].match != NO_MATCH for each in ([name] if name else places))
        numbers = (
            *(penalty.mean, penalty.stderr, match.second_order),
            match.strength if matched else math.nan,
            *(match.l2, match.second_order_stderr, match.l2_stderr),
        )
        return LayerPenalty(*map(float, numbers))

    return Breakdown(keeps, {name: row(name) for name in places}, row(_ALL), places)
