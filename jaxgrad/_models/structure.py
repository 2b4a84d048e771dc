"""An NNX module taken apart into a structure and named arrays, and put together in either mode."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.typing import Key

from jaxgrad._base.types import Array, Leaves
from jaxgrad._data.columns import library_of
from jaxgrad._models.layers import Setting

T = TypeVar("T")

EVALUATION_FLAGS = ("deterministic", "use_running_average")
"""Flax's own names, which are true in evaluation mode."""
_TRAINING_FLAGS = ("train", "training", "is_training")

AttributePath = tuple[Key, ...]
KeyKind = Any
"""The generator behind a random key, such as "threefry2x32", or None for any other array."""


@dataclasses.dataclass(frozen=True)
class Parts:
    """A module taken apart. Each list has an entry for each of its arrays."""

    graphdef: nnx.GraphDef[nnx.Module]
    treedef: jax.tree_util.PyTreeDef
    leaves: list[Array]
    """Plain arrays: a random key stands as its bits."""
    key_kinds: tuple[KeyKind, ...]
    """The generator of each leaf that is a random key, and None for the others."""

    @functools.cached_property
    def state(self) -> nnx.State:
        """The variables, with random keys still as their bits."""
        return jax.tree.unflatten(self.treedef, self.leaves)

    @functools.cached_property
    def owners(self) -> list[tuple[AttributePath, nnx.Variable | Array]]:
        """The path and the `nnx.Variable`, or bare array, that each leaf belongs to."""
        flat = nnx.to_flat_state(self.state)
        return [(path, owner) for path, owner in flat for _ in jax.tree.leaves(owner)]

    @functools.cached_property
    def names(self) -> list[str]:
        names = []
        for path, owner in nnx.to_flat_state(self.state):
            name, count = ".".join(map(str, path)), len(jax.tree.leaves(owner))
            if count == 1:
                names.append(name)
            else:  # A variable may hold a whole pytree.
                names += [f"{name}.{i}" for i in range(count)]
        return names

    @functools.cached_property
    def saved(self) -> list[int]:
        """The leaves that a file holds as arrays."""
        return [i for i, (_, owner) in enumerate(self.owners) if not isinstance(owner, Setting)]

    def to_save(self, leaves: Leaves) -> dict[str, Array]:
        return {self.names[i]: leaves[i] for i in self.saved}

    def holding(self, leaves: Sequence[Any]) -> "Parts":
        """The same structure with other arrays, or with their shapes and dtypes."""
        return dataclasses.replace(self, leaves=list(leaves))

    def state_of(self, leaves: Leaves) -> nnx.State:
        return jax.tree.unflatten(self.treedef, with_keys(leaves, self.key_kinds))

    def assemble(self, leaves: Leaves) -> Any:
        """A new module of this structure. It shares no variable with the old one."""
        return nnx.merge(self.graphdef, self.state_of(leaves))

    def in_mode(self, leaves: Leaves, *, training: bool) -> Any:
        """`assemble`, in training mode or in evaluation mode."""
        if graphdef := _graphdef_in_mode(self.graphdef, training=training):
            return nnx.merge(graphdef, self.state_of(leaves))
        model = self.assemble(leaves)
        set_mode(model, training=training)
        return model

    def evaluating(self, leaves: Leaves) -> Any:
        return self.in_mode(leaves, training=False)


def take_apart(model: nnx.Module) -> Parts:
    require_module(model)
    graphdef, state = nnx.split(model, graph=True)
    if not all(map(_is_plain, jax.tree.leaves(state, is_leaf=_is_variable))):
        graphdef, state = nnx.split(nnx.with_vars(model, ref=False, hijax=False), graph=True)
    leaves, treedef = jax.tree.flatten(state)
    return Parts(graphdef, treedef, *without_keys(leaves))


def write_leaves(model: nnx.Module, parts: Parts, leaves: Leaves) -> None:
    """Gives new values to the variables of the model that `parts` came from."""
    values = dict(nnx.to_flat_state(parts.state_of(leaves)))
    for path, variable in nnx.to_flat_state(nnx.state(model, graph=True)):
        if not _is_variable(variable):
            continue  # A bare array is a constant.
        value = values[path].get_raw_value()
        if isinstance(variable.get_raw_value(), jax.Ref):
            variable.get_raw_value()[...] = value
        else:
            variable.set_raw_value(value)


def _is_variable(part: object) -> bool:
    return isinstance(part, nnx.Variable)


def _is_plain(part: nnx.Variable | Array) -> bool:
    """Flax can also keep a variable in a mutable reference, or as a type of JAX's own."""
    return not isinstance(part, nnx.Variable) or not (part.hijax or part.ref)


def is_key(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf.dtype, np.dtype)


def without_keys(leaves: Leaves) -> tuple[list[Array], tuple[KeyKind, ...]]:
    """Arrays that NumPy can hold, and the generator of each one that was a random key."""
    kinds = tuple(jax.random.key_impl(leaf) if is_key(leaf) else None for leaf in leaves)
    plain: list[Array] = []
    for leaf, kind in zip(leaves, kinds, strict=True):
        if kind:
            plain.append(jax.random.key_data(leaf))
        else:  # A variable may hold a Python number.
            plain.append(leaf if hasattr(leaf, "dtype") else np.asarray(leaf))
    return plain, kinds


def with_keys(leaves: Leaves, kinds: Sequence[KeyKind]) -> list[Array]:
    return [
        jax.random.wrap_key_data(jnp.asarray(leaf), impl=kind) if kind else leaf
        for leaf, kind in zip(leaves, kinds, strict=True)
    ]


# Training mode and evaluation mode, in each of the ways that Flax has to switch them.


def set_mode(model: nnx.Module, *, training: bool) -> None:
    """`set_view` on the modules that switch by it, and then `train()` or `eval()`.

    Those come last, because a model may override them to hold a layer in one mode.
    """
    for _, module in nnx.iter_modules(model, graph=True):
        set_view = getattr(type(module), "set_view", None)
        if set_view is not None and not set_view.__module__.startswith("flax."):
            _set_view(module, set_view, training)
    if training:
        model.train()
    else:
        model.eval()


def _graphdef_in_mode(graphdef: nnx.GraphDef[T], *, training: bool) -> nnx.GraphDef[T] | None:
    """`set_mode` on a model's structure, which saves two slow walks over the model itself.

    None unless the mode lies in Flax's plain flags alone, and no class switches it in its own way.
    """
    kinds = {  # Only a node with attributes can hold a flag.
        getattr(node, "type", object)
        for node in graphdef.nodes
        if getattr(node, "num_attributes", 0)
    }
    if not all(map(_switches_plainly, kinds)):
        return None
    attributes = []
    for name, attribute in graphdef.attributes:
        if name in EVALUATION_FLAGS:
            if not isinstance(attribute, nnx.graphlib.Static):
                return None
            attribute = nnx.graphlib.Static(not training)
        attributes.append((name, attribute))
    return dataclasses.replace(graphdef, attributes=attributes)


def _switches_plainly(kind: type) -> bool:
    if not issubclass(kind, nnx.Module):  # A dict may have a key that is named like a flag.
        return kind in (nnx.Rngs, nnx.RngStream)
    methods = [
        getattr(kind, name, None) for name in ("train", "eval", "set_attributes", "set_view")
    ]
    is_flaxs = all(each is None or each.__module__.startswith("flax.") for each in methods)
    return is_flaxs and not any(hasattr(kind, name) for name in (*EVALUATION_FLAGS, "__getattr__"))


def _set_view(module: nnx.Module, set_view: Callable[..., object], training: bool) -> None:
    flags = {
        name: training if name in _TRAINING_FLAGS else not training for name in _flags_of(set_view)
    }
    if not flags:
        return
    try:
        set_view(module, **flags)
    except (TypeError, KeyError, ValueError):
        # One that takes any keyword may still know only some, or need one that is no mode.
        for name, value in flags.items():
            with contextlib.suppress(TypeError, KeyError, ValueError):
                set_view(module, **{name: value})


@functools.lru_cache(256)
def _flags_of(set_view: Callable[..., object]) -> tuple[str, ...]:
    parameters = inspect.signature(set_view).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return tuple(
        name for name in (*EVALUATION_FLAGS, *_TRAINING_FLAGS) if takes_any or name in parameters
    )


# What users pass where a model is expected.


def is_torch_module(model: object) -> bool:
    return library_of(model) == "torch" and hasattr(model, "named_parameters")


def is_one_model(models: object) -> bool:
    """Where a list of models is expected. The libraries' own lists are modules too."""
    is_list = isinstance(models, nnx.List) or type(models).__name__ == "ModuleList"
    return (isinstance(models, nnx.Module) or is_torch_module(models)) and not is_list


def require_module(model: object) -> None:
    if not isinstance(model, nnx.Module):
        hint = " Convert it with from_torch(module, example)." if is_torch_module(model) else ""
        raise TypeError(f"model must be a flax.nnx.Module, but got a {type(model).__name__}.{hint}")
