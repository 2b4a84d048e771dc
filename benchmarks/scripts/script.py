"""One whole script, as a user would write it. `timing.py` times it from the start of Python.

Usage: python -m benchmarks.scripts.script CASE jaxgrad|pytorch THREADS

It prints a few numbers, by which the two ways are compared. Each way imports only what it needs.
"""

import itertools
import math
import sys

import torch
from torch import nn
from torch.nn import functional
from torch.optim.lr_scheduler import LRScheduler


def mlp() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise([2] + [64] * 5):
        layers += [nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.LeakyReLU()]
    return nn.Sequential(*layers, nn.Linear(64, 1, bias=False))


def cnn() -> nn.Module:
    """The network of PyTorch's MNIST example, with logits for outputs."""
    features = [nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)]
    head = [nn.Linear(9216, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 10)]
    return nn.Sequential(*features, nn.Dropout(0.25), nn.Flatten(), *head)


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        first = _normalised(inputs, outputs, 3, stride)
        self.body = nn.Sequential(first, nn.ReLU(inplace=True), _normalised(outputs, outputs, 3, 1))
        self.shortcut = nn.Identity() if stride == 1 else _normalised(inputs, outputs, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.relu(self.body(x) + self.shortcut(x), inplace=True)


def resnet18() -> nn.Module:
    """Written out, since importing torchvision would add the same seconds to both scripts."""
    stem = [_normalised(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    widths = itertools.pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512])
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)]
    return nn.Sequential(*stem, *itertools.starmap(Residual, widths), *head)


def _normalised(inputs: int, outputs: int, side: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def points(rows: int) -> tuple[torch.Tensor, torch.Tensor, nn.Module]:
    x = torch.rand(rows, 2)
    return x, torch.sin(6 * x[:, :1]) * x[:, 1:], nn.MSELoss()


def images(rows: int, *shape: int) -> tuple[torch.Tensor, torch.Tensor, nn.Module]:
    return torch.randn(rows, *shape), torch.randint(10, (rows,)), nn.CrossEntropyLoss()


def norms(way: str, net: nn.Module, x: torch.Tensor, y: torch.Tensor, loss: nn.Module) -> list:
    if way == "jaxgrad":
        import jaxgrad as jg

        return jg.grad_norms(net, x, y, loss=loss).norm[:100].tolist()
    found = []
    net.eval()
    for row, target in zip(x.split(1), y.split(1), strict=True):
        net.zero_grad()
        loss(net(row), target).backward()
        found.append(nn.utils.get_total_norm([each.grad for each in net.parameters()]).item())
    return found[:100]


def epoch(way: str, net: nn.Module, x: torch.Tensor, y: torch.Tensor, loss: nn.Module) -> list:
    if way == "jaxgrad":
        import jaxgrad as jg

        return jg.fit(net, x, y, loss=loss, epochs=1).train_loss.tolist()
    optimizer, losses = torch.optim.Adam(net.parameters(), fused=True), []
    for rows in torch.randperm(len(x)).split(256):
        optimizer.zero_grad()
        value = loss(net(x[rows]), y[rows])
        value.backward()
        optimizer.step()
        losses.append(value.item())
    return [sum(losses) / len(losses)]


def recursion(way: str, x: torch.Tensor, y: torch.Tensor, loss: nn.Module) -> list:
    """Each network fits what the last left, on 60% of its region. Gives the variance explained."""
    order = x[:, 0].argsort()
    x, left = x[order], y[order]
    for depth in range(7):
        rows = int(len(y) * 0.6**depth)
        x, left, net = x[:rows], left[:rows], mlp()
        optimizer = torch.optim.Adam(net.parameters(), fused=True)
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.003, math.ceil(rows / 256))
        scale = left.std()
        train = _cycle_in_jaxgrad if way == "jaxgrad" else _cycle_in_torch
        left = left - scale * train(net, x, left / scale, loss, cycle)
    return [1 - (left.square().mean() / y.var()).item()]


def _cycle_in_jaxgrad(
    net: nn.Module, x: torch.Tensor, y: torch.Tensor, loss: nn.Module, cycle: LRScheduler
) -> torch.Tensor:
    import jaxgrad as jg

    jg.fit(net, x, y, epochs=1, loss=loss, optimizer=cycle.optimizer, scheduler=cycle)
    return torch.from_numpy(jg.predict(net, x))


def _cycle_in_torch(
    net: nn.Module, x: torch.Tensor, y: torch.Tensor, loss: nn.Module, cycle: LRScheduler
) -> torch.Tensor:
    for rows in torch.randperm(len(x)).tensor_split(math.ceil(len(x) / 256)):
        cycle.optimizer.zero_grad()
        loss(net(x[rows]), y[rows]).backward()
        cycle.optimizer.step()
        cycle.step()
    with torch.inference_mode():
        return torch.cat([net.eval()(chunk) for chunk in x.split(4096)])


CASES = {
    "mlp": lambda way: norms(way, mlp(), *points(10_000)),
    "epoch": lambda way: epoch(way, mlp(), *points(262_144)),
    "recursion": lambda way: recursion(way, *points(262_144)),
    "cnn": lambda way: norms(way, cnn(), *images(2000, 1, 28, 28)),
    "resnet18": lambda way: norms(way, resnet18(), *images(300, 3, 32, 32)),
}

if __name__ == "__main__":
    case, way, threads = sys.argv[1:]
    torch.set_num_threads(int(threads))
    torch.manual_seed(0)
    print(*CASES[case](way))
