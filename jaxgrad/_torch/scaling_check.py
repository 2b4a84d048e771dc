"""Wraps a module as a standardized model is wrapped, and checks that the two then agree."""

import contextlib
import math
from collections.abc import Iterator

import jax
import numpy as np
import torch
from torch import nn

from jaxgrad._data.fields import Field
from jaxgrad._models.direct_call import call
from jaxgrad._models.layers import default_float
from jaxgrad._models.mlp import MLP
from jaxgrad._models.scaling import Standardized, as_given, plan_of
from jaxgrad._models.scaling_plan import InputName, by_input
from jaxgrad._models.structure import take_apart
from jaxgrad._models.traits import traits_of
from jaxgrad._torch import modules, scaling
from jaxgrad._torch.chains import matching
from jaxgrad._torch.errors import refusal

_ROWS = 5
_NamedInputs = dict[InputName, np.ndarray]


def wrap_like(model: Standardized, inner: nn.Module) -> nn.Module:
    """`inner` is already known to compute `model.model`, though maybe on rows of another shape."""
    rows, expected = _trial(model)
    parameter = next(inner.parameters(), torch.zeros(()))
    batch = {name: _tensor(values, parameter) for name, values in rows.items()}
    # A module may give a forecast flat, where an MLP gives it with its axes.
    output_shape = expected.shape[1:] if isinstance(model.model, MLP) else None
    cause = "its outputs differ from the model's"
    with modules.isolated(), torch.no_grad():
        for row_shape in (None, (math.prod(next(iter(rows.values())).shape[1:]),)):
            module = scaling.StandardizedModule(inner, model, row_shape, output_shape)
            module.to(parameter.device).eval()
            try:
                found = module(as_given(batch)).cpu().numpy()
            except (RuntimeError, ValueError, IndexError) as error:
                cause = str(error)
                continue
            if _agree(found, expected):
                return module
    raise refusal(
        f"this standardized model: with `like` inside, {cause}",
        "Let `like` take rows, and give outputs, in the shapes that the model does.",
    )


def _trial(model: Standardized) -> tuple[_NamedInputs, np.ndarray]:
    """Some rows in raw units, and the model's outputs for them."""
    parts = take_apart(model)
    run = jax.jit(lambda leaves, x: call(parts.evaluating(leaves), x))
    for fields in _forms(model):
        rows = _made_up(model, fields)
        with contextlib.suppress(TypeError, ValueError), jax.default_matmul_precision("highest"):
            return rows, np.asarray(run(parts.leaves, as_given(rows)))
    raise refusal(
        "this standardized model, since no shape of rows fits both its statistics and its layers",
        "Standardize it on the rows that it takes.",
    )


def _forms(model: Standardized) -> Iterator[dict[InputName, Field]]:
    declared = traits_of(model).inputs
    if declared is not None:
        yield by_input(declared)
    else:
        channels = max(len(model.x_mean[...]), 1)
        for shape in matching.layout_of(model.model).rows:
            # A chain that flattens its input does not tell which axes that had.
            for each in (shape, (math.prod(shape) // channels, channels)):
                yield {None: Field(each, default_float())}


def _made_up(model: Standardized, fields: dict[InputName, Field]) -> _NamedInputs:
    plan, generator = plan_of(model), np.random.default_rng(0)
    means, scales = np.broadcast_arrays(model.x_mean[...], model.x_scale[...])
    rows = {}
    for input, span in plan.spans(len(means)):
        field = fields[input.name]
        shape = (_ROWS, *field.shape)
        if input.channels == 0:  # Every embedding has a row 0, and 1 suits masks and lengths.
            rows[input.name] = np.full(shape, field.constraint is None, field.dtype)
            continue
        mean, scale = means[span], scales[span]
        if plan.window is not None and plan.is_window(input):
            mean = scale = 30 * np.array(plan.window.floors)
        values = mean + scale * generator.normal(size=(math.prod(shape), input.channels))
        values[:, list(input.skipped)] = 0
        rows[input.name] = np.resize(values, shape).astype(field.dtype)
    return rows


def _tensor(values: np.ndarray, parameter: torch.Tensor) -> torch.Tensor:
    dtypes = {"f": parameter.dtype, "b": torch.bool}
    dtype = dtypes.get(values.dtype.kind, torch.int64)
    return torch.tensor(values).to(parameter.device, dtype)


def _agree(found: np.ndarray, expected: np.ndarray) -> bool:
    """Up to float32's rounding, of the outputs' offset and of what varies."""
    if found.shape != expected.shape:
        return False
    spread = np.nan_to_num(np.ptp(expected, axis=0)).max(initial=0)
    return np.allclose(found, expected, rtol=1e-4, atol=1e-3 * spread, equal_nan=True)
