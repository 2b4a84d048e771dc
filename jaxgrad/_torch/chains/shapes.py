"""Finds shapes of rows that a chain takes, since a module comes with no example input."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from jaxgrad._models.chain import Step, squeezed_shape
from jaxgrad._types import Shape

_MAX_RANK = 4
_TRIES_PER_RANK = 4096
_BATCH = 2


@functools.lru_cache(maxsize=64)
def row_shapes(steps: tuple[Step, ...], size: int | None = None) -> tuple[Shape, ...]:
    """At most one shape of each rank, lowest rank first, of `size` values if that is given."""
    lengths = _lengths(steps, size)
    found = []
    for rank in range(1, _MAX_RANK + 1):
        for shape in itertools.islice(_candidates(steps, lengths, rank), _TRIES_PER_RANK):
            if size in (None, math.prod(shape)) and misfit(steps, shape) is None:
                found.append(shape)
                break
    return tuple(found)


def misfit(steps: Sequence[Step], row: Shape) -> Step | None:
    """The first step that cannot take what rows of this shape have become."""
    shape = (_BATCH, *row)
    for step in steps:
        after = _after(step, shape)
        if after is None:
            return step
        shape = after
    return None


def _candidates(steps: Sequence[Step], lengths: list[int], rank: int) -> Iterator[Shape]:
    for step in steps:  # A long shape that a step spells out would be slow to find.
        spelled = dict(step.options).get("shape", ())
        if len(spelled) == rank and -1 not in spelled:
            yield spelled
    # Reversed, so that the last axis, which a Linear fixes, is the first to try every length.
    for shape in itertools.product(lengths, repeat=rank):
        yield shape[::-1]


def _lengths(steps: Sequence[Step], size: int | None) -> list[int]:
    """The sizes that the steps name, and their ratios, which a flattened axis must make up."""
    named = {size or 1}
    for step in steps:
        options = dict(step.options)
        shape = [abs(length) for length in options.get("shape", ())]
        named |= {options.get(key, 1) for key in ("in_features", "out_features", "features")}
        named |= {*shape, math.prod(shape)}
    named.discard(0)
    ratios = {a // b for a in named for b in named if a % b == 0}
    # 1 comes last, because a softmax or a norm over one value hides what came before it.
    return [*sorted((ratios | {2}) - {1}), 1]


def _after(step: Step, shape: Shape) -> Shape | None:
    """The shape of a step's result, batch axis included, or None if it would fail or mix rows."""
    options, row, rank = dict(step.options), shape[1:], len(shape)
    dims = [options.get(key) for key in ("dim", "start_dim", "end_dim")]
    axes = [axis for dim in dims for axis in (dim if isinstance(dim, tuple) else [dim])]
    if not all(axis is None or -rank <= axis < rank for axis in axes):
        return None
    match step.op:
        case "linear":
            fits = row[-1:] == (options["in_features"],)
            return (*shape[:-1], options["out_features"]) if fits else None
        case "batch_norm" | "held_batch_norm":
            return shape if rank <= 3 and row[:1] == (options["features"],) else None
        case "layer_norm":
            return shape if row[-len(options["shape"]) :] == options["shape"] else None
        case "softmax" | "log_softmax":
            return shape if options["dim"] % rank else None
        case "squeeze":
            return squeezed_shape(shape, options["dim"])
        case "flatten":
            start, stop = options["start_dim"] % rank, options["end_dim"] % rank + 1
            merged = math.prod(shape[start:stop])
            return (*shape[:start], merged, *shape[stop:]) if 0 < start < stop else None
        case "reshape":
            free = math.prod(row) // max(abs(math.prod(options["shape"])), 1)
            target = [free if length == -1 else length for length in options["shape"]]
            return (_BATCH, *target) if math.prod(target) == math.prod(row) else None
    return shape
