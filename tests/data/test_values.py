"""Values that differ stay different, and values stay what they are."""

import numpy as np
import openpyxl
import pandas as pd
import pytest

import dropreg
from dropreg.data.matching import read_matching

ROWS = 60
RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=ROWS).round(3)


@pytest.fixture
def read(tmp_path):
    def read(x=None, y=("ill", "well"), name="x", **options):
        x = NOISE if x is None else np.resize(np.array(x, object), ROWS)
        y = np.sort(np.resize(np.array(y, object), ROWS))[np.arange(ROWS) * 7 % ROWS]
        pd.DataFrame({name: x, "y": y}).to_csv(tmp_path / "data.csv", index=False)
        return dropreg.read(tmp_path / "data.csv", "y", **options)

    return read


@pytest.mark.parametrize(
    ("spellings", "count"),
    [
        (["AA", "Aa", "aa"], 3),
        (["A/A", "A/a", "a/a"], 3),
        (["AaBb", "AABB", "aabb"], 3),
        (["AB", "aB", "Ab", "ab"], 4),
        (["A", "a"], 2),
        (["Yes", "yes.", "NO", "No", " no "], 2),
        (["M", "m", "F", "f"], 2),
        (["I", "II", "ii", "III"], 3),
        (["Type 1", "type1", "Type 2"], 2),
        (["1.1", "1.10", "2.1"], 3),
        (["01", "1", "2"], 3),
        (["1", "1.0", "2", "2.0"], 2),
        (["1E1", "10", "E11"], 3),
        (["10²", "102"], 2),
        (["12345678901234567891", "12345678901234567892"], 2),
        (["<30", "30-39", ">60"], 3),
        (["-", "+", "++"], 3),
    ],
)
def test_spellings_of_classes_and_categories(spellings, count, read, tmp_path):
    assert len(read(y=spellings, task="classification").classes) == count
    data = read(spellings, categorical="x")
    assert len(data.features[0].categories) == len(np.unique(data.x, axis=0)) == count
    np.testing.assert_array_equal(read_matching(tmp_path / "data.csv", data.features).x, data.x)


@pytest.mark.parametrize("role", ["x", "y"])
def test_na_among_codes_is_a_question(role, read):
    column = {role: ["EU", "NA", "APAC"]}
    with pytest.raises(ValueError, match="--not-missing NA"):
        read(**column)
    kept, lost = read(**column, not_missing="NA"), read(**column, missing="NA")
    if role == "y":
        assert (kept.classes, len(lost.y)) == (["APAC", "EU", "NA"], 40)
    else:
        assert (kept.x.sum(0).tolist(), np.isnan(lost.x).sum()) == ([20] * 3, 20)
    assert read(y=["case", "NA", "control"]).classes == ["case", "control"]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["<0.5", "<0.5", "<0.5", "2.5", "> 100", "≤1"], [0.5, 0.5, 0.5, 2.5, 100, 1]),
        (["25%", "7.5 %", "0"], [0.25, 0.075, 0]),
        (["−1.5", "–2", "+3", "($1,200.50)"], [-1.5, -2, 3, -1200.5]),
        (["１２．５", "3.25-"], [12.5, -3.25]),
        (["1e-30", "3E+30", ".5", "5."], [1e-30, 3e30, 0.5, 5]),
        ([*(f"{i}.25" for i in range(11)), "1,5"], [*np.arange(11) + 0.25, 1.5]),
    ],
)
def test_numbers_as_people_write_them(cells, values, read):
    np.testing.assert_array_equal(read(cells).x[:, 0], np.resize(np.float32(values), ROWS))


@pytest.mark.parametrize("word", ["<LOD", "ND", "-Inf"])
def test_a_value_off_the_scale_is_not_mistaken_for_the_mean(word, read):
    data = read([word, word, "1.5", "2.5", ""])
    np.testing.assert_array_equal(
        data.x[:5].T, [[np.nan, np.nan, 1.5, 2.5, np.nan], [1, 1, 0, 0, np.nan]]
    )


@pytest.mark.parametrize("codes", [["<50", "50", ">50"], ["250.0", "250.00", "38.9"]])
def test_bands_and_codes_that_look_like_numbers_are_categories(codes, read):
    assert set(read(codes).features[0].categories) == set(codes)


def test_many_flagged_numbers_are_not_imputed(read):
    with pytest.raises(ValueError, match=r"'x' holds numbers, but also .*--drop"):
        read([f"{value} H" if value > 0.5 else value for value in NOISE])


def test_a_code_for_missing_numbers(read):
    assert np.isnan(read(["-999.0", "1.5", "-999"], missing="-999").x).sum() == 40


def test_a_percentage_is_the_same_in_a_workbook(read, tmp_path):
    workbook = openpyxl.Workbook()
    for row in [["x", "y"], [0.25, "a"], [1.234, "b"]]:
        workbook.active.append(row)
        workbook.active.cell(workbook.active.max_row, 1).number_format = "0.0%"
    workbook.save(tmp_path / "data.xlsx")
    typed = dropreg.read(tmp_path / "data.xlsx", "y", decimal=",")
    np.testing.assert_array_equal(typed.x, read(["25%", "123.4%"]).x[:2])


@pytest.mark.parametrize("name", ["Aβ42", "µg", "m²", "年齢", "Größe"])
def test_utf_8_is_read_as_utf_8(name, read):
    assert read(name=name).features[0].name == name


@pytest.mark.parametrize("values", [1.7e9 + NOISE, np.int64(1.7e12 + 1000 * NOISE)])
def test_a_column_far_from_zero_keeps_its_spread(values, read, tmp_path):
    np.testing.assert_array_equal(read(values).x[:, 0], values)
    np.savez(tmp_path / "data.npz", x=values[:, None], y=np.arange(ROWS) % 2)
    np.testing.assert_array_equal(dropreg.read(tmp_path / "data.npz").x[:, 0], values)


def test_a_sorted_column_that_predicts_the_target_is_a_question(tmp_path):
    values = np.cumsum(RNG.integers(2, 12, ROWS))
    frame = pd.DataFrame({"platelets": values, "noise": NOISE, "y": values > 200, "z": [0, 1] * 30})
    frame.to_csv(path := tmp_path / "data.csv", index=False)
    with pytest.raises(ValueError, match=r"'platelets'.*--use"):
        dropreg.read(path, "y")
    np.testing.assert_array_equal(dropreg.read(path, "y", use="platelets").x[:, 0], values)
    assert "ids or row numbers: 'platelets'" in repr(dropreg.read(path, "z"))


@pytest.mark.parametrize(
    ("values", "classes"),
    [(NOISE, 0), (RNG.integers(20, 80, ROWS), 0), (range(12), 12), ([0.5, 1.5], 2)],
)
def test_a_numeric_target_is_classes_only_if_its_values_recur(values, classes, read):
    assert len(read(y=values).classes) == classes
    data = read(y=values, task="regression")
    assert (data.classes, set(data.y)) == ([], set(values))


def test_arff_by_its_specification(tmp_path):
    (path := tmp_path / "data.arff").write_text(
        "% a remark\n@RELATION a name\n@ATTRIBUTE\t'a b'\tINTEGER\n"
        "@attribute seen date 'yyyy-MM-dd'\n@attribute note string\n"
        "@attribute level {'lo w', größer, NA}\n@attribute class{1.1,1.10}\n@data\n"
        "1.5, 2020-01-01, 'a, b', 'lo w', 1.1\n?, 2020-01-02, '5%', größer, 1.10 % a remark\n"
        "{1 2020-01-03, 2 d, 3 NA}\n{0 4, 1 2020-01-04, 2 e, 4 1.10}\n",
        "utf-8",
    )
    data = dropreg.read(path, "class", use="level")
    assert [each.name for each in data.features] == ["a b", "level"]
    assert (data.classes, data.y.tolist()) == (["1.1", "1.10"], [0, 1, 0, 1])
    expected = [[1.5, 0, 1, 0], [np.nan, 1, 0, 0], [0, 0, 0, 1], [4, 0, 1, 0]]
    np.testing.assert_array_equal(data.x, expected)


def test_ids_that_differ_in_case_or_zeros_are_not_joined_to_each_other(tmp_path):
    ids = ["a1", "A1", "07", "7"]
    pd.DataFrame({"id": ids, "x": NOISE[:4]}).to_csv(tmp_path / "data.csv", index=False)
    pd.DataFrame({"id": ids[::-1], "y": list("pqpq")}).to_csv(tmp_path / "l.csv", index=False)
    data = dropreg.read(tmp_path / "data.csv", "y", labels=tmp_path / "l.csv")
    assert data.y.tolist() == [1, 0, 1, 0]


def test_equal_names_are_not_matched_by_position(tmp_path):
    (path := tmp_path / "data.csv").write_text("1-Mar,1-Mar,TP53,y\n1.5,2.5,3.5,a\n4.5,5.5,6.5,b\n")
    data = dropreg.read(path, "y")
    assert "equal names cannot be matched" in repr(data)
    with pytest.raises(ValueError, match="'1-Mar', and equal names cannot be matched"):
        read_matching(path, data.features)
    path.write_text("1-Mar,TP53\n1.5,3.5\n")
    x = read_matching(path, data.features, allow_missing=True).x
    np.testing.assert_array_equal(x, [[np.nan, np.nan, 3.5]])
