"""A model from its recipe and its arrays."""

import dataclasses
import reprlib

from flax import nnx

from jaxgrad._base import checks
from jaxgrad._files import limits, recipes, standardized, wrappers
from jaxgrad._files.blueprints import blueprint, check_recipe
from jaxgrad._files.container import NamedArrays
from jaxgrad._files.filling import MismatchError, Stored, fill
from jaxgrad._files.schema import Recipe
from jaxgrad._models.ensemble import Ensemble
from jaxgrad._models.scaling import Standardized
from jaxgrad._models.structure import take_apart
from jaxgrad._models.tree import ResidualTree

_ALTERED = {
    "MLP": "an MLP that was edited or has a function as its activation",
    "Ensemble": "an Ensemble whose members share arrays",
}
"""Why a model of one of the library's own classes has no recipe."""


def restore(recipe: Recipe, stored: Stored, like: nnx.Module | None) -> nnx.Module:
    kind = recipe["kind"]
    if kind == "standardized":
        return _standardized(recipe, stored, like)
    if kind == "tree":
        return _tree(recipe, stored, like)
    if kind == "ensemble":
        return _ensemble(recipe, stored, like)
    if kind not in ("mlp", "chain", "graph", "custom"):
        raise MismatchError(f"it holds an unknown kind of model, {reprlib.repr(kind)}.")

    if like is not None:
        model = fill(take_apart(like), stored, "`like`")
        if kind != "custom" and (own_recipe := recipes.describe(like)) != recipe:
            if "graph" in (kind, own_recipe["kind"]) and own_recipe["kind"] != "custom":
                raise MismatchError("it holds other operations than `like` does. Omit like=.")
            if own_recipe["kind"] != "custom":
                raise MismatchError(_difference(recipe, own_recipe))
        if kind == "custom" and recipe["class"] == "MLP":
            _warn_if_unedited(like)
        return model
    if kind == "custom":
        raise _needs_like(_ALTERED.get(recipe["class"], f"a {recipe['class']}"))
    check_recipe(recipe)
    _check_length(recipe, stored.tensors)
    return fill(blueprint(recipe), stored, "its header")


def _standardized(recipe: Recipe, stored: Stored, like: nnx.Module | None) -> nnx.Module:
    inner, own = stored.divide("model.")
    if not own.keys() <= set(standardized.STATISTICS):
        return _edited_wrapper(stored, like)
    plan = standardized.checked_plan(recipe, own, stored.stack)
    model = restore(recipe["model"], inner, like.model if isinstance(like, Standardized) else like)
    return Standardized(
        model,
        recipe["columns"],
        outputs_were_chosen=False,
        plan=plan,
        **stored.placer.place_all(own),
    )


def _tree(recipe: Recipe, stored: Stored, like: nnx.Module | None) -> nnx.Module:
    inner, own = stored.divide("networks.")
    if not own.keys() <= set(wrappers.TABLE):
        return _edited_wrapper(stored, like)
    wrappers.check_table(own, stored.stack)
    if isinstance(like, ResidualTree):
        parts = take_apart(like.networks)
        like = parts.assemble([leaf[0, ...] for leaf in parts.leaves])
    inner = dataclasses.replace(inner, stack=own["table.low"].shape[:-1])
    networks = restore(recipe["networks"], inner, like)
    table = {name.removeprefix("table."): column for name, column in own.items()}
    columns = wrappers.as_columns(recipe.get("columns"))
    model = ResidualTree(networks, columns=columns, **stored.placer.place_all(table))
    if like is None and not stored.stack:
        wrappers.check_tree_runs(model)
    return model


def _ensemble(recipe: Recipe, stored: Stored, like: nnx.Module | None) -> nnx.Module:
    members = recipe["members"]
    limits.MEMBERS.check(len(members))
    inner, own = stored.divide("members.")
    likes = list(like.members) if isinstance(like, Ensemble) else [like] * len(members)
    if len(likes) != len(members):
        raise MismatchError(f"it holds {len(members)} members, but `like` has {len(likes)}.")
    parts = inner.by_first_segment()
    if extra := [*own, *(parts.keys() - set(map(str, range(len(members)))))]:
        raise MismatchError(f"the file holds {checks.listing(extra, 5)}, which no member has.")
    empty = dataclasses.replace(inner, tensors={})
    return Ensemble(
        restore(member, parts.get(str(i), empty), likes[i]) for i, member in enumerate(members)
    )


def _edited_wrapper(stored: Stored, like: nnx.Module | None) -> nnx.Module:
    """A wrapper that was given more variables. Its recipe does not say so."""
    if like is None:
        raise _needs_like("a wrapper or a tree with arrays added")
    return fill(take_apart(like), stored, "`like`")


def _difference(recipe: Recipe, own: Recipe) -> str:
    if recipe["kind"] != "mlp" or own["kind"] != "mlp":
        return f"it holds {recipe}, but `like` is {own}."
    held, given = recipe["options"], own["options"]
    names = [name for name in held | given if held.get(name) != given.get(name)]
    # An option that a recipe leaves out is off.
    first, second = (", ".join(f"{n}={o.get(n, False)!r}" for n in names) for o in (held, given))
    return f"it holds an MLP with {first}, but `like` has {second}."


def _warn_if_unedited(like: nnx.Module) -> None:
    if recipes.for_saving(like)["kind"] == "mlp":
        checks.warn(
            f"The file holds {_ALTERED['MLP']}, but `like` is a plain one. Only arrays were saved, "
            "so the loaded model may compute something else. Make the same changes to `like`."
        )


def _needs_like(what: str) -> MismatchError:
    return MismatchError(
        f"it holds {what}, which the library cannot build. Pass a model of the same architecture "
        "and settings as like=."
    )


def _check_length(recipe: Recipe, tensors: NamedArrays) -> None:
    """Even shapes take time to lay out, so a header may not ask for more layers than it brings."""
    if recipe["kind"] == "mlp":
        layers = recipe["options"]["depth"]
    elif recipe["kind"] == "graph":
        layers = len(recipe["tensors"])
    else:  # A LayerNorm may have no arrays.
        layers = len({s["name"] for s in recipe["steps"] if s["name"] and s["op"] != "layer_norm"})
    if layers > len(tensors):
        raise MismatchError(
            f"its header asks for {layers:,} layers, far more than the {len(tensors)} arrays that "
            "the file holds."
        )
