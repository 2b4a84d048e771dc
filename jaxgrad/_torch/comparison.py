"""How a converted model is compared with its module, be it a chain or a graph.

Both run in float64, so that rounding does not move a unit across a ReLU's kink.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np

from jaxgrad._base.cache import LastingCache
from jaxgrad._base.settings import settings, signature
from jaxgrad._base.types import PyTree
from jaxgrad._engine.programs import Executable, compiled, jitted

# A check runs a few times on a few rows, so optimising it costs more than it saves.
_QUICK_COMPILE = {"xla_backend_optimization_level": 0}
if jax.__version__.startswith("0.10."):  # Later versions have retired this option.
    _QUICK_COMPILE["xla_cpu_use_fusion_emitters"] = False

_PROGRAMS = LastingCache(32, doing="compiling a check")


class Tolerance(NamedTuple):
    relative: float
    """To the largest entry of an array."""
    negligible: float
    """Relative to the largest gradient of all, and absolute for other values."""


IN_FLOAT64 = Tolerance(1e-5, 1e-12)
IN_FLOAT32 = Tolerance(1e-2, 1e-6)
"""A few units then do cross their kinks."""


class Outcome(NamedTuple):
    """What one library gives in a trial. Arrays are by path, in the model's order."""

    output: np.ndarray
    gradients: Mapping[str, np.ndarray]
    """Of a weighted sum of the output."""
    state: Mapping[str, np.ndarray]
    """After the call."""


class Difference(NamedTuple):
    what: str
    row: int | None = None
    """If it is an output that differs."""


def first_difference(
    ours: Outcome, theirs: Outcome, nudged: Callable[[], Outcome], tolerance: Tolerance
) -> Difference | None:
    """Among the arrays that both have. `nudged` runs PyTorch with each number moved by a hair."""
    actual, expected = _labelled(ours), _labelled(theirs)
    shared = [label for label in expected if label in actual]
    suspects = [each for each in shared if differ(actual[each], expected[each], tolerance.relative)]
    if not suspects:
        return None
    # A badly conditioned network magnifies rounding, and a true zero is all rounding. What a
    # nudge does to PyTorch's own results shows by how much.
    moved = _labelled(nudged())
    largest_gradient = max(map(_largest, theirs.gradients.values()), default=0.0)
    for label in suspects:
        with np.errstate(invalid="ignore"):
            noise = 100 * _largest(moved[label].astype(float) - expected[label])
        # A gradient that is truly zero has no size of its own to be measured by.
        scale = largest_gradient if label.what.startswith("the gradient") else 1.0
        slack = noise + tolerance.negligible * scale
        if differ(actual[label], expected[label], tolerance.relative, slack):
            return label
    return None


def differ(actual: np.ndarray, expected: np.ndarray, relative: float, slack: float = 0.0) -> bool:
    """Where PyTorch's result is not finite, it shows nothing."""
    is_finite = np.isfinite(expected)
    actual, expected = (np.asarray(each, np.float64)[is_finite] for each in (actual, expected))
    allowed = relative * np.abs(expected).max(initial=0) + slack
    # Not `> allowed`, which a NaN of ours would pass.
    return not (np.abs(actual - expected) <= allowed).all()


def _labelled(outcome: Outcome) -> dict[Difference, np.ndarray]:
    """Each row of the output has a scale of its own."""
    arrays = {Difference("the outputs", i): row.ravel() for i, row in enumerate(outcome.output)}
    # From the last layer back, so that the first to differ is next to the cause.
    for path, gradient in reversed(list(outcome.gradients.items())):
        arrays[Difference(f"the gradient of {path!r}")] = gradient
    for path, value in outcome.state.items():
        arrays[Difference(f"the new value of {path!r}")] = value
    return arrays


def _largest(array: np.ndarray) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


@contextlib.contextmanager
def full_float64() -> Iterator[None]:
    """NaN is let through, since random weights may give it in both libraries."""
    with jax.enable_x64(True), jax.default_matmul_precision("highest"), jax.debug_nans(False):
        yield


def check_program(key: Hashable, function: Callable[..., PyTree], *args: PyTree) -> Executable:
    """JAX's side of a check. `key` must say all that `function` computes."""

    def build() -> Executable:
        with jax.disable_jit(False):
            return compiled(jitted(function).trace(*args).lower(), _QUICK_COMPILE)

    return _PROGRAMS.get((key, signature(args), settings()), build)
