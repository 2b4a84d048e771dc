"""A program is used again only while the model computes the same, wherever it reads from."""

import os
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxgrad as jg
from tests.helpers import assert_close, compiles, flat, mlp, plain_grads, table

X, Y = table(16)
config = types.ModuleType("config")


class Scaled(nnx.Module):
    gain = 1.0

    def __init__(self, read):
        self.layer, self.read = nnx.Linear(3, 1, rngs=nnx.Rngs(0)), read

    def __call__(self, x):
        return self.read(self, x) * self.layer(x)


def set_array(value):
    config.array = getattr(config, "array", np.ones(1, np.float32))
    config.array[:] = value


SOURCES = {
    "module": (lambda m, x: config.w, lambda v: setattr(config, "w", v)),
    "class": (lambda m, x: m.gain, lambda v: setattr(Scaled, "gain", v)),
    "environment": (
        lambda m, x: float(os.environ["GAIN"]),
        lambda v: os.environ.update(GAIN=str(v)),
    ),
    "array edited in place": (lambda m, x: config.array, set_array),
    "JAX array": (lambda m, x: config.w, lambda v: setattr(config, "w", jnp.full(1, v))),
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_model_sees_what_it_reads_now(source):
    read, write = SOURCES[source]
    model = Scaled(read)
    for gain in (1.0, 30.0):
        write(gain)
        assert_close(jg.predict(model, X), gain * model.layer(X))
    with compiles() as seen:
        write(1.0)
        again = jg.predict(Scaled(read), X)
    assert not seen
    assert_close(again, model.layer(X))


def test_every_function_sees_a_changed_activation():
    def results(activation):
        model, trained = (mlp(depth=1, batch_norm=False, activation=activation) for _ in range(2))
        return [
            jg.losses(model, X, Y),
            jg.grad_norms(model, X, Y).norm,
            jg.grad_kernel(model, X),
            jg.fit(trained, X, Y, epochs=2, validation=(X, Y)).val_loss,
        ]

    for config.w in (1.0, 30.0):
        last = results(lambda h: jnp.sin(config.w * h))
    config.w = None
    for ours, expected in zip(last, results(lambda h: jnp.sin(h * 30.0)), strict=True):
        assert_close(ours, expected)


def test_a_rule_that_only_the_gradient_reads():
    @jax.custom_vjp
    def reverse(h):
        return h

    reverse.defvjp(lambda h: (h, None), lambda _, g: (config.w * g,))
    moves = []
    for config.w in (1.0, -3.0):
        model = nnx.Sequential(nnx.Linear(3, 1, rngs=nnx.Rngs(0)), reverse)
        assert_close(flat(jg.grads(model, X, Y)), flat(plain_grads(model, X, Y)[1]))
        jg.fit(model, X, Y, epochs=1, optimizer=optax.sgd(0.1))
        moves.append(model.layers[0].bias[...])
    assert_close(moves[1], -3 * moves[0])


def test_what_only_training_or_one_row_reads():
    def gain(m, x):
        return config.w if len(x) == 1 or not m.deterministic else 1.0

    for config.w in (1.0, 0.0):
        model = Scaled(gain)
        model.deterministic = False
        assert (jg.grads(model, X, Y)["layer.bias"] != 0).all() == config.w
        jg.fit(model, X, Y, epochs=1)
        assert (model.layer.bias[0] != 0) == config.w


def test_an_edited_or_patched_stock_model(monkeypatch):
    model = mlp(depth=0)
    plain = jg.predict(model, X)
    model.head.dot_general = lambda *args, **options: (
        config.w * jax.lax.dot_general(*args, **options)
    )
    for config.w in (2.0, 3.0):
        assert_close(jg.predict(model, X), config.w * plain)
    monkeypatch.setattr(nnx.Linear, "__call__", lambda self, x: -x @ self.kernel[...])
    assert_close(jg.predict(mlp(depth=0), X), -plain)


def test_a_model_with_dropout_and_remat_still_compiles_once():
    def make(seed):
        def pool(h):
            policy = jax.checkpoint_policies.save_only_these_names("h")
            count = jax.lax.reduce(jnp.ones(3), 0.0, lambda a, b: a + 2 * b, [0])
            return count * jax.checkpoint(lambda h: jnp.sin(h).max(1), policy=policy)(h)

        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), pool)

    first, second = make(0), make(1)
    jg.fit(first, X, Y, epochs=1, optimizer=optax.noisy_sgd(0.1, key=0))
    optimizer = optax.noisy_sgd(0.1, key=0)
    with compiles() as seen:
        jg.fit(second, X, Y, epochs=1, optimizer=optimizer)
    assert not seen


def test_a_tree_refuses_nodes_that_compute_other_things():
    gains = iter(range(1, 9))
    make = lambda rngs: Scaled(lambda m, x, gain=next(gains): gain)  # noqa: B008
    with pytest.raises(ValueError, match="same architecture"):
        jg.fit_tree(make, X, Y, max_depth=1, min_points=2, epochs=1)


@pytest.mark.parametrize("primal", [jnp.floor, jax.nn.relu, lambda h: h])
@pytest.mark.parametrize("is_by_argument", [False, True])
def test_a_rule_of_the_users_for_a_function_of_jaxs(primal, is_by_argument):
    function = jax.custom_jvp(primal)
    if is_by_argument:
        function.defjvps(lambda tangent, result, h: config.w * tangent)
    else:
        function.defjvp(lambda h, tangent: (primal(h[0]), config.w * tangent[0]))
    model, norms = nnx.Sequential(nnx.Linear(3, 1, rngs=nnx.Rngs(0)), function), []
    for config.w in (1.0, 3.0):
        norms.append(jg.grad_norms(model, X, Y).norm)
    assert_close(norms[1], 3 * norms[0])
