"""Stacked networks, for the GPU table: beside PyTorch's own stack, and as a tree."""

import copy
import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import optax
import torch
from flax import nnx
from torch import nn

import jaxgrad as jg
from benchmarks.common.harness import Contender, compare
from benchmarks.common.mlps import DEVICE, pair, points, tensors
from benchmarks.common.results import Comparison
from benchmarks.training.mlp_steps import CHECKED_STEPS, same_move

BATCH = 256
Capture = Callable[[Callable[[], None]], Callable[[], None]]
"""Makes a CUDA graph of a step."""


def in_jaxgrad(models: list[jg.MLP], data: Any, steps: int) -> Contender:
    """The time includes checking each model, stacking it and handing it back."""
    trained = [nnx.clone(model) for model in models]
    options = {
        "stack": True,
        "batch_size": BATCH,
        "each": [{"seed": i} for i in range(len(models))],
    }

    def train() -> Any:
        return jg.fit_many(trained, *data, steps=steps, **options)

    def check() -> np.ndarray:
        own, first = list(map(nnx.clone, models)), (part[: CHECKED_STEPS * BATCH] for part in data)
        jg.fit_many(own, *first, epochs=1, shuffle=False, optimizer=optax.sgd(0.01), **options)
        heads = [[model.head.kernel[...] for model in each] for each in (own, models)]
        return np.subtract(*heads).ravel()

    return Contender("jaxgrad", {"stack=True": train}, steps * len(models), check=check)


def in_torch(nets: list[nn.Module], data: Any, epochs: int, capture: Capture) -> Contender:
    """Each network has its own shuffle, made on the device. A step copies in its indices alone."""
    x, y = tensors(*data)
    count, head, outline = len(nets), f"{len(nets[0]) - 1}.weight", copy.deepcopy(nets[0]).train()
    forward = torch.vmap(functools.partial(torch.func.functional_call, outline.to("meta")))

    def epochs_of(make: Callable[[Any], Any]) -> tuple[Any, Callable[[torch.Tensor], None]]:
        params, buffers = torch.func.stack_module_state(nets)
        optimizer = make(params.values())
        rows = torch.arange(BATCH, device=DEVICE).repeat(count, 1)

        def step() -> None:
            optimizer.zero_grad()
            (
                count * nn.functional.mse_loss(forward((params, buffers), x[rows]), y[rows])
            ).backward()
            optimizer.step()

        replay = capture(step)
        with torch.no_grad():  # The warm-up has trained them.
            for name, start in torch.func.stack_module_state(nets)[0].items():
                params[name].copy_(start)

        def epoch(orders: torch.Tensor) -> None:
            for batch in orders.split(BATCH, dim=1):
                rows.copy_(batch)
                replay()

        return params, epoch

    trained, epoch = epochs_of(
        functools.partial(torch.optim.Adam, fused=True, capturable=DEVICE == "cuda")
    )

    def train() -> np.ndarray:
        for _ in range(epochs):
            epoch(torch.rand(count, len(x), device=DEVICE).argsort(dim=1))
        return trained[head].detach().cpu().numpy()

    def check() -> np.ndarray:
        own, epoch = epochs_of(lambda parameters: torch.optim.SGD(parameters, 0.01))
        epoch(torch.arange(CHECKED_STEPS * BATCH, device=DEVICE).repeat(count, 1))
        return (
            (own[head] - torch.stack([net[-1].weight for net in nets]))
            .detach()
            .cpu()
            .numpy()
            .ravel()
        )

    name, steps = "PyTorch, `vmap` in a CUDA graph", epochs * len(x) // BATCH
    return Contender(name, {"": train}, steps * count, check)


def networks(
    count: int, per_epoch: int, epochs: int, capture: Capture, **network: Any
) -> Comparison:
    """PyTorch has no cost per call to spread, so it is timed on an eighth of the steps."""
    models, nets = zip(*(pair(2, 1, seed, **network) for seed in range(count)), strict=True)
    data, steps = points(BATCH * per_epoch, 2), per_epoch * epochs
    contenders = [
        in_jaxgrad(list(models), data, steps),
        in_torch(list(nets), data, max(epochs // 8, 1), capture),
    ]
    size = f"{models[0].depth} x {models[0].width}"
    title = f"`fit_many`, {count} of {size}, {steps:,} steps at batch {BATCH}"
    return compare(title, "network's step", contenders, rounds=3, agree=same_move)


def tree(title: str, pixels: np.ndarray, max_depth: int, **network: Any) -> Comparison:
    x = np.indices(pixels.shape).reshape(2, -1).T / (len(pixels) - 1)
    make = lambda rngs: jg.MLP(2, 1, fourier_features=32, **network, rngs=rngs)
    options = {"max_depth": max_depth, "divide": "all", "epochs": 10}

    def grow(stack: bool) -> float:
        nodes = jg.fit_tree(make, x, pixels.ravel() / 255, stack=stack, **options).nodes
        return np.mean([node.rmse for node in nodes if node.depth == nodes[-1].depth])

    contenders = [
        Contender("jaxgrad", {"stack=True": functools.partial(grow, True)}, 1),
        Contender("jaxgrad without `stack`", {"": functools.partial(grow, False)}, 1),
    ]
    # Long runs magnify rounding, so the two trees are only about as good as each other.
    return compare(title, "tree", contenders, rounds=3, agree=lambda a, b: abs(a / b - 1) < 0.2)


def full(capture: Capture) -> list[Comparison]:
    results = [networks(count, 128, 128, capture) for count in (8, 64, 512)]
    if importlib.util.find_spec("skimage") is None:
        print("scikit-image is not installed, so the tree is left out.", file=sys.stderr)
        return results
    camera = importlib.import_module("skimage.data").camera()
    return [*results, tree("`fit_tree`, the camera image, 85 nodes", camera, 3)]


def small(capture: Capture) -> list[Comparison]:
    pixels = 255 * np.random.default_rng(0).random((16, 16))
    return [
        networks(2, CHECKED_STEPS, 1, capture, depth=1),
        tree("`fit_tree`, one node", pixels, 0, depth=1),
    ]
