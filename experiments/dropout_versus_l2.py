"""Trains a logistic head under dropout, the matching plain L2, and the data-weighted L2.

Soumare et al. derive that these are related, and do not compare them. Dropout is its exact expected
loss. Both L2 strengths follow the current weights, and are held fixed within a step.
"""

from functools import partial

import common
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn import impute, model_selection, pipeline, preprocessing

import dropreg
from dropreg import penalty

METHODS = "dropout", "plain L2", "data-weighted L2"
CHECKPOINTS = 20


def regulariser(
    method: str, head: dropreg.Head, x: jax.Array, y: jax.Array, keep: float
) -> jax.Array:
    if method == "dropout":
        return penalty.exact(head, x, y, keep=keep)
    # One strength for each input: v/2 times its second moment, weighted by the loss's curvature.
    p = jax.lax.stop_gradient(head(x))
    strengths = (1 - keep) / keep / 2 * (x**2 * p * (1 - p)).mean(0)[:, None]
    return ((strengths.mean() if method == "plain L2" else strengths) * head.kernel**2).sum()


@partial(jax.jit, static_argnames=("method", "steps"))
def train(method: str, x: jax.Array, y: jax.Array, keep: float, steps: int) -> dropreg.Head:
    """Full-batch descent with momentum from zero; the heads at evenly spaced steps."""
    head = dropreg.Head(jnp.zeros((x.shape[1], 1)), jnp.zeros(1), "sigmoid", "cross_entropy")
    optimizer = optax.sgd(4 / x.shape[1], momentum=0.9)
    gradient = jax.grad(lambda head: head.clean_loss(x, y) + regulariser(method, head, x, y, keep))

    def step(state: tuple, _: None) -> tuple:
        updates, moments = optimizer.update(gradient(state[0]), state[1])
        return (optax.apply_updates(state[0], updates), moments), None

    def stretch(state: tuple, _: None) -> tuple:
        state, _ = jax.lax.scan(step, state, length=max(steps // CHECKPOINTS, 1))
        return state, state[0]

    return jax.lax.scan(stretch, (head, optimizer.init(head)), length=CHECKPOINTS)[1]


@jax.jit
def measure(
    heads: dropreg.Head, reference: jax.Array, train: tuple, test: tuple, keep: float
) -> dict:
    def one(pair: tuple) -> dict:
        head, kernel = pair
        gap, norm = dropreg.l2_gap(head, *train, keep=keep), jnp.linalg.norm(head.kernel)
        return {
            "held-out accuracy": jnp.mean((head(test[0])[:, 0] > 0.5) == test[1]),
            "held-out loss": head.clean_loss(*test),
            "weight norm": norm,
            "cosine with dropout's weights": jnp.vdot(head.kernel, kernel)
            / norm
            / jnp.linalg.norm(kernel),
            "anisotropy / penalty": gap.anisotropy / gap.penalty,
            "nonlinearity / penalty": gap.nonlinearity / gap.penalty,
        }

    return jax.lax.map(one, (heads, reference))


def draw(records: dict[str, list[dict]], steps: int, title: str, path: str) -> None:
    figure, axes = plt.subplots(2, 3, figsize=(11, 5.5), layout="constrained", sharex=True)
    grid = np.arange(1, CHECKPOINTS + 1) * max(steps // CHECKPOINTS, 1)
    for axis, name in zip(axes.flat, records["dropout"][0], strict=True):
        for (method, folds), style in zip(records.items(), ("-", "--", ":"), strict=True):
            axis.plot(grid, np.mean([fold[name] for fold in folds], 0), style, label=method)
        axis.set(xlabel="step", title=name)
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle(title)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = common.parser(__doc__, epochs=200)
    parser.add_argument("file", help="a table of two classes")
    parser.add_argument("--keep", type=float, default=0.5)
    parser.add_argument("--figure", help="a file for the curves")
    options = parser.parse_args()
    data = dropreg.read(options.file, options.target, labels=options.labels)
    records: dict[str, list[dict]] = {method: [] for method in METHODS}
    splitter = model_selection.StratifiedKFold(
        options.folds, shuffle=True, random_state=options.seed
    )
    fold = np.empty(len(data.y), int)
    splits = list(splitter.split(data.x, data.y))
    for index, (rows, held_out) in enumerate(splits):
        fold[held_out] = index
        imputer = impute.SimpleImputer(missing_values=data.missing, keep_empty_features=True)
        scaler = pipeline.make_pipeline(imputer, preprocessing.StandardScaler()).fit(data.x[rows])
        parts = [(scaler.transform(data.x[each]), data.y[each]) for each in (rows, held_out)]
        heads = {
            method: train(method, *parts[0], options.keep, options.epochs) for method in METHODS
        }
        for method in METHODS:
            records[method].append(
                measure(heads[method], heads["dropout"].kernel, *parts, options.keep)
            )

    names = list(records["dropout"][0])
    rows = [
        [name]
        + [common.spread((each[name][-1] for each in records[method]), 1) for method in METHODS]
        for name in names
    ]
    title = f"{data.source}, {len(data.x)} × {data.x.shape[1]:,}, keep {options.keep}"
    common.print_table(title, ["", *METHODS], rows)
    print(
        f"\nAfter {options.epochs} full-batch steps; mean ± deviation over {options.folds} folds."
    )
    print(f"scikit-learn's logistic regression has an accuracy of {common.baseline(data, fold)}%.")
    if options.figure:
        draw(records, options.epochs, title, options.figure)


if __name__ == "__main__":
    main()
