import copy

import jax
import numpy as np
import optax
import pytest

import jaxgrad as jg
from tests.helpers import assert_close, mlp, slow_except, table
from tests.scaling.forecasts import by_window, every_window, shops, windows_of

torch = pytest.importorskip("torch")
nn = torch.nn


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.past, self.weekday = nn.Linear(24, 3), nn.Embedding(7, 1)

    def forward(self, past, future):
        days = self.weekday(future[..., 0]) + self.weekday(past[:, -3:, 2].long())
        return self.past(past.flatten(1)) + days[..., 0]


def tensors(x):
    return jax.tree.map(lambda a: torch.tensor(np.asarray(a), dtype=torch.float32), x)


@pytest.mark.slow
def test_a_module_is_scored_trained_saved_and_handed_back(tmp_path):
    windows, net = windows_of(shops(), future=["weekday"]), Forecaster()
    model = jg.standardized(net, windows, per_window=True, skip="weekday")
    x, y = every_window(windows)
    past, mean, deviation = by_window(x["past"], 0)
    scaled = {"past": tensors(past), "future": tensors(x["future"]).long()}
    z = tensors((y - mean) / deviation)

    def norm(row):
        loss = nn.functional.mse_loss(net(**scaled)[row], z[row])
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, net.parameters())]).norm()

    with torch.no_grad():
        net.past.weight.mul_(2)  # The wrapper follows.
    assert_close(jg.grad_norms(model, windows).norm, [norm(row) for row in range(len(z))], 1e-3)
    np.testing.assert_array_equal(jg.select(model, windows, 4), jg.select(net, scaled, 4))

    twin = copy.deepcopy(net)
    jg.fit(model, windows, epochs=1, optimizer=optax.sgd(0.1), loss=nn.MSELoss())
    nn.functional.mse_loss(twin(**scaled), z).backward()
    torch.optim.SGD(twin.parameters(), 0.1).step()
    for ours, theirs in zip(net.parameters(), twin.parameters(), strict=True):
        assert_close(ours.detach(), theirs.detach(), 1e-3)

    with torch.no_grad():
        net.past.bias.add_(1)
        expected = net(**scaled).numpy()
    jg.save(model, tmp_path / "model")
    loaded = jg.load(tmp_path / "model")
    assert_close((jg.predict(loaded, windows) - mean) / deviation, expected, 1e-3)
    module = jg.to_torch(loaded, like=Forecaster())
    found = module(past=tensors(x["past"]), future=scaled["future"]).detach().numpy()
    assert_close((found - mean) / deviation, expected, 1e-3)
    assert dict(module.named_buffers()).keys() == {"x_mean", "x_scale", "floors"}
    assert np.isfinite(jg.fit(loaded, windows, epochs=1).train_loss).all()


@pytest.mark.slow
def test_a_module_whose_training_mode_cannot_be_read_is_still_saved(tmp_path):
    class Moody(nn.Linear):
        def forward(self, x):
            return super().forward(-x if self.training and x.sum() > 0 else x)

    x, y = table()
    model = jg.standardized(Moody(3, 1), x, y)
    jg.save(model, tmp_path / "model")
    assert_close(jg.predict(jg.load(tmp_path / "model"), x), jg.predict(model, x))


def test_a_module_takes_ids_unchanged_and_other_integers_scaled():
    class Tabular(nn.Module):
        def __init__(self):
            super().__init__()
            self.town, self.age = nn.Embedding(5, 1), nn.Linear(1, 1)

        def forward(self, town, age):
            return self.town(town) + self.age(age)

    net, town, age = Tabular(), np.arange(20) % 5, 40 * np.arange(20)[:, None]
    model = jg.standardized(net, {"town": town, "age": age})
    expected = net(torch.tensor(town), tensors((age - age.mean()) / age.std())).detach()
    assert_close(jg.predict(model, {"town": town, "age": age}), expected)
    with pytest.raises(ValueError, match="ids must be from 0 to 4"):
        jg.predict(model, {"town": town + 1, "age": age})
    with pytest.raises(ValueError, match="skip"):
        jg.standardized(nn.Embedding(5, 2), town)


@pytest.mark.parametrize("per_window", [False, True])
@pytest.mark.parametrize("kind", slow_except(["mlp"], ["mlp", "flat", "chain"]))
def test_to_torch_takes_and_gives_raw_units(kind, per_window):
    windows = windows_of(shops(), ["price", "sales"] if kind != "chain" else "sales")
    if kind == "chain":
        like = nn.Sequential(nn.Flatten(), nn.Linear(24, 3))
        inner = jg.from_torch(like)
    else:
        like = nn.Sequential(*[nn.Flatten()][: kind == "mlp"], nn.Linear(24, 12, bias=False))
        inner = mlp((8, 3), (3, 2, 2), depth=0)
    model = jg.standardized(inner, windows, per_window=per_window, skip="weekday")
    x = every_window(windows)[0]
    x[0] = 0
    batch = tensors(x).requires_grad_()
    found = jg.to_torch(model, like=like)(batch)
    np.testing.assert_allclose(found.detach(), jg.predict(model, x), 2e-3)
    assert torch.autograd.grad(found.sum(), batch)[0].isfinite().all()


def exported(module, x):
    """The exported module's outputs, for another number of rows."""
    shapes = jax.tree.map(lambda _: {0: torch.export.Dim.DYNAMIC}, x)
    program = torch.export.export(module, (x,), dynamic_shapes=(shapes,))
    return program.module()(jax.tree.map(lambda a: a[:3], x)).detach().numpy()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["window", "inputs", "overall", "dict", "chain", "graph"])
def test_every_result_of_to_torch_can_be_exported(kind):
    windows = windows_of(shops(), future=["weekday"] if kind == "dict" else None)
    x, like = every_window(windows)[0], nn.Sequential(nn.Flatten(), nn.Linear(24, 3))
    batch = tensors(x)
    if kind == "dict":
        like, batch["future"] = Forecaster(), batch["future"].long()
    if kind == "graph":
        like = nn.Conv1d(8, 2, 3)
    if kind in ("chain", "graph"):
        model = jg.from_torch(like, x)
    else:
        options = {"per_window": kind != "overall", "outputs": kind != "inputs"}
        model = jg.standardized(like, windows, skip="weekday", **options)
    assert_close(exported(jg.to_torch(model, like=like), batch), jg.predict(model, windows)[:3])


@pytest.mark.slow
def test_the_module_scales_the_whole_range_of_floats():
    like, noise = nn.Linear(8, 2), np.random.default_rng(0).normal(size=40)
    windows = jg.Windows(1e-30 * noise, length=8, horizon=2)
    module = jg.to_torch(jg.standardized(like, windows, per_window=True), like=like)
    rows = np.stack([1e-30 * noise[:8], noise[:8], np.where(np.arange(8) == 7, 9.97e36, noise[:8])])
    mean, deviation = rows.mean(axis=1, keepdims=True), rows.std(axis=1, keepdims=True)
    expected = like(tensors((rows - mean) / deviation)).detach()
    assert_close((module(tensors(rows)).detach().numpy() - mean) / deviation, expected)

    # A tensor of float64 is narrowed only after it is scaled.
    seconds = 1.7e9 + 4000 * noise.reshape(5, 8)
    with pytest.warns(match="Subtract its offset"):
        module = jg.to_torch(jg.standardized(like, seconds), like=like)
    scaled = (seconds - module.x_mean.numpy()) / module.x_scale.numpy()
    assert_close(module(torch.tensor(seconds)).detach(), like(tensors(scaled)).detach())
