"""Terms of the penalty's expansion in powers of the noise."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dropreg.core.activations import get_activation
from dropreg.core.blocks import BLOCK_ENTRIES, map_rows
from dropreg.core.head import HeadLike
from dropreg.core.numerics import matmul
from dropreg.penalty.enumeration import Statistic
from dropreg.penalty.problem import Problem, check_arguments


def taylor(head: HeadLike, x: ArrayLike, y: ArrayLike, *, keep: ArrayLike) -> Array:
    """The second-order approximation ½·tr(f″(μ)·Cov z), averaged over examples.

    It is exact for a linear head with squared loss. For smooth heads its error is of third order
    in the weights. It does not see ReLU's kink. Arguments are those of `exact`.

    >>> from dropreg import Head
    >>> head = Head(jnp.array([[1.0], [-1.0]]), None, "sigmoid", "cross_entropy")
    >>> float(taylor(head, jnp.ones((1, 2)), jnp.array([1]), keep=0.8))  # ½·¼·(2·0.2/0.8)
    0.0625
    """
    return check_arguments(head, x, y, keep).run(_taylor)


def published_eq19(head: HeadLike, x: ArrayLike, y: ArrayLike, *, keep: ArrayLike) -> Array:
    """The term mean ‖½φ″(μ)s²‖² that Soumare et al. (2021, eq. 19) publish as an upper bound.

    It is *not* a bound on the penalty, nor an approximation of it: see
    theory/taylor-bound-published.md, and use `bounds`. It is the squared second-order inference
    gap, so it depends on neither the loss nor `y`. Arguments are those of `exact`.

    >>> from dropreg import Head
    >>> float(published_eq19(Head(jnp.ones((1, 1))), jnp.ones((1, 1)), jnp.ones((1, 1)), keep=0.5))
    0.0
    """
    return check_arguments(head, x, y, keep).run(_published_eq19)


def _taylor(problem: Problem) -> Array:
    return second_order(problem)[0].sum(1).mean()


def _published_eq19(problem: Problem) -> Array:
    return (second_order_inference_gaps(problem) ** 2).sum(1).mean()


def _derivative_at_zero(function: Callable[[Array], Array], direction: Array, order: int) -> Array:
    def differentiate(inner: Callable[[Array], Array]) -> Callable[[Array], Array]:
        return lambda point: jax.jvp(inner, (point,), (direction,))[1]

    for _ in range(order):
        function = differentiate(function)
    return function(jnp.zeros_like(direction))


def _elementwise_derivative(remainder: Statistic, problem: Problem, order: int) -> Array:
    mean, y = problem.mean, problem.y
    return _derivative_at_zero(lambda noise: remainder(mean, noise, y), jnp.ones_like(mean), order)


def cumulant_term(remainder: Statistic, problem: Problem, order: int, separable: bool) -> Array:
    """Σ_j κ(ξ_j)·x_jʳ·Dʳf[W_j] for r = 2 or 3: the mean of Dʳf[Δ], as (n, terms)."""
    if separable:
        return _elementwise_derivative(remainder, problem, order) * problem.cumulant(order)
    kernel = problem.head.kernel

    def block(x: Array, mean: Array, y: Array) -> Array:
        def along(direction: Array) -> Array:
            spread = jnp.broadcast_to(direction, mean.shape)
            return _derivative_at_zero(lambda noise: remainder(mean, noise, y), spread, order)

        weights = x**order * problem.noise_cumulant(order)[None]
        return (jax.vmap(along, out_axes=-1)(kernel) * weights[:, None]).sum(-1)

    return map_rows(block, problem.x, problem.mean, problem.y, size=BLOCK_ENTRIES // kernel.size)


def second_order(problem: Problem) -> tuple[Array, Array]:
    """Each example's Taylor penalty and the trace of its Hessian, both (n, terms) to be summed."""
    loss = problem.loss
    if loss.separable:
        curvature = _elementwise_derivative(loss.remainder, problem, 2)
        return curvature * problem.cumulant(2) / 2, curvature

    mean, y, kernel = problem.mean, problem.y, problem.head.kernel
    gradient = jax.grad(lambda noise: loss.remainder(mean, noise, y).sum())
    weights = problem.x**2 * problem.noise_cumulant(2)[None]

    def one_output(unit: Array) -> tuple[Array, Array]:
        hessian = _derivative_at_zero(gradient, jnp.broadcast_to(unit, mean.shape), 1)
        covariance = matmul(weights, kernel * matmul(kernel, unit)[:, None])
        return (hessian * covariance).sum(1) / 2, matmul(hessian, unit)

    # A row of the Hessians at a time, so that memory does not grow with k².
    penalties, curvature = jax.lax.map(one_output, jnp.eye(mean.shape[1], dtype=mean.dtype))
    return penalties.T, curvature.T


def second_order_inference_gaps(problem: Problem) -> Array:
    """½φ″(μ)s², (n, k)."""
    phi = get_activation(problem.head.activation)
    term = cumulant_term(
        lambda mean, noise, _: phi.remainder(mean, noise), problem, 2, phi.elementwise
    )
    return term / 2
