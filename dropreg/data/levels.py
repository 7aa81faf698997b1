"""Which spellings of a category or a class mean the same."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from dropreg.data.cells import MISSING, NUMBER, PERCENT, Dialect, fold, parse
from dropreg.data.table import Table

_GENOTYPE = re.compile(r"(?!ii$)(([a-z])[/|]?\2)+")
_SIGNS = re.compile(r"[-+/]*\+[-+/]*")
_CODE = {
    "NA": re.compile("(?!(NO|YES|POS|NEG)$)[A-Z]{2,4}"),
    "Na": re.compile("[A-MO-Z][a-z]"),
}


def loose(text: str, dialect: Dialect) -> str:
    """A form that is the same whatever the case, the spaces, or the way of writing a number."""
    if text.isdecimal():
        return text.lstrip("0") or "0"
    if not text[:1].isalpha():
        value, kind = parse(text, dialect)
        if kind in (NUMBER, PERCENT):
            return f"{value:.15g}"
    return re.sub(r"(?<=[^\W\d])\.$", "", fold(text))


def _is_number(key: str) -> bool:
    return parse(key, Dialect())[1] == NUMBER


def _differ(key: str, spellings: list[str], keys: int) -> bool:
    """Whether spellings with the same loose form are still different values."""
    if _is_number(key):
        # 1 is written 1.0 in a column that has blanks, but 1.1 and 1.10, or 01 and 1, are codes.
        plain = [each for each in spellings if not re.search(r"[.,]0+$", each)]
        return len(plain) > 1 or len(spellings) - len(plain) > 1
    squeezed = {each.replace(" ", "").removesuffix(".") for each in spellings}
    if len(squeezed) == 1:
        return len({tuple(re.findall(r"\d+", each)) for each in spellings}) > 1
    letters = len(key) == 1 and keys != 2
    haplotypes = len(key) == 2 and key[0] + key[1].upper() in squeezed
    return bool(_GENOTYPE.fullmatch(key)) or letters or haplotypes


def written_levels(table: Table, column: int) -> np.ndarray:
    """The column's text, in which a marker of missing values may be a level like the others."""
    spelled, missing, dialect = (
        table.spelled(column),
        table.kinds[:, column] == MISSING,
        table.dialect,
    )
    others, levels = set(spelled) - set(spelled[missing]), set(dialect.not_missing)
    for marker in set(spelled[missing]) - {*dialect.missing, *levels}:
        if marker in ("-", "--") and any(map(_SIGNS.fullmatch, others)):
            levels.add(marker)
            continue
        like = sorted(filter(_CODE[marker].fullmatch, others)) if marker in _CODE else []
        if 2 * len(like) > len(others):
            raise ValueError(
                f"is {marker!r} in {table.names[column]!r} a value, like {like[0]!r}? Say so with "
                f"--not-missing {marker}, or else give --missing {marker}"
            )
    return (
        np.where(missing & ~np.isin(spelled, list(levels)), "", spelled)
        if levels
        else table.text(column)
    )


def find_levels(
    texts: np.ndarray, dialect: Dialect, declared: bool
) -> tuple[list[str], np.ndarray]:
    """The levels, each in its commonest spelling, and every row's index among them, or −1."""
    codes, distinct = pd.factorize(texts)
    alike: dict[str, list[str]] = {}
    for text in filter(None, distinct[np.argsort(-np.bincount(codes), kind="stable")]):
        alike.setdefault(loose(text, dialect), []).append(text)
    names, index = list[str](), {"": -1}
    for key in sorted(alike, key=float if all(map(_is_number, alike)) else None):
        spellings = alike[key]
        if len(spellings) > 1 and (declared or _differ(key, spellings, len(alike))):
            index |= {text: len(names) + place for place, text in enumerate(sorted(spellings))}
            names += sorted(spellings)
        else:
            index |= dict.fromkeys(spellings, len(names))
            names.append(key if _is_number(key) else spellings[0])
    return names, np.array([index[text] for text in distinct], np.int32)[codes]


def match_levels(table: Table, column: int, levels: Sequence[str]) -> np.ndarray:
    """Each row's index among known levels: −1 if it is missing, and −2 if it is another value."""
    exact, alike = {level: place for place, level in enumerate(levels)}, dict[str, int]()
    for level, place in exact.items():
        key = loose(level, Dialect())
        alike[key] = -2 if key in alike else place
    codes, distinct = pd.factorize(table.spelled(column))
    missing = np.zeros(len(distinct), bool)
    missing[codes] = table.kinds[:, column] == MISSING

    def place_of(text: str, blank: bool) -> int:
        if blank or text in exact:
            return exact.get(text, exact.get("", -1))
        return alike.get(loose(text, table.dialect), -2)

    return np.array(list(map(place_of, distinct, missing.tolist())), np.int32)[codes]
