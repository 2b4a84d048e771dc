"""The three jobs on a GPU, beside PyTorch at its best.

Usage: python -m benchmarks.devices.gpu [--small]

Without a GPU, or with --small, it runs the same code on a few rows and publishes nothing.
"""

import copy
import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch import nn

import jaxgrad as jg
from benchmarks.common import report
from benchmarks.common.harness import Contender, compare
from benchmarks.common.mlps import DEVICE, pair, points, tensors
from benchmarks.common.pages import machine, publish
from benchmarks.common.report import table
from benchmarks.common.results import Comparison, Timing
from benchmarks.gradients import sums
from benchmarks.gradients.norms import factored_by_hand
from benchmarks.networks import stacks
from benchmarks.selection.lcmd import lcmd as beside_bmdal
from benchmarks.training import mlp_steps, private_steps, real_models
from jaxgrad._data import resident

NARROW = {"inputs": 2, "outputs": 1}
WIDE = {"inputs": 784, "outputs": 10, "depth": 2, "width": 512, "batch_norm": False}
NAMES = {2: "5 x 64", 784: "784-512-512-10"}


def on_device(arrays: Any) -> Any:
    return jax.block_until_ready(jax.device_put(arrays))


def norms(network: dict[str, Any], rows: int, *, from_numpy: bool = False) -> Comparison:
    (model, net), data = pair(**network), points(rows, network["inputs"], network["outputs"])
    ours, kept = (data, None) if from_numpy else (on_device(data), tensors(*data))
    score = factored_by_hand(net)

    def theirs(chunk: int) -> np.ndarray:
        x, y = (part.split(chunk) for part in kept or tensors(*data))
        return torch.cat(list(map(score, x, y))).cpu().numpy()

    chunks = sorted({min(size, rows) for size in (2**14, 2**16, 2**18, 2**20)})
    settings = {f"chunk {size:,}": functools.partial(theirs, size) for size in chunks}
    contenders = [
        Contender("jaxgrad", {"defaults": lambda: jg.grad_norms(model, *ours).norm}, rows),
        Contender("PyTorch, factored by hand", settings, rows),
    ]
    place = "from NumPy" if from_numpy else "on the device"
    title = f"`grad_norms`, {NAMES[network['inputs']]}, {rows:,} rows {place}"
    return compare(title, "row", contenders, rounds=7)


def captured(step: Callable[[], None]) -> Callable[[], None]:
    """`step` as a CUDA graph, which a CPU has no use for."""
    if DEVICE != "cuda":
        return step
    # A capture needs the optimizer's state and cuBLAS's workspace to exist, from another stream.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()

    def replay(step: Callable[[], None] = step) -> None:
        """Holds `step`, and so the optimizer's state, whose memory the graph does not own."""
        graph.replay()

    return replay


def in_a_graph(net: nn.Module, data: Any, size: int, steps: int) -> Contender:
    """Gather, forward, backward and update are one graph. A step copies in its indices alone."""
    x, y = tensors(*data)

    def epochs_of(make: Callable[[Any], Any]) -> tuple[nn.Module, Callable[[Any], None]]:
        own, rows = copy.deepcopy(net).train(), torch.arange(size, device=DEVICE)
        optimizer = make(own.parameters())

        def step() -> None:
            optimizer.zero_grad()
            nn.functional.mse_loss(own(x.index_select(0, rows)), y.index_select(0, rows)).backward()
            optimizer.step()

        replay = captured(step)
        own.load_state_dict(net.state_dict())  # The warm-up has trained it.

        def epoch(order: torch.Tensor) -> None:
            for batch in order.split(size):
                rows.copy_(batch)
                replay()

        return own, epoch

    adam = functools.partial(torch.optim.Adam, fused=True, capturable=DEVICE == "cuda")
    trained, epoch = epochs_of(adam)

    def train() -> np.ndarray:
        for _ in range(steps * size // len(x)):
            epoch(torch.randperm(len(x), device=DEVICE))
        return trained[-1].weight.detach().cpu().numpy()

    def check() -> np.ndarray:
        own, epoch = epochs_of(lambda parameters: torch.optim.SGD(parameters, 0.01))
        epoch(torch.arange(mlp_steps.CHECKED_STEPS * size, device=DEVICE))
        return (own[-1].weight - net[-1].weight).detach().cpu().numpy()[0]

    return Contender("PyTorch, the step in a CUDA graph", {"": train}, steps, check)


def fit(network: dict[str, Any], size: int, per_epoch: int, epochs: int) -> Comparison:
    model, net = pair(**network)
    data = points(size * per_epoch, network["inputs"], network["outputs"])
    ours, steps = on_device(data), per_epoch * epochs
    contenders = [
        mlp_steps.in_jaxgrad(model, lambda: ours, size, steps),
        in_a_graph(net, data, size, steps),
    ]
    title = f"`fit`, {NAMES[network['inputs']]}, batch {size:,}"
    return compare(title, "step", contenders, agree=mlp_steps.same_move)


def lcmd(pool: int, picks: int) -> list[Comparison]:
    if importlib.util.find_spec("bmdal_reg") is None:
        print("bmdal_reg is not installed, so LCMD is left out.", file=sys.stderr)
        return []
    return [beside_bmdal(pool, picks, place=on_device)]


def real(case: real_models.Case, rows: int, steps: int) -> list[Comparison]:
    chunks = sorted({max(rows // share, 2) for share in (64, 8)})
    case = case._replace(rows=rows, chunks=chunks, steps=steps)
    return [
        real_models.compare_norms(case, on_device),
        real_models.compare_training(case, on_device),
    ]


def private(case: private_steps.Case, steps: int, peer_steps: int) -> Comparison:
    return private_steps.compare_steps(case._replace(steps=steps, peer_steps=peer_steps), on_device)


def full() -> list[Comparison]:
    return [
        norms(NARROW, 2**18),
        norms(NARROW, 2**22),
        norms(WIDE, 2**17),
        norms(WIDE, 2**17, from_numpy=True),
        fit(NARROW, 32, 4096, 1),
        fit(NARROW, 256, 1024, 4),
        fit(NARROW, 4096, 256, 8),
        fit(NARROW, 65_536, 16, 32),
        fit(WIDE, 1024, 128, 16),
        *(result for case in real_models.CASES for result in real(case, 2**15, 256)),
        real_models.compare_vocabularies(2**15, on_device),
        *sums.comparisons([sums.narrow(2**21), sums.cnn(2**14)], on_device),
        *(private(case, 256, 16) for case in private_steps.CASES),
        *stacks.full(captured),
        *lcmd(40_000, 256),
        *lcmd(1_000_000, 256),
    ]


def small() -> list[Comparison]:
    return [
        norms(NARROW, 512),
        norms(WIDE, 512, from_numpy=True),
        fit(NARROW, 32, 8, 2),
        *real(real_models.CASES[1], 32, 4),
        *sums.comparisons([sums.narrow(512)], on_device),
        private(private_steps.CASES[0], 2, 1),
        *stacks.small(captured),
        *lcmd(1000, 32),
    ]


def summary(comparisons: list[Comparison]) -> str:
    def row(each: Comparison, peer: Timing) -> list[Any]:
        ours = each.ours
        times = [report.duration(timing.per_unit * ours.units) for timing in (ours, peer)]
        against = report.against(each, peer)
        return [each.title, peer.name, *times, *against, report.duration(ours.first)]

    header = ["work", "peer", "jaxgrad's call", "the peer's", "ratio", "break-even", "first call"]
    return table(header, (row(each, peer) for each in comparisons for peer in each.fastest_first))


def main(arguments: list[str]) -> None:
    if DEVICE == "cuda" and "--small" not in arguments:
        publish("gpu", f"{summary(full())}\n\n{machine()}")
        return
    resident.HOST_PLATFORMS = set()  # A CPU then takes the path of a GPU.
    print(summary(small()))
    print("\nThis was a small run, to see that the code works. Its figures mean nothing.")


if __name__ == "__main__":
    main(sys.argv[1:])
