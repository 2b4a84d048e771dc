"""Records what a forward does, as the key under which its graph is kept.

Python can read any global or attribute, so only running a module shows that it still computes
the same. A recording has every call into torch with its arguments, and no weight or input.
"""

import hashlib
import random
import re
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from jaxgrad._torch.errors import Refusal, refusal
from jaxgrad._torch.example import Example
from jaxgrad._torch.graphs import batches
from jaxgrad._torch.graphs.batches import Batch
from jaxgrad._torch.graphs.sandbox import Function, Sandbox
from jaxgrad._torch.graphs.source import Source, tensors_of
from jaxgrad._types import External


class Recording(NamedTuple):
    key: Hashable
    constants: dict[str, np.ndarray]
    """The unregistered tensors that the call used, by their digests."""
    reached: frozenset[str]
    """The parameters that get a gradient."""


class _Recorder(Sandbox):
    def __init__(self, source: Source, *, training: bool) -> None:
        self.calls: list[Hashable] = []
        self.arrays: dict[str, np.ndarray] = {}
        self.tensors = tensors_of(source, source.dtype)
        self._numbers = {id(tensor): index for index, tensor in enumerate(self.tensors.values())}
        super().__init__(source, self.tensors, source.dtype, training=training)

    def run(
        self, func: Function, args: Sequence[External], kwargs: dict[str, External]
    ) -> External:
        self.note_constants()
        arguments = self.encode(args), self.encode(list(kwargs.items()))
        result = super().run(func, args, kwargs)
        made = self.encode(result) if isinstance(result, torch.Tensor | tuple | list) else None
        self.calls.append((func, arguments, made, torch.is_grad_enabled(), self.layer()))
        return result

    def note_constants(self) -> None:
        while self.constants:
            tensor = self.constants.pop()
            array = tensor.numpy().copy()  # The call may go on to write into the tensor.
            self.arrays[key := digest(array)] = array
            self.calls.append((self.encode(tensor), key))

    def encode(self, value: object) -> Hashable:
        if isinstance(value, torch.Tensor):
            return self._numbers.setdefault(id(value), len(self._numbers))
        if isinstance(value, list | tuple):
            return type(value) is list, *map(self.encode, value)
        if isinstance(value, slice):
            return "slice", self.encode((value.start, value.stop, value.step))
        if isinstance(value, np.ndarray):
            return digest(value)
        return repr(value)  # It tells 1 from 1.0 and True, and makes NaN equal itself.


def digest(array: np.ndarray) -> str:
    contents = hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()
    return f"{array.dtype}{array.shape}{contents}"


def record(source: Source, batch: Batch, *, training: bool) -> Recording:
    for _ in range(3):  # Another thread may be the one that draws.
        before = _random_states()
        recorder = _Recorder(source, training=training)
        inputs = batches.each(torch.clone, batch)
        taken = [
            (n, recorder.encode(x), x.shape, x.dtype) for n, x in batches.named(inputs).items()
        ]
        output = recorder.call(inputs)
        if _random_states() == before:
            break
    else:
        raise refusal(
            f"a {type(source.module).__name__} that draws from Python's or NumPy's random numbers",
            "A graph would keep one draw for good. Draw with torch, and only in training mode.",
        )
    if output.shape[:1] != (batches.ROWS,):
        raise ValueError(f"it gives an output of shape {tuple(output.shape)}, not one for each row")
    results = recorder.encode([output, *recorder.state().values()])
    recorder.note_constants()
    leaves = _leaves(output)
    reached = frozenset(path for path in source.parameters if id(recorder.tensors[path]) in leaves)
    key = isinstance(batch, dict), tuple(taken), tuple(recorder.calls), results, reached
    return Recording(key, recorder.arrays, reached)


def record_example(source: Source, example: Example) -> tuple[Batch, Recording]:
    """The first form of `example` that the module runs on, in evaluation mode."""
    failures: list[tuple[Batch, Exception]] = []
    for batch in batches.forms(example, source.dtype):
        try:
            return batch, record(source, batch, training=False)
        except Refusal:
            raise
        except Exception as error:  # The user's forward may raise anything.
            failures.append((batch, error))
    # Integers that were meant as floats fail on their dtype first, which hides the real cause.
    batch, cause = next((f for f in failures if not _is_about_dtype(f[1])), failures[0])
    given = ", ".join(f"{name} {tuple(x.shape)}" for name, x in batches.named(batch).items())
    raise refusal(
        f"this {type(source.module).__name__}, which fails on a batch of {given}: {cause}",
        _cure_for(cause),
    ) from cause


def _cure_for(error: Exception) -> str:
    if isinstance(error, IndexError) and "index out of range in self" in str(error):
        return (
            "An id in the first rows is negative, or not below the size of its embedding. With "
            "ids up to n, an embedding needs n + 1 rows."
        )
    if "unexpected keyword" in str(error) or re.search(r"\bdict\b", str(error)):
        return (
            "A dict's entries are passed to forward by name, or as one dict if it names none. "
            'Targets go beside the inputs: a Dataset\'s item is (x, y), or ({"ids": ids}, y).'
        )
    return (
        "Pass rows as its forward takes them, with the batch axis first and ids as integers. "
        "Several inputs are a dict, by the names of forward's arguments."
    )


def outline(source: Source) -> Hashable:
    """What a recording leaves out: the tensors, and code that other rows might reach."""
    tensors = tuple(
        (path, tensor.shape, tensor.dtype, path in source.parameters, source.aliases[path])
        for path, tensor in source.tensors.items()
    )
    code = tuple(getattr(layer.forward, "__code__", None) for layer in source.layers.values())
    return tensors, tuple(source.layers), code


def _is_about_dtype(error: Exception) -> bool:
    return any(word in str(error) for word in ("dtype", "type (", "scalar type", "not implemented"))


def _random_states() -> Hashable:
    _, keys, *position = np.random.get_state()  # noqa: NPY002
    return random.getstate(), np.asarray(keys).tobytes(), tuple(position)


def _leaves(output: torch.Tensor) -> set[int]:
    """The ids of the tensors that a backward pass from `output` would reach."""
    seen, pending = set(), [output.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}
