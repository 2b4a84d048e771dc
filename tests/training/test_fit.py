import dataclasses
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._training.batches import Batches
from jaxgrad._training.options import Options
from tests.helpers import arrays, assert_close, assert_same_model, mlp, table

X, Y = table(101)


class Counter(nnx.Module):
    """Row i of the identity matrix moves only entry i, so the weights add up each row's share."""

    def __init__(self, rows):
        self.w = nnx.Param(jnp.zeros(rows))

    def __call__(self, x):
        return x @ self.w[...]


def downhill(prediction, target):
    return -prediction


@pytest.mark.parametrize("seed", range(30))
def test_batches_are_even_and_cover_each_row_once(seed):
    rng = np.random.default_rng(seed)
    n, size = int(rng.integers(1, 300)), int(rng.integers(1, 70))
    batches = Batches(n, size, True, seed)
    steps = -(-n // size)
    for epoch in (0, 1, 9999):
        at, sizes = batches.draw(range(epoch * steps, (epoch + 1) * steps), batches.orders)
        assert at.shape == (steps, size) and at.min() >= 0 and at.max() < n
        assert sorted(at[np.arange(size) < sizes[:, None]]) == list(range(n))
        assert np.ptp(sizes) <= 1


@pytest.mark.parametrize(("n", "size"), [(1, 3), (7, 7), (50, 8), (20_000, 999), (70_000, 4096)])
def test_a_short_run_draws_the_batches_that_a_long_one_begins_with(n, size):
    batches = Batches(n, size, True, 5)
    for total in (batches.per_epoch, batches.steps_per_group + 2 * batches.per_epoch):
        short = batches.draw(range(total), functools.partial(batches.orders, steps=total))
        np.testing.assert_array_equal(short.at, batches.draw(range(total), batches.orders).at)


@pytest.mark.parametrize(("n", "size"), [(1, 3), (7, 7), (50, 8), (20_000, 999), (70_000, 4096)])
def test_batches_are_drawn_as_checkpoints_assume(n, size):
    """The definition, a step at a time: epochs are shuffled in groups, each from its own seed."""
    per_epoch, per_group = -(-n // size), min(max(2**15 // n, 1), 512)
    steps = range(per_epoch * per_group - 1, per_epoch * (per_group + 2))  # Across two groups.
    batches = Batches(n, size, True, 5)
    for step, at, count in zip(steps, *batches.draw(steps, batches.orders), strict=True):
        epoch, batch = divmod(step, per_epoch)
        rng = np.random.default_rng([5, epoch // per_group])
        order = rng.permuted(np.tile(np.arange(n), (per_group, 1)), axis=1)[epoch % per_group]
        start, stop = batch * n // per_epoch, (batch + 1) * n // per_epoch
        assert at.tolist() == order[np.arange(start, start + size) % n].tolist()
        assert count == stop - start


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


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({"learning_rate": 0.1}, lambda t: 0.1 + 0 * t),
        ({"decay": "cosine"}, lambda t: 1e-3 * np.cos(np.pi * t / 1400) ** 2),
        (
            {"learning_rate": optax.exponential_decay(0.1, 100, 0.5)},
            lambda t: 0.1 * 0.5 ** (t / 100),
        ),
        (
            {"learning_rate": lambda t: 0.1 if t < 600 else 0.01},
            lambda t: np.where(t < 600, 0.1, 0.01),
        ),
    ],
)
def test_rates_follow_their_schedule(options, rates):
    """Under a constant gradient, Adam moves by the rate at each step."""
    jg.fit(model := Counter(1), [[1.0]], [0.0], steps=700, loss=downhill, **options)
    assert_close(model.w[...], [rates(np.arange(700)).sum()])


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lbfgs(),
        optax.polyak_sgd(0.1),
        optax.chain(optax.adam(0.05), optax.contrib.reduce_on_plateau()),
        optax.MultiSteps(optax.adam(0.1), 2),
        optax.inject_hyperparams(optax.adamw)(0.05),
        optax.noisy_sgd(0.1, key=jax.random.key(0)),
        optax.adamw(0.05, mask=lambda params: {path: "kernel" in path for path in params}),
    ],
)
def test_optimizers_with_special_needs(optimizer):
    model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
    history = jg.fit(model, X, X @ [1, 2, 3], epochs=150, optimizer=optimizer)
    assert history.train_loss[-1] < 0.01 * history.train_loss[0]


def test_wrt_freezes_the_rest_but_not_running_statistics():
    model, before = mlp(), arrays(mlp())
    jg.fit(model, X, Y, epochs=1, wrt="head", optimizer=optax.adamw(0.1, weight_decay=0.5))
    changed = {path for path, v in arrays(model).items() if not np.array_equal(v, before[path])}
    assert changed == {p for p in before if p.endswith(("head.kernel", "mean", "var"))}


def test_patience_stops_early_and_keeps_the_best_epoch():
    model, seen, validation = mlp(), [], table(40, seed=1)
    options = {"validation": validation, "patience": 4, "on_epoch": seen.append}
    history = jg.fit(model, X[:20], Y[:20], epochs=900, learning_rate=0.03, **options)
    assert len(history.val_loss) == history.best_epoch + 5 < 900
    assert [(e.epoch, e.index, len(e.history.seconds)) for e in seen[:2]] == [(0, 0, 1), (1, 0, 2)]
    assert_same_model(model, seen[history.best_epoch].model)
    assert_close(history.val_loss, [jg.losses(e.model, *validation).mean() for e in seen])


def test_validation_columns_must_be_the_training_ones():
    frame = pd.DataFrame(X, columns=list("abc"))
    with pytest.raises(ValueError, match=r"but validation has \('b', 'a', 'c'\)"):
        jg.fit(mlp(), frame, Y, epochs=1, validation=(frame[list("bac")], Y))


def test_on_epoch_stops_with_true_or_ctrl_c():
    def interrupt(e):
        if e.epoch == 2:
            raise KeyboardInterrupt

    expected, stopped, interrupted = mlp(), mlp(), mlp()
    jg.fit(expected, X, Y, epochs=3)
    jg.fit(stopped, X, Y, epochs=9, on_epoch=lambda e: e.epoch == 2 or "not a boolean")
    with pytest.raises(KeyboardInterrupt):
        jg.fit(interrupted, X, Y, epochs=9, on_epoch=interrupt)
    assert_same_model(stopped, expected)
    assert_same_model(interrupted, expected)


@pytest.mark.parametrize(
    "loss",
    [
        lambda p, t: jnp.where(p > 49.5, jnp.inf, -p),
        lambda p, t: 0 * jnp.sqrt(jnp.maximum(49.5 - p, 0)) - p,  # Only the gradient is NaN.
    ],
)
def test_after_divergence_the_model_holds_the_last_good_epoch(loss):
    model = Counter(1)
    with pytest.raises(FloatingPointError, match=r"in epoch 50\b.*learning rate"):
        jg.fit(model, [[1.0]], [0.0], epochs=99, loss=loss, optimizer=optax.sgd(1.0), batch_size=1)
    assert model.w[...].tolist() == [50]


@pytest.mark.parametrize("validation", [None, (X[:9], Y[:9])])
def test_calls_launched_ahead_change_no_result(validation, monkeypatch):
    options = {"epochs": 5, "batch_size": 32, "validation": validation}
    expected = jg.fit(whole := mlp(), X, Y, **options)
    for name, value in {"_FIRST_PACE": 3, "_SECONDS_PER_CALL": 0, "_SHORT_CALL_SECONDS": 9}.items():
        monkeypatch.setattr(f"jaxgrad._training.driver.{name}", value)
    history = jg.fit(cut := mlp(), X, Y, **options)
    assert_same_model(cut, whole)
    np.testing.assert_array_equal(history.train_loss, expected.train_loss)

    model, loss = Counter(1), lambda p, t: jnp.where(p < 50, -p, jnp.nan)
    with pytest.raises(FloatingPointError, match=r"in epoch 16\b"):
        jg.fit(
            model,
            [1.0] * 3,
            [0.0] * 3,
            epochs=99,
            loss=loss,
            optimizer=optax.sgd(1.0),
            batch_size=1,
        )
    assert model.w[...].tolist() == [48]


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
