"""Reading a module changes nothing that another thread, or the user's next line, could notice."""

import ast
import builtins
import contextlib
import functools
import logging
import random
import re
import threading
import warnings

import numpy as np
import pytest

import jaxgrad as jg
from tests.helpers import ROOT, assert_close

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from jaxgrad._torch.modules import copy_of  # noqa: E402
from tests.pytorch.zoo import Net, floats, skip, twin  # noqa: E402

X, Y = floats(3), floats(2)


@contextlib.contextmanager
def beside(action):
    """Another thread repeats `action` throughout."""
    stop, results = threading.Event(), []

    def repeat():
        while not stop.wait(1e-5):
            results.append(action())

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield results
    finally:
        stop.set()
        thread.join()


def state_of_the_process():
    return (
        builtins.len,
        dict(vars(nn.Module)),
        dict(vars(nn.modules.transformer)),
        torch.get_num_threads(),
        torch.get_rng_state().tolist(),
        torch.compiler.is_compiling(),
        torch.utils._python_dispatch.is_in_torch_dispatch_mode(),
        torch.distributions.Distribution._validate_args,
        logging.root.manager.disable,
        (id(warnings.filters), len(warnings.filters), warnings.showwarning),
    )


@pytest.mark.parametrize("is_chain", [False, True])
def test_nothing_is_changed_even_while_the_forward_runs(is_chain):
    seen = []

    def forward(m, x):
        seen.append(state_of_the_process())
        h = F.dropout(m.a(x), 0.5, m.training)
        return m.b(h if is_chain else h + (torch.randn_like(h) if m.training else 0))

    net = Net(forward)
    jg.to_torch(jg.from_torch(net, X), like=net)  # What torch imports may add a filter of its own.
    jg.clear_cache()
    seen.clear()
    before = state_of_the_process()
    jg.to_torch(jg.from_torch(net, X), like=net)
    assert len(seen) > 5 and all(each == before for each in [*seen, state_of_the_process()])


@pytest.mark.slow
def test_another_threads_draws_are_its_own():
    def forward(m, x):
        h = m.lstm(m.a(x)[:, None])[0][:, 0]
        if m.training:
            h = torch.native_dropout(h, 0.3, True)[0] + torch.rand(len(h), 1) + torch.randn_like(h)
        return m.b(h)

    nets = Net(forward, lstm=nn.LSTM(4, 4, 2, dropout=0.5, batch_first=True)), nn.Dropout()
    torch.manual_seed(7)
    with beside(lambda: torch.randn(1).item()) as drawn:
        for net in nets:
            jg.to_torch(jg.from_torch(net, X), like=net)
    torch.manual_seed(7)
    assert len(drawn) > 10 and drawn == [torch.randn(1).item() for _ in drawn]


def test_another_threads_python_draws_are_not_blamed_on_the_module():
    plain = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    with beside(lambda: (random.random(), np.random.rand())):  # noqa: NPY002
        for _ in range(10):
            assert_close(jg.predict(plain, X), plain(X).detach())
        for draw in (random.random, np.random.rand, np.random.randn):
            with pytest.raises(ValueError, match="Python's or NumPy's random"):
                jg.predict(Net(lambda m, x, draw=draw: skip(m, x) * (draw() < 20)), X)


def test_another_threads_forward_runs_while_a_chain_is_read():
    other = nn.Linear(3, 1)
    with beside(lambda: other(X).shape) as shapes:
        for width in range(1, 4):
            jg.from_torch(nn.Sequential(nn.Linear(3, width), nn.ReLU()))
    assert set(shapes) == {(len(X), 1)}


@pytest.mark.parametrize("convert", [jg.from_torch, lambda net: jg.predict(net, X)])
def test_ctrl_c_leaves_nothing_behind(convert):
    def interrupted(m, x):
        m.a(x)
        raise KeyboardInterrupt

    net = Net(interrupted)
    before = state_of_the_process()
    with pytest.raises(KeyboardInterrupt):
        convert(net)
    assert state_of_the_process() == before and torch.is_grad_enabled()
    assert torch._C._len_torch_function_stack() == torch._C._len_torch_dispatch_stack() == 0


def test_the_forwards_own_warnings_and_log_records_arrive(caplog):
    def forward(m, x):
        logging.getLogger("mine").warning("logged")
        warnings.warn("warned", stacklevel=1)
        return skip(m, x)

    with pytest.warns(UserWarning, match="warned"):
        jg.predict(Net(forward), X)
    assert "logged" in caplog.text


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_a_cache_of_the_forwards_own_is_filled_as_its_own_call_would(dtype):
    def table():
        return (torch.arange(4) / 3).to(dtype)[None].repeat(4, 1), torch.ones(1, dtype=torch.double)

    cached = functools.cache(table)
    net = Net(lambda m, x: m.b(m.a(x) @ cached()[0]) * cached()[1].to(x.dtype)).to(dtype)
    found = jg.predict(net, X)
    torch.testing.assert_close(cached(), table(), rtol=0, atol=0)
    net.double()  # jaxgrad does not round to bfloat16 between layers, so nor may the oracle.
    assert_close(found, net.b(net.a(X.double()) @ table()[0].double()).detach())


def test_a_cache_by_the_size_of_the_batch_is_refused_and_left_right():
    ones = functools.cache(lambda rows: torch.ones(rows, 1, dtype=torch.bfloat16))
    net = Net(lambda m, x: skip(m, x) * ones(len(x))).bfloat16()
    with pytest.raises(ValueError, match="something else for 4 rows"):
        jg.predict(net, X)
    for rows in range(1, len(X)):
        assert net(X[:rows].bfloat16()).dtype == torch.bfloat16


def test_a_default_device_is_set_aside_and_stays():
    made = functools.cache(lambda: torch.zeros(4))
    net, chain = Net(lambda m, x: m.b(m.a(x) + torch.arange(4))), nn.Linear(3, 2)
    expected, caching = net(X).detach(), Net(lambda m, x: m.b(m.a(x) + made()))
    torch.set_default_device("meta")
    try:
        found = jg.predict(net, X)
        jg.fit(net, X, Y, epochs=1)
        back = jg.to_torch(jg.from_torch(chain), like=twin(chain))
        with pytest.raises(ValueError, match="does not hold dense, real numbers"):
            jg.predict(caching, X)
        assert torch.zeros(1).is_meta and made().is_meta
    finally:
        torch.set_default_device(None)
    assert_close(found, expected)
    torch.testing.assert_close(back.state_dict(), chain.state_dict(), rtol=0, atol=0)


def test_a_tensor_leaves_its_device_before_it_is_widened():
    class OnApplesGpu(torch.Tensor):
        def to(self, *args, **kwargs):
            raise TypeError("Cannot convert a MPS Tensor to float64.")

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    assert copy_of(X.as_subclass(OnApplesGpu), torch.float64).dtype == torch.float64


def test_torchs_private_names_are_in_one_file():
    found = {}
    for path in (ROOT / "jaxgrad").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        imported = [
            f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".")
            for node in nodes
            if isinstance(node, ast.Import | ast.ImportFrom)
            for alias in node.names
        ]
        names = [name for name in imported if name.partition(".")[0] == "torch"]
        # Where torch is at hand, any object may be one of its own.
        if names or path.parent.name == "_torch":
            names += [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)]
        others = (re.sub(r"\b(self|sys)\._|\._replace\b", "", name) for name in names)
        if private := [name for name in others if re.search(r"\._[^_]", name)]:
            found[path.name] = private
    assert "torch._decomp.decomposition_table" in found.pop("compat.py")
    assert not found
