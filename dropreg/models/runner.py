"""Running a traced network. Its graph takes one example and one mask, and is mapped over both."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dropreg.core.aliases import PyTree
from dropreg.core.blocks import map_rows
from dropreg.core.devices import block_entries
from dropreg.core.noise import alpha_gain
from dropreg.core.numerics import matmul
from dropreg.models import links, structure
from dropreg.models.graph import Graph, Node, Site
from dropreg.models.masked import MaskedModel

# The most entries in one example's Jacobian: 256 MB.
MAX_JACOBIAN = 2**26
_WORK_FOR_A_LOGIT = 64


class Loaded(NamedTuple):
    """The frontier, and some values with their response to each entry of a small mask."""

    frontier: list[Array]
    tables: dict[int, tuple[Array, Array]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Runner(MaskedModel):
    """`graph` takes one example, and `batch` a few. Equal graphs share compiled programs."""

    weights: list[Array]
    graph: Graph = dataclasses.field(metadata={"static": True})
    batch: Graph | None = dataclasses.field(default=None, metadata={"static": True})
    gains: dict[int, Array] = dataclasses.field(default_factory=dict)
    shortest_run = 16

    @property
    def sites(self) -> Sequence[Site]:
        return self.graph.sites

    @property
    def logit_shape(self) -> tuple[int, ...]:
        *positions, outputs = self.graph.types[self.graph.output].shape[1:] or (1,)
        return outputs, *positions

    @property
    def dtype(self) -> np.dtype:
        double = self.graph.types[self.graph.output].dtype == np.float64
        return np.dtype(np.float64 if double else np.float32)

    @property
    def width(self) -> int:
        return max(self.units, self.graph.widest(self.graph.noisy_nodes))

    @property
    def longest_run(self) -> int:
        return min(max(4 * block_entries() // self.width, 4 if self.is_large else 8), 64)

    @property
    def work(self) -> int:
        return self.graph.work + _WORK_FOR_A_LOGIT * self.num_logits

    def own_keeps(self) -> list[float | Array]:
        graph = self.graph

        def own(site: Site, rate: int) -> Array:
            (keep,) = graph.run(self.named_weights(), [rate])
            # A rate may be the same at all steps of the site's inner loops.
            outer, size = [loop.length for loop in graph.loops[rate]], math.prod(site.drawn_shape)
            keep = keep.reshape(*outer, 1, size)
            return jnp.repeat(keep, site.size // keep.size, -2).reshape(site.shape)

        return [site.keep if site.rate is None else own(site, site.rate) for site in self.sites]

    def under(self, variances: Sequence[Array]) -> Self:
        gains = {
            site.gain: jnp.broadcast_to(alpha_gain(variance).ravel(), site.size).reshape(
                self.graph.types[site.gain].shape
            )
            for site, variance in zip(self.sites, variances, strict=True)
            if site.gain
        }
        return dataclasses.replace(self, gains=gains)

    def held(self, run_length: int = 0) -> int:
        graph, tabulated = self.graph, links.tabulable(self.graph, run_length).items()
        tables = sum(graph.size(value) * graph.sites[site].size for value, site in tabulated)
        return self.num_logits + sum(map(graph.size, graph.frontier)) + tables

    def load(self, x: list[Array], run_length: int = 0) -> tuple[Loaded, Array]:
        tabulated = links.tabulable(self.graph, run_length)

        def table(frontier: list[Array], value: int, site: int) -> tuple[Array, Array]:
            def result(multiplier: Array) -> Array:
                multipliers = self.ones()
                multipliers[site] = multiplier
                return self.graph.run(self.known(frontier, multipliers), [value])[0]

            ones = self.ones()[site].ravel()
            return result(ones), jax.jacfwd(result)(ones).reshape(-1, len(ones)).T

        def one(example: list[Array]) -> tuple[Loaded, Array]:
            frontier = self.prepare(example)
            tables = {value: table(frontier, value, site) for value, site in tabulated.items()}
            return Loaded(frontier, tables), self.finish(frontier, self.ones())

        return self.map_examples(one, x, entries=self.held(run_length))

    def lay_out(self, site: Site, values: Array) -> Array:
        return values.reshape(*values.shape[:2], *site.shape)

    def change(self, loaded: Loaded, clean: Array, noises: Sequence[Array]) -> Array:
        def one(loaded: Loaded, noises: list[Array]) -> Array:
            known = self.known(loaded.frontier, [1 + noise for noise in noises])
            for value, (start, response) in loaded.tables.items():
                (site,) = self.graph.sources[value]
                noise = noises[site].ravel()
                step = matmul(noise, response.astype(noise.dtype)).astype(start.dtype)
                known[value] = start + step.reshape(start.shape)
            return self.arrange(*self.graph.run(known, [self.graph.output]))

        noises = [jnp.broadcast_to(each, (len(clean), *each.shape[1:])) for each in noises]
        return jax.vmap(jax.vmap(one, (None, 0), -1))(loaded, noises) - clean[..., None]

    def project(self, directions: Array, noises: Sequence[Array]) -> Array:
        parts = zip(noises, self.by_site(directions), strict=True)
        sums = [matmul(noise.reshape(*noise.shape[:2], -1), part.mT) for noise, part in parts]
        return sum(sums[1:], sums[0]).mT

    @property
    def has_gradient(self) -> bool:
        return not any(node.kind in ("while", "pure_callback") for node in self.graph.noisy_nodes)

    def mixes_examples(self, x: list[Array]) -> Array:
        if (batch := self.batch) is None:
            return jnp.array(False)
        runner = Runner(self.weights, batch)

        def outputs(x: list[Array]) -> Array:
            known = runner.named_weights() | dict(zip(batch.inputs, x, strict=True))
            frontier = batch.run(known, batch.frontier)
            return batch.run(runner.known(frontier, runner.ones()), [batch.output])[0]

        rows = batch.types[batch.output].shape[0]
        batches = np.stack([np.arange(rows), np.ones(rows, int)])
        among_others, alone = jax.vmap(outputs)([leaf[batches] for leaf in x])[:, 1].astype("f")
        return jnp.abs(among_others - alone).max() > 1e-3 * (1 + jnp.abs(alone).max())

    def ones(self) -> list[Array]:
        """The multipliers under which nothing is dropped."""
        return [jnp.ones(site.shape, self.dtype) for site in self.sites]

    def prepare(self, example: Sequence[Array]) -> list[Array]:
        """All that masks do not change, which need be computed only once."""
        known = self.named_weights() | self.named_inputs(example)
        return self.graph.run(known, self.graph.frontier)

    def named_inputs(self, example: Sequence[Array]) -> dict[int, Array]:
        return dict(zip(self.graph.inputs, (leaf[None] for leaf in example), strict=True))

    def named_weights(self) -> dict[int, Array]:
        return dict(zip(self.graph.weights, self.weights, strict=True))

    def known(self, frontier: Sequence[Array], multipliers: Sequence[Array]) -> dict[int, Array]:
        known = self.named_weights() | dict(zip(self.graph.frontier, frontier, strict=True))
        for site, multiplier in zip(self.sites, multipliers, strict=True):
            known[site.value] = multiplier.reshape(self.graph.types[site.value].shape)
        return known | self.gains

    def arrange(self, output: Array) -> Array:
        """One example's logits, from the layout of the model's output."""
        outputs, *positions = self.logit_shape
        return jnp.moveaxis(output.reshape(*positions, outputs), -1, 0).astype(self.dtype)

    def finish(
        self,
        frontier: Sequence[Array],
        multipliers: Sequence[Array],
        shifts: Mapping[int, Array] | None = None,
    ) -> Array:
        """One example's logits, given each site's ξ."""
        (output,) = self.graph.run(self.known(frontier, multipliers), [self.graph.output], shifts)
        return self.arrange(output)

    def on_units(self, drop: Node, by_site: Sequence[Array]) -> Array:
        """From values for each site's mask, those of the units that this node drops."""
        index = structure.site_of(self.graph, drop)
        site, values = self.sites[index], by_site[index]
        if values.ndim:
            known = {site.value: values.reshape(self.graph.types[site.value].shape)}
            (values,) = self.graph.run(known, drop.inputs[1:])
        return jnp.broadcast_to(values, self.graph.types[drop.outputs[0]].shape)

    def map_examples[Result](
        self, function: Callable[..., Result], *arrays: PyTree, entries: int = 0
    ) -> Result:
        """`function` of each row, in blocks. It runs the network, and may need `entries`."""
        size = block_entries() // max(entries, self.graph.widest(self.graph.nodes))
        return map_rows(jax.vmap(function), *arrays, size=size)
