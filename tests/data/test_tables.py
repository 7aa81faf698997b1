import gzip
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_matrix
from sklearn.utils import Bunch

import dropreg
from dropreg.data.matching import read_matching

RNG = np.random.default_rng(0)
ROWS = 30
FRAME = pd.DataFrame(
    {
        "Größe (cm)": RNG.normal(170, 10, ROWS).round(1),
        "income": RNG.normal(2500, 900, ROWS).round(2),
        "Follicle No.": RNG.integers(1, 9, ROWS),
        "steroid": RNG.choice(["no", "yes"], ROWS),
        "Class": ["ill"] * 12 + ["well"] * 18,
    }
)
X = FRAME.iloc[:, :4].assign(steroid=FRAME["steroid"] == "yes").to_numpy(np.float32)
Y = np.repeat([0, 1], [12, 18])
CLEAN = FRAME.to_csv(index=False)


def read(tmp_path, content, name="data.csv", target="Class", **options):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return dropreg.read(path, target, **options)


def assert_clean(data):
    np.testing.assert_array_equal(data.x, X)
    np.testing.assert_array_equal(data.y, Y)
    assert data.classes == ["ill", "well"]


def german(number):
    return f"{number:,.2f}".translate(str.maketrans(",.", ".,"))


VARIANTS = {
    "clean": CLEAN,
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "decimal commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "thousands": FRAME.assign(income=FRAME["income"].map("{:,.2f}".format)).to_csv(index=False),
    "german thousands": FRAME.assign(income=FRAME["income"].map(german)).to_csv(
        index=False, sep=";", decimal=","
    ),
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "titles": "Study of 2020, final\n\nSite A,,,,\n" + CLEAN,
    "blank rows": CLEAN.replace("ill\n", "ill\n\n,,,,\n") + ",,,,\n" * 99,
    "spaces and case": CLEAN.replace("Class", " CLASS ")
    .replace("ill", "Ill ", 1)
    .replace(",", ", "),
    "sampled pandas index": FRAME.set_axis(RNG.permutation(999)[:ROWS]).to_csv(),
    "bars in cells": FRAME.assign(note=[f"A{i}|1" for i in range(ROWS)]).to_csv(index=False),
    "comments": "#Größe,a,b,c,d\n#NUMBER,a,b,c,d\n" + "# a remark\n" * 60 + CLEAN,
    "footers": CLEAN + "Total,1,2,3,\n\nSource: a clinic,,,,\n",
    "all quoted": FRAME.to_csv(index=False, quoting=1),
    "old mac": CLEAN.replace("\n", "\r"),
    "a copy of the target": FRAME.assign(diagnosis=FRAME["Class"]).to_csv(index=False),
    "pandas index": FRAME.to_csv(),
    "r row names": FRAME.to_csv().removeprefix(","),
    "repeated header": CLEAN.replace("ill\n", "ill\n" + CLEAN.split("\n")[0] + "\n", 1),
    "features in rows": FRAME.assign(steroid=X[:, 3]).rename("s{}".format).T.to_csv(),
    "ids": FRAME.assign(
        name=[f"p{i}" for i in RNG.permutation(ROWS)],
        PatientID=RNG.integers(9999, size=ROWS),
        file_no=RNG.permutation(9999)[:ROWS],
        shuffled=RNG.permutation(ROWS),
        restarting=[*range(12), *range(18)],
        empty=np.nan,
    ).to_csv(index=False),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_files_as_people_save_them(variant, tmp_path):
    data = read(tmp_path, VARIANTS[variant])
    assert_clean(data)
    assert data.features[0].name == "Größe (cm)"


def test_gzip_workbook_arff_parquet_and_npz(tmp_path):
    assert_clean(read(tmp_path, gzip.compress(CLEAN.encode()), "data.csv.gz"))
    with pd.ExcelWriter(tmp_path / "data.xlsx") as workbook:
        pd.DataFrame({"notes": ["see", "overleaf"], "Class": "x"}).to_excel(
            workbook, sheet_name="About"
        )
        FRAME.to_excel(workbook, sheet_name="Data", startrow=2, startcol=1, index=False)
    assert_clean(dropreg.read(tmp_path / "data.xlsx", "class"))
    numeric = "".join(f"@attribute {name} numeric\n" for name in "abc")
    header = (
        f"@relation r\n{numeric}@attribute d {{no,yes}}\n@attribute Class {{ill,well}}\n@data\n"
    )
    assert_clean(read(tmp_path, header + FRAME.to_csv(index=False, header=False), "data.arff"))
    FRAME.set_axis(RNG.permutation(999)[:ROWS]).to_parquet(tmp_path / "data.parquet")
    assert_clean(dropreg.read(tmp_path / "data.parquet", "Class"))
    np.savez(tmp_path / "data.npz", X=X, y=np.array(FRAME["Class"], str))
    assert_clean(dropreg.read(tmp_path / "data.npz"))


def test_strays_are_missing_and_categories_are_encoded(tmp_path):
    income = FRAME["income"].astype(object)
    income[:3] = "1.99.", "#NAME?", "a"
    stage = ["1", "2", "3+"] * 9 + ["?"] * 3
    data = read(tmp_path, FRAME.assign(income=income, stage=stage).to_csv(index=False))
    np.testing.assert_array_equal(data.x[:, 1], [np.nan] * 3 + list(X[3:, 1]))
    np.testing.assert_array_equal(data.x[:, 4:], [*np.tile(np.eye(3), (9, 1)), *[[np.nan] * 3] * 3])
    assert "2 stray cells count as missing: '1.99.', 'a'" in repr(data)


def test_signs_ticks_booleans_and_a_class_named_like_its_column(tmp_path):
    pattern = np.arange(ROWS) % 3 == 0
    frame = pd.DataFrame(
        {
            "flag": pattern,
            "count": [1, 1, None] * 10,
            "sign": np.where(pattern, "-", "+"),
            "tick": np.where(pattern, "x", ""),
            "cancer": ["cancer", "benign", "normal"] * 10,
        }
    )
    frame.to_excel(tmp_path / "data.xlsx", index=False)
    data = dropreg.read(tmp_path / "data.xlsx", "cancer")
    np.testing.assert_array_equal(data.x.T, [pattern, frame["count"], pattern, pattern])
    assert np.bincount(data.y).tolist() == [10, 10, 10]


def test_recurring_patients_are_groups_and_not_features(tmp_path):
    data = read(tmp_path, FRAME.assign(Patient=np.arange(ROWS) // 3).to_csv(index=False))
    assert_clean(data)
    assert len(set(data.groups)) == 10


def test_row_numbers_do_not_outvote_real_ids(tmp_path):
    frame = FRAME.assign(No=range(ROWS), code=[f"{i:04}" for i in RNG.permutation(ROWS)])
    frame = frame.rename(columns={"code": "sample id"})
    labels = frame[["sample id", "Class"]][::-1].assign(No=range(ROWS))
    labels.assign(**{"sample id": [*labels["sample id"][:-1].astype(int), 99]}).to_csv(
        tmp_path / "l.csv", index=False
    )
    content = frame.drop(columns="Class").to_csv(index=False)
    data = read(tmp_path, content, labels=tmp_path / "l.csv", drop_unmatched=True)
    np.testing.assert_array_equal(data.y, Y[1:])
    assert read_matching(tmp_path / "data.csv", data.features).ids == list(frame["sample id"])


def test_options_override_the_choices(tmp_path):
    content = FRAME.assign(day=range(ROWS), family=np.arange(ROWS) // 3).to_csv(index=False)
    data = read(
        tmp_path, content, use="day", drop=["income"], categorical="follicle no.", groups="family"
    )
    assert [feature.name for feature in data.features] == [
        "Größe (cm)",
        "Follicle No.",
        "steroid",
        "day",
    ]
    assert data.x.shape[1] == 3 + FRAME["Follicle No."].nunique()
    assert len(set(data.groups)) == 10


@pytest.mark.parametrize("in_rows", [False, True])
def test_labels_join_on_ids_and_never_on_position(in_rows, tmp_path):
    frame = FRAME.assign(steroid=X[:, 3], sample=[f"S{i}" for i in range(ROWS)])
    shuffled = frame[["sample", "Class"]].sample(frac=1, random_state=0).reset_index(drop=True)
    labels = tmp_path / "labels.csv"
    shuffled.to_csv(labels)
    features = frame.drop(columns="Class")
    content = features.set_index("sample").T.to_csv() if in_rows else features.to_csv()
    assert_clean(read(tmp_path, content, labels=labels))

    shuffled[1:].to_csv(labels)
    with pytest.raises(ValueError, match=f"1 of 30 sample ids .*'{shuffled['sample'][0]}'"):
        read(tmp_path, content, labels=labels)
    assert len(read(tmp_path, content, labels=labels, drop_unmatched=True).x) == 29
    shuffled[["Class"]].to_csv(labels)
    with pytest.raises(ValueError, match="never by position"):
        read(tmp_path, content, labels=labels)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN, {"target": "Klass"}, "unknown target 'Klass'; did you mean 'Class'"),
        (CLEAN.replace("ill", "well"), {}, "at least two classes"),
        (CLEAN, {"use": "incme"}, "did you mean 'income'"),
        (CLEAN, {"id_column": "who"}, "unknown id column"),
        (CLEAN[:-12], {}, "truncated"),
        (gzip.compress(CLEAN.encode())[:-30], {"name": "a.csv.gz"}, "truncated"),
        (b"PK\x03\x04 cut", {"name": "a.xlsx"}, "truncated"),
        (CLEAN.replace("well\n", "well,1,2\n", 1), {}, "line 14"),
        (CLEAN.replace("ill\n", "ill,checked\n", 1), {}, "line 2 has 6 cells"),
        (CLEAN.replace(",ill\n", "\n", 1), {}, "line 2 has 4 cells"),
        (CLEAN.replace("ill", '"ill', 1), {}, "quote in line 2"),
        ('a,b,Class\n1,"5 ft,x\n2,6,y\n3,6",x\n4,7,y\n', {}, "quote in line 2"),
        (CLEAN.partition("\n")[2], {"target": "ill"}, "no header"),
        (CLEAN.partition("\n")[2], {}, "no header"),
        ("no,no,well\nno,yes,ill\nyes,no,well\nno,no,well\n", {"target": "well"}, "no header"),
        (CLEAN.encode("utf-16-le"), {}, "UTF-16"),
        ("a;Class\n1.234;x\n12.500;y\n", {}, "--decimal"),
        (f"a,Class\n{'9' * 400},x\n1.5,y\n", {}, "'a' .* too large"),
        ("a,Class\n5%,x\n7,y\n", {}, "percentage"),
        (b"\x89HDF", {"name": "a.h5ad"}, "AnnData"),
        (b"<stata_dta>", {"name": "a.dta"}, "Stata"),
        ("", {}, "no table"),
        ("a;Class\n1,234;x\n987;y\n", {}, "--decimal"),
        ("a,Class,class\n1,x,x\n", {"target": "CLASS"}, "ambiguous"),
        ("##fileformat=VCFv4.2", {"name": "a.vcf.gz"}, r"plink2 --vcf .*a\.vcf\.gz .*--make-bed"),
    ],
)
def test_bad_files_get_one_line(content, options, message, tmp_path):
    with pytest.raises(ValueError, match=message) as error:
        read(tmp_path, content, **options)
    assert "\n" not in str(error.value)


def test_openml_targets_are_never_features_and_sparse_sets_are_read(monkeypatch):
    both = Bunch(frame=FRAME.assign(other=1 - Y), target_names=["Class", "other"])
    monkeypatch.setattr("sklearn.datasets.fetch_openml", lambda **_: both)
    assert_clean(dropreg.read("openml:1"))
    np.testing.assert_array_equal(dropreg.read("openml:1", "other").x, X)
    sparse = Bunch(
        frame=None,
        data=csr_matrix(X),
        target=FRAME["Class"].to_numpy(),
        target_names=["Class"],
        feature_names=list(FRAME)[:4],
        categories={"steroid": ["no", "yes"]},
    )
    monkeypatch.setattr("sklearn.datasets.fetch_openml", lambda **_: sparse)
    assert_clean(dropreg.read("openml:2"))


def test_openml_tables_lose_their_id(monkeypatch):
    frame = FRAME.assign(ID_REF=RNG.permutation(10**5)[:ROWS]).astype({"Class": "category"})
    queries = []

    def fetch(**query):
        queries.append(query)
        return Bunch(frame=frame.copy(), target_names=["Class"])

    monkeypatch.setattr("sklearn.datasets.fetch_openml", fetch)
    assert_clean(dropreg.read("openml:1158"))
    assert_clean(dropreg.read("openml:AP_Breast_Kidney"))
    assert [query.get("data_id") or query["name"] for query in queries] == [
        1158,
        "AP_Breast_Kidney",
    ]


def test_new_files_are_matched_by_name(tmp_path):
    features, path = read(tmp_path, CLEAN).features, tmp_path / "new.csv"
    FRAME.iloc[:1, 3::-1].rename(columns=str.upper).assign(who="Ann").to_csv(path, index=False)
    samples = read_matching(path, features)
    np.testing.assert_array_equal(samples.x, X[:1])
    assert samples.ids == ["Ann"]
    FRAME.drop(columns="income").assign(steroid="maybe").to_csv(path)
    with pytest.raises(ValueError, match=r"1 of the model's 4 columns .*'income'"):
        read_matching(path, features)
    assert np.isnan(read_matching(path, features, allow_missing=True).x[:, [1, 3]]).all()


def test_reading_does_not_load_jax():
    script = "import sys, dropreg; dropreg.read; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
