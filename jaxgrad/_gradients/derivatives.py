"""The derivatives of a job's model at one row, and passes that map them over all rows."""

import functools
from collections.abc import Callable, Hashable
from typing import Protocol

import jax
import jax.numpy as jnp

from jaxgrad._base.types import ModelInput, Params, PyTree, Wrt
from jaxgrad._engine.by_length import by_length
from jaxgrad._engine.job import Job
from jaxgrad._engine.network import ParamSet
from jaxgrad._engine.one_length import require_no_positions
from jaxgrad._engine.passes import Chunk, Pass, Results
from jaxgrad._engine.probe import require_independent_rows
from jaxgrad._gradients.jaxpr import factorize, row_gradient
from jaxgrad._gradients.rows import RowGradients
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

    def loss_at(self, params: Params) -> jax.Array:
        return self.loss(self.forward(params), self._y)

    def value_and_grad(self) -> tuple[jax.Array, Params]:
        return jax.value_and_grad(self.loss_at)(self.params)

    def loss_gradient(self) -> Factors:
        return factorize(self.value_and_grad)[1]

    def loss_row_gradient(self) -> RowGradients:
        return row_gradient(self.value_and_grad)[1]

    def pulled_back_apart(self, cotangents: Callable[[jax.Array], jax.Array]) -> RowGradients:
        """A gradient for each row of `cotangents(flat output)`."""
        output, vjp = self._vjp()
        gradient = lambda cotangent: row_gradient(lambda: (None, vjp(cotangent)[0]))[1]
        return jax.vmap(gradient)(cotangents(output).astype(output.dtype))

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


class Examples:
    """The rows of a chunk, for a sum over them. It lives inside a trace."""

    def __init__(self, job: Job, wrt: ParamSet, chunk: Chunk) -> None:
        self._example, self._chunk = functools.partial(Example, job, wrt, chunk), chunk
        self.params, self.argument = wrt.get(chunk.leaves), chunk.argument
        self.is_real = chunk.is_real

    @property
    def weights(self) -> jax.Array:
        """The rows' own or 1, and 0 for the copies that fill the last chunk."""
        own = self._chunk.weights
        return jnp.where(self.is_real, 1.0 if own is None else own, 0)

    def map(self, function: Callable[[Example], PyTree]) -> PyTree:
        """`function` of each row alone."""
        return jax.vmap(lambda x, y: function(self._example(x, y)))(self._chunk.x, self._chunk.y)


class Gradient(Hashable, Protocol):
    """A gradient of one row. Equal ones share their programs."""

    def __call__(self, example: Example, /) -> Factors: ...


def example_pass(
    job: Job,
    name: Hashable,
    function: Callable[[Example], PyTree],
    wrt: Wrt,
    chunk_size: int | None,
) -> Pass:
    """A pass of `function` over each row alone.

    `name` must tell `function` from every other, since it finds the compiled program.
    """
    return examples_pass(job, name, lambda rows: Results(rows.map(function)), wrt, chunk_size)


def examples_pass(
    job: Job,
    name: Hashable,
    function: Callable[[Examples], Results],
    wrt: Wrt,
    chunk_size: int | None,
) -> Pass:
    """`example_pass`, for a function that sees a chunk's rows together."""

    def make(job: Job) -> Pass:
        params = job.network.parameters(wrt)
        require_independent_rows(job)
        key = name, params, job.network.gradient_key(job.rows.x_field, params)
        return Pass(job, key, lambda chunk: function(Examples(job, params, chunk)), chunk_size)

    require_no_positions(job)
    return by_length(job, make)
