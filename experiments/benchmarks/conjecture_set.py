"""False and true claims for the conjecture tester and its peers.

Each false claim's docstring says where it fails. They were written before the search was tuned.
"""

import jax
import jax.numpy as jnp

import dropreg
from dropreg import penalty
from dropreg.claims import Keep, Real, identity, inequality, mean_over_masks

VECTOR, PAIR = {"a": Real("d")}, {"a": Real("d"), "b": Real("d")}
POSITIVE = {"a": Real("d", low=0, high=3)}
DROPPED = {"a": Real("d"), "keep": Keep()}
FALSE = {"expected": "refuted"}


def noise(function, a, keep=0.5):
    """The mean of a function of the noise that dropout puts on Σ a."""
    return mean_over_masks(lambda xi: function((xi - 1) @ a), a.shape, keep=keep)


def logistic(w, bias=None):
    return dropreg.Head(w[:, None], bias, "sigmoid", "cross_entropy"), jnp.ones((1, len(w))), [1]


@inequality(**VECTOR, **FALSE)
def one_norm_within_three(a):
    """From d = 10, at equal sizes."""
    return jnp.abs(a).sum(), 3 * jnp.linalg.norm(a)


@inequality(**VECTOR, **FALSE)
def khintchine_too_large(a):
    """Near (1, 1), where the constant is 0.7071."""
    return 0.708 * jnp.linalg.norm(a), noise(jnp.abs, a)


@inequality(**VECTOR, **FALSE)
def littlewood_offord_quarter(a):
    """At equal entries, whose signs cancel often."""
    return noise(lambda s: s == 0, a) * (jnp.abs(a).min() > 0), 0.25


@inequality(**VECTOR, **FALSE)
def tomaszewski_too_large(a):
    """At (1, 1), among others, where the chance is ½."""
    return 0.51, noise(lambda s: s**2 <= (a @ a) * (1 + 1e-12), a)


@inequality(**VECTOR, **FALSE)
def sixth_moment(a):
    """From d = 7, at equal sizes."""
    return noise(lambda s: s**6, a), 11 * (a @ a) ** 3


@inequality(**DROPPED, **FALSE)
def skewness_is_bounded(a, keep):
    """For keep under 0.01 or over 0.99."""
    return jnp.abs(noise(lambda s: s**3, a, keep)), 10 * ((1 - keep) / keep * (a @ a)) ** 1.5


@inequality(**DROPPED, **FALSE)
def subgaussian_with_its_variance(a, keep):
    """Wherever the noise is skewed to the right."""
    small = a / 10
    return jnp.log(noise(jnp.exp, small, keep)), 1.05 * (1 - keep) / keep * (small @ small) / 2


@inequality(a=Real(6, low=0.01, high=3), b=Real(low=0.01, high=3), **FALSE)
def cyclic_sum(a, b):
    """Near equal entries, and elsewhere, where the sum is 3."""
    return 3.001, (a / (jnp.roll(a, 1) + jnp.roll(a, 2))).sum() + (b - 1) ** 2


@identity(**VECTOR, **FALSE)
def argmax_is_unique(a):
    """At a tie."""
    return (a == a.max()).sum(), 1


@identity(x=Real(), **FALSE)
def sign_squared(x):
    """At 0."""
    return jnp.sign(x) ** 2, 1


@identity(x=Real(), **FALSE)
def rounding_is_half_up(x):
    """At 0.5, 2.5 and −1.5."""
    return jnp.round(x), jnp.floor(x + 0.5)


@inequality(x=Real(low=0, high=1), **FALSE)
def narrow_bump(x):
    """Within 1e-4 of 0.6180."""
    return 1 / (1 + 1e4 * (x - 0.618) ** 2), 0.9999


@inequality(x=Real(low=0, high=1), **FALSE)
def near_zero(x):
    """For x under 1e-8."""
    return jnp.sqrt(x), 1e4 * x


@inequality(x=Real(low=40, high=50), **FALSE)
def tiny_sides(x):
    """Everywhere, by a factor of 2."""
    return 2 * jnp.exp(-x), jax.nn.softplus(-x)


@inequality(**PAIR, **FALSE)
def cauchy_schwarz_is_strict(a, b):
    """At parallel vectors."""
    return (a @ b) ** 2 * (len(a) > 5), 0.999 * (a @ a) * (b @ b)


@inequality(**PAIR, **FALSE)
def softmax_contracts_by_half_less(a, b):
    """At close points with two equal leaders, where the constant is ½."""
    return jnp.linalg.norm(jax.nn.softmax(a) - jax.nn.softmax(b)), 0.499 * jnp.linalg.norm(a - b)


@inequality(**VECTOR, **FALSE)
def samuelson_too_small(a):
    """From d = 11, with one outlier."""
    return jnp.abs(a - a.mean()).max(), 3.1 * a.std()


@inequality(**VECTOR, **FALSE)
def median_is_near_the_mean(a):
    """At two levels, from d = 9."""
    return jnp.abs(a.mean() - jnp.median(a)), 0.88 * a.std()


@inequality(**POSITIVE, **FALSE)
def hardy_too_small(a):
    """From d = 8 or so, at a slowly falling sequence."""
    return ((a.cumsum() / jnp.arange(1.0, len(a) + 1)) ** 2).sum(), 1.85 * (a @ a)


@inequality(m=Real("d", "d", low=-1, high=1), **FALSE)
def small_determinants(m):
    """At a 4 × 4 Hadamard matrix, whose determinant is 16."""
    return jnp.linalg.det(m) * (len(m) <= 4), 15.9


@inequality(m=Real("d", "d"), **FALSE)
def spectral_norm_is_near_the_largest_entry(m):
    """From d = 8, at a matrix of rank one."""
    return jnp.linalg.norm(m, 2), 7.5 * jnp.abs(m).max()


@inequality(a=Real("d"), b=Real(), keep=Keep(), **FALSE)
def logistic_penalty_is_under_a_ninth(a, b, keep):
    """For small noise at a logit near 0, where the constant is an eighth."""
    return penalty.exact(*logistic(a, b), keep=keep), (1 - keep) / keep * (a @ a) / 8.05


@inequality(a=Real("d"), keep=Keep(), **FALSE)
def logistic_penalty_grows_with_the_weights(a, keep):
    """Where the weights' growth carries the logit far from 0."""
    return penalty.exact(*logistic(a, 1.0), keep=keep), penalty.exact(
        *logistic(2 * a, 2.0), keep=keep
    )


@identity(**DROPPED, **FALSE)
def fourth_cumulant_without_its_six(a, keep):
    """Everywhere, by one part in a million."""
    v = (1 - keep) / keep
    cumulant = v * (1 - 6.000001 * keep * (1 - keep)) / keep**2
    return noise(lambda s: s**4, a, keep), cumulant * (a**4).sum() + 3 * (v * (a @ a)) ** 2


@inequality(**VECTOR)
def szarek(a):
    return jnp.linalg.norm(a) / jnp.sqrt(2), noise(jnp.abs, a)


@inequality(**VECTOR)
def tomaszewski(a):
    return 0.5, noise(lambda s: s**2 <= a @ a, a)


@inequality(**VECTOR)
def littlewood_offord(a):
    return noise(lambda s: s == 0, a) * (jnp.abs(a).min() > 0), 0.5


@identity(**DROPPED)
def fourth_moment(a, keep):
    v = (1 - keep) / keep
    cumulant = v * (1 - 6 * keep * (1 - keep)) / keep**2
    return noise(lambda s: s**4, a, keep), cumulant * (a**4).sum() + 3 * (v * (a @ a)) ** 2


@identity(**DROPPED)
def noise_has_mean_zero(a, keep):
    return noise(lambda s: s, a, keep), 0


@inequality(**PAIR)
def cauchy_schwarz(a, b):
    return (a @ b) ** 2, (a @ a) * (b @ b)


@inequality(**PAIR)
def softmax_contracts_by_half(a, b):
    return jnp.linalg.norm(jax.nn.softmax(a) - jax.nn.softmax(b)), jnp.linalg.norm(a - b) / 2


@inequality(**VECTOR)
def samuelson(a):
    return jnp.abs(a - a.mean()).max(), (len(a) - 1) ** 0.5 * a.std()


@inequality(**VECTOR)
def median_within_a_deviation(a):
    return jnp.abs(a.mean() - jnp.median(a)), a.std()


@inequality(**POSITIVE)
def means(a):
    return jnp.exp(jnp.log(a).mean()), a.mean()


@inequality(m=Real("d", "d"))
def hadamard(m):
    return jnp.linalg.det(m) ** 2, (m**2).sum(1).prod()


@inequality(m=Real("n", "d"))
def spectral_below_frobenius(m):
    return jnp.linalg.norm(m, 2), jnp.linalg.norm(m)


@identity(m=Real("d", "d"), b=Real("d"))
def solving_undoes_a_product(m, b):
    return jnp.linalg.solve(m, m @ b), b


@inequality(x=Real(low=0, high=1))
def floor_is_below(x):
    return jnp.floor(100 * x) / 100, x


@identity(x=Real(low=0, high=35))
def log_of_a_saturated_sigmoid(x):
    return jnp.log(1 - jax.nn.sigmoid(x)), -jax.nn.softplus(x)


@inequality(a=Real("d"), b=Real(), keep=Keep())
def logistic_bound(a, b, keep):
    return penalty.exact(*logistic(a, b), keep=keep), (1 - keep) / keep * (a @ a) / 8


@identity(a=Real("d"), b=Real(), keep=Keep())
def logistic_penalty_by_its_masks(a, b, keep):
    mean = a.sum() + b
    by_masks = noise(lambda s: jax.nn.softplus(mean + s), a, keep) - jax.nn.softplus(mean)
    return penalty.exact(*logistic(a, b), keep=keep), by_masks
