"""Formats that declare their columns' types: ARFF, Parquet, and scikit-learn's data sets."""

import csv
import re
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from dropreg.data import files
from dropreg.data.cells import Dialect
from dropreg.data.delimited import lines_of
from dropreg.data.table import Table, from_frame

EMBEDDED = ("breast_cancer", "digits", "iris", "wine")
_DECLARATION = re.compile(r"""\s*(@\w+)\s*('(?:[^'\\]|\\.)*'|"[^"]*"|[^\s{]*)\s*(.*)""")
_UNCOMMENTED = re.compile(r"""(?:'(?:[^'\\]|\\.)*+'|"[^"]*+"|[^%])*+""")


def _declaration(line: str) -> str:
    """As the parser needs it, which splits at spaces alone, cuts integers and knows no dates."""
    if not (parts := _DECLARATION.match(line)):
        return line
    keyword, name, kind = parts.groups()
    if keyword.lower() != "@attribute":
        return f"{keyword} _"
    word = re.split(r"\W", kind.lower())[0]
    kind = {"integer": "real", "numeric": "real", "date": "string"}.get(word, word)
    return f"{keyword} {name} {kind or parts[3][: parts[3].rfind('}') + 1] or '?'}"


def _instance(line: str) -> str:
    """Without a comment after it."""
    line = _UNCOMMENTED.match(line)[0] if "%" in line else line  # type: ignore[index]
    if "{" in line and re.search(r",\s*\{[\d.]+\}\s*$", line):
        raise ValueError("its rows have weights, such as {2}, which training cannot use")
    return line


def read_arff(text: str, dialect: Dialect) -> Table:
    # LIAC-ARFF as scikit-learn maintains it. Its own last release can hang on a list of levels.
    from sklearn.externals import _arff

    lines = (
        _declaration(line) if line.lstrip()[:1] == "@" else _instance(line)
        for line in lines_of(text)
    )
    try:
        content = _arff.load(lines, return_type=_arff.DENSE_GEN)
        names, types = zip(*content["attributes"], strict=True)
        files.check_shape(text.count("\n") - len(names), len(names))
        numeric = [place for place, kind in enumerate(types) if kind == "REAL"]
        others = [place for place, kind in enumerate(types) if kind != "REAL"]
        numbers, words = [], []
        while rows := list(islice(content["data"], 1 + 2**18 // len(names))):
            block = np.array(rows, object)
            numbers.append(block[:, numeric].astype(float))
            words.append(block[:, others])
    except (_arff.ArffException, csv.Error, IndexError) as error:
        cause = re.sub("(?<=.)(?=[A-Z])", " ", type(error).__name__).lower()
        line = len(text[: len(text) - sum(map(len, lines))].splitlines())
        raise ValueError(f"it is not valid ARFF: {cause} near line {line}") from error
    if not numbers:
        raise ValueError("it has a header but no rows")
    columns = {
        place: values if types[place] == "STRING" else pd.Categorical(values)
        for place, values in zip(others, np.concatenate(words).T, strict=True)
    }
    parts = pd.DataFrame(np.concatenate(numbers), columns=numeric), pd.DataFrame(columns)
    frame = pd.concat(parts, axis=1).sort_index(axis=1)
    return from_frame(frame.set_axis(names, axis=1), dialect)


def read_parquet(path: Path, dialect: Dialect) -> Table:
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        cells = file.metadata.num_rows * file.metadata.num_columns
        files.check_shape(file.metadata.num_rows, file.metadata.num_columns)
        files.check_size(path, max(sum(group.total_byte_size for group in groups), cells))
        flat = [field.name for field in file.schema_arrow if not pa.types.is_nested(field.type)]
        if nested := set(file.schema_arrow.names) - set(flat):
            raise ValueError(f"its column {min(nested)!r} holds lists; give each entry a column")
        frame = file.read().to_pandas(ignore_metadata=True)
    for name in frame.select_dtypes("timedelta"):
        frame[name] = frame[name].dt.total_seconds()
    unnamed = {name: "" for name in frame.columns if name.startswith("__index_level_")}
    return from_frame(frame.rename(columns=unnamed), dialect)


def read_named(name: str, dialect: Dialect) -> tuple[Table, str | None]:
    """The table, and its usual target."""
    from sklearn import datasets  # slow to import

    if name in EMBEDDED:
        bunch = getattr(datasets, f"load_{name}")(as_frame=True)
        frame = bunch.data.assign(target=bunch.target_names[bunch.target])
        return from_frame(frame, dialect), "target"
    wanted = name.removeprefix("openml:")
    query = {"data_id": int(wanted)} if wanted.isdigit() else {"name": wanted}
    # The other parser fails on nominal columns of 0 and 1.
    bunch = datasets.fetch_openml(**query, as_frame="auto", parser="liac-arff")
    frame, targets = bunch.frame, list(bunch.target_names)
    if frame is None:  # a sparse set
        files.check_shape(*bunch.data.shape)
        frame = pd.DataFrame(bunch.data.toarray(), columns=bunch.feature_names)
        for column, levels in (bunch.get("categories") or {}).items():
            if column in frame:
                frame[column] = pd.Categorical.from_codes(
                    frame[column].fillna(-1).astype(int), levels
                )
        if targets:
            frame[targets] = pd.DataFrame(bunch.target)
    table = from_frame(frame, dialect)
    annotations = frozenset(map(frame.columns.get_loc, targets))
    return table.replace(annotations=annotations), next(iter(targets), None)
