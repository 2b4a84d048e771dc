"""The multilayer perceptron."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from jaxgrad._data import checks
from jaxgrad._models import layers
from jaxgrad._models.direct_call import as_batch
from jaxgrad._models.traits import Described


class Block(nnx.Module):
    def __init__(
        self, in_features: int, width: int, batch_norm: bool, dropout: float, rngs: nnx.Rngs
    ) -> None:
        self.linear = layers.linear(in_features, width, bias=True, rngs=rngs)
        self.norm = nnx.data(layers.BatchNorm(width) if batch_norm else None)
        self.dropout = nnx.data(nnx.Dropout(dropout, rngs=rngs) if dropout else None)

    def __call__(self, x: jax.Array, activation: Callable[[jax.Array], jax.Array]) -> jax.Array:
        x = self.linear(x)
        x = activation(x if self.norm is None else self.norm(x))
        return x if self.dropout is None else self.dropout(x)


class MLP(Described):
    """`depth` blocks of Linear, BatchNorm, activation and dropout, then a Linear with no bias.

    Initialisation, BatchNorm's momentum and its unbiased running variance are PyTorch's. The
    parameter paths are `blocks.<i>.linear`, `blocks.<i>.norm` and `head`.

    Args:
        in_features: The size or shape of one input, such as `windows.input_shape`.
        out_features: The size or shape of one output.
        depth: The number of hidden blocks. With 0 the model is linear.
        width: The units in each block.
        batch_norm: Whether the blocks normalise.
        activation: One of "relu", "leaky_relu", "relu6", "elu", "selu", "gelu", "silu", "mish",
            "softplus", "sigmoid", "tanh" and "sin", or a function.
        dropout: The share of each block's units dropped in training.
        fourier_features: With m above 0, the input becomes the sine and cosine of 2 pi x B, for a
            fixed random B with m columns. It lets the model fit fine detail of few coordinates.
        fourier_scale: The standard deviation of B, in cycles per unit of x.
        rngs: The source of the starting weights.

    Example:
        >>> jg.MLP((24, 3), 1, depth=2, rngs=nnx.Rngs(0))
        MLP((24, 3) -> (1,), 2 x 64, BatchNorm, leaky_relu; 9,152 parameters)
    """

    def __init__(
        self,
        in_features: int | Sequence[int],
        out_features: int | Sequence[int],
        *,
        depth: int = 5,
        width: int = 64,
        batch_norm: bool = True,
        activation: str | Callable[[jax.Array], jax.Array] = "leaky_relu",
        dropout: float = 0.0,
        fourier_features: int = 0,
        fourier_scale: float = 10.0,
        rngs: nnx.Rngs,
    ) -> None:
        if not isinstance(rngs, nnx.Rngs):
            raise TypeError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0), but got {rngs!r}.")
        if not callable(activation):
            checks.choice("activation", activation, layers.ACTIVATIONS)
        self.in_features = _shape("in_features", in_features)
        self.out_features = _shape("out_features", out_features)
        self.depth = checks.integer("depth", depth, minimum=0)
        self.width = checks.integer("width", width)
        self.batch_norm = bool(batch_norm)
        self.activation = activation
        self.dropout = checks.number("dropout", dropout, below=1)
        self.fourier_features = checks.integer("fourier_features", fourier_features, minimum=0)
        self.fourier_scale = checks.number("fourier_scale", fourier_scale)

        size, frequencies = math.prod(self.in_features), None
        if fourier_features:
            normal = jax.random.normal(rngs.params(), (size, self.fourier_features))
            size, frequencies = 2 * self.fourier_features, layers.Constant(fourier_scale * normal)
        self.frequencies = nnx.data(frequencies)
        *sizes, last = [size] + [self.width] * self.depth
        self.blocks = nnx.List(
            [Block(size, self.width, self.batch_norm, self.dropout, rngs) for size in sizes]
        )
        self.head = layers.linear(last, math.prod(self.out_features), bias=False, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = as_batch(self, x)
        if x.ndim == 0 or checks.squeezed(x.shape[1:]) != checks.squeezed(self.in_features):
            raise ValueError(
                f"This MLP takes a batch of rows with in_features={self.in_features}, but each "
                f"row has shape {x.shape[1:]}."
            )
        x = x.reshape(len(x), math.prod(self.in_features))
        if self.frequencies is not None:
            angles = 2 * jnp.pi * (x @ self.frequencies[...])
            x = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=1)
        named = self.activation
        activation = named if callable(named) else layers.ACTIVATIONS[named]
        for block in self.blocks:
            x = block(x, activation)
        x = self.head(x)
        return x if len(self.out_features) == 1 else x.reshape(len(x), *self.out_features)

    def _summary(self) -> str:
        parts = [
            f"{self.in_features} -> {self.out_features}",
            self.fourier_features and f"{self.fourier_features} Fourier features",
            f"{self.depth} x {self.width}",
            self.batch_norm and "BatchNorm",
            getattr(self.activation, "__name__", self.activation),
            self.dropout and f"dropout {self.dropout:g}",
        ]
        return ", ".join(str(part) for part in parts if part)


def _shape(name: str, features: int | Sequence[int]) -> tuple[int, ...]:
    sizes = features if isinstance(features, Sequence) else [features]
    return tuple(checks.integer(name, size) for size in sizes)
