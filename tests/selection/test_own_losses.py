"""Scores without labels, for a loss that the user wrote."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import jaxgrad as jg
from tests.helpers import slow_except

X = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))


def network(outputs, *last):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, outputs), *last)
    net[2].weight.data *= 5
    return net


def focal(logits, labels):
    each = F.cross_entropy(logits, labels, reduction="none")
    return ((1 - torch.exp(-each)) ** 2 * each).mean()


def binary_focal(logits, labels):
    each = F.binary_cross_entropy_with_logits(logits, labels, reduction="none")
    return ((1 - torch.exp(-each)) ** 2 * each).mean()


CLASSES, LABELS = "cross_entropy", "binary_cross_entropy"
CASES = {
    "focal": (4, (), focal, CLASSES),
    "hinge": (4, (), nn.MultiMarginLoss(), CLASSES),
    "indexing": (4, (), lambda p, y: -jax.nn.log_softmax(p)[y], CLASSES),
    "soft labels": (4, (), optax.softmax_cross_entropy, CLASSES),
    "probabilities": (4, (nn.Softmax(1),), lambda p, y: -jnp.log(p[y]), CLASSES),
    "one logit": (1, (), binary_focal, LABELS),
    "several labels": (4, (), binary_focal, LABELS),
    "labels that broadcast": (4, (), optax.sigmoid_binary_cross_entropy, LABELS),
    "sigmoids": (4, (nn.Sigmoid(),), lambda p, y: (p - y) ** 2, LABELS),
}


@pytest.mark.parametrize("case", slow_except(["focal"], CASES))
def test_the_least_sure_rows_are_those_of_the_like_loss(case):
    outputs, last, loss, like = CASES[case]
    picks = jg.select(network(outputs, *last), X, 10, method="margin", loss=loss)
    logits = network(outputs)(X).detach().double()
    if like == LABELS:
        gaps = logits.abs().min(1).values
    else:
        gaps = -logits.softmax(1).topk(2).values.diff()[:, 0]
    assert list(picks) == gaps.argsort()[:10].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["badge", "bait", "lcmd"])
@pytest.mark.parametrize("case", ["indexing", "probabilities"])
def test_cross_entropy_by_hand_gives_the_same_picks(case, method):
    outputs, last, loss, like = CASES[case]
    options = {"method": method, "labeled": [0, 1]}
    picks = jg.select(network(outputs, *last), X, 6, loss=loss, **options)
    if (case, method) == ("probabilities", "lcmd"):  # It compares the outputs themselves.
        assert list(picks) == list(jg.select(network(outputs, *last), X, 6, **options))
    else:
        assert list(picks) == list(jg.select(network(outputs), X, 6, loss=like, **options))


@pytest.mark.slow
def test_expected_norms_are_those_of_the_loss_itself():
    net, expected = network(3), np.zeros(10)
    for i, row in enumerate(X[:10, None]):
        for label, chance in enumerate(net(row).softmax(1)[0].tolist()):
            parts = torch.autograd.grad(focal(net(row), torch.tensor([label])), net.parameters())
            expected[i] += chance * float(torch.cat([each.ravel() for each in parts]).norm())
    np.testing.assert_allclose(jg.expected_grad_norms(net, X[:10], loss=focal), expected, rtol=1e-4)


class WithFeatures(nn.Sequential):
    def forward(self, x):
        return super().forward(x), x.tanh()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The model returns several arrays")
def test_a_loss_that_takes_the_prediction_out_of_a_tuple():
    net = WithFeatures(*network(3))
    norms = jg.expected_grad_norms(net, X[:10], loss=lambda out, y: focal(out[0], y))
    expected = jg.expected_grad_norms(network(3), X[:10], loss=focal)
    np.testing.assert_allclose(norms, expected, rtol=1e-5)
    with pytest.raises(ValueError, match="cannot be run on the prediction alone"):
        jg.expected_grad_norms(net, X, loss=lambda out, y: focal(out[0], y) + out[1].mean())


@pytest.mark.slow
def test_a_rule_that_must_know_the_loss_says_so():
    for method in ("bait", "egl"):
        with pytest.raises(ValueError, match="values or the logits"):
            jg.select(network(4), X, 3, method=method, loss=lambda p, y: (p - y) ** 2)
    with pytest.raises(ValueError, match="at a guessed label"):
        jg.select(network(4), X, 3, method="badge", loss=optax.softmax_cross_entropy)
    with pytest.warns(UserWarning, match="cannot be run on the prediction alone"):
        jg.select(network(4), X, 3, method="margin", loss=lambda p, y: p.logits[y])
