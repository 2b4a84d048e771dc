"""A Flax model that keeps state outside its variables, where a compiled step cannot move it."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxgrad as jg
from tests import habits
from tests.helpers import assert_close, slow_except, table

X, Y = table(8)


class Dropping(nnx.Module):
    def __init__(self, habit):
        self.a, self.b = (nnx.Linear(3, width, rngs=nnx.Rngs(0)) for width in (3, 1))
        self.held, self.asks = habit()
        self.deterministic = False

    def __call__(self, x):
        return self.b(x if not self.deterministic and self.asks(self) else self.a(x))


@pytest.mark.filterwarnings("ignore:Python iterable type")  # JAX's, as Flax stores an iterator.
@pytest.mark.parametrize("name", habits.STATE)
def test_fit_refuses_state(name):
    habit, path = habits.STATE[name]
    with pytest.raises(ValueError, match=f"{path}.*every step would see the same"):
        jg.fit(nnx.Sequential(Dropping(habit)), X, Y, epochs=1)


@pytest.mark.parametrize("name", slow_except(["tally"], habits.HARMLESS))
def test_logs_tallies_and_caches_are_no_state(name):
    model, plain = Dropping(habits.HARMLESS[name]), Dropping(lambda: (None, lambda m: False))
    assert_close(*(jg.fit(each, X, Y, epochs=2).train_loss for each in (model, plain)))


@pytest.mark.parametrize("name", slow_except(["unseeded"], habits.DOUBTFUL))
def test_what_may_be_state_warns(name):
    habit, path = habits.DOUBTFUL[name]
    with pytest.warns(UserWarning, match=f"{path}.*compiles one call"):
        jg.fit(Dropping(habit), X, Y, epochs=1)


def test_state_in_evaluation_mode_warns():
    model = nnx.Sequential(lambda x: x * (habits.RNG.random() > habits.RARELY))
    with pytest.warns(UserWarning, match="RNG.*compiles one call"):
        assert_close(jg.predict(model, X), X)


class WarmingUp(Dropping):
    def __call__(self, x):
        if not self.deterministic:
            self.held += 1
        return self.b(x) * jnp.minimum(self.held / 10, 1)


class Noisy(Dropping):
    def __call__(self, x):
        if not self.deterministic:
            self.held, key = jax.random.split(self.held)
            x += jax.random.normal(key, x.shape)
        return self.b(x)


@pytest.mark.parametrize(
    ("kind", "start"), [(WarmingUp, int), (WarmingUp, jnp.float32), (Noisy, jax.random.key)]
)
def test_an_attribute_that_is_no_variable_is_refused(kind, start):
    with pytest.raises(ValueError, match=r"'held'.*nnx\.Variable"):
        jg.fit(kind(lambda: (start(0), None)), X, Y, epochs=1)


@pytest.mark.slow
def test_an_array_that_each_call_makes_anew_is_no_state():
    class Noting(Dropping):
        def __call__(self, x):
            self.held = self.a(x)
            return self.b(self.held)

    model, plain = Noting(lambda: (jnp.zeros(3), None)), Dropping(lambda: (None, lambda m: False))
    assert_close(*(jg.fit(each, X, Y, epochs=2).train_loss for each in (model, plain)))


@pytest.mark.slow
def test_a_count_in_a_variable_goes_on():
    def counts(m):
        m.held = nnx.Variable(m.held[...] + 1)

    model = Dropping(lambda: (nnx.Variable(jnp.zeros(())), counts))
    jg.fit(model, X, Y, epochs=3)
    assert model.held[...] == 3
