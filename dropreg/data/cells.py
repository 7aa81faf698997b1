"""What a cell means: a number, a word, or nothing."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np

# "None" and "-" are left out: they are often real categories.
MISSING = frozenset({"", "na", "n/a", "nan", "null", "?", "--", "–", "—", ".", "<na>", "nat"})
_SPREADSHEET_ERROR = re.compile(r"#[^\W\d][\w/.]*[?!]?")
_DECORATION = re.compile(r"^[$€£¥']\s*|\s*[%€£]$|(?<=^-)[$€£¥]")
_NUMBER = {
    decimal: re.compile(
        rf"[-+]?([1-9]\d{{0,2}}([{group} ']\d{{3}})+|\d*)([{decimal}]\d*)?([eE][-+]?\d+)?"
    )
    for decimal, group in (".,", ",.")
}


def tidy(text: object) -> str:
    """Without stray spaces, or characters that could act on a terminal."""
    text = " ".join(unicodedata.normalize("NFKC", str(text)).split())
    return text if text.isprintable() else "".join(filter(str.isprintable, text))


def fold(name: object) -> str:
    """The form in which names are compared: without regard to case or spaces."""
    return "".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


def _number(text: str, decimal: str) -> float | None:
    text = _DECORATION.sub("", text.replace("−", "-"))
    if not (_NUMBER[decimal].fullmatch(text) and re.match(r"\D{0,2}\d", text)):
        return None
    return float(re.sub(rf"[^-+\deE{decimal}]", "", text).replace(",", "."))


def parse(cell: object, decimal: str) -> tuple[float, str]:
    """(number, ""), (NaN, word), or (NaN, "") for a missing value."""
    if isinstance(cell, int | float) and not isinstance(cell, bool):
        return float(cell), ""
    text = tidy(cell)
    if cell is None or text.casefold() in MISSING or _SPREADSHEET_ERROR.fullmatch(text):
        return np.nan, ""
    number = _number(text, decimal)
    if number is None and decimal == ",":
        number = _number(text, ".")  # it cannot be a grouped number, as that was tried
    return (np.nan, text) if number is None else (number, "")


def decimal_mark(cells: Iterable[object]) -> str | None:
    """ "." or ",", or None if no cell shows which. Refuses when only cells like 1,234 do."""
    votes, ambiguous = {".": 0, ",": 0}, None
    for text in (tidy(cell) for cell in cells if isinstance(cell, str)):
        if "," in text or "." in text:
            readings = [mark for mark in votes if _number(text, mark) is not None]
            if len(readings) == 1:
                votes[readings[0]] += 1
            elif readings and "," in text:
                ambiguous = text
    if any(votes.values()):
        return max(votes, key=votes.__getitem__)
    if ambiguous:
        raise ValueError(f"is the comma in {ambiguous!r} a decimal mark? Say with --decimal , or .")
    return None
