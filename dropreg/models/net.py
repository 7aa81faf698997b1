"""A whole model with its loss, ready to be measured."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import KeyPath
from jax.typing import ArrayLike

from dropreg.core.activations import ActivationLike
from dropreg.core.aliases import PyTree
from dropreg.core.blocks import map_rows
from dropreg.core.checks import as_array, is_traced, poison, would_wrap
from dropreg.core.devices import block_entries
from dropreg.core.losses import LossLike
from dropreg.core.names import by_name, name_of
from dropreg.core.noise import Law
from dropreg.core.numerics import full_precision
from dropreg.core.objective import Objective
from dropreg.core.targets import IGNORED
from dropreg.models.adapters import Forward, split_model
from dropreg.models.foreign import Adapter
from dropreg.models.masked import BoundModel, unmixed
from dropreg.models.runner import Runner
from dropreg.models.sites import KeepLike, check_masks, given_noises, named_keeps, only
from dropreg.models.structure import gives_probabilities, is_quantity
from dropreg.models.tracing import trace


class DropoutSite(NamedTuple):
    """The model's own `keep` at a site, and the shape of one example's mask."""

    keep: float | np.ndarray
    shape: tuple[int, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class DropoutNet:
    """A model from any framework, as a pytree that can stand for a `Head`."""

    variables: PyTree
    forward: Forward = dataclasses.field(metadata={"static": True})
    activation: ActivationLike | None = dataclasses.field(metadata={"static": True})
    loss: LossLike = dataclasses.field(metadata={"static": True})
    loss_takes: str | None = dataclasses.field(default=None, metadata={"static": True})

    def __repr__(self) -> str:
        return f"<DropoutNet: loss {self.loss!r}>"

    @property
    def parameters(self) -> PyTree:
        """The variables that the model's framework would train, with None in place of the rest."""
        leaves, structure = jax.tree.flatten(self.variables)
        parts = zip(leaves, self.forward.trainable(self.variables), strict=True)
        return jax.tree.unflatten(structure, [leaf if on else None for leaf, on in parts])

    def with_variables(self, variables: PyTree) -> "DropoutNet":
        """The same model with other arrays, as in each step of training. It is not traced again.

        It takes all of `variables`, or all of `parameters`, under the same names.
        """
        own = by_name(self.variables)
        given = by_name(variables, own)
        unknown = [name for name in given if name not in own]
        missing = [name for name in by_name(self.parameters) if name not in given]
        if unknown or missing:
            faults = {"the model has no": unknown, "these lack": missing}
            raise ValueError(
                "the variables must be named as in net.variables or net.parameters, but "
                + " and ".join(f"{text} {names[:4]}" for text, names in faults.items() if names)
            )

        def chosen(path: KeyPath, leaf: Array | np.ndarray) -> Array | np.ndarray:
            new = given.get(name_of(path), leaf)
            return as_array("variables", new) if hasattr(new, "requires_grad") else new

        return dataclasses.replace(self, variables=jax.tree.map_with_path(chosen, self.variables))

    def shared_sites(self, x: PyTree) -> tuple[int, ...]:
        """The places of the sites at which the model draws one mask for a whole batch."""
        if not self.forward.may_mix:
            return ()
        one, more = (
            trace(self.forward, self.variables, check_examples(x), n).sites for n in (1, 3)
        )
        if len(one) != len(more):  # it goes through the rows in Python
            return ()
        return tuple(at for at, site in enumerate(one) if site.size == more[at].size)

    def sites(self, x: PyTree) -> dict[str, DropoutSite]:
        """The dropout sites that inputs like `x` pass through, by name, in order."""
        graph = trace(self.forward, self.variables, check_examples(x), 1)
        runner = Runner(jax.tree.leaves(self.variables), graph)
        keeps = named_keeps(graph.sites, runner.own_keeps())
        return {site.name: DropoutSite(keeps[site.name], site.shape) for site in runner.named_sites}

    def logits(
        self, x: PyTree, masks: Mapping[str, ArrayLike] | None = None, *, keep: KeepLike = None
    ) -> Array:
        """The model's outputs, before `activation`.

        Args:
            x: Inputs.
            masks: By site, which units stay: ``(n, *shape)``, or `shape` for all examples. Sites
                that are not named drop nothing.
            keep: As for the penalty functions. Units that stay are divided by it.
        """
        return self._outputs(x, masks, keep, activated=False)

    def __call__(
        self, x: PyTree, masks: Mapping[str, ArrayLike] | None = None, *, keep: KeepLike = None
    ) -> Array:
        """The outputs after `activation`. Arguments are those of `logits`."""
        return self._outputs(x, masks, keep, activated=True)

    def _outputs(
        self, x: PyTree, masks: Mapping[str, ArrayLike] | None, keep: KeepLike, activated: bool
    ) -> Array:
        runner, x, objective = bound = self.bind(x)
        given = check_masks(runner.sites, masks or {}, bound.rows, samples=False)
        laws = runner.laws(keep, "bernoulli") if given else ()
        laws = only(runner.sites, laws, np.isin(range(len(runner.named_sites)), list(given)))
        return unmixed(*_outputs(objective if activated else None, runner, x, given, laws))

    def clean_loss(self, x: PyTree, y: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
        """The mean loss without dropout. Add the penalty to get the expected loss with it."""
        return self.bind(x).clean_loss(y, weights)

    def bind(self, x: PyTree) -> BoundModel:
        x = self._without_wrapping(check_examples(x))
        leaves, graph = jax.tree.leaves(x), trace(self.forward, self.variables, x, 1)
        runner = Runner(jax.tree.leaves(self.variables), graph)
        objective = Objective.of(self.activation, self.loss, runner.logit_shape[0], self.loss_takes)
        if objective.classifies and gives_probabilities(graph):
            raise ValueError(
                f"the model ends in a sigmoid or softmax, and {objective.activation!r} would be "
                "applied to it again; return logits, or pass activation='identity' and a loss of "
                "probabilities"
            )
        rows = min(len(leaves[0]), 3) if self.forward.may_mix else 1
        if isinstance(self.forward.model, Adapter) and self.forward.checked.rows < min(rows, 2):
            self._check_logits(runner, x)
        # A batch has shown that examples do not mix, and a large model is slow to compile again.
        if rows > 1 and not (runner.is_large and self.forward.checked.rows > 1):
            runner = dataclasses.replace(runner, batch=trace(self.forward, self.variables, x, rows))
        return BoundModel(runner, leaves, objective)

    def check_labels(self, x: PyTree, y: ArrayLike) -> None:
        """Hugging Face shifts a language model's labels inside its own loss, which is not used."""
        if not getattr(self.forward.model, "predicts_next", False) or is_traced(y):
            return
        y = np.asarray(as_array("y", y))
        for leaf in jax.tree.leaves(check_examples(x)):
            alike = not is_traced(leaf) and leaf.shape == y.shape and leaf.max() > 1
            if alike and ((leaf == y) | (y == IGNORED)).all():
                warnings.warn(
                    "y equals the input tokens, so each position is scored on the token that it "
                    "was given; for the next one, pass ids[:, :-1] as input and ids[:, 1:] as y",
                    RuntimeWarning,
                    stacklevel=5,
                )

    def _check_logits(self, runner: Runner, x: tuple[PyTree, ...]) -> None:
        """Against the framework's own, the first time that there are values to do it with."""
        if any(map(is_traced, jax.tree.leaves((self.variables, x)))):
            return
        with jax.core.eval_context(), full_precision():
            x = jax.tree.map(lambda leaf: leaf[: 2 if self.forward.may_mix else 1], x)
            if (theirs := self.forward.reference(self.variables, x)) is None:
                self.forward.checked.rows = 1
                return
            theirs = np.asarray(theirs, float)
            ours = np.asarray(_outputs(None, runner, jax.tree.leaves(x), {}, ())[0])
        if not np.isfinite(theirs).all():
            return  # the route will name the bad input, and the next call is checked
        error = np.abs(ours.reshape(theirs.shape) - theirs).max()
        if not error <= 1e-3 * np.abs(theirs).max() + 1e-6:
            raise ValueError(
                f"the clean logits differ from the framework's own by {error:.2g}. "
                "The model may use batch statistics, do more than drop units in training mode, or "
                "hold an operation that was translated wrongly"
            )
        self.forward.checked.rows = len(theirs)

    def _without_wrapping(self, x: tuple[PyTree, ...]) -> tuple[PyTree, ...]:
        leaves, structure = jax.tree.flatten(x)
        for index in np.flatnonzero([would_wrap(leaf) for leaf in leaves]):
            graph = trace(self.forward, self.variables, x, 1)
            if not is_quantity(graph, graph.inputs[index]):
                raise ValueError(
                    "x holds integers that need 64 bits, and the model computes with them as "
                    "integers; make the call inside `with jax.enable_x64(True):`"
                )
            leaves[index] = leaves[index].astype(np.float32)
        return jax.tree.unflatten(structure, leaves)


def from_flax(
    model: Callable[..., PyTree],
    variables: PyTree = None,
    *,
    loss: LossLike,
    activation: ActivationLike | None = None,
    loss_takes: str | None = None,
    output: Callable[[PyTree], Array] | None = None,
    **options: object,
) -> DropoutNet:
    """Makes a model measurable, with its dropout on and its batch norm frozen. It is not changed.

    An example's loss is the sum over its positions, such as tokens, unless it has `weights`.

    Args:
        model: A Linen module, an NNX module, or a ``function(variables, x, key)`` that draws its
            dropout from the key. It must return logits, (n, ..., k).
        variables: For a Linen module or a function. Without them, a function takes only x and the
            key.
        loss: "cross_entropy", "squared", "poisson", or a function, as for a `Head`.
        activation: Applied to the logits. By default it is softmax (sigmoid for one output),
            identity or exp, as the loss suggests.
        loss_takes: As for a `Head`.
        output: A function that picks the logits, if the model returns more.
        **options: Keyword arguments for the model, or ``method=``. A switch with a usual name, such
            as `train` or `deterministic`, is set to training mode for you.

    Returns:
        A `DropoutNet`, which is a pytree of the weights as they are now.

    Example:
        >>> import flax.linen as nn, jax, jax.numpy as jnp
        >>> from dropreg import from_flax
        >>> dropout = nn.Dropout(0.2, deterministic=True)
        >>> model = nn.Sequential([nn.Dense(8), nn.relu, dropout, nn.Dense(3)])
        >>> x = jnp.ones((5, 4))
        >>> from_flax(model, model.init(jax.random.key(0), x), loss="cross_entropy").sites(x)
        {'layers_2': DropoutSite(keep=0.8, shape=(8,))}
    """
    Objective.of(activation, loss, 2, loss_takes)  # checks the names
    forward, variables = split_model(model, variables, output, options)
    return DropoutNet(variables, forward, activation, loss, loss_takes)


def check_examples(x: PyTree) -> tuple[PyTree, ...]:
    """The model's positional arguments: arrays, or dicts of them, with a row for each example."""
    # A named tuple, such as a graph, is one argument. A tokenizer's mapping is not a dict.
    arguments = x if type(x) is tuple else (x,)
    arguments = tuple(
        dict(each) if isinstance(each, Mapping) and jax.tree_util.all_leaves([each]) else each
        for each in arguments
    )
    arguments = jax.tree.map(
        partial(as_array, "x"), arguments, is_leaf=lambda node: isinstance(node, list)
    )
    shapes = [leaf.shape for leaf in jax.tree.leaves(arguments)]
    if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
        raise ValueError(
            f"x must have a row for each example, and at least one; got shapes {shapes}"
        )
    return arguments


@partial(jax.jit, static_argnums=0)
def _outputs(
    objective: Objective | None,
    runner: Runner,
    x: list[Array],
    masks: dict[int, Array],
    laws: tuple[Law, ...],
) -> tuple[Array, Array]:
    def block(x: list[Array], rows: Array) -> Array:
        loaded, z = runner.load(x)
        if masks:
            noises = runner.split(given_noises(runner.sites, laws, masks, rows))
            under = runner.under([law.variance for law in laws])
            z = under.change(loaded, jnp.zeros_like(z), noises)[..., 0]
        return jnp.moveaxis(objective.phi.value(z) if objective else z, 1, -1)

    rows, mixes = len(x[0]), runner.mixes_examples(x)
    values = map_rows(block, x, jnp.arange(rows), size=block_entries() // runner.width)
    shape = runner.graph.types[runner.graph.output].shape[1:]
    return poison(values.reshape(rows, *shape), ~mixes), mixes
