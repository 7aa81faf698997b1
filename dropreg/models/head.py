"""The layer that dropout acts on."""

import dataclasses

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dropreg.core.activations import ActivationLike, get_activation
from dropreg.core.checks import as_real_array, check_inputs
from dropreg.core.losses import LossLike
from dropreg.core.objective import Objective
from dropreg.models.linear import Linear
from dropreg.models.masked import BoundModel


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Head:
    """A dense layer, its activation and its loss, with dropout on its input. A pytree.

    Attributes:
        kernel: Weights, (d, k).
        bias: (k,), a scalar, or None.
        activation: "identity", "sigmoid", "tanh", "relu", "softmax", "exp", or a function from
            one example's (k,) pre-activation to its (k,) output.
        loss: "squared" (summed over outputs, no ½), "cross_entropy" (with sigmoid or softmax),
            "poisson" (with exp), or a function of one example's (k,) output and its target.
        loss_takes: The form in which such a function takes a class: "indices", as one integer, or
            "one_hot", as a (k,) row. It is needed if `y` holds indices and it runs on both.

    >>> import numpy as np
    >>> from dropreg import Head
    >>> head = Head(np.array([[1.0], [2.0]]), np.array([0.5]))
    >>> head(np.ones((1, 2))).tolist()
    [[3.5]]
    """

    kernel: ArrayLike
    bias: ArrayLike | None = None
    activation: ActivationLike = dataclasses.field(default="identity", metadata={"static": True})
    loss: LossLike = dataclasses.field(default="squared", metadata={"static": True})
    loss_takes: str | None = dataclasses.field(default=None, metadata={"static": True})

    def __post_init__(self) -> None:
        # Only the names: JAX rebuilds pytrees around leaves that are not arrays.
        Objective(self.activation, self.loss, self.loss_takes)

    def __call__(self, x: ArrayLike) -> Array:
        """The outputs without dropout, (n, k)."""
        return get_activation(self.activation).value(self.logits(x))

    def logits(self, x: ArrayLike) -> Array:
        """The pre-activations without dropout, (n, k)."""
        model, x, _ = self.bind(x)
        return model.load(x)[1]

    def clean_loss(self, x: ArrayLike, y: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
        """The mean loss without dropout. Add the penalty to get the expected loss with it."""
        return self.bind(x).clean_loss(y, weights)

    def bind(self, x: ArrayLike) -> BoundModel:
        """In float64 if JAX allows it and the inputs or the kernel have it; else in float32."""
        kernel = as_real_array("kernel", self.kernel)
        if kernel.ndim != 2 or kernel.size == 0:
            raise ValueError(f"kernel must have shape (inputs, outputs), got {kernel.shape}")
        outputs = kernel.shape[1]
        bias = as_real_array("bias", np.zeros((), np.float32) if self.bias is None else self.bias)
        if bias.shape not in ((), (outputs,)):
            raise ValueError(f"bias must have shape ({outputs},) to match kernel, got {bias.shape}")
        x = check_inputs(x, len(kernel))
        double = np.float64 in (x.dtype, kernel.dtype)
        dtype = jax.dtypes.canonicalize_dtype(np.float64 if double else np.float32)
        arrays = (each if each.dtype == dtype else each.astype(dtype) for each in (kernel, bias))
        objective = Objective.of(self.activation, self.loss, outputs, self.loss_takes)
        return BoundModel(Linear(*arrays), x, objective)
