"""A model as plain data, its recipe, and the structure that a recipe stands for.

Only the library's own constructors are ever called, so a file runs no code. Any other model has the
recipe "custom", and needs `like=` to be loaded.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from jaxgrad._aten.model import Graph, definition_of
from jaxgrad._base.types import Array, Json, Leaves
from jaxgrad._data.fields import codes_below, limit_of
from jaxgrad._files import container, graphs, schema
from jaxgrad._files.container import LimitError
from jaxgrad._files.schema import Recipe, StackShape
from jaxgrad._models.chain import Chain, Step, frozen_of, steps_of
from jaxgrad._models.ensemble import Ensemble
from jaxgrad._models.grid import GridMLP
from jaxgrad._models.mlp import MLP, codes_in
from jaxgrad._models.structure import EVALUATION_FLAGS, AttributePath, Parts, take_apart
from jaxgrad._models.tree import BETWEEN, ResidualTree
from jaxgrad._scaling.calibration import Calibrated
from jaxgrad._scaling.model import Standardized, plan_of
from jaxgrad._scaling.plan import LAST, InputScaling

BUILD_ERRORS = ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RuntimeError
"""What the constructors, and JAX under them, raise on options that they cannot take."""

BY_OPTIONS: dict[str, tuple[Callable[..., nnx.Module], type[schema.Strict]]] = {
    "mlp": (MLP, schema.MLPOptions),
    "grid": (GridMLP, schema.GridOptions),
}
"""The kinds whose recipe is their constructor's options, with the class and the form of those."""

_NO_PART_OF_THE_OUTLINE = (*EVALUATION_FLAGS, "param_dtype")


class _Attribute(NamedTuple):
    path: AttributePath
    owner: type
    name: str
    value: object


def describe(model: nnx.Module) -> Recipe:
    """The model's recipe. A checkpoint compares this between releases, so it must not change."""
    try:
        return _describe(model, 0)
    except LimitError as error:
        raise ValueError(f"No file can hold this model: {error}") from None


def for_saving(model: nnx.Module) -> Recipe:
    """`describe`, with "custom" also for any part that would not come back from its recipe."""
    return _describe(model, 0, stack=())


def _describe(model: nnx.Module, depth: int, stack: StackShape | None = None) -> Recipe:
    """With a `stack`, the leading axes of the model's arrays, the arrays are looked at too."""
    container.WRAPPERS.check(depth)
    custom = {"kind": "custom", "class": type(model).__name__}
    if type(model) is Standardized:
        own = _scaling_recipe(model)
        if stack is not None:
            try:  # What `load` would refuse is saved as custom, so that it opens with `like`.
                schema.checked_plan(own, _arrays_outside(model, "model."), stack)
            except ValueError:
                return custom
        return own | {"model": _describe(model.model, depth + 1, stack)}
    if type(model) is Calibrated:
        return {"kind": "calibrated", "model": _describe(model.model, depth + 1, stack)}
    if type(model) is ResidualTree:
        if stack is not None:
            table = _arrays_outside(model, "networks.")
            try:
                schema.check_table(table, stack)
            except ValueError:
                return custom
            stack = table["table.low"].shape[:-1]
        tree: Recipe = {"kind": "tree", "networks": _describe(model.networks, depth + 1, stack)}
        if BETWEEN in np.asarray(model.table["side"][...]):
            tree["has_inner_boxes"] = True
        return tree if model.columns is None else tree | {"columns": list(model.columns)}
    if type(model) is Ensemble:
        container.MEMBERS.check(len(model.members))
        # A file holds a shared array once, so members that share one could not be built apart.
        apart = sum(len(take_apart(member).names) for member in model.members)
        if apart != len(take_apart(model).names):
            return custom
        members = [_describe(member, depth + 1, stack) for member in model.members]
        return {"kind": "ensemble", "members": members}
    recipe = _claimed_recipe(model)
    return recipe if recipe and _is_made_by(recipe, take_apart(model), stack) else custom


def _scaling_recipe(model: Standardized) -> Recipe:
    """Without the inner model. Defaults are left out, so that format 1 holds the default plan."""
    plan = plan_of(model)
    recipe: Recipe = {"kind": "standardized", "columns": model.columns}
    if plan.inputs:
        recipe["inputs"] = [_input_recipe(each) for each in plan.inputs]
    if plan.window is not None:
        recipe["window"] = plan.window._asdict()
    if plan.target_shape is not None:
        recipe["target_shape"] = plan.target_shape
    if plan.target_axis != LAST:
        recipe["target_axis"] = plan.target_axis
    if plan.is_masked:
        recipe["is_masked"] = True
    if plan.gives_logs:
        recipe["gives_logs"] = True
    return _as_json(recipe)


def _input_recipe(input: InputScaling) -> Recipe:
    recipe = input._asdict()
    if input.axis == LAST:  # Format 2 has no such key.
        del recipe["axis"]
    return recipe


def _claimed_recipe(model: nnx.Module) -> Recipe | None:
    """What the model's own attributes say that it is."""
    if type(model) is MLP and isinstance(model.activation, str):
        names = [name for name in schema.MLPOptions.__struct_fields__ if name != "embedded"]
        options = {name: getattr(model, name) for name in names}
        if codes := codes_in(model.in_features):
            options["embedded"] = {name: limit_of(shape) for name, shape in codes.items()}
        if not model.bias:  # Format 1 has no such option.
            del options["bias"]
        if model.omega is None:  # Nor has format 2 this one.
            del options["omega"]
        return {"kind": "mlp", "options": _as_json(options)}
    if type(model) is GridMLP:
        options = {name: getattr(model, name) for name in schema.GridOptions.__struct_fields__}
        return {"kind": "grid", "options": _as_json(options)}
    if type(model) is Chain:
        steps = [
            {"op": op, "name": name, "options": dict(each)} for op, each, name in steps_of(model)
        ]
        container.STEPS.check(len(steps))
        return {"kind": "chain", "steps": _as_json(steps), "frozen": list(frozen_of(model))}
    if type(model) is Graph:
        return graphs.recipe_of(definition_of(model))
    return None


def _is_made_by(recipe: Recipe, parts: Parts, stack: StackShape | None) -> bool:
    """A model that was edited after it was made is no longer what its options say."""
    try:
        if stack is not None:
            check_recipe(recipe)
        made = blueprint(recipe)
    except BUILD_ERRORS:
        return False
    ours, theirs = list(_attributes(parts)), list(_attributes(made))
    if _outline(parts, ours) != _outline(made, theirs):
        return False
    if stack is None:
        return True
    pairs = zip(parts.leaves, made.leaves, made.key_kinds, strict=True)
    # The length of a key goes with its generator, which the file records.
    has_shapes = all(kind or leaf.shape == (*stack, *shaped.shape) for leaf, shaped, kind in pairs)
    return has_shapes and _functions(parts, ours) == _functions(made, theirs)


def _attributes(parts: Parts) -> Iterator[_Attribute]:
    for path, module in nnx.iter_modules(nnx.merge(parts.graphdef, parts.state)):
        for name, value in sorted(vars(module).items()):
            if name not in _NO_PART_OF_THE_OUTLINE:
                yield _Attribute(path, type(module), name, value)


def _outline(parts: Parts, attributes: list[_Attribute]) -> object:
    """What a model is made of, whatever its mode, its dtype or the stacking of a tree."""
    plain = int | float | str | tuple | type | None
    settings = [each for each in attributes if isinstance(each.value, plain)]
    return settings, parts.names, [type(owner) for _, owner in parts.owners]


def _functions(parts: Parts, attributes: list[_Attribute]) -> object:
    """The code that a model holds: its layers' functions and its variables' hooks."""
    held = [
        each
        for each in attributes
        if callable(each.value)
        and not isinstance(each.value, nnx.Pytree | nnx.Variable)
        and not each.name.endswith("_init")  # An initializer has done its work.
    ]
    hooks = [
        (path, name)
        for path, owner in parts.owners
        if isinstance(owner, nnx.Variable)
        for name, value in owner.get_metadata().items()
        if callable(value)
    ]
    return held, hooks


def _arrays_outside(model: nnx.Module, prefix: str) -> dict[str, Array]:
    parts = take_apart(model)
    pairs = parts.to_save(parts.leaves).items()
    return {name: leaf for name, leaf in pairs if not name.startswith(prefix)}


def _as_json(value: object) -> Json:
    """With lists for tuples, so that a recipe equals the one that is read back from a file."""
    if isinstance(value, dict):
        return {name: _as_json(item) for name, item in value.items()}
    return [_as_json(item) for item in value] if isinstance(value, tuple | list) else value


def check_recipe(recipe: Recipe) -> None:
    """Raises unless the recipe, which is no wrapper's, makes a model that could run."""
    if recipe["kind"] == "graph":
        graphs.check_graph(recipe)
    elif recipe["kind"] in BY_OPTIONS:
        made, form = BY_OPTIONS[recipe["kind"]]
        schema.check_options(f"the {made.__name__}", recipe["options"], form)
    else:
        schema.check_chain(recipe)


def blueprint(recipe: Recipe) -> Parts:
    """The parts of a model that is no wrapper, with shapes for leaves. Nothing is allocated."""
    found = []  # Only arrays can leave a trace as results.

    def leaves() -> Leaves:
        found.append(take_apart(_build(recipe)))
        return found[0].leaves

    shapes = jax.eval_shape(leaves)
    return found[0].holding(shapes)


def _build(recipe: Recipe) -> nnx.Module:
    if recipe["kind"] == "graph":
        definition = graphs.definition_in(recipe)
        return Graph(definition, graphs.zeros_of(definition))
    rngs = nnx.Rngs(0)
    rngs.default = _OneKey(0, tag="default")  # type: ignore[attr-defined]
    if recipe["kind"] in BY_OPTIONS:
        made, _ = BY_OPTIONS[recipe["kind"]]
        options = dict(recipe["options"])
        for name, limit in options.pop("embedded", {}).items():
            shapes = options["in_features"]
            options["in_features"] = shapes | {name: codes_below(limit, shapes[name])}
        return made(**options, rngs=rngs)
    return Chain([_step(**each) for each in recipe["steps"]], recipe["frozen"], rngs=rngs)


def _step(op: str, name: str | None, options: dict[str, Json]) -> Step:
    hashable = ((k, tuple(v) if isinstance(v, list) else v) for k, v in options.items())
    return Step(op, tuple(hashable), name)


class _OneKey(nnx.RngStream):
    """A stream that does not count its keys, which is as good where only shapes matter.

    To count, Flax asks a tracer for its sharding, and JAX walks the whole trace to word its
    refusal. Done for each layer, that takes time in the square of the depth.
    """

    def __call__(self) -> jax.Array:
        return self.key[...]

    def fork(self, *, split: int | tuple[int, ...] | None = None) -> nnx.RngStream:
        return nnx.RngStream(self(), tag=self.tag)
