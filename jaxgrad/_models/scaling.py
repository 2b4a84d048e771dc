"""A wrapper that lets a model take, and give, raw units."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxgrad._data import checks
from jaxgrad._data.inputs import Inputs, as_rows
from jaxgrad._models.direct_call import as_batch
from jaxgrad._models.layers import Constant, default_float
from jaxgrad._models.seen_columns import columns_of, remember_columns
from jaxgrad._models.structure import require_module
from jaxgrad._models.traits import Described, Traits, label, traits_of
from jaxgrad._surroundings import entry_point
from jaxgrad._types import ArrayData, Batch, Subset


class Standardized(Described):
    """`model((x - x_mean) / x_scale) * y_scale + y_mean`, by channel."""

    def __init__(
        self,
        model: Any,
        columns: Sequence[str] | None,
        x_mean: jax.Array,
        x_scale: jax.Array,
        y_mean: jax.Array | None = None,
        y_scale: jax.Array | None = None,
        *,
        outputs_were_chosen: bool = False,
    ) -> None:
        self.model = model
        self._outputs_were_chosen = outputs_were_chosen
        self.columns = None if columns is None else tuple(columns)
        self.x_mean, self.x_scale = Constant(x_mean), Constant(x_scale)
        self.y_mean = nnx.data(None if y_mean is None else Constant(y_mean))
        self.y_scale = nnx.data(None if y_scale is None else Constant(y_scale))

    def __call__(self, x: ArrayData) -> jax.Array:
        batch = as_batch(self, x)
        return self._unscale(self.model(self._scale(batch)))

    def check_columns(self, columns: Sequence[str] | None) -> None:
        Traits(columns=self.columns, is_standardized=True).check_columns(columns)

    def _scale(self, x: Batch) -> Batch:
        mean, scale = _beside(x, self.x_mean), _beside(x, self.x_scale)
        return ((_by_channel("input", x, len(mean)) - mean) / scale).reshape(x.shape)

    def _unscale(self, y: Batch) -> Batch:
        if self.y_mean is None or self.y_scale is None:
            return y
        mean, scale = _beside(y, self.y_mean), _beside(y, self.y_scale)
        return (_by_channel("output", y, len(mean)) * scale + mean).reshape(y.shape)

    def _traits(self) -> Traits:
        inner = traits_of(self.model)
        traits = dataclasses.replace(
            inner,
            columns=self.columns or inner.columns,
            inputs=None,
            is_standardized=True,
            outputs_were_chosen=self._outputs_were_chosen,
            wrapper_path=("model", *inner.wrapper_path),
            sparse=inner.sparse and inner.sparse.wrapped(self._scale, self._unscale),
        )
        # A direct call asks for the columns, also under the user's jit, where no scale is known.
        if self.y_scale is None or isinstance(self.y_scale[...], jax.core.Tracer):
            return traits
        scale = float(np.asarray(self.y_scale[...]).max()) * (inner.target_scale or 1.0)
        return dataclasses.replace(traits, target_scale=scale, last_op=None)

    def _wrapped(self) -> dict[str, nnx.Module]:
        return {"": self.model}

    def _summary(self) -> str:
        return f"{label(self.model)}, inputs{'' if self.y_mean is None else ' and outputs'}"


@entry_point
def standardized(
    model: nnx.Module,
    x: Inputs,
    y: ArrayData | None = None,
    *,
    outputs: bool | None = None,
    subset: Subset | None = None,
) -> Standardized:
    """Wraps a model so that it takes raw inputs, and predicts in raw units.

    Each channel (the last axis) is centred and scaled by its mean and standard deviation,
    computed in float64 on the given rows alone. A constant channel gets scale 1. The statistics
    are saved with the model and never trained. The wrapper shares the model, as `.model`, and
    leaves its parameter paths as they were. It keeps a DataFrame's column names, as `.columns`,
    and refuses other ones or another order.

    Args:
        model: The model to wrap.
        x: The training inputs, or a `Windows`. A part of a split counts its own rows only.
        y: The training targets.
        outputs: Whether to scale predictions to the targets. By default, where targets are floats.
        subset: The rows to take statistics from.

    Example:
        >>> raw = 1000 * x + 5000
        >>> model = jg.standardized(jg.MLP(2, 1, rngs=nnx.Rngs(0)), raw, y)
        >>> jg.predict(model, raw).shape
        (512, 1)
    """
    require_module(model)
    if isinstance(model, Standardized):
        raise ValueError("The model is already standardized. For new statistics, pass model.model.")
    rows = as_rows(x, y, subset)
    traits_of(model).check_columns(rows.columns)
    outputs_were_chosen = outputs is not None
    if outputs is None:
        outputs = rows.y_shape is not None and not rows.y_is_integer
    if outputs and rows.y_shape is None:
        raise ValueError("outputs=True needs y, to take the outputs' statistics from.")
    statistics = [*moments(rows.channels(targets=False))]
    if outputs:
        statistics += moments(rows.channels(targets=True))
    arrays = [jax.device_put(values.astype(default_float())) for values in statistics]
    wrapper = Standardized(model, rows.columns, *arrays, outputs_were_chosen=outputs_were_chosen)
    remember_columns(wrapper, columns_of(rows))
    return wrapper


def moments(slabs: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Each channel's mean and scale, passing over NaN. Slabs merge by Chan's update."""
    count = mean = squares = np.zeros(())
    for slab in slabs:
        slab = slab.astype(np.float64)
        seen = np.sum(~np.isnan(slab), axis=0)
        centre = np.nansum(slab, axis=0) / np.maximum(seen, 1)
        share, shift = seen / np.maximum(count + seen, 1), centre - mean
        squares = squares + np.nansum(np.square(slab - centre), axis=0) + shift**2 * count * share
        count, mean = count + seen, mean + shift * share
    if not count.all():
        raise ValueError("There are no rows to take statistics from.")
    scale = np.sqrt(squares / count)
    # Summing a constant leaves a spread of rounding error, not of zero.
    return mean, np.where(scale > 1e-10 * np.abs(mean), scale, 1.0)


def _beside(batch: Batch, statistic: Constant) -> Batch:
    """The statistic in the batch's own library, so that a batch on the host stays there."""
    return np.asarray(statistic[...]) if isinstance(batch, np.ndarray) else statistic[...]


def _by_channel(what: str, batch: Batch, channels: int) -> Batch:
    if channels > 1 and checks.squeezed(batch.shape[1:])[-1:] != (channels,):
        hint = " For a classifier, pass outputs=False to standardized." if what == "output" else ""
        raise ValueError(
            f"The model was standardized on {channels} {what} channels, but each {what} has "
            f"shape {batch.shape[1:]}.{hint}"
        )
    return batch.reshape(len(batch), math.prod(batch.shape[1:]) // channels, channels)
