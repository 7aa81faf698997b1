"""The report as one HTML page, with no script and nothing to fetch."""

import base64
import io
import os
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib import mathtext
from matplotlib.font_manager import FontProperties
from threadpoolctl import threadpool_limits

from dropreg.claims import figures, theory_pages, wording
from dropreg.claims.claim import Claim
from dropreg.claims.precision import in_float64
from dropreg.claims.verdicts import Result
from dropreg.core.aliases import PathLike
from dropreg.training.storage import replacing

_SIGNATURE = b'<meta name="generator" content="dropreg verify">'


def check_path(path: PathLike) -> Path:
    """Refuses a place where the page could not be written, or would replace something else."""
    path = Path(path)
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise FileNotFoundError(f"there is no writable folder {path.parent} for the report")
    if path.exists() and (not path.is_file() or path.stat().st_size):
        with path.open("rb") as file:
            if _SIGNATURE not in file.read(1000):
                raise FileExistsError(f"{path} exists and is not a report; choose another name")
    return path


def _embedded(svg: io.BytesIO) -> str:
    # As an image, the picture is inert whatever its labels hold.
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def typeset(tex: str) -> str | None:
    """None if Matplotlib cannot parse it."""
    svg, font = io.BytesIO(), FontProperties(size=14, math_fontfamily="cm")
    try:
        mathtext.math_to_image(f"${tex}$", svg, font, format="svg")
    except (ValueError, RecursionError):
        return None
    return _embedded(svg)


def render(report: Any) -> str:
    def picture(result: Result) -> str:
        with in_float64(report.device):
            curve = result.curve and result.curve()
        svg = io.BytesIO()
        figures.draw(result, curve).savefig(svg, format="svg", metadata={"Date": None})
        return _embedded(svg)

    anchors = {result.name: f"claim-{place}" for place, result in enumerate(report, 1)}
    written = {result.name for result in report if isinstance(result.claim, Claim)}
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: wording.printable(value) if type(value) is str else value,
    )
    template = (resources.files("dropreg.claims") / "page.html").read_text(encoding="utf-8")
    # A user's own settings could hand the text to a real TeX.
    style = matplotlib.rc_context({"text.usetex": False, "svg.fonttype": "path"})
    with style, threadpool_limits(1, "blas"):
        return environment.from_string(template).render(
            report=report,
            wording=wording,
            typeset=typeset,
            picture=picture,
            anchors=anchors,
            written=written,
            theory=theory_pages,
        )


def write(report: Any, path: PathLike) -> None:
    path, text = check_path(path), render(report)
    with replacing(path) as file:
        file.write(text.encode())
