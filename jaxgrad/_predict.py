"""Predictions and losses for every row."""

from collections.abc import Iterator

import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxgrad._aten.model import Graph
from jaxgrad._aten.ops.dtypes import default_int, missing
from jaxgrad._base import checks
from jaxgrad._base.machine import require_room
from jaxgrad._base.progress import Bar
from jaxgrad._base.types import Model, PyTree, Subset
from jaxgrad._base.waiting import entry_point
from jaxgrad._data.fields import any_in_row
from jaxgrad._door import Purpose, prepare
from jaxgrad._engine.forward import loss_pass, padded_predictions, prediction_pass
from jaxgrad._engine.inputs import Inputs, Targets, as_rows
from jaxgrad._engine.job import Job
from jaxgrad._engine.packing import Packing
from jaxgrad._engine.passes import IN_PARTS
from jaxgrad._engine.placement import place
from jaxgrad._engine.probe import warn_if_chunks_matter
from jaxgrad._engine.samples import sample_pass
from jaxgrad._losses.kinds import Loss
from jaxgrad._models.ensemble import members_of, require_one_shape
from jaxgrad._models.outputs import Returned
from jaxgrad._models.questions import question_of
from jaxgrad._models.seen_columns import columns_of, warn_if_reordered
from jaxgrad._scaling.calibration import Calibrated
from jaxgrad._torch.adoption import adopted
from jaxgrad._torch.signatures import signature_of
from jaxgrad._tree import routing
from jaxgrad._windows.forecasts import note_logs
from jaxgrad._windows.windows import Windows

_MOST_MEMBERS_IN_A_PROGRAM = 16
"""Compiling takes longer with each member. More take turns in the program of one."""


@entry_point
def predict(
    model: Model,
    x: Inputs,
    *,
    each: bool = False,
    samples: int | None = None,
    seed: int = 0,
    subset: Subset | None = None,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> PyTree:
    """`model(x)` in evaluation mode, a chunk at a time. The model is not changed.

    The result is a NumPy array: the model's output, its `logits`, or the only tensor in it. Several
    without `logits` come back in the model's own tuple, dict or record.

    Args:
        model: Any Flax or PyTorch module that maps a batch to a batch.
        x: The inputs, a dict of several that the model takes by keyword, a `Windows`, a
            map-style `Dataset` or a `DataLoader`. What the model does not take is left out.
        each: For an `Ensemble`, whether to give every member's output: (n, members, ...).
        samples: Run the model this many times on each row, with dropout and its other draws on:
            (n, samples, ...). BatchNorm still uses its running statistics.
        seed: With the row's position, it decides those draws.
        subset: The rows to take, as indices or a boolean mask. Results follow its order.
        chunk_size: The rows that the model sees at once. By default, chosen from its memory use.
        mesh: The devices to shard the rows over.
        progress: Whether to show a bar. By default, for long work in a terminal or notebook.

    Examples:
        >>> jg.predict(model, x, subset=[3, 0]).shape
        (2, 1)
    """
    if samples is not None:
        count, seed = checks.integer("samples", samples), checks.integer("seed", seed, minimum=0)
        if each:
            raise ValueError("Pass each or samples. For both, sample each of ensemble.members.")
        job = prepare(model, x, subset=subset, mesh=mesh, purpose=Purpose("sample", is_whole=True))
        sampled = sample_pass(job, count, seed, chunk_size).run("predict", progress)
        _warn_of_faults(job, sampled)
        return job.packing.on_host(sampled)

    members, purpose = members_of(model), Purpose("evaluate", is_whole=True)
    # Quantiles are put in order and bounded after their mean is taken, and not before.
    is_joint = len(members or ()) <= _MOST_MEMBERS_IN_A_PROGRAM or isinstance(model, Calibrated)
    if not each and is_joint:
        job = prepare(model, x, subset=subset, mesh=mesh, purpose=purpose)
        predictions = _predictions(job, chunk_size, progress)
        if isinstance(x, Windows) and question_of(model).gives_logs:
            note_logs(x._labels, predictions)
        return job.packing.on_host(predictions)

    # Each member is a job of its own, and members of one architecture share a program.
    processes = place(mesh).processes
    with processes.agreement() as agreement:
        if members is None:
            raise TypeError(
                f"each=True takes an Ensemble, but the model is a {type(model).__name__}."
            )
        rows = as_rows(x, None, subset, signature=signature_of(model))
        warn_if_reordered(model, columns_of(rows))
        members = members_of(adopted(model, rows.example, training=False)) or []
        agreement.view = f"{len(members)} members, each={each}"
    with Bar(processes.is_leader and progress, "predict", len(members), "members") as bar:
        packings = []

        def outputs() -> Iterator[np.ndarray]:
            for member in members:
                job = prepare(member, rows, mesh=mesh, purpose=purpose)
                packings.append(job.packing)
                _require_same_outputs(packings[0], job.packing, len(packings) - 1)
                yield _predictions(job, chunk_size, False)
                bar.advance(1)

        joined = _side_by_side(outputs(), len(members)) if each else _mean(outputs(), len(members))
        return packings[0].on_host(joined, is_mean=not each)


def _predictions(job: Job, chunk_size: int | None, progress: bool | None) -> np.ndarray:
    warn_if_chunks_matter(job, chunk_size)
    if routing.applies_to(job):
        predictions = routing.predict(job, chunk_size, progress)
    elif job.prepare_size is not None:
        predictions = padded_predictions(job, chunk_size, progress)
    else:
        predictions = prediction_pass(job, chunk_size).run("predict", progress)
    _warn_of_faults(job, predictions)
    return predictions


def _warn_of_faults(job: Job, predictions: np.ndarray) -> None:
    """A program cannot raise, so a graph gives `missing` for a row whose integers went wrong."""

    def is_missing(values: np.ndarray) -> np.ndarray:
        is_int = values.dtype == default_int()
        return values == missing(values.dtype) if is_int else np.isnan(values)

    with np.errstate(invalid="ignore"):
        least = predictions.min(initial=0)  # NaN wins, and no mask as large as the result is made.
    if is_missing(least) and any(type(each) is Graph for _, each in nnx.iter_modules(job.model)):
        rows = job.rows.positions()[any_in_row(is_missing(predictions))]
        checks.warn(
            f"The prediction is {least} for {len(rows):,} of the rows, first for row {rows[0]}. If "
            "PyTorch gives a number there, the module's integers overflow JAX's 32 bits, as a hash "
            "may: turn on jax_enable_x64. Otherwise look for an index out of range, a division by "
            "0, or NaN in the weights."
        )


def _require_same_outputs(first: Packing, other: Packing, index: int) -> None:
    """Joined, two unlike sets of outputs might have one shape."""
    if (first.form or other.form) and first != other:
        ours, theirs = (Returned(None, each.outputs).listing() for each in (first, other))
        raise ValueError(f"Member 0 of the Ensemble gives {ours}, but member {index} {theirs}.")


def _side_by_side(outputs: Iterator[np.ndarray], count: int) -> np.ndarray:
    first = next(outputs)
    require_room(count * first.nbytes, f"The outputs of {count:,} members", IN_PARTS)
    every = [first, *outputs]
    require_one_shape([output.shape[1:] for output in every])
    return np.stack(every, axis=1)


def _mean(outputs: Iterator[np.ndarray], count: int) -> np.ndarray:
    first = next(outputs)
    total = first.astype(np.float64)  # A float32 sum of many members would lose digits.
    shapes = [first.shape[1:]]
    for output in outputs:
        shapes.append(output.shape[1:])
        require_one_shape(shapes)
        total += output
    return (total / count).astype(np.result_type(first.dtype, np.float32))


@entry_point
def losses(
    model: Model,
    x: Inputs,
    y: Targets = None,
    *,
    loss: Loss = "mse",
    subset: Subset | None = None,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> np.ndarray:
    """Each row's loss, in evaluation mode. The other options are those of `predict`.

    Args:
        y: The targets, or the key, position or column at which `x` holds them. Items such as
            `(x, y)` need none.
        loss: "mse", "mae", "huber", "poisson", "cross_entropy", "binary_cross_entropy",
            `Quantiles`, any function or module `loss(output, target)` in torch, which gets a batch
            of one, a JAX function `f(prediction, target)` of one example, or an `Objective`, which
            sees the model. A function's result is averaged. "model" is the loss that the model
            itself returns.

    Raises:
        FloatingPointError: If a row's loss is not finite.

    Examples:
        >>> jg.losses(model, x, y, loss="mae").shape
        (512,)
    """
    job = prepare(model, x, y, loss, subset=subset, mesh=mesh, purpose=Purpose("evaluate"))
    warn_if_chunks_matter(job, chunk_size)
    job.warn_if_loss_underflows()
    if routing.applies_to(job):
        return routing.losses(job, chunk_size, progress)
    return loss_pass(job, chunk_size).run("losses", progress, finite="The loss")
