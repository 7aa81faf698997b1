"""Equinox modules, which take one example at a time. This file is imported only for them."""

from collections.abc import Callable

import equinox as eqx
import jax
from jax import Array
from jax.tree_util import KeyPath

from dropreg.core.aliases import PyTree
from dropreg.models.foreign import NO_RATE, Adapter, Mode
from dropreg.models.marks import site_scope


class _NamedDropout(eqx.nn.Dropout):
    name: str = eqx.field(static=True)

    def __init__(self, p: float, inference: bool, name: str) -> None:
        super().__init__(p, inference)
        self.name = name

    def __call__(self, *args: object, **kwargs: object) -> Array:
        with site_scope(self.name):
            return super().__call__(*args, **kwargs)


def _has_modes(node: object) -> bool:
    return isinstance(node, eqx.nn.Dropout | eqx.nn.BatchNorm | eqx.nn.SpectralNorm)


class EquinoxModel(Adapter):
    """A model with a `state`, as for batch norm, is called as `model(x, state, key=key)`."""

    def __init__(
        self,
        model: eqx.Module,
        state: eqx.nn.State | None,
        select: Callable[[PyTree], Array] | None,
    ) -> None:
        self._select = select or (lambda output: output)
        self._stateful = state is not None
        self._arrays, self._rest = eqx.partition(
            (model, state) if self._stateful else model, eqx.is_array
        )

    def arrays(self) -> PyTree:
        arrays, self._arrays = self._arrays, None
        return arrays

    def trainable(self, variables: PyTree) -> list[bool]:
        model, *state = variables if self._stateful else [variables]
        return [True] * len(jax.tree.leaves(model)) + [False] * len(jax.tree.leaves(state))

    def _run(
        self,
        prepare: Callable[[eqx.Module], eqx.Module],
        variables: PyTree,
        inputs: tuple[PyTree, ...],
        key: Array,
        options: dict[str, object],
    ) -> Array:
        whole = eqx.combine(variables, self._rest)
        model, *state = whole if self._stateful else [whole]
        output = prepare(model)(*jax.tree.map(lambda x: x[0], inputs), *state, key=key, **options)
        return jax.tree.map(lambda z: z[None], self._select(output[0] if state else output))

    def apply(
        self,
        mode: Mode,
        variables: PyTree,
        inputs: tuple[PyTree, ...],
        key: Array,
        options: dict[str, object],
    ) -> Array:
        def switch(path: KeyPath, node: eqx.Module) -> object:
            if isinstance(node, eqx.nn.Dropout):
                name = jax.tree_util.keystr(path, simple=True, separator=".")
                return _NamedDropout(
                    node.p if eqx.is_array(node.p) else node.p or NO_RATE, node.inference, name
                )
            return eqx.nn.inference_mode(node) if _has_modes(node) else node

        def prepare(model: eqx.Module) -> eqx.Module:
            model = eqx.nn.inference_mode(model, False) if mode.forced else model
            return jax.tree.map_with_path(switch, model, is_leaf=_has_modes)

        return self._run(prepare, variables, inputs, key, options)

    def reference(
        self, variables: PyTree, inputs: tuple[PyTree, ...], options: dict[str, object]
    ) -> Array | None:
        def under(key: Array) -> Array:
            return self._run(eqx.nn.inference_mode, variables, inputs, key, options)

        try:
            return jax.vmap(under, out_axes=None)(jax.random.split(jax.random.key(0), 1))
        except ValueError:  # it depends on the key, as dropout by hand may have no switch
            return None
