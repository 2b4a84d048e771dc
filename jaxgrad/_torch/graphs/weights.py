"""Copies tensors between a module and a graph."""

from collections.abc import Iterable

import numpy as np
import torch

from jaxgrad._data.tables import to_numpy
from jaxgrad._models.graph import Graph, arrays_of
from jaxgrad._models.layers import default_float
from jaxgrad._models.operations.dtypes import narrowed
from jaxgrad._models.program import Definition
from jaxgrad._torch.errors import refusal
from jaxgrad._torch.graphs.source import UserModule
from jaxgrad._torch.graphs.writing import statistics_of, updates_statistics
from jaxgrad._torch.tensors import overflows


def arrays_in(source: UserModule) -> dict[str, np.ndarray]:
    """They may share the module's memory. A graph makes its own copies."""
    arrays = {path: to_numpy(path, tensor) for path, tensor in source.tensors.items()}
    for path, array in arrays.items():
        if array.dtype == np.float64 and overflows(array, narrowed(array, default_float())):
            raise refusal(
                f"{path!r}, whose values are too large for float32", "Turn on jax_enable_x64."
            )
    return arrays


def changing(definition: Definition) -> list[str]:
    """The tensors that training can change."""
    paths = [each.path for each in definition.tensors if each.kind == "parameter"]
    if definition.training is not None:
        norms = filter(updates_statistics, definition.training.nodes)
        paths += [ref.name for node in norms for ref in statistics_of(node)]
        paths += [path for path, _ in definition.training.updates]
    return list(dict.fromkeys(paths))


def write(graph: Graph, source: UserModule, paths: Iterable[str]) -> None:
    """All or nothing. An element that still equals the module's own keeps its full precision."""
    arrays, changes = arrays_of(graph), []
    for path in paths:
        new, tensor = np.array(arrays[path]), source.tensors.get(path)
        if tensor is None or tensor.shape != new.shape:
            raise ValueError(f"The module has no tensor {path!r} of shape {new.shape}.")
        old = to_numpy(path, tensor)
        is_same = narrowed(old, new.dtype) == new
        if is_same.all():
            continue
        values = torch.from_numpy(new)
        if values.dtype != tensor.dtype:
            values = torch.from_numpy(np.where(is_same, old, new)).to(tensor.dtype)
            if overflows(new, to_numpy(path, values)):
                raise refusal(
                    f"{path!r}, whose values are too large for {tensor.dtype}",
                    "Use the module's float() or double().",
                )
        changes.append((tensor, values))
    with torch.inference_mode():  # It may write to a parameter, and to a tensor made in that mode.
        for tensor, values in changes:
            tensor.copy_(values)
