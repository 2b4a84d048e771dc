"""A failure in later steps costs no epoch that was finished."""

import numpy as np
import optax
import pytest

import jaxgrad as jg
from tests.helpers import slow_except
from tests.training.counter import Counter, downhill

ROWS = 8
EYE = np.eye(ROWS, dtype=np.float32)
# Each epoch adds 1 to the weight of every row in use.
COUNTING = {"loss": downhill, "optimizer": optax.sgd(4.0), "batch_size": 4, "epochs": 12}


class Failing:
    """Its item 5 goes wrong at one of its reads, and stays so."""

    def __init__(self, read, fault=OSError):
        self.left, self.fault = read, fault

    def __len__(self):
        return ROWS

    def __getitem__(self, i):
        self.left -= i == 5
        if i != 5 or self.left > 0:
            return EYE[i], np.float32(0)
        if isinstance(self.fault, type):
            raise self.fault("The disk is gone.")
        return self.fault, np.float32(0)


FAULTS = {
    "raises": (OSError, RuntimeError),
    "Ctrl-C": (KeyboardInterrupt, KeyboardInterrupt),
    "NaN": (np.full(ROWS, np.nan, np.float32), ValueError),
    "shape": (np.zeros(3, np.float32), ValueError),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("epoch", [1, 2, 7, 12])
def test_a_dataset_that_fails_leaves_the_epochs_before(fault, epoch):
    cause, error = FAULTS[fault]
    with pytest.raises(error):
        jg.fit(model := Counter(ROWS), Failing(epoch, cause), **COUNTING)
    assert model.w[...].tolist() == [epoch - 1] * ROWS


def test_so_does_a_part_of_one():
    part = pytest.importorskip("torch.utils.data").Subset(Failing(7), range(ROWS))
    with pytest.raises(RuntimeError, match="disk is gone"):
        jg.fit(model := Counter(ROWS), part, **COUNTING)
    assert model.w[...].tolist() == [6] * ROWS


def failing_after(epoch):
    """With the `on_epoch` that breaks it. Validation rows are also read before the first epoch."""
    data = Failing(np.inf)
    return data, lambda e: setattr(data, "left", 0) if e.epoch + 1 == epoch else None


def test_so_does_one_that_validates():
    model, (data, on_epoch) = Counter(ROWS), failing_after(6)
    with pytest.raises(RuntimeError, match="disk is gone") as caught:
        jg.fit(model, EYE, np.zeros(ROWS), validation=data, on_epoch=on_epoch, **COUNTING)
    assert model.w[...].tolist() == [6] * ROWS
    assert isinstance(caught.value.__context__, OSError)


@pytest.mark.parametrize(
    ("stack", "reader"),
    slow_except(
        [(False, "steps"), (True, "steps")],
        [(False, "steps"), (True, "steps"), (True, "validation"), (True, "own validation")],
    ),
)
def test_among_many_it_ends_only_the_network_that_read_it(stack, reader):
    data, on_epoch = (Failing(7), None) if reader == "steps" else failing_after(6)
    each = {
        "steps": [{}, {"subset": [4, 5, 6, 7]}],
        "validation": [{"validation": [4]}, {"validation": [5]}],
        "own validation": [{"validation": (EYE, np.zeros(ROWS))}, {"validation": data}],
    }[reader]
    each = [{"subset": [0, 1, 2, 3], "on_epoch": on_epoch} | own for own in each]
    models = [Counter(ROWS), Counter(ROWS)]
    with pytest.raises(RuntimeError, match="disk is gone") as caught:
        jg.fit_many(models, data, each=each, stack=stack, **COUNTING)
    assert [model.w[...].max() for model in models] == [12, 6]
    assert len(caught.value.histories[0].seconds) == 12


@pytest.mark.parametrize("stack", slow_except([False], [False, True]))
def test_a_schedule_that_fails_leaves_every_epoch_that_was_run(stack, monkeypatch):
    """Rates are computed 512 steps at a time, so step 1,024 is the first that cannot be staged."""
    for name, value in {"_FIRST_PACE": 64, "_MOST_STEPS": 64, "_SHORT_CALL_SECONDS": 9}.items():
        monkeypatch.setattr(f"jaxgrad._training.driver.{name}", value)
    monkeypatch.setattr("jaxgrad._training.driver._SECONDS_PER_CALL", 9)
    monkeypatch.setattr("jaxgrad._training.stack._CALLS_PER_ROUND", 5)
    models, options = [Counter(ROWS), Counter(ROWS)], {"epochs": 1100, "batch_size": 8}
    each = [{"learning_rate": 1.0}, {"learning_rate": lambda step: 1.0 if step < 1030 else -1.0}]
    with pytest.raises(ValueError, match="from step 1024"):
        jg.fit_many(models, EYE, np.zeros(ROWS), each=each, loss=downhill, stack=stack, **options)
    # With a constant gradient, each of Adam's steps is as long as the rate.
    np.testing.assert_allclose([model.w[0] for model in models], [1100, 1024], atol=0.3)
