"""Monte Carlo dropout, and the picks that are made from it."""

import copy

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.special
import scipy.stats
import torch
from flax import nnx
from torch import nn

import jaxgrad as jg
from tests.helpers import compiles, mlp, slow_except, table

X, Y = table(40)


def module(*middle):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 16), nn.BatchNorm1d(16), *middle, nn.Linear(16, 2))
    net[1].running_mean.normal_()
    return net


class Noisy(nn.Module):
    def forward(self, h):
        return h + torch.randn_like(h) * h.abs() if self.training else h


@pytest.mark.parametrize("layer", [nn.Dropout(0.4), pytest.param(Noisy(), marks=pytest.mark.slow)])
def test_samples_have_pytorchs_distribution(layer):
    net, x = module(nn.Tanh(), layer), torch.tensor(X[[0, 0, 1]], dtype=torch.float32)
    before = copy.deepcopy(net.state_dict())
    ours = jg.predict(net, x, samples=3000)
    assert ours.shape == (3, 3000, 2)
    assert net.training and all(torch.equal(v, before[k]) for k, v in net.state_dict().items())
    net[1].eval()
    theirs = net(x.repeat_interleave(3000, 0)).detach().reshape(3, 3000, 2).numpy()
    assert scipy.stats.ks_2samp(ours, theirs, axis=1).pvalue.min() > 1e-3
    assert abs(np.corrcoef(ours[0, :, 0], ours[1, :, 0])[0, 1]) < 0.06  # Each row has its own.


class AlwaysDropping(nn.Module):
    def forward(self, h):
        return nn.functional.dropout(h, 0.4, training=True)


@pytest.mark.slow
def test_dropout_that_is_always_on_serves_samples_and_no_other_score():
    net, usual = module(AlwaysDropping()), module(nn.Dropout(0.4))
    for each in (net, jg.Ensemble([net])):
        assert jg.predict(each, X, samples=20).std(axis=1).min() > 0
        with pytest.raises(ValueError, match=r"predict\(samples=\)"):
            jg.predict(each, X)
    np.testing.assert_array_equal(*(jg.predict(each, X, samples=20) for each in (net, usual)))
    picks = [list(jg.select(each, X, 5, method="bald", loss="mse")) for each in (net, usual)]
    assert picks[0] == picks[1]


class Decides(nn.Module):
    def forward(self, h):
        return h if self.training else h[:, 0]


@pytest.mark.slow
def test_a_model_whose_modes_give_other_shapes_is_told():
    with pytest.raises(ValueError, match=r"shape \(2,\), and not \(\) as in evaluation"):
        jg.predict(nn.Sequential(nn.Linear(3, 2), nn.Dropout(), Decides()), X, samples=2)


class ByMode(nn.Module):
    def __init__(self, in_training, in_evaluation):
        super().__init__()
        self.functions = in_evaluation, in_training

    def forward(self, h):
        return self.functions[self.training](h)


SOFTMAX, SAME = (lambda h: h.softmax(1)), (lambda h: h)
ENDINGS = {
    "softmax": (SAME, SOFTMAX),
    "sigmoid": (SAME, torch.sigmoid),
    "clamp": (SAME, lambda h: h.clamp(min=0)),
    "log_softmax": (lambda h: h.log_softmax(1), SOFTMAX),
}


@pytest.mark.parametrize("case", slow_except(["softmax"], ENDINGS))
def test_a_model_whose_modes_end_differently_is_told_and_sampled_as_in_pytorch(case):
    plain = nn.Sequential(nn.Dropout(), nn.Linear(3, 2))
    with pytest.warns(UserWarning, match="not in the units of its predictions"):
        samples = jg.predict(nn.Sequential(*plain, ByMode(*ENDINGS[case])), X, samples=2)
    logits = torch.tensor(jg.predict(plain, X, samples=2)).flatten(0, 1)
    np.testing.assert_allclose(samples.reshape(-1, 2), ENDINGS[case][0](logits), atol=1e-5)


@pytest.mark.slow
def test_noise_and_a_softmax_of_both_modes_are_no_other_ending():
    noisy = ByMode(lambda h: h + h.exp() * torch.randn_like(h), SAME)
    net = nn.Sequential(nn.Linear(3, 2), noisy, nn.Softmax(1))
    np.testing.assert_allclose(jg.predict(net, X, samples=2).sum(-1), 1, rtol=1e-5)


class Deciding(nnx.Module):
    def __init__(self):
        self.inner, self.deterministic = mlp(dropout=0.3), True

    def __call__(self, x):
        return jax.nn.softplus(self.inner(x)) if self.deterministic else self.inner(x)


@pytest.mark.slow
def test_bald_tells_a_flax_model_whose_modes_end_differently():
    with pytest.warns(UserWarning, match="not in the units of its predictions"):
        jg.select(Deciding(), X, 2, method="bald", loss="mse")


class Flagged(nnx.Module):
    def __init__(self, *, is_on):
        self.drop, self.is_on = nnx.Dropout(0.5, rngs=nnx.Rngs(0)), is_on

    def __call__(self, x):
        return self.drop(x, deterministic=not self.is_on)


@pytest.mark.slow
def test_flax_dropout_that_no_mode_reaches():
    samples = jg.predict(Flagged(is_on=True), X, samples=50)
    np.testing.assert_allclose(np.abs(samples).max(axis=1), 2 * np.abs(X), rtol=1e-6)
    with pytest.raises(ValueError, match="has no dropout"):
        jg.predict(Flagged(is_on=False), X, samples=50)


@pytest.mark.slow
def test_sampling_leaves_out_the_target_that_the_model_was_trained_on():
    frame, model = pd.DataFrame(X, columns=list("abc")).assign(t=X[:, 0]), mlp(dropout=0.3)
    jg.fit(model, frame, "t", epochs=1)
    before = jg.predict(model, frame)
    jg.predict(model, frame, samples=2)
    np.testing.assert_array_equal(jg.predict(model, frame), before)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["array", "windows", "dataset"])
def test_a_sample_depends_on_its_seed_number_and_row_alone(kind):
    model, x = mlp(dropout=0.3), X if kind == "array" else list(zip(X, Y, strict=True))
    if kind == "windows":
        x = jg.Windows(np.cumsum(X[:, 0]), length=3, horizon=1)
        model = mlp(x.input_shape, x.target_shape, dropout=0.3)
        model = jg.standardized(model, x, per_window=True)
    every = jg.predict(model, x, samples=40)
    mesh = jax.make_mesh((4,), ("rows",))
    some = jg.predict(model, x, samples=5, subset=[9, 2], chunk_size=4, mesh=mesh)
    np.testing.assert_allclose(some, every[[9, 2], :5], atol=1e-5)
    with compiles() as programs:
        assert not np.allclose(jg.predict(model, x, samples=40, seed=1), every)
    assert not programs


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.drop = nn.Embedding(9, 2, padding_idx=0), nn.Dropout(0.5)

    def forward(self, ids):
        return self.drop(self.embed(ids) * (ids > 0)[..., None]).sum(1)


@pytest.mark.slow
def test_rows_of_different_lengths():
    torch.manual_seed(0)
    net, texts = Pooled(), [torch.randint(1, 9, (n,)) for n in (2, 5, 3, 9)]
    spread = jg.predict(net, jg.Padded(texts), samples=4000).var(axis=1)
    expected = [net.embed(text).square().sum(0).detach().numpy() for text in texts]
    np.testing.assert_allclose(spread, expected, rtol=0.1)
    variance = jg.posterior_variance(net, jg.Padded(texts), labeled=[], noise=1)
    np.testing.assert_allclose(variance, [2 * t.bincount().square().sum() for t in texts])


def information(logits):
    p = scipy.special.softmax(logits.astype(np.float64), axis=-1)
    return scipy.stats.entropy(p.mean(axis=1), axis=-1) - scipy.stats.entropy(p, axis=-1).mean(1)


@pytest.mark.slow
@pytest.mark.parametrize("is_ensemble", [False, True])
@pytest.mark.parametrize("loss", ["cross_entropy", "binary_cross_entropy", "mse"])
def test_bald_takes_the_rows_with_most_disagreement(loss, is_ensemble):
    if is_ensemble:
        model = jg.Ensemble([mlp(outputs=2, seed=0), mlp(outputs=2, seed=1), module()])
        model = jg.standardized(model, X)
        outputs = jg.predict(model, X, each=True)
    else:
        model = module(nn.Dropout(0.3))
        outputs = jg.predict(model, X, samples=20, seed=3)
    if loss == "binary_cross_entropy":
        scores = information(np.stack([0 * outputs, outputs], axis=-1)).sum(axis=1)
    else:
        scores = outputs.var(axis=1).sum(axis=1) if loss == "mse" else information(outputs)
    picks = jg.select(model, X, 10, labeled=range(5), method="bald", loss=loss, seed=3)
    assert list(picks) == list(5 + np.argsort(-scores[5:])[:10])


@pytest.mark.slow
def test_a_model_that_cannot_disagree_with_itself_is_told():
    with pytest.raises(ValueError, match="has no dropout"):
        jg.predict(module(), X, samples=3)
    with pytest.raises(ValueError, match="has no dropout"):
        jg.select(mlp(), X, 3, method="bald", loss="mse")
    with pytest.warns(UserWarning, match="agree on every row"):
        jg.select(jg.Ensemble([mlp(), mlp(), mlp()]), X, 3, method="bald", loss="mse")
    with pytest.raises(ValueError, match="each or samples"):
        jg.predict(jg.Ensemble([mlp()]), X, each=True, samples=3)
