"""Compares the outputs, gradients and statistics of a model with those of a torch module.

Gradients are compared on random weights, since the real ones may be zero, dead or saturated.
"""

import functools
from collections.abc import Sequence

import numpy as np
from flax import nnx
from torch import nn

from jaxgrad._base import checks
from jaxgrad._models.chain import Step
from jaxgrad._torch.chains import trials, weights
from jaxgrad._torch.chains.jax_side import JaxSide
from jaxgrad._torch.chains.torch_side import TorchSide
from jaxgrad._torch.chains.trials import ROWS, ChainTrial
from jaxgrad._torch.comparison import IN_FLOAT64, Outcome, first_difference
from jaxgrad._types import Shape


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
                    ChainTrial(self._values, trials.random_rows(their_row, 1, 1), training=False)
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

    def _compare(self, trial: ChainTrial, our_row: Shape, *, with_gradients: bool) -> str | None:
        # Without BatchNorm or dropout a chain has one mode, which saves compiling the other.
        training = trial.training and (self._has_statistics or not self._is_exact)
        try:
            ours = self._ours.run(
                ChainTrial(trial.values, trial.x.reshape(ROWS, *our_row), training)
            )
        except (TypeError, ValueError) as error:
            return f"the rows that they take, as only PyTorch runs ({error})"
        theirs = self._theirs.run(trial)
        our_shape, their_shape = ours.output.shape, theirs.output.shape
        same_size = our_shape[:1] == their_shape[:1] and ours.output.size == theirs.output.size
        if not same_size or (self._is_exact and our_shape != their_shape):
            return f"the shape of the outputs, {our_shape} here and {their_shape} in PyTorch"

        ours = self._counted(ours, trial, with_gradients)
        if self._is_exact and trial.training:  # A frozen parameter has no gradient.
            frozen = ours.gradients.keys() - self._ours.trainable
            zeros = {path: np.zeros_like(ours.gradients[path]) for path in frozen}
            ours = ours._replace(gradients={**ours.gradients, **zeros})
        nudged = functools.partial(self._theirs.run, trials.nudged(trial))
        found = first_difference(ours, theirs, nudged, IN_FLOAT64)
        return found.what if found else None

    def _counted(self, ours: Outcome, trial: ChainTrial, with_gradients: bool) -> Outcome:
        """The model's arrays that are to be compared."""
        if not with_gradients:
            return Outcome(ours.output, {}, {})
        counts_frozen = self._is_exact and trial.training
        paths = [path for path in ours.gradients if counts_frozen or path in self._ours.trainable]
        return ours._replace(gradients={path: ours.gradients[path] for path in paths})
