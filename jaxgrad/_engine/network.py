"""The functional model: an NNX module as pure functions of its arrays."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend import core

from jaxgrad._base import checks
from jaxgrad._base.cache import Cache
from jaxgrad._base.seeds import fixed_key
from jaxgrad._base.settings import full_precision, signature
from jaxgrad._base.types import Array, Leaves, ModelInput, Params, PyTree, Wrt
from jaxgrad._data.columns import library_of
from jaxgrad._data.fields import InputForm, row_count
from jaxgrad._engine import keys
from jaxgrad._engine.jaxprs import fresh_trace
from jaxgrad._engine.objective import BoundObjective, Labelled
from jaxgrad._engine.packing import Packing
from jaxgrad._engine.stock import read_stock
from jaxgrad._engine.stray_state import watched_call
from jaxgrad._models.direct_call import call
from jaxgrad._models.layers import Constant, Setting
from jaxgrad._models.modes import flax_modes, unwrapped, warn_if_undone
from jaxgrad._models.origins import StandIn, stand_ins, write_back
from jaxgrad._models.outputs import as_pytree
from jaxgrad._models.structure import (
    EVALUATION_FLAGS,
    AttributePath,
    Parts,
    set_mode,
    take_apart,
    with_keys,
    without_keys,
    write_leaves,
)
from jaxgrad._models.traits import traits_of

_BatchFunction = Callable[[Leaves, ModelInput], PyTree]


@dataclasses.dataclass(frozen=True)
class ParamSet:
    """Some of a model's parameters: their paths, and their places among its leaves."""

    paths: tuple[str, ...]
    indices: tuple[int, ...]

    def get(self, leaves: Leaves) -> Params:
        return {path: leaves[i] for path, i in zip(self.paths, self.indices, strict=True)}

    def set(self, leaves: Leaves, params: Params) -> list[Array]:
        """A copy of `leaves` with these values for the parameters."""
        result = list(leaves)
        for path, index in zip(self.paths, self.indices, strict=True):
            result[index] = params[path]
        return result


_NO_PARAMS = ParamSet((), ())


@dataclasses.dataclass(frozen=True, eq=False)
class Architecture:
    """What models of one structure share. Its identity is in the keys of their programs."""

    paths: tuple[str, ...]
    kinds: tuple[type, ...]
    outline: Hashable = dataclasses.field(repr=False)
    """All else that they share. With the other fields, it names their programs on disk."""


_ARCHITECTURES = Cache(512)


class Network:
    """A snapshot of a model. `leaves` holds all its arrays, parameters and other state alike.

    For a stock model, the architecture says all that it computes. Any other model can read
    globals, modules and files, so each program over it is also keyed on a fresh trace, by one of
    the `*_key` methods.
    """

    def __init__(self, model: nnx.Module, objective: BoundObjective | None = None) -> None:
        self.traits, self.objective = traits_of(model), objective
        if objective is not None:  # What the model says of its rows and outputs no longer holds.
            self.traits = dataclasses.replace(
                self.traits,
                inputs=objective.inputs,
                draws=self.traits.draws or objective.draws,
                loss_units=None,
                sparse=None,
            )
        self.held: tuple[int, ...] = ()
        """The running statistics that training uses and leaves alone."""
        self.packings: dict[bool, Packing] = {}
        """By `training`, what makes one array of what the model returns, if that is not one."""
        self._takes_rows_alone = False
        self._stand_ins = list(stand_ins(model))
        reading = None if objective else read_stock(model)
        self.is_stock = reading is not None
        if reading is None:
            self.parts = take_apart(model)
            outline = self.parts.key_kinds, signature(self.parts.leaves)
            described = self._describe(self.parts, outline)
            key = described.paths, described.kinds, outline
            self.architecture = _ARCHITECTURES.get(key, lambda: described)
            attributes = self.parts.graphdef.attributes
            flags = [
                getattr(a, "value", None) for name, a in attributes if name in EVALUATION_FLAGS
            ]
        else:
            # Flax's slow walk is made once for an architecture. Later only the arrays are read.
            describe = functools.partial(self._blank, model, reading.key)
            self.architecture, blank = _ARCHITECTURES.get(reading.key, describe)
            self._names = blank.names
            leaves = [reading.variables[name].get_raw_value() for name in blank.names]
            if any(blank.key_kinds):  # Most have no random key, and this runs on every call.
                leaves, _ = without_keys(leaves)
            self.parts = blank.holding(leaves)
            flags = [getattr(layer, flag) for layer, flag in reading.modes]
        self._has_mixed_modes = len({flag for flag in flags if type(flag) is bool}) > 1
        self.leaves = self.parts.leaves
        self._unwatched = set() if self.is_stock else {False, True}
        """The modes, by `training`, in which no call has yet been watched for hidden state."""

    def indices(self, kind: type | tuple[type, ...]) -> list[int]:
        """The leaves that belong to a kind of variable."""
        return [i for i, each in enumerate(self.architecture.kinds) if issubclass(each, kind)]

    def packed(self, packings: dict[bool, Packing]) -> "Network":
        """The network that gives these of the model's outputs."""
        if not (self.traits.draws or self.packings) and all(p.is_bare for p in packings.values()):
            return self
        network, own = copy.copy(self), self.architecture
        network.packings = packings
        # A row's draws, or its loss, must not depend on the chunk that it happens to be in.
        network._takes_rows_alone = self.traits.draws or packings[False].lacks_rows
        # An architecture of its own, since programs are keyed on that.
        key = own.paths, own.kinds, (own.outline, *packings.values())
        network.architecture = _ARCHITECTURES.get(key, lambda: Architecture(*key))
        return network

    def in_raw_units(self) -> "Network":
        """The network whose outputs and targets reach a loss as they are."""
        network = copy.copy(self)
        network.traits = dataclasses.replace(self.traits, loss_units=None)
        return network

    def on_whole_batches(self) -> "Network":
        """The network whose `apply` repeats a batch's scalars, as `train` does."""
        network = copy.copy(self)
        network._takes_rows_alone = False
        return network

    def input_of(self, x: PyTree, y: PyTree) -> PyTree:
        """What `apply` and `train` take. Only an objective is given the targets."""
        return Labelled(y, x) if self.objective and not isinstance(x, Labelled) else x

    def batch(self, x: InputForm, rows: int) -> PyTree:
        """The same as shapes, to trace with."""
        target = self.objective and self.objective.target
        return self.input_of(x.batch(rows), target and target.batch(rows))

    def apply(self, leaves: Leaves, x: ModelInput) -> PyTree:
        """The model in evaluation mode. Once the network is packed, this is one array."""
        if self.packings:
            return self.packings[False].joined(self.outputs(leaves, x))
        return as_pytree(self._call(self.parts.evaluating(leaves), leaves, x))

    def outputs(self, leaves: Leaves, x: ModelInput) -> list[jax.Array]:
        """What `apply` joins."""

        def of_batch(x: ModelInput) -> list[jax.Array]:
            y = self._call(self.parts.evaluating(leaves), leaves, x)
            return self.packings[False].by_rows(y, row_count(x))

        if not self._takes_rows_alone or row_count(x) == 1:
            return of_batch(x)
        return [y[:, 0] for y in jax.vmap(of_batch)(jax.tree.map(lambda a: a[:, None], x))]

    def train(self, leaves: Leaves, x: ModelInput, key: jax.Array) -> tuple[jax.Array, list[Array]]:
        """The model in training mode, and its leaves afterwards. All randomness is from `key`."""
        # The model's generators start afresh, so that a resumed run draws as a whole one would.
        seeded = list(leaves)
        for i in self.indices(nnx.RngKey):
            own = jax.random.fold_in(key, self.parts.saved.index(i))  # As in every release.
            seeded[i] = jax.random.bits(own, leaves[i].shape, jnp.uint32)
        for i in self.indices(nnx.RngCount):
            seeded[i] = jnp.zeros_like(leaves[i])
        model = self.parts.in_mode(seeded, training=True)
        held_layers = set(map(self._layer_of, self.held))
        if held_layers:
            for path, layer in nnx.iter_modules(model):
                if path in held_layers:
                    layer.set_attributes(use_running_average=True, raise_if_not_found=False)
        y = self._call(model, seeded, x, key)
        if packing := self.packings.get(True):
            y = packing.joined(packing.by_rows(y, row_count(x)))

        parts = take_apart(model)  # It may have gained variables, such as intermediates.
        after = dict(zip(parts.names, parts.leaves, strict=True))
        updated = list(leaves)
        for i in self.running_state():
            value = after[self.parts.names[i]]
            if self._layer_of(i) not in held_layers:
                updated[i] = value.astype(leaves[i].dtype)
            elif i in self.held and value is not leaves[i]:
                raise ValueError(
                    f"frozen_stats cannot hold {self.architecture.paths[i]!r}: its layer updates "
                    "it though its use_running_average is True. Take that argument out of its call."
                )
        return y, updated

    def trial_train(self, leaves: Leaves, x: ModelInput) -> tuple[jax.Array, list[Array]]:
        """`train` for a trace or a probe, where any key will do."""
        return self.train(leaves, x, fixed_key())

    def _call(
        self, model: nnx.Module, leaves: Leaves, x: PyTree, key: jax.Array | None = None
    ) -> jax.Array:
        """Training mode has a `key`."""

        def on_rows(model: nnx.Module) -> jax.Array:
            return self.objective(model, x, key) if self.objective else call(model, x)

        if (training := key is not None) not in self._unwatched:
            return on_rows(model)
        y = watched_call(on_rows, model, self.parts.holding(leaves), training=training)
        self._unwatched.discard(training)  # Not before: a trial may fail on its form of rows.
        return y

    def in_loss_units(self, leaves: Leaves, x: ModelInput, values: jax.Array) -> jax.Array:
        """A batch of outputs or targets. The model is built anew, so its arrays are data."""
        units = self.traits.loss_units and traits_of(self.parts.evaluating(leaves)).loss_units
        return values if units is None else units(x, values)

    def running_state(self) -> list[int]:
        """The leaves that a forward pass in training mode may change."""
        fixed = self.indices((nnx.Param, nnx.RngState, Setting))
        return [i for i in self.indices(nnx.Variable) if i not in fixed]

    def write_to(self, model: nnx.Module, leaves: Leaves) -> None:
        """Gives `model` these leaves, and puts it in evaluation mode."""
        self._write(model, self.with_exact_constants(leaves))
        write_back(model)

    def _write(self, model: nnx.Module, leaves: Leaves) -> None:
        reading = read_stock(model) if self.is_stock else None
        if reading is None:
            write_leaves(model, self.parts, leaves)
            set_mode(model, training=False)
            return
        # The same, without Flax's walks over the graph, which take longer than a short run.
        for name, leaf in zip(self._names, with_keys(leaves, self.parts.key_kinds), strict=True):
            reading.variables[name].set_raw_value(leaf)
        for layer, flag in reading.modes:
            if getattr(layer, flag) is not True:
                setattr(layer, flag, True)

    def with_exact_constants(self, leaves: Leaves) -> list[Array]:
        """Puts back each NumPy array of 64 bits that a program has only narrowed."""

        def exact(own: Array, later: Array) -> Array:
            is_narrowed = own.dtype != later.dtype and np.array_equal(
                own.astype(later.dtype), later
            )
            return own if is_narrowed else later

        return [exact(own, later) for own, later in zip(self.leaves, leaves, strict=True)]

    def warn_if_narrowed(self) -> None:
        for path, leaf in zip(self.architecture.paths, self.leaves, strict=True):
            if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iu":
                dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
                if not np.array_equal(leaf.astype(dtype), leaf):
                    checks.warn(
                        f"The model's {path!r} holds integers that do not fit in {dtype}, so its "
                        "calls see other values. Enable 64 bits with jax_enable_x64."
                    )

    def warn_if_modes_are_undone(self, model: nnx.Module, *, training: bool) -> None:
        """For `model`, which this was made of."""
        held = {self.architecture.paths[i].rpartition(".")[0] for i in self.held}
        for prefix, _, origin in self._stand_ins:
            warn_if_undone(prefix, origin.modes, training=training, held=held)
        # Flax's walks are slow, and most models are in one mode throughout.
        if self._has_mixed_modes:
            for prefix, inner in unwrapped(model):
                modes_of = functools.partial(flax_modes, inner)
                warn_if_undone(prefix, modes_of, training=training, held=held)

    def trace_forward(self, x: InputForm, rows: int) -> tuple[core.ClosedJaxpr, PyTree]:
        """The trace of `apply` on a batch, and the shape of what it returns."""
        return self._trace(self.apply, x, rows)

    def forward_key(self, x: InputForm, rows: int) -> Hashable:
        """What `apply` computes now, on a batch of this size."""
        return None if self.is_stock else keys.of_trace(self.trace_forward(x, rows)[0])

    def gradient_key(self, x: InputForm, wrt: ParamSet) -> Hashable:
        """What `apply` and its gradient compute now on one row, by custom rules too."""
        return self._gradient_key(lambda leaves, x: (self.apply(leaves, x), None), wrt, x, 1)

    def training_key(self, x: InputForm, rows: int, wrt: ParamSet = _NO_PARAMS) -> Hashable:
        """What `train` and its gradient compute now, on a batch of this size."""
        return self._gradient_key(self.trial_train, wrt, x, rows)

    def _gradient_key(
        self, function: _BatchFunction, wrt: ParamSet, x: InputForm, rows: int
    ) -> Hashable:
        """Tracing a gradient takes several times as long, and most functions do not need it."""
        if self.is_stock:
            return None
        trace, _ = self._trace(function, x, rows)
        if (rules := keys.library_rules(trace)) is not None:
            return keys.of_trace(trace), rules
        trace, _ = self._trace(_with_gradient(function, wrt), x, rows)
        return keys.of_trace(trace)

    def _trace(
        self, function: _BatchFunction, x: InputForm, rows: int
    ) -> tuple[core.ClosedJaxpr, PyTree]:
        with full_precision():
            return fresh_trace(function, self.leaves, self.batch(x, rows))

    def parameters(self, wrt: Wrt) -> ParamSet:
        """The parameters that `wrt` names, in the model's order."""
        every = self._finder("wrt", nnx.Param)
        if not every.among:
            raise ValueError(
                "The model has no nnx.Param to take gradients by. In a PyTorch module, that is a "
                "parameter with requires_grad=True that the output depends on."
            )
        if wrt is None:
            return self.param_set(every.among)
        chosen: set[int] = set()
        for item in _items_of(wrt):
            if not (matches := every.find(item)):
                message = (
                    f"wrt={_shown(item)} matches no parameter. The paths are {every.listing()}."
                )
                if self._finder("wrt", Constant).find(item):
                    message += " It is frozen, as by requires_grad=False in PyTorch."
                raise ValueError(message)
            chosen |= matches
        return self.param_set(sorted(chosen))

    def param_set(self, indices: Sequence[int]) -> ParamSet:
        return ParamSet(tuple(self.architecture.paths[i] for i in indices), tuple(indices))

    def with_frozen_stats(self, frozen_stats: bool | Wrt) -> "Network":
        """The network whose `train` keeps these layers' running statistics."""
        if frozen_stats is None or frozen_stats is False:
            return self
        every = self._finder("frozen_stats", nnx.BatchStat)
        network = copy.copy(self)
        if frozen_stats is True:
            network.held = tuple(every.among)
            return network
        layers: set[AttributePath] = set()
        for item in _items_of(frozen_stats):
            if not (matches := every.find(item)):
                raise ValueError(
                    f"frozen_stats={_shown(item)} matches no running statistics. The model has "
                    f"{every.listing() or 'none'}."
                )
            layers.update(map(self._layer_of, matches))
        # A layer has one mode, so to name its mean is to hold its variance too.
        network.held = tuple(i for i in every.among if self._layer_of(i) in layers)
        return network

    def _layer_of(self, index: int) -> AttributePath:
        path, _ = self.parts.owners[index]
        return path[:-1]

    def _finder(self, option: str, kind: type) -> "_Finder":
        paths, wrappers = self.architecture.paths, len(self.traits.wrapper_path)
        return _Finder(option, self.indices(kind), paths, self.parts, wrappers, self._stand_ins)

    def _describe(self, parts: Parts, outline: Hashable) -> Architecture:
        prefix = "".join(f"{name}." for name in self.traits.wrapper_path)
        return Architecture(
            paths=tuple(name.removeprefix(prefix) for name in parts.names),
            kinds=tuple(type(owner) for _, owner in parts.owners),
            outline=outline,
        )

    def _blank(self, model: nnx.Module, outline: Hashable) -> tuple[Architecture, Parts]:
        """What all stock models like this one share, with shapes in place of its arrays."""
        parts = take_apart(model)
        shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in parts.leaves]
        return self._describe(parts, outline), parts.holding(shapes)


def _with_gradient(function: _BatchFunction, wrt: ParamSet) -> _BatchFunction:
    """For a function that returns outputs and anything else."""

    def both(leaves: Leaves, x: ModelInput) -> PyTree:
        def outputs(params: Params) -> PyTree:
            return function(wrt.set(leaves, params), x)

        y, vjp, rest = jax.vjp(outputs, wrt.get(leaves), has_aux=True)
        # Only the trace is wanted, so any cotangent of the right shape will do.
        gradient = vjp(y) if jnp.issubdtype(y.dtype, jnp.inexact) else None
        return y, gradient, rest

    return both


@dataclasses.dataclass(frozen=True)
class _Finder:
    """Finds the arrays that the user means, by a path, a filter or one of PyTorch's objects."""

    option: str
    """What errors call the request."""
    among: Sequence[int]
    """The leaves that it looks at."""
    paths: Sequence[str]
    parts: Parts
    wrappers: int
    """How many segments of an attribute path lead to the user's own model."""
    stand_ins: Sequence[StandIn]

    def find(self, item: Wrt) -> set[int]:
        is_torch = library_of(item) == "torch"
        if isinstance(item, str) or (is_torch and self.stand_ins):
            own = self._in_origins(item)
            return {i for i in self.among if self.paths[i] in own or _names(item, self.paths[i])}
        is_layer = isinstance(item, nnx.Module | nnx.Variable) or is_torch
        if is_layer or not (callable(item) or item is ... or isinstance(item, list | tuple)):
            raise TypeError(
                f"{self.option} must be a dotted path, a list of paths or an NNX filter, but got a "
                f"{type(item).__name__}. The paths are {self.listing()}."
            )
        predicate = nnx.filterlib.to_predicate(item)
        return {i for i in self.among if predicate(*self._as_in_users_model(i))}

    def _as_in_users_model(self, index: int) -> tuple[AttributePath, nnx.Variable | Array]:
        path, owner = self.parts.owners[index]
        return path[self.wrappers :], owner

    def listing(self) -> str:
        return checks.listing(self.paths[i] for i in self.among)

    def _in_origins(self, item: Wrt) -> set[str]:
        found = set()
        for prefix, _, origin in self.stand_ins:
            if not isinstance(item, str) or item.startswith(prefix):
                part = item.removeprefix(prefix) if isinstance(item, str) else item
                found |= {prefix + path for path in origin.paths(part)}
        return found


def _items_of(request: Wrt) -> Sequence[Wrt]:
    # An empty list is one item, which matches nothing and so is refused.
    return request if isinstance(request, list | tuple) and request else [request]


def _shown(item: Wrt) -> str:
    """A tensor or a module would print in full."""
    return f"<{type(item).__name__}>" if library_of(item) == "torch" else repr(item)


def _names(item: Wrt, path: str) -> bool:
    """Whole segments from the start. PyTorch's `weight` also names Flax's words for it."""
    if not isinstance(item, str):
        return False
    layer, dot, leaf = path.rpartition(".")
    is_weight = leaf in ("kernel", "scale", "embedding") and item == f"{layer}{dot}weight"
    return is_weight or f"{path}.".startswith(f"{item}.")
