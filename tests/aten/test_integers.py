"""Integers are PyTorch's, or the user is told."""

import jax
import numpy as np
import pytest

import jaxgrad as jg
from tests.helpers import assert_close, slow_except

torch = pytest.importorskip("torch")
nn = torch.nn


class Of(nn.Module):
    """A linear layer on `features(self, x)`."""

    def __init__(self, features):
        super().__init__()
        torch.manual_seed(0)
        self.features, self.head = features, nn.Linear(3, 1)
        self.shop, self.day = nn.Embedding(5, 1), nn.Embedding(3, 1)
        self.register_buffer("flags", torch.arange(9) % 2 == 0)

    def forward(self, x):
        return self.head(self.features(self, x).float())


def expected(net, x):
    return net(torch.tensor(x)).detach().numpy()


IDS = np.arange(24).reshape(8, 3) % 3


def test_an_input_keeps_its_own_dtype():
    net = Of(lambda m, x: (x - 128) / (255 if x.dtype == torch.uint8 else 1))
    pixels = (IDS * 100).astype(np.uint8)
    assert_close(jg.predict(net, pixels), expected(net, pixels))


def test_a_fault_in_integers_or_booleans_spoils_its_row_alone():
    def features(m, x):
        looked_up, hashed = m.flags[x[:, 0]], x[:, 1] * 92821 % 7
        return torch.stack([looked_up, hashed > 2, (x[:, 2] << 20) % 3 > 0], 1)

    net, x = Of(features), IDS.copy()
    right = expected(net, x)
    x[4, 0], x[5, 1], x[7, 2] = 9, 50_000, 5000
    right[[4, 5, 7]] = np.nan
    with pytest.warns(UserWarning, match="nan for 3 of the rows, first for row 4"):
        np.testing.assert_allclose(jg.predict(net, x), right, 1e-5)
    with pytest.raises(FloatingPointError, match="row 4"):
        jg.expected_grad_norms(net, x, loss="mse")
    with jax.enable_x64(True):
        assert_close(jg.predict(net, x[5:]), expected(net, x[5:]))


class HashGrid(nn.Module):
    def __init__(self, gives_ids):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.drop, self.gives_ids = nn.Embedding(97, 2), nn.Dropout(0.1), gives_ids

    def forward(self, x):
        cell = (x * 512).long()
        ids = (cell[:, 0] ^ cell[:, 1] * 805_459_861) % 97
        return ids if self.gives_ids else self.drop(self.table(ids))


@pytest.mark.parametrize("how", slow_except(["floats"], ["floats", "ids", "samples", "members"]))
def test_predict_tells_of_a_hash_that_overflows_and_of_its_cure(how):
    net, x = HashGrid(gives_ids=how == "ids").eval(), np.zeros((12, 2), np.float32)
    x[:, 0], x[10, 1] = np.arange(12) / 16, 0.75  # Past the rows that the module is read on.
    model = jg.Ensemble([net]) if how == "members" else net
    options = {"samples": {"samples": 2}, "members": {"each": True}}.get(how, {})
    jg.predict(model, x, subset=range(10), **options)  # A warning would be an error.
    with pytest.warns(UserWarning, match="1 of the rows, first for row 10.*jax_enable_x64"):
        jg.predict(model, x, subset=range(2, 12), **options)
    with jax.enable_x64(True):
        assert_close(jg.predict(model, x), expected(net, x))


def test_a_divisor_of_zero_spoils_its_row_alone():
    def features(m, x):
        a, b, c, d = x.unbind(1)
        return torch.stack([6 // a, 7 % b + c.fmod(c), a.div(d, rounding_mode="trunc")], 1)

    net, x = Of(features), np.arange(1, 33).reshape(8, 4)
    right = expected(net, x)
    x[[4, 5, 6, 7], [0, 1, 2, 3]], right[4:] = 0, np.nan
    with pytest.warns(UserWarning, match="division by 0"):
        np.testing.assert_allclose(jg.predict(net, x), right, 1e-5)
    with pytest.raises(FloatingPointError, match="row 4"):
        jg.grad_norms(net, x, np.zeros(8))


@pytest.mark.parametrize("dtype", slow_except([np.float32], [np.int64, np.float32]))
def test_an_id_out_of_range_in_a_column_is_named(dtype):
    def features(m, x):
        ids = x[:, 1:].long()
        return torch.cat([x[:, :1], m.shop(ids[:, 0]), m.day(ids[:, -1])], 1)

    net, x = Of(features), IDS.astype(dtype)
    x[:, 0], x[5, 1] = -7, 4
    assert_close(jg.predict(net, x), expected(net, x))
    for bad in (3, -1):
        x[6, 2] = bad
        for rows in (x, jax.numpy.asarray(x)):
            with pytest.raises(ValueError, match=r"row 6, column 2.*sizes are \{1: 5, 2: 3\}"):
                jg.predict(net, rows)


def test_a_distribution_does_not_count_as_a_branch_on_data(monkeypatch):
    # torch.compile, which other tests use, turns this off for the whole process.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    net = Of(lambda m, x: torch.distributions.Normal(x, x.exp()).log_prob(x.sin()))
    x = np.linspace(-1, 1, 24, dtype=np.float32).reshape(8, 3)
    assert_close(jg.predict(net, x), expected(net, x))
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0, -1)
