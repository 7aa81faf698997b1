import jax
import numpy as np
import pytest

import dropreg
from dropreg import Regularizer, Setting
from dropreg.training.spaces import choose_path

KEY = jax.random.key(0)
MODEL = dropreg.MLP((6, 5), 3, batch_norm=True)
EVERYTHING = Regularizer(
    keep=0.7, l2=0.01, weight_decay=0.02, l1={"output": 0.01}, max_norm={"hidden_0": 1.3}
)


def wide_data(kind):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(30, 90)), rng.integers(3, size=30)
    if kind == "duplicates":
        x[10:20], x[25], x[3] = x[:10], x[0], 0
    elif kind == "centred":
        x -= x.mean(0)
    elif kind == "scales":
        x *= np.logspace(-4, 3, 90)
    elif kind == "rank 3":
        x = x[:, :3] @ x[:3]
    return x, y


def iterates(model, x, y, row_space, **options):
    seen = []
    fitted = dropreg.fit(
        KEY,
        model,
        x[:22],
        y[:22],
        validation=(x[22:], y[22:]),
        epochs=5,
        batch_size=8,
        row_space=row_space,
        monitor=lambda so_far: seen.append(so_far.variables) or {},
        **options,
    )
    assert fitted.path == ("row_space" if row_space else "direct")
    return seen, fitted.history


def assert_paths_agree(tolerance, *arguments, **options):
    reduced, direct = (iterates(*arguments, row_space, **options) for row_space in (True, False))
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, tolerance, tolerance), reduced, direct
    )
    kernels = [jax.tree.leaves(variables["params"])[1] for variables in direct[0]]
    assert np.abs(kernels[-1] - kernels[0]).max() > 10 * tolerance


@pytest.mark.parametrize(("double", "tolerance"), [(True, 1e-10), (False, 2e-4)])
@pytest.mark.parametrize("kind", ["plain", "duplicates", "centred", "scales", "rank 3"])
def test_iterates_equal_the_direct_paths(kind, double, tolerance):
    with jax.enable_x64(double):
        assert_paths_agree(tolerance, MODEL, *wide_data(kind), regularizer=EVERYTHING, momentum=0.9)


def test_two_branches_under_unit_norm_on_scaled_genotypes(monkeypatch):
    monkeypatch.setattr("dropreg.training.scaling._BLOCK_ENTRIES", 70)
    rng = np.random.default_rng(0)
    x = rng.choice(np.array([0, 1, 2, -127], np.int8), (30, 91), p=[0.4, 0.3, 0.25, 0.05])
    assert_paths_agree(
        1e-4,
        dropreg.ResidualConcat(width=4, depth=2),
        x,
        rng.integers(2, size=30),
        regularizer=Regularizer(l1=0, unit_norm=True),
        standardize=dropreg.Standardize(missing=-127),
        learning_rate=0.1,
    )


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        (Setting(MODEL, optimizer="adam"), "only SGD"),
        (Setting(MODEL, regularizer=Regularizer(l1=0.1)), "L1"),
        (Setting(MODEL, regularizer=Regularizer(input_keep=0.9)), "input dropout"),
        (Setting(dropreg.LogisticRegression(), regularizer=Regularizer(keep=0.9)), "input dropout"),
        (Setting(dropreg.JointAutoencoder((3,), 3)), "decoder"),
    ],
)
def test_inexact_cases_stay_direct(setting, reason):
    path, why = choose_path(setting, 30, 90)
    assert path == "direct"
    assert reason in why
