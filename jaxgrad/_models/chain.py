"""A chain of layers under PyTorch's names, as `from_torch` makes it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx

from jaxgrad._base.types import ArrayData
from jaxgrad._models import layers
from jaxgrad._models.direct_call import as_batch
from jaxgrad._models.traits import Described, Traits


class Step(NamedTuple):
    op: str
    options: tuple[tuple[str, Any], ...] = ()
    name: str | None = None
    """The dotted path of the layer that does the step, if it has state."""

    @property
    def changes_values(self) -> bool:
        """Whether the step does more than move values, in evaluation mode."""
        return self.op not in ("dropout", "flatten", "squeeze", "reshape", "detach")


class Group(nnx.Module):
    """Stands for a torch container, so that paths keep their segments."""


def at_path(model: nnx.Module, path: str) -> Any:
    """The layer or variable at a dotted path. The empty path is the model's own."""
    keys = path.split(".") if path else []
    for key in keys:
        model = vars(model)[key]  # `getattr` would find Flax's own methods too.
    return model


def _flatten(x: jax.Array, start_dim: int, end_dim: int) -> jax.Array:
    start, stop = _row_axis(x, start_dim), end_dim % x.ndim + 1
    return x.reshape(*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:])


def _squeeze(x: jax.Array, dim: int | tuple[int, ...] | None) -> jax.Array:
    return x.reshape(squeezed_shape(x.shape, dim))


def squeezed_shape(shape: tuple[int, ...], dim: int | tuple[int, ...] | None) -> tuple[int, ...]:
    """The batch axis always stays, so that a row's result does not depend on the batch size."""
    if dim is None:
        dim = tuple(range(len(shape)))
    axes = {axis % len(shape) for axis in (dim if isinstance(dim, tuple) else [dim])} - {0}
    return tuple(size for axis, size in enumerate(shape) if size != 1 or axis not in axes)


def _reshape(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    if -1 not in shape and math.prod(shape) != math.prod(x.shape[1:]):
        raise ValueError(
            f"Rows of shape {x.shape[1:]} cannot be reshaped to {shape} without changing the "
            "number of rows. Pass rows of the shape that the model was written for."
        )
    return x.reshape(len(x), *shape)


def _held_batch_norm(layer: layers.BatchNorm, x: jax.Array) -> jax.Array:
    """Normalises by the running statistics, and leaves them alone, in either mode."""
    held = nnx.clone(layer)
    held.eval()
    return held(x)


def _row_axis(x: jax.Array, dim: int) -> int:
    if dim % x.ndim == 0:
        raise ValueError(f"dim={dim} is the batch axis here, so it would mix rows.")
    return dim % x.ndim


_FUNCTIONS: dict[str, Callable[..., jax.Array]] = layers.ACTIVATIONS | {
    "softmax": lambda x, dim: jax.nn.softmax(x, _row_axis(x, dim)),
    "log_softmax": lambda x, dim: jax.nn.log_softmax(x, _row_axis(x, dim)),
    "flatten": _flatten,
    "squeeze": _squeeze,
    "reshape": _reshape,
    "detach": jax.lax.stop_gradient,
}
_LAYERS: dict[str, Callable[..., nnx.Module]] = {
    "linear": layers.linear,
    "batch_norm": lambda rngs, **options: layers.BatchNorm(**options),
    "held_batch_norm": lambda rngs, **options: layers.BatchNorm(**options),
    "layer_norm": lambda rngs, **options: layers.LayerNorm(**options),
    "dropout": lambda rngs, p: nnx.Dropout(p, rngs=rngs),
}


class Chain(Described):
    """Applies `steps` in turn. The parameters at the paths `frozen` are not `nnx.Param`s."""

    def __init__(
        self, steps: Sequence[Step], frozen: Sequence[str] = (), *, rngs: nnx.Rngs | None = None
    ) -> None:
        self._steps, self._frozen = tuple(steps), tuple(frozen)
        rngs = nnx.Rngs(0) if rngs is None else rngs
        for step in self._steps:
            if step.op not in (_FUNCTIONS if step.name is None else _LAYERS):
                raise ValueError(f"There is no step called {step.op!r}.")
        # A layer that is called twice is in two steps, and is made once.
        for name, step in {step.name: step for step in self._steps if step.name}.items():
            self._attach(name, _LAYERS[step.op](**dict(step.options), rngs=rngs))
        for path in self._frozen:
            name, _, leaf = path.rpartition(".")
            setattr(at_path(self, name), leaf, layers.Constant(at_path(self, path)[...]))

    def __call__(self, x: ArrayData) -> jax.Array:
        x = as_batch(self, x)
        for op, options, name in self._steps:
            expected = dict(options).get("in_features")
            if expected and (x.ndim < 2 or x.shape[-1] != expected):
                raise ValueError(f"Layer {name!r} takes {expected} features, not {x.shape[1:]}.")
            if name is None:
                x = _FUNCTIONS[op](x, **dict(options))
            elif op == "held_batch_norm":
                x = _held_batch_norm(at_path(self, name), x)
            else:
                x = at_path(self, name)(x)
        return x

    def _traits(self) -> Traits:
        ops = [step.op for step in self._steps if step.changes_values]
        return Traits(last_op=ops[-1] if ops else None)

    def _attach(self, path: str, layer: nnx.Module) -> None:
        owner: Any = self
        *groups, last = path.split(".")
        for key, child in [*((key, Group()) for key in groups), (last, layer)]:
            if not hasattr(owner, key):
                setattr(owner, key, child)
            elif child is layer or not isinstance(getattr(owner, key), Group):
                raise ValueError(f"The layer name {path!r} is taken by Flax. Rename the layer.")
            owner = getattr(owner, key)

    def _summary(self) -> str:
        ops = [step.op for step in self._steps]
        return " > ".join(ops if len(ops) <= 7 else [*ops[:4], f"{len(ops) - 5} more", ops[-1]])


def steps_of(chain: Chain) -> tuple[Step, ...]:
    """A function, because every public name of a model is promised to users."""
    return chain._steps


def frozen_of(chain: Chain) -> tuple[str, ...]:
    return chain._frozen
