"""`grad_sum`, `grad_moments` and `grad_dot`, against each row's own gradient in float64."""

import copy
import itertools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxgrad as jg
from tests.gradients.test_rules import normal
from tests.gradients.zoo import ZOO, Custom
from tests.helpers import assert_close, compiles, flat, last_program, mlp, plain_grads, table


def assert_all_close(actual, expected, rtol=1e-4):
    """An entry that is small beside the model's largest may be all rounding."""
    assert actual.keys() == expected.keys()
    assert all(actual[path].shape == expected[path].shape for path in actual)
    joined = lambda by_path: np.concatenate([by_path[path].ravel() for path in expected])
    assert_close(joined(actual), joined(expected), rtol)


def assert_sums(gradients, model, *data, total=None, **options):
    """`gradients` has those of the rows in use, by path."""
    total = total or len(data[0])
    rows = np.arange(total)[options.get("subset", slice(None))]
    norms, weights = np.linalg.norm(flat(gradients), axis=1), normal(total, seed=3)
    summed = lambda scales: {path: np.tensordot(scales, g, 1) for path, g in gradients.items()}
    assert_all_close(jg.grad_sum(model, *data, weights=weights, **options), summed(weights[rows]))
    clip = np.median(norms)
    clipped = jg.grad_sum(model, *data, clip=clip, weights=weights, **options)
    assert_all_close(clipped, summed(weights[rows] * clip / np.maximum(norms, clip)))

    moments, every = jg.grad_moments(model, *data, **options), flat(gradients)
    assert_all_close(moments.mean, {path: g.mean(0) for path, g in gradients.items()})
    assert_all_close(moments.mean_square, {path: (g**2).mean(0) for path, g in gradients.items()})
    assert_close(moments.noise_scale, every.var(0).sum() / (every.mean(0) ** 2).sum())

    direction = {
        path: normal(*g.shape[1:], seed=i) for i, (path, g) in enumerate(gradients.items())
    }
    dots = jg.grad_dot(model, *data, direction=direction, **options)
    assert_close(dots, every @ np.concatenate([each.ravel() for each in direction.values()]))


def test_an_mlp():
    model, (x, y) = mlp(), table(70)
    assert_sums(plain_grads(model, x, y)[1], model, x, y, chunk_size=32)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["masked", "custom_vjp", "unused layer"])
def test_models_that_break_hooks(name):
    model, x, y = ZOO[name](nnx.Rngs(0)), normal(9, 4), normal(9, 4, seed=1)
    assert_sums(plain_grads(model, x, y)[1], model, x, y)


@pytest.mark.slow
def test_wrt_and_a_subset_of_windows_on_a_mesh():
    windows, model = jg.Windows(normal(60, 2), length=5, horizon=1), mlp((5, 2), (1, 2))
    subset, mesh = [40, 3, 3, 17, 8, 9, 30], jax.make_mesh((jax.device_count(),), ("rows",))
    gradients = plain_grads(model, *windows.batch(subset))[1]
    gradients = {path: g for path, g in gradients.items() if path.startswith("blocks.1")}
    assert_sums(gradients, model, windows, wrt="blocks.1", subset=subset, mesh=mesh, chunk_size=3)


def line(*weights, dtype=jnp.float32):
    """Under `by_target`, a row's gradient is its x times its y."""
    kernel = nnx.Param(jnp.array(weights, dtype))
    return Custom(lambda m, x: x @ m.w[...], w=kernel)


def by_target(prediction, target):
    return prediction * target


def test_zero_huge_and_tiny_gradients_are_clipped_rightly():
    def clipped(x, y, clip):
        return jg.grad_sum(line(0, 0), np.float32(x), y, loss=by_target, clip=clip)["w"]

    np.testing.assert_array_equal(clipped([[0, 0], [1, 2]], [1.0, 0.0], 1), [0, 0])
    assert_close(clipped([[3e30, 4e30], [0.3, 0]], [1e6, 1.0], 1), [0.9, 0.8])
    assert_close(clipped([[3e30, 4e30]], [1e6], 1e-5), [6e-6, 8e-6])
    assert_close(clipped([[3e-25, 4e-25]], [1.0], 1e-26), [6e-27, 8e-27])
    assert_close(clipped([[3e30, 4e30]], [1.0], 1e50), [3e30, 4e30])
    with pytest.raises(FloatingPointError, match="The gradient of row 1 is not finite"):
        clipped([[1, 1], [1e30, 1e30]], [1.0, 1e30], 1)


@pytest.mark.slow
def test_what_leaves_the_range_of_float32_is_told():
    model, x, options = line(0, 0), np.ones((4, 2)), {"loss": by_target}
    with pytest.raises(FloatingPointError, match="finite, but a product or sum in grad_sum"):
        jg.grad_sum(model, x, np.full(4, 2e38), **options)
    with pytest.raises(FloatingPointError, match="finite, but a product or sum in grad_moments"):
        jg.grad_moments(model, x * 1e20, np.ones(4), **options)
    with pytest.warns(UserWarning, match="squares vanish"):
        jg.grad_moments(model, x * 1e-25, np.ones(4), **options)

    x[2] = 1e30
    y, subset = np.array([1, 1, 1e30, 1]), {"subset": [3, 2]}
    for function in (jg.grad_sum, jg.grad_moments):
        with pytest.raises(FloatingPointError, match="The gradient of row 2 is not finite"):
            function(model, x, y, **subset, **options)
    with pytest.raises(FloatingPointError, match="direction of row 2 is not finite"):
        jg.grad_dot(model, x, y, direction={"w": [1, 1]}, **subset, **options)


@pytest.mark.slow
@pytest.mark.parametrize("spread", [1e-4, 1e-2, 1])
def test_the_noise_scale_of_rows_that_nearly_agree(spread):
    x = (1 + spread * normal(1000, 2)).astype(np.float64)
    found = jg.grad_moments(line(0, 0), x, np.ones(1000), loss=by_target).noise_scale
    assert_close(found, x.var(0).sum() / (x.mean(0) ** 2).sum())


@pytest.mark.slow
def test_the_noise_scale_at_its_ends():
    def noise_scale(*y):
        return jg.grad_moments(line(0, 0), np.ones((len(y), 2)), y, loss=by_target).noise_scale

    assert (noise_scale(3.0), noise_scale(3.0, 3.0), noise_scale(1.0, -1.0)) == (0, 0, np.inf)
    assert np.isnan(noise_scale(0.0, 0.0))


@pytest.mark.slow
@pytest.mark.parametrize("chunk_size", [None, 2, 10**6])
def test_millions_of_rows_keep_their_digits_and_take_no_more_memory(chunk_size):
    rows = 4_000_000 if chunk_size != 2 else 400_000
    x, y = np.broadcast_to(np.float32([0.1, 0.7]), (rows, 2)), np.broadcast_to(np.float32(1), rows)
    options = {"loss": by_target, "chunk_size": chunk_size}
    jg.grad_sum(line(0, 0), x[:9], y[:9], **options)
    tracemalloc.start()
    try:
        total = jg.grad_sum(line(0, 0), x, y, **options)["w"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4_000_000
    assert_close(total, [0.1 * rows, 0.7 * rows], rtol=3e-5)


@pytest.mark.slow
def test_no_row_of_a_wide_layer_is_formed():
    model, x = mlp(300, 200, depth=1, width=400), normal(4, 300)
    for function, options in [(jg.grad_sum, {"clip": 1}), (jg.grad_moments, {})]:
        function(model, x, x[:, :200], chunk_size=256, **options)
        assert last_program().held_bytes < 256 * 300 * 400 * 4 / 4


def test_new_values_compile_nothing():
    model, (x, y) = mlp(), table(70)

    def calls(rows, clip, weights):
        total = jg.grad_sum(model, x[:rows], y[:rows], clip=clip, weights=weights, chunk_size=32)
        jg.grad_dot(model, x[:rows], y[:rows], direction=total, chunk_size=32)

    calls(70, 1.0, None)
    with compiles() as seen:
        calls(50, 2, np.arange(50))
        calls(0, 0.5, None)
    assert not seen


@pytest.mark.slow
def test_a_dot_is_that_of_the_backward_pass_where_forward_mode_gives_nan():
    model = Custom(lambda m, x: jnp.sqrt(nnx.relu(x @ m.w[...])), w=nnx.Param(jnp.ones(1)))
    dots = jg.grad_dot(model, [[-1.0], [4.0]], [1.0, 1.0], direction={"w": [3]}, loss=by_target)
    assert_close(dots, [0, 3])


@pytest.mark.slow
def test_a_weight_multiplies_what_a_custom_rule_has_clipped():
    @jax.custom_vjp
    def clipping(h):
        return h

    clipping.defvjp(lambda h: (h, None), lambda _, errors: (jnp.clip(errors, -1, 1),))
    model = Custom(lambda m, x: clipping(x @ m.w[...]), w=nnx.Param(jnp.ones(1)))
    assert_close(jg.grad_sum(model, [[1.0]], [5.0], weights=[3], loss=by_target)["w"], [3])


@pytest.mark.slow
def test_half_precision_rounds_no_direction_and_gives_float32():
    model, x, y = line(0, 0, dtype=jnp.bfloat16), np.eye(2), np.ones(2)
    direction = {"w": np.array([1.001, 1.002])}
    assert_close(jg.grad_dot(model, x, y, direction=direction, loss=by_target), direction["w"])
    x, y = np.ones((301, 2)), np.ones(301)
    total = jg.grad_sum(model, x, y, weights=1.001 * y, loss=by_target)["w"]
    assert total.dtype == np.float32
    assert_close(total, [301.301] * 2)


def test_mistakes_are_named_before_anything_is_compiled():
    model, (x, y) = mlp(), table(5)
    good = {"head.kernel": np.ones((8, 1))}
    dot = lambda direction, wrt="head": jg.grad_dot(model, x, y, direction=direction, wrt=wrt)
    mistakes = {
        "clip must be above 0": lambda: jg.grad_sum(model, x, y, clip=0),
        "clip must be at least 0 and finite": lambda: jg.grad_sum(model, x, y, clip=np.nan),
        "too small for float32": lambda: jg.grad_sum(model, x, y, clip=1e-50),
        "each of the 5 rows": lambda: jg.grad_sum(model, x, y, weights=[1, 2], subset=[0, 1]),
        "no rows": lambda: jg.grad_moments(model, x[:0], y[:0]),
        "needs the loss": lambda: jg.grad_moments(model, x),
        "must be a dict": lambda: dot([np.ones((8, 1))]),
        "but is None": lambda: dot({"head.kernel": None}),
        r"lacks 'blocks.0.*wrt=list": lambda: dot(good, wrt=None),
        "has 'tail', but the gradient is by 'head.kernel'": lambda: dot(good | {"tail": 1}),
        r"shape \(1, 8\).*PyTorch's weight": lambda: dot({"head.kernel": np.ones((1, 8))}),
        "not finite in float32": lambda: dot({"head.kernel": np.full((8, 1), 1e300)}),
    }
    with compiles() as seen:
        for words, call in mistakes.items():
            with pytest.raises((TypeError, ValueError), match=words):
                call()
    assert not seen


def test_bad_values_are_named_by_their_row():
    model, (x, y) = mlp(), table(5)
    with pytest.raises(ValueError, match="weights has NaN at row 3"):
        jg.grad_sum(model, x, y, weights=[1, 1, 1, np.nan, 1], chunk_size=32)
    x[2, 1] = np.inf
    with pytest.raises(ValueError, match="x has infinity at row 2, column 1"):
        jg.grad_moments(model, x, y, chunk_size=32)


# PyTorch's modules, against one backward() for each row.


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield torch


def by_backward(net, rows, loss):
    """`loss(net, row)` is given a copy in float64."""
    net, found = copy.deepcopy(net).double().eval(), []
    for row in rows:
        net.zero_grad()
        loss(net, row).backward()
        found.append({k: p.grad.numpy() for k, p in net.named_parameters() if p.requires_grad})
    return {path: np.stack([each[path] for each in found]) for path in found[0]}


def reader(nn):
    class Reader(nn.Module):
        """Every kind of term, with a tied table and a frozen weight."""

        def __init__(self):
            super().__init__()
            self.words, self.places = nn.Embedding(11, 4), nn.Embedding(30, 4)
            self.conv, self.gru = nn.Conv1d(4, 6, 2, groups=2), nn.GRU(6, 4, batch_first=True)
            self.drop, self.norm, self.mix = nn.Dropout(), nn.LayerNorm(4), nn.Linear(4, 4)
            self.head = nn.Linear(4, 11)
            self.head.weight = self.words.weight
            self.gru.weight_ih_l0.requires_grad_(False)

        def forward(self, ids):
            h = self.conv((self.words(ids) + self.places(2 * ids)).mT).mT
            return self.head(self.mix(self.norm(self.drop(self.gru(h)[0].mean(1)))))

    return Reader()


@pytest.mark.slow
def test_a_module_with_every_kind_of_term(torch):
    net, x, y = reader(torch.nn), torch.randint(11, (7, 5)), torch.randint(11, (7,))
    criterion = torch.nn.CrossEntropyLoss()
    gradients = by_backward(net, range(7), lambda net, i: criterion(net(x[[i]]), y[[i]]))
    assert_sums(gradients, net, x, y, loss=criterion, chunk_size=4)

    direction = {path: p for path, p in net.named_parameters() if p.requires_grad}
    assert list(jg.grad_sum(net, x, y, loss=criterion, chunk_size=4)) == list(direction)
    dots = jg.grad_dot(net, x, y, direction=direction, loss=criterion, chunk_size=4)
    assert_close(
        dots, flat(gradients) @ torch.cat([p.detach().ravel() for p in direction.values()]).numpy()
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["many classes", "weighted", "several labels", "regression"])
def test_the_true_fisher_is_the_expectation_over_every_label(name, torch):
    nn, outputs = torch.nn, 19 if name == "many classes" else 3
    net, x = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, outputs)), torch.randn(5, 2)
    predictions = net(x).detach().double()
    if name == "regression":
        criterion, shares, labels = nn.MSELoss(), np.ones((5, 3)), range(3)
        loss = lambda output, label: output[0, label]
    elif name == "several labels":
        criterion, p = nn.BCEWithLogitsLoss(), predictions.sigmoid()[:, None]
        labels = torch.tensor(list(itertools.product([0.0, 1.0], repeat=3))).double()
        shares = (p * labels + (1 - p) * (1 - labels)).prod(2).numpy()
        loss = lambda output, label: criterion(output[0], label)
    else:
        options = {"weight": torch.tensor([1.0, 2.0, 5.0]), "reduction": "sum"}
        criterion = nn.CrossEntropyLoss(**options if name == "weighted" else {})
        shares, labels = predictions.softmax(1).numpy(), torch.arange(outputs)
        loss = lambda output, label: copy.deepcopy(criterion).double()(output[0], label)
    pairs = itertools.product(x.double(), labels)
    gradients = by_backward(net, pairs, lambda net, pair: loss(net(pair[0][None]), pair[1]))
    expected = lambda power: {
        path: np.tensordot(shares.ravel() / 5, g**power, 1) for path, g in gradients.items()
    }

    moments = jg.grad_moments(net, x, loss=criterion, chunk_size=4)
    assert_all_close(moments.mean_square, expected(2))
    if name == "weighted":
        assert_all_close(moments.mean, expected(1))
        signal = sum(np.sum(each**2) for each in expected(1).values())
        assert_close(moments.noise_scale, sum(map(np.sum, expected(2).values())) / signal - 1)
    else:
        assert not any(each.any() for each in moments.mean.values())
        assert moments.noise_scale == np.inf


@pytest.mark.slow
def test_a_shuffling_loader_with_a_named_target_and_a_loss_in_torch(torch):
    net, x, y = torch.nn.Linear(3, 2), torch.randn(6, 3), torch.randn(6, 2)
    items = [{"input": a, "name": "a row", "goal": b} for a, b in zip(x, y, strict=True)]
    loader = torch.utils.data.DataLoader(items, batch_size=4, shuffle=True)
    loss = lambda output, target: torch.log(torch.cosh(output - target)).mean()
    gradients = by_backward(net, range(6), lambda net, i: loss(net(x[[i]].double()), y[[i]]))
    assert_sums(gradients, net, loader, "goal", total=6, loss=loss)


def test_too_few_weights_are_refused_before_a_module_is_read(torch):
    class Unread(torch.nn.Linear):
        def forward(self, x):
            pytest.fail("The module was run.")

    with pytest.raises(ValueError, match="each of the 6 rows"):
        jg.grad_sum(Unread(3, 2), torch.ones(6, 3), torch.ones(6, 2), weights=[1, 2])


@pytest.mark.slow
def test_a_module_that_returns_its_own_loss(torch):
    class Autoencoder(torch.nn.Linear):
        def forward(self, x):
            return (super().forward(x).tanh() - x).square().mean()

    net, x = Autoencoder(3, 3), torch.randn(6, 3)
    gradients = by_backward(net, range(6), lambda net, i: net(x[[i]].double()))
    assert_sums(gradients, net, x, loss="model")


@pytest.mark.slow
def test_padded_rows(torch):
    class Bag(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.head = torch.nn.Embedding(9, 3), torch.nn.Linear(3, 2)

        def forward(self, ids):
            return self.head((self.words(ids) * (ids != 0)[..., None]).sum(1))

    net, criterion = Bag(), torch.nn.CrossEntropyLoss()
    items = [(torch.randint(1, 9, (n,)), torch.tensor(n % 2)) for n in (2, 9, 3, 9, 2)]
    gradients = by_backward(net, items, lambda net, row: criterion(net(row[0][None])[0], row[1]))
    assert_sums(gradients, net, jg.Padded(items), total=5, loss=criterion)

    unlabelled = jg.grad_moments(net, jg.Padded([ids for ids, _ in items]), loss=criterion)
    every = [(ids, label) for ids, _ in items for label in torch.arange(2)]
    gradients = by_backward(net, every, lambda net, row: criterion(net(row[0][None])[0], row[1]))
    shares = torch.cat([net(ids[None])[0].softmax(0) for ids, _ in items]).detach().numpy() / 5
    expected = {path: np.tensordot(shares, g**2, 1) for path, g in gradients.items()}
    assert_all_close(unlabelled.mean_square, expected)
