"""Runs when DROPREG_DATA names the folder that experiments/README.md describes."""

import os
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dropreg
from dropreg.data.matching import read_matching

DATA = Path(os.environ.get("DROPREG_DATA", ""))
pytestmark = pytest.mark.skipif("DROPREG_DATA" not in os.environ, reason="DROPREG_DATA is not set")


@pytest.mark.parametrize("name", ["name_errors.csv", "semicolon_blank_rows.csv", "utf8_bom.csv"])
def test_resaved_copies_of_the_pcos_workbook(name):
    workbook = dropreg.read(DATA / "pcos/PCOS_data_without_infertility.xlsx", "PCOS (Y/N)")
    copy = dropreg.read(DATA / "pcos" / name, "PCOS (Y/N)")
    assert workbook.x.shape == (541, 41)
    assert (np.bincount(copy.y).tolist(), copy.features) == ([364, 177], workbook.features)
    known = ~np.isnan(copy.x)
    # One copy has rounded and recomputed the workbook's formulas, so a few cells differ.
    assert np.isclose(copy.x[known], workbook.x[known], atol=0.06).mean() > 0.999


def test_the_raw_file_agrees_with_the_bed_file():
    folder = DATA / "1000genomes"
    labels = folder / "integrated_call_samples_v3.20130502.ALL.panel"
    raw = dropreg.read(folder / "1kg_phase3_chr22_recodeA.raw", "pop", labels=labels)
    assert (raw.x.shape, len(raw.classes)) == ((2504, 278), 26)
    samples = read_matching(folder / "1kg_phase3.bed", raw.features, means=raw.x.mean(0))
    np.testing.assert_array_equal(samples.x, raw.x)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("expression/singh.csv.gz", (102, 12_600)),
        ("formats/hepatitis.arff", (155, 19)),
        ("formats/breast.w.arff", (699, 9)),
    ],
)
def test_shapes(name, shape):
    assert dropreg.read(DATA / name, "class").x.shape == shape


@pytest.mark.slow
@pytest.mark.parametrize("model", ["linear", "mlp"])
def test_regression_on_unlogged_expression_is_as_good_as_ridge(model):
    data = dropreg.read(DATA / "expression/chowdary.csv.gz", "200080_s_at")
    study = dropreg.train(data, model)
    ridge = make_pipeline(StandardScaler(), RidgeCV())
    expected = cross_val_predict(ridge, data.x, data.y, cv=PredefinedSplit(study.fold))
    assert study.scores.r2 > r2_score(data.y, expected) - 0.05
