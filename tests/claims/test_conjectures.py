"""Users' conjectures: what the search must find, and what it must not."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dropreg
from dropreg import claims
from dropreg.claims import Keep, Labels, Real
from dropreg.cli.main import main

LINEAR = {"x": Real("d"), "w": Real("d"), "keep": Keep()}


def run(conjecture, **options):
    return dropreg.verify(conjecture, **options)[conjecture.name]


def variance(x, w, keep):
    return claims.mean_over_masks(lambda xi: ((xi - 1) * x @ w) ** 2, x.shape, keep=keep)


def closed_form(x, w, keep):
    return (1 - keep) / keep * (x**2 * w**2).sum()


def one_sample(key, x, w, keep):
    return ((jax.random.bernoulli(key, keep, x.shape).astype(float) / keep - 1) * x @ w) ** 2


def test_mean_over_masks_matches_the_moments_and_their_gradient(x64):
    weights, keep = np.arange(1.0, 11).reshape(2, 5), np.linspace(0.3, 0.9, 5)

    def square(keep):
        return claims.mean_over_masks(lambda xi: (xi * weights).sum() ** 2, (2, 5), keep=keep)

    value, slope = jax.jit(jax.value_and_grad(square))(keep)
    np.testing.assert_allclose(value, 55**2 + (weights**2 * (1 - keep) / keep).sum(), rtol=1e-12)
    np.testing.assert_allclose(slope, -(weights**2).sum(0) / keep**2, rtol=1e-9)
    with pytest.raises(ValueError, match="21 units are too many"):
        claims.mean_over_masks(jnp.sum, 21, keep=0.5)


@pytest.mark.slow
def test_a_true_identity_holds_at_every_seed():
    true = claims.identity(**LINEAR)(
        lambda x, w, keep: (variance(x, w, keep), closed_form(x, w, keep))
    )
    for seed in range(5):
        assert claims.check(true, seed=seed).could_miss.relative < 1e-6


def test_the_search_finds_a_false_bound_that_random_instances_miss():
    @claims.inequality(**LINEAR, sizes={"d": 12}, expected="refuted")
    def within_a_factor_of_l2(x, w, keep):
        """The true constant is the number of inputs, when one of them has all the weight."""
        l2 = (1 - keep) / keep * (x**2).mean() * (w**2).sum()
        return closed_form(x, w, keep), 11.5 * l2

    for seed in range(3):
        result = claims.check(within_a_factor_of_l2, seed=seed)
        assert all(each.verdict == "holds" for each in result.explored)
        x, w = (result.counterexample.instance[name] for name in "xw")
        assert (x**2 * w**2).sum() > 11.5 * (x**2).mean() * (w**2).sum()
        assert np.count_nonzero(x) == np.count_nonzero(w) == 1


@pytest.mark.slow
def test_cancellation_does_not_refute_a_true_identity():
    @claims.identity(x=Real("d"))
    def badly_rounded(x):
        return (x + 1e9) ** 2 - 1e18 - 2e9 * x, x**2

    @claims.identity(x=Real("d"))
    def float32_inside(x):
        return jnp.exp(x.astype("float32")).astype(float), jnp.exp(x)

    @claims.identity(x=Real(low=0, high=35))
    def rounded_in_steps(x):
        return jnp.log(1 - jax.nn.sigmoid(x)), -jax.nn.softplus(x)

    assert dropreg.verify([badly_rounded, float32_inside, rounded_in_steps]).counts["refuted"] == 0


@pytest.mark.slow
def test_sampling_refutes_true_conjectures_no_more_often_than_stated():
    true = claims.identity(**LINEAR)(
        lambda key, x, w, keep: (one_sample(key, x, w, keep), closed_form(x, w, keep))
    )
    results = [run(true, seed=seed, false_alarm=0.05, num_samples=4) for seed in range(30)]
    assert sum(each.verdict == "refuted" for each in results) <= 4  # 30 × 0.05, and its deviation
    # Without fresh samples, the same noise would have refuted it.
    assert any(abs(c.violation) > 3 * c.stderr for each in results for c in each.explored)
    assert results[0].verdict == "inconclusive"
    assert results[0].could_miss.relative > 0.1
    assert claims.check(true, num_samples=1024).could_miss.relative < 0.1


def test_a_false_sampled_identity_is_confirmed_on_fresh_samples():
    @claims.identity(x=Real(2), w=Real(2), keep=Keep(), expected="refuted")
    def lost_factor(key, x, w, keep):
        return one_sample(key, x, w, keep), keep * closed_form(x, w, keep)

    found = claims.check(lost_factor, num_samples=16).counterexample
    assert found.instance.source == "shrunk"
    assert abs(found.left - closed_form(**found.instance.arrays)) < 5 * found.stderr


def test_a_mean_carried_by_rare_samples_is_not_a_refutation():
    @claims.identity(s=Real(low=6, high=8))
    def log_normal_mean(key, s):
        return jnp.exp(s * jax.random.normal(key)), jnp.exp(s**2 / 2)

    @claims.inequality(s=Real(low=6, high=8))
    def false_but_never_seen_to_be(key, s):
        return jnp.exp(s * jax.random.normal(key)), jnp.exp(s**2 / 2) / 2

    for result in dropreg.verify([log_normal_mean, false_but_never_seen_to_be], num_samples=4):
        assert result.verdict == "inconclusive"
        assert "rare samples" in result.notes[-1]


def test_a_noisy_entry_is_not_hidden_by_precise_ones():
    @claims.identity(x=Real(low=1, high=2))
    def one_is_noise(key, x):
        return x + jnp.array([1e-3, 1e-3, 1e3]) * jax.random.normal(key, (3,)), x * jnp.array(
            [1, 1, 1.5]
        )

    assert run(one_is_noise, num_samples=16).verdict == "inconclusive"


@pytest.mark.parametrize(("power", "verdict"), [(3, "holds"), (4, "refuted")])
def test_an_order_of_convergence(power, verdict):
    @claims.order(power, mu=Real(), keep=Keep())
    def taylor(t, mu, keep):
        mean = claims.mean_over_masks(lambda xi: jnp.exp(mu + t * (xi - 1)), (), keep=keep)
        return mean, jnp.exp(mu) * (1 + t**2 * (1 - keep) / keep / 2)

    for seed in range(10):
        result = run(taylor, seed=seed)
        assert result.verdict == verdict
        assert np.median([each.right for each in result.comparisons]) == pytest.approx(3, abs=0.02)


def test_a_kink_that_is_cleared_at_last_does_not_refute_an_order():
    @claims.order(3, margin=Real(low=1e-6, high=1e-5))
    def kinked(t, margin):
        return jax.nn.relu(t - margin) + 1e-3 * t**3, 0.0

    @claims.order(2, x=Real(low=-1, high=1))
    def near_its_kink(t, x):
        return jax.nn.relu(t - 1e-4 + 2e-5 * x), t**2

    @claims.order(2, w=Real())
    def central_difference(t, w):
        return w * (jnp.sin(1 + t) - jnp.sin(1 - t)) / (2 * t), w * jnp.cos(1.0)

    assert len(claims.check(kinked).comparisons) == 64
    assert dropreg.verify([near_its_kink, central_difference]).counts["refuted"] == 0


def test_undefined_sides_are_inconclusive_and_fail_a_check():
    logarithm = claims.inequality(x=Real())(lambda x: (jnp.log(x), x))
    with pytest.raises(AssertionError, match=r"inconclusive[\s\S]*NaN or infinite on \d+"):
        claims.check(logarithm)


FILE = """
import jax.numpy as jnp
from dropreg import claims

print("loading")

@claims.inequality(x=claims.Real("d"), y=claims.Labels("d"))
def mean_below_one(x, y):
    return (x * y.astype(float)).mean(), 1.0

@claims.identity(x=claims.Real())
def broken(x):
    raise KeyError("oops")
"""


def test_a_file_is_searched_shrunk_saved_and_replayed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(FILE)
    assert main(["verify", "mine.py", "relu-penalty-depth", "--json"]) == 1
    false, broken, other = json.loads(capsys.readouterr().out)["claims"]
    assert [each["verdict"] for each in (false, broken, other)] == ["refuted", "error", "holds"]
    assert broken["error"] == "KeyError: 'oops' (mine.py, line 13)"
    assert false["counterexample"]["arrays"] in [{"x": [x], "y": [1]} for x in (1.5, 2.0, 3.0)]

    assert main(["verify", "mine.py", "--replay", false["saved"], "--json"]) == 1
    (again,) = json.loads(capsys.readouterr().out)["claims"]
    assert again["counterexample"]["left"] == false["counterexample"]["left"]
    (tmp_path / "mine.py").write_text(FILE.replace("1.0", "3.0"))
    assert main(["verify", "mine.py", "--replay", false["saved"]]) == 0
    (tmp_path / "mine.py").write_text(FILE.replace('Real("d")', 'Real("d", high=1)'))
    assert main(["verify", "mine.py", "--replay", false["saved"]]) == 1
    assert "outside the range" in capsys.readouterr().out
    assert main(["verify", "--replay", false["saved"]]) == 2
    assert main(["verify", "--replay", "mine.py"]) == 2
    assert "is damaged, or is not a dropreg counterexample" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [("x = 1", "defines no conjecture"), ("\n1 / 0", "ZeroDivisionError: .* line 2")],
)
def test_a_bad_file_names_the_cause(text, message, tmp_path):
    (tmp_path / "bad.py").write_text(text)
    with pytest.raises(ValueError, match=message):
        dropreg.verify(tmp_path / "bad.py")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x, "returns (left, right)"),
        (lambda x: (x[:, None], x), "different shapes"),
        (lambda x: (x.astype("float16"), x), "float64"),
        (lambda x: (np.asarray(x), x), "TracerArrayConversionError"),
    ],
)
def test_bad_sides_are_an_error(function, message):
    assert message in run(claims.identity(x=Real(2))(function)).error


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: claims.identity(x=Real())(lambda y: y), "takes y, but must take x"),
        (lambda: claims.order(2, x=Real())(lambda x: x), "must take t, x"),
        (lambda: claims.identity(x=3), "x must be a Real"),
        (lambda: claims.identity(lambda x: x), "positional"),
        (lambda: claims.identity(x=Real("d"), sizes={"n": 2}), "unknown axis 'n'"),
        (lambda: claims.identity(x=Real(), sides="penalty"), "pair of strings"),
        (lambda: Keep(low=0), "must lie in (0, 1]"),
        (lambda: Real(low=1, high=0), "in order"),
        (lambda: Labels(classes=0), "classes"),
    ],
)
def test_a_bad_declaration_names_the_cause(declare, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        declare()
