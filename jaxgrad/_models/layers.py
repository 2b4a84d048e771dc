"""Layers and activations that behave as PyTorch's do."""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from flax import nnx
from flax.errors import TraceContextError
from jax.typing import ArrayLike

_COUNTED: contextvars.ContextVar[jax.Array | None] = contextvars.ContextVar(
    "the rows that BatchNorm counts", default=None
)


class Constant(nnx.Variable):
    """State that is saved with a model and never trained."""


class Setting(Constant):
    """Numbers that programs take as data, but that a file holds in its recipe, and in no array."""


def leaky_relu(x: jax.Array, negative_slope: float = 0.01) -> jax.Array:
    return jnp.where(x > 0, x, negative_slope * x)  # At 0, JAX's own has slope 1.


def softplus(x: jax.Array, beta: float = 1.0, threshold: float = 20.0) -> jax.Array:
    return jnp.where(beta * x > threshold, x, jax.nn.softplus(beta * x) / beta)


def gelu(x: jax.Array, approximate: str = "none") -> jax.Array:
    return jax.nn.gelu(x, approximate=approximate == "tanh")


ACTIVATIONS: dict[str, Callable[..., jax.Array]] = {
    "relu": jax.nn.relu,
    "leaky_relu": leaky_relu,
    "relu6": jax.nn.relu6,
    "elu": jax.nn.elu,
    "selu": jax.nn.selu,
    "gelu": gelu,
    "silu": jax.nn.silu,
    "mish": jax.nn.mish,
    "softplus": softplus,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "sin": jnp.sin,
}


def default_float() -> jnp.dtype:
    return jax.dtypes.canonicalize_dtype(float)


def linear(
    in_features: int, out_features: int, *, bias: bool, rngs: nnx.Rngs, bound: float | None = None
) -> nnx.Linear:
    """Its bias is uniform within 1 / sqrt(in_features), and so is a kernel without a `bound`."""

    def uniform(bound: float) -> Callable[..., jax.Array]:
        return functools.partial(jax.random.uniform, minval=-bound, maxval=bound)

    usual = 1 / math.sqrt(in_features)
    return nnx.Linear(
        in_features,
        out_features,
        use_bias=bias,
        kernel_init=uniform(bound or usual),
        bias_init=uniform(usual),
        param_dtype=default_float(),
        rngs=rngs,
    )


class _Norm(nnx.Module):
    def __init__(self, shape: tuple[int, ...], eps: float, scale: bool, bias: bool) -> None:
        self.eps = eps
        # `nnx.data` makes the attribute part of the state even where it is None.
        self.scale = nnx.data(nnx.Param(jnp.ones(shape, default_float())) if scale else None)
        self.bias = nnx.data(nnx.Param(jnp.zeros(shape, default_float())) if bias else None)

    def _affine(self, x: jax.Array, gain: ArrayLike = 1.0) -> jax.Array:
        x = x * (gain if self.scale is None else gain * self.scale[...])
        return x if self.bias is None else x + self.bias[...]


class BatchNorm(_Norm):
    """`torch.nn.BatchNorm1d`, with features on axis 1.

    Flax's own keeps a biased running variance, and takes E[x^2] - E[x]^2, which cancels on
    inputs with an offset.
    """

    def __init__(
        self,
        features: int,
        *,
        eps: float = 1e-5,
        momentum: float = 0.1,
        scale: bool = True,
        bias: bool = True,
    ) -> None:
        super().__init__((features,), eps, scale, bias)
        self.momentum = momentum
        self.use_running_average = False
        self.mean = nnx.BatchStat(jnp.zeros(features, default_float()))
        self.var = nnx.BatchStat(jnp.ones(features, default_float()))

    def __call__(self, x: jax.Array) -> jax.Array:
        if x.ndim < 2 or x.shape[1] != len(self.mean[...]):
            raise ValueError(f"BatchNorm takes {len(self.mean[...])} features, not {x.shape[1:]}.")
        x = jnp.moveaxis(x, 1, -1)
        if self.use_running_average:
            gain = jax.lax.rsqrt(self.var[...] + self.eps)
            return jnp.moveaxis(self._affine(x - self.mean[...], gain), -1, 1)

        rows = x.reshape(-1, x.shape[-1]).astype(jnp.result_type(x, float))
        if len(rows) < 2:
            raise ValueError(
                "BatchNorm in training mode needs more than one row. Call model.eval() first."
            )
        # As in PyTorch, the batch's own variance normalises it, and the unbiased one is kept.
        mean, variance = unbiased_moments(jax.lax.stop_gradient(rows))
        for running, seen in ((self.mean, mean), (self.var, variance)):
            updated = running[...] + self.momentum * (seen - running[...])
            try:
                running[...] = updated.astype(running.dtype)
            except TraceContextError:
                raise ValueError(
                    "BatchNorm is in training mode, and cannot update its statistics from inside "
                    "jax.grad or jax.jit. Nor would a row's slope be its own. Call model.eval() "
                    "first, or for an MLP pass batch_norm=False. To train it, use nnx.grad."
                ) from None
        scale = 1.0 if self.scale is None else self.scale[...]
        bias = 0.0 if self.bias is None else self.bias[...]
        return jnp.moveaxis(batch_norm(self.eps, rows, scale, bias).reshape(x.shape), -1, 1)


@contextlib.contextmanager
def counting(mask: jax.Array | None) -> Iterator[None]:
    """While a model is traced in this block, BatchNorm's statistics are of these rows alone.

    The other rows must be finite. It is for stock models only: a `jax.jit` inside any other would
    keep the mask of its first trace.
    """
    token = _COUNTED.set(mask)
    try:
        yield
    finally:
        _COUNTED.reset(token)


def batch_norm(eps: float, rows: jax.Array, scale: ArrayLike, bias: ArrayLike) -> jax.Array:
    return _batch_norm(eps, rows, scale, bias, _counted(rows))


def unbiased_moments(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    counted = _counted(rows)
    mean, variance = _moments(rows, counted)
    count = len(rows) if counted is None else counted.sum()
    return mean, variance * (count / (count - 1))


def _counted(rows: jax.Array) -> jax.Array | None:
    """A column of 1 and 0. Each row of the batch has as many of `rows`, one after the other."""
    mask = _COUNTED.get()
    if mask is None:
        return None
    return jnp.repeat(mask, len(rows) // len(mask)).astype(rows.dtype)[:, None]


def _mean(rows: jax.Array, counted: jax.Array | None) -> jax.Array:
    return rows.mean(axis=0) if counted is None else (counted * rows).sum(axis=0) / counted.sum()


def _moments(rows: jax.Array, counted: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    mean = _mean(rows, counted)
    return mean, _mean(jnp.square(rows - mean), counted)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _batch_norm(
    eps: float, rows: jax.Array, scale: ArrayLike, bias: ArrayLike, counted: jax.Array | None
) -> jax.Array:
    mean, variance = _moments(rows, counted)
    return (rows - mean) * (jax.lax.rsqrt(variance + eps) * scale) + bias


@_batch_norm.defjvp
def _batch_norm_jvp(
    eps: float, primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    """Grouped so that the backward pass sums over the rows twice, where autodiff's takes four."""
    (rows, scale, _, counted), (d_rows, d_scale, d_bias, _) = primals, tangents
    mean, variance = _moments(rows, counted)
    centred, inverse = rows - mean, jax.lax.rsqrt(variance + eps)
    gain = inverse * scale
    d_gain = inverse * (d_scale - gain * inverse * _mean(centred * d_rows, counted))
    d_shift = d_bias - gain * _mean(d_rows, counted)
    return _batch_norm(eps, *primals), gain * d_rows + d_gain * centred + d_shift


class LayerNorm(_Norm):
    """`torch.nn.LayerNorm`, over the trailing axes `shape`."""

    def __init__(self, shape: tuple[int, ...], *, eps: float, scale: bool, bias: bool) -> None:
        super().__init__(shape, eps, scale, bias)
        self.shape = shape

    def __call__(self, x: jax.Array) -> jax.Array:
        if x.shape[1:][-len(self.shape) :] != self.shape:
            raise ValueError(f"LayerNorm takes rows that end in {self.shape}, not {x.shape[1:]}.")
        y, _, _ = normalized(x, tuple(range(-len(self.shape), 0)), self.eps)
        return self._affine(y)


def normalized(
    x: jax.Array, axes: tuple[int, ...], eps: float
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """With the mean, and one over the deviation."""
    deviations, mean = centred(x, axes)
    inverse = inverse_root(jnp.square(deviations).mean(axes, keepdims=True) + eps)
    return (deviations * inverse).astype(jnp.result_type(x, float)), mean, inverse


def centred(x: jax.Array, axes: int | tuple[int, ...] | None) -> tuple[jax.Array, jax.Array]:
    """With the mean. Equal values give exactly 0, since a norm would blow up any rounding."""
    mean = widened(x).mean(axes, keepdims=True)
    rest = jax.lax.stop_gradient((x - mean).mean(axes, keepdims=True))
    if not jnp.iscomplexobj(rest):  # `reduce_precision` takes only real values.
        # This mean was rounded too.
        bits = jnp.finfo(rest.dtype)
        rest = jax.lax.reduce_precision(rest, bits.nexp, bits.nmant - 4)
    # Far from the mean, `x - mean` is itself rounded, and `rest` would only spoil the mean.
    is_near = (jnp.abs(x - mean) < jnp.abs(mean) / 2).all(axes, keepdims=True)
    return x - mean - rest, jnp.where(is_near, mean + rest, mean)


def widened(x: jax.Array) -> jax.Array:
    """To at least float32, since a sum in 16 bits would keep few digits."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def inverse_root(variance: jax.Array) -> jax.Array:
    """The slope of `rsqrt` is a power of -1.5, which vanishes in float32 for values above 1e12."""
    return 1 / jnp.sqrt(variance)
