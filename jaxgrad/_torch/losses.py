"""Tells which kind a user's loss is. torch is only looked at if the caller imported it.

PyTorch's commonest losses have formulas in `_losses/kinds.py`, and scores without labels know what
those are for. Any other loss in torch is read as a graph, by `loss_graph`.
"""

import dis
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Collection, Sequence

import numpy as np

from jaxgrad._base import checks, waiting
from jaxgrad._base.types import External
from jaxgrad._data.columns import library_of, to_numpy
from jaxgrad._data.fields import Field
from jaxgrad._engine.job import Job
from jaxgrad._engine.losses import ExampleLoss, example_loss
from jaxgrad._engine.packing import Packing
from jaxgrad._engine.watch import reach_of
from jaxgrad._losses.kinds import (
    KINDS,
    NAMED,
    POINT_REGRESSION,
    Criterion,
    KnownLoss,
    Loss,
    Masked,
    Rule,
    kind_of,
)
from jaxgrad._losses.objective import Objective
from jaxgrad._models.hidden_state import uses_of
from jaxgrad._models.origins import stand_ins
from jaxgrad._torch.errors import Refusal, require_graphs

_OPTIONS = ("reduction", "beta", "delta", "label_smoothing", "ignore_index", "weight", "pos_weight")


def known_loss(loss: Loss) -> KnownLoss:
    """The one way in for losses. One of PyTorch's that has a formula here is taken as it is now."""
    if isinstance(loss, Masked):  # That says something of the targets, which `prepare` notes.
        return known_loss(loss.loss)
    if isinstance(loss, str):
        return checks.choice("loss", loss, [*NAMED, "model"])
    if is_torchs(loss):
        return _with_formula(loss) or _callable_on_two(loss)
    if not (callable(loss) or isinstance(loss, Criterion | Objective)):
        raise TypeError(
            f"loss must be one of {checks.listing(NAMED)}, an Objective, or a function or module "
            f"loss(output, target) in torch or in JAX, but got {loss!r}."
        )
    if inspect.isfunction(loss) and _needs_three(loss):
        raise ValueError(
            f"loss is called as loss(output, target), but {loss.__name__} needs three arguments. "
            "If it is f(model, x, y), pass loss=Objective(f)."
        )
    return loss


def _needs_three(function: Callable[..., object]) -> bool:
    arguments = inspect.getfullargspec(function)
    return len(arguments.args) - len(arguments.defaults or ()) == 3


def is_torchs(loss: Loss) -> bool:
    """Whether it is a module or one of torch's own functions. Any other may be written in JAX."""
    function = loss.func if isinstance(loss, functools.partial) else loss
    if isinstance(function, type):
        return any(each.__module__.partition(".")[0] == "torch" for each in function.__mro__)
    # A function shows its library by its module, and an instance by its classes.
    is_function = str(getattr(function, "__module__", "")).partition(".")[0] == "torch"
    return is_function or library_of(function) == "torch"


def traced_in_either(
    loss: KnownLoss,
    output: Packing,
    target: Field,
    targets: Callable[[], np.ndarray],
    *,
    gradient: bool,
) -> ExampleLoss:
    """A function that runs in JAX is JAX's, and gets one example. Any other is torch's.

    `target` is the form of a target for JAX. `targets` gives the first few as the user has them.
    """
    if is_torchs(loss):
        return in_torch(loss, output, targets(), gradient=gradient)
    try:
        return example_loss(output.for_jax(loss), output.field, target, gradient=gradient)
    except Exception as error:  # torch raises all kinds when it is given one of JAX's tracers.
        if "torch" not in sys.modules:
            raise
        in_jax = error
    try:
        return in_torch(loss, output, targets(), gradient=gradient)
    except Refusal as error:
        libraries = _libraries_named_by(loss)
        if libraries == {"jax"}:
            raise in_jax from in_jax.__cause__
        if libraries == {"torch"}:
            raise
        raise Refusal(f"{in_jax}\n\nNor does it run as a loss in torch. {error}") from error


def in_torch(
    loss: KnownLoss, output: Packing, targets: np.ndarray, *, gradient: bool
) -> ExampleLoss:
    require_graphs()
    from jaxgrad._torch.loss_graph import read_loss  # It imports torch.

    with waiting.deferring():  # Its check runs beside the work's own compiling.
        return read_loss(loss, output, targets, gradient=gradient)


def refuse_leftovers(loss: KnownLoss, modules: Sequence[External]) -> None:
    """Refuses a loss that adds a term which forward has left in the model, such as `encoder.kl`.

    Forward runs on copies, so the loss would find what `__init__` put there, which is mostly 0.
    """
    layers = {id(layer): layer for module in modules for layer in module.modules()}
    classes: set[External] = {type(layer) for layer in layers.values()}
    left = {name for cls in classes for name in _attributes_set_by(cls)}
    if not left:
        return
    reach = reach_of(loss, up_to=layers)
    if not any(id(each) in layers for each in reach.holders):
        return
    words = set(reach.words)
    for cls, name in itertools.product(classes, reach.words - {"forward"}):
        method = inspect.getattr_static(cls, name, None)
        if inspect.isfunction(method := getattr(method, "fget", method)):
            words |= uses_of(method.__code__).names
    if read := sorted(left & words):
        raise ValueError(
            f"The loss reads {read[0]!r}, which the model's forward sets, but it is given only "
            "what forward returns. Return that beside the output, and take it from there."
        )


@functools.lru_cache(256)
def _attributes_set_by(layer: External) -> frozenset[str]:
    code = getattr(inspect.unwrap(layer.forward), "__code__", None)
    steps = dis.get_instructions(code) if code else ()
    return frozenset(step.argval for step in steps if step.opname == "STORE_ATTR")


def warn_if_meant_for_a_batch(
    name: str,
    function: KnownLoss,
    loss: ExampleLoss,
    target: Field | None,
    job: Job,
    *,
    like: Collection[str],
) -> None:
    """For a function that has run in JAX, as `loss`. Beside a PyTorch module it may be torch's."""
    if loss.trace is None or target is None or kind_of(function):
        return
    if not any(stand_ins(job.model)) or "jax" in _libraries_named_by(function):
        return
    from jaxgrad._torch.unpacking import differs_on_a_batch  # It imports torch.

    if differs_on_a_batch(function, job.packing, target, job.rows.y_shape or (), like):
        checks.warn(
            f"{name} calls nothing of torch's and runs in JAX, so it is given one example at a "
            "time, without a batch axis. On a batch it computes something else. For PyTorch's "
            "results, use a function of torch's in it, such as torch.sum(x) for x.sum()."
        )


def _libraries_named_by(loss: KnownLoss) -> set[str]:
    """Which of torch and JAX its code calls, as far as that shows."""
    named = [namespace.get(name) for namespace, name in reach_of(loss).names]
    modules = [each.__name__ for each in named if isinstance(each, types.ModuleType)]
    return {each.partition(".")[0] for each in modules} & {"torch", "jax"}


def _with_formula(loss: External) -> KnownLoss | None:
    """None for a loss that must be run to be known."""
    nn = sys.modules["torch"].nn
    if isinstance(loss, nn.PoissonNLLLoss) and (loss.full or not loss.log_input):
        return None
    function = loss.func if isinstance(loss, functools.partial) else loss
    for kind, known in KINDS.items():
        class_name, function_name = known.in_torch
        cls = getattr(nn, class_name)
        if isinstance(loss, cls) and _is_unchanged(loss, cls):
            options = {name: getattr(loss, name) for name in _OPTIONS if hasattr(loss, name)}
            return _criterion(class_name, kind, options)
        if function is getattr(nn.functional, function_name):
            args, keywords = ((), {}) if loss is function else (loss.args, loss.keywords)
            allowed = inspect.signature(function).parameters.keys() & _OPTIONS
            if not args and keywords.keys() <= allowed:
                return _criterion(function_name, kind, keywords)
    return None


def _is_unchanged(loss: External, cls: type) -> bool:
    from jaxgrad._torch import compat  # It imports torch.

    has_own_code = "forward" in vars(loss) or any(
        getattr(type(loss), method) is not getattr(cls, method)
        for method in ("forward", "__call__")
    )
    return not (has_own_code or any(compat.hooks_on(loss, kind) for kind in compat.HOOK_KINDS))


def _callable_on_two(loss: External) -> KnownLoss:
    """Refuses what surely is no loss(output, target), before any model is read."""
    if isinstance(loss, type):
        raise TypeError(f"loss is the class {loss.__name__}. Pass an instance: {loss.__name__}().")
    name = getattr(loss, "__name__", type(loss).__name__)
    if not callable(loss):
        raise TypeError(f"loss is a {name}. Pass the function or module that computes it.")
    function: External = getattr(loss, "forward", loss)
    try:
        inspect.signature(function).bind("output", "target")
    except ValueError:  # A function that is written in C shows no signature.
        pass
    except TypeError as error:
        raise TypeError(
            f"{name} cannot be called as loss(output, target): {error}. Pass a function that hands "
            "it its arguments, such as lambda out, y: criterion(out[0], y, out[1])."
        ) from None
    return loss


def _criterion(name: str, kind: str, options: dict[str, External]) -> KnownLoss | None:
    reduction = options.get("reduction", "mean")
    # What HuberLoss calls delta, SmoothL1Loss calls beta.
    rule = Rule(
        kind,
        reduction=checks.choice(f"{name}'s reduction", reduction, ("mean", "sum", "none")),
        delta=checks.number(f"{name}'s threshold", options.get("delta", options.get("beta", 1))),
        label_smoothing=checks.number("label_smoothing", options.get("label_smoothing", 0)),
        ignore_index=int(options.get("ignore_index", -100)),
    )
    if rule.label_smoothing > 1 or (kind == "huber" and rule.delta == 0):
        raise ValueError(f"{name} needs a label_smoothing of at most 1, and a delta above 0.")
    weight, pos_weight = (_array(key, options.get(key)) for key in ("weight", "pos_weight"))
    if kind in POINT_REGRESSION:
        if weight is not None:
            return None
        name_of_kind = "huber" if kind == "smooth_l1" else kind  # At a threshold of 1 they agree.
        if rule == Rule(kind) and name_of_kind in NAMED:  # It then shares the name's programs.
            return name_of_kind
    return Criterion(name, rule, weight, pos_weight)


def _array(name: str, tensor: External) -> np.ndarray | None:
    if tensor is None:
        return None
    values = to_numpy(name, tensor).astype(np.float64)
    if not np.isfinite(values).all():
        raise ValueError(f"The loss's {name} must be finite, but is {values}.")
    return values
