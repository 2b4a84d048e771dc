"""`Masked`, against the same losses on the known targets alone."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgrad as jg
from tests.helpers import (
    arrays,
    assert_close,
    assert_same_model,
    flat,
    mlp,
    plain_grads,
    slow_except,
    table,
)

X = table(24)[0]
LEVELS = np.array([0.1, 0.5, 0.9], np.float32)
DECAY = np.array([1, 0.5, 0.25, 0.125], np.float32)


def with_holes(y, seed=0):
    """The first row has no known target, and the second has no other."""
    is_known = np.random.default_rng(seed).random(y.shape) > 0.35
    is_known[0], is_known[1] = False, True
    return np.where(is_known, y, np.nan).astype(np.float32)


VALUES = with_holes(np.random.default_rng(1).uniform(0, 1, (24, 4)))
LABELS = with_holes(np.random.default_rng(2).integers(3, size=(24, 4)))
FLAGS = with_holes(np.random.default_rng(3).integers(2, size=(24, 4)))


def poisson(p, t):
    return jnp.exp(p) - t * p


def pinball(p, t):
    return jnp.maximum(LEVELS * (t[:, None] - p), (LEVELS - 1) * (t[:, None] - p)).mean(1)


def of_labels(p, t):
    return optax.softmax_cross_entropy_with_integer_labels(p, t.astype(int))


def gaussian(p, t):
    return p[1] + (p[0] - t) ** 2 * jnp.exp(-p[1])


# The loss, its term for each target, the shape of an output, and the targets.
CASES = {
    "mse": ("mse", lambda p, t: (p - t) ** 2, (4,), VALUES),
    "huber": ("huber", optax.huber_loss, (4,), VALUES),
    "binary": ("binary_cross_entropy", optax.sigmoid_binary_cross_entropy, (4,), FLAGS),
    "labels": ("cross_entropy", of_labels, (4, 3), LABELS),
    "poisson": ("poisson", poisson, (4,), LABELS),
    "quantiles": (jg.Quantiles(LEVELS), pinball, (4, 3), VALUES),
    "own": (lambda p, t: jnp.mean(poisson(p, t)), poisson, (4,), VALUES),
    "own, by step": (*[lambda p, t: DECAY * abs(p - t)] * 2, (4,), VALUES),
    "own, in blocks": (gaussian, gaussian, (2, 4), VALUES),
}


@pytest.mark.parametrize("name", slow_except(["mse", "own"], CASES))
def test_a_rows_score_is_the_mean_over_its_known_targets(name):
    loss, terms, shape, y = CASES[name]
    model = mlp(3, shape, depth=0)

    def of_known(p, t):
        each = terms(p.reshape(shape), jnp.nan_to_num(t))
        return jnp.sum(each, where=~jnp.isnan(t)) / jnp.maximum(jnp.sum(~jnp.isnan(t)), 1)

    values, gradients = plain_grads(model, X, y, of_known)
    scores = jg.grad_norms(model, X, y, loss=jg.Masked(loss))
    assert scores.loss[0] == scores.norm[0] == 0
    assert_close(scores.loss, values)
    assert_close(scores.norm, np.linalg.norm(flat(gradients), axis=1))


def test_in_a_step_and_in_validation_every_known_target_counts_alike():
    model, is_known = mlp(3, 4, depth=0), ~np.isnan(VALUES)
    weights = np.linspace(0.5, 1.5, 24)
    kernel, each = arrays(model)["head.kernel"], weights[:, None] * is_known
    kernel = kernel - 0.1 * 2 * X.T @ (each * np.nan_to_num(X @ kernel - VALUES)) / each.sum()
    errors = (X @ kernel - VALUES)[is_known]
    worst = jg.WholeSet(lambda p, y: np.abs(p - y).max())
    metrics = {"mae": "mae", "cubes": lambda p, t: jnp.mean((p - t) ** 3), "worst": worst}
    options = {"optimizer": optax.sgd(0.1), "validation": (X, VALUES), "metrics": metrics}
    loss = jg.Masked("mse")
    history = jg.fit(model, X, VALUES, loss=loss, epochs=1, sample_weight=weights, **options)
    assert_close(arrays(model)["head.kernel"], kernel)
    assert_close(history.val_loss, [np.mean(errors**2)])
    expected = np.abs(errors).mean(), np.mean(errors**3), np.abs(errors).max()
    assert_close(np.ravel([history.metrics[name] for name in metrics]), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["binary", "labels"])
def test_a_classifiers_metrics_pass_over_unknown_labels(name):
    scores = pytest.importorskip("sklearn.metrics")
    loss, _, shape, y = CASES[name]
    model, is_known = mlp(3, shape, depth=0), ~np.isnan(y)
    metrics = {name: name for name in ("accuracy", "auc", "f1")}
    metrics["total"] = jg.WholeSet(lambda p, t: (p.T * t).sum())
    options = {"loss": jg.Masked(loss), "validation": (X, y), "metrics": metrics}
    found = jg.fit(model, X, y, epochs=1, **options).metrics
    p = jg.predict(model, X)
    if name == "binary":
        columns = [
            (t[known], own[known]) for t, own, known in zip(y.T, p.T, is_known.T, strict=True)
        ]
        auc = np.mean([scores.roc_auc_score(t, own) for t, own in columns])
        f1 = np.mean([scores.f1_score(t, own > 0) for t, own in columns])
        accuracy = (((p > 0) == y) | ~is_known).all(axis=1)[is_known.any(axis=1)].mean()
    else:
        t, own = y[is_known], np.asarray(jax.nn.softmax(p[is_known]))
        auc = scores.roc_auc_score(t, own, multi_class="ovr")
        f1, accuracy = (
            scores.f1_score(t, own.argmax(1), average="macro"),
            np.mean(own.argmax(1) == t),
        )
    expected = accuracy, auc, f1, (p[is_known].T * y[is_known]).sum()
    assert_close(np.ravel([found[name] for name in metrics]), expected)


@pytest.mark.slow
def test_a_loss_in_torch_trains_as_on_the_known_targets():
    torch = pytest.importorskip("torch")
    nn, by_task = torch.nn, torch.tensor([1.0, 2, 3, 4])

    def by_task_loss(p, t, known):
        each = nn.BCEWithLogitsLoss(pos_weight=by_task, reduction="none")(p, t.nan_to_num())
        return each[known].mean()

    cases = [
        (nn.BCEWithLogitsLoss(pos_weight=by_task), by_task_loss, FLAGS),
        (nn.MSELoss(reduction="sum"), None, VALUES),
        (lambda p, t: torch.mean(p.exp() - t * p), None, VALUES),
        (lambda p, t: torch.sum((p - t).abs()), None, VALUES),
        (lambda p, t: torch.sum((p - t).abs()) / t.sum(), None, VALUES),
    ]
    for loss, plain, y in cases:
        model, t = mlp(3, 4, depth=0), torch.tensor(y)
        kernel, known = torch.tensor(arrays(model)["head.kernel"], requires_grad=True), ~t.isnan()
        p = torch.tensor(X) @ kernel
        (plain(p, t, known) if plain else loss(p[known], t[known])).backward()
        jg.fit(model, X, y, loss=jg.Masked(loss), epochs=1, optimizer=optax.sgd(0.1))
        assert_close(arrays(model)["head.kernel"], (kernel - 0.1 * kernel.grad).detach().numpy())
    with pytest.raises(ValueError, match="cannot leave them out"):
        jg.losses(model, X, VALUES, loss=jg.Masked(lambda p, t: torch.sqrt(((p - t) ** 2).mean())))


@pytest.mark.parametrize(
    "loss",
    [
        lambda p, t: jnp.sqrt(jnp.mean((p - t) ** 2)),
        lambda p, t: jnp.mean(jnp.diff(p - t) ** 2),
        lambda p, t: abs(p - t) / t.mean(),
        lambda p, t: jnp.minimum(jnp.mean((p - t) ** 2), 5),
        lambda p, t: DECAY * poisson(p, t),
    ],
)
def test_a_loss_without_a_term_for_each_target_is_refused(loss):
    with pytest.raises(ValueError, match="no sum or mean of a term for each target"):
        jg.losses(mlp(3, 4, depth=0), X, VALUES, loss=jg.Masked(loss))


def test_any_loss_may_skip_a_row_that_has_one_target():
    model, y = mlp(3, 1, depth=0), VALUES[:, 0]
    found = jg.losses(model, X, y, loss=jg.Masked(lambda p, t: jnp.sqrt(jnp.mean((p - t) ** 2))))
    assert_close(found, np.nan_to_num(np.abs(jg.predict(model, X)[:, 0] - y)))


def test_only_a_nan_in_the_targets_is_allowed_and_only_when_asked():
    model, masked = mlp(3, 4, depth=0), jg.Masked("mse")
    with pytest.raises(ValueError, match=r'y has NaN at row 0.*Masked\("mse"\)'):
        jg.losses(model, X, VALUES)
    with pytest.raises(ValueError, match="y has infinity at row 0"):
        jg.losses(model, X, np.nan_to_num(VALUES, nan=np.inf), loss=masked)
    with pytest.raises(ValueError, match="x has NaN at row 0"):
        jg.losses(model, VALUES[:, :3], VALUES, loss=masked)
    with pytest.raises(ValueError, match="labels must be integers from 0 to 2"):
        jg.losses(mlp(3, (4, 3), depth=0), X, LABELS + 1, loss=jg.Masked("cross_entropy"))
    with pytest.raises(ValueError, match="Mask the targets in forward"):
        jg.Masked("model")
    with pytest.raises(ValueError, match="takes no Masked loss"):
        jg.fit_tree(mlp, X, VALUES, max_depth=1, steps=1, loss=masked)


@pytest.mark.slow
def test_an_objective_gets_the_nan_of_masked_windows():
    windows = jg.Windows(VALUES[:, 0], length=3, horizon=4, on_nan="mask")
    model, (_, y) = mlp(windows.input_shape, 4, depth=0), windows.batch(range(len(windows)))
    loss = jg.Objective(lambda model, x, y: jnp.nansum(model(x) - y, axis=1))
    expected = np.nansum(jg.predict(model, windows) - y, axis=1)
    assert_close(jg.losses(model, windows, loss=loss), expected)


@pytest.mark.slow
def test_standardized_passes_over_nan_at_any_scale():
    models = []
    for scale in (1, 1e20):
        models.append(jg.standardized(mlp(3, 4, depth=0), X, scale * VALUES))
        assert_close(models[-1].y_scale[...], scale * np.nanstd(VALUES, axis=0))
        jg.fit(models[-1], X, scale * VALUES, loss=jg.Masked("mae"), epochs=3)
    assert_same_model(models[0].model, models[1].model, atol=1e-6)


@pytest.mark.slow
def test_sums_and_influence_take_a_rows_mean_over_its_known_targets():
    model, loss = mlp(3, 4, depth=0), jg.Masked("mse")

    def of_known(p, t):
        squares = jnp.where(jnp.isnan(t), 0, p - jnp.nan_to_num(t)) ** 2
        return squares.sum() / jnp.maximum(jnp.sum(~jnp.isnan(t)), 1)

    each = plain_grads(model, X, VALUES, of_known)[1]["head.kernel"]
    assert_close(jg.grad_sum(model, X, VALUES, loss=loss)["head.kernel"], each.sum(0))
    moments = jg.grad_moments(model, X, VALUES, loss=loss)
    assert_close(moments.mean_square["head.kernel"], np.mean(each**2, 0))
    found = jg.influence(model, X, VALUES, on=(X, VALUES), loss=loss, method="dot")
    assert_close(found, np.einsum("iab,jab->ij", each, each))


@pytest.mark.slow
def test_a_stack_and_a_loader_train_as_fit_does():
    torch = pytest.importorskip("torch")
    options = {"loss": jg.Masked("mae"), "epochs": 2, "validation": (X, VALUES)}
    alone, loaded, *stack = (mlp(3, 4, depth=0) for _ in range(4))
    expected = jg.fit(alone, X, VALUES, **options).val_loss
    rows = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(VALUES))
    histories = [jg.fit(loaded, torch.utils.data.DataLoader(rows, batch_size=24), **options)]
    histories += jg.fit_many(stack, X, VALUES, stack=True, **options)
    for model, history in zip([loaded, *stack], histories, strict=True):
        assert_same_model(model, alone, atol=1e-6)
        assert_close(history.val_loss, expected)
