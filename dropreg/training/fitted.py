"""A trained model: predicting with it, measuring it, saving it."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array
from jax.typing import ArrayLike

from dropreg.core.aliases import PathLike, PyTree
from dropreg.core.checks import check_inputs, check_name, is_traced
from dropreg.core.numerics import full_precision
from dropreg.models.head import Head
from dropreg.models.net import DropoutNet
from dropreg.models.sites import KeepLike, for_all, select_sites
from dropreg.networks.models import MODELS
from dropreg.networks.network import INPUT, OUTPUT, Network, Outputs, Wiring, layers_of
from dropreg.networks.regularizer import Regularizer
from dropreg.training import storage
from dropreg.training.columns import Columns
from dropreg.training.history import usable
from dropreg.training.marginal import as_net
from dropreg.training.scaling import Scaling, check_values, float_type, scale, slices
from dropreg.training.setting import SOLVE

_PLAIN_FIELDS = "options", "path", "path_reason", "diverged_at", "best_epoch"


@partial(jax.jit, static_argnums=(0, 1))
def _forward(
    model: Network, field: str, variables: PyTree, scaling: Scaling | None, x: Array
) -> Array:
    x = scale(x, scaling, jax.tree.leaves(variables["params"])[0].dtype)
    with full_precision():
        outputs = model.apply(variables, x, Wiring(None), method="forward")
    assert isinstance(outputs, Outputs)
    return getattr(outputs, field)


def forward_in_blocks(
    model: Network, field: str, variables: PyTree, scaling: Scaling | None, x: Array | np.ndarray
) -> Array:
    """One field of the model's `Outputs` without dropout, a block of rows at a time."""
    variables = jax.device_put(variables)
    blocks = slices(len(x), max(x.shape[1], 1024))
    parts = [_forward(model, field, variables, scaling, x[rows]) for rows in blocks]
    return jnp.concatenate(parts) if len(parts) > 1 else parts[0]


def class_indices(model: Network, logits: Array | np.ndarray) -> Array | np.ndarray:
    if model.objective.activation == "softmax":
        return logits.argmax(-1)
    labels = (logits > 0).astype(np.int32)
    return labels[..., 0] if logits.shape[-1] == 1 else labels


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fitted:
    """The result of `fit`. The penalty and gap functions measure it as a whole network.

    Attributes:
        model: The Flax module.
        variables: Its full-size variables. They expect inputs after `scaling`.
        scaling: The centring and scaling fitted to the training rows, or None.
        regularizer: The regularisers that were asked for.
        options: The optimiser, learning rate and the like.
        history: By name, one value for each epoch.
        path: "row_space" or "direct".
        path_reason: Why.
        diverged_at: The epoch in which training blew up, or None. Epochs count from 1.
        best_epoch: Under early stopping, the epoch whose variables these are.
        columns: The names in `x` and `y`, if they were data frames. Later frames must have them.
        origin: What is subtracted from inputs before `scaling`, in float64, or None.
    """

    model: Network
    variables: dict[str, PyTree]
    scaling: Scaling | None
    regularizer: Regularizer
    options: dict[str, Any]
    history: dict[str, np.ndarray]
    path: str
    path_reason: str
    diverged_at: int | None = None
    best_epoch: int | None = None
    columns: Columns = dataclasses.field(default_factory=Columns)
    origin: np.ndarray | None = None

    def __repr__(self) -> str:
        losses = self.history["loss"]
        end = (
            f"diverged in epoch {self.diverged_at}"
            if self.diverged_at
            else f"loss {losses[-1]:.4g}"
        )
        unit = "solver steps" if self.options.get("optimizer") == SOLVE else "epochs"
        return (
            f"<Fitted {type(self.model).__name__}: {len(losses)} {unit}, {end}, {self.path} path>"
        )

    @property
    def num_features(self) -> int:
        return len(self.variables["params"][layers_of(self.model)[0].name]["kernel"])

    @property
    def keep(self) -> dict[str, float]:
        """The dropout that it was trained with, by hidden layer or "input"."""
        strengths = self.regularizer.strengths(self.model).items()
        return {layer: value for (field, layer), value in strengths if field == "keep"}

    def _check(self, x: ArrayLike) -> Array | np.ndarray:
        if not usable(self.diverged_at, self.best_epoch):
            raise ValueError(f"this model's training diverged in epoch {self.diverged_at}")
        self.columns.check(x)
        x = check_inputs(x, self.num_features)
        check_values("x", x, self.scaling.missing if self.scaling else None)
        if self.origin is None:
            return x
        dtype = float_type(x)
        if is_traced(x):
            return x.astype(dtype) - self.origin.astype(dtype)[None]
        return (np.asarray(x) - self.origin).astype(dtype)

    def _forward(self, field: str, x: ArrayLike) -> Array:
        return forward_in_blocks(self.model, field, self.variables, self.scaling, self._check(x))

    def logits(self, x: ArrayLike) -> Array:
        """The last layer's pre-activations, (n, k)."""
        return self._forward("logits", x)

    def host_logits(self, x: ArrayLike) -> np.ndarray:
        """Likewise in NumPy's float64, in which a large bias costs no digits."""
        kernel, bias = (self.variables["params"][OUTPUT][name] for name in ("kernel", "bias"))
        if bias.dtype == kernel.dtype:
            return np.asarray(self.logits(x), float)
        return np.asarray(self._forward("features", x), float) @ kernel + bias

    def outputs(self, x: ArrayLike) -> Array:
        """The last layer's activations, (n, k): probabilities, or regression values."""
        return self.model.objective.phi.value(self.logits(x))

    def predict(self, x: ArrayLike) -> Array:
        """Class indices, or regression values. A model with one output gives (n,)."""
        if self.model.objective.classifies:
            return class_indices(self.model, self.logits(x))
        outputs = self.outputs(x)
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def last_layer(self, x: ArrayLike) -> tuple[Head, Array]:
        """The output layer as a `Head`, and its inputs on `x` without dropout."""
        self._check_supervised()
        layer, objective = self.variables["params"][OUTPUT], self.model.objective
        head = Head(layer["kernel"], layer["bias"], objective.activation, objective.loss)
        return head, self._forward("features", x)

    def coefficients(self) -> tuple[np.ndarray, np.ndarray]:
        """A linear model's weights, (d, k), and bias, (k,), on inputs in their own units."""
        if len(layers_of(self.model)) > 1:
            raise ValueError(
                f"only a linear model has coefficients, not {type(self.model).__name__}"
            )
        layer = self.variables["params"][OUTPUT]
        kernel, bias = (np.asarray(layer[name], float) for name in ("kernel", "bias"))
        if self.scaling is None:
            return kernel, bias
        kernel = kernel * np.asarray(self.scaling.factor)[:, None]
        centre = np.asarray(self.scaling.offset, float) + (
            0 if self.origin is None else self.origin
        )
        return kernel, bias - centre @ kernel

    def clean_loss(self, x: ArrayLike, y: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
        """The mean loss without dropout or regularisers."""
        self.columns.check(None, y)
        head, features = self.last_layer(x)
        return head.clean_loss(features, y, weights=weights)

    def _check_supervised(self) -> None:
        if self.model.unsupervised:
            raise ValueError("an Autoencoder has no output layer with targets to measure")

    def under_dropout(
        self, x: ArrayLike, y: ArrayLike | None, keep: KeepLike
    ) -> tuple[DropoutNet, Array | np.ndarray, ArrayLike | None, KeepLike]:
        """The arguments of a penalty function, for this model as a network."""
        self._check_supervised()
        hidden = [layer.name for layer in layers_of(self.model) if layer.hidden]
        keeps = dict[str, ArrayLike](self.keep)
        if isinstance(keep, Mapping):
            keeps |= select_sites(keep, [INPUT, *hidden])
        elif keep is not None:
            keeps = for_all(list(dict.fromkeys([*keeps, *(hidden or [INPUT])])), keep)
        if not keeps:
            raise ValueError("the model has no dropout: it was trained without any; pass keep=")
        self.columns.check(None, y)
        net, x = as_net(self.model, self.variables, self.scaling, keeps), self._check(x)
        # A decoder's layers do not act on the output.
        acting = net.sites(x)
        return net, x, y, {name: value for name, value in keeps.items() if name in acting}

    def save(self, path: PathLike) -> None:
        """Writes one file, atomically, that `dropreg.load` opens."""
        storage.write(path, "model", *self.pack())

    def pack(self) -> tuple[dict[str, object], dict[str, np.ndarray]]:
        name = type(self.model).__name__
        if MODELS.get(name) is not type(self.model):
            raise TypeError(f"only dropreg's own models can be saved, not {name}")
        fields = [field.name for field in dataclasses.fields(self.model)]
        header = {field: getattr(self, field) for field in _PLAIN_FIELDS} | {
            "model": name,
            "architecture": {
                f: getattr(self.model, f) for f in fields if f not in ("parent", "name")
            },
            "regularizer": self.regularizer.given(),
            "missing": self.scaling.missing if self.scaling else None,
            "columns": self.columns,
        }
        tree: dict[str, PyTree] = {"variables": self.variables}
        if self.scaling:
            parts = {
                name: getattr(self.scaling, name) for name in ("offset", "factor", "fence", "usual")
            }
            tree["scaling"] = {name: part for name, part in parts.items() if part is not None}
        if self.origin is not None:
            tree["origin"] = self.origin
        history = {f"history/{name}": values for name, values in self.history.items()}
        return header, flatten_dict(tree, sep="/") | history

    @staticmethod
    def unpack(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> "Fitted":
        tree = unflatten_dict(arrays, sep="/")
        check_name("model", header["model"], MODELS)
        if header["architecture"].get("depth", 0) > len(arrays):
            raise KeyError("it has fewer layers than it says")
        return Fitted(
            MODELS[header["model"]](**header["architecture"]),
            tree["variables"],
            Scaling(**tree["scaling"], missing=header["missing"]) if "scaling" in tree else None,
            Regularizer(**header["regularizer"]),
            origin=tree.get("origin"),
            history=flatten_dict(tree["history"], sep="/"),
            columns=Columns(*(names and tuple(names) for names in header.get("columns", ()))),
            **{field: header[field] for field in _PLAIN_FIELDS},
        )


def load(path: PathLike) -> Fitted:
    """Opens a saved model, from this version or an earlier one. No code in the file is run.

    Args:
        path: A file from `Fitted.save`, or the model.npz of a study.

    Returns:
        The `Fitted` model.

    Raises:
        ValueError: If the file is damaged or holds something else.

    Example:
        >>> import dropreg, jax, numpy as np, tempfile
        >>> from dropreg import load
        >>> x, model = np.array([[0.0], [1.0]]), dropreg.LinearRegression()
        >>> fitted = dropreg.fit(jax.random.key(0), model, x, 3 * x, optimizer="solve")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     fitted.save(f"{folder}/model.npz")
        ...     round(load(f"{folder}/model.npz").predict([[2.0]]).item(), 2)
        6.0
    """
    with storage.reading(path, "model") as content:
        return Fitted.unpack(*content)
