"""Split conformal prediction, for each level of each output of a quantile model."""

import dataclasses
import math
import numbers
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxgrad._base.types import Model, Subset
from jaxgrad._base.waiting import entry_point
from jaxgrad._door import Purpose, prepare
from jaxgrad._engine.forward import predictions_of
from jaxgrad._engine.inputs import Inputs, Targets, as_rows
from jaxgrad._engine.job import Job
from jaxgrad._engine.passes import Chunk, Pass, Results
from jaxgrad._losses.kinds import Masked, Quantiles
from jaxgrad._models.layers import default_float
from jaxgrad._models.questions import question_of, remember_question
from jaxgrad._scaling.calibration import Calibrated
from jaxgrad._scaling.model import output_units
from jaxgrad._torch.adoption import require_model
from jaxgrad._windows.windows import Windows

_ZEROS = 5
"""With this many targets at 0 and none below, 0 is taken for a bound, as in sales."""


@entry_point
def calibrated(
    model: Model,
    x: Inputs,
    y: Targets = None,
    *,
    quantiles: Quantiles | Sequence[float] | None = None,
    minimum: float | None = None,
    subset: Subset | None = None,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Calibrated:
    """Wraps a quantile model so that each level has its share of some held-out targets below it.

    This is split conformal prediction. Each level of each output, such as a step of a forecast,
    gets a shift of its own, which with `per_window=True` is in the window's units. The levels are
    then put in order. Coverage holds on average, for rows that are like the held-out ones. The
    wrapper shares the model, as `.model`, and is saved with its `.shifts`. The other options are
    those of `predict`.

    Args:
        model: One that was trained with `Quantiles`.
        x: Rows that it was not trained on, such as a later part of a `Windows`.
        y: Their targets. Those that are NaN do not count.
        quantiles: The `Quantiles` loss or its levels, if `fit` did not train the model.
        minimum: No prediction goes below it. By default it is 0 for a column in which five targets
            or more are 0 and none is negative. Pass `-np.inf` for none.

    Examples:
        >>> bands = jg.MLP(2, 2, rngs=nnx.Rngs(0))
        >>> history = jg.fit(bands, x[:256], y[:256], loss=jg.Quantiles([0.1, 0.9]), epochs=2)
        >>> low, high = jg.predict(jg.calibrated(bands, x[256:], y[256:]), x[256:]).T
        >>> round(float(np.mean((low <= y[256:]) & (y[256:] <= high))), 1)
        0.8
    """
    require_model(model)
    if isinstance(model, Calibrated):
        model = model.model
    if minimum is not None and not (isinstance(minimum, numbers.Real) and minimum < math.inf):
        raise ValueError(f"minimum must be a number, or -np.inf for none, but got {minimum!r}.")
    levels = question_of(model).levels if quantiles is None else quantiles
    if levels is None:
        raise ValueError(
            "calibrated takes a model of quantiles, but this one is not known to have any. Train "
            "it with loss=Quantiles([...]), or pass its levels as quantiles=."
        )
    loss = levels if isinstance(levels, Quantiles) else Quantiles(levels)
    purpose = Purpose("evaluate", is_whole=True)
    job = prepare(model, x, y, Masked(loss), subset=subset, mesh=mesh, purpose=purpose)
    if not job.packing.is_bare or job.prepare_size is not None:
        raise TypeError("calibrated takes a model with one output, and rows of one length.")

    errors, targets = _errors(job, len(loss.levels), chunk_size, progress)
    shifts = _shifts(errors, np.array(loss.levels))
    least = _minimum(x, targets) if minimum is None else np.full(targets.shape[1:], minimum)
    arrays = jax.device_put([each.astype(default_float()) for each in (shifts, least)])
    wrapper = Calibrated(job.model, *arrays)
    remember_question(wrapper, dataclasses.replace(question_of(model), levels=loss.levels))
    return wrapper


def _errors(
    job: Job, levels: int, chunk_size: int | None, progress: bool | None
) -> tuple[np.ndarray, np.ndarray]:
    """How far each target lies above each level's prediction, and the targets."""
    job = dataclasses.replace(job, network=job.network.in_raw_units())

    def errors(chunk: Chunk) -> Results:
        y, outputs = jnp.asarray(chunk.y), predictions_of(job, chunk)
        units = output_units(job.network.parts.evaluating(chunk.leaves), chunk.x, outputs)
        outputs, units = (each.reshape(*y.shape, levels) for each in (outputs, units))
        return Results(((y[..., None] - outputs) / units, y))

    rows = chunk_size or job.placement.limits.chunk_rows * job.placement.size
    key = "errors of quantiles", job.network.forward_key(job.rows.x_field, rows)
    found, targets = Pass(job, key, errors, chunk_size).run("calibrated", progress)
    if not np.isfinite(found[~np.isnan(targets)]).all():
        raise FloatingPointError("Some of the model's predictions for these rows are not finite.")
    return found, targets


def _shifts(errors: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Among n errors and a new one like them, the new one is equally likely to have any rank."""
    counts = np.sum(~np.isnan(errors), axis=0)
    places = np.round((counts + 1) * levels, 6)  # 10 * 0.7 is more than 7.
    # Outwards, so that a band covers at least its share.
    ranks = np.where(levels < 0.5, np.floor(places), np.ceil(places)).astype(int)
    if np.any((ranks < 1) | (ranks > counts)):
        needed = math.ceil(round(1 / min(levels[0], 1 - levels[-1]), 6)) - 1
        raise ValueError(
            f"To calibrate the levels {levels.tolist()}, each output needs {needed:,} known "
            f"targets or more, but one has {counts.min():,}. Hold out more rows."
        )
    return np.take_along_axis(np.sort(errors, axis=0), ranks[None] - 1, axis=0)[0]


def _minimum(x: Inputs, targets: np.ndarray) -> np.ndarray:
    """Windows show all their past, since a temperature may stay at 0 or above for one season."""
    slabs: Iterable[np.ndarray] = [targets.reshape(len(targets), -1)]
    if isinstance(x, Windows):
        stored = x._stored()
        past = x._with(stored.between(stored.layout.firsts, stored.own_rows[1]))
        slabs = as_rows(past).channels(targets=True)
    zeros, negatives = np.sum([[(slab == 0).sum(0), (slab < 0).sum(0)] for slab in slabs], axis=0)
    by_column = np.where((zeros >= _ZEROS) & (negatives == 0), 0, -np.inf)
    return np.resize(by_column, targets.shape[1:])
