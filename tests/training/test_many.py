import _thread
import signal
import weakref

import jax
import numpy as np
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._training.batches import Batches
from tests.helpers import assert_same_model, mlp, table

X, Y = table(300)


@pytest.mark.parametrize("x64", [False, True])
def test_results_are_those_of_fit(x64):
    subsets, seen = [None, np.arange(40), X[:, 0] > 0, np.arange(299)], []
    options = {"epochs": 3, "batch_size": 32, "seed": 5, "validation": (X, Y)}
    with jax.enable_x64(x64):
        models = [mlp(seed=i, dropout=0.1) for i in range(4)]
        histories = jg.fit_many(models, X, Y, subsets=subsets, on_epoch=seen.append, **options)
        for i, subset in enumerate(subsets):
            history = jg.fit(alone := mlp(seed=i, dropout=0.1), X, Y, subset=subset, **options)
            assert_same_model(models[i], alone)
            np.testing.assert_array_equal(histories[i].val_loss, history.val_loss)
    assert sorted((e.index, e.epoch) for e in seen) == [(i, e) for i in range(4) for e in range(3)]


def test_one_failure_loses_no_other_model():
    models, y = [mlp(), mlp()], np.where(np.arange(300) < 100, np.float32(1e30), Y)
    with pytest.raises(FloatingPointError, match=r"those at \[0\] failed"):
        jg.fit_many(models, X, y, subsets=[range(100), range(100, 300)], epochs=2)
    jg.fit(alone := mlp(), X, y, subset=range(100, 300), epochs=2)
    assert_same_model(models[0], mlp())
    assert_same_model(models[1], alone)


def test_ctrl_c_stops_every_model_at_a_whole_epoch():
    models, last = [mlp(seed=i) for i in range(3)], {}

    def on_epoch(e):
        if not last:
            _thread.interrupt_main()
        last[e.index] = e

    # A test run that was started in the background ignores SIGINT.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            jg.fit_many(models, X, Y, epochs=5000, on_epoch=on_epoch)
    finally:
        signal.signal(signal.SIGINT, before)
    assert 1 <= max(e.epoch + 1 for e in last.values()) < 5000
    for i, model in enumerate(models):
        assert_same_model(model, last[i].model if i in last else mlp(seed=i))


def test_bad_calls():
    model = mlp()
    for models, options, message in (
        ([model, nnx.Sequential(model)], {}, "0 and 1 share parameters"),
        ([model], {"subsets": [None, None]}, "1 models, but 2 subsets"),
        ([model], {"checkpoint": "run"}, "does not take checkpoint="),
        ([model, mlp(4)], {}, "in_features"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            jg.fit_many(models, X, Y, epochs=1, **options)
    assert_same_model(model, mlp())


def test_a_finished_run_keeps_no_shuffle(monkeypatch):
    def orders(batches, group):
        made.append(weakref.ref(result := real_orders(batches, group)))
        return result

    def count_live(epoch):
        live.append(sum(each() is not None for each in made))

    made, live, real_orders = [], [], Batches.orders
    monkeypatch.setattr(Batches, "orders", orders)
    monkeypatch.setattr("jaxgrad._training.many.cores", lambda: 2)
    jg.fit_many([mlp() for _ in range(8)], X, Y, epochs=1, on_epoch=count_live)
    assert len(made) == 8 and 1 <= max(live) <= 2
