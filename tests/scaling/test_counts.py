"""Poisson's loss, alone and under `standardized`, and losses that scaled targets would spoil."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln

import jaxgrad as jg
from tests.helpers import assert_close, mlp, plain_grads, slow_except, table
from tests.scaling.forecasts import every_window
from tests.scaling.test_files import version


def counted(sizes, days=280):
    """Windows of weekly counts, and the true rate of each of their targets."""
    rates = np.outer(sizes, 1 + 0.5 * np.sin(np.arange(days) * 2 * np.pi / 7)).ravel()
    counts = np.random.default_rng(0).poisson(rates).astype(float)
    windows = jg.Windows(counts, length=28, horizon=2, groups=np.arange(len(rates)) // days)
    return windows, rates[windows.target_rows]


def network(outputs=2):
    return mlp(28, outputs, depth=1, width=16, batch_norm=False, bias=True)


def test_the_loss_and_its_gradients_are_poissons():
    (x, _), model = table(), mlp(batch_norm=False)
    counts = np.random.default_rng(0).poisson(2, len(x))
    losses, gradients = plain_grads(model, x, counts, lambda p, y: jnp.exp(p[0]) - y * p[0])
    assert_close(jg.losses(model, x, counts, loss="poisson"), losses)
    found = jg.grads(model, x, counts, loss="poisson")
    assert_close(found["head.kernel"], gradients["head.kernel"])
    with pytest.raises(ValueError, match="cannot be negative"):
        jg.losses(model, x, counts - 1, loss="poisson")
    with pytest.raises(ValueError, match="Without targets"):
        jg.expected_grad_norms(model, x, loss="poisson")


@pytest.mark.parametrize("scaling", slow_except(["per window"], ["per window", "overall", "none"]))
def test_rates_are_recovered(scaling):
    sizes = [3, 40, 5000] * 4 if scaling == "per window" else [3] * 12
    (windows, rates), model = counted(sizes), network()
    if scaling != "none":
        model = jg.standardized(model, windows, per_window=scaling == "per window")
    options = {"steps": 600, "learning_rate": 0.01, "decay": "cosine", "batch_size": 64}
    history = jg.fit(model, windows, loss="poisson", validation=windows, metrics=["mae"], **options)
    found = np.exp(jg.predict(model, windows))
    for size in set(sizes):
        ratios = (found / rates)[np.array(sizes)[windows.starts // 280] == size]
        assert abs(ratios.mean() - 1) < 0.06 and ratios.std() < 0.03 + 0.35 / size**0.5
    assert_close(history.metrics["mae"][-1], np.abs(found - every_window(windows)[1]).mean())


@pytest.mark.parametrize("per_window", slow_except([True], [True, False]))
def test_logs_are_scaled_about_the_log_of_the_mean_and_are_saved(per_window, tmp_path):
    (windows, _), inner = counted([4, 900], days=40), network()
    model = jg.standardized(inner, windows, per_window=per_window, outputs="log")
    x, y = every_window(windows)
    mean, deviation = model.x_mean[...], model.x_scale[...]
    if per_window:
        mean, deviation = x.mean(axis=1, keepdims=True), x.std(axis=1, keepdims=True)
    means = mean * (1 + deviation / mean) ** jg.predict(inner, (x - mean) / deviation)
    assert_close(jg.losses(model, windows, loss="poisson"), (means - y * np.log(means)).mean(1))
    jg.save(model, tmp_path / "model")
    assert version(tmp_path / "model") == "3"
    assert_close(np.exp(jg.predict(jg.load(tmp_path / "model"), windows)), means)
    with pytest.raises(ValueError, match="logs of means"):
        jg.losses(model, windows, loss="mae")


@pytest.mark.slow
def test_only_a_run_that_starts_changes_what_the_outputs_are():
    windows, _ = counted([0, 50], days=40)
    members = [jg.standardized(network(), windows, per_window=True) for _ in range(2)]
    model = jg.Ensemble(members)
    before = jg.predict(model, windows)
    with pytest.raises(ValueError, match='outputs="log"'):
        jg.losses(model, windows, loss="poisson")
    with pytest.raises(ValueError, match="wrt"):
        jg.fit(model, windows, loss="poisson", epochs=1, wrt="nothing")
    np.testing.assert_array_equal(jg.predict(model, windows), before)
    jg.fit_many(members, windows, loss="poisson", epochs=1, learning_rate=0)
    assert np.exp(jg.predict(model, windows))[[0, -1], 0] == pytest.approx([0, 50], abs=15)
    jg.fit(members[0], windows, epochs=1, learning_rate=0)
    assert_close(jg.predict(members[0], windows), before)


RAW = {
    "poisson": (lambda p, y: jnp.exp(p) - y * p, 2),
    "poisson of means": (lambda p, y: p - y * jnp.log(p), 2),
    "tweedie": (lambda p, y: 2 * y * jnp.exp(-p / 2) + 2 * jnp.exp(p / 2), 2),
    "logs": (lambda p, y: (jnp.log1p(jnp.maximum(p, 0)) - jnp.log1p(jnp.maximum(y, 0))) ** 2, 2),
    "mape": (lambda p, y: jnp.abs(p - y) / (jnp.abs(y) + 1e-6), 2),
    "smape": (lambda p, y: jnp.abs(p - y) / (jnp.abs(p) + jnp.abs(y) + 1e-8), 2),
    "in stock": (lambda p, y: jnp.where(y > 0, (p - y) ** 2, 0), 2),
    "dispersed": (lambda p, y: gammaln(y + 1) - gammaln(y + p[:, 1]) - y * p[:, 0], (2, 2)),
}
SCALED = {
    "root": (lambda p, y: jnp.sqrt(jnp.mean((p - y) ** 2)), 2),
    "one side": (lambda p, y: jnp.maximum(y - p, 0), 2),
    "peaks": (lambda p, y: (1 + jnp.abs(y)) * (p - y) ** 2, 2),
    "shrunk": (lambda p, y: (p - y) ** 2 + 0.1 * p**2, 2),
    "gaussian": (lambda p, y: (p[:, 0] - y) ** 2 / p[:, 1] + jnp.log(p[:, 1]), (2, 2)),
}


@pytest.mark.parametrize("name", slow_except(["poisson"], RAW))
def test_a_loss_for_raw_targets_is_not_given_scaled_ones_in_silence(name):
    (loss, outputs), (windows, _) = RAW[name], counted([4, 900], days=40)
    model = jg.standardized(network(outputs), windows, per_window=True)
    with pytest.raises(UserWarning, match="seems meant for raw values"):
        jg.fit(model, windows, loss=loss, epochs=1)


@pytest.mark.slow
@pytest.mark.parametrize("name", SCALED)
def test_other_losses_pass(name):
    (loss, outputs), (windows, _) = SCALED[name], counted([4, 900], days=40)
    model = jg.standardized(network(outputs), windows, per_window=True)
    model.model.head.bias[...] += 5  # A variance is positive.
    assert np.isfinite(jg.losses(model, windows, loss=loss)).all()


@pytest.mark.slow
def test_pytorchs_loss_is_the_same_and_its_module_gives_the_same_logs():
    torch = pytest.importorskip("torch")
    nn, (windows, _) = torch.nn, counted([4, 900], days=40)
    net, (x, y) = nn.Linear(28, 2), map(torch.tensor, every_window(windows))
    model = jg.standardized(net, windows, per_window=True)
    with pytest.raises(UserWarning, match="seems meant for raw values"):
        jg.losses(model, windows, loss=nn.PoissonNLLLoss(log_input=False))
    jg.fit(model, windows, loss=nn.PoissonNLLLoss(), epochs=1)
    logs = jg.to_torch(model, like=net)(x.float()).detach()
    assert_close(jg.predict(model, windows), logs)
    for full in (False, True):
        expected = nn.PoissonNLLLoss(full=full, reduction="none")(logs, y).mean(1)
        found = jg.losses(model, windows, loss=nn.PoissonNLLLoss(full=full))
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=0.01)
