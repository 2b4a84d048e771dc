"""The derivatives of a job's model at one row, and passes that map them over all rows."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from jaxgrad._base.types import ModelInput, Params, PyTree, Wrt
from jaxgrad._engine.job import Job
from jaxgrad._engine.network import ParamSet
from jaxgrad._engine.passes import Chunk, Pass, Results
from jaxgrad._engine.probe import require_independent_rows
from jaxgrad._gradients.jaxpr import factorize
from jaxgrad._gradients.terms import Factors


class Example:
    """One row, and the parameters to differentiate by. It lives inside a trace."""

    def __init__(self, job: Job, wrt: ParamSet, chunk: Chunk, x: ModelInput, y: jax.Array) -> None:
        """`x` and `y` are one row of `chunk`."""
        self._job, self._wrt, self._leaves, self._x, self._y = job, wrt, chunk.leaves, x, y
        self.loss, self.argument = job.loss.bind(chunk.loss_consts), chunk.argument
        self.params = wrt.get(chunk.leaves)

    def forward(self, params: Params) -> jax.Array:
        """The prediction, as the loss sees it."""
        return self._job.forward(self._wrt.set(self._leaves, params), self._x)

    def value_and_grad(self) -> tuple[jax.Array, Params]:
        return jax.value_and_grad(lambda p: self.loss(self.forward(p), self._y))(self.params)

    def loss_gradient(self) -> Factors:
        return factorize(self.value_and_grad)[1]

    def jacobian(self, gain: float = 1.0) -> Factors:
        """The gradients of all the outputs together, times `gain`. They share layers' inputs."""

        def cotangents(output: jax.Array) -> jax.Array:
            identity = jnp.eye(len(output), dtype=output.dtype)
            # Left as a constant, XLA may square the gain by itself, out of range.
            return identity if gain == 1 else jax.lax.optimization_barrier(gain * identity)

        return self.pulled_back(cotangents)

    def pulled_back(self, cotangents: Callable[[jax.Array], jax.Array]) -> Factors:
        """The gradients for all the rows of `cotangents(flat output)` together, as one."""

        def gradients() -> tuple[None, PyTree]:
            output, vjp = self._vjp()
            return None, jax.vmap(vjp)(cotangents(output).astype(output.dtype))

        return factorize(gradients)[1]

    def linearized(self) -> tuple[jax.Array, Callable[[jax.Array], Factors]]:
        """The flat output, and a function from a cotangent of the output to the gradient."""
        output, vjp = self._vjp()
        return output, lambda cotangent: factorize(lambda: (None, vjp(cotangent)))[1]

    def _vjp(self) -> tuple[jax.Array, Callable[[jax.Array], PyTree]]:
        return jax.vjp(lambda p: self.forward(p).reshape(-1), self.params)


class Gradient(Hashable, Protocol):
    """A gradient of one row. Equal ones share their programs."""

    def __call__(self, example: Example, /) -> Factors: ...


def example_pass(
    job: Job,
    name: Hashable,
    function: Callable[[Example], PyTree],
    wrt: Wrt,
    chunk_size: int | None,
    fold: Callable[[PyTree, jax.Array], PyTree] | None = None,
) -> Pass:
    """A pass of `function` over each row alone. `fold(results, is_real)` sums a chunk's instead.

    `name` must tell `function` from every other, since it finds the compiled program.
    """
    params = job.network.parameters(wrt)
    require_independent_rows(job)

    def each_row(chunk: Chunk) -> Results:
        def one(x: ModelInput, y: Any) -> PyTree:
            return function(Example(job, params, chunk, x, y))

        rows = jax.vmap(one)(chunk.x, chunk.y)
        return Results(rows) if fold is None else Results(total=fold(rows, chunk.is_real))

    key = name, params, job.network.gradient_key(job.rows.x_field, params)
    return Pass(job, key, each_row, chunk_size)
