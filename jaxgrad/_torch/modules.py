"""Runs a user's torch module without leaving a mark on it, or on torch."""

import contextlib
import copy
import inspect
from collections.abc import Iterator

import torch
from torch import nn

from jaxgrad._torch import compat
from jaxgrad._torch.errors import refusal
from jaxgrad._types import External


def with_names(module: object) -> nn.Module:
    """A lone layer has no name of its own, so it is called "0"."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, but got a {type(module).__name__}.")
    return nn.Sequential(module) if is_layer(module) else module


def is_layer(module: nn.Module) -> bool:
    """Whether it is one of torch's own, and more than a container."""
    is_torchs = type(module).__module__.startswith(("torch.nn", "torch.ao.nn"))
    return is_torchs and not isinstance(module, nn.Sequential)


def duplicate(module: nn.Module) -> nn.Module:
    """A deep copy. `deepcopy` alone refuses cached tensors that hang on an autograd graph."""
    held: list[object] = list(module.buffers())
    for child in module.modules():
        held += vars(child).values()
    attached = [each for each in held if isinstance(each, torch.Tensor) and not each.is_leaf]
    try:
        return copy.deepcopy(module, {id(tensor): tensor.detach().clone() for tensor in attached})
    except TypeError as error:
        raise refusal(
            f"a module that cannot be copied ({error})",
            "A conversion runs on a copy. Take open files, locks and the like out of the module.",
        ) from error


def set_mode(module: nn.Module, *, training: bool) -> None:
    """Switches as a user does, since either method may be overridden."""
    if training:
        module.train()
    else:
        module.eval()


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Sets aside the caller's gradient mode, autocast and default device, in this thread alone."""
    with compat.without_modes(), torch.inference_mode(False), torch.enable_grad():
        yield


class _MissingArgument:
    """Stands for a further required argument of `forward`. Computing with it fails."""


def call(module: nn.Module, x: External) -> External:
    """`module(x)`, with every optional argument at its default."""
    args: list[object] = []
    kwargs: dict[str, object] = {}
    for index, parameter in enumerate(inspect.signature(module.forward).parameters.values()):
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if index > 0 and (variadic or parameter.default is not parameter.empty):
            continue
        value = x if index == 0 else _MissingArgument()
        if parameter.kind is parameter.KEYWORD_ONLY:
            kwargs[parameter.name] = value
        else:
            args.append(value)
    return module(*args, **kwargs)
