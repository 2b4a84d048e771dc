"""A CNN, an LSTM and a transformer, each as a PyTorch module and as its twin in Flax."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from torch import nn

from benchmarks.common.mlps import DEVICE

WIDTH, HEADS, TOKENS, CLASSES = 32, 4, 16, 10


class TorchCNN(nn.Module):
    """The network of PyTorch's MNIST example, with logits for outputs."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 32, 3), nn.Conv2d(32, 64, 3)
        self.dropout1, self.dropout2 = nn.Dropout(0.25), nn.Dropout(0.5)
        self.hidden, self.head = nn.Linear(9216, 128), nn.Linear(128, CLASSES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = nn.functional.max_pool2d(self.conv2(self.conv1(x).relu()).relu(), 2)
        return self.head(self.dropout2(self.hidden(self.dropout1(x).flatten(1)).relu()))


class FlaxCNN(nnx.Module):
    def __init__(self, net: TorchCNN) -> None:
        rngs = nnx.Rngs(0)
        self.conv1, self.conv2 = _conv(net.conv1), _conv(net.conv2)
        self.dropout1 = nnx.Dropout(net.dropout1.p, rngs=rngs)
        self.dropout2 = nnx.Dropout(net.dropout2.p, rngs=rngs)
        self.hidden, self.head = _linear(net.hidden), _linear(net.head)
        by_channel = self.hidden.kernel[...].reshape(64, 144, 128)
        self.hidden.kernel[...] = by_channel.swapaxes(0, 1).reshape(9216, 128)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.relu(self.conv2(nnx.relu(self.conv1(x.reshape(-1, 28, 28, 1)))))
        x = self.dropout1(nnx.max_pool(x, (2, 2), (2, 2))).reshape(len(x), -1)
        return self.head(self.dropout2(nnx.relu(self.hidden(x))))


class TorchLSTM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(5, WIDTH, 2, batch_first=True)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(x)[0][:, -1])


class FlaxLSTM(nnx.Module):
    def __init__(self, net: TorchLSTM) -> None:
        self.layers = nnx.List()
        for inputs, hidden, input_bias, hidden_bias in net.lstm.all_weights:
            cell = nnx.OptimizedLSTMCell(inputs.shape[1], WIDTH, rngs=nnx.Rngs(0))
            # Flax leaves out the second bias, which would count in PyTorch's norms.
            cell.dense_i = _dense(inputs, input_bias)
            cell.dense_h = _dense(hidden, hidden_bias)
            self.layers.append(nnx.RNN(cell))
        self.head = _linear(net.head)

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in self.layers:
            x = layer(x)
        return self.head(x[:, -1])


class TorchTransformer(nn.Module):
    def __init__(self, words: int) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(words, WIDTH), nn.Embedding(TOKENS, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, dropout=0.0, batch_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.words(ids) + self.places(
            torch.arange(TOKENS, device=ids.device).repeat(len(ids), 1)
        )
        for layer in self.layers:
            x = layer(x)
        return self.head(x.mean(1))


class _FlaxEncoderLayer(nnx.Module):
    def __init__(self, layer: nn.TransformerEncoderLayer) -> None:
        rngs, theirs = nnx.Rngs(0), layer.self_attn
        self.attention = own = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        weights = *theirs.in_proj_weight.chunk(3), theirs.out_proj.weight
        for part, weight in zip((own.query, own.key, own.value, own.out), weights, strict=True):
            part.kernel[...] = _array(weight).T.reshape(part.kernel.shape)
        self.up, self.down = _linear(layer.linear1), _linear(layer.linear2)
        self.norm1 = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)
        self.norm2 = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.norm1(x + self.attention(x))
        return self.norm2(x + self.down(nnx.relu(self.up(x))))


class FlaxTransformer(nnx.Module):
    def __init__(self, net: TorchTransformer) -> None:
        self.words, self.places = _embed(net.words), _embed(net.places)
        self.layers = nnx.List(map(_FlaxEncoderLayer, net.layers))
        self.head = _linear(net.head)

    def __call__(self, ids: jax.Array) -> jax.Array:
        x = self.words(ids) + self.places(jnp.arange(TOKENS))[None]
        for layer in self.layers:
            x = layer(x)
        return self.head(x.mean(1))


@dataclasses.dataclass(frozen=True)
class Twins:
    name: str
    net: nn.Module
    in_flax: Callable[..., nnx.Module]
    """Makes the twin of `net`, or of a copy of it, with the same weights."""
    draw: Callable[[np.random.Generator, int], np.ndarray]

    def data(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(0)
        return self.draw(rng, rows), rng.integers(CLASSES, size=rows)


def cnn() -> Twins:
    draw = lambda rng, rows: rng.standard_normal((rows, 1, 28, 28), np.float32)
    return Twins("PyTorch's MNIST CNN", _seeded(TorchCNN), FlaxCNN, draw)


def lstm() -> Twins:
    draw = lambda rng, rows: rng.standard_normal((rows, 48, 5), np.float32)
    return Twins("LSTM, 2 x 32, 48 steps of 5", _seeded(TorchLSTM), FlaxLSTM, draw)


def transformer(words: int = 1000) -> Twins:
    draw = lambda rng, rows: rng.integers(words, size=(rows, TOKENS))
    net = _seeded(lambda: TorchTransformer(words))
    return Twins("transformer, 2 x 32, 16 tokens", net, FlaxTransformer, draw)


def _seeded(make: Callable[[], nn.Module]) -> nn.Module:
    torch.manual_seed(0)
    return make().to(DEVICE)


def _array(tensor: torch.Tensor) -> jax.Array:
    return jnp.array(tensor.detach().cpu().numpy())


def _dense(weight: torch.Tensor, bias: torch.Tensor) -> nnx.Linear:
    layer = nnx.Linear(weight.shape[1], len(weight), rngs=nnx.Rngs(0))
    layer.kernel[...], layer.bias[...] = _array(weight).T, _array(bias)
    return layer


def _linear(theirs: nn.Linear) -> nnx.Linear:
    return _dense(theirs.weight, theirs.bias)


def _conv(theirs: nn.Conv2d) -> nnx.Conv:
    sizes = theirs.in_channels, theirs.out_channels, theirs.kernel_size
    layer = nnx.Conv(*sizes, padding="VALID", rngs=nnx.Rngs(0))
    layer.kernel[...] = _array(theirs.weight).transpose(2, 3, 1, 0)
    layer.bias[...] = _array(theirs.bias)
    return layer


def _embed(theirs: nn.Embedding) -> nnx.Embed:
    layer = nnx.Embed(*theirs.weight.shape, rngs=nnx.Rngs(0))
    layer.embedding[...] = _array(theirs.weight)
    return layer
