"""Schedules have the values that Python gives them, and optimizers do what their name says."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._training.rates import Rates
from tests.helpers import assert_close, assert_same_model, table
from tests.training.counter import Counter, downhill

X, Y = table(512)


def linear(outputs=1):
    return nnx.Linear(3, outputs, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("schedule", "exact"),
    [
        (lambda s: 1e-3 / (1 + 1e-10 * s**2), None),
        (lambda s: 1e-3 / (1 + 1e-20 * (s * s * s * s)), None),
        (lambda s: 1e-3 / 2 ** (s // 2000), None),
        (lambda s: 1e-3 * 0.99999**s, None),
        (lambda s: 1e-3 * (1 - s * 65_536 / 10**10), None),
        (lambda s: 1e-3 / (1 + 1e-10 * jnp.square(s)), lambda s: 1e-3 / (1 + 1e-10 * s * s)),
        (optax.cosine_decay_schedule(1e-3, 100_000), lambda s: 1e-3 * np.cos(np.pi * s / 2e5) ** 2),
    ],
)
def test_a_schedule_has_its_value_in_python(schedule, exact):
    rates = Rates(schedule, None, 100_001)
    for first in (0, 46_300, 99_801):
        expected = [(exact or schedule)(step) for step in range(first, first + 200)]
        np.testing.assert_allclose(rates.take(first, 200), expected, rtol=2e-5, atol=2e-9)


@pytest.mark.filterwarnings("ignore:Bitwise inversion")
@pytest.mark.parametrize(
    "schedule",
    [
        lambda s: 0.1 * jnp.minimum(s**-0.5, s * 4**-1.5),
        lambda s: 0.1 / jnp.sqrt(s.astype(jnp.float32) + 1),
        lambda s: 0.1 * ~(s < 5) + 0.01,
        lambda s: 0.1 * jax.lax.min(s, jnp.int32(5)),
        lambda s: jax.random.uniform(jax.random.fold_in(jax.random.key(0), s)),
    ],
)
def test_a_schedule_may_be_written_for_arrays_alone(schedule):
    expected = jax.vmap(schedule)(jnp.arange(512))[:20]
    np.testing.assert_array_equal(Rates(schedule, None, 20).take(0, 20), expected)


def test_fit_follows_such_a_schedule():
    """Under a constant gradient, Adam moves by the rate at each step."""
    model, schedule = nnx.Linear(1, 1, rngs=nnx.Rngs(0)), lambda s: 1e-3 / (1 + 1e-10 * s**4)
    options = {"loss": lambda p, t: -p, "learning_rate": schedule, "batch_size": 1}
    jg.fit(model, [[0.0]], [0.0], steps=1000, **options)
    np.testing.assert_allclose(model.bias[0], sum(map(schedule, range(1000))), rtol=1e-4)


@pytest.mark.parametrize(
    "step",
    [
        lambda s: jnp.clip(s, 0, 100) ** 4,
        pytest.param(lambda s: (s % 100) ** 4, marks=pytest.mark.slow),
        pytest.param(lambda s: 2 ** (s // 99), marks=pytest.mark.slow),
    ],
)
def test_a_bounded_power_inside_an_optimizer_passes(step):
    history = jg.fit(linear(), X, Y, steps=300, optimizer=optax.sgd(lambda s: 0.1 / (1 + step(s))))
    assert history.train_loss[-1] < history.train_loss[0]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: inner,
        pytest.param(lambda inner: optax.apply_if_finite(inner, 3), marks=pytest.mark.slow),
    ],
)
def test_a_schedule_that_overflows_inside_an_optimizer_warns(wrap):
    optimizer = wrap(optax.adam(lambda s: 1e-3 / (1 + 1e-10 * s**4)))
    options = {"x": X, "y": Y, "optimizer": optimizer}
    jg.fit(linear(), steps=200, **options)
    with pytest.warns(UserWarning, match=r"step count, an int32.*300 steps"):
        jg.fit(linear(), steps=300, **options)


@pytest.mark.parametrize("momentum", [None, 0.9])
def test_an_optimizer_of_per_example_gradients_is_refused(momentum):
    model = linear(3)
    with pytest.raises(ValueError, match="no privacy"):
        jg.fit(model, X, X, epochs=1, optimizer=optax.contrib.dpsgd(0.1, 1.0, 1.0, 0, momentum))
    assert_same_model(model, linear(3))


def test_reduce_on_plateau_warns_and_its_cure_works():
    y = X @ [1, 2, 3] + 0.1 * table(512, seed=1)[1]

    def final_loss(**plateau):
        optimizer = optax.chain(optax.adam(0.002), optax.contrib.reduce_on_plateau(**plateau))
        return jg.fit(linear(), X, y, epochs=90, batch_size=8, optimizer=optimizer).train_loss[-1]

    with pytest.warns(UserWarning, match="accumulation_size=64"):
        frozen = final_loss()
    least = np.linalg.lstsq(np.c_[X, np.ones(512)], y)[1][0] / 512
    assert final_loss(accumulation_size=64) < 1.02 * least < frozen / 10


def test_a_schedule_free_optimizer_warns():
    with pytest.warns(UserWarning, match="schedule_free_eval_params"):
        jg.fit(linear(), X, Y, epochs=1, optimizer=optax.contrib.schedule_free_adamw(0.01))


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({"learning_rate": 0.1}, lambda t: 0.1 + 0 * t),
        ({"decay": "cosine"}, lambda t: 1e-3 * np.cos(np.pi * t / 1400) ** 2),
        (
            {"learning_rate": optax.exponential_decay(0.1, 100, 0.5)},
            lambda t: 0.1 * 0.5 ** (t / 100),
        ),
        (
            {"learning_rate": lambda t: 0.1 if t < 600 else 0.01},
            lambda t: np.where(t < 600, 0.1, 0.01),
        ),
    ],
)
def test_rates_follow_their_schedule(options, rates):
    """Under a constant gradient, Adam moves by the rate at each step."""
    jg.fit(model := Counter(1), [[1.0]], [0.0], steps=700, loss=downhill, **options)
    assert_close(model.w[...], [rates(np.arange(700)).sum()])


@pytest.mark.parametrize(
    "optimizer",
    [
        pytest.param(optax.lbfgs(), marks=pytest.mark.slow),
        optax.polyak_sgd(0.1),
        pytest.param(
            optax.chain(optax.adam(0.05), optax.contrib.reduce_on_plateau()), marks=pytest.mark.slow
        ),
        pytest.param(optax.MultiSteps(optax.adam(0.1), 2), marks=pytest.mark.slow),
        pytest.param(optax.inject_hyperparams(optax.adamw)(0.05), marks=pytest.mark.slow),
        pytest.param(optax.noisy_sgd(0.1, key=jax.random.key(0)), marks=pytest.mark.slow),
        optax.adamw(0.05, mask=lambda params: {path: "kernel" in path for path in params}),
    ],
)
def test_optimizers_with_special_needs(optimizer):
    x = X[:101]  # One batch.
    history = jg.fit(linear(), x, x @ [1, 2, 3], epochs=150, optimizer=optimizer)
    assert history.train_loss[-1] < 0.01 * history.train_loss[0]
