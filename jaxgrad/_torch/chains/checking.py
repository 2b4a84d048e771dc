"""Checks that a model and a torch module compute the same outputs, gradients and statistics.

Both run in float64, so that rounding does not move a unit across a ReLU's kink. Gradients are
compared on random weights, since the real ones may be zero, dead or saturated.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from flax import nnx
from torch import nn

from jaxgrad._data import checks
from jaxgrad._models.chain import Step
from jaxgrad._torch import hooks, modules
from jaxgrad._torch.chains import shapes, weights
from jaxgrad._torch.chains.jax_side import JaxSide
from jaxgrad._torch.chains.shapes import Shape
from jaxgrad._torch.chains.torch_side import TorchSide
from jaxgrad._torch.chains.trials import Outcome, Trial, Values
from jaxgrad._torch.errors import refusal

_ROWS = 12
_TOLERANCE = 1e-5
"""Relative to the largest entry of a row of outputs, or of one array."""
_NUDGE = 1e-13
"""A relative change hundreds of times float64's rounding, and far too small to hide a fault."""
_NEGLIGIBLE = 1e-12
"""Relative to the largest gradient of all, and absolute for other values."""
_UNHOOK = "Remove them before converting, with their handle's remove()."


def check_from_torch(
    module: nn.Module, steps: Sequence[Step], model: nnx.Module, layers: weights.Layers
) -> None:
    rows = _few(shapes.row_shapes(tuple(steps)))
    if not rows:
        _refuse_mixing_rows(steps)
    own_code = sorted({type(child).__name__ for child in module.modules() if _is_custom(child)})
    with modules.isolated():
        pair = _Pair(module, steps, model, layers, is_exact=True)
        # Only the user's own code can take another path for rows of another rank.
        tried = rows if own_code else rows[:1]
        difference = pair.difference([(row, row) for row in tried], training=True)
    hooked = hooks.find(module)
    if hooked and difference:
        raise refusal(f"a module with {hooked}: without them it differs in {difference}", _UNHOOK)
    if hooked:
        checks.warn(
            f"The converted model does not run {hooked}. They changed nothing on the few random "
            f"rows of the check, but may on yours, as clipping would. {_UNHOOK}"
        )
    if difference:
        raise refusal(
            f"{' or '.join(own_code) or type(module).__name__}: the steps that torch.fx traced "
            f"differ from it in {difference}",
            "Tracing misses branches on isinstance or is_tensor, the backward of an "
            "autograd.Function, and patched layers. Take these out of forward, or write the model "
            "as an nnx.Module.",
        )


def check_to_torch(
    module: nn.Module,
    steps: Sequence[Step],
    model: nnx.Module,
    layers: weights.Layers,
    *,
    rows: Sequence[Shape],
    training: bool,
) -> None:
    """The module may take the model's `rows` in another shape, and reshape its outputs."""
    pairs = []
    for row in _few(rows):
        if shapes.misfit(steps, row) is None:
            pairs.append((row, row))
        elif others := shapes.row_shapes(tuple(steps), math.prod(row)):
            pairs.append((row, others[0]))
    if rows and not pairs:
        difference: str | None = f"the rows that they take, of shape {rows[0]} in the model"
    else:
        with modules.isolated():
            pair = _Pair(module, steps, model, layers, is_exact=False)
            difference = pair.difference(pairs, training=training)
    if difference:
        raise refusal(
            f"this {type(model).__name__}: with the same weights, it and `like` differ in "
            f"{difference}",
            "The model's own __call__, a replaced layer, or a reshape or no_grad in `like` can "
            "cause this. Make the two compute the same.",
        )


def _is_custom(module: nn.Module) -> bool:
    return not type(module).__module__.startswith("torch.nn.")


def _few(rows: Sequence[Shape]) -> list[Shape]:
    """The first shape, and the next if it is about as cheap."""
    return [row for row in rows[:2] if math.prod(row) <= 4 * math.prod(rows[0])]


def _refuse_mixing_rows(steps: Sequence[Step]) -> None:
    """Where no rows fit, blames a reshape that changes the batch, if there is one."""
    for index, step in enumerate(steps):
        if step.op != "reshape":
            continue
        before, including = tuple(steps[:index]), tuple(steps[: index + 1])
        if shapes.row_shapes(before) and not shapes.row_shapes(including):
            raise refusal(
                f"the view or reshape to {(-1, *dict(step.options)['shape'])} at step {index}, "
                "which changes the number of rows",
                "Keep the batch axis, as in x.view(x.size(0), -1).",
            )


class _Pair:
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
                self._theirs.run(Trial(self._values, _rows(their_row, 1, 1), training=False))
            except Exception as error:  # The user's forward may insist on another shape.
                reason = f"the module fails on rows of shape {their_row} ({error})"
                continue
            for trial, is_random in self._trials(their_row, training=training):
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

    def _trials(self, row: Shape, *, training: bool) -> Iterator[tuple[Trial, bool]]:
        """Each trial, and whether its weights are random."""
        x = _rows(row, 1e-2, 1e4)  # Wide, to reach any clipping.
        yield Trial(self._values, x, training=False), False
        signed = _random_like(self._values)
        yield Trial(signed, x, training=False), True
        # Signed weights can still kill every unit of a narrow layer, and positive ones cannot.
        yield Trial({p: np.abs(v) / _growth(p, v) for p, v in signed.items()}, x, False), True
        if training:
            yield Trial(signed, _rows(row, 0.5, 5), training=True), True

    def _compare(self, trial: Trial, our_row: Shape, *, with_gradients: bool) -> str | None:
        # Without BatchNorm or dropout a chain has one mode, which saves compiling the other.
        training = trial.training and (self._has_statistics or not self._is_exact)
        try:
            ours = self._ours.run(Trial(trial.values, trial.x.reshape(_ROWS, *our_row), training))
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
        nudged = self._named(self._theirs.run(_nudged(trial)), trial, with_gradients)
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
        named = {"the outputs": outcome.outputs.reshape(_ROWS, -1)}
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


def _rows(shape: Shape, smallest: float, largest: float) -> np.ndarray:
    """Rows of growing scale. float32 holds them exactly, in case a model casts its input."""
    normal = np.random.default_rng(0).normal(size=(_ROWS, math.prod(shape)))
    x = normal * np.geomspace(smallest, largest, _ROWS)[:, None]
    return x.astype(np.float32).astype(np.float64).reshape(_ROWS, *shape)


def _random_like(values: Values) -> Values:
    """Weights that keep a signal at about its size."""
    generator, drawn = np.random.default_rng(2), {}
    for path, array in values.items():
        if path.endswith(".kernel"):
            drawn[path] = generator.normal(0, math.sqrt(2 / len(array)), array.shape)
        elif path.endswith((".scale", ".var")):
            drawn[path] = generator.uniform(0.5, 1.5, array.shape)
        else:
            drawn[path] = generator.normal(0, 0.3, array.shape)
    return drawn


def _growth(path: str, array: np.ndarray) -> float:
    """How much more a signal grows once the signs no longer cancel."""
    return math.sqrt(len(array)) if path.endswith(".kernel") else 1.0


def _nudged(trial: Trial) -> Trial:
    generator = np.random.default_rng(3)

    def nudge(array: np.ndarray) -> np.ndarray:
        return array * generator.normal(1, _NUDGE, array.shape)

    values = {path: nudge(array) for path, array in trial.values.items()}
    return Trial(values, nudge(trial.x), trial.training, _NUDGE)
