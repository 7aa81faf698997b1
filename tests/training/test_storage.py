import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import dropreg
from dropreg.training import storage
from dropreg.training.optimizers import behaviour

KEY = jax.random.key(0)
X = np.sin(np.arange(120.0)).reshape(30, 4)
Y = np.arange(30) % 3
VERSION_1 = Path(__file__).with_name("model-v1.npz")


@pytest.fixture
def promotion():
    """optax mixes integers and floats."""
    with jax.numpy_dtype_promotion("standard"):
        yield


def train(x=X, **options):
    defaults = {
        "regularizer": dropreg.Regularizer(keep=0.8, l2={"hidden_0": 0.01}),
        "standardize": dropreg.Standardize(missing=np.nan),
        "validation": (x[:9], Y[:9]),
        "epochs": 6,
        "batch_size": 8,
        "momentum": 0.9,
        "patience": 9,
    }
    return dropreg.fit(KEY, dropreg.MLP((5,), 3, batch_norm=True), x, Y, **defaults | options)


def assert_same(first, second):
    for field in ("model", "regularizer", "options", "path", "path_reason", "best_epoch"):
        assert getattr(first, field) == getattr(second, field)
    for field in ("variables", "scaling", "history"):
        jax.tree.map(np.testing.assert_array_equal, getattr(first, field), getattr(second, field))


def test_a_saved_model_opens_whole(tmp_path):
    fitted = train()
    fitted.save(tmp_path / "new" / "model")
    assert_same(dropreg.load(tmp_path / "new" / "model"), fitted)


def test_the_first_format_still_opens():
    fitted = dropreg.load(VERSION_1)
    assert fitted.model == dropreg.MLP((5,), 3, batch_norm=True)
    assert fitted.regularizer == dropreg.Regularizer(keep=0.8, l2={"hidden_0": 0.01})
    assert (fitted.options["momentum"], fitted.scaling.missing) == (0.9, "nan")
    # The file's own record of its validation loss is an oracle for its weights.
    probabilities = np.asarray(fitted.outputs(X[:9]))[np.arange(9), Y[:9]]
    recorded = fitted.history["validation_loss"][fitted.best_epoch - 1]
    np.testing.assert_allclose(-np.log(probabilities).mean(), recorded, rtol=1e-5)


def test_a_checkpoint_of_the_first_format_still_resumes(tmp_path):
    path = shutil.copy(VERSION_1.with_name("checkpoint-v1.npz"), tmp_path)
    x, y, seen = np.arange(24.0).reshape(12, 2) / 10, np.arange(12) % 2, []
    options = {"regularizer": dropreg.Regularizer(keep=0.8), "epochs": 3, "checkpoint": path}
    fitted = dropreg.fit(
        KEY, dropreg.MLP((3,), 1), x, y, monitor=lambda _: seen.append(1) or {}, **options
    )
    assert (len(seen), len(fitted.history["loss"])) == (1, 3)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "model"
    path.write_bytes(b"old")

    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        dropreg.load(VERSION_1).save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_damaged_foreign_and_newer_files_are_refused(tmp_path, monkeypatch):
    path, data = tmp_path / "model", VERSION_1.read_bytes()
    kernel = data.index(dropreg.load(VERSION_1).variables["params"]["output"]["kernel"].tobytes())
    for damaged in (b"", data[:-40], data[:kernel] + b"oops" + data[kernel + 4 :]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            dropreg.load(path)
    storage.write(path, "checkpoint", {}, {})
    with pytest.raises(ValueError, match="holds a dropreg checkpoint"):
        dropreg.load(path)
    storage.write(path, "model", {"version": storage.FORMAT_VERSION + 1}, {})
    with pytest.raises(ValueError, match="upgrade dropreg"):
        dropreg.load(path)


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_result(tmp_path):
    script = f"""
import os, runpy, sys
import conftest
def die_in_epoch_four(fitted):
    return os._exit(9) if len(fitted.history["loss"]) == 4 else {{}}
runpy.run_path({__file__!r})["train"](checkpoint=sys.argv[1], monitor=die_in_epoch_four)
"""
    path = tmp_path / "run"
    command = [sys.executable, "-c", script, path]
    assert subprocess.run(command, cwd=Path(__file__).parents[1]).returncode == 9
    epochs_run = []
    resumed = train(checkpoint=path, monitor=lambda _: epochs_run.append(1) or {})
    assert 3 <= len(epochs_run) < 6
    assert_same(resumed, train())


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda rate: optax.MultiSteps(optax.adam(rate), 3),
        lambda rate: optax.noisy_sgd(rate, key=jax.random.key(1)),
        optax.lbfgs,
    ],
    ids=["MultiSteps", "a key in its state", "a line search"],
)
@pytest.mark.usefixtures("promotion")
def test_any_optax_optimizer_resumes(make, tmp_path):
    options = {"checkpoint": tmp_path / "run", "momentum": 0}
    optimizer = make(0.01)
    train(optimizer=make(0.01), epochs=1, **options)
    with np.load(tmp_path / "run") as saved:
        assert "state/variables/params/hidden_0/kernel" in saved
    assert_same(train(optimizer=optimizer, **options), train(optimizer=optimizer, momentum=0))
    with pytest.raises(ValueError, match="differs in optimizer"):
        train(optimizer=make(0.02), **options)


@pytest.mark.usefixtures("promotion")
def test_optimizers_are_told_apart_by_what_they_do():
    def late(step):
        return optax.adam(optax.piecewise_constant_schedule(1e-3, {step: 0.1}))

    optimizers = [
        *(optax.adam(1e-3, **each) for each in ({}, {"b1": 0.8}, {"b2": 0.99}, {"eps": 1e-7})),
        *(optax.adamw(1e-3, weight_decay=each) for each in (1e-4, 1e-5)),
        *(optax.chain(optax.clip_by_global_norm(each), optax.sgd(0.1)) for each in (50, 100)),
        *(optax.MultiSteps(optax.sgd(0.1), each).gradient_transformation() for each in (64, 128)),
        late(5_000),
        late(50_000),
    ]
    found = [behaviour(each, {"kernel": np.ones((4, 5), "f")}) for each in optimizers]
    for first, second in itertools.combinations(found, 2):
        assert not np.allclose(first, second, 1e-3, 1e-30)


@pytest.mark.usefixtures("promotion")
def test_an_optax_run_of_format_version_1_resumes(tmp_path):
    path = shutil.copy(VERSION_1.with_name("checkpoint-optax-v1.npz"), tmp_path)
    options = {"checkpoint": path, "momentum": 0, "regularizer": None}
    with pytest.raises(ValueError, match="differs in optimizer"):
        train(optimizer=optax.sgd(0.01), **options)
    with np.load(path) as saved:
        losses = json.loads(saved["header"].item())["log"]["columns"]["loss"]
    options["optimizer"] = optax.adam(0.01)
    resumed, whole = train(**options), train(**options | {"checkpoint": None})
    assert resumed.history["loss"][:2].tolist() == losses
    # Not the weights: Adam blows up the rounding in the gradient of a bias before batch norm.
    np.testing.assert_allclose(resumed.history["loss"], whole.history["loss"], atol=1e-4)


def test_a_row_space_run_can_be_extended_but_not_changed(tmp_path):
    path, wide = tmp_path / "run", np.cos(np.arange(1500.0) ** 2).reshape(30, 50)
    assert train(wide, epochs=2, checkpoint=path).path == "row_space"
    assert_same(train(wide, checkpoint=path), train(wide))
    for change, name in [
        ({"x": wide + 1}, "data"),
        ({"momentum": 0.5}, "momentum"),
        ({"epochs": 2}, "epochs"),
    ]:
        with pytest.raises(ValueError, match=f"differs in {name}"):
            train(**{"x": wide} | change, checkpoint=path)
