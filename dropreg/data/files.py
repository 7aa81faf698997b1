"""Getting at a file's contents, within the limits on their size."""

import gzip
import io
from pathlib import Path

from bs4.dammit import UnicodeDammit

MAX_BYTES, MAX_CELLS, MAX_COLUMNS = 2**30, 2**28, 2**21
# Beyond the first size, a compressed file may grow so many times. Sparse counts grow about 50.
_ANY_FILE, _MOST_GROWTH = 2**26, 200
_BLOCK_CELLS = 2**21


def check_size(path: Path, size: int) -> None:
    """`size` is after decompression."""
    if size > MAX_BYTES:
        raise ValueError(
            f"it holds more than {MAX_BYTES / 2**30:g} GiB, the limit for this format; "
            "for genotypes use a PLINK .bed file"
        )
    if size > max(_ANY_FILE, _MOST_GROWTH * path.stat().st_size):
        raise ValueError(f"it unpacks to more than {_MOST_GROWTH} times its size, the limit")


def check_shape(rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise ValueError(f"it has more than {MAX_COLUMNS:,} columns, the limit")
    if rows * columns > MAX_CELLS:
        raise ValueError(f"it has more than {MAX_CELLS:,} cells, the limit")


def blocks(length: int, other: int) -> list[slice]:
    """Along one axis of a table, so that no copy of a part is large."""
    size = max(_BLOCK_CELLS // max(other, 1), 1)
    return [slice(start, start + size) for start in range(0, length, size)]


def read_text(path: Path) -> str:
    """With every kind of line ending as a newline."""
    check_size(path, path.stat().st_size)
    content = io.BytesIO()
    with (gzip.open if path.suffix.lower() in (".gz", ".bgz") else open)(path, "rb") as file:
        while content.write(file.read(2**22)):
            check_size(path, content.tell())
    if content.tell() < 4:
        raise ValueError("it is empty, so it holds no table")
    decoded = UnicodeDammit(content.getvalue(), user_encodings=["utf-8", "cp1252", "latin-1"])
    text = decoded.unicode_markup or ""
    if "\0" in text:
        raise ValueError("it is not text, or it is UTF-16 without a byte-order mark")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
