"""Jobs with batch norm and counts that three or two devices do not divide.

Run as `work.py PORT RANK FILE`, it is one of two processes that share them.
"""

import sys

import jax
import numpy as np

import dropreg
from dropreg import penalty

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(23, 5)).astype("f"), RNG.integers(3, size=23)
MODEL = dropreg.MLP((7,), 3, batch_norm=True)
OPTIONS = {"epochs": 2, "batch_size": 7, "learning_rate": 0.1, "patience": 2}


def results(mesh):
    key, shared = jax.random.key(0), {"validation": (X[:5], Y[:5]), "mesh": mesh}
    fitted = dropreg.fit(
        key,
        MODEL,
        X,
        Y,
        regularizer=dropreg.Regularizer(keep=0.7, input_keep=0.9),
        **OPTIONS,
        **shared,
    )
    settings = [
        dropreg.Setting(
            dropreg.SoftmaxRegression(3), regularizer=dropreg.Regularizer(keep=keep), epochs=2
        )
        for keep in (0.5, 0.6, 0.7, 0.8, 0.9)
    ]
    swept = dropreg.sweep(key, settings, X, Y, mesh=mesh)
    estimate = penalty.monte_carlo(key, fitted, X, Y, num_samples=50, mesh=mesh)
    found = [(each.variables, each.history) for each in (fitted, *swept)], estimate[:2]
    return np.concatenate([np.ravel(np.asarray(leaf)) for leaf in jax.tree.leaves(found)])


if __name__ == "__main__":
    port, rank, file = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    np.save(file, results(jax.make_mesh((2,), ("data",))))
