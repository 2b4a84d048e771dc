"""What can be told of a program without running it."""

from jaxgrad._models.program import Definition, Node, Program, Ref

_RESHAPES = frozenset(
    "alias clone view _unsafe_view squeeze unsqueeze permute expand flip repeat".split()
)
"""Operations whose result holds every element of their input, and nothing else."""
_KEEPS_VALUES = _RESHAPES | {"detach", "dropout", "feature_dropout", "_to_copy", "select", "slice"}


def _source(ref: object, nodes: dict[str, Node], through: frozenset[str]) -> str | None:
    """The name that `ref` leads back to, past the operations `through`."""
    while isinstance(ref, Ref) and ref.name in nodes and nodes[ref.name].op in through:
        ref = dict(nodes[ref.name].arguments)["input"]
    return ref.name if isinstance(ref, Ref) else None


def last_op(program: Program) -> str | None:
    """The last operation that changes values."""
    nodes = {node.name: node for node in program.nodes}
    name = _source(program.output, nodes, _KEEPS_VALUES)
    return nodes[name].op.removeprefix("_") if name in nodes else None


def id_limits(definition: Definition) -> dict[str, int]:
    """For each input that is looked up whole, the number that its ids must stay below."""
    nodes = {node.name: node for node in definition.evaluation.nodes}
    shapes = {tensor.path: tensor.shape for tensor in definition.tensors}
    inputs = {each.name for each in definition.inputs}
    limits: dict[str, int] = {}
    for node in nodes.values():
        given = dict(node.arguments)
        if node.op == "one_hot":
            ids, limit = given["input"], given["num_classes"]
        elif "embedding" in node.op:
            table = _source(given["weight"], nodes, frozenset({"alias", "detach", "_to_copy"}))
            ids, limit = given["indices"], shapes[table][0] if table in shapes else None
        else:
            continue
        name = _source(ids, nodes, _RESHAPES | {"detach", "_to_copy"})
        if name in inputs and isinstance(limit, int):
            limits[name] = min(limit, limits.get(name, limit))
    return limits
