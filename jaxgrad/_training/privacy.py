"""DP-SGD: Poisson batches, and a gradient of clipped rows and noise.

Every draw comes from a secret that the system gives each call of `fit`. Dropout's does too: a row's
masks go by its place in the batch, so with known ones a row's absence would show in all the others.
"""

import contextlib
import dataclasses
import math
import secrets
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxgrad._base import checks
from jaxgrad._base.cache import notes_on
from jaxgrad._base.machine import nbytes
from jaxgrad._base.seeds import key_of_bits
from jaxgrad._base.types import Array, Leaves, ModelInput, Params
from jaxgrad._engine.jaxprs import working_bytes
from jaxgrad._engine.job import Job
from jaxgrad._engine.network import ParamSet
from jaxgrad._engine.passes import activation_bytes
from jaxgrad._engine.placement import Processes
from jaxgrad._gradients.jaxpr import row_gradient
from jaxgrad._scaling.model import Standardized
from jaxgrad._training.accounting import Guarantee, noise_for
from jaxgrad._training.batches import Drawn
from jaxgrad._training.noise import noise_like
from jaxgrad._training.optimizer import Slope
from jaxgrad._training.step import GradientFunction, StepBatch, looped, loss_gradient


@dataclasses.dataclass(frozen=True, kw_only=True)
class Privacy:
    """Differential privacy for each row, to pass to `fit` as `privacy=`. It needs `dp-accounting`.

    Each step draws a Poisson batch, clips each row's gradient, adds Gaussian noise to their sum and
    divides by the expected size of a batch. `history.privacy` has the `epsilon` and the `noise`.

    Args:
        clip: The largest norm of a row's gradient, in the units of `grad_norms`.
        delta: The guarantee's delta. It should be well below one over the number of rows.
        epsilon: What the whole run may cost. The least noise that keeps to it is used.
        noise: Instead of `epsilon`: the noise's standard deviation, over `clip`.

    Examples:
        >>> plain = jg.MLP(2, 1, batch_norm=False, rngs=nnx.Rngs(0))
        >>> privacy = jg.Privacy(clip=1.0, delta=1e-5, epsilon=3.0)
        >>> history = jg.fit(plain, x, y, epochs=5, privacy=privacy)
        >>> round(history.privacy.epsilon, 2)
        3.0
    """

    clip: float
    delta: float
    epsilon: float | None = None
    noise: float | None = None

    def __post_init__(self) -> None:
        if (self.epsilon is None) == (self.noise is None):
            raise TypeError("Give Privacy either epsilon or noise. Each decides the other.")
        for name in ("clip", "delta", "noise" if self.epsilon is None else "epsilon"):
            value = checks.number(
                name, getattr(self, name), below=1 if name == "delta" else math.inf
            )
            if value == 0 and name != "noise":
                raise ValueError(f"{name} must be above 0.")
            object.__setattr__(self, name, value)


def guarantee_of(privacy: Privacy, per_epoch: int, steps: int) -> Guarantee:
    """That of a whole run. A row is drawn once an epoch on average, as without privacy."""
    rate, noise = 1 / per_epoch, privacy.noise
    if noise is None:
        assert privacy.epsilon is not None
        noise = noise_for(privacy.epsilon, privacy.delta, rate, steps)
    return Guarantee(privacy.clip, noise, privacy.delta, rate, steps)


def new_secret(processes: Processes) -> np.ndarray:
    """Four words for the batches, four for the noise and two for dropout. They are the leader's."""
    return np.frombuffer(processes.share(secrets.token_bytes(40))[0], np.uint32)


# The batches.


@dataclasses.dataclass(frozen=True, eq=False)
class PoissonBatches:
    """Each row is in each batch by a chance of its own. It is its own `Draws`."""

    rows: int
    batch_size: int
    secret: np.ndarray = dataclasses.field(repr=False)

    @property
    def size(self) -> int:
        """One batch in a billion is larger, and takes a program of its own."""
        return math.ceil(self.batch_size + 6 * math.sqrt(self.batch_size)) + 6

    @property
    def per_epoch(self) -> int:
        return -(-self.rows // self.batch_size)

    @property
    def share(self) -> float:
        """One over the expected size of a batch. Its true size would give a row away."""
        return self.per_epoch / self.rows

    def draws(self, steps: int, threads: int) -> "PoissonBatches":
        return self

    def draw(self, steps: range) -> list[Drawn]:
        batches = [self._batch(step) for step in steps]
        sizes = np.array([len(each) for each in batches])
        rooms, parts = np.maximum(sizes, self.size), []
        for room in np.unique(rooms):
            places = np.flatnonzero(rooms == room)
            at = np.zeros((len(places), room), np.int32 if self.rows < 2**31 else np.int64)
            for row, place in zip(at, places, strict=True):
                row[: sizes[place]] = batches[place]
            parts.append(Drawn(steps.start + places, at, sizes[places]))
        return parts

    def close(self) -> None:
        """It has no threads."""

    def _batch(self, step: int) -> np.ndarray:
        """A binomial size, and then any rows alike, is a coin for each row at a batch's cost."""
        bits = np.random.Philox(counter=step << 128, key=self.secret[:4].view(np.uint64))
        rng = np.random.Generator(bits)
        size = rng.binomial(self.rows, 1 / self.per_epoch)
        return rng.choice(self.rows, size, replace=False, shuffle=False)


# The gradient.


class _Argument(NamedTuple):
    """What a private step takes as data. So it is in no program, and new values compile nothing."""

    clip: Array
    deviation: Array
    """The noise's, times `gain`."""
    gain: Array
    """What the sum is multiplied by."""
    noise_key: Array
    dropout_key: Array


def with_argument(job: Job, guarantee: Guarantee, batches: PoissonBatches) -> Job:
    """The job as `private_gradient` needs it."""
    # A loss with reduction="sum" descends the sum, as it does without privacy.
    gain = 1.0 if job.loss.is_summed else batches.share
    argument = _Argument(
        clip=np.array(guarantee.clip),
        deviation=np.array(gain * guarantee.noise * guarantee.clip),
        gain=np.array(gain),
        noise_key=batches.secret[4:8],
        dropout_key=batches.secret[8:],
    )
    return dataclasses.replace(job, argument=argument)


def private_gradient(job: Job, wrt: ParamSet, batch_size: int) -> GradientFunction:
    """The clipped gradients of a batch's rows, each alone and in training mode, and the noise."""
    plain = loss_gradient(job, wrt).compute

    @jax.jit  # So that measuring a chunk and running it share one trace.
    def clipped_sum(params: Params, leaves: Leaves, rows: StepBatch) -> tuple[Params, jax.Array]:
        """`rows` has a key for each."""

        def one(x: ModelInput, y: jax.Array | None, key: jax.Array) -> tuple[jax.Array, Params]:
            x, y = jax.tree.map(lambda a: a[None], (x, y))
            weights = jnp.ones(1, rows.weights.dtype)
            alone = rows._replace(x=x, y=y, weights=weights, size=jnp.int32(1), key=key)
            slope = plain(params, leaves, alone)
            return slope.loss, slope.gradients

        losses, held = jax.vmap(lambda *row: row_gradient(lambda: one(*row)))(
            rows.x, rows.y, rows.key
        )
        is_real = rows.weights > 0
        total, norms = held.clipped_sum(rows.argument.clip, is_real * rows.argument.gain)
        # A row that is left out shows in the history.
        losses = jnp.where(jnp.isfinite(norms), losses, jnp.nan)
        return total, jnp.sum(rows.weights * losses, where=is_real).astype(rows.weights.dtype)

    def compute(params: Params, leaves: Leaves, batch: StepBatch) -> Slope:
        argument, room = batch.argument, len(batch.weights)
        key = jax.random.fold_in(key_of_bits(argument.dropout_key), batch.number)

        def chunk_at(first: jax.Array | int, size: int) -> StepBatch:
            start = jnp.minimum(first, room - size)  # The last chunk reaches back.
            x, y, weights = jax.tree.map(
                lambda a: jax.lax.dynamic_slice_in_dim(a, start, size),
                (batch.x, batch.y, batch.weights),
            )
            places = start + jnp.arange(size, dtype=start.dtype)
            keys = jax.vmap(jax.random.fold_in, (None, 0))(key, places)
            x, y, weights = job.placement.split_batch(
                (x, y, jnp.where(places >= first, weights, 0))
            )
            return batch._replace(x=x, y=y, weights=weights, key=keys)

        size = _chunk_size(job, batch_size, room, _first_guess(job))
        budget = max(job.placement.limits.chunk_bytes, 4 * nbytes(leaves)) * job.placement.size
        held = working_bytes(clipped_sum.trace(params, leaves, chunk_at(0, size)).jaxpr)
        if held > budget:
            size = _chunk_size(job, batch_size, room, size * budget // held)

        def add(turn: jax.Array, sums: tuple[Params, jax.Array]) -> tuple[Params, jax.Array]:
            rows = chunk_at(turn.astype(jnp.int32) * size, size)
            return jax.tree.map(jnp.add, sums, clipped_sum(params, leaves, rows))

        noise = noise_like(params, argument.deviation, argument.noise_key, batch.number)
        # Only the chunks that hold rows are computed, so the spare room costs little.
        turns = (-(-batch.size // size)).astype(jnp.uint32)
        start = noise, jnp.zeros((), batch.weights.dtype)
        total, loss = looped(add, start, turns, most=-(-room // size))

        after = list(leaves)
        if job.network.running_state():  # No row moves it, so any will do.
            after = job.network.train(leaves, jax.tree.map(lambda a: a[:1], batch.x), key)[1]
        gradients = {path: total[path].astype(params[path].dtype) for path in params}
        hidden = jnp.full_like(loss, jnp.nan)  # An optimizer may not learn from the loss.
        return Slope(gradients, after, loss, hidden, lambda params: hidden)

    alone = job.network.training_key(job.rows.x_field, 1, wrt)
    return GradientFunction(("private", batch_size, alone), compute)


def _first_guess(job: Job) -> int:
    """The most rows of a chunk, by the sizes of the model's layers."""
    limits = job.placement.limits
    room = max(limits.chunk_activation_bytes, nbytes(job.network.leaves))
    return min(limits.chunk_rows, room // max(activation_bytes(job), 1)) * job.placement.size


def _chunk_size(job: Job, batch_size: int, room: int, most: int) -> int:
    """Equal chunks of up to `most` rows, which together just hold 49 in 50 batches."""
    if job.placement.limits.loops_wait and room <= most:
        return room
    usual = math.ceil(batch_size + 2 * math.sqrt(batch_size))
    chunks = -(-usual // max(most, 1))
    return min(job.placement.round_up(-(-usual // chunks)), room)


# What the user is told of a run.


def note_trained(model: object) -> None:
    notes_on(model)["took_private_steps"] = True


def warn_of_gaps(model: object, job: Job, guarantee: Guarantee) -> None:
    """What is legal, and yet may leave the rows less protected than `history.privacy` suggests."""
    if guarantee.delta > 1 / len(job.rows):
        checks.warn(
            f"delta={guarantee.delta:g} is above one over the {len(job.rows):,} rows. Publishing "
            "whole rows at random would meet such a guarantee. Pass a delta well below "
            f"{1 / len(job.rows):.2g}."
        )
    if any(isinstance(each, Standardized) for _, each in nnx.iter_modules(job.model)):
        checks.warn(
            "privacy does not cover standardized's statistics, which the model holds exactly. "
            "Unless they were taken from public rows, the model is not private. Take them from "
            "such rows, or scale the data by fixed numbers."
        )
    if job.question.categories:
        checks.warn(
            f"privacy does not cover the categories of {checks.listing(job.question.categories, 5)}"
            ", which the model and its file list in full, even those of a single row. Keep only "
            "values that are public."
        )
    # Opacus' accountant adds up over a loop of epochs, so a loop of `fit` looks as if it did.
    if "took_private_steps" in notes_on(model):
        checks.warn(
            "This model has been trained with privacy before, and history.privacy counts only "
            "this call's steps. On the same rows the calls' epsilons and deltas add up. For one "
            "tighter guarantee, make one call with all the epochs, and use on_epoch or checkpoint."
        )


@contextlib.contextmanager
def telling_the_cost(guarantee: Guarantee, steps_done: Callable[[], int]) -> Iterator[None]:
    """A run that ends in an error returns no history, but its model keeps what it has learnt."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        if steps_done() or isinstance(error, FloatingPointError):
            so_far = dataclasses.replace(guarantee, steps=steps_done())
            error.add_note(
                f"The finished epochs' {so_far.steps:,} private steps cost epsilon="
                f"{so_far.epsilon:.4g} at delta={guarantee.delta:g}. If the rows decided when the "
                f"run ended, count all {guarantee.steps:,}: epsilon={guarantee.epsilon:.4g}."
            )
        raise


def warn_of_lost_rows(losses: np.ndarray) -> None:
    if len(epochs := np.flatnonzero(~np.isfinite(losses))):
        checks.warn(
            f"Some row's loss or gradient was not finite, first in epoch {epochs[0]}. A private "
            "run goes on without such a gradient, and its train_loss is then not finite. To find "
            "the row, call grad_norms. If the weights have grown huge, lower the learning rate."
        )
