"""Several outputs for each row: with dropout and other draws on, or from an ensemble's members."""

import copy
import dataclasses
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxgrad._base.types import ModelInput, PyTree
from jaxgrad._data.fields import Field
from jaxgrad._data.rows import Source
from jaxgrad._data.tables import TypedTable, as_table
from jaxgrad._engine.forms import TRIAL_ROWS
from jaxgrad._engine.job import Job
from jaxgrad._engine.passes import Chunk, Pass, Results
from jaxgrad._engine.probe import require_independent_rows
from jaxgrad._models.direct_call import call
from jaxgrad._models.ensemble import members_of

SAMPLED_ROWS = 2
"""The `batch_size` of a job that samples. It has a module read in training mode, as `fit` does."""
_AT_ONCE = 32
"""Samples of a row. More take turns, so that their activations stay small."""


def sample_pass(
    job: Job,
    count: int,
    seed: int,
    chunk_size: int | None,
    name: Hashable = None,
    summary: Callable[[jax.Array], PyTree] = lambda samples: samples,
) -> Pass:
    """The `summary` of `count` samples of each row. `name` must tell it from every other summary.

    A sample's draws depend on the seed, its own number and the row's position in the data alone.
    """
    if not job.network.indices(nnx.RngKey):
        raise ValueError(
            "The model has no dropout and draws nothing, so its samples would all be the same. "
            "Give it dropout, or take the members of an Ensemble in their place."
        )
    require_independent_rows(job)
    network = copy.copy(job.network.holding(True))
    # The row's position takes the target's place, and must not be scaled as one.
    network.traits = dataclasses.replace(network.traits, loss_units=None)
    bits = np.random.SeedSequence(seed).generate_state(2)  # As data, it compiles nothing.
    job = dataclasses.replace(_with_positions(job), network=network, argument=bits)

    def of_chunk(chunk: Chunk) -> Results:
        root = jax.random.wrap_key_data(chunk.argument, impl="threefry2x32")

        def of_row(row: ModelInput, position: jax.Array) -> PyTree:
            x, key = jax.tree.map(lambda a: a[None], row), jax.random.fold_in(root, position)

            def sample(number: jax.Array) -> jax.Array:
                outputs, _ = network.train(chunk.leaves, x, jax.random.fold_in(key, number))
                return outputs.reshape(job.output.shape)

            return summary(jax.lax.map(sample, jnp.arange(count), batch_size=min(count, _AT_ONCE)))

        return Results(jax.vmap(of_row)(chunk.x, chunk.y))

    model_key = network.training_key(job.rows.x_field, 1, network.param_set([]))
    return Pass(job, ("samples", name, count, model_key), of_chunk, chunk_size)


def member_pass(
    job: Job, chunk_size: int | None, name: Hashable, summary: Callable[[jax.Array], PyTree]
) -> Pass:
    """`sample_pass` for an ensemble, whose members take the samples' place."""
    require_independent_rows(job)

    def of_chunk(chunk: Chunk) -> Results:
        members = members_of(job.network.parts.evaluating(chunk.leaves)) or []
        outputs = [call(member, chunk.x).reshape(-1, *job.output.shape) for member in members]
        return Results(jax.vmap(summary)(jnp.stack(outputs, axis=1)))

    model_key = job.network.forward_key(job.rows.x_field, TRIAL_ROWS)
    return Pass(job, ("members", name, model_key), of_chunk, chunk_size)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _WithPositions:
    """A `Source` whose `y` is one more array at the end of the payload."""

    inner: Source

    def gather(self, *payload: jax.Array) -> tuple[ModelInput, jax.Array]:
        return self.inner.gather(*payload[:-1])[0], payload[-1]


def _with_positions(job: Job) -> Job:
    field = Field((), np.dtype(np.uint32))
    table = TypedTable(as_table("positions", np.arange(job.rows.total, dtype=field.dtype)), field)
    rows = job.rows.with_tables([*job.rows.tables, table], keep_positions=True)
    rows.source, rows.y_field = _WithPositions(rows.source), field
    return dataclasses.replace(job, rows=rows)
