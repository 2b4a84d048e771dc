"""`save` and `load`. A file holds a model's recipe, which says how to build it, and its arrays.

Loading follows the recipe from the outermost wrapper inwards. Each wrapper takes its own arrays and
passes on the rest. A network's structure comes from the caller's `like`, or else from its recipe.
"""

import dataclasses
import json
import os
import reprlib
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxgrad._base import checks
from jaxgrad._base.types import FilePath, Json
from jaxgrad._base.waiting import entry_point
from jaxgrad._files import container, graphs, recipes, schema
from jaxgrad._files.arrays import (
    MismatchError,
    Placer,
    Stored,
    check_shapes,
    fill,
    generators,
    repeated,
)
from jaxgrad._files.container import LimitError, NamedArrays
from jaxgrad._files.schema import Recipe
from jaxgrad._models import origins
from jaxgrad._models.ensemble import Ensemble, require_converted
from jaxgrad._models.questions import question_of, remember_question
from jaxgrad._models.seen_columns import SeenColumns, remember_columns, seen_columns
from jaxgrad._models.structure import is_torch_module, require_module, set_mode, take_apart
from jaxgrad._models.tree import ResidualTree
from jaxgrad._scaling.calibration import Calibrated
from jaxgrad._scaling.model import Standardized

_ALTERED = {
    "MLP": "an MLP that was edited or has a function as its activation",
    "GridMLP": "a GridMLP that was edited",
    "Ensemble": "an Ensemble whose members share arrays",
}
"""Why a model of one of the library's own classes has no recipe."""


@entry_point
def save(model: nnx.Module, path: FilePath, *, metadata: dict[str, Any] | None = None) -> None:
    """Writes a model as safetensors, with no pickle. A failed save leaves the old file whole.

    Args:
        model: Any NNX module. The library's own also save how to build them.
        path: The file. Missing folders are made.
        metadata: Anything that JSON can hold, for `load_metadata`.

    Examples:
        >>> jg.save(model, "model.safetensors", metadata={"round": 3})
        >>> jg.load_metadata("model.safetensors")
        {'round': 3}
        >>> np.array_equal(jg.predict(jg.load("model.safetensors"), x), jg.predict(model, x))
        True
    """
    require_converted(model)
    origins.refresh_for_copy(model)
    parts = take_apart(model)
    if twice := repeated(parts.names):
        raise container.unwritable(
            path, f"two of its arrays have the path {twice[0]!r}. Rename one, without a dot."
        )
    try:
        header = {"metadata": _checked_metadata(metadata), "model": recipes.for_saving(model)}
    except LimitError as error:
        raise container.unwritable(path, str(error)) from None
    header |= {"keys": generators(parts), "seen_columns": seen_columns(model)._asdict()}
    header |= schema.question_entry(question_of(model))
    tensors = {name: np.asarray(leaf) for name, leaf in parts.to_save(parts.leaves).items()}
    container.write(path, container.Contents(header, tensors))


@entry_point
def load(path: FilePath, *, like: nnx.Module | None = None, best: bool = False) -> Any:
    """Reads a model from `save`, or from a checkpoint, in evaluation mode. No code is run.

    Args:
        path: The file.
        like: For a model that is not the library's own, one of the same architecture. It is not
            changed. For a standardized model or a tree, the inner network will do.
        best: From the checkpoint of a run with `validation`, take the weights of the best epoch,
            by `monitor` or else the validation loss, and not those of the last.
    """
    if is_torch_module(like):
        raise TypeError(
            "like must be a flax.nnx.Module, but got a PyTorch module. A saved one loads without "
            "like. To get a module back, call to_torch(load(path), like=module)."
        )
    if like is not None:
        require_module(like)
    if os.path.isdir(path):
        raise IsADirectoryError(
            f"{os.fspath(path)!r} is a folder. In a checkpoint of many networks, each has a file "
            "of its own to load, such as network-0.safetensors."
        )
    contents = container.read(path)
    if "call" in contents.header and "model" not in contents.header:
        raise ValueError(
            f"{os.fspath(path)!r} only records the call that made its folder. Each network has a "
            "file of its own beside it, such as network-0.safetensors."
        )
    tensors = container.best_weights(contents, path) if best else container.latest_weights(contents)
    header, placer = contents.header, Placer()
    stored = Stored(tensors, header.get("keys", {}), contents.has_checked_dtypes, placer)
    try:
        model = _restore(header["model"], stored, like)
        seen = header.get("seen_columns", {})
        remember_columns(model, SeenColumns(*(schema.as_columns(seen.get(side)) for side in "xy")))
        remember_question(model, schema.question_in(header))
    except (MismatchError, LimitError) as error:
        raise container.unreadable(path, str(error)) from None
    except jax.errors.JaxRuntimeError:  # A device that is out of memory is no fault of the file.
        raise
    except recipes.BUILD_ERRORS as error:
        cause = f"its header describes no model ({type(error).__name__}: {error})."
        raise container.unreadable(path, cause) from error
    placer.warn(path)
    set_mode(model, training=False)
    return model


def load_metadata(path: FilePath) -> dict[str, Any]:
    """The `metadata` that was given to `save`, or an empty dict."""
    return container.read(path, needs_metadata=True).header.get("metadata", {})


def _checked_metadata(metadata: object) -> Json:
    def plain(value: object) -> Json:
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return value.tolist()
        raise TypeError(f"metadata must be what JSON can hold, but has a {type(value).__name__}.")

    if metadata is None:
        return {}
    if not isinstance(metadata, dict) or not all(isinstance(key, str) for key in metadata):
        raise TypeError(f"metadata must be a dict with string keys, but got {metadata!r}.")
    container.check_nesting(metadata)
    # Read back at once, so that what JSON would lose is refused before anything is written.
    return json.loads(json.dumps(metadata, default=plain), object_pairs_hook=_without_loss)


def _without_loss(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    """JSON turns keys into strings, which makes one key of 1 and "1"."""
    entries = dict(pairs)
    if len(entries) < len(pairs):
        twice = repeated(key for key, _ in pairs)
        raise TypeError(f"metadata has two keys that JSON writes as {twice[0]!r}. Rename one.")
    return entries


def _restore(recipe: Recipe, stored: Stored, like: nnx.Module | None) -> nnx.Module:
    kind = recipe["kind"]
    if kind == "standardized":
        return _standardized(recipe, stored, like)
    if kind == "calibrated":
        return _calibrated(recipe, stored, like)
    if kind == "tree":
        return _tree(recipe, stored, like)
    if kind == "ensemble":
        return _ensemble(recipe, stored, like)
    if kind not in (*recipes.BY_OPTIONS, "chain", "graph", "custom"):
        raise MismatchError(f"it holds an unknown kind of model, {reprlib.repr(kind)}.")

    if like is not None:
        model = fill(take_apart(like), stored, "`like`")
        if kind != "custom":
            _require_same_recipe(recipe, like)
        elif recipe["class"] in ("MLP", "GridMLP"):
            _warn_if_unedited(_ALTERED[recipe["class"]], like)
        return model
    if kind == "custom":
        raise _needs_like(_ALTERED.get(recipe["class"], f"a {recipe['class']}"))
    if kind == "graph":  # Its arrays are soon compared, and its operations may be many.
        check_shapes(graphs.shapes_in(recipe), stored, "its header")
    recipes.check_recipe(recipe)
    _check_length(recipe, stored.tensors)
    return fill(recipes.blueprint(recipe), stored, "its header")


def _standardized(recipe: Recipe, stored: Stored, like: nnx.Module | None) -> nnx.Module:
    inner, own = stored.divide("model.")
    if not own.keys() <= set(schema.STATISTICS):
        return _edited_wrapper(stored, like)
    plan = schema.checked_plan(recipe, own, stored.stack)
    model = _restore(recipe["model"], inner, like.model if isinstance(like, Standardized) else like)
    statistics: dict[str, Any] = stored.placer.place_all(own)
    return Standardized(model, recipe["columns"], plan=plan, **statistics)


def _calibrated(recipe: Recipe, stored: Stored, like: nnx.Module | None) -> nnx.Module:
    inner, own = stored.divide("model.")
    if not own.keys() <= set(schema.CALIBRATION):
        return _edited_wrapper(stored, like)
    schema.check_calibration(own)
    model = _restore(recipe["model"], inner, like.model if isinstance(like, Calibrated) else like)
    return Calibrated(model, **stored.placer.place_all(own))


def _tree(recipe: Recipe, stored: Stored, like: nnx.Module | None) -> nnx.Module:
    inner, own = stored.divide("networks.")
    if not own.keys() <= set(schema.TABLE):
        return _edited_wrapper(stored, like)
    schema.check_table(own, stored.stack)
    if isinstance(like, ResidualTree):
        # Its networks are stacked along a first axis. One of them gives the structure of all.
        parts = take_apart(like.networks)
        like = parts.assemble([leaf[0, ...] for leaf in parts.leaves])
    inner = dataclasses.replace(inner, stack=own["table.low"].shape[:-1])
    networks = _restore(recipe["networks"], inner, like)
    table = {name.removeprefix("table."): column for name, column in own.items()}
    columns = schema.as_columns(recipe.get("columns"))
    model = ResidualTree(networks, columns=columns, **stored.placer.place_all(table))
    if like is None and not stored.stack:  # An inner tree is stacked, and runs only in the outer.
        schema.check_tree_runs(model)
    return model


def _ensemble(recipe: Recipe, stored: Stored, like: nnx.Module | None) -> nnx.Module:
    members = recipe["members"]
    container.MEMBERS.check(len(members))
    inner, own = stored.divide("members.")
    # One network may stand for every member.
    likes = list(like.members) if isinstance(like, Ensemble) else [like] * len(members)
    if len(likes) != len(members):
        raise MismatchError(f"it holds {len(members)} members, but `like` has {len(likes)}.")
    parts = inner.by_first_segment()
    if extra := [*own, *(parts.keys() - set(map(str, range(len(members)))))]:
        raise MismatchError(f"the file holds {checks.listing(extra, 5)}, which no member has.")
    empty = dataclasses.replace(inner, tensors={})  # A member may have no arrays.
    return Ensemble(
        _restore(member, parts.get(str(i), empty), likes[i]) for i, member in enumerate(members)
    )


def _edited_wrapper(stored: Stored, like: nnx.Module | None) -> nnx.Module:
    """A wrapper that was given more variables. Its recipe does not say so."""
    if like is None:
        raise _needs_like("a wrapper or a tree with arrays added")
    return fill(take_apart(like), stored, "`like`")


def _require_same_recipe(recipe: Recipe, like: nnx.Module) -> None:
    """Arrays that fit do not show that the activations, or other options, are the same."""
    own = recipes.describe(like)
    if own == recipe or own["kind"] == "custom":  # A custom model has no options to compare.
        return
    if "graph" in (recipe["kind"], own["kind"]):
        raise MismatchError("it holds other operations than `like` does. Omit like=.")
    if recipe["kind"] != own["kind"] or "options" not in own:
        raise MismatchError(f"it holds {recipe}, but `like` is {own}.")
    held, given = recipe["options"], own["options"]
    names = [name for name in held | given if held.get(name) != given.get(name)]
    # An option that a recipe leaves out is off.
    first, second = (", ".join(f"{n}={o.get(n, False)!r}" for n in names) for o in (held, given))
    what = "an MLP" if own["kind"] == "mlp" else "a GridMLP"
    raise MismatchError(f"it holds {what} with {first}, but `like` has {second}.")


def _warn_if_unedited(held: str, like: nnx.Module) -> None:
    if recipes.for_saving(like)["kind"] in recipes.BY_OPTIONS:
        checks.warn(
            f"The file holds {held}, but `like` is a plain one. Only arrays were saved, "
            "so the loaded model may compute something else. Make the same changes to `like`."
        )


def _needs_like(what: str) -> MismatchError:
    return MismatchError(
        f"it holds {what}, which the library cannot build. Pass a model of the same architecture "
        "and settings as like=."
    )


def _check_length(recipe: Recipe, tensors: NamedArrays) -> None:
    """Even shapes take time to lay out, so a header may not ask for more layers than it brings."""
    if recipe["kind"] in recipes.BY_OPTIONS:
        layers = recipe["options"]["depth"]
    else:  # A LayerNorm may have no arrays.
        steps = recipe.get("steps", ())
        layers = len({s["name"] for s in steps if s["name"] and s["op"] != "layer_norm"})
    if layers > len(tensors):
        raise MismatchError(
            f"its header asks for {layers:,} layers, far more than the {len(tensors)} arrays that "
            "the file holds."
        )
