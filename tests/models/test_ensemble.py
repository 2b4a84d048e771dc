import numpy as np
import pandas as pd
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._files import container as limits
from tests.helpers import assert_close, assert_same_model, compiles, flat, mlp, plain_grads, table

X, Y = table(24)


def members():
    scaled = jg.standardized(mlp(seed=1, depth=1, bias=True), X, 10 * Y)
    return [mlp(depth=1, dropout=0.1), scaled]


def test_it_is_the_mean_of_its_members_in_every_function():
    models = members()
    ensemble = jg.Ensemble(models)
    each = np.stack([jg.predict(model, X) for model in models], axis=1)
    assert list(ensemble.members) == models
    assert_close(jg.predict(ensemble, X, each=True, subset=[3, 1]), each[[3, 1]])
    assert_close(jg.predict(ensemble, X), each.mean(axis=1))
    losses, gradients = plain_grads(ensemble, X, Y)
    assert_close(losses, (each.mean(axis=1)[:, 0] - Y) ** 2)
    assert_close(jg.grad_norms(ensemble, X, Y).norm, np.linalg.norm(flat(gradients), axis=1))
    kernels = [jg.grad_kernel(model, X) for model in models]
    assert_close(jg.grad_kernel(ensemble, X), sum(kernels) / 4)
    assert_close(jg.grad_kernel(ensemble, X, wrt="members.1"), kernels[1] / 4)


def test_many_members_share_one_program_also_inside_a_wrapper():
    models = [mlp(seed=seed, depth=0) for seed in range(20)]
    each = np.stack([jg.predict(model, X) for model in models], axis=1)
    with compiles() as seen:
        assert_close(jg.predict(jg.Ensemble(models), X), each.mean(axis=1))
    assert not seen
    scaled = jg.standardized(jg.Ensemble(models[:3]), X, Y)
    expected = [jg.predict(jg.standardized(model, X, Y), X) for model in models[:3]]
    assert_close(jg.predict(scaled, X, each=True), np.stack(expected, axis=1))
    assert len(scaled.model.members) == 3


def test_it_saves_loads_and_resumes(tmp_path):
    ensemble = jg.Ensemble(members())
    jg.save(ensemble, tmp_path / "start")
    assert_same_model(jg.load(tmp_path / "start"), ensemble)
    options = {"epochs": 2, "batch_size": 8, "checkpoint": tmp_path / "run"}
    jg.fit(ensemble, X, Y, **options, on_epoch=lambda epoch: True)
    jg.fit(ensemble, X, Y, **options)
    unbroken = jg.load(tmp_path / "start")
    jg.fit(unbroken, X, Y, epochs=2, batch_size=8)
    assert_same_model(jg.load(tmp_path / "run"), unbroken)

    own = lambda seed: nnx.Linear(3, 1, rngs=nnx.Rngs(seed))
    twice = jg.Ensemble([own(0)] * 2)
    for model, like in [(jg.Ensemble([own(0), own(1)]), own(2)), (twice, twice)]:
        jg.save(model, tmp_path / "own")
        assert_same_model(jg.load(tmp_path / "own", like=like), model)
        with pytest.raises(ValueError, match="like="):
            jg.load(tmp_path / "own")
    with pytest.raises(IsADirectoryError, match="each has a file of its own"):
        jg.load(tmp_path)


def test_members_of_several_inputs():
    models, x = [mlp({"a": 3, "x": ()}, seed=seed, depth=0) for seed in range(2)], {"a": X, "x": Y}
    expected = np.mean([jg.predict(model, x) for model in models], axis=0)
    assert_close(jg.predict(jg.Ensemble(models), x), expected)


def test_what_cannot_be_averaged_is_refused():
    for each in (False, True):
        with pytest.raises(ValueError, match=r"shape \(1,\), but member 1 gives \(2,\)"):
            jg.predict(jg.Ensemble([mlp(), mlp(3, 2)]), X, each=each)
    frames = [pd.DataFrame(X, columns=list(names)) for names in ("abc", "acb")]
    with pytest.raises(ValueError, match="model 1 for 'a', 'c', 'b'"):
        jg.Ensemble([jg.standardized(mlp(), frame) for frame in frames])
    with pytest.raises(ValueError, match="in another order"):
        jg.predict(jg.Ensemble([jg.standardized(mlp(), frames[0])]), frames[1])
    with pytest.raises(ValueError, match="at least one"):
        jg.Ensemble([])
    with pytest.raises(TypeError, match="a list of models"):
        jg.Ensemble(mlp())
    with pytest.raises(TypeError, match="takes an Ensemble"):
        jg.predict(mlp(), X, each=True)


def test_an_mlps_head_may_have_a_bias():
    model = mlp(depth=0, bias=True)
    assert_close(jg.predict(model, X), X @ model.head.kernel[...] + model.head.bias[...])
    assert mlp().head.bias is None


def test_an_ensemble_that_could_not_be_loaded_is_not_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MEMBERS", limits.MEMBERS._replace(most=1))
    with pytest.raises(ValueError, match=r"Cannot save.*members of an ensemble"):
        jg.save(jg.Ensemble(members()), tmp_path / "m")
    assert not list(tmp_path.iterdir())


TARGETS = pd.DataFrame(table(24, 2, seed=1)[0], columns=["a", "b"])


def made_for(names):
    return jg.standardized(mlp(3, 2, depth=0), X, TARGETS.set_axis(list(names), axis=1))


def test_members_must_have_their_targets_in_one_order(tmp_path):
    jg.save(jg.Ensemble([mlp(3, 2), made_for("ba")]), tmp_path / "m")
    for other in (made_for("ba"), made_for("bc"), jg.load(tmp_path / "m")):
        with pytest.raises(ValueError, match=r"Member 1 .* target columns 'a', 'b', but member 2"):
            jg.Ensemble([mlp(3, 2), made_for("ab"), other])
    with pytest.warns(match="targets 'a', 'b' with one of 'c', 'd'"):
        jg.Ensemble([made_for("ab"), made_for("cd")])

    # One member knows the inputs' names, and another the targets'.
    named = jg.standardized(mlp(3, 2), pd.DataFrame(X, columns=list("uvw")))
    with pytest.warns(match="target columns 'a', 'b', but got them in another order"):
        jg.standardized(jg.Ensemble([named, made_for("ab")]), X, TARGETS[["b", "a"]])


@pytest.mark.slow
@pytest.mark.parametrize("library", ["flax", "torch"])
def test_members_that_are_trained_after_they_have_joined_are_compared_too(library):
    if library == "torch":
        models = [pytest.importorskip("torch").nn.Linear(3, 2) for _ in range(2)]
    else:
        models = [mlp(3, 2, seed, depth=0) for seed in range(2)]
    ensemble = jg.Ensemble(models)
    jg.fit(ensemble, X, TARGETS, steps=1)
    with pytest.warns(match="target columns 'a', 'b', but got them in another order"):
        jg.fit(models[1], X, TARGETS[["b", "a"]], steps=1)
    for use in (
        lambda: jg.Ensemble(models),
        lambda: ensemble(X),
        lambda: jg.predict(ensemble, X),
        lambda: jg.predict(ensemble, X, each=True),
    ):
        with pytest.raises(ValueError, match="train all members on one order"):
            use()
