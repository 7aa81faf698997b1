"""Infinities, cancellation, underflow, flat minima, casts, labels, kinks and narrow ridges."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.sparse.linalg import cg
from jax.scipy.special import xlogy
from scipy.linalg import hilbert, invhilbert

import dropreg
from dropreg import claims
from dropreg.claims import Keep, Labels, Real, Simplex, identity, inequality, minimiser
from dropreg.claims.arithmetic import intervals
from dropreg.claims.exact_search import ExactSearch
from dropreg.claims.proofs import prove
from dropreg.claims.space import SearchSpace

pytestmark = pytest.mark.usefixtures("users_mix_types")


def run(conjecture):
    return dropreg.verify(conjecture)[conjecture.name]


@pytest.mark.parametrize(
    "terms",
    [lambda p, q: xlogy(p, p) - xlogy(p, q), lambda p, q: p * jnp.log(p / q)],
    ids=["logarithm of 0", "division by 0"],
)
def test_an_infinite_side_refutes(terms):
    found = run(inequality(p=Simplex(2), q=Simplex(2))(lambda p, q: (terms(p, q).sum(), 1000)))
    assert (found.counterexample.left, found.counterexample.instance["q"].min()) == (np.inf, 0)


@pytest.mark.parametrize(
    ("x", "function", "verdict"),
    [
        (Real(low=0, high=800), lambda x: (jnp.log(jnp.exp(x) + 1), x + 1), "holds"),
        (Real(low=-1, high=0), lambda x: (1 / x, 0), "holds"),
        (Real(low=0, high=1), lambda x: (jnp.log(1 / (1 - x)), 1000), "inconclusive"),
        (Real(low=0, high=1e-9), lambda x: (1 - jnp.cos(x), x**2 / 4), "refuted"),
        (Real(2, low=0, high=1e-9), lambda x: (1 - jnp.cos(x.sort()), x @ x / 4), "refuted"),
        (Real(low=0, high=50), lambda x: (jnp.exp(-x) / 2, jnp.log(1 + jnp.exp(-x))), "holds"),
        (Real(low=704, high=706), lambda x: (2 * jnp.exp(-x), jnp.exp(-x)), "refuted"),
        (Real(), lambda x: (1e-306 * x, 0), "refuted"),
        (Real(low=0, high=900), lambda x: (jnp.exp(-x), jnp.exp(-2 * x) * jnp.exp(x)), "holds"),
    ],
    ids=[
        *("overflow", "pole of the other sign", "pole that no float nears"),
        *("cancellation", "cancellation after a sort", "harmless cancellation"),
        *("tiny sides", "tiny against 0", "underflow"),
    ],
)
def test_the_limits_of_float64_do_not_decide(x, function, verdict):
    assert run(inequality(x=x)(function)).verdict == verdict


@pytest.mark.parametrize(
    ("size", "loss", "factor", "verdict"),
    [
        (1, lambda error: error[0] ** 4, 1, "holds"),
        (1, lambda error: error[0] ** 4, 1.001, "refuted"),
        (2, lambda error: error**2 @ np.array([1e12, 1e-8]), 1, "holds"),
    ],
    ids=["flat", "flat and false", "badly scaled"],
)
def test_a_minimisers_error_refutes_nothing(size, loss, factor, verdict):
    @identity(a=Real(size))
    def least_at_a(a):
        return minimiser(lambda w: loss(w - a), jnp.zeros(size)), factor * a

    assert run(least_at_a).verdict == verdict


def test_a_symmetry_is_no_error_of_the_minimiser():
    @identity(a=Real(low=1))
    def factorised(a):
        return minimiser(lambda w: (w.prod() - a) ** 2, jnp.ones(2)).prod(), 1.001 * a

    assert run(factorised).verdict == "refuted"


def test_ridge_regression_holds_where_its_solution_is_all_but_0(x64):
    @identity(x=Real(2, 2), y=Real(2))
    def ridge(x, y):
        found = minimiser(lambda w: ((x @ w - y) ** 2).sum() + w @ w, jnp.zeros(2))
        return found, jnp.linalg.solve(x.T @ x + jnp.eye(2), x.T @ y)

    space = SearchSpace(ridge.trial, np.random.default_rng(0))
    points = space.draw(256, {}, awkward=True)
    found = ExactSearch(space).judge("random", points | {"x": 1e-8 * points["x"]}, audits=False)
    assert {each.verdict for each in found} == {"holds"}


SYSTEM = {"m": Real(2, 2), "b": Real(2)}


@pytest.mark.parametrize(
    ("variables", "function"),
    [
        ({"x": Real()}, lambda x: (x.astype("float32").astype(float), x)),
        ({"x": Real()}, lambda x: (x.astype(int), x)),
        ({"y": Labels()}, lambda y: ((200 * y).astype("int8"), 200 * y)),
        (SYSTEM, lambda m, b: (m @ m.T @ cg(m @ m.T, b, maxiter=1)[0], b)),
        (SYSTEM, lambda m, b: (m @ jax.scipy.linalg.solve(m, b, assume_a="pos"), b)),
    ],
    ids=["float32", "int", "int8", "cg", "half of a matrix"],
)
def test_casts_and_inexact_solvers_are_not_proved_away(variables, function, x64):
    assert prove(identity(**variables)(function).trial, {}) in ("not proved", "not rational")


def test_a_cast_that_loses_digits_does_not_hold():
    assert run(identity(x=Real())(lambda x: (x.astype("float32"), x))).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("classes", "function", "verdict"),
    [
        (3, lambda a, y: (a[y], jax.nn.one_hot(y, 3) @ a), "holds"),
        (2, lambda a, y: (jnp.where(y == 1, a, 0).sum(), y @ a), "holds"),
        (3, lambda a, y: (jnp.where(y == 1, a, 0).sum(), y @ a), "refuted"),
        (2, lambda a, y: ((y == 1).mean() * a, y.mean() * a), "holds"),
    ],
    ids=["index", "comparison", "false comparison", "mean of booleans"],
)
def test_labels_are_listed_in_a_proof(classes, function, verdict):
    result = run(identity(a=Real(3), y=Labels(3, classes=classes))(function))
    assert (result.verdict, result.proof is not None) == (verdict, verdict == "holds")


def test_a_mean_of_booleans_is_exact_or_gets_a_hint():
    exact = identity(a=Real(3))(lambda a: ((a > 0).mean(), (a > 0).sum() / 3))
    sampled = identity(p=Keep())(lambda key, p: (jax.random.bernoulli(key, p, (3,)).mean(), p))
    assert run(exact).verdict == "holds"
    assert ".mean(dtype=float)" in run(sampled).error


def test_a_proved_identity_holds_however_it_rounds():
    result = run(identity(a=Real(4))(lambda a: (a.var(), (a**2).mean() - a.mean() ** 2)))
    assert (result.verdict, result.proof.sizes) == ("holds", [{}])


def spread(t, z):
    return abs(z + t) + abs(z - t) + t**2, 2 * abs(z)


def tangent(t, z, slope):
    return jax.nn.relu(z + t) + t**2, jax.nn.relu(z) + t * slope


@pytest.mark.parametrize(
    ("function", "assume", "verdict"),
    [
        (lambda t, x: (jnp.sqrt(x @ x + t**2), jnp.sqrt(x @ x)), None, "refuted"),
        (lambda t, x: spread(t, x @ x - 2.1), None, "refuted"),
        (lambda t, x: spread(t, x @ x - 2.1), lambda x: x @ x != 2.1, "holds"),
        (lambda t, x: tangent(t, x[0] - 0.3, x[0] > 0.3), None, "refuted"),
        (lambda t, x: tangent(t, x[0] - 0.3, x[0] >= 0.3), None, "holds"),
        (
            lambda t, x: jax.lax.scan(lambda _, z: (0, spread(t, z - 0.3)), 0, x)[1],
            None,
            "refuted",
        ),
    ],
    ids=["at 0", "on a circle", "assumed away", "wrong slope", "right slope", "in a scan"],
)
def test_an_order_is_tried_at_kinks(function, assume, verdict):
    assert run(claims.order(2, x=Real(2), assume=assume)(function)).verdict == verdict


def rayleigh(size):
    return inequality(a=Real(size))(lambda a: (a @ a, a @ hilbert(size) @ a))


def test_the_best_constant_of_an_ill_conditioned_form():
    found = claims.best_constant(rayleigh(10))
    assert found.on_right == pytest.approx(np.linalg.eigvalsh(invhilbert(10))[-1], rel=1e-3)
    assert found.converged


def test_a_constant_that_is_out_of_reach_is_signalled():
    with pytest.warns(UserWarning, match="had not settled"):
        assert not claims.best_constant(rayleigh(14)).converged
    unbounded = inequality(x=Real(low=0, high=1))(lambda x: (-jnp.log(x), 1))
    assert claims.best_constant(unbounded).on_right == np.inf


def test_a_fault_in_the_search_is_an_error_and_not_a_size_left_out(monkeypatch):
    search = ExactSearch.at

    def faulty(self, sizes, *arguments, **options):
        if sizes["d"] == 2:
            raise ValueError("a fault")
        return search(self, sizes, *arguments, **options)

    monkeypatch.setattr(ExactSearch, "at", faulty)
    result = run(identity(a=Real("d"), sizes={"d": [1, 2]})(lambda a: (a, a)))
    assert result.verdict == "error"
    assert "a fault" in result.error


def test_an_order_leaves_out_a_size_at_which_it_raises():
    @claims.order(1, a=Real("d"), sizes={"d": [1, 2]})
    def pairs(t, a):
        return (a + t).reshape(-1, 2), a.reshape(-1, 2)

    result = claims.check(pairs)
    assert result.searched.sizes == [{"d": 2}]
    assert "not defined at d = 1" in result.notes[0]


@pytest.mark.parametrize("fill", [0, 2.5, None])
def test_an_index_out_of_range_gives_the_fill_value(fill, x64):
    def taken(a):
        return a.at[np.array([1, 5])].get(mode="fill", fill_value=fill)

    a = np.array([1.0, 2.0])
    found, _ = intervals.enclose(jax.make_jaxpr(taken)(a), [(a, 0)], intervals.midpoints)
    np.testing.assert_array_equal(found, [2, np.nan if fill is None else fill])
    claim = identity(a=Real(2))(lambda a: (taken(a).sum(), a[1] + (fill or 0)))
    assert prove(claim.trial, {}) == ("not rational" if fill is None else "proved")


@pytest.mark.parametrize(("dtype", "verdict"), [(None, "error"), (float, "holds")])
def test_a_hidden_float32_mean_refutes_no_sampled_conjecture(dtype, verdict):
    @claims.identity(x=claims.Real(), keep=claims.Keep())
    def mean_is_sum(key, x, keep):
        kept = jax.random.bernoulli(key, keep, (7,))
        return x * kept.mean(dtype=dtype), x * kept.sum() / 7

    (result,) = dropreg.verify(mean_is_sum)
    assert result.verdict == verdict
    assert dtype or "dtype=float" in result.error
