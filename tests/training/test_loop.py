"""How a run ends: by patience, a callback, Ctrl-C or divergence."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgrad as jg
from tests.helpers import assert_close, assert_same_model, mlp, table
from tests.training.counter import Counter

X, Y = table(101)


def test_patience_stops_early_and_keeps_the_best_epoch():
    model, seen, validation = mlp(), [], table(40, seed=1)
    options = {"validation": validation, "patience": 4, "on_epoch": seen.append}
    history = jg.fit(model, X[:20], Y[:20], epochs=900, learning_rate=0.03, **options)
    assert len(history.val_loss) == history.best_epoch + 5 < 900
    assert [(e.epoch, e.index, len(e.history.seconds)) for e in seen[:2]] == [(0, 0, 1), (1, 0, 2)]
    assert_same_model(model, seen[history.best_epoch].model)
    assert_close(history.val_loss, [jg.losses(e.model, *validation).mean() for e in seen])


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
