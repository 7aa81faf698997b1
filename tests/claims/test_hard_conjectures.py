"""Jumps, ties, tiny sides, sizes, hypotheses, constrained variables, constants and data."""

from fractions import Fraction

import conjecture_set
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm

import dropreg
from dropreg import claims, penalty
from dropreg.claims import PSD, Keep, Labels, Orthogonal, Real, Simplex, Unit, mean_over_masks

SMALL = {"sizes": {"d": range(1, 5)}}

pytestmark = pytest.mark.usefixtures("users_mix_types")


def run(conjecture, **options):
    return dropreg.verify(conjecture, **options)[conjecture.name]


def signs(function, a):
    return mean_over_masks(lambda xi: function((xi - 1) @ a), a.shape, keep=0.5)


@pytest.mark.parametrize(
    "name",
    [
        *("littlewood_offord_quarter", "skewness_is_bounded", "argmax_is_unique", "sign_squared"),
        *("rounding_is_half_up", "near_zero", "tiny_sides", "small_determinants"),
        *("floor_is_below", "log_of_a_saturated_sigmoid", "means", "solving_undoes_a_product"),
        *("noise_has_mean_zero", "samuelson"),
    ],
)
def test_claims_of_the_benchmark(name):
    claims.check(getattr(conjecture_set, name))


def test_a_jump_is_not_rounding_error():
    result = run(claims.inequality(x=Real(low=0, high=1))(lambda x: (jnp.ceil(100 * x), 100 * x)))
    assert result.verdict == "refuted"
    assert Fraction(str(result.counterexample.instance["x"])) * 100 % 1 > 0


def test_the_first_size_that_fails_is_reported():
    result = run(claims.inequality(a=Unit("d"))(lambda a: (signs(lambda s: s**4, a), 2.5)))
    assert result.searched.first_failing == {"d": 5}  # the largest value is 3 − 2/d
    assert "a of length 1, at d = 1 to 5" in str(result.searched and dropreg.verify(result.claim))


def test_a_size_at_which_the_function_is_undefined_is_left_out():
    @claims.inequality(a=Real("d"), **SMALL)
    def sample_variance(a):
        return a.var(), a.var(ddof=1) + 0 * jnp.reshape(a, (len(a) * (len(a) != 3),)).sum()

    result = claims.check(sample_variance)
    assert result.searched.sizes == [{"d": 2}, {"d": 4}]
    assert "not defined at d = 1, 3" in result.notes[0]


def test_a_violation_that_is_excused_or_a_search_of_nothing_is_inconclusive():
    slight = claims.inequality(x=Real(low=1))(lambda x: (x * (1 + 1e-10), x))
    zeros = claims.inequality(x=Real())(lambda x: (jnp.where(x > 5, x, 0), 0 * x))
    unmet = claims.inequality(x=Real(), assume=lambda x: x > 5)(lambda x: (x, 0))
    assert [run(each).verdict for each in (slight, zeros, unmet)] == ["inconclusive"] * 3
    allowed = claims.inequality(x=Real(low=1), rtol=1e-9)(slight.function)
    assert run(allowed).verdict == "holds"


def test_tiny_sides_from_the_library_are_compared_relatively():
    @claims.inequality(a=Real(1, 1), mu=Real(low=30, high=40), keep=Keep(low=0.8))
    def saturated(a, mu, keep):
        case = dropreg.Head(a, mu - a.sum(), "sigmoid", "cross_entropy"), jnp.ones((1, 1)), [1]
        return penalty.exact(*case, keep=keep), penalty.taylor(*case, keep=keep)

    assert run(saturated).verdict == "refuted"


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "verdict"), [(1, "inconclusive"), (1.3, "refuted")])
def test_the_librarys_quadrature_error_refutes_nothing(factor, verdict):
    @claims.identity(w=Real(low=0.5, high=1), keep=Keep(low=0.5, high=0.8))
    def two_classes_are_a_sigmoid(w, keep):
        def by(kernel, bias, activation):
            head = dropreg.Head(w * jnp.array([kernel]), bias, activation, "cross_entropy")
            return penalty.gaussian(head, jnp.ones((1, 1)), [1], keep=keep, num_points=1024)

        return by([1.0, 0, 0.5], [0, 0, -60], "softmax") - factor * by([1.0], 0, "sigmoid"), 0

    assert run(two_classes_are_a_sigmoid).verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(0.9, "refuted"), (1.1, "holds")])
def test_the_search_steers_into_a_thin_assumption(factor, verdict):
    def white(x):
        return abs(x.T @ x / 8 - np.eye(3)).max() < 1e-3

    @claims.inequality(x=Real(8, 3), w=Real(3), assume=white)
    def like_l2(x, w):
        return (x**2).mean(0) @ w**2, factor * w @ w

    result = run(like_l2)
    assert result.verdict == verdict
    assert result.searched.met < 20 < result.searched.steered
    assert all(white(each.instance["x"]) for each in result.comparisons)


@pytest.mark.parametrize(
    ("variable", "low", "value", "high"),
    [
        (PSD("d"), 0, lambda c: c[0, 0] * c[-1, -1] - c[0, -1] ** 2, 9),
        (Unit("d"), 1, lambda w: jnp.abs(w).sum(), 2),
        (Simplex("d"), 0.25, lambda p: p @ p, 1),
        (Orthogonal("d"), -4, jnp.trace, 4),
    ],
    ids=["PSD", "Unit", "Simplex", "Orthogonal"],
)
def test_constrained_variables_reach_their_extremes_and_no_further(
    variable, low, value, high, tmp_path
):
    def chain(low, high):
        return claims.inequality(v=variable, sizes={"d": 4})(lambda v: (low, value(v), high))

    claims.check(chain(low, high))
    for link, false in enumerate([chain(low + 1e-3, high), chain(low, high - 1e-3)]):
        report = dropreg.verify(false, save_to=tmp_path)
        assert report[false.name].counterexample.link == link
        assert run(false, replay=report.saved[false.name]).verdict == "refuted"


@pytest.mark.slow
def test_a_minimiser_is_used_only_where_it_is_optimal():
    def ridge(factor):
        @claims.identity(x=Real(3, 2), y=Real(3), keep=Keep(), assume=lambda x: (x**2).sum(0) > 0.1)
        def best_under_dropout(x, y, keep):
            def loss(w):
                return mean_over_masks(lambda xi: ((x @ (xi * w) - y) ** 2).sum(), 2, keep=keep)

            gram = x.T @ x * (1 + factor * (1 - keep) / keep * jnp.eye(2))
            return claims.minimiser(loss, jnp.zeros(2)), jnp.linalg.solve(gram, x.T @ y)

        return best_under_dropout

    assert [run(ridge(factor)).verdict for factor in (1, 1.01)] == ["holds", "refuted"]
    with jax.enable_x64(True):
        for unsolved in (lambda w: -(w**2)), (lambda w: jnp.abs(w - 0.3)), (lambda w: w):
            assert np.isnan(claims.minimiser(unsolved, 0.0))
        assert claims.minimiser(lambda w: (w**2 - 1) ** 2 + w / 10, -0.5) < -1
        assert jax.grad(lambda a: claims.minimiser(lambda w: jnp.exp(w) - a * w, 0.0))(
            4.0
        ) == pytest.approx(0.25)


@pytest.mark.slow
def test_best_constants():
    szarek = claims.inequality(a=Unit("d"), **SMALL)(lambda a: (1, signs(jnp.abs, a)))
    found = claims.best_constant(szarek)
    assert (found.on_left, found.sizes) == (pytest.approx(0.5**0.5, abs=1e-9), {"d": 2})

    @claims.inequality(a=Unit("d"), u=Real(low=0, high=3), **SMALL)
    def tail(a, u):
        return signs(lambda s: s >= u, a), norm.sf(u)

    found = claims.best_constant(tail)
    assert found.on_right == pytest.approx(0.25 / float(norm.sf(2**0.5)), abs=1e-4)
    assert found.instance["u"] == pytest.approx(2**0.5, abs=1e-4)
    with pytest.raises(ValueError, match="right side is negative"):
        claims.best_constant(claims.inequality(x=Real())(lambda x: (x, x)))


@pytest.mark.parametrize(
    ("function", "hint"),
    [(lambda x: (x if x > 0 else -x, 3), "jnp.where"), (lambda x: (np.exp(x), 3), "jax.numpy")],
    ids=["if", "NumPy"],
)
def test_code_that_cannot_be_traced_gets_a_hint(function, hint):
    assert hint in run(claims.inequality(x=Real())(function)).error


def test_conjectures_run_on_data(tmp_path):
    rows = [f"{1 + row % 5},{row % 3 + 4 * (row % 2) + 1},{'ab'[row % 2]}" for row in range(40)]
    (tmp_path / "mine.csv").write_text("\n".join(["u,v,kind", *rows]))
    data, variables = (
        dropreg.read(tmp_path / "mine.csv", "kind", use=["v"]),
        {"x": Real("n", "d"), "y": Labels("n")},
    )
    positive = claims.inequality(**variables, w=Real("d", low=0), name="a")(
        lambda x, y, w: (0, x @ w + y)
    )
    aligned = claims.inequality(**variables, name="b")(lambda x, y: (x.max(1), 0.9 + y))
    free = claims.inequality(w=Real(), name="c")(lambda w: (w, 3))
    assert run(positive).verdict == "refuted"
    report = dropreg.verify([positive, aligned, free], data=data)
    assert ([each.verdict for each in report], report.skipped) == (["holds", "refuted"], ("c",))
    assert max(each["d"] for each in report["a"].searched.sizes) == 2
