"""Annotations are not features, and the rows of a person or a family stay together."""

import gzip

import bed_reader
import numpy as np
import pandas as pd
import pytest
from sklearn import datasets

import dropreg
from dropreg.cli.arguments import parser


def visits(seed, people=30, each=3, signature=1.0, by_class=False):
    """Noise, in which only the person predicts the class."""
    rng = np.random.default_rng(seed)
    person = np.repeat(np.arange(people), each)
    x = signature * rng.normal(size=(people, 40))[person] + 0.4 * rng.normal(size=(len(person), 40))
    status = np.arange(people) < people / 2
    status = status if by_class else rng.permutation(status)
    return pd.DataFrame(x.round(2)).add_prefix("m").assign(dx=status[person]), person


def assert_grouped(data, person):
    assert data.x.shape[1] == 40
    assert (
        len(set(zip(data.groups, person, strict=True))) == len(set(person)) == len(set(data.groups))
    )
    assert "stay in the same fold" in repr(data)


IDS = {
    "text": lambda person: [f"D{each}" for each in person],
    "counted": lambda person: person + 1,
    "record numbers": lambda person: 10_000 + person * 7919 % 90_000,
    "spaced": lambda person: 3 + 7 * person,
    "initials": lambda person: [
        chr(65 + p % 26) + chr(75 + p // 26) + "x" * (p % 3) for p in person
    ],
}


@pytest.mark.parametrize("in_labels", [False, True])
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("kind", IDS)
def test_recurring_ids_are_found_whatever_their_name(kind, shuffled, in_labels, tmp_path):
    for seed in range(4):
        frame, person = visits(seed, by_class=seed % 2, signature=1.0 if seed else 0.3)
        frame = frame.assign(sample=[f"S{i}" for i in range(90)], Proband=IDS[kind](person))
        order = np.random.default_rng(seed).permutation(90) if shuffled else np.arange(90)
        frame, labels = frame.iloc[order], tmp_path / "labels.csv" if in_labels else None
        if labels:
            frame[["sample", "Proband", "dx"]][::-1].to_csv(labels, index=False)
            frame = frame.drop(columns=["Proband", "dx"])
        frame.to_csv(tmp_path / "data.csv", index=False)
        assert_grouped(dropreg.read(tmp_path / "data.csv", "dx", labels=labels), person[order])


@pytest.mark.parametrize("kind", ["text", "counted", "spaced"])
@pytest.mark.parametrize("by_class", [False, True])
def test_an_id_is_no_feature_even_if_nothing_else_tells_people_apart(kind, by_class, tmp_path):
    frame, person = visits(0, signature=0, by_class=by_class)
    frame.assign(pt=IDS[kind](person)).to_csv(tmp_path / "data.csv", index=False)
    assert_grouped(dropreg.read(tmp_path / "data.csv", "dx"), person)


def test_dropping_an_id_keeps_its_groups_and_a_persons_age_stays_a_feature(tmp_path):
    frame, person = visits(1)
    age = np.random.default_rng(0).integers(30, 70, 30)[person]
    frame.assign(m0=age, pt=person).to_csv(path := tmp_path / "data.csv", index=False)
    assert_grouped(dropreg.read(path, "dx", drop="pt"), person)
    assert_grouped(dropreg.read(path, "dx"), person)


def test_people_join_their_families_and_pairs_are_found_in_sample_names(tmp_path):
    frame, family = visits(2, people=15, each=6)
    frame.assign(who=IDS["text"](np.arange(90) // 2), kin=IDS["initials"](family)).to_csv(
        path := tmp_path / "data.csv", index=False
    )
    assert_grouped(dropreg.read(path, "dx"), family)


@pytest.mark.parametrize(
    "pattern",
    ["P{}_T{}", "T{1}_P{0}", "S{:03}V{}", "TCGA-A1-{:04}-0{}A-11R", "Blood donor{} day {} rep1"],
)
def test_a_person_is_found_inside_the_samples_names(pattern, tmp_path):
    frame, person = visits(3)
    names = [pattern.format(each, row % 3) for row, each in enumerate(person)]
    frame.assign(sample=names).to_csv(tmp_path / "data.csv", index=False)
    assert_grouped(dropreg.read(tmp_path / "data.csv", "dx"), person)


def test_ids_in_merged_cells_with_padding_or_of_only_four_patients(tmp_path):
    frame, person = visits(3)
    frame.set_index([person + 1, np.arange(90) % 3]).rename_axis(["patient", "m0"]).iloc[
        :, 1:
    ].to_excel(tmp_path / "data.xlsx")
    assert_grouped(dropreg.read(tmp_path / "data.xlsx", "dx"), person)
    padded = [f"{each:0{1 + row % 3}}" for row, each in enumerate(person)]
    frame.assign(patient=padded).to_csv(path := tmp_path / "data.csv", index=False)
    assert_grouped(dropreg.read(path, "dx"), person)
    frame.assign(patient=person % 4).to_csv(path, index=False)
    assert_grouped(data := dropreg.read(path, "dx"), person % 4)
    with pytest.raises(ValueError, match=r"at least 5 groups.*fewer --folds"):
        dropreg.train(data)


def test_a_grid_of_doses_that_decides_the_target_is_a_question(tmp_path):
    frame, dose = visits(0, signature=0)[0], 10 + np.arange(90) % 15
    frame.assign(dose=dose, dx=dose > 16).to_csv(path := tmp_path / "data.csv", index=False)
    with pytest.raises(ValueError, match="is 'dose' an id"):
        dropreg.read(path, "dx")
    np.testing.assert_array_equal(dropreg.read(path, "dx", use="dose").x[:, -1], dose)


def test_a_code_for_the_target_is_pointed_out(tmp_path):
    frame, _ = visits(0)
    frame.assign(code=1 + frame["dx"]).to_csv(tmp_path / "data.csv", index=False)
    assert "'code' alone gives every row's target" in repr(
        dropreg.read(tmp_path / "data.csv", "dx")
    )


def test_a_panel_keeps_its_time_and_groups_its_subjects(tmp_path):
    rng, subject, day = np.random.default_rng(0), np.repeat(np.arange(18), 10), np.arange(180) % 10
    reaction = 30 * rng.normal(size=18)[subject] + 5 * day + 5 * rng.normal(size=180)
    frame = pd.DataFrame({"day": day, "driver": 308 + 3 * subject, "reaction": reaction})
    frame.to_csv(tmp_path / "data.csv")
    data = dropreg.read(tmp_path / "data.csv", "reaction")
    assert (data.x[:, 0].tolist(), data.x.shape[1]) == (day.tolist(), 1)
    np.testing.assert_array_equal(data.groups, subject)


def test_rows_and_columns_that_describe_a_matrix_of_counts(tmp_path):
    frame, _ = visits(7, people=90, each=1)
    genes = frame.drop(columns="dx").set_axis([f"bam/S{i}.sorted.bam" for i in range(90)]).T
    above = pd.DataFrame({"age": frame["dx"] * 1.5, "stage": "III", "batch": frame["dx"] * 1}).T
    table = pd.concat([above.set_axis(genes.columns, axis=1), genes])
    table.insert(0, "Length", 1500)
    table.to_csv(tmp_path / "counts.tsv", sep="\t")
    frame[["dx"]].rename("S{}".format).to_csv(labels := tmp_path / "l.csv", index_label="sample")
    data = dropreg.read(tmp_path / "counts.tsv", "dx", labels=labels)
    np.testing.assert_array_equal(data.x, genes.T.to_numpy("f"))


def test_large_groups_under_an_unknown_name_are_a_question(tmp_path):
    frame, person = visits(4, people=14, each=30)
    frame.assign(who=IDS["initials"](person)).to_csv(path := tmp_path / "data.csv", index=False)
    with pytest.raises(ValueError, match=r"is 'who' an id.*--groups.*--use"):
        dropreg.read(path, "dx")
    assert_grouped(dropreg.read(path, "dx", groups="who"), person)
    data = dropreg.read(path, "dx", use="who")
    assert (data.groups, data.x.shape[1]) == (None, 54)


@pytest.mark.parametrize("seed", range(12))
def test_measurements_and_categories_that_recur_are_not_ids(seed, tmp_path):
    rng = np.random.default_rng(seed)
    rows = [60, 200, 2000][seed % 3]
    age = rng.integers(20, 80, rows)
    frame = pd.DataFrame(rng.poisson(30, (rows, 30))).add_prefix("gene")
    frame["age"], frame["pressure"] = age, (100 + age / 2 + rng.normal(size=rows)).round()
    frame["town"] = rng.choice([f"{letter}ville" for letter in "ABCDEFGHIJKL"], rows)
    frame["y"] = age > 50 if seed % 2 else age + rng.normal(size=rows)
    (frame.sort_values("age") if seed > 5 else frame).to_csv(tmp_path / "data.csv", index=False)
    data = dropreg.read(tmp_path / "data.csv", "y")
    assert (data.groups, len(data.features)) == (None, 33)


@pytest.mark.parametrize("name", ["digits", "wine", "diabetes"])
def test_ordinary_data_sets_have_no_groups(name, tmp_path):
    options = {"scaled": False} if name == "diabetes" else {}
    frame = getattr(datasets, f"load_{name}")(as_frame=True, **options).frame
    frame.to_csv(tmp_path / "data.csv", index=False)
    data = dropreg.read(tmp_path / "data.csv", "target")
    assert (data.groups, data.x.shape[1]) == (None, frame.shape[1] - 1)


@pytest.mark.parametrize("tie", ["fid", "father", "population"])
def test_families_in_a_fam_file(tie, tmp_path):
    family = np.repeat(np.arange(20), 3)
    properties = {"iid": [f"I{i}" for i in range(60)], "pheno": 1 + family % 2}
    properties |= {
        "fid": {"fid": [f"F{each}" for each in family]},
        "father": {"father": [f"I{3 * f}" if i % 3 else "0" for i, f in enumerate(family)]},
        "population": {"fid": [f"POP{each % 2}" for each in family]},
    }[tie]
    counts = np.random.default_rng(0).integers(3, size=(60, 40), dtype=np.int8)
    bed_reader.to_bed(tmp_path / "g.bed", counts, properties)
    data = dropreg.read(tmp_path / "g.bed", "phenotype")
    if tie == "population":
        assert data.groups is None
    else:
        assert_grouped(data, family)


def series(frame, person):
    ids = [f"GSM{100 + row}" for row in range(len(frame))]
    tissue = [f"tissue: {'tumour' if each else 'normal'}" for each in frame["dx"]]
    donors = [f"individual: {each}" for each in person]
    # The first sample has its characteristics in another order.
    lines = [["!Series_title", "made up"]] * 50 + [
        ["!Sample_geo_accession", *ids],
        ["!Sample_characteristics_ch1", donors[0], *tissue[1:]],
        ["!Sample_characteristics_ch1", tissue[0], *donors[1:]],
        ["!Sample_data_row_count", *(40 + frame["dx"]).astype(str)],
        ["!series_matrix_table_begin"],
        ["ID_REF", *ids],
        *([name, *values] for name, values in frame.drop(columns="dx").items()),
        ["!series_matrix_table_end"],
    ]
    return ids, lines


@pytest.mark.parametrize("name", ["GSE1_series_matrix.txt.gz", "saved.csv", "saved.xlsx"])
def test_only_the_table_of_a_geo_series_is_features(name, tmp_path):
    frame, person = visits(5)
    (ids, lines), path = series(frame, person), tmp_path / name
    if name.endswith(".gz"):
        quoted = [
            [f'"{c}"' if isinstance(c, str) and c[0] != "!" else str(c) for c in r] for r in lines
        ]
        path.write_bytes(gzip.compress("\n".join(map("\t".join, quoted)).encode()))
    else:
        sheet = pd.DataFrame([line + [""] * (91 - len(line)) for line in lines])
        save = sheet.to_csv if name.endswith(".csv") else sheet.to_excel
        save(path, header=False, index=False)
    pd.DataFrame({"gsm": ids, "y": frame["dx"]}).to_csv(labels := tmp_path / "l.csv", index=False)
    for data in (
        dropreg.read(path, "tissue"),
        dropreg.read(path, "y", labels=labels, features_in_rows=True),
    ):
        np.testing.assert_array_equal(data.x, frame.drop(columns="dx").to_numpy("f"))
        assert (data.y.tolist(), list(data.ids)) == (frame["dx"].tolist(), ids)
        assert_grouped(data, person)


def test_a_series_without_a_table_labels_a_file_of_counts(tmp_path):
    frame, person = visits(6)
    ids, lines = series(frame, person)
    (labels := tmp_path / "series.txt").write_text(
        "\n".join("\t".join(line) for line in lines[:-41] + lines[-1:])
    )
    counts = frame.assign(dx=frame["dx"].map({True: "t", False: "n"}), __no_feature=frame["dx"] * 9)
    counts.set_axis(ids).T.to_csv(tmp_path / "counts.tsv", sep="\t")
    data = dropreg.read(tmp_path / "counts.tsv", "tissue", labels=labels)
    assert_grouped(data, person)
    assert data.y.tolist() == frame["dx"].tolist()
    with pytest.raises(ValueError, match="no usable feature"):
        dropreg.read(labels, "tissue")


def written(frame, folder):
    frame.to_csv(folder / "data.csv", index=False)
    return folder / "data.csv"


@pytest.mark.parametrize("numeric", [False, True])
@pytest.mark.parametrize("kind", ["text", "counted", "initials"])
@pytest.mark.parametrize("people", [5, 8])
def test_a_few_people_under_an_unknown_name_are_a_question(people, kind, numeric, tmp_path):
    frame, person = visits(0, people, each=6)
    if numeric:
        frame["dx"] = 10 * (3 * person % people) + np.random.default_rng(0).normal(size=len(frame))
    path = written(frame.assign(mouse=IDS[kind](person)), tmp_path)
    with pytest.raises(ValueError, match=r"is 'mouse' an id.*--groups.*--use"):
        dropreg.read(path, "dx")
    with pytest.raises(ValueError, match=r"is 'mouse' an id.*--groups.*--no-groups"):
        dropreg.read(path, "dx", drop="mouse")
    assert_grouped(dropreg.read(path, "dx", groups="mouse"), person)
    assert dropreg.read(path, "dx", use="mouse").groups is None


@pytest.mark.parametrize("ids", [["P1", "P2", "P3"], [1.01, 1.02, 2.01, 2.02, 2.03, 3.01]])
def test_a_feature_that_names_three_people_or_has_decimals_is_a_question(ids, tmp_path):
    frame, person = visits(0, len(ids), each=8, signature=0)
    with pytest.raises(ValueError, match=r"is 'Pt' an id.*--groups.*--use.*--drop"):
        dropreg.read(written(frame.assign(Pt=np.array(ids)[person]), tmp_path), "dx")


@pytest.mark.parametrize("pattern", ["M{}_{}", "{}_{}"])
def test_a_few_people_are_found_in_sample_names(pattern, tmp_path):
    frame, person = visits(0, people=9, each=4)
    names = [pattern.format(each, row % 4) for row, each in enumerate(person)]
    path = written(frame.assign(sample=names), tmp_path)
    assert_grouped(dropreg.read(path, "dx"), person)
    assert dropreg.read(path, "dx", groups=[]).groups is None


def test_categories_with_an_effect_and_crossed_treatments_are_no_question(tmp_path):
    rng, (diet, dose) = np.random.default_rng(0), np.divmod(np.arange(90) // 3, 6)
    x = rng.normal(size=(5, 10))[diet] + rng.normal(size=(6, 10))[dose]
    frame = pd.DataFrame(x + 0.3 * rng.normal(size=x.shape)).add_prefix("m")
    frame = frame.assign(diet=np.array([*"ABCDE"])[diet], dose=dose)
    frame["y"] = diet + dose + 0.3 * rng.normal(size=90)
    data = dropreg.read(written(frame, tmp_path), "y")
    assert (data.groups, len(data.features)) == (None, 12)


FORMS = {
    "decimal": lambda person, _: f"{person // 6 + 1}.{person % 6 + 1:02}",
    "spelling": lambda person, visit: ("p{}", "P{}", "P {}")[visit].format(person),
    "long": lambda person, _: str(9 * 10**18 + int(person)),
}


@pytest.mark.parametrize("name", ["kode", "patient_id"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("signature", [0, 1])
def test_an_id_in_any_form_groups_and_is_no_feature(signature, form, name, tmp_path):
    frame, person = visits(1, signature=signature)
    frame[name] = [FORMS[form](each, row % 3) for row, each in enumerate(person)]
    assert_grouped(dropreg.read(written(frame, tmp_path), "dx"), person)


def test_numbers_that_group_are_ids_if_evenly_spaced_and_else_a_question(tmp_path):
    frame, person = visits(2, people=60, each=2)
    rows = np.random.default_rng(0).permutation(np.flatnonzero((person < 20) | (frame.index % 2)))
    path = written(frame.assign(kode=1000 + 7 * person).iloc[rows], tmp_path)
    assert_grouped(dropreg.read(path, "dx"), person[rows])
    height = np.random.default_rng(0).normal(170, 9, 60).round(3)[person]
    path = written(frame.assign(m0=height), tmp_path)
    with pytest.raises(ValueError, match=r"is 'm0' an id.*measurement, give both"):
        dropreg.read(path, "dx")
    assert_grouped(dropreg.read(path, "dx", groups="m0", use="m0"), person)
    assert dropreg.read(path, "dx", groups="m0").x.shape[1] == 39


@pytest.mark.parametrize("signature", [0, 1])
def test_a_number_that_starts_again_in_each_centre(signature, tmp_path):
    frame, person = visits(3, signature=signature)
    path = written(frame.assign(centre=IDS["text"](person // 6), nr=person % 6 + 1), tmp_path)
    with pytest.raises(ValueError, match=r"--groups 'centre' --groups 'nr', or give --no-groups"):
        dropreg.read(path, "dx")
    for words, expected in [
        (["--groups", "centre", "--groups", "nr"], ["centre", "nr"]),
        (["--no-groups"], ()),
    ]:
        assert parser().parse_args(["train", "file", *words]).groups == expected
    assert_grouped(dropreg.read(path, "dx", groups=["centre", "nr"]), person)
    data = dropreg.read(path, "dx", groups=())
    assert (data.groups, len(data.features)) == (None, 42)


def test_an_unknown_target_in_a_series_lists_its_characteristics(tmp_path):
    ids, lines = series(*visits(0))
    lines[50:50] = [[f"!Sample_contact_{number}", *ids] for number in range(6)]
    (path := tmp_path / "series.txt").write_text("\n".join("\t".join(map(str, x)) for x in lines))
    with pytest.raises(ValueError, match="there are 'individual', 'tissue'"):
        dropreg.read(path, "y")


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_tall_table_keeps_its_measurements_and_groups_by_an_id_of_fractions(shuffled, tmp_path):
    rng, person = np.random.default_rng(0), np.repeat(np.arange(4000), 5)
    person = rng.permutation(person) if shuffled else person
    x = rng.normal(size=(4000, 40))[person] + 0.2 * rng.normal(size=(len(person), 40))
    frame = pd.DataFrame(x.round(2)).add_prefix("level")
    frame = frame.assign(code=person / 10 + 0.05, y=rng.integers(2, size=len(person)))
    frame.to_csv(tmp_path / "tall.csv", index=False)
    assert_grouped(dropreg.read(tmp_path / "tall.csv", "y"), person)
