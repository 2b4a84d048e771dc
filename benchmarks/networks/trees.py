"""What `fit_tree` reaches on images and on a distance field."""

from typing import Any

import jax
import numpy as np
from skimage import data

import jaxgrad as jg
from benchmarks.common.harness import timed
from benchmarks.common.report import table

_ADVISED = {"overlap": 0.05, "steps": 1000, "learning_rate": 0.005, "decay": "cosine"}


def image(name: str, pixels: np.ndarray, held_out: float = 0, **options: Any) -> list[Any]:
    x = np.indices(pixels.shape[:2]).reshape(2, -1).T / (len(pixels) - 1)
    x, y = np.float32(x), np.float32(pixels.reshape(len(x), -1) / 255)
    seen = np.random.default_rng(0).random(len(x)) >= held_out
    make = lambda rngs: jg.MLP(2, y.shape[1], fourier_features=32, rngs=rngs)
    options |= {"divide": "all", "subset": seen}
    seconds, tree = timed(lambda: jg.fit_tree(make, x, y, **options))
    errors = jg.losses(tree, x, y)
    psnr = lambda rows: f"{-10 * np.log10(errors[rows].mean()):.1f} dB"
    result = psnr(seen) + (f", and {psnr(~seen)} held out" if held_out else "")

    # Along a line sampled 200 times a pixel, a seam would show as one large step.
    line = np.column_stack([np.linspace(0, 1, 200 * len(pixels)), np.full(200 * len(pixels), 0.45)])
    step = 255 * np.abs(np.diff(jg.predict(tree, line), axis=0)).max()
    return [name, len(tree.nodes), f"{seconds:.0f} s", f"{result}; largest step {step:.1f} levels"]


def torus() -> list[Any]:
    def distance(p: Any) -> Any:
        ring = (p[..., 0] ** 2 + p[..., 1] ** 2) ** 0.5 - 0.6
        return (ring**2 + p[..., 2] ** 2) ** 0.5 - 0.25

    x, fresh = np.random.default_rng(0).uniform(-1, 1, (2, 100_000, 3))
    near = fresh[np.abs(distance(fresh)) < 0.02]
    make = lambda rngs: jg.MLP(3, 1, depth=3, batch_norm=False, activation="silu", rngs=rngs)
    options = {
        "max_depth": 1,
        "divide": "all",
        "epochs": 20,
        "learning_rate": 0.01,
        "decay": "cosine",
    }
    seconds, tree = timed(lambda: jg.fit_tree(make, x, distance(x), **options))
    ours, exact = (jax.grad(lambda p, f=f: f(p).sum())(near) for f in (tree, distance))
    cosines = np.sum(ours * exact, axis=1) / np.linalg.norm(ours, axis=1)
    angle = np.degrees(np.arccos(np.minimum(cosines, 1))).mean()
    error = jg.losses(tree, near, distance(near), loss="mae").mean()
    result = f"at new points near the surface: off by {error:.5f}, normals by {angle:.1f}°"
    return [
        "distance to a torus, 100,000 points, depth 1",
        len(tree.nodes),
        f"{seconds:.0f} s",
        result,
    ]


def run() -> str:
    camera, advised = data.camera(), _ADVISED | {"max_nodes": 41}
    rows = [
        image("camera, as above", camera, **advised),
        image("10% of its pixels held out", camera, 0.1, **advised),
        image("`overlap=0`", camera, **advised | {"overlap": 0.0}),
        image("`max_nodes=61`", camera, **advised | {"max_nodes": 61}),
        image("level by level: `max_depth=3`", camera, max_depth=3, **_ADVISED),
        image("`max_nodes=41, epochs=10`, and the defaults", camera, max_nodes=41, epochs=10),
        image("`max_depth=3, epochs=10`, and the defaults", camera, max_depth=3, epochs=10),
        image("astronaut, in colour, as above", data.astronaut(), **advised),
        torus(),
    ]
    return table(["data", "nodes", "time", "result"], rows)
