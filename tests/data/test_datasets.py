import itertools
import signal
import threading
import time
import tracemalloc

import jax
import numpy as np
import pytest

import jaxgrad as jg
from jaxgrad._data.datasets import dataset_tables
from jaxgrad._data.resident import ResidentTable
from jaxgrad._engine.placement import Placement
from jaxgrad._files import container
from tests.helpers import assert_same_model, mlp, slow_except, table


class Items:
    """A Dataset as a DataLoader understands it, with no base class."""

    def __init__(self, count, item):
        self.count, self.item, self.reads = count, item, 0

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        assert type(index) is int
        self.reads += 1
        return self.item(index)


@pytest.mark.parametrize(
    "host_or_accelerator", slow_except(["host"], ["host", "accelerator"]), indirect=True
)
def test_a_dataset_equals_its_arrays(host_or_accelerator):
    x, y = table(300)
    data, subset = Items(300, lambda i: (x[i], float(y[i]))), np.arange(299, 0, -2)
    scores = jg.grad_norms(mlp(), data, subset=subset).norm
    np.testing.assert_array_equal(scores, jg.grad_norms(mlp(), x, y, subset=subset).norm)
    assert data.reads < 150 + 60
    ours, theirs = mlp(), mlp()
    jg.fit(ours, data, epochs=2, batch_size=32, validation=data)
    jg.fit(theirs, x, y, epochs=2, batch_size=32)
    assert_same_model(ours, theirs)


def test_torch_datasets_of_every_kind():
    torch = pytest.importorskip("torch")
    from torch.utils import data

    class Doubled(data.TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return [2 * x, y]

    class Stream(data.IterableDataset):
        def __iter__(self):
            yield from ()

    (x, y), model = table(), mlp()
    tensors = torch.tensor(x), torch.tensor(y)
    whole, expected = data.TensorDataset(*tensors), jg.losses(model, x, y)
    part = data.Subset(data.Subset(whole, range(10, 60)), torch.tensor([7, 3, -1]))
    np.testing.assert_array_equal(jg.losses(model, whole), expected)
    np.testing.assert_array_equal(jg.losses(model, part), expected[[17, 13, 59]])
    np.testing.assert_array_equal(jg.losses(model, whole + whole), np.tile(expected, 2))
    np.testing.assert_array_equal(jg.losses(model, data.TensorDataset(tensors[0]), y), expected)
    np.testing.assert_array_equal(jg.losses(model, Doubled(*tensors)), jg.losses(model, 2 * x, y))
    with pytest.raises(TypeError, match="map-style"):
        jg.losses(model, Stream())
    with pytest.raises(TypeError, match="leave y out"):
        jg.losses(model, whole, y)


def test_lists_of_pairs_and_pairs_of_lists():
    (x, y), model = table(), mlp()
    expected = jg.losses(model, x, y)
    np.testing.assert_array_equal(jg.losses(model, list(zip(x, y, strict=True))), expected)
    as_lists = [[row.tolist(), float(target)] for row, target in zip(x, y, strict=True)]
    np.testing.assert_array_equal(jg.losses(model, as_lists), expected)
    alike = list(zip(x, x, strict=True))
    assert jg.predict(mlp((2, 3)), alike).shape == (64, 1)


def test_items_of_dicts_reused_buffers_and_targets_that_are_never_read():
    (x, y), buffer = table(), np.empty(3, np.float32)

    def item(i):
        buffer[:] = x[i]
        return {"b": y[i], "a": buffer}, f"{i}.png"

    model = mlp({"a": 3, "b": ()})
    expected = jg.predict(model, {"a": x, "b": y})
    np.testing.assert_array_equal(jg.predict(model, Items(64, item)), expected)
    with pytest.raises(TypeError, match="the Dataset's y holds text"):
        jg.losses(model, Items(64, item))


def test_a_random_transform_keeps_x_and_y_together_and_resumes(tmp_path):
    rng, model = np.random.default_rng(0), mlp(1, depth=0)
    model.head.kernel[...] = np.ones((1, 1), np.float32)
    data = Items(2000, lambda i: (x := rng.normal(size=1).astype(np.float32), x))
    assert not jg.losses(model, data).any()
    for _ in range(2):
        history = jg.fit(model, data, epochs=1, checkpoint=tmp_path / "run")
    assert history.train_loss.tolist() == [0]


def augmented(x, y, at_reads):
    """Adds noise to an item at some of its reads, as a rare transform does."""
    data = Items(len(x), lambda i: (x[i] + (i == 5 and next(reads) in at_reads), y[i]))
    reads = itertools.count()
    return data


@pytest.mark.parametrize("first", [(), (0,), (1,)])
@pytest.mark.parametrize("second", [(), (0,), (1,)])
def test_a_rare_transform_resumes_whichever_read_it_strikes(first, second, tmp_path):
    (x, y), options = table(), {"epochs": 1, "checkpoint": tmp_path / "run"}
    trained, resumed = mlp(), mlp()
    jg.fit(trained, augmented(x, y, first), **options)
    jg.fit(resumed, augmented(x, y, second), **options)
    assert_same_model(resumed, trained)
    for other in (augmented(x, -y, second), augmented(x[:-1], y, second)):
        with pytest.raises(ValueError, match="other data"):
            jg.fit(mlp(), other, **options)


def test_a_file_that_digests_one_read_of_a_rare_transform_resumes(tmp_path):
    (x, y), options = table(), {"epochs": 1, "checkpoint": tmp_path / "run"}
    trained, resumed = mlp(), mlp()
    jg.fit(trained, x, y, **options)
    contents = container.read(tmp_path / "run")
    del contents.header["training"]["parts"]
    container.write(tmp_path / "run", contents)
    with pytest.warns(UserWarning, match="the data of this call cannot be shown"):
        jg.fit(resumed, augmented(x, y, (0,)), **options)
    assert_same_model(resumed, trained)
    with pytest.raises(ValueError, match="other data"):
        jg.fit(mlp(), augmented(-x, y, ()), **options)


def test_an_integer_in_the_first_item_does_not_make_integers_of_the_rest():
    x, y = table()
    x[0], y = (1, 2, 3), np.concatenate([[5000], 5000 + 100 * y[1:]])
    data = Items(64, lambda i: (x[i], y[i]) if i else ([1, 2, 3], 5000))
    ours, theirs = jg.standardized(mlp(), data), jg.standardized(mlp(), x, y)
    np.testing.assert_array_equal(jg.predict(ours, x), jg.predict(theirs, x))
    cubed = lambda prediction, target: target**3 + prediction
    np.testing.assert_array_equal(
        jg.losses(ours, data, loss=cubed), jg.losses(ours, x, y, loss=cubed)
    )


def test_missing_labels_do_not_make_floats_of_the_rest():
    x, labels = table()[0], np.arange(64) % 2
    data = Items(64, lambda i: (x[i], labels[i] if i < 20 else np.nan))
    ours = jg.standardized(mlp(3, 2), data, subset=range(20))
    theirs = jg.standardized(mlp(3, 2), x[:20], labels[:20])
    np.testing.assert_array_equal(jg.predict(ours, x), jg.predict(theirs, x))


@pytest.mark.parametrize("is_part", [False, True])
def test_tensors_on_an_accelerator_stay_there(is_part, accelerator):
    torch = pytest.importorskip("torch")
    (x, y), at = table(), [9, 3, 40] if is_part else slice(None)
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    data = torch.utils.data.TensorDataset(*(torch.tensor(each, device=device) for each in (x, y)))
    tables = dataset_tables("x", torch.utils.data.Subset(data, at) if is_part else data)
    for found, expected in zip(tables[:2], (x, y), strict=True):
        assert isinstance(found, ResidentTable)
        np.testing.assert_array_equal(found.values, expected[at])


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        lambda data: jg.grad_norms(mlp(), data),
        lambda data: jg.select(mlp(), data, 2),
        lambda data: jg.fit(mlp(), data, epochs=2),
        lambda data: jg.fit(mlp(), *table(), epochs=2, validation=data),
        lambda data: jg.fit_many([mlp(), mlp()], data, epochs=2),
        lambda data: jg.fit_many([mlp(), mlp()], data, epochs=2, stack=True),
    ],
)
def test_ctrl_c_waits_for_no_block_of_items(call, request):
    def item(i):
        if data.reads == 30_000:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        if data.reads >= 30_000:
            time.sleep(0.01)
        return np.ones(3, np.float32), 0.0

    data = Items(200_000, item)
    # A job in the background starts with the signal ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    with pytest.raises(KeyboardInterrupt):
        call(data)
    assert data.reads < 30_500


@pytest.mark.parametrize(
    ("item", "error", "message"),
    [
        (lambda: (np.ones(4), 0), ValueError, r"item 41, the Dataset's x has shape \(4,\)"),
        (lambda: (np.ones(3), [0, 1]), ValueError, r"item 41, the Dataset's y has shape \(2,\)"),
        (lambda: np.ones(3), ValueError, "Item 41 of x has no parts, but item 0 has 2"),
        (lambda: (np.ones(3), 0, 0), ValueError, "Item 41 of x has 3 parts"),
        (lambda: (np.full(3, np.nan), 0), ValueError, "NaN at row 41"),
        (lambda: (np.ones(3), 0.5), ValueError, "0.5 at row 41"),
        (lambda: {}["gone.png"], RuntimeError, "Item 41 .* raised KeyError.*gone.png"),
    ],
)
def test_a_bad_item_is_reported_with_its_index(item, error, message):
    data = Items(64, lambda i: item() if i == 41 else (np.ones(3), 1))
    with pytest.raises(error, match=message):
        jg.losses(mlp(3, 2), data, loss="cross_entropy")
    with pytest.raises(error, match=message):
        jg.fit(mlp(3, 2), data, loss="cross_entropy", epochs=1)


@pytest.mark.slow
def test_a_large_dataset_is_scored_in_bounded_memory():
    row, model = np.ones(2**14, np.float32), mlp(2**14, depth=0)
    jg.grad_norms(model, Items(2, lambda i: (row, i)))
    tracemalloc.start()
    norms = jg.grad_norms(model, Items(2**14, lambda i: (row, i))).norm  # 1 GiB.
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    output = jg.predict(model, row[None])[0, 0]
    np.testing.assert_allclose(norms, 2 * 128 * np.abs(output - np.arange(2**14)), 1e-4)
    assert peak < 2**27 * (Placement().workers + 1) / 2
