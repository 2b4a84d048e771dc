"""Runs torch.export on a module in one mode, with a batch of any size."""

import builtins
import contextlib
import io
import traceback
from collections.abc import Callable, Iterator, Sequence, Sized
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn
from torch.fx import traceback as node_metadata
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from jaxgrad._torch.errors import Refusal, refusal
from jaxgrad._torch.graphs import batches, recurrent
from jaxgrad._torch.graphs.batches import Batch
from jaxgrad._torch.graphs.sandbox import Function, Sandbox
from jaxgrad._torch.graphs.source import Source
from jaxgrad._types import External

ROWS = 5
"""Not the size of the check's batch, so that a size taken for a constant shows there."""
WITHOUT_VALUES = (
    "A graph runs the same operations, on the same shapes, for all data. Use torch.where or a "
    "mask, and keep numbers in tensors."
)
# Export loses track of `data`. The check runs the real thing, and so sees where that matters.
_GET_DATA, _SET_DATA = torch.Tensor.data.__get__, torch.Tensor.data.__set__  # type: ignore[attr-defined]
_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[2])


class Place(NamedTuple):
    """What an exported node carries."""

    layer: str
    is_tracked: bool
    """False under `no_grad`."""


class Export(NamedTuple):
    program: torch.export.ExportedProgram
    """From the inputs and the module's tensors, to the output and the tensors that are replaced."""
    replaced: list[str]
    cumulative: set[str]
    """The BatchNorms with momentum=None, which were read with a momentum of 0."""


class _Annotator(Sandbox):
    def run(
        self, func: Function, args: Sequence[External], kwargs: dict[str, External]
    ) -> External:
        if func == _SET_DATA:
            with torch.no_grad():
                self.run(torch.Tensor.copy_, args, {})
            return None
        func = torch.Tensor.detach if func == _GET_DATA else recurrent.STAND_INS.get(func, func)
        with node_metadata.annotate({"place": tuple(Place(self.layer(), torch.is_grad_enabled()))}):
            return super().run(func, args, kwargs)


class _Root(nn.Module):
    """Takes the module's tensors as inputs, so that export never touches the module itself."""

    def __init__(self, function: Callable[..., list[torch.Tensor]]) -> None:
        super().__init__()
        self.function = function

    def forward(self, inputs: list[torch.Tensor], tensors: list[torch.Tensor]) -> External:
        return self.function(inputs, tensors)


def export(source: Source, batch: Batch, *, training: bool, rows: int = ROWS) -> Export:
    replaced: list[str] = []
    cumulative: set[str] = set()

    def forward(inputs: list[torch.Tensor], tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        before = dict(zip(source.tensors, tensors, strict=True))
        sandbox = _Annotator(source, before, source.dtype, training=training)
        for path, layer in sandbox.layers.items():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.momentum is None:
                layer.momentum = 0.0  # Its forward would read its count into Python.
                cumulative.add(path)
        given = dict(zip(batch, inputs, strict=True)) if isinstance(batch, dict) else inputs[0]
        with _explained(sandbox), _without_values():
            output = sandbox.call(given)
        after = sandbox.state()
        replaced[:] = [path for path in after if after[path] is not before[path]]
        return [output, *(after[path] for path in replaced)]

    # Export reads only shapes and dtypes, so the memory is never touched.
    inputs = [x.new_empty(rows, *x.shape[1:]) for x in batches.named(batch).values()]
    tensors = [_blank(tensor, source.dtype) for tensor in source.tensors.values()]
    shapes = [{0: torch.export.Dim.AUTO} for _ in inputs], [None] * len(tensors)
    try:
        # On a failure, export prints the graph so far.
        with node_metadata.preserve_node_meta(), contextlib.redirect_stderr(io.StringIO()):
            program = torch.export.export(
                _Root(forward), (inputs, tensors), dynamic_shapes=shapes, strict=False
            )
    except Refusal:
        raise
    except Exception as error:
        raise refusal(
            f"this {type(source.module).__name__}, which torch.export cannot read "
            f"({_first_line(error)})",
            WITHOUT_VALUES,
        ) from error
    return Export(program, replaced, cumulative)


def _blank(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    dtype = dtype if tensor.is_floating_point() else tensor.dtype
    return torch.empty_like(tensor, dtype=dtype, device="cpu", requires_grad=tensor.requires_grad)


@contextlib.contextmanager
def _explained(sandbox: Sandbox) -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except Exception as error:  # It ran on real tensors, so it failed for want of their values.
        frames = traceback.extract_tb(error.__traceback__)
        own = [f.line for f in frames if not any(map(Path(f.filename).is_relative_to, _LIBRARIES))]
        line = f" at `{own[-1]}`" if own and own[-1] else ""
        if isinstance(error, GuardOnDataDependentSymNode):
            what = f"a branch on data{line}"
        else:
            what = f"code that torch.export cannot read{line} ({_first_line(error)})"
        raise sandbox.refusal(what, WITHOUT_VALUES, error) from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextlib.contextmanager
def _without_values() -> Iterator[None]:
    """Replaces two functions that need a value where a symbol would do.

    Export does the same to `min` and `max`. Another thread that meets them gets the same results.
    """
    plain_len = len

    def symbolic_len(value: Sized, /) -> int:
        """Python's own insists on an integer, which would fix the size of the batch."""
        is_fake = isinstance(value, torch._subclasses.FakeTensor)
        return value.__len__() if is_fake else plain_len(value)

    def is_said_to_be_causal(mask: object, is_causal: bool | None = None, size: object = 0) -> bool:
        """torch looks into a mask only to choose a faster kernel."""
        return is_causal is True

    with (
        mock.patch.object(builtins, "len", symbolic_len),
        mock.patch.object(nn.modules.transformer, "_detect_is_causal_mask", is_said_to_be_causal),
    ):
        yield
