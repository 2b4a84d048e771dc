"""A PyTorch model as a graph of operations, with its tensors under PyTorch's own names."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxgrad._aten.ir import Definition, GraphInput, Tensor
from jaxgrad._aten.ops.dtypes import dtype_named, is_float, narrowed
from jaxgrad._aten.run import is_random, owner, run
from jaxgrad._aten.traits import traits_of_graph
from jaxgrad._base import checks
from jaxgrad._base.seeds import fixed_key
from jaxgrad._base.types import Array, ArrayData, External, PyTree
from jaxgrad._data.columns import to_numpy
from jaxgrad._models import layers, origins
from jaxgrad._models.chain import Group, at_path
from jaxgrad._models.direct_call import as_batch, by_name
from jaxgrad._models.outputs import places_in, together
from jaxgrad._models.structure import EVALUATION_FLAGS
from jaxgrad._models.traits import Traits

_KINDS: dict[str, type[nnx.Variable]] = {"parameter": nnx.Param, "statistic": nnx.BatchStat}
_RESERVED = (*EVALUATION_FLAGS, "_definition", "_stream", "set_view")


class Graph(origins.MayStandIn):
    """Runs `definition` over `arrays`, which are by path. It starts in evaluation mode."""

    def __init__(self, definition: Definition, arrays: Mapping[str, Array]) -> None:
        self._definition = definition
        self.deterministic = True
        for tensor in definition.tensors:
            kind = _KINDS.get(tensor.kind, layers.Constant)
            self._attach(tensor, kind(_conformed(tensor, arrays[tensor.path])))
        if definition.training is not None and is_random(definition.training):
            self._stream = nnx.RngStream(0, tag="dropout")

    def __call__(self, /, x: ArrayData | None = None, **inputs: ArrayData) -> PyTree:
        # The module may now compute something else. A traced call has the weights it was given.
        if not any(isinstance(each, jax.core.Tracer) for each in by_name(x, inputs).values()):
            origins.refresh(self, training=False)
        definition = self._definition
        program = definition.evaluation if self.deterministic else definition.training
        if program is None:
            raise ValueError("The model was converted for evaluation alone. Call model.eval().")
        batch, key = self._inputs(x, inputs), None
        if is_random(program):
            key = key_of(batch.values()) if self.deterministic else self._stream()
        y = run_on(self, functools.partial(run, program), batch, key)
        if program.form is None:
            return y
        return together(program.form, dict(zip(places_in(program.form), y, strict=True)).get)

    def __getstate__(self) -> dict[str, object]:
        """A pickle holds the weights that the module has now."""
        origins.refresh_for_copy(self)
        return super().__getstate__()

    def _inputs(self, x: ArrayData | None, keywords: dict[str, ArrayData]) -> dict[str, jax.Array]:
        inputs, given = self._definition.inputs, by_name(x, keywords)
        names = [each.name for each in inputs]
        if len(inputs) == 1 and list(given) == ["x"]:
            given = {names[0]: given["x"]}
        if given.keys() != set(names):
            wanted = "one array"
            if self._definition.takes_keywords:
                wanted = f"the inputs {checks.listing(names)} by name"
            raise TypeError(f"The model takes {wanted}, but got {checks.listing(given)}.")
        return {each.name: self._batch(each, given[each.name]) for each in inputs}

    def _batch(self, input: GraphInput, x: ArrayData) -> jax.Array:
        dtype = dtype_named(input.dtype)
        what = f"The input {input.name!r}" if self._definition.takes_keywords else "The model"
        if is_float(dtype):
            keyword = input.name if self._definition.takes_keywords else None
            batch: Array = as_batch(self, x, keyword)
        else:  # Ids stay integers, and on the host until they are known to fit.
            batch = x if isinstance(x, jax.Array) else to_numpy(input.name, x)
        if batch.ndim == 0 or batch.shape[1:] != input.shape:
            raise ValueError(
                f"{what} takes rows of shape {input.shape}, as it was converted with, but got "
                f"rows of shape {batch.shape[1:]}."
            )
        if is_float(batch.dtype) and not is_float(dtype):
            raise TypeError(f"{what} takes {input.dtype}, but got {batch.dtype}.")
        if isinstance(batch, np.ndarray) and not np.array_equal(batch.astype(dtype), batch):
            raise ValueError(f"{what} takes {input.dtype}, but some values do not fit in {dtype}.")
        return _as_dtype(batch, dtype)

    def _held_layers(self) -> set[str]:
        tensors = self._definition.tensors
        norms = {owner(each.path) for each in tensors if each.kind == "statistic"}
        return {path for path in norms if at_path(self, path).use_running_average}

    def _attach(self, tensor: Tensor, variable: nnx.Variable) -> None:
        owner: nnx.Module = self
        *groups, last = tensor.path.split(".")
        for key in groups:
            if not isinstance(vars(owner).get(key), Group):
                _add(owner, key, Group(), tensor.path)
            owner = vars(owner)[key]
        _add(owner, last, variable, tensor.path)
        if tensor.kind == "statistic":
            owner.use_running_average = True  # type: ignore[attr-defined]

    def _traits(self) -> Traits:
        return traits_of_graph(self._definition, layers.default_float())

    def _summary(self) -> str:
        inputs = ", ".join(f"{each.name}{list(each.shape)}" for each in self._definition.inputs)
        return f"{inputs} > {len(self._definition.evaluation.nodes):,} operations"


def run_on(
    graph: Graph, run_program: Callable, given: Mapping[str, Array], key: jax.Array | None
) -> PyTree:
    """Hands `run` the graph's tensors and `given`, and updates those that the program changes."""
    # Tensors follow JAX's setting as it is now, which may not be the one they were made under.
    tensors = graph._definition.tensors
    own = {each.path: _conformed(each, at_path(graph, each.path)[...]) for each in tensors}
    held = frozenset(() if graph.deterministic else graph._held_layers())
    y, updates = run_program({**own, **given}, key, held=held)
    for path, value in updates.items():
        variable = at_path(graph, path)
        variable.set_value(value.astype(variable.dtype))
    return y


def key_of(arrays: Iterable[jax.Array]) -> jax.Array:
    """A hash, so that the same inputs always get the same draws, and others get others."""
    key = fixed_key()
    for array in arrays:
        values = jax.lax.stop_gradient(array).astype(np.float32).ravel()
        bits = jax.lax.bitcast_convert_type(values, np.uint32)
        # A sum of integers is the same in any order. Small whole numbers differ in their top bits.
        factors = np.random.default_rng(0).integers(2**32, size=bits.size, dtype=np.uint32) | 1
        key = jax.random.fold_in(key, jnp.sum((bits ^ bits >> 16) * factors, dtype=np.uint32))
    return key


def _add(owner: nnx.Module, key: str, child: nnx.Module | nnx.Variable, path: str) -> None:
    if not key or key in _RESERVED or key.startswith("_pytree__") or hasattr(owner, key):
        raise ValueError(f"The name {key!r} in {path!r} is taken by Flax. Rename the layer.")
    setattr(owner, key, child)


def _as_dtype(array: Array, dtype: np.dtype) -> jax.Array:
    if isinstance(array, jax.Array):
        return array.astype(dtype)
    # A copy, which torch cannot change. `jnp.asarray` would compile a program for each shape.
    return jax.device_put(narrowed(np.asarray(array), dtype))


def _conformed(tensor: Tensor, array: Array) -> jax.Array:
    if array.shape != tensor.shape:
        raise ValueError(f"{tensor.path!r} must have shape {tensor.shape}, not {array.shape}.")
    return _as_dtype(array, dtype_named(tensor.dtype))


def graph_with(definition: Definition, arrays: Mapping[str, Array]) -> Graph:
    """`Graph(definition, arrays)` in a fraction of the time: a module needs one for each call.

    Flax inspects every attribute as it is set. Here they are copied from a graph that has passed.
    """

    def own(tensor: Tensor) -> Array:
        array, dtype = arrays[tensor.path], dtype_named(tensor.dtype)
        return array.astype(dtype) if isinstance(array, jax.Array) else narrowed(array, dtype)

    values = jax.device_put({tensor.path: own(tensor) for tensor in definition.tensors})

    def filled(blank: External, prefix: str) -> External:
        node = object.__new__(type(blank))
        vars(node).update(vars(blank))
        vars(node)["_pytree__state"] = vars(Group())["_pytree__state"]  # It knows its own trace.
        for name, child in vars(blank).items():
            if type(child) is Group:
                vars(node)[name] = filled(child, f"{prefix}{name}.")
            elif prefix + name in values:
                vars(node)[name] = type(child)(values[prefix + name])
            elif name == "_stream":
                vars(node)[name] = nnx.clone(child)
        return node

    return filled(_blank(definition), "")


@functools.lru_cache(64)
def _blank(definition: Definition) -> Graph:
    """Its tensors hold nothing."""
    empty = tuple(dataclasses.replace(each, shape=(0,)) for each in definition.tensors)
    with jax.ensure_compile_time_eval():
        blank = Graph(
            dataclasses.replace(definition, tensors=empty), {t.path: np.empty(0) for t in empty}
        )
    blank._definition = definition
    return blank


def definition_of(graph: Graph) -> Definition:
    """A function, because every public name of a model is promised to users."""
    return graph._definition


def arrays_of(graph: Graph) -> dict[str, Array]:
    """By path, in the module's own order."""
    return {each.path: at_path(graph, each.path)[...] for each in graph._definition.tensors}
