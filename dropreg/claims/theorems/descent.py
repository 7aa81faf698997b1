"""Claims about gradient descent on ½·mean(y − xDw)², with a new mask D for the batch each step."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from dropreg.claims import witnesses
from dropreg.claims.claim import Claim, Relation, Sampled, Without
from dropreg.claims.instances import Instance, model
from dropreg.claims.supply import Supply
from dropreg.claims.theorems.linear import LINEAR

_CLARA = "Clara, Langer and Schmidt-Hieber 2024"
_ASSUMED = "Linear regression, a new mask each step, and a constant step α ≤ p²/λ_max(G)."
_RUNS_PER_SAMPLE, _EARLY, _AVERAGED = 64, 5, 50
# The runs last until e⁻⁷ of their start is left, and the claims allow for that.
_FORGETTING, _SETTLED = 7, Relation("=", 1e-3)


class _LeastSquares(NamedTuple):
    gram: np.ndarray
    moment: np.ndarray
    mean_curvature: np.ndarray
    optimum: np.ndarray
    rate: float
    settling: int


def _regressions(supply: Supply) -> Iterator[Instance]:
    for each in supply.networks(LINEAR, (3, 2), keeps=(0.5, 0.8)):
        x, y = each.x / np.sqrt((each.x**2).mean(0)), 2 * each.y[:, :1] - 1
        # With orthogonal inputs the noise dies out, and only runs too rare to sample are left.
        if np.abs(np.triu(x.T @ x / len(x), 1)).max() > 0.01:
            yield each.with_arrays(x=x, y=y, kernel=each["kernel"][:, :1], bias=[0])


def _regression(instance: Instance) -> _LeastSquares:
    x = instance.x
    gram, moment = x.T @ x / len(x), x.T @ instance.y[:, 0] / len(x)
    curvature = gram + instance.noise_variance * np.diag(np.diag(gram))
    rate = instance.keep**2 / np.linalg.eigvalsh(gram)[-1]
    settling = math.ceil(_FORGETTING / (rate * np.linalg.eigvalsh(curvature)[0]))
    return _LeastSquares(
        gram, moment, curvature, np.linalg.solve(curvature, moment), rate, settling
    )


def _descend(instance: Instance, start: np.ndarray, fresh: bool = True) -> Iterator[np.ndarray]:
    """The weights of many independent runs, (inputs, runs), after each step."""
    problem, rng = _regression(instance), np.random.default_rng(instance.seed)
    weights = np.outer(start, np.ones(_RUNS_PER_SAMPLE * instance.num_samples))
    mask = None
    while True:
        if fresh or mask is None:
            mask = (rng.random(weights.shape) < instance.keep) / instance.keep
        gradient = mask * (problem.gram @ (mask * weights) - problem.moment[:, None])
        weights = weights - problem.rate * gradient
        yield weights


def _over_runs(values: np.ndarray) -> Sampled:
    return Sampled(values.mean(-1), values.std(-1, ddof=1) / np.sqrt(values.shape[-1]))


def _mean_iterates(instance: Instance, fresh: bool = True) -> Sampled:
    runs = _descend(instance, instance["kernel"][:, 0], fresh)
    early = next(islice(runs, _EARLY - 1, None))
    late = next(islice(runs, _regression(instance).settling - 1, None))
    return _over_runs(np.stack([early, late]))


def _predicted_means(instance: Instance) -> np.ndarray:
    problem = _regression(instance)
    contraction = np.eye(len(problem.gram)) - problem.rate * problem.mean_curvature
    powers = [np.linalg.matrix_power(contraction, k) for k in (_EARLY, _EARLY + problem.settling)]
    return problem.optimum + np.stack(powers) @ (instance["kernel"][:, 0] - problem.optimum)


def _error_of_average(instance: Instance, count: int, fresh: bool = True) -> Sampled:
    problem = _regression(instance)
    settled = islice(
        _descend(instance, problem.optimum, fresh), problem.settling, problem.settling + count
    )
    average = sum(settled, np.zeros(1)) / count
    return _over_runs(((average - problem.optimum[:, None]) ** 2).sum(0))


def _stationary_covariance(instance: Instance) -> np.ndarray:
    problem = _regression(instance)
    width = len(problem.gram)
    masks, chances = witnesses.all_masks(width, instance.keep)
    curvatures = masks[:, :, None] * problem.gram * masks[:, None]
    kicks = problem.rate * (masks * problem.moment - curvatures @ problem.optimum)
    steps = np.eye(width) - problem.rate * curvatures
    mixing = np.einsum("m,mij,mkl->ikjl", chances, steps, steps).reshape(width**2, width**2)
    source = np.einsum("m,mi,mk->ik", chances, kicks, kicks).ravel()
    return np.linalg.solve(np.eye(width**2) - mixing, source).reshape(width, width)


def _predicted_error_of_average(instance: Instance) -> float:
    problem = _regression(instance)
    curvatures, axes = np.linalg.eigh(problem.mean_curvature)
    lags = np.abs(np.subtract.outer(np.arange(_AVERAGED), np.arange(_AVERAGED)))
    correlation = ((1 - problem.rate * curvatures) ** lags[..., None]).mean((0, 1))
    return correlation @ np.diag(axes.T @ _stationary_covariance(instance) @ axes)


def _with_one_mask(count: int) -> Without:
    twins = model("minimal", [[1, 1]], [[1]], [([[0], [0]], [0])], 0.5)
    return Without(
        "a new mask each step", twins, lambda each: _error_of_average(each, count, fresh=False)
    )


CLAIMS = (
    Claim(
        name="descent-mean",
        statement="In the mean, gradient descent with dropout converges geometrically to w*, the "
        "optimum of the mean loss.",
        tex=r"\mathbb{E}\,w_k - w^* = (I - \alpha \bar{G})^k (w_0 - w^*),"
        r"\qquad \bar{G} = G + v\,\mathrm{diag}\,G",
        assumptions=_ASSUMED,
        source=_CLARA,
        sides=("mean over runs", "predicted"),
        instances=_regressions,
        witness=_mean_iterates,
        formula=_predicted_means,
        without=Without(
            "a new mask each step",
            model("minimal", [[1]], [[1]], [([[0]], [0])], 0.5),
            lambda each: _mean_iterates(each, fresh=False),
        ),
    ),
    Claim(
        name="descent-variance",
        statement="The iterates do not settle: their covariance tends to the solution Σ of a "
        "linear equation, which is 0 only if no mask moves w*.",
        tex=r"\Sigma = \mathbb{E}\,(I - \alpha DGD)\,\Sigma\,(I - \alpha DGD)"
        r" + \alpha^2\,\mathbb{E}\,g\,g^\top",
        assumptions=_ASSUMED,
        source=_CLARA,
        sides=("mean squared distance from w*", "tr Σ"),
        instances=_regressions,
        witness=lambda each: _error_of_average(each, 1),
        relation=_SETTLED,
        formula=lambda each: np.trace(_stationary_covariance(each)),
        without=_with_one_mask(1),
    ),
    Claim(
        name="descent-averaging",
        statement="Averaging k settled iterates removes that variance: the squared error falls "
        "like 1/k.",
        tex=r"\mathbb{E}\,\Vert \bar{w}_k - w^*\Vert^2 = \frac{1}{k^2} \sum_{i,j \leq k}"
        r" \mathrm{tr}\,(I - \alpha \bar{G})^{|i-j|}\,\Sigma = O(1/k)",
        assumptions=_ASSUMED,
        source=_CLARA,
        sides=(f"squared error of a mean of {_AVERAGED}", "predicted"),
        instances=_regressions,
        witness=lambda each: _error_of_average(each, _AVERAGED),
        relation=_SETTLED,
        formula=_predicted_error_of_average,
        without=_with_one_mask(_AVERAGED),
    ),
)
