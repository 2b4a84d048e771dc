"""A plain chain of layers converts both ways, and scores and trains as it does in PyTorch."""

import numpy as np
import optax
import pytest

import jaxgrad as jg
from tests.helpers import assert_close, mlp, slow_except, table

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from tests.pytorch.zoo import twin  # noqa: E402


class Net(nn.Module):
    def __init__(self, forward=lambda m, x: m.model(x), **layers):
        super().__init__()
        self.run = forward
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.run(self, x)


def batch_norm_net(depth=5, width=64):
    torch.manual_seed(0)
    layers = []
    for inputs in [3] + [width] * (depth - 1):
        layers += [nn.Linear(inputs, width), nn.BatchNorm1d(width), nn.LeakyReLU()]
    return Net(model=nn.Sequential(*layers, nn.Linear(width, 1, bias=False)))


def train(net, x, y, batch_size, epochs, **sgd):
    optimizer = torch.optim.SGD(net.train().parameters(), **sgd)
    for _ in range(epochs):
        for xb, yb in zip(*(torch.tensor(a).split(batch_size) for a in (x, y)), strict=True):
            optimizer.zero_grad()
            F.mse_loss(net(xb)[:, 0], yb).backward()
            optimizer.step()
    return net.eval()


@pytest.mark.slow
def test_losses_and_norms_equal_one_backward_an_example(optimized):
    x, y = table(100)
    net = train(batch_norm_net(), x, y, 50, 10, lr=0.01)
    model, expected = jg.from_torch(net), []
    net.double()
    for row, target in zip(torch.tensor(x).double(), torch.tensor(y).double(), strict=True):
        net.zero_grad()
        loss = F.mse_loss(net(row[None])[0, 0], target)
        loss.backward()
        whole = torch.cat([p.grad.ravel() for p in net.parameters()]).norm()
        expected.append([loss.item(), whole.item(), net.model[3].weight.grad.norm().item()])
    losses, whole, one = np.array(expected).T
    assert_close(jg.losses(model, x, y), losses)
    assert_close(jg.grad_norms(model, x, y).norm, whole)
    assert_close(jg.grad_norms(model, x, y, wrt="model.3.weight").norm, one)


@pytest.mark.parametrize(
    ("source", "size"),
    slow_except([("from_torch", 32)], [("from_torch", 32), ("MLP", 32), ("MLP", 2048)]),
)
def test_sgd_steps_equal_pytorch_with_running_statistics(source, size, optimized):
    (x, y), like = table(4 * size), batch_norm_net(3, 16)
    model = jg.from_torch(like) if source == "from_torch" else mlp(depth=3, width=16)
    # In float64, because the rounding of PyTorch's long sums depends on its number of threads.
    exact = (x + 5).astype(np.float64), y.astype(np.float64)
    net = train(jg.to_torch(model, like=like).double(), *exact, size, 5, lr=0.01, momentum=0.9)
    options = {"batch_size": size, "shuffle": False, "optimizer": optax.sgd(0.01, 0.9)}
    jg.fit(model, x + 5, y, epochs=5, **options)
    ours = jg.to_torch(model, like=like).state_dict()
    for name, tensor in net.state_dict().items():
        if not name.endswith("num_batches_tracked"):
            np.testing.assert_allclose(ours[name], tensor, rtol=1e-4, atol=1e-5, err_msg=name)


def test_the_default_optimizer_is_pytorchs_adam():
    (x, y), net = table(32), nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    model, optimizer = jg.from_torch(net), torch.optim.Adam(net.parameters())
    for _ in range(10):
        optimizer.zero_grad()
        F.mse_loss(net(torch.tensor(x))[:, 0], torch.tensor(y)).backward()
        optimizer.step()
    jg.fit(model, x, y, epochs=10, batch_size=32)
    np.testing.assert_allclose(jg.predict(model, x), net(torch.tensor(x)).detach(), atol=1e-5)


def functional(m, x):
    x = F.leaky_relu(m.a(x.view(x.size(0), -1)), 0.2)
    x = F.dropout(m.norm(m.b(torch.tanh(m.b(x)))), 0.3, training=m.training)
    return m.c(F.gelu(x, approximate="tanh").relu_().reshape(x.shape[0], 5)).squeeze(-1)


ACTIVATIONS = [nn.ReLU(True), nn.ELU(0.5), nn.GELU(), nn.SiLU(), nn.SELU(), nn.Mish(), nn.ReLU6()]
ACTIVATIONS += [nn.Softplus(2, 1), nn.Sigmoid(), nn.Softmax(1), nn.LogSoftmax(-1), nn.Identity()]
CHAINS = {
    "lone layer": lambda: nn.Linear(3, 2),
    "activations": lambda: nn.Sequential(*(m for a in ACTIVATIONS for m in (nn.Linear(3, 3), a))),
    "norms": lambda: nn.Sequential(
        nn.BatchNorm1d(2, eps=0.1, momentum=0.5),
        nn.LayerNorm((2, 3)),
        nn.Flatten(),
        nn.Dropout(),
        nn.BatchNorm1d(6, affine=False),
        nn.LayerNorm(6, bias=False),
    ),
    "functions": lambda: Net(
        functional, a=nn.Linear(6, 5), b=nn.Linear(5, 5), norm=nn.LayerNorm(5), c=nn.Linear(5, 1)
    ),
}


@pytest.mark.parametrize("name", slow_except(["norms", "functions"], CHAINS))
def test_chains_convert_both_ways_and_through_a_file(name, tmp_path):
    torch.manual_seed(0)
    net, x = CHAINS[name](), 3 * torch.randn(20, 2, 3)
    with torch.no_grad():
        for parameter in net.parameters():
            parameter.normal_()
        net(x)
        model = jg.from_torch(net)
        assert net.training
        expected = net.eval()(x)
        assert_close(jg.predict(model, x), expected)
        np.testing.assert_array_equal(jg.to_torch(model, like=twin(net))(x), expected)
    jg.save(model, tmp_path / "m")
    np.testing.assert_array_equal(jg.predict(jg.load(tmp_path / "m"), x), jg.predict(model, x))


def test_the_copy_shares_no_memory_and_frozen_weights_stay_frozen():
    net, (x, y) = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1)), table()
    net[0].requires_grad_(False)
    model = jg.from_torch(net)
    before = jg.predict(model, x)
    net[0].bias.add_(1)
    np.testing.assert_array_equal(jg.predict(model, x), before)
    assert list(jg.grads(model, x, y)) == ["1.bias", "1.kernel"]
    with pytest.raises(ValueError, match="It is frozen"):
        jg.grads(model, x, y, wrt="0.weight")


def hooked():
    layer = nn.Linear(3, 3)
    layer.register_forward_hook(lambda m, args, out: 2 * out)
    return nn.Sequential(layer)


def patched():
    net = nn.Sequential(nn.Linear(3, 3))
    net.forward = lambda x: 10 * net[0](x)
    return net


def tied():
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    net[1].weight = net[0].weight
    return net


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (nn.Sequential(nn.Conv1d(1, 1, 1)), "'0', a Conv1d"),
        (nn.Sequential(nn.BatchNorm1d(3, momentum=None)), "momentum=None"),
        (nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))), "Parametrized"),
        (nn.Sequential(nn.Softmax(0)), "over the batch"),
        (Net(lambda m, x: x + m.a(x), a=nn.Linear(3, 3)), "'add'"),
        (Net(lambda m, x: m.a(x) * 2, a=nn.Linear(3, 3)), "'mul'"),
        (Net(lambda m, x: (m.a(x), x), a=nn.Linear(3, 3)), "'output'"),
        (Net(lambda m, x: F.dropout(x, 0.5)), "training=self.training"),
        (Net(lambda m, x: x.relu() if m.training else x), "another path"),
        (Net(lambda m, x: x if x.sum() > 0 else -x), "cannot trace"),
        (Net(lambda m, x: x.view(-1, x.size(0))), "'view'"),
        (hooked(), "hooks on '0'"),
        (patched(), "forward or call is replaced"),
        (tied(), "tied to '0.kernel'"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(net, message):
    with pytest.raises(ValueError, match=message):
        jg.from_torch(net)


def test_a_logit_loss_after_a_softmax_is_refused():
    model, x = jg.from_torch(nn.Sequential(nn.Linear(3, 2), nn.Softmax(1))), table()[0]
    for use in (
        lambda: jg.losses(model, x, np.zeros(64), loss="cross_entropy"),
        lambda: jg.expected_grad_norms(model, x, loss="cross_entropy"),
        lambda: jg.select(jg.standardized(model, x), x, 2, method="badge", loss="cross_entropy"),
    ):
        with pytest.raises(ValueError, match="ends in a softmax"):
            use()


def test_mistakes_between_the_libraries():
    with pytest.raises(ValueError, match=r"step 2 the model has relu\(\), but `like` has leaky"):
        jg.to_torch(mlp(activation="relu"), like=batch_norm_net(2, 8))
    two = jg.from_torch(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)))
    for like, message in ((tied(), "tied to"), (nn.Sequential(*[nn.Linear(3, 3)] * 2), "twice")):
        with pytest.raises(ValueError, match=message):
            jg.to_torch(two, like=like)
    for wrt in (nn.Linear(1, 1), torch.ones(1), mlp().head, 2):
        with pytest.raises(TypeError, match=r"dotted path.*'head\.kernel'"):
            jg.grad_norms(mlp(), *table(), wrt=wrt)
    with pytest.raises(TypeError, match=r"Expected a torch\.nn\.Module"):
        jg.from_torch(nn.Linear(1, 1).state_dict())
    with pytest.raises(TypeError, match=r"loader\.dataset"):
        jg.Windows(torch.utils.data.DataLoader([0]), length=1, horizon=1)


@pytest.mark.slow
def test_a_conversion_keeps_the_columns_that_a_model_was_trained_on():
    x = np.random.default_rng(0).normal(size=(8, 3))
    y, net = pytest.importorskip("pandas").DataFrame(x[:, :2], columns=["a", "b"]), nn.Linear(3, 2)
    jg.fit(net, x, y, epochs=1)
    model = jg.from_torch(net)
    for converted in (model, jg.to_torch(model, like=nn.Linear(3, 2))):
        with pytest.warns(UserWarning, match="another order"):
            jg.losses(converted, x, y[["b", "a"]])
