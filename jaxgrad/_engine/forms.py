"""The form in which a model takes a row and gives its output, found by tracing it."""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.extend import core

from jaxgrad._base import checks
from jaxgrad._base.settings import settings
from jaxgrad._base.types import PyTree, Shape
from jaxgrad._data.fields import Field, Fields, InputForm, fields_of
from jaxgrad._data.rows import Rows
from jaxgrad._engine.jaxprs import IntegerUse, inputs_used, integer_use
from jaxgrad._engine.keys import of_trace
from jaxgrad._engine.network import Network
from jaxgrad._engine.programs import FACTS
from jaxgrad._models.outputs import Apart, Output, Place, Returned, apart

TRIAL_ROWS = 13  # Unlike any likely feature count, so that a lost batch axis shows.
_OTHER_ROWS = 14
_REFUSALS = (TypeError, ValueError, IndexError, AssertionError)
"""What a model raises for an input that it cannot take."""


class Forms(NamedTuple):
    x: InputForm
    returned: Returned
    trace_key: Hashable
    """For a model that is not stock, what it computed on the trial batch."""


def find_forms(model: nnx.Module, network: Network, rows: Rows) -> Forms:
    """A row of one number gains an axis if the model needs it."""
    given = rows.x_given

    def find() -> Forms:
        if network.traits.inputs is not None:
            return _checked(network, _trial(network, _as_declared(network.traits.inputs, rows)))
        if isinstance(given, Fields):
            return _of_several(network, given)
        shapes = [given.shape]
        if not given.shape:  # An empty list has no shape to go by, so the model's own is taken.
            shapes.append(_declared_shape(model) if rows.total == 0 else (1,))
        return _of_one(network, shapes, given.is_integer, rows.hint)

    if not network.is_stock:  # Only a fresh trace shows what it does now.
        return find()
    return FACTS.get(("forms", network.architecture, given, rows.total == 0, settings()), find)


def warn_of_leaks(network: Network, rows: Rows) -> None:
    """A model may be given a target or an index that it did not ask for. Most then ignore it."""
    if rows.roles is None or not rows.roles.suspects or not isinstance(rows.x_field, Fields):
        return
    trace, _ = network.trace_forward(rows.x_field, TRIAL_ROWS)
    used = frozenset().union(*inputs_used(trace.jaxpr))
    # The inputs are the trace's last arguments.
    names = enumerate(rows.x_field.shape, len(trace.jaxpr.invars) - len(rows.x_field.items))
    if leaks := [name for number, name in names if number in used and name in rows.roles.suspects]:
        checks.warn(
            f"The model's output depends on {checks.listing(leaks)}, which it takes only as an "
            "option or through **kwargs. If that is the target or an index, drop it from the "
            "data. If it is an input, make it an argument without a default."
        )


def _as_declared(declared: InputForm, rows: Rows) -> InputForm:
    def outline(form: InputForm) -> object:
        names = list(form.shape) if isinstance(form, Fields) else None
        return names, [checks.squeezed(field.shape) for field in fields_of(form)]

    is_shapeless = rows.total == 0 and isinstance(declared, Field) and not rows.x_given.shape
    if outline(declared) != outline(rows.x_given) and not is_shapeless:
        raise ValueError(
            f"The model takes rows of shape {declared.shape}, but got {rows.x_given.shape}."
            f"{rows.hint}"
        )
    return declared


def _of_several(network: Network, given: Fields) -> Forms:
    """Each input keeps its own kind of dtype, so that ids stay integers and masks booleans."""

    def form(kinds: str) -> Fields:
        """The inputs of one number gain an axis if their kind of dtype is in `kinds`."""
        fields = {}
        for name, field in given.items:
            dtype = field.dtype if field.is_integer else _real(network)
            shape = field.shape or ((1,) if dtype.kind in kinds else ())
            fields[name] = Field(shape, jax.dtypes.canonicalize_dtype(dtype))
        return Fields.of(fields)

    # As given; then with an axis for the floats, since ids seldom want one; then for all of them.
    candidates = dict.fromkeys([form(""), form("f"), form("fiub")])
    failures = []
    for candidate in candidates:
        try:
            trial = _trial(network, candidate)
        except _REFUSALS as error:
            failures.append(error)
        else:
            return _checked(network, trial)
    raise ValueError(
        f"The model cannot take, by keyword, inputs with rows of shape {given.shape}: {failures[0]}"
    ) from failures[0]


def _real(network: Network) -> np.dtype:
    is_double = any(leaf.dtype == np.float64 for leaf in network.leaves)
    return jax.dtypes.canonicalize_dtype(np.float64 if is_double else np.float32)


def _of_one(network: Network, shapes: list[Shape], is_integer: bool, hint: str) -> Forms:
    """Integers become floats unless the model refuses those, or only makes integers of them."""
    failures = []
    for shape in shapes:
        try:
            forms, use = _trial_of_one(network, Field(shape, _real(network)))
        except _REFUSALS as error:
            failures.append(error)
            if is_integer and (found := _integer_trial(network, shape, set())):
                return _checked(network, found[0])
            continue
        if is_integer and use.casts and not use.reaches_output:
            # Ids are then exact, unless the model itself takes them through floats.
            found = _integer_trial(network, shape, use.casts)
            forms = found[0] if found and not found[1].casts else forms
        return _checked(network, forms)
    raise ValueError(
        f"The model cannot take rows of shape {shapes[0]}: {failures[0]}{hint}"
    ) from failures[0]


class _FormTrace(NamedTuple):
    x: InputForm
    output: PyTree
    trace: core.ClosedJaxpr
    trace_key: Hashable


def _trial(network: Network, x: InputForm) -> _FormTrace:
    trace, output = network.trace_forward(x, TRIAL_ROWS)
    return _FormTrace(x, output, trace, None if network.is_stock else of_trace(trace))


def _trial_of_one(network: Network, x: Field) -> tuple[_FormTrace, IntegerUse]:
    trial = _trial(network, x)
    use = integer_use(trial.trace)
    x = dataclasses.replace(x, holds_ids=bool(use.casts) and x.dtype.kind == "f")
    return trial._replace(x=x), use


def _integer_trial(
    network: Network, shape: Shape, casts: set[np.dtype]
) -> tuple[_FormTrace, IntegerUse] | None:
    """`casts` are the types that the model makes of floats. Hashes need all of uint32."""
    dtype = jax.dtypes.canonicalize_dtype(np.uint64 if casts == {np.dtype(np.uint32)} else int)
    try:
        return _trial_of_one(network, Field(shape, dtype))
    except _REFUSALS:
        return None


def _checked(network: Network, trial: _FormTrace) -> Forms:
    return Forms(trial.x, _returned(network, trial), trial.trace_key)


def _declared_shape(model: nnx.Module) -> Shape:
    """The input shape that the model or its first layer states."""
    modules = [model, *(module for _, module in nnx.iter_modules(model))]
    stated = next((m.in_features for m in modules if hasattr(m, "in_features")), 1)
    return stated if isinstance(stated, tuple) else (stated,)


def _returned(network: Network, trial: _FormTrace) -> Returned:
    output = trial.output
    if isinstance(output, Apart) or output.shape == ():
        _, other = network.trace_forward(trial.x, _OTHER_ROWS)
        trials = {TRIAL_ROWS: output, _OTHER_ROWS: other}
        parts = {
            rows: y.parts() if isinstance(y, Apart) else apart(y) for rows, y in trials.items()
        }
        used = dict(zip(parts[TRIAL_ROWS][1], inputs_used(trial.trace.jaxpr), strict=True))
        weights = frozenset[object](network.indices(nnx.Param))
        return Returned.of(parts, lambda place: weights & used[place])
    if output.shape[:1] != (TRIAL_ROWS,):
        raise ValueError(
            f"The model must map a batch to a batch, but for {TRIAL_ROWS} rows it returns shape "
            f"{output.shape}."
        )
    return Returned(Place(), (Output(Place(), 0, output.shape[1:], str(output.dtype)),))
