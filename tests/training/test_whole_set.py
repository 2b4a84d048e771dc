"""Metrics of the whole validation set, and the metric that `patience` follows."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import torch
from sklearn import metrics as sk

import jaxgrad as jg
from jaxgrad._training import whole_set
from tests.helpers import assert_same_model, mlp, slow_except, table

X, Y = table(96)
NOISY = X + np.random.default_rng(1).normal(0, X.std(), X.shape)
SIDES = (NOISY > np.median(NOISY, axis=0)).astype(np.int64)
CLASSES = NOISY.argmax(axis=1)
WEIGHTS = np.random.default_rng(2).uniform(0, 2, 96)


def test_auc_and_f1_are_scikit_learns_with_ties_and_weights():
    for seed in range(10):
        rng = np.random.default_rng(seed)
        scores, is_true = rng.integers(0, 2 + seed**2, (50, 3)), rng.random((50, 3)) < 0.4
        weights = rng.integers(0, 4, 50).astype(float)
        assert whole_set.auc(scores, is_true, weights) == pytest.approx(
            sk.roc_auc_score(is_true, scores, sample_weight=weights)
        )
        assert whole_set.f1(scores > 0, is_true, weights) == pytest.approx(
            sk.f1_score(is_true, scores > 0, average="macro", sample_weight=weights)
        )


def of_one_logit(y, p, **kw):
    return sk.f1_score(y, p[:, 0] > 0, **kw), sk.roc_auc_score(y, p[:, 0], **kw)


def of_two_logits(y, p, **kw):
    return of_one_logit(y, p[:, 1:] - p[:, :1], **kw)


def of_classes(y, p, **kw):
    shares = scipy.special.softmax(p.astype(float), axis=1)
    f1 = sk.f1_score(y, p.argmax(axis=1), average="macro", **kw)
    return f1, sk.roc_auc_score(y, shares, multi_class="ovr", **kw)


def of_labels(y, p, **kw):
    f1 = sk.f1_score(y, p > 0, average="macro", zero_division=0, **kw)
    return f1, sk.roc_auc_score(y, p, **kw)


def own_loss(logits, label):
    return jnp.log(jnp.exp(logits).sum()) - logits[label]


CASES = {
    "binary": (1, SIDES[:, 0], "binary_cross_entropy", of_one_logit),
    "two classes": (2, SIDES[:, 0], torch.nn.CrossEntropyLoss(), of_two_logits),
    "classes": (3, CLASSES, "cross_entropy", of_classes),
    "own loss": (3, CLASSES, own_loss, of_classes),
    "labels": (3, SIDES, "binary_cross_entropy", of_labels),
}


@pytest.mark.parametrize("case", slow_except(["classes"], CASES))
def test_named_metrics_are_scikit_learns(case):
    outputs, y, loss, oracle = CASES[case]
    for weights in (None, WEIGHTS):
        model = mlp(outputs=outputs)
        options = {"validation": (X, y, weights), "metrics": ["f1", "accuracy", "auc"]}
        history = jg.fit(model, X, y, loss=loss, epochs=3, learning_rate=0.03, **options)
        assert list(history.metrics) == ["f1", "accuracy", "auc"]
        found = history.metrics["f1"][-1], history.metrics["auc"][-1]
        assert found == pytest.approx(oracle(y, jg.predict(model, X), sample_weight=weights))


@pytest.mark.slow
def test_each_token_counts_unless_it_is_ignored():
    torch.manual_seed(0)
    net, x = torch.nn.Conv1d(2, 3, 1), torch.randn(40, 2, 5)
    y = torch.randint(3, (40, 5)).masked_fill(torch.rand(40, 5) < 0.3, -100)
    loss = torch.nn.CrossEntropyLoss()
    history = jg.fit(net, x, y, loss=loss, epochs=1, validation=(x, y), metrics=["f1", "auc"])
    logits = net(x).detach().transpose(1, 2)[y >= 0].numpy()
    found = history.metrics["f1"][0], history.metrics["auc"][0]
    assert found == pytest.approx(of_classes(y[y >= 0].numpy(), logits))


@pytest.mark.slow
@pytest.mark.parametrize("ignored", [0, 255])
def test_labels_that_a_loss_of_the_users_ignores_do_not_count(ignored):
    torch.manual_seed(0)
    net, x, y = torch.nn.Linear(2, 3), torch.randn(40, 5, 2), torch.randint(3, (40, 5))
    y[y == 0] = ignored

    def loss(logits, labels):
        pair = logits.flatten(0, 1), labels.flatten()
        return torch.nn.functional.cross_entropy(*pair, ignore_index=ignored)

    options = {"loss": loss, "epochs": 1, "metrics": ["f1", "accuracy"]}
    found = jg.fit(net, x, y, validation=(x, y), **options).metrics
    pair = y[y != ignored], net(x).argmax(-1)[y != ignored]
    assert found["f1"] == pytest.approx([sk.f1_score(*pair, average="macro")])
    assert found["accuracy"] == pytest.approx([sk.accuracy_score(*pair)])
    if ignored == 0:
        with pytest.raises(ValueError, match="needs to know the classes"):  # 3 tokens, 3 classes.
            jg.fit(net, x[:, :3], y[:, :3], validation=range(8), **options)


@pytest.mark.slow
def test_the_pixels_of_a_mask_count_under_a_dice_loss():
    torch.manual_seed(0)
    net, x = torch.nn.Conv2d(2, 1, 1), torch.randn(16, 2, 3, 4)
    y = (x[:, :1] > 0.5).float()
    dice = lambda out, y: 1 - 2 * (torch.sigmoid(out) * y).sum() / (out.sigmoid() + y).sum()
    history = jg.fit(net, x, y, loss=dice, epochs=1, validation=(x, y), metrics=["f1", "auc"])
    found = history.metrics["f1"][0], history.metrics["auc"][0]
    assert found == pytest.approx(of_one_logit(y.ravel(), net(x).detach().reshape(-1, 1)))


@pytest.mark.slow
@pytest.mark.parametrize("stack", [False, True])
def test_a_whole_set_sees_predictions_in_raw_units_and_scikit_learn_its_own_order(stack):
    y = 100 * Y.ravel() + 7
    models = [jg.standardized(mlp(seed=seed), X, y) for seed in range(2)]
    metrics = {
        "r2": jg.WholeSet(sk.r2_score),
        "median": jg.WholeSet(lambda p, t: np.median(np.abs(p[:, 0] - t)), best="min"),
    }
    histories = jg.fit_many(
        models, X, y, epochs=2, validation=range(30), metrics=metrics, stack=stack
    )
    for model, history in zip(models, histories, strict=True):
        p = jg.predict(model, X[:30])[:, 0]
        assert history.metrics["r2"][-1] == pytest.approx(sk.r2_score(y[:30], p), rel=1e-4)
        assert history.metrics["median"][-1] == pytest.approx(np.median(abs(p - y[:30])), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("best", "epoch", "epochs"), [("max", 1, 5), ("min", 2, 6)])
def test_patience_and_the_checkpoint_follow_the_monitor(best, epoch, epochs, tmp_path):
    values = iter([np.nan, 5, 1, 5, 2, 3, 4, 4])
    metrics, seen = {"mine": jg.WholeSet(lambda p, y: next(values), best=best)}, []
    options = {"epochs": 8, "validation": range(30), "metrics": metrics, "patience": 3}
    options["checkpoint"] = tmp_path / "run"

    def stop_once(each):
        seen.append(each.model)
        return each.epoch == 2

    jg.fit(mlp(), X, Y, monitor="mine", on_epoch=stop_once, **options)
    with pytest.raises(ValueError, match="other monitor"):
        jg.fit(mlp(), X, Y, **options)
    history = jg.fit(model := mlp(), X, Y, monitor="mine", on_epoch=stop_once, **options)
    assert (history.best_epoch, len(history.seconds)) == (epoch, epochs)
    assert f"best mine {history.metrics['mine'][epoch]:g} at epoch {epoch}" in repr(history)
    assert_same_model(model, seen[epoch])
    assert_same_model(jg.load(tmp_path / "run", best=True), seen[epoch])


def test_a_named_monitor_need_not_be_among_the_metrics():
    options = {"loss": "cross_entropy", "validation": (X, CLASSES), "learning_rate": 0.03}
    history = jg.fit(mlp(outputs=3), X, CLASSES, epochs=6, monitor="auc", **options)
    assert history.best_epoch == history.metrics["auc"].argmax() > 0


@pytest.mark.slow
def test_what_is_probably_a_mistake_is_warned_of():
    options = {"epochs": 4, "validation": (X, Y)}
    with pytest.warns(UserWarning, match="one row at a time"):
        jg.fit(mlp(), X, Y, metrics={"val_rmse": lambda p, y: abs(p - y)}, **options)
    with pytest.warns(UserWarning, match="If more is better"):
        metrics = {"nearness": lambda p, y: -((p - y) ** 2)}
        jg.fit(mlp(), X, Y, metrics=metrics, monitor="nearness", **options)
    options = {"epochs": 1, "validation": (X, np.ones(96)), "loss": "binary_cross_entropy"}
    with pytest.warns(UserWarning, match="same label"):
        assert np.isnan(jg.fit(mlp(), X, SIDES[:, 0], metrics=["auc"], **options).metrics["auc"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monitor": "mine"}, "monitor must be one of 'val_loss'"),
        ({"monitor": "f1", "validation": None}, "monitor .* needs validation="),
        ({"metrics": ["auc"]}, "'auc' needs to know the classes"),
        ({"metrics": {"r2": sk.r2_score}}, "WholeSet"),
        ({"metrics": {"m": jg.WholeSet(lambda p, y: p)}}, "must give one number"),
        ({"metrics": {"m": jg.WholeSet(sk.f1_score)}}, "raw outputs"),
        ({"metrics": {"m": jg.WholeSet(np.add)}, "sample_weight": WEIGHTS}, "sample_weight"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jg.fit(mlp(), X, Y, epochs=1, **{"validation": range(30)} | options)
