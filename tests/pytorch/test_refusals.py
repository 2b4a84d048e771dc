"""What a graph cannot compute is refused by name, with its layer."""

import random
import warnings

import pytest

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from jaxgrad._torch import live  # noqa: E402
from tests.pytorch.zoo import Net, floats, skip  # noqa: E402


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x)
    backward = staticmethod(lambda context, gradient: -gradient)


class Binary(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.sign())
    backward = staticmethod(lambda context, gradient: gradient)


def inner(forward, **members):
    return nn.Sequential(nn.Identity(), Net(forward, **members))


def changed(change, **members):
    net = Net(skip, **members)
    with warnings.catch_warnings(action="ignore"):
        change(net)
    return net


def remembering(m, x):
    m.hidden = m.a(x) if m.hidden is None else m.a(x) + m.hidden.detach()
    return m.b(m.hidden)


def warming_up(m, x):
    m.steps += 1
    return skip(m, x) * (m.steps > 1000)


def hooking(m, x):
    x = m.a(x)
    x.register_hook(print)
    return x


def constraining(m, x):
    m.a.weight.data = m.a.weight.data.clamp(-0.1, 0.1)
    return skip(m, x)


def behind_autograds_back(m, x):
    h = m.a(x).tanh()
    h.data.mul_(2)  # The backward of tanh reads h.
    return m.b(h)


def casting(m, x):
    with torch.autocast("cpu"):
        return skip(m, x)


def only_in_the_check(change):
    """It stands for any fault in a graph: a module is read in float32, and checked in float64."""
    gain = change.__code__.co_firstlineno  # So that no other module's check can count for it.
    return inner(lambda m, x: gain * m.b(m.a(x) if x.dtype == torch.float32 else change(m, m.a(x))))


def zeroed(net):
    for parameter in net.parameters():
        nn.init.zeros_(parameter)
    return net


class AlwaysTraining(nn.Sequential):
    def eval(self):
        return self


IN_INNER = r"in '1' \(Net\)"
CASES = {
    rf"a branch on data at `.*x\.sum\(\) > 0.*`, {IN_INNER}": lambda: inner(
        lambda m, x: x if x.sum() > 0 else -x
    ),
    rf"'item', .*depends on the data, {IN_INNER}": lambda: inner(lambda m, x: x * x.max().item()),
    rf"'index', .*depends on the data, {IN_INNER}": lambda: inner(lambda m, x: x * x[x > 0].sum()),
    rf"'numpy', .*depends on the data, {IN_INNER}": lambda: inner(
        lambda m, x: torch.tensor(x.numpy())
    ),
    rf"the operation 'special_airy_ai', {IN_INNER}": lambda: inner(
        lambda m, x: torch.special.airy_ai(x)
    ),
    rf"autograd function Reversed, {IN_INNER}": lambda: inner(
        lambda m, x: m.b(Reversed.apply(m.a(x)))
    ),
    rf"autograd function Binary, {IN_INNER}": lambda: inner(lambda m, x: Binary.apply(m.a(x))),
    "forward hooks on 'a'": lambda: changed(lambda net: net.a.register_forward_hook(print)),
    "forward hooks on 'b'": lambda: changed(lambda net: net.b.register_forward_pre_hook(print)),
    "backward hooks on 'a'": lambda: changed(lambda n: n.a.register_full_backward_hook(print)),
    r"hooks on 'a\.bias'": lambda: changed(lambda net: net.a.bias.register_hook(print)),
    rf"a hook on a tensor, {IN_INNER}": lambda: inner(hooking),
    r"'1\.hidden', which forward keeps": lambda: inner(remembering, hidden=None),
    r"'1\.steps', which forward keeps": lambda: inner(warming_up, steps=0),
    r"'1\.seen', which forward changes in evaluation": lambda: inner(
        lambda m, x: x * m.seen.add_(1), buffers={"seen": torch.zeros(())}
    ),
    r"changes the parameter '1\.a\.weight'": lambda: inner(constraining),
    rf"random operation 'dropout', {IN_INNER}": lambda: inner(lambda m, x: F.dropout(x)),
    "Python's or NumPy's random": lambda: inner(lambda m, x: x if random.random() < 2 else -x),
    r"'0' \(BatchNorm1d\), which stays in training": lambda: AlwaysTraining(nn.BatchNorm1d(3)),
    r"'0' \(BatchNorm1d\), whose result for a row": lambda: nn.Sequential(
        nn.BatchNorm1d(3, track_running_stats=False), nn.Tanh()
    ),
    r"'1\.gru' \(GRU\), whose result.*batch_first": lambda: inner(
        lambda m, x: m.gru(x[..., None])[0], gru=nn.GRU(1, 1)
    ),
    "depends on the rest of the batch, or on its size": lambda: inner(
        lambda m, x: -x if len(x) == 1 else x
    ),
    r"something else for 101 rows.*test_refusals": lambda: inner(
        lambda m, x: -x if len(x) > 100 else x
    ),
    "something else for 4 rows": lambda: inner(lambda m, x: torch.stack([m.a(row) for row in x])),
    r"torch\.autocast, in '1\.a'": lambda: inner(casting),
    "it returns no such array": lambda: inner(lambda m, x: (None, "text")),
    "not one for each row": lambda: inner(lambda m, x: x.sum()),
    r"fails on a batch of input \(3, 3\): .*mat1": lambda: nn.Linear(4, 1),
    "'weight', which a lazy layer": lambda: nn.LazyLinear(1),
    "'weight', which does not hold": lambda: nn.Linear(3, 1, device="meta"),
    r"'a' \(RecursiveScriptModule\), which is TorchScript": lambda: changed(
        lambda net: setattr(net, "a", torch.jit.script(net.a))
    ),
    "computed before the call": lambda: inner(
        lambda m, x: x * m.stale, stale=2 * torch.ones(3, requires_grad=True)
    ),
    r"differs from it in the output.*from '1' \(Net\) on": lambda: zeroed(
        only_in_the_check(lambda m, h: h.relu())
    ),
    r"differs from it in the gradient of '1\.a\.bias'": lambda: only_in_the_check(
        lambda m, h: 2 * h - h.detach()
    ),
    "differs from it in the output.*in training mode": lambda: only_in_the_check(
        lambda m, h: 2 * h if m.training else h
    ),
    "differs from it in the gradient of": lambda: inner(behind_autograds_back),
    "a branch on data.*only so in training mode": lambda: inner(
        lambda m, x: -x if m.training and torch.rand(()) < 0.5 else x
    ),
}


@pytest.mark.parametrize("message", CASES)
def test_what_cannot_be_read_is_refused_by_name(message, capfd):
    if "TorchScript" in message and not hasattr(getattr(torch, "jit", None), "script"):
        pytest.skip("This torch has no TorchScript.")
    with pytest.raises(ValueError, match=message):
        live.graph_of(CASES[message](), floats(3).numpy(), training=True)
    assert capfd.readouterr() == ("", "")


def test_a_cache_of_constants_is_not_state():
    def forward(m, x):
        if m.table is None:
            m.table = torch.arange(3) / 7
        m.rows = x.shape[1]
        return x * m.table

    net = Net(forward, table=None)
    graph = live.graph_of(net, floats(3).numpy(), training=False)
    assert net.table is None
    torch.testing.assert_close(torch.tensor(graph(floats(3).numpy()).tolist()), net(floats(3)))
