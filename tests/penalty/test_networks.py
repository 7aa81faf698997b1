"""Whole networks against a NumPy forward pass under every mask."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from network_oracle import FUNCTIONS, KEEP, Case
from scipy import special

import dropreg
from dropreg import penalty
from dropreg.training.marginal import as_net

KEY = jax.random.key(0)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("phi", "loss"), [("identity", "squared"), ("tanh", "cross_entropy")])
def test_exact_at_any_rates_with_one_compilation(phi, loss, compilations):
    counts = []
    for seed, keep in enumerate([None, 0.3, {"second": 0.9}, {"first": 1.0}]):
        case = Case(phi, loss, seed=seed)
        rates = dict.fromkeys(KEEP, keep) if isinstance(keep, float) else KEEP | (keep or {})
        found = float(penalty.exact(*case.arguments, keep=keep))
        assert found == pytest.approx(case.change(case.loss, rates), rel=1e-10)
        counts.append(len(compilations))
    assert len(set(counts)) == 1
    assert found != pytest.approx(case.change(case.loss, {"first": 1, "second": 0.4}), rel=0.1)


@pytest.mark.slow
def test_wide_networks_are_exact_only_if_linear():
    linear, bent = Case("identity", "squared", width=40), Case("relu", "squared", width=40)
    xi = np.random.default_rng(0).random((40_000, 80)) < (keep := np.repeat([0.8, 0.6], 40))
    samples = linear.loss(xi / keep) - linear.loss(np.ones(80))
    assert abs(penalty.exact(*linear.arguments) - samples.mean()) < 4 * samples.std() / 200
    with pytest.raises(ValueError, match="80 dropped units are too many"):
        penalty.exact(*bent.arguments)
    with pytest.raises(ValueError, match="one dropout site in front of the last layer"):
        penalty.bounds(*linear.arguments)
    # Propagated moments see the kinks that the second-order term misses.
    truth = (bent.loss(xi / keep) - bent.loss(np.ones(80))).mean()
    errors = [
        abs(route(*bent.arguments) / truth - 1) for route in (penalty.gaussian, penalty.taylor)
    ]
    assert errors[0] < 0.05 < errors[1]


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("phi", ["tanh", "relu"])
def test_second_order_terms_and_inference_gap(phi):
    case = Case(phi)
    found = penalty.taylor_by_site(*case.arguments)
    expected = case.second_order(case.loss)
    np.testing.assert_allclose([each.mean for each in found.values()], expected, rtol=1e-5)
    gap = dropreg.inference_gap(case.net, case.x)
    np.testing.assert_allclose(gap.gap, case.change(case.outputs), atol=1e-13)
    np.testing.assert_allclose(gap.taylor, sum(case.second_order(case.outputs)), atol=1e-6)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_gauss_newton_probes_and_the_breakdown():
    case = Case("tanh")
    steps, p = 1e-6 * np.eye(8), case.outputs(np.ones(8))
    slopes = (case.logits(1 + steps) - case.logits(1 - steps)) / 2e-6
    curvature = ((p * slopes**2).sum(-1) - (p * slopes).sum(-1) ** 2).mean(1)
    expected = curvature.reshape(2, 4).sum(1) * [0.2 / 0.8, 0.4 / 0.6] / 2
    assert expected[0] != pytest.approx(case.second_order(case.loss)[0], rel=0.01)
    probed = penalty.taylor_by_site(
        *case.arguments, hessian="gauss_newton", key=KEY, num_probes=500
    )
    for estimate, truth in zip(probed.values(), expected, strict=True):
        assert abs(estimate.mean - truth) < 4 * estimate.stderr < 0.15 * truth

    table = dropreg.by_layer(KEY, *case.arguments)
    alone = [case.change(case.loss, KEEP | {other: 1}) for other in ("second", "first")]
    np.testing.assert_allclose([site.penalty for site in table.sites.values()], alone)
    np.testing.assert_allclose([site.second_order for site in table.sites.values()], expected)
    assert table.interaction == pytest.approx(case.change(case.loss) - sum(alone))
    h = np.tanh(case.x @ case.weights[0])
    features = np.tanh(h @ case.weights[1] + 0.3) + h
    strength = (0.4 / 0.6) / 2 * ((features**2).mean(1) * (p * (1 - p)).mean(1)).mean()
    assert table.sites["second"].strength == pytest.approx(strength)
    assert table.sites["second"].l2 == pytest.approx(strength * (case.weights[2] ** 2).sum())
    assert "interaction" in repr(table)
    assert len(table.figure().axes[0].patches) == 4
    gap = dropreg.l2_gap(*case.arguments)
    assert (gap.l2, gap.l2 + gap.anisotropy) == pytest.approx((table.total.l2, expected.sum()))


@pytest.mark.usefixtures("x64")
def test_propagated_moments_are_right_to_first_order_in_the_noise():
    case, keep = Case("relu"), dict.fromkeys(KEEP, 1 - 1e-7)
    slope = float(penalty.gaussian(*case.arguments, keep=keep, num_points=32)) / 1e-7
    expected = np.dot(case.second_order(case.loss), [0.8 / 0.2, 0.6 / 0.4])
    assert slope == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"masks": "shared"}], ids=str)
def test_sampling_is_unbiased_with_honest_error_bars(options):
    @jax.jit
    def many(net, x, y, keep):
        estimate = partial(penalty.monte_carlo, keep=keep, num_samples=256, **options)
        return jax.lax.map(lambda key: estimate(key, net, x, y), jax.random.split(KEY, 1000))

    for seed, keep in enumerate([KEEP, dict.fromkeys(KEEP, 0.9), {"first": 0.3, "second": 1.0}]):
        case = Case("relu", seed=seed)
        estimates = many(*case.arguments, keep)
        errors = np.asarray(estimates.mean, float) - case.change(case.loss, keep)
        assert 0.92 <= np.mean(np.abs(errors) < 1.96 * estimates.stderr) <= 0.98
        assert abs(errors.mean()) < 4 * errors.std() / np.sqrt(len(errors))


def test_given_masks_and_prediction():
    case = Case("relu")
    kept = np.random.default_rng(0).random((5, 8)) < 0.7
    masks = {"first": kept[:, :4], "second": kept[:, 4:]}
    estimate = penalty.monte_carlo(KEY, *case.arguments, keep=0.7, masks=masks)
    samples = case.loss(kept / 0.7) - case.loss(np.ones(8))
    assert estimate[:2] == pytest.approx((samples.mean(), samples.std(ddof=1) / 5**0.5), rel=1e-4)
    with pytest.raises(ValueError, match="lacks the site 'second'"):
        penalty.monte_carlo(KEY, *case.arguments, masks={"first": kept[:, :4]})

    found = dropreg.mc_dropout(KEY, case.net, case.x, num_samples=200_000)
    mean = case.mean(case.outputs)
    information = special.entr(mean).sum(1) - case.mean(
        lambda xi: special.entr(case.outputs(xi)).sum(-1)
    )
    assert (abs(found.mean - mean) < 4.5 * np.sqrt(found.variance / 200_000) + 1e-6).all()
    variance = case.mean(lambda xi: (case.outputs(xi) - mean) ** 2)
    np.testing.assert_allclose(found.variance, variance, rtol=0.03)
    np.testing.assert_allclose(found.entropy, special.entr(mean).sum(1), atol=3e-3)
    np.testing.assert_allclose(found.mutual_information, information, rtol=0.03)


@pytest.mark.slow
def test_gradients_through_sampling_are_unbiased_and_refused_in_keep():
    case = Case("relu")

    def sampled(weights, keep):
        net = dropreg.from_flax(FUNCTIONS["relu"], weights, loss="cross_entropy")
        return penalty.monte_carlo(KEY, net, case.x, case.y, keep=keep, num_samples=2**15).mean

    gradient = jax.jit(jax.grad(sampled))(case.weights, KEEP)
    ends = []
    for factor in (1 + 1e-5, 1 - 1e-5):
        moved = Case("relu")
        moved.weights[0] = moved.weights[0] * factor
        ends.append(moved.change(moved.loss))
    slope = (gradient[0] * case.weights[0]).sum()
    assert slope == pytest.approx((ends[0] - ends[1]) / 2e-5, rel=0.05)
    with pytest.raises(TypeError, match="gradient in keep"):
        jax.eval_shape(jax.grad(sampled, 1), case.weights, 0.8)


@pytest.mark.slow
def test_memory_does_not_grow_with_samples_and_little_with_examples():
    case = Case("relu", width=200)

    def temporary(rows, num_samples):
        x, y = jax.ShapeDtypeStruct((rows, 3), "f"), jax.ShapeDtypeStruct((rows,), "i")
        estimate = jax.jit(partial(penalty.monte_carlo, num_samples=num_samples))
        return estimate.lower(KEY, case.net, x, y).compile().memory_analysis().temp_size_in_bytes

    assert temporary(100_000, 1_000_000) < 200e6


def test_one_site_before_the_last_layer_is_that_head():
    case = Case("tanh", width=30)

    def function(weights, x, key):
        h = jnp.tanh(x @ weights[0])
        return h * jax.random.bernoulli(key, 0.7, h.shape).astype(h.dtype) / 0.7 @ weights[2][:, 0]

    net = dropreg.from_flax(function, case.weights, loss="cross_entropy")
    head = dropreg.Head(case.weights[2][:, :1], None, "sigmoid", "cross_entropy")
    expected = penalty.bounds(head, np.tanh(case.x @ case.weights[0]), case.y[:, 0], keep=0.7)
    np.testing.assert_allclose(penalty.bounds(net, case.x, case.y[:, 0]), expected, rtol=1e-4)


def tempered(logits, term):
    """As theory/substitutes.md defines it."""
    p, k = jax.nn.softmax(logits), len(logits)
    entropy, bend = -p @ jax.nn.log_softmax(logits), (1 - p @ p) * math.log(k) / (1 - 1 / k)
    tau = 1 + ((entropy**2 + 2 * bend * term) ** 0.5 - entropy) / bend
    return tau * jax.nn.logsumexp(logits / tau) - jax.nn.logsumexp(logits)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "model"),
    [
        ("exact", dropreg.LogisticRegression()),
        ("gaussian", dropreg.MLP((5, 4), 1)),
        ("taylor", dropreg.MLP((5, 4), 3)),
    ],
)
def test_training_without_masks_follows_the_plain_loss_term(route, model):
    case = Case("relu")
    x, y = case.x.astype("f"), np.arange(6) % max(model.outputs, 2)
    regularizer = dropreg.Regularizer(keep=0.7, penalty=route)
    # Batches of 4 and of 2, so that padding must not count.
    options = {"epochs": 1, "batch_size": 4, "shuffle": False, "learning_rate": 0.5}
    fitted = dropreg.fit(KEY, model, x, y, regularizer=regularizer, **options)

    @jax.jit
    def step(variables, x, y, weights):
        def objective(variables, x, y):
            net = as_net(model, variables, None, fitted.keep)
            term = getattr(penalty, route)(net, x[None], y[None], keep=0.7)
            if route == "taylor":
                term = tempered(model.apply(variables, x[None])[0], term)
            return net.clean_loss(x[None], y[None]) + term

        gradient = jax.grad(lambda v: weights @ jax.vmap(objective, (None, 0, 0))(v, x, y))(
            variables
        )
        return optax.apply_updates(variables, jax.tree.map(lambda g: -0.5 * g, gradient))

    variables = jax.jit(model.init)(jax.random.fold_in(KEY, 0), x)
    variables = step(variables, x[:4], y[:4], np.full(4, 0.25, "f"))
    variables = step(variables, x[2:], y[2:], np.array([0, 0, 0.5, 0.5], "f"))
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), fitted.variables, variables)


def test_a_fitted_model_is_measured_whole_at_its_own_rates():
    case, model = Case("relu"), dropreg.MLP((4, 4), 3)
    regularizer = dropreg.Regularizer(keep={"hidden_0": 0.8, "hidden_1": 0.6})
    fitted = dropreg.fit(KEY, model, case.x, case.y, regularizer=regularizer, epochs=1)
    layers = [fitted.variables["params"][name] for name in ("hidden_0", "hidden_1", "output")]

    def logits(xi):
        h = case.x
        for layer, part in zip(layers, np.split(xi[..., None, :], 2, -1), strict=False):
            h = part * np.maximum(h @ layer["kernel"] + layer["bias"], 0)
        return h @ layers[2]["kernel"] + layers[2]["bias"]

    case.logits = logits
    for keep, rates in [
        (None, KEEP),
        (0.9, {"a": 0.9, "b": 0.9}),
        ({"hidden_0": 1}, KEEP | {"first": 1}),
    ]:
        found = penalty.exact(fitted, case.x, case.y, keep=keep)
        assert found == pytest.approx(case.change(case.loss, rates), rel=1e-4)


def test_penalties_that_cannot_replace_masks_are_refused():
    with pytest.raises(ValueError, match="needs a keep"):
        dropreg.Setting(dropreg.MLP((4,), 1), regularizer=dropreg.Regularizer(penalty="taylor"))
    with pytest.raises(ValueError, match="under batch norm"):
        dropreg.Setting(
            dropreg.L2Network(), regularizer=dropreg.Regularizer(keep=0.5, penalty="taylor")
        )
