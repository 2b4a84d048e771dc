"""Shows of the commonest graphs, without running them, that no row can affect another.

Any other graph is probed on every call, which costs a program of its own.

A value *holds rows* if its first axis is cut into one block for each row, which depends on that row
alone. The input does. An operation keeps that if it leaves the first axis alone. A graph runs for
every size of batch, so a weight, whose shape is fixed, can never span that axis.
"""

from typing import Any

from jaxgrad._models.interpreter import refs_in
from jaxgrad._models.operations import OPERATIONS, activations, pointwise
from jaxgrad._models.program import Definition, OpNode, Ref

_SOFTMAXES = {"softmax", "_softmax", "log_softmax", "_log_softmax", "_safe_softmax"}
_ELEMENTWISE = {"alias", "clone", "detach", "_to_copy", "dropout", "feature_dropout"} | {
    name
    for name, operation in OPERATIONS.items()
    if operation.function.__module__ in (pointwise.__name__, activations.__name__)
} - _SOFTMAXES
_WITH_WEIGHTS = {"linear", "conv1d", "conv2d", "conv3d", "group_norm", "layer_norm", "rms_norm"}
_POOLS = {
    f"{kind}_pool{sides}d": sides for kind in ("max", "avg", "adaptive_avg") for sides in (1, 2, 3)
}


def keeps_rows_apart(definition: Definition) -> bool:
    """Of evaluation mode. False means only that this could not be shown."""
    with_rows = {Ref(each.name): 1 + len(each.shape) for each in definition.inputs}
    fixed = {Ref(each.path): len(each.shape) for each in definition.tensors}
    sizes = set()
    for node in definition.evaluation.nodes:
        if node.op == "sym_size" and dict(node.arguments)["dim"] == 0:
            sizes.add(Ref(node.name))
        elif rank := _rank_of(node, with_rows, fixed, sizes):
            with_rows[Ref(node.name)] = rank
        else:
            return False
    return definition.evaluation.output in with_rows


def _rank_of(
    node: OpNode, with_rows: dict[Ref, int], fixed: dict[Ref, int], sizes: set[Ref]
) -> int:
    """That of the node's result if it holds rows, and otherwise 0."""
    given: dict[str, Any] = dict(node.arguments)
    refs = [ref for value in given.values() for ref in refs_in(value)]
    rank = with_rows.get(given.get("input", given.get("indices")), 0)  # type: ignore[arg-type]
    if node.op in ("view", "_unsafe_view"):
        first, *rest = given["size"] or [None]
        is_kept = (first == -1 or first in sizes) and not any(refs_in(tuple(rest)))
        return len(given["size"]) if rank and is_kept else 0
    if not all(ref in with_rows or ref in fixed for ref in refs):
        return 0  # It computes with the size of the batch.

    ranks = [with_rows[ref] for ref in refs if ref in with_rows]
    if node.op in _ELEMENTWISE or node.op == "cat":
        # Broadcasting lines up the last axes, so the first ones meet only at equal ranks.
        highest = max((with_rows | fixed)[ref] for ref in refs) if refs else 0
        is_across = node.op == "cat" and given["dim"] % max(highest, 1) == 0
        return highest if set(ranks) == {highest} and not is_across else 0
    if len(ranks) != 1 or not rank:
        return 0
    if node.op in _WITH_WEIGHTS or (node.op == "batch_norm" and not given["training"]):
        return rank
    if node.op in _POOLS:
        return rank if rank > _POOLS[node.op] else 0
    if node.op in _SOFTMAXES:
        return rank if given["dim"] % rank else 0
    if node.op == "mean" and given.get("dim") and all(dim % rank for dim in given["dim"]):
        return rank if given["keepdim"] else rank - len(given["dim"])
    return rank + 1 if node.op == "embedding" else 0
