"""The file format: an npz archive of arrays with a JSON header, written atomically."""

import json
import os
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from dropreg.core.aliases import PathLike
from dropreg.core.archives import read_arrays, unpacked_size

FORMAT_VERSION = 2
# Files are saved without compression, and weights hardly shrink if someone packs them again.
_ANY_FILE, _MOST_GROWTH = 2**26, 4
_MALFORMED = LookupError, TypeError, AttributeError, RuntimeError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Leaves either the old file or the whole new one, whatever interrupts the writing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write(
    path: PathLike, kind: str, header: Mapping[str, object], arrays: Mapping[str, np.ndarray]
) -> None:
    header = {"format": f"dropreg {kind}", "version": FORMAT_VERSION, **header}
    text = json.dumps(header, default=lambda value: np.asarray(value).tolist())
    with replacing(Path(path)) as file:
        np.savez(file, allow_pickle=False, header=np.array(text), **arrays)


@contextmanager
def reading(path: PathLike, kind: str) -> Iterator[tuple[dict[str, Any], dict[str, np.ndarray]]]:
    """The header and the arrays. If they turn out to lack something, the file counts as damaged."""
    damaged = ValueError(f"{path} is damaged, or is not a dropreg {kind}")
    with open(path, "rb") as file:
        try:
            large = unpacked_size(file) > max(_ANY_FILE, _MOST_GROWTH * os.path.getsize(path))
            if not large:
                arrays = read_arrays(file)
                header = json.loads(arrays.pop("header").item())
                found, version = ascii(header.pop("format"))[1:-1], int(header.pop("version"))
        except (zipfile.BadZipFile, ValueError, OSError, *_MALFORMED) as error:
            raise damaged from error
    if large:
        raise ValueError(f"{path} unpacks to more than {_MOST_GROWTH} times its size, the limit")
    if found != f"dropreg {kind}":
        raise ValueError(f"{path} holds a {found}, not a dropreg {kind}")
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}; upgrade dropreg to open it")
    try:
        yield header, arrays
    except _MALFORMED as error:
        raise damaged from error
