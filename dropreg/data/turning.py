"""Tables with a row for each feature and a column for each sample, as GEO's series are."""

import re

import numpy as np

from dropreg.data.cells import MISSING, WORD, tidy
from dropreg.data.files import check_shape
from dropreg.data.table import Table, from_text

SAMPLE_ID = "sample id"
# HTSeq and STAR add rows of reads that belong to no gene.
_NOT_A_GENE = re.compile(r"__[a-z_]+|N_(unmapped|multimapping|noFeature|ambiguous)", re.IGNORECASE)
_OF_A_GENE = re.compile(r"chr(om)?|start|end|(\w+[_ ])?length|entrez\w*", re.IGNORECASE)
# Beside so many rows of measurements, a row of words describes the samples.
_MEASUREMENTS = 20


def _mostly_numbers(table: Table, axis: int, where: slice) -> np.ndarray:
    kinds = table.kinds[:, where]
    return 2 * (kinds == WORD).sum(axis) < np.maximum((kinds != MISSING).sum(axis), 1)


def turned(table: Table) -> Table:
    """The first column names the features. Other columns of words are left out."""
    check_shape(*table.numbers.shape[::-1])
    named = np.array([bool(name) and not _OF_A_GENE.fullmatch(name) for name in table.names])
    samples = 1 + np.flatnonzero(named[1:] & _mostly_numbers(table, 0, slice(1, None)))
    if not len(samples):
        raise ValueError("with features in rows, no column holds a sample's numbers")
    ids = from_text({SAMPLE_ID: [table.names[column] for column in samples]}, table.dialect)
    names, spell, spell_id = [SAMPLE_ID, *table.spelled(0)], table.spell, ids.spell
    numbers = np.empty((len(names), len(samples)), table.numbers.dtype).T
    kinds = np.empty(numbers.shape[::-1], np.int8).T
    numbers[:, :1], kinds[:, :1] = ids.numbers.clip(-1e38, 1e38), ids.kinds
    for part, whole in ((table.numbers, numbers), (table.kinds, kinds)):
        np.take(part, samples, 1, whole.T[1:], "clip")

    def spell_turned(rows: np.ndarray, column: int) -> np.ndarray:
        return spell(column - 1, samples[rows]) if column else spell_id(rows, 0)

    found = Table(names, numbers, kinds, spell_turned, table.dialect)
    measured = _mostly_numbers(found, 0, slice(None))
    annotations = {column for column, name in enumerate(names) if _NOT_A_GENE.fullmatch(name)}
    if measured.sum() >= _MEASUREMENTS:
        annotations.update(np.flatnonzero(~measured).tolist())
        # So do the rows above such a row, and whole numbers, as for a batch, above fractions.
        top = found.numbers[:, 1 : 1 + _MEASUREMENTS]
        odd = ~(top % 1 > 0).any(0) & ((found.numbers[:8] % 1 > 0).any(0).mean() > 0.8)
        above = np.flatnonzero(~measured[1 : 1 + len(odd) // 2]).max(initial=-1) + 1
        annotations.update(range(1 + above + np.argmin(odd[above:])))
    return found.replace(annotations=frozenset({0, *annotations}))


def _characteristics(cell: str) -> list[tuple[str, str]]:
    """Pairs such as "tissue: liver". Older series put several in one cell."""
    parts = cell.split(";") if all(":" in part for part in cell.split(";")) else [cell]
    return [(tidy(part.split(":")[0]), part.split(":", 1)[1]) for part in parts if ":" in part]


def series(table: Table, lines: list[list[str]]) -> Table:
    """A GEO series matrix, from its table and the lines that begin with "!"."""
    keys = {line[0].strip() for line in lines}
    if "!series_matrix_table_begin" in keys and "!series_matrix_table_end" not in keys:
        raise ValueError("it is truncated: the series' table has no end")
    samples = [name for name in table.names[1:] if name]
    columns: dict[str, list[str]] = {}
    # Characteristics come first, so that a message which lists a few columns shows them.
    lines = sorted(lines, key=lambda line: not line[0].startswith("!Sample_characteristics"))
    for key, *values in (line for line in lines if line[0].startswith("!Sample_")):
        key = key.removeprefix("!Sample_")
        if any(map(str.strip, values[len(samples) :])):
            raise ValueError(f"!Sample_{key} has more cells than the table has samples")
        # Samples that lack a characteristic have their others on other lines.
        for sample, value in enumerate(values[: len(samples)]):
            pairs = _characteristics(value) if key.startswith("characteristics") else []
            for name, text in pairs or [(key, value)] * bool(value):
                name += " (channel 2)" * (bool(pairs) and key.endswith("ch2"))
                column = columns.setdefault(name, [""] * len(samples))
                column[sample] = f"{column[sample]}; {text}" if column[sample] else text
    if columns.pop("geo_accession", samples) != samples and samples[0].startswith("GSM"):
        raise ValueError("its table's samples are not those of !Sample_geo_accession, in order")
    found = turned(table)
    if len(found) != len(samples):
        raise ValueError("some of its samples have words in place of numbers")
    if not columns:
        return found
    described = from_text(dict(columns), table.dialect._replace(decimal="."))
    return found.beside(described.replace(annotations=frozenset(range(len(columns)))))
