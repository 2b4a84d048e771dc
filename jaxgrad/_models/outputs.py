"""What a forward returns besides one array, and which of its arrays a function works on.

A tuple, dict or record is taken apart into a *form*, which has the `Place` of each array, and the
arrays themselves. Two sizes of batch show which axis of each holds the rows. A `Choice` then picks
the arrays that a function needs, so that the others are neither converted nor computed.
"""

import collections
import dataclasses
import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, NoReturn, TypeAlias, cast

import jax
import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.types import External, Shape

Key: TypeAlias = str | int


@dataclasses.dataclass(frozen=True)
class Place:
    """Where an array lies in what a forward returns."""

    keys: tuple[Key, ...] = ()

    def __str__(self) -> str:
        return "output" + "".join(f"[{key!r}]" for key in self.keys)


@dataclasses.dataclass(frozen=True)
class Bundle:
    """A tuple, list, dict or record in a form."""

    kind: Literal["tuple", "list", "dict", "record"]
    items: tuple[tuple[Key, "Form"], ...]
    make: Callable[[dict], object] | None = dataclasses.field(
        default=None, compare=False, repr=False
    )
    """Builds the user's own class from the items. A graph holds no class, and so has none."""


@dataclasses.dataclass(frozen=True)
class Unread:
    """Stands for what a loss cannot be given, and says why if the loss uses it."""

    reason: str

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise UnreadError(f"it uses {self.reason}")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Libraries probe for such names.
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(
        cls, function: object, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> NoReturn:
        given = [*args, *(kwargs or {}).values()]
        given += [item for each in given if isinstance(each, list | tuple) for item in each]
        next(each for each in given if isinstance(each, cls))._refuse()

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = __neg__ = _refuse
    __truediv__ = __rtruediv__ = __matmul__ = __lt__ = __gt__ = __le__ = __ge__ = _refuse
    __getitem__ = __len__ = __bool__ = __float__ = __call__ = _refuse


class UnreadError(ValueError):
    pass


@dataclasses.dataclass(frozen=True)
class RowCount:
    """Stands for the size of the batch, as in the shape that a distribution keeps."""


Form: TypeAlias = Place | Bundle | Unread | RowCount | bool | int | float | str | None


@dataclasses.dataclass(frozen=True)
class Output:
    """One of the arrays that a forward returns."""

    place: Place
    axis: int | None
    """The one that holds the rows. None for an array of one shape for any batch, such as a loss."""
    shape: Shape
    """Without that axis."""
    dtype: str
    weights: frozenset[object] = dataclasses.field(default=frozenset(), compare=False, repr=False)
    """The parameters that it depends on, by any names."""


class Returned(NamedTuple):
    """All that a forward returns, for a batch of any size."""

    form: Form
    outputs: tuple[Output, ...]
    has_others: bool = False
    """Whether there are arrays besides, whose shapes fit no `Output`."""
    training: bool = False

    @classmethod
    def of(
        cls,
        trials: Mapping[int, tuple[Form, Mapping[Place, External]]],
        weights: Callable[[Place], frozenset[object]],
    ) -> "Returned":
        """From what `apart` gives for two sizes of batch. Only shapes and dtypes are read."""
        (few, (form, arrays)), (many, (other_form, other_arrays)) = trials.items()
        outputs = []

        def settled(form: Form, other: Form, keys: tuple[Key, ...]) -> Form:
            if isinstance(form, Bundle) and isinstance(other, Bundle):
                others = dict(other.items)
                items = (
                    (key, settled(item, others.get(key), (*keys, key))) for key, item in form.items
                )
                return dataclasses.replace(form, items=tuple(items))
            if (form, other) == (few, many):
                return RowCount()
            if repr(form) != repr(other):  # By their text, since NaN differs from itself.
                return Unread(f"{Place(keys)}, which changes from batch to batch. Return a tensor")
            if not isinstance(form, Place):
                return form
            shape, other_shape = tuple(arrays[form].shape), tuple(other_arrays[form].shape)
            axes = [i for i, sizes in enumerate(zip(shape, other_shape)) if sizes[0] != sizes[1]]  # noqa: B905
            sizes = [(shape[i], other_shape[i]) for i in axes]
            if len(shape) != len(other_shape) or sizes not in ([], [(few, many)]):
                return Unread(
                    f"{form}, which has shape {shape} for {few} rows. Give it one axis with a "
                    'place for each row, or return the loss and pass loss="model"'
                )
            rest = tuple(size for i, size in enumerate(shape) if i not in axes)
            dtype = str(arrays[form].dtype).removeprefix("torch.")
            outputs.append(Output(form, axes[0] if axes else None, rest, dtype, weights(form)))
            return form

        form = settled(form, other_form, ())
        return cls(form, tuple(outputs), has_others=len(outputs) < len(arrays))

    def listing(self) -> str:
        def shown(each: Output) -> str:
            sizes = list(map(str, each.shape))
            if each.axis is not None:
                sizes.insert(each.axis, "rows")
            return f"{each.place} of shape ({', '.join(sizes)})"

        rest = f" and {len(self.outputs) - 8} more" if len(self.outputs) > 8 else ""
        return ", ".join(map(shown, self.outputs[:8])) + rest or "no such array"


class Choice(NamedTuple):
    """What a function needs of a PyTorch module."""

    pick: Callable[[Returned], Output | tuple[Output, ...]]
    """One array by itself, or some in the places that they have in the form."""
    takes_logits: bool = True
    """Whether `logits`, or the only tensor, are sure to be all that it wants. A bare batch is."""
    is_sampled: bool = False
    """Whether it wants samples. Dropout that stays on in evaluation mode is then left out there."""


class Chosen(NamedTuple):
    """What a `Choice` has picked."""

    outputs: tuple[Output, ...]
    form: Bundle | None
    """The plain form that they lie in. None for one array by itself."""

    @property
    def weights(self) -> list[str]:
        return sorted({str(path) for each in self.outputs for path in each.weights})

    @classmethod
    def of(cls, returned: Returned, choose: Choice) -> "Chosen":
        found = choose.pick(returned)
        if isinstance(found, Output) or not isinstance(returned.form, Bundle):
            return cls((found,) if isinstance(found, Output) else found, None)
        outputs = tuple(sorted(found, key=returned.outputs.index))
        return cls(outputs, cast(Bundle, plain(returned.form, [each.place for each in outputs])))


# Taking apart, and putting together.


def _is_array(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray | jax.ShapeDtypeStruct)


def apart(
    value: object, is_array: Callable[[object], bool] = _is_array
) -> tuple[Form, dict[Place, External]]:
    """The form of what a forward has returned, and its arrays in their order."""
    arrays: dict[Place, External] = {}

    def form_of(value: External, keys: tuple[Key, ...], around: tuple[int, ...]) -> Form:
        if is_array(value):
            arrays[Place(keys)] = value
            return Place(keys)
        if value is None or type(value) in (bool, int, float, str):
            return value
        opened = None if id(value) in around else _opened(value, is_outermost=not keys)
        if opened is None:
            what = f"{Place(keys)}, a {type(value).__name__}"
            return Unread(f"{what}, which jaxgrad does not look into. Return its tensors instead")
        kind, items, make = opened
        forms = ((key, form_of(item, (*keys, key), (*around, id(value)))) for key, item in items)
        return Bundle(kind, tuple(forms), make)

    return form_of(value, (), ()), arrays


def together(form: Form, fill: Callable[[Place], object], rows: int | None = None) -> External:
    """What has this form, with `fill(place)` for each array."""
    if isinstance(form, RowCount):
        return rows
    if not isinstance(form, Bundle):
        return fill(form) if isinstance(form, Place) else form
    items = {key: together(item, fill, rows) for key, item in form.items}
    if form.make is not None:
        return form.make(items)
    if form.kind == "record":
        return _record_class(tuple(map(str, items)))(*items.values())
    if form.kind == "dict":
        return items
    return tuple(items.values()) if form.kind == "tuple" else list(items.values())


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Apart:
    """What a forward has returned, as a pytree, which the user's own classes may not be."""

    arrays: list[External]
    form: Form = dataclasses.field(metadata={"static": True})

    def parts(self) -> tuple[Form, dict[Place, External]]:
        return self.form, dict(zip(places_in(self.form), self.arrays, strict=True))


def as_pytree(value: object) -> External:
    form, arrays = apart(value)
    return value if form == Place() else Apart(list(arrays.values()), form)


def combined(function: Callable[[list[External]], object], values: Sequence[object]) -> External:
    """`function` of the arrays in each place, for several models' outputs of one form."""
    (form, first), *others = map(apart, values)
    for index, (_, arrays) in enumerate(others, 1):
        if arrays.keys() != first.keys():
            theirs, ours = (", ".join(map(str, each)) for each in (first, arrays))
            raise ValueError(f"Member 0 of the Ensemble gives {theirs}, but member {index} {ours}.")
    return together(form, lambda place: function([first[place], *(a[place] for _, a in others)]))


def without_unread(form: Form) -> Form:
    """With None for what is no array and no plain value."""
    if isinstance(form, Bundle):
        items = tuple((key, without_unread(item)) for key, item in form.items)
        return dataclasses.replace(form, items=items)
    return None if isinstance(form, Unread) else form


def plain(form: Form, kept: Sequence[Place]) -> Form:
    """As a graph holds it: without classes, and with None for all that it does not compute."""
    if isinstance(form, Bundle):
        items = tuple((key, plain(item, kept)) for key, item in form.items)
        is_named = all(str(key).isidentifier() and str(key)[0] != "_" for key, _ in items)
        return Bundle("dict" if form.kind == "record" and not is_named else form.kind, items)
    return None if isinstance(form, Unread | RowCount | Place) and form not in kept else form


def places_in(form: Form) -> Iterator[Place]:
    if isinstance(form, Place):
        yield form
    elif isinstance(form, Bundle):
        for _, item in form.items:
            yield from places_in(item)


@functools.lru_cache(64)
def _record_class(names: tuple[str, ...]) -> type:
    return collections.namedtuple("Outputs", names)


def _opened(value: External, *, is_outermost: bool) -> External:
    """The `kind` of a `Bundle`, the items and `make`. None for any other object."""
    cls = type(value)
    if isinstance(value, tuple) and hasattr(cls, "_fields"):
        return "record", zip(cls._fields, value, strict=True), lambda items: cls(**items)
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return kind, enumerate(value), functools.partial(_sequence, cls)
    if isinstance(value, Mapping):
        if not all(isinstance(key, str | int) for key in value):
            return None
        # A dataclass too, as Hugging Face's records are. Their `__init__` fills both sides.
        if dataclasses.is_dataclass(value):
            return "record", value.items(), lambda items: cls(**items)
        return "dict", value.items(), functools.partial(_mapping, cls)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [each.name for each in dataclasses.fields(value)]
        items = {name: getattr(value, name, None) for name in names}
        items |= getattr(value, "__dict__", {})
        return "record", items.items(), functools.partial(_instance, cls)
    is_distribution = any(each.__module__.startswith("torch.distributions") for each in cls.__mro__)
    # Any other object inside a result, such as a cache or a layer, may lead anywhere.
    is_record = is_outermost or is_distribution or cls is types.SimpleNamespace
    if is_record and hasattr(value, "__dict__"):
        return "record", vars(value).items(), functools.partial(_instance, cls)
    return None


def _sequence(cls: type, items: dict) -> object:
    try:
        return cls(list(items.values()))
    except TypeError:  # A `torch.Size` takes nothing but integers.
        return tuple(items.values())


def _mapping(cls: type, items: dict) -> object:
    try:
        return cls(items)
    except TypeError:  # A `defaultdict` takes something else first.
        return items


def _instance(cls: type, attributes: dict) -> object:
    """Without `__init__`, which may check or convert what it is given."""
    instance: object = object.__new__(cls) if cls is not types.SimpleNamespace else cls()
    for name, value in attributes.items():
        object.__setattr__(instance, name, value)
    return instance


# The choices.


def usual(returned: Returned) -> Output | None:
    """The `logits`, or the only array."""
    named = [each for each in returned.outputs if each.place.keys[:1] == ("logits",)]
    candidates = named or (() if returned.has_others else returned.outputs)
    return candidates[0] if len(candidates) == 1 and candidates[0].axis == 0 else None


def predictions(returned: Returned) -> Output | tuple[Output, ...]:
    """What `predict` gives, and what a converted model returns."""
    if not isinstance(returned.form, Bundle) or not returned.outputs:
        return prediction(returned)
    return usual(returned) or returned.outputs


def prediction(returned: Returned, trained: Sequence[Output] = ()) -> Output:
    """The one array that a named loss or metric, a kernel or a selection is about.

    `trained` are those that a run's loss reads. If that is one, it settles any doubt.
    """
    if found := usual(returned):
        return found
    with_rows = [each for each in returned.outputs if each.axis == 0]
    candidates = [each for each in with_rows if "loss" not in each.place.keys]
    if not candidates:
        raise ValueError(
            f"The model must map a batch to a batch, but it returns {returned.listing()}. If that "
            'is its loss, pass loss="model".'
        )
    first = candidates[0]
    for each in candidates:
        if [each] == list(trained) and (each == first or not each.weights <= first.weights):
            return each
    # As with (features, logits). The first of (logits, features) has all the weights behind it.
    if later := [each for each in candidates if each.weights > first.weights]:
        raise ValueError(
            f"This needs one prediction, and the model returns {returned.listing()}. The first "
            f"would be taken, but {later[0].place} comes from more of the layers. Return the "
            "prediction first or as `logits`, or pass a loss(output, target) that picks it."
        )
    if beside := [each for each in candidates if not each.weights <= first.weights]:
        checks.warn(
            f"The model returns several arrays, and the first, {first.place}, is taken as its "
            f"prediction. The layers that only {beside[0].place} comes from get no gradient from "
            "it. To say which you mean, return it as `logits`, or in place of a named loss or "
            "metric pass a function (output, target)."
        )
    return first


def scalar(returned: Returned) -> Output:
    """The loss that a forward returns: its `loss`, or its only scalar."""
    named = [each for each in returned.outputs if each.place.keys == ("loss",)]
    scalars = [each for each in returned.outputs if each.axis is None and each.shape in ((), (1,))]
    candidates = [each for each in named or scalars if "float" in each.dtype]
    if len(candidates) != 1:
        mode = "training" if returned.training else "evaluation"
        raise ValueError(
            f'loss="model" takes the loss that forward returns, as its only scalar or under the '
            f"name `loss`, but in {mode} mode it returns {returned.listing()}. A model of Hugging "
            "Face's returns one only if `labels` is among its inputs, and after from_torch keeps "
            "only its logits."
        )
    return candidates[0]


PREDICTIONS = Choice(predictions)
