"""State that a forward keeps in Python is refused, however seldom it changes a result."""

import pytest

import jaxgrad as jg
from tests import habits
from tests.helpers import assert_close, slow_except

torch = pytest.importorskip("torch")
nn = torch.nn

from jaxgrad._torch import live  # noqa: E402
from tests.pytorch.zoo import Net, floats  # noqa: E402

X, Y = floats(3).numpy(), floats(2).numpy()


class Dropping(nn.Module):
    """A chain, apart from the layer that it leaves out when its habit says so."""

    def __init__(self, habit):
        super().__init__()
        self.a, self.b = nn.Linear(3, 3), nn.Linear(3, 2)
        self.held, self.asks = habit()

    def forward(self, x):
        return self.b(x if self.training and self.asks(self) else self.a(x))


@pytest.mark.parametrize("name", habits.STATE)
def test_state_is_refused_in_a_graph_and_in_a_chain(name):
    habit, path = habits.STATE[name]
    with pytest.raises(ValueError, match=f"{path}.*only so in training mode"):
        jg.fit(Dropping(habit), X, Y, epochs=1)
    if "generator function" not in name and "iterator" not in name:  # These cannot be copied.
        with pytest.raises(ValueError, match=path):
            jg.from_torch(Dropping(habit))


@pytest.mark.slow
def test_a_module_that_was_read_without_state_does_not_vouch_for_one_with_it():
    jg.fit(Dropping(lambda: (None, lambda m: False)), X, Y, epochs=1)
    net = Dropping(habits.STATE["numpy"][0])
    with pytest.raises(ValueError, match="draws from 'held'"):
        jg.fit(net, X, Y, epochs=1)
    assert_close(jg.predict(net, X), net.eval()(floats(3)).detach())


@pytest.mark.parametrize("name", slow_except(["tally"], habits.HARMLESS))
def test_logs_tallies_and_caches_are_no_state(name):
    net = Dropping(habits.HARMLESS[name])
    for _ in range(2):
        graph = live.graph_of(net, X, training=True)
    assert_close(jg.predict(graph, X), net.eval()(floats(3)).detach())


@pytest.mark.slow
@pytest.mark.parametrize("name", habits.DOUBTFUL)
def test_what_may_be_state_warns(name):
    habit, path = habits.DOUBTFUL[name]
    for convert in (jg.from_torch, lambda net: live.graph_of(net, X, training=True)):
        with pytest.warns(UserWarning, match=f"{path}.*compiles one call"):
            convert(Dropping(habit))


@pytest.mark.slow
def test_a_draw_that_evaluation_mode_may_not_use_only_warns():
    class DrawingFirst(Dropping):
        def forward(self, x):
            skips = self.asks(self)
            return self.b(x if self.training and skips else self.a(x))

    net = DrawingFirst(habits.STATE["numpy"][0])
    with pytest.warns(UserWarning, match="held.*compiles one call"):
        assert_close(jg.predict(net, X), net.eval()(floats(3)).detach())


def counting_in_a_tensor(m, x):
    m.count.add_(1)
    return m.b(m.a(x)) * (m.count > 1000)


def counting_by_length(m, x):
    m.seen.append(1)
    return m.b(m.a(x)) * (len(m.seen) > 1000)


def gathering(m, x):
    if m.training:
        m.largest = x.abs().max()
    return m.b(m.a(x if m.training else x / m.largest))


KEPT = {
    "count": lambda: Net(counting_in_a_tensor, count=torch.zeros(())),
    "seen": lambda: Net(counting_by_length, seen=[]),
    "largest": lambda: Net(gathering, largest=torch.ones(())),
}


@pytest.mark.parametrize("name", slow_except(["seen"], KEPT))
def test_state_that_only_running_the_module_shows(name):
    with pytest.raises(ValueError, match=f"'{name}', which forward keeps"):
        live.graph_of(KEPT[name](), X, training=True)


@pytest.mark.parametrize("is_buffer", [False, True])
def test_a_chain_that_counts_in_a_tensor_is_refused(is_buffer):
    def asks(m):
        m.steps += 1
        return m.steps > 1000

    net = Dropping(lambda: (None, asks))
    (net.register_buffer if is_buffer else net.__setattr__)("steps", torch.zeros(()))
    with pytest.raises(ValueError, match="'steps', which forward keeps"):
        jg.from_torch(net)
