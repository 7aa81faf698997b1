"""Sorting runs into cohorts that train side by side in one compiled program."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cache, cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.tree_util import KeyPath
from jax.typing import DTypeLike

from dropreg.core.aliases import PyTree
from dropreg.core.blocks import ceil_div, even_split
from dropreg.core.devices import block_entries, device_memory
from dropreg.networks.network import OUTPUT, Network
from dropreg.networks.regularizer import OFF
from dropreg.training.scaling import Standardize
from dropreg.training.setting import Setting
from dropreg.training.spaces import choose_path
from dropreg.training.step import Recipe

# Copies of the weights that a run may need: gradients, moments, best weights, temporaries.
_COPIES = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """A way from raw inputs to a model: one setting, under one key and one scaling.

    With `relative_l1`, the solver takes L1 as a share of the weakest that makes every weight 0.
    """

    setting: Setting
    key: Array
    standardize: Standardize | None = None
    relative_l1: bool = False

    @cached_property
    def seed(self) -> tuple[int, ...]:
        return tuple(np.asarray(jax.random.key_data(self.key)).tolist())


@dataclasses.dataclass(frozen=True)
class Cohort:
    """Runs with their stacked numbers. The last run is repeated to fill `size` places."""

    runs: list[Run]
    recipes: Recipe
    size: int
    one_key: bool
    path: str

    @property
    def places(self) -> list[Run]:
        return self.runs + self.runs[-1:] * (self.size - len(self.runs))

    @property
    def drivers(self) -> list[Run]:
        """The runs whose keys set the masks and the order of rows."""
        return self.places[:1] if self.one_key else self.places


@cache
def _shapes(model: Network, features: int) -> list[tuple[int, ...]]:
    variables = jax.eval_shape(lambda: model.init(jax.random.key(0), jnp.zeros((1, features))))
    return [leaf.shape for leaf in jax.tree.leaves(variables)]


def _capacity(setting: Setting, features: int, one_key: bool) -> int:
    """How many runs of this shape to train at once."""
    shapes = _shapes(setting.model, features)
    units = sum(shape[1] for shape in shapes if len(shape) == 2) + (0 if one_key else features)
    entries = sum(map(np.prod, shapes)) + setting.batch_size * units
    # On a CPU, runs gain from each other only while they fit in its cache together.
    memory = device_memory()
    return max(int((memory // (2 * 4 * _COPIES) if memory else block_entries()) // entries), 1)


def make_cohorts(
    runs: Sequence[Run], rows: int, features: int, mesh: Mesh | None = None
) -> list[Cohort]:
    recipes = {run: Recipe.of(run.setting) for run in runs}
    groups: dict[tuple, list[Run]] = {}
    for run in runs:
        setting = run.setting
        structure = jax.tree.structure(dataclasses.replace(recipes[run], numbers={}))
        schedule = setting.batch_size, setting.patience is None, setting.epochs, setting.shuffle
        # On wide data, runs with L1 are solved on a few columns.
        program = (
            structure,
            setting.solves and features > rows and ("l1", OUTPUT) in setting.numbers(),
        )
        groups.setdefault((choose_path(setting, rows, features)[0], program, schedule), []).append(
            run
        )

    cohorts, devices = [], mesh.size if mesh else 1
    for (path, *_), group in groups.items():
        one_key = len({run.seed for run in group}) == 1
        width = rows + 1 if path == "row_space" else features
        _, size = even_split(len(group), devices * _capacity(group[0].setting, width, one_key))
        size = ceil_div(size, devices) * devices if size > 1 else 1
        places = {place for run in group for place in recipes[run].numbers}
        for first in range(0, len(group), size):
            members = group[first : first + size]
            filled = [
                recipes[run].numbers for run in members + members[-1:] * (size - len(members))
            ]
            numbers = {
                place: np.array([each.get(place, OFF.get(place[0], 0.0)) for each in filled], float)
                for place in places
            }
            stacked = dataclasses.replace(recipes[group[0]], numbers=jax.device_put(numbers))
            cohorts.append(Cohort(members, stacked, size, one_key, path))
    return cohorts


@partial(jax.jit, static_argnums=(0, 2, 3))
def _random_variables(model: Network, key: Array, features: int, dtype: DTypeLike) -> PyTree:
    return model.init(jax.random.fold_in(key, 0), jnp.zeros((1, features), dtype))


def initial_variables(run: Run, features: int, dtype: DTypeLike) -> PyTree:
    """Random variables, with layers of the same name copied from `setting.init`."""
    if run.setting.solves:
        kernel = np.zeros((features, run.setting.model.outputs), dtype)
        return {"params": {OUTPUT: {"kernel": kernel, "bias": kernel[0]}}}
    variables = _random_variables(run.setting.model, run.key, features, dtype)
    if run.setting.init is None:
        return variables
    source = getattr(run.setting.init, "variables", run.setting.init)
    if not isinstance(source, Mapping) or not set(source.get("params", ())) & set(
        variables["params"]
    ):
        raise ValueError(
            f"init must be a fitted model or Flax variables with some of the layers "
            f"{', '.join(variables['params'])}"
        )

    def copy(path: KeyPath, fresh: Array) -> Array:
        collection, layer, name = (entry.key for entry in path)
        given = source.get(collection, {}).get(layer, {}).get(name, fresh)
        if np.shape(given) != fresh.shape:
            raise ValueError(
                f"init has shape {np.shape(given)} for {layer}/{name}, not {fresh.shape}"
            )
        return jnp.asarray(given, fresh.dtype)

    return jax.tree_util.tree_map_with_path(copy, variables)
