"""Which networks can share a program."""

from collections.abc import Sequence

from flax import nnx

from jaxgrad._base import checks
from jaxgrad._engine.network import Network
from jaxgrad._models.scaling import Standardized, plan_of
from jaxgrad._models.traits import label, wrapped_by
from jaxgrad._training.plan import Plan

_CURE = "Give each kind a call of its own, or pass stack=False."
_CALLBACK = "A host callback, such as jax.debug.print, never counts as the same."


def require_alike(plans: Sequence[Plan]) -> None:
    first = plans[0]
    if any("rbg" in str(kind) for kind in first.job.network.parts.key_kinds):
        raise ValueError(
            "The models' random keys are of the kind 'rbg', which gives other numbers in a stack "
            "than alone. Build them with JAX's default keys, or pass stack=False."
        )
    for other in plans[1:]:
        if difference := _difference(first, other):
            raise ValueError(
                f"Networks {first.index} and {other.index} cannot be stacked, because they differ "
                f"in {difference} {_CURE}"
            )


def _difference(a: Plan, b: Plan) -> str | None:
    ours, theirs = a.step_job, b.step_job
    if ours.network.architecture is not theirs.network.architecture:
        floors = _floors(ours.model), _floors(theirs.model)
        if all(floors) and floors[0] != floors[1]:
            return (
                "the rows that they were standardized on. With per_window=True, those set a least "
                "deviation that is part of the program, so standardize all on the same rows, such "
                "as the first fold's."
            )
        labels = f"{label(ours.model)} and {label(theirs.model)}"
        found = _array_difference(ours.network, theirs.network)
        return f"architecture: {found or f'{labels} have other layers or settings'}."
    if a.batches.size != b.batches.size:
        return f"batch_size: {a.batches.size} and {b.batches.size}."
    if a.wrt != b.wrt:
        return f"wrt: only one trains {checks.listing(sorted({*a.wrt.paths} ^ {*b.wrt.paths}))}."
    if ours.network.held != theirs.network.held:
        return "frozen_stats."
    if (a.model_key, ours.trace_key, ours.output) != (b.model_key, theirs.trace_key, theirs.output):
        return f"traced code: their arrays are alike, but not what they compute. {_CALLBACK}"
    if ours.loss.key != theirs.loss.key:
        return "loss." + ("" if ours.loss.trace is None else f" {_CALLBACK}")
    if a.optimizer.key != b.optimizer.key:
        return (
            "optimizer. An optax optimizer's rate is part of its program, so to vary the rate, "
            "use learning_rate with the default Adam."
        )
    return None if a.step_key == b.step_key else "the form of their inputs, targets or loss."


def _floors(model: nnx.Module) -> list[tuple[float, ...]]:
    """Those of each wrapper that scales by window, at any depth."""
    window = plan_of(model).window if isinstance(model, Standardized) else None
    inner = [floors for each in wrapped_by(model).values() for floors in _floors(each)]
    return [window.floors, *inner] if window else inner


def _array_difference(a: Network, b: Network) -> str | None:
    ours, theirs = (
        {
            path: f"{leaf.dtype}{list(leaf.shape)}"
            for path, leaf in zip(each.architecture.paths, each.leaves, strict=True)
        }
        for each in (a, b)
    )
    for path in ours | theirs:
        if ours.get(path) != theirs.get(path):
            return f"{path!r} is {ours.get(path, 'absent')} and {theirs.get(path, 'absent')}"
    return None
