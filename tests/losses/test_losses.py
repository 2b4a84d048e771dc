import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._losses.kinds import Rule
from tests.helpers import assert_close, mlp, table


class Shift(nnx.Module):
    """Its gradient is the loss's slope."""

    def __init__(self, *shape):
        self.bias = nnx.Param(jnp.zeros(shape))

    def __call__(self, x):
        return x + self.bias[...]


@pytest.mark.parametrize(
    ("loss", "theirs", "kind"),
    [
        ("mse", "mse_loss", "real"),
        ("mae", "l1_loss", "real"),
        ("huber", "huber_loss", "real"),
        ("cross_entropy", "cross_entropy", "labels"),
        ("cross_entropy", "cross_entropy", "probabilities"),
        ("binary_cross_entropy", "binary_cross_entropy_with_logits", "probabilities"),
    ],
)
def test_named_losses_and_slopes_equal_pytorch(loss, theirs, kind):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    x = 3 * rng.normal(size=(20, 4))
    x[0], x[1] = 0, [200, -200, 0, 1]  # Kinks, and logits that overflow a naive formula.
    y = {
        "real": rng.normal(size=x.shape) * (x != 0),
        "labels": rng.integers(0, 4, 20),
        "probabilities": rng.dirichlet(np.ones(4), 20),
    }[kind]
    inputs, function = torch.tensor(x, requires_grad=True), getattr(torch.nn.functional, theirs)
    values = torch.stack([function(inputs[[i]], torch.tensor(y[[i]])) for i in range(20)])
    values.sum().backward()
    np.testing.assert_allclose(jg.losses(Shift(4), x, y, loss=loss), values.detach(), 1e-4, 1e-6)
    np.testing.assert_allclose(jg.grads(Shift(4), x, y, loss=loss)["bias"], inputs.grad, 1e-4, 1e-6)


def test_a_rule_keeps_the_repr_by_which_checkpoints_know_it():
    expected = (
        "Rule(kind='nll', reduction='mean', delta=1.0, label_smoothing=0.0, ignore_index=-100)"
    )
    assert repr(Rule("nll")) == expected


@pytest.mark.parametrize("loss", ["mse", lambda p, t: (p - t) ** 2])
def test_axes_of_size_one_are_ignored(loss):
    x, y = table()
    expected = (jg.predict(mlp(), x)[:, 0] - y) ** 2
    for targets in (y, y[:, None], y[:, None, None]):
        assert_close(jg.losses(mlp(), x, targets, loss=loss), expected)
        assert_close(jg.losses(mlp(3, ()), x, targets, loss=loss), expected)


@pytest.mark.slow
def test_labels_may_be_columns_floats_or_sequences():
    x, labels = table()[0], np.arange(64) % 3
    expected = jg.losses(mlp(3, 3), x, labels, loss="cross_entropy")
    for form in (labels[:, None], labels.astype(float), np.eye(3, dtype=int)[labels]):
        assert_close(jg.losses(mlp(3, 3), x, form, loss="cross_entropy"), expected)
    steps = jg.losses(Shift(3), x.reshape(32, 2, 3), labels.reshape(32, 2), loss="cross_entropy")
    each = jg.losses(Shift(3), x, labels, loss="cross_entropy")
    assert_close(steps, each.reshape(32, 2).mean(axis=1))


@pytest.mark.parametrize(
    ("outputs", "y", "loss", "message"),
    [
        (3, [0, 3], "cross_entropy", "3 at row 1.*from 0 to 2"),
        (3, [-1, 0], "cross_entropy", "-1 at row 0"),
        (3, [0, 0.5], "cross_entropy", "0.5 at row 1"),
        (3, [[1, 0, 0], [1, 1, 0]], "cross_entropy", "row 1.*sum to 1"),
        (3, [[1, 0], [1, 0]], "cross_entropy", "for labels or"),
        (1, [0, 1], "cross_entropy", "binary_cross_entropy"),
        (1, [1, -1], "binary_cross_entropy", "-1 at row 1.*between 0 and 1"),
        (3, [0, 1], "mse", 'pass loss="cross_entropy"'),
        (1, [0, 1], "l2", "loss must be one of"),
        (3, [[0, 1], [0, 1]], lambda p, t: p - t, r"failed on one example.*\(3,\).*\(2,\)"),
    ],
)
def test_bad_targets(outputs, y, loss, message):
    with pytest.raises(ValueError, match=message):
        jg.losses(mlp(3, outputs), np.zeros((2, 3)), y, loss=loss)


def test_a_function_may_take_other_targets_and_need_not_be_differentiable():
    x, labels = table()[0], np.arange(64) % 3
    hits = jg.losses(mlp(3, 3), x, labels, loss=lambda p, t: p.argmax() == t)
    np.testing.assert_array_equal(hits, jg.predict(mlp(3, 3), x).argmax(axis=1) == labels)


def test_losses_that_differ_only_in_their_gradient_rule_are_told_apart():
    def with_slope(slope):
        loss = jax.custom_jvp(lambda p: p.sum())
        loss.defjvps(lambda tangent, value, p: slope * tangent.sum())
        return lambda p, t: loss(p)

    for slope in (1.0, 5.0):
        assert jg.grad_norms(Shift(1), [[0.0]], [0.0], loss=with_slope(slope)).norm == slope


def test_quantiles_equal_the_pinball_loss_and_are_learnt():
    levels, rng = np.array([0.1, 0.5, 0.9]), np.random.default_rng(0)
    loss, model = jg.Quantiles(levels), mlp(1, (2, 3), depth=0)
    x, y = np.ones((2000, 1)), rng.exponential(size=(2000, 2))
    error = y[..., None] - jg.predict(model, x)
    pinball = np.maximum(levels * error, (levels - 1) * error).mean(axis=(1, 2))
    assert_close(jg.losses(model, x, y, loss=loss), pinball)
    jg.fit(model, x, y, loss=loss, epochs=200, learning_rate=0.05, decay="cosine")
    np.testing.assert_allclose(jg.predict(model, x)[0], np.quantile(y, levels, axis=0).T, atol=0.02)
    with pytest.raises(ValueError, match=r"must have shape \(2, 3\), but has \(3, 2\)"):
        jg.losses(mlp(1, (3, 2)), x, y, loss=loss)
    for bad in ([], [0.5, 0.5], [0, 0.5], [10, 90], [0.9, 0.1]):
        with pytest.raises(ValueError, match="level"):
            jg.Quantiles(bad)


def padded_tokens():
    """Logits, labels of which each row has another number, and each label's loss in float64."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(6, 5, 3)), rng.integers(3, size=(6, 5))
    each = np.log(np.exp(x).sum(-1)) - np.take_along_axis(x, y[..., None], -1)[..., 0]
    is_kept = np.arange(5) < np.arange(6)[:, None]
    return x, np.where(is_kept, y, -100), each * is_kept


def test_cross_entropy_ignores_the_label_of_padding():
    x, y, each = padded_tokens()
    scores = jg.grad_norms(Shift(3), x, y, loss="cross_entropy")
    assert_close(scores.loss, each.sum(1) / np.maximum(np.arange(6), 1))
    assert scores.norm[0] == 0


@pytest.mark.slow
def test_a_step_and_the_metrics_are_means_over_the_labels_that_count():
    x, y, each = padded_tokens()
    is_kept, model = y >= 0, Shift(3)
    options = {"loss": "cross_entropy", "epochs": 1, "validation": (x, y), "metrics": ["accuracy"]}
    history = jg.fit(model, x, y, optimizer=optax.sgd(1), **options)
    assert_close(history.train_loss, [each.sum() / is_kept.sum()])
    slopes = np.exp(x) / np.exp(x).sum(-1, keepdims=True) - (y[..., None] == np.arange(3))
    assert_close(model.bias[...], -slopes[is_kept].mean(0))
    is_right = (x + model.bias[...]).argmax(-1) == y
    assert_close(history.metrics["accuracy"], [is_right[is_kept].mean()])


def test_huber_has_its_slope_at_a_fill_value():
    assert jg.grad_norms(Shift(1), [[0.0]], [3e38], loss="huber").norm == 1
