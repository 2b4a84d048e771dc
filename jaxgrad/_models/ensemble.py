"""Several models as one."""

import copy
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxgrad._base import checks
from jaxgrad._base.types import ArrayData, External, Model
from jaxgrad._models import origins
from jaxgrad._models.direct_call import one_or_named, pass_on
from jaxgrad._models.grid import takes_unit_box
from jaxgrad._models.outputs import combined
from jaxgrad._models.questions import question_of
from jaxgrad._models.seen_columns import seen_columns
from jaxgrad._models.structure import is_one_model, is_torch_module, require_module
from jaxgrad._models.traits import Described, Traits, label, traits_of, wrapped_by

T = TypeVar("T", bound=Hashable)


class Ensemble(origins.MayStandIn):
    """A model whose output is the mean of its members' outputs. For classifiers, of their logits.

    It shares the models, as `.members`, and their parameter paths start with `members.<i>`. For
    each member's own output, pass `each=True` to `predict`. `fit` trains the mean as one model:
    to train the members apart, give them to `fit_many`.

    Args:
        models: Flax or PyTorch modules that take the same rows and give outputs of one shape.

    Examples:
        >>> ensemble = jg.Ensemble([jg.MLP(2, 1, rngs=nnx.Rngs(seed)) for seed in range(3)])
        >>> jg.predict(ensemble, x).shape, jg.predict(ensemble, x, each=True).shape
        ((512, 1), (512, 3, 1))
    """

    def __init__(self, models: Iterable[Model]) -> None:
        if is_one_model(models):
            raise TypeError(f"models must be a list of models, but is one {type(models).__name__}.")
        models = list(models)
        if not models:
            raise ValueError("An Ensemble needs at least one model.")
        _require_same_columns(models)
        self.members = nnx.List([_as_member(model) for model in models])
        seen_columns(self)  # It refuses targets in different orders.
        question_of(self)  # And other codes for the categories.
        _warn_of_other_questions(models)

    def __call__(self, /, x: ArrayData | None = None, **inputs: ArrayData) -> jax.Array:
        seen_columns(self)  # Members may have been trained since.
        outputs = [pass_on(member, one_or_named(x, inputs)) for member in self.members]
        return combined(_mean, outputs)

    def _traits(self) -> Traits:
        each = [traits_of(member) for member in self.members]
        scales = [traits.target_scale for traits in each if traits.target_scale is not None]
        units, inputs = [t.loss_units for t in each], [t.inputs for t in each]
        return Traits(
            columns=next((traits.columns for traits in each if traits.columns), None),
            inputs=next(filter(takes_unit_box, inputs), _shared(inputs)),
            may_mix_rows=any(traits.may_mix_rows for traits in each),
            draws=any(traits.draws for traits in each),
            path_order=tuple(
                _prefix(i, traits) + path
                for i, traits in enumerate(each)
                for path in traits.path_order
            ),
            is_standardized=any(traits.is_standardized for traits in each),
            outputs_were_chosen=all(traits.outputs_were_chosen for traits in each),
            target_scale=max(scales, default=None),
            loss_units=units[0] if all(units) else None,
            last_op=_shared([traits.last_op for traits in each]),
        )

    def _wrapped(self) -> dict[str, nnx.Module]:
        return {_prefix(i, traits_of(member)): member for i, member in enumerate(self.members)}

    def _summary(self) -> str:
        labels = list(dict.fromkeys(map(label, self.members)))
        kinds = labels[0] if len(labels) == 1 else f"{len(labels)} kinds of model"
        return f"{len(self.members)} x {kinds}"


class Unconverted(Described):
    """A member from PyTorch, which cannot be read until a function brings some of its rows."""

    def __init__(self, module: External) -> None:
        self.module = nnx.static(module)  # Flax must not look inside it for arrays.

    def __call__(self, *args: ArrayData, **inputs: ArrayData) -> jax.Array:
        raise _unseen_rows(self)

    def _summary(self) -> str:
        return type(self.module).__name__


def unconverted(model: nnx.Module) -> Iterator[tuple[Ensemble, int, Unconverted]]:
    """Each `Unconverted` member at any depth, after its ensemble and its place there."""
    for index, inner in enumerate(wrapped_by(model).values()):
        if isinstance(model, Ensemble) and isinstance(inner, Unconverted):
            yield model, index, inner
        yield from unconverted(inner)


def require_converted(model: nnx.Module) -> None:
    if members := [member for _, _, member in unconverted(model)]:
        raise _unseen_rows(members[0])


def _unseen_rows(member: Unconverted) -> ValueError:
    return ValueError(
        f"The Ensemble has not seen the rows that its {type(member.module).__name__} takes. Give "
        "it to predict once, or convert its members with from_torch(module, example)."
    )


def members_of(model: Model) -> list[nnx.Module] | None:
    """An ensemble's members, each inside any wrappers that are around the whole."""
    if isinstance(model, Ensemble):
        return list(model.members)
    inner = wrapped_by(model).get("")
    members = None if inner is None else members_of(inner)
    if members is None:
        return None
    wrappers = [copy.copy(model) for _ in members]  # Shallow, so that they share the statistics.
    for wrapper, member in zip(wrappers, members, strict=True):
        setattr(wrapper, traits_of(model).wrapper_path[0], member)
    return wrappers


def require_one_shape(shapes: Sequence[tuple[int, ...]]) -> None:
    for index, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise ValueError(
                f"Member 0 of the Ensemble gives rows of shape {shapes[0]}, but member {index} "
                f"gives {shape}."
            )


def _mean(outputs: list[jax.Array]) -> jax.Array:
    require_one_shape([output.shape[1:] for output in outputs])
    return jnp.mean(jnp.stack(outputs), axis=0)


def _prefix(index: int, member: Traits) -> str:
    """Of a member's parameter paths."""
    return ".".join(("members", str(index), *member.wrapper_path, ""))


def _as_member(model: Model) -> nnx.Module:
    if is_torch_module(model):
        return Unconverted(model)
    require_module(model)
    return model


def _require_same_columns(models: Sequence[Model]) -> None:
    known = {
        columns: index
        for index, model in enumerate(models)
        if (columns := traits_of(model).columns or seen_columns(model).x)
    }
    if len(known) > 1:
        (first, i), (second, j), *_ = known.items()
        raise ValueError(
            f"All members get the same rows, but model {i} was made for the columns "
            f"{checks.listing(first)} and model {j} for {checks.listing(second)}."
        )


def _warn_of_other_questions(models: Sequence[Model]) -> None:
    """It may be meant, as where members learn from several raters' labels."""
    known = list(dict.fromkeys(seen.y for seen in map(seen_columns, models) if seen.y))
    if len(known) > 1:
        checks.warn(
            f"The Ensemble averages a model of the targets {checks.listing(known[0])} with one of "
            f"{checks.listing(known[1])}. If those are one quantity, give them one name."
        )
        return
    for (i, one), (j, other) in itertools.pairwise(enumerate(map(question_of, models))):
        if differences := one.differences(other):
            checks.warn(
                f"The Ensemble averages answers to other questions: unlike member {j}, member {i} "
                f"was trained with {', and '.join(differences)}."
            )
            return


def _shared(values: Sequence[T]) -> T | None:
    return values[0] if len(set(values)) == 1 else None
