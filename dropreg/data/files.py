"""Getting at a file's contents, within a limit on their size."""

import gzip
import zipfile
from pathlib import Path

import charset_normalizer

MAX_BYTES = 2**30
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]


def check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"{path.name} holds more than {MAX_BYTES / 2**30:g} GiB, the limit for this format; "
            "for genotypes use a PLINK .bed file"
        )


def check_archive(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        check_size(path, sum(member.file_size for member in archive.infolist()))


def read_text(path: Path) -> str:
    check_size(path, path.stat().st_size)
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        content = file.read(MAX_BYTES + 1)
    check_size(path, len(content))
    return str(charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=9).best())
