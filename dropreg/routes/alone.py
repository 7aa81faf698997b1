"""Each site of a large network dropping alone, with no pass wasted. See theory/monte-carlo.md.

The network is compiled in stages, from one site to the next, so a site's samples start at that
site. One clean gradient gives every site its control.
"""

import math
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dropreg.core import progress
from dropreg.core.blocks import ceil_div
from dropreg.core.estimate import Estimate, Tally
from dropreg.core.masks import as_threefry, random_words
from dropreg.core.noise import Law
from dropreg.core.numerics import matmul
from dropreg.models.graph import Graph
from dropreg.routes.case import Case
from dropreg.routes.controls import features, loss_changes, outliers
from dropreg.routes.sampling import loss_rounding
from dropreg.routes.tilts import moderated

_LONGEST_RUN = 16
# For a site: enough to drop each of its units several times, at the usual rates.
_FEWEST_MASKS = 64
# The laws that a mask is drawn from, by how many deviations they move the loss's linear change.
_TILTS = (0.0, 0.0, 1.5, 3.0)
# A loss counts as exponential if its square term is this share of its linear one.
_CURVED = 0.15
# Past this loss, the label has a chance under a tenth, and masks seldom make it likely.
_SURELY_WRONG = math.log(10)
# Of the controls before any sample is seen: two linear ones, the square, and the weights.
_PRIOR_SIZES = (1.0, 1.0, 0.5, 0.0)


class _Stage(NamedTuple):
    """The moved values that enter and leave a stretch of the graph, and the sites that it reads."""

    enters: tuple[int, ...]
    leaves: tuple[int, ...]
    sites: tuple[int, ...]


@lru_cache(maxsize=8)
def _stages(graph: Graph) -> list[_Stage]:
    nodes, masks = graph.noisy_nodes, {site.value: index for index, site in enumerate(graph.sites)}

    def start(value: int) -> int:
        first = next(node for node in nodes if value in node.inputs)
        outermost = first.loops[:1]
        return next(
            place
            for place, node in enumerate(nodes)
            if node is first or (outermost and node.loops[:1] == outermost)
        )

    def crossing(place: int) -> tuple[int, ...]:
        read = {graph.output}.union(*(node.inputs for node in nodes[place:]))
        return tuple(value for node in nodes[:place] for value in node.outputs if value in read)

    return [
        _Stage(
            crossing(first),
            crossing(end),
            tuple(
                sorted({masks[v] for node in nodes[first:end] for v in node.inputs if v in masks})
            ),
        )
        for first, end in pairwise([*sorted({0, *map(start, masks)}), len(nodes)])
    ]


class _CleanPass(NamedTuple):
    """What one clean pass and its gradient tell of an example.

    Attributes:
        entering: The clean values that enter each stage.
        slopes: The loss's gradient in each site's ξ.
        variances: Of the loss's linear change, by named site.
        bend: Half the loss's curvature along its own change.
        urge: How much of the tilts it needs: 1 if the loss grows exponentially, and −1 if the
            prediction is surely wrong, so that the rare masks are those which put it right.
    """

    example: Case
    entering: list[list[Array]]
    slopes: list[Array]
    variances: Array
    bend: Array
    urge: Array
    rounding: Array


@jax.jit
def _clean_pass(case: Case, row: int) -> _CleanPass:
    example, runner, graph = case.take(jnp.array([row])), case.runner, case.runner.graph
    frontier, stages = runner.prepare([leaf[0] for leaf in example.x]), _stages(graph)

    def clean(ones: list[Array]) -> tuple[Array, tuple[Array, list[list[Array]]]]:
        wanted = [graph.output, *(value for stage in stages for value in stage.enters)]
        values = dict(zip(wanted, graph.run(runner.known(frontier, ones), wanted), strict=True))
        z = runner.arrange(values[graph.output])[None]
        return example.losses(z)[0], (z, [[values[v] for v in stage.enters] for stage in stages])

    slopes, (z, entering) = jax.grad(clean, has_aux=True)(runner.ones())
    gradient = jax.grad(lambda z: example.losses(z)[0])
    slope = gradient(z)
    size = jnp.abs(slope).max() + 1e-30
    unit = slope / size
    curvature = (unit * jax.jvp(gradient, (z,), (unit,))[1]).sum() / size
    bend = curvature / size / (2 * (unit**2).sum() ** 2 + 1e-30)
    variances = [law.variance * each**2 for law, each in zip(case.noise, slopes, strict=True)]
    example = example.replace(model=None, x=frontier, clean=z)
    rounding = loss_rounding(example.replace(model=runner))[0]
    by_name = runner.sum_by_name(variances)
    urge = jnp.clip(bend * jnp.sqrt(by_name.sum()) / _CURVED, 0, 1)
    if case.objective.classifies and example.weights.ndim == 1:
        urge = jnp.where(example.losses(z) > _SURELY_WRONG * example.weights, -1, urge)[0]
    return _CleanPass(example, entering, slopes, by_name, bend, urge, rounding)


@partial(jax.jit, static_argnames="length")
def _draw(
    key: Array,
    law: Law,
    slopes: Array,
    step: Array | None,
    bend: Array,
    urge: Array,
    *,
    length: int,
) -> tuple[Array, Array, Array, Array]:
    """A run of a site's ξ, with its weights, and the controls' features and their variances."""
    whole, slopes = slopes.shape, slopes if step is None else slopes[step]
    shape, slopes, (first, second) = slopes.shape, slopes.reshape(1, -1), jax.random.split(key)
    law = law.over(shape).map(jnp.atleast_2d)
    deviation = jnp.sqrt((law.variance * slopes**2).sum()) + 1e-30
    thetas = moderated(law, urge * jnp.array(_TILTS, slopes.dtype)[:, None] * (slopes / deviation))
    chosen = jax.random.randint(first, (length,), 0, len(thetas))
    noise = law.draw(random_words(second, (length, slopes.size)), law.tilted(thetas)[chosen])
    weights = 1 / jnp.exp(matmul(noise, thetas.T) - law.cgf(thetas).sum(1)[None]).mean(1)

    parts = outliers([slopes], [law.variance])
    found, variances = features(parts, [noise[None]], [law.variance], bend[None])
    multipliers = 1 + noise.reshape(length, *shape)
    if step is not None:
        multipliers = jnp.ones((length, *whole), noise.dtype).at[:, step].set(multipliers)
    found = jnp.vstack([found[0] * weights[None], weights - 1])
    return multipliers, weights, found, jnp.append(variances[0], urge**2 + 1e-12)


@partial(jax.jit, static_argnums=0)
def _advance(
    stage: _Stage, example: Case, entering: list[Array], multipliers: list[Array]
) -> list[Array]:
    """A run through one stage. After the last, it gives the change in the loss."""
    runner, graph = example.runner, example.runner.graph

    def one(entering: list[Array], multipliers: list[Array]) -> list[Array]:
        every = runner.ones()
        for site, multiplier in zip(stage.sites, multipliers, strict=True):
            every[site] = multiplier
        known = runner.known(example.x, every) | dict(zip(stage.enters, entering, strict=True))
        return graph.run(known, stage.leaves)

    values = jax.vmap(one)(entering, multipliers)
    if stage != _stages(graph)[-1]:
        return values
    z = jax.vmap(runner.arrange, out_axes=-1)(*values)
    return [loss_changes(example, z[None] - example.clean[..., None])[0]]


@partial(jax.jit, static_argnums=1)
def _repeat(values: list[Array], length: int) -> list[Array]:
    return [jnp.broadcast_to(value, (length, *value.shape)) for value in values]


class _MaskRun(NamedTuple):
    row: int
    changes: np.ndarray
    features: np.ndarray
    variances: np.ndarray


def _runs(
    case: Case, key: Array, counts: np.ndarray, length: int
) -> Iterator[tuple[int, _MaskRun]]:
    """Draws so many runs, (examples, named sites), and gives each with its site's place."""
    stages, named = _stages(case.runner.graph), case.model.named_sites
    shapes = {
        site.shape: np.ones((length, *site.shape), case.model.dtype) for site in case.model.sites
    }
    ones = list(map(jax.device_put(shapes).get, (site.shape for site in case.model.sites)))
    for row in np.flatnonzero(counts.any(1)).tolist():
        passed = _clean_pass(case, row)
        example = passed.example.replace(model=case.model)
        for place in np.repeat(np.arange(len(named)), counts[row]).tolist():
            site, (key, own) = named[place], jax.random.split(key)
            multipliers = list(ones)
            multipliers[site.site], weights, *found = _draw(
                own,
                site.of(case.noise),
                passed.slopes[site.site],
                site.step,
                passed.bend,
                passed.urge,
                length=length,
            )
            first = next(i for i, stage in enumerate(stages) if site.site in stage.sites)
            values = _repeat(passed.entering[first], length)
            for stage in stages[first:]:
                values = _advance(stage, example, values, [multipliers[i] for i in stage.sites])
            yield (
                place,
                _MaskRun(
                    row,
                    *(
                        np.asarray(each, float)
                        for each in (np.multiply(*jax.device_get((*values, weights))), *found)
                    ),
                ),
            )
            progress.advance("each site", "masks", length, int(counts.sum()) * length)


def _controlled(runs: list[_MaskRun]) -> np.ndarray:
    """The runs' changes less their controls, (runs, samples). No run's own samples fit its own."""
    _, changes, found, variances = map(np.array, zip(*runs, strict=True))
    scale = np.sqrt(variances.mean(0)) + 1e-300
    found, prior = found / scale[:, None], np.array(_PRIOR_SIZES) * scale
    centred = found - found.mean(-1, keepdims=True)
    grams, moments = centred @ centred.mT, centred @ changes[..., None]
    sizes = np.linalg.solve(
        grams.sum(0) - grams + np.eye(len(scale)), moments.sum(0) - moments + prior[:, None]
    )
    return changes - (sizes * found).sum(1)


def _estimate(runs: list[_MaskRun], rounding: np.ndarray) -> Estimate:
    if not runs:
        return Estimate.exact(jnp.zeros(()))
    samples, rows = _controlled(runs), np.array([run.row for run in runs])
    length = samples.shape[1]
    shares = 1 / (np.bincount(rows)[rows] * len(rounding))
    errors = shares[:, None] * np.abs(samples - samples.mean(1, keepdims=True))
    errors /= np.sqrt(length * (length - 1))
    sums = shares @ samples.mean(1), np.linalg.norm(errors), errors.max()
    tally = Tally(*jnp.array([*sums, np.linalg.norm(rounding) / len(rounding), 0]))
    return Estimate(
        tally.mean, tally.stderr, jnp.array(samples.size // len(rounding)), tally.vouched
    )


def _share_out(deviations: np.ndarray, runs_each: float, fewest: int) -> np.ndarray:
    """Runs for each example and site: half go evenly to the sites, and half to the noisiest."""
    rows, noisy = len(deviations), deviations.sum(0)
    wanted = runs_each * (1 + noisy / (noisy.mean() + 1e-300)) / 2
    wanted = np.maximum(np.round(wanted * rows), max(rows, fewest))
    weights = deviations + 0.1 * deviations.mean(0) + 1e-300
    ends = np.round((wanted - rows) * weights.cumsum(0) / weights.sum(0)).astype(int)
    return 1 + np.diff(ends, axis=0, prepend=0)


def each_site_alone(case: Case, key: Array, num_samples: int) -> list[Estimate]:
    """By named site, from about so many masks for each example and site. It cannot be traced."""
    named, length = case.model.named_sites, min(case.model.longest_run, _LONGEST_RUN)
    case = jax.device_put(case)
    passes = (_clean_pass(case, row) for row in range(len(case)))
    variances, rounding = map(
        np.array, zip(*((s.variances, s.rounding) for s in passes), strict=True)
    )
    counts = _share_out(
        np.sqrt(np.nan_to_num(variances.astype(float))),
        num_samples / length,
        ceil_div(_FEWEST_MASKS, length),
    )
    counts *= np.array([bool(site.of(case.noise).drop.any()) for site in named])
    counts *= np.asarray(case.weights).reshape(len(case), -1).any(1, keepdims=True)
    runs: list[list[_MaskRun]] = [[] for _ in named]
    for place, run in _runs(case, as_threefry(key), counts, length):
        runs[place].append(run)
    return [_estimate(each, rounding.astype(float)) for each in runs]
