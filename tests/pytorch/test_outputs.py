"""Modules that return more than one tensor, against PyTorch's own results."""

import collections
import copy
import dataclasses
import types

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors
from flax import nnx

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


def gaussian(output, y):
    return F.gaussian_nll_loss(output[0], y, output[1].exp())


def two_heads():
    return Heads(lambda m, s, h: (m, s))


@pytest.mark.slow
def test_the_first_tensor_is_the_prediction_unless_that_is_in_doubt():
    expected = by_row(Heads(lambda m, s, h: m), on(F.cross_entropy, y=LABELS))[0]
    # What nothing uses need not be one of the operations, or have a place for each row.
    net = Heads(lambda m, s, h: (m, h, torch.special.bessel_j0(h), h @ h.T))
    for loss in ("cross_entropy", lambda output, y: F.cross_entropy(output, y)):
        close(jg.losses(net, X, LABELS, loss=loss), expected)
    with pytest.raises(ValueError, match=r"output\[1\] comes from more of the layers"):
        jg.losses(Heads(lambda m, s, h: (h, m)), X, LABELS, loss="cross_entropy")
    with pytest.warns(UserWarning, match=r"only output\[1\] comes from get no gradient"):
        close(jg.losses(two_heads(), X, LABELS, loss="cross_entropy"), expected)


@pytest.mark.slow
def test_logits_stay_what_predict_and_a_loss_in_jax_are_given():
    net = Heads(lambda m, s, h: {"hidden": [h], "logits": m, "odd": torch.special.bessel_j0(s)})
    logits = net(torch.tensor(X))["logits"].detach().numpy()
    close(jg.predict(net, X), logits)
    close(jg.losses(net, X, Y, loss=lambda row, y: jnp.abs(row[0] - y[0])), abs(logits - Y)[:, 0])
    with pytest.raises(ValueError, match="bessel_j0"):
        jg.losses(net, X, Y, loss=lambda output, y: F.mse_loss(output["odd"], y))


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (lambda m: m @ m.T, r"uses output\[1\], which has shape \(3, 3\) for 3 rows"),
        (lambda m: object(), r"uses output\[1\], a object, which jaxgrad does not look into"),
        slow(lambda m: m.var(0) if len(m) > 1 else m[0] * 0, "something else for 1 row"),
    ],
)
def test_a_part_that_cannot_be_given_to_the_loss_is_named(more, message):
    net = Heads(lambda m, s, h: (m, more(m)))
    with pytest.raises(ValueError, match=message):
        jg.losses(net, X, Y, loss=lambda output, y: F.mse_loss(output[0], y) + output[1].mean())


@pytest.mark.slow
def test_a_head_that_the_loss_leaves_alone_is_kept_and_not_decayed(tmp_path):
    net, seen = two_heads(), []
    loss = lambda output, y: F.mse_loss(output[1], y)
    expected = trained(net, on(loss), 5, weight_decay=0.1)
    options = SGD | {"optimizer": torch.optim.SGD(net.parameters(), 0.1, weight_decay=0.1)}
    look = lambda epoch: seen.append(epoch.model(X))
    jg.fit(net, X, Y, loss=loss, on_epoch=look, checkpoint=tmp_path / "run", **options)
    same_weights(net, expected)
    for outputs in (seen[-1], jg.load(tmp_path / "run")(X)):
        close(outputs, torch.stack(expected(torch.tensor(X))).detach())


@pytest.mark.slow
def test_training_mode_may_return_more():
    class Supervised(Heads):
        def forward(self, x):
            outputs = super().forward(x)
            return outputs if self.training else outputs[0]

    def loss(output, y):
        return sum(F.mse_loss(each, y) for each in (output if type(output) is list else [output]))

    net = Supervised(lambda m, s, h: [m, s])
    expected = trained(net, on(loss), 5)
    history = jg.fit(net, X, Y, loss=loss, validation=(X, Y), **SGD)
    same_weights(net, expected)
    close(history.val_loss[-1], on(loss)(expected.eval(), slice(None)).item())


@pytest.mark.slow
def test_several_outputs_are_converted_saved_and_converted_back(tmp_path):
    make = lambda: Heads(lambda m, s, h: {"pair": Pair(m, s), "more": [None, 2.5, "text", h.sum()]})
    net, loss = make(), lambda output, y: gaussian(output["pair"], y)
    jg.save(jg.from_torch(net, X), tmp_path / "model")
    with safetensors.safe_open(tmp_path / "model", "np") as file:
        assert file.metadata()["jaxgrad.format"] == "3"
    jg.fit(model := jg.load(tmp_path / "model"), X, Y, loss=loss, **SGD)
    expected = trained(net, on(loss), 5)
    same_weights(jg.to_torch(model, like=make()), expected)
    ours, theirs = model(X), expected(torch.tensor(X))
    assert ours["more"][:3] == theirs["more"][:3]
    close(ours["more"][3], theirs["more"][3].item())
    close(ours["pair"].spread, theirs["pair"].spread.detach())


@pytest.mark.slow
def test_wrappers_pass_several_outputs_on_or_refuse():
    nets = [two_heads(), trained(two_heads(), on(gaussian))]
    each = np.array([torch.stack(net(torch.tensor(X))).detach().numpy() for net in nets])
    close(jg.predict(jg.Ensemble(nets), X), each.mean(0))
    close(jg.predict(jg.Ensemble(nets), X, each=True), each.transpose(1, 2, 0, 3))
    with pytest.raises(TypeError, match="Pass outputs=False"):
        jg.losses(jg.standardized(nets[0], X, Y), X, Y, loss=gaussian)
    with pytest.raises(TypeError, match="must build a model that returns one array"):
        jg.fit_tree(lambda _: Heads(lambda m, s, h: (m, h)), X, Y, epochs=1, max_depth=0)


class InFlax(nnx.Module):
    def __init__(self):
        self.mean, self.spread = (nnx.Linear(4, 2, rngs=nnx.Rngs(seed)) for seed in range(2))

    def __call__(self, x):
        return Record(self.mean(x), self.spread(x))


@pytest.mark.slow
def test_a_loss_in_jax_gets_the_record_of_one_row():
    model = InFlax()
    mean, spread = (np.float64(layer(X)) for layer in (model.mean, model.spread))
    scores = jg.grad_norms(model, X, Y, loss=lambda row, y: jnp.sum((row.mean - y) * row.spread))
    close(scores.loss, ((mean - Y) * spread).sum(1))
    close(scores.norm**2, ((mean - Y) ** 2 + spread**2).sum(1) * (1 + (X**2).sum(1)))
    close(jg.predict(model, X).spread, spread)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("returns", "place"), [(lambda *all: all[:2], 0), (lambda *all: all[::-1], 1)]
)
def test_a_named_metric_takes_the_one_output_that_the_loss_reads(returns, place):
    net, loss = Heads(returns), lambda output, y: F.l1_loss(output[place], y)
    history = jg.fit(net, X, Y, loss=loss, validation=(X, Y), metrics=["mse"], epochs=1)
    expected = F.mse_loss(net(torch.tensor(X))[place], torch.tensor(Y))
    close(history.metrics["mse"][0], expected.item())
