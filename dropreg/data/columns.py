"""Which columns of a table are features, and their encoding. Labels play no part in it."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from dropreg.data.cells import fold
from dropreg.data.names import named_as_id, named_as_serial
from dropreg.data.table import Table

MAX_CATEGORIES = 50


class Feature(NamedTuple):
    """A column of the file. `categories` is None for a number, and `alleles` is set for a SNP."""

    name: str
    categories: tuple[str, ...] | None = None
    alleles: tuple[str, str] | None = None

    @property
    def indicators(self) -> tuple[str, ...]:
        """The categories that get a column of 0 and 1. Of two, the first needs none."""
        categories = self.categories or ()
        return categories[1:] if len(categories) == 2 else categories


def _is_numeric(table: Table, column: int) -> bool:
    """Whether the column's words are strays among numbers."""
    numbers = table.numbers[:, column]
    numbers, strays = numbers[~np.isnan(numbers)], np.count_nonzero(table.words[column] != "")
    few = strays <= max(1, (strays + len(numbers)) / 20)
    return bool(strays < len(numbers)) and bool(few or len(np.unique(numbers)) > 10)


def _may_count_rows(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By column, whether it is nearly always in order, and whether it spans about n values."""
    steps = np.diff(numbers, axis=0)
    known = np.maximum((~np.isnan(steps)).sum(0), 1)
    if len(numbers) < 12:
        return (steps == 1).all(0) & (len(numbers) > 2), np.zeros(len(known), bool)
    ordered = np.maximum((steps > 0).sum(0), (steps < 0).sum(0)) >= np.maximum(0.9 * known, 10)
    span = np.fmax.reduce(numbers) - np.fmin.reduce(numbers)
    return ordered, (len(numbers) - 1 <= span) & (span < 2 * len(numbers))


def _identifies_rows(name: str, values: np.ndarray, ordered: bool, dense: bool) -> bool:
    """Whether whole numbers are ids, by their order, their density or their name."""
    if ordered or named_as_id(name):
        return True
    needed = 0.9 if named_as_serial(name) else 1 if dense else None
    return needed is not None and len(np.unique(values)) >= needed * len(values)


def choose_features(
    table: Table, skip: Collection[int], use: Collection[int], categorical: Collection[int]
) -> tuple[dict[int, Feature], dict[str, list[str]]]:
    """The features by column, and the names of the columns left out, by reason."""
    numbers, rows = table.numbers, len(table.numbers)
    present = ~np.isnan(numbers)
    filled = present.sum(0).tolist()
    whole = np.flatnonzero(((numbers == np.floor(numbers)) | ~present).all(0))
    hints = zip(*_may_count_rows(numbers[:, whole]), strict=True)
    counters = dict(zip(whole.tolist(), hints, strict=True))
    features: dict[int, Feature] = {}
    left_out: dict[str, list[str]] = {}
    for column, name in enumerate(table.names):
        if column in skip:
            continue
        count, feature, reason = filled[column], Feature(name or f"column {column + 1}"), None
        if (
            column in categorical
            or column in table.nominal
            or (column in table.words and not _is_numeric(table, column))
        ):
            spellings = [fold(cell) for cell in table.text(column) if cell]
            count, levels = len(spellings), tuple(sorted(set(spellings)))
            ticks = len(levels) == 1 and count < rows  # a mark or a blank
            feature = feature._replace(categories=("", *levels) if ticks else levels)
            varied = len(levels) > min(MAX_CATEGORIES, max(count / 2, 2))
            if column not in categorical and (varied or named_as_id(name)):
                reason = "ids or free text"
        elif column in counters:
            values = numbers[present[:, column], column]
            if _identifies_rows(name, values, *counters[column]):
                reason = "ids or row numbers"
        if count == 0 or (not name and count < rows / 2):
            reason = "empty"
        if reason and (column not in use or count == 0):
            left_out.setdefault(reason, []).append(feature.name)
        else:
            features[column] = feature
    return features, left_out


def encode(table: Table, features: list[Feature], columns: list[int | None]) -> np.ndarray:
    """Float32 inputs. Missing cells, unknown categories and absent columns are NaN."""
    widths = [1 if feature.categories is None else len(feature.indicators) for feature in features]
    starts = np.cumsum([0, *widths])
    x = np.full((len(table.numbers), starts[-1]), np.nan, np.float32)
    sources, places = [], []
    for feature, column, start in zip(features, columns, starts, strict=False):
        if column is not None and feature.categories is None:
            sources.append(column)
            places.append(start)
        elif column is not None:
            spellings = np.array([fold(cell) for cell in table.text(column)], object)
            known = np.isin(spellings, feature.categories or ())
            indicators = np.array(feature.indicators, object)
            x[known, start : start + len(indicators)] = spellings[known, None] == indicators
    x[:, places] = table.numbers[:, sources]
    return x
