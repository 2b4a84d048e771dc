"""Turns writes into tensors, also through their views, into new values.

A write to a view is carried up to the tensor that owns the memory. Every other view of that
tensor is then stale, and is taken again when it is next read.
"""

import math
from typing import NamedTuple

import torch

from jaxgrad._models.program import Ref
from jaxgrad._torch.graphs.writing import Arguments, Writer

_KEEP_ORDER = ("view", "_unsafe_view", "squeeze", "unsqueeze", "alias", "detach", "dropout")
_SCATTERED = ("select", "slice", "diagonal")


class View(NamedTuple):
    parent: "LiveTensor"
    op: str
    arguments: Arguments
    """All but the parent."""
    place: int | None
    """Among several results."""
    is_tracked: bool
    """Whether a gradient goes on to the parent."""


class LiveTensor:
    """A tensor of the forward, and the node that holds its contents at present."""

    def __init__(self, ref: Ref, shape: torch.Size, view: View | None = None) -> None:
        self.ref, self.shape, self.view = ref, shape, view
        self.owner: LiveTensor = view.parent.owner if view else self
        self.writes: int = self.owner.writes if view else 0
        """How many writes to the owner `ref` reflects."""


class Memory:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    def view(self, view: View, shape: torch.Size) -> LiveTensor:
        return LiveTensor(self._take(view, self.read(view.parent)), shape, view)

    def read(self, value: LiveTensor) -> Ref:
        if value.view and value.writes != value.owner.writes:
            value.ref = self._take(value.view, self.read(value.view.parent))
            value.writes = value.owner.writes
        return value.ref

    def write(self, value: LiveTensor, new: Ref, *, is_tracked: bool) -> None:
        if not is_tracked:
            new = self._with_history(new, self.read(value))
        if value.view is None:
            value.ref, value.writes = new, value.writes + 1
            return
        self.write(value.view.parent, self._put(value.view, new), is_tracked=value.view.is_tracked)
        value.ref, value.writes = new, value.owner.writes

    def _with_history(self, new: Ref, old: Ref) -> Ref:
        """A write that autograd does not see leaves the gradient flowing to the old contents."""
        add, detach = self._writer.add, self._writer.detach
        if old not in self._writer.attached:
            return detach(new)
        return add("add", input=detach(new), other=add("sub", input=old, other=detach(old)))

    def _take(self, view: View, parent: Ref) -> Ref:
        parent = parent if view.is_tracked else self._writer.detach(parent)
        if view.op in ("alias", "detach"):
            return parent
        taken = self._writer.add(view.op, input=parent, **view.arguments)
        if view.place is None:
            return taken
        return self._writer.add("getitem", input=taken, index=view.place)

    def _put(self, view: View, new: Ref) -> Ref:
        """The parent's contents, with `new` in the place of the view."""
        add, shape = self._writer.add, tuple(view.parent.shape)
        if view.op in _KEEP_ORDER:
            return add("view", input=new, size=shape)
        old = self.read(view.parent)
        if view.op in _SCATTERED:
            return add(f"{view.op}_scatter", input=old, src=new, **view.arguments)
        # The same view of each element's position says where the elements of any view lie.
        positions = add("view", input=add("arange", end=math.prod(shape)), size=shape)
        flat = add("view", input=old, size=(-1,))
        flat = add("index_put", input=flat, indices=(self._take(view, positions),), values=new)
        return add("view", input=flat, size=shape)
