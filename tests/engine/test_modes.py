"""Training and evaluation modes, and the settings of JAX and Flax that a caller may be under."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxgrad as jg
from tests.helpers import assert_close, assert_same_model, mlp, slow_except, table

X, Y = table(40)


class Viewed(nnx.Module):
    """Doubles its output in training mode."""

    def __init__(self):
        self.layer, self.is_on = nnx.Linear(3, 1, rngs=nnx.Rngs(0)), True

    def __call__(self, x):
        return self.layer(x) * (2 if self.is_on else 1)


class ByDeterministic(Viewed):
    def set_view(self, deterministic=None):
        self.is_on = not deterministic


class ByTraining(Viewed):
    def set_view(self, train=None, decode=None):
        self.is_on = train


class ByKeywords(Viewed):
    def set_view(self, **flags):
        self.is_on = flags["training"]


class ByForwarding(ByDeterministic):
    def set_view(self, **flags):
        super().set_view(**flags)


def test_an_overridden_train_and_a_view_that_is_no_mode_are_left_alone():
    class Backbone(nnx.Sequential):
        def train(self, **flags):
            super().train(**flags)
            self.layers[0].eval()

        def set_view(self, head, **flags):
            self.head = head

    model = Backbone(nnx.BatchNorm(3, rngs=nnx.Rngs(0)), nnx.Linear(3, 1, rngs=nnx.Rngs(0)))
    jg.fit(model, X + 5, Y, epochs=2)
    assert model.layers[0].mean[...].tolist() == [0, 0, 0]


def test_predict_gives_a_model_only_real_rows():
    def look_up(x):
        shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return jax.pure_callback(np.vectorize(values.__getitem__, [np.float32]), shape, x)

    values = {float(i): i**2 for i in range(10)}
    assert jg.predict(nnx.Sequential(look_up), np.arange(10.0)).tolist() == list(values.values())


@pytest.mark.parametrize("kind", [ByDeterministic, ByTraining, ByKeywords, ByForwarding])
def test_set_view_switches_modes(kind, tmp_path):
    model = nnx.Sequential(inner := kind())
    plain = np.asarray(inner.layer(X))[:, 0]
    assert_close(jg.losses(model, X, Y), (plain - Y) ** 2)
    assert inner.is_on
    jg.save(model, tmp_path / "model")
    assert not jg.load(tmp_path / "model", like=model).layers[0].is_on
    for _ in range(2):  # The second run starts in evaluation mode.
        history = jg.fit(model, X, Y, epochs=1, learning_rate=0)
        assert_close(history.train_loss, [np.mean((2 * plain - Y) ** 2)])
        assert not inner.is_on


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x - x.mean(0), "affect each other"),
        (lambda x: x / len(x), "depends on the batch's size"),
        (lambda x: x * jax.random.bernoulli(jax.random.key(0), shape=x.shape), "row's place"),
    ],
)
def test_predictions_that_depend_on_the_chunks_warn(function, message):
    model = nnx.Sequential(function)
    for use in (lambda: jg.predict(model, X), lambda: jg.losses(model, X, X)):
        with pytest.warns(UserWarning, match=f"{message}.*chunk_size=40"):
            use()
    assert_close(jg.predict(model, X, chunk_size=40), function(jnp.asarray(X)))
    with pytest.warns(UserWarning, match="validation loss will depend"):
        trainable = nnx.Sequential(function, nnx.Linear(3, 1, rngs=nnx.Rngs(0)))
        jg.fit(trainable, X, Y, epochs=1, validation=(X, Y))


@pytest.mark.parametrize(
    "setting", [lambda: jax.threefry_partitionable(False), lambda: jax.default_prng_impl("rbg")]
)
def test_threads_have_the_callers_settings(setting):
    with setting():
        models, alone = [mlp(dropout=0.5), mlp(dropout=0.5)], mlp(dropout=0.5)
        jg.fit_many(models, X, Y, epochs=2)
        jg.fit(alone, X, Y, epochs=2)
    assert_same_model(models[1], alone)


def everything(folder):
    make = lambda rngs: jg.MLP(3, 1, depth=1, width=3, batch_norm=False, dropout=0.1, rngs=rngs)
    options = {"epochs": 1, "batch_size": 20, "learning_rate": 1e-5}
    model = jg.standardized(make(nnx.Rngs(0)), X, Y)
    windows = jg.Windows(Y, length=3, horizon=1)
    history = jg.fit(model, X, Y, validation=(X, Y), checkpoint=folder / "run", **options)
    many = jg.fit_many([make(nnx.Rngs(1))], windows, **options)
    tree = jg.fit_tree(make, X, Y, max_depth=0, **options)
    jg.save(model, folder / "model")
    shared = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
    return [
        history.val_loss,
        many[0].train_loss,
        model.model.head.kernel[...] - make(nnx.Rngs(0)).head.kernel[...],
        jg.predict(jg.load(folder / "model"), X),
        jg.predict(nnx.Sequential(shared, shared), X),
        jg.losses(tree, X, Y),
        jg.grad_norms(model, windows).norm,
        jg.grads(model, X, Y)["head.kernel"],
        next(jg.iter_grads(model, X, Y))[1]["head.kernel"],
        jg.expected_grad_norms(model, X, loss="mse"),
        jg.grad_kernel(model, X[:3]),
        jg.select(model, X, 3, labeled=[0]),
        windows.batch([1])[0],
    ]


def mesh_of(count, kind):
    return jax.set_mesh(
        jax.make_mesh((count,), ("a",), (kind,), devices=jax.devices("cpu")[:count])
    )


SURROUNDINGS = {
    "disable_jit": jax.disable_jit,
    "ref": lambda: nnx.var_defaults(ref=True),
    "hijax": lambda: nnx.var_defaults(hijax=True),
    "tree mode": lambda: nnx.set_graph_mode(False),
    "explicit mesh": lambda: mesh_of(4, jax.sharding.AxisType.Explicit),
    "automatic mesh": lambda: mesh_of(4, jax.sharding.AxisType.Auto),
    "mesh of one": lambda: mesh_of(1, jax.sharding.AxisType.Explicit),
}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return everything(tmp_path_factory.mktemp("plain"))


@pytest.mark.parametrize("name", slow_except(["explicit mesh"], SURROUNDINGS))
def test_every_function_works_whatever_surrounds_it(name, expected, tmp_path):
    with SURROUNDINGS[name]():
        results = [np.asarray(each) for each in everything(tmp_path / "other")]
    for ours, plain in zip(results, expected, strict=True):
        assert_close(ours, plain, 1e-2)


def test_without_jit_a_model_is_given_real_numbers():
    def remember(x):
        with contextlib.suppress(jax.errors.TracerArrayConversionError):
            seen.append(np.asarray(x))
        return x

    seen = []
    with jax.disable_jit():
        jg.predict(nnx.Sequential(remember), X, chunk_size=40)
    np.testing.assert_array_equal(seen, [X])
