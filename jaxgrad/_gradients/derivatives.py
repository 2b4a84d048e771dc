"""The derivatives of a job's model at one row, and passes that map them over all rows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxgrad._engine.job import Job
from jaxgrad._engine.network import Leaves, picked, replaced
from jaxgrad._engine.passes import Pass
from jaxgrad._gradients.factors import Factors, factorize
from jaxgrad._gradients.probe import require_independent_rows
from jaxgrad._losses import LossFunction


class Example:
    """One row, and the parameters to differentiate by. It lives inside a trace."""

    def __init__(
        self, job: Job, where: dict[str, int], leaves: Leaves, loss: LossFunction, x: Any, y: Any
    ) -> None:
        self.params = picked(leaves, where)
        self.forward = lambda params: job.forward(replaced(leaves, where, params), x)
        self._loss, self._y = loss, y

    def value_and_grad(self) -> tuple[jax.Array, dict[str, jax.Array]]:
        return jax.value_and_grad(lambda p: self._loss(self.forward(p), self._y))(self.params)

    def jacobian(self) -> Factors:
        """The gradients of all the outputs together. They share each layer's input."""

        def gradients() -> tuple[None, Any]:
            output, backward = self._vjp()
            return None, jax.vmap(backward)(jnp.eye(len(output), dtype=output.dtype))

        return factorize(gradients)[1]

    def linearized(self) -> tuple[jax.Array, Callable[[jax.Array], Factors]]:
        """The flat output, and a function from a slope at the output to the gradient."""
        output, backward = self._vjp()
        return output, lambda slope: factorize(lambda: (None, backward(slope)))[1]

    def _vjp(self) -> tuple[jax.Array, Callable[[jax.Array], Any]]:
        return jax.vjp(lambda p: self.forward(p).reshape(-1), self.params)


def example_pass(
    job: Job, name: Any, function: Callable[[Example], Any], wrt: Any, chunk_size: int | None
) -> Pass:
    """A pass of `function` over each row alone."""
    where = job.network.parameters(wrt)
    require_independent_rows(job)

    def chunk(leaves: Leaves, loss: LossFunction, x: jax.Array, y: Any) -> Any:
        return jax.vmap(lambda *row: function(Example(job, where, leaves, loss, *row)))(x, y)

    return Pass(job, (name, tuple(where.values())), chunk, chunk_size)
