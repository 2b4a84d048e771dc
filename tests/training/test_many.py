import _thread
import signal
import weakref

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._training.batches import EvenBatches
from tests.helpers import assert_same_model, mlp, slow_except, table

X, Y = table(300)


@pytest.mark.parametrize("x64", slow_except([False], [False, True]))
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
    with pytest.raises(FloatingPointError, match=r"those at \[0\] failed") as caught:
        jg.fit_many(models, X, y, subsets=[range(100), range(100, 300)], epochs=2)
    history = jg.fit(alone := mlp(), X, y, subset=range(100, 300), epochs=2)
    assert "Those at [1] are trained" in caught.value.__notes__[1]
    failed, finished = caught.value.histories
    assert failed is None
    np.testing.assert_array_equal(finished.train_loss, history.train_loss)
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
        ([model], {"rate": 0.1}, "does not take rate="),
        ([model], {"each": {"seed": [1]}}, "must be a list with a dict"),
        ([model], {"each": [{}, {}]}, "1 models, but each has 2"),
        ([model], {"each": [{"checkpoint": "run"}]}, "each does not take checkpoint="),
        ([model], {"each": [{"subset": [1]}], "subsets": [None]}, "not as both"),
        ([model, mlp()], {"each": [{}, {"seed": -1}]}, "(?s)seed must be.*the model at 1"),
        ([model], {"mesh": jax.make_mesh((1,), ("a",))}, "needs stack=True"),
        ([model], {"stack": 8}, "stack must be True or False"),
        ([model, mlp(4)], {}, "in_features"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            jg.fit_many(models, X, Y, epochs=1, **options)
    assert_same_model(model, mlp())


def test_a_finished_run_keeps_no_shuffle(monkeypatch):
    def orders(batches, group, steps):
        made.append(weakref.ref(result := real_orders(batches, group, steps)))
        return result

    def count_live(epoch):
        live.append(sum(each() is not None for each in made))

    made, live, real_orders = [], [], EvenBatches.orders
    monkeypatch.setattr(EvenBatches, "orders", orders)
    monkeypatch.setattr("jaxgrad._engine.placement.Placement.concurrent_runs", 2)
    jg.fit_many([mlp() for _ in range(8)], X, Y, epochs=1, on_epoch=count_live)
    assert len(made) == 8 and 1 <= max(live) <= 2


def test_each_model_may_have_options_of_its_own():
    def optimizer():
        """Its first state is the weights, so no model may be given another's."""
        pull = lambda g, start, p: (jax.tree.map(lambda a, b: 0.5 * a - b, start, p), start)
        return optax.GradientTransformation(lambda params: params, pull)

    pulled = {"optimizer": optimizer(), "epochs": 1}
    each = [{"steps": 7, "learning_rate": 0.1, "subset": range(99)}, pulled, pulled]
    jg.fit_many(models := [mlp(seed=i) for i in range(3)], X, Y, each=each, epochs=5, seed=2)
    for i, options in enumerate(each):
        jg.fit(alone := mlp(seed=i), X, Y, seed=2, **options)
        assert_same_model(models[i], alone)


def test_a_bad_row_is_found_in_any_model_s_subset():
    y = np.where(np.arange(300) == 150, np.nan, Y)
    with pytest.raises(ValueError, match=r"(?s)NaN at row 150.*the model at 1"):
        jg.fit_many([mlp(), mlp()], X, y, subsets=[range(150), range(100, 200)], epochs=1)


@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, SystemExit])
def test_an_interrupt_from_on_epoch_ends_every_run(interrupt):
    seen = []

    def on_epoch(e):
        seen.append(e.epoch)
        if len(seen) == 1:
            raise interrupt

    with pytest.raises(interrupt):
        jg.fit_many([mlp(seed=i) for i in range(3)], X, Y, epochs=500, on_epoch=on_epoch)
    assert max(seen) < 499
