"""Small validators for options. Each returns the value in its plain Python type."""

import inspect
import math
import numbers
import warnings
from collections.abc import Collection, Iterable
from typing import Any


def integer(name: str, value: object, *, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, but got {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but got {value}.")
    return int(value)


def number(name: str, value: Any, *, below: float = math.inf) -> float:
    """A real number in [0, below)."""
    if getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, but got {value!r}.")
    if not 0 <= float(value) < below:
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
