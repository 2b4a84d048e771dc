"""A row's gradient as `d` numbers, and the gradients that are worth sketching."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxgrad._base.seeds import bits_of_seed, key_of_bits
from jaxgrad._base.types import Wrt
from jaxgrad._engine.job import Job
from jaxgrad._gradients.derivatives import Example, Gradient
from jaxgrad._gradients.kernel import Embedding
from jaxgrad._gradients.labels import LabelSpace
from jaxgrad._gradients.terms import Dense, Factors

_NUMBERS_PER_PROBE = 16
"""The backward passes grow with the sketch, so that the whole error falls as 1 / sqrt(d)."""


def sketches(
    job: Job, gradient: Gradient, d: int, seed: int, wrt: Wrt, chunk_size: int | None
) -> Embedding:
    """An embedding whose one term is dense. A row's sketch depends on no other row."""
    job = dataclasses.replace(job, argument=bits_of_seed(seed))
    embedding = Embedding(job, _Sketch(gradient, d), wrt, chunk_size)
    embedding.way_out = "Take a smaller sketch=, or fewer rows with subset=."
    return embedding


@dataclasses.dataclass(frozen=True)
class ProbedJacobian:
    """The outputs' Jacobian, for a sketch of `d` numbers. With `labels`, that of their contrasts.

    Where the outputs are many, they are dealt out to a few probes with random signs. Products
    between two outputs then cancel on average, and a probe takes one backward pass.
    """

    d: int
    gain: float = 1.0
    labels: LabelSpace | None = None

    def __call__(self, example: Example) -> Factors:
        def cotangents(output: jax.Array) -> jax.Array:
            if (labels := self.labels) is None:
                # Left as a constant, XLA may square the gain by itself, out of range.
                return jax.lax.optimization_barrier(self.gain * self._probes(example, len(output)))
            contrasts = labels.contrasts(output)
            mixed = self._probes(example, labels.count)[:, :, None] * contrasts
            return jax.vmap(labels.flat)(mixed)

        return example.pulled_back(cotangents)

    def _probes(self, example: Example, outputs: int) -> jax.Array:
        count = -(-self.d // _NUMBERS_PER_PROBE)
        if outputs <= count:
            return jnp.eye(outputs)
        first, second = jax.random.split(_key(example, purpose=1))
        is_dealt = jnp.arange(count)[:, None] == jax.random.permutation(first, outputs) % count
        return is_dealt * jax.random.rademacher(second, (outputs,), float)


@dataclasses.dataclass(frozen=True)
class _Sketch:
    gradient: Gradient
    d: int

    def __call__(self, example: Example) -> Factors:
        return Factors.of([Dense(self.gradient(example).sketch(_key(example, purpose=0), self.d))])


def _key(example: Example, purpose: int) -> jax.Array:
    """The same for every row, since only sketches with the same signs can be compared."""
    return jax.random.fold_in(key_of_bits(example.argument), purpose)
