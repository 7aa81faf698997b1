"""Our own models as something to measure, and their penalty as a term of the training loss."""

import dataclasses
from collections.abc import Callable, Collection
from functools import lru_cache, partial

import jax
from jax import Array

from dropreg.core.aliases import PyTree
from dropreg.core.targets import Targets
from dropreg.models.adapters import Forward
from dropreg.models.linear import Linear
from dropreg.models.marks import mark_site
from dropreg.models.masked import MaskedModel
from dropreg.models.net import DropoutNet
from dropreg.networks.network import OUTPUT, Network, Outputs, Training, Wiring, layers_of
from dropreg.routes import one_probe, strengths
from dropreg.routes.case import Case
from dropreg.routes.method import PENALTIES
from dropreg.routes.second_order import taylor_terms
from dropreg.routes.tempering import temper
from dropreg.training.scaling import Scaling, scale

# A step needs a gradient, not three digits, and this rule still integrates cubics exactly.
_TRAINING_POINTS = 64


@dataclasses.dataclass
class _Marking(Wiring):
    """Marks each of `sites` for tracing."""

    sites: Collection[str] = ()

    def thin(self, name: str, x: Array) -> Array:
        return mark_site(name, x) if name in self.sites else x


@lru_cache(maxsize=64)
def _forward(model: Network, sites: frozenset[str]) -> Forward:
    def thinned(arrays: tuple[PyTree, Scaling | None], x: Array, _key: Array) -> Array:
        variables, scaling = arrays
        x = scale(x, scaling, jax.tree.leaves(variables["params"])[0].dtype)
        outputs = model.apply(variables, x, _Marking(None, sites=sites), method="forward")
        assert isinstance(outputs, Outputs)
        return outputs.logits

    return Forward(thinned, may_mix=False)


def as_net(
    model: Network, variables: PyTree, scaling: Scaling | None, sites: Collection[str]
) -> DropoutNet:
    objective, forward = model.objective, _forward(model, frozenset(sites))
    return DropoutNet((variables, scaling), forward, objective.activation, objective.loss)


def _taylor(case: Case, _: Array) -> Array:
    return case.simplest().map(lambda block: temper(block, taylor_terms(block).sum(1)))


def _with_implicit(case: Case, key: Array) -> Array:
    terms = one_probe.terms(case, key)
    return terms.explicit + terms.implicit


def _l2(weighted: bool, case: Case, key: Array) -> Array:
    return strengths.l2_terms(case, key, strengths.weights_of(case), weighted, num_probes=1)


_TERMS: dict[str, Callable[[Case, Array], Array]] = {
    "exact": lambda case, _: PENALTIES["exact"](case),
    "gaussian": lambda case, _: PENALTIES["gaussian"](case, num_points=_TRAINING_POINTS),
    "taylor": _taylor,
    "explicit": lambda case, key: one_probe.terms(case, key).explicit,
    "explicit+implicit": _with_implicit,
    "matched_l2": partial(_l2, False),
    "weighted_l2": partial(_l2, True),
}


def marginal_penalties(
    name: str,
    model: Network,
    variables: PyTree,
    training: Training,
    x: Array,
    targets: Targets,
    outputs: Outputs,
) -> Array:
    """Each row's penalty by the term `name`, given the step's clean `outputs`."""
    masked: MaskedModel
    keep = training.keep
    if set(keep) == {layer.source for layer in layers_of(model) if layer.name == OUTPUT}:
        # The step has loaded this head already.
        masked, (rate,) = Linear(variables["params"][OUTPUT]["kernel"]), keep.values()
        keep, inputs, clean = {"input": rate}, outputs.features, outputs.logits
    else:
        masked, inputs, _ = as_net(model, variables, None, keep).bind(x)
        clean = None
    laws = masked.laws(keep)
    case = Case(masked, laws, targets.objective, inputs, targets.y, targets.weights, clean)
    return _TERMS[name](case, training.key)
