"""`posterior_variance` against a solve in float64 on whole Jacobians from PyTorch."""

import copy

import jax
import numpy as np
import pytest
import torch
from torch import nn

import jaxgrad as jg
from tests.helpers import compiles, mlp, slow_except, table


class Tagger(nn.Module):
    """Scattered rows, a weight that is used at each step, a tied one and a frozen one."""

    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(30, 32), nn.Linear(32, 32), nn.Linear(32, 2)
        self.mix.bias.requires_grad_(False)

    def forward(self, ids):
        return self.head(self.mix(self.mix(self.embed(ids)).tanh()).mean(1))


CASES = {
    "dense": lambda: (
        nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)),
        torch.randn(400, 2),
    ),
    "convolution": lambda: (
        nn.Sequential(nn.Conv1d(1, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(16, 2)),
        torch.randn(400, 1, 6),
    ),
    "tagger": lambda: (Tagger(), torch.randint(4, (400, 3))),
}


def jacobians(net, x, prefix=""):
    net = copy.deepcopy(net).double()
    params = [p for n, p in net.named_parameters() if p.requires_grad and n.startswith(prefix)]
    rows = []
    for row in x.double() if x.is_floating_point() else x:
        each = [torch.autograd.grad(o, params, retain_graph=True) for o in net(row[None])[0]]
        rows.append(torch.cat([g.ravel() for gradients in each for g in gradients]))
    return torch.stack(rows).numpy()


def solved(features, labeled, noise):
    kernel = features @ features[labeled].T
    weights = np.linalg.solve(kernel[labeled] + noise * np.eye(len(labeled)), kernel.T)
    return (features**2).sum(axis=1) - (kernel * weights.T).sum(axis=1)


@pytest.mark.parametrize("case", slow_except(["dense"], CASES))
def test_it_is_a_float64_solve_even_at_little_noise(case):
    torch.manual_seed(0)
    net, x = CASES[case]()
    labeled = np.random.default_rng(0).permutation(400)[:300]
    found = jg.posterior_variance(net, x, labeled=labeled, noise=1e-4)
    np.testing.assert_allclose(found, solved(jacobians(net, x), labeled, 1e-4), rtol=1e-3)


@pytest.mark.slow
def test_wrt_subset_and_a_mesh_and_no_labels():
    torch.manual_seed(0)
    net, x = CASES["dense"]()
    features, subset = jacobians(net, x, "2."), [399, 5, 17, 5]
    options = {"noise": 0.01, "wrt": "2", "mesh": jax.make_mesh((4,), ("rows",)), "chunk_size": 16}
    for labeled in (np.arange(70), np.arange(0)):
        found = jg.posterior_variance(net, x, labeled=labeled, subset=subset, **options)
        np.testing.assert_allclose(found, solved(features, labeled, 0.01)[subset], rtol=1e-4)
    with compiles() as programs:
        jg.posterior_variance(net, x[:300], labeled=np.arange(120), **options | {"noise": 1})
    assert not programs


class Pooling(nn.Module):
    def __init__(self, *, masks):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 2)
        self.least = int(masks)

    def forward(self, ids):
        counts = (ids >= self.least)[..., None]
        return self.head((self.mix(self.embed(ids)).tanh() * counts).sum(1) / counts.sum(1))


@pytest.mark.slow
def test_padded_rows_have_the_variances_of_unpadded_ones():
    torch.manual_seed(0)
    net, rows = Pooling(masks=True), [torch.randint(1, 9, (1 + i // 2,)) for i in range(20)]
    features = np.concatenate([jacobians(net, row[None]) for row in rows])
    short, long = np.arange(4), np.arange(14, 20)
    for labeled, subset in (
        (np.arange(0, 20, 3), np.arange(20)[::-1]),
        (long, short),
        (short, long),
    ):
        found = jg.posterior_variance(
            net, jg.Padded(rows), labeled=labeled, subset=subset, noise=1e-3
        )
        np.testing.assert_allclose(found, solved(features, labeled, 1e-3)[subset], rtol=1e-4)
    sketched = jg.posterior_variance(net, jg.Padded(rows), labeled=short, noise=1, sketch=1024)
    np.testing.assert_allclose(sketched, solved(features, short, 1), rtol=0.3)
    # The one row of the subset has no padding, but the labelled ones have.
    with pytest.raises(ValueError, match="Padding changes"):
        net = Pooling(masks=False)
        jg.posterior_variance(net, jg.Padded(rows), labeled=short, subset=[19], noise=1)


@pytest.mark.slow
def test_a_sketch_comes_closer_as_it_grows():
    (x, _), model = table(200), mlp()
    options = {"labeled": np.arange(20), "noise": 0.1}
    exact = jg.posterior_variance(model, x, **options)
    errors = [
        np.abs(jg.posterior_variance(model, x, sketch=d, **options) / exact - 1).mean()
        for d in (16, 512)
    ]
    assert errors[1] < min(errors[0] / 2, 0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": 0}, "noise must be above 0"),
        ({"noise": -1}, "noise"),
        ({"labeled": [64]}, "labeled has the index 64"),
        ({"sketch": 10**7}, "A posterior of"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        jg.posterior_variance(mlp(), table()[0], **{"labeled": [0], "noise": 1} | options)


@pytest.mark.slow
def test_a_noise_below_rounding_is_warned_of():
    with pytest.warns(UserWarning, match="lost to float64's rounding"):
        jg.posterior_variance(mlp(), table()[0], labeled=[0, 1], noise=1e-20)
