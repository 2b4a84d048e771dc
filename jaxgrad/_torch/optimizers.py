"""An optimizer of torch.optim: whether `fit` can stand in for its step, and its state in NumPy."""

import zlib
from collections.abc import Hashable, Iterator, Mapping

import numpy as np
import torch
from torch import optim

from jaxgrad._base.types import Array, External
from jaxgrad._data.columns import to_numpy
from jaxgrad._torch import compat, modules
from jaxgrad._torch.sandbox import is_torch_code

_KINDS = optim.SGD, optim.Adam, optim.RMSprop  # An AdamW is an Adam.
_SQUARES = "exp_avg_sq", "max_exp_avg_sq", "square_avg"
_CHOICES = "Use torch.optim's SGD, Adam, AdamW or RMSprop, or an optimizer from optax."


def kind_of(optimizer: External) -> str:
    """The name of the class whose step it takes. Raises if `fit` cannot take that step."""
    name = type(optimizer).__name__
    if not isinstance(optimizer, optim.Optimizer):
        hint = " Pass it as scheduler=, beside its optimizer." if "LR" in name else ""
        raise TypeError(f"optimizer must be an optimizer, but got PyTorch's {name}.{hint}")
    kind = next((each.__name__ for each in _KINDS if isinstance(optimizer, each)), None)
    if kind is None:
        why = ", which needs a closure" if isinstance(optimizer, optim.LBFGS) else ""
        raise TypeError(f"fit cannot take the steps of {name}{why}. {_CHOICES}")
    for method in ("step", "zero_grad"):
        if not all(_is_unchanged(getattr(each, method)) for each in (optimizer, type(optimizer))):
            raise TypeError(
                f"This {name} has a {method} of its own, which fit would not run. {_CHOICES}"
            )
    if hooks := compat.step_hooks(optimizer):
        raise ValueError(
            f"fit cannot run {hooks}. Remove them first, with their handle's remove(), or do "
            "their work in on_epoch."
        )
    if any(group["differentiable"] for group in optimizer.param_groups):
        raise ValueError(
            f"This {name} has differentiable=True, but autograd cannot see fit's steps. Leave "
            "that option out."
        )
    return kind


def _is_unchanged(function: External) -> bool:
    """Whether it and all that it wraps are torch's, which wraps `step` itself, as schedulers do."""
    while function is not None:
        if not is_torch_code(getattr(function, "__globals__", {})):
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def parameters_in(optimizer: optim.Optimizer) -> Iterator[tuple[int, torch.Tensor]]:
    """Each after the number of its group."""
    for number, group in enumerate(optimizer.param_groups):
        for tensor in group["params"]:
            yield number, tensor


def read_state(
    optimizer: optim.Optimizer, tensor: torch.Tensor, path: str
) -> tuple[int, dict[str, np.ndarray]]:
    """A parameter's count of steps, and its moments, which may share the optimizer's memory."""
    state = optimizer.state.get(tensor, {})
    moments = {
        name: to_numpy(name, each.to_dense())  # SGD's buffer is sparse for a sparse embedding.
        for name, each in state.items()
        if name != "step" and isinstance(each, torch.Tensor)
    }
    for name, array in moments.items():
        if array.shape != tensor.shape:
            raise ValueError(
                f"The optimizer's {name} for {path!r} has shape {array.shape}, but the parameter "
                f"has {tuple(tensor.shape)}. Load a state of this model, or make a new optimizer."
            )
    # SGD keeps no count. It only tells its first step from the others.
    return int(state.get("step", bool(moments))), moments


def write_state(
    optimizer: optim.Optimizer,
    tensor: torch.Tensor,
    group: Mapping[str, External],
    count: int,
    moments: Mapping[str, Array],
) -> None:
    """Leaves the entries that PyTorch's own steps would, in the tensors that are there already."""
    compat.note_step(optimizer)  # The user may step a scheduler next.
    if count == 0:  # PyTorch makes them at the first step.
        return
    state = optimizer.state[tensor]
    values = {name: _rounded(name, array, tensor.dtype) for name, array in moments.items()}
    if not isinstance(optimizer, optim.SGD):
        values = {"step": torch.tensor(count, device="cpu")} | values
    if isinstance(optimizer, optim.RMSprop) and not group["momentum"]:
        del values["momentum_buffer"]
    with modules.isolated():
        for name in values:
            if not isinstance(state.get(name), torch.Tensor) or state[name].is_sparse:
                state[name] = (
                    _counter(tensor, group) if name == "step" else torch.zeros_like(tensor)
                )
    with torch.inference_mode():  # It may write to a tensor that was made in that mode.
        for name, each in values.items():
            state[name].copy_(each)


def _rounded(name: str, array: Array, dtype: torch.dtype) -> torch.Tensor:
    values = torch.from_numpy(np.array(array))
    if dtype == torch.float16 and name in _SQUARES:
        # Most would round to zero, and the next step would divide by epsilon alone.
        values = torch.where(values > 0, values.clamp(min=2.0**-24), values)
    return values.to(dtype)


def _counter(tensor: torch.Tensor, group: Mapping[str, External]) -> torch.Tensor:
    is_fused = group.get("fused")
    is_double = torch.get_default_dtype() == torch.float64 and not is_fused
    device = tensor.device if is_fused or group["capturable"] else "cpu"
    return torch.zeros((), dtype=torch.float64 if is_double else torch.float32, device=device)


def fingerprint(optimizer: optim.Optimizer) -> Hashable:
    """It changes with the groups' members, with the state, and with what could be refused."""

    def checksum(value: object) -> Hashable:
        if not isinstance(value, torch.Tensor):
            return id(value)
        return zlib.crc32(to_numpy("The state", value.to_dense()).tobytes())

    members = [
        (number, id(tensor), *map(checksum, optimizer.state.get(tensor, {}).values()))
        for number, tensor in parameters_in(optimizer)
    ]
    flags = "amsgrad", "centered", "differentiable"
    options = [tuple(map(group.get, flags)) for group in optimizer.param_groups]
    return *members, *options, compat.step_hooks(optimizer), id(vars(optimizer).get("step"))
