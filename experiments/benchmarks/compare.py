"""`compare` beside a scikit-learn script, as whole commands on a file of two classes.

    python experiments/benchmarks/compare.py FILE --target COLUMN [--seeds N] [--no-peer]

The script nests three strengths of L2 and five of L1. It gets the rows already read, and draws no
pictures. Accuracies are averaged over seeds, since one seed's folds can be lucky.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

# The command's time over the script's: on wide data, and on small data.
TARGETS = "at most 0.33 on 104 × 22,283, and at most 2 on 569 × 30; 60 s on the 1000 Genomes"


def search(file: str, seed: int) -> None:
    from sklearn import impute, linear_model, model_selection, pipeline, preprocessing

    x, y = np.load(file).values()
    steps = pipeline.make_pipeline(
        impute.SimpleImputer(),
        preprocessing.StandardScaler(),
        linear_model.LogisticRegression(solver="liblinear", random_state=seed),
    )
    rows, name = 0.64 * len(x), "logisticregression__"
    l2s, l1s = np.array([1e-3, 1e-2, 1e-1]), np.array([1e-3, 3e-3, 1e-2, 2e-2, 5e-2])
    grid = [
        {f"{name}C": 1 / (2 * l2s * rows)},
        {f"{name}C": 1 / (l1s * rows), f"{name}l1_ratio": [1]},
    ]
    folds = model_selection.StratifiedKFold(5, shuffle=True, random_state=seed)
    chooser = model_selection.GridSearchCV(steps, grid, cv=4, scoring="neg_brier_score")
    predicted = model_selection.cross_val_predict(chooser, x, y, cv=folds)
    chooser.fit(x, y)
    print(json.dumps({"accuracy": np.mean(predicted == y)}))


def run(*words: str) -> tuple[float, float]:
    start = time.perf_counter()
    output = subprocess.run([sys.executable, *words], capture_output=True, check=True).stdout
    return 100 * json.loads(output)["accuracy"], time.perf_counter() - start


def main() -> None:
    from timing import print_header, print_row

    import dropreg

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--target")
    parser.add_argument("--labels")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    given = [f"--{name}={each}" for name in ("target", "labels") if (each := vars(options)[name])]
    data, rows = dropreg.read(options.file, options.target, labels=options.labels), []
    print_header("seed", "accuracy, %", "s", *["scikit-learn, %", "s"] * (not options.no_peer))
    with tempfile.TemporaryDirectory() as folder:
        np.savez(arrays := str(Path(folder, "rows.npz")), data.x, data.y)
        for seed in map(str, range(options.seeds)):
            ours = "compare", options.file, *given, "--seed", seed, "--out", f"{folder}/{seed}"
            row = run("-m", "dropreg", *ours, "--json")
            rows.append(row if options.no_peer else row + run(__file__, "--peer", arrays, seed))
            print_row(seed, *(f"{value:.1f}" for value in rows[-1]))
    print_row("mean", *(f"{value:.1f}" for value in np.mean(rows, 0)))
    print(f"\nTargets for the ratio of times: {TARGETS}.")


if __name__ == "__main__":
    search(sys.argv[2], int(sys.argv[3])) if sys.argv[1:2] == ["--peer"] else main()
