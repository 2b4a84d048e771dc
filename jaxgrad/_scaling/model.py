"""A wrapper that lets a model take, and give, raw units."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxgrad._base import checks
from jaxgrad._base.types import ArrayData, Batch, External
from jaxgrad._data.tables import as_table
from jaxgrad._models import origins
from jaxgrad._models.direct_call import as_batch, by_name, call, read_whole
from jaxgrad._models.layers import Constant, Setting
from jaxgrad._models.traits import LOG_MEANS, SparseForm, Traits, label, traits_of, wrapped_by
from jaxgrad._scaling.plan import InputName, InputScaling, ScalingPlan

T = TypeVar("T")

SEVERAL_OUTPUTS = (
    "standardized scales one prediction to the targets' units, and cannot tell the units of a "
    "model's other outputs or of its own loss. Pass outputs=False to standardized."
)


class Standardized(origins.MayStandIn):
    """`model((x - x_mean) / x_scale) * y_scale + y_mean`, by channel.

    The channels of several inputs lie end to end in `x_mean` and `x_scale`. One that is skipped,
    or scaled for each window, has 0 and 1 there.
    """

    _floors: Setting | None = None
    """Those of its windows, as data, so that other floors compile nothing. An older pickle has them
    in its plan."""

    def __init__(
        self,
        model: External,
        columns: Sequence[str] | None,
        x_mean: jax.Array,
        x_scale: jax.Array,
        y_mean: jax.Array | None = None,
        y_scale: jax.Array | None = None,
        *,
        outputs_were_chosen: bool = False,
        plan: ScalingPlan | None = None,
    ) -> None:
        self.model = model
        self._outputs_were_chosen = outputs_were_chosen
        self._plan = plan or ScalingPlan()
        if (window := self._plan.window) is not None:
            # In float64, so that a recipe gets them back exactly. A tree stacks them like the rest.
            self._floors = Setting(np.tile(window.floors, (*x_mean.shape[:-1], 1)))
            self._plan = self._plan._replace(window=window._replace(floors=()))
        self.columns = None if columns is None else tuple(columns)
        self.x_mean, self.x_scale = Constant(x_mean), Constant(x_scale)
        self.y_mean = nnx.data(None if y_mean is None else Constant(y_mean))
        self.y_scale = nnx.data(None if y_scale is None else Constant(y_scale))

    def __call__(self, /, x: ArrayData | None = None, **inputs: ArrayData) -> jax.Array:
        raw, plan = self._batches(x, inputs), plan_of(self)
        y = call(self.model, as_given(plan.scale(raw, self.x_mean[...], self.x_scale[...])))
        if self._scales_outputs and not isinstance(y, jax.Array | np.ndarray):
            raise TypeError(SEVERAL_OUTPUTS)
        if plan.scales_outputs_by_window:
            return plan.unscale_by_window(as_given(raw), y)
        return self._unscale(y)

    @property
    def _scales_outputs(self) -> bool:
        return self.y_mean is not None or self._plan.scales_outputs_by_window

    def check_columns(self, columns: Sequence[str] | None) -> None:
        Traits(columns=self.columns, is_standardized=True).check_columns(columns)

    def _batches(
        self, x: ArrayData | None, keywords: dict[str, ArrayData]
    ) -> dict[InputName, jax.Array]:
        inputs = [input for input, _ in self._plan.spans(len(self.x_mean[...]))]
        if not self._plan.takes_keywords:
            if x is None or keywords or isinstance(x, Mapping):
                raise TypeError("The model was standardized on one array, so it takes no dict.")
            return {None: self._batch(inputs[0], x)}
        given, names = by_name(x, keywords), [input.name for input in inputs]
        if set(given) != set(names):
            raise TypeError(
                f"The model was standardized on the inputs {checks.listing(names)}, but got "
                f"{checks.listing(given)}."
            )
        return {input.name: self._batch(input, given[str(input.name)]) for input in inputs}

    def _batch(self, input: InputScaling, x: ArrayData) -> jax.Array:
        if input.channels or isinstance(x, jax.Array):
            return as_batch(self, x, input.name)
        table = as_table(input.name or "x", x)
        if not table.is_integer:
            return as_batch(self, x, input.name)
        return read_whole(table, jax.dtypes.canonicalize_dtype(table.values.dtype))

    def _scale_on_host(self, x: np.ndarray) -> np.ndarray:
        mean, scale = _beside(x, self.x_mean), _beside(x, self.x_scale)
        return plan_of(self).scale({None: x}, mean, scale)[None]

    def _unscale(self, y: Batch) -> Batch:
        if self.y_mean is None or self.y_scale is None:
            return y
        return self._plan.unscale(y, _beside(y, self.y_mean), _beside(y, self.y_scale))

    def _traits(self) -> Traits:
        inner, plan = traits_of(self.model), plan_of(self)
        traits = dataclasses.replace(
            inner,
            columns=self.columns or inner.columns,
            inputs=plan.declared(inner.inputs),
            is_standardized=True,
            outputs_were_chosen=self._outputs_were_chosen,
            wrapper_path=("model", *inner.wrapper_path),
            sparse=self._sparse(inner.sparse),
        )
        if plan.gives_logs:
            return dataclasses.replace(traits, last_op=LOG_MEANS)
        if plan.scales_outputs_by_window:
            return dataclasses.replace(
                traits, loss_units=plan.loss_units, target_scale=None, last_op=None
            )
        # A direct call asks for the columns, also under the user's jit, where no scale is known.
        if self.y_scale is None or isinstance(self.y_scale[...], jax.core.Tracer):
            return traits
        scale = float(np.asarray(self.y_scale[...]).max()) * (inner.target_scale or 1.0)
        return dataclasses.replace(traits, target_scale=scale, last_op=None)

    def _sparse(self, inner: SparseForm | None) -> SparseForm | None:
        """In a sparse form there is one input, and the outputs' scale does not depend on it."""
        if inner is None or self._plan.takes_keywords or self._plan.scales_outputs_by_window:
            return None
        return inner.wrapped(self._scale_on_host, self._unscale)

    def _wrapped(self) -> dict[str, nnx.Module]:
        return {"": self.model}

    def _summary(self) -> str:
        scaled = "inputs and outputs" if self._scales_outputs else "inputs"
        scaled += " per window" if self._plan.window else ""
        return f"{label(self.model)}, {scaled}{', as logs' if self._plan.gives_logs else ''}"


def plan_of(model: Standardized) -> ScalingPlan:
    """A function, because every public name of a model is promised to users."""
    plan = model._plan
    if plan.window is None or model._floors is None:
        return plan
    floors: External = model._floors[...]
    if not isinstance(floors, jax.core.Tracer):
        floors = tuple(np.asarray(floors).reshape(-1, floors.shape[-1])[0].tolist())
    return plan._replace(window=plan.window._replace(floors=floors))


def output_scalers(model: nnx.Module) -> Iterator[Standardized]:
    """The outermost wrappers that scale its outputs: one, or one in each member of an ensemble."""
    if isinstance(model, Standardized) and model._scales_outputs:
        yield model
    else:
        for inner in wrapped_by(model).values():
            yield from output_scalers(inner)


def output_units(model: nnx.Module, x: External, y: jax.Array) -> jax.Array:
    """For each entry of the model's outputs `y`, its window's deviation, or 1 if it has none."""
    if traits_of(model).loss_units is None:
        return jnp.ones_like(y)
    scaler = next(output_scalers(model))
    return plan_of(scaler).deviations(as_given(scaler._batches(x, {})), y)


@contextlib.contextmanager
def giving_logs(model: nnx.Module, gives_logs: bool) -> Iterator[None]:
    """Says what the model's scaled outputs are from now on, unless the block raises."""
    before = [(each, each._plan) for each in output_scalers(model)]
    changed = [(each, plan) for each, plan in before if plan.gives_logs != gives_logs]
    for each, plan in changed:
        each._plan = plan._replace(gives_logs=gives_logs)
    try:
        yield
    except BaseException:
        for each, plan in changed:
            each._plan = plan
        raise


def as_given(batches: Mapping[InputName, T]) -> T | dict[str, T]:
    """The only input by itself, or several as a dict."""
    return batches[None] if None in batches else {str(k): v for k, v in batches.items()}


def input_of(x: T | dict[str, T], name: InputName) -> T:
    """One input of what `as_given` returns."""
    return x[str(name)] if isinstance(x, dict) else x


def _beside(batch: Batch, statistic: Constant) -> Batch:
    """The statistic in the batch's own library, so that a batch on the host stays there."""
    return np.asarray(statistic[...]) if isinstance(batch, np.ndarray) else statistic[...]


def keywords_of(model: Standardized) -> list[str] | None:
    """None if it takes one array."""
    plan = model._plan
    return [str(each.name) for each in plan.inputs] if plan.takes_keywords else None
