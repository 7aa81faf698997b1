"""Finding the rows that come from one person or family, so that they can stay in one fold.

Ids have too many names to list. What gives one away is that the rows which share a value are
alike, in their target or their features, while those with the next value are not.
"""

import re
from collections.abc import Callable, Collection, Iterator
from functools import cache, partial
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd

from dropreg.data.cells import MISSING, WORD
from dropreg.data.columns import is_free_text
from dropreg.data.ids import named_as_id, named_as_person, whole_columns
from dropreg.data.levels import loose
from dropreg.data.table import Table
from dropreg.data.targets import TargetColumn
from dropreg.data.turning import SAMPLE_ID

_PAIRS, _FEATURES = 2000, 500
# Of a wide table's numeric columns, only those at its edges can be ids.
_EDGE = 20
# With fewer values than the first count, the data cannot tell an id from a category.
_FEWEST, _FEWEST_IF_NAMED, _FEWEST_TO_ASK = 10, 5, 4
# Groups up to the first size are too small to be categories, and past the second may well be.
_TINY, _LARGE = 5, 20
_FIRST_ROWS, _ENOUGH_VALUES = 2**12, 100
_SIGNIFICANT, _WORDS, _CROSSED = 3.5, 8, 12
_PART = "part of "

Profile = Callable[[], tuple[np.ndarray, np.ndarray]]


class RecurringColumn(NamedTuple):
    """A column whose values recur. Each blank has a code of its own, after the others.

    Attributes:
        place: In its table, if it would otherwise be a feature.
        values: The distinct ones, in order.
        named: Whether its name, or its use, says that it is an id.
    """

    name: str
    place: int | None
    codes: np.ndarray
    values: np.ndarray
    named: bool

    @staticmethod
    def of(name: str, place: int | None, cells: np.ndarray, named: bool) -> "RecurringColumn":
        blank = cells == "" if cells.dtype == object else np.isnan(cells)
        codes = np.full(len(cells), -1, np.int32)
        codes[~blank], values = pd.factorize(cells[~blank], sort=True)
        codes[codes < 0] = len(values) + np.arange(np.count_nonzero(codes < 0))
        return RecurringColumn(name, place, codes, values, named)

    @property
    def numeric(self) -> bool:
        return self.values.dtype != object

    @property
    def fractional(self) -> bool:
        return self.numeric and bool((self.values % 1).any())

    @property
    def counted(self) -> bool:
        """Whether its numbers mostly go up by one step, as serial numbers do."""
        steps = np.diff(self.values)
        return bool(np.isclose(steps, np.median(steps), 1e-3, 0).mean() >= 0.7)


def crossed(*columns: RecurringColumn) -> RecurringColumn:
    """Rows share a value if they do in all of these."""
    codes = columns[0].codes
    for column in columns[1:]:
        codes = pd.factorize(codes.astype(np.int64) * len(codes) + column.codes)[0]
    return RecurringColumn("", None, codes, np.arange(codes.max() + 1), False)


def folded(table: Table, column: int) -> np.ndarray:
    """Ids in a loose form. A column that names each subject once, over blanks, is filled down."""
    codes, texts = pd.factorize(table.text(column))
    ids = np.array([loose(text, table.dialect) for text in texts], object)[codes]
    filled = np.flatnonzero(ids != "")
    once = len(texts) - 1 == len(filled) <= 0.7 * len(ids)
    if ids[0] and once and column not in table.annotations:
        return ids[filled][np.cumsum(ids != "") - 1]
    return ids


def _parts(name: str, texts: np.ndarray) -> Iterator[RecurringColumn]:
    """A sample's name may hold its person's, as P12_before and TCGA-A1-A00K-01A do."""
    words = [re.findall(r"[^\W\d_]*\d+|[^\W\d_]+", text)[:_WORDS] for text in texts]
    count = max(map(len, words))
    for span in [*((0, end) for end in range(1, count)), *((at, at + 1) for at in range(1, count))]:
        parts = np.array([" ".join(each[slice(*span)]) for each in words], object)
        yield RecurringColumn.of(_PART + (name or SAMPLE_ID), None, parts, False)


def _is_text(table: Table, column: int) -> bool:
    return 2 * np.sum(table.kinds[:, column] == WORD) >= np.count_nonzero(table.kinds[:, column])


def _edges(table: Table) -> set[int]:
    places = range(len(table.names))
    return {*places[:_EDGE], *places[-_EDGE:], *table.annotations}


def recurring(
    table: Table, skip: Collection[int], unused: Collection[int]
) -> Iterator[RecurringColumn]:
    """The table's columns that could be ids. Those in `unused` are not features in any case."""
    whole, wordy = set(whole_columns(table).tolist()), set(table.wordy)
    for place in sorted(_edges(table).union(table.wordy[:100], table.nominal).difference(skip)):
        name, named = table.names[place], named_as_id(table.names[place])
        is_feature = place not in unused and place not in table.annotations and not named
        if place not in wordy and place not in table.nominal:
            numbers = table.numbers[:, place]
            # Floats do not tell long numbers apart, so those go by their digits.
            if named or (abs(numbers) >= 2**53).any():
                if len(set(table.text(place))) < len(table):
                    is_feature |= place not in whole and place not in unused
                    ids = folded(table, place)
                    yield RecurringColumn.of(name, place if is_feature else None, ids, named)
            elif place in whole or 1.5 * len(pd.unique(numbers)) <= len(table):
                yield RecurringColumn.of(name, place if is_feature else None, numbers, False)
        elif named or place in table.nominal or _is_text(table, place):
            distinct, short = len(set(table.text(place))) == len(table), len(table) <= 10**4
            if short or not distinct:
                column = RecurringColumn.of(name, None, texts := folded(table, place), named)
                is_feature &= not is_free_text(len(column.values), int(np.count_nonzero(texts)))
                yield column._replace(place=place if is_feature else None)
            if short and distinct and re.search(r"[^\W\d]", table.text(place)[0]):
                yield from _parts(name, table.text(place))
    # Batches of one study may call the same id by different names.
    partial_ids = [place for place in sorted(table.annotations) if named_as_id(table.names[place])]
    partial_ids = [place for place in partial_ids if not table.kinds[:, place].all()]
    if len(partial_ids) > 1 and (table.kinds[:, partial_ids] != MISSING).sum(1).max() == 1:
        texts = np.sum([folded(table, place) for place in partial_ids], 0)
        yield RecurringColumn.of(table.names[partial_ids[0]], None, texts, True)


def relatives(table: Table) -> Iterator[RecurringColumn]:
    """In a PLINK file, a parent's id ties people together even where family ids do not."""
    if table.names[:4] != ["FID", "IID", "PAT", "MAT"] or len(set(table.text(1))) < len(table):
        return
    ids = table.text(1)
    for place in (2, 3):
        if any(parents := table.text(place)):
            own = RecurringColumn.of(
                "", None, np.where(pd.Index(ids).isin(parents), ids, parents), True
            )
            tied = _merged(own.codes, RecurringColumn.of("", None, parents, True).codes)
            yield RecurringColumn(table.names[place], None, tied, ids, True)


def _merged(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Rows are in one group if any chain of shared codes links them."""
    from scipy.sparse import coo_array, csgraph

    size = 2 * len(first)
    links = coo_array((np.ones(len(first), bool), (first, second + len(first))), (size, size))
    return pd.factorize(csgraph.connected_components(links, directed=False)[1][first])[0]


def _likeness(
    codes: np.ndarray,
    ordered: bool,
    values: np.ndarray,
    rows: np.ndarray,
    counted: np.ndarray | slice,
) -> float:
    """The share of the values' variance that rows with one code have in common, or 0 if in doubt.

    The codes are those of some `rows`, and only `counted` columns count. If the codes are
    `ordered`, what they share with the next code does not count.
    """
    rng, codes = np.random.default_rng(0), (np.cumsum(np.bincount(codes) > 0) - 1)[codes]
    sizes = np.bincount(codes)
    order = np.argsort(codes.astype(np.min_scalar_type(len(sizes))), kind="stable")
    starts, paired = np.cumsum(sizes) - sizes, np.flatnonzero(sizes[codes[order]] > 1)
    fewest = _FEWEST_IF_NAMED if len(sizes) >= _FEWEST else _FEWEST_TO_ASK
    if np.count_nonzero(sizes > 1) < fewest or not values.size:
        return 0
    places = rng.choice(paired, min(_PAIRS, 8 * len(paired)))
    own = codes[order[places]]
    same = starts[own] + (places - starts[own] + rng.integers(1, sizes[own])) % sizes[own]
    steps = rng.choice([-1, 1], len(own)) if ordered else rng.integers(1, len(sizes), len(own))
    other = np.where(ordered & ((own + steps) % len(sizes) != own + steps), -steps, steps)
    other = (own + other) % len(sizes)
    first = values[rows[order[places]]].astype(np.float32)
    near, far, anywhere = (
        (counted * (first - values[rows[order[each]]]) ** 2).sum(1)
        for each in (same, starts[other] + rng.integers(sizes[other]), rng.permutation(places))
    )
    counts = np.bincount(own)
    # Each pair has a bounded say, and each code counts once.
    gaps = np.bincount(own, (far - near) / (far + near + 1e-30))[counts > 0] / counts[counts > 0]
    if gaps.mean() * np.sqrt(len(gaps) - 1) <= _SIGNIFICANT * gaps.std():
        return 0
    return float((far - near).mean() / max(anywhere.mean(), far.mean()))


def _profile(
    x: np.ndarray, columns: np.ndarray, target: TargetColumn
) -> tuple[np.ndarray, np.ndarray]:
    """Some of these columns, standardised so that no wild cell counts much, and their places.

    What a class has in common is taken out, or every subtype would pass for a family.
    """
    columns = columns[:: -(-len(columns) // min(_FEATURES, 1 + 2**24 // len(x))) or 1]
    part = x[:, columns]
    known = part >= 0 if x.dtype == np.int8 and part.max(initial=0) <= 2 else np.isfinite(part)
    part, count = np.where(known, part, 0).astype(float).clip(-1e100, 1e100), known.sum(0) + 1e-9
    part = np.where(known, part - part.sum(0) / count, 0)
    for label in np.unique(target.y) if target.classes else ():
        part[target.y == label] -= part[target.y == label].mean(0)
    spread = np.sqrt((part**2).sum(0) / count)
    return (part / np.where(spread > 0, spread, 1)).clip(-3, 3).astype(np.float32), columns


class Grouping(NamedTuple):
    """Each row's group or None, the columns behind them, and the features that are ids."""

    codes: np.ndarray | None
    names: list[str]
    ids: set[int]


def is_pure(codes: np.ndarray, y: np.ndarray) -> bool:
    last = np.empty(codes.max() + 1, y.dtype)
    last[codes] = y
    return bool((last[codes] == y).all())


def _question(column: RecurringColumn, more: str = "") -> ValueError:
    otherwise = "give --no-groups" if column.place is None else "make it a feature with --use"
    return ValueError(
        f"is {column.name!r} an id? Rows that share it are much alike, as a person's are. Keep "
        f"them in one fold with --groups, or {otherwise}{more}"
    )


def _shares_target(codes: np.ndarray, y: np.ndarray, level: float = 1e-4) -> bool:
    """Whether each code has one target, which chance brings about less often than `level`."""
    if not is_pure(codes, y):
        return False
    classes = np.unique(y, return_counts=True)[1]
    sizes, counts = np.unique(np.bincount(codes), return_counts=True)
    agree = [np.sum((classes / len(y)) ** size) if size else 1 for size in sizes]
    return bool(np.prod(np.power(agree, counts)) < level)


def _is_erratic(codes: np.ndarray, y: np.ndarray) -> bool:
    """Whether numbers give the target by no rule. A measurement does so by a few thresholds."""
    if not _shares_target(codes, y):
        return False
    steps = np.sign(np.diff(y[np.unique(codes, return_index=True)[1]]))
    return bool(np.count_nonzero(np.diff(steps[steps != 0])) >= max(2, len(steps) / 5))


def _signature(column: RecurringColumn, rows: np.ndarray, profile: Profile) -> float:
    """The likeness in other features. One or two, such as a row number, may follow any column."""
    features, places = profile()
    others = (places != column.place) & features.any(0)
    if others.sum() <= 2:
        return 0
    return _likeness(column.codes[rows], column.numeric, features, rows, others)


def measurements(table: Table, features: np.ndarray, target: TargetColumn) -> set[int]:
    """Columns of fractions that a tall table's first rows already show to be no ids."""
    if len(table) < 4 * _FIRST_ROWS:
        return set()
    rows, x = np.arange(_FIRST_ROWS), table.numbers[:_FIRST_ROWS]
    first = TargetColumn(target.known, target.y[rows], target.classes)
    profile = cache(partial(_profile, x, features, first))

    def measures(place: int) -> bool:
        column = RecurringColumn.of("", place, x[:, place], False)
        sizes = np.bincount(column.codes)
        if not column.fractional or np.count_nonzero(sizes > 1) < _ENOUGH_VALUES:
            return False
        return not is_pure(column.codes, first.y) and not _signature(column, rows, profile)

    unnamed = {place for place in _edges(table) if not named_as_id(table.names[place])}
    return set(filter(measures, unnamed.difference(table.wordy, table.nominal)))


def _could_leak(
    column: RecurringColumn, rows: np.ndarray, target: TargetColumn, profile: Profile
) -> bool:
    """Whether a model could score by recognising the few values of this column."""
    codes, sizes = column.codes[rows], np.bincount(column.codes[rows])
    pure = _shares_target(codes, target.y[rows], 0.005) and is_pure(column.codes, target.y)
    if pure and column.place is not None:
        return True
    if np.count_nonzero(sizes > 1) < _FEWEST_TO_ASK or sizes.max() > 0.4 * len(rows):
        return False
    # Where people are already known, a category of people needs more than a strong effect.
    if not pure and len(rows) < len(target.y):
        return False
    by_target = 1 if pure else _likeness(codes, column.numeric, target.matrix, rows, True)
    if by_target > 0.85 and column.place is not None:
        return True
    return by_target > 0.3 and _signature(column, rows, profile) > (0.1 if pure else 0.5)


def _check_pairs(columns: list[RecurringColumn], target: TargetColumn, profile: Profile) -> None:
    """A number that starts again in each centre is an id only together with the centre."""
    rows = np.arange(len(target.y))
    columns = [each for each in columns if not (each.fractional or each.name.startswith(_PART))]
    columns = [each for each in columns if 0 < each.codes.max() < len(rows) / 3]
    for pair in combinations(columns[:_CROSSED], 2):
        codes, sizes = crossed(*pair).codes, [each.codes.max() + 1 for each in pair]
        if not 1.5 * max(sizes) <= codes.max() + 1 <= len(rows) / 1.5:
            continue
        # Measurements crowd into a few cells, where people have about equally many rows.
        if np.bincount(codes).max() > 4 * len(rows) / (codes.max() + 1):
            continue
        if any(is_pure(each.codes, target.y) for each in pair):
            continue
        pure = _shares_target(codes, target.y)
        if not pure and _likeness(codes, False, target.matrix, rows, True) < 0.3:
            continue
        features, places = profile()
        rest = features[:, (places != pair[0].place) & (places != pair[1].place)]
        # What each column explains alone is an ordinary category's effect.
        whole = rest.var(0).sum()
        for each in pair:
            rest = rest - pd.DataFrame(rest).groupby(each.codes).transform("mean").to_numpy()
        alike = _likeness(codes, False, rest, rows, True) * rest.var(0).sum() > 0.15 * whole
        if alike or (pure and any(each.place is not None for each in pair)):
            first, second = (repr(each.name) for each in pair)
            raise ValueError(
                f"are {first} and {second} together an id? Rows that share both are much alike, "
                f"as a person's are. Keep them in one fold with --groups {first} --groups "
                f"{second}, or give --no-groups"
            )


def _judge(
    column: RecurringColumn, rows: np.ndarray, target: TargetColumn, profile: Profile
) -> str | None:
    """From one row of each group so far: "id", "alike" for a feature that also groups, or None."""
    codes, sizes = column.codes[rows], np.bincount(column.codes[rows])
    count, pure = int(np.count_nonzero(sizes)), is_pure(column.codes, target.y)
    if column.named:
        person = named_as_person(column.name) and re.search(r"\d", column.values[0])
        return "id" if count >= _FEWEST_IF_NAMED or pure or person else None
    if count < _FEWEST or sizes.max() > len(rows) / 4:
        return None
    erratic = column.numeric and pure and _is_erratic(codes, target.y[rows])
    if column.fractional:
        alike = erratic or _signature(column, rows, profile) > 0.7
        return ("id" if column.counted else "alike") if alike else None
    by_target = _likeness(codes, column.numeric, target.matrix, rows, True)
    features, places = profile()
    by_features = _likeness(codes, column.numeric, features, rows, places != column.place)
    weak, strong = by_target > 0.5 or by_features > 0.1, by_target > 0.85 or by_features > 0.5
    size, values = len(rows) / count, column.values
    # In a panel, each subject has the same number of rows.
    balanced = np.bincount(sizes)[2:].max(initial=0) >= 0.8 * count
    strong |= erratic or (balanced and (weak or by_target > 0.3))
    if column.numeric:
        in_runs = np.count_nonzero(np.diff(column.codes)) == column.codes.max()
        dense = len(values) > 0.8 * (values[-1] - values[0])
        if not (strong or (weak and (pure or in_runs)) or (pure and balanced)):
            return None
        if size < 1.5 or not (in_runs or dense or pure or balanced or values[0] >= 1000):
            if by_features > 0.7 and column.counted:
                return "id"
            return "alike" if pure or by_features > 0.7 else None
        # Equal counts alone could as well be those of a designed experiment.
        evident, strong = size <= _LARGE and bool(weak or strong or in_runs), strong or not weak
    else:
        serial = len({re.sub(r"\d+", "0", value) for value in values}) == 1
        tagged = serial and column.place is not None and re.fullmatch(r"[a-z]+\W?\d+", values[0])
        evident = (size <= _TINY and (weak or bool(tagged))) or (
            serial and (strong or (weak and pure))
        )
    if column.place is None:
        return "id" if evident or by_features > 0.1 or (weak and size <= _LARGE) else None
    if strong and not evident:
        raise _question(column)
    return "id" if evident else None


def find_groups(
    columns: list[RecurringColumn],
    given: RecurringColumn | None,
    target: TargetColumn,
    x: np.ndarray,
    features: np.ndarray,
) -> Grouping:
    """`features` are columns of x. Beside `given` groups, other ids are found but not used."""
    profile = cache(partial(_profile, x, features, target))
    groups = np.arange(len(target.y), dtype=np.int32) if given is None else given.codes
    names, ids, rows = [given.name] if given else [], set(), np.arange(len(groups), dtype=np.int32)
    few = list[RecurringColumn]()
    columns = sorted(columns, key=lambda c: (not c.named, c.numeric, c.fractional, -len(c.values)))
    for column in columns:
        count = column.codes.max() + 1
        if count == len(groups) or count < 3 or not len(column.values):
            continue
        # What sorts the rows as the target does is the target under another name.
        if target.classes and count < 2 * len(target.classes) and is_pure(column.codes, target.y):
            few += [column] * int(column.place is not None and count > len(target.classes))
            continue
        if names and is_pure(column.codes, groups) and count == groups.max() + 1:
            counted = not column.numeric or (np.diff(column.values) == 1).all()
            ids |= {column.place} if counted and column.place is not None else set()
            continue
        verdict = _judge(column, rows, target, profile)
        if not verdict and count < _FEWEST:
            few.append(column)
        if verdict == "id" and column.place is not None:
            ids.add(column.place)
        if verdict and not given:
            merged = _merged(groups, column.codes)
            if names and np.bincount(merged).max() > len(merged) / 2:
                if column.named:
                    raise ValueError(
                        f"{names[0]!r} and {column.name!r} both recur, and together they link most "
                        "rows; name the one whose rows must stay in one fold with --groups"
                    )
            elif merged.max() < groups.max():
                if verdict == "alike" and column.place is not None:
                    raise _question(column, ". If it is a person's measurement, give both")
                groups, names = merged, [*names, column.name]
                rows = np.unique(groups, return_index=True)[1].astype(np.int32)
    if not names:
        _check_pairs(columns, target, profile)
    for column in () if given else few:
        if _could_leak(column, rows, target, profile):
            # No option could name a part, and it is no feature, so grouping by it loses nothing.
            if not column.name.startswith(_PART):
                outcome = ". If it records the outcome, give --drop"
                raise _question(column, "" if column.place is None else outcome)
            groups, names = _merged(groups, column.codes), [*names, column.name]
            break
    return Grouping(groups if names else None, [*dict.fromkeys(names)], ids)
