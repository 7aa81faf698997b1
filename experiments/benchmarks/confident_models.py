"""Models that are trained until they are confident, and that sampling therefore finds hard."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from sklearn import datasets
from sklearn.preprocessing import scale
from trained_heads import hidden_features, train_head
from trained_networks import ConvNet, Transformer, train

import dropreg


class Confident(NamedTuple):
    """`exact` says whether the truth is enumerated or integrated, and not sampled."""

    name: str
    model: Any
    x: np.ndarray
    y: np.ndarray
    exact: bool


def _table(name: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    order = np.random.default_rng(seed).permutation(len(y))
    return (x / 16 if name == "digits" else scale(x)).astype("f")[order], y[order]


def _counts(seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(300, 30)).astype("f")
    return x, rng.poisson(np.exp(x @ rng.normal(size=(30, 1)) / 2.5)).astype("f")


def confident_models(seed: int) -> Iterator[Confident]:
    """Each is measured on rows that it was trained on, where it is most confident."""
    key = jax.random.key(seed)
    wine, cancer, digits = (_table(name, seed) for name in ("wine", "breast_cancer", "digits"))
    counts = _counts(seed)

    def mlp(
        data: Any,
        *shape: Any,
        keep: float = 0.95,
        epochs: int = 200,
        rate: float = 0.01,
        **fields: Any,
    ) -> Any:
        options = {"optimizer": "adam", "learning_rate": rate, "epochs": epochs}
        regularizer = dropreg.Regularizer(keep=keep)
        return dropreg.fit(
            key, dropreg.MLP(*shape, **fields), *data, regularizer=regularizer, **options
        )

    def head(x: np.ndarray, y: np.ndarray, activation: str) -> tuple[Any, ...]:
        return jax.device_get(train_head(x, y, activation, "cross_entropy")[1:])

    yield Confident("softmax head, wine", *head(*wine, "softmax"), True)
    narrow = hidden_features(*digits, 16)[:600]
    yield Confident("softmax head, digits", *head(narrow, digits[1][:600], "softmax"), True)
    yield Confident("sigmoid head, cancer", *head(*cancer, "sigmoid"), True)
    yield Confident("Poisson head", mlp(counts, (), 1, keep=1, loss="poisson"), *counts, True)
    yield Confident("MLP 10-10, wine", mlp(wine, (10, 10), 3), *wine, True)
    yield Confident("sigmoid MLP 10-8, cancer", mlp(cancer, (10, 8), 1, epochs=60), *cancer, True)
    poisson = mlp(counts, (10, 8), 1, rate=0.003, loss="poisson")
    yield Confident("Poisson MLP 10-8", poisson, *counts, True)
    x, y = digits
    wide = mlp(digits, (64, 64), 10, keep=0.9, epochs=60, rate=0.003)
    yield Confident("MLP 64-64, digits", wide, x[:200], y[:200], False)
    for name, model in ("convolutional", ConvNet()), ("transformer", Transformer()):
        variables = train(model, jax.device_put(x[:600]), jax.device_put(y[:600]), True)
        net = dropreg.from_flax(model, variables, loss="cross_entropy")
        yield Confident(name, net, x[:100], y[:100], False)
