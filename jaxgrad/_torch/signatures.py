"""What a model takes, whether it is PyTorch's, Flax's or one of jaxgrad's own."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from flax import nnx

from jaxgrad._aten.model import Graph, definition_of
from jaxgrad._base.cache import notes_on
from jaxgrad._base.types import External, Model
from jaxgrad._data.fields import Fields
from jaxgrad._data.roles import ONE_ARRAY, Signature
from jaxgrad._losses.objective import Objective
from jaxgrad._models.direct_call import signature_of_function
from jaxgrad._models.ensemble import Ensemble, Unconverted
from jaxgrad._models.seen_columns import seen_columns, seen_target
from jaxgrad._models.structure import is_torch_module
from jaxgrad._models.traits import Described, traits_of
from jaxgrad._scaling.calibration import Calibrated
from jaxgrad._scaling.model import Standardized, keywords_of
from jaxgrad._torch.errors import require_graphs
from jaxgrad._torch.own_loss import without_labels


def signature_of(model: Model, loss: object = None) -> Signature:
    if not callable(model):  # The door says what is wrong with it.
        return Signature()
    seen = seen_columns(model)
    arguments = without_labels(_arguments(model)) if loss == "model" else _arguments(model)
    if isinstance(loss, Objective):
        # It gets every entry of a dict. The model's arguments only name the parts of a tuple.
        names = arguments.required if len(arguments.required) > 1 else ()
        arguments = Signature(names, places=names)
    return dataclasses.replace(
        arguments, target=seen_target(model), columns=seen.x, target_columns=seen.y
    )


def _arguments(model: Model) -> Signature:
    if isinstance(model, Unconverted):
        model = model.module
    if is_torch_module(model):
        return _of_module(model)
    if isinstance(model, nnx.Sequential) and model.layers:
        return _arguments(model.layers[0])
    if not isinstance(model, Described):
        return signature_of_function(model)
    if isinstance(model, Ensemble):
        # No entry that one member takes may be left out, though another will then refuse it.
        return max(map(_arguments, model.members), key=lambda each: len(each.names))
    if isinstance(model, Calibrated):
        return _arguments(model.model)
    if isinstance(model, Standardized):
        return _settled(keywords_of(model), _arguments(model.model))
    if isinstance(model, Graph):
        definition, origin = definition_of(model), notes_on(model).get("origin")
        names = [each.name for each in definition.inputs] if definition.takes_keywords else None
        inner = _arguments(origin.module) if origin else notes_on(model).get("signature")
        return _settled(names, inner or Signature())
    if isinstance(traits_of(model).inputs, Fields):
        names = list(model.in_features)  # type: ignore[attr-defined]
        return _settled(names, Signature(places=tuple(names)))
    return _settled(None, notes_on(model).get("signature", ONE_ARRAY))


def remember_arguments(model: nnx.Module, module: External) -> None:
    """A converted model knows the names of its inputs, but not their order in `forward`."""
    notes_on(model)["signature"] = dataclasses.replace(_of_module(module), reads_dict=None)


def _of_module(module: External) -> Signature:
    found = signature_of_function(module.forward)
    if found.has_args and found.has_kwargs and not found.names:
        inside = list(module.children())
        if len(inside) == 1:
            inner = _of_module(inside[0])
            if type(module).__module__.startswith("torch."):  # Such as DataParallel.
                return inner
            # Another wrapper may fill some of the arguments itself, or take more.
            nullable = *inner.nullable, *inner.required
            return Signature(inner.names, (), nullable, inner.places, inner.has_args)
    if found.has_kwargs or len(found.required) != 1:
        return found
    return dataclasses.replace(found, reads_dict=functools.partial(_reads_dict, module))


def _settled(names: Sequence[str] | None, inner: Signature) -> Signature:
    """Of a model that takes just the inputs that it was made with. None stands for one array."""
    if names is None:
        # It keeps the names of the model inside, so that an input for that is not lost unnoticed.
        places = inner.places or ONE_ARRAY.places
        return dataclasses.replace(
            ONE_ARRAY, names=places, required=places[:1], nullable=places[1:], places=places
        )
    # A tuple still holds them in the order of the model inside, with None in any gaps.
    last = max((place for place, key in enumerate(inner.places) if key in names), default=-1)
    places = inner.places[: last + 1]
    if not set(names) <= set(places):
        places = tuple(names) if len(names) == 1 else ()
    return Signature(
        names=tuple(dict.fromkeys([*names, *places, *inner.nullable])),
        required=tuple(key for key in places if key in names) or tuple(names),
        nullable=tuple(key for key in (*places, *inner.nullable) if key not in names),
        places=places,
        has_kwargs=False,
        takes_array=False,
    )


class _Opened(BaseException):
    """No `except Exception` in a forward can swallow it."""


class _Envelope(dict[str, None]):
    """A dict that ends the call which looks inside."""

    def _open(self, *_: object) -> NoReturn:
        raise _Opened

    get = pop = keys = items = values = copy = __contains__ = _open

    def __getitem__(self, key: object) -> NoReturn:
        raise _Opened if isinstance(key, str) else KeyError(key)

    def __iter__(self) -> Iterator[str]:  # Without it, `**` would not ask for the keys.
        return super().__iter__()


def _reads_dict(module: External, keys: Sequence[str]) -> bool:
    """`forward(self, batch)` and `forward(self, x)` differ only in what they do with it."""
    notes = notes_on(module)
    forward: Callable[..., object] = getattr(module.forward, "__func__", module.forward)
    if notes.get("reads_dict", (None,))[0] != id(forward):
        notes["reads_dict"] = id(forward), _opens(module, _Envelope.fromkeys(keys))
    return notes["reads_dict"][1]


def _opens(module: External, envelope: External) -> bool:
    require_graphs()
    from jaxgrad._torch import modules
    from jaxgrad._torch.sandbox import PrivateDraws

    replica = modules.replicate(module)
    try:
        with modules.isolated(), PrivateDraws():
            modules.set_mode(replica, training=False)
            replica(envelope)
    except _Opened:
        return True
    except Exception:  # It took the dict for a tensor.
        return False
    return True
