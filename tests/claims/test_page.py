"""The HTML report."""

from html.parser import HTMLParser

import pytest

import dropreg
from dropreg import claims
from dropreg.claims import page
from dropreg.claims.catalogue import CLAIMS
from dropreg.cli.main import main

MARKUP = '<script>alert(1)</script> "quoted" {{ 7 * 7 }} $\\nonsense$ \x1b[2J'


class Parsed(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone(tmp_path):
    names, path = ["relu-penalty-nonnegative", "descent-variance"], tmp_path / "report.html"
    assert main(["verify", *names, "--seed", "5", "--samples", "8", "--report", str(path)]) == 0
    parsed = Parsed(path.read_text(encoding="utf-8"))
    links = [tag[key] for _, tag in parsed.tags for key in ("src", "href") if key in tag]
    assert [link[:5] for link in links] == ["#clai"] * 2 + ["data:"] * 4
    for fact in ("Notation", "Networks", "Counterexample", "∎"):
        assert fact in parsed.text
    for fact in ("Seed 5", "float64 on cpu", "jax 0.", "refuted: 1", "left 0, right -0.5"):
        assert fact in parsed.text


def test_a_curve_follows_both_sides_over_keep():
    curve = dropreg.verify("equalised-weights")["equalised-weights"].curve()
    assert curve.lines["witness"][0] == pytest.approx(curve.lines["formula"][0], rel=1e-5)
    assert curve.lines["witness"][0][0] < curve.lines["witness"][0][-1]


def test_users_text_stays_text(tmp_path):
    texts = dict.fromkeys(("name", "statement", "source", "assumptions", "note", "tex"), MARKUP)
    false = claims.identity(x=claims.Real(), sides=(MARKUP, ""), **texts)(lambda x: (x, 2 * x))
    report = dropreg.verify(false, save_to=tmp_path / "found")
    for _ in range(2):  # an earlier report may be replaced
        report.save_html(tmp_path / "report.html")
    parsed = Parsed((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert "script" not in {tag for tag, _ in parsed.tags}
    assert parsed.text.count(MARKUP.replace("\x1b", "\\x1b")) >= 8
    assert "\x1b" not in str(report)
    assert report.saved[MARKUP].parent == tmp_path / "found"


def test_another_file_is_never_replaced(tmp_path, capsys):
    (tmp_path / "thesis.html").write_text("years of work")
    assert main(["verify", "--report", str(tmp_path / "thesis.html")]) == 2
    assert "is not a report" in capsys.readouterr().err
    assert (tmp_path / "thesis.html").read_text() == "years of work"
    with pytest.raises(FileNotFoundError, match="no writable folder"):
        page.check_path(tmp_path / "absent" / "report.html")


def test_every_statement_of_the_catalogue_is_typeset():
    assert [name for name, claim in CLAIMS.items() if not page.typeset(claim.tex)] == []
