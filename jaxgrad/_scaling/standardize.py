"""Measures the training rows, and wraps a model so that it takes and gives raw units."""

import functools
from collections.abc import Iterator, Sequence
from typing import Literal

import jax
import numpy as np
from flax import nnx
from jax.extend import core

from jaxgrad._base import checks
from jaxgrad._base.types import Model, Subset
from jaxgrad._base.waiting import entry_point
from jaxgrad._data.rows import Rows, by_channel
from jaxgrad._engine.forms import Forms, find_forms
from jaxgrad._engine.inputs import Inputs, Targets, as_rows
from jaxgrad._engine.jaxprs import IntegerUse, integer_use, shape_of
from jaxgrad._engine.network import Network
from jaxgrad._models.grid import takes_unit_box
from jaxgrad._models.mlp import MLP
from jaxgrad._models.outputs import usual
from jaxgrad._models.questions import question_of
from jaxgrad._models.seen_columns import (
    columns_of,
    remember_columns,
    remember_target,
    warn_if_reordered,
)
from jaxgrad._models.traits import traits_of
from jaxgrad._scaling.measuring import Axis, Planner, ScaledInput, Skip
from jaxgrad._scaling.model import Standardized, input_of, plan_of
from jaxgrad._scaling.plan import LAST, InputName
from jaxgrad._torch.adoption import adopted, require_model
from jaxgrad._torch.signatures import signature_of
from jaxgrad._windows.rows import WindowRows

_SAMPLE_ROWS = 16
_LARGE = 100
"""Integers beyond this would slow training down, if they are quantities."""
_HIDDEN = 0.02
"""A channel whose scaled deviation is smaller than this has not been standardized."""


@entry_point
def standardized(
    model: Model,
    x: Inputs,
    y: Targets = None,
    *,
    outputs: bool | Literal["log"] | None = None,
    subset: Subset | None = None,
    per_window: bool = False,
    skip: Skip | None = None,
    axis: Axis | None = None,
) -> Standardized:
    """Wraps a model so that it takes raw inputs, and predicts in raw units.

    Each channel (a position along `axis`) is centred and scaled by its mean and standard deviation,
    computed in float64 on the given rows alone. A constant channel gets scale 1. The statistics
    are saved with the model and never trained. The wrapper shares the model, as `.model`, and
    leaves its parameter paths as they were. It keeps a DataFrame's column names, as `.columns`,
    and refuses other ones or another order.

    For a `GridMLP`, the points' bounding box is mapped to [0, 1] instead. A later point outside
    that box gets the value of the nearest one inside.

    Args:
        model: The model to wrap. The wrapper follows a PyTorch module's weights, and `fit`
            writes them back.
        x: The training inputs, a `Dataset` or a `Windows`. A part of a split counts its own rows
            only. In a dict, booleans and integers pass unchanged, as masks and ids must, except
            for integers that the model takes only as floats, as an `MLP` does.
        y: The training targets.
        outputs: Whether to scale predictions to the targets. By default, where targets are floats,
            and with `per_window` also where they are among the inputs. A prediction may have one
            more axis than a target, at the end, as for `Quantiles`. With "log" it is the log of
            the target's mean, as a loss for counts takes it. `fit` sets that for "poisson".
            An inner output z then gives `log(m) + z * log(1 + s / m)`, for the mean m, at least
            0.01, and the deviation s of the targets, or with `per_window` of the window.
        subset: The rows to take statistics from.
        per_window: For a `Windows`, scale each window's past by its own mean and deviation, and
            the outputs by those of the target's column. Losses are then in the window's units.
        skip: What reaches the model unscaled, as an embedding's codes must: names of columns or
            of inputs, "input.column", or positions along the axis.
        axis: The axis of `x` that holds the channels, where 0 counts the rows. It is the last by
            default, and 1 for PyTorch's convolutions. Targets with as many axes as `x` follow it.
            A dict gives it for some of the inputs, by name.

    Examples:
        >>> raw = 1000 * x + 5000
        >>> model = jg.standardized(jg.MLP(2, 1, rngs=nnx.Rngs(0)), raw, y)
        >>> jg.predict(model, raw).shape
        (512, 1)
    """
    require_model(model)
    if gives_logs := isinstance(outputs, str):
        checks.choice("As text, outputs", outputs, ["log"])
    outputs = None if outputs is None else bool(outputs)
    if isinstance(model, Standardized):
        raise ValueError("The model is already standardized. For new statistics, pass model.model.")
    rows = as_rows(x, y, subset, signature=signature_of(model))
    if (trained_on := question_of(model)).categories:  # A new model has no codes to forget.
        rows = rows.for_model(trained_on)
    if rows.lengths is not None:
        raise TypeError(
            "standardized takes no Padded, since it would measure and shift the padding too. Scale "
            "the rows before you wrap them."
        )
    if rows.roles and rows.roles.may_hold_target and rows.y_shape is None and outputs is not False:
        raise TypeError(f"{rows.roles.doubt} To scale only the inputs, pass outputs=False.")
    planner = Planner(rows, outputs=outputs, per_window=per_window, skip=skip, axis=axis)
    inner = _inner(model, planner)
    traits = traits_of(inner)
    traits.check_columns(rows.columns)
    warn_if_reordered(model, columns_of(rows))
    if traits.loss_units is not None:
        raise ValueError("The model is already scaled for each window, so it needs no wrapper.")

    plan = planner.plan(traits.inputs)._replace(gives_logs=gives_logs)
    statistics = planner.input_statistics(plan), planner.output_statistics()
    planner.warn_if_rounded(plan, statistics[1][0] if statistics[1] else None)
    of_x, of_y = jax.device_put(statistics)
    # The model with its outputs as they are, to trace.
    bare = Standardized(inner, rows.columns, *of_x, plan=plan._replace(window=None))
    # With skip=[] the caller says that there are no codes.
    if skip is None or any(planner.skipped.values()):
        unnamed = [each for each in planner.given if not planner.skipped[each.name]]
        _warn_of_misread_integers(bare, rows, unnamed)
    if axis is None and not isinstance(rows, WindowRows):
        _warn_of_channels_first(bare, rows, planner)
    # The targets' shape is kept only where it is needed, since format 1 cannot hold it.
    has_channels = bool(of_y) and len(of_y[0]) > 1 and plan.target_axis == LAST
    if plan.scales_outputs_by_window or (has_channels and _has_extra_axis(bare, rows)):
        plan = plan._replace(target_shape=rows.y_shape)

    wrapper = Standardized(
        inner, rows.columns, *of_x, *of_y, outputs_were_chosen=outputs is not None, plan=plan
    )
    remember_columns(wrapper, columns_of(rows), inside_too=False)
    if rows.target_name is not None:
        remember_target(wrapper, rows)
    return wrapper


def _inner(model: Model, planner: Planner) -> nnx.Module:
    """A PyTorch module is read on rows as it will get them, so it may refuse scaled ids."""
    plan = planner.plan(None)
    scaled = {input.name for input, _ in plan.spans(1) if input.channels}
    whole = [each.label for each in planner.given if each.field.is_integer and each.name in scaled]
    try:
        return adopted(model, planner.example, training=False)
    except ValueError as error:
        if whole:
            error.add_note(
                f"standardized scales {checks.listing(whole)} to floats. Name any ids in skip."
            )
        raise


# What is learnt by tracing a model: its output's shape, its channels, and how it uses integers.


def _has_extra_axis(model: Standardized, rows: Rows) -> bool:
    """Whether an output is a target with one more axis at its end."""
    forms = _forms(model, rows)
    if forms is None or rows.y_shape is None:
        return False
    output = usual(forms.returned)
    return bool(output and checks.squeezed(output.shape)[:-1] == checks.squeezed(rows.y_shape))


def _warn_of_channels_first(model: Standardized, rows: Rows, planner: Planner) -> None:
    """Finds an input whose last axis is time or space, by the model or else by the data."""
    # It takes a trace, which one input may need and the next can share.
    convolved_channels = functools.cache(lambda: _convolved_channels(model, rows))
    for given, (input, _) in zip(planner.given, plan_of(model).spans(1), strict=True):
        shape = given.field.shape
        if len(shape) < 2 or shape[-1] == 1 or input.channels == 0:
            continue
        channels = convolved_channels()
        if channels == shape[-1]:
            continue
        if channels in shape:
            axis, sign = shape.index(channels) + 1, "the model convolves it with its channels along"
        elif shape[0] < shape[-1] and _has_units_first(planner.sample(given)):
            axis, sign = 1, "its values differ far more in size along"
        else:
            continue
        cure = axis if given.name is None else {given.name: axis}
        checks.warn(
            f"standardized scales {given.label!r}, with rows of shape {shape}, for each position "
            f"along its last axis, but {sign} axis {axis}. Pass axis={cure}, or axis=-1 if you "
            "mean the last."
        )


def _convolved_channels(model: Standardized, rows: Rows) -> int | None:
    """Those that the model's first layer takes, if it is a convolution."""
    forms = None if type(model.model) is MLP else _forms(model, rows)
    if forms is None:
        return None
    for eqn in _equations(Network(model).trace_forward(forms.x, 2)[0].jaxpr):
        if eqn.primitive.name == "dot_general":
            break
        if eqn.primitive.name == "conv_general_dilated":
            return shape_of(eqn.invars[0])[eqn.params["dimension_numbers"].lhs_spec[1]]
    return None


def _equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from _equations(inner)


def _has_units_first(sample: np.ndarray) -> bool:
    """Whether positions along the last axis are alike, and their scale hides a first channel."""
    overall = by_channel(sample).std(axis=0)
    first = by_channel(np.moveaxis(sample, 1, LAST)).std(axis=0)
    is_hidden = (first > 0) & (first < _HIDDEN * overall.min())
    return len(sample) >= _SAMPLE_ROWS and overall.max() < 2 * overall.min() and is_hidden.any()


def _warn_of_misread_integers(
    model: Standardized, rows: Rows, inputs: Sequence[ScaledInput]
) -> None:
    """Finds ids that are scaled, and quantities that are left alone, among `inputs`."""
    if type(model.model) is MLP or takes_unit_box(traits_of(model.model).inputs):
        return  # These take every input as a quantity.
    sample = rows.example(_SAMPLE_ROWS)
    unchanged = {each.name for each in plan_of(model).inputs if each.channels == 0}
    for given in inputs:
        values = np.moveaxis(input_of(sample, given.name), given.axis, LAST)
        values = values.reshape(-1, len(given.columns)).astype(np.float64)
        whole = np.flatnonzero((values % 1 == 0).all(axis=0))
        if given.name in unchanged:
            largest = np.abs(values).max(initial=0)
            if largest > _LARGE and _use(model, rows, given.name).reaches_output:
                checks.warn(
                    f"The model computes with {given.label!r}, which reaches {largest:,.0f}, "
                    "but standardized leaves integers in a dict as they are. To scale them, pass "
                    f"them as floats. Otherwise pass skip={given.label!r}."
                )
        elif len(whole) and _use(model, rows, given.name).casts:
            names = checks.listing((f"{given.label}.{given.columns[i]}" for i in whole), 5)
            checks.warn(
                f"The model makes integers of values in {given.label!r}, as an embedding does, but "
                f"standardized scales its whole numbers in {names}, which merges their codes. Name "
                "the codes in skip, or pass skip=[] if there are none."
            )


def _forms(model: Standardized, rows: Rows) -> Forms | None:
    try:
        return find_forms(model, Network(model), rows)
    except Exception:  # The first call that runs the model reports it, whatever it is.
        return None


def _use(model: Standardized, rows: Rows, name: InputName) -> IntegerUse:
    forms = _forms(model, rows)
    if forms is None:
        return IntegerUse(set(), False)
    network, batch = Network(model), forms.x.batch(2)
    if not isinstance(batch, dict):
        return integer_use(network.trace_forward(forms.x, 2)[0])
    # `integer_use` follows the last argument.
    trace = jax.make_jaxpr(lambda leaves, x, last: network.apply(leaves, x | {name: last}))
    return integer_use(trace(network.leaves, batch, batch[str(name)]))
