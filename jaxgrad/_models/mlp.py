"""The multilayer perceptron."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import jax
import jax.numpy as jnp
from flax import nnx

from jaxgrad._base import checks
from jaxgrad._base.threads import require_own_jax
from jaxgrad._base.types import ArrayData, Shape
from jaxgrad._data.fields import Codes, Field, Fields, Ids, limit_of
from jaxgrad._data.tables import as_table
from jaxgrad._models import layers
from jaxgrad._models.direct_call import as_batch, by_name, read_whole
from jaxgrad._models.questions import with_question_of
from jaxgrad._models.traits import Described, Traits

Features = int | Sequence[int]

_WIDTH_ONCE, _WIDTH_BY_STEP = 8, 2
"""The numbers that stand for a code, in an input of one code and in one of several.

They do not grow with the categories, or a value that training never sees would change the model.
"""


class Shapes(dict[str, Shape]):
    """The shapes of several inputs. Flax hashes a module's plain attributes."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self.items()))

    def __eq__(self, other: object) -> bool:
        # The order decides which rows of the first kernel meet which input.
        is_reordered = isinstance(other, Shapes) and list(self) != list(other)
        return not is_reordered and super().__eq__(other) is True


class Block(nnx.Module):
    def __init__(
        self,
        in_features: int,
        width: int,
        batch_norm: bool,
        dropout: float,
        rngs: nnx.Rngs,
        bound: float | None = None,
    ) -> None:
        self.linear = layers.linear(in_features, width, bias=True, rngs=rngs, bound=bound)
        self.norm = nnx.data(layers.BatchNorm(width) if batch_norm else None)
        self.dropout = nnx.data(nnx.Dropout(dropout, rngs=rngs) if dropout else None)

    def __call__(
        self,
        x: jax.Array,
        activation: Callable[[jax.Array], jax.Array],
        shift: jax.Array | None = None,
    ) -> jax.Array:
        x = _shifted(self.linear(x), shift)
        x = activation(x if self.norm is None else self.norm(x))
        return x if self.dropout is None else self.dropout(x)


class MLP(Described):
    """`depth` blocks of Linear, BatchNorm, activation and dropout, then a Linear head.

    Initialisation, BatchNorm's momentum and its unbiased running variance are PyTorch's. The
    parameter paths are `blocks.<i>.linear`, `blocks.<i>.norm` and `head`.

    Built from the `input_shape` of windows with categories, it looks the i-th of those up in
    `embeddings.<i>`. The layer `mixer` adds what it finds to the output of the first Linear. An
    input of one code gets 8 numbers, and one of several gets 2 for each. A table has 64 rows or a
    greater power of two. It starts at zero, so a code that was never trained adds nothing.

    Args:
        in_features: The size or shape of one input, such as `windows.input_shape`. For several
            inputs, a dict of those. They are flattened and joined in its order.
        out_features: The size or shape of one output.
        depth: The number of hidden blocks. With 0 the model is linear.
        width: The units in each block.
        batch_norm: Whether the blocks normalise.
        activation: One of "relu", "leaky_relu", "relu6", "elu", "selu", "gelu", "silu", "mish",
            "softplus", "sigmoid", "tanh" and "sin", or a function.
        omega: With "sin", makes the model a SIREN (Sitzmann et al., NeurIPS 2020), where 30 is
            usual. Each block gives sin(omega * linear(x)), the kernels start as in that paper, and
            there is no BatchNorm, whatever `batch_norm` says. Train it at a rate near 3e-4.
        dropout: The share of each block's units dropped in training.
        fourier_features: With m above 0, the input becomes the sine and cosine of 2 pi x B, for a
            fixed random B with m columns. It lets the model fit fine detail of few coordinates.
        fourier_scale: The standard deviation of B, in cycles per unit of x.
        bias: Whether the head has a bias.
        rngs: The source of the starting weights.

    Examples:
        >>> jg.MLP((24, 3), 1, depth=2, rngs=nnx.Rngs(0))
        MLP((24, 3) -> (1,), 2 x 64, BatchNorm, leaky_relu; 9,152 parameters)
    """

    omega: float | None = None
    """Only a SIREN has its own, so that other models equal those in older pickles."""
    _embedded: tuple[str, ...] = ()
    """The inputs that hold codes. Likewise, only a model with some has its own."""

    def __init__(
        self,
        in_features: Features | Mapping[str, Features],
        out_features: Features,
        *,
        depth: int = 5,
        width: int = 64,
        batch_norm: bool = True,
        activation: str | Callable[[jax.Array], jax.Array] = "leaky_relu",
        omega: float | None = None,
        dropout: float = 0.0,
        fourier_features: int = 0,
        fourier_scale: float = 10.0,
        bias: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        require_own_jax()
        require_rngs(rngs)
        if not callable(activation):
            checks.choice("activation", activation, layers.ACTIVATIONS)
        if omega is not None:
            self.omega = checks.number("omega", omega)
            if activation != "sin" or not omega:
                raise ValueError(
                    'omega must be above 0, and goes with activation="sin", but got '
                    f"omega={omega} and activation={activation!r}."
                )
        self.in_features = _input_shapes(in_features)
        self.out_features = as_shape("out_features", out_features)
        self.depth = checks.integer("depth", depth, minimum=0)
        self.width = checks.integer("width", width)
        self.batch_norm = bool(batch_norm) and omega is None
        self.bias = bool(bias)
        self.activation = activation
        self.dropout = checks.number("dropout", dropout, below=1)
        self.fourier_features = checks.integer("fourier_features", fourier_features, minimum=0)
        self.fourier_scale = checks.number("fourier_scale", fourier_scale)

        shapes = self.in_features
        every = shapes.values() if isinstance(shapes, Shapes) else [shapes]
        size = sum(math.prod(shape) for shape in every if not isinstance(shape, Codes))
        if size == 0:
            raise ValueError("An MLP needs an input of numbers, but in_features has only codes.")
        frequencies = None
        if fourier_features:
            normal = jax.random.normal(rngs.params(), (size, self.fourier_features))
            size, frequencies = 2 * self.fourier_features, layers.Constant(fourier_scale * normal)
        self.frequencies = nnx.data(frequencies)
        blocks, bound = [], 1 / size if self.omega else None
        for _ in range(self.depth):
            blocks.append(Block(size, self.width, self.batch_norm, self.dropout, rngs, bound))
            size = self.width
            if self.omega:  # Each later sine's argument then has a variance of about 1.
                bound = math.sqrt(6 / size) / self.omega
        self.blocks = nnx.List(blocks)
        outputs = math.prod(self.out_features)
        self.head = layers.linear(size, outputs, bias=self.bias, rngs=rngs, bound=bound)
        if codes := codes_in(shapes):
            self._embed(codes, rngs)

    def _embed(self, codes: dict[str, Codes], rngs: nnx.Rngs) -> None:
        self._embedded, tables, size = tuple(codes), [], 0
        for shape in codes.values():
            width = _WIDTH_ONCE if math.prod(shape) == 1 else _WIDTH_BY_STEP
            # From zero, so that a code which is never trained adds nothing to a prediction.
            tables.append(nnx.Param(jnp.zeros((limit_of(shape), width), layers.default_float())))
            size += width * math.prod(shape)
        self.embeddings = nnx.List(tables)
        # Joined to the numbers, they would make each step take a gradient for those too.
        first = self.blocks[0].linear if self.depth else self.head
        self.mixer = layers.linear(size, first.out_features, bias=False, rngs=rngs)

    def __call__(self, /, x: ArrayData | None = None, **inputs: ArrayData) -> jax.Array:
        x, shift = self._joined(x, inputs)
        if self.frequencies is not None:
            angles = 2 * jnp.pi * (x @ self.frequencies[...])
            x = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=1)
        for block in self.blocks:
            x, shift = block(x, self._activate, shift), None
        x = _shifted(self.head(x), shift)
        return x if len(self.out_features) == 1 else x.reshape(len(x), *self.out_features)

    def __deepcopy__(self, memo: dict[int, object] | None = None) -> Self:
        return with_question_of(self, super().__deepcopy__(memo))

    def _activate(self, x: jax.Array) -> jax.Array:
        activation = self.activation  # A name is kept as a name, so that a file can hold it.
        if not callable(activation):
            activation = layers.ACTIVATIONS[activation]
        return activation(x if self.omega is None else self.omega * x)

    def _joined(
        self, x: ArrayData | None, inputs: dict[str, ArrayData]
    ) -> tuple[jax.Array, jax.Array | None]:
        """The numbers side by side, and what the codes add to the first layer."""
        shapes = self.in_features
        if not isinstance(shapes, Shapes):
            if x is None or inputs or isinstance(x, Mapping):
                raise TypeError(
                    "This MLP takes one array. For several inputs, give it a dict of their "
                    "shapes as in_features."
                )
            return _flat(as_batch(self, x), shapes, f"in_features={shapes}"), None
        inputs = by_name(x, inputs)
        if inputs.keys() != shapes.keys():
            raise TypeError(
                f"This MLP takes the inputs {checks.listing(shapes)} by name, but got "
                f"{checks.listing(inputs)}."
            )
        parts = {}
        for name, shape in shapes.items():
            if isinstance(shape, Codes):
                batch = _as_codes(name, inputs[name], _field(shape))
            else:
                batch = as_batch(self, inputs[name], name)
            parts[name] = _flat(batch, shape, f"{name!r} of shape {shape}")
        codes = [parts.pop(name) for name in self._embedded]
        return jnp.concatenate([*parts.values()], axis=1), self._mixed(codes) if codes else None

    def _mixed(self, codes: list[jax.Array]) -> jax.Array:
        pairs = zip(self.embeddings, codes, strict=True)
        found = [jax.lax.collapse(jnp.take(table[...], ids, axis=0), 1) for table, ids in pairs]
        return self.mixer(jnp.concatenate(found, axis=1))

    def _traits(self) -> Traits:
        if not isinstance(self.in_features, Shapes):
            return Traits()
        return Traits(inputs=Fields.of({k: _field(v) for k, v in self.in_features.items()}))

    def _summary(self) -> str:
        parts = [
            f"{self.in_features} -> {self.out_features}",
            self._embedded and f"embeds {checks.listing(self._embedded)}",
            self.fourier_features and f"{self.fourier_features} Fourier features",
            f"{self.depth} x {self.width}",
            self.batch_norm and "BatchNorm",
            getattr(self.activation, "__name__", self.activation),
            self.omega and f"omega {self.omega:g}",
            self.dropout and f"dropout {self.dropout:g}",
            self.bias and "bias",
        ]
        return ", ".join(str(part) for part in parts if part)


def require_rngs(rngs: object) -> None:
    if not isinstance(rngs, nnx.Rngs):
        raise TypeError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0), but got {rngs!r}.")


def codes_in(shapes: Shape | Shapes) -> dict[str, Codes]:
    named = shapes.items() if isinstance(shapes, Shapes) else ()
    return {name: shape for name, shape in named if isinstance(shape, Codes)}


def _field(shape: Shape) -> Field:
    if isinstance(shape, Codes):
        return Field(tuple(shape), jax.dtypes.canonicalize_dtype(int), Ids(limit_of(shape)))
    return Field(shape, layers.default_float())


def _as_codes(name: str, x: ArrayData, field: Field) -> jax.Array:
    """Codes on the host are checked. On a device, one that is past the table gives NaN."""
    if isinstance(x, jax.Array):
        return x
    return read_whole(as_table(name, x), field.dtype, field.constraint)


def _shifted(x: jax.Array, shift: jax.Array | None) -> jax.Array:
    return x if shift is None else x + shift


def _flat(x: jax.Array, shape: Shape, expected: str) -> jax.Array:
    if x.ndim == 0 or checks.squeezed(x.shape[1:]) != checks.squeezed(shape):
        raise ValueError(
            f"This MLP takes a batch of rows with {expected}, but each row has shape {x.shape[1:]}."
            + one_row_hint(x)
        )
    return x.reshape(len(x), math.prod(shape))


def one_row_hint(x: jax.Array) -> str:
    return " For a single row, as under jax.vmap, call model(x[None])[0]." if x.ndim < 2 else ""


def _input_shapes(features: Features | Mapping[str, Features]) -> Shape | Shapes:
    if not isinstance(features, Mapping):
        return as_shape("in_features", features)
    checks.input_names("in_features", features)
    return Shapes(
        (name, size if isinstance(size, Codes) else as_shape(f"in_features[{name!r}]", size))
        for name, size in features.items()
    )


def as_shape(name: str, features: Features) -> Shape:
    sizes = features if isinstance(features, Sequence) else [features]
    return tuple(checks.integer(name, size) for size in sizes)
