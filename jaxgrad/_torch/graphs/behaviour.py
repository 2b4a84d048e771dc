"""Runs a module to find what no trace of one call shows: state, and rows that affect each other."""

import numpy as np
import torch

from jaxgrad._torch import modules
from jaxgrad._torch.comparison import differ
from jaxgrad._torch.draws import PrivateDraws
from jaxgrad._torch.errors import refusal, state_refusal
from jaxgrad._torch.graphs import batches, replica, trials
from jaxgrad._torch.graphs.batches import TorchBatch
from jaxgrad._torch.graphs.recording import attributes_of
from jaxgrad._torch.graphs.sandbox import Sandbox
from jaxgrad._torch.graphs.source import UserModule, copy_of
from jaxgrad._torch.graphs.torch_side import Watcher
from jaxgrad._types import External


def refuse_state(source: UserModule, batch: TorchBatch, *, training: bool) -> None:
    """A module may cache or log in its attributes, as long as no later result depends on it."""
    values = trials.random_values(source, source.dtype)
    other = batches.each(lambda x: x[[1, 1, 0]], batch)

    def call(sandbox: Sandbox, rows: TorchBatch) -> np.ndarray:
        for path, tensor in sandbox.state().items():
            if path not in source.parameters:
                tensor.detach().copy_(values[path])
        sandbox.draws = PrivateDraws()  # Each call draws the same.
        return sandbox.call(batches.each(torch.clone, rows)).numpy(force=True).copy()

    used, fresh = (
        Sandbox(source, trials.leaves(source, values), source.dtype, training=training)
        for _ in range(2)
    )
    start = attributes_of(used)
    call(used, batch)
    first = attributes_of(used)
    expected = call(fresh, other)
    is_same = np.allclose(call(used, other), expected, rtol=1e-6, atol=0, equal_nan=True)
    second = attributes_of(used)
    # A count changes no result yet, but a warm-up schedule would.
    kept = [p for p, v in second.items() if type(v) in (int, float) and v != first.get(p)]
    if not is_same:
        kept += [path for path, value in first.items() if value != start.get(path)]
    if kept or not is_same:
        name = repr(kept[0]) if kept else f"something in {type(source.module).__name__}"
        raise state_refusal(f"{name}, which forward keeps from one call to the next")


def refuse_mixing_rows(source: UserModule, batch: TorchBatch) -> None:
    """A row's scores are those of a batch of one, and its prediction is made among others."""
    batch, dtype = trials.widest(source, batch, training=False)
    values = trials.random_values(source, dtype)
    last = batches.each(lambda x: x[-1:], batch)

    def run(rows: TorchBatch, kind: type[Sandbox] = Sandbox) -> tuple[np.ndarray, External]:
        sandbox = kind(source, trials.leaves(source, values), dtype, training=False)
        return sandbox.call(batches.each(torch.clone, rows)).numpy(force=True), sandbox

    together = run(batch)[0][-1]
    try:
        alone = run(last)[0]
    except (RuntimeError, IndexError, ValueError):
        # As after a bare `squeeze()`, where a graph keeps the axis. Copies of the row stand in.
        last = batches.each(lambda x: x[[-1, -1]], batch)
        alone = run(last)[0][:1]
    if not _differ(alone, together):
        return
    pairs = zip(run(batch, Watcher)[1].results, run(last, Watcher)[1].results, strict=False)
    layers = (
        layer
        for (layer, func, many), (_, other_func, few) in pairs
        if func != other_func or (_has_rows(many, few) and _differ(few[-1], many[-1]))
    )
    raise refusal(
        f"{source.describe(next(layers, ''))}, whose result for a row depends on the rest of the "
        "batch, or on its size, in evaluation mode",
        "A row then has no scores of its own. The first axis must be the batch: look for a missing "
        "batch_first=True, a dim=0, or track_running_stats=False.",
    )


def refuse_fast_path(source: UserModule, batch: TorchBatch) -> None:
    """Where it needs no gradient, an encoder skips the padding and returns zeros there."""
    encoders = encoders_with_fast_paths(source)
    if not encoders:
        return
    values = trials.leaves(source, trials.own_values(source, source.dtype))
    sandbox = Sandbox(source, values, source.dtype, training=False)
    ordinary = sandbox.call(batches.each(torch.clone, batch)).numpy(force=True)
    # Any sandbox turns the fast path off, so this runs on the module's own tensors.
    weight = next(source.layers[encoders[0]].parameters())
    rows = batches.each(lambda x: copy_of(x, weight.dtype).to(weight.device), batch)
    module = replica.replicate(source.module)
    modules.set_mode(module, training=False)
    output = batches.sole_output(batches.forward(module, rows))
    tolerance = torch.finfo(weight.dtype).eps ** (1 / 3)
    if differ(ordinary, copy_of(output, source.dtype).numpy(), tolerance, slack=0.0):
        raise refusal(
            f"{source.describe(encoders[0])}, whose outputs at the padding are read, and are zeros "
            "only on torch's fast path",
            "Mask them out, or build it with enable_nested_tensor=False.",
        )


def encoders_with_fast_paths(source: UserModule) -> list[str]:
    return [path for path, layer in source.layers.items() if vars(layer).get("use_nested_tensor")]


def _has_rows(many: torch.Tensor, few: torch.Tensor) -> bool:
    return many.shape[:1] == (batches.ROWS,) and many.shape != few.shape and few.ndim > 0


def _differ(alone: External, together: External) -> bool:
    alone, together = np.asarray(alone).ravel(), np.asarray(together).ravel()
    if alone.size != together.size:
        return True
    tolerance = 1e-7 if alone.dtype == np.float64 else 1e-3
    return differ(alone, together, tolerance, slack=tolerance**2)
