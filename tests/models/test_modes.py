"""A layer that was put in another mode by hand is switched with the rest, and the user is told."""

import pytest
from flax import nnx

import jaxgrad as jg
from tests.helpers import assert_close, mlp, table

X, Y = table(8)


def flax_model():
    rngs = nnx.Rngs(0)
    layers = nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), nnx.Linear(3, 1, rngs=rngs)
    model = nnx.Sequential(*layers)
    return model, *layers[:2], "layers.0", "layers.1"


def stock_model():
    model = mlp(depth=1, dropout=0.5)
    (block,) = model.blocks
    return model, block.norm, block.dropout, "blocks.0.norm", "blocks.0.dropout"


def torch_module():
    nn = pytest.importorskip("torch").nn
    net = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 1))
    return net, net[0], net[1], "0", "1"


MODELS = [flax_model, stock_model, torch_module]


@pytest.mark.parametrize("make", MODELS)
def test_scoring_a_model_with_dropout_left_on_warns(make):
    model, _, dropout, _, path = make()
    model.eval()
    expected = jg.predict(model, X)
    dropout.train()
    with pytest.warns(UserWarning, match=f"has '{path}' in training mode.*dropout is off") as seen:
        assert_close(jg.predict(model, X), expected)
    assert len(seen) == 1


@pytest.mark.slow
@pytest.mark.parametrize("make", MODELS)
def test_fitting_a_model_with_a_norm_held_by_hand_warns_unless_it_is_named(make):
    model, norm, _, path, _ = make()
    norm.eval()
    jg.fit(model, X, Y, epochs=1, frozen_stats=path, validation=(X, Y))
    jg.fit(model, X, Y, epochs=1)  # All of it is now in evaluation mode.
    model.train()
    norm.eval()
    with pytest.warns(UserWarning, match=f"has '{path}' in evaluation mode.*frozen_stats") as seen:
        jg.fit(model, X, Y, epochs=1, validation=(X, Y))
    assert len(seen) == 1


@pytest.mark.slow
def test_modes_that_mean_nothing_or_that_the_module_sets_itself_do_not_warn():
    net, norm, *_ = torch_module()
    nn = pytest.importorskip("torch").nn
    norm.eval()
    expected = jg.predict(net, X)  # It is being trained, and nobody means to score it so.
    net.eval().extend([nn.Identity(), nn.Dropout(0)])
    assert_close(jg.predict(net, X), expected)

    class Holding(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].eval().requires_grad_(mode)
            return self

    held = Holding(*net).train()
    jg.predict(held, X)
    assert norm.weight.requires_grad
    jg.fit(held, X + 5, Y, epochs=1)
    assert not norm.running_mean.any()


@pytest.mark.slow
def test_each_member_of_an_ensemble_is_judged_by_itself():
    trained, (net, _, dropout, *_) = stock_model()[0], torch_module()
    trained.eval()
    ensemble = jg.Ensemble([trained, stock_model()[0], net])
    jg.predict(ensemble, X)
    net.eval()
    dropout.train()
    with pytest.warns(UserWarning, match=r"has 'members\.2\.1' in training mode"):
        jg.predict(ensemble, X)


@pytest.mark.slow
@pytest.mark.parametrize("example", [None, {"input": X}])
def test_a_conversion_does_not_hide_a_layers_mode(example):
    net, norm, dropout, *_ = torch_module()
    norm.eval()
    model = jg.from_torch(net, example)
    with pytest.warns(UserWarning, match="has '0' in evaluation mode"):
        jg.fit(model, example or X, Y, epochs=1)
    net.eval()
    dropout.train()
    with pytest.warns(UserWarning, match="has '1' in training mode"):
        jg.from_torch(net, example)
