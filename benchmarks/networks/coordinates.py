"""A hash grid: its step beside PyTorch's, and its fits beside a tree and a SIREN."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from flax import nnx
from matplotlib.figure import Figure
from skimage import data
from torch import nn

import jaxgrad as jg
from benchmarks.common.harness import compare, forget_programs, timed
from benchmarks.common.mlps import CORES, DEVICE, points, tensors
from benchmarks.common.pages import save_figure
from benchmarks.common.report import table
from benchmarks.common.results import Comparison
from benchmarks.training.mlp_steps import in_jaxgrad, in_torch, resident, same_move, sliced
from jaxgrad._models.grid import GAIN

BATCH = 1024
HELD_OUT = 0.1


class HashGrid(nn.Module):
    """The same encoding of points in a square, for all levels at once and in few operations.

    The table's entries are its rows, as in `nn.Embedding`, or if it `is_tuned` its columns.
    """

    def __init__(self, twin: Any, is_tuned: bool) -> None:
        super().__init__()
        self.is_tuned, self.mask = is_tuned, twin.table_size - 1
        self.table = nn.Parameter((twin.table if is_tuned else twin.table.T).detach().contiguous())
        self.register_buffer("cells", twin.cells[..., None].float())
        self.register_buffer("factors", twin.factors[:, None, :, None].int())
        self.register_buffer("starts", twin.starts[:, None].int())
        self.register_buffer("is_hashed", twin.is_hashed[:, None])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        position = x.T[:, None] * self.cells
        low = position.floor().minimum(self.cells - 1)
        within, low = position - low, low.int()
        rows, columns = torch.stack([low, low + 1], dim=1) * self.factors
        down, across = torch.stack([1 - within, within], dim=1)
        ids = torch.where(
            self.is_hashed, (rows[:, None] ^ columns) & self.mask, rows[:, None] + columns
        )
        ids = (ids + self.starts).long().ravel()
        weights = (GAIN * down[:, None] * across).reshape(4, -1)
        corners = self.table.index_select(int(self.is_tuned), ids)
        corners = corners if self.is_tuned else corners.T
        return (corners.reshape(-1, *weights.shape) * weights).sum(dim=1).reshape(-1, len(x)).T


def grid(resolution: Any, axes: int = 2, outputs: int = 1) -> jg.GridMLP:
    return jg.GridMLP(axes, outputs, resolution=resolution, rngs=nnx.Rngs(0))


def in_layers(model: jg.GridMLP, is_tuned: bool = True) -> nn.Sequential:
    """With the same weights."""
    twin = jg.to_torch(model)
    hidden = [layer for block in twin.blocks for layer in (block.linear, nn.ReLU(inplace=True))]
    return nn.Sequential(HashGrid(twin, is_tuned), *hidden, twin.head).to(DEVICE)


def step(size: int, steps: int) -> Comparison:
    rows, model = points(size * steps, 2), grid(512)
    peer = functools.partial(in_torch, batches=sliced(rows, size), size=size, steps=steps // 2)
    contenders = [
        in_jaxgrad(model, lambda: rows, size, steps),
        peer("PyTorch, a row for each entry, fused Adam", in_layers(model, is_tuned=False)),
        peer("PyTorch, a column for each entry, fused Adam", in_layers(model)),
        peer("PyTorch, the same with `torch.compile`", in_layers(model), compiled=True),
    ]
    return compare(f"Training a `GridMLP`, batch {size:,}", "step", contenders, agree=same_move)


def run() -> Comparison:
    return step(4096, 128)


# Each way to fit takes the points, the pixels and a setting. It gives a predictor and its size.

Fitted = tuple[Callable[[np.ndarray], np.ndarray], int]


def fitted(model: nnx.Module) -> Fitted:
    sizes = (leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param)))
    return functools.partial(jg.predict, model), sum(sizes)


def by_grid(
    x: np.ndarray, y: np.ndarray, epochs: int, resolution: int = 512, **options: Any
) -> Fitted:
    model = grid(resolution, x.shape[1], y.shape[1])
    jg.fit(model, x, y, epochs=epochs, decay="cosine", **{"batch_size": BATCH} | options)
    return fitted(model)


@functools.cache
def starting_net() -> nn.Sequential:
    return in_layers(grid(512))


def by_torch(x: np.ndarray, y: np.ndarray, epochs: int) -> Fitted:
    torch.set_num_threads(CORES)
    net, steps = copy.deepcopy(starting_net()), epochs * -(-len(x) // BATCH)
    adam = torch.optim.Adam(net.parameters(), fused=True)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(adam, steps)
    for _ in range(epochs):
        for inputs, targets in resident(*tensors(x, y), len(x), BATCH, shuffle=True):
            adam.zero_grad()
            nn.functional.mse_loss(net(inputs), targets).backward()
            adam.step()
            cosine.step()
    size = sum(each.numel() for each in net.parameters())
    return lambda x: net(*tensors(x)).detach().cpu().numpy(), size


def node(rngs: nnx.Rngs) -> jg.MLP:
    return jg.MLP(2, 1, fourier_features=32, rngs=rngs)


def by_tree(x: np.ndarray, y: np.ndarray, depth: int) -> Fitted:
    return fitted(jg.fit_tree(node, x, y, max_depth=depth, divide="all", epochs=10))


def by_growing_tree(x: np.ndarray, y: np.ndarray, nodes: int) -> Fitted:
    options = {"steps": 1000, "learning_rate": 0.005, "decay": "cosine", "overlap": 0.05}
    return fitted(jg.fit_tree(node, x, y, max_nodes=nodes, divide="all", **options))


def by_siren(x: np.ndarray, y: np.ndarray, epochs: int) -> Fitted:
    model = jg.MLP(2, 1, depth=4, width=128, activation="sin", omega=30, rngs=nnx.Rngs(0))
    options = {"batch_size": BATCH, "learning_rate": 3e-4, "decay": "cosine"}
    jg.fit(model, 2 * x - 1, y, epochs=epochs, **options)
    predict, size = fitted(model)
    return lambda x: predict(2 * x - 1), size


WAYS = {
    "`GridMLP`": (by_grid, "epochs={}", [3, 8, 14, 28]),
    "the same grid in tuned PyTorch": (by_torch, "epochs={}", [3, 14]),
    "SIREN, 4 x 128": (by_siren, "epochs={}", [3, 10]),
    "tree of `MLP`s, by error": (by_growing_tree, "max_nodes={}", [9, 41]),
    "tree of `MLP`s, by depth": (by_tree, "max_depth={}", [3]),
}


class Result(NamedTuple):
    parameters: int
    seconds: float
    decibels: float


def measured(fit: Callable[..., Fitted], image: np.ndarray, held_out: float = 0) -> Result:
    """On the pixels that were held out, if there are any. The time includes compiling."""
    x = np.indices(image.shape[:2]).reshape(2, -1).T / np.subtract(image.shape[:2], 1)
    x, y = np.float32(x), np.float32(image.reshape(len(x), -1) / 255)
    seen = np.random.default_rng(0).random(len(x)) >= held_out
    forget_programs()
    seconds, (predict, parameters) = timed(lambda: fit(x[seen], y[seen]))
    scored = ~seen if held_out else seen
    error = np.mean((predict(x[scored]) - y[scored]) ** 2)
    return Result(parameters, seconds, -10 * np.log10(error))


def race() -> str:
    image = data.camera()
    # Not timed: making PyTorch's weights in JAX, and what torch imports for its first optimizer.
    torch.optim.Adam(starting_net().parameters())
    figure, rows = Figure((10, 4.4), layout="constrained"), []
    axes = figure.subplots(1, 2, sharex=True)
    for name, (fit, label, settings) in WAYS.items():
        fits = [lambda x, y, fit=fit, each=each: fit(x, y, each) for each in settings]
        whole, held = ([measured(each, image, share) for each in fits] for share in (0, HELD_OUT))
        legend = f"{name.replace('`', '')} ({whole[-1].parameters:,} parameters)"
        for ax, results in zip(axes, (whole, held), strict=True):
            ax.plot(*np.transpose(results)[1:], marker="o", label=legend)
        for setting, (parameters, seconds, decibels), other in zip(
            settings, whole, held, strict=True
        ):
            figures = f"{parameters:,}", f"{seconds:.1f} s", f"{decibels:.1f}"
            rows.append([name, f"`{label.format(setting)}`", *figures, f"{other.decibels:.1f}"])
    for ax, title in zip(axes, ("all pixels", f"{HELD_OUT:.0%} of pixels, held out"), strict=True):
        ax.set(title=title, xlabel="seconds, with compiling", ylabel="dB", xlim=(0, None))
        ax.grid(alpha=0.3)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    save_figure(figure, "coordinates.png")
    text = table(["model", "setting", "parameters", "time", "dB", "dB held out"], rows)
    return f"![dB against seconds](../images/coordinates.png)\n\n{text}"


def torus(resolution: int, rows: int = 100_000) -> list[str]:
    """The torus of `trees.py`, in its units."""

    def distance(p: Any) -> Any:
        ring = (p[..., 0] ** 2 + p[..., 1] ** 2) ** 0.5 - 0.6
        return (ring**2 + p[..., 2] ** 2) ** 0.5 - 0.25

    x, fresh = np.random.default_rng(0).uniform(-1, 1, (2, rows, 3))
    near, y = fresh[np.abs(distance(fresh)) < 0.02], distance(x)
    forget_programs()
    model = jg.standardized(grid(resolution, 3), x, y)
    seconds, _ = timed(lambda: jg.fit(model, x, y, epochs=14, batch_size=BATCH, decay="cosine"))
    ours, exact = (jax.grad(lambda p, f=f: f(p).sum())(near) for f in (model, distance))
    cosines = np.sum(ours * exact, axis=1) / np.linalg.norm(ours, axis=1)
    angle = np.degrees(np.arccos(np.minimum(cosines, 1))).mean()
    error = jg.losses(model, near, distance(near), loss="mae").mean()
    return [
        f"distance to a torus, {rows:,} points, `resolution={resolution}`",
        f"{fitted(model)[1]:,}",
        f"{seconds:.1f} s",
        f"at new points near the surface: off by {error:.5f}, normals by {angle:.1f}°",
    ]


def other_signals() -> str:
    def image(
        name: str, pixels: np.ndarray, resolution: Any, held_out: float = 0, **options: Any
    ) -> list[str]:
        fit = functools.partial(by_grid, resolution=resolution, **{"epochs": 14} | options)
        parameters, seconds, decibels = measured(fit, pixels, held_out)
        return [name, f"{parameters:,}", f"{seconds:.1f} s", f"{decibels:.1f} dB"]

    quick = {"epochs": 18, "batch_size": 4096, "learning_rate": 0.003}
    rows = [
        image(
            "camera, `epochs=18, batch_size=4096, learning_rate=0.003`", data.camera(), 512, **quick
        ),
        image("astronaut, in colour, 512 x 512", data.astronaut(), 512),
        image("cat, in colour, 300 x 451", data.chelsea(), (300, 451)),
        image("camera's held-out pixels, `resolution=256`", data.camera(), 256, HELD_OUT),
        torus(32),
        torus(128),
    ]
    return table(["data", "parameters", "time", "result"], rows)
