"""Progress bars."""

from typing import Any

from tqdm import tqdm


def progress_bar(show: bool | None, **options: Any) -> tqdm:
    """A bar on standard error that leaves no trace. None shows it only on a terminal."""
    return tqdm(disable=None if show is None else not show, leave=False, **options)
