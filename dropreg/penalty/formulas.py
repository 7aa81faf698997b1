"""The routes that draw no masks."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dropreg.core.aliases import PyTree
from dropreg.core.checks import check_count, check_key, check_name
from dropreg.core.estimate import Estimate
from dropreg.models.sites import KeepLike
from dropreg.routes.batches import Question, pool_batches
from dropreg.routes.case import Case
from dropreg.routes.coupled import MAX_POINTS
from dropreg.routes.entry import Model, call_route
from dropreg.routes.intervals import Bounds, penalty_bounds
from dropreg.routes.method import PENALTIES, TOO_SPREAD
from dropreg.routes.second_order import HESSIANS, gap_terms, probed_taylor, taylor_terms, with_total

_SUM = ""


def _pooled[Result](route: Callable[..., Result], question: Question, **options: Any) -> Result:
    return pool_batches(lambda case, _: call_route(route, case, **options), question)


def _mean(case: Case, *, name: str, **options: Hashable) -> Array:
    return PENALTIES[name](case, **options).mean()


def exact(
    head: Model,
    x: PyTree | Iterable[PyTree],
    y: ArrayLike | None = None,
    *,
    keep: KeepLike = None,
    weights: ArrayLike | None = None,
    noise: str | None = None,
) -> Array:
    r"""The penalty, exact up to rounding.

    .. math::
        R = \operatorname{mean}_i \big[\, \mathbb{E}_\xi\, f_i(z_i) - f_i(\mu_i) \,\big]

    Here f is an example's loss, z its logits under the dropout multipliers ξ, and μ its logits
    without dropout. The result is differentiable in the model, `x` and `keep`.

    Identity and exp heads have closed forms, sigmoid and tanh heads an integral, and deep linear
    networks under squared loss a recursion, at any width. All else is summed over all masks, up to
    24 units; past that this raises. Gaussian noise has no masks to sum, but every built-in head
    except softmax has an integral.

    Args:
        head: A `Head`, a fitted model, or a `DropoutNet` from any framework.
        x: Its inputs, with a row for each example. Without `y`, it is an iterable of batches, each
            (x, y) or (x, y, weights), and the result is that of all their rows together.
        y: Targets, (n, ..., k), or class indices, (n, ...). An index of −100 is left out.
        keep: The probability that a unit stays: a scalar, an array for one site's units, or a
            mapping from sites to either. A network's own rates are the default.
        weights: One for each example, or for each position. The result is the weighted mean over
            those entries. Without them, it is the mean over examples of the sum over positions.
        noise: In place of the model's own: "bernoulli"; "gaussian", for multipliers of mean 1 and
            the same variance; or for a head "dropconnect", which drops its weights.

    Returns:
        The penalty R, as a scalar.

    Raises:
        ValueError: If there is no formula and the masks are too many to list.

    Example:
        >>> import jax.numpy as jnp
        >>> from dropreg import Head
        >>> from dropreg.penalty import exact
        >>> head = Head(jnp.array([[1.0], [2.0]]))
        >>> float(exact(head, jnp.ones((1, 2)), jnp.zeros((1, 1)), keep=0.8))  # (1² + 2²)·0.2/0.8
        1.25

    References:
        The integral is derived in :doc:`/theory/exact-integral`, and the recursion in
        :doc:`/theory/deep-linear-recursion`.
    """
    return _pooled(
        _mean, Question(head, x, y, keep, noise, weights), failure=TOO_SPREAD, name="exact"
    )


def taylor(
    head: Model,
    x: PyTree | Iterable[PyTree],
    y: ArrayLike | None = None,
    *,
    keep: KeepLike = None,
    weights: ArrayLike | None = None,
    noise: str | None = None,
    hessian: str = "full",
    key: Array | None = None,
    num_probes: int = 16,
    progress: bool | None = None,
) -> Array | Estimate:
    r"""The second-order approximation of the penalty.

    .. math::
        R \approx \operatorname{mean}_i \frac{1}{2} \sum_j v_j
        \frac{\partial^2 f_i}{\partial \xi_j^2}

    Here ξ is a unit's dropout multiplier, and v = (1 − keep)/keep is its variance.

    It is exact for a linear head with squared loss. For smooth heads its error is of third order in
    the weights. It does not see ReLU's kink, nor the rare masks that matter in a confident model.

    Args:
        head, x, y, keep, weights, noise: As for `exact`.
        hessian: "full", or "gauss_newton", which takes a network's logits as linear in the masks
            and is cheaper.
        key: Estimate the term from random directions, called probes. A large network needs this,
            and is refused at once without it.
        num_probes: The directions for each example.
        progress: Show a bar for a large model or for batches; by default, only on a terminal.

    Returns:
        A scalar, or with a `key` an unbiased `Estimate` of it.

    Example:
        >>> import jax.numpy as jnp
        >>> from dropreg import Head
        >>> from dropreg.penalty import taylor
        >>> head = Head(jnp.array([[1.0], [-1.0]]), None, "sigmoid", "cross_entropy")
        >>> float(taylor(head, jnp.ones((1, 2)), jnp.array([1]), keep=0.8))  # ½·¼·(2·0.2/0.8)
        0.0625

    References:
        Wager, Wang and Liang (2013), *Dropout training as adaptive regularization*.
    """
    check_name("hessian", hessian, HESSIANS)
    question = Question(head, x, y, keep, noise, weights)
    if key is not None:
        return _terms(question, hessian, key, num_probes, progress)[_SUM]
    return pool_batches(
        lambda case, _: call_route(_mean, case, name="taylor", hessian=hessian),
        question,
        None,
        progress,
    )


def taylor_by_site(
    head: Model,
    x: PyTree | Iterable[PyTree],
    y: ArrayLike | None = None,
    *,
    keep: KeepLike = None,
    weights: ArrayLike | None = None,
    noise: str | None = None,
    hessian: str = "full",
    key: Array | None = None,
    num_probes: int = 16,
    progress: bool | None = None,
) -> dict[str, Estimate]:
    r"""The terms of `taylor`, one for each dropout site.

    .. math::
        T_s = \operatorname{mean}_i \frac{1}{2} \sum_{j \in s} v_j
        \frac{\partial^2 f_i}{\partial \xi_j^2}

    Without a key they are exact, and `stderr` is 0. With one, each is an unbiased estimate. Their
    errors are independent, except in a large network, where each probe serves all sites.

    Args:
        head, x, y, keep, weights, noise: As for `exact`.
        hessian, key, num_probes, progress: As for `taylor`.

    Returns:
        An `Estimate` for each site, by its name.

    Example:
        >>> import jax.numpy as jnp
        >>> from dropreg import Head
        >>> from dropreg.penalty import taylor_by_site
        >>> head = Head(jnp.array([[1.0], [2.0]]))
        >>> terms = taylor_by_site(head, jnp.ones((1, 2)), jnp.zeros((1, 1)), keep=0.8)
        >>> float(terms["input"].mean)
        1.25

    References:
        The derivation is in :doc:`/theory/networks`.
    """
    check_name("hessian", hessian, HESSIANS)
    terms = _terms(Question(head, x, y, keep, noise, weights), hessian, key, num_probes, progress)
    return {name: term for name, term in terms.items() if name != _SUM}


def _terms(
    question: Question, hessian: str, key: Array | None, num_probes: int, progress: bool | None
) -> dict[str, Estimate]:
    if key is not None:
        key, num_probes = check_key(key), check_count("num_probes", num_probes, minimum=2)

    def by_name(case: Case, key: Array | None) -> dict[str, Estimate]:
        if key is None:
            terms = call_route(_exact_terms, case, hessian=hessian)
        else:
            terms = call_route(probed_taylor, case, key, hessian=hessian, num_probes=num_probes)
        names = [*(site.name for site in case.model.named_sites), _SUM]
        return dict(zip(names, map(Estimate, *terms), strict=True))

    return pool_batches(by_name, question, key, progress)


def _exact_terms(case: Case, *, hessian: str) -> Estimate:
    terms = case.simplest().map(lambda block: taylor_terms(block, hessian))
    return Estimate.exact(with_total(terms.mean(0)))


def gaussian(
    head: Model,
    x: PyTree | Iterable[PyTree],
    y: ArrayLike | None = None,
    *,
    keep: KeepLike = None,
    weights: ArrayLike | None = None,
    noise: str | None = None,
    num_points: int = MAX_POINTS,
) -> Array:
    r"""The central-limit approximation: the penalty if the logits were normal.

    .. math::
        R \approx \operatorname{mean}_i \big[\, \mathbb{E}\, f_i(\tilde z_i) - f_i(\mu_i) \,\big]

    Here z̃ is normal, with the mean and the covariance that the logits have under dropout.

    It improves as more inputs share the variance, and for a head it is the exact penalty of
    Gaussian dropout. In a network, means and variances are propagated from layer to layer. Outputs
    that separate are integrated by quadrature. Coupled ones, such as softmax, take quasi-random
    points, which seek out the tails, until each example's integral is within 1%.

    Args:
        head, x, y, keep, weights, noise: As for `exact`.
        num_points: The most points for coupled outputs. Fewer than 1,024 give a quick rule that
            does not see the tails.

    Returns:
        The approximation, as a scalar.

    Example:
        >>> import jax.numpy as jnp
        >>> from dropreg import Head
        >>> from dropreg.penalty import gaussian
        >>> head = Head(jnp.array([[1.0], [-1.0]]), None, "relu")
        >>> round(float(gaussian(head, jnp.ones((1, 2)), jnp.zeros((1, 1)), keep=0.8)), 5)  # s²/2
        0.25

    References:
        Wang and Manning (2013), *Fast dropout training*.

        The rule for softmax is derived in :doc:`/theory/gaussian-softmax`.
    """
    num_points = check_count("num_points", num_points)
    return _pooled(
        _mean, Question(head, x, y, keep, noise, weights), name="gaussian", num_points=num_points
    )


def _as_head(case: Case, reason: str) -> Case:
    case = case.as_linear()
    if not case.is_head:
        raise ValueError(
            f"{reason} logits that are linear in the mask, and so needs one dropout site in front "
            "of the last layer, with a mask entry for each unit; else use penalty.monte_carlo, "
            "penalty.taylor or penalty.gaussian"
        )
    return case


def bounds(
    head: Model,
    x: PyTree | Iterable[PyTree],
    y: ArrayLike | None = None,
    *,
    keep: KeepLike = None,
    weights: ArrayLike | None = None,
    noise: str | None = None,
) -> Bounds:
    r"""A proven interval around the penalty, for every built-in head at any width.

    .. math::
        R \in \tfrac{1}{2} f'' s^2 + \tfrac{1}{6} f''' \kappa_3
        + [\inf f^{(4)}, \sup f^{(4)}] \, \frac{\kappa_4 + 3 s^4}{24}

    This is the bound for one smooth output, whose noise has the cumulants s², κ₃ and κ₄. It is
    intersected with simpler ones.

    For smooth heads its width is of fourth order in the weights, while the penalty is of second
    order. Dropout must act only on the inputs of the last layer.

    Args:
        head, x, y, keep, weights, noise: As for `exact`.

    Returns:
        `Bounds`, with the scalars `lower` and `upper`.

    Example:
        >>> import jax.numpy as jnp
        >>> from dropreg import Head
        >>> from dropreg.penalty import bounds
        >>> head = Head(jnp.array([[0.2], [-0.2]]), None, "sigmoid", "cross_entropy")
        >>> lower, upper = bounds(head, jnp.ones((1, 2)), jnp.array([1]), keep=0.8)
        >>> print(f"{lower:.6f} {upper:.6f}")
        0.002493 0.002500

    References:
        The proofs are in :doc:`/theory/taylor-bound-corrected`.
    """
    return _pooled(_bounds, Question(head, x, y, keep, noise, weights))


def _bounds(case: Case) -> Bounds:
    totals = _as_head(case, "the proof is for").map(
        lambda block: jax.tree.map(block.total, block.by_position(penalty_bounds))
    )
    return jax.tree.map(jnp.mean, totals)


def published_eq19(
    head: Model,
    x: PyTree | Iterable[PyTree],
    y: ArrayLike | None = None,
    *,
    keep: KeepLike = None,
    weights: ArrayLike | None = None,
    noise: str | None = None,
) -> Array:
    r"""The term that Soumare et al. publish as an upper bound on the penalty.

    .. math::
        \operatorname{mean}_i \big\Vert \tfrac{1}{2} \varphi''(\mu_i) \, s_i^2 \big\Vert^2

    Here φ is the activation, and μ and s² are the logits' mean and variance under dropout.

    It is *not* a bound on the penalty, nor an approximation of it, so use `bounds` for that. It is
    the squared second-order inference gap, and depends on neither the loss nor `y`.

    Args:
        head, x, y, keep, weights, noise: As for `exact`.

    Returns:
        The term, as a scalar.

    Example:
        >>> import jax.numpy as jnp
        >>> from dropreg import Head
        >>> from dropreg.penalty import published_eq19
        >>> one = jnp.ones((1, 1))
        >>> float(published_eq19(Head(one), one, one, keep=0.5))  # the penalty is 1
        0.0

    References:
        Soumare, Benkahla and Gmati (2021), *Deep learning regularization techniques to genomics
        data*.

        A counterexample to its equation 19 is in :doc:`/theory/taylor-bound-published`.
    """
    return _pooled(_published_eq19, Question(head, x, y, keep, noise, weights))


def _published_eq19(case: Case) -> Array:
    head = _as_head(case, "the equation is for")
    return head.map(lambda block: block.total(gap_terms(block) ** 2)).mean()
