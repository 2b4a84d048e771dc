"""What goes into a module's forward, and what comes out."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import torch

from jaxgrad._models.direct_call import with_nones
from jaxgrad._models.outputs import Chosen, Form, Place, apart
from jaxgrad._torch.errors import SeveralOutputs
from jaxgrad._torch.example import ExampleInput

TorchBatch: TypeAlias = torch.Tensor | dict[str, torch.Tensor]
"""A dict is passed by keyword."""

ROWS = 3
"""Of a batch that a module really runs on."""
_MOST_FORMS = 64
"""To try for each number of changed inputs, since the choices multiply with the inputs."""


def each(function: Callable[[torch.Tensor], torch.Tensor], batch: TorchBatch) -> TorchBatch:
    if isinstance(batch, dict):
        return {name: function(tensor) for name, tensor in batch.items()}
    return function(batch)


def named(batch: TorchBatch) -> dict[str, torch.Tensor]:
    return batch if isinstance(batch, dict) else {"input": batch}


def row_count(batch: TorchBatch) -> int:
    return len(next(iter(named(batch).values())))


def form_of(batch: TorchBatch) -> Hashable:
    return type(batch), *((name, x.shape, x.dtype) for name, x in named(batch).items())


def resized(batch: TorchBatch, rows: int) -> TorchBatch:
    """Its first rows, over and over."""
    return each(lambda x: x[torch.arange(rows) % len(x)], batch)


def forward(module: torch.nn.Module, batch: TorchBatch) -> object:
    if not isinstance(batch, dict):
        return module(batch)
    if _takes_whole_dict(module, batch):
        return module(dict(batch))  # A copy, since the forward may pop its entries.
    return module(**with_nones(module.forward, batch))


def _takes_whole_dict(module: torch.nn.Module, batch: Mapping[str, torch.Tensor]) -> bool:
    """As `forward(self, batch)` does: it names none of the entries, and needs one argument."""
    parameters = inspect.signature(module.forward).parameters.values()
    if any(each.name in batch or each.kind is each.VAR_KEYWORD for each in parameters):
        return False
    return sum(each.default is each.empty for each in parameters) == 1


def forms(example: ExampleInput, dtype: torch.dtype) -> Iterator[TorchBatch]:
    """Batches of `ROWS` rows that a module might take for `example`, the likeliest first."""
    if not isinstance(example, Mapping):
        yield from _forms(example, dtype)
        return
    options = [_forms(array, dtype) for array in example.values()]
    # Most inputs are right as they come, so the fewest changes are tried first.
    for changes in range(len(options) + 1):
        choices = _choices([len(each) for each in options], changes)
        for choice in itertools.islice(choices, _MOST_FORMS):
            yield {name: options[i][choice.get(i, 0)] for i, name in enumerate(example)}


def _choices(counts: list[int], changes: int) -> Iterator[dict[int, int]]:
    """The ways to give that many inputs another form than their first."""
    for inputs in itertools.combinations(range(len(counts)), changes):
        for picks in itertools.product(*(range(1, counts[i]) for i in inputs)):
            yield dict(zip(inputs, picks, strict=True))


def _forms(array: np.ndarray, dtype: torch.dtype) -> list[torch.Tensor]:
    rows = torch.from_numpy(_rows(np.asarray(array)))
    if rows.is_floating_point():
        dtypes = [dtype]
    elif rows.dtype == torch.bool:
        dtypes = [torch.bool, dtype, torch.int64]
    else:  # Their own dtype first: a forward may scale uint8 by it, or rely on its wrapping.
        dtypes = list(dict.fromkeys([rows.dtype, torch.int64, dtype]))
    # One number a row may be meant as a column, as for `Linear(1, n)`.
    shaped = [rows, rows[:, None]] if rows.ndim == 1 else [rows]
    return [tensor.to(each) for each in dtypes for tensor in shaped]


def _rows(array: np.ndarray) -> np.ndarray:
    """The user's own values, since only they are sure to be in the model's domain."""
    if array.dtype.kind in "iub":
        is_odd = array.dtype.kind == "u" and array.itemsize > 1  # torch can do little with these.
        array = array.astype(np.int64 if is_odd else array.dtype.newbyteorder("="))
        return np.resize(array, (ROWS, *array.shape[1:]))
    rows = np.resize(array[:ROWS].astype(np.float64), (ROWS, *array.shape[1:]))
    if len(array) < ROWS or np.isnan(rows).any():
        # Copies of a row would hide a model that mixes rows. Shrinking keeps a value's sign.
        noise = np.random.default_rng(0).uniform(0.5, 1, rows.shape)
        rows[len(array) :] *= noise[len(array) :]
        # NaN would hide every difference from the check, and an empty example has no values.
        rows = np.where(np.isnan(rows) | (len(array) == 0), noise, rows)
    return rows


def taken_apart(output: object) -> tuple[Form, dict[Place, torch.Tensor]]:
    return apart(output, lambda value: isinstance(value, torch.Tensor))


def picked(output: object, chosen: Chosen | None) -> list[torch.Tensor]:
    """Of what a forward returned. Without a choice, its `logits` or its only tensor."""
    if chosen is not None:
        _, by_place = taken_apart(output)
        return [by_place[each.place] for each in chosen.outputs]
    logits = (
        output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    )
    tensors = list(_tensors_in(output if logits is None else logits))
    if len(tensors) != 1:
        raise SeveralOutputs(
            f"Cannot convert a forward that returns a {type(output).__name__} with {len(tensors)} "
            "tensors, where one was expected. It must return the same kind of thing for any batch."
        )
    return tensors


def joined(outputs: Sequence[torch.Tensor]) -> torch.Tensor:
    """What checks compare, row by row. Several outputs are a row each, filled up with zeros."""
    if len(outputs) == 1:
        return torch.atleast_1d(outputs[0])
    rows = [each.double().flatten() for each in outputs]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from _tensors_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)
    elif dataclasses.is_dataclass(value):
        yield from _tensors_in([getattr(value, f.name) for f in dataclasses.fields(value)])
