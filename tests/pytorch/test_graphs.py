"""A module that is not a chain computes and trains as it does in PyTorch."""

import copy
import importlib.util

import numpy as np
import optax
import pytest

import jaxgrad as jg
from tests.helpers import assert_close, slow_except

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from jaxgrad._aten.model import definition_of  # noqa: E402
from jaxgrad._torch import live  # noqa: E402
from tests.pytorch import zoo  # noqa: E402
from tests.pytorch.zoo import Net, floats, ids, skip  # noqa: E402


def call(net, x, rows=slice(None)):
    if isinstance(x, dict):
        return net(**{name: each[rows] for name, each in x.items()})
    return net(x[rows])


def norms_by_backward(net, x, y):
    norms = []
    for row in range(len(y)):
        net.eval().zero_grad()
        F.mse_loss(call(net, x, slice(row, row + 1)), y[row : row + 1]).backward()
        gradients = [p.grad.ravel() for p in net.parameters() if p.grad is not None]
        norms.append(torch.cat(gradients).norm().item())
    return norms


def made(name):
    torch.manual_seed(0)
    return zoo.MODELS[name]()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "name", slow_except(["tabular", "in place through views", "changing buffers"], zoo.MODELS)
)
def test_outputs_norms_and_sgd_steps_equal_pytorchs(name):
    (net, x), (twin, _), y = made(name), made(name), floats(2)
    model = jg.from_torch(net, x)
    assert_close(jg.predict(model, x), call(twin.eval(), x).detach())
    assert_close(jg.grad_norms(model, x, y).norm, norms_by_backward(twin, x, y))

    optimizer = torch.optim.SGD(twin.train().parameters(), 0.05, weight_decay=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        F.mse_loss(call(twin, x), y).backward()
        optimizer.step()
    sgd = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.05))
    jg.fit(model, x, y, epochs=3, batch_size=zoo.ROWS, shuffle=False, optimizer=sgd)
    live.write_back(model, net)
    torch.testing.assert_close(net.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)


AT_TIES = [
    lambda h, low, high: h.clamp(0, 2),
    lambda h, low, high: h.clamp(min=0),
    lambda h, low, high: h.clamp_max(2),
    lambda h, low, high: h.clone().clamp_(1, 1),
    lambda h, low, high: h.clip(2, 0),
    lambda h, low, high: h.long().clamp(0.5, 2),
    lambda h, low, high: h.clamp_min(low),
    lambda h, low, high: h.clamp(max=high),
    lambda h, low, high: h.clamp(low, high),
    lambda h, low, high: h.clamp(low.detach(), low),  # Torch 2.13 loses the lower gradient.
    lambda h, low, high: h.clamp(high, low),
    lambda h, low, high: torch.fmax(h, low),
    lambda h, low, high: torch.fmin(h, high),
    lambda h, low, high: torch.fmax(h, torch.full_like(h, torch.nan)),
]


@pytest.mark.slow
def test_gradients_at_ties_are_those_of_the_installed_torch(tmp_path):
    def forward(m, x):
        # Each case has parameters of its own, so that no two faults can cancel.
        operands = zip(AT_TIES, x + m.shift[:, None], m.low, m.high, strict=True)
        return torch.cat([case(h, low, high) for case, h, low, high in operands], 1)

    count = len(AT_TIES)
    fills = {"shift": 0.0, "low": 0.0, "high": 2.0}
    net = Net(forward, **{k: nn.Parameter(torch.full((count, 5), v)) for k, v in fills.items()})
    x, y = torch.tensor([[-1.0, 0, 1, 2, 3]]), torch.full((1, 5 * count), 9.0)
    F.mse_loss(net(x), y).backward()
    jg.save(jg.from_torch(net, x), tmp_path / "model")
    for model in (net, jg.load(tmp_path / "model")):
        gradients = jg.grads(model, x, y)
        for name in fills:
            assert_close(gradients[name][0], getattr(net, name).grad)


@pytest.mark.slow
def test_a_classifier_of_torchvision():
    if importlib.util.find_spec("torchvision") is None:
        pytest.skip("torchvision is not installed.")
    from benchmarks.pytorch import torch_models

    net, x = torch_models.classifier("squeezenet1_1")
    outputs, _ = torch_models.by_backward(net, x, torch.zeros(len(x), dtype=torch.long))
    assert_close(jg.predict(net, x), outputs)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda y, h: (y,),
        lambda y, h: {"hidden": h, "logits": y},
        lambda y, h: zoo.Pair(h, y),
        lambda y, h: zoo.Record(y),
        lambda y, h: y[:, None, :, None].squeeze(),
    ],
)
def test_forms_of_output(wrap):
    net, x = Net(lambda m, x: wrap(skip(m, x), x)), floats(3)
    graph = live.graph_of(net, x.numpy(), training=False)
    assert_close(graph(x[:1].numpy()), skip(net, x[:1]).detach())


@pytest.mark.parametrize(
    ("net", "example", "shape", "dtype"),
    [
        (nn.Embedding(5, 2), np.uint8([1, 4]), (), "int64"),
        (nn.Linear(2, 1), np.int32([[1, 2]]), (2,), "float32"),
        (nn.Linear(2, 1).double(), np.zeros((0, 2), np.float16), (2,), "float64"),
        (nn.Linear(1, 3), np.array([np.nan, 1, 2, 3]), (1,), "float32"),
        (nn.Linear(2, 1), np.ones((1, 2), bool), (2,), "float32"),
    ],
)
def test_the_form_that_the_module_takes_is_found(net, example, shape, dtype):
    (input,) = definition_of(live.graph_of(net, example, training=False)).inputs
    assert (input.shape, input.dtype) == (shape, dtype)


def test_an_example_may_be_a_frame_and_a_chain_stays_a_chain():
    frame = pytest.importorskip("pandas").DataFrame(floats(3).numpy(), columns=list("abc"))
    net = Net(skip)
    assert_close(jg.predict(jg.from_torch(net, frame), frame), net(floats(3)).detach())
    assert jg.from_torch(nn.Linear(3, 1), frame)._steps == jg.from_torch(nn.Linear(3, 1))._steps
    with pytest.raises(ValueError, match=r"from_torch\(module, example\)"):
        jg.from_torch(net)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # torch's own, as it imports a compiler.
@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda net: torch.compile(net, backend="eager")])
def test_wrappers_keep_their_names(wrap):
    net, x = Net(skip), floats(3)
    graph = live.graph_of(wrapped := wrap(net), x.numpy(), training=False)
    assert [each.path for each in definition_of(graph).tensors] == list(wrapped.state_dict())
    assert_close(graph(x.numpy()), net(x).detach())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions_are_read_as_float32(dtype):
    net, x = Net(lambda m, x: skip(m, x.to(dtype)).float()).to(dtype), floats(3)
    graph = live.graph_of(net, x.numpy(), training=False)
    assert_close(graph(x.numpy()), skip(net.float(), x).detach())


def test_devices_and_dtypes_that_forward_names():
    def forward(m, x):
        assert x.dtype == torch.float32  # So it is checked in float32.
        return skip(m, x.cuda().type(torch.FloatTensor)) + torch.ones(2, device="cuda").to("cuda:0")

    net, x = Net(forward), floats(3)
    graph = live.graph_of(net, x.numpy(), training=False)
    assert_close(graph(x.numpy()), skip(net, x).detach() + 1)


def test_checkpointing_only_saves_memory():
    from torch.utils.checkpoint import checkpoint

    net = Net(lambda m, x: checkpoint(skip, m, x, use_reentrant=False))
    x, y = floats(3), floats(2)
    assert_close(jg.grad_norms(jg.from_torch(net, x), x, y).norm, norms_by_backward(net, x, y))


def test_random_layers_are_checked_on_torchs_draws_and_then_draw_their_own():
    def noisy(m, x):
        h = m.drop(m.attention(*[m.a(x)[:, None]] * 3)[0][:, 0])
        if m.training:
            h = h * h.new_empty(len(h), 1).bernoulli_(0.8) + torch.randn_like(h)
        return m.b(h)

    attention = nn.MultiheadAttention(4, 1, dropout=0.5, batch_first=True)
    net, x = Net(noisy, drop=nn.Dropout(inplace=True), attention=attention), floats(3).numpy()
    model = jg.from_torch(net, x)
    assert not np.array_equal(model(x), model(x))
    assert_close(jg.predict(model, x), net.eval()(floats(3)).detach())


def test_to_torch_gives_a_checked_copy():
    (net, x), like = made("tabular"), zoo.MODELS["tabular"]()[0]
    net(**x)
    model, before = jg.from_torch(net, x), copy.deepcopy(like.state_dict())
    back = jg.to_torch(model, like=like)
    assert not back.training
    torch.testing.assert_close(back.state_dict(), net.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(like.state_dict(), before, rtol=0, atol=0)
    like.run = lambda m, **x: 2 * zoo.tabular(m, **x)
    with pytest.raises(ValueError, match="it and `like` differ in the output"):
        jg.to_torch(model, like=like)
    like.shop = nn.Embedding(6, 2)
    with pytest.raises(ValueError, match=r"no tensor 'shop\.weight' of shape \(5, 2\)"):
        jg.to_torch(model, like=like)
    like.more = nn.PReLU()
    with pytest.raises(ValueError, match=r"lacks the 'more\.weight' of `like`"):
        jg.to_torch(model, like=like)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.slow
def test_a_frozen_encoder_with_padding():
    def forward(m, tokens, padding):
        h = m.encoder(m.embedding(tokens), src_key_padding_mask=padding)
        return m.b(h[:, 0] if m.first_only else h.mean(1))

    embedding, encoder = nn.Embedding(9, 4), zoo.encoder()
    net = Net(forward, embedding=embedding.requires_grad_(False), encoder=encoder, first_only=True)
    x = zoo.padded_tokens() | {"padding": torch.arange(5) > ids(3, 1)}
    example = {name: each.numpy() for name, each in x.items()}
    encoder.requires_grad_(False)
    assert_close(live.graph_of(net, example, training=False)(**example), net.eval()(**x).detach())
    net.first_only = False  # torch's fast path puts zeros at the padding, and the mean reads them.
    with pytest.raises(ValueError, match=r"'encoder'.*enable_nested_tensor=False"):
        live.graph_of(net, example, training=False)
