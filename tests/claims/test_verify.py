import dataclasses
import json
from pathlib import Path

import pytest

import dropreg
from dropreg import penalty
from dropreg.claims import catalogue, inference, linear
from dropreg.claims.instances import one_unit
from dropreg.claims.verdicts import Comparison, Result
from dropreg.cli.main import main

THEORY = Path(__file__).parents[2] / "theory"


def test_every_claim_gets_the_verdict_of_its_proof(capsys):
    assert main(["verify", "--json", "--seed", "1"]) == 0
    claims = {claim["name"]: claim for claim in json.loads(capsys.readouterr().out)["claims"]}
    assert {name: claim["verdict"] for name, claim in claims.items()} == {
        name: claim.expected for name, claim in catalogue.CLAIMS.items()
    }
    smallest = claims["taylor-bound-published"]["counterexample"]
    assert (smallest["kernel"], smallest["left"], smallest["right"]) == ([[1.0]], 1.0, 0.0)
    for claim in claims.values():
        sources = {each["instance"].split(",")[0] for each in claim["comparisons"]}
        assert "random" in sources
        assert sources & {"digits", "breast cancer"}


def swap_keep(route):
    return lambda *case, keep: route(*case, keep=1 - keep)


def halve(route):
    return lambda *case, keep: penalty.Bounds(*(end / 2 for end in route(*case, keep=keep)))


@pytest.mark.parametrize(
    ("name", "owner", "formula", "spoil"),
    [
        ("linear-closed-form", penalty, "exact", swap_keep),
        ("l2-equal-second-moments", linear, "l2_gap", swap_keep),
        ("taylor-bound-corrected", penalty, "bounds", halve),
        ("taylor-error-order", penalty, "taylor", swap_keep),
        ("inference-gap-taylor", inference, "_taylor_gap", swap_keep),
    ],
)
def test_a_wrong_formula_is_a_surprise(name, owner, formula, spoil, monkeypatch, capsys):
    monkeypatch.setattr(owner, formula, spoil(getattr(owner, formula)))
    assert main(["verify", name]) == 1
    assert f"{name}: refuted (SURPRISE" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("left", "relation", "stderr", "allowance", "verdict"),
    [
        (1.0, "=", 0, 0, "holds"),
        (1.000001, "=", 0, 0, "refuted"),
        (1.01, "=", 0.005, 0, "holds"),
        (1.01, "=", 0.5, 0, "inconclusive"),
        (0.1, "≤", 0.1, 0, "holds"),
        (0.9, "≤", 0.1, 0, "inconclusive"),
        (1.9, "≤", 0.1, 0, "refuted"),
        (1.01, "≈", 0, 0.05, "approximate"),
        (1.1, "≈", 0, 0.05, "refuted"),
        (float("nan"), "≤", 0, 0, "inconclusive"),
    ],
)
def test_verdicts_follow_the_numbers(left, relation, stderr, allowance, verdict):
    instance = one_unit("identity", 0, 0)
    assert Comparison(instance, left, relation, 1.0, stderr, allowance).verdict == verdict


def test_too_little_evidence_is_inconclusive_and_no_surprise():
    result = dropreg.verify("linear-closed-form", num_samples=2)["linear-closed-form"]
    assert (result.verdict, result.surprise) == ("inconclusive", False)
    assert Result(result.claim, ()).verdict == "inconclusive"
    assert Result(
        dataclasses.replace(result.claim, expected="refuted"), result.comparisons[:1]
    ).surprise


def test_an_unknown_claim_gets_one_line(capsys):
    assert main(["verify", "linear"]) == 2
    assert capsys.readouterr().err.startswith(
        "dropreg: unknown claim 'linear'; choose from linear-"
    )


@pytest.mark.parametrize("name", catalogue.CLAIMS)
def test_each_claim_has_a_page_and_a_figure(name):
    page = (THEORY / f"{name}.md").read_text(encoding="utf-8")
    assert f"dropreg verify {name}" in page
    assert f"figures/{name}.png" in page
    assert (THEORY / "figures" / f"{name}.png").exists()
