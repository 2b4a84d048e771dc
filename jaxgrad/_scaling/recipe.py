"""A standardized model's own part of a file: its columns, its plan and its statistics."""

import math
import reprlib
from collections.abc import Callable, Mapping

import numpy as np

from jaxgrad._base.types import Array, Json
from jaxgrad._files.schema import Recipe, RecipeError, StackShape, as_columns, is_float
from jaxgrad._scaling.model import Standardized, plan_of
from jaxgrad._scaling.plan import InputScaling, ScalingPlan, WindowUnits

STATISTICS = ("x_mean", "x_scale", "y_mean", "y_scale")


def recipe_of(model: Standardized) -> Recipe:
    """Without the inner model. With the default plan, it is a recipe of format 1."""
    columns, plan = None if model.columns is None else list(model.columns), plan_of(model)
    recipe: Recipe = {"kind": "standardized", "columns": columns}
    if plan.inputs:
        recipe["inputs"] = [
            each._asdict() | {"skipped": list(each.skipped)} for each in plan.inputs
        ]
    if plan.window is not None:
        recipe["window"] = {name: list(values) for name, values in plan.window._asdict().items()}
    if plan.target_shape is not None:
        recipe["target_shape"] = list(plan.target_shape)
    return recipe


def checked_plan(recipe: Recipe, arrays: Mapping[str, Array], stack: StackShape) -> ScalingPlan:
    """Raises unless the recipe and the wrapper's own arrays make a model that could run."""
    if unknown := recipe.keys() - {"kind", "columns", "model", *ScalingPlan._fields}:
        raise RecipeError(f"a standardized model has no {reprlib.repr(sorted(unknown))}")
    as_columns(recipe["columns"])
    plan = ScalingPlan(
        _inputs(recipe["inputs"]) if "inputs" in recipe else (),
        _window(recipe["window"]) if "window" in recipe else None,
        _list("target_shape", recipe["target_shape"], _is_count)
        if "target_shape" in recipe
        else None,
    )
    if set(arrays) not in ({"x_mean", "x_scale"}, set(STATISTICS)):
        raise RecipeError(f"the statistics are {sorted(arrays)}, not pairs of a mean and a scale")
    planned = sum(each.channels for each in plan.inputs) if plan.inputs else None
    _check_statistics("x", arrays, stack, planned, is_strict=plan != ScalingPlan())
    outputs = 0
    if "y_mean" in arrays:
        _check_statistics("y", arrays, stack, None, is_strict=plan != ScalingPlan())
        outputs = arrays["y_mean"].shape[-1]
    if plan.window is not None:
        _check_window(plan, plan.window, has_statistics=outputs > 0)
        outputs = len(plan.window.targets)
    shape = plan.target_shape
    if shape is not None and (not outputs or 0 in shape or outputs not in (1, *shape[-1:])):
        raise RecipeError(f"{outputs} outputs are scaled, for targets of shape {shape}")
    return plan


def _check_statistics(
    side: str,
    arrays: Mapping[str, Array],
    stack: StackShape,
    channels: int | None,
    *,
    is_strict: bool,
) -> None:
    """Format 1 allows one scale for all channels, and any values."""
    mean, scale = arrays[f"{side}_mean"], arrays[f"{side}_scale"]
    if channels is None:
        channels = max(mean.shape[-1], 1) if mean.ndim else 1
    scales = [mean.shape] if is_strict else [mean.shape, (*stack, 1), stack]
    if mean.shape != (*stack, channels) or scale.shape not in scales:
        raise RecipeError(f"the statistics of {side} have shapes {mean.shape}, {scale.shape}")
    if not is_float(mean) or not is_float(scale):
        raise RecipeError(f"the statistics of {side} hold {mean.dtype} and {scale.dtype}")
    if is_strict and not (np.isfinite([mean, scale]).all() and np.all(scale)):
        raise RecipeError(f"the statistics of {side} are not finite, or have a scale of 0")


def _inputs(entries: Json) -> tuple[InputScaling, ...]:
    inputs = []
    for entry in _list("inputs", entries, lambda each: _has_fields(each, InputScaling._fields)):
        name, channels = entry["name"], entry["channels"]
        skipped = _list("skipped", entry["skipped"], _is_count)
        if not _is_count(channels) or max(skipped, default=-1) >= channels:
            raise RecipeError(f"an input is {reprlib.repr(entry)}")
        inputs.append(InputScaling(name, channels, skipped))
    names = [each.name for each in inputs]
    are_named = names and all(isinstance(name, str) for name in names)
    if names != [None] and not (are_named and names == sorted(set(map(str, names)))):
        raise RecipeError(f"the inputs are called {reprlib.repr(names)}")
    return tuple(inputs)


def _window(entry: Json) -> WindowUnits:
    if not _has_fields(entry, WindowUnits._fields):
        raise RecipeError(f"the window is {reprlib.repr(entry)}")
    floors = _list("floors", entry["floors"], lambda f: type(f) is float and 0 < f < math.inf)
    return WindowUnits(floors, _list("targets", entry["targets"], _is_count))


def _check_window(plan: ScalingPlan, window: WindowUnits, *, has_statistics: bool) -> None:
    channels = [each.channels for each in plan.inputs if plan.is_window(each)]
    if channels != [len(window.floors)] or max(window.targets, default=0) >= channels[0]:
        raise RecipeError("the window's floors and targets are not those of its past")
    if has_statistics or (window.targets and plan.target_shape is None):
        raise RecipeError("outputs that are scaled by window have statistics, or no shape")


def _list(name: str, values: Json, is_valid: Callable[[Json], bool]) -> tuple[Json, ...]:
    if not isinstance(values, list) or not all(map(is_valid, values)):
        raise RecipeError(f"a standardized model has {name}={reprlib.repr(values)}")
    return tuple(values)


def _is_count(value: Json) -> bool:
    return type(value) is int and 0 <= value < 2**31


def _has_fields(entry: Json, fields: tuple[str, ...]) -> bool:
    return isinstance(entry, dict) and entry.keys() == set(fields)
