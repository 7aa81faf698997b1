"""The laws of the multiplier ξ that dropout puts on a unit. Each has mean 1."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import ClassVar, NoReturn, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dropreg.core.masks import keep_threshold
from dropreg.core.numerics import bernoulli_cgf

# The value that SELU tends to on the left, which alpha dropout gives to the units that it drops.
SELU_FLOOR = -1.7580993408473766


@jax.custom_jvp
def _without_gradient(keep: Array) -> Array:
    return keep


@_without_gradient.defjvp
def _refuse_gradient(primals: tuple[Array], tangents: tuple[Array]) -> NoReturn:
    raise TypeError(
        "a gradient in keep through sampled masks would be wrong; "
        "differentiate penalty.exact, penalty.gaussian or penalty.taylor"
    )


@dataclasses.dataclass(frozen=True)
class Law:
    """The noise at one site, of variance drop/keep.

    Attributes:
        keep: A scalar, or one for each unit.
        drop: 1 − keep. It is held apart, because float32 cannot recover it from a keep near 1.
    """

    keep: Array | np.ndarray
    drop: Array | np.ndarray
    # Whether sums of the noise are normal.
    normal: ClassVar[bool] = False
    # Whether the routes have formulas for such sums. Any other law is only sampled or approximated.
    has_formulas: ClassVar[bool] = False

    @property
    def variance(self) -> Array:
        return self.drop / self.keep

    @property
    def masks(self) -> "Bernoulli":
        """The part of the noise that drops units, with a keep of 1 at all the others."""
        return Bernoulli(*jax.tree.leaves(self.off()))

    def map(self, function: Callable[[Array], Array]) -> Self:
        return jax.tree.map(function, self)

    def for_sampling(self) -> Self:
        return self.map(_without_gradient)

    def over(self, shape: tuple[int, ...]) -> Self:
        """With an entry for each unit of a mask of this shape, in a row."""
        return self.map(lambda part: jnp.broadcast_to(part, shape).ravel())

    def off(self) -> Self:
        """The same law with a keep of 1."""
        return type(self)(self.keep * 0 + 1, self.drop * 0)

    def cumulant(self, order: int) -> Array:
        """The second, third or fourth."""
        raise NotImplementedError

    def draw(self, words: Array, tilted: Array | None = None) -> Array:
        """ξ − 1, from uniform 32-bit words: under this law, or under a result of `tilted`."""
        raise NotImplementedError

    def tilted(self, theta: Array) -> Array:
        """What `draw` needs of this law once it is weighted by exp(θ·(ξ − 1))."""
        raise NotImplementedError

    def tilted_mean(self, theta: Array) -> Array:
        """Of ξ − 1 under that law."""
        raise NotImplementedError

    def cgf(self, theta: Array) -> Array:
        """log E exp(θ·(ξ − 1))."""
        raise NotImplementedError


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bernoulli(Law):
    """ξ is 0 or 1/keep, so its masks can be listed."""

    has_formulas = True

    @property
    def masks(self) -> "Bernoulli":
        return self

    def cumulant(self, order: int) -> Array:
        keep, drop = self.keep, self.drop
        shape = {2: jnp.ones_like(keep), 3: drop - keep, 4: 1 - 6 * keep * drop}[order]
        return drop * shape / keep ** (order - 1)

    def draw(self, words: Array, tilted: Array | None = None) -> Array:
        return self.centred(
            words <= (keep_threshold(self.keep, self.drop) if tilted is None else tilted)
        )

    def _tilted_odds(self, theta: Array) -> Array:
        """Of dropping."""
        return self.variance * jnp.exp(jnp.minimum(-theta / self.keep, 60))

    def tilted(self, theta: Array) -> Array:
        odds = self._tilted_odds(theta)
        return keep_threshold(1 / (1 + odds), odds / (1 + odds))

    def tilted_mean(self, theta: Array) -> Array:
        odds = self._tilted_odds(theta)
        return (self.variance - odds) / (1 + odds)

    def cgf(self, theta: Array) -> Array:
        return bernoulli_cgf(self.keep, self.drop, theta / self.keep)

    def centred(self, kept: Array) -> Array:
        """ξ − 1 under a mask."""
        return jnp.where(kept, self.variance, -1)

    def expectation[Result](self, function: Callable[[Array], Result], at_once: int) -> Result:
        """The mean of `function` over all masks of these (units,), at most `at_once` at a time.

        It maps masks, (masks, units), to a pytree of arrays that have the masks on their last axis.
        """
        chex.assert_rank([self.keep, self.drop], 1)
        units = len(self.keep)
        size = 2 ** min(units, max(at_once, 1).bit_length() - 1)

        def chunk(first: Array | int) -> Result:
            kept = ((first + jnp.arange(size))[:, None] >> jnp.arange(units)[None]) & 1 == 1
            chance = jnp.where(kept.T, self.keep[:, None], self.drop[:, None]).prod(0)
            return jax.tree.map(
                lambda leaf: (leaf * jnp.broadcast_to(chance, leaf.shape)).sum(-1), function(kept)
            )

        if size == 2**units:
            return chunk(0)
        parts = jax.lax.map(jax.checkpoint(chunk, prevent_cse=False), jnp.arange(0, 2**units, size))
        return jax.tree.map(lambda leaf: leaf.sum(0), parts)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gaussian(Law):
    normal = has_formulas = True

    def cumulant(self, order: int) -> Array:
        return self.variance if order == 2 else jnp.zeros_like(self.keep)

    def draw(self, words: Array, tilted: Array | None = None) -> Array:
        noise = jnp.sqrt(self.variance) * standard_normal(words).astype(self.keep.dtype)
        return noise if tilted is None else noise + tilted

    def tilted(self, theta: Array) -> Array:
        return self.variance * theta

    tilted_mean = tilted

    def cgf(self, theta: Array) -> Array:
        return self.variance * theta**2 / 2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Mixed(Law):
    """Units of several laws in a row. Each part has a keep of 1 outside its own units."""

    parts: tuple[Law, ...]

    @property
    def masks(self) -> Bernoulli:
        return next(part for part in self.parts if isinstance(part, Bernoulli))

    def tilted_mean(self, theta: Array) -> Array:
        return jnp.stack([part.tilted_mean(theta) for part in self.parts]).sum(0)

    def cgf(self, theta: Array) -> Array:
        return jnp.stack([part.cgf(theta) for part in self.parts]).sum(0)


def in_a_row(laws: Sequence[Law]) -> Law:
    """One law for all the units of these, each of which is (units,)."""

    def joined(laws: Sequence[Law]) -> tuple[Array, Array]:
        keeps, drops = zip(*((law.keep, law.drop) for law in laws), strict=True)
        return jnp.concatenate(keeps), jnp.concatenate(drops)

    parts = tuple(
        kind(*joined([law if type(law) is kind else law.off() for law in laws]))
        for kind in dict.fromkeys(map(type, laws))
    )
    return parts[0] if len(parts) == 1 else _Mixed(*joined(laws), parts)


def alpha_gain[Number: (float, Array)](variance: Number) -> Number:
    """What alpha dropout scales its units by, so that those of variance 1 keep it."""
    return (1 + (1 + SELU_FLOOR**2) * variance) ** -0.5


LAWS: dict[str, type[Law]] = {"bernoulli": Bernoulli, "gaussian": Gaussian}


def standard_normal(words: Array) -> Array:
    levels = 2**23
    uniform = ((words >> 8).astype(jnp.float32) - levels + 0.5) / levels
    return math.sqrt(2) * jax.lax.erf_inv(uniform)
