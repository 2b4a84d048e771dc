"""Models that stand for a live object of another library, which owns the weights.

A PyTorch module is such an origin. One that is passed to a function gets a new stand-in for that
call. One that is wrapped, by `standardized` or in an `Ensemble`, has a stand-in that lasts, and is
brought up to date before each use. Trained weights are handed back. A copy has no origin.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol, Self

from flax import nnx

from jaxgrad._base.cache import notes_on
from jaxgrad._base.types import External
from jaxgrad._models.modes import Modes
from jaxgrad._models.outputs import PREDICTIONS, Choice
from jaxgrad._models.questions import with_question_of
from jaxgrad._models.traits import Described, wrapped_by


class MayStandIn(Described):
    """A model that may be a stand-in, or hold some."""

    def __deepcopy__(self, memo: dict[int, object] | None = None) -> Self:
        # Flax copies the whole tree of models at once, so each wrapper must do this for its own.
        refresh_for_copy(self)
        return with_question_of(self, super().__deepcopy__(memo))


class Origin(Protocol):
    module: External

    def current(self, *, training: bool, batch_size: int | None, choose: Choice) -> MayStandIn:
        """A model of what it computes now. Without `training`, in evaluation mode alone.

        `batch_size` is that of the run that it is meant for, if there is one.
        """

    def write_back(self, model: nnx.Module) -> None: ...

    def modes(self, training: bool | None) -> Modes:
        """See `ModesOf`. Its own mode is under the empty path."""

    def paths(self, part: object) -> set[str]:
        """The paths of the arrays in one of its own layers or tensors, or under a path."""


class StandIn(NamedTuple):
    prefix: str
    """Of its parameters' paths in the whole model."""
    model: nnx.Module
    origin: Origin


def stand_in_for(
    origin: Origin, *, training: bool, batch_size: int | None, choose: Choice
) -> nnx.Module:
    model = origin.current(training=training, batch_size=batch_size, choose=choose)
    notes_on(model)["origin"] = origin  # As an attribute, it would go into every copy.
    return model


def stand_ins(model: nnx.Module, prefix: str = "") -> Iterator[StandIn]:
    """The model itself, or those inside its wrappers, that have an origin."""
    if not isinstance(model, MayStandIn):
        return
    if origin := notes_on(model).get("origin"):
        yield StandIn(prefix, model, origin)
    for inner_prefix, inner in wrapped_by(model).items():
        yield from stand_ins(inner, prefix + inner_prefix)


def refresh(
    model: nnx.Module,
    *,
    training: bool,
    batch_size: int | None = None,
    choose: Choice = PREDICTIONS,
) -> None:
    """Gives each stand-in the layers and weights that its origin has now."""
    for _, stand_in, origin in stand_ins(model):
        current = origin.current(training=training, batch_size=batch_size, choose=choose)
        # Users hold it, as `wrapper.model` or `ensemble.members[0]`. Were the wrapper given a new
        # one, theirs would keep the old weights without a word.
        # A copy of the dict, since Python 3.13.0 empties a shared one as it collects `current`.
        object.__setattr__(stand_in, "__dict__", dict(vars(current)))


def refresh_for_copy(model: nnx.Module) -> None:
    """A copy or a file cannot go back to the origin, so it gets both modes if both can be read."""
    try:
        refresh(model, training=True)
    except ValueError:
        refresh(model, training=False)


def write_back(model: nnx.Module) -> None:
    for _, stand_in, origin in stand_ins(model):
        origin.write_back(stand_in)
