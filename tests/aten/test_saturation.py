"""Functions as a forward calls them, in float32, on ties, bounds and saturation.

The table has its own tests, in float64. These also go through torch's decompositions, whose
gradients need not be those of the whole, and follow the conventions of the torch that is installed.
"""

import functools

import jax
import numpy as np
import pytest

import jaxgrad as jg
from jaxgrad._aten.ir import Ref
from jaxgrad._aten.run import run
from tests.helpers import assert_close, slow_except

torch = pytest.importorskip("torch")
F, special = torch.nn.functional, torch.special

from jaxgrad._torch import compat, lower  # noqa: E402
from tests.pytorch.zoo import Net  # noqa: E402

SIZES = [0.25, 0.5, 1, 2, 3, 6, 18, 20, 30, 60, 200]
POINTS = np.float32([0, *SIZES, *np.negative(SIZES)])
A, B = (each.reshape(-1, 1) for each in np.meshgrid(POINTS, POINTS))


def of_one(owner, names):
    return {name: lambda a, b, name=name: getattr(owner, name)(a) for name in names.split()}


def of_two(owner, names, **options):
    return {name: functools.partial(getattr(owner, name), **options) for name in names.split()}


def pair(a, b):
    return torch.cat([a, b], 1)


def labels(a):
    return torch.arange(len(a)) % 2


def bce(p, target):
    return F.binary_cross_entropy(p, target, reduction="none")


FUNCTIONS = {
    "guards": {
        "bce": lambda a, b: bce(a.sigmoid(), b.detach().clamp(0, 1)),
        "bce of soft targets": lambda a, b: bce(a.sigmoid(), b.sigmoid()),
        "a ratio of exponentials": lambda a, b: a.exp() / (1 + a.exp()),
        "an epsilon": lambda a, b: (1 - (a * 100).sigmoid() + 1e-8).log(),
        "an epsilon after a view": lambda a, b: ((1 - (a * 100).tanh())[None] + 1e-8).log(),
        "clamp": lambda a, b: a.clamp(0, 1) + b.clamp(min=0),
        "fmax beside NaN": lambda a, b: torch.fmax(a, b.detach().sqrt()),
        "multi_margin_loss": lambda a, b: F.multi_margin_loss(pair(a, b), labels(a)) * len(a),
        **of_two(special, "xlogy xlog1py"),
    },
    "pointwise": {
        **of_one(torch, "sigmoid tanh exp exp2 expm1 log1p sinh cosh asinh atan erf erfc frac"),
        **of_one(torch, "logit nan_to_num rsqrt reciprocal"),
        **of_one(special, "ndtr log_ndtr entr i0e"),
        **of_one(F, "relu6 hardsigmoid hardswish elu selu celu gelu silu mish softplus logsigmoid"),
        **of_one(F, "softsign tanhshrink hardshrink softshrink"),
        **of_two(torch, "div atan2 hypot logaddexp logaddexp2 fmod remainder pow fmax fmin"),
        **of_two(torch, "clamp_min clamp_max"),
        "floor_divide": lambda a, b: a.detach() // b.detach() + a,
        "logit with eps": lambda a, b: torch.logit(a, 0.25),
        "gelu by tanh": lambda a, b: F.gelu(a, approximate="tanh"),
        "lerp": lambda a, b: torch.lerp(a, b, a),
    },
    "losses and rows": {
        **of_two(F, "mse_loss l1_loss smooth_l1_loss huber_loss kl_div", reduction="none"),
        **of_two(F, "hinge_embedding_loss binary_cross_entropy_with_logits", reduction="none"),
        "multilabel_margin_loss": lambda a, b: F.multilabel_margin_loss(
            pair(a, b), torch.stack([labels(a), labels(a) * 0 - 1], 1), reduction="none"
        ),
        "soft_margin_loss": lambda a, b: F.soft_margin_loss(a, b.detach().sign(), reduction="none"),
        "margin_ranking_loss": lambda a, b: F.margin_ranking_loss(a, b, a * 0 + 1) * len(a),
        "cross_entropy": lambda a, b: F.cross_entropy(pair(a, b), labels(a), reduction="none"),
        "cosine_similarity": lambda a, b: F.cosine_similarity(pair(a, b), pair(b, a)),
        "pairwise_distance": lambda a, b: F.pairwise_distance(pair(a, b), pair(b, a)),
        "normalize": lambda a, b: F.normalize(pair(a, b)),
        "glu": lambda a, b: F.glu(pair(a, b)),
        "renorm": lambda a, b: pair(a, b).renorm(2, 0, 1),
        "amin": lambda a, b: pair(a, b).amin(1),
        "softmax": lambda a, b: pair(a, b).softmax(1),
        "logsumexp": lambda a, b: pair(a, b).logsumexp(1),
        "logcumsumexp": lambda a, b: pair(a, b).logcumsumexp(1),
    },
}


def program_of(function):
    """By the lowering alone, which is many times quicker than a conversion and its check."""
    writer = lower._Writer(varying={"a", "b"})
    writer.attached.update(map(Ref, "ab"))
    lowering, tensors = lower._Lowering(writer), [torch.tensor(A), torch.tensor(B)]
    for name, tensor in zip("ab", tensors, strict=True):
        lowering[tensor] = lower._LiveTensor(Ref(name), tensor.shape)
    with compat.below_autograd(), lowering:
        output = function(*tensors)
    draft = writer.draft(lowering.memory.read(lowering[output]), {})
    return lower.finished(draft, Ref("a"), {}), lowering.arrays


def weights_like(y):
    return np.float32(1 + np.arange(np.prod(y.shape)).reshape(y.shape) % 2)


def in_jax(function, a, b):
    program, constants = program_of(function)
    y, backward = jax.vjp(lambda a, b: run(program, {"a": a, "b": b} | constants)[0], a, b)
    return y, *backward(weights_like(y))


def in_torch(function):
    a, b = (torch.tensor(each, requires_grad=True) for each in (A, B))
    y = function(a, b)
    weights = torch.tensor(weights_like(y))
    return y.detach(), *torch.autograd.grad(y, (a, b), weights, materialize_grads=True)


@pytest.mark.parametrize("family", slow_except(["guards"], FUNCTIONS))
def test_values_and_gradients_in_float32_are_pytorchs(family):
    functions = FUNCTIONS[family]
    found = jax.jit(lambda a, b: {name: in_jax(f, a, b) for name, f in functions.items()})(A, B)
    for name, function in functions.items():
        (y, *gradients), (expected, *theirs) = found[name], in_torch(function)
        np.testing.assert_allclose(y, expected, 1e-3, 2e-6, err_msg=name)
        for ours, each in zip(gradients, theirs, strict=True):
            is_finite = each.isfinite().numpy()  # Elsewhere PyTorch has no gradient to follow.
            ours, each = np.asarray(ours)[is_finite], each.numpy()[is_finite]
            np.testing.assert_allclose(ours, each, 1e-3, 1e-5, err_msg=f"the gradient of {name}")


@pytest.mark.slow
def test_a_loss_within_forward_has_pytorchs_norms(optimized):
    net = Net(lambda m, x: bce(m.fc(x).sigmoid(), torch.ones_like(x)), fc=torch.nn.Linear(1, 1))
    net.fc.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.zeros(1)})
    x, norms = torch.tensor([[0.5], [-1], [2], [-30], [18], [-200]]), []
    for row in x:
        gradients = torch.autograd.grad(net(row[None]).sum(), net.fc.parameters())
        norms.append(torch.cat([each.ravel() for each in gradients]).norm())
    assert_close(jg.grad_norms(net, x, x, loss=lambda p, t: p.sum()).norm, norms)


@pytest.mark.parametrize("norm", slow_except(["LayerNorm"], ["LayerNorm", "RMSNorm", "GroupNorm"]))
@pytest.mark.parametrize("converts", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_norm_of_huge_values_keeps_its_slope(norm, converts, optimized):
    torch.manual_seed(0)
    layer = torch.nn.GroupNorm(2, 8) if norm == "GroupNorm" else getattr(torch.nn, norm)(8)
    net = torch.nn.Sequential(torch.nn.Linear(4, 8), layer, torch.nn.Linear(8, 3))
    x, y = torch.randn(4, 4) * torch.tensor([[1], [1e10], [1e13], [1e16]]), torch.arange(4) % 3
    model = jg.from_torch(net, x[:1]) if converts else net
    norms, expected = jg.grad_norms(model, x, y, loss="cross_entropy").norm, []
    for row, label in zip(x.double().split(1), y.split(1), strict=True):
        loss = F.cross_entropy(net.double()(row), label)
        gradients = torch.autograd.grad(loss, list(net.parameters()))
        expected.append(torch.nn.utils.get_total_norm(gradients).item())
    np.testing.assert_allclose(norms, expected, rtol=1e-4)


class Moments(torch.nn.Module):
    def forward(self, x):
        return torch.stack([*torch.var_mean(x, -1), x.mean(-1)], -1)


def test_a_mean_of_values_that_cancel_is_exact():
    x = torch.tensor([[1.0, 2, 4], [1e4, -1e4, 1], [1e6, -1e6, 1]])  # Exact sums, in any order.
    means = jg.predict(Moments(), x)[:, 2]
    np.testing.assert_allclose(means, x.double().mean(1), rtol=1e-6)


@pytest.mark.slow
def test_a_norm_of_flat_rows_is_zero(optimized):
    # XLA divides by multiplying with a reciprocal, and 41 times that of 41 is not 1 in float32.
    flat = torch.ones(40, 2, 41) * torch.logspace(-1, 11, 40)[:, None, None]
    x = torch.cat([torch.linspace(0, 9, 246).sin().reshape(3, 2, 41), flat])
    for layer in (torch.nn.LayerNorm(41), torch.nn.GroupNorm(1, 2), torch.nn.InstanceNorm1d(2)):
        assert not jg.predict(layer, x)[3:].any()
    chain = jg.from_torch(torch.nn.Sequential(torch.nn.LayerNorm(41)))
    assert not jg.predict(chain, x)[3:].any()
    variance, *means = jg.predict(Moments(), x)[3:].T
    assert not variance.any() and all(np.array_equal(each.T, flat[..., 0]) for each in means)
