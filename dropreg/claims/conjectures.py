"""Stating a conjecture: a function from named arrays to two sides."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from dropreg.claims import convergence
from dropreg.claims.assumptions import Assumption
from dropreg.claims.confirming import confirm
from dropreg.claims.instances import Instance
from dropreg.claims.sampled_search import SampledSearch
from dropreg.claims.space import SearchSpace
from dropreg.claims.supply import Supply
from dropreg.claims.sweep import DEFAULT_SIZES, Sweep
from dropreg.claims.trials import Trial, as_points
from dropreg.claims.variables import Real
from dropreg.claims.verdicts import Findings, Result, Statement, Symbol
from dropreg.core.checks import check_count, check_name
from dropreg.core.estimate import Estimate

SidesFunction = Callable[..., tuple[ArrayLike | Estimate, ...]]
Decorator = Callable[[SidesFunction], "Conjecture"]

_TEXTS = "name", "statement", "tex", "assumptions", "source", "note"
_OPTIONS = *_TEXTS, "expected", "sides", "sizes", "assume", "rtol", "atol"


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Conjecture(Statement):
    """What `identity`, `inequality` and `order` make. `dropreg.verify` and `check` run it."""

    function: SidesFunction
    variables: Mapping[str, Real]
    relation: Symbol
    order: float | None = None
    sizes: Mapping[str, Sequence[int]]
    assume: Assumption | None = None
    rtol: float = 0.0
    atol: float = 0.0

    def __repr__(self) -> str:
        return f"Conjecture({self.name!r})"

    @cached_property
    def trial(self) -> Trial:
        """Kept, so that another seed compiles nothing."""
        sampled = "key" in inspect.signature(self.function).parameters
        return Trial(
            self.function, self.variables, self.relation, sampled, self.rtol, self.atol, self.assume
        )

    def run(self, supply: Supply, false_alarm: float, replay: Instance | None = None) -> Result:
        if supply.data and "x" not in self.variables:
            return Result(self, partial=True)
        space = SearchSpace(self.trial, supply.rng, supply.data)
        if replay:
            return self._replay(replay, SampledSearch(space, false_alarm, supply.num_samples))
        sweep = Sweep(self, space, self.sizes)
        if self.order is not None:
            return sweep.by_order(self.order)
        if self.trial.sampled:
            return sweep.by_sampling(false_alarm, supply.num_samples)
        return sweep.exactly()

    def _replay(self, replay: Instance, search: SampledSearch) -> Result:
        if set(replay.arrays) != set(self.variables):
            raise ValueError(
                f"the saved counterexample has {', '.join(replay.arrays)}, "
                f"but the conjecture takes {', '.join(self.variables)}"
            )
        point = as_points(replay)
        for name, values in point.items():
            if np.abs(self.variables[name].project(values) - values).max() > 1e-12:
                raise ValueError(f"the saved {name} lies outside the range that is now declared")
        if not self.trial.meets(point).all():
            raise ValueError("the saved instance does not meet the assumption that is now made")
        if self.order is not None:
            found = convergence.measure_order(
                self.trial, search.space.rng, self.order, point, "replayed"
            )
        elif self.trial.sampled:
            found = search.replay(point)
        else:
            found = Findings(
                list(filter(None, [confirm(self.trial, "replayed", point, True)])), [], True, []
            )
        curve = found.curve
        return Result(
            self,
            found.comparisons,
            notes=found.notes,
            partial=True,
            curve=curve and (lambda: curve),
        )


def _decorator(relation: Symbol, order: float | None, given: dict[str, Any]) -> Decorator:
    variables = {name: value for name, value in given.items() if isinstance(value, Real)}
    options = {name: value for name, value in given.items() if name not in variables}
    for name, value in options.items():
        if name not in _OPTIONS:
            raise TypeError(
                f"{name} must be a Real or another variable, or one of {', '.join(_OPTIONS)}"
            )
        if name in _TEXTS and not isinstance(value, str):
            raise TypeError(f"{name} must be a string, got {type(value).__name__}")
        if name == "sides" and (
            isinstance(value, str) or len(value) < 2 or set(map(type, value)) != {str}
        ):
            raise TypeError(f"sides must be a pair of strings, or more for a chain; got {value!r}")
        if name in ("rtol", "atol") and not 0 <= value < float("inf"):
            raise ValueError(f"{name} must be finite and not negative, got {value}")
    check_name("expected verdict", options.get("expected", "holds"), ("holds", "refuted"))
    supplied = {"key"} if order is None else {"t"}
    if not variables or supplied & set(variables):
        raise ValueError(f"declare at least one variable, and name none {supplied.pop()}")
    axes = (axis for each in variables.values() for axis in each.axes if isinstance(axis, str))
    sizes: dict[str, Sequence[int]] = dict.fromkeys(axes, DEFAULT_SIZES)
    for axis, size in options.pop("sizes", {}).items():
        check_name("axis", axis, sizes)
        listed = (list(size) or [0]) if isinstance(size, Iterable) else [size]
        sizes[axis] = sorted({check_count(f"the size of {axis}", each) for each in listed})
    if options.get("assume") is not None:
        options["assume"] = Assumption(options["assume"], list(variables))

    def decorate(function: SidesFunction) -> Conjecture:
        arguments = set(inspect.signature(function).parameters)
        needed = set(variables) | (set() if order is None else supplied)
        if not needed <= arguments <= needed | supplied:
            extra = ", and key if it samples" if order is None else "; an order cannot be sampled"
            raise TypeError(
                f"{function.__name__} takes {', '.join(sorted(arguments))}, but must take "
                f"{', '.join(sorted(needed))}{extra}"
            )
        defaults: dict[str, Any] = {
            "name": function.__name__.replace("_", "-"),
            "statement": " ".join((function.__doc__ or "").split()),
            "sides": ("left", "right") if order is None else ("stated order", "measured order"),
        }
        return Conjecture(
            function=function,
            variables=variables,
            relation=relation,
            order=order,
            sizes=sizes,
            **defaults | options,
        )

    return decorate


def identity(**variables_and_options: object) -> Decorator:
    """Conjectures that a JAX function's two or more results are equal, entry by entry.

    A function that also takes `key` may return unbiased samples, or an `Estimate` for each side.
    Its name and docstring become the conjecture's name and statement. If the sides are rational
    functions, the identity is also proved at each size, as far as that is quick.

    Args:
        **variables_and_options: Each argument of the function, declared as a `Real`, `Keep`,
            `Labels`, `Unit`, `Simplex`, `Orthogonal` or `PSD`. The options, such as `assume`,
            `sizes`, `rtol` and `expected`, are listed in :doc:`/docs/conjectures`.

    Returns:
        A decorator, which makes a `Conjecture` of the function.

    Example:
        >>> from dropreg import claims
        >>> from dropreg.claims import identity
        >>> @identity(keep=claims.Keep())
        ... def second_moment(keep):
        ...     return claims.mean_over_masks(lambda xi: xi**2, (), keep=keep), 1 / keep
        >>> claims.check(second_moment).proof is not None
        True
    """
    return _decorator("=", None, variables_and_options)


def inequality(**variables_and_options: object) -> Decorator:
    """Conjectures that each of a JAX function's results is at most the next, entry by entry.

    Args:
        **variables_and_options: As for `identity`.

    Returns:
        A decorator, which makes a `Conjecture` of the function.

    Example:
        >>> from dropreg import claims
        >>> from dropreg.claims import Real, inequality
        >>> @inequality(a=Real(), expected="refuted")
        ... def squaring_enlarges(a):
        ...     return a, a**2
        >>> bool(0 < claims.check(squaring_enlarges).counterexample.instance["a"] < 1)
        True
    """
    return _decorator("≤", None, variables_and_options)


def order(power: float, /, **variables_and_options: object) -> Decorator:
    r"""Conjectures that a JAX function's two results differ by a power of t, as t falls to 0.

    .. math::
        \text{left}(t) - \text{right}(t) = O(t^{\text{power}})

    The function also takes `t`, and may not sample.

    Args:
        power: The order, which is positive.
        **variables_and_options: As for `identity`.

    Returns:
        A decorator, which makes a `Conjecture` of the function.

    Example:
        >>> import jax.numpy as jnp
        >>> from dropreg import claims
        >>> from dropreg.claims import Real, order
        >>> @order(3, a=Real())
        ... def small_angles(t, a):
        ...     return jnp.sin(a * t), a * t
        >>> claims.check(small_angles).verdict
        'holds'
    """
    if not isinstance(power, int | float) or not 0 < power < float("inf"):
        raise ValueError(f"the order must be a positive number, got {power!r}")
    return _decorator("=", power, variables_and_options)
