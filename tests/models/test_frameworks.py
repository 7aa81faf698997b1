"""Each framework's models, against that framework's own sampling.

With DROPREG_PRETRAINED set, pretrained models are downloaded from Hugging Face and tested too.
"""

import copy
import os
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import dropreg
from dropreg import penalty

KEY, COPIES = jax.random.key(0), 20_000


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("f")


@pytest.fixture(autouse=True)
def _other_libraries_mix_types():
    with jax.numpy_dtype_promotion("standard"):
        yield


def assert_same_penalty(net, x, noisy, clean, num_samples=4096, keep=None):
    """`noisy` holds the framework's logits on copies of the one example."""
    y = np.asarray(clean).argmax(-1)

    def losses(z):
        log_p = special.log_softmax(np.asarray(z, float), -1)
        labels = np.broadcast_to(y[..., None], (*log_p.shape[:-1], 1))
        return -np.take_along_axis(log_p, labels, -1).reshape(len(z), -1).sum(1)

    changes = losses(noisy) - losses(clean)
    found = penalty.monte_carlo(
        KEY, net, x, y, keep=keep, num_samples=num_samples, variance_reduction=False
    )
    error = np.hypot(found.stderr, changes.std() / len(changes) ** 0.5)
    assert abs(found.mean - changes.mean()) < 4 * error < abs(changes.mean())


def torch_model(kind):
    torch = pytest.importorskip("torch")
    pytest.importorskip("torchax")
    layers, functional = torch.nn, torch.nn.functional
    torch.manual_seed(0)

    class Model(layers.Module):
        def __init__(self, step, inner=None):
            super().__init__()
            self.step, self.inner, self.out = step, inner, layers.Linear(8, 3)

        def forward(self, x):
            return 6 * self.out(self.step(self, x).mean(1))

    def attend(model, x):
        rate = 0.3 * model.training
        return functional.scaled_dot_product_attention(x, x, x, dropout_p=rate, is_causal=True)

    def inner(model, x):
        return model.inner(x)

    def path(model, x):
        if not model.training:
            return x + model.inner(x)
        return x + model.inner(x).div(0.8) * (0.8 + torch.rand(len(x), 1, 1)).floor_()

    def normal_factor(model, x):
        return x * (1 + 0.5 * torch.randn_like(x)) if model.training else x

    def rates(model, x):
        keeps = torch.linspace(0.5, 0.9, 8)
        return x * torch.bernoulli(keeps.expand_as(x)) / keeps if model.training else x

    def words(model, x):
        ids = (x[..., 0] > 0) + 2 * (x[..., 1] > 0) + 1
        blank = torch.rand(ids.shape) < 0.3 * model.training
        return model.inner(ids.masked_fill(blank, 0))

    def weights(model, x):
        return x @ functional.dropout(model.inner.weight, 0.3, model.training)

    def skipping(step):
        return lambda m, x: x if m.training and torch.rand([]) < 0.3 else step(m, x)

    channels = layers.Conv1d(5, 5, 3, padding=1), layers.BatchNorm1d(5), layers.Dropout1d(0.3)
    draw = np.random.default_rng(0).random
    return {
        "channels": Model(inner, layers.Sequential(*channels, layers.Dropout(0.2, inplace=True))),
        "encoder": Model(inner, layers.TransformerEncoderLayer(8, 2, 16, 0.3, batch_first=True)),
        "fused": Model(attend),
        "lstm": Model(lambda m, x: 9 * m.inner(x)[0], layers.LSTM(8, 8, 2, True, True, 0.4)),
        "alpha": Model(inner, layers.Sequential(layers.SELU(), layers.AlphaDropout(0.2))),
        "path": Model(path, layers.Linear(8, 8)),
        "gaussian": Model(normal_factor),
        "rates": Model(rates),
        "words": Model(words, layers.Embedding(5, 8)),
        "weights": Model(weights, layers.Linear(8, 8)),
        "skips": Model(skipping(inner), layers.Linear(8, 8)),
        "skips more": Model(skipping(lambda m, x: x + m.inner(x)), layers.Linear(8, 8)),
        "always": Model(lambda m, x: functional.dropout1d(functional.dropout(x, 0.2), 0.1)),
        "placed": Model(
            lambda m, x: x + m.inner(x)[..., :1, None], Model(lambda m, x: torch.rand_like(x))
        ),
        "noisy": Model(lambda m, x: functional.dropout(x + torch.randn_like(x))),
        "host": Model(lambda m, x: functional.dropout(x + torch.rand([]))),
        "own generator": Model(lambda m, x: functional.dropout(x * (draw() < 2))),
        "rrelu": Model(lambda m, x: functional.dropout(functional.rrelu(x, training=True))),
        "filled": Model(lambda m, x: x * torch.empty_like(x).normal_(1, 0.5 * m.training)),
        "distribution": Model(
            lambda m, x: (
                x * torch.distributions.Bernoulli(torch.full_like(x, 0.7)).sample() / 0.7
                if m.training
                else x
            )
        ),
        "shifted": Model(lambda m, x: functional.dropout(x + m.training, 0.1, m.training)),
    }[kind].eval()


def torch_samples(model, copies, *args, **kwargs):
    import torch

    def logits(model, copies):
        def tile(x):
            return torch.as_tensor(x).repeat_interleave(copies, 0)

        output = model(*map(tile, args), **{name: tile(x) for name, x in kwargs.items()})
        return getattr(output, "logits", output).numpy()

    dropping = copy.deepcopy(model).train()
    for each in dropping.modules():
        each.training &= not isinstance(each, torch.nn.BatchNorm1d)
    with torch.no_grad():
        return logits(dropping, copies), logits(model, 1)


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("channels", ["inner.2", "inner.3"]),
        ("encoder", [f"inner.{name}" for name in ("self_attn", "dropout1", "dropout", "dropout2")]),
        ("fused", ["dropout"]),
        ("lstm", ["inner"]),
        ("alpha", ["inner.1"]),
        *((kind, ["dropout"]) for kind in ("path", "gaussian", "rates", "words")),
    ],
)
def test_torch(kind, names):
    model, x = torch_model(kind), normal(1, 5, 8)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    net = dropreg.from_torch(model, loss="cross_entropy")
    assert list(net.sites(x)) == names
    assert_same_penalty(net, x, *torch_samples(model, COPIES, x), num_samples=COPIES)
    assert all(tensor.equal(before[name]) for name, tensor in model.state_dict().items())
    assert not any(each.training or each._forward_hooks for each in model.modules())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {"bidirectional": True, "proj_size": 2}),
        ("LSTM", {"bias": False}),
        ("GRU", {"bidirectional": True}),
        ("RNN", {"nonlinearity": "relu"}),
        ("RNN", {}),
    ],
    ids=str,
)
def test_torchs_recurrent_layers_are_scans(kind, options):
    torch_model("fused")
    import torch

    model, x = (
        getattr(torch.nn, kind)(8, 4, 3, batch_first=True, dropout=0.3, **options),
        normal(2, 500, 8),
    )

    def output(pair):
        last = pair[1][0] if kind == "LSTM" else pair[1]
        return torch.cat([pair[0][:, -2], last.transpose(0, 1).flatten(1)], 1)

    net = dropreg.from_torch(model, loss="squared", output=output)
    expected = output(model.eval()(torch.tensor(x))).detach()
    np.testing.assert_allclose(net.logits(x), expected, atol=1e-5)
    assert len(net.sites(x)) == 2
    assert len(net.bind(x).model.graph.nodes) < 500


def test_torch_gradients_are_torchs_and_a_part_left_in_eval_stays_off():
    model, x, y = torch_model("channels"), normal(4, 5, 8), np.arange(4) % 3
    import torch

    net = dropreg.from_torch(model, loss="cross_entropy")
    x, y = torch.tensor(x, dtype=torch.float32), torch.tensor(y)
    gradient = jax.jit(jax.grad(lambda net: net.clean_loss(x, y), allow_int=True))(net)
    torch.nn.functional.cross_entropy(model(x), y).backward()
    for name, parameter in model.named_parameters():
        np.testing.assert_allclose(gradient.variables[name], parameter.grad, atol=1e-5)
    model.train().inner[2].eval()
    assert list(dropreg.from_torch(model, loss="cross_entropy").sites(x)) == ["inner.3"]


@pytest.mark.parametrize("route", ["exact", "taylor", "gaussian", "bounds"])
def test_a_torch_head_has_every_route(route):
    torch_model("fused")
    import torch

    model = torch.nn.Sequential(torch.nn.Dropout(0.2), layer := torch.nn.Linear(30, 1))
    kernel, bias = (each.detach().numpy() for each in (layer.weight.T, layer.bias))
    models = (
        dropreg.from_torch(model, loss="cross_entropy"),
        dropreg.Head(kernel, bias, "sigmoid", "cross_entropy"),
    )
    x, y = normal(4, 30), np.arange(4) % 2
    found, expected = (getattr(penalty, route)(each, x, y, keep=0.8) for each in models)
    np.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("noisy", "cannot measure"),
        ("placed", "at 'inner'"),
        ("host", "on the host"),
        ("own generator", "on the host"),
        ("rrelu", "cannot translate.*rrelu"),
        ("skips more", "on the host"),
        ("shifted", "framework's own"),
    ],
)
def test_torch_models_that_do_more_than_drop_units_are_refused(kind, message):
    with pytest.raises(ValueError, match=message):
        dropreg.from_torch(torch_model(kind), loss="cross_entropy").logits(np.ones((2, 5, 8)))


@pytest.mark.parametrize(("kind", "name"), [("weights", "dropout"), ("skips", "inner.layerdrop")])
def test_torch_masks_that_a_whole_batch_shares(kind, name):
    model, x = torch_model(kind), normal(1, 5, 8)
    net, dropping = dropreg.from_torch(model, loss="cross_entropy"), copy.deepcopy(model).train()
    assert {name: site.keep for name, site in net.sites(x).items()} == {name: 0.7}
    tensor = pytest.importorskip("torch").as_tensor(x)
    noisy = np.concatenate([dropping(tensor).detach() for _ in range(5000)])
    assert_same_penalty(net, x, noisy, model(tensor).detach())


@pytest.mark.parametrize(("kind", "keep"), [("filled", 0.8), ("distribution", 0.7)])
def test_torch_noise_from_other_samplers(kind, keep):
    model, x = torch_model(kind), normal(1, 5, 8)
    net = dropreg.from_torch(model, loss="cross_entropy")
    assert [site.keep for site in net.sites(x).values()] == [pytest.approx(keep)]
    assert_same_penalty(net, x, *torch_samples(model, COPIES, x))


def test_torch_weights_are_replaced_by_name():
    model, x = torch_model("always"), normal(2, 5, 8)
    net = dropreg.from_torch(model, loss="cross_entropy")
    doubled = {name: 2 * each for name, each in model.state_dict().items()}
    np.testing.assert_allclose(net.with_variables(doubled).logits(x), 2 * net.logits(x), atol=1e-5)
    with pytest.raises(ValueError, match=r"has no \['module.out"):
        net.with_variables({f"module.{name}": each for name, each in doubled.items()})


def test_torch_dropout_that_is_always_on():
    model, x = torch_model("always"), normal(2, 5, 8)
    net = dropreg.from_torch(model, loss="cross_entropy")
    assert [site.keep for site in net.sites(x).values()] == [0.8, 0.9]
    kernel, bias = (each.detach().numpy() for each in model.out.parameters())
    np.testing.assert_allclose(net.logits(x), 6 * (x.mean(1) @ kernel.T + bias), atol=1e-5)


def test_a_first_batch_that_is_not_finite_does_not_count_as_checked():
    net = dropreg.from_torch(torch_model("shifted"), loss="cross_entropy")
    assert np.isnan(net.logits(np.full((2, 5, 8), np.nan))).all()
    with pytest.raises(ValueError, match="framework's own"):
        net.logits(np.ones((2, 5, 8)))


@pytest.mark.parametrize("name", ["DistilBert", "GPT2", "ViT"])
def test_small_transformers(name):
    torch_model("fused")
    transformers = pytest.importorskip("transformers")
    tokens = {"input_ids": np.array([[3, 7, 5, 9, 0]]), "attention_mask": np.array([[1] * 4 + [0]])}
    common = {
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "initializer_range": 0.4,
    }
    task, fields, x = {
        "DistilBert": ("ForSequenceClassification", {"vocab_size": 12, "hidden_dim": 16}, tokens),
        "GPT2": ("LMHeadModel", {"vocab_size": 12, "bos_token_id": 0, "eos_token_id": 0}, tokens),
        "ViT": (
            "ForImageClassification",
            {"image_size": 4, "patch_size": 2, "intermediate_size": 16, "hidden_dropout_prob": 0.2},
            {"pixel_values": normal(1, 3, 4, 4)},
        ),
    }[name]
    transformers.set_seed(0)
    model = getattr(transformers, name + task)(
        getattr(transformers, f"{name}Config")(**common, **fields)
    ).eval()
    net = dropreg.from_torch(model, loss="cross_entropy")
    assert {site.split("#")[0] for site in net.sites(x)} <= dict(model.named_modules()).keys()
    assert_same_penalty(net, x, *torch_samples(model, 8000, **x))
    y = np.zeros(net.logits(x).shape[:-1], int)
    frame = dropreg.by_layer(KEY, net, x, y, num_samples=16).to_frame()
    first = {"DistilBert": "gain", "GPT2": "embedding", "ViT": "writer"}[name]
    expected = {"embedding": first, "attention": "values", "residual": "writer", "hidden": "reader"}
    assert list(frame.match) == [expected[kind] for kind in frame.kind]
    assert frame.kind.iloc[0] == "embedding"
    assert frame.block.nunique() == 3 + (name == "DistilBert")
    if name == "GPT2":
        with pytest.warns(RuntimeWarning, match="equals the input tokens"):
            penalty.monte_carlo(
                KEY, net, x, x["input_ids"], variance_reduction=False, num_samples=4096
            )


@pytest.mark.skipif("DROPREG_PRETRAINED" not in os.environ, reason="DROPREG_PRETRAINED is not set")
def test_pretrained_distilbert():
    import transformers

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    x = transformers.AutoTokenizer.from_pretrained(name)(
        ["It is what it is, I guess."], return_tensors="pt"
    )
    net = dropreg.from_torch(model, loss="cross_entropy")
    assert len(net.sites(x)) == 14
    assert_same_penalty(net, x, *torch_samples(model, 600, **x), num_samples=600)


@pytest.mark.skipif("DROPREG_PRETRAINED" not in os.environ, reason="DROPREG_PRETRAINED is not set")
def test_the_readmes_five_lines(capsys):
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    exec(readme.partition("## A pretrained model")[2].split("```")[1].removeprefix("python"), {})
    _, *rows, _, total = (line.split() for line in capsys.readouterr().out.splitlines())
    assert [row[-1] for row in rows] == ["gain", *["values", "writer"] * 6, "reader"]
    assert float(total[1]) > 4 * float(total[2])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dense", "attention", "recurrent", "one seed"])
def test_keras(kind):
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    layers, given = keras.layers, keras.Input((4, 8))
    if kind == "attention":
        hidden = 3 * layers.MultiHeadAttention(2, 4, dropout=0.3, name="a")(given, given)
    elif kind == "recurrent":
        hidden = layers.LSTM(
            8, dropout=0.3, recurrent_dropout=0.2, return_sequences=True, name="a"
        )(given)
    else:
        hidden = layers.Dropout(0.3, seed=1, name="a")(layers.BatchNormalization()(given))
        hidden = layers.Dropout(0.3, seed=1 + (kind == "dense"), name="b")(hidden)
    model = keras.Model(given, layers.Dense(3, "softmax")(2 * layers.Flatten()(hidden)))
    x, before = normal(1, 4, 8), [np.array(v) for v in model.variables]
    net = dropreg.from_keras(model, loss="cross_entropy")
    assert {site[0] for site in net.sites(x)} == set("ab" if kind == "dense" else "a")
    outputs = net(x)
    assert all(np.array_equal(now, then) for now, then in zip(model.variables, before, strict=True))
    assert not any("call" in vars(layer) for layer in model.layers)
    np.testing.assert_allclose(outputs, model(x), atol=1e-5)

    if kind != "one seed":
        table = dropreg.by_layer(KEY, net, x, np.zeros(1, int), num_samples=16)
        assert table.places[next(iter(table.sites))].match == {
            "attention": "values",
            "recurrent": "reader",
        }.get(kind, "none")
    for layer in model.layers:
        layer.trainable = False  # which freezes batch norm
    noisy = model(np.repeat(x, COPIES, 0), training=True)
    assert_same_penalty(net, x, np.log(noisy), np.log(model(x)), num_samples=COPIES)


@pytest.mark.parametrize("kind", ["AlphaDropout", "GaussianDropout", "SpatialDropout1D"])
def test_other_kinds_of_dropout_in_keras(kind):
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    layers, x = keras.layers, normal(1, 4, 8)

    def build(rate):
        dropout = getattr(layers, kind)(rate, name="a")
        return keras.Sequential([keras.Input((4, 8)), dropout, layers.Flatten(), layers.Dense(3)])

    model, other = build(0.1), build(0.3)
    model.set_weights(other.get_weights())
    sites = dropreg.from_keras(model, loss="cross_entropy").sites(x)
    assert {name: site.keep for name, site in sites.items()} == pytest.approx({"a": 0.9})
    noisy = other(np.repeat(x, COPIES, 0), training=True)
    net = dropreg.from_keras(model, loss="cross_entropy")
    assert_same_penalty(net, x, noisy, model(x), num_samples=COPIES, keep=0.7)


def test_equinox_takes_other_kinds_and_a_learned_rate():
    eqx = pytest.importorskip("equinox")

    class Model(eqx.Module):
        odds: jax.Array
        layer: eqx.nn.Linear

        def __call__(self, x, *, key):
            first, second = jax.random.split(key)
            keep = jax.nn.sigmoid(self.odds)
            x = x * (jax.random.uniform(first, x.shape) < keep) / keep
            return jnp.where(jax.random.bernoulli(second, 0.7), x + 3 * self.layer(x), x)

    model, x = Model(jnp.linspace(0, 2, 8), eqx.nn.Linear(8, 8, key=KEY)), normal(1, 8)
    noisy = jax.vmap(lambda key: model(x[0], key=key))(jax.random.split(KEY, COPIES))
    net = dropreg.from_equinox(model, loss="cross_entropy")
    assert_same_penalty(net, x, noisy, x + 3 * model.layer(x[0]), num_samples=COPIES)


def test_layerdrop_in_a_transformer_and_the_noise_of_its_trainable_weights():
    torch_model("fused")
    torch, transformers = (pytest.importorskip(name) for name in ("torch", "transformers"))
    sizes = {"hidden_size": 8, "word_embed_proj_dim": 8, "ffn_dim": 8, "num_attention_heads": 2}
    config = transformers.OPTConfig(
        vocab_size=12, num_hidden_layers=2, layerdrop=0.3, init_std=0.6, use_cache=False, **sizes
    )
    transformers.set_seed(0)
    model, x = transformers.OPTForCausalLM(config).eval(), torch.tensor([[3, 7, 5]])
    net, dropping = dropreg.from_torch(model, loss="cross_entropy"), copy.deepcopy(model).train()
    assert [site.keep for name, site in net.sites(x).items() if "layerdrop" in name] == [0.7] * 2
    noisy = np.concatenate([dropping(x).logits.detach() for _ in range(1500)])
    assert_same_penalty(net, x, noisy, model(x).logits.detach())

    model.model.decoder.layers.requires_grad_(False)
    y = torch.tensor([[7, 5, 9]])
    torch.nn.functional.cross_entropy(model(x).logits[0], y[0], reduction="sum").backward()
    truth = sum((each.grad**2).sum() for each in model.parameters() if each.requires_grad)
    net = dropreg.from_torch(model, loss="cross_entropy")
    found = dropreg.gradient_noise(KEY, net, x, y, keep=1.0, num_samples=2, batch_size=1)
    np.testing.assert_allclose(found.signal.mean, truth, rtol=1e-3)


def test_equinox():
    eqx = pytest.importorskip("equinox")

    class Model(eqx.Module):
        attention: eqx.nn.MultiheadAttention
        drops: list

        def __call__(self, x, *, key):
            first, second, third = jax.random.split(key, 3)
            x = self.drops[0](x, key=first)
            return 6 * self.drops[1](self.attention(x, x, x, key=second), key=third).mean(0)

    attention = eqx.nn.MultiheadAttention(2, 8, dropout_p=0.3, key=KEY)
    model, x = (
        Model(attention, [eqx.nn.Dropout(0.2), eqx.nn.Dropout(0)]),
        normal(1, 4, 8),
    )
    net = dropreg.from_equinox(eqx.nn.inference_mode(model), loss="cross_entropy")
    keeps = {name: site.keep for name, site in net.sites(x).items()}
    assert keeps == {"drops.0": 0.8, "attention.dropout": 0.7, "drops.1": 1}
    noisy = jax.vmap(lambda key: model(x[0], key=key))(jax.random.split(KEY, COPIES))
    clean = eqx.nn.inference_mode(model)(x[0], key=KEY)[None]
    assert_same_penalty(net, x, noisy, clean, num_samples=COPIES)


def test_equinox_batch_norm_is_frozen():
    eqx = pytest.importorskip("equinox")

    def build():
        return eqx.nn.Sequential([eqx.nn.BatchNorm(8, "batch", mode="ema"), eqx.nn.Dropout(0.2)])

    (model, state), x = eqx.nn.make_with_state(build)(), 3 + 2 * normal(30, 8)
    step = jax.vmap(lambda x: model(x, state, key=KEY), out_axes=(0, None), axis_name="batch")
    net = dropreg.from_equinox(model, step(x)[1], loss="squared")
    np.testing.assert_allclose(net.logits(x), (x - x.mean(0)) / x.std(0), atol=1e-4)


def test_haiku():
    hk = pytest.importorskip("haiku")

    @hk.transform
    def model(x, rate):
        return 3 * hk.nets.MLP([16, 3])(x, dropout_rate=rate, rng=hk.next_rng_key())

    x = normal(1, 8)
    params = model.init(KEY, x, 0.0)
    net = dropreg.from_flax(
        lambda params, x, key: model.apply(params, key, x, 0.3), params, loss="cross_entropy"
    )
    noisy = model.apply(params, KEY, jnp.repeat(x, COPIES, 0), 0.3)
    assert_same_penalty(net, x, noisy, model.apply(params, KEY, x, 0.0), num_samples=COPIES)


def test_a_model_for_another_function_gets_that_functions_name():
    with pytest.raises(TypeError, match="from_flax, not from_torch"):
        dropreg.from_torch(nn.Dense(2), loss="squared")
    model = torch_model("fused")
    for function in dropreg.from_flax, dropreg.from_keras, dropreg.from_equinox:
        with pytest.raises(TypeError, match=r"dropreg\.from_torch"):
            function(model, loss="squared")
    with pytest.raises(TypeError, match=r"dropreg\.from_torch"):
        penalty.taylor(model, np.ones((1, 5, 8)), np.zeros(1, int))
