"""Several outputs for each row: with dropout and other draws on, or from an ensemble's members."""

import dataclasses
import math
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxgrad._base import checks
from jaxgrad._base.interpreter import callee, interpret
from jaxgrad._base.seeds import bits_of_seed, fixed_key, key_of_bits
from jaxgrad._base.types import Leaves, ModelInput, PyTree
from jaxgrad._data.fields import Field, InputForm
from jaxgrad._data.tables import TypedTable, as_table
from jaxgrad._engine.forms import TRIAL_ROWS
from jaxgrad._engine.forward import prediction_pass
from jaxgrad._engine.jaxprs import dtype_of, inputs_used
from jaxgrad._engine.job import Job
from jaxgrad._engine.network import Network
from jaxgrad._engine.one_length import SAMPLE_ROWS, at_one_length, measure_of, require_no_positions
from jaxgrad._engine.passes import Chunk, Pass, Results
from jaxgrad._engine.probe import require_independent_rows
from jaxgrad._engine.programs import FACTS
from jaxgrad._models.direct_call import call
from jaxgrad._models.ensemble import members_of

_AT_ONCE = 32
"""Samples of a row. More take turns, so that their activations stay small."""
_LAYERS = ("dot_general", "conv_general_dilated", "scan")
_CURVES = ("exp", "log", "logistic", "tanh", "max", "min", "clamp", "select_n", "round")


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
    require_independent_rows(job, is_sampled=True)
    job = _at_one_length(job)
    network, form = job.network.with_frozen_stats(True), job.rows.x_field
    model_key = network.training_key(form, 1)
    fact = "draws", network.architecture, form, model_key
    if not FACTS.get(fact, lambda: _draws(network, form)):
        raise ValueError(
            "The model has no dropout and draws nothing, so its samples would all be the same. "
            "Give it dropout that train() turns on, or take the members of an Ensemble instead."
        )
    if FACTS.get(("endings", *fact, job.trace_key), lambda: _ends_differently(network, form)):
        checks.warn(
            "Samples come from training mode, where this model's output ends in other functions "
            "than in evaluation mode, as with a softmax in only one of them. So they are not in "
            "the units of its predictions. Let the model return the same in both."
        )
    field = Field((), np.dtype(np.uint32))
    positions = TypedTable(
        as_table("positions", np.arange(job.rows.total, dtype=field.dtype)), field
    )
    job = dataclasses.replace(job, network=network, argument=bits_of_seed(seed), weights=positions)

    def of_chunk(chunk: Chunk) -> Results:
        root = key_of_bits(chunk.argument)

        def of_row(row: ModelInput, position: jax.Array) -> PyTree:
            x, key = jax.tree.map(lambda a: a[None], row), jax.random.fold_in(root, position)

            def sample(number: jax.Array) -> jax.Array:
                outputs, _ = network.train(chunk.leaves, x, jax.random.fold_in(key, number))
                if outputs.size != math.prod(job.output.shape):
                    raise ValueError(
                        f"Samples come from training mode, where the output for a row has shape "
                        f"{outputs.shape[1:]}, and not {job.output.shape} as in evaluation mode. "
                        "Let the model return the same in both."
                    )
                return outputs.reshape(job.output.shape)

            return summary(jax.lax.map(sample, jnp.arange(count), batch_size=min(count, _AT_ONCE)))

        assert chunk.weights is not None  # They are the positions.
        return Results(jax.vmap(of_row)(chunk.x, chunk.weights))

    return Pass(job, ("samples", name, count, model_key), of_chunk, chunk_size)


def member_pass(
    job: Job, chunk_size: int | None, name: Hashable, summary: Callable[[jax.Array], PyTree]
) -> Pass:
    """`sample_pass` for an ensemble, whose members take the samples' place."""
    require_independent_rows(job)
    job = _at_one_length(job)

    def of_chunk(chunk: Chunk) -> Results:
        members = members_of(job.network.parts.evaluating(chunk.leaves)) or []
        packing, rows = job.packing, len(chunk.is_real)
        outputs = [packing.joined(packing.by_rows(call(each, chunk.x), rows)) for each in members]
        return Results(jax.vmap(summary)(jnp.stack(outputs, axis=1)))

    model_key = job.network.forward_key(job.rows.x_field, TRIAL_ROWS)
    return Pass(job, ("members", name, model_key), of_chunk, chunk_size)


def _draws(network: Network, form: InputForm) -> bool:
    """To hold a generator is not to use it, as with dropout that waits for a `train=True`."""

    def train(key: jax.Array, leaves: Leaves, x: ModelInput) -> jax.Array:
        return network.train(leaves, x, key)[0]

    key = jax.eval_shape(fixed_key)
    (used,) = inputs_used(jax.make_jaxpr(train)(key, network.leaves, form.batch(1)).jaxpr)
    return 0 in used


def _ends_differently(network: Network, form: InputForm) -> bool:
    """Training may add functions for the scale of its noise, but a log makes log-probabilities."""
    train = lambda leaves, x: network.trial_train(leaves, x)[0]
    predicted = _ending(network.trace_forward(form, 1)[0])
    sampled = _ending(jax.make_jaxpr(train)(network.leaves, form.batch(1)))
    return bool(predicted - sampled) or "log" in sampled - predicted


def _ending(function: core.ClosedJaxpr) -> set[str]:
    """Those of `_CURVES` that lie between the last layers and the output."""

    def apply(eqn: core.JaxprEqn, operands: list[set[str]]) -> list[set[str]]:
        name = eqn.primitive.name
        inner = eqn.params["call_jaxpr"] if name == "custom_jvp_call" else callee(eqn)
        if inner is not None:
            return interpret(inner, operands, apply, lambda _: set())
        # A value that no layer has entered, such as a draw, keeps an empty set.
        met = {"layer"} if name in _LAYERS else set().union(*operands)
        if met and name in _CURVES:
            met.add(name)
        return [met if jnp.issubdtype(dtype_of(v), jnp.floating) else set() for v in eqn.outvars]

    outputs = interpret(function, [set[str]()] * len(function.in_avals), apply, lambda _: set())
    return set().union(*outputs) - {"layer"}


def _at_one_length(job: Job) -> Job:
    """Draws depend on an array's shape, so padding is shown to be harmless without them."""
    require_no_positions(job)
    return at_one_length(job, lambda each: measure_of(prediction_pass(each, SAMPLE_ROWS)))
