"""Extreme but legal input gives the right answer or a clear error."""

import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from network_oracle import KEEP, Case

import dropreg
from dropreg import penalty

KEY = jax.random.key(0)


@pytest.mark.slow
@pytest.mark.parametrize("keep", [1e-6, 1 - 1e-7])
def test_extreme_rates_are_enumerated_and_sampled_rightly(keep):
    head, case = oracles.random_case(("relu", "squared")), Case("relu")
    truths = oracles.penalty(*head, keep), case.change(case.loss, dict.fromkeys(KEEP, keep))
    for arguments, truth in zip((head, case.arguments), truths, strict=True):
        assert penalty.exact(*arguments, keep=keep) == pytest.approx(truth, rel=1e-4)
        estimate = penalty.monte_carlo(KEY, *arguments, keep=keep, num_samples=2**14)
        assert abs(estimate.mean - truth) < 4 * estimate.stderr < 0.6 * abs(truth)
    for options in {"variance_reduction": False}, {"masks": "shared"}:
        with pytest.warns(RuntimeWarning, match="may be too small.*use the default"):
            assert not penalty.monte_carlo(KEY, *head, keep=keep, **options).converged
    found = dropreg.mc_dropout(KEY, case.net, case.x, keep=keep, num_samples=2**14)
    rates, clean = dict.fromkeys(KEEP, keep), case.outputs(np.ones(8))
    mean = clean + case.change(case.outputs, rates)
    variance = case.mean(lambda xi: (case.outputs(xi) - mean) ** 2, rates)
    assert found.variance.sum() == pytest.approx(variance.sum(), rel=0.2)


def test_a_rare_outcome_is_sampled_once_it_is_drawn_often_enough():
    case = oracles.random_case(("relu", "squared"))
    estimate = penalty.monte_carlo(KEY, *case, keep=0.995, variance_reduction=False)
    assert abs(estimate.mean - oracles.penalty(*case, 0.995)) < 4 * estimate.stderr


def test_logits_of_ten_thousand():
    case = oracles.random_case(("sigmoid", "cross_entropy"), scale=1e4)
    assert penalty.exact(*case, keep=0.8) == pytest.approx(oracles.penalty(*case, 0.8), rel=1e-4)


@pytest.mark.parametrize("dtype", [np.int8, np.float16, jnp.bfloat16, bool])
def test_one_row_and_one_feature_of_any_type(dtype):
    gap = dropreg.l2_gap(dropreg.Head([[2.0]]), np.ones((1, 1), dtype), [[0.0]], keep=0.8)
    assert (gap.penalty, gap.strength, gap.gap) == pytest.approx((1, 0.25, 0))


def test_constant_inputs_teach_only_the_base_rate():
    x, y = np.full((8, 1), 7, np.float16), np.arange(8) % 4 == 0
    fitted = dropreg.fit(
        KEY, dropreg.LogisticRegression(), x, y, standardize=True, learning_rate=2.0
    )
    np.testing.assert_allclose(fitted.outputs(x + 1), 0.25, rtol=1e-4)


def test_ctrl_c_stops_a_command_and_leaves_no_file(tmp_path):
    command = [sys.executable, "-m", "dropreg", "compare", "iris"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE) as process:
        process.stderr.readline()  # the data has been read
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT
    assert list(tmp_path.iterdir()) == []


def test_a_kill_during_saving_leaves_the_old_file(tmp_path):
    script = """
import os, sys
from dropreg.training import storage
os.fsync = lambda _: os._exit(9)
storage.write(sys.argv[1], "model", {}, {})
"""
    (tmp_path / "model").write_bytes(b"old")
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "model"]).returncode == 9
    assert (tmp_path / "model").read_bytes() == b"old"


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_integers_past_32_bits_do_not_wrap(dtype):
    x, kernel, y = (
        np.array([[5_000_000_000], [7]], dtype),
        np.full((1, 1), 1e-9, "f"),
        np.zeros((2, 1)),
    )

    def dropped(x, key):
        return jnp.where(jax.random.bernoulli(key, 0.8, x.shape), x.astype("f") / 0.8, 0) @ kernel

    for model in dropreg.Head(kernel), dropreg.from_flax(dropped, loss="squared"):
        assert penalty.exact(model, x, y, keep=0.8) == pytest.approx(6.25 / 2)
        assert model.clean_loss(0 * x, x) == pytest.approx(25e18 / 2)
    hashed = dropreg.from_flax(lambda x, key: dropped(x % 1000, key), loss="squared")
    with pytest.raises(ValueError, match="integers that need 64 bits"):
        penalty.exact(hashed, x, y)


@pytest.mark.parametrize(("dtype", "start"), [(np.int64, 1.7e12), (np.int32, 2e9), (float, 1.7e12)])
def test_times_keep_their_spread(dtype, start, tmp_path):
    x, y = (start + np.arange(40)[:, None]).astype(dtype), np.arange(40) >= 20
    fitted = dropreg.fit(KEY, dropreg.LogisticRegression(), x, y, standardize=True, learning_rate=1)
    fitted.save(tmp_path / "model")
    assert (dropreg.load(tmp_path / "model").predict(x) == y.astype("i")).all()
    scaled = (np.arange(40)[:, None] - 19.5) / np.arange(40).std()
    expected = oracles.penalty(fitted.last_layer(x)[0], scaled, y[:, None], 0.8)
    assert penalty.exact(fitted, x, y, keep=0.8) == pytest.approx(expected, rel=1e-4)


def test_training_on_integers_past_32_bits():
    x = np.arange(40)[:, None] * 2**32
    options = {"standardize": True, "learning_rate": 0.3, "validation": (x, x[:, 0] // 2)}
    fitted = dropreg.fit(KEY, dropreg.LinearRegression(), x, x[:, 0] // 2, **options)
    np.testing.assert_allclose(fitted.predict(x[1:]), x[1:, 0] / 2, rtol=1e-3)
