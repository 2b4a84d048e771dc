import functools

import numpy as np
import optax
import pytest
from flax import nnx

import jaxgrad as jg
from tests.helpers import assert_close, compiles, mlp, slow_except, table

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
RNG = np.random.default_rng(0)
X = 3 * table(12)[0]
WEIGHT = torch.tensor([0.5, 2.0, 1.0, 3.0])
LABELS = np.arange(12) % 4
TARGETS = {
    "real": RNG.normal(size=(12, 4)).astype(np.float32),
    "labels": LABELS,
    "ignored": np.where(np.arange(12) % 5 == 1, -100, LABELS),
    "shares": RNG.dirichlet(np.ones(4), 12).astype(np.float32),
    "grid": np.where(RNG.random((12, 3)) < 0.2, -100, RNG.integers(4, size=(12, 3))),
}
CASES = {
    "mse": (nn.MSELoss(), "real", None),
    "mse, summed": (nn.MSELoss(reduction="sum"), "real", None),
    "l1": (functools.partial(F.l1_loss, reduction="none"), "real", None),
    "smooth l1": (nn.SmoothL1Loss(beta=0.3), "real", None),
    "smooth l1 at 0": (nn.SmoothL1Loss(beta=0), "real", None),
    "huber": (nn.HuberLoss(delta=0.4), "real", None),
    "cross entropy": (F.cross_entropy, "ignored", None),
    "weighted, smoothed": (nn.CrossEntropyLoss(WEIGHT, label_smoothing=0.2), "ignored", None),
    "a class ignored": (
        nn.CrossEntropyLoss(WEIGHT, ignore_index=2, reduction="sum"),
        "labels",
        None,
    ),
    "unreduced": (nn.CrossEntropyLoss(WEIGHT, reduction="none"), "ignored", None),
    "of shares": (nn.CrossEntropyLoss(WEIGHT, label_smoothing=0.1), "shares", None),
    "on a grid": (nn.CrossEntropyLoss(WEIGHT, label_smoothing=0.1), "grid", "grid"),
    "nll": (nn.NLLLoss(WEIGHT), "ignored", nn.LogSoftmax(1)),
    "bce": (nn.BCELoss(WEIGHT), "shares", nn.Sigmoid()),
    "bce with logits": (nn.BCEWithLogitsLoss(WEIGHT.flip(0), pos_weight=WEIGHT), "shares", None),
}


class Gridded(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 12)

    def forward(self, x):
        return self.head(x).view(-1, 4, 3)


def network(ending=None, outputs=4):
    torch.manual_seed(0)
    if ending == "grid":
        return Gridded()
    return nn.Sequential(nn.Linear(3, outputs), ending or nn.Identity())


def backward_each(net, loss, x, y):
    values, norms = [], []
    for row, target in zip(torch.tensor(x), torch.tensor(y), strict=True):
        value = loss(net(row[None]), target[None]).mean()
        gradient = torch.autograd.grad(value, list(net.parameters()))
        values.append(value.item())
        norms.append(torch.cat([part.flatten() for part in gradient]).norm().item())
    return np.array(values), np.array(norms)


@pytest.mark.parametrize("case", slow_except(["smooth l1", "weighted, smoothed", "bce"], CASES))
def test_scores_and_steps_equal_pytorch(case):
    loss, targets, ending = CASES[case]
    net, y = network(ending), TARGETS[targets]
    model = jg.from_torch(net)
    values, norms = backward_each(net, loss, X, y)
    scores = jg.grad_norms(model, X, y, loss=loss)
    assert_close(scores.loss, np.nan_to_num(values))  # PyTorch's mean of nothing is NaN.
    assert_close(scores.norm, np.nan_to_num(norms))

    options = {"epochs": 1, "batch_size": 6, "shuffle": False, "validation": (X, y)}
    history = jg.fit(model, X, y, loss=loss, optimizer=optax.sgd(0.05), **options)
    optimizer, steps = torch.optim.SGD(net.parameters(), 0.05), []
    for rows in (slice(6), slice(6, 12)):
        optimizer.zero_grad()
        steps.append(loss(net(torch.tensor(X[rows])), torch.tensor(y[rows])).mean())
        steps[-1].backward()
        optimizer.step()
    outputs = net(torch.tensor(X)).detach()
    assert_close(jg.predict(model, X), outputs)
    is_summed = getattr(loss, "reduction", None) == "sum"  # The history is then per row.
    assert_close(history.train_loss, [sum(steps).item() / (12 if is_summed else 2)])
    whole = loss(outputs, torch.tensor(y)).mean().item()
    assert_close(history.val_loss, [whole / (12 if is_summed else 1)])


def test_bce_at_0_and_1_is_clamped_as_in_pytorch():
    net, y = network(nn.Sigmoid()), TARGETS["shares"]
    x = 300 * np.sign(X)
    assert_close(
        jg.losses(jg.from_torch(net), x, y, loss=nn.BCELoss()),
        backward_each(net, nn.BCELoss(), x, y)[0],
    )


@pytest.mark.parametrize(
    ("loss", "ending", "outputs"),
    [
        pytest.param(nn.CrossEntropyLoss(), None, 4, marks=pytest.mark.slow),
        (nn.CrossEntropyLoss(WEIGHT, label_smoothing=0.2), None, 4),
        pytest.param(F.nll_loss, nn.LogSoftmax(1), 4, marks=pytest.mark.slow),
        pytest.param(nn.BCELoss(), nn.Sigmoid(), 1, marks=pytest.mark.slow),
        pytest.param(
            nn.BCEWithLogitsLoss(pos_weight=torch.tensor([3.0])), None, 1, marks=pytest.mark.slow
        ),
    ],
)
def test_expected_norms_and_selection_know_the_classification_losses(loss, ending, outputs):
    net = network(ending, outputs)
    logits = net[0](torch.tensor(X)).detach()
    p = (logits if outputs > 1 else torch.cat([0 * logits, logits], 1)).softmax(1).numpy()
    labels = [np.full(12, c) if outputs > 1 else np.full((12, 1), c, "f") for c in range(len(p.T))]
    norms = np.stack([backward_each(net, loss, X, y)[1] for y in labels], axis=1)
    model = jg.from_torch(net)
    assert_close(jg.expected_grad_norms(model, X, loss=loss), (p * norms).sum(axis=1))
    first = norms[np.arange(12), p.argmax(axis=1)].argmax()
    assert jg.select(model, X, 2, method="badge", loss=loss)[0] == first


def test_new_class_weights_are_seen_and_compile_nothing():
    model, loss = mlp(3, 4), nn.CrossEntropyLoss(WEIGHT.clone(), reduction="sum")
    before = jg.losses(model, X, LABELS, loss=loss)
    loss.weight *= 2
    with compiles() as seen:
        assert_close(jg.losses(model, X, LABELS, loss=loss), 2 * before)
    assert not seen


@pytest.mark.parametrize(
    ("loss", "error", "message"),
    [
        (nn.CrossEntropyLoss, TypeError, "Pass an instance"),
        (nn.GaussianNLLLoss(), TypeError, "GaussianNLLLoss cannot be called as loss.*'var'"),
        (torch.ones(()), TypeError, "loss is a Tensor"),
        (nn.CrossEntropyLoss(WEIGHT[:3]), ValueError, "but there are 4 classes"),
        (nn.CrossEntropyLoss(ignore_index=-1), ValueError, "-100 at row 1"),
    ],
)
def test_other_losses_are_refused_by_name(loss, error, message):
    with pytest.raises(error, match=message):
        jg.losses(mlp(3, 4), X, TARGETS["ignored"], loss=loss)


def test_a_softmax_before_cross_entropy_warns():
    net, loss = network(nn.Softmax(1)), nn.CrossEntropyLoss()
    with pytest.warns(UserWarning, match="ends in a softmax"):
        values = jg.losses(jg.from_torch(net), X, LABELS, loss=loss)
    assert_close(values, backward_each(net, loss, X, LABELS)[0])


@pytest.mark.slow
def test_a_validation_loss_that_overflows_its_sum_keeps_the_class_weights():
    model, x = nnx.Linear(3, 3, rngs=nnx.Rngs(0)), table(600)[0]
    y, huge = np.arange(600) % 4, np.float32(3e36) * x
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5]).double(), ignore_index=3)
    history = jg.fit(model, x, y, loss=loss, validation=(huge, y), epochs=1, learning_rate=0)
    logits = torch.tensor(jg.predict(model, huge)).double()
    expected = loss(logits, torch.tensor(y)).item()
    assert 450 * expected > float(np.finfo(np.float32).max)
    np.testing.assert_allclose(history.val_loss, [expected], rtol=1e-5)
