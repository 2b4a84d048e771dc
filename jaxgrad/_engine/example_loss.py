"""A loss as a key for the compile cache, plus the arrays that it closes over."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxgrad._data.fields import Field
from jaxgrad._engine import fingerprint
from jaxgrad._engine.settings import full_precision
from jaxgrad._losses import NAMED, Loss, LossFunction
from jaxgrad._types import Array


@dataclasses.dataclass(frozen=True)
class ExampleLoss:
    key: Hashable
    consts: Sequence[Array]
    """Programs take these as arguments, so that new values compile nothing."""
    bind: Callable[[Sequence[Array]], LossFunction]
    """From `consts` to a scalar function of one prediction and one target."""
    trace: core.ClosedJaxpr | None = None
    """Of a function of the user's."""


def named_loss(name: str) -> ExampleLoss:
    return ExampleLoss(name, [], lambda _: NAMED[name])


def example_loss(loss: Loss, output: Field, target: Field, *, gradient: bool) -> ExampleLoss:
    """Traces a function on every call, since only that shows what it computes now."""
    if isinstance(loss, str):
        return named_loss(loss)

    def mean(prediction: jax.Array, y: jax.Array) -> jax.Array:
        value = loss(prediction, y)
        return jnp.mean(jnp.asarray(value, jnp.promote_types(output.dtype, jnp.float32)))

    shapes = [jax.ShapeDtypeStruct(field.shape, field.dtype) for field in (output, target)]
    try:
        with full_precision():
            closed = jax.make_jaxpr(jax.value_and_grad(mean) if gradient else mean)(*shapes)
    except (TypeError, ValueError, IndexError, AssertionError) as error:
        raise ValueError(
            f"loss(prediction, target) failed on one example, with a prediction of shape "
            f"{output.shape} and a {target.dtype} target of shape {target.shape}: {error}"
        ) from error

    def bind(consts: Sequence[Array]) -> LossFunction:
        def run(prediction: jax.Array, y: jax.Array) -> list[jax.Array]:
            return jax.core.eval_jaxpr(closed.jaxpr, consts, prediction.astype(output.dtype), y)

        return _with_traced_gradient(run)

    return ExampleLoss(fingerprint.of_jaxpr(closed), list(closed.consts), bind, closed)


def _with_traced_gradient(run: Callable[[jax.Array, jax.Array], list[jax.Array]]) -> LossFunction:
    """Differentiates by the traced gradient, so that the key covers custom rules too."""

    def loss(prediction: jax.Array, y: jax.Array) -> jax.Array:
        value, *gradient = run(jax.lax.stop_gradient(prediction), y)
        return _carry(value, gradient[0], prediction) if gradient else value

    return loss


@jax.custom_jvp
def _carry(value: jax.Array, gradient: jax.Array, prediction: jax.Array) -> jax.Array:
    return value


@_carry.defjvp
def _carry_jvp(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    value, gradient, _ = primals
    return value, jnp.sum(gradient * tangents[2]).astype(value.dtype)
