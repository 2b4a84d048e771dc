"""Runs a user's torch module without leaving a mark on it, or on torch."""

import contextlib
import copy
import inspect
import logging
import threading
import warnings
from collections.abc import Iterator
from unittest import mock

import torch
from torch import fx, nn

from jaxgrad._torch.errors import refusal
from jaxgrad._types import External

_LOCK = threading.RLock()
"""Tracing and exporting change torch's global state."""


def with_names(module: object) -> nn.Module:
    """A lone layer has no name of its own, so it is called "0"."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, but got a {type(module).__name__}.")
    return nn.Sequential(module) if fx.Tracer().is_leaf_module(module, "") else module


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
    """Sets aside the caller's gradient mode and autocast, and restores the random state."""
    with (
        _LOCK,
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        _one_thread(),
        # Otherwise each distribution branches on its arguments, only to raise.
        mock.patch.object(torch.distributions.Distribution, "_validate_args", False),
    ):
        yield


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hides torch's warnings and logs, which are about tracing and not about the user's code."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """On a busy machine, torch's threads wait for each other far longer than a few rows take."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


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
