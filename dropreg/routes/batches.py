"""Measuring a data set that is given whole, or as an iterable of batches."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dropreg.core import progress
from dropreg.core.aliases import PyTree
from dropreg.core.checks import as_real_array, is_traced
from dropreg.core.targets import NothingToMeasure
from dropreg.models.net import DropoutNet
from dropreg.models.sites import KeepLike
from dropreg.routes.case import Case
from dropreg.routes.entry import Model, check_case
from dropreg.routes.padding import Padder

_BATCHES = "without y, x must be an iterable of batches, each (x, y) or (x, y, weights)"


class Question(NamedTuple):
    """The arguments that every route takes."""

    model: Model
    x: PyTree | Iterable[PyTree]
    y: ArrayLike | None
    keep: KeepLike
    noise: str | None
    weights: ArrayLike | None

    @property
    def in_batches(self) -> bool:
        return self.y is None


def _within_reach(model: Model, x: PyTree, keep: KeepLike) -> KeepLike:
    """Leaves out the steps of a scan that this batch is too short for."""
    if not (isinstance(model, DropoutNet) and isinstance(keep, Mapping)):
        return keep
    sites = model.sites(x)
    return {name: each for name, each in keep.items() if name in sites or "#" not in str(name)}


def _cases(question: Question) -> Iterator[tuple[Case, float, set[str]]]:
    """Each batch, the sum of the weights that it is a mean over, and the sites in its padding."""
    model, batches, _, keep, noise, weights = question
    if (
        not isinstance(batches, Iterable)
        or isinstance(batches, Mapping)
        or hasattr(batches, "shape")
    ):
        raise TypeError(f"y is missing; {_BATCHES}")
    if weights is not None:
        raise TypeError("each batch holds its own weights, as (x, y, weights)")
    pad, kinds = Padder(noise), set()
    unused = set(keep) if isinstance(keep, Mapping) else set()
    for number, batch in enumerate(batches):
        if not isinstance(batch, tuple | list) or len(batch) not in (2, 3) or batch[1] is None:
            raise TypeError(
                f"{_BATCHES}; batch {number} is a {type(batch).__name__} of another form"
            )
        x, y, weights = (*batch, None)[:3]
        try:
            own = _within_reach(model, x, keep)
            case = check_case(model, x, y, own, noise, weights)
        except NothingToMeasure:
            continue
        except (TypeError, ValueError) as error:
            error.add_note(f"This is in batch {number}, counting from 0.")
            raise
        given = np.ones(len(case)) if weights is None else as_real_array("weights", weights)
        kinds.add(given.ndim > 1)
        if len(kinds) > 1:
            raise ValueError("some batches have a weight for each position, and others have not")
        given = np.asarray(given, float).reshape(len(case), -1)
        shares = np.asarray(case.weights, float).reshape(len(case), -1)
        unused -= set(own) if isinstance(own, Mapping) else set()
        padded = pad(model, x, own, case)
        real, every = ({site.name for site in each.model.named_sites} for each in (case, padded))
        yield padded, float(len(case) * (given * (shares > 0)).sum() / shares.sum()), every - real
    if unused:
        raise ValueError(f"unknown site {min(unused)!r}; no batch is long enough to have it")


def _without(result: PyTree, sites: set[str]) -> PyTree:
    if not isinstance(result, dict):
        return result
    return {name: _without(part, sites) for name, part in result.items() if name not in sites}


def _weighted(result: PyTree, weight: float, name: str = "") -> PyTree:
    """The terms that add up over batches: errors add in squares."""
    if isinstance(result, dict):
        return {site: _weighted(part, weight) for site, part in result.items()}
    if not hasattr(result, "_fields"):
        term = weight * (result if is_traced(result) else np.asarray(result, float))
        return term**2 if name.endswith("stderr") else term
    terms = {
        name: _weighted(part, weight, name)
        for name, part in result._asdict().items()
        if name != "converged"
    }
    if "converged" in result._fields:
        doubtful = 1 - _weighted(result.converged, 1.0)
        terms["converged"] = doubtful, doubtful * terms["stderr"]
    return type(result)(**terms)


def _add(total: PyTree, terms: PyTree) -> PyTree:
    if isinstance(terms, dict):
        # A longer batch can have more sites, and adds nothing at those that it lacks.
        both = {site: _add(total[site], terms[site]) for site in total.keys() & terms.keys()}
        return (total | terms if len(total) >= len(terms) else terms | total) | both
    return jax.tree.map(lambda first, second: first + second, total, terms)


def _mean(total: PyTree, weight: float, name: str = "") -> PyTree:
    if isinstance(total, dict):
        return {site: _mean(part, weight) for site, part in total.items()}
    if not hasattr(total, "_fields"):
        mean = (total**0.5 if name.endswith("stderr") else total) / weight
        return jnp.asarray(mean + 0.5, np.int32) if name == "num_samples" else jnp.asarray(mean)
    means = {
        name: _mean(part, weight, name)
        for name, part in total._asdict().items()
        if name != "converged"
    }
    if "converged" in total._fields:
        # Among many batches a few always rest on one mask, which matters if they carry the error.
        count, variance = total.converged
        means["converged"] = jnp.asarray((count == 0) | (variance < total.stderr / 2))
    return type(total)(**means)


def pool_batches[Result](
    route: Callable[[Case, Any], Result],
    question: Question,
    key: Array | None = None,
    show: bool | None = None,
) -> Result:
    """`route(case, key)`, pooled over batches. It gives means, in named tuples and dicts."""
    if not question.in_batches:
        case = check_case(*question)
        with progress.tracking(show, case.model.is_large):
            return route(case, key)
    total, mass, first = None, 0.0, 0.0
    count = operator.length_hint(question.x)
    with progress.tracking(show, False):
        for number, (case, weight, unreal) in enumerate(_cases(question)):
            progress.label(f"batch {number + 1}" + f" of {count}" * bool(count))
            result = route(case, None if key is None else jax.random.fold_in(key, number))
            first = first or weight
            terms = _weighted(_without(result, unreal), weight / first)
            total, mass = terms if total is None else _add(total, terms), mass + weight / first
    if total is None:
        raise ValueError("there is no batch with anything to measure; a generator runs only once")
    return _mean(total, mass)
