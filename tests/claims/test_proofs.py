"""Proofs in exact arithmetic, and the two arithmetics against JAX's own values."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dropreg
from dropreg import claims, penalty
from dropreg.claims import PSD, Keep, Labels, Orthogonal, Real, Simplex, Unit
from dropreg.claims.arithmetic import intervals
from dropreg.claims.catalogue import CLAIMS
from dropreg.claims.proofs import prove
from dropreg.claims.sweep import all_sizes
from dropreg.claims.theorems.algebra import IDENTITIES

pytestmark = pytest.mark.usefixtures("x64")


def outcome(function, **variables):
    return prove(claims.identity(**variables)(function).trial, {})


@pytest.mark.parametrize("name", IDENTITIES)
def test_the_catalogues_identities_are_proved_and_spoiled_ones_are_not(name):
    identity, sizes = CLAIMS[name].identity, all_sizes(IDENTITIES[name].sizes)
    assert {prove(identity.trial, each) for each in sizes} == {"proved"}

    def scaled(**point):
        left, right = identity.function(**point)
        return left, 1.000001 * right

    def keep_for_drop(**point):
        swapped = point | {"keep": 1 - point["keep"]}
        return identity.function(**point)[0], identity.function(**swapped)[1]

    depends = "keep" in identity.variables and name != "inference-gap-linear"
    for spoiled in [scaled] + [keep_for_drop] * depends:
        trial = dataclasses.replace(identity.trial, function=spoiled, _traces={})
        assert prove(trial, sizes[len(sizes) // 2]) == "not proved"


def test_a_users_identity_is_proved_at_every_size_and_reported():
    @claims.identity(x=Real("d"), w=Real("d"), keep=Keep())
    def variance(x, w, keep):
        found = claims.mean_over_masks(lambda xi: ((xi - 1) * x @ w) ** 2, x.shape, keep=keep)
        return found, (1 - keep) / keep * (x**2 @ w**2)

    report = dropreg.verify([variance, "logistic-bound", "variance-shift"])
    own, bound, shift = (each["proof"] for each in report.to_dict()["claims"])
    assert (own["sizes"], bound) == ([{"d": size} for size in range(1, 13)], None)
    assert shift["sizes"][-1] == {"n": 6}
    assert "Proved in exact arithmetic at d = 1 to 12" in str(report)


def test_the_librarys_own_closed_form_is_proved():
    def sides(x, w, keep):
        found = penalty.exact(dropreg.Head(w), x, jnp.zeros((2, 1)), keep=keep)
        return found, (1 - keep) / keep * (x**2).mean(0) @ w[:, 0] ** 2

    assert outcome(sides, x=Real(2, 3), w=Real(3, 1), keep=Keep()) == "proved"


@pytest.mark.parametrize(
    ("variable", "function", "expected"),
    [
        (Unit(3), lambda v: (v @ v, 1), "proved"),
        (Real(3), lambda v: (v @ v, 1), "not proved"),
        (Simplex(3), lambda v: (v[0], 1 - v[1:].sum()), "proved"),
        (PSD(3), lambda v: (v, v.T), "proved"),
        (Orthogonal(3), lambda v: ((v @ v.T).trace(), 3), "proved"),
        (Orthogonal(3, 2), lambda v: (v @ v.T, jnp.eye(3)), "not proved"),
        (Labels(2), lambda v: (v * v, v), "proved"),
        (Labels(2, classes=3), lambda v: (v * v, v), "not proved"),
        (Real(3, 3), lambda v: (v @ jnp.linalg.inv(v), jnp.eye(3)), "proved"),
        (Real(3), lambda v: (((v / jnp.linalg.norm(v)) ** 2).sum(), 1), "proved"),
        (Real(), lambda v: (jnp.sqrt(v**2), v), "not proved"),
        (Real(), lambda v: (jnp.abs(v), v), "not rational"),
        (Real(low=0), lambda v: (jnp.abs(v), v), "proved"),
        (Real(low=0), lambda v: (jnp.where(v > 0, 1.0, 0.0), 1), "not rational"),
        (Real(), lambda v: (jnp.exp(v), jnp.exp(v)), "not rational"),
        (Real(), lambda v: (0.1 * v + 0.2 * v, 0.3 * v), "proved"),
        (
            Keep(),
            lambda v: (
                claims.mean_over_masks(lambda m: 1 / (1 + m), (), keep=v),
                1 - v + v**2 / (1 + v),
            ),
            "proved",
        ),
        (Keep(), lambda v: (claims.mean_over_masks(lambda m: m > 0, (), keep=v), v), "proved"),
        (
            Keep(),
            lambda v: (
                jax.grad(lambda p: claims.mean_over_masks(jnp.square, (), keep=p))(v),
                -1 / v**2,
            ),
            "proved",
        ),
    ],
    ids=range(19),
)
def test_what_is_proved(variable, function, expected):
    assert outcome(function, v=variable) == expected


@pytest.mark.parametrize(
    "function",
    [
        lambda m: jax.nn.log_softmax(m) @ jnp.tanh(m.T) - jnp.maximum(m, 0.3).cumsum(1)[::-1],
        lambda m: jnp.sort(m.ravel())[jnp.array([0, 4])] + jnp.diag(m)[:2] ** 3 / jnp.abs(m).max(),
        lambda m: jnp.linalg.solve(m, m[0]) + jnp.linalg.eigvalsh(m + m.T) * jnp.linalg.det(m),
        lambda m: jax.lax.scan(lambda c, r: (c * r + 1, c.prod()), m[0], m, reverse=True)[1],
        lambda m: (
            m.at[1, 2].set(jnp.floor(7 * m[0, 0]))
            * jnp.where(m > 0, jnp.abs(m) ** 0.3, jnp.sign(m))
        ),
        lambda m: jnp.einsum("bij,bkj->bik", jnp.stack([m, m.T]), jnp.stack([m, -m])).mean((0, 2)),
        lambda m: (
            jax.scipy.stats.norm.sf(m) + jnp.pad(m[1:], [(0, 1), (0, 0)], constant_values=2.0)
        ),
    ],
    ids=range(7),
)
def test_intervals_are_narrow_and_hold_jaxs_values(function):
    for m in np.random.default_rng(0).normal(size=(3, 3, 3)):
        read = lambda found: (intervals.midpoints(found), intervals.radii(found))  # noqa: E731
        (centre, radius), sure = intervals.enclose(jax.make_jaxpr(function)(m), [(m, 0)], read)
        np.testing.assert_allclose(centre, function(jnp.asarray(m)), rtol=1e-10, atol=1e-13)
        assert sure
        assert radius.max() < 1e-8
