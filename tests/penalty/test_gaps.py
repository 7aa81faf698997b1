import jax
import numpy as np
import oracles
import pytest

import dropreg


def test_l2_gap_of_a_linear_head(x64):
    head, x, y = oracles.random_case(("identity", "squared"))
    gap = dropreg.l2_gap(head, x, y, keep=0.8)
    np.testing.assert_allclose(gap.strength, (x**2).mean() / 4)
    np.testing.assert_allclose(gap.l2, gap.strength * (head.kernel**2).sum())
    np.testing.assert_allclose(gap.l2 + gap.anisotropy, oracles.penalty(head, x, y, 0.8))
    assert abs(gap.nonlinearity) < 1e-14 < abs(gap.anisotropy)


def test_l2_gap_of_a_softmax_head(x64):
    head, x, y = oracles.random_case(("softmax", "cross_entropy"))
    gap = dropreg.l2_gap(head, x, y, keep=0.8)
    p = oracles.PHI["softmax"](x @ head.kernel + head.bias)
    np.testing.assert_allclose(gap.strength, ((x**2).mean(1) * (p - p**2).mean(1)).mean() / 8)
    np.testing.assert_allclose(gap.l2 + gap.gap, oracles.penalty(head, x, y, 0.8))
    np.testing.assert_allclose(
        gap.l2 + gap.anisotropy, dropreg.penalty.taylor(head, x, y, keep=0.8)
    )


@pytest.mark.parametrize("activation", oracles.PHI)
def test_inference_gap_its_taylor_term_and_its_bounds(activation, x64):
    for seed, scale in enumerate([0.001, 0.3, 1, 4]):
        head, x, _ = oracles.random_case((activation, "squared"), seed, width=11, scale=scale)
        gap, truth = dropreg.inference_gap(head, x, keep=0.7), oracles.inference_gap(head, x, 0.7)
        np.testing.assert_allclose(gap.gap, truth, rtol=1e-9, atol=1e-14)
        assert ((gap.lower <= gap.gap) & (gap.gap <= gap.upper)).all()
        if scale < 0.01:
            np.testing.assert_allclose(gap.taylor, truth, atol=0.01 * abs(truth).max() + 1e-14)


@pytest.mark.slow
def test_wide_heads_without_a_formula_need_a_key():
    kind, groups = ("relu", "squared"), [(30, 0.2), (10, -0.5)]
    head, x, y = oracles.grouped_case(kind, groups, 0.3, 1)
    with pytest.raises(ValueError, match="key="):
        dropreg.l2_gap(head, x, y, keep=0.7)
    key = jax.random.key(0)
    gap = dropreg.l2_gap(head, x, y, keep=0.7, key=key)
    truths = [oracles.grouped_penalty(kind, groups, 0.3, target, 0.7) for target in (0, 1)]
    assert abs(gap.penalty - truths[1]) < 4 * gap.stderr < 0.01
    # The squared loss is linear in y, with slope −2 × the inference gap.
    outputs = dropreg.inference_gap(head, x, keep=0.7, key=key, num_samples=2**14)
    assert abs(outputs.gap - (truths[0] - truths[1]) / 2) < 4 * outputs.stderr < 0.03
