"""Modules that return more than one tensor, against PyTorch's own results."""

import collections
import copy
import dataclasses
import types

import numpy as np
import optax
import pytest

import jaxgrad as jg

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal(size=(10, 4)).astype("f4")
Y = GENERATOR.normal(size=(10, 2)).astype("f4")
LABELS = GENERATOR.integers(0, 2, 10)
Pair = collections.namedtuple("Pair", "mean spread")


@dataclasses.dataclass(frozen=True)
class Record:
    mean: object
    spread: object
    note: str = "a note"

    @property
    def variance(self):
        return self.spread.exp()


class Heads(nn.Module):
    """`returns(mean, spread, features)` makes its output."""

    def __init__(self, returns):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.mean, self.spread = nn.Linear(4, 5), nn.Linear(5, 2), nn.Linear(5, 2)
        self.returns = returns

    def forward(self, x):
        h = self.body(x).tanh()
        return self.returns(self.mean(h), self.spread(h), h)


def close(actual, expected):
    np.testing.assert_allclose(actual, np.asarray(expected), rtol=2e-4, atol=2e-5)


def by_row(net, loss_of, count=10):
    """Each row's loss and gradient norm, by one backward pass each."""
    net, results = copy.deepcopy(net).eval(), []
    for i in range(count):
        net.zero_grad()
        (value := loss_of(net, slice(i, i + 1))).backward()
        squares = sum(p.grad.square().sum() for p in net.parameters() if p.grad is not None)
        results.append([value.item(), squares.sqrt().item()])
    return np.array(results).T


def trained(net, loss_of, size=4, epochs=2, count=10, **options):
    net = copy.deepcopy(net).train()
    optimizer = torch.optim.SGD(net.parameters(), 0.1, **options)
    for start in list(range(0, count, size)) * epochs:
        optimizer.zero_grad()
        loss_of(net, slice(start, start + size)).backward()
        optimizer.step()
    return net


def same_weights(net, expected):
    for ours, theirs in zip(net.parameters(), expected.parameters(), strict=True):
        close(ours.detach(), theirs.detach())


def on(loss, x=X, y=Y):
    return lambda net, rows: loss(net(torch.tensor(x[rows])), torch.tensor(y[rows]))


SGD = {"epochs": 2, "batch_size": 5, "shuffle": False, "optimizer": optax.sgd(0.1)}
slow = lambda *case: pytest.param(*case, marks=pytest.mark.slow)

FORMS = {
    "tuple": (
        lambda m, s, h: (m, None, s, 3),
        lambda out, y: F.gaussian_nll_loss(out[0], y, out[2].exp()) * out[3],
    ),
    "dict": (
        lambda m, s, h: {"mean": m, "more": [s, h]},
        lambda out, y: (out["mean"].view(-1) - y.view(-1)).abs().mean() + out["more"][0].mean(),
    ),
    "namedtuple": (
        lambda m, s, h: Pair(m, s),
        lambda out, y: F.mse_loss(out.mean * out[1], y),
    ),
    "dataclass": (
        lambda m, s, h: Record(m, s),
        lambda out, y: F.gaussian_nll_loss(out.mean, y, out.variance),
    ),
    "logits and more": (
        lambda m, s, h: types.SimpleNamespace(logits=m, other=s),
        lambda out, y: F.mse_loss(out.logits, y) + out.other.square().mean(),
    ),
    "distribution": (
        lambda m, s, h: torch.distributions.Normal(m, s.exp()),
        lambda out, y: -out.log_prob(y).mean(),
    ),
    "a scalar of the batch": (
        lambda m, s, h: (m, s.mean(0).square().sum()),
        lambda out, y: F.mse_loss(out[0], y) + out[1],
    ),
    "rows on the second axis": (
        lambda m, s, h: (m, torch.stack([m, s, s])),
        lambda out, y: F.mse_loss(out[1][-1] + out[0], y),
    ),
    "integers and booleans": (
        lambda m, s, h: (m, s, h[:, :2].argmax(1), h[:, :2] > 0),
        lambda out, y: F.cross_entropy(out[0], out[2]) + (out[1] * y).masked_fill(out[3], 0).mean(),
    ),
}


@pytest.mark.parametrize("name", ["tuple", *map(slow, list(FORMS)[1:])])
def test_a_loss_in_torch_gets_what_forward_returns(name):
    returns, loss = FORMS[name]
    net = Heads(returns)
    scores = jg.grad_norms(net, X, Y, loss=loss)
    close([scores.loss, scores.norm], by_row(net, on(loss)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dataclass", "a scalar of the batch"])
def test_steps_on_several_outputs_are_pytorchs(name):
    returns, loss = FORMS[name]
    net = Heads(returns)
    expected = trained(net, on(loss), 5)
    close(jg.losses(net, X, Y, loss=loss), by_row(net, on(loss))[0])
    jg.fit(net, X, Y, loss=loss, **SGD)
    same_weights(net, expected)


def test_predict_gives_several_tensors_in_their_own_structure():
    net = Heads(lambda m, s, h: {"r": Record(m, s.argmax(1)), "state": (torch.stack([h, h]), None)})
    ours, theirs = jg.predict(net, X), net(torch.tensor(X))
    assert (type(ours["r"]), ours["r"].note, ours["state"][1]) == (Record, "a note", None)
    assert type(ours["r"].mean) is np.ndarray and ours["r"].spread.dtype == np.int32
    close(ours["r"].mean, theirs["r"].mean.detach())
    close(ours["r"].spread, theirs["r"].spread)
    close(ours["state"][0], theirs["state"][0].detach())
