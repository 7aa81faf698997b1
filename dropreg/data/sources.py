"""Opening a file or a named data set, by its kind."""

import csv
import dataclasses
import io
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import python_calamine
from scipy.io import arff

from dropreg.data import cells, files
from dropreg.data.delimited import read_delimited
from dropreg.data.genotypes import Matrix, read_bed, read_raw
from dropreg.data.table import Table, from_frame, header_row

EMBEDDED = ("breast_cancer", "digits", "iris", "wine")
_UNREADABLE = (
    ValueError,
    EOFError,
    OSError,
    csv.Error,
    zlib.error,
    zipfile.BadZipFile,
    python_calamine.CalamineError,
    NotImplementedError,
)


@dataclasses.dataclass(frozen=True)
class Source:
    """A source's contents, and the target that it names itself, if any."""

    content: Table | Matrix
    target: str | None = None


def _read_workbook(path: Path, sheet: str | None, wanted: str | None, decimal: str | None) -> Table:
    if path.suffix.lower() != ".xls":
        files.check_archive(path)
    workbook = python_calamine.CalamineWorkbook.from_path(path)
    names = [
        name
        for name in workbook.sheet_names
        if sheet is None or cells.fold(name) == cells.fold(sheet)
    ]
    if not names:
        raise ValueError(f"it has no sheet {sheet!r}, only {workbook.sheet_names}")
    tables = {}
    for name in names:
        rows = workbook.get_sheet_by_name(name, load_merged_cells=False).to_python()
        if len(rows) > 1:
            top = header_row(rows[:40])
            header = [f"{cell:.15g}" if isinstance(cell, float) else cell for cell in rows[top]]
            tables[name] = from_frame(
                pd.DataFrame(rows[top + 1 :], columns=range(len(header))), header, decimal
            )
    fitting = {name: table for name, table in tables.items() if wanted and table.find(wanted)}
    # Sheets of notes have few numbers.
    sizes = {name: np.isfinite(table.numbers).sum() for name, table in (fitting or tables).items()}
    large = [name for name, size in sizes.items() if size >= max(sizes.values()) / 10]
    if len(large) != 1:
        raise ValueError(
            f"choose one of the sheets {large} with --sheet" if large else "it is empty"
        )
    return tables[large[0]]


def _read_arff(path: Path) -> Table:
    try:
        records, description = arff.loadarff(io.StringIO(files.read_text(path), newline=None))
    except (IndexError, StopIteration) as error:
        raise ValueError("it is truncated, or a row has too few cells") from error
    columns = {
        name: pd.Categorical(records[name].astype(str)) if kind == "nominal" else records[name]
        for name, kind in zip(description.names(), description.types(), strict=True)
    }
    return from_frame(pd.DataFrame(columns), [name.strip("'\"") for name in columns])


def _read_npz(path: Path) -> Source:
    files.check_archive(path)
    with np.load(path, allow_pickle=False) as archive:
        arrays = dict(archive)
    listed = arrays.pop("feature_names", None)
    matrices = [name for name, array in arrays.items() if array.ndim == 2 and array.shape[1] > 1]
    matrices = [name for name in arrays if name.lower() == "x"] or matrices
    if len(matrices) != 1 or arrays[matrices[0]].ndim != 2:
        raise ValueError(f"it needs one matrix named x, but holds {list(arrays)}")
    x = arrays.pop(matrices[0])
    names = (
        [f"x{column}" for column in range(x.shape[1])]
        if listed is None
        else list(map(cells.tidy, listed))
    )
    if len(names) != x.shape[1]:
        raise ValueError(f"it has {len(names)} feature_names for {x.shape[1]} columns")
    vectors = {name: a.ravel() for name, a in arrays.items() if a.shape in ((len(x),), (len(x), 1))}
    # The row numbers keep a row whose label is missing from passing for a blank one.
    samples = from_frame(pd.DataFrame({"": np.arange(len(x)), **vectors}))
    values = x if x.dtype == np.int8 else x.astype(np.float32, copy=False)
    return Source(Matrix(values, names, samples), "y" if "y" in vectors else None)


def _read_named(name: str) -> Source:
    from sklearn import datasets  # slow to import

    if name in EMBEDDED:
        bunch = getattr(datasets, f"load_{name}")(as_frame=True)
        frame = bunch.data.assign(target=bunch.target_names[bunch.target])
        return Source(from_frame(frame), "target")
    wanted = name.removeprefix("openml:")
    query = {"data_id": int(wanted)} if wanted.isdigit() else {"name": wanted}
    bunch = datasets.fetch_openml(**query, as_frame=True)
    return Source(from_frame(bunch.frame), next(iter(bunch.target_names), None))


def _read_file(path: Path, sheet: str | None, wanted: str | None, decimal: str | None) -> Source:
    kind = Path(path.name.lower().removesuffix(".gz").removesuffix(".bgz")).suffix
    if kind in (".vcf", ".bcf"):
        raise ValueError(
            f"convert it first, with: plink2 --{kind[1:]} {path} --max-alleles 2 --make-bed --out "
            "genotypes; then give genotypes.bed"
        )
    if not path.is_file():
        raise ValueError(f"no such file; named data sets are {', '.join(EMBEDDED)} and openml:NAME")
    match kind:
        case ".bed" | ".bim" | ".fam":
            return Source(read_bed(path))
        case ".raw":
            return Source(read_raw(path))
        case ".xlsx" | ".xlsm" | ".xls" | ".ods":
            return Source(_read_workbook(path, sheet, wanted, decimal))
        case ".arff":
            return Source(_read_arff(path))
        case ".npz":
            return _read_npz(path)
    return Source(read_delimited(path, decimal))


def open_source(
    source: str | Path,
    sheet: str | None = None,
    wanted: str | None = None,
    decimal: str | None = None,
) -> Source:
    """`wanted` is a column that tells the right sheet of a workbook from the others."""
    name = str(source)
    try:
        if not Path(name).is_file() and (name in EMBEDDED or name.startswith("openml:")):
            return _read_named(name)
        return _read_file(Path(name), sheet, wanted, decimal)
    except _UNREADABLE as error:
        damaged = isinstance(error, EOFError | zipfile.BadZipFile | zlib.error)
        reason = "it is truncated or damaged" if damaged else cells.tidy(error)
        raise ValueError(f"cannot read {name}: {reason}") from error
