"""Checks of options and of optional dependencies, and the words of their errors and warnings.

A check of a value returns it in its plain Python type.
"""

import importlib
import inspect
import math
import numbers
import warnings
from collections.abc import Collection, Iterable
from types import ModuleType
from typing import Any

from jaxgrad._base.types import External


def integer(name: str, value: object, *, minimum: int = 1) -> int:
    # To Python a bool is an integer, but `epochs=True` is surely a slip.
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, but got {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but got {value}.")
    return int(value)


def number(name: str, value: Any, *, below: float = math.inf) -> float:
    """A real number in [0, below)."""
    if getattr(value, "shape", None) == ():  # A scalar of NumPy, JAX or PyTorch.
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, but got {value!r}.")
    if not 0 <= float(value) < below:  # NaN fails this too.
        limit = "finite" if below == math.inf else f"below {below:g}"
        raise ValueError(f"{name} must be at least 0 and {limit}, but got {value}.")
    return float(value)


def choice(name: str, value: object, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {listing(options)}, but got {value!r}.")
    return value


def input_names(name: str, inputs: Collection[object]) -> None:
    if not inputs or not all(isinstance(key, str) for key in inputs):
        raise TypeError(
            f"As a dict, {name} needs one or more inputs, by the names of the model's arguments, "
            f"but its keys are [{listing(inputs)}]."
        )


def listing(items: Iterable[object], limit: int = 40) -> str:
    """Items for an error message, cut short if there are many."""
    shown = [repr(item) for item in items]
    rest = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + rest


def squeezed(shape: Iterable[int]) -> tuple[int, ...]:
    """A shape without its axes of size 1."""
    return tuple(size for size in shape if size != 1)


def warn(message: str) -> None:
    """Warns at the line that called into the library."""
    frame, level = inspect.currentframe(), 1
    # Some of its work is done at the end of a `with` block, and so inside contextlib.
    while frame is not None and frame.f_globals["__name__"].startswith(("jaxgrad.", "contextlib")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)


def optional_import(module: str, *, needed_by: str) -> ModuleType:
    """Imports an extra, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f"{needed_by} needs {package}. Install it with `pip install {package}`."
        ) from error


def axes_or_new(ax: External) -> External:
    """The matplotlib axes to draw on."""
    if ax is not None:
        return ax
    pyplot = optional_import("matplotlib.pyplot", needed_by="plot()")
    return pyplot.subplots(layout="constrained")[1]  # Or a saved figure may cut its labels off.
