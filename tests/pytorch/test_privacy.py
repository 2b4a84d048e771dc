"""`fit(privacy=)` with PyTorch's modules, losses, optimizers and loaders."""

import copy

import numpy as np
import pytest

import jaxgrad as jg

pytest.importorskip("dp_accounting")
torch = pytest.importorskip("torch")
nn, F, data = torch.nn, torch.nn.functional, torch.utils.data
pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
X, IDS = torch.tensor(RNG.normal(size=(12, 4))).float(), torch.tensor(RNG.integers(5, size=(12, 4)))
Y, WEIGHTS = torch.tensor(RNG.integers(3, size=12)), torch.tensor([1.0, 2.0, 5.0])
ITEMS = data.TensorDataset(X, Y)
CLIP = 0.8
CLIPPING, PRIVACY = (jg.Privacy(clip=CLIP, delta=1e-5, noise=noise) for noise in (0, 1))


def net(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 3))


def part(rows, items=ITEMS):
    return data.Subset(items, rows)


class Own(data.Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index], Y[index]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.conv = nn.Embedding(5, 4), nn.Conv1d(4, 4, 2)
        self.conv.bias.requires_grad_(False)

    def forward(self, ids):
        return (self.conv(self.table(ids).mT).mean(2) @ self.table.weight.T)[:, :3]


def focal(output, target):
    each = F.cross_entropy(output, target, reduction="none")
    return ((1 - torch.exp(-each)) ** 2 * each).mean()


def by_backward(model, x, loss, optimizer, scheduler, gain):
    """Three steps on all the rows, with one backward() for each, in float64."""
    trained = [each for each in model.parameters() if each.requires_grad]
    x = x.double() if x.is_floating_point() else x
    loss = copy.deepcopy(loss).double() if isinstance(loss, nn.Module) else loss
    for _ in range(3):
        for each in trained:
            each.grad = torch.zeros_like(each)
        for row, label in zip(x.split(1), Y.split(1), strict=True):
            own = torch.autograd.grad(loss(model(row), label).mean(), trained)
            scale = min(1, CLIP / torch.cat([each.ravel() for each in own]).norm())
            for each, gradient in zip(trained, own, strict=True):
                each.grad += gain * scale * gradient
        optimizer.step()
        scheduler.step()


CASES = {
    "tied and frozen weights": (Tied, IDS, nn.CrossEntropyLoss(WEIGHTS, reduction="none"), 1 / 12),
    "a function": (net, X, focal, 1 / 12),
    "a function with a mean of labels": (net, X, lambda a, b: 2 * F.cross_entropy(a, b), 1 / 12),
    "a sum": (net, X, nn.CrossEntropyLoss(reduction="sum"), 1),
}


@pytest.mark.parametrize("case", CASES)
def test_steps_equal_one_backward_for_each_row(case):
    make, x, loss, gain = CASES[case]

    def tools(model):
        sgd = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
        return {"optimizer": sgd, "scheduler": torch.optim.lr_scheduler.StepLR(sgd, 1, 0.5)}

    ours, theirs = make(), make().double()
    loader = data.DataLoader(data.TensorDataset(x, Y), 12, shuffle=True)
    jg.fit(ours, loader, epochs=3, loss=loss, privacy=CLIPPING, **tools(ours))
    by_backward(theirs, x, loss, gain=gain, **tools(theirs))
    torch.testing.assert_close(ours.double().state_dict(), theirs.state_dict(), rtol=0, atol=1e-5)


def test_a_plain_loader_gives_only_its_items_and_batch_size():
    model = net(nn.Dropout(0.2))
    loader = data.DataLoader(part(range(5)) + part(range(5, 11)), 5, shuffle=True, drop_last=True)
    adam, state = torch.optim.Adam(model.parameters()), torch.get_rng_state()
    options = {"optimizer": adam, "scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(adam)}
    options |= {"loss": "cross_entropy", "validation": part([11])}
    spent = jg.fit(model, loader, epochs=2, privacy=PRIVACY, **options).privacy
    assert (spent.rate, spent.steps, adam.state[model[0].bias]["step"]) == (1 / 3, 6, 6)
    assert torch.equal(state, torch.get_rng_state())


class Mixup(nn.Module):
    def forward(self, x):
        return (x + x.flip(0)) / 2 if self.training else x


def plateau(model):
    sgd = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(sgd)
    return {"model": model, "optimizer": sgd, "scheduler": scheduler}


def collate(items):
    return data.default_collate(items)


def sampled(sampler):
    return {"x": data.DataLoader(ITEMS, 4, sampler=sampler)}


OWN = Own()
REFUSED = [
    ("Dataset repeats", lambda: {"x": part([0, 11, -1])}),
    ("Dataset repeats", lambda: {"x": data.DataLoader(OWN + part([3], OWN), 4)}),
    ("Dataset repeats", lambda: {"x": jg.Padded(ITEMS + data.TensorDataset(X[9:], Y[9:]))}),
    ("Dataset repeats", lambda: {"x": data.DataLoader(part([1, 1]), collate_fn=collate)}),
    ("patience follows", lambda: {"x": part([1, 2]), "validation": (X, Y), "patience": 1}),
    ("patience follows", lambda: {"x": OWN, "validation": data.DataLoader(OWN), "patience": 1}),
    ("own sampler", lambda: sampled(data.WeightedRandomSampler(torch.ones(12), 12))),
    ("own sampler", lambda: sampled(data.RandomSampler(ITEMS, replacement=True))),
    ("own sampler", lambda: sampled(data.RandomSampler(ITEMS, num_samples=24))),
    ("own sampler", lambda: {"x": data.DataLoader(ITEMS, batch_sampler=[[0, 1], [2]])}),
    ("BatchNorm's statistics", lambda: {"model": net(nn.BatchNorm1d(6))}),
    (
        "depends on the rest of the batch",
        lambda: {"model": net(nn.BatchNorm1d(6, track_running_stats=False))},
    ),
    ("model mixes", lambda: {"model": net(Mixup())}),
    ("loss mixes", lambda: {"loss": lambda a, b: F.cross_entropy(a - a.mean(0), b)}),
    ("class weights", lambda: {"loss": nn.CrossEntropyLoss(WEIGHTS)}),
    ("class weights", lambda: {"loss": lambda a, b: 2 * F.cross_entropy(a, b, WEIGHTS)}),
    ("ReduceLROnPlateau cannot", lambda: plateau(net())),
    ("ReduceLROnPlateau follows", lambda: plateau(net()) | {"validation": ITEMS}),
]


@pytest.mark.parametrize(("words", "options"), REFUSED)
def test_what_would_void_the_guarantee_is_refused(words, options):
    options = {"model": net(), "x": ITEMS, "loss": "cross_entropy"} | options()
    before = copy.deepcopy(options["model"].state_dict())
    with pytest.raises(ValueError, match=words):
        jg.fit(**options, epochs=1, privacy=PRIVACY)
    torch.testing.assert_close(options["model"].state_dict(), before, rtol=0, atol=0)
