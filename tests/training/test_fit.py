import dataclasses
import inspect

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._training.options import Options
from tests.helpers import arrays, assert_close, assert_same_model, mlp, table
from tests.training.counter import Counter, downhill

X, Y = table(101)


@pytest.mark.slow
def test_the_validation_loss_of_a_bfloat16_model_is_summed_in_float32():
    model, x = nnx.Linear(3, 3, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)), table(40_000)[0]
    data = {"x": x, "y": x.argmax(axis=1), "loss": "cross_entropy"}
    history = jg.fit(model, **data, subset=range(9), epochs=1, validation=(x, data["y"]))
    assert_close(history.val_loss, [jg.losses(model, **data).astype(np.float64).mean()], 1e-5)


def test_fit_many_and_fit_tree_have_the_defaults_of_fit():
    _, _, _, *keywords = inspect.signature(jg.fit).parameters.values()
    defaults = {field.name: field.default for field in dataclasses.fields(Options)}
    assert defaults == {each.name: each.default for each in keywords}


def test_every_row_counts_once_times_its_weight():
    model, weights, subset = Counter(101), np.arange(101.0), np.arange(3, 90)
    weights[95] = np.nan
    options = {"loss": downhill, "optimizer": optax.sgd(1.0), "subset": subset}
    jg.fit(model, np.eye(101), Y, epochs=3, batch_size=4, sample_weight=weights, **options)
    expected = np.zeros(101)
    expected[subset] = 3 * 22 * weights[subset] / weights[subset].sum()
    assert_close(model.w[...], expected)


def test_101_rows_train_at_batch_4_whatever_the_targets_shape():
    a, b = mlp(), mlp()
    history = jg.fit(a, X, Y, epochs=40, batch_size=4, learning_rate=0.01)
    jg.fit(b, X, Y[:, None], epochs=40, batch_size=4, learning_rate=0.01)
    assert_same_model(a, b)
    assert jg.losses(a, X, Y).mean() < 0.5 * Y.var()
    assert a.blocks[0].norm.use_running_average
    assert history.train_loss.shape == history.seconds.shape == (40,) and history.val_loss is None


def test_train_loss_is_the_mean_over_rows_and_steps_are_whole_epochs():
    model = mlp(batch_norm=False)
    history = jg.fit(model, X, Y, steps=27, batch_size=4, learning_rate=0)
    assert_close(history.train_loss, [jg.losses(model, X, Y).mean()] * 2)


def test_the_seed_alone_decides_shuffles_and_dropout():
    def trained(**options):
        jg.fit(model := mlp(dropout=0.3), X, Y, **{"epochs": 40, "batch_size": 32} | options)
        return arrays(model)["head.kernel"]

    np.testing.assert_array_equal(trained(), trained(on_epoch=lambda e: None))
    assert not np.array_equal(trained(), trained(seed=1))
    assert not np.array_equal(trained(shuffle=False), trained(shuffle=False, seed=1))
    still = jg.fit(mlp(dropout=0.3), X, Y, epochs=5, learning_rate=0, shuffle=False)
    assert len(set(still.train_loss)) == 5  # Each step has a mask of its own.


def test_wrt_freezes_the_rest_but_not_running_statistics():
    model, before = mlp(), arrays(mlp())
    jg.fit(model, X, Y, epochs=1, wrt="head", optimizer=optax.adamw(0.1, weight_decay=0.5))
    changed = {path for path, v in arrays(model).items() if not np.array_equal(v, before[path])}
    assert changed == {p for p in before if p.endswith(("head.kernel", "mean", "var"))}


def test_validation_columns_must_be_the_training_ones():
    frame = pd.DataFrame(X, columns=list("abc"))
    with pytest.raises(ValueError, match=r"but validation has \('b', 'a', 'c'\)"):
        jg.fit(mlp(), frame, Y, epochs=1, validation=(frame[list("bac")], Y))


def test_other_state_is_carried_and_arrays_are_not_donated():
    class Counting(nnx.Module):
        def __init__(self):
            self.layer, self.calls = nnx.Linear(3, 1, rngs=nnx.Rngs(0)), nnx.Variable(jnp.int32(0))
            self.table = np.arange(3.0)

        def __call__(self, x):
            self.calls[...] += 1
            self.seen = nnx.Intermediate(x)
            return self.layer(x * self.table)

    model = Counting()
    kernel = model.layer.kernel[...]
    jg.fit(model, X, Y, epochs=3, batch_size=32)
    assert model.calls[...] == 12 and model.table.dtype == np.float64
    np.testing.assert_array_equal(kernel, Counting().layer.kernel[...])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": None}, "either epochs or steps"),
        ({"steps": 5}, "either epochs or steps"),
        ({"epochs": 1.5}, "epochs must be an integer"),
        ({"batch_size": 1}, "BatchNorm cannot train on one row"),
        ({"subset": [4]}, "BatchNorm cannot train on one row"),
        ({"optimizer": optax.sgd(1), "learning_rate": 1}, "cannot be given with an optimizer"),
        ({"optimizer": optax.adam}, "must be an optax optimizer"),
        ({"optimizer": optax.lookahead(optax.sgd(1), 2, 0.5)}, "cannot drive.*'lookahead'"),
        ({"learning_rate": -1.0}, "learning_rate must be at least 0"),
        ({"learning_rate": lambda step: -1.0}, "schedule must give"),
        ({"decay": "linear"}, "decay must be one of"),
        ({"patience": 2}, "needs validation"),
        ({"validation": 0.1}, r"must be \(x, y\), .* but got a float"),
        ({"validation": (X, Y * np.nan)}, "validation y has NaN at row 0"),
        ({"sample_weight": -np.ones(101)}, "not negative"),
        ({"sample_weight": np.zeros(101)}, "0 for every row"),
        ({"sample_weight": np.ones(5)}, "each of the 101 rows"),
        ({"checkpoint": "runs/"}, "must be a file's path"),
        ({"mesh": 4}, "must be a jax.sharding.Mesh"),
    ],
)
def test_bad_options_change_nothing(options, message):
    model = mlp()
    with pytest.raises((ValueError, TypeError), match=message):
        jg.fit(model, X, Y, **{"epochs": 1} | options)
    assert_same_model(model, mlp())


@pytest.mark.parametrize(("rows", "unit"), [(1, 1), (513, 1), (40_000, 1), (513, 1e37)])
def test_the_validation_loss_is_the_mean_of_the_rows_losses(rows, unit):
    """The device sums the rows. Padding must not count, and the sum must not overflow."""
    model, (x, y) = mlp(), table(rows, seed=1)
    options = {"loss": "mae", "validation": (x, unit * y), "learning_rate": 0}
    history = jg.fit(model, X, Y, epochs=1, **options)
    errors = jg.predict(model, x)[:, 0].astype(np.float64) - unit * y
    np.testing.assert_allclose(history.val_loss, [np.abs(errors).mean()], rtol=1e-6)
