"""Gupta et al.'s Tables 1 and 2 and training curves, on the PCOS data."""

import common
import jax
import matplotlib.pyplot as plt
import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import ShuffleSplit

import dropreg

# Published training and validation accuracy in %, then training and validation loss.
MODELS = {
    "basic": (dropreg.BasicNetwork(), ("", "", "", "")),
    "L1": (dropreg.L1Network(), (100, 92.72, 0.1191, 0.2881)),
    "L2": (dropreg.L2Network(), (100, 94.54, 0.1173, 0.259)),
    "concat": (dropreg.Concat(), (100, 92.72, 0.1765, 0.3613)),
    "residual-concat": (dropreg.ResidualConcat(), (99.3, 95.4, 0.0811, 0.2148)),
}


def curves(history: dict[str, np.ndarray]) -> np.ndarray:
    """The four published quantities by epoch. Losses include the penalties, as Keras's do."""
    penalties = history["l1"] + history["l2"]
    accuracies = history["accuracy"], history["validation_accuracy"]
    return np.array(
        [*accuracies, history["loss"] + penalties, history["validation_loss"] + penalties]
    )


def draw(runs: np.ndarray, path: str) -> None:
    figure, axes = plt.subplots(2, 2, figsize=(9, 6), layout="constrained", sharex=True)
    labels = "training accuracy", "validation accuracy", "training loss", "validation loss"
    for axis, label, means in zip(axes.flat, labels, runs.mean(0).swapaxes(0, 1), strict=True):
        axis.plot(np.arange(1, means.shape[1] + 1), means.T, label=list(MODELS))
        axis.set(xlabel="epoch", ylabel=label)
    axes[0, 0].legend(frameon=False)
    figure.suptitle(f"Means over {len(runs)} random splits; losses include the penalties")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = common.parser(__doc__, epochs=50)
    parser.add_argument("file", help="the PCOS workbook, or any table of two classes")
    parser.add_argument("--splits", type=int, default=20, help="random 80/20 splits")
    parser.add_argument("--figure", help="a file for the training curves")
    options = parser.parse_args()
    data = dropreg.read(options.file, options.target or "PCOS (Y/N)", labels=options.labels)
    x, y, scaling = data.x, data.y, common.standardize(data)
    settings = [
        dropreg.Setting(model, optimizer="adam", epochs=options.epochs)
        for model, _ in MODELS.values()
    ]
    key = jax.random.key(options.seed)

    splits = ShuffleSplit(options.splits, test_size=0.2, random_state=options.seed).split(x)
    sweeps = (
        dropreg.sweep(
            own, settings, x[train], y[train], validation=(x[test], y[test]), standardize=scaling
        )
        for own, (train, test) in zip(jax.random.split(key, options.splits), splits, strict=True)
    )
    runs = np.array([[curves(fitted.history) for fitted in sweep] for sweep in sweeps])
    folds = dropreg.cross_validate(key, settings, x, y, folds=options.folds, standardize=scaling)

    print(f"# PCOS\n\n{common.describe(data, x.shape == (541, 41))}\n")
    print(f"Adam for {options.epochs} epochs on standardised inputs. The paper used one split;")
    print(
        f"ours are means ± deviations over {options.splits} random 80/20 splits, at the last epoch."
    )
    for title, first, factor in (("Table 1: accuracy in %", 0, 100), ("Table 2: loss", 2, 1)):
        rows = [
            [name]
            + [
                cell
                for quantity in (first, first + 1)
                for cell in (
                    published[quantity],
                    common.spread(runs[:, index, quantity, -1], factor),
                )
            ]
            for index, (name, (_, published)) in enumerate(MODELS.items())
        ]
        common.print_table(
            title, ["model", "training, published", "ours", "validation, published", "ours"], rows
        )

    validation = runs[:, :, 1].swapaxes(0, 1)
    rows = [
        [
            name,
            common.spread(result.accuracy),
            f"{100 * each[:, -1].max():.1f}",
            common.spread(each.max(1)),
            f"{100 * each.max():.1f}",
        ]
        for name, result, each in zip(MODELS, folds, validation, strict=True)
    ]
    forest = RandomForestClassifier(random_state=options.seed)
    for name, model in (("logistic regression", None), ("random forest", forest)):
        rows.append(
            [f"scikit-learn {name}", common.baseline(data, folds[0].fold, model), "", "", ""]
        )
    header = ["model", f"{options.folds}-fold", "best split", "best epoch", "best split and epoch"]
    common.print_table(
        "Cross-validation, and what picking a split or an epoch would report", header, rows
    )
    print(
        "\nOnly the first column estimates accuracy. The others are picked on the validation rows."
    )
    if options.figure:
        draw(runs, options.figure)


if __name__ == "__main__":
    main()
