"""Soumare et al.'s Tables 5, 6 and 7 and autoencoder results: ancestry from genotypes."""

import common
import jax
import numpy as np

import dropreg

SIZES = (50,), (50, 50), (100,), (100, 100), (100, 100, 100), (500, 500, 500)
# The paper's p is read as Keras's drop rate. Accuracies follow SIZES.
TABLES = {
    "Table 5": {"none": ({}, False, (81.33, 81.68, 90.68, 92.70, 90.49, 90.46))},
    "Table 6": {
        "keep 0.8": ({"keep": 0.8}, False, (90.32, 89.94, 88.81, 90.32)),
        "keep 0.5": ({"keep": 0.5}, False, (87.54, 40.96, 92.26, 64.12)),
        "batch norm": ({}, True, (90.58, 91.01, 90.75, 89.19)),
        "keep 0.8, batch norm": ({"keep": 0.8}, True, (91.48, 92.58, 91.65, 92.46)),
        "keep 0.5, batch norm": ({"keep": 0.5}, True, (92.61, 92.93, 93.01, 93.00)),
    },
    "Table 7": {
        "L1 1e-4": ({"l1": 1e-4}, False, (92.13, 91.77, 92.70, 92.29, 90.87)),
        "L2 1e-3": ({"l2": 1e-3}, False, (92.61, 90.75, 92.70, 93.39, 91.01)),
        "keep 0.5, batch norm": ({"keep": 0.5}, True, (92.61, 92.93, 93.01, 93.00, 92.42)),
        "keep 0.5, max-norm 1": (
            {"keep": 0.5, "max_norm": 1},
            False,
            (92.35, 83.68, 93.83, 90.17, 89.68),
        ),
        "keep 0.8, unit-norm": (
            {"keep": 0.8, "unit_norm": True},
            False,
            (93.25, 90.32, 94.43, 91.94, 92.19),
        ),
    },
}


def pretrained(key: jax.Array, data: dropreg.Dataset, fold: np.ndarray, epochs: int) -> list[float]:
    """Each fold pre-trains its own encoder, so that none has seen the held-out rows."""
    options = {"epochs": epochs, "standardize": common.standardize(data)}
    accuracies = []
    for test in (fold == index for index in np.unique(fold)):
        x, y = data.x[~test], data.y[~test]
        encoder = dropreg.fit(key, dropreg.Autoencoder((50,)), x, **options)
        fitted = dropreg.fit(
            key, dropreg.MLP((50,), len(data.classes)), x, y, init=encoder, **options
        )
        accuracies.append(float(np.mean(np.asarray(fitted.predict(data.x[test])) == data.y[test])))
    return accuracies


def main() -> None:
    parser = common.parser(__doc__, epochs=30)
    parser.add_argument("file", help="genotypes, such as a PLINK .bed")
    parser.add_argument("--groups", help="a column of families, to keep relatives in one fold")
    options = parser.parse_args()
    data = dropreg.read(options.file, options.target, labels=options.labels, groups=options.groups)
    key, classes = jax.random.key(options.seed), len(data.classes)

    others = {
        "softmax regression": (dropreg.SoftmaxRegression(classes), 54.64),
        "joint autoencoder [50]": (dropreg.JointAutoencoder((50,), classes), 84.85),
        "joint autoencoder [50], then [50]": (
            dropreg.JointAutoencoder((50,), classes, (50,)),
            85.36,
        ),
    }
    settings = {
        name: dropreg.Setting(model, epochs=options.epochs) for name, (model, _) in others.items()
    }
    for columns in TABLES.values():
        for name, (strengths, batch_norm, published) in columns.items():
            for size in SIZES[: len(published)]:
                model, regularizer = (
                    dropreg.MLP(size, classes, batch_norm),
                    dropreg.Regularizer(**strengths),
                )
                settings[f"{name} {size}"] = dropreg.Setting(
                    model, regularizer=regularizer, epochs=options.epochs
                )
    results = dropreg.cross_validate(
        key,
        settings.values(),
        data.x,
        data.y,
        folds=options.folds,
        groups=data.groups,
        standardize=common.standardize(data),
    )
    ours = {
        name: common.spread(each.accuracy) for name, each in zip(settings, results, strict=True)
    }

    print(f"# Ancestry\n\n{common.describe(data, data.x.shape == (3450, 315_345))}\n")
    print(f"Accuracy in %, ± its deviation over {options.folds} folds. In brackets is the figure")
    print(f"published for 3,450 × 315,345. SGD at 0.01 for {options.epochs} epochs, standardised.")
    print("The paper gives no radius for max-norm. Ours is 1, which binds from the first step,")
    print("since the first layer's units start with a norm of about 1.4.")
    for title, columns in TABLES.items():
        rows = [
            [list(size)]
            + [
                f"{ours[f'{name} {size}']} ({column[2][index]:.2f})"
                for name, column in columns.items()
            ]
            for index, size in enumerate(SIZES[: len(next(iter(columns.values()))[2])])
        ]
        common.print_table(title, ["hidden units", *columns], rows)
    fold = results[0].fold
    rows = [[name, f"{ours[name]} ({published})"] for name, (_, published) in others.items()]
    rows += [
        ["pre-trained encoder [50]", common.spread(pretrained(key, data, fold, options.epochs))],
        ["scikit-learn logistic regression", common.baseline(data, fold)],
    ]
    common.print_table("Section 6.2", ["model", "accuracy"], rows)


if __name__ == "__main__":
    main()
