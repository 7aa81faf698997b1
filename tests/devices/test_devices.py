import socket
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import oracles
import pytest
from devices import work

import dropreg
from dropreg import penalty
from dropreg.training import epoch, feeding, loop

KEY = jax.random.key(0)
assert_close = partial(np.testing.assert_allclose, rtol=1e-4, atol=2e-6)


@pytest.fixture
def mesh():
    return jax.make_mesh((3,), ("data",), devices=jax.devices("cpu"))


@pytest.mark.slow
def test_three_devices_and_two_processes_give_the_one_device_result(mesh, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    files = [tmp_path / f"{rank}.npy" for rank in (0, 1)]
    processes = [
        subprocess.Popen([sys.executable, work.__file__, str(port), str(rank), file])
        for rank, file in enumerate(files)
    ]
    try:
        expected = work.results(None)
        assert_close(work.results(mesh), expected)
        assert [process.wait(200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    for file in files:
        assert_close(np.load(file), expected)


def test_each_device_draws_only_its_share_of_a_heads_samples(mesh):
    head, x, y = oracles.random_case(("relu", "squared"), rows=50, width=40)
    programs = [
        jax.jit(
            partial(
                penalty.monte_carlo, keep=0.7, variance_reduction=False, num_samples=64, mesh=each
            )
        )
        .lower(KEY, head, x, y)
        .compile()
        for each in (None, mesh)
    ]
    assert_close(*(program(KEY, head, x, y)[:2] for program in programs))
    whole, share = (program.cost_analysis()["flops"] for program in programs)
    assert share < 0.45 * whole


def test_an_ambient_mesh_is_refused_by_name(mesh):
    with jax.set_mesh(mesh), pytest.raises(ValueError, match=r"outside jax\.set_mesh"):
        dropreg.fit(KEY, work.MODEL, work.X, work.Y, mesh=mesh)


def fit(**options):
    shared = {"validation": (work.X[:9], work.Y[:9]), "regularizer": dropreg.Regularizer(keep=0.7)}
    return dropreg.fit(
        KEY, work.MODEL, work.X, work.Y, standardize=True, **work.OPTIONS | shared | options
    )


def test_streamed_data_gives_the_same_fit(monkeypatch):
    resident, sizes = fit(), []

    def train_runs(*arguments):
        sizes.append(len(arguments[5].x))
        return epoch.train_runs(*arguments)

    monkeypatch.setattr(feeding, "resident_bytes", lambda: 600)
    monkeypatch.setattr(loop, "train_runs", train_runs)
    streamed = fit()
    assert sizes == [7] * 8
    jax.tree.map(assert_close, *((each.variables, each.history) for each in (streamed, resident)))


def test_the_row_space_is_the_same_when_its_products_stay_on_the_device(monkeypatch):
    x = np.random.default_rng(0).normal(size=(12, 700)).astype("f")

    def kernel(**options):
        fitted = dropreg.fit(KEY, dropreg.MLP((3,), 1), x, x[:, 0] > 0, epochs=3, **options)
        return fitted.variables["params"]["hidden_0"]["kernel"]

    direct = kernel(row_space=False)
    monkeypatch.setattr("dropreg.training.scaling._BLOCK_ENTRIES", 12 * 20)  # 35 blocks
    for on_cpu in True, False:
        monkeypatch.setattr("dropreg.training.spaces.on_cpu", lambda on_cpu=on_cpu: on_cpu)
        np.testing.assert_allclose(kernel(), direct, atol=1e-5)


def test_small_epochs_go_in_groups_and_give_the_same_fit(monkeypatch):
    spans = []

    def train_epochs(*arguments):
        spans.append(arguments[4].tolist())
        return epoch.train_epochs(*arguments)

    monkeypatch.setattr(loop, "train_epochs", train_epochs)
    grouped = fit(epochs=40, patience=None)
    assert spans == [[1, 33], [33, 41]]
    alone = fit(epochs=40, patience=None, monitor=lambda _: {})
    assert len(spans) == 42
    pairs = ((each.variables, each.history) for each in (grouped, alone))
    jax.tree.map(np.testing.assert_array_equal, *pairs)


def test_bfloat16_products_over_float32_weights():
    full, half = (
        fit(compute_dtype=each).variables["params"]["output"]["kernel"]
        for each in ("float32", "bfloat16")
    )
    assert half.dtype == np.float32
    assert 1e-5 < abs(half - full).max() < 0.05


def lowered(function, *arguments):
    return function.trace(*arguments).lower(lowering_platforms=("cuda", "tpu")).as_text()


def test_an_epoch_lowers_for_accelerators_without_data_or_host_calls(monkeypatch):
    texts = []

    def train_epochs(*arguments):
        texts.append(lowered(epoch.train_epochs, *arguments))
        raise InterruptedError

    monkeypatch.setattr(loop, "train_epochs", train_epochs)
    for shift in (0, 1):
        with pytest.raises(InterruptedError):
            dropreg.fit(
                KEY, work.MODEL, work.X + shift, work.Y, standardize=True, learning_rate=0.1 + shift
            )
    assert texts[0] == texts[1]
    assert "stablehlo.while" in texts[0]
    assert not any(word in texts[0] for word in ("callback", "outfeed", "stablehlo.send"))


@pytest.mark.slow
def test_the_routes_lower_for_accelerators_at_full_precision():
    def function(kernel, x, key):
        for own in jax.random.split(key):
            x = jax.nn.relu(
                jax.numpy.where(jax.random.bernoulli(own, 0.8, x.shape), x / 0.8, 0) @ kernel
            )
        return x

    def routes(head, x, y):
        net = dropreg.from_flax(function, head.kernel, loss="cross_entropy")
        sampled = (penalty.monte_carlo(KEY, each, x, y, keep=0.8) for each in (head, net))
        formulas = penalty.exact(head, x, y, keep=0.8), penalty.gaussian(net, x, y)
        return *sampled, *formulas, dropreg.mc_dropout(KEY, net, x)

    head, x, _ = oracles.random_case(("sigmoid", "cross_entropy"), width=12, outputs=12)
    text = lowered(jax.jit(routes), head, x, np.arange(len(x)))
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert len(products) > 10
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
