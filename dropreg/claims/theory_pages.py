"""The catalogue's written proofs, as HTML for the report."""

import re
from collections.abc import Mapping
from pathlib import Path

from markdown_it import MarkdownIt
from markupsafe import Markup

# A wheel holds the pages beside this file, and a clone holds them at its top.
_FOLDERS = Path(__file__).parent / "theory", Path(__file__).parents[2] / "theory"
_MARKDOWN = MarkdownIt("commonmark", {"html": False}).enable("table").disable("image")


def _read(name: str) -> str:
    folder = next(each for each in _FOLDERS if (each / "README.md").is_file())
    return (folder / f"{name}.md").read_text(encoding="utf-8")


def _render(text: str, anchors: Mapping[str, str]) -> Markup:
    def link(found: re.Match[str]) -> str:
        return f"[{found[1]}](#{anchors[found[2]]})" if found[2] in anchors else found[1]

    text = re.sub(r"\[([^\[\]]*)\]\(([\w./-]+)\.md[^)]*\)", link, text)
    return Markup(_MARKDOWN.render(re.sub(r"(?m)^## ", "### ", text)))


def render_proof(name: str, anchors: Mapping[str, str]) -> Markup:
    """A claim's page from its statement to its check. Links go to `anchors`, or become text."""
    return _render(_read(name).partition("\n")[2].partition("\n## Check")[0], anchors)


def notation() -> Markup:
    return _render(_read("README").partition("## Notation")[2].partition("\n## ")[0], {})
