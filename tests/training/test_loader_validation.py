"""A DataLoader as `validation`, beside one that is trained on, against PyTorch's own loop."""

import copy
import random

import numpy as np
import pytest
from sklearn.metrics import f1_score

import jaxgrad as jg
from tests.helpers import assert_close

torch = pytest.importorskip("torch")

from tests.training.test_loader import (  # noqa: E402
    LOADERS,
    SGD,
    TENSORS,
    Indexed,
    N,
    Net,
    Noisy,
    X,
    Y,
    assert_same,
    loader_of,
    loop,
    network,
    own_random_state,  # noqa: F401
    seed,
    seeded,
    slow,
)

nn, F, data = torch.nn, torch.nn.functional, torch.utils.data


def check(make_loaders, net=None, loss=F.mse_loss, **options):
    ours, expected = net or network(), []
    theirs = copy.deepcopy(ours)

    def validate():
        each = [[loss(theirs.eval()(x), y).item()] * len(x) for x, y, *_ in held]
        expected.append(np.concatenate(each).mean())

    seed()
    loader, held = make_loaders()
    loop(theirs, loader, 2, loss, after=validate)
    state = torch.get_rng_state()
    seed()
    loader, held = make_loaders()
    history = jg.fit(ours, loader, epochs=2, loss=loss, optimizer=SGD, validation=held, **options)
    assert_same(ours, theirs)
    assert_close(history.val_loss, expected)
    assert torch.equal(torch.get_rng_state(), state)
    return history, theirs


class Doubling(data.DataLoader):
    def __iter__(self):
        return ((2 * x, y) for x, y in super().__iter__())


def centred(items):
    x, y = data.default_collate(items)
    return x - x.mean(0), y


HELD = LOADERS | {
    "subclass": lambda: Doubling(TENSORS, 8),
    "rows that mix": lambda: loader_of(collate_fn=centred),
}
QUICK = "transforms", "weighted"


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=slow) for n in HELD])
def test_its_batches_are_taken_as_they_come(name):
    check(lambda: (loader_of(shuffle=True), HELD[name]()))


@slow
def test_so_they_are_by_a_loss_that_mixes_rows_and_on_a_device(accelerator):
    root = lambda output, target: F.mse_loss(output, target).sqrt()
    for name in ("some rows", "transforms"):
        check(lambda name=name: (loader_of(), HELD[name]()), loss=root, metrics=["mae"])


@slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: np.random.default_rng(0).random,
        lambda: np.random.RandomState(0).randn,
        lambda: random.Random(0).random,
        lambda: lambda own=seeded(): torch.rand((), generator=own),  # noqa: B008
    ],
)
def test_a_generator_inside_the_data_set_is_not_moved_by_a_look_at_it(make):
    check(lambda: [loader_of(part, shuffle=True) for part in [Indexed(make())] * 2])


def padding(fill):
    def collate(items):
        x, y = zip(*items, strict=True)
        pad = nn.utils.rnn.pad_sequence
        return pad(x, True), pad(y, True, fill) if y[0].shape != (1,) else torch.stack(y)

    return collate


TEXTS = [(torch.arange(2 + (i == 1) + 2 * (i == 12)) + i) % 5 for i in range(N)]


def embedding():
    return nn.Embedding(5, 3)


@slow
def test_padding_counts_as_it_does_in_pytorch():
    net = Net(lambda x, embed: embed(x).mean((1, 2))[:, None], embed=embedding)
    items = list(zip(TEXTS, Y, strict=True))
    check(lambda: [loader_of(own, collate_fn=padding(0)) for own in (items[2:10], items)], net)


@slow
def test_a_metric_of_the_whole_set_joins_batches_of_several_lengths():
    net = Net(lambda x, embed: embed(x).mT, embed=embedding)
    items = [(each, each % 3) for each in TEXTS]
    make = lambda fill=-100: [
        loader_of(own, collate_fn=padding(fill)) for own in (items[:8], items)
    ]
    loader, held = make()
    options = {"epochs": 1, "loss": F.cross_entropy, "metrics": ["f1", "accuracy"]}
    history = jg.fit(net, loader, validation=held, **options)
    ids = torch.cat(TEXTS)
    logits = net(ids[None])[0].T.detach()
    guesses = logits.argmax(1)
    assert_close(history.val_loss[-1], F.cross_entropy(logits, ids % 3))
    assert_close(history.metrics["f1"][-1], f1_score(ids % 3, guesses, average="macro"))
    assert_close(history.metrics["accuracy"][-1], (guesses == ids % 3).float().mean())
    loader, held = make(0)
    with pytest.raises(ValueError, match="not padded with the label -100"):
        jg.fit(net, loader, validation=held, **options)


@slow
def test_many_lengths_are_warned_of():
    net = Net(lambda x, embed: embed(x).mean((1, 2))[:, None], embed=embedding)
    loader = loader_of([(torch.arange(i + 1), Y[i]) for i in range(5)], 1, collate_fn=padding(0))
    with pytest.warns(UserWarning, match="5 shapes so far") as caught:
        jg.fit(net, loader, epochs=1, validation=loader)
    assert ["validation" in str(each.message) for each in caught] == [False, True]


@slow
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("name", ["transforms", "persistent workers"])
def test_a_checkpoint_resumes_to_the_unbroken_run(name, tmp_path):
    def fit(net, **options):
        loader, held = loader_of(shuffle=True), HELD[name]()
        jg.fit(net, loader, epochs=3, optimizer=SGD, validation=held, **options)

    whole, first, second = network(), network(), network()
    seed()
    fit(whole)
    seed()
    fit(first, checkpoint=tmp_path / "run", on_epoch=lambda epoch: True)
    seed(7)
    fit(second, checkpoint=tmp_path / "run")
    assert_same(second, whole)


@pytest.mark.parametrize(
    ("held", "message"),
    [
        (loader_of(Noisy(), 64, drop_last=True), "validation DataLoader gave no rows"),
        (loader_of(batch_size=64, drop_last=True), "validation DataLoader gave no rows"),
        (loader_of(collate_fn=lambda items: (X * torch.nan, Y)), "validation DataLoader has NaN"),
    ],
)
def test_one_that_cannot_serve_is_refused_before_any_step(held, message):
    seen = []
    loader = loader_of(collate_fn=lambda items: seen.append(1) or data.default_collate(items))
    with pytest.raises(ValueError, match=message):
        jg.fit(network(), loader, epochs=1, optimizer=SGD, validation=held)
    assert len(seen) == 1
