"""`Objective` on Flax models, against plain autodiff. tests/pytorch has it against PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxgrad as jg
from tests.helpers import arrays, assert_close, assert_same_model, compiles, flat, mlp, table

X, Y = table(24, 2)


def field(seed=0, **options):
    return mlp(2, 1, seed, **{"batch_norm": False, "activation": "tanh", "depth": 1} | options)


def squared(model, x, y):
    return (model(x)[:, 0] - y) ** 2


def penalised(model, x, y):
    weights = jax.tree.leaves(nnx.state(model, nnx.Param))
    return squared(model, x, y) + 0.1 * sum(jnp.sum(each**2) for each in weights)


def eikonal(model, x, y):
    assert y is None
    return (jnp.linalg.norm(jax.grad(lambda x: model(x).sum())(x), axis=1) - 1) ** 2


def centred(model, x, y):
    return (model(x)[:, 0] - y - model(x).mean()) ** 2


def each_row(model, function, x, y=None):
    graphdef, params, rest = nnx.split(model, nnx.Param, ...)

    def one(params, *row):
        alone = jax.tree.map(lambda a: a[None], row)
        return function(nnx.merge(graphdef, params, rest, copy=True), *alone).mean()

    values, found = jax.jit(jax.vmap(jax.value_and_grad(one), (None, 0, 0)))(params, x, y)
    return values, {".".join(map(str, p)): np.asarray(g[...]) for p, g in nnx.to_flat_state(found)}


def descend(model, function, batches):
    gradient = nnx.jit(nnx.grad(lambda model, x, y: function(model, x, y).mean()))
    for x, y in batches:
        params = nnx.state(model, nnx.Param)
        nnx.update(model, jax.tree.map(lambda p, g: p - 0.1 * g, params, gradient(model, x, y)))
    return model


def fit(model, function, x=X, y=None, **options):
    plain = {"optimizer": optax.sgd(0.1), "epochs": 1, "batch_size": 12, "shuffle": False}
    return jg.fit(model, x, y, loss=jg.Objective(function), **plain | options)


def test_scores_and_steps_need_no_targets():
    values, gradients = each_row(field(), eikonal, X)
    scores = jg.grad_norms(field(), X, loss=jg.Objective(eikonal))
    assert_close(scores.loss, values)
    assert_close(scores.norm, np.linalg.norm(flat(gradients), axis=1))
    fit(model := field(), eikonal)
    assert_same_model(model, descend(field(), eikonal, [(X[:12], None), (X[12:], None)]), 1e-6)
    with compiles() as seen:  # The next round of points.
        fit(field(1), eikonal, X[:17])
        jg.grad_norms(model, X[:5], loss=jg.Objective(eikonal))
    assert not seen


@pytest.mark.slow
@pytest.mark.parametrize(("function", "y"), [(penalised, Y), (eikonal, None)])
def test_every_score_takes_one(function, y):
    model, options = field(), {"loss": jg.Objective(function)}
    values, gradients = each_row(model, function, X, y)
    rows, total = flat(gradients), {path: g.sum(axis=0) for path, g in gradients.items()}
    assert_close(jg.losses(model, X, y, **options), values)
    found = jg.grads(model, X, y, **options)
    assert_close(flat({path: found[path] for path in gradients}), rows)
    scale = np.minimum(1, 0.5 / np.linalg.norm(rows, axis=1))
    clipped = jg.grad_sum(model, X, y, clip=0.5, **options)["head.kernel"]
    assert_close(clipped, np.tensordot(scale, gradients["head.kernel"], 1))
    squares = jg.grad_moments(model, X, y, **options).mean_square["head.kernel"]
    assert_close(squares, np.mean(gradients["head.kernel"] ** 2, axis=0))
    assert_close(jg.grad_dot(model, X, y, direction=total, **options), rows @ rows.sum(axis=0))
    on = X[:3], None if y is None else y[:3]
    assert_close(jg.influence(model, X, y, on=on, method="dot", **options), rows @ rows[:3].T)
    assert (jg.influence(model, X, y, **options) > 0).all()


@pytest.mark.slow
def test_validation_metrics_and_checkpoints_see_the_model_itself(tmp_path):
    seen, path = [], tmp_path / "run"
    options = {
        "validation": (X[:7], Y[:7]),
        "metrics": {"mae": "mae", "data": jg.Objective(squared)},
        "checkpoint": path,
        "epochs": 2,
    }
    fit(field(), penalised, y=Y, on_epoch=lambda e: seen.append(e.model(X)) or True, **options)
    assert_close(jg.predict(jg.load(path), X), seen[0])
    history = fit(model := field(), penalised, y=Y, **options)
    assert_same_model(
        model, descend(field(), penalised, 2 * [(X[:12], Y[:12]), (X[12:], Y[12:])]), 1e-6
    )
    assert_close(history.val_loss[-1], penalised(model, X[:7], Y[:7]).mean())
    assert_close(history.metrics["data"][-1], squared(model, X[:7], Y[:7]).mean())
    assert_close(history.metrics["mae"][-1], np.sqrt(squared(model, X[:7], Y[:7])).mean())
    with pytest.raises(ValueError, match="another model or Objective"):
        fit(field(), squared, y=Y, **options)

    metrics = {"size": jg.Objective(penalised)}
    history = jg.fit(model, X, Y, epochs=1, validation=(X, Y), metrics=metrics)
    assert_close(history.metrics["size"][-1], penalised(model, X, Y).mean())


@pytest.mark.slow
def test_a_stack_trains_as_its_networks_do_alone():
    models, options = [field(0), field(1)], {"epochs": 2, "batch_size": 12, "validation": (X, None)}
    histories = jg.fit_many(models, X, loss=jg.Objective(eikonal), stack=True, seed=0, **options)
    for model, history in zip(models, histories, strict=True):
        assert_close(history.val_loss[-1], eikonal(model, X, None).mean())
    jg.fit(alone := field(0), X, loss=jg.Objective(eikonal), **options)
    assert_same_model(models[0], alone, 1e-5)


@pytest.mark.slow
def test_a_private_step_clips_the_whole_objective():
    pytest.importorskip("dp_accounting")
    gradients, before = each_row(field(), penalised, X, Y)[1], arrays(field())
    scale = np.minimum(1, 0.5 / np.linalg.norm(flat(gradients), axis=1))
    privacy = jg.Privacy(clip=0.5, delta=1e-5, noise=0)
    fit(model := field(), penalised, y=Y, privacy=privacy, batch_size=24, shuffle=True)
    for path, each in gradients.items():
        assert_close(arrays(model)[path], before[path] - 0.1 * np.tensordot(scale, each, 1) / 24)


@pytest.mark.slow
def test_it_takes_windows_dicts_and_trees():
    windows = jg.Windows(Y, length=2, horizon=1)
    as_mse = jg.Objective(lambda model, x, y: (model(x) - y) ** 2)
    model = mlp(windows.input_shape, windows.target_shape, batch_norm=False)
    assert_close(jg.losses(model, windows, loss=as_mse), jg.losses(model, windows))

    model = field()
    pairs = jg.Objective(lambda model, x, y: jnp.where(~y, model(x["a"] - x["b"])[:, 0], 0))
    data = {"a": X, "b": X[::-1], "same": Y > 0}
    expected = np.where(Y > 0, 0, model(X - X[::-1])[:, 0])
    assert_close(jg.losses(model, data, "same", loss=pairs), expected)

    make = lambda rngs: jg.MLP(2, 1, depth=0, rngs=rngs)
    own, named = (
        jg.fit_tree(make, X, Y[:, None], max_depth=0, epochs=2, loss=each)
        for each in (as_mse, "mse")
    )
    assert_close(jg.predict(own, X), jg.predict(named, X))


def test_rows_that_depend_on_others_train_on_exact_batches_and_have_no_scores():
    for score in (jg.losses, jg.grad_norms):
        with pytest.raises(ValueError, match="depends on other rows"):
            score(field(), X, Y, loss=jg.Objective(centred))
    with pytest.raises(ValueError, match="sample_weight cannot go with this loss"):
        fit(field(), centred, y=Y, sample_weight=np.ones(24))
    history = fit(model := field(), centred, X[:14], Y[:14], validation=(X[:5], Y[:5]))
    assert_same_model(model, descend(field(), centred, [(X[:7], Y[:7]), (X[7:14], Y[7:14])]), 1e-6)
    assert_close(history.val_loss[0], centred(model, X[:5], Y[:5]).mean())


def test_batch_norm_under_a_derivative_is_refused_with_its_cause():
    model = mlp(2, depth=1)
    with pytest.raises(ValueError, match=r"BatchNorm is in training mode.*model\.eval\(\)"):
        jax.eval_shape(jax.grad(lambda x: model(x).sum()), X)
    with pytest.raises(ValueError, match=r"no slope of its own.*frozen_stats=True"):
        fit(model, eikonal)
    fit(model, eikonal, frozen_stats=True, batch_size=24)
    (expected := mlp(2, depth=1)).eval()
    assert_same_model(model, descend(expected, eikonal, [(X, None)]), 1e-6)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda model, x, y: squared(model, x, y).mean(), r"gives shape \(\)\. It must give one"),
        (lambda model, x, y: (model(x), y), "gives a tuple"),
        (lambda model, x, y: model(x.requires_grad_()), "(?s)requires_grad_.*written in JAX"),
        (lambda model, x, y: model(x + np.random.default_rng().random(2)), "each time it is"),
        (lambda model, x, y: (model(x) - y) ** 2, r"shape \(n, 1\) against one of shape \(n,\)"),
        (lambda model, x, y: model(x)[:, 0] - y[:, None], "sets each row against all rows"),
        (lambda model, x, y: model(x) + jnp.sin(x[:, 0]), "sets each row against all rows"),
        (lambda model, x, y: jax.vmap(model)(x), r"call model\(x\[None\]\)\[0\]"),
    ],
)
def test_mistakes_are_named(function, message):
    with pytest.raises((ValueError, UserWarning), match=message):
        fit(field(), function, y=Y)


@pytest.mark.slow
def test_a_loss_over_pairs_of_rows_is_no_slip():
    def ranking(model, x, y):
        return jax.nn.softplus((model(x).T - model(x)) * (y[:, None] - y))

    fit(model := field(), ranking, y=Y, batch_size=24)
    assert_same_model(model, descend(field(), ranking, [(X, Y)]), 1e-6)


def test_misuses_are_named():
    model = field()
    with pytest.raises(ValueError, match=r"pass loss=Objective\(f\)"):
        jg.fit(model, X, loss=eikonal, epochs=1)
    with pytest.raises(UserWarning, match="a derivative there is not the tree's"):
        jg.fit_tree(lambda rngs: field(), X, Y, max_depth=0, epochs=1, loss=jg.Objective(eikonal))
    with pytest.raises(UserWarning, match="not through its first argument"):
        fit(model, lambda _, x, y: squared(model, x, y), y=Y)
    with pytest.raises(TypeError, match=r"f\(model, x, y\), but takes \(model, x\)"):
        jg.Objective(lambda model, x: model(x))
    with pytest.raises(TypeError, match="expected_grad_norms guesses labels"):
        jg.expected_grad_norms(model, X, loss=jg.Objective(eikonal))
    with pytest.raises(TypeError, match="method='egl' guesses labels"):
        jg.select(model, X, 2, method="egl", loss=jg.Objective(eikonal))
    with pytest.raises(TypeError, match="A loss needs targets"):
        fit(model, eikonal, validation=(X, None), metrics=["mae"])
