"""A module that goes on changing: its graph is never stale, and is not read twice."""

import concurrent.futures
import copy
import gc
import threading
import weakref

import jax
import numpy as np
import optax
import pytest

import jaxgrad as jg
from tests.helpers import assert_close, compiles

torch = pytest.importorskip("torch")
nn = torch.nn

from jaxgrad._aten.model import definition_of  # noqa: E402
from jaxgrad._torch import live, read  # noqa: E402
from tests.pytorch import zoo  # noqa: E402
from tests.pytorch.zoo import Net, floats, skip  # noqa: E402

X, Y = floats(3).numpy(), floats(2).numpy()


@pytest.fixture
def readings(monkeypatch):
    seen, plain = [], read.read
    monkeypatch.setattr(read, "read", lambda *args: seen.append(1) or plain(*args))
    return seen


def assert_is_current(net):
    assert_close(live.graph_of(net, X, training=False)(X), net.eval()(floats(3)).detach())


def test_a_second_round_neither_reads_nor_compiles(readings):
    net = Net(skip)
    first = live.graph_of(net, X, training=False)
    before = jg.predict(first, X)
    with torch.no_grad():
        net.b.bias += 1
    readings.clear()
    with compiles() as seen:
        assert_close(jg.predict(live.graph_of(net, 2 * X[:1], training=False), X), before + 1)
        other = live.graph_of(Net(skip), X[:0], training=False)
    assert not seen
    assert not readings
    assert definition_of(other) == definition_of(first)
    np.testing.assert_array_equal(jg.predict(first, X), before)


def test_whatever_python_reads_is_seen_anew():
    settings = {"gain": 1.0, "offsets": np.zeros(2, np.float32), "squash": torch.tanh}

    def forward(m, x):
        y = settings["squash"](skip(m, x)) * settings["gain"] * m.plain
        return y + torch.from_numpy(settings["offsets"]) + torch.tensor(m.listed)

    net = Net(forward, plain=torch.ones(2), listed=[0.0, 0.0])
    for change in (
        lambda: None,
        lambda: settings.update(gain=2.0),
        lambda: settings.update(squash=torch.sin),
        lambda: settings["offsets"].fill(3),
        lambda: net.plain.data.mul_(5),
        lambda: net.listed.__setitem__(0, 7.0),
    ):
        change()
        assert_is_current(net)


def test_freezing_tying_and_hooks_are_seen_anew():
    net = Net(lambda m, x: m.c(m.d(skip(m, x))), c=nn.Linear(2, 2), d=nn.Linear(2, 2))

    def trained():
        tensors = definition_of(live.graph_of(net, X, training=False)).tensors
        return {each.path for each in tensors if each.kind == "parameter"}

    everything = trained()
    net.a.bias.requires_grad_(False)
    net.d.weight = net.c.weight
    assert everything - trained() == {"a.bias", "d.weight"}
    net.c.register_forward_hook(lambda *args: None)
    with pytest.raises(ValueError, match="hooks on 'c'"):
        trained()


def test_a_conversion_leaves_no_mark_and_keeps_nothing_alive():
    def forward(m, x):
        m.last = m.drop(m.norm(m.a(x.mul_(2))))
        m.log.append(len(m.log))
        return m.b(m.last)

    net = Net(forward, norm=nn.BatchNorm1d(4), drop=nn.Dropout(), log=[], lock=threading.Lock())
    net(floats(3)).sum().backward()
    net.norm.eval()
    state, gradient, last = copy.deepcopy(net.state_dict()), net.b.bias.grad.clone(), net.last
    random_state, x = torch.get_rng_state(), X.copy()
    with torch.inference_mode(), torch.autocast("cpu"):
        live.graph_of(net, x, training=True)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert [layer.training for layer in net.children()] == [True, True, False, True]
    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(net.b.bias.grad, gradient)
    assert net.last is last
    assert net.log == [0]
    np.testing.assert_array_equal(x, X)

    references = [weakref.ref(each) for each in (net, net.a.weight, x)]
    del net, last, x
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_several_threads_at_once(readings):
    nets = [Net(lambda m, x: skip(m, x) * 0.123) for _ in range(2)] * 2
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        graphs = list(pool.map(lambda net: live.graph_of(net, X, training=False), nets))
    assert len(readings) == 1
    for graph, net in zip(graphs, nets, strict=True):
        assert_close(graph(X), net(floats(3)).detach())


def test_writing_back_is_in_place_and_rounds_nothing_that_did_not_change():
    def forward(m, x):
        return m.b(m.norm(m.a(x))) + m.table(x[:, 0].gt(99).long())

    net = Net(forward, norm=nn.BatchNorm1d(4), table=nn.Embedding(2, 2)).double()
    with torch.no_grad():
        for parameter in net.parameters():
            parameter += 1e-12
    net.a.requires_grad_(False)
    before, address = copy.deepcopy(net.state_dict()), net.b.weight.data_ptr()
    graph = live.graph_of(net, X, training=True)
    jg.fit(graph, X, Y, epochs=2, batch_size=zoo.ROWS)
    live.write_back(graph, net)
    assert (net.b.weight.data_ptr(), net.b.weight.dtype) == (address, torch.float64)
    assert net.norm.num_batches_tracked == 2
    assert torch.equal(net.a.weight, before["a.weight"])
    assert torch.equal(net.table.weight[1], before["table.weight"][1])
    assert_close(jg.predict(graph, X), net.eval()(floats(3).double()).detach())


def test_parameters_that_share_memory_warn():
    net = Net(skip, c=nn.Linear(4, 3))
    net.c.weight.data = net.a.weight.data.t()
    with pytest.warns(UserWarning, match=r"'c\.weight', which shares its memory with 'a\.weight'"):
        assert_is_current(net)


def on_the_default_device(net):
    return net.to("cuda" if jax.default_backend() == "gpu" else "cpu")


@pytest.mark.slow
@pytest.mark.usefixtures("accelerator")
def test_the_weights_of_a_module_on_an_accelerator_stay_there(monkeypatch):
    net = on_the_default_device(Net(skip))
    twin, address = copy.deepcopy(net).cpu(), net.b.weight.data_ptr()
    optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    nn.functional.mse_loss(twin(floats(3)), floats(2)).backward()
    optimizer.step()

    fetched, to_numpy = [], live.to_numpy
    monkeypatch.setattr(live, "to_numpy", lambda p, t: fetched.append(p) or to_numpy(p, t))
    jg.fit(net, X, Y, epochs=1, optimizer=optax.sgd(0.1))
    assert_close(jg.predict(net, X), twin(floats(3)).detach())
    assert not fetched
    assert net.b.weight.data_ptr() == address
    assert_close(net.a.weight.detach().cpu(), twin.a.weight.detach())


@pytest.mark.usefixtures("accelerator")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_graph_has_its_own_copy_of_weights_on_an_accelerator(dtype):
    net = on_the_default_device(Net(skip, buffers={"count": torch.tensor(3)})).to(dtype)
    net.a.weight.data = net.a.weight.data.t().contiguous().t()
    before = copy.deepcopy(net.state_dict())
    graph = live.graph_of(net, X, training=False, stands_in=True)
    zeros = {path: torch.zeros_like(tensor) for path, tensor in before.items()}
    net.load_state_dict(zeros)
    live.write_back(graph, net)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
