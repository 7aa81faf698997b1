"""Opening a file or a named data set, by its kind."""

import dataclasses
import os
import zipfile
import zlib
from pathlib import Path

import pandas as pd
import pyarrow as pa
import python_calamine

from dropreg.core.aliases import PathLike
from dropreg.core.archives import read_arrays, unpacked_size
from dropreg.data import files, typed
from dropreg.data.cells import Dialect, tidy
from dropreg.data.delimited import read_delimited
from dropreg.data.plink import Matrix, read_bed, read_raw
from dropreg.data.table import Table, from_frame
from dropreg.data.workbooks import read_workbook

_DAMAGED = EOFError, zipfile.BadZipFile, zlib.error, NotImplementedError
_UNREADABLE = *_DAMAGED, ValueError, OSError, python_calamine.CalamineError, pa.ArrowException
_OTHER_FORMATS = {
    "an AnnData (h5ad) file": ".h5ad",
    "an HDF5 file": ".h5 .hdf5 .loom",
    "a Stata file": ".dta",
    "an SPSS file": ".sav .zsav .por",
    "a SAS file": ".sas7bdat .xpt",
    "an R file": ".rds .rda .rdata",
    "a MATLAB file": ".mat",
    "a Matrix Market file": ".mtx",
    "a JSON file": ".json .jsonl",
    "a Feather file": ".feather .arrow",
    "a pickle": ".pkl .pickle",
    "a bare array": ".npy",
    "a GEO SOFT file, not a series matrix": ".soft",
    "an archive": ".zip .tar .tgz .7z .bz2 .xz",
}
_CONVERSIONS = {".vcf": "--vcf", ".bcf": "--bcf", ".pgen": "--pfile", ".ped": "--pedmap"}


@dataclasses.dataclass(frozen=True)
class Source:
    """What is known of each sample, any features beside that, and its usual target."""

    table: Table
    matrix: Matrix | None = None
    target: str | None = None


def _read_npz(path: Path, dialect: Dialect) -> Source:
    files.check_size(path, unpacked_size(path))
    with path.open("rb") as file:
        arrays = read_arrays(file)
    listed = arrays.pop("feature_names", None)
    matrices = [name for name, array in arrays.items() if array.ndim == 2 and array.shape[1] > 1]
    matrices = [name for name in arrays if name.lower() == "x"] or matrices
    if len(matrices) != 1 or (x := arrays.pop(matrices[0])).ndim != 2 or x.dtype.kind not in "biuf":
        raise ValueError(f"it needs one matrix of numbers named x, but holds {[*arrays]}")
    files.check_shape(1, x.shape[1])
    names = [f"x{i}" for i in range(x.shape[1])] if listed is None else listed.astype(str).ravel()
    if len(names) != x.shape[1]:
        raise ValueError(f"it has {len(names)} feature_names for {x.shape[1]} columns")
    vectors = {
        name: array.ravel().astype(str) if array.dtype.kind == "S" else array.ravel()
        for name, array in arrays.items()
        if array.shape in ((len(x),), (len(x), 1))
    }
    samples = from_frame(pd.DataFrame(vectors, index=range(len(x))), dialect)
    return Source(samples, Matrix(x, list(map(tidy, names))), "y" if "y" in vectors else None)


def _read_file(path: Path, dialect: Dialect, sheet: str | None, wanted: str | None) -> Source:
    kind = Path(path.name.lower().removesuffix(".gz").removesuffix(".bgz")).suffix
    if kind in _CONVERSIONS:
        given = path if kind in (".vcf", ".bcf") else path.with_suffix("")
        raise ValueError(
            f"convert it first, with: plink2 {_CONVERSIONS[kind]} {given} --max-alleles 2 "
            "--make-bed --out genotypes; then give genotypes.bed"
        )
    if not path.is_file():
        named = ", ".join(typed.EMBEDDED)
        raise ValueError(f"no such file; named data sets are {named} and openml:NAME")
    for name, suffixes in _OTHER_FORMATS.items():
        if kind in suffixes.split():
            raise ValueError(f"it is {name}; save its table as CSV, Parquet or npz")
    match kind:
        case ".bed" | ".bim" | ".fam":
            return Source(*read_bed(path, dialect))
        case ".raw":
            return Source(*read_raw(files.read_text(path), dialect))
        case ".xlsx" | ".xlsm" | ".xls" | ".ods":
            return Source(read_workbook(path, sheet, wanted, dialect))
        case ".arff":
            return Source(typed.read_arff(files.read_text(path), dialect))
        case ".parquet" | ".pq":
            return Source(typed.read_parquet(path, dialect))
        case ".npz":
            return _read_npz(path, dialect)
    return Source(read_delimited(files.read_text(path), dialect))


def open_source(
    source: PathLike, dialect: Dialect, sheet: str | None = None, wanted: str | None = None
) -> Source:
    """`wanted` is a column that tells the right sheet of a workbook from the others."""
    if dialect.decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', got {dialect.decimal!r}")
    name = os.fspath(source)
    try:
        if not Path(name).is_file() and (name in typed.EMBEDDED or name.startswith("openml:")):
            table, target = typed.read_named(name, dialect)
            return Source(table, None, target)
        return _read_file(Path(name), dialect, sheet, wanted)
    except _UNREADABLE as error:
        reason = "it is truncated or damaged" if isinstance(error, _DAMAGED) else tidy(error)
        raise ValueError(f"cannot read {tidy(name)}: {reason}") from error
