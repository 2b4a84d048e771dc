"""What can be told of a graph without running it."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import numpy as np

from jaxgrad._aten.ir import Definition, GraphInput, OpNode, Ref, Subgraph
from jaxgrad._aten.ops import OPERATIONS, pointwise
from jaxgrad._aten.ops.dtypes import dtype_named, is_float
from jaxgrad._aten.run import is_draw, refs_in, statistics_of, updates_statistics
from jaxgrad._base.types import Batch
from jaxgrad._data.fields import Constraint, Field, Fields, Ids
from jaxgrad._models.outputs import Place, places_in
from jaxgrad._models.traits import Traits

_RESHAPES = frozenset(
    "alias clone view _unsafe_view squeeze unsqueeze permute expand flip repeat".split()
)
"""Operations whose result holds every element of their input, and nothing else."""
_CASTS = frozenset({"alias", "clone", "detach", "_to_copy"})
_KEEPS_VALUES = _RESHAPES | {"detach", "dropout", "feature_dropout", "_to_copy", "select", "slice"}
WHOLE_AXIS = [0, 2**63 - 1, 1]
"""The start, end and step that PyTorch makes of `:`."""

SOFTMAXES = {"softmax", "_softmax", "log_softmax", "_log_softmax", "_safe_softmax"}
ELEMENTWISE = {"alias", "clone", "detach", "_to_copy", "dropout", "feature_dropout"} | {
    name
    for name, operation in OPERATIONS.items()
    if operation.function.__module__ == pointwise.__name__
}
WITH_WEIGHTS = {"linear", "conv1d", "conv2d", "conv3d", "group_norm", "layer_norm", "rms_norm"}
POOLS = {
    f"{kind}_pool{sides}d": sides for kind in ("max", "avg", "adaptive_avg") for sides in (1, 2, 3)
}


@dataclasses.dataclass(frozen=True)
class _Flags:
    """The constraint on an input of booleans, to which any other number would be true."""

    @property
    def message(self) -> str:
        return "The model takes booleans there, so values must be 0 or 1."

    def violations(self, values: Batch) -> Batch:
        return (values != 0) & (values != 1)


@dataclasses.dataclass(frozen=True)
class _ColumnIds:
    """The constraint on an input whose columns are looked up in tables of their own."""

    counts: tuple[float, ...]
    """For each place on the last axis, the size of its table, or infinity if it has none."""

    @property
    def message(self) -> str:
        sizes = {column: int(n) for column, n in enumerate(self.counts) if n < math.inf}
        return (
            "The model looks it up in an embedding, so an id must be at least 0 and below that "
            f"table's size. By column, the sizes are {sizes}."
        )

    def violations(self, values: Batch) -> Batch:
        counts = np.array(self.counts)[None]
        if counts.size > 1 and values.shape[1:][-1:] != (counts.size,):
            return values > math.inf  # None: it is a window's series, whose steps are the columns.
        # A cast to integers rounds towards zero, so -0.5 is the id 0.
        lows, columns = np.where(counts < math.inf, -1, -math.inf), values.reshape(-1, counts.size)
        return ((columns <= lows) | (columns >= counts)).reshape(values.shape)


@functools.lru_cache(64)
def traits_of_graph(definition: Definition, default_float: np.dtype) -> Traits:
    """The dtypes follow `default_float`, which is an argument for the sake of the cache."""
    limits, fields = id_limits(definition), {}
    for each in definition.inputs:
        dtype = dtype_named(each.dtype)
        constraint: Constraint | None = None
        if each.dtype == "bool":
            constraint = _Flags()
        elif each.name in limits and not is_float(dtype):
            constraint = Ids(limits[each.name])
        else:
            constraint = _column_ids(definition, each)
        # Floats that the model casts to integers, as in `embedding(x.long())`.
        holds_ids = is_float(dtype) and _makes_integers(definition.evaluation, each.name)
        fields[each.name] = Field(each.shape, dtype, constraint, holds_ids)
    return Traits(
        inputs=Fields.of(fields) if definition.takes_keywords else next(iter(fields.values())),
        may_mix_rows=not _keeps_rows_apart(definition),
        path_order=tuple(tensor.path for tensor in definition.tensors),
        last_op=_last_op(definition.evaluation),
        draws=_draws(definition.evaluation),
    )


def id_limits(definition: Definition) -> dict[str, int]:
    """For each input that is looked up whole, the number that its ids must stay below."""
    inputs = {each.name for each in definition.inputs}
    limits: dict[str, int] = {}
    for name, limit in _lookups(definition):
        if name in inputs:
            # An input that is looked up in several tables must fit the smallest.
            limits[name] = min(limit, limits.get(name, limit))
    return limits


def label_lookups(program: Subgraph, name: str) -> Iterator[tuple[OpNode, int]]:
    """Each `gather` by which `nll_loss` takes an input's labels, and the label that it ignores."""
    nodes, through = {node.name: node for node in program.nodes}, _RESHAPES | _CASTS

    def behind(ref: object, op: str) -> dict:
        node = nodes.get(str(_source(ref, nodes, through)))
        return node.given if node and node.op == op else {}

    for node in program.nodes:
        # It is `where(labels != ignored, labels, 0)`.
        choice = behind(node.given["index"], "where") if node.op == "gather" else {}
        test = behind(choice.get("condition"), "ne")
        sources = {_source(each.get("input"), nodes, through) for each in (choice, test)}
        if sources == {name} and type(test["other"]) is int:
            yield node, test["other"]


def changing(definition: Definition) -> list[str]:
    """The tensors that training can change."""
    paths = [each.path for each in definition.tensors if each.kind == "parameter"]
    if definition.training is not None:
        norms = filter(updates_statistics, definition.training.nodes)
        paths += [ref.name for node in norms for ref in statistics_of(node)]
        paths += [path for path, _ in definition.training.updates]
    return list(dict.fromkeys(paths))


def _source(ref: object, nodes: dict[str, OpNode], through: frozenset[str]) -> str | None:
    """The name that `ref` leads back to, past the operations `through`."""
    while isinstance(ref, Ref) and ref.name in nodes and nodes[ref.name].op in through:
        given = nodes[ref.name].given
        if given.get("dtype") in ("bool", "uint8", "int8", "int16"):  # These change values.
            break
        ref = given["input"]
    return ref.name if isinstance(ref, Ref) else None


def _makes_integers(program: Subgraph, name: str) -> bool:
    """Whether some elements of an input are cast to integers as they are."""
    nodes = {node.name: node for node in program.nodes}
    casts = [node.given for node in program.nodes if node.op == "_to_copy"]
    return any(
        cast.get("dtype") in ("int32", "int64")
        and _source(cast["input"], nodes, _KEEPS_VALUES) == name
        for cast in casts
    )


def _last_op(program: Subgraph) -> str | None:
    """The last operation that changes the values of the `logits`, or of the first output."""
    nodes = {node.name: node for node in program.nodes}
    outputs = dict(zip(places_in(program.form), program.outputs, strict=False))
    name = _source(outputs.get(Place(("logits",)), program.outputs[0]), nodes, _KEEPS_VALUES)
    return nodes[name].op.removeprefix("_") if name in nodes else None


def _draws(program: Subgraph) -> bool:
    """Whether a random array reaches an output."""
    random: set[Ref] = set()
    for node in program.nodes:
        if is_draw(node) or not random.isdisjoint(node.refs):
            random.add(Ref(node.name))
    return not random.isdisjoint(program.outputs)


def _column_ids(definition: Definition, input: GraphInput) -> _ColumnIds | None:
    """For lookups such as `embedding(x[:, 2].long())`."""
    nodes = {node.name: node for node in definition.evaluation.nodes}
    counts = np.full(input.shape[-1:] or 1, math.inf)
    for name, limit in _lookups(definition):
        columns = _columns(name, nodes, input)
        counts[columns] = np.minimum(counts[columns], limit)
    return _ColumnIds(tuple(counts.tolist())) if np.isfinite(counts).any() else None


def _columns(name: str | None, nodes: dict[str, OpNode], input: GraphInput) -> list[int]:
    """The places on the input's last axis that `name` holds, if it is cut along that alone."""
    cuts = []
    while name in nodes and nodes[name].op in ("select", "slice"):
        given = nodes[name].given
        cuts.append((nodes[name].op, given))
        name = _source(given["input"], nodes, _CASTS)
    if name != input.name:
        return []
    last = len(input.shape)
    columns, is_selected = list(range(input.shape[-1] if last else 1)), False
    # From the input onwards, the same cuts are made in a list of its columns.
    for op, given in reversed(cuts):
        place = [given.get(key) for key in ("index", "start", "end", "step")]
        if op == "slice" and place[1:] == WHOLE_AXIS:
            continue
        is_fixed = all(each is None or type(each) is int for each in place)
        if not last or is_selected or given.get("dim") not in (-1, last) or not is_fixed:
            return []
        is_selected = op == "select"
        columns = [columns[place[0]]] if is_selected else columns[slice(*place[1:])]
    return columns


def _lookups(definition: Definition) -> Iterator[tuple[str | None, int]]:
    """For each table, the value that all its ids come from, and its number of rows."""
    nodes = {node.name: node for node in definition.evaluation.nodes}
    shapes = {tensor.path: tensor.shape for tensor in definition.tensors}
    for node in nodes.values():
        given = node.given
        if node.op == "one_hot":
            ids, limit = given["input"], given["num_classes"]
        elif "embedding" in node.op:
            table = _source(given["weight"], nodes, _CASTS)
            ids, limit = given["indices"], shapes[table][0] if table in shapes else None
        else:
            continue
        if isinstance(limit, int):
            yield _source(ids, nodes, _RESHAPES | _CASTS), limit


def _keeps_rows_apart(definition: Definition) -> bool:
    """Shows of the commonest graphs that no row can affect another, in evaluation mode.

    False means only that this could not be shown. The graph is then probed on every call, which
    costs a program of its own.

    A value *holds rows* if its first axis is cut into one block for each row, which depends on that
    row alone. The input does. An operation keeps that if it leaves the first axis alone. A graph
    runs for every size of batch, so a weight, whose shape is fixed, can never span that axis.
    """
    # Both hold ranks, which say where an axis such as -2 lies.
    with_rows = {Ref(each.name): 1 + len(each.shape) for each in definition.inputs}
    fixed = {Ref(each.path): len(each.shape) for each in definition.tensors}
    sizes = set()
    for node in definition.evaluation.nodes:
        if node.op == "sym_size" and node.given["dim"] == 0:
            sizes.add(Ref(node.name))
        elif rank := _rank_of(node, with_rows, fixed, sizes):
            with_rows[Ref(node.name)] = rank
        else:
            return False
    return all(each in with_rows for each in definition.evaluation.outputs)


def _rank_of(
    node: OpNode, with_rows: dict[Ref, int], fixed: dict[Ref, int], sizes: set[Ref]
) -> int:
    """That of the node's result if it holds rows, and otherwise 0."""
    given, refs = node.given, node.refs
    rank = with_rows.get(given.get("input", given.get("indices")), 0)  # type: ignore[arg-type]
    if node.op in ("view", "_unsafe_view"):
        # With fixed sizes after it, the first axis still has a whole block for each row.
        first, *rest = given["size"] or [None]
        is_kept = (first == -1 or first in sizes) and not refs_in(rest)
        return len(given["size"]) if rank and is_kept else 0
    if not all(ref in with_rows or ref in fixed for ref in refs):
        return 0  # It computes with the size of the batch.

    ranks = [with_rows[ref] for ref in refs if ref in with_rows]
    if node.op in ELEMENTWISE or node.op == "cat":
        # Broadcasting lines up the last axes, so the first ones meet only at equal ranks.
        highest = max((with_rows | fixed)[ref] for ref in refs) if refs else 0
        is_across = node.op == "cat" and given["dim"] % max(highest, 1) == 0
        return highest if set(ranks) == {highest} and not is_across else 0
    # The rest take rows as their input alone, and weights for any other argument.
    if len(ranks) != 1 or not rank:
        return 0
    if node.op in WITH_WEIGHTS or (node.op == "batch_norm" and not given["training"]):
        return rank
    if node.op in POOLS:
        # At a lower rank, the first axis is among those that are pooled.
        return rank if rank > POOLS[node.op] else 0
    if node.op in SOFTMAXES:
        return rank if given["dim"] % rank else 0
    if node.op == "mean" and given.get("dim") and all(dim % rank for dim in given["dim"]):
        return rank if given["keepdim"] else rank - len(given["dim"])
    return rank + 1 if node.op == "embedding" else 0
