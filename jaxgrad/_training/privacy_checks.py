"""Refuses the options, rows, models and optimizers that would void a private run's guarantee."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxgrad._base.types import Array, External, Leaves, ModelInput, Params
from jaxgrad._data.addresses import addresses
from jaxgrad._data.indices import spread_over
from jaxgrad._data.rows import Rows
from jaxgrad._data.torch_data import is_stream, is_torch
from jaxgrad._engine.jaxprs import depends_on_last
from jaxgrad._engine.job import Job
from jaxgrad._engine.probe import require_rows_apart_in_training
from jaxgrad._losses.kinds import MULTICLASS, Criterion
from jaxgrad._training.accounting import accounting
from jaxgrad._training.optimizer import Optimizer, Slope
from jaxgrad._training.privacy import Privacy
from jaxgrad._windows.rows import WindowRows
from jaxgrad._windows.windows import Windows


def check_options(privacy: object, *, shuffle: bool, sample_weight: object) -> None:
    if not isinstance(privacy, Privacy):
        raise TypeError(
            "privacy must be a Privacy, such as Privacy(clip=1.0, delta=1e-5, epsilon=3.0), but "
            f"got {privacy!r}."
        )
    if not shuffle:
        raise ValueError("privacy draws each batch at random, so it cannot take shuffle=False.")
    if sample_weight is not None:
        raise ValueError(
            "privacy cannot take sample_weight. The weights are scaled to mean 1, so each row "
            "would change all the others' gradients. Weigh rows inside the loss, by their targets."
        )
    accounting()  # Or a missing package would show only once the run is over.


def batch_size_of(loader: External) -> int:
    """All that a private run takes of a DataLoader's batches. It is then read as a Dataset."""
    batches = loader.batch_sampler
    if not is_stream(loader) and is_torch(batches, "BatchSampler"):
        sampler = batches.sampler
        is_shuffle = is_torch(sampler, "RandomSampler") and not sampler.replacement
        is_plain = is_shuffle or is_torch(sampler, "SequentialSampler")
        if is_plain and len(sampler) == len(loader.dataset):
            return batches.batch_size
    raise ValueError(
        "privacy gives each row the same chance to be in each batch, so it cannot follow a "
        "DataLoader's own sampler or stream. Pass a loader with only batch_size and shuffle, over "
        "a Dataset that can be indexed. For some of its rows, use a Subset."
    )


def check_rows(rows: Rows) -> None:
    """A row that is there twice could move a sum by twice the clip."""
    if rows.subset is not None and len(np.unique(rows.subset)) < len(rows):
        raise ValueError("privacy protects a row that is used once, but subset repeats some rows.")
    if isinstance(rows, WindowRows):
        if rows.windows.facts.has_copies:
            raise ValueError(
                "privacy protects a row that is used once, but concat has joined windows of the "
                "same data, which may overlap. Take them as one part of a split."
            )
        geometry = rows.windows.source.geometry
        steps = len({*geometry.input_offsets, *geometry.target_offsets})
        if sum(map(np.sum, rows.steps_read())) < len(rows) * steps:
            raise ValueError(
                "privacy protects one window, but these windows overlap, so a step of the series "
                f"is in several. Give Windows stride={geometry.span}, a window with its targets."
            )


def check_validation(rows: Rows, validation: Rows | None, option: str) -> None:
    """`option` makes the model depend on the validation rows, with no noise."""
    if validation is None:
        raise ValueError(
            f"With privacy, {option} cannot follow the training loss, which has no noise. Pass "
            "validation=, with rows that need no protection, or use a fixed schedule."
        )
    if isinstance(rows, WindowRows) and isinstance(validation, WindowRows):
        both = map(np.logical_and, rows.steps_read(), validation.steps_read())
        are_shared = rows.windows.has_series_of(validation.windows) and any(map(np.any, both))
    elif _are_copies(rows, validation):  # As a frame or a list is, each time that it is read.
        are_shared = bool(np.isin(validation.positions(), rows.positions()).any())
    else:
        are_shared = bool(np.isin(addresses(validation), addresses(rows)).any())
    if are_shared:
        raise ValueError(
            f"{option} follows the validation scores, which have no noise, but the validation "
            "reads rows that privacy protects. Validate on other rows, or leave it out."
        )


def _are_copies(rows: Rows, other: Rows) -> bool:
    """Whether the whole of their data is the same, by a sample. No Dataset's item is read."""
    sample = spread_over(rows.total, 64)
    return rows.total == other.total and all(
        not (a.is_lazy or b.is_lazy)
        and np.array_equal(a.take(sample), b.take(sample), equal_nan=True)
        for (a, _), (b, _) in zip(rows.tables, other.tables, strict=False)
    )


def check_job(job: Job) -> None:
    network, rows = job.network, job.rows
    if _wraps_windows(rows.tables[0].table.dataset):
        raise ValueError(
            "privacy must see that no windows overlap, which this Dataset or collate_fn hides. "
            "Pass the Windows itself, or several through Windows.concat."
        )
    if rows.tables[0].table.dataset is not None and len(np.unique(addresses(rows))) < len(rows):
        raise ValueError(
            "privacy protects a row that is used once, but the Dataset repeats some rows, as in "
            "oversampling. Pass each row once. To favour a class, weigh it in the loss."
        )
    if job.known_loss == "model":
        raise ValueError(
            'privacy clips a gradient for each row, but loss="model" is of a whole batch. Name '
            'the labels as y, and pass a loss such as "cross_entropy".'
        )
    if job.loss.mixes_rows:
        raise ValueError(
            "privacy clips each row's own gradient, but this loss mixes the rows of a batch. Write "
            "it as the mean over rows of a loss that reads one row."
        )
    if _divides_by_weights(job):
        raise ValueError(
            "privacy cannot take class weights with reduction='mean', which divides by the weights "
            "of the batch's labels and so mixes its rows. Pass reduction='none', for a plain mean."
        )

    paths, moved = network.architecture.paths, _moved_by_rows(job)
    if learning := [paths[i] for i in network.indices(nnx.BatchStat) if i in moved]:
        raise ValueError(
            f"privacy cannot train BatchNorm's statistics, such as {learning[0]!r}: they are taken "
            "from the rows with no noise. Hold them with frozen_stats=True, or use GroupNorm or "
            "LayerNorm. For an MLP, pass batch_norm=False."
        )
    if moved:
        raise ValueError(
            "privacy adds noise to gradients alone, but in training the model writes what it has "
            f"seen of the rows to {paths[moved[0]]!r}. Take that update out of its call."
        )
    require_rows_apart_in_training(job)


def check_optimizer(optimizer: Optimizer, params: Params) -> None:
    if optimizer.trace is None:  # It is one of the library's own.
        return

    def update(state: Leaves, params: Params, value: jax.Array) -> object:
        value_fn = lambda params: value * sum(jnp.sum(each) for each in params.values())
        return optimizer.update(Slope(params, [], value, value, value_fn), state, params, None)

    if any(depends_on_last(update, optimizer.start, params, np.float32(0))):
        raise ValueError(
            "privacy adds noise to the gradient alone, but this optimizer also reads the loss, as "
            "a line search, polyak_sgd and reduce_on_plateau do. Use one that needs only gradients."
        )


def _wraps_windows(dataset: External) -> bool:
    if dataset is None or isinstance(dataset, Windows):
        return dataset is not None
    inner = getattr(dataset, "dataset", None), *getattr(dataset, "datasets", ())
    return any(map(_wraps_windows, inner))


def _divides_by_weights(job: Job) -> bool:
    """In a row's own loss they would cancel."""
    loss, known, target = job.loss, job.known_loss, job.rows.y_field
    if isinstance(known, Criterion):
        is_mean = known.rule.kind in MULTICLASS and known.rule.reduction == "mean"
        return is_mean and known.weight is not None
    if loss.bind_sum is None or target is None or not loss.consts:
        return False
    counted = lambda outputs, y, consts: loss.sums(consts, outputs, y).counted
    return any(depends_on_last(counted, job.output.batch(1), target.batch(1), loss.consts))


def _moved_by_rows(job: Job) -> list[int]:
    """The leaves whose values after a forward pass in training mode depend on the batch."""
    network, state = job.network, job.network.running_state()
    if not state:
        return []

    def after(leaves: Leaves, x: ModelInput) -> list[Array]:
        leaves = network.trial_train(leaves, x)[1]
        return [leaves[i] for i in state]

    # A step sees one row. BatchNorm refuses that, so two come first.
    for rows in (2, 1):
        moves = depends_on_last(after, network.leaves, job.batch(rows))
        if any(moves):
            return list(itertools.compress(state, moves))
    return []
