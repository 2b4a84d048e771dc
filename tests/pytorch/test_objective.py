"""`Objective`, in torch and in Flax, against PyTorch's own loop."""

import copy
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxgrad as jg
from tests.helpers import assert_close, slow_except, table

torch = pytest.importorskip("torch")
nn = torch.nn

X, Y = map(torch.from_numpy, table(12, 2))
EDGE = torch.tensor([[0.0, 0.5], [1.0, 0.5]], requires_grad=True)


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 6), *middle, nn.Tanh(), nn.Linear(6, 1))


def slope(u, x):
    return torch.autograd.grad(u, x, torch.ones_like(u), create_graph=True)[0]


def penalty(model, x, y):
    return (model(x)[:, 0] - y) ** 2 + 0.1 * sum(p.square().sum() for p in model.parameters())


def eikonal(model, x, y):
    u = model(x.requires_grad_())
    return (slope(u, x).norm(dim=1) - 1) ** 2 + (u[:, 0] - y).abs()


def poisson(model, x, y):
    x = x.detach().requires_grad_()
    first = slope(model(x), x)
    laplacian = sum(slope(first[:, i], x)[:, i] for i in range(2))
    return (laplacian + torch.sin(x).prod(dim=1)) ** 2 + model(x.round())[:, 0] ** 2


def penalty_in_jax(model, x, y):
    weights = jax.tree.leaves(nnx.state(model, nnx.Param))
    return (model(x)[:, 0] - y) ** 2 + 0.1 * sum(jnp.sum(each**2) for each in weights)


def eikonal_in_jax(model, x, y):
    norms = jnp.linalg.norm(jax.grad(lambda x: model(x).sum())(x), axis=1)
    return (norms - 1) ** 2 + jnp.abs(model(x)[:, 0] - y)


def poisson_in_jax(model, x, y):
    hessians = jax.vmap(jax.hessian(lambda point: model(point[None])[0, 0]))(x)
    laplacian = jnp.trace(hessians, axis1=1, axis2=2)
    return (laplacian + jnp.sin(x).prod(axis=1)) ** 2 + model(x.round())[:, 0] ** 2


def columns(model, x, y):
    a, b = x[:, :1].clone(), x[:, 1:]
    a.requires_grad = True
    u = model(torch.cat([a, b.requires_grad_()], dim=1))
    by_a, by_b = torch.autograd.grad(u.sum(), (a, b), create_graph=True)
    return (by_b + u * by_a - 0.1 * slope(by_a, a)) ** 2


def fixed_points(model, x, y):
    own = torch.linspace(0, 1, 6, requires_grad=True)
    edges = slope(model(EDGE), EDGE).square().sum() + slope(model(own.view(3, 2)), own).sum()
    return (model(x)[:, 0] - y) ** 2 + edges


def adversarial(model, x, y):
    moved = x.clone().requires_grad_()
    (worst,) = torch.autograd.grad((model(moved)[:, 0] - y).square().sum(), moved)
    return (model(x + 0.1 * worst.sign() + 0.1 * worst)[:, 0] - y) ** 2


def hidden(model, x, y):
    h = model[0](x.requires_grad_())
    alias = h.view_as(h)
    u = model[1:](alias) * h.sum(1, keepdim=True)
    by_x, by_alias = torch.autograd.grad(u.sum(), [x, alias], create_graph=True)
    return by_x.square().sum(1) + by_alias.square().sum(1)


def backward_each(net, function, y):
    net, values, norms = copy.deepcopy(net).eval(), [], []
    for i in range(len(X)):
        net.zero_grad()
        loss = function(net, X[i : i + 1].clone(), None if y is None else y[i : i + 1]).mean()
        loss.backward()
        values.append(loss.item())
        norms.append(sum(p.grad.square().sum() for p in net.parameters() if p.grad is not None))
    return values, np.sqrt(norms)


def sgd(net):
    return torch.optim.SGD(net.parameters(), 0.05, momentum=0.5, weight_decay=0.1)


def in_pytorch(net, function, batches):
    optimizer = sgd(net := copy.deepcopy(net))
    for x, y in batches:
        optimizer.zero_grad()
        function(net, x.clone(), y).mean().backward()
        optimizer.step()
    return net


def halves(y):
    return [(X[part], None if y is None else y[part]) for part in (slice(6), slice(6, None))]


def assert_same_state(net, expected):
    for name, tensor in expected.state_dict().items():
        assert_close(net.state_dict()[name].numpy(), tensor.numpy())


def assert_like_pytorch(net, function, y):
    values, norms = backward_each(net, function, y)
    scores = jg.grad_norms(net, X, y, loss=jg.Objective(function))
    assert_close(scores.loss, values)
    assert_close(scores.norm, norms)
    expected, loss = in_pytorch(net, function, halves(y)), jg.Objective(function)
    jg.fit(net, X, y, loss=loss, optimizer=sgd(net), epochs=1, batch_size=6, shuffle=False)
    assert_same_state(net, expected)


@pytest.mark.parametrize(
    "function",
    slow_except([poisson], [penalty, eikonal, poisson, columns, fixed_points, adversarial, hidden]),
)
def test_norms_and_steps_are_pytorchs(function):
    assert_like_pytorch(network(), function, None if function is poisson else Y)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "in_jax"),
    [(penalty, penalty_in_jax), (eikonal, eikonal_in_jax), (poisson, poisson_in_jax)],
)
def test_norms_and_steps_in_flax_are_pytorchs(function, in_jax):
    net, loss = network(), jg.Objective(in_jax)
    model = jg.from_torch(net)
    assert_close(jg.grad_norms(model, X, Y, loss=loss).norm, backward_each(net, function, Y)[1])
    optimizer = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.05, momentum=0.5))
    jg.fit(model, X, Y, loss=loss, optimizer=optimizer, epochs=1, batch_size=6, shuffle=False)
    assert_same_state(jg.to_torch(model, like=net), in_pytorch(net, function, halves(Y)))


@pytest.mark.slow
def test_batch_norm_under_a_derivative_is_pytorchs_and_counts_each_call_once():
    assert_like_pytorch(network(nn.BatchNorm1d(6)), eikonal, Y)


@pytest.mark.slow
@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.LayerNorm])
def test_a_gradient_that_pytorch_gets_wrong_is_refused(norm):
    net = network(norm(6)).double()
    weight, loss = net[0].weight, lambda: poisson(net, X.double(), None).mean()
    try:
        claimed, before = torch.autograd.grad(loss(), weight)[0][0, 0], loss()
    except RuntimeError:  # Later releases of torch refuse it, and jaxgrad passes that on.
        with pytest.raises(RuntimeError, match="does not support 3rd"):
            jg.fit(net.float(), X, loss=jg.Objective(poisson), epochs=1)
        return
    weight.data[0, 0] += 1e-7
    if torch.isclose(claimed, (loss() - before) / 1e-7, rtol=1e-3):
        pytest.skip("This release of torch has it right.")
    with pytest.raises(ValueError, match="PyTorch's own gradient is wrong through LayerNorm"):
        jg.fit(net.float(), X, loss=jg.Objective(poisson), epochs=1)


@pytest.mark.slow
def test_a_derivative_sees_the_dropout_of_its_own_call():
    def gap(model, x, y):  # Without a bias, the model is linear.
        u = model(x.requires_grad_())
        return (slope(u, x) * x).sum(1) - u[:, 0]

    net = nn.Sequential(nn.Linear(2, 9, bias=False), nn.Dropout(0.5), nn.Linear(9, 1, bias=False))
    assert abs(jg.fit(net, X, loss=jg.Objective(gap), epochs=1).train_loss[0]) < 1e-6


class Diffusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.rate = network(), nn.Parameter(torch.tensor(0.5))

    def forward(self, x, t):
        return self.net(torch.cat([x, t], dim=1))


def heat(model, x, y):
    at, t = (each.requires_grad_() for each in x.split(1, dim=1))
    u = model(at, t)
    return (slope(u, t) - model.rate * slope(slope(u, at), at)) ** 2


@pytest.mark.slow
def test_a_run_trains_what_only_the_objective_reads_and_saves_what_predicts(tmp_path):
    net, seen, inputs = Diffusion(), [], {"x": X[:, :1], "t": X[:, 1:]}
    expected = in_pytorch(net, heat, 2 * halves(None))
    options = {"epochs": 2, "batch_size": 6, "shuffle": False, "checkpoint": tmp_path / "run"}
    options |= {"loss": jg.Objective(heat), "validation": (X[:5], None)}
    stop = lambda epoch: seen.append(jg.predict(epoch.model, inputs)) or True
    jg.fit(net, X, optimizer=sgd(net), on_epoch=stop, **options)
    assert_close(seen[0], net(**inputs).detach())
    net = Diffusion()
    history = jg.fit(net, X, optimizer=sgd(net), **options)
    assert_same_state(net, expected)
    assert_close(history.val_loss[-1], heat(net, X[:5], None).mean().item())
    assert_close(jg.predict(jg.load(tmp_path / "run"), inputs), net(**inputs).detach())


@pytest.mark.slow
def test_a_loader_and_metrics():
    def contrast(model, x, y):
        return -(model(x) * y).log_softmax(dim=1).diagonal()

    data, net = torch.utils.data.TensorDataset(X, Y), network()
    collate = lambda items: torch.utils.data.default_collate(items)
    loader = torch.utils.data.DataLoader(data, batch_size=8, collate_fn=collate)
    expected = in_pytorch(net, contrast, loader)
    metrics = {"mse": "mse", "size": jg.Objective(penalty)}
    options = {"epochs": 1, "validation": (X[:5], Y[:5]), "metrics": metrics}
    history = jg.fit(net, loader, loss=jg.Objective(contrast), optimizer=sgd(net), **options)
    assert_close(net[0].weight.detach(), expected[0].weight.detach())
    assert_close(history.val_loss[0], contrast(net, X[:5], Y[:5]).mean().item())
    assert_close(history.metrics["mse"][0], (net(X[:5])[:, 0] - Y[:5]).square().mean().item())
    assert_close(history.metrics["size"][0], penalty(net, X[:5], Y[:5]).mean().item())


@pytest.mark.slow
def test_a_parameter_outside_the_model_is_said_not_to_train():
    net, rate = network(), nn.Parameter(torch.tensor(0.3))
    loss = jg.Objective(lambda model, x, y: rate * net(x) + model(EDGE).sum())
    with pytest.raises(UserWarning, match=r"will not train them: 'tensor of shape \(\)'\. "):
        jg.fit(net, X, loss=loss, epochs=1)
    rate.requires_grad_(False)
    expected = loss.f(net, X, None).mean().item()
    assert_close(jg.fit(net, X, loss=loss, epochs=1).train_loss[0], expected)


def forgetful(model, x, y):
    u = model(x.requires_grad_())
    return torch.autograd.grad(u.sum(), x)[0].sum(1) + u[:, 0]


MISTAKES = [
    (lambda model, x, y: penalty(model, x, y).mean(), "gives a scalar. It must give one"),
    (lambda model, x, y: slope(model(x), x), "the Objective, which fails.*not require grad"),
    (lambda model, x, y: model(x).sum().backward(), "Take a derivative by torch.autograd.grad"),
    (lambda model, x, y: model(x + random.random()), "NumPy's random numbers"),
    (lambda model, x, y: torch.func.vmap(model)(x), "Cannot convert torch.func"),
    (lambda model, x, y: model(x.requires_grad_()) * slope(model(x), x)[:, 0], "against all rows"),
    (forgetful, "Pass it create_graph=True"),
    (lambda model, x, y: model(x - x.mean(0)), "depends on other rows"),
    (lambda model, x, y: model(x + torch.randn_like(x)).softmax(0), "depends on other rows"),
]


@pytest.mark.filterwarnings("ignore:The model draws")
@pytest.mark.parametrize(("function", "message"), slow_except(MISTAKES[:3], MISTAKES))
def test_mistakes_are_named(function, message):
    with pytest.raises((ValueError, UserWarning), match=message):
        jg.grad_norms(network(), X, Y, loss=jg.Objective(function))


@pytest.mark.slow
def test_weight_decay_reaches_what_pytorch_gives_a_gradient_of_zeros():
    def steepness(model, x, y):
        u = model(x.requires_grad_())
        return slope(u if model.training else u * model.gain, x).square().sum(1)

    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 6), nn.ReLU(), nn.Linear(6, 1))
    net.gain = nn.Parameter(torch.ones(()))
    before, expected = net[0].bias.clone(), in_pytorch(net, steepness, halves(None))
    options = {"optimizer": sgd(net), "epochs": 1, "batch_size": 6, "shuffle": False}
    jg.fit(net, X, loss=jg.Objective(steepness), **options)
    assert_same_state(net, expected)
    assert (net[0].bias != before).all() and net.gain == 1
