"""`fit` on a DataLoader, against PyTorch's own loop."""

import copy
import random

import numpy as np
import optax
import pytest

import jaxgrad as jg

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
