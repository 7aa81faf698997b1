"""What the runs on one scaling of the data share, and what each of them leaves."""

import dataclasses
import threading
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from jax.sharding import Mesh

from dropreg.core.aliases import PyTree
from dropreg.training.cohorts import Run, initial_variables
from dropreg.training.columns import Columns
from dropreg.training.feeding import Feed
from dropreg.training.fitted import Fitted, forward_in_blocks
from dropreg.training.history import Log
from dropreg.training.response import Response
from dropreg.training.scaling import ColumnSummary, Scaling, Standardize, find_origin, float_type
from dropreg.training.spaces import Direct, RowSpace, Space, choose_path


class Workspace:
    """The data under one scaling, with what runs share: each path's space, and starting weights."""

    def __init__(
        self,
        x: np.ndarray,
        y: np.ndarray | None,
        standardize: Standardize | None,
        rows: np.ndarray,
        mesh: Mesh | None = None,
        columns: Columns | None = None,
        response: Response | None = None,
        sibling: "Workspace | None" = None,
    ) -> None:
        """A `sibling` has the same rows under another power, and lends its summary."""
        self.x, self.mesh, self.columns = x, mesh, columns or Columns()
        self.y, self.target_scale = (response or Response()).fit(y, rows)
        # An integer code for missing values would not survive the subtraction.
        centres = standardize is not None and not isinstance(standardize.code, int)
        self.origin = find_origin(x, rows) if centres else None
        if self.origin is not None:
            self.x = (x - self.origin).astype(float_type(x))
        self._standardize, self._rows = standardize, rows
        self._cache: dict[Hashable, Any] = {}
        self._lock = threading.RLock()
        self._sibling = sibling
        self._summary: ColumnSummary | None = None

    def _once[Result](self, name: Hashable, build: Callable[[], Result]) -> Result:
        with self._lock:
            if name not in self._cache:
                self._cache[name] = build()
            return self._cache[name]

    def release(self) -> None:
        self._cache.clear()

    def summary(self, standardize: Standardize) -> ColumnSummary:
        with self._lock:
            self._summary = self._summary or standardize.summarise(self.x, self._rows)
        return self._summary

    @property
    def scaling(self) -> Scaling | None:
        if (standardize := self._standardize) is None:
            return None
        source = self._sibling or self
        return self._once("scaling", lambda: standardize.scaling(source.summary(standardize)))

    def space(self, path: str) -> Space:
        kind = RowSpace if path == "row_space" else Direct
        return self._once(path, lambda: kind(self.x, self.scaling))

    def feed(self, path: str) -> Feed:
        space = self.space(path)
        return self._once(
            ("feed", path), lambda: Feed(space.inputs, self.y, space.scaling, self.mesh)
        )

    def start(self, run: Run, path: str) -> tuple[PyTree, PyTree]:
        """A run's initial variables: full-size, and in the space's coordinates."""

        def build() -> tuple[PyTree, PyTree]:
            variables = initial_variables(run, self.x.shape[1], float_type(self.x))
            return variables, self.space(path).enter(run.setting.model, variables)

        if path == "direct":  # cheap to make again, and large to hold
            return build()
        return self._once((run.setting.model, run.seed, id(run.setting.init)), build)


@dataclasses.dataclass(frozen=True)
class Outcome:
    """A run's variables, still in the coordinates that it trained in.

    The solver also leaves the logits of all rows, which it has at little cost.
    """

    run: Run
    workspace: Workspace
    path: str
    variables: PyTree
    log: Log
    all_logits: np.ndarray | None = None

    def logits(self, rows: np.ndarray) -> np.ndarray:
        if self.all_logits is not None:
            return self.workspace.target_scale.restore(self.all_logits[rows])
        space = self.workspace.space(self.path)
        inputs = space.inputs[rows]
        logits = forward_in_blocks(
            self.run.setting.model, "logits", self.variables, space.scaling, inputs
        )
        return self.workspace.target_scale.restore(np.asarray(logits))

    def fitted(self) -> Fitted:
        setting, workspace, variables = self.run.setting, self.workspace, self.variables
        space = workspace.space(self.path)
        if isinstance(space, RowSpace):
            variables = space.leave(setting.model, variables, *workspace.start(self.run, self.path))
        return Fitted(
            setting.model,
            workspace.target_scale.fold_into(variables),
            workspace.scaling,
            setting.regularizer,
            setting.summary(),
            self.log.history(),
            *choose_path(setting, *workspace.x.shape),
            self.log.diverged_at,
            self.log.best_epoch,
            workspace.columns,
            workspace.origin,
        )
