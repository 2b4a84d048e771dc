"""Losses that are written in torch."""

import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._door import prepare
from tests.helpers import assert_close, assert_same_model, compiles, mlp, slow_except, table

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
RNG = np.random.default_rng(0)
X = table(13)[0]
WEIGHT = torch.tensor([0.5, 2.0, 1.0, 3.0])
REAL = RNG.normal(size=(13, 4)).astype(np.float32)
LABELS = np.arange(13) % 4
PADDED = np.where(RNG.random((13, 2)) < [0, 0.4], -100, RNG.integers(2, size=(13, 2)))
FLAGS = (REAL > 0) | np.eye(4, dtype=bool)[LABELS]
ONES = FLAGS.astype(np.float32)
SIGNS = 2 * ONES - 1
SHARES = RNG.dirichlet(np.ones(4), 13).astype(np.float32)
LISTS = np.where(np.arange(4) <= LABELS[:, None] % 3, RNG.permuted([range(4)] * 13, axis=1), -1)


class Focal(nn.Module):
    def __init__(self, gamma=2.0):
        super().__init__()
        self.gamma = gamma
        self.register_buffer("alpha", WEIGHT.clone())

    def forward(self, logits, target):
        entropy = F.cross_entropy(logits, target, reduction="none")
        return (self.alpha[target] * (1 - torch.exp(-entropy)) ** self.gamma * entropy).mean()


class Squared(nn.CrossEntropyLoss):
    def forward(self, logits, target):
        return super().forward(logits, target) ** 2


def dice(logits, target):
    p = torch.sigmoid(logits)
    return 1 - (2 * (p * target).sum() + 1) / (p.sum() + target.sum() + 1)


def tokens(logits, target):
    return F.cross_entropy(logits.view(-1, 2), target.view(-1))


def gaussian(output, target):
    mean, spread = output.chunk(2, dim=1)
    return nn.GaussianNLLLoss(eps=0.5, full=True)(mean, target, F.softplus(spread))


def picked(logits, target):
    return -logits.log_softmax(1)[torch.arange(len(target)), target].sum() / logits.size(0)


def contrastive(output, target):
    return F.cross_entropy(output @ target.T, torch.arange(len(output)))


def absolute(p, y):
    return (p - y).abs()


def wing(p, y):
    errors = (p - y).abs()
    losses, is_small = errors - 0.3, errors < 1
    losses[is_small] = torch.log1p(errors[is_small])
    losses[y > 0] *= 2
    return losses


def scale_invariant(p, y):
    """The logarithm of a target that is left out is NaN."""
    gaps = p[y > 0] - y[y > 0].log()
    return gaps.var() + 0.15 * gaps.mean() ** 2


def active_tokens(logits, target):
    active = target.view(-1) >= 0
    return nn.CrossEntropyLoss(WEIGHT[:2])(logits.view(-1, 2)[active], target.view(-1)[active])


def selected_sum(p, y):
    return nn.BCEWithLogitsLoss(reduction="sum")(p.masked_select(y > 0), y.masked_select(y > 0))


def selected_columns(logits, target):
    picked = logits[target >= 0].log_softmax(1).gather(1, target[target >= 0].unsqueeze(1))
    return -picked.squeeze().mean()


def modulated(p, y):
    with torch.no_grad():
        weights = p.sigmoid()
    return (weights * (p - y) ** 2).sum() / len(y)


def smoothed_tokens(p, y):
    return F.cross_entropy(p.view(-1, 2), y.view(-1), WEIGHT[:2], label_smoothing=0.2)


MEAN, SUM, RATIO, MIXED = "mean", "sum", "ratio", "mixed"
CASES = {
    "focal": (Focal(), LABELS, MEAN),
    "dice": (dice, FLAGS, MIXED),
    "tokens": (tokens, PADDED, RATIO),
    "gaussian": (gaussian, REAL[:, :2], MEAN),
    "subclass": (Squared(), LABELS, MIXED),
    "picked": (picked, LABELS, MEAN),
    "contrastive": (contrastive, REAL, MIXED),
    "unreduced": (absolute, REAL, MEAN),
    "summed": (lambda p, y: absolute(p, y).sum() / 2, REAL, SUM),
    "masked": (lambda p, y: (p.square() * ~y).sum() / (1.0 + ~y).sum(), FLAGS, RATIO),
    "selected": (lambda p, y: F.mse_loss(p[y > 0], y[y > 0]), REAL * ONES + ONES, RATIO),
    "selected rows": (lambda p, y: p[y >= 0, 1:].logsumexp(1).mean(), LABELS, RATIO),
    "selected sum": (selected_sum, ONES, SUM),
    "selected tokens": (active_tokens, np.where(PADDED < 0, -7, PADDED), RATIO),
    "selected twice": (scale_invariant, np.abs(REAL) * np.float32([1, 1, 1, -1]), MIXED),
    "selected columns": (selected_columns, LABELS, RATIO),
    "no_grad": (modulated, REAL, MEAN),
    "assigned": (wing, REAL, MEAN),
    "column": (lambda p, y: F.l1_loss(p[:, 0], y), REAL[:, 0], MEAN),
    "small labels": (lambda p, y: F.cross_entropy(p, y.long()), LABELS.astype(np.uint8), RATIO),
    "partial": (functools.partial(F.cross_entropy, weight=WEIGHT, reduce=None), LABELS, RATIO),
    "smoothed": (lambda p, y: 2 * F.cross_entropy(p, y, label_smoothing=0.2), LABELS, RATIO),
    "smoothed tokens": (smoothed_tokens, PADDED, RATIO),
    "root": (lambda p, y: F.mse_loss(p, y).sqrt(), REAL, MIXED),
    "normal": (lambda p, y: -torch.distributions.Normal(p, p.exp()).log_prob(y), REAL, MEAN),
    "probabilities": (lambda p, y: F.binary_cross_entropy(p.sigmoid(), y), ONES, MEAN),
    "PoissonNLLLoss": (nn.PoissonNLLLoss(full=True), 3 * np.abs(REAL), MEAN),
    "KLDivLoss": (nn.KLDivLoss(reduction="batchmean"), SHARES, MEAN),
    "HingeEmbeddingLoss": (nn.HingeEmbeddingLoss(0.3), SIGNS, MEAN),
    "SoftMarginLoss": (nn.SoftMarginLoss(reduction="sum"), SIGNS, SUM),
    "MultiLabelMarginLoss": (nn.MultiLabelMarginLoss(), LISTS, MEAN),
    "MultiLabelSoftMarginLoss": (nn.MultiLabelSoftMarginLoss(WEIGHT), ONES, MEAN),
    "MultiMarginLoss": (nn.MultiMarginLoss(2, weight=WEIGHT), LABELS, MEAN),
    "CosineEmbeddingLoss": (
        lambda p, y: nn.CosineEmbeddingLoss()(p[:, :2], p[:, 2:], y),
        SIGNS[:, 0],
        MEAN,
    ),
    "MarginRankingLoss": (
        lambda p, y: nn.MarginRankingLoss(0.5)(p[:, 0], p[:, 1], y),
        SIGNS[:, 0],
        MEAN,
    ),
    "TripletMarginLoss": (lambda p, y: nn.TripletMarginLoss(swap=True)(p, y, -y), REAL, MEAN),
}


def network(outputs=4):
    torch.manual_seed(0)
    return nn.Linear(3, outputs)


def in_torch(net, loss, y, rows):
    return loss(net(torch.tensor(X[rows])), torch.tensor(y[rows])).mean()


def backward_each(net, loss, y):
    values = [in_torch(net, loss, y, [row]) for row in range(len(y))]
    gradients = [torch.autograd.grad(value, list(net.parameters())) for value in values]
    flat = torch.stack([torch.cat([part.flatten() for part in each]) for each in gradients])
    return [value.item() for value in values], flat.numpy()


def assert_same_scores(model, net, loss, y):
    values, gradients = backward_each(net, loss, y)
    scores = jg.grad_norms(model, X, y, loss=loss)
    assert_close(scores.loss, values)
    assert_close(scores.norm, np.linalg.norm(gradients, axis=1))


def descend(net, loss, y, batches):
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for rows in batches:
        optimizer.zero_grad()
        # All rows of an epoch count alike, so the larger batch counts for more.
        (in_torch(net, loss, y, rows) * len(X[rows]) / 6.5).backward()
        optimizer.step()


def fit(model, y, loss, **options):
    options = {"epochs": 1, "batch_size": 8, "shuffle": False} | options
    return jg.fit(model, X, y, loss=loss, optimizer=optax.sgd(0.1), **options)


def reduction_of(loss, y):
    read = prepare(mlp(3, 4), X, y, loss).loss
    if read.mixes_rows or read.bind_sum:
        return MIXED if read.mixes_rows else RATIO
    return SUM if read.is_summed else MEAN


BATCHES = slice(6), slice(6, 13)


@pytest.mark.parametrize("case", slow_except(["focal"], CASES))
def test_scores_and_steps_equal_pytorch(case):
    loss, y, reduction = CASES[case]
    net = network()
    model = jg.from_torch(net)
    assert reduction_of(loss, y) == reduction
    assert_same_scores(model, net, loss, y)
    fit(model, y, loss)
    descend(net, loss, y, BATCHES)
    assert_close(jg.predict(model, X), net(torch.tensor(X)).detach())


@pytest.mark.slow
def test_a_row_or_a_batch_that_selects_nothing_has_no_gradient():
    net, y = network(), np.where(np.arange(13)[:, None] < 7, 0, REAL)
    twin, loss = copy.deepcopy(net), lambda p, y: F.l1_loss(p[y != 0] / y[y != 0], y[y != 0])
    scores = jg.grad_norms(net, X, y, loss=loss)
    assert not scores.loss[:7].any()
    assert_close(scores.norm, np.linalg.norm(backward_each(net, loss, y)[1], axis=1))
    fit(net, y, loss)
    descend(twin, loss, y, BATCHES)
    assert_close(net.weight.detach(), twin.weight.detach())


def test_a_flax_model_steps_on_dice_and_validates_in_batches():
    net = network()
    model = nnx.Linear(3, 4, rngs=nnx.Rngs(0))
    model.kernel[...], model.bias[...] = net.weight.detach().numpy().T, net.bias.detach().numpy()
    metrics = {"dice": dice, "wrong": lambda p, y: ((p > 0) != y).float().mean().item()}
    history = fit(model, FLAGS, dice, validation=(X, FLAGS), metrics=metrics)
    descend(net, dice, FLAGS, BATCHES)
    outputs = net(torch.tensor(X)).detach().numpy()
    assert_close(jg.predict(model, X), outputs)
    first, second = (in_torch(net, dice, FLAGS, rows).item() for rows in (slice(7), slice(7, 13)))
    assert_close(history.val_loss, [(7 * first + 6 * second) / 13])
    assert_close(history.metrics["dice"], [in_torch(net, dice, FLAGS, slice(13)).item()])
    assert_close(history.metrics["wrong"], [((outputs > 0) != FLAGS).mean()])


@pytest.mark.slow
def test_a_function_that_runs_in_jax_gets_one_example():
    net = network()
    errors = (net(torch.tensor(X)).detach().numpy() - REAL) ** 2
    in_both = lambda p, y: ((p - y) ** 2)[0]
    assert_close(jg.losses(net, X, REAL, loss=in_both), errors[:, 0])
    in_torch_alone = lambda p, y: (p - y).square()[0]
    assert_close(jg.losses(net, X, REAL, loss=in_torch_alone), errors.mean(axis=1))


@pytest.mark.slow
def test_with_pytorchs_optimizer_a_loss_that_runs_in_both_warns_if_they_differ():
    net = network(1)
    options = {"epochs": 1, "optimizer": torch.optim.SGD(net.parameters(), 0.1)}
    jg.fit(net, X, REAL[:, 0], loss=lambda p, y: ((p - y) ** 2).mean(), **options)
    with pytest.warns(UserWarning, match="one example at a time"):
        jg.fit(net, X, REAL[:, 0], loss=lambda p, y: ((p - y) ** 2).sum(), **options)
    jg.fit(net, X, REAL[:, 0], loss=lambda p, y: ((p.squeeze() - y) ** 2).mean(), **options)


@pytest.mark.slow
def test_beside_a_module_a_function_that_runs_in_both_warns_where_its_numbers_differ():
    net = network()
    summed = lambda p, y: ((p - y) ** 2).sum()
    by_length = lambda p, y: summed(p, y) / len(y)
    overlap = lambda p, y: (p * y).sum() / (p * p + y).sum()
    jg.losses(mlp(3, 4), X, ONES, loss=by_length)
    jg.losses(net, X, ONES, loss=overlap)
    with pytest.warns(UserWarning, match="The loss.*without a batch axis"):
        jg.losses(net, X, ONES, loss=by_length)
    with pytest.warns(UserWarning, match="The loss.*without a batch axis"):
        fit(net, ONES, overlap)
    with pytest.warns(UserWarning, match="'overlap'.*without a batch axis") as caught:
        fit(net, ONES, summed, validation=(X, ONES), metrics={"overlap": overlap, "sum": summed})
    assert len(caught) == 1


@pytest.mark.slow
def test_a_loader_and_pytorchs_optimizer_step_on_dice_as_pytorch_does():
    net, data = network(), torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(ONES))
    twin, loader = copy.deepcopy(net), torch.utils.data.DataLoader(data, 5)
    ours, theirs = (torch.optim.SGD(each.parameters(), 0.1) for each in (net, twin))
    history = jg.fit(net, loader, epochs=1, loss=dice, optimizer=ours, validation=loader)
    for x, y in loader:
        theirs.zero_grad()
        dice(twin(x), y).backward()
        theirs.step()
    assert_close(net.weight.detach(), twin.weight.detach())
    total = sum(dice(twin(x), y).item() * len(y) for x, y in loader)
    assert_close(history.val_loss, [total / 13])


@pytest.mark.slow
def test_a_changed_loss_is_seen_and_new_buffers_or_rows_compile_nothing():
    model, loss = mlp(3, 4), Focal()
    before = jg.losses(model, X, LABELS, loss=loss)
    fit(mlp(3, 4), LABELS, loss)
    loss.alpha *= 2
    with compiles() as seen:
        assert_close(jg.losses(model, X, LABELS, loss=loss), 2 * before)
        fit(mlp(3, 4), LABELS, Focal(), subset=range(11))
    assert not seen
    loss.gamma = 0.0
    plain = jg.losses(model, X, LABELS, loss="cross_entropy")
    assert_close(jg.losses(model, X, LABELS, loss=loss), 2 * WEIGHT.numpy()[LABELS] * plain)
    assert loss.training


@pytest.mark.slow
def test_on_epoch_can_make_a_loss_mix_rows():
    net, shares = network(), {"dice": 0}
    twin = copy.deepcopy(net)

    def loss(p, y):
        entropy = F.binary_cross_entropy_with_logits(p, y)
        return entropy + dice(p, y) if shares["dice"] else entropy

    descend(twin, loss, ONES, BATCHES)
    fit(net, ONES, loss, epochs=2, on_epoch=lambda _: shares.update(dice=1))
    descend(twin, loss, ONES, BATCHES)
    assert_close(net.weight.detach(), twin.weight.detach())


@pytest.mark.slow
def test_a_checkpoint_knows_its_loss(tmp_path):
    options = {"epochs": 2, "checkpoint": tmp_path / "run.safetensors"}
    whole, resumed = mlp(3, 4), mlp(3, 4)
    fit(whole, LABELS, Focal(), epochs=2)

    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(mlp(3, 4), LABELS, Focal(), on_epoch=interrupt, **options)
    reweighted = Focal()
    reweighted.alpha += 1
    for other in (Focal(gamma=1.0), reweighted):
        with pytest.raises(ValueError, match="another loss"):
            fit(mlp(3, 4), LABELS, other, **options)
    fit(resumed, LABELS, Focal(), **options)
    assert_same_model(resumed, whole)


@pytest.mark.slow
@pytest.mark.parametrize("stack", [False, True])
def test_many_networks_step_and_validate_as_one_does(stack):
    options = {"loss": dice, "epochs": 1, "batch_size": 8, "validation": (X, ONES)}
    models, alone = [mlp(3, 4, seed) for seed in range(2)], mlp(3, 4, 1)
    histories = jg.fit_many(models, X, ONES, stack=stack, optimizer=optax.sgd(0.1), **options)
    history = jg.fit(alone, X, ONES, optimizer=optax.sgd(0.1), **options)
    assert_same_model(models[1], alone, atol=1e-6)
    assert_close(histories[1].val_loss, history.val_loss)


@pytest.mark.slow
def test_a_mesh_steps_and_validates_on_batches_that_it_cannot_share_evenly():
    options = {"validation": (X, ONES), "metrics": {"dice": dice}}
    alone, shared = mlp(3, 4), mlp(3, 4)
    expected = fit(alone, ONES, dice, **options)
    history = fit(shared, ONES, dice, mesh=jax.make_mesh((4,), ("rows",)), **options)
    assert_same_model(shared, alone, atol=1e-6)
    assert_close(history.val_loss, expected.val_loss)
    assert_close(history.metrics["dice"], expected.metrics["dice"])


@pytest.mark.slow
def test_weights_and_influence_equal_those_of_the_built_in_twin():
    weights, results = np.arange(13) % 3, []
    for loss in (nn.CrossEntropyLoss(WEIGHT), lambda p, y: F.cross_entropy(p, y, WEIGHT)):
        model = mlp(3, 4)
        history = fit(model, LABELS, loss, sample_weight=weights, validation=(X, LABELS, weights))
        results.append((history.val_loss, jg.influence(model, X, LABELS, loss=loss, method="dot")))
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs)


def test_a_loss_that_mixes_rows_takes_no_weights():
    with pytest.raises(ValueError, match=r"sample_weight.*no mean or sum"):
        fit(mlp(3, 4), FLAGS, dice, sample_weight=np.arange(13))
    with pytest.raises(ValueError, match=r"validation weights.*no mean or sum"):
        fit(mlp(3, 4), FLAGS, dice, validation=(X, FLAGS, np.arange(13)))


@pytest.mark.slow
def test_a_loss_that_reads_the_model_is_scored_and_not_differentiated():
    net = nn.Sequential(network(), nn.Linear(4, 4))
    before = copy.deepcopy(net.state_dict())

    def penalised(p, y):
        return F.mse_loss(p.to(net[0].weight.device), y) + net[1].weight.square().sum()

    values, gradients = backward_each(net, penalised, REAL)
    assert_close(jg.losses(net, X, REAL, loss=penalised), values)
    norms = jg.grad_norms(net, X, REAL, loss=penalised, wrt=net[0]).norm
    assert_close(norms, np.linalg.norm(gradients[:, :16], axis=1))
    for _ in range(2):  # The second time the loss is only rehearsed.
        with pytest.raises(ValueError, match=r"reads the model's own '1.weight', but"):
            fit(net, REAL, penalised)
    assert all(map(torch.equal, before.values(), net.state_dict().values()))


class Stashing(nn.Linear):
    penalty = 0

    def forward(self, x):
        output = super().forward(x)
        self.penalty = output.square().mean()
        return output


@pytest.mark.slow
def test_what_forward_leaves_in_the_model_is_not_taken_for_a_constant():
    net = Stashing(3, 4)
    with pytest.raises(ValueError, match="reads 'penalty', which the model's forward sets"):
        fit(net, REAL, lambda p, y: F.mse_loss(p, y) + net.penalty)


class Learned(nn.Module):
    def __init__(self):
        super().__init__()
        self.spread = nn.Parameter(torch.tensor(0.3))

    def forward(self, p, y):
        return F.mse_loss(p, y) * torch.exp(-self.spread) + self.spread


@pytest.mark.slow
def test_the_parameters_of_a_loss_are_refused_unless_they_are_frozen():
    net, loss = network(), Learned()
    twin, enclosed = copy.deepcopy(net), lambda p, y: loss(p, y)
    for given, name in ((loss, "spread"), (enclosed, r"tensor of shape \(\)")):
        with pytest.raises(ValueError, match=f"would not train the loss's own '{name}'"):
            fit(net, REAL, given)
    both = torch.optim.SGD([*net.parameters(), *loss.parameters()], 0.1)
    with pytest.raises(ValueError, match="holds tensors that are not the model's"):
        jg.fit(net, X, REAL, loss=loss, optimizer=both, epochs=1)
    loss.requires_grad_(False)
    fit(net, REAL, enclosed)
    descend(twin, loss, REAL, BATCHES)
    assert_close(net.weight.detach(), twin.weight.detach())


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(nn, "LinearCrossEntropyLoss"), reason="It is new in torch.")
def test_the_loss_with_a_layer_of_its_own_equals_pytorch():
    net, loss = network(), nn.LinearCrossEntropyLoss(4, 5)
    assert_same_scores(net, net, loss, LABELS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (
            lambda p, y: F.gaussian_nll_loss(p, y, y + 1),
            np.where(LABELS.cumsum() == 6, -2.0, 1)[:, None],
        ),
        (lambda p, y: p.gather(1, y[:, None]), np.where(LABELS.cumsum() == 6, -1, LABELS)),
        (lambda p, y: (p[:, 0] - y).abs().sum() / y.sum(), np.where(LABELS.cumsum() == 6, 0.0, 1)),
    ],
)
def test_a_row_that_pytorch_gives_no_finite_loss_is_named(loss, y):
    model = mlp(3, 4 if y.dtype == int else 1)
    with pytest.raises(FloatingPointError, match="row 3"):
        jg.losses(model, X, y, loss=loss)


def test_a_label_out_of_range_is_named_before_any_step():
    with pytest.raises(ValueError, match=r"4 at row 12.*from 0 to 3"):
        fit(mlp(3, 4), np.append(LABELS[:12], 4), Focal())


@pytest.mark.slow
@pytest.mark.parametrize("loss", [absolute, nn.PoissonNLLLoss(full=True)])
def test_a_column_against_a_vector_is_pytorchs_and_warns(loss):
    net, y = network(1), REAL[:, 0]
    twin = copy.deepcopy(net)
    with pytest.warns(UserWarning, match="against the targets of all rows"):
        fit(net, y, loss)
    descend(twin, loss, y, BATCHES)
    assert_close(net.weight.detach(), twin.weight.detach())


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))

    def forward(self, p, y):
        self.scale.lerp_(F.mse_loss(p, y).detach(), 0.1)
        return F.mse_loss(p, y) / self.scale


class Counting(nn.Module):
    calls = 0

    def forward(self, p, y):
        self.calls += 1
        return F.mse_loss(p, y) * min(self.calls / 100, 1)


def hooked():
    loss = nn.MSELoss()
    loss.register_forward_hook(lambda *call: 2 * call[-1])
    return loss


def behind_the_back(p, y):
    scaled = p.exp()
    scaled.data.mul_(2)  # The backward pass of `exp` reads its result.
    return F.mse_loss(scaled, y)


REFUSED = {
    "a branch": (lambda p, y: F.l1_loss(p, y) if y.sum() > 0 else p.mean(), "a branch on data"),
    "a median": (lambda p, y: p[y > 0].median(), r"'median' of a selection.*torch.where\(mask"),
    "a length": (lambda p, y: p[y > 0].sum() / len(p[y > 0]), "'__len__' of a selection"),
    "two masks": (lambda p, y: F.l1_loss(p[y > -9], y[y < 9]), "by two masks"),
    "one row": (lambda p, y: p.std(0).exp() if len(p) > 1 else p.exp(), "else for 1 row"),
    "a draw": (lambda p, y: F.l1_loss(p + torch.randn_like(p), y), "random operation 'randn_like'"),
    "a buffer": (Running(), "changes its own 'scale'"),
    "a count": (Counting(), "calls', which forward keeps"),
    "a hook": (hooked(), "forward hooks on 'loss'"),
    "several": (lambda p, y: (F.l1_loss(p, y), p), "returns a tuple"),
    "no gradient": (lambda p, y: F.l1_loss(p, y).item(), "no gradient"),
    "data": (behind_the_back, "differs from it in the gradient of 'output'"),
    "a mistake": (lambda p, y: F.l1_loss(p, y.T), "(?s)^Cannot convert.*must match the size"),
    "one in JAX": (lambda p, y: jnp.dot(p, y[:2]), r"(?s)in JAX, or wholly in torch\.$"),
    "one in either": (lambda p, y: p @ y[:2], "(?s)in JAX.*Nor does it run as a loss in torch"),
}


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("case", slow_except(["a branch", "several"], REFUSED))
def test_what_cannot_be_followed_is_refused(case):
    loss, message = REFUSED[case]
    with pytest.raises(ValueError, match=message):
        jg.grad_norms(mlp(3, 4), X, REAL, loss=loss)


@pytest.mark.slow
def test_the_rows_of_random_losses_add_up_as_their_graphs_say():
    by_row = [
        lambda h, y: h * y,
        lambda h, y: h.softmax(1),
        lambda h, y: h.softmax(0),
        lambda h, y: h - h.mean(),
        lambda h, y: h - h.mean(-1, keepdim=True),
        lambda h, y: h.flip(0) * y,
        lambda h, y: h.flip(1) * y,
        lambda h, y: h.cumsum(-2),
        lambda h, y: h * len(h),
        lambda h, y: h * torch.arange(len(h))[:, None],
        lambda h, y: h.T.contiguous().view(-1).view(-1, 4) * y,
        lambda h, y: h.view(2, -1).softmax(1).view(-1, 4),
        lambda h, y: h.reshape(-1, 2).softmax(1).view(-1, 4),
        lambda h, y: h[:1] * y,
        lambda h, y: h.index_put((y < 0,), torch.tensor(1.0)),
        lambda h, y: h @ WEIGHT.diag(),
        lambda h, y: h @ y.T @ y,
    ]
    endings = [
        lambda h, y: h.mean() + 1,
        lambda h, y: h.sum() + 1,
        lambda h, y: h.sum() / len(h) - 2 * y.exp().mean(),
        lambda h, y: h.sum() + h.mean(),
        lambda h, y: h.sum(0) @ WEIGHT,
        lambda h, y: (h.sum(0) * WEIGHT).mean(),
        lambda h, y: -h.mean() / y.exp().mean(),
        lambda h, y: h.sum() / y.exp().mean(),
        lambda h, y: h.sum(0) / y.exp().sum(0),
        lambda h, y: h.mean() * len(h),
    ]
    model = mlp(3, 4)
    rng, output, shown = np.random.default_rng(0), X @ REAL[:3], 0
    for step in by_row:
        for ending in (endings[0], endings[rng.integers(1, len(endings))]):
            loss = lambda p, y, step=step, ending=ending: ending(step(p.exp(), y).square(), y)
            read = prepare(model, X, REAL, loss).loss
            if not read.mixes_rows:
                shown += 1
                weights = np.full(13, 1 if read.is_summed else 1 / 13, np.float32)
                whole = jax.jit(read.weighted)(read.consts, output, REAL, weights)
                assert_close(whole, loss(torch.tensor(output), torch.tensor(REAL)).mean())
    assert shown >= 6


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.variance = network(), nn.Linear(3, 4)

    def forward(self, x):
        return self.mean(x), F.softplus(self.variance(x))


class Penalised(TwoHeads):
    def forward(self, x):
        mean, variance = super().forward(x)
        return mean, variance.mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "loss"),
    [
        (TwoHeads, lambda out, y: F.gaussian_nll_loss(out[0], y, out[1])),
        (Penalised, lambda out, y: F.mse_loss(out[0], y) + out[1]),
    ],
)
def test_a_loss_on_a_tuple_equals_pytorch(kind, loss):
    net = kind()
    twin = copy.deepcopy(net)
    assert_same_scores(net, net, loss, REAL)
    fit(net, REAL, loss)
    descend(twin, loss, REAL, BATCHES)
    assert_close(net.variance.weight.detach(), twin.variance.weight.detach())
