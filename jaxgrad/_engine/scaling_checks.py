"""What `standardized` learns by tracing a model: how it uses integers, and its output's shape."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxgrad._base import checks
from jaxgrad._data.fields import InputForm
from jaxgrad._data.rows import Rows
from jaxgrad._engine.dataflow import IntegerUse, integer_use
from jaxgrad._engine.forms import Forms, find_forms
from jaxgrad._engine.network import Network
from jaxgrad._models.channels import ScaledInput
from jaxgrad._models.mlp import MLP
from jaxgrad._models.scaling import Standardized, plan_of
from jaxgrad._models.scaling_plan import InputName

_SAMPLE_ROWS = 16
_LARGE = 100
"""Integers beyond this would slow training down, if they are quantities."""


def has_extra_axis(model: Standardized, rows: Rows) -> bool:
    """Whether an output is a target with one more axis at its end."""
    forms = _forms(model, rows)
    if forms is None or rows.y_shape is None:
        return False
    return checks.squeezed(forms.output.shape)[:-1] == checks.squeezed(rows.y_shape)


def warn_of_misread_integers(
    model: Standardized, rows: Rows, inputs: Sequence[ScaledInput]
) -> None:
    """Finds ids that are scaled, and quantities that are left alone, among `inputs`."""
    if type(model.model) is MLP:
        return
    sample = rows.example(_SAMPLE_ROWS)
    unchanged = {each.name for each in plan_of(model).inputs if each.channels == 0}
    for given in inputs:
        values = sample[str(given.name)] if isinstance(sample, dict) else sample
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
    return IntegerUse(set(), False) if forms is None else _use_in(Network(model), forms.x, name)


def _use_in(network: Network, form: InputForm, name: InputName) -> IntegerUse:
    batch = form.batch(2)
    if not isinstance(batch, dict):
        return integer_use(network.trace_forward(form, 2)[0])
    # `integer_use` follows the last argument.
    trace = jax.make_jaxpr(lambda leaves, x, last: network.apply(leaves, x | {name: last}))
    return integer_use(trace(network.leaves, batch, batch[str(name)]))
