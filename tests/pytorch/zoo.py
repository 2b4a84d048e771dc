"""Models as users write them, each with a batch that it takes."""

import collections
import copy
import dataclasses
import math
import warnings

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

ROWS = 6
SCALE = torch.tensor([1.0, 2.0, 3.0, 4.0])


class Net(nn.Module):
    """`a` and `b` are there unless they are given."""

    def __init__(self, forward, buffers=(), **members):
        super().__init__()
        self.run = forward
        for name, member in ({"a": nn.Linear(3, 4), "b": nn.Linear(4, 2)} | members).items():
            setattr(self, name, member)
        for name, buffer in dict(buffers).items():
            self.register_buffer(name, buffer)

    def forward(self, x=None, **inputs):
        return self.run(self, **inputs) if x is None else self.run(self, x, **inputs)


def twin(net):
    """A copy with other weights and statistics, so that `to_torch` has to replace them all."""
    other = copy.deepcopy(net)
    for tensor in other.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(1)
    return other


def floats(*shape):
    return torch.randn(ROWS, *shape, generator=torch.Generator().manual_seed(len(shape)))


def ids(limit, *shape):
    return torch.randint(limit, (ROWS, *shape), generator=torch.Generator().manual_seed(limit))


def residual(m, x):
    h = torch.sin(3 * m.a(x))
    return m.b(h + F.gelu(m.norm(m.c(h))))


def tabular(m, numbers, shop, weekday):
    h = torch.cat([m.norm(numbers), m.shop(shop), m.weekday(weekday).flatten(1)], dim=1)
    return m.b(m.a(h).relu())


def cnn():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, stride=2, padding=2, dilation=2, groups=2, padding_mode="reflect"),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.Conv2d(4, 4, 2, padding="same"),
        nn.GroupNorm(2, 4),
        nn.PReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, 2),
    )


def cnn_1d():
    return nn.Sequential(
        nn.Conv1d(2, 3, 3, padding=1, padding_mode="circular", bias=False),
        nn.InstanceNorm1d(3, affine=True, track_running_stats=True),
        nn.AvgPool1d(2),
        nn.Upsample(scale_factor=2, mode="linear"),
        nn.BatchNorm1d(3, momentum=None),
        nn.Flatten(),
        nn.RMSNorm(24),
        nn.Linear(24, 2),
    )


def recurrent(m, x):
    start = torch.zeros(4, len(x), 2).to(x.device)
    steps, _ = m.lstm(x, (start, start))
    _, last = m.gru(steps.transpose(0, 1))
    return m.b(m.cell(x[:, -1], last[-1]))


def transformer(m, tokens, padding):
    h = m.embedding(tokens) * math.sqrt(4) + m.places[: tokens.size(1)]
    causal = torch.ones(5, 5).triu(1).bool()
    return m.b(m.encoder(h, mask=causal, src_key_padding_mask=padding).mean(1))


def encoder():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 1)


def padded_tokens():
    return {"tokens": ids(9, 5), "padding": torch.arange(5) > 1 + ids(4, 1)}


def tied():
    net = Net(lambda m, x: m.b(m.c(m.d(m.a(x).tanh()))), c=nn.Linear(4, 4), d=nn.Linear(4, 4))
    net.d.weight, net.again, net.unused = net.c.weight, net.b, nn.Linear(1, 1)
    net.a.bias.requires_grad_(False)
    return net


def reparametrised():
    with warnings.catch_warnings(action="ignore"):
        return nn.Sequential(
            parametrizations.weight_norm(nn.Linear(3, 4)),
            nn.Tanh(),
            parametrizations.spectral_norm(nn.Linear(4, 4)),
            nn.utils.weight_norm(nn.Linear(4, 4)),
            nn.utils.spectral_norm(nn.Linear(4, 4)),
            prune.l1_unstructured(nn.Linear(4, 2), "weight", 0.5),
        )


def through_views(m, x):
    h = m.a(x)
    early, turned = h[:, 1:3], h.view(len(x), 2, 2).transpose(1, 2)
    h[:, 0] = 1
    turned[:, 1] *= 2
    h.narrow(1, 2, 2).add_(x[:, :2])
    h[h < -1] = 0
    out = torch.zeros(x.size(0), 4)
    out[:, ::2] += early
    out.unsqueeze_(1)
    return m.b(out[:, 0] + h)


def cut(m, x):
    with torch.no_grad():
        gate = m.gate(x).sigmoid()
    h = m.a(x) * 1
    h.data.clamp_(-0.5, 0.5)
    with torch.no_grad():
        h.mul_(2)
    return m.b((h * gate + (h.round() - h).detach()) * SCALE + m.plain)


def averaging(m, x):
    h = m.a(x)
    if m.training:
        m.mean.mul_(0.5).add_(h.detach().mean(0), alpha=0.5)
        m.size = 0.9 * m.size + h.detach().abs().sum() / len(x)
    m.last = h  # Kept only to be looked at.
    return m.b((h - m.mean) / m.size)


class Held(Net):
    def train(self, mode=True):
        super().train(mode)
        self.norm.eval()
        self.drop.eval()
        return self


def held():
    net = Held(None, norm=nn.BatchNorm1d(4), drop=nn.Dropout())
    net.run = lambda _, x: net.b(net.drop(net.norm(net.a(x))) + x[:, :1])  # By a closure.
    return net


Pair = collections.namedtuple("Pair", "hidden logits")


@dataclasses.dataclass
class Record:
    scores: torch.Tensor
    note: str = ""


def skip(m, x):
    return m.b(m.a(x).tanh()) + x[:, :2]


MODELS = {
    "residual": lambda: (Net(residual, c=nn.Linear(4, 4), norm=nn.LayerNorm(4)), floats(3)),
    "tabular": lambda: (
        Net(
            tabular,
            a=nn.Linear(9, 4),
            norm=nn.BatchNorm1d(3),
            shop=nn.Embedding(5, 2, padding_idx=0),
            weekday=nn.Embedding(7, 2),
        ),
        {"numbers": floats(3), "shop": ids(5), "weekday": ids(7, 2)},
    ),
    "cnn": lambda: (cnn(), floats(2, 9, 9)),
    "1-d cnn": lambda: (cnn_1d(), floats(2, 8)),
    "recurrent": lambda: (
        Net(
            recurrent,
            lstm=nn.LSTM(3, 2, num_layers=2, bidirectional=True, batch_first=True),
            gru=nn.GRU(4, 4),
            cell=nn.GRUCell(3, 4),
        ),
        floats(4, 3),
    ),
    "transformer": lambda: (
        Net(transformer, {"places": floats(4)}, embedding=nn.Embedding(9, 4), encoder=encoder()),
        padded_tokens(),
    ),
    "tied, frozen and unused": lambda: (tied(), floats(3)),
    "reparametrised": lambda: (reparametrised(), floats(3)),
    "in place through views": lambda: (Net(through_views), floats(3)),
    "cut gradients": lambda: (Net(cut, gate=nn.Linear(3, 4), plain=torch.ones(4)), floats(3)),
    "changing buffers": lambda: (
        Net(averaging, {"mean": torch.zeros(4), "size": torch.ones(())}),
        floats(3),
    ),
    "held in evaluation mode": lambda: (held(), floats(3)),
}
