"""The definitions, written out in NumPy and mpmath with nothing taken from dropreg."""

import itertools

import mpmath
import numpy as np
from scipy import special, stats

import dropreg

PHI = {
    "identity": lambda z: z,
    "sigmoid": special.expit,
    "tanh": np.tanh,
    "relu": lambda z: np.maximum(z, 0),
    "softmax": lambda z: special.softmax(z, axis=-1),
    "exp": np.exp,
}
KINDS = [
    *((activation, "squared") for activation in PHI),
    ("sigmoid", "cross_entropy"),
    ("softmax", "cross_entropy"),
    ("exp", "poisson"),
]


def loss(head, z, y):
    if head.loss == "squared":
        return ((PHI[head.activation](z) - y) ** 2).sum(-1)
    if head.loss == "poisson":
        return (np.exp(z) - y * z).sum(-1)
    if head.activation == "sigmoid":
        return -(y * special.log_expit(z) + (1 - y) * special.log_expit(-z)).sum(-1)
    return -(y * special.log_softmax(z, axis=-1)).sum(-1)


def mean_change(function, head, x, keep):
    """E function(z) − function(μ) over every mask."""
    masks = np.array(list(itertools.product([0, 1], repeat=x.shape[1])))
    probabilities = np.where(masks, keep, 1 - np.asarray(keep)).prod(1)
    z = (masks[:, None] * x / keep) @ head.kernel + head.bias
    return np.tensordot(probabilities, function(z) - function(x @ head.kernel + head.bias), 1)


def penalty(head, x, y, keep):
    return mean_change(lambda z: loss(head, z, y), head, x, keep).mean()


def inference_gap(head, x, keep):
    return mean_change(PHI[head.activation], head, x, keep)


def random_case(kind, seed=0, rows=5, width=6, outputs=3, scale=1.0):
    rng = np.random.default_rng(seed)
    kernel = scale * rng.normal(size=(width, outputs)) / np.sqrt(width)
    head = dropreg.Head(kernel, rng.normal(size=outputs), *kind)
    x = rng.normal(0.3, 1, (rows, width))
    if kind[0] == "softmax":
        return head, x, np.eye(outputs)[rng.integers(outputs, size=rows)]
    if kind[1] == "squared":
        return head, x, rng.normal(0.3, 0.7, (rows, outputs))
    return head, x, rng.integers(2, size=(rows, outputs)).astype(float)


def grouped_case(kind, groups, mean, y):
    """One example whose inputs form groups of (count, weight), so that binomials sum it."""
    kernel = np.concatenate([np.full(count, weight) for count, weight in groups])[:, None]
    head = dropreg.Head(kernel, np.array([mean - kernel.sum()]), *kind)
    return head, np.ones((1, len(kernel))), np.array([[float(y)]])


def grouped_penalty(kind, groups, mean, y, keep):
    """The penalty of `grouped_case`, to 120 digits."""
    f = {
        ("sigmoid", "cross_entropy"): lambda z: mpmath.log1p(mpmath.exp(z)) - y * z,
        ("sigmoid", "squared"): lambda z: (1 / (1 + mpmath.exp(-z)) - y) ** 2,
        ("tanh", "squared"): lambda z: (mpmath.tanh(z) - y) ** 2,
        ("relu", "squared"): lambda z: (max(z, 0) - y) ** 2,
        ("exp", "poisson"): lambda z: mpmath.exp(z) - y * z,
    }[kind]
    with mpmath.workdps(120):
        p, mean = mpmath.mpf(keep), mpmath.mpf(mean)
        laws = [
            [
                (mpmath.binomial(n, j) * p**j * (1 - p) ** (n - j), mpmath.mpf(w) * (j / p - n))
                for j in range(n + 1)
            ]
            for n, w in groups
        ]
        total = mpmath.fsum(
            mpmath.fprod(mass for mass, _ in draw) * f(mean + sum(shift for _, shift in draw))
            for draw in itertools.product(*laws)
        )
        return float(total - f(mean))


def normal_penalty(head, x, y, keep):
    """The penalty of separable outputs under normal noise, on a fine grid."""
    t = np.linspace(-12, 12, 200_001)
    mean = x @ head.kernel + head.bias
    deviation = np.sqrt((x**2 * (1 - keep) / keep) @ head.kernel**2)
    change = loss(head, mean + deviation * t[:, None, None], y) - loss(head, mean, y)
    return np.trapezoid(stats.norm.pdf(t) * change.mean(1), t)


def normal_softmax_penalty(head, row, label, keep, samples=2**18):
    """One example's penalty under normal noise and its error, by importance sampling in float64.

    Half of the points are shifted to where some class overtakes the label.
    """
    rng, kernel = np.random.default_rng(0), np.asarray(head.kernel, float)
    root = (kernel - kernel[:, label, None]).T * row * np.sqrt((1 - keep) / keep)
    root = np.linalg.qr(root.T, mode="r").T
    mean = row @ kernel + head.bias
    mean, y = mean - mean[label], np.arange(len(mean)) == label
    variance = (root**2).sum(1) + y
    tilt = np.clip(-mean / variance, 0, 2 if head.loss == "squared" else 1)
    share = special.softmax(np.where(y, -np.inf, -(tilt**2) * variance / 2 * (mean < 0)))
    share = np.where(y, 0.5, 0.1 / (len(y) - 1) + 0.4 * share)

    def f(z):
        if head.loss == "cross_entropy":
            return np.logaddexp(0, special.logsumexp(z[..., ~y], -1))
        wrong = special.softmax(z, -1)[..., ~y]
        return (wrong**2).sum(-1) + wrong.sum(-1) ** 2

    slope = np.array([(f(mean + step) - f(mean - step)) / 2e-4 for step in 1e-4 * root.T])
    values = []
    for _ in range(samples // 2**13):
        chosen = rng.choice(len(y), 2**13, p=share)
        points = rng.normal(size=(2**13, root.shape[1])) + (tilt[:, None] * root)[chosen]
        change = points @ root.T
        ratio = np.exp(tilt * change - tilt**2 * variance / 2) @ share
        values.append(np.mean((f(mean + change) - f(mean) - points @ slope) / ratio))
    return np.mean(values), stats.sem(values)
