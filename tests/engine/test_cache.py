import dataclasses
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._base.cache import Cache
from tests.helpers import assert_close, compiles, finish, mlp, slow_except, start, table

X, Y = table()


@pytest.mark.parametrize("as_subset", slow_except([True], [False, True]))
def test_twelve_networks_compile_once(as_subset, optimized):
    x, y = table(65_536, 2)

    def work(i):
        model, n = jg.MLP(2, 1, rngs=nnx.Rngs(i)), int(65_536 * 0.6**i)
        data, rows = ((x, y), {"subset": np.arange(n)}) if as_subset else ((x[:n], y[:n]), {})
        if i % 2:  # Before training, a model is in the other mode.
            jg.predict(model, data[0], **rows)
        jg.fit(model, *data, **rows, steps=1 + i, seed=i, learning_rate=1e-3 / (1 + i))
        jg.fit(model, *data, **rows, epochs=1 + i // 4, seed=i, optimizer=optax.adamw(1e-3))
        jg.predict(model, data[0], **rows)
        jg.grad_norms(model, *data, **rows, loss=lambda p, t: jnp.abs(p - t))

    work(0)
    with compiles() as seen:
        for i in range(1, 12):
            work(i)
    assert not seen


def test_a_loss_sees_what_it_closes_over_now():
    state = {"number": 1.0, "array": np.ones(1, np.float32), "jax": jnp.ones(1)}

    def loss(p, t):
        return state["number"] * state["array"] * state["jax"] * (p - t) ** 2

    def norms():
        return jg.grad_norms(mlp(), X, Y, loss=loss).norm

    base = norms()
    state["number"] = 2.0
    assert_close(norms(), 2 * base)
    state["array"][:], state["jax"] = 3, 5 * jnp.ones(1)
    with compiles() as seen:
        assert_close(norms(), 30 * base)
    assert not seen


def test_arrays_hidden_in_an_inner_jit_and_callbacks_are_not_shared():
    def hidden(values):
        return jax.jit(lambda p, t: jnp.sum(values) + 0 * p)

    def calling(value):
        shape = jax.ShapeDtypeStruct((), np.float32)
        return lambda p, t: jax.pure_callback(
            lambda: np.float32(value), shape, vmap_method="sequential"
        )

    for value in (1, 2):
        values = np.zeros(5000, np.float32)
        values[2500] = value
        assert jg.losses(mlp(), X, Y, loss=hidden(values))[0] == value
        assert jg.losses(mlp(), X, Y, loss=calling(value))[0] == value


@pytest.mark.parametrize(
    "make",
    [
        optax.sgd,
        optax.inject_hyperparams(optax.sgd),
        lambda rate: optax.sgd(lambda step: jnp.asarray(np.full(9, rate))[step]),
    ],
)
def test_an_optimizer_that_differs_gets_its_own_program(make):
    moves = []
    for rate in (0.1, 0.2):
        jg.fit(model := mlp(depth=0), X, Y, epochs=1, optimizer=make(rate))
        moves.append(model.head.kernel[...] - mlp(depth=0).head.kernel[...])
    assert_close(moves[1], 2 * moves[0])


GAIN = 1.0


@dataclasses.dataclass
class Config:
    gain: float


class Opaque:
    gain = 1.0


class Configured(nnx.Module):
    def __init__(self, config):
        self.config = nnx.static(config)

    def __call__(self, x):
        return x * self.config.gain


def from_global(gain):
    globals()["GAIN"] = gain
    return nnx.Sequential(lambda x: x * GAIN)


def from_object(gain, holder=Opaque()):  # noqa: B008
    holder.gain = gain
    return nnx.Sequential(lambda x: x * holder.gain)


@pytest.mark.parametrize(
    "make",
    [
        lambda gain: nnx.Sequential(lambda x: x * gain),
        lambda gain: nnx.Sequential(lambda x, array=np.full(3, gain): x * array),  # noqa: B008
        lambda gain: nnx.Sequential(functools.partial(jnp.multiply, gain)),
        lambda gain: Configured(Config(gain)),
        from_global,
        from_object,
        lambda gain, holder=Opaque(): Configured(vars(holder).update(gain=gain) or holder),  # noqa: B008
    ],
)
def test_models_are_told_apart_by_what_their_functions_compute(make):
    for gain in (2.0, 3.0):
        assert_close(jg.predict(make(gain), X), gain * X)
    with compiles() as seen:
        assert_close(jg.predict(make(2.0), X), 2 * X)
    assert not seen


def test_flax_layers_of_one_architecture_share_a_program():
    def make(seed):
        rngs = nnx.Rngs(seed)
        cell = nnx.RNN(nnx.LSTMCell(1, 2, rngs=rngs))
        last = lambda x: nnx.relu(x[:, -1])
        return nnx.Sequential(nnx.Conv(1, 1, 2, rngs=rngs), cell, last, nnx.Linear(2, 1, rngs=rngs))

    first, second = make(0), make(1)
    jg.fit(first, X[..., None], Y, epochs=1)
    with compiles() as seen:
        jg.fit(second, X[..., None], Y, epochs=1)
    assert not seen


def test_the_cache_is_bounded_and_builds_once_under_threads():
    cache, built, barrier = Cache(3), [], threading.Barrier(8)

    def get(_):
        barrier.wait()
        return cache.get("key", lambda: built.append(1) or sum(range(10**6)))

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(get, range(8)))) == len(built) == 1
    for key in range(10):
        assert cache.get(key, lambda key=key: [key]) == [key]
        assert cache.get("key", lambda: "evicted") != "evicted"
    assert len(cache) == 3


def test_threads_get_their_own_results_from_one_compile():
    models = [mlp(seed=seed, width=7) for seed in range(6)]
    with compiles() as seen, ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda model: jg.predict(model, X), models))
    assert len(seen) == 1
    for model, result in zip(models, results, strict=True):
        np.testing.assert_array_equal(result, jg.predict(model, X))


@pytest.mark.slow
def test_memory_stays_flat_over_250_networks():
    pytest.importorskip("resource")
    assert float(finish(start("many_networks"))[0]) < 50
