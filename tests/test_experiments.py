"""Each experiment runs on a small file, and says that the file is not the paper's."""

import importlib
from pathlib import Path

import jax
import numpy as np
import pytest

import dropreg

EXPERIMENTS = Path(__file__).parents[1] / "experiments"


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("soumare_tumours", "Table 4: L2 1e-3 | 96.62 to 99.44 |"),
        ("soumare_ancestry", "(81.33)"),
        ("gupta", "| L2 | 100 |"),
        ("dropout_versus_l2", "| cosine with dropout's weights | 1.000 ± 0.000 |"),
    ],
)
def test_experiment(script, expected, tmp_path, monkeypatch, capsys):
    x = np.random.default_rng(0).integers(3, size=(24, 5), dtype=np.int8)
    np.savez(tmp_path / "small.npz", x=x, y=np.arange(24) % 2)
    words = [script, str(tmp_path / "small.npz"), "--target", "y", "--epochs", "1", "--folds", "2"]
    monkeypatch.syspath_prepend(EXPERIMENTS)
    monkeypatch.setattr("sys.argv", words + ["--splits", "2"] * (script == "gupta"))
    names = vars(importlib.import_module(script))
    # Every further architecture would only add time to compile.
    if script == "soumare_ancestry":
        names["TABLES"] = {"Table 5": {"none": ({}, False, (81.33,))}}
    if script == "gupta":
        names["MODELS"] = {"L2": (dropreg.L2Network(8, 2), names["MODELS"]["L2"][1])}
    with jax.numpy_dtype_promotion("standard"):
        names["main"]()
    output = capsys.readouterr().out
    assert expected in output
    assert "not the paper's data" in output or script == "dropout_versus_l2"
