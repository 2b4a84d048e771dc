"""Finds models whose output for a row depends on more than that row.

Chunks and per-row gradients both assume that it does not. So a small program runs the model on a
few real rows, changes some of them, and looks at whether the others' outputs move.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base import checks, waiting
from jaxgrad._base.types import Leaves, ModelInput
from jaxgrad._data.fields import row_count
from jaxgrad._data.indices import spread_over
from jaxgrad._data.rows import Payload, Source
from jaxgrad._engine.feed import Feed
from jaxgrad._engine.jaxprs import coarsest_rounding
from jaxgrad._engine.job import Job
from jaxgrad._engine.programs import PROGRAMS, compile_now

_ROWS = 8
_SMALLER_BATCH = 5
_TOLERANCE = 0.05
"""Of the largest output. Batches of two sizes round differently, in bfloat16 by this much."""

_MIXING = "Rows of a batch affect each other's outputs, even in evaluation mode"
_CAUSES = (
    "Look for a mean, softmax or attention over axis 0, or a BatchNorm called with "
    "use_running_average=False."
)
_PLACE = (
    "The model's output for a row depends on the batch's size or on the row's place in it, even "
    "in evaluation mode. Look for len(x), or for dropout that eval() and set_view leave on."
)


class _Findings(NamedTuple):
    rows_mix: jax.Array | np.bool_
    place_matters: jax.Array | np.bool_


def require_independent_rows(job: Job, *, is_sampled: bool = False) -> None:
    """For gradients and samples, which take each row alone. Samples may leave dropout on."""

    def judge(found: _Findings) -> None:
        if found.rows_mix:
            raise ValueError(f"{_MIXING}, so one row has no gradient of its own. {_CAUSES}")
        if found.place_matters and not is_sampled:
            checks.warn(f"{_PLACE} Each row is taken as a batch of one.")

    _probe(job, _made_up, judge)


def require_rows_apart_in_training(job: Job) -> None:
    """For private steps, which take each row alone. With dropout, a row's place always matters."""

    def judge(found: _Findings) -> None:
        if found.rows_mix:
            raise ValueError(
                "privacy clips each row's own gradient, but in training the model mixes the rows "
                "of a batch. Look for a mean, softmax or attention over axis 0, for mixup, or for "
                "a BatchNorm without running statistics."
            )

    _probe(job, _made_up, judge, training=True)


def warn_if_chunks_matter(job: Job, chunk_size: int | None, way_out: str | None = None) -> None:
    """For predictions and losses, which are right for any model if all rows are one chunk."""
    way_out = way_out or f"For model(x) on all the rows at once, pass chunk_size={len(job.rows)}."

    def judge(found: _Findings) -> None:
        if found.rows_mix:
            checks.warn(
                f"{_MIXING}, so results depend on how they are chunked. {_CAUSES} {way_out}"
            )
        elif found.place_matters:
            checks.warn(f"{_PLACE} {way_out}")

    if chunk_size != len(job.rows):
        _probe(job, _neighbours, judge)


def rows_meet(job: Job) -> _Findings:
    """For an objective, whose findings decide how it is run. So they cannot be put off."""
    assert job.network.objective is not None
    if len(job.rows) == 0:
        return _Findings(np.False_, np.False_)
    draws = job.network.objective.draws
    if draws:  # It is scored on each row alone, which would hide a mixing.
        whole = job.network.on_whole_batches()
        job = dataclasses.replace(job, network=whole, trace_key=("whole", job.trace_key))
    _, compute = _program(job, _made_up, training=False)
    found = waiting.alongside(compute)
    return found._replace(place_matters=np.False_) if draws else found


def _probe(
    job: Job,
    other_rows: Callable[[jax.Array], jax.Array],
    judge: Callable[[_Findings], None],
    *,
    training: bool = False,
) -> None:
    """It runs on every call, because weights of zero can hide the mixing until they are trained."""
    rows, network = job.rows, job.network
    # What the stock layers do is known, so only other code needs the probe. That is known of
    # evaluation mode alone.
    if (network.is_stock and not network.traits.may_mix_rows and not training) or len(rows) == 0:
        return
    key, compute = _program(job, other_rows, training=training)
    # On a mesh, two programs that run at once could start their collectives in different orders.
    if job.placement.size > 1 or PROGRAMS.holds(key):
        judge(compute())
    else:  # It must be compiled first, which can go on beside the call's own work.
        with waiting.deferring():
            waiting.require(lambda: waiting.Verdict(compute, judge))


def _program(
    job: Job, other_rows: Callable[[jax.Array], jax.Array], *, training: bool
) -> tuple[Hashable, Callable[[], _Findings]]:
    """Its key, and a function that compiles it if need be, and runs it."""
    rows, network, placement = job.rows, job.network, job.placement

    def findings(leaves: Leaves, source: Source, block: Payload) -> _Findings:
        def outputs(x: ModelInput) -> jax.Array:
            y = network.trial_train(leaves, x)[0] if training else network.apply(leaves, x)
            return y.reshape(row_count(x), -1)

        x, _ = job.conformed(leaves, *source.gather(*(array[0, :_ROWS] for array in block)))
        # Half the rows change, and the others' outputs must stay. One loop runs all three batches,
        # so where sums repeat there is no rounding to allow for.
        odd = np.arange(_ROWS) % 2 == 1
        changed = np.stack([np.zeros(_ROWS, bool), odd, ~odd])

        def three_ways(x: jax.Array) -> jax.Array:
            return jnp.where(changed.reshape(3, _ROWS, *[1] * (x.ndim - 1)), other_rows(x), x)

        trials = jax.lax.map(outputs, jax.tree.map(three_ways, x))
        # NaN differs from itself, which would look like mixing.
        is_same = (trials == trials[:1]) | (jnp.isnan(trials) & jnp.isnan(trials[:1]))
        if not placement.limits.sums_repeat and jnp.issubdtype(trials.dtype, jnp.inexact):
            eps = coarsest_rounding(jax.make_jaxpr(outputs)(x).jaxpr)
            is_same |= jnp.abs(trials - trials[:1]) <= _reordering_error(trials, eps)

        # The last rows again, at other places in a smaller batch.
        plain = trials[0, -_SMALLER_BATCH:].astype(jnp.float32)
        fewer = jax.tree.map(lambda a: a[-_SMALLER_BATCH:], x)
        moved = jnp.abs(outputs(fewer).astype(jnp.float32) - plain)
        return _Findings(
            rows_mix=~jnp.all(is_same | changed[..., None]),
            place_matters=jnp.any(moved > _TOLERANCE * jnp.abs(plain).max(initial=0)),
        )

    # Spread out, since neighbouring rows are often alike. Fewer than `_ROWS` are repeated.
    sample = np.resize(spread_over(len(rows), _ROWS), (1, _ROWS))
    block = Feed(rows, (1, placement.round_up(_ROWS)), placement).batches(sample)
    arguments = job.leaves, job.operands.source, block
    key: tuple[Hashable, ...] = "probe", other_rows, job.key, job.trace_key
    if training:
        key += (network.training_key(rows.x_field, _ROWS),)

    def compute() -> _Findings:
        program = PROGRAMS.get(key, lambda: compile_now(findings, *arguments, out=placement.whole))
        return placement.fetch(program(*arguments))

    return key, compute


def _reordering_error(trials: jax.Array, eps: float) -> jax.Array:
    """How far outputs may move if the sums behind them are only added up in another order.

    Half the digits of their spread, since later layers magnify the error. Of their size it is less,
    or an offset that all rows share would hide a mixing.
    """
    values = jnp.where(jnp.isfinite(trials), trials, jnp.nan)
    largest = jnp.nanmax(jnp.abs(values), initial=0)
    spread = jnp.nanmax(jnp.abs(values - jnp.nanmean(values, axis=(0, 1))), initial=0)
    return jnp.minimum(eps**0.5 * spread + eps**0.75 * largest, _TOLERANCE * largest)


def _neighbours(x: jax.Array) -> jax.Array:
    """Real rows, since a model that only predicts may look its input up on the host."""
    return jnp.roll(x, 1, axis=0)


def _made_up(x: jax.Array) -> jax.Array:
    """Values that differ even where all rows are alike, and that the model is likely to take."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        return x * 0.75 + jnp.linspace(0.1, 0.2, x.size, dtype=x.dtype).reshape(x.shape)
    return (x == 0).astype(x.dtype)
