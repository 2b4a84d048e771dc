"""A model as plain data, and back. Only this module's own constructors are ever called."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxgrad._data import checks
from jaxgrad._models.chain import Chain, Step
from jaxgrad._models.mlp import MLP
from jaxgrad._models.scaling import Standardized
from jaxgrad._models.structure import Parts, take_apart
from jaxgrad._models.tree import COLUMNS, ResidualTree, check_table
from jaxgrad._types import Json

Recipe = dict[str, Json]
Tensors = dict[str, np.ndarray]

_MLP_OPTIONS = (
    *("in_features", "out_features", "depth", "width", "batch_norm", "activation", "dropout"),
    *("fourier_features", "fourier_scale"),
)


class MismatchError(ValueError):
    """A file's recipe, its tensors and the caller's `like` do not agree."""


def describe(model: Any) -> Recipe:
    if type(model) is Standardized:
        columns = None if model.columns is None else list(model.columns)
        return {"kind": "standardized", "columns": columns, "model": describe(model.model)}
    if type(model) is ResidualTree:
        return {"kind": "tree", "networks": describe(model.networks)}
    recipe = None
    if type(model) is MLP and isinstance(model.activation, str):
        options = {name: getattr(model, name) for name in _MLP_OPTIONS}
        recipe = {"kind": "mlp", "options": _as_json(options)}
    elif type(model) is Chain:
        steps = [{"op": op, "name": name, "options": dict(each)} for op, each, name in model._steps]
        recipe = {"kind": "chain", "steps": _as_json(steps), "frozen": list(model._frozen)}
    # A model that was edited after it was made is no longer what its options say.
    if recipe and _outline(take_apart(model)) == _outline(_blueprint(_builder(recipe))):
        return recipe
    return {"kind": "custom", "class": type(model).__name__}


def restore(recipe: Recipe, tensors: Tensors, like: Any, stack: tuple[int, ...] = ()) -> Any:
    """The model of `recipe` with these arrays, each of which has the leading axes `stack`."""
    if recipe["kind"] == "standardized":
        inner, own = _divide(tensors, "model.")
        like = like.model if isinstance(like, Standardized) else like
        model = restore(recipe["model"], inner, like, stack)
        return Standardized(model, recipe["columns"], **jax.device_put(own))
    if recipe["kind"] == "tree":
        inner, own = _divide(tensors, "networks.")
        table = _divide(own, "table.")[0]
        check_table(table)
        if isinstance(like, ResidualTree):
            parts = take_apart(like.networks)
            like = parts.assemble([np.asarray(leaf)[0] for leaf in parts.leaves])
        networks = restore(recipe["networks"], inner, like, (*stack, len(table["low"])))
        return ResidualTree(networks, **jax.device_put({name: table[name] for name in COLUMNS}))

    if like is not None:
        parts = take_apart(like)
        _check_shapes(parts, tensors, stack, "`like`")
        if recipe["kind"] != "custom" and (own_recipe := describe(like)) != recipe:
            if own_recipe["kind"] != "custom":
                raise MismatchError(f"it holds {recipe}, but `like` is {own_recipe}.")
    elif recipe["kind"] == "custom":
        raise MismatchError(
            f"it holds a {recipe['class']}, which the library cannot build. Pass a model of the "
            "same architecture as like=."
        )
    else:
        _check_length(recipe, tensors)
        parts = _blueprint(_builder(recipe))
        _check_shapes(parts, tensors, stack, "its header")
    arrays = jax.device_put(tensors)
    return parts.assemble([arrays[name] for name in parts.names])


def _builder(recipe: Recipe) -> Callable[[], nnx.Module]:
    if recipe["kind"] == "mlp":
        return lambda: MLP(**recipe["options"], rngs=nnx.Rngs(0))
    if recipe["kind"] != "chain":
        raise MismatchError(f"it holds an unknown kind of model, {recipe['kind']!r}.")

    def step(op: str, name: str | None, options: dict[str, Json]) -> Step:
        hashable = ((k, tuple(v) if isinstance(v, list) else v) for k, v in options.items())
        return Step(op, tuple(hashable), name)

    return lambda: Chain([step(**each) for each in recipe["steps"]], recipe["frozen"])


def _blueprint(build: Callable[[], nnx.Module]) -> Parts:
    """A model's parts with shapes for leaves. Nothing is allocated."""
    found = []

    def leaves() -> list[Any]:
        found.append(take_apart(build()))
        return found[0].leaves

    shapes = jax.eval_shape(leaves)
    return found[0].holding(shapes)


def _outline(parts: Parts) -> Any:
    """What a model is made of, whatever its mode, its dtype or the stacking of a tree."""
    modules = nnx.iter_modules(nnx.merge(parts.graphdef, parts.state))
    skipped = ("deterministic", "use_running_average", "param_dtype")
    settings = [
        (path, type(module), name, value)
        for path, module in modules
        for name, value in sorted(vars(module).items())
        if name not in skipped and isinstance(value, int | float | str | tuple | type | None)
    ]
    return settings, parts.names, [type(owner) for _, owner in parts.owners]


def _check_length(recipe: Recipe, tensors: Tensors) -> None:
    """Even shapes take time to lay out, so a header may not ask for more layers than it brings."""
    if recipe["kind"] == "mlp" and recipe["options"]["depth"] > len(tensors):
        raise MismatchError(
            f"its header asks for {recipe['options']['depth']:,} layers, far more than the "
            f"{len(tensors)} arrays that the file holds."
        )


def _check_shapes(parts: Parts, tensors: Tensors, stack: tuple[int, ...], whose: str) -> None:
    if missing := [name for name in parts.names if name not in tensors]:
        raise MismatchError(f"{whose} has {checks.listing(missing, 5)}, which the file lacks.")
    if extra := sorted(set(tensors) - set(parts.names)):
        raise MismatchError(f"the file holds {checks.listing(extra, 5)}, which {whose} lacks.")
    for name, leaf in zip(parts.names, parts.leaves, strict=True):
        wanted, held = (*stack, *leaf.shape), tensors[name].shape
        if wanted != held:
            more = (
                ", far more than the file holds"
                if math.prod(wanted) > 100 * math.prod(held)
                else ""
            )
            raise MismatchError(f"{name!r} has shape {held}, but {whose} asks for {wanted}{more}.")


def _divide(tensors: Tensors, prefix: str) -> tuple[Tensors, Tensors]:
    """The tensors under `prefix`, without it, and the rest."""
    under = {name.removeprefix(prefix): v for name, v in tensors.items() if name.startswith(prefix)}
    return under, {name: v for name, v in tensors.items() if not name.startswith(prefix)}


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _as_json(item) for name, item in value.items()}
    return [_as_json(item) for item in value] if isinstance(value, tuple | list) else value
