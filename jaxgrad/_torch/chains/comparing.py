"""Compares the outputs, gradients and statistics of a model with those of a torch module.

Both run in float64, so that rounding does not move a unit across a ReLU's kink. Gradients are
compared on random weights, since the real ones may be zero, dead or saturated.
"""

from collections.abc import Sequence

import numpy as np
from flax import nnx
from torch import nn

from jaxgrad._data import checks
from jaxgrad._models.chain import Step
from jaxgrad._torch.chains import trials, weights
from jaxgrad._torch.chains.jax_side import JaxSide
from jaxgrad._torch.chains.torch_side import TorchSide
from jaxgrad._torch.chains.trials import ROWS, Outcome, Trial, Values
from jaxgrad._types import Shape

_TOLERANCE = 1e-5
"""Relative to the largest entry of a row of outputs, or of one array."""
_NEGLIGIBLE = 1e-12
"""Relative to the largest gradient of all, and absolute for other values."""


class Pair:
    """A module and a model. If `is_exact`, output shapes and frozen parameters must agree too."""

    def __init__(
        self,
        module: nn.Module,
        steps: Sequence[Step],
        model: nnx.Module,
        layers: weights.Layers,
        *,
        is_exact: bool,
    ) -> None:
        self._ours, self._is_exact = JaxSide(model), is_exact
        variables = {slot.path: slot.variable(layers) for slot in weights.tensors(module, steps)}
        paths = {path: self._ours.path_of(variable) for path, variable in variables.items()}
        self._theirs = TorchSide(module, steps, paths)
        self._values = {paths[p]: np.asarray(v[...], np.float64) for p, v in variables.items()}
        self._has_statistics = any(step.op.endswith("batch_norm") for step in steps)

    def difference(self, rows: Sequence[tuple[Shape, Shape]], *, training: bool) -> str | None:
        """What differs, on rows of the model's and the module's shapes. Warns if none run."""
        reason, checked = "no shape of rows was found that fits every step", False
        for our_row, their_row in rows:
            try:
                self._theirs.run(
                    Trial(self._values, trials.random_rows(their_row, 1, 1), training=False)
                )
            except Exception as error:  # The user's forward may insist on another shape.
                reason = f"the module fails on rows of shape {their_row} ({error})"
                continue
            for trial, is_random in trials.of_model(self._values, their_row, training=training):
                if found := self._compare(trial, our_row, with_gradients=is_random):
                    mode = "training" if trial.training else "evaluation"
                    return f"{found}, in {mode} mode, on rows of shape {our_row}"
            checked = True
        if not checked:
            checks.warn(
                f"The conversion could not be checked, because {reason}. Compare jg.predict with "
                "the module on a few of your own rows."
            )
        return None

    def _compare(self, trial: Trial, our_row: Shape, *, with_gradients: bool) -> str | None:
        # Without BatchNorm or dropout a chain has one mode, which saves compiling the other.
        training = trial.training and (self._has_statistics or not self._is_exact)
        try:
            ours = self._ours.run(Trial(trial.values, trial.x.reshape(ROWS, *our_row), training))
        except (TypeError, ValueError) as error:
            return f"the rows that they take, as only PyTorch runs ({error})"
        theirs = self._theirs.run(trial)
        our_shape, their_shape = ours.outputs.shape, theirs.outputs.shape
        same_size = our_shape[:1] == their_shape[:1] and ours.outputs.size == theirs.outputs.size
        if not same_size or (self._is_exact and our_shape != their_shape):
            return f"the shape of the outputs, {our_shape} here and {their_shape} in PyTorch"

        expected = self._named(theirs, trial, with_gradients)
        actual = self._named(ours, trial, with_gradients)
        if self._is_exact and trial.training:  # A frozen parameter has no gradient.
            for path in ours.gradients.keys() - self._ours.trainable:
                actual[_gradient(path)] = np.zeros((1, 1))
        suspects = [name for name in expected if _differ(actual[name], expected[name], 0.0)]
        if not suspects:
            return None
        # A badly conditioned network magnifies rounding, and a true zero is all rounding. What a
        # nudge does to PyTorch's own results shows by how much.
        nudged = self._named(self._theirs.run(trials.nudged(trial)), trial, with_gradients)
        largest = max((np.abs(g).max() for g in theirs.gradients.values()), default=0.0)
        for name in suspects:
            with np.errstate(invalid="ignore"):
                noise = 100 * np.abs(nudged[name] - expected[name]).max(axis=1, keepdims=True)
            floor = _NEGLIGIBLE * (largest if name in map(_gradient, trial.values) else 1.0)
            if _differ(actual[name], expected[name], noise + floor):
                return name
        return None

    def _named(self, outcome: Outcome, trial: Trial, with_gradients: bool) -> Values:
        """Matrices whose rows are each compared on their own scale, by what to call them."""
        named = {"the outputs": outcome.outputs.reshape(ROWS, -1)}
        if not with_gradients:
            return named
        # From the last layer back, so that the first to differ is next to the cause.
        for path in reversed(trial.values):
            counts = path in self._ours.trainable or (self._is_exact and trial.training)
            if counts and path in outcome.gradients:
                named[_gradient(path)] = outcome.gradients[path].reshape(1, -1)
        for path in trial.values:
            named[f"the new value of {path!r}"] = outcome.state[path].reshape(1, -1)
        return named


def _gradient(path: str) -> str:
    return f"the gradient of {path!r}"


def _differ(actual: np.ndarray, expected: np.ndarray, slack: np.ndarray | float) -> bool:
    """A row in which PyTorch's result is not finite shows nothing."""
    with np.errstate(invalid="ignore"):
        allowed = _TOLERANCE * np.abs(expected).max(axis=1, keepdims=True) + slack
        return bool((np.isfinite(allowed) & ~(np.abs(actual - expected) <= allowed)).any())
