"""A DataLoader stands for the rows of its data set, in scores, picks and validation."""

import os

import numpy as np
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._data import loaders
from jaxgrad._data.collation import collation_of
from jaxgrad._engine.inputs import as_rows
from tests.helpers import mlp, table

torch = pytest.importorskip("torch")
data = torch.utils.data

X, Y = table(22)
TENSORS = data.TensorDataset(torch.tensor(X), torch.tensor(Y), torch.arange(22))
PAIRS = [item[:2] for item in TENSORS]
SOME = [17, 3, 8, 20]


def read(loader, y=None):
    rows = as_rows(loader, y)
    return rows.example(99), np.concatenate(list(rows.channels(targets=True)))[:, 0]


def sorting(items):
    x, y = data.default_collate(sorted(items, key=lambda item: item[1].item()))
    return x, y.squeeze(), ["name"] * len(items)


class Stream(data.IterableDataset):
    def __iter__(self):
        yield from PAIRS


class InBulk(data.Dataset):
    def __len__(self):
        return 22

    def __getitems__(self, indices):
        return [PAIRS[index] for index in indices]


class Every(data.Sampler):
    def __iter__(self):
        return iter(SOME)


@pytest.mark.parametrize(
    "options",
    [
        {"dataset": TENSORS, "shuffle": True, "drop_last": True},
        {"dataset": PAIRS, "shuffle": True, "collate_fn": sorting},
        {"dataset": InBulk(), "shuffle": True},
        {"dataset": PAIRS, "sampler": data.WeightedRandomSampler([1.0] * 22, 5)},
        {"dataset": Stream(), "drop_last": True},
        {"dataset": Stream(), "collate_fn": sorting},
        {"dataset": [TENSORS[:15], TENSORS[15:]], "batch_size": None},
        {
            "dataset": TENSORS,
            "sampler": data.BatchSampler(data.RandomSampler(TENSORS), 5, True),
            "batch_size": None,
        },
    ],
)
def test_rows_come_in_the_order_of_the_data_set_and_nothing_is_drawn(options):
    generator = torch.Generator()
    before = torch.get_rng_state(), generator.get_state()
    for own in (None, generator):
        loader = data.DataLoader(**{"batch_size": 5, "generator": own} | options)
        np.testing.assert_equal(read(loader), (X, Y))
    assert all(map(torch.equal, before, (torch.get_rng_state(), generator.get_state())))


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": data.SubsetRandomSampler(SOME), "batch_size": 3, "drop_last": True},
        {"sampler": np.array(SOME)},
        {"batch_sampler": [SOME[:1], SOME[1:]]},
        {"sampler": data.WeightedRandomSampler(np.isin(range(22), SOME), 9)},
    ],
)
def test_a_sampler_of_some_rows_is_a_subset(options):
    rows = as_rows(data.DataLoader(PAIRS, **options))
    assert rows.positions().tolist() == sorted(SOME)


def test_an_index_is_told_through_splits_and_joins():
    first, second = data.random_split(TENSORS, [15, 7], torch.Generator().manual_seed(0))
    order = second.indices + first.indices
    np.testing.assert_equal(read(data.DataLoader(second + first)), (X[order], Y[order]))


def test_tensors_in_memory_are_read_as_arrays():
    rows = as_rows(data.DataLoader(TENSORS, 4, num_workers=1))
    assert not any(each.table.is_lazy for each in rows.typed(rows.x_given).tables)


@pytest.mark.slow
def test_every_function_takes_a_loader():
    model, same = mlp(), np.testing.assert_array_equal
    collate = lambda items: dict(zip(("features", "price", "id"), sorting(items), strict=True))
    loader = data.DataLoader(PAIRS, 5, shuffle=True, collate_fn=collate)
    plain = data.DataLoader(TENSORS, 5, sampler=data.SubsetRandomSampler(SOME))
    same(jg.predict(model, loader), jg.predict(model, X))
    same(jg.grad_norms(model, loader, "price").norm, jg.grad_norms(model, X, Y).norm)
    same(jg.select(model, plain, 2), jg.select(model, X, 2, subset=SOME))
    same(jg.grad_kernel(model, loader, plain), jg.grad_kernel(model, X, X[sorted(SOME)]))
    same(
        jg.influence(model, loader, "price", on=loader, method="dot"),
        jg.influence(model, X, Y, on=(X, Y), method="dot"),
    )
    for validation in (plain, data.DataLoader(PAIRS, sampler=Every())):
        history = jg.fit(model, X, Y, epochs=1, validation=validation)
        expected = jg.losses(model, X[SOME], Y[SOME]).mean()
        np.testing.assert_allclose(history.val_loss, [expected], 1e-5)


@pytest.mark.parametrize("side", ["right", "left"])
def test_the_fill_is_found_though_rows_begin_with_each_other(side):
    def padding(items):
        ids = torch.nn.utils.rnn.pad_sequence(items, True, padding_value=9, padding_side=side)
        return {"ids": ids, "mask": ids != 9}

    for lengths in ([2, 3], [3, 1, 2, 5, 4]):
        texts = [torch.arange(1, 1 + length) for length in lengths]
        assert collation_of(padding, texts) == ({("ids",): 9, ("mask",): False}, set())


def centring(items):
    x, y = data.default_collate(items)
    return x - x.mean(0), y


def time_first(items):
    x, y = data.default_collate(items)
    return x.T, y


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": PAIRS, "collate_fn": centring}, r"batch\[0\] of a row depend on the other"),
        ({"dataset": Stream(), "collate_fn": centring}, "depend on the other rows"),
        ({"dataset": PAIRS, "collate_fn": time_first}, "batch_first=True"),
        ({"dataset": PAIRS, "batch_size": None}, "each item must be a batch"),
        ({"dataset": [*PAIRS, None], "collate_fn": sorting}, "Item 22 of the DataLoader x"),
    ],
)
def test_batches_that_are_no_rows_are_refused(options, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        read(data.DataLoader(**{"batch_size": 5} | options))


def test_a_stream_without_end_is_refused(monkeypatch):
    class Endless(data.IterableDataset):
        def __iter__(self):
            while True:
                yield PAIRS[0]

    monkeypatch.setattr(loaders, "_MOST_BYTES", 2**16)
    with pytest.raises(MemoryError, match="has not ended"):
        as_rows(data.DataLoader(Endless(), 8))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_read_the_items():
    class Opened(data.Dataset):
        def __len__(self):
            return 22

        def __getitem__(self, index):
            assert os.getpid() != parent
            return self.pairs[index]

    def start(worker):
        data.get_worker_info().dataset.pairs = PAIRS

    parent, before = os.getpid(), torch.get_rng_state()
    options = {"num_workers": 1, "worker_init_fn": start, "multiprocessing_context": "fork"}
    loader = data.DataLoader(Opened(), 5, shuffle=True, collate_fn=sorting, **options)
    np.testing.assert_array_equal(jg.losses(mlp(), loader), jg.losses(mlp(), X, Y))
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.slow
@pytest.mark.parametrize("is_stream", [False, True])
def test_batches_that_are_padded_to_their_longest_row(is_stream):
    class Mean(nnx.Module):
        def __call__(self, ids, is_padding):
            return (ids * ~is_padding).sum(1) / (~is_padding).sum(1)

    class Texts(data.IterableDataset):
        def __iter__(self):
            return iter(texts)

    def padding(items):
        ids = torch.nn.utils.rnn.pad_sequence(items, batch_first=True, padding_value=99)
        return {"ids": ids, "is_padding": ids == 99}

    texts = [torch.arange(1 + i * 5 % 7) + i for i in range(22)]
    loader = data.DataLoader(Texts() if is_stream else texts, 5, collate_fn=padding)
    expected = [text.float().mean() for text in texts]
    np.testing.assert_allclose(jg.predict(Mean(), loader), expected, 1e-6)


def test_a_list_of_batches_is_not_taken_for_rows_in_silence():
    batches = list(data.DataLoader(PAIRS, batch_size=11))
    with pytest.warns(UserWarning, match=r"pass DataLoader\(x, batch_size=None\)"):
        assert len(as_rows(batches)) == 2
    assert len(as_rows(data.DataLoader(batches, batch_size=None))) == 22
    assert len(as_rows([tuple(each) for each in batches])) == 2
    assert len(as_rows([list(each) for each in PAIRS])) == 22
