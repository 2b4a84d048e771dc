"""What the Python code that made a call into torch can tell about it."""

import dis
import linecache
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

_PASS_ON = re.compile(r"jaxgrad\.|torch\.(overrides|_tensor)$")
"""The modules that lie between a call and the mode that sees it."""
_ASKS_IF_TRACED = re.compile("is_.*(compiling|tracing|exporting)")
_SMALL_BATCH = 128


class Caller(NamedTuple):
    file: str
    line: int
    is_torch: bool
    """Whether it is one of torch's own layers."""
    may_be_skipped: bool
    """Whether its author lets a tracer pass over it, as with a warning or an assertion."""

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()


def calling_frame() -> types.FrameType:
    frame = sys._getframe()
    while frame.f_back and _PASS_ON.match(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    return frame


def caller_in(frame: types.FrameType) -> Caller:
    module = frame.f_globals.get("__name__", "")
    codes = [each.f_code for each in (frame, frame.f_back) if each]  # It may be in a helper.
    asks = any(_ASKS_IF_TRACED.match(name) for code in codes for name in code.co_names)
    may_be_skipped = asks or module == "torch.distributions.constraints"
    is_torch = _is_torch(frame.f_globals)
    return Caller(frame.f_code.co_filename, frame.f_lineno, is_torch, may_be_skipped)


def _is_torch(globals_: dict[str, Any]) -> bool:
    return globals_.get("__name__", "").startswith("torch.")


def integers_in(frame: types.FrameType) -> Iterator[int]:
    """Those that its code can compare a size with: `100`, `BATCH`, or `self.config.batch_size`.

    The functions that it names may do the comparing, so theirs count too. Code that compares
    may also compute its bound, so for that every small batch is a suspect.
    """
    values = _named_by(frame.f_code, frame.f_globals, frame.f_locals.values())
    helpers = [each for each in values if isinstance(each, types.FunctionType)]
    for each in dict.fromkeys(h for h in helpers if not _is_torch(h.__globals__)):
        values += _named_by(each.__code__, each.__globals__, each.__defaults__ or ())
    if dis.opmap["COMPARE_OP"] in frame.f_code.co_code[::2]:
        values += range(_SMALL_BATCH)
    return (value for value in values if type(value) is int)


def _named_by(
    code: types.CodeType, globals_: dict[str, Any], own: Iterable[object]
) -> list[object]:
    names = [*code.co_names, *(each for each in code.co_consts if type(each) is str)]
    found = values = [*code.co_consts, *own, *map(globals_.get, names)]
    for _ in range(2):
        owners = [each for value in values for each in (value, type(value))]
        spaces = [each if type(each) is dict else getattr(each, "__dict__", {}) for each in owners]
        values = [space[name] for space in spaces for name in names if name in space]
        found = found + values
    return found
