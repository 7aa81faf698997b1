"""Times each reader beside its bare library call, on simulated files. Needs openpyxl."""

import tempfile
from functools import partial
from pathlib import Path

import bed_reader
import numpy as np
import pandas as pd
from scipy.io import arff
from timing import at_most, cold_and_warm, describe_machine, print_header, print_row

import dropreg

RNG = np.random.default_rng(0)


def table(rows: int, columns: int) -> pd.DataFrame:
    values = pd.DataFrame(RNG.lognormal(3, 1, (rows, columns)).round(2)).add_prefix("probe")
    return pd.concat([values, pd.Series(RNG.choice(["a", "b"], rows), name="class")], axis=1)


def write_files(folder: Path) -> list[tuple]:
    """Each file, with its target and the call that merely loads it."""
    wide, tall = table(200, 12_000), table(100_000, 40)
    wide.to_csv(folder / "wide.csv", index=False)
    wide.to_csv(
        folder / "wide.csv.gz", index=False, compression={"method": "gzip", "compresslevel": 1}
    )
    tall.to_csv(folder / "tall.tsv", index=False, sep="\t")
    tall.to_parquet(folder / "tall.parquet")
    samples = [f"GSM{index}" for index in range(len(wide))]
    classes = "\t".join(["!Sample_characteristics_ch1", *('"class: ' + wide["class"] + '"')])
    probes = wide.iloc[:, :-1].set_axis(samples).T.to_csv(sep="\t", quoting=2, index_label="ID_REF")
    (folder / "series.txt").write_text(f"{classes}\n{probes}")
    table(100, 2000).to_excel(folder / "wide.xlsx", index=False)
    attributes = "".join(f"@attribute {name} numeric\n" for name in wide.columns[:-1])
    rows = wide.to_csv(index=False, header=False)
    (folder / "wide.arff").write_text(
        f"@relation r\n{attributes}@attribute class {{a,b}}\n@data\n{rows}"
    )
    np.savez(
        folder / "wide.npz", x=RNG.random((2000, 20_000), np.float32), y=RNG.integers(2, size=2000)
    )
    genotypes = RNG.integers(3, size=(2500, 50_000), dtype=np.int8)
    sex = RNG.integers(1, 3, size=2500)
    bed_reader.to_bed(folder / "wide.bed", genotypes, {"sex": sex})
    people = pd.DataFrame(
        {"FID": 0, "IID": range(500), "PAT": 0, "MAT": 0, "SEX": sex[:500], "PHENOTYPE": -9}
    )
    counts = pd.DataFrame(genotypes[:500, :12_000]).add_prefix("rs").add_suffix("_A")
    pd.concat([people, counts], axis=1).to_csv(folder / "wide.raw", sep=" ", index=False)

    def load_bed(path: Path) -> tuple:
        bed = bed_reader.open_bed(path)
        return bed.read(dtype="int8", order="C"), bed.iid, bed.sid

    return [
        ("wide.csv", "class", pd.read_csv),
        ("wide.csv.gz", "class", pd.read_csv),
        ("tall.tsv", "class", partial(pd.read_csv, sep="\t")),
        ("tall.parquet", "class", pd.read_parquet),
        ("series.txt", "class", partial(pd.read_csv, sep="\t", comment="!")),
        ("wide.xlsx", "class", partial(pd.read_excel, engine="calamine")),
        ("wide.arff", "class", arff.loadarff),
        ("wide.npz", "y", lambda path: dict(np.load(path))),
        ("wide.bed", "sex", load_bed),
        ("wide.raw", "sex", partial(pd.read_csv, sep=" ")),
    ]


def main() -> None:
    print(describe_machine("pandas"))
    print_header("file", "shape", "bare call, ms", "`read`, ms", "ratio")
    with tempfile.TemporaryDirectory() as folder:
        for name, target, load in write_files(Path(folder)):
            path = Path(folder, name)
            bare = cold_and_warm(lambda load=load, path=path: load(path) is None)[1]
            ours = cold_and_warm(partial(dropreg.read, path, target))[1]
            shape = "{:,} × {:,}".format(*dropreg.read(path, target).x.shape)
            print_row(
                name, shape, f"{bare * 1e3:.0f}", f"{ours * 1e3:.0f}", at_most(ours / bare, 1.5)
            )


if __name__ == "__main__":
    main()
