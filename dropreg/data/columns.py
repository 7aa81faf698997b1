"""Which columns of a table are features, and their encoding."""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from dropreg.data.cells import FOREIGN, LIMIT, MISSING, NUMBER, PERCENT, WORD, fold, some
from dropreg.data.files import blocks, check_shape
from dropreg.data.ids import identifies_rows, may_count_rows, named_as_id
from dropreg.data.levels import find_levels, match_levels, written_levels
from dropreg.data.table import Table

MAX_CATEGORIES = 50
# In a table of up to so many columns, each is looked at closely.
NARROW = 200
# Among numbers, these say that a value lies off the scale, which its column's mean does not.
_OFF_SCALE = re.compile(
    r"[<>≤≥].+|[-+]?inf(inity)?|n\.?d\.?|bdl|bl[o]?q|u?l?lo[dq]|trace|neg(ative)?"
    r"|(not|un)detect(ed|able)|undetermined|(below|above).*"
)


class Feature(NamedTuple):
    """A column of the file.

    `categories` is None for a number, whose `marks` are words for values that lie off its scale.
    `alleles` is set for a SNP.
    """

    name: str
    categories: tuple[str, ...] | None = None
    alleles: tuple[str, str] | None = None
    marks: tuple[str, ...] | None = None

    @property
    def indicators(self) -> tuple[str, ...]:
        """The words that get a column of 0 and 1. Of two categories, the first needs none."""
        categories = self.categories or ()
        return self.marks or (categories[1:] if len(categories) == 2 else categories)

    @property
    def inputs(self) -> list[str]:
        """The names of its columns in x."""
        own = [self.name] if self.categories is None else []
        return own + [f"{self.name} = {word}" for word in self.indicators]


def as_number(table: Table, column: int) -> Feature | None:
    """The column as a numeric feature, if its words are only strays among numbers."""
    name, kinds, values = table.names[column], table.kinds[:, column], table.numbers[:, column]
    counts = np.bincount(kinds, minlength=WORD + 1)
    varied = counts[NUMBER:WORD].sum() > 10 and len(np.unique(values[~np.isnan(values)])) > 10
    numbers = counts[NUMBER] + counts[PERCENT] + varied * counts[FOREIGN]
    if not numbers:
        return None
    words = np.array([fold(word) for word in table.spell(np.flatnonzero(kinds == WORD), column)])
    marks = tuple(sorted(filter(_OFF_SCALE.fullmatch, set(words.tolist()))))
    limits = set(table.spell(np.flatnonzero(kinds == LIMIT), column))
    if any(">" + limit[1:] in limits for limit in limits if limit[0] == "<"):
        return None  # bands, such as <50, 50 and >50
    numbers += counts[LIMIT] + np.isin(words, marks).sum()
    strays = counts[NUMBER:].sum() - numbers
    few = max(1, (strays + numbers) / 20)
    if strays >= numbers or not (varied or strays <= few):
        return None
    # Flags, as in "7.2 H", go with extreme values, so the mean is no stand-in for many of them.
    valued = set(filter(re.compile(r"\d").search, words.tolist())) - {*marks}
    if len(valued) > max(few, 3):
        raise ValueError(
            f"{name!r} holds numbers, but also {some(sorted(valued))}; write those as plain "
            "numbers, or leave the column out with --drop"
        )
    if counts[PERCENT] and (bare := values[(kinds == NUMBER) & (np.abs(values) > 1)]).size:
        raise ValueError(f"is {bare[0]:g} in {name!r} a percentage too? Write all of them with %")
    return Feature(name, marks=marks or None)


def _holds_codes(table: Table, column: int) -> bool:
    """Whether a few recurring numbers are told apart by their spelling, as 1.1 and 1.10 are."""
    values = table.numbers[:1000, column]
    count = len(np.unique(values[~np.isnan(values)]))
    if count > min(MAX_CATEGORIES, len(values) / 4):
        return False
    return len(find_levels(table.text(column)[:1000], table.dialect, False)[0]) > count


def is_free_text(levels: int, count: int) -> bool:
    return levels > min(MAX_CATEGORIES, max(count / 2, 2))


def choose_features(
    table: Table,
    skip: Collection[int],
    use: Collection[int],
    categorical: Collection[int],
    predicts: Callable[[np.ndarray], bool],
) -> tuple[dict[int, Feature], dict[str, list[str]]]:
    """The features by column, and the names of the columns left out, by reason.

    `predicts` says whether numbers go with the target. It decides only whether to ask.
    """
    rows, wordy, counters = len(table), set(table.wordy), may_count_rows(table)
    filled = np.count_nonzero(table.kinds, 0).tolist()
    features: dict[int, Feature] = {}
    left_out: dict[str, list[str]] = {}
    for column, name in enumerate(table.names):
        if column in skip:
            continue
        count, wanted = filled[column], column in use or column in categorical
        feature: Feature | None = Feature(name)
        reason = "annotations" if column in table.annotations and not wanted else None
        if count == 0 or (not name and count < rows / 2 and not wanted):
            reason = "empty"
        elif reason:
            pass
        elif column in categorical or column in table.nominal:
            feature = None
        elif column in wordy:
            reason = "ids or free text" if named_as_id(name) and not wanted else None
            feature = None if reason else as_number(table, column)
        elif column in counters and not wanted:
            is_id = identifies_rows(name, table.numbers[:, column], *counters[column], predicts)
            reason = "ids or row numbers" if is_id else None
        elif not wanted and not name and column == 0:
            reason = "ids or row numbers"
        elif not wanted and len(table.names) <= NARROW and _holds_codes(table, column):
            feature = None
        if feature is None and not reason:
            feature = _as_categories(table, column, wanted)
            reason = None if feature else "ids or free text"
        name = name or f"column {column + 1}"
        if feature and not reason:
            features[column] = feature if feature.name else feature._replace(name=name)
        else:
            left_out.setdefault(reason or "", []).append(name)
    return features, left_out


def _as_categories(table: Table, column: int, wanted: bool) -> Feature | None:
    name, texts = table.names[column], table.text(column)
    count = int(np.count_nonzero(table.kinds[:, column]))
    # Spellings that differ in case make at most a few times as many levels.
    if not wanted and (named_as_id(name) or len(set(texts)) > 4 * MAX_CATEGORIES):
        return None
    declared = column in table.nominal
    if not wanted and is_free_text(len(find_levels(texts, table.dialect, declared)[0]), count):
        return None
    levels, codes = find_levels(written_levels(table, column), table.dialect, declared)
    ticks = len(levels) == 1 and codes.min() < 0  # a mark or a blank
    return Feature(name, ("", *levels) if ticks else tuple(levels))


def needs_float64(x: np.ndarray, names: list[str]) -> bool:
    """Whether float32 would flatten a column, such as times, that lies far from 0."""
    if x.dtype.itemsize < 4 or x.dtype == np.float32 or not x.size:
        return False
    low, high = np.fmin.reduce(x).astype(float), np.fmax.reduce(x).astype(float)
    if len(huge := np.flatnonzero(np.fmax(-low, high) > np.finfo(np.float32).max)):
        raise ValueError(f"{names[huge[0]]!r} holds a number that is too large for float32")
    return bool(((low < high) & (np.abs(low) > 2**16 * (high - low))).any())


def encode(
    table: Table, features: list[Feature], columns: list[int | None], exact: bool = False
) -> np.ndarray:
    """Inputs, in float32 unless that loses a column or they must be `exact`.

    Missing cells, unknown categories and absent columns are NaN.
    """
    widths = [len(each.inputs) if each.categories or each.marks else 1 for each in features]
    starts = np.cumsum([0, *widths])
    check_shape(len(table), starts[-1])
    found = [each for each in zip(features, columns, starts, strict=False) if each[1] is not None]
    numeric = [(column, start) for each, column, start in found if each.categories is None]
    sources, places = np.array(numeric, int).reshape(-1, 2).T
    for block in (sources[each] for each in blocks(len(sources), len(table))):
        exact |= needs_float64(table.numbers[:, block], [table.names[each] for each in block])
    x = np.full((len(table), starts[-1]), np.nan, float if exact else np.float32)
    for rows in blocks(*table.numbers.shape):
        x[rows, places] = table.numbers[rows].take(sources, 1)
    for feature, column, start in found:
        assert column is not None
        if levels := feature.categories or feature.marks:
            codes, count = match_levels(table, column, levels), len(feature.indicators)
            known = codes >= 0 if feature.categories else table.kinds[:, column] != MISSING
            start += feature.categories is None
            x[known, start : start + count] = codes[known, None] == np.arange(len(levels))[-count:]
    return x
