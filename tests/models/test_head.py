import subprocess
import sys

import numpy as np
import oracles
import pytest

import dropreg


@pytest.mark.parametrize("kind", oracles.KINDS, ids="-".join)
def test_outputs_and_clean_loss(kind, x64):
    head, x, y = oracles.random_case(kind)
    z = x @ head.kernel + head.bias
    np.testing.assert_allclose(head(x), oracles.PHI[kind[0]](z), rtol=1e-12)
    np.testing.assert_allclose(head.clean_loss(x, y), oracles.loss(head, z, y).mean(), rtol=1e-12)


@pytest.mark.parametrize(
    ("activation", "loss", "message"),
    [
        ("sigmod", "squared", "unknown activation 'sigmod'; choose from identity"),
        ("sigmoid", "mse", "unknown loss 'mse'"),
        ("relu", "cross_entropy", "needs activation='sigmoid' or 'softmax'"),
        ("identity", "poisson", "needs activation='exp'"),
    ],
)
def test_names_are_checked(activation, loss, message):
    with pytest.raises(ValueError, match=message):
        dropreg.Head(np.ones((2, 1)), None, activation, loss)


def test_import_is_light_and_sets_no_flag():
    script = """
import sys, jax
before = dict(jax.config.values)
import dropreg
dropreg.Head, dropreg.penalty.exact, dropreg.l2_gap
assert not {"pandas", "sklearn", "matplotlib"} & set(sys.modules)
assert all(jax.config.values[name] == value for name, value in before.items())
"""
    subprocess.run([sys.executable, "-c", script], check=True)
