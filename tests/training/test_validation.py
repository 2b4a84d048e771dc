import jax.numpy as jnp
import numpy as np
import pytest

import jaxgrad as jg
from tests.helpers import assert_close, assert_same_model, mlp, table

X, Y = table(120)
WEIGHTS = np.random.default_rng(1).random(120).round(1)
LABELS = np.digitize(Y, [0.3, 1.2])


def small(outputs=1, seed=0):
    return mlp(3, outputs, seed, depth=1, batch_norm=False)


def last(history):
    return {name: values[-1] for name, values in history.metrics.items()}


@pytest.fixture
def sk():
    return pytest.importorskip("sklearn.metrics")


@pytest.mark.parametrize("held", [[7, 3], np.arange(120) % 3 == 0, slice(90, None)])
def test_rows_of_x_are_left_out_of_training_and_keep_their_weights(held):
    rest = np.setdiff1d(np.arange(100), np.arange(120)[held])[::-1]
    options = {"epochs": 2, "sample_weight": WEIGHTS}
    ours = jg.fit(a := small(), X, Y, subset=range(99, -1, -1), validation=held, **options)
    jg.fit(b := small(), X, Y, subset=rest, **options)
    assert_same_model(a, b)
    assert_close(ours.val_loss[-1], np.average(jg.losses(b, X, Y)[held], weights=WEIGHTS[held]))
    assert ours.metrics == {}


@pytest.mark.parametrize("weights", [pytest.param(None, marks=pytest.mark.slow), WEIGHTS])
def test_metrics_of_a_regression_are_in_raw_units(weights, sk):
    y = 1000 * np.column_stack([Y, -Y]) + 5
    model = jg.standardized(small(2), X, y)
    metrics = {"mae": "mae", "mse": "mse", "low": lambda p, t: p[0] < t[0]}
    history = jg.fit(
        model, X, y, epochs=2, loss="huber", validation=(X, y, weights), metrics=metrics
    )
    predicted = jg.predict(model, X)
    expected = {
        "mae": sk.mean_absolute_error(y, predicted, sample_weight=weights),
        "mse": sk.mean_squared_error(y, predicted, sample_weight=weights),
        "low": np.average(predicted[:, 0] < y[:, 0], weights=weights),
    }
    assert last(history) == pytest.approx(expected, rel=1e-5)
    assert history.metrics["mae"].shape == (2,)
    huber = np.average(jg.losses(model, X, y, loss="huber"), weights=weights)
    assert_close(history.val_loss[-1], huber)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        ("cross_entropy", LABELS),
        pytest.param("cross_entropy", np.eye(3)[LABELS], marks=pytest.mark.slow),
        pytest.param(lambda logits, label: -logits[label], LABELS, marks=pytest.mark.slow),
    ],
)
def test_metrics_of_classes(loss, y, sk):
    options = {"validation": (X, y, WEIGHTS), "metrics": ["accuracy", "cross_entropy"]}
    history = jg.fit(model := small(3), X, y, epochs=1, loss=loss, **options)
    logits = np.float64(jg.predict(model, X))
    expected = {
        "accuracy": sk.accuracy_score(LABELS, logits.argmax(1), sample_weight=WEIGHTS),
        "cross_entropy": sk.log_loss(LABELS, softmax(logits), sample_weight=WEIGHTS),
    }
    assert last(history) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        ("binary_cross_entropy", Y > 1),
        pytest.param("binary_cross_entropy", X > 0, marks=pytest.mark.slow),
        pytest.param(
            lambda logit, label: jnp.exp((1 - 2 * label) * logit), Y > 1, marks=pytest.mark.slow
        ),
    ],
)
def test_accuracy_of_binary_logits(loss, y, sk):
    model, options = small(y[0].size), {"validation": (X, y), "metrics": ["accuracy"]}
    history = jg.fit(model, X, y, epochs=5, learning_rate=0.05, loss=loss, **options)
    expected = sk.accuracy_score(y, jg.predict(model, X).reshape(y.shape) > 0)
    assert 0 < expected < 1 and last(history) == pytest.approx({"accuracy": expected})


@pytest.mark.slow
def test_a_pytorch_loss_says_what_is_ignored_and_what_outputs_mean(sk):
    nn = pytest.importorskip("torch").nn
    y, metrics = np.where(WEIGHTS < 0.3, -1, LABELS), ["accuracy", "cross_entropy"]
    loss = nn.CrossEntropyLoss(ignore_index=-1, label_smoothing=0.1)
    history = jg.fit(
        model := small(3), X, y, epochs=1, loss=loss, validation=(X, y), metrics=metrics
    )
    logits, y = np.float64(jg.predict(model, X))[y >= 0], y[y >= 0]
    expected = sk.accuracy_score(y, logits.argmax(1)), sk.log_loss(y, softmax(logits))
    assert_close(list(last(history).values()), expected)

    net, y = nn.Sequential(nn.Linear(3, 1), nn.Sigmoid()), Y > 1
    options = {"validation": (X, y), "metrics": ["accuracy", "binary_cross_entropy"]}
    history = jg.fit(net, X, y, epochs=1, loss=nn.BCELoss(), **options)
    p = jg.predict(net, X)[:, 0]
    assert_close(list(last(history).values()), [sk.accuracy_score(y, p > 0.5), sk.log_loss(y, p)])


@pytest.mark.slow
@pytest.mark.parametrize("stack", [False, True])
def test_five_folds_of_six_rates_are_one_call(stack, sk):
    folds = np.array_split(np.random.default_rng(0).permutation(120), 5)
    each = [{"learning_rate": 0.1**n, "validation": fold} for n in range(1, 7) for fold in folds]
    models = [small() for _ in each]
    histories = jg.fit_many(models, X, Y, each=each, stack=stack, epochs=8, metrics=["mae"])
    for model, history, options in zip(models, histories, each, strict=True):
        fold = options["validation"]
        expected = sk.mean_absolute_error(Y[fold], jg.predict(model, X, subset=fold))
        assert last(history) == pytest.approx({"mae": expected}, rel=1e-5)
    by_rate = np.reshape([history.val_loss[-1] for history in histories], (6, 5)).mean(axis=1)
    assert np.all(np.diff(by_rate) > 0)


def test_a_checkpoint_keeps_the_metrics_and_knows_them(tmp_path):
    metrics = {"mae": "mae", "mine": lambda p, t: p * t}
    options = {"epochs": 3, "validation": (X, Y, WEIGHTS), "metrics": metrics}
    expected = jg.fit(small(), X, Y, **options)
    options["checkpoint"] = tmp_path / "run"
    jg.fit(small(), X, Y, on_epoch=lambda e: e.epoch == 1, **options)
    for change, message in (
        ({"metrics": {"mae": "mae"}}, "other metrics"),
        ({"metrics": metrics | {"mine": lambda p, t: p + t}}, "another metric 'mine'"),
        ({"validation": (X, Y)}, r"other validation weights\."),
    ):
        with pytest.raises(ValueError, match=message):
            jg.fit(small(), X, Y, **options | change)
    np.testing.assert_equal(jg.fit(small(), X, Y, **options).metrics, expected.metrics)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation": None, "metrics": ["mae"]}, "needs validation="),
        ({"metrics": "mae"}, "must be a dict by name"),
        ({"metrics": ["rmse"]}, r"metrics\['rmse'\] must be one of 'accuracy'"),
        ({"metrics": {"mine": 3}}, r"metrics\['mine'\] must be one of"),
        ({"metrics": {"mine": lambda p, t: np.abs(p - t)}}, "(?s)'mine'.*written in JAX"),
        ({"metrics": ["accuracy"]}, "'accuracy' needs to know the classes"),
        ({"metrics": ["binary_cross_entropy"]}, "between 0 and 1"),
        ({"validation": (X, Y, WEIGHTS[:5])}, "validation weights must have one number"),
        ({"validation": (X, Y, 0 * WEIGHTS)}, "validation weights is 0 for every row"),
        ({"validation": (X, Y, WEIGHTS, WEIGHTS)}, "but got a tuple"),
        ({"validation": X}, "but got a ndarray"),
        ({"validation": Y}, "validation must hold integer positions"),
        ({"validation": [120]}, "validation has the index 120"),
        ({"validation": []}, "no rows to validate on"),
        ({"validation": range(120)}, "no rows to train on"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jg.fit(small(), X, Y, **{"epochs": 1, "validation": (X, Y)} | options)
