"""What a graph computes, as plain data: PyTorch's operations by name, and no code."""

import dataclasses
import functools
import hashlib
import re
from typing import Any, Literal, TypeAlias, TypeVar

from jaxgrad._models.outputs import Bundle

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Ref:
    """The value of an input, of a tensor or of an earlier node."""

    name: str


Argument: TypeAlias = Ref | bool | int | float | str | tuple["Argument", ...] | None
"""A dtype is its NumPy name, such as "float32". A size that depends on the batch is a `Ref`."""


DERIVATIVE = "autograd.grad"
"""The `op` of a node that differentiates its `outputs` by its `input`, with `grad_outputs`.

It runs earlier nodes again. So it is not in the table, and no file can ask for that work.
"""


@dataclasses.dataclass(frozen=True)
class OpNode:
    name: str
    op: str
    """A key of the table of operations: ATen's name without its overload, such as "addmm"."""
    arguments: tuple[tuple[str, Argument], ...]
    """By the names in ATen's schema, where `self` is called `input`."""
    layer: str
    """The path of the module whose `forward` it is in, for errors."""

    @property
    def given(self) -> dict[str, Any]:
        return dict(self.arguments)

    @property
    def refs(self) -> list[Ref]:
        """All that it reads."""
        return instances_in(Ref, *self.arguments)


@dataclasses.dataclass(frozen=True)
class Subgraph:
    """One mode of a model. No node changes a value in place."""

    nodes: tuple[OpNode, ...]
    output: Ref | tuple[Ref, ...]
    updates: tuple[tuple[str, Ref], ...] = ()
    """The path of each tensor that a call changes, and its new value."""
    form: Bundle | None = None
    """If the output is a tuple, what its arrays are returned in."""

    @property
    def outputs(self) -> list[Ref]:
        return instances_in(Ref, self.output)

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()


@dataclasses.dataclass(frozen=True)
class GraphInput:
    name: str
    """What nodes call it. For a model of several inputs, it is also the keyword."""
    shape: tuple[int, ...]
    """Of one row."""
    dtype: str


def is_constant(path: str) -> bool:
    """Whether a graph, or a model around one, keeps at this path what its forward brought along."""
    return re.search(r"(^|\.)_constant\d+$", path) is not None


@dataclasses.dataclass(frozen=True)
class Tensor:
    path: str
    """PyTorch's dotted name, which is also what nodes call it."""
    shape: tuple[int, ...]
    dtype: str
    kind: Literal["parameter", "frozen", "statistic", "buffer", "constant"]
    """A statistic is a norm's running mean or variance. A constant is not in `state_dict`."""
    aliases: tuple[str, ...] = ()
    """The other paths of a tied tensor."""


@dataclasses.dataclass(frozen=True, eq=False)
class Definition:
    """Two are compared by their text, because Python holds 1, 1.0 and True to be equal."""

    inputs: tuple[GraphInput, ...]
    takes_keywords: bool
    """Whether inputs are passed by name. If not, there is one."""
    tensors: tuple[Tensor, ...]
    """In the module's own order."""
    evaluation: Subgraph
    training: Subgraph | None
    """None if the model was read for scoring alone."""

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Definition) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)


def instances_in(kind: type[T], *values: object) -> list[T]:
    """Those of one kind among arguments or results, which may be in nested lists and tuples."""
    found = []
    for value in values:
        if isinstance(value, kind):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += instances_in(kind, *value)
    return found
