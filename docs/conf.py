"""The site. Build it at the top of a clone: sphinx-build -W -c docs . site"""

import shutil
from importlib.metadata import version as installed
from pathlib import Path

from sphinx.application import Sphinx

from dropreg.claims.theorems import CLAIMS

project, release = "dropreg", installed("dropreg")
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**", "theory/**", "experiments/**"]
html_theme, html_title, html_show_copyright = "furo", "dropreg", False

myst_enable_extensions, myst_heading_anchors = ["dollarmath"], 3
highlight_language = "none"
default_role = "py:obj"
# What the package calls on its own objects, and what scikit-learn adds to every estimator.
_INTERNAL = (
    "bind, check_labels, shared_sites, under_dropout, numbers, ranges, summary, strengths, trial, "
    "describe, project, errors, coarse, relations, draw, landmarks, draw_awkward, "
    "set_fit_request, set_score_request"
)
autodoc_default_options = {
    "members": True,
    "member-order": "bysource",
    "exclude-members": _INTERNAL,
}
autodoc_typehints, autodoc_preserve_defaults = "none", True
autodoc_inherit_docstrings = False
napoleon_use_ivar, napoleon_use_param = True, False
toc_object_entries = False

_MANUAL = (
    "penalty networks kinds frameworks large-models substitutes verify conjectures training "
    "commands data devices speed extending"
)
_SIDEBAR = {
    "Guide": ["docs/guide/*"],
    "Manual": [f"docs/{page}" for page in _MANUAL.split()],
    "More": ["docs/reference", "theory/README", "experiments/README", "CHANGELOG"],
}
_CHILDREN = {"theory/README": ["*"], "experiments/README": ["*", "results/*"]}


def _toctree(pages: list[str], caption: str = "") -> str:
    options = ":hidden:\n:glob:\n" + f":caption: {caption}\n" * bool(caption)
    return "\n\n```{toctree}\n" + options + "\n" + "\n".join(pages) + "\n```\n"


def _complete(_: Sphinx, page: str, source: list[str]) -> None:
    """Adds what only the site needs, so that the pages stay plain Markdown in a clone."""
    if page == root_doc:
        source[0] += "".join(_toctree(pages, caption) for caption, pages in _SIDEBAR.items())
    elif page in _CHILDREN:
        source[0] += _toctree(_CHILDREN[page])
    elif claim := CLAIMS.get(page.removeprefix("theory/")):
        source[0] = source[0].replace("\n", f"\n\n$$\n{claim.tex}\n$$\n", 1)


def _add_index(app: Sphinx, error: Exception | None) -> None:
    if not error:
        shutil.copy(Path(app.outdir, "README.html"), Path(app.outdir, "index.html"))


def setup(app: Sphinx) -> None:
    app.connect("source-read", _complete)
    app.connect("build-finished", _add_index)
