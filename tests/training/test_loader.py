"""`fit` on a DataLoader, against PyTorch's own loop."""

import copy
import itertools
import random
import re

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._door import Purpose, prepare
from jaxgrad._training.topping_up import can_be_masked
from tests.helpers import assert_close, compiles

torch = pytest.importorskip("torch")
nn, data = torch.nn, torch.utils.data

N = 22
X = torch.randn(N, 3, generator=torch.Generator().manual_seed(0))
Y = X[:, :1] * X[:, 1:2]
TENSORS = data.TensorDataset(X, Y)
RATE = 0.05
SGD = optax.sgd(RATE)
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def own_random_state():
    with torch.random.fork_rng():
        yield


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))


def seed(value=1):
    torch.manual_seed(value)
    np.random.seed(value)  # noqa: NPY002
    random.seed(value)


def seeded(value=2):
    return torch.Generator().manual_seed(value)


def loop(net, loader, epochs, loss=nn.functional.mse_loss, after=lambda: None):
    """Gives each epoch's mean loss over its rows."""
    optimizer, means = torch.optim.SGD(net.parameters(), RATE), []
    for _ in range(epochs):
        seen = []
        for x, y, *_ in loader:
            optimizer.zero_grad()
            (value := loss(net.train()(x), y)).backward()
            optimizer.step()
            seen += [value.item()] * len(x)
        means.append(np.mean(seen))
        after()
    return means


def assert_same(ours, theirs):
    for name, tensor in theirs.state_dict().items():
        np.testing.assert_allclose(ours.state_dict()[name], tensor, atol=2e-5, err_msg=name)


def check(make_loader, net=None, epochs=3, **options):
    ours, results = net or network(), []
    theirs = copy.deepcopy(ours)
    for train in (
        lambda loader: loop(theirs, loader, epochs),
        lambda loader: jg.fit(ours, loader, epochs=epochs, optimizer=SGD, **options).train_loss,
    ):
        seed()
        losses = train(loader := make_loader())
        # What comes next shows where every generator was left.
        results.append((losses, next(iter(loader))[1], torch.rand(1)))
    assert_same(ours, theirs)
    for expected, found in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4)


class Noisy(data.Dataset):
    def __init__(self, noise=lambda: torch.rand(1).item() + np.random.rand() + random.random()):  # noqa: NPY002
        self.noise = noise

    def __len__(self):
        return N

    def __getitem__(self, index):
        return X[index] + 0.1 * self.noise(), Y[index]


class Indexed(Noisy):
    def __getitem__(self, index):
        return *super().__getitem__(index), index


class Stream(data.IterableDataset):
    def __iter__(self):
        return (TENSORS[i] for i in torch.randperm(N).tolist())


class Uneven:
    def __len__(self):
        return 4

    def __iter__(self):
        return iter((torch.randperm(N) - 3).split([3, 10, 2, 7]))


class Unsized(data.Sampler):
    def __iter__(self):
        return iter(torch.randperm(N))


def mixup(items):
    x, y = data.default_collate(items)
    share, others = torch.rand(()), torch.randperm(len(x))
    return x.lerp(x[others], share), y.lerp(y[others], share)


def loader_of(dataset=TENSORS, batch_size=8, **options):
    return data.DataLoader(dataset, batch_size, **options)


WEIGHTS = torch.arange(N) % 3
LOADERS = {
    "shuffled": lambda: loader_of(shuffle=True),
    "in order": loader_of,
    "own generator": lambda: loader_of(shuffle=True, generator=seeded()),
    "drop_last": lambda: loader_of(shuffle=True, drop_last=True, generator=seeded()),
    "weighted": lambda: loader_of(sampler=data.WeightedRandomSampler(WEIGHTS, 19)),
    "some rows": lambda: loader_of(sampler=data.SubsetRandomSampler([9, 2, 5, 7, -1] * 2)),
    "more draws": lambda: loader_of(sampler=data.RandomSampler(X, False, 50, seeded())),
    "replacement": lambda: loader_of(sampler=data.RandomSampler(X, True, 37)),
    "random_split": lambda: loader_of(data.random_split(TENSORS, [19, 3])[0], shuffle=True),
    "list": lambda: loader_of(list(zip(X, Y, strict=True)), shuffle=True),
    "lists of indices": lambda: loader_of(
        batch_size=None, sampler=data.BatchSampler(data.RandomSampler(X), 8, False)
    ),
    "idle workers": lambda: loader_of(shuffle=True, num_workers=1),
    "batch_sampler": lambda: loader_of(batch_size=1, batch_sampler=Uneven()),
    "no length": lambda: loader_of(sampler=Unsized()),
    "mixup": lambda: loader_of(shuffle=True, collate_fn=mixup),
    "transforms": lambda: loader_of(Noisy(), shuffle=True),
    "with an index": lambda: loader_of(Indexed(), shuffle=True),
    "stream": lambda: loader_of(Stream()),
    "workers": lambda: loader_of(Noisy(), shuffle=True, num_workers=1),
    "persistent workers": lambda: loader_of(
        Noisy(), shuffle=True, num_workers=1, persistent_workers=True
    ),
}
QUICK = "shuffled", "own generator", "weighted", "random_split"


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=slow) for n in LOADERS]
)
def test_it_equals_pytorchs_loop(name):
    check(LOADERS[name])


def test_another_number_of_rows_compiles_nothing():
    jg.fit(network(), loader_of(), epochs=1, optimizer=SGD)
    with compiles() as seen:
        for rows in (16, 13, 2):
            check(lambda rows=rows: loader_of(data.TensorDataset(X[:rows], Y[:rows])), epochs=1)
    assert not seen


class Net(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.layers = function, nn.ModuleDict({k: f() for k, f in layers.items()})

    def forward(self, x):
        return self.function(x, **self.layers)


def head():
    return nn.Linear(3, 1)


MASKED = {
    "positions": lambda: Net(
        lambda x, norm, out: out(norm(torch.stack([x, x.sin()], 1)).mean(1)),
        norm=lambda: nn.BatchNorm1d(2, momentum=None),
        out=head,
    ),
    "folded": lambda: Net(
        lambda x, norm, out: out(norm(x.reshape(-1, 1)).view(len(x), 3)),
        norm=lambda: nn.BatchNorm1d(1, track_running_stats=True),
        out=head,
    ),
}
EXACT = {
    "a mean over rows": lambda: Net(
        lambda x, out: out(x - x.mean(0) if out.training else x), out=head
    ),
    "the number of rows": lambda: Net(
        lambda x, out: out(x / len(x) if out.training else x), out=head
    ),
    "norms that track": lambda: Net(
        lambda x, norm, out: out(norm(x[:, None])[:, 0]),
        norm=lambda: nn.InstanceNorm1d(1, track_running_stats=True),
        out=head,
    ),
    "a norm across": lambda: Net(
        lambda x, norm, out: out(norm(x.T[:, None])[:, 0].T),
        norm=lambda: nn.BatchNorm1d(1),
        out=head,
    ),
}


@slow
@pytest.mark.parametrize("name", MASKED | EXACT)
def test_a_short_batch_is_masked_only_where_that_is_right(name):
    net = (MASKED | EXACT)[name]()
    assert can_be_masked(prepare(net, X, purpose=Purpose("train", 8))) == (name in MASKED)
    check(LOADERS["shuffled"], net, epochs=2)


@slow
def test_so_it_is_in_models_of_jaxgrads_own():
    class Own(nnx.Module):
        def __init__(self):
            self.inner = jg.from_torch(network())

        def __call__(self, x):
            return self.inner(x)

    loop(theirs := network(), loader_of(), 2)
    jg.fit(chain := jg.from_torch(network()), loader_of(), epochs=2, optimizer=SGD)
    jg.fit(own := Own(), loader_of(), epochs=2, optimizer=SGD)
    for model in (chain, own):
        assert_close(jg.predict(model, X), theirs.eval()(X).detach())


@slow
def test_each_batch_may_have_a_length_of_its_own():
    def padded(items):
        x, y = zip(*items, strict=True)
        return nn.utils.rnn.pad_sequence(x, batch_first=True), torch.stack(y)

    def forward(x, embed, out):
        places = torch.tensor([0.5**i for i in range(x.shape[1])])  # A constant for each length.
        return out((embed(x) * places[:, None]).mean(1))

    texts = [(torch.arange(1, 3 + (i % 7 == 0) + (i == 5)), Y[i]) for i in range(N)]
    net = Net(forward, embed=lambda: nn.Embedding(5, 3), out=head)
    check(lambda: loader_of(texts, 4, shuffle=True, collate_fn=padded), net)

    x = torch.ones(5, 7, dtype=torch.int64)  # Longer than any batch that is trained on.
    loader = loader_of(texts[:4], 4, collate_fn=padded)
    history = jg.fit(net, loader, epochs=1, optimizer=SGD, validation=(x, Y[:5]))
    assert_close(history.val_loss, [nn.functional.mse_loss(net(x), Y[:5]).item()])


@slow
def test_a_loss_over_the_batch_gets_the_short_one_as_it_is():
    def root(output, target):
        return (output - target).square().mean().sqrt()

    for loss in (root, nn.MSELoss(reduction="sum")):
        loop(theirs := network(), loader_of(), 1, loss)
        jg.fit(ours := network(), loader_of(), epochs=1, optimizer=SGD, loss=loss)
        assert_same(ours, theirs)


@slow
def test_devices_change_nothing(accelerator):
    check(LOADERS["random_split"])
    check(LOADERS["mixup"])


@slow
def test_nor_does_a_mesh():
    check(LOADERS["shuffled"], mesh=jax.make_mesh((3,), ("rows",), devices=jax.devices()[:3]))


@pytest.mark.parametrize("name", ["shuffled", pytest.param("transforms", marks=slow)])
def test_a_run_that_stops_has_drawn_no_further(name):
    ours, theirs = network(), network()
    seed()
    loop(theirs, LOADERS[name](), 2, after=lambda: torch.rand(1))
    expected = torch.get_rng_state()
    seed()
    stop = lambda epoch: torch.rand(1) is not None and epoch.epoch == 1
    jg.fit(ours, LOADERS[name](), epochs=9, optimizer=SGD, on_epoch=stop)
    assert_same(ours, theirs)
    assert torch.equal(torch.get_rng_state(), expected)


@slow
def test_with_patience_and_a_loader_to_validate_on():
    held, ours, theirs = loader_of(data.TensorDataset(X, -Y + 3)), network(), network()
    seed()
    options = {"optimizer": SGD, "validation": held, "patience": 1}
    history = jg.fit(ours, loader_of(shuffle=True), epochs=30, **options)
    found, count = torch.get_rng_state(), len(history.train_loss)
    seed()
    assert_close(
        history.train_loss, loop(theirs, loader_of(shuffle=True), count, after=lambda: list(held))
    )
    assert 1 < count < 30 and torch.equal(torch.get_rng_state(), found)


@slow
@pytest.mark.parametrize("change", ["weights", "tensors", "in place"])
def test_what_on_epoch_does_to_the_loader_takes_effect(change):
    def make():
        rows = data.TensorDataset(X.clone(), Y)
        loader = loader_of(rows, sampler=data.WeightedRandomSampler(WEIGHTS, N))
        changes = {
            "weights": lambda *_: setattr(loader.sampler, "weights", 2.0 - WEIGHTS.double()),
            "tensors": lambda *_: setattr(rows, "tensors", (X, -Y)),
            "in place": lambda *_: rows.tensors[0].neg_(),
        }
        seed()
        return loader, changes[change]

    ours, theirs = network(), network()
    loader, after = make()
    loop(theirs, loader, 3, after=after)
    loader, after = make()
    jg.fit(ours, loader, epochs=3, optimizer=SGD, on_epoch=after)
    assert_same(ours, theirs)


def dropping():
    return nn.Sequential(nn.Dropout(0.3), *network())


@slow
def test_a_second_fit_goes_on_even_with_dropout():
    whole, parts, other = dropping(), dropping(), dropping()
    for net, lengths, value in ((whole, [3], 1), (parts, [1, 2], 1), (other, [3], 2)):
        seed(value)
        for epochs in lengths:
            jg.fit(net, loader_of(), epochs=epochs, optimizer=SGD)
    assert_same(parts, whole)
    assert not torch.allclose(other[1].weight, whole[1].weight)


def resumed(make_loader, path, epochs_before=2):
    """After another seed, as a new process would have."""
    whole, first, second = dropping(), dropping(), dropping()
    options = {"epochs": 3, "optimizer": SGD, "on_epoch": lambda epoch: torch.rand(1)}
    seed()
    jg.fit(whole, make_loader(), **options)
    seed()
    stop = lambda epoch: torch.rand(1) is not None and epoch.epoch == epochs_before - 1
    jg.fit(first, make_loader(), **options | {"on_epoch": stop}, checkpoint=path)
    seed(7)
    jg.fit(second, make_loader(), **options, checkpoint=path)
    return second, whole


@slow
@pytest.mark.parametrize(
    "name", ["shuffled", "own generator", "more draws", "transforms", "stream"]
)
def test_a_checkpoint_resumes_to_the_unbroken_run(name, tmp_path):
    assert_same(*resumed(LOADERS[name], tmp_path / "run"))


@slow
def test_or_says_that_it_cannot(tmp_path):
    with pytest.warns(UserWarning, match="does not repeat the last epoch"):
        resumed(lambda: loader_of(Noisy(np.random.default_rng(0).random)), tmp_path / "run")
    for x, y in ((loader_of(Noisy(), shuffle=True), None), (X, Y)):
        with pytest.raises(ValueError, match="a run with other"):
            jg.fit(dropping(), x, y, epochs=3, optimizer=SGD, checkpoint=tmp_path / "run")


@slow
def test_a_run_that_diverges_keeps_an_epoch_that_was_drawn():
    make = lambda: Net(lambda x, out: out(x), out=head)
    rows, ours, theirs = data.TensorDataset(30 * X, Y), make(), make()
    seed()
    with pytest.raises(FloatingPointError) as caught:
        jg.fit(ours, loader_of(rows, shuffle=True), epochs=500, optimizer=SGD)
    epochs = int(re.search(r"in epoch (\d+)", str(caught.value))[1])
    seed()
    loop(theirs, loader_of(rows, shuffle=True), epochs)
    assert epochs > 1
    assert_close(ours.layers.out.weight.detach(), theirs.layers.out.weight.detach())


@slow
def test_a_stream_without_an_end_is_trained_on_for_its_steps():
    class Endless(data.IterableDataset):
        def __iter__(self):
            return ({"x": X[i % N], "label": Y[i % N], "id": "a"} for i in itertools.count())

    batches = [(b["x"], b["label"]) for b in itertools.islice(loader_of(Endless()), 5)]
    loop(theirs := network(), batches, 1)
    jg.fit(ours := network(), loader_of(Endless()), "label", steps=5, optimizer=SGD)
    assert_same(ours, theirs)


def test_rows_that_are_never_drawn_need_no_target():
    y = torch.where(torch.arange(N)[:, None] < 10, Y, torch.nan)
    loader = loader_of(data.TensorDataset(X, y), sampler=data.SubsetRandomSampler(range(10)))
    assert np.isfinite(jg.fit(network(), loader, epochs=1, optimizer=SGD).train_loss).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 256}, "batch_size=256 is not the DataLoader's own"),
        ({"shuffle": True}, "shuffle=True is not"),
        ({"subset": [1, 2]}, "cannot take subset"),
        ({"sample_weight": np.ones(N)}, "cannot take sample_weight"),
        ({"validation": [1, 2]}, "cannot take rows of x as validation"),
        ({"y": Y}, "cannot take an array as y"),
        ({"x": loader_of(batch_size=7)}, "single row.*drop_last=True"),
        ({"x": loader_of(batch_size=64, drop_last=True)}, "no batches"),
        ({"x": loader_of(sampler=[0, 1, N])}, f"index {N}, but its data set has {N}"),
        ({"x": loader_of(collate_fn=lambda items: (X[:8].T, Y[:8]))}, "batch_first=True"),
    ],
)
def test_what_cannot_be_followed_is_refused(options, message):
    net = network()
    with pytest.raises((ValueError, IndexError), match=message):
        jg.fit(net, **{"x": loader_of()} | options, epochs=1, optimizer=SGD)
    assert_same(net, network())


@pytest.mark.parametrize("way", ["list", "collated", "dataset"])
@pytest.mark.parametrize(
    "target", [lambda y: (y, -y), lambda y: (y, y[0]), lambda y: {"a": y, "b": -y}]
)
def test_several_targets_are_refused_with_the_cure(target, way):
    items = [(x, target(y)) for x, y in TENSORS]
    collate = (lambda some: data.default_collate(some)) if way == "collated" else None
    x = items if way == "dataset" else loader_of(items, collate_fn=collate)
    loss = lambda output, y: torch.mean(output - y[0])  # Of a stacked pair, that is a row.
    with pytest.raises(TypeError, match="a loss is given one array"):
        jg.fit(network(), x, epochs=1, loss=loss)
    assert_close(jg.predict(network(), x), network().eval()(X).detach())


def test_a_batch_may_be_of_a_class_of_its_own():
    class Batch:
        def __init__(self, items):
            self.inputs, self.wanted = data.default_collate(items)

    loop(theirs := network(), loader_of(), 1)
    loader = loader_of(collate_fn=Batch)
    jg.fit(ours := network(), loader, "wanted", epochs=1, optimizer=SGD)
    assert_same(ours, theirs)
    assert_close(jg.predict(ours, loader), theirs.eval()(X).detach())


def test_many_networks_cannot_share_a_loader():
    with pytest.raises(TypeError, match="fit_many does not take a DataLoader"):
        jg.fit_many([network()], loader_of(), epochs=1)
    with pytest.raises(TypeError, match="fit_tree does not take a DataLoader"):
        jg.fit_tree(lambda rngs: network(), loader_of(), None, epochs=1, max_depth=1)


@slow
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: (x * torch.nan, y), "x in the DataLoader's batches .* has NaN"),
        (lambda x, y: (x[:0], y[:0]), "has no rows"),
        (lambda x, y: (x[:1], y[:1]), "single row"),
        (lambda x, y: None, "none can be skipped"),
    ],
)
def test_a_bad_batch_leaves_the_last_good_epoch(spoil, message):
    count = itertools.count()

    def collate(items):
        batch = data.default_collate(items)
        return spoil(*batch) if next(count) == 4 else batch

    loop(theirs := network(), loader_of(), 1)
    with pytest.raises(ValueError, match=message):
        jg.fit(ours := network(), loader_of(collate_fn=collate), epochs=3, optimizer=SGD)
    assert_same(ours, theirs)
