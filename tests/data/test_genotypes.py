import bed_reader
import numpy as np
import pytest

import dropreg
from dropreg.data.genotypes import counts_other_allele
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
    ("wanted", "given", "flip"),
    [
        ("AG", "AG", False),
        ("AG", "GA", True),
        ("AG", "0A", True),
        ("AG", "0G", False),
        (("A", ""), ("G", ""), True),
    ],
)
def test_alleles(wanted, given, flip):
    assert counts_other_allele("rs1", tuple(wanted), tuple(given)) == flip


@pytest.mark.parametrize(("wanted", "given"), [("AG", "TC"), ("AG", "AC"), (("A", ""), ("T", ""))])
def test_alleles_that_could_be_another_strand_are_refused(wanted, given):
    with pytest.raises(ValueError, match="strand"):
        counts_other_allele("rs1", tuple(wanted), tuple(given))


def test_truncated_files(bed):
    bed.write_bytes(bed.read_bytes()[:-1])
    bed.with_suffix(".raw").write_text(RAW[:-3])
    for path in (bed, bed.with_suffix(".raw")):
        with pytest.raises(ValueError, match="truncated"):
            dropreg.read(path, "phenotype")
