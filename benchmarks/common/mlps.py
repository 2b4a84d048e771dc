"""One network in jaxgrad, in PyTorch and in plain JAX, with the same weights."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import nnx
from torch import nn

import jaxgrad as jg
from benchmarks.common.harness import Call

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"
CORES = os.cpu_count() or 1
THREADS = sorted({1, max(CORES // 2, 1), CORES}) if DEVICE == "cpu" else [CORES]
ADAM = optax.adam(1e-3)

jax.config.update("jax_default_matmul_precision", "highest")  # PyTorch's default, on a GPU too.


AS_MODULE = "jaxgrad, given the PyTorch module"
AS_OWN_CLASS = "jaxgrad, given a Flax class of your own"


class OwnMLP(nnx.Module):
    """A copy of an `MLP` inside a class that jaxgrad does not know, and so traces on every call."""

    def __init__(self, model: jg.MLP) -> None:
        self.inner = nnx.clone(model)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.inner(x)


def in_layers(model: jg.MLP) -> nn.Sequential:
    """The same architecture in PyTorch, with new weights."""
    sizes = [math.prod(model.in_features)] + [model.width] * model.depth
    layers: list[nn.Module] = [nn.Flatten()] if len(model.in_features) > 1 else []
    for before, after in itertools.pairwise(sizes):
        norm = [nn.BatchNorm1d(after)] if model.batch_norm else []
        layers += [nn.Linear(before, after), *norm, nn.LeakyReLU()]
    return nn.Sequential(*layers, nn.Linear(sizes[-1], math.prod(model.out_features), bias=False))


def pair(inputs: Any, outputs: int, seed: int = 0, **options: Any) -> tuple[jg.MLP, nn.Sequential]:
    model = jg.MLP(inputs, outputs, **options, rngs=nnx.Rngs(seed))
    return model, jg.to_torch(model, like=in_layers(model)).to(DEVICE)


def plain_weights(model: jg.MLP) -> tuple[Any, Any]:
    """The parameters and the running statistics, as lists."""
    params, statistics = [], []
    for block in model.blocks:
        norm = block.norm
        own = [block.linear.kernel, block.linear.bias] + ([norm.scale, norm.bias] if norm else [])
        params.append([variable[...] for variable in own])
        statistics.append([norm.mean[...], norm.var[...]] if norm else [])
    return [params, model.head.kernel[...]], statistics


def plain_forward(params: Any, statistics: Any, x: Any, training: bool = False) -> tuple[Any, Any]:
    after = []
    for (kernel, bias, *affine), running in zip(params[0], statistics, strict=True):
        x = x @ kernel + bias
        if affine:
            mean, var = (x.mean(0), x.var(0)) if training else running
            x = (x - mean) * (jax.lax.rsqrt(var + 1e-5) * affine[0]) + affine[1]
            after.append([0.9 * running[0] + 0.1 * mean, 0.9 * running[1] + 0.1 * var])
        x = jnp.where(x > 0, x, 0.01 * x)
    return x @ params[1], after


@functools.partial(jax.jit, static_argnums=0)
def plain_epoch(
    optimizer: optax.GradientTransformation,
    params: Any,
    statistics: Any,
    x: Any,
    y: Any,
    order: Any,
) -> tuple[Any, Any]:
    """The parameters and statistics after a step on each row of `order`."""

    def step(state: Any, rows: Any) -> tuple[Any, None]:
        params, statistics, moments = state

        def loss(params: Any) -> Any:
            prediction, after = plain_forward(params, statistics, x[rows], training=True)
            return jnp.mean((prediction - y[rows]) ** 2), after

        gradients, after = jax.grad(loss, has_aux=True)(params)
        updates, moments = optimizer.update(gradients, moments)
        return (optax.apply_updates(params, updates), after, moments), None

    return jax.lax.scan(step, (params, statistics, optimizer.init(params)), order)[0][:2]


def points(rows: int, inputs: int, outputs: int = 1) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(0).random((rows, inputs), np.float32)
    return x, np.sin(6 * x[:, :outputs]) * x[:, -1:]


def tensors(*arrays: np.ndarray) -> list[torch.Tensor]:
    return [torch.from_numpy(array).to(DEVICE) for array in arrays]


def torch_settings(run: Callable[..., Any], chunks: Iterable[int] = ()) -> dict[str, Call]:
    """`run` under each thread count, and with each chunk size if it takes one."""

    def setting(threads: int, *chunk: int) -> tuple[str, Call]:
        def call() -> Any:
            torch.set_num_threads(threads)
            return run(*chunk)

        words = [f"chunk {size:,}" for size in chunk] + [
            "1 thread" if threads == 1 else f"{threads} threads"
        ]
        return ", ".join(words), call

    options = [(size,) for size in chunks] or [()]
    return dict(setting(threads, *chunk) for threads in THREADS for chunk in options)
