"""A value on the edge of a bin falls on PyTorch's side, in programs compiled as for users."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgrad as jg
from jaxgrad._aten import exact
from jaxgrad._aten.model import definition_of
from tests.helpers import assert_close, slow_except

torch = pytest.importorskip("torch")
F = torch.nn.functional

from tests.pytorch.zoo import Net  # noqa: E402


def written_into_integers(n):
    bins = torch.zeros_like(n, dtype=torch.long)
    bins[:] = n / 41
    return bins


def uneven(n):
    """An image whose mean is n, though that of no row or column is a whole number."""
    ramp = torch.tensor([1.0, 2, 3, 4, 5, 6, -21]).diag()
    return n[:, :, None, None] + ramp + ramp.flip(0) * 7


COMMON = [
    lambda n: (n / 7).ceil(),
    lambda n: (n / 41).long(),
    lambda n: torch.exp2(n % 31).log2().long(),
    lambda n: torch.bucketize(n % 11 / 10, torch.arange(0, 1, 0.1), right=True),
]
RARE = [
    written_into_integers,
    lambda n: n / torch.tensor([41.0]) >= 1,
    lambda n: (n.long() / 49).floor(),
    lambda n: (n / 7 / 3).floor(),
    lambda n: (n * 0.1 * 10).floor(),
    lambda n: (n * 0.1 - 3.3).sign(),
    lambda n: (n * 0.3 + 2**23 - 2**23).long(),
    lambda n: n.div(41, rounding_mode="trunc"),
    lambda n: n * 0.1 // 0.1,
    lambda n: (n / 7 % 1) == 0,
    lambda n: (n / 100).round(decimals=1) == (n // 10) / 10,
    lambda n: (n * n.reciprocal()).floor(),
    lambda n: (n * n).sqrt().floor(),
    lambda n: torch.exp2(n % 9 * 2).rsqrt() == torch.exp2(-(n % 9)),
    lambda n: n.expand(-1, 41).mean(1, keepdim=True).floor(),
    lambda n: (torch.arange(100) < n % 101).float().mean(1, keepdim=True) == n % 101 / 100,
    lambda n: F.avg_pool1d(n.expand(-1, 41)[:, None], 41)[:, 0].floor(),
    lambda n: F.avg_pool2d(uneven(n), 7).flatten(1).ceil(),
    lambda n: F.adaptive_avg_pool2d(uneven(n).repeat(1, 1, 2, 1), (2, 1))[:, 0, 0].ceil(),
    lambda n: torch.cat([n / 41, torch.ones_like(n)], 1).max(1, keepdim=True).indices,
    lambda n: torch.cat([torch.ones_like(n), n / 41], 1).cummax(1).indices[:, 1:],
    lambda n: F.hardsigmoid(n % 7 - 3) * 6 >= n % 7,
    lambda n: torch.cat([n / 41, torch.ones_like(n)], 1).argmax(1, keepdim=True),
    lambda n: (2 ** (n % 21) + 1).log2().ceil(),
    lambda n: (10 ** (n % 10).long()).log10().floor(),
    lambda n: ((2 ** (n % 25)).log() / math.log(2)).floor(),
    lambda n: ((10 ** (n % 10)).log() / math.log(10)).floor(),
    lambda n: torch.bucketize(n % 101 / 100, torch.arange(0, 1, 0.01)),
    lambda n: torch.bucketize(n % 101 / 100, torch.linspace(0, 1, 101, dtype=n.dtype)),
    lambda n: torch.bucketize(n, torch.logspace(0, 3, 4)),
    lambda n: (1 - n % 11 / 10).sqrt().isnan(),
    lambda n: ((1 - n % 11 * 0.1) ** 0.5).isnan(),
    lambda n: (n * 7).byte(),
    lambda n: (n / 7).bfloat16(),
    lambda n: (n / 2**30).half().float() * 2**24,
    lambda n: (n.bfloat16() * n.bfloat16() + n.bfloat16()).float(),
]


def random_steps(count):
    """Each is a few operations with constants, which XLA would merge, and then a floor."""
    rng, ops = np.random.default_rng(0), [torch.add, torch.sub, torch.mul, torch.div]

    def chain(steps):
        def apply(n):
            for op, number in steps:
                n = ops[op](n, number)
            return (n * 2**24).floor()  # So that every bit counts.

        return apply

    numbers = [0.1, 0.3, 3.0, 7.0, 41.0]
    draw = lambda: [(rng.integers(4), float(rng.choice(numbers))) for _ in range(4)]
    return [chain(draw()) for _ in range(count)]


STEPS = {"common": COMMON, "rare": RARE, "random": random_steps(12)}


@pytest.mark.parametrize("name", slow_except(["common"], STEPS))
def test_bins_are_pytorchs(name, optimized, tmp_path):
    def forward(m, n):
        return torch.cat([step(n).float() for step in STEPS[name]], 1) * m.gain

    net = Net(forward, gain=torch.nn.Parameter(torch.ones(len(STEPS[name]))))
    n = np.roll(np.arange(1, 1025, dtype=np.float32), -8)[:, None]  # The check meets 0.9 too.
    expected = net(torch.tensor(n)).detach().numpy()
    jg.save(jg.from_torch(net, n), tmp_path / "model")
    model = jg.load(tmp_path / "model")
    np.testing.assert_array_equal(jg.predict(model, n), expected)
    # Here each row is mapped over, which broadcasts a divisor anew.
    gradients = jg.grads(model, n, expected, loss=lambda p, t: p.sum())
    np.testing.assert_array_equal(gradients["gain"], expected)


def test_a_rough_quotient_or_root_is_refined_to_the_nearest_float():
    """As a GPU's are."""
    rng = np.random.default_rng(0)
    x, y = np.float32(np.exp(rng.uniform(-30, 30, (2, 4000))))
    x[:1000], y[:1000] = np.arange(1000) ** 2, np.arange(1000) + 1e-9
    ulps = rng.integers(-2, 3, 4000, np.int32) * (x > 0)
    quotient, root = ((a.view(np.int32) + ulps).view(np.float32) for a in (x / y, np.sqrt(x)))
    refined = jax.jit(exact._refined)
    np.testing.assert_array_equal(refined(quotient, x, y, y), x / y)
    np.testing.assert_array_equal(refined(root, x, root, 2 * root), np.sqrt(x))


@pytest.mark.slow
def test_only_what_leads_to_a_step_is_made_exact():
    def forward(m, x):
        h = m.fc(x / 3 * torch.arange(0, 1, 0.4)) / 7
        return (h + (h.floor() - h).detach()) / 5

    net, x = Net(forward, fc=torch.nn.Linear(3, 1)), np.float32(np.arange(24).reshape(8, 3))
    model = jg.from_torch(net, x)
    nodes = definition_of(model).evaluation.nodes
    chosen = exact.exact_nodes(nodes)
    assert [node.op for node in nodes if node.name in chosen] == ["div", "floor"]
    assert "listed" not in [node.op for node in nodes]
    net(torch.tensor(x[1:2])).sum().backward()
    gradients = jg.grads(model, x, x[:, 0], loss=lambda p, t: jnp.sum(p))
    assert_close(gradients["fc.weight"][1], net.fc.weight.grad)
