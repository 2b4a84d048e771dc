"""jaxgrad's own models, written as PyTorch modules. Each copies the weights of the one it is given.

Layers keep their names. `len` of a batch is avoided, since it fixes the size for `torch.export`.
"""

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np
import torch
from flax import nnx
from torch import nn

from jaxgrad._base import checks
from jaxgrad._base.types import Array, External, Shape
from jaxgrad._models import grid, mlp, tree
from jaxgrad._models.direct_call import by_name, one_or_named, pass_on
from jaxgrad._torch.batches import picked


class MLPModule(nn.Module):
    """Several inputs come by keyword, or as one dict."""

    def __init__(self, source: mlp.MLP) -> None:
        super().__init__()
        shapes = source.in_features
        self.in_features: Shape | dict[str, Shape] = (
            {name: tuple(shapes[name]) for name in shapes} if isinstance(shapes, dict) else shapes
        )
        self.out_features, self._embedded = source.out_features, tuple(mlp.codes_in(shapes))
        self.frequencies: torch.Tensor | None
        if source.frequencies is None:  # torch.export miscounts buffers that are None.
            self.frequencies = None
        else:
            self.register_buffer("frequencies", _tensor(source.frequencies[...]))
        activation = str(source.activation)
        self.blocks = nn.ModuleList(_Block(b, activation, source.omega) for b in source.blocks)
        self.head = _linear(source.head)
        if self._embedded:
            tables = (_tensor(table[...]) for table in source.embeddings)
            self.embeddings = nn.ModuleList(nn.Embedding.from_pretrained(t, False) for t in tables)
            self.mixer = _linear(source.mixer)

    def forward(self, /, x: torch.Tensor | None = None, **inputs: External) -> torch.Tensor:
        x, shift = self._joined(x, inputs)
        if self.frequencies is not None:
            angles = 2 * math.pi * (x @ self.frequencies)
            x = torch.cat([angles.sin(), angles.cos()], dim=1)
        for block in self.blocks:
            x, shift = block(x, shift), None
        y = self.head(x) if shift is None else self.head(x) + shift
        return y.unflatten(1, self.out_features)

    def _joined(
        self, x: torch.Tensor | None, inputs: dict[str, External]
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        shapes, dtype = self.in_features, self.head.weight.dtype
        if not isinstance(shapes, dict):
            if inputs or not isinstance(x, torch.Tensor):
                raise TypeError("The model takes one tensor.")
            return _flat(x, shapes).to(dtype), None
        given: dict[str, External] = by_name(x, inputs)
        if given.keys() != shapes.keys():
            raise TypeError(f"The model takes {checks.listing(shapes)} by name.")
        parts = {name: _flat(given[name], shape) for name, shape in shapes.items()}
        found = [self.embeddings[i](parts.pop(n).long()) for i, n in enumerate(self._embedded)]
        shift = self.mixer(torch.cat([each.flatten(1) for each in found], dim=1)) if found else None
        return torch.cat([part.to(dtype) for part in parts.values()], dim=1), shift


class GridModule(nn.Module):
    """Outside [0, 1] it gives the value at the nearest point inside, and for NaN it gives NaN."""

    cells: torch.Tensor
    is_hashed: torch.Tensor
    factors: torch.Tensor
    starts: torch.Tensor

    def __init__(self, source: grid.GridMLP) -> None:
        super().__init__()
        self.in_features, self.out_features = (source.in_features,), source.out_features
        self.table_size, self.table = source.table_size, _parameter(source.table[...])
        self.blocks = nn.ModuleList(_Block(block, "relu") for block in source.blocks)
        self.head = _linear(source.head)
        levels = grid.levels_of(source)
        for name in ("cells", "factors", "starts"):
            self.register_buffer(name, _tensor(getattr(levels, name)[..., 0].astype(np.int64)))
        self.register_buffer("is_hashed", _tensor(levels.is_hashed[:, 0]))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = _flat(x, self.in_features)
        x = x.to(torch.promote_types(self.table.dtype, torch.float32))
        x = torch.where(x < 0, 0, torch.where(x > 1, 1, x))  # `clamp` may have no slope at 0 and 1.
        weights, terms = [], []
        for axis in range(x.shape[1]):
            side = torch.arange(2, device=x.device).reshape(2, *[1] * axis, 1, 1)
            position = x[:, axis, None] * self.cells[axis]
            low = position.nan_to_num().long().minimum(self.cells[axis] - 1)
            weights.append(torch.where(side == 1, position - low, 1 - (position - low)))
            terms.append((low + side) * self.factors[axis])
        hashed = functools.reduce(operator.xor, terms) % 2**32 % self.table_size
        ids = self.starts + torch.where(self.is_hashed, hashed, sum(terms[1:], terms[0]))
        shares = grid.GAIN * functools.reduce(operator.mul, weights)
        corners = self.table.T[ids] * shares[..., None]
        # The rows stay in front, or torch 2.11 would export only the example's number of them.
        x = corners.sum(dim=tuple(range(len(terms)))).mT.flatten(1).to(self.table.dtype)
        for block in self.blocks:
            x = block(x)
        return self.head(x).unflatten(1, self.out_features)


class EnsembleModule(nn.Module):
    def __init__(self, members: Sequence[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, /, x: torch.Tensor | None = None, **inputs: External) -> torch.Tensor:
        outputs = [pass_on(member, one_or_named(x, inputs)) for member in self.members]
        return torch.stack([picked(output, None)[0] for output in outputs]).mean(dim=0)


class TreeModule(nn.Module):
    """Runs each node on the rows in its box, or in a recorded program on all rows."""

    low: torch.Tensor
    width: torch.Tensor
    lower: torch.Tensor
    upper: torch.Tensor
    blend: torch.Tensor
    mean: torch.Tensor
    scale: torch.Tensor

    def __init__(self, source: tree.ResidualTree, networks: Sequence[nn.Module]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks)
        self._parents = [node.parent or 0 for node in source.nodes]
        table = tree.table_on_host(source)
        width, (lower, upper) = table["high"] - table["low"], tree.regions_of(table).core()
        columns = {**table, "width": width + (width == 0), "lower": lower, "upper": upper}
        for name in ("low", "width", "lower", "upper", "blend", "mean", "scale"):
            self.register_buffer(name, _tensor(columns[name]))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = _flat(x, self.low.shape[1:]).to(self.low.dtype)
        total, weights = self._correction(0, x), [torch.ones_like(x[:, 0])]
        # A program's shapes cannot follow the data. jaxgrad records one under a function mode.
        is_exported = torch.compiler.is_compiling() or torch.jit.is_tracing()
        is_recorded = is_exported or torch.overrides.has_torch_function([x])
        for node, parent in enumerate(self._parents[1:], start=1):
            weights.append(weights[parent] * self._share(node, x))
            weight = weights[node].reshape(-1, *[1] * (total.ndim - 1))
            if is_recorded:
                total = total + weight * self._correction(node, x)
            elif len(rows := weights[node].nonzero()[:, 0]):
                total = total.index_add(0, rows, weight[rows] * self._correction(node, x[rows]))
        return total

    def _correction(self, node: int, x: torch.Tensor) -> torch.Tensor:
        (y,) = picked(self.networks[node]((x - self.low[node]) / self.width[node]), None)
        return y * self.scale[node].reshape(y.shape[1:]) + self.mean[node].reshape(y.shape[1:])

    def _share(self, node: int, x: torch.Tensor) -> torch.Tensor:
        """What `Region.share` computes."""
        lower, upper, sharp = self.lower[node], self.upper[node], self.blend[node] == 0
        t = (0.5 + torch.minimum(x - lower, upper - x) / (self.blend[node] + sharp)).clamp(0, 1)
        return torch.where(sharp, (lower <= x) & (x < upper), t * t * (3 - 2 * t)).prod(dim=1)


class _Block(nn.Module):
    def __init__(self, source: mlp.Block, activation: str, omega: float | None = None) -> None:
        super().__init__()
        self.linear, self.activation, self.omega = _linear(source.linear), activation, omega
        self.norm: nn.Module = nn.Identity()
        if (norm := source.norm) is not None:
            assert norm.scale is not None and norm.bias is not None
            self.norm = nn.BatchNorm1d(self.linear.out_features, norm.eps, norm.momentum)
            self.norm.weight = _parameter(norm.scale[...])
            self.norm.bias = _parameter(norm.bias[...])
            self.norm.running_mean = _tensor(norm.mean[...])
            self.norm.running_var = _tensor(norm.var[...])
        self.dropout = nn.Identity() if source.dropout is None else nn.Dropout(source.dropout.rate)

    def forward(self, x: torch.Tensor, shift: torch.Tensor | None = None) -> torch.Tensor:
        x = self.norm(self.linear(x) if shift is None else self.linear(x) + shift)
        activate = getattr(torch if self.activation == "sin" else nn.functional, self.activation)
        return self.dropout(activate(x if self.omega is None else self.omega * x))

    def extra_repr(self) -> str:
        return f"activation={self.activation}" + (f", omega={self.omega:g}" if self.omega else "")


def _linear(source: nnx.Linear) -> nn.Linear:
    # Anywhere else, it would draw starting weights from the user's generator.
    layer = nn.Linear(source.in_features, source.out_features, bias=False, device="meta")
    layer.weight = _parameter(source.kernel[...].T)
    if source.bias is not None:
        layer.bias = _parameter(source.bias[...])
    return layer


def _parameter(array: Array) -> nn.Parameter:
    return nn.Parameter(_tensor(array))


def _tensor(array: Array) -> torch.Tensor:
    """A copy. torch does not read NumPy's bfloat16."""
    wide = np.float32 if array.dtype.name == "bfloat16" else None
    return torch.from_numpy(np.array(array, wide, order="C")).to(getattr(torch, array.dtype.name))


def _flat(x: torch.Tensor, shape: Shape) -> torch.Tensor:
    if x.ndim == 0 or checks.squeezed(x.shape[1:]) != checks.squeezed(shape):
        raise ValueError(f"The model takes rows of shape {tuple(shape)}, not {tuple(x.shape[1:])}.")
    return x.reshape(x.shape[0], math.prod(shape))
