"""Files past the limits are refused at once, and damaged ones get one line."""

import gzip
import io
import subprocess
import sys
import zipfile
from pathlib import Path

import bed_reader
import numpy as np
import openpyxl
import pandas as pd
import pytest

import dropreg
from dropreg.data.matching import read_matching

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "id": [f"S{i}" for i in range(14)],
        "a": RNG.normal(size=14).round(2),
        "b": RNG.choice(["<1", "2", "5", "NA"], 14),
        "c": RNG.choice(["red", "blue, dark"], 14),
        "y": ["ill", "well"] * 7,
    }
)
COUNTS = RNG.integers(3, size=(14, 3), dtype=np.int8)


def write_samples(folder):
    FRAME.to_csv(folder / "data.csv", index=False)
    FRAME.to_csv(folder / "data.csv.gz", index=False)
    FRAME.to_csv(folder / "data.tsv", index=False, sep="\t")
    FRAME.to_excel(folder / "data.xlsx", index=False)
    FRAME.to_parquet(folder / "data.parquet")
    np.savez(folder / "data.npz", x=COUNTS * 0.5, y=FRAME["y"].to_numpy(str))
    header = "@relation r\n@attribute a real\n@attribute y {ill,well}\n@data\n"
    (folder / "data.arff").write_text(header + FRAME[["a", "y"]].to_csv(index=False, header=False))
    rows = FRAME.assign(y="y: " + FRAME["y"])[["y", "id", "a"]].T
    rows.index = "!Sample_characteristics_ch1", "!series_matrix_table_begin\nID_REF", "probe"
    lines = ["\t".join(map(str, row)) for row in rows.itertuples()]
    (folder / "series.txt").write_text("\n".join([*lines, "!series_matrix_table_end"]))
    people = [f"F{i // 2} S{i} 0 0 1 {1 + i % 2}" for i in range(14)]
    rows = [f"{person} {a} {b} {c}" for person, (a, b, c) in zip(people, COUNTS, strict=True)]
    (folder / "g.raw").write_text(
        "\n".join(["FID IID PAT MAT SEX PHENOTYPE a_A b_C c_G(/T)", *rows])
    )
    bed_reader.to_bed(folder / "g.bed", COUNTS)
    (folder / "g.fam").write_text("\n".join(people))
    (folder / "g.pheno").write_text("\n".join(each.replace(" 0 0 1", "") for each in people))


def damaged(content, rng):
    content = bytearray(content)
    for _ in range(rng.integers(1, 4)):
        at, length = rng.integers(len(content) + 1), rng.integers(1, 30)
        match rng.integers(5):
            case 0:
                del content[at:]
            case 1:
                del content[at : at + length]
            case 2 if at < len(content):
                content[at] ^= 1 << rng.integers(8)
            case 3:
                content[at:at] = content[at : at + length] * rng.integers(1, 40)
            case _:
                content[at:at] = rng.choice(
                    [*"\n\t,;\"' {}%#!<_:-", "\n\n", "9" * 400, "e999"]
                ).encode()
    return bytes(content)


ROUNDS = 150
TEXT = "data.csv", "data.tsv", "data.arff", "series.txt", "g.raw", "g.fam", "g.bim", "g.pheno"


@pytest.mark.parametrize(
    "name", [*TEXT, "g.bed", "data.csv.gz", "data.xlsx", "data.npz", "data.parquet"]
)
def test_a_damaged_file_is_read_or_gets_one_line(name, tmp_path):
    write_samples(tmp_path)
    path, rng, messages = tmp_path / name, np.random.default_rng(0), []
    source = tmp_path / "g.bed" if name == "g.pheno" else path
    arguments = source, "phenotype" if name.startswith("g.") else "y"
    labels = path if name == "g.pheno" else None
    content, features = path.read_bytes(), dropreg.read(*arguments, labels=labels).features
    for _ in range(ROUNDS):
        path.write_bytes(damaged(content, rng))
        try:
            read_matching(source, features, allow_missing=True)
            dropreg.read(*arguments, labels=labels)
        except ValueError as error:
            messages.append(str(error))
    assert messages
    assert all(message.isprintable() and len(message) < 600 for message in messages)


def test_no_flipped_bit_in_a_saved_model_goes_unnoticed(tmp_path):
    original = Path(__file__).parents[1] / "studies/classifier-v1.npz"
    dropreg.load(original).save(tmp_path / "new.npz")
    for source in original, tmp_path / "new.npz":
        content, model, refused = source.read_bytes(), dropreg.load(source), 0
        expected = model.coefficients()[0]
        directory = content.index(b"PK\x01\x02")
        for place in [*range(0, directory, 97), *range(directory, len(content))]:
            spoiled = bytearray(content)
            spoiled[place] ^= 1 << place % 8
            (tmp_path / "model.npz").write_bytes(spoiled)
            try:
                found = dropreg.load(tmp_path / "model.npz")
            except ValueError:
                refused += 1
            else:
                np.testing.assert_array_equal(found.coefficients()[0], expected)
                assert found.history.keys() == model.history.keys()
        assert refused > 100


def test_files_past_the_limits(tmp_path, monkeypatch):
    def refused(name, content, match, load=dropreg.read):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(ValueError, match=match):
            load(tmp_path / name, *["y"] * (load is dropreg.read))

    refused("a.csv.gz", gzip.compress(b"a,y\n" + b"0,0\n" * 2**25), "200 times its size")
    with zipfile.ZipFile(bomb := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", bytes(2**27))
    refused("a.npz", bomb.getvalue(), "times its size")
    refused("model.npz", bomb.getvalue(), "times its size", dropreg.load)
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = workbook.active["XFD1048576"] = 1
    workbook.save(stray := io.BytesIO())
    refused("a.xlsx", stray.getvalue(), "1,048,576 × 16,384")
    attributes = "".join(f"@attribute a{i} real\n" for i in range(20_000))
    refused("a.arff", f"@relation r\n{attributes}@data\n".encode() + b"{}\n" * 20_000, "cells")
    refused("a.csv", b"a," * 2**22 + b"y\n1,2\n", "columns, the limit")
    monkeypatch.setattr("dropreg.data.files.MAX_BYTES", 50)
    refused("a.csv", FRAME.to_csv().encode(), "the limit")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_a_file_of_the_shortest_cells_loads_in_a_small_multiple_of_its_size(tmp_path):
    cells = np.full((40_000, 2000), ord(","), np.uint8)
    cells[:, ::2], cells[:, -1] = RNG.integers(48, 51, (40_000, 1000), np.uint8), ord("\n")
    header = ",".join(f"c{i}" for i in range(1000)) + "\n"
    (path := tmp_path / "data.csv").write_bytes(header.encode() + cells.tobytes())
    script = (
        "import re, sys, dropreg; dropreg.read\n"
        "peak = lambda: int(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])\n"
        "before = peak(); dropreg.read(sys.argv[1], 'c0'); print(peak() - before)"
    )
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, check=True)
    assert 1024 * int(done.stdout) < 7 * path.stat().st_size
