"""Shows from its operations how the loss of a batch is made of the losses of its rows.

Each value of the graph is given a `_Form`, from the inputs onwards. An operation that no rule knows
ends the attempt. The loss is then taken to mix its rows, which is slower and never wrong. The same
rules show whether a model's rows meet anywhere but in BatchNorm.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxgrad._aten.ir import Definition, OpNode, Ref, Subgraph
from jaxgrad._aten.ops.dtypes import dtype_named, is_float
from jaxgrad._aten.ops.table import Value
from jaxgrad._aten.run import refs_in, run
from jaxgrad._aten.traits import ELEMENTWISE, POOLS, SOFTMAXES, WHOLE_AXIS, WITH_WEIGHTS

Shapes = Mapping[Ref, jax.ShapeDtypeStruct]
"""Of every value at one size of batch. A number is a scalar. Several results are their first."""

TRIAL_ROWS = 1009
"""For shapes alone. No axis of a fixed size that suits a batch of three is this long by chance."""

_BY_ELEMENT = ELEMENTWISE | frozenset(
    "copy fill full_like rand_like randn_like binary_cross_entropy".split()
)
_ALONG = SOFTMAXES | frozenset(
    "all amax amin any argmax argmin cat cummax cummin cumprod cumsum flip gather index_select "
    "kthvalue linalg_vector_norm logcumsumexp logsumexp max mean median min prod roll scatter "
    "scatter_add select select_scatter slice slice_scatter sort split_with_sizes squeeze std "
    "std_mean sum take_along_dim topk unsqueeze var var_mean".split()
)
"""These work along the axes that they name, and leave the others alone."""
_LINEAR = frozenset(
    "_to_copy _unsafe_view alias clone detach mean neg select size_float size_neg slice squeeze "
    "sum unsqueeze view".split()
)
_SIGNS = {"mul": 1, "size_mul": 1, "div": -1, "size_truediv": -1}
"""Of the power to which a product takes its second factor."""


class Reduction(NamedTuple):
    """How rows add up. A ratio is one sum over another, as a mean over the labels in use is."""

    kind: Literal["mean", "sum", "ratio"]
    division: str | None = None
    """For a ratio, the node that divides."""


class _Form(NamedTuple):
    """How a value depends on the rows, by its `kind`.

    - fixed: n ** power, times a value that depends neither on the rows nor on their number, n.
    - rows: its first axis has a block for each row, which one function makes of that row alone.
    - places: `arange` over such an axis.
    - total: n ** power, times the sum of one function of each row. A mean has the power -1.
    - ratio: a total over a scalar total of the same power.
    """

    kind: Literal["fixed", "rows", "places", "total", "ratio"]
    power: int = 0
    division: str | None = None


_FIXED, _SIZE, _ROWS, _MEAN = _Form("fixed"), _Form("fixed", 1), _Form("rows"), _Form("total", -1)


def shapes_in(program: Subgraph, given: dict[str, jax.ShapeDtypeStruct]) -> Shapes:
    shapes = {Ref(name): shape for name, shape in given.items()}

    def note(node: OpNode, value: Value) -> None:
        first = jax.tree.leaves(value)[0]
        shapes[Ref(node.name)] = jax.ShapeDtypeStruct(jnp.shape(first), jnp.result_type(first))

    jax.eval_shape(lambda values: run(program, values, jax.random.key(0), watch=note), given)
    return shapes


def reduction_of(program: Subgraph, inputs: list[str], shapes: Shapes) -> Reduction | None:
    """None if the scalar that `program` gives could not be shown to be made of separate rows."""
    if (forms := _forms_in(program.nodes, inputs, shapes)) is None:
        return None
    last = forms.get(program.outputs[0], _FIXED)
    if last.kind == "ratio":
        return Reduction("ratio", last.division)
    return {_MEAN: Reduction("mean"), _Form("total"): Reduction("sum")}.get(last)


def rows_meet_only_in_norms(definition: Definition) -> bool:
    """Whether it can be shown that in training mode only BatchNorm's statistics join the rows."""
    if (program := definition.training) is None:
        return False
    inputs = {each.name: ((TRIAL_ROWS, *each.shape), each.dtype) for each in definition.inputs}
    tensors = {each.path: (each.shape, each.dtype) for each in definition.tensors}
    given = {k: jax.ShapeDtypeStruct(s, dtype_named(d)) for k, (s, d) in (inputs | tensors).items()}

    def without_statistics(node: OpNode) -> OpNode:
        return dataclasses.replace(node, arguments=(*node.arguments, ("training", False)))

    nodes = [without_statistics(n) if n.op == "batch_norm" else n for n in program.nodes]
    if (forms := _forms_in(nodes, list(inputs), shapes_in(program, given))) is None:
        return False
    return (
        all(forms[node.given["input"]] == _ROWS for node in nodes if node.op == "batch_norm")
        and all(forms.get(new, _FIXED) == _FIXED for _, new in program.updates)
        and all(forms.get(each, _FIXED) in (_ROWS, _FIXED) for each in program.outputs)
    )


def _forms_in(
    nodes: Sequence[OpNode], inputs: list[str], shapes: Shapes
) -> dict[Ref, _Form] | None:
    forms = dict.fromkeys(map(Ref, inputs), _ROWS)
    for node in nodes:
        forms |= {ref: _FIXED for ref in node.refs if ref not in forms}  # The graph's own tensors.
        form = _form_of(node, forms, shapes)
        if form is None:
            return None
        forms[Ref(node.name)] = form
    return forms


def _form_of(node: OpNode, forms: Mapping[Ref, _Form], shapes: Shapes) -> _Form | None:
    given, read = node.given, {forms[ref] for ref in node.refs}
    if read <= {_FIXED}:
        return _FIXED
    first = forms.get(given.get("input"), _FIXED)  # type: ignore[arg-type]
    if node.op == "sym_size":
        return _SIZE if first == _ROWS and given["dim"] == 0 else None
    if node.op == "arange":
        is_plain = forms.get(given["end"]) == _SIZE and given.get("start", 0) == 0
        return _Form("places") if is_plain and given.get("step", 1) == 1 else None
    if node.op == "scalar_tensor":
        return forms[given["s"]]
    if "size" in given and first in (_ROWS, _FIXED):
        return _ROWS if _is_shaped_by_rows(node, forms, shapes) else None
    if _ROWS not in read:
        return _linear(node, forms, shapes)
    if node.op in ("sum", "mean") and first == _ROWS and _names_first_axis(node, shapes):
        return _Form("total", -1 if node.op == "mean" else 0)
    if node.op == "binary_cross_entropy" and given.get("reduction", 1):
        is_apart = _keeps_rows(node, forms, shapes, like=given["input"])
        return _Form("total", -1 if given.get("reduction", 1) == 1 else 0) if is_apart else None
    return _ROWS if _keeps_rows(node, forms, shapes, like=Ref(node.name)) else None


def _is_shaped_by_rows(node: OpNode, forms: Mapping[Ref, _Form], shapes: Shapes) -> bool:
    """A graph runs for every size of batch, so fixed sizes never cut across a row's block."""
    given = node.given
    first, *rest = given["size"] or [None]
    if refs_in(rest, given.get("fill_value")):
        return False
    if forms.get(given.get("input")) != _ROWS:  # type: ignore[arg-type]
        return node.op in ("full", "empty", "expand") and forms.get(first) == _SIZE
    if node.op == "expand" and len(given["size"]) != shapes[given["input"]].ndim:
        return False
    is_open = first == -1 or forms.get(first) == _SIZE
    return is_open and node.op in ("view", "_unsafe_view", "expand")


def _keeps_rows(node: OpNode, forms: Mapping[Ref, _Form], shapes: Shapes, *, like: Ref) -> bool:
    """Whether the operation makes each row's block of `like` from that row's own blocks."""
    given, result = node.given, shapes[like]
    with_rows = [ref for ref in node.refs if forms[ref] != _FIXED]
    if not result.ndim or any(shapes[ref].shape[:1] != result.shape[:1] for ref in with_rows):
        return False
    if node.op == "index":
        return _indexes_by_row(node, forms, shapes)
    if any(forms[ref] != _ROWS for ref in with_rows):
        return False
    if node.op == "index_put":  # As `y[y < 0] = 0` does.
        mask, *others = given["indices"]
        is_mask = mask in with_rows and not others and shapes[mask].dtype == bool
        return is_mask and shapes[given["values"]].ndim == 0
    if node.op in _BY_ELEMENT or (node.op in ("max", "min") and "other" in given):
        # Broadcasting lines up the last axes.
        return all(shapes[ref].ndim == result.ndim for ref in with_rows)
    if node.op in ("gather", "index_select") and with_rows == [given["index"]]:
        return given["dim"] == 0  # It looks each row's ids up in a table.
    if node.op in ("slice", "slice_scatter") and _names_first_axis(node, shapes):
        return [given.get(key) for key in ("start", "end", "step")] == WHOLE_AXIS
    if node.op in _ALONG:
        is_own = node.op != "index_select" or with_rows == [given["input"]]
        return is_own and not _names_first_axis(node, shapes)
    if node.op in ("matmul", "bmm") and len(with_rows) == 2:
        return all(shapes[ref].ndim == result.ndim > 2 for ref in with_rows)
    if node.op == "scaled_dot_product_attention":
        return all(shapes[ref].ndim == result.ndim > 2 for ref in with_rows)
    # The rest take rows as their input alone, and weights for any other argument.
    if with_rows != [given.get("input", given.get("indices"))]:
        return False
    rank = shapes[with_rows[0]].ndim
    if node.op == "permute":
        return given["dims"][0] % rank == 0
    if node.op in ("matmul", "mm"):
        return rank > 1 and result.ndim <= rank
    if node.op == "constant_pad_nd":
        return len(given["pad"]) < 2 * rank
    if node.op in POOLS:
        return rank > POOLS[node.op]
    if node.op == "batch_norm":
        return not given["training"]
    if node.op.startswith(("conv_transpose", "upsample_")):
        return True
    return node.op in WITH_WEIGHTS or node.op in ("getitem", "one_hot", "embedding")


def _indexes_by_row(node: OpNode, forms: Mapping[Ref, _Form], shapes: Shapes) -> bool:
    """As `weights[y]` and `logs[torch.arange(len(y)), y]` do."""
    source, indices = node.given["input"], list(node.given["indices"])
    if forms[source] == _ROWS and indices[0] is None:
        return all(each is None or forms[each] == _FIXED for each in indices) and (
            len(refs_in(indices)) == 1  # Several that lie apart would move to the front.
        )
    if None in indices or len({shapes[each].ndim for each in indices}) > 1:
        return False
    if forms[source] == _ROWS and forms[indices.pop(0)].kind != "places":
        return False
    return {forms[each] for each in (source, *indices)} <= {_ROWS, _FIXED}


def _names_first_axis(node: OpNode, shapes: Shapes) -> bool:
    """To name no axis is to name them all."""
    dims = node.given.get("dim", node.given.get("dims"))
    ranked = Ref(node.name) if node.op in ("unsqueeze", "cat") else node.given["input"]
    dims = (dims,) if isinstance(dims, int) else dims
    return not dims or any(dim % shapes[ranked].ndim == 0 for dim in dims)


def _linear(node: OpNode, forms: Mapping[Ref, _Form], shapes: Shapes) -> _Form | None:
    """Once the rows are added up, only what is linear in each sum keeps them apart."""
    given = node.given
    first, second = (forms.get(given.get(key), _FIXED) for key in ("input", "other"))  # type: ignore[arg-type]
    others = refs_in([value for key, value in given.items() if key not in ("input", "other")])
    rounds = given.get("rounding_mode") or not is_float(
        dtype_named(given.get("dtype") or "float32")
    )
    if others or rounds or "places" in (first.kind, second.kind):
        return None
    if node.op in _LINEAR:
        return first
    if node.op in ("add", "sub"):
        # A constant is a mean too, of rows that all give it.
        is_alike = first == second or {first, second} == {_MEAN, _FIXED}
        return (second if first == _FIXED else first) if is_alike else None
    if node.op not in _SIGNS:
        return None
    if _SIGNS[node.op] == 1 and first.kind == "fixed":
        first, second = second, first
    if second.kind == "fixed" and not (first.kind == "ratio" and second.power):
        return first._replace(power=first.power + _SIGNS[node.op] * second.power)
    is_ratio = node.op == "div" and first.kind == "total" and first == second
    if is_ratio and shapes[given["other"]].ndim == 0:
        return _Form("ratio", division=node.name)
    return None
