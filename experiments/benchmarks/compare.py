"""`compare`'s nested accuracy and time over several seeds, since one seed's folds can be lucky."""

import argparse
import time

import numpy as np

import dropreg


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--target")
    parser.add_argument("--labels")
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    data = dropreg.read(options.file, options.target, labels=options.labels)
    accuracies = []
    for seed in range(options.seeds):
        start = time.perf_counter()
        study = dropreg.compare(data, seed=seed)
        accuracies.append(study.scores.accuracy)
        took = time.perf_counter() - start
        print(f"seed {seed}: {accuracies[-1]:.2%} in {took:.0f} s, {study.chosen}", flush=True)
    print(f"mean {np.mean(accuracies):.2%}, from {min(accuracies):.2%} to {max(accuracies):.2%}")


if __name__ == "__main__":
    main()
