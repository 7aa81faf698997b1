"""A claim of the catalogue: instances, a witness, a formula, and the relation between the two."""

import dataclasses
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from jax.typing import ArrayLike

from dropreg.claims import verdicts
from dropreg.claims.conjectures import Conjecture
from dropreg.claims.instances import Instance
from dropreg.claims.proofs import prove
from dropreg.claims.supply import Supply
from dropreg.claims.sweep import all_sizes
from dropreg.claims.verdicts import Comparison, Curve, Proof, Result, Statement, Symbol

# From an instance to a number, an array, or a `Sampled` one.
Side = Callable[[Instance], Any]


class Sampled(NamedTuple):
    mean: ArrayLike
    stderr: ArrayLike


def _sampled(value: Sampled | ArrayLike) -> Sampled:
    mean, stderr = value if isinstance(value, Sampled) else (value, 0)
    return Sampled(*np.broadcast_arrays(np.ravel(mean), np.ravel(stderr)))


@dataclasses.dataclass(frozen=True)
class Relation:
    """Witness `symbol` formula, entry by entry. For "∈" the formula gives both ends.

    Attributes:
        tolerance: The error that the claim admits, as a share of the witness's largest entry.
    """

    symbol: Literal["=", "≤", "≥", "≈", "∈"]
    tolerance: float = 0.0

    def compare(self, instance: Instance, witness: Side, formula: Side) -> list[Comparison]:
        (truth, stderr), value = _sampled(witness(instance)), formula(instance)
        allowance = self.tolerance * float(np.abs(truth).max())

        def worst(left: ArrayLike, relation: Symbol, right: ArrayLike) -> Comparison:
            left, right, error = np.broadcast_arrays(np.ravel(left), np.ravel(right), stderr)
            violation, margin = verdicts.violation(left, relation, right), Comparison.sigmas * error
            # The entry that fails most clearly, or else the one that could hide the most.
            fails = (violation - margin > allowance).any()
            entry = np.argmax(violation - margin if fails else violation + margin)
            sides = float(left[entry]), relation, float(right[entry])
            scale = float(np.abs(truth).max())
            return Comparison(
                instance, *sides, float(error[entry]), allowance, scale=scale, entries=left.size
            )

        if self.symbol == "∈":
            return [worst(value[0], "≤", truth), worst(truth, "≤", value[1])]
        if self.symbol == "≥":
            return [worst(value, "≤", truth)]
        return [worst(truth, self.symbol, value)]

    def curve(self, instance: Instance, claim: "Claim") -> Curve:
        """The witness's largest entry and its formula, against keep or the size of the weights."""
        if instance.keep is None:
            axis, grid = "scale of the first kernel", np.linspace(0.25, 2, 8)
            path = [instance.with_arrays(kernel=t * instance["kernel"]) for t in grid]
        else:
            axis, grid = "keep", np.linspace(0.35, 0.95, 9)
            path = [dataclasses.replace(instance, keep=float(keep)) for keep in grid]
        truth, stderr = np.array([_sampled(claim.witness(each)) for each in path]).swapaxes(0, 1)
        entry = np.abs(truth).mean(0).argmax()
        labels = ["lower bound", "upper bound"] if self.symbol == "∈" else ["formula"]
        values = np.array([claim.formula(each) for each in path]).reshape(
            len(grid), len(labels), -1
        )
        values = np.broadcast_to(values, (len(grid), len(labels), truth.shape[1]))
        lines = {"witness": (truth[:, entry], stderr[:, entry])}
        lines |= {label: (values[:, end, entry], 0) for end, label in enumerate(labels)}
        return Curve(str(instance).partition(", keep")[0], axis, grid, lines)


@dataclasses.dataclass(frozen=True)
class Order:
    """Witness − formula = O(tᵏ) on the instances `along(instance, t)`, where k is `stated`."""

    stated: Callable[[Instance], float]
    along: Callable[[Instance, float], Instance]
    steps: tuple[float, ...]

    def _errors(
        self, instance: Instance, steps: Iterable[float], witness: Side, formula: Side
    ) -> list[float]:
        path = [self.along(instance, t) for t in steps]
        # Absolute errors, so that one example's cannot cancel another's.
        return [np.abs(witness(each) - np.asarray(formula(each))).mean() for each in path]

    def compare(self, instance: Instance, witness: Side, formula: Side) -> list[Comparison]:
        errors = self._errors(instance, self.steps, witness, formula)
        return [verdicts.compare_orders(instance, self.stated(instance), self.steps, errors)]

    def curve(self, instance: Instance, claim: "Claim") -> Curve:
        steps = self.steps[-1] * 2.0 ** np.arange(7)
        steps = steps[steps <= 0.5]
        errors = self._errors(instance, steps, claim.witness, claim.formula)
        return verdicts.order_curve(instance, self.stated(instance), steps, errors)


class Without(NamedTuple):
    """An instance that breaks one assumption, with its own witness if the claim's builds it in."""

    assumption: str
    instance: Instance
    witness: Side | None = None


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Claim(Statement):
    """A statement and its test.

    Attributes:
        witness: The quantity itself, from its definition.
        formula: What the claim says of it. It must not lean on the witness.
        without: Shows the claim failing where an assumption does not hold.
        identity: The claim as a rational identity, which is proved at each of its sizes.
    """

    instances: Callable[[Supply], Iterable[Instance]]
    witness: Side
    relation: Relation | Order = Relation("=")
    formula: Side
    without: Without | None = None
    identity: Conjecture | None = None

    def _proof(self, identity: Conjecture) -> Proof | None:
        proved = [
            each for each in all_sizes(identity.sizes) if prove(identity.trial, each) == "proved"
        ]
        return Proof(identity.statement, proved) if proved else None

    def run(self, supply: Supply, false_alarm: float, replay: Instance | None = None) -> Result:
        def compare(instance: Instance, witness: Side | None = None) -> list[Comparison]:
            seed = int(supply.rng.integers(2**31))
            instance = dataclasses.replace(instance, seed=seed, num_samples=supply.num_samples)
            return self.relation.compare(instance, witness or self.witness, self.formula)

        instances = [replay] if replay else self.instances(supply)
        found = [each for instance in instances for each in compare(instance)]
        sigmas = verdicts.threshold(false_alarm, sum(each.entries for each in found if each.stderr))
        found = [dataclasses.replace(each, sigmas=sigmas) for each in found]
        result = Result(self, tuple(found), partial=bool(replay or supply.data))
        if self.without and not result.partial:
            broken = compare(self.without.instance, self.without.witness)
            relaxed = self.without.assumption, max(broken, key=lambda each: each.violation)
            result = dataclasses.replace(result, relaxed=relaxed)
        if self.identity and not result.partial and result.verdict == "holds":
            result = dataclasses.replace(result, proof=self._proof(self.identity))
        if not found:
            return result
        real = [each for each in found if each.instance.source not in ("minimal", "random")]
        cheapest = min(real, key=lambda each: each.instance.size, default=found[-1])
        shown = (result.counterexample or cheapest).instance
        return dataclasses.replace(result, curve=partial(self.relation.curve, shown, self))
