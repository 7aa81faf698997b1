"""Tables for people to open in a spreadsheet."""

import re
from pathlib import Path
from typing import TextIO

import pandas as pd

_FORMULA = re.compile(r"[=@]|[-+](?![\d.]*$)")


def write_csv(frame: pd.DataFrame, destination: Path | TextIO) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    texts = {
        column: ["'" + cell if _FORMULA.match(cell) else cell for cell in cells]
        for column, cells in frame.select_dtypes(exclude="number").items()
    }
    digits = "%.12g" if "prediction" in frame else "%.8g"
    frame.assign(**texts).to_csv(destination, index=False, float_format=digits, lineterminator="\n")
