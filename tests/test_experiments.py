"""Each experiment runs on a small file whose right scores are known by construction."""

import importlib
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import dropreg

EXPERIMENTS = Path(__file__).parents[1] / "experiments"
ROWS = 80


@pytest.fixture
def experiment(monkeypatch):
    monkeypatch.syspath_prepend(EXPERIMENTS)
    return lambda script: vars(importlib.import_module(script))


@pytest.fixture
def tables(tmp_path, monkeypatch, capsys):
    """Runs a script, and gives the cells of its tables by the first in their row.

    The file has two kinds of row, and a tenth of each kind has the other's class. So a model that
    learned anything is right on exactly 90% of the rows, and its log loss is at least 0.325.
    """
    kind = np.arange(ROWS) % 2
    y = np.where(np.arange(ROWS) < ROWS / 10, 1 - kind, kind)
    np.savez(tmp_path / "small.npz", x=np.int8([[0, 2, 0, 1], [2, 0, 1, 2]])[kind], y=y)

    def run(names, *options):
        words = ["script", str(tmp_path / "small.npz"), "--target", "y", "--folds", "2", *options]
        monkeypatch.setattr("sys.argv", words)
        with jax.numpy_dtype_promotion("standard"):
            names["main"]()
        output, found = capsys.readouterr().out, {}
        for first, *cells in (row.split(" | ") for row in re.findall(r"\| (.*) \|\n", output)):
            found.setdefault(first, []).extend(cells)
        return output, found

    return run


def mean(cell):
    return float(cell.split(" ±")[0])


def test_tumours(experiment, tables):
    names = experiment("soumare_tumours")
    output, rows = tables(names, "--epochs", "100")
    for name in [*names["REGULARIZERS"], "scikit-learn logistic regression"]:
        assert mean(rows[name][1]) == 90
    assert "not the paper's data" in output


def test_ancestry(experiment, tables, monkeypatch):
    names = experiment("soumare_ancestry")
    # Every further architecture would only add time to compile.
    monkeypatch.setitem(names, "TABLES", {"Table 5": {"none": ({}, False, (81.33,))}})
    output, rows = tables(names, "--epochs", "100")
    for name in (
        "[50]",
        "softmax regression",
        "joint autoencoder [50]",
        "pre-trained encoder [50]",
    ):
        assert mean(rows[name][0]) == 90
    assert "not the paper's data" in output


def test_the_max_norm_of_the_ancestry_table_binds(experiment):
    columns = experiment("soumare_ancestry")["TABLES"]["Table 7"].values()
    (given,) = (strengths for strengths, *_ in columns if "max_norm" in strengths)
    x, y = np.random.default_rng(0).normal(size=(8, 2000)), np.arange(8) % 2
    both = given | {"max_norm": None}, given
    settings = [
        dropreg.Setting(dropreg.MLP((50,), 2), regularizer=dropreg.Regularizer(**each), epochs=1)
        for each in both
    ]
    free, held = (
        np.linalg.norm(fitted.variables["params"]["hidden_0"]["kernel"], axis=0)
        for fitted in dropreg.sweep(jax.random.key(0), settings, x, y)
    )
    assert free.min() > 1.2 * given["max_norm"]
    np.testing.assert_allclose(held, given["max_norm"], rtol=1e-3)


def test_gupta(experiment, tables, monkeypatch):
    names = experiment("gupta")
    monkeypatch.setitem(names, "MODELS", {"basic": (dropreg.BasicNetwork(32, 2), ("",) * 4)})
    output, rows = tables(names, "--epochs", "100", "--splits", "2")
    accuracies, losses = (list(map(mean, rows["basic"][at : at + 4 : 2])) for at in (1, 5))
    # Each split trains on four fifths of the rows, and validates on the rest.
    assert np.dot(accuracies, [0.8, 0.2]) == pytest.approx(90, abs=0.1)
    assert 0.32 < np.dot(losses, [0.8, 0.2]) < 0.36
    assert mean(rows["basic"][8]) == 90
    assert "not the paper's data" in output


def test_dropout_versus_l2(experiment, tables):
    _, rows = tables(experiment("dropout_versus_l2"), "--epochs", "100")
    assert list(map(mean, rows["held-out accuracy"])) == [0.9] * 3
    # All four inputs have the same size, so both kinds of L2 are one, and dropout is isotropic.
    assert rows["weight norm"][1] == rows["weight norm"][2] != rows["weight norm"][0]
    assert max(abs(mean(cell)) for cell in rows["anisotropy / penalty"]) < 0.01
    assert all(0.325 < mean(cell) < 0.42 for cell in rows["held-out loss"])
