"""A PyTorch module that is passed where a model is expected."""

import dataclasses
from collections.abc import Callable

from flax import nnx

from jaxgrad._aten.model import Graph
from jaxgrad._base import checks
from jaxgrad._base.cache import notes_on
from jaxgrad._base.types import External, Model, Wrt
from jaxgrad._data.columns import library_of
from jaxgrad._models import origins
from jaxgrad._models.ensemble import Ensemble, Unconverted, unconverted
from jaxgrad._models.modes import Modes
from jaxgrad._models.outputs import PREDICTIONS, Choice
from jaxgrad._models.structure import is_torch_module, require_module
from jaxgrad._torch.errors import require_graphs
from jaxgrad._torch.example import EXAMPLE_ROWS, ExampleInput


def require_model(model: object) -> None:
    if not is_torch_module(model):
        require_module(model)


def require_parts(model: External, option: str, request: Wrt) -> None:
    """Refuses a name, layer or tensor that a PyTorch module lacks, without reading the module."""
    if not is_torch_module(model):
        return
    for part in request if isinstance(request, list | tuple) else [request]:
        is_torch = library_of(part) == "torch"
        if (is_torch or isinstance(part, str)) and not _paths(model, part):
            shown = f"<{type(part).__name__}>" if is_torch else repr(part)
            if option == "wrt":
                what, paths = "parameter", [path for path, _ in model.named_parameters()]
            else:
                what, paths = "running statistics", [path for path, _ in model.named_buffers()]
            raise ValueError(
                f"{option}={shown} matches no {what}. The paths are {checks.listing(paths)}."
            )


def parameters_of(model: External) -> list[object]:
    """The objects that training would write to."""
    if is_torch_module(model):
        return [tensor for tensor in model.parameters() if tensor.requires_grad]
    require_module(model)
    own = [node for _, node in nnx.iter_graph(model, graph=True) if isinstance(node, nnx.Param)]
    modules = [each.origin.module for each in origins.stand_ins(model)]
    return [*own, *(tensor for module in modules for tensor in parameters_of(module))]


def modules_in(model: Model) -> list[tuple[str, External]]:
    """The PyTorch modules that own its weights, each after the prefix of its parameters' paths.

    A member of an ensemble that has not been read yet has no paths, and so no prefix.
    """
    if is_torch_module(model):
        return [("", model)]
    require_module(model)
    read = [(prefix, origin.module) for prefix, _, origin in origins.stand_ins(model)]
    return [*read, *(("", member.module) for _, _, member in unconverted(model))]


def adopted(
    model: Model,
    example: Callable[[int], ExampleInput],
    *,
    training: bool,
    batch_size: int | None = None,
    choose: Choice = PREDICTIONS,
) -> nnx.Module:
    """`model` as a Flax module that is up to date. `example` gives some of the rows it takes."""
    if is_torch_module(model):
        origin = _Module(model, example(EXAMPLE_ROWS))
        return origins.stand_in_for(origin, training=training, batch_size=batch_size, choose=choose)
    require_module(model)
    origins.refresh(model, training=training, batch_size=batch_size, choose=choose)
    # An ensemble is made without rows, so its modules are read by the first call that brings some.
    for ensemble, index, member in list(unconverted(model)):
        ensemble.members[index] = adopted(
            member.module, example, training=training, batch_size=batch_size, choose=choose
        )
    _check_sharing(model, training=training)
    return model


def standing_for(module: External, graph: Graph, example: ExampleInput) -> Graph:
    """Makes a graph with the module's tensors its stand-in, for one call."""
    notes_on(graph)["origin"] = _Module(module, example)
    return graph


def unread(model: Model) -> Model:
    """With each PyTorch module in the place of its stand-in, alone or in an ensemble."""
    if isinstance(model, Unconverted):
        return model.module
    if type(model) is Ensemble:
        members = [unread(member) for member in model.members]
        is_same = all(a is b for a, b in zip(members, model.members, strict=True))
        return model if is_same else Ensemble(members)
    own = [each.origin for each in origins.stand_ins(model) if each.model is model]
    return own[0].module if own else model


def _check_sharing(model: nnx.Module, *, training: bool) -> None:
    """Each member of an ensemble has a graph of its own, and so a copy of a shared layer."""
    owners: dict[int, str] = {}
    for prefix, _, origin in origins.stand_ins(model):
        for name, tensor in origin.module.named_parameters():
            path = prefix + name
            if not tensor.requires_grad or owners.setdefault(id(tensor), path) == path:
                continue
            problem = f"{owners[id(tensor)]!r} and {path!r} are one parameter in PyTorch"
            cure = "Freeze it with requires_grad_(False), or join the members in one nn.Module."
            if training:
                raise ValueError(f"{problem}, but an Ensemble would train two copies. {cure}")
            checks.warn(
                f"{problem}. Predictions are right, but an Ensemble takes a gradient for each "
                f"member, where PyTorch would add them. {cure}"
            )
            return


@dataclasses.dataclass
class _Module:
    """An `Origin`. The modules that import torch are imported only when it is used."""

    module: External
    example: ExampleInput
    is_trained: bool = False
    """It stays set, so that scoring from `on_epoch` leaves the model of a run as it is."""

    def current(
        self, *, training: bool, batch_size: int | None, choose: Choice
    ) -> origins.MayStandIn:
        require_graphs()
        from jaxgrad._torch import live

        graph = live.graph_of(
            self.module,
            self.example,
            training=training or self.is_trained,
            batch_size=batch_size,
            stands_in=True,
            choose=choose,
        )
        self.is_trained |= training  # Not before: a training mode that is refused leaves no mark.
        return graph

    def write_back(self, model: External) -> None:
        from jaxgrad._torch import live

        live.write_back(model, self.module)
        self.module.eval()

    def modes(self, training: bool | None) -> Modes:
        from jaxgrad._torch import modules

        return modules.modes_of(self.module, training)

    def paths(self, part: External) -> set[str]:
        return _paths(self.module, part)


def _paths(module: External, part: External) -> set[str]:
    """A tied tensor has several paths. They are all given, so the graph's own is among them."""
    named = _tensors(module)
    if isinstance(part, str):
        chosen = [tensor for path, tensor in named if f"{path}.".startswith(f"{part}.")]
    else:
        chosen = [tensor for _, tensor in _tensors(part)] if is_torch_module(part) else [part]
    identities = set(map(id, chosen))
    return {path for path, tensor in named if id(tensor) in identities}


def _tensors(module: External) -> list[tuple[str, External]]:
    return [
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    ]
