"""Opening npz archives, which may be damaged, or far larger than they look."""

import os
import zipfile
from typing import BinaryIO

import numpy as np


def unpacked_size(file: BinaryIO | os.PathLike[str]) -> int:
    with zipfile.ZipFile(file) as archive:
        return sum(member.file_size for member in archive.infolist())


def read_arrays(file: BinaryIO) -> dict[str, np.ndarray]:
    """Raises `BadZipFile` on any damage."""
    arrays = {}
    try:
        with zipfile.ZipFile(file) as archive:
            if any(member.comment for member in archive.infolist()):
                raise ValueError("a damaged length has turned some entries into a comment")
            for name in archive.namelist():
                with archive.open(name) as member:
                    arrays[name.removesuffix(".npy")] = np.lib.format.read_array(member)
                    # The checksum is tested only at the end, which a damaged shape stops short of.
                    if member.read(1):
                        raise ValueError(f"{name} is longer than its shape")
    except Exception as error:  # between them, zipfile and NumPy raise a dozen kinds
        if "allow_pickle" in str(error):
            raise ValueError("it holds Python objects; save text as .astype(str)") from error
        raise zipfile.BadZipFile(str(error)) from error
    return arrays
