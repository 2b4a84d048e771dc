"""A conversion computes what the original does, or is refused."""

import copy
import threading
import warnings

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._models.chain import Chain, Step, steps_of
from tests.helpers import assert_close, compiles, mlp, slow_except, table

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from tests.pytorch.zoo import twin  # noqa: E402


class Net(nn.Module):
    def __init__(self, forward, **layers):
        super().__init__()
        torch.manual_seed(0)
        self.run, self.a, self.b = forward, nn.Linear(3, 3), nn.Linear(3, 1)
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.run(self, x)


def plain(m, x):
    return m.b(m.a(x).tanh())


def assert_equals_torch(net):
    """Outputs, and the first row's gradients by path."""
    model, (x, y) = jg.from_torch(net), table(4)
    net.eval()
    outputs = net(torch.tensor(x))
    assert_close(jg.predict(model, x), outputs.detach())
    (outputs[0] - float(y[0])).square().mean().backward()
    expected = {
        name.replace("weight", "kernel"): p.grad.t()
        for name, p in net.named_parameters()
        if p.grad is not None
    }
    gradients = jg.grads(model, x, y)
    assert gradients.keys() == expected.keys()
    for path in expected:
        assert_close(gradients[path][0], expected[path])
    norm = torch.cat([g.ravel() for g in expected.values()]).norm()
    assert_close(jg.grad_norms(model, x, y).norm[0], norm)


class Optional(Net):
    def forward(self, x, mask=None, *rest, squash=True, **options):
        x = self.a(x) if mask is None else self.a(x).relu()
        return self.b(x.tanh() if squash and not rest and not options else x)


class Unused(Net):
    def forward(self, x, time):
        return plain(self, x)


def test_optional_arguments_take_their_defaults():
    assert_equals_torch(Optional(None))
    assert jg.from_torch(Unused(None))._steps == jg.from_torch(Net(plain))._steps


def under(context):
    def forward(m, x):
        with context():
            x = m.a(x).tanh()
        return m.b(x)

    return forward


CUTS = {
    "no_grad": under(torch.no_grad),
    "set_grad_enabled": under(lambda: torch.set_grad_enabled(False)),
    "detach": lambda m, x: m.b(m.a(x).tanh().detach()),
    "between two uses": lambda m, x: m.b(m.a(m.a(x).tanh().detach())),
}


@pytest.mark.parametrize("name", slow_except(["no_grad"], CUTS))
def test_a_cut_gradient_stays_cut(name):
    assert_equals_torch(Net(CUTS[name]))


def test_inference_mode_cuts_and_a_cut_survives_a_file(tmp_path):
    model = jg.from_torch(Net(under(torch.inference_mode)))
    assert model._frozen == ("a.kernel", "a.bias")
    jg.save(model, tmp_path / "m")
    assert jg.load(tmp_path / "m")._steps == model._steps


def test_a_cut_behind_frozen_layers_adds_no_step():
    net = Net(under(torch.no_grad))
    net.a.requires_grad_(False)
    assert [step.op for step in jg.from_torch(net)._steps] == ["linear", "tanh", "linear"]


def in_place(m, x):
    x = m.a(x)
    x.tanh_()
    return m.b(x)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.b(x).view(-1, 1, 1).squeeze(1, 2),
        lambda m, x: torch.squeeze(m.b(x).view(-1, 1, 1), dim=[-1, 1]),
        lambda m, x: m.b(x).reshape(shape=(x.size(dim=0), 1, 1)).squeeze(axis=2),
        in_place,
    ],
)
def test_forms_of_arguments(forward):
    net, x = Net(forward), table(4)[0]
    assert_close(jg.from_torch(net)(x), net(torch.tensor(x)).detach())


def test_sizes_come_from_the_tensors():
    net = Net(plain)
    net.a.weight, net.a.bias = nn.Parameter(net.a.weight[:2]), nn.Parameter(net.a.bias[:2])
    net.b.weight = nn.Parameter(net.b.weight[:, :2])
    assert_equals_torch(net)


class Held(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        self[2].eval()


@pytest.mark.slow
def test_layers_held_in_evaluation_mode_train_as_in_pytorch():
    net, (x, y) = Held(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1)), table(8)
    model = jg.from_torch(net)
    jg.fit(model, x, y, epochs=1, batch_size=8, optimizer=optax.sgd(0.1))
    net.train()
    F.mse_loss(net(torch.tensor(x))[:, 0], torch.tensor(y)).backward()
    torch.optim.SGD(net.parameters(), 0.1).step()
    for name, tensor in jg.to_torch(model, like=twin(net)).state_dict().items():
        np.testing.assert_allclose(tensor, net.state_dict()[name], atol=1e-6, err_msg=name)
    net.zero_grad()
    net[1].requires_grad_(False)
    assert_equals_torch(net)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x)
    backward = staticmethod(lambda context, gradient: -gradient)


class AlwaysDropping(nn.Sequential):
    def eval(self):
        return self


def zeroed(net):
    for parameter in net.parameters():
        nn.init.zeros_(parameter)
    return net


def if_tensor(change):
    return Net(lambda m, x: m.b(change(m, m.a(x)) if torch.is_tensor(x) else m.a(x)))


def too_large():
    net = nn.Linear(3, 1).double()
    nn.init.constant_(net.bias, 1e300)
    return net


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Net(under(lambda: torch.autocast("cpu"))), "'a', which runs under torch.autocast"),
        (lambda: Net(lambda m, x: torch.no_grad()(torch.relu_)(m.a(x))), "'relu_'.*under no_grad"),
        (lambda: Net(lambda m, x: m.b(Reversed.apply(m.a(x)))), "gradient of 'a.bias'"),
        (lambda: zeroed(if_tensor(lambda m, x: x.relu())), "Net.*the outputs.*isinstance"),
        (lambda: if_tensor(lambda m, x: x.clamp(max=500)), "the outputs"),
        (lambda: if_tensor(lambda m, x: x.detach()), "gradient of 'a.bias'"),
        (lambda: if_tensor(lambda m, x: 2 * x if m.training else x), "in training mode"),
        (lambda: if_tensor(lambda m, x: x.mean(1) if x.ndim > 2 else x), r"shape \(2, 3\)"),
        (lambda: Net(lambda m, x: m.a(x).view(-1, 2)), "changes the number of rows"),
        (lambda: Net(lambda m, x: x.view(x.shape[1:][0], -1)), "'view'"),
        (lambda: Net(lambda m, x: torch.softmax(x, 1, torch.half)), "with these arguments"),
        (lambda: Net(lambda m, x: m.a(x) if torch.rand(()) < 2 else x), "random numbers"),
        (lambda: AlwaysDropping(nn.Dropout()), "'0', which stays in training mode"),
        (lambda: nn.Linear(3, 1, dtype=torch.complex64), "'0.kernel'.*real"),
        (lambda: nn.Linear(3, 1, device="meta"), "'0.kernel'.*real"),
        (too_large, "'0.bias'.*jax_enable_x64"),
    ],
)
def test_what_would_be_wrong_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        jg.from_torch(make())


@pytest.mark.parametrize(
    ("register", "message"),
    [
        (lambda net: net.a.register_full_backward_hook, "backward hooks on 'a'"),
        (lambda net: net.register_backward_hook, "backward hooks on 'Net'"),
        (lambda net: net.register_full_backward_pre_hook, "backward hooks on 'Net'"),
        (lambda net: net.b.bias.register_hook, "hooks on 'b.bias'"),
        (lambda net: net.b.bias.register_post_accumulate_grad_hook, "hooks on 'b.bias'"),
        (lambda net: nn.modules.module.register_module_forward_hook, "global forward hooks"),
        (lambda net: nn.modules.module.register_module_full_backward_pre_hook, "global backward"),
    ],
)
def test_hooks_that_only_log_convert_with_a_warning(register, message):
    net, x = Net(plain), torch.randn(5, 3)
    expected = jg.predict(jg.from_torch(net), x)
    with warnings.catch_warnings(action="ignore"), register(net)(lambda *args: None):
        with pytest.warns(Warning) as caught:  # torch has warnings of its own about hooks.
            model = jg.from_torch(net)
    assert any(message in str(each.message) for each in caught)
    np.testing.assert_array_equal(jg.predict(model, x), expected)


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize(
    ("register", "message"),
    [
        (lambda net: net.b.register_full_backward_hook(lambda m, g, _: (g[0] / 2,)), "on 'b'"),
        (lambda net: net.b.register_full_backward_pre_hook(lambda m, g: (-g[0],)), "on 'b'"),
        (lambda net: net.b.bias.register_hook(lambda g: g.clamp(-0.01, 0.01)), "on 'b.bias'"),
        (lambda net: nn.modules.module.register_module_forward_hook(lambda m, a, y: 2 * y), ""),
    ],
)
def test_hooks_that_change_a_result_are_refused(register, message):
    net = Net(plain)
    with register(net), pytest.raises(ValueError, match=f"hooks ?{message}: without them it diff"):
        jg.from_torch(net)


def test_a_module_that_keeps_no_graph_in_evaluation_mode():
    def frugal(m, x):
        with torch.set_grad_enabled(m.training):
            return plain(m, x)

    net, x, y = Net(frugal), torch.randn(5, 3), torch.randn(5, 3)
    norms = jg.grad_norms(jg.from_torch(net), x, y, loss=lambda p, t: p**2).norm
    same = Net(plain)
    same.load_state_dict(net.state_dict())
    expected = jg.grad_norms(jg.from_torch(same), x, y, loss=lambda p, t: p**2).norm
    np.testing.assert_array_equal(norms, expected)


def test_a_module_that_cannot_be_copied_is_refused():
    net = Net(plain)
    net.lock = threading.Lock()
    with pytest.raises(ValueError, match="cannot be copied"):
        jg.from_torch(net)


def test_parameters_that_share_memory():
    apart, net = (nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)) for _ in range(2))
    net[1].weight.data, x = net[0].weight.data, torch.randn(5, 3)
    with pytest.warns(UserWarning, match=r"'1\.kernel', which shares its memory"):
        np.testing.assert_allclose(jg.predict(jg.from_torch(net), x), net(x).detach(), atol=1e-5)
    copied = jg.to_torch(jg.from_torch(apart), like=net)
    np.testing.assert_array_equal(copied(x).detach(), apart(x).detach())


def test_the_steps_for_cuts_and_held_layers_come_back_from_a_file(tmp_path):
    norm = (("features", 3), ("eps", 1e-5), ("momentum", 0.1), ("scale", True), ("bias", True))
    steps = [
        Step("held_batch_norm", norm, "a"),
        Step("detach"),
        Step("squeeze", (("dim", (2, 3)),)),
    ]
    jg.save(Chain(steps), tmp_path / "chain")
    assert steps_of(jg.load(tmp_path / "chain")) == tuple(steps)


def test_a_module_that_cannot_be_checked_warns():
    def picky(m, x):
        assert not torch.is_tensor(x) or len(x) == 5
        return plain(m, x)

    with pytest.warns(UserWarning, match="could not be checked") as caught:
        jg.from_torch(Net(picky))
    assert caught[0].filename == __file__


def normalised(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))


def test_the_check_leaves_no_mark_and_compiles_once():
    net = normalised()
    net(torch.ones(2, 3)).sum().backward()
    net[1].eval()
    state, gradient = copy.deepcopy(net.state_dict()), net[3].bias.grad.clone()
    random_state, threads = torch.get_rng_state(), torch.get_num_threads()
    with torch.inference_mode(), torch.autocast("cpu"):
        jg.to_torch(jg.from_torch(net), like=net)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.get_num_threads() == threads
    assert [layer.training for layer in net] == [True, False, True, True]
    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(net[3].bias.grad, gradient)
    with compiles() as seen:
        jg.from_torch(normalised(1).eval())
    assert not seen


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions_convert_both_ways(dtype):
    net = normalised().to(dtype)
    back = jg.to_torch(jg.from_torch(net), like=twin(net))
    torch.testing.assert_close(back.state_dict(), net.state_dict(), rtol=0, atol=0)


def assert_converts(net):
    """By its weights: the outputs of such a network are mostly rounding in float32."""
    back = jg.to_torch(jg.from_torch(net), like=twin(net))
    torch.testing.assert_close(back.state_dict(), net.state_dict(), rtol=0, atol=0)


def test_rounding_does_not_refuse_a_chaotic_network():
    net = Net(lambda m, x: m.b(m.a(m.a(m.a(m.a(x).sin()).sin()).sin()).softmax(1)))
    nn.init.normal_(net.a.weight, std=1e5)
    assert_converts(net)


def test_rounding_does_not_refuse_a_norm_of_saturated_units():
    net = nn.Sequential(nn.ReLU6(), nn.LayerNorm(3), nn.LayerNorm(3), nn.Linear(3, 1, bias=False))
    for norm in net[1:3]:
        nn.init.constant_(norm.weight, 100)
    net[2].weight.data[0] = 1
    assert_converts(net)


class Doubled(jg.MLP):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Named(jg.MLP):
    def __call__(self, x):
        return super().__call__(jnp.asarray(x, jnp.float32))


SMALL = {"depth": 1, "width": 3, "batch_norm": False, "activation": "tanh"}


def like(forward=plain):
    return Net(forward, b=nn.Linear(3, 1, bias=False))


def test_to_torch_follows_what_the_model_computes():
    x, model = table(4)[0], Named(3, 1, **SMALL, rngs=nnx.Rngs(0))
    assert_close(model(x), jg.to_torch(model, like=like())(torch.tensor(x)).detach())
    doubled = Doubled(3, 1, **SMALL, rngs=nnx.Rngs(0))
    doubled.head.kernel[...] *= 0
    with pytest.raises(ValueError, match=r"this Doubled.*the outputs.*__call__"):
        jg.to_torch(doubled, like=like())


def test_to_torch_refuses_edits_that_like_lacks():
    model = mlp(**SMALL)
    with pytest.raises(ValueError, match=r"gradient of 'blocks\.0\.linear\.bias'"):
        jg.to_torch(model, like=like(under(torch.no_grad)))
    model.blocks[0].dropout = nnx.PReLU()
    with pytest.raises(ValueError, match="the outputs"):
        jg.to_torch(model, like=like())
    model.blocks[0].norm = nnx.LayerNorm(3, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"'blocks\.0\.norm', a LayerNorm"):
        jg.to_torch(model, like=like())


def test_like_may_reshape_only_where_values_stay():
    x, model = table(4)[0], mlp((3, 1), (1, 1), **SMALL)
    flat = jg.to_torch(model, like=like(lambda m, x: plain(m, x).squeeze(1)))
    assert_close(flat(torch.tensor(x)).detach(), model(x[..., None]).ravel())
    model = jg.from_torch(Net(lambda m, x: x.view(-1, 2, 3).softmax(1)))
    with pytest.raises(ValueError, match="the outputs"):
        jg.to_torch(model, like=Net(lambda m, x: x.view(-1, 3, 2).softmax(1)))


def test_load_says_that_a_saved_module_needs_no_like(tmp_path):
    jg.save(jg.from_torch(net := nn.Sequential(nn.Linear(2, 1))), tmp_path / "net")
    with pytest.raises(TypeError, match="loads without like"):
        jg.load(tmp_path / "net", like=net)
