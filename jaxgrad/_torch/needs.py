"""Which of a model's outputs a call needs. This imports without torch.

A named loss needs the prediction. A function of the user's is tried on all that the model returns,
and needs what it has touched.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgrad._base.types import External
from jaxgrad._data.rows import Rows
from jaxgrad._engine.jaxprs import inputs_used
from jaxgrad._engine.packing import Packing
from jaxgrad._losses.kinds import kind_of
from jaxgrad._losses.targets import fit_targets
from jaxgrad._models import outputs
from jaxgrad._models.outputs import Bundle, Choice, Output, Returned
from jaxgrad._models.traits import Traits
from jaxgrad._torch.errors import require_graphs
from jaxgrad._torch.example import EXAMPLE_ROWS
from jaxgrad._torch.losses import is_torchs

EVERYTHING = object()
"""The reader that `predict` is."""


class Use(NamedTuple):
    """What a function does with a model's outputs."""

    outputs: tuple[Output, ...]
    """Those that it touches. There are none if it fails."""
    looks_inside: bool
    """Whether it has taken anything out of their tuple, dict or record, or tried to."""


@dataclasses.dataclass
class Needs:
    reader: object
    """The job's known loss, `EVERYTHING`, or None for the prediction alone."""
    metrics: Sequence[object]
    rows: Rows
    training: bool
    """Whether the job's loss reads the outputs of training mode."""
    is_whole: bool
    """Whether a stand-in also computes all that `predict` gives."""
    is_sampled: bool
    seen: dict[bool, Returned] = dataclasses.field(default_factory=dict)
    """By `training`, what a PyTorch module returns. Its stand-in keeps only what is needed."""

    @property
    def choice(self) -> Choice:
        readers = [self.reader, *self.metrics]
        wants_more = any(each == "model" or is_function(each) for each in readers)
        return Choice(self._pick, takes_logits=not wants_more, is_sampled=self.is_sampled)

    def packings(self, traced: Returned) -> dict[bool, Packing]:
        """By `training`. `traced` is what the Flax model returns, in evaluation mode."""
        modes = (False, True) if self.training else (False,)
        return {mode: self._packing(self.seen.get(mode, traced)) for mode in modes}

    def _packing(self, returned: Returned) -> Packing:
        try:
            return packing_for(self.reader, returned, self.rows)
        except ValueError:
            # Many a forward gives its loss only in training mode, and a run may need no more.
            if returned.training or not (self.training and self.seen and returned.outputs):
                raise
            return Packing(_as_constants(returned.outputs[:1]))

    def _pick(self, returned: Returned) -> Output | tuple[Output, ...]:
        self.seen[returned.training] = returned
        metrics = () if returned.training else self.metrics
        own = self._packing(returned).outputs
        others = [packing_for(each, returned, self.rows, own) for each in metrics]
        if self.is_whole and isinstance(returned.form, Bundle):
            others.append(packing_for(EVERYTHING, returned, self.rows))
        constants = _as_constants([each for packing in others for each in packing.outputs])
        needed = tuple(dict.fromkeys([*own, *constants]))
        is_alone = len(needed) == 1 and (not self.is_whole or needed[0] == outputs.usual(returned))
        return needed[0] if is_alone else needed


def _as_constants(found: Sequence[Output]) -> tuple[Output, ...]:
    """The layers that only these come from are frozen, as PyTorch gives them no gradient."""
    return tuple(dataclasses.replace(each, weights=frozenset()) for each in found)


def is_function(reader: object) -> bool:
    return callable(reader) and kind_of(reader) is None


def packing_for(
    reader: object, returned: Returned, rows: Rows, trained: Sequence[Output] = ()
) -> Packing:
    """For a metric, `trained` are the outputs that the loss reads."""
    if reader == "model":
        return Packing((outputs.scalar(returned),))
    is_several = isinstance(returned.form, Bundle) and bool(returned.outputs)
    if reader is EVERYTHING and is_several and not outputs.usual(returned):
        return Packing(returned.outputs, outputs.without_unread(returned.form))
    if is_function(reader) and is_several:
        return _for_function(reader, returned, rows)
    return Packing((outputs.prediction(returned, trained),))


def _for_function(function: External, returned: Returned, rows: Rows) -> Packing:
    whole, usual = Packing(returned.outputs, returned.form), outputs.usual(returned)
    # A function that runs in JAX on the logits has always been given those.
    if usual and _used_in_jax(function, Packing((usual,)), rows):
        return Packing((usual,))
    in_torch = _use_in_torch(function, whole, rows)
    if used := in_torch.outputs or _used_in_jax(function, whole, rows):
        return Packing(used, returned.form)
    # A loss for one prediction gets it, as a named loss would. But a wrong index into a tuple must
    # not become an index into its first tensor.
    first = Packing((usual or min(whole.outputs, key=lambda each: each.axis != 0),))
    if not in_torch.looks_inside and _use_in_torch(function, first, rows).outputs:
        return Packing((outputs.prediction(returned),))
    return whole  # It fails on that too when it is read, which then says why.


def _used_in_jax(function: External, packing: Packing, rows: Rows) -> tuple[Output, ...]:
    if is_torchs(function):
        return ()

    def of_row(arrays: list[jax.Array]) -> jax.Array:
        return function(packing.in_places(arrays, rows=1), jnp.zeros(target.shape, target.dtype))

    target = fit_targets(Traits(), function, packing.field, rows)
    fields = [Packing((each,)).field for each in packing.outputs]
    with contextlib.suppress(Exception):  # The user's function may raise anything.
        shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in fields]
        (used,) = inputs_used(jax.make_jaxpr(of_row)(shapes).jaxpr)
        return tuple(packing.outputs[i] for i in sorted(used)) or packing.outputs
    return ()


def _use_in_torch(function: External, packing: Packing, rows: Rows) -> Use:
    if "torch" not in sys.modules:
        return Use((), looks_inside=False)
    require_graphs()
    from jaxgrad._torch.unpacking import use_in_torch  # It imports torch.

    return use_in_torch(function, packing, rows.example_targets(EXAMPLE_ROWS))
