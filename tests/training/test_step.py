"""A gradient function that the plan chooses reaches every way of training, under its own key."""

import jax
import optax
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._training.step import GradientFunction, loss_gradient
from tests.helpers import assert_same_model, table

X, Y = table()


def halved_gradient(job, wrt):
    def compute(params, leaves, batch):
        slope = loss_gradient(job, wrt).compute(params, leaves, batch)
        return slope._replace(gradients=jax.tree.map(lambda each: each / 2, slope.gradients))

    return GradientFunction("halved", compute)


@pytest.mark.parametrize("stack", [False, True])
def test_another_gradient_function_plugs_in_at_the_plan(stack, monkeypatch):
    def trained(rate):
        model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
        jg.fit_many([model], X, Y, epochs=3, optimizer=optax.sgd(rate), stack=stack)
        return model

    expected = trained(0.125)
    trained(0.25)  # Its program is now cached, and must not serve the other function.
    monkeypatch.setattr("jaxgrad._training.plan.loss_gradient", halved_gradient)
    assert_same_model(trained(0.25), expected, atol=1e-6)
