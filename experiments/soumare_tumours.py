"""Soumare et al.'s Tables 2, 3, 4 and 8: logistic regression on tumour expression."""

import common
import jax

import dropreg

REGULARIZERS = {
    "Table 2: none": {},
    "Table 3: L1 1e-2": {"l1": 1e-2},
    "Table 3: L1 1e-3": {"l1": 1e-3},
    "Table 4: L2 1e-2": {"l2": 1e-2},
    "Table 4: L2 1e-3": {"l2": 1e-3},
}
# By OpenML id: the name, the rows, an accuracy for each regulariser, and Table 8's autoencoder.
PUBLISHED = {
    "openml:1158": ("Breast-Kidney", 604, (96.53, 97.36, 99.01, 98.18, 98.02), 98.4),
    "openml:1137": ("Colon-Kidney", 546, (97.82, 95.82, 97.45, 98.18, 98.91), 99.5),
    "openml:1145": ("Breast-Colon", 630, (94.13, 94.44, 93.17, 92.86, 99.44), 97.3),
    "openml:1135": ("Colon-Prostate", 355, (97.46, 98.59, 98.03, 97.18, 96.62), 99.7),
}


def span(values: list[float]) -> str:
    return f"{values[0]}" if len(values) == 1 else f"{min(values)} to {max(values)}"


def main() -> None:
    parser = common.parser(__doc__, epochs=100)
    parser.add_argument(
        "files", nargs="*", default=PUBLISHED, help="default: the paper's, from OpenML"
    )
    options = parser.parse_args()
    print(f"# Tumour expression\n\nAccuracy in %, ± its deviation over {options.folds} folds.")
    print(f"SGD at 0.01 for {options.epochs} epochs on standardised inputs; λ is Keras's factor.")
    for file in options.files:
        data = dropreg.read(file, options.target, labels=options.labels)
        own = [entry for entry in PUBLISHED.values() if data.x.shape == (entry[1], 10_935)]
        published = own or list(PUBLISHED.values())
        outputs = len(data.classes)
        model = dropreg.LogisticRegression() if outputs == 2 else dropreg.SoftmaxRegression(outputs)
        settings = [
            dropreg.Setting(model, regularizer=dropreg.Regularizer(**each), epochs=options.epochs)
            for each in REGULARIZERS.values()
        ]
        results = dropreg.cross_validate(
            jax.random.key(options.seed),
            settings,
            data.x,
            data.y,
            folds=options.folds,
            standardize=common.standardize(data),
        )
        rows = [
            (name, span([entry[2][index] for entry in published]), common.spread(result.accuracy))
            for index, (name, result) in enumerate(zip(REGULARIZERS, results, strict=True))
        ]
        best = max(results, key=lambda result: result.accuracy.mean())
        best_published = span([max(entry[2]) for entry in published])
        rows += [
            (
                "Table 8: the best of these (optimistic)",
                best_published,
                common.spread(best.accuracy),
            ),
            (
                "Table 8: others' sparse autoencoders",
                span([entry[3] for entry in published]),
                "not run",
            ),
            ("scikit-learn logistic regression", "", common.baseline(data, best.fold)),
        ]
        column = f"published, {own[0][0]}" if own else "published, on the paper's four other sets"
        common.print_table(data.source, ("model", column, "ours"), rows)
        print(f"\n{common.describe(data, bool(own))}")


if __name__ == "__main__":
    main()
