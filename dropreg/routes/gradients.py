"""The variance of a mini-batch's gradient, from pairs of them. See theory/substitutes.md."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dropreg.core import progress
from dropreg.core.estimate import Estimate, Tally
from dropreg.core.masks import as_threefry
from dropreg.models.linear import Connections
from dropreg.routes import one_probe
from dropreg.routes.case import Case


class Variances(NamedTuple):
    """Summed over weights: over masks, and over batches; and the squared norm of the mean."""

    masks: Estimate
    batches: Estimate
    signal: Estimate


def _sampled_loss(case: Case, key: Array, batch_key: Array) -> Array:
    words = one_probe.site_words(case, key, batch_key)
    parts = zip(case.model.sites, case.noise, words, strict=True)
    noises = [jax.vmap(law.over(site.shape).draw)(own) for site, law, own in parts]
    return case.losses(case.logits(noises)).mean()


def _implicit_loss(case: Case, key: Array, batch_key: Array) -> Array:
    return one_probe.terms(case, key, batch_key=batch_key).implicit.mean()


def variances(
    case: Case,
    key: Array,
    *,
    trained: tuple[bool, ...],
    batch_size: int,
    num_samples: int,
    implicit: bool,
) -> Variances:
    """Each sample takes two batches, drawn with replacement, under two masks each."""
    leaves, structure = jax.tree.flatten(case.model)
    loss = _implicit_loss if implicit else _sampled_loss
    fits = min(batch_size, max(one_probe.BATCH_ENTRIES // (16 * case.model.width), 1))
    # Variances fall as 1/size, so a part can stand for a batch, unless its rows share a mask.
    part = max(each for each in range(1, fits + 1) if not (case.shared and batch_size % each))
    size = batch_size if case.shared else part

    def of_part(rows: Array, key: Array, batch_key: Array) -> list[Array]:
        def of(free: list[Array]) -> Array:
            given = iter(free)
            own = [next(given) if on else leaf for leaf, on in zip(leaves, trained, strict=True)]
            model = jax.tree.unflatten(structure, own)
            if isinstance(model, Connections):
                model = Connections(model.kernel * model.pattern, model.bias)
            return loss(case.replace(model=model).take(rows), key, batch_key)

        free = [leaf for leaf, on in zip(leaves, trained, strict=True) if on]
        return [each.astype(case.model.dtype) for each in jax.grad(of)(free)]

    def gradient(rows: Array, key: Array) -> list[Array]:
        def add(total: list[Array], own: tuple[Array, Array]) -> tuple[list[Array], None]:
            parts = zip(total, of_part(*own, keys[-1]), strict=True)
            return [before + each * (part / size) for before, each in parts], None

        keys, free = jax.random.split(key, size // part + 1), itertools.compress(leaves, trained)
        zeros = [jnp.zeros(leaf.shape, case.model.dtype) for leaf in free]
        return jax.lax.scan(add, zeros, (rows.reshape(-1, part), keys[:-1]))[0]

    def sample(key: Array) -> Array:
        progress.report(case.model.is_large, "gradients", "batches", 4)
        for_rows, for_masks = jax.random.split(key)
        rows = jax.random.randint(for_rows, (2, size), 0, len(case)).repeat(2, 0)
        four = jax.lax.map(lambda own: gradient(*own), (rows, jax.random.split(for_masks, 4)))

        def products(first: Array, again: Array, second: Array, last: Array) -> Array:
            masks = ((first - again) ** 2 + (second - last) ** 2).sum() / 4
            batches = ((first - second) * (again - last)).sum() / 2
            signal = ((first + again) * (second + last)).sum() / 4
            return jnp.stack([masks * (size / batch_size), batches * (size / batch_size), signal])

        return jnp.stack([products(*each) for each in four]).sum(0)

    samples = jax.lax.map(sample, jax.random.split(as_threefry(key), num_samples))
    tallies = map(Tally.of, samples.T)
    count = jnp.asarray(num_samples)
    return Variances(*(Estimate(each.mean, each.stderr, count, each.vouched) for each in tallies))
