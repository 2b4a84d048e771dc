import numpy as np
import optax
import pytest
from flax import nnx

import jaxgrad as jg
from tests.helpers import arrays, assert_close, mlp, plain_grads, table


def flax_net():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Linear(3, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Linear(4, 1, rngs=rngs)
    )


@pytest.mark.parametrize("make", [mlp, pytest.param(flax_net, marks=pytest.mark.slow)])
def test_a_step_with_frozen_statistics_is_a_step_in_evaluation_mode(make):
    (x, y), model = table(), make()
    before, gradients = arrays(model), plain_grads(model, x, y)[1]
    jg.fit(model, x, y, epochs=1, batch_size=64, optimizer=optax.sgd(0.1), frozen_stats=True)
    for path, value in arrays(model).items():
        step = 0.1 * gradients[path].mean(axis=0) if path in gradients else 0
        assert_close(value, before[path] - step)


def test_only_the_named_layers_are_frozen_and_a_checkpoint_knows_which(tmp_path):
    (x, y), model = table(), mlp()
    jg.fit(model, x, y, epochs=1, frozen_stats="blocks.0", checkpoint=tmp_path / "run")
    assert not np.any(model.blocks[0].norm.mean[...]) and np.all(model.blocks[1].norm.mean[...])
    with pytest.raises(ValueError, match="other frozen_stats"):
        jg.fit(mlp(), x, y, epochs=1, checkpoint=tmp_path / "run")
    with pytest.raises(ValueError, match=r"'head' matches no running statistics.*blocks\.0\.norm"):
        jg.fit(model, x, y, epochs=1, frozen_stats="head")


def test_a_layer_that_ignores_its_flag_is_refused():
    class Stubborn(nnx.BatchNorm):
        def __call__(self, x):
            return super().__call__(x, use_running_average=False)

    x = table()[0]
    with pytest.raises(ValueError, match="frozen_stats cannot hold"):
        jg.fit(Stubborn(3, rngs=nnx.Rngs(0)), x, x, epochs=1, frozen_stats=True)
