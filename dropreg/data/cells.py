"""What a cell means: a number, a word, or nothing."""

import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# The kinds of cell. A LIMIT is like <0.5, and a FOREIGN number has a comma among decimal points.
MISSING, NUMBER, PERCENT, LIMIT, FOREIGN, WORD = range(6)

# "None" is left out, since it is often a real category.
_MARKERS = ("", "na", "n/a", "nan", "null", "?", "-", "--", "–", "—", ".", "<na>", "nat")
_SPREADSHEET_ERROR = r"^#(\pL[\pL\d/.]*[?!]|n/a|nv|#+)$"
_DECORATION = re.compile(r"^[$€£¥']\s*|\s*[€£]$|(?<=^-)[$€£¥]")
# Full-width characters and minus signs. Unicode's own folding would also make 102 of 10².
_ASCII = {code + 0xFEE0: code for code in range(33, 127)} | {ord("−"): 45, ord("–"): 45}
_LIMIT = re.compile(r"([<>]=?|[≤≥]) ?(.+)")
_NUMBER = {
    decimal: re.compile(
        rf"[-+]?(?=[{decimal}]?\d)([1-9]\d{{0,2}}([{group} '’]\d{{3}})+|\d*)([{decimal}]\d*)?"
        r"([eE][-+]?\d+)?"
    )
    for decimal, group in (".,", ",.")
}


class Dialect(NamedTuple):
    """How cells are written.

    Attributes:
        decimal: "." or ",", or None to tell it from the cells.
        missing, not_missing: More markers of missing values, and usual ones that are values here.
        first_format: Read as for a model in format version 1, to which 25% is 25 and <5 a word.
    """

    decimal: str | None = None
    missing: tuple[str, ...] = ()
    not_missing: tuple[str, ...] = ()
    first_format: bool = False


def tidy(text: object) -> str:
    """Without stray spaces, or characters that could act on a terminal."""
    if type(text) is str and text.isalnum() and text.isascii():
        return text
    text = " ".join(unicodedata.normalize("NFC", str(text)).split())
    return text if text.isprintable() else "".join(filter(str.isprintable, text))


def fold(name: object) -> str:
    """The form in which names are compared: without regard to case or spaces."""
    return "".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


def some(names: Iterable[object]) -> str:
    """A few names, quoted, for a message."""
    listed = list(names)
    more = f" and {len(listed) - 5} more" if len(listed) > 5 else ""
    return ", ".join(repr(str(name)[:60]) for name in listed[:5]) + more


def _number(text: str, decimal: str) -> float | None:
    text = _DECORATION.sub("", text)
    if not _NUMBER[decimal].fullmatch(text):
        return None
    value = float(re.sub(rf"[^-+\deE{decimal}]", "", text).replace(",", "."))
    return max(min(value, 1e300), -1e300)


def parse(text: str, dialect: Dialect) -> tuple[float, int]:
    """The value and kind of a tidy cell that is not missing."""
    kind, sign, mark, text = NUMBER, 1, dialect.decimal or ".", text.translate(_ASCII)
    if text.endswith("%"):
        kind, text = PERCENT, text[:-1].rstrip()
    divisor = 100 if kind == PERCENT and not dialect.first_format else 1
    if not dialect.first_format:
        if limit := _LIMIT.fullmatch(text):
            kind, text = LIMIT, limit[2]
        elif text.startswith("(") and text.endswith(")"):  # as accountants write it
            sign, text = -1, text[1:-1]
        elif re.fullmatch(r"\d.*[.,]\d+-", text):  # a whole number such as 2- may be a grade
            sign, text = -1, text[:-1]
    number = _number(text, mark)
    if number is None and (mark == "," or not dialect.first_format):
        number = _number(text, "." if mark == "," else ",")
        kind = FOREIGN if (mark, kind) == (".", NUMBER) else kind
    return (np.nan, WORD) if number is None else (sign * number / divisor, kind)


def parse_all(texts: pa.Array, dialect: Dialect) -> tuple[np.ndarray, np.ndarray]:
    """The values and kinds of trimmed cells. Only unusual numbers are looked at one by one."""

    def flags(matches: pa.Array) -> np.ndarray:
        return matches.to_numpy(zero_copy_only=False)

    mark = dialect.decimal or "."
    pattern = rf"^-?(\d{{1,20}}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d\d?)?$"
    plain = flags(pc.match_substring_regex(texts, pattern))
    values, kinds = np.full(len(texts), np.nan), np.full(len(texts), NUMBER, np.int8)
    numerals = texts.filter(plain)
    numerals = pc.replace_substring(numerals, ",", ".") if mark == "," else numerals
    values[plain] = numerals.cast(pa.float64())

    places, rest = np.flatnonzero(~plain), pc.utf8_lower(texts.filter(~plain))
    markers = pa.array([*_MARKERS, *map(str.lower, dialect.missing)])
    missing = flags(pc.is_in(rest, markers))
    missing = missing | flags(pc.match_substring_regex(rest, _SPREADSHEET_ERROR))
    kinds[places] = np.where(missing, MISSING, WORD)
    unusual = ~missing & flags(pc.match_substring_regex(rest, r"^\PL*(e\PL*)?$"))
    for place, text in zip(places[unusual], rest.filter(unusual).to_pylist(), strict=True):
        values[place], kinds[place] = parse(tidy(text), dialect)
    blank_codes(values, kinds, dialect)
    return values, kinds


def blank_codes(values: np.ndarray, kinds: np.ndarray, dialect: Dialect) -> None:
    """Makes numbers that stand for a missing value, such as −999, missing."""
    if dialect.missing:
        coded = np.isin(values, [parse(code, Dialect())[0] for code in dialect.missing])
        values[coded], kinds[coded] = np.nan, MISSING


def decimal_mark(cells: Iterable[str], doubts_points: bool = False) -> str:
    """Refuses when only cells like 1,234 show it, or like 1.234 if those are in doubt."""
    votes, ambiguous = {".": 0, ",": 0}, None
    for text in (tidy(cell).translate(_ASCII).strip("<>=≤≥()% ") for cell in cells):
        readings = [mark for mark in votes if _number(text, mark) is not None]
        if len(readings) == 1:
            votes[readings[0]] += 1
        elif readings and ("," in text or doubts_points):
            ambiguous = text
    if ambiguous and not any(votes.values()):
        raise ValueError(f"does {ambiguous!r} have a decimal mark? Say which with --decimal , or .")
    return max(votes, key=votes.__getitem__)
