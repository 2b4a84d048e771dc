"""Measures the training rows, and wraps a model so that it takes and gives raw units."""

import jax
from flax import nnx

from jaxgrad._base import checks
from jaxgrad._base.entry import entry_point
from jaxgrad._data.inputs import Inputs, as_rows
from jaxgrad._engine.scaling_checks import has_extra_axis, warn_of_misread_integers
from jaxgrad._models.channels import Skip
from jaxgrad._models.scaling import Standardized
from jaxgrad._models.scaling_planner import Planner
from jaxgrad._models.seen_columns import columns_of, remember_columns
from jaxgrad._models.traits import traits_of
from jaxgrad._torch.adoption import adopted, require_model
from jaxgrad._types import ArrayData, Model, Subset


@entry_point
def standardized(
    model: Model,
    x: Inputs,
    y: ArrayData | None = None,
    *,
    outputs: bool | None = None,
    subset: Subset | None = None,
    per_window: bool = False,
    skip: Skip | None = None,
) -> Standardized:
    """Wraps a model so that it takes raw inputs, and predicts in raw units.

    Each channel (the last axis) is centred and scaled by its mean and standard deviation,
    computed in float64 on the given rows alone. A constant channel gets scale 1. The statistics
    are saved with the model and never trained. The wrapper shares the model, as `.model`, and
    leaves its parameter paths as they were. It keeps a DataFrame's column names, as `.columns`,
    and refuses other ones or another order.

    Args:
        model: The model to wrap. The wrapper follows a PyTorch module's weights, and `fit`
            writes them back.
        x: The training inputs, a `Dataset` or a `Windows`. A part of a split counts its own rows
            only. In a dict, booleans and integers pass unchanged, as masks and ids must, except
            for integers that the model takes only as floats, as an `MLP` does.
        y: The training targets.
        outputs: Whether to scale predictions to the targets. By default, where targets are floats,
            and with `per_window` also where they are among the inputs. A prediction may have one
            more axis than a target, at the end, as for `Quantiles`.
        subset: The rows to take statistics from.
        per_window: For a `Windows`, scale each window's past by its own mean and deviation, and
            the outputs by those of the target's column. Losses are then in the window's units.
        skip: What reaches the model unscaled, as an embedding's codes must: names of columns or
            of inputs, "input.column", or positions along the last axis.

    Example:
        >>> raw = 1000 * x + 5000
        >>> model = jg.standardized(jg.MLP(2, 1, rngs=nnx.Rngs(0)), raw, y)
        >>> jg.predict(model, raw).shape
        (512, 1)
    """
    require_model(model)
    if isinstance(model, Standardized):
        raise ValueError("The model is already standardized. For new statistics, pass model.model.")
    rows = as_rows(x, y, subset)
    planner = Planner(rows, outputs=outputs, per_window=per_window, skip=skip)
    inner = _inner(model, planner)
    traits = traits_of(inner)
    traits.check_columns(rows.columns)
    if traits.loss_units is not None:
        raise ValueError("The model is already scaled for each window, so it needs no wrapper.")

    plan = planner.plan(traits.inputs)
    of_x, of_y = jax.device_put((planner.input_statistics(plan), planner.output_statistics()))
    # The model with its outputs as they are, to trace.
    bare = Standardized(inner, rows.columns, *of_x, plan=plan._replace(window=None))
    if skip is None or any(planner.skipped.values()):
        unnamed = [each for each in planner.given if not planner.skipped[each.name]]
        warn_of_misread_integers(bare, rows, unnamed)
    has_channels = bool(of_y) and len(of_y[0]) > 1
    if plan.scales_outputs_by_window or (has_channels and has_extra_axis(bare, rows)):
        plan = plan._replace(target_shape=rows.y_shape)

    wrapper = Standardized(
        inner, rows.columns, *of_x, *of_y, outputs_were_chosen=outputs is not None, plan=plan
    )
    remember_columns(wrapper, columns_of(rows))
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
