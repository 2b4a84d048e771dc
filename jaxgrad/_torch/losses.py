"""Reads PyTorch's loss modules and functions. torch is only looked at if the caller imported it."""

import functools
import inspect
import sys

import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.types import External
from jaxgrad._data.columns import library_of, to_numpy
from jaxgrad._losses.kinds import KINDS, NAMED, POINT_REGRESSION, Criterion, KnownLoss, Loss, Rule

_OPTIONS = ("reduction", "beta", "delta", "label_smoothing", "ignore_index", "weight", "pos_weight")


def known_loss(loss: Loss) -> KnownLoss:
    """The one way in for losses. PyTorch's are read as they are now."""
    if isinstance(loss, str):
        return checks.choice("loss", loss, NAMED)
    function = loss.func if isinstance(loss, functools.partial) else loss
    # A function or a class shows its library by its module, and an instance by its classes.
    is_torch = str(getattr(function, "__module__", "")).partition(".")[0] == "torch"
    if is_torch or library_of(function) == "torch":
        return _read(loss, function)
    if not (callable(loss) or isinstance(loss, Criterion)):
        raise TypeError(
            f"loss must be one of {checks.listing(NAMED)}, one of PyTorch's, or a JAX function "
            f"f(prediction, target) of one example, but got {loss!r}."
        )
    return loss


def _read(loss: External, function: External) -> KnownLoss:
    nn = sys.modules["torch"].nn
    for kind, known in KINDS.items():
        class_name, function_name = known.in_torch
        cls = getattr(nn, class_name)
        if loss is cls:
            raise TypeError(f"loss is the class {class_name}. Pass an instance: nn.{class_name}().")
        if isinstance(loss, cls):
            _require_unchanged(loss, cls)
            options = {name: getattr(loss, name) for name in _OPTIONS if hasattr(loss, name)}
            return _criterion(class_name, kind, options)
        if function is getattr(nn.functional, function_name):
            return _criterion(function_name, kind, _keywords(loss, function))
    name = getattr(function, "__name__", type(function).__name__)
    classes = ", ".join(known.in_torch[0] for known in KINDS.values())
    raise TypeError(
        f"Cannot convert the loss {name}. Of PyTorch's losses, jaxgrad takes {classes} "
        "and their functions. Write any other as a JAX function f(prediction, target) of one "
        "example."
    )


def _require_unchanged(loss: External, cls: type) -> None:
    """A loss is known by its class and is never run, so code added to it would go unseen."""
    from jaxgrad._torch import compat  # It imports torch.

    has_own_code = "forward" in vars(loss) or any(
        getattr(type(loss), method) is not getattr(cls, method)
        for method in ("forward", "__call__")
    )
    if has_own_code or any(compat.hooks_on(loss, kind) for kind in compat.HOOK_KINDS):
        raise TypeError(
            f"Cannot convert the loss {type(loss).__name__}, which has a forward or hooks of its "
            "own. Write it as a JAX function f(prediction, target) of one example."
        )


def _keywords(loss: External, function: External) -> dict[str, External]:
    if loss is function:
        return {}
    allowed = [name for name in _OPTIONS if name in inspect.signature(function).parameters]
    if loss.args or not loss.keywords.keys() <= set(allowed):
        raise TypeError(
            f"A partial of {function.__name__} may set only the keywords {checks.listing(allowed)}."
        )
    return loss.keywords


def _criterion(name: str, kind: str, options: dict[str, External]) -> KnownLoss:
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
            raise TypeError(f"{name} with a weight is not converted. Give fit a sample_weight.")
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
