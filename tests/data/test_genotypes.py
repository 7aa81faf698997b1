import bed_reader
import numpy as np
import pytest

import dropreg
from dropreg.data.alleles import Count, compare_alleles
from dropreg.data.matching import read_matching

COUNTS = np.array([[0, 1, 2], [2, -127, 0], [1, 1, 1], [0, 0, 2]], np.int8)
RAW = """FID IID PAT MAT SEX PHENOTYPE rs_3_G rs1_C rs2_A
f p1 0 0 1 1 2 2 1
f p2 0 0 2 2 0 0 NA
f p3 0 0 1 2 1 1 1
f p4 0 0 2 -9 2 2 0
"""


@pytest.fixture
def bed(tmp_path):
    properties = {
        "iid": ["p1", "p2", "p3", "p4"],
        "pheno": ["1", "2", "2", "-9"],
        "sid": ["rs1", "rs2", "rs_3"],
        "allele_1": list("AAG"),
        "allele_2": list("CGT"),
    }
    bed_reader.to_bed(tmp_path / "g.bed", COUNTS, properties)
    return tmp_path / "g.bed"


def test_bed_stays_one_byte_each_and_unknown_phenotypes_are_no_class(bed):
    data = dropreg.read(bed, "phenotype")
    assert (data.x.dtype, data.classes, data.missing) == (np.int8, ["1", "2"], -127)
    np.testing.assert_array_equal(data.x, COUNTS[:3])


def test_snps_are_matched_by_id_and_counted_allele(bed):
    bed.with_suffix(".raw").write_text(RAW)
    samples = read_matching(bed.with_suffix(".raw"), dropreg.read(bed, "phenotype").features)
    np.testing.assert_array_equal(samples.x, COUNTS)
    assert samples.ids == ["p1", "p2", "p3", "p4"]


@pytest.mark.parametrize(
    ("wanted", "given", "count"),
    [
        ("AG", "AG", Count.SAME),
        ("AG", "GA", Count.OTHER),
        ("AG", "0A", Count.OTHER),
        ("AG", "0G", Count.SAME),
        ("AT", "AT", Count.SAME_OR_STRAND),
        (("A", ""), ("G", ""), Count.OTHER),
        ("AG", ("0", ""), Count.UNKNOWN),
        ("AT", "TA", Count.OTHER_OR_STRAND),
        ("CG", ("G", ""), Count.OTHER_OR_STRAND),
        (("A", ""), ("T", ""), Count.OTHER_OR_STRAND),
        ("AG", "TC", Count.MISMATCH),
        ("AG", "AC", Count.MISMATCH),
    ],
)
def test_alleles(wanted, given, count):
    assert compare_alleles(tuple(wanted), tuple(given)) == count


def test_snps_that_may_be_on_the_other_strand_are_not_recoded_on_their_letters(bed):
    bim = bed.with_suffix(".bim")
    bim.write_text(bim.read_text().replace("A\tC", "A\tT"))
    features = dropreg.read(bed, "phenotype").features
    bim.write_text(bim.read_text().replace("A\tT", "T\tA"))
    with pytest.raises(ValueError, match=r"'rs1'.*--same-strand"):
        read_matching(bed, features)
    assert read_matching(bed, features, same_strand=True).x[:, 0].tolist() == [2, 0, 1, 2]
    assert read_matching(bed, features, allow_missing=True).x[:, 0].tolist() == [-127] * 4


@pytest.mark.parametrize("change", ["swapped", "other strand", "both"])
def test_other_snps_and_frequencies_tell_a_swap_from_the_other_strand(change, tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "g.bed"
    old, new = rng.binomial(2, np.linspace(0.1, 0.5, 40), (2, 200, 40)).astype(np.int8)
    alleles = np.array([list("AT" if snp % 5 == 0 else "AG") for snp in range(40)])
    ambiguous, swapped = alleles[:, 1] == "T", (np.arange(40) % 2 == 0) & (change != "other strand")

    def write(counts, pairs):
        properties = {"allele_1": pairs[:, 0], "allele_2": pairs[:, 1], "sex": [1, 2] * 100}
        bed_reader.to_bed(path, np.ascontiguousarray(counts), properties)

    write(old, alleles)
    features = dropreg.read(path, "sex").features
    crossed = swapped ^ (ambiguous & (change != "swapped"))
    write(np.where(swapped, 2 - new, new), np.where(crossed[:, None], alleles[:, ::-1], alleles))
    if change == "swapped":
        np.testing.assert_array_equal(read_matching(path, features, means=old.mean(0)).x, new)
    else:
        with pytest.raises(ValueError, match="other strand"):
            read_matching(path, features, means=old.mean(0))


def test_a_count_of_no_allele_is_missing(bed):
    (raw := bed.with_suffix(".raw")).write_text(
        "FID IID PAT MAT SEX PHENOTYPE rs1_0 rs2_0(/A) rs_3_G\nf p 0 0 1 1 0 0 1\n"
    )
    assert read_matching(raw, dropreg.read(bed, "phenotype").features).x.tolist() == [[-127, 2, 1]]


def test_dosages_keep_their_fractions(bed):
    (raw := bed.with_suffix(".raw")).write_text(RAW.replace("1 2 2 1", "1 1.75 2 1"))
    expected = [[1.75, 2, 1], [0, 0, np.nan], [1, 1, 1]]
    np.testing.assert_array_equal(dropreg.read(raw, "phenotype").x, expected)
    x = read_matching(raw, dropreg.read(bed, "phenotype").features).x
    np.testing.assert_array_equal(x[:2], [[0, 1, 1.75], [2, np.nan, 0]])


def test_bim_and_fam_with_any_white_space_and_a_status_of_0_and_1(bed):
    bim, fam = bed.with_suffix(".bim"), bed.with_suffix(".fam")
    bim.write_text(bim.read_text().replace("\t", "  ").replace("\n", "\r\n"))
    fam.write_text("\n".join(f"0\tp{i} 0 0 0 {i % 2}" for i in range(4)))
    data = dropreg.read(bed, "phenotype")
    assert (data.classes, data.y.tolist(), data.groups) == (["0", "1"], [0, 1, 0, 1], None)
    np.testing.assert_array_equal(data.x, COUNTS)


@pytest.mark.parametrize("header", ["FID IID status\n", "#FID\tIID\tstatus\n", ""])
def test_phenotype_files_join_on_both_ids_and_have_plinks_codes(header, bed):
    bed.with_suffix(".fam").write_text("".join(f"{f} {i} 0 0 0 -9\n" for f in "12" for i in "12"))
    rows = "2 1 1\n1 2 2\n2 2 -9\n1 1 0\n"
    (labels := bed.with_name("pheno.txt")).write_text(
        header + rows.replace(" ", "\t" if "\t" in header else " ")
    )
    data = dropreg.read(bed, "status", labels=labels)
    assert (list(data.ids), data.y.tolist(), data.classes) == (["1 2", "2 1"], [1, 0], ["1", "2"])
    assert dropreg.read(bed, "status", labels=labels, not_missing="0").classes == ["0", "1", "2"]
    labels.write_text("IID,status\n1,case\n2,control\n")
    with pytest.raises(ValueError, match="both FID and IID"):
        dropreg.read(bed, "status", labels=labels)


def test_a_measured_phenotype_keeps_its_zeros(bed):
    values = "0", "1.5", "-9", "2.25"
    bed.with_suffix(".fam").write_text("".join(f"0 p{v} 0 0 0 {v}\n" for v in values))
    data = dropreg.read(bed, "phenotype")
    assert (data.classes, data.y.tolist()) == ([], [0, 1.5, 2.25])


def test_truncated_files(bed):
    bed.write_bytes(bed.read_bytes()[:-1])
    bed.with_suffix(".raw").write_text(RAW[:-3])
    for path in (bed, bed.with_suffix(".raw")):
        with pytest.raises(ValueError, match="truncated"):
            dropreg.read(path, "phenotype")
