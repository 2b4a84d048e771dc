"""Every method, on each kind of model and of rows."""

import numpy as np
import pytest
from flax import nnx

import jaxgrad as jg
from tests.gradients.zoo import Custom
from tests.helpers import assert_close, flat, mlp, slow_except, table
from tests.selection.test_select import METHODS

X, LABELS = table(40)[0], np.arange(40) % 3
OPTIONS = {"labeled": [0, 1], "loss": "cross_entropy", "chunk_size": 40}


@pytest.mark.parametrize("method", slow_except(["badge"], METHODS))
def test_an_ensemble_is_the_mean_of_its_members(method):
    members = [mlp(3, 3, seed, depth=1, batch_norm=False) for seed in range(2)]
    by_hand = Custom(lambda m, x: sum(f(x) for f in m.members) / 2, members=nnx.List(members))
    options = OPTIONS | {"method": method, "sketch": 16 if method == "bait" else None}
    heads = ["members.0.head", "members.1.head"] if method == "badge" else None
    np.testing.assert_array_equal(
        jg.select(jg.Ensemble(members), X, 6, **options),
        jg.select(by_hand, X, 6, wrt=heads, **options),
    )


@pytest.mark.slow
def test_an_ensembles_influence_is_the_sum_over_its_members():
    ensemble, y = jg.Ensemble([mlp(seed=seed, depth=1) for seed in range(2)]), table(40)[1]
    each = [jg.influence(ensemble, X, y, wrt=f"members.{i}") for i in range(2)]
    assert_close(jg.influence(ensemble, X, y), sum(each))


@pytest.mark.slow
def test_bait_takes_windows_and_dicts():
    windows = jg.Windows(X[:, 0], length=3, horizon=1)
    x, options = windows.batch(np.arange(37))[0], {"method": "bait", "loss": "mse", "sketch": 16}
    expected = jg.select(mlp(), x, 6, **options)
    np.testing.assert_array_equal(jg.select(mlp(), windows, 6, **options), expected)
    named = {"a": x[:, :1], "b": x[:, 1:]}
    np.testing.assert_array_equal(jg.select(mlp({"a": 1, "b": 2}), named, 6, **options), expected)


@pytest.mark.slow
def test_a_pytorch_module_and_its_dataset():
    torch = pytest.importorskip("torch")
    nn = torch.nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = nn.Conv1d(1, 2, 2), nn.Linear(4, 3)

        def forward(self, x):
            return self.head(self.conv(x[:, None]).tanh().flatten(1))

    torch.manual_seed(0)
    net, loss = Net(), nn.CrossEntropyLoss()
    data = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(LABELS))
    top = net(data.tensors[0]).softmax(1).topk(2).values.detach().numpy()
    picks = jg.select(net, data, 5, method="margin", loss=loss)
    np.testing.assert_array_equal(picks, np.argsort(top[:, 0] - top[:, 1])[:5])
    assert len(set(jg.select(net, data, 5, method="bait", loss=loss, sketch=16))) == 5

    g = flat(jg.grads(net, data, loss=loss))
    assert_close(jg.influence(net, data, on=data, loss=loss, method="dot"), g @ g.T)
    parts = [jg.influence(net, data, loss=loss, wrt=layer) for layer in (net.conv, net.head)]
    assert_close(jg.influence(net, data, loss=loss), sum(parts))
    loader = torch.utils.data.DataLoader(data, shuffle=True)
    assert_close(jg.influence(net, data, on=loader, loss=loss, method="dot"), g @ g.T)
