"""Runs a program, as a pure function of its inputs and tensors."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._aten.exact import exact_nodes, exactly
from jaxgrad._aten.ir import DERIVATIVE, Argument, OpNode, Ref, Subgraph, instances_in
from jaxgrad._aten.ops import OPERATIONS
from jaxgrad._aten.ops.dtypes import is_float, missing
from jaxgrad._aten.ops.floats import settled
from jaxgrad._aten.ops.norms import TRACKING
from jaxgrad._aten.ops.table import Value
from jaxgrad._base.types import Array, PyTree
from jaxgrad._data.fields import any_in_row

_RATES = ("p", "dropout", "dropout_p")
"""What the operations with dropout call its probability."""
_STATISTICS = ("running_mean", "running_var")

_READS = frozenset("index _unsafe_index index_select gather take_along_dim".split())
_GROWING = frozenset("add sub rsub mul pow sum prod cumsum cumprod _to_copy".split())
_SHIFTS = frozenset(["bitwise_left_shift", "__lshift__"])
_DIVISIONS = frozenset("div floor_divide fmod remainder".split())
_BEYOND_ROUNDING = 2.0**16
"""float32 rounds an int32 by at most 64, and an overflow changes it by far more."""


class _Computed(NamedTuple):
    result: Value
    statistics: dict[str, jax.Array]
    """A norm's new ones."""
    fault: jax.Array | None


def run(
    program: Subgraph,
    values: Mapping[str, Array],
    key: jax.Array | None = None,
    *,
    dropout: bool = True,
    held: Container[str] = (),
    watch: Callable[[OpNode, Value], None] | None = None,
) -> tuple[PyTree, dict[str, jax.Array]]:
    """The output or a tuple of them, and the new value of each tensor that changed.

    Args:
        program: What to compute.
        values: The inputs by name and the tensors by path.
        key: For a random program.
        dropout: If false, dropout is the identity and needs no key.
        held: Layers whose norms use their running statistics, and whose tensors do not change.
        watch: Is given each node and its result.
    """
    known: dict[str, Value] = {name: jnp.asarray(array) for name, array in values.items()}
    changed: dict[str, Value] = {}
    faults = []
    # The trial of a file hands over one node at a time, and asks only for shapes.
    exact = exact_nodes(program.nodes) if isinstance(program.nodes, tuple) else set()

    def compute(place: int, node: OpNode, known: Mapping[str, Value]) -> _Computed:
        if node.op == DERIVATIVE:
            return _Computed(_derivative(node, program.nodes[:place], known, compute), {}, None)
        arguments = _arguments(node, known)
        statistics = _track(node, arguments, held) if node.op in TRACKING else {}
        is_drawn = needs_key(node) if dropout else is_draw(node)
        # Keys go by the node's place, so a graph with other nodes draws other numbers.
        own_key = _key_for(place, key) if is_drawn else None
        if node.name in exact:
            result = _rounded_if_half(exactly(node.op, arguments))
        else:
            result = _rounded_if_half(OPERATIONS[node.op](arguments, own_key))
        return _Computed(result, statistics, _fault_in(node.op, arguments, result))

    for place, node in enumerate(program.nodes):
        try:
            known[node.name], statistics, fault = compute(place, node, known)
        except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError) as error:
            # A graph may come from a file, so any misfit is a ValueError that names its place.
            layer = f" in layer {node.layer!r}" if node.layer else ""
            raise ValueError(f"The operation {node.op!r}{layer} failed. {error}") from error
        known |= statistics  # A layer that is called twice goes on from its first update.
        changed |= {path: new for path, new in statistics.items() if path in values}
        if fault is not None:
            faults.append(fault)
        if watch is not None:
            watch(node, known[node.name])
    changed |= {
        path: _single(new, known) for path, new in program.updates if owner(path) not in held
    }
    updates = {path: jax.lax.stop_gradient(jnp.asarray(new)) for path, new in changed.items()}
    outputs = [_marked(jnp.asarray(_single(each, known)), faults) for each in program.outputs]
    return outputs[0] if isinstance(program.output, Ref) else tuple(outputs), updates


def _derivative(
    node: OpNode,
    earlier: Sequence[OpNode],
    known: Mapping[str, Value],
    compute: Callable[[int, OpNode, Mapping[str, Value]], _Computed],
) -> jax.Array:
    """Runs the nodes from the input to the outputs once more, which XLA merges with the first run.

    They keep their places, and so their dropout. What they would make of statistics is dropped.
    """
    input, outputs = node.given["input"], node.given["outputs"]
    needed, moved = set(outputs), {input}
    for each in reversed(earlier):
        if Ref(each.name) in needed:
            needed.update(each.refs)

    def outputs_at(value: jax.Array) -> list[PyTree]:
        values = {**known, input.name: value}
        for place, each in enumerate(earlier):
            if Ref(each.name) in needed and not moved.isdisjoint(each.refs):
                moved.add(Ref(each.name))
                values[each.name] = compute(place, each, values).result
        return [values[ref.name] for ref in outputs]

    results, pull_back = jax.vjp(outputs_at, known[input.name])
    weights: list[PyTree] = [
        1 if ref is None else known[ref.name] for ref in node.given["grad_outputs"]
    ]
    return pull_back([jnp.full_like(*pair) for pair in zip(results, weights, strict=True)])[0]


def owner(path: str) -> str:
    """The layer that holds a tensor."""
    return path.rpartition(".")[0]


def is_random(program: Subgraph) -> bool:
    return any(map(needs_key, program.nodes))


def needs_key(node: OpNode) -> bool:
    return drops_out(node.given) if _key_name(node) == "dropout_rng" else is_draw(node)


def is_draw(node: OpNode) -> bool:
    """Whether it is a random array, rather than dropout."""
    return _key_name(node) == "rng"


def _key_name(node: OpNode) -> str | None:
    return None if node.op == DERIVATIVE else OPERATIONS[node.op].key_name


def drops_out(given: Mapping[str, object]) -> bool:
    """Recurrent layers and attention count as random, but draw nothing with their dropout off."""
    return given.get("train") is not False and any(given.get(name) for name in _RATES)


def refs_in(*arguments: object) -> list[Ref]:
    return instances_in(Ref, *arguments)


def statistics_of(node: OpNode) -> list[Ref]:
    """A norm's running mean and variance, if it has them."""
    return refs_in(*map(node.given.get, _STATISTICS))


def updates_statistics(node: OpNode) -> bool:
    return bool(statistics_of(node) and node.given[TRACKING[node.op].flag])


def _key_for(place: int, key: jax.Array | None) -> jax.Array:
    if key is None:
        raise ValueError("It is random, and there is no key.")
    return jax.random.fold_in(key, np.uint32(place))


def _arguments(node: OpNode, known: Mapping[str, Value]) -> dict:
    if node.op == "getitem":  # It alone may take several results at once.
        return {name: known[v.name] if isinstance(v, Ref) else v for name, v in node.arguments}
    return {name: _resolved(value, known) for name, value in node.arguments}


def _resolved(argument: Argument, known: Mapping[str, Value]) -> object:
    if isinstance(argument, tuple):
        return tuple(_resolved(item, known) for item in argument)
    return _single(argument, known) if isinstance(argument, Ref) else argument


def _single(ref: Ref, known: Mapping[str, Value]) -> Value:
    if isinstance(known[ref.name], tuple):
        raise ValueError(f"{ref.name!r} is several results, where one is needed.")
    return known[ref.name]


def _track(node: OpNode, arguments: dict, held: Container[str]) -> dict[str, jax.Array]:
    """A norm's new running statistics. If they are held, it is switched to using them."""
    flag, measure = TRACKING[node.op]
    refs = statistics_of(node)
    if not refs or not arguments[flag]:
        return {}
    if owner(refs[0].name) in held:
        arguments[flag] = False
        return {}
    statistics, seen = {}, measure(jax.lax.stop_gradient(arguments["input"]))
    for ref, name, new in zip(refs, _STATISTICS, seen, strict=True):
        old = arguments[name]
        statistics[ref.name] = (old + arguments["momentum"] * (new - old)).astype(old.dtype)
    return statistics


def _rounded_if_half(result: Value) -> Value:
    """XLA would carry on in 32 bits, and on a GPU drops `x.bfloat16().float()` altogether."""
    is_half = isinstance(result, jax.Array) and result.dtype in (jnp.float16, jnp.bfloat16)
    return settled(result) if is_half else result  # type: ignore[arg-type]


def _fault_in(op: str, arguments: Mapping, result: Value) -> jax.Array | None:
    """A mask of the integers or booleans that are not PyTorch's, or None if there can be none.

    PyTorch raises for an index out of range or a divisor of 0, and its integers have 64 bits. A
    float shows such a fault by itself, as NaN, but an integer or a boolean cannot. So the operation
    is repeated in floats.
    """
    if not isinstance(result, jax.Array) or is_float(result.dtype):
        return None
    if op in _DIVISIONS:
        is_zero = arguments["other"] == 0
        return None if is_zero is False else jnp.broadcast_to(is_zero, result.shape or (1,))
    if result.ndim == 0:
        return None
    if op in _READS:
        # The same read of floats gives NaN exactly where an index is out of range.
        zeros = jnp.zeros(arguments["input"].shape, np.float32)
        return jnp.isnan(OPERATIONS[op]({**arguments, "input": zeros}))  # type: ignore[arg-type]
    if op == "one_hot":
        # Its codes are 0 and 1, and `missing` is negative.
        return result < 0
    # Only int32 may stand for PyTorch's int64. The narrower types wrap there too.
    if result.dtype != np.int32 or op not in _GROWING | _SHIFTS:
        return None
    wide: dict = {name: _as_float(value) for name, value in arguments.items() if name != "dtype"}
    if op in _SHIFTS:
        exact = wide["input"] * 2.0 ** wide["other"]
    else:
        exact = jnp.asarray(OPERATIONS[op](wide))
    # PyTorch's own cast of an infinity is arbitrary, so a model that makes one masks it out.
    return jnp.isfinite(exact) & (jnp.abs(exact - result.astype(np.float32)) > _BEYOND_ROUNDING)


def _marked(output: jax.Array, faults: Sequence[jax.Array]) -> jax.Array:
    """`output`, with `missing` in the rows at fault. A fault that has no rows spoils them all."""
    if not faults:
        return output
    rows = jnp.zeros(output.shape[:1], bool)
    for fault in faults:
        rows |= any_in_row(fault) if fault.shape[:1] == rows.shape else fault.any()
    rows = rows.reshape(rows.shape + (1,) * (output.ndim - 1))
    if not is_float(output.dtype):
        return jnp.where(rows, missing(output.dtype), output)
    return output * jnp.where(rows, np.nan, 1).astype(output.dtype)  # Its gradient is NaN too.


def _as_float(value: object) -> object:
    return value.astype(np.float32) if isinstance(value, jax.Array) else value
