"""The catalogue: each claim gets its proof's verdict, and loses it when its formula is spoiled."""

import dataclasses
import functools
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import dropreg
from dropreg.claims import precision
from dropreg.claims.catalogue import CLAIMS
from dropreg.claims.instances import one_unit
from dropreg.claims.verdicts import Comparison, Result, threshold
from dropreg.cli.main import main

THEORY = Path(__file__).parents[2] / "theory"


def wrong_factor(formula, factor=0.8):
    return lambda each: factor * np.asarray(formula(each))


def keep_for_drop(formula):
    return lambda each: formula(dataclasses.replace(each, keep=1 - each.keep))


def lost_term(formula):
    """The formula all but forgets the first input."""

    def spoiled(each):
        fade = np.r_[1e-3, np.ones(each.x.shape[1] - 1)]
        return formula(each.with_arrays(x=each.x * fade, kernel=each["kernel"] * fade[:, None]))

    return spoiled


def mutations(name, keep):
    if (
        getattr(CLAIMS[name].relation, "symbol", "") == "≥"
    ):  # a lower bound survives being made smaller
        return [lambda formula: wrong_factor(formula, 1.5), keep_for_drop]
    free_of_keep = keep is None or name in ("weight-scaling-geometric", "inference-gap-linear")
    return [wrong_factor, lost_term] + [keep_for_drop] * (not free_of_keep)


@pytest.mark.slow
@pytest.mark.parametrize("name", CLAIMS)
def test_a_claim_gets_its_verdict_and_a_spoiled_one_is_refuted(name):
    claim, result = CLAIMS[name], dropreg.verify(name, seed=1)[name]
    assert (result.verdict, result.error) == (claim.expected, None)
    assert claim.without is None or result.relaxed[1].verdict == "refuted"
    instances = list(dict.fromkeys(each.instance for each in result.comparisons))
    assert "random" in {each.source for each in instances}
    if claim.expected == "refuted":
        assert result.counterexample.instance.source == "minimal"
        return
    witness = functools.cache(claim.witness)
    with jax.enable_x64(True), threadpool_limits(1):
        for spoil in mutations(name, instances[0].keep):
            formula = spoil(claim.formula)
            found = (claim.relation.compare(each, witness, formula) for each in instances)
            assert any(each.verdict == "refuted" for pair in found for each in pair), spoil


@pytest.mark.slow
def test_no_seed_refutes_a_true_sampled_claim():
    names = ["descent-mean", "descent-variance", "gaussian-noise-linear"]
    names += ["taylor-error-order", "gaussian-error-order", "equalised-weights"]
    for seed in range(8):
        assert dropreg.verify(names, seed=seed, num_samples=16).surprises == []


def test_the_command_reports_a_wrong_formula_and_replays_it(monkeypatch, capsys, tmp_path):
    claim = CLAIMS["variance-shift"]
    spoiled = dataclasses.replace(claim, formula=keep_for_drop(claim.formula))
    with monkeypatch.context() as patch:
        patch.setitem(CLAIMS, claim.name, spoiled)
        assert main(["verify", claim.name, "--out", str(tmp_path)]) == 1
        assert "variance-shift: refuted (SURPRISE" in capsys.readouterr().out
        (saved,) = tmp_path.iterdir()
        assert main(["verify", "--replay", str(saved)]) == 1
    assert main(["verify", "--replay", str(saved)]) == 0


def test_the_whole_catalogue_prints_as_a_summary(monkeypatch):
    names = ["variance-shift", "l2-radius-bound", "l2-radius-proportional"]
    monkeypatch.setattr("dropreg.claims.catalogue.CLAIMS", {name: CLAIMS[name] for name in names})
    lines = str(dropreg.verify()).splitlines()
    assert [line.split()[0] for line in lines[:5]] == ["Networks", names[0], "Training", *names[1:]]
    assert "proved" in lines[1]
    assert len(lines) < 10 < len(str(dropreg.verify(names[0])).splitlines())


def test_json_holds_the_documented_fields(capsys):
    assert main(["verify", "relu-penalty-nonnegative", "--json", "--seed", "3"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["seed"], report["surprises"], report["device"]) == (3, [], "cpu")
    assert report["versions"]["jax"] == jax.__version__
    found = report["claims"][0]["counterexample"]
    numbers = [found[name] for name in ("x", "kernel", "bias", "y", "left", "right")]
    assert numbers == [[[1.0]], [[1.0]], [-1.0], [[1.0]], 0.0, -0.5]


def test_indicator_columns_refute_nothing(tmp_path):
    rows = [f"{'abc'[row % 3]},{'xy'[row % 7 < 3]}" for row in range(60)]
    (tmp_path / "mine.csv").write_text("\n".join(["site,kind", *rows]))
    data = dropreg.read(tmp_path / "mine.csv", "kind")
    assert dropreg.verify(["descent-mean", "variance-shift"], data=data).surprises == []


def test_your_own_data_is_all_that_runs(tmp_path, capsys):
    rng = np.random.default_rng(0)
    rows = [f"{a:.3f},{b:.3f},7,{'ab'[int(a > 5)]}" for a, b in rng.normal([5, 0], size=(40, 2))]
    (tmp_path / "mine.csv").write_text("\n".join(["u,v,same,kind", "4.5,,7,a", *rows]))
    names = ["variance-shift", "relu-penalty-depth", "glm-fisher-l2", "relu-penalty-nonnegative"]
    data = ["--data", str(tmp_path / "mine.csv"), "--target", "kind"]
    assert main(["verify", *names, *data, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["skipped"] == ["relu-penalty-depth", "relu-penalty-nonnegative"]
    assert [claim["verdict"] for claim in report["claims"]] == ["holds", "approximate"]
    shapes = {c["instance"].split(", keep")[0] for c in report["claims"][0]["comparisons"]}
    assert shapes == {"your data, identity/squared, 41×2×1"}
    assert main(["verify", "relu-penalty-depth", *data]) == 2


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


def test_the_threshold_bounds_the_worst_of_many_comparisons():
    worst = np.abs(np.random.default_rng(0).normal(size=(4000, 200))).max(1)
    assert 0.035 < (worst > threshold(0.05, 200)).mean() < 0.06


def test_too_little_evidence_is_inconclusive_and_no_surprise():
    result = dropreg.verify("descent-variance", num_samples=2)["descent-variance"]
    assert (result.verdict, result.surprise) == ("inconclusive", False)
    assert result.could_miss.relative > 0.1
    assert Result(result.claim, ()).verdict == "inconclusive"


def test_a_false_claim_that_holds_is_a_surprise_except_on_particular_data():
    holding = [Comparison(one_unit("identity", 0, 0), 1.0, "=", 1.0)]
    assert Result(CLAIMS["l2-equal-variances"], holding).surprise
    assert not Result(CLAIMS["l2-equal-variances"], holding, partial=True).surprise


def test_a_device_without_float64_gives_way_to_the_cpu(monkeypatch):
    cpu, tpu = jax.devices("cpu")[0], type("Device", (), {"platform": "tpu"})()
    monkeypatch.setattr(jax, "local_devices", lambda backend: [cpu if backend == "cpu" else tpu])
    assert precision.float64_device() is cpu


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["linear"], "unknown claim 'linear'; choose from linear-"),
        (["absent.py"], "there is no file absent.py"),
        (["--target", "y"], "--target and the other reading options need --data"),
        (["--false-alarm", "2"], "false_alarm is a probability"),
    ],
)
def test_bad_arguments_get_one_line(words, message, capsys):
    assert main(["verify", *words]) == 2
    assert capsys.readouterr().err.startswith(f"dropreg: {message}")


def test_each_claim_has_a_page_and_a_figure():
    index = (THEORY / "README.md").read_text(encoding="utf-8")
    for name, claim in CLAIMS.items():
        page = (THEORY / f"{name}.md").read_text(encoding="utf-8")
        assert f"[{name}]({name}.md) | {claim.expected} |" in index
        assert f"dropreg verify {name}" in page
        assert f"figures/{name}.png" in page
        assert claim.without is None or "## Without" in page
        assert (THEORY / "figures" / f"{name}.png").exists()
