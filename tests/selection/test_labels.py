"""The methods that read a model's output as labels: one or several, of two classes or more."""

import itertools

import jax
import numpy as np
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._engine.programs import PROGRAMS
from tests.helpers import assert_close, flat, mlp, slow_except, table

X = 2 * table(24)[0]
OUTPUTS = [
    ("cross_entropy", (4,)),
    ("cross_entropy", (2, 3)),
    ("binary_cross_entropy", (1,)),
    ("binary_cross_entropy", (3,)),
]


def probabilities(logits, loss):
    """With shape (rows, labels, classes)."""
    logits = logits.astype(np.float64)
    if loss == "binary_cross_entropy":
        logits = np.stack([0 * logits, logits], axis=-1)
    odds = np.exp(logits).reshape(len(logits), -1, logits.shape[-1])
    return odds / odds.sum(axis=-1, keepdims=True)


def root_mean_square(model, loss, p):
    """Over every combination of a row's labels."""
    total = 0
    for labels in itertools.product(range(p.shape[2]), repeat=p.shape[1]):
        share = p[:, range(p.shape[1]), labels].prod(axis=1)
        total += share * jg.grad_norms(model, X, np.tile(labels, (len(p), 1)), loss=loss).norm ** 2
    return np.sqrt(total)


@pytest.mark.parametrize(("loss", "outputs"), slow_except(OUTPUTS[:1], OUTPUTS))
def test_margin_and_entropy_equal_their_definitions(loss, outputs):
    model = mlp(3, outputs)
    p = np.sort(probabilities(jg.predict(model, X), loss))
    keys = {"margin": (p[..., -1] - p[..., -2]).min(axis=1), "entropy": (p * np.log(p)).sum((1, 2))}
    for method, key in keys.items():
        order = np.argsort(key)
        picks = jg.select(model, X, 20, labeled=order[:2], method=method, loss=loss)
        assert picks.tolist() == order[2:22].tolist()


@pytest.mark.slow
def test_rows_whose_class_is_all_but_certain_are_still_ordered():
    logits = np.float32([[0, 60, 0], [40, 0, -1e30], [0, 0, 500], [0, 30, 0], [200, 0, 0]])
    model = nnx.Linear(3, 3, kernel_init=lambda *_: np.eye(3, dtype="f"), rngs=nnx.Rngs(0))
    for method in ("margin", "entropy"):
        picks = jg.select(model, logits, 5, method=method, loss="cross_entropy")
        assert picks.tolist() == [3, 1, 0, 4, 2]

    sizes = np.float32([300, 200, *np.linspace(18, 15, 40)])
    logits = sizes[:, None] * np.float32([1, -2, 3])
    for method in ("margin", "entropy"):
        picks = jg.select(model, logits, 42, method=method, loss="binary_cross_entropy")
        assert picks.tolist() == np.argsort(sizes).tolist()


@pytest.mark.slow
def test_logits_are_refused_under_a_loss_of_probabilities():
    loss, model = pytest.importorskip("torch").nn.BCELoss(), mlp(3, 1)
    for method in ("margin", "entropy", "bait", "badge", "egl"):
        with pytest.raises(ValueError, match=r"takes probabilities.*BCEWithLogitsLoss"):
            jg.select(model, X, 2, method=method, loss=loss)


@pytest.mark.parametrize(("loss", "outputs"), slow_except([OUTPUTS[3]], [OUTPUTS[1], OUTPUTS[3]]))
def test_several_labels_in_badge_and_egl(loss, outputs):
    model = mlp(3, outputs)
    p = probabilities(jg.predict(model, X), loss)
    expected = root_mean_square(model, loss, p)
    assert_close(jg.expected_grad_norms(model, X, loss=loss), expected)
    assert jg.select(model, X, 1, method="egl", loss=loss) == expected.argmax()

    vectors = flat(jg.grads(model, X, p.argmax(axis=-1), loss=loss, wrt="head"))
    first = np.square(vectors).sum(axis=1).argmax()
    cumulative = np.square(vectors - vectors[first]).sum(axis=1).cumsum()
    second = np.searchsorted(cumulative / cumulative[-1], 1 - np.random.default_rng(0).random())
    assert jg.select(model, X, 2, method="badge", loss=loss).tolist() == [first, second]


@pytest.mark.slow
def test_several_labels_under_pytorchs_losses():
    torch = pytest.importorskip("torch")
    nn, weight = torch.nn, torch.tensor([1.0, 3.0, 0.5])
    model, tagger = mlp(3, 3), mlp(3, (3, 2))
    each_label = probabilities(jg.predict(model, X), "binary_cross_entropy")
    each_place = probabilities(jg.predict(tagger, X).mT, "cross_entropy")
    for network, p, loss in (
        (model, each_label, nn.BCEWithLogitsLoss(pos_weight=weight)),
        (tagger, each_place, nn.CrossEntropyLoss()),
        (tagger, each_place, nn.CrossEntropyLoss(weight, reduction="sum", label_smoothing=0.1)),
    ):
        assert_close(
            jg.expected_grad_norms(network, X, loss=loss), root_mean_square(network, loss, p)
        )
    with pytest.raises(ValueError, match=r'several labels.*reduction="sum"'):
        jg.expected_grad_norms(tagger, X, loss=nn.CrossEntropyLoss(weight))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["bait", "margin"])
def test_probabilities_and_their_logs_give_the_picks_of_logits(method):
    nn, model = pytest.importorskip("torch").nn, mlp(3, 3)
    for name, ending, loss in (
        ("binary_cross_entropy", jax.nn.sigmoid, nn.BCELoss()),
        ("cross_entropy", jax.nn.log_softmax, nn.NLLLoss()),
    ):
        options = {"k": 8, "method": method, "sketch": 48}
        picks = jg.select(nnx.Sequential(model, ending), X, loss=loss, **options)
        np.testing.assert_array_equal(picks, jg.select(model, X, loss=name, **options))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["badge", "margin", "bait"])
@pytest.mark.usefixtures("own_programs")
def test_no_program_holds_a_matrix_of_classes_by_classes(method):
    options = {"method": method, "loss": "cross_entropy", "chunk_size": 8}
    jg.select(mlp(3, 1000), X, 2, sketch=16 if method == "bait" else None, **options)
    programs = [getattr(slot.value, "run", slot.value) for slot in PROGRAMS._slots.values()]
    assert programs and not any("1000,1000" in each.compiled.as_text() for each in programs)


class Tagger(nnx.Module):
    """Rows of 5 tokens. `ending` takes logits of shape (n, tokens, classes)."""

    def __init__(self, classes, ending=lambda logits: logits):
        self.head, self.ending = nnx.Linear(3, classes, rngs=nnx.Rngs(0)), ending

    def __call__(self, x):
        return self.ending(self.head(x))


TOKENS = 2 * table(24, 15)[0].reshape(24, 5, 3)


def by_entropy(logits):
    p = probabilities(np.asarray(logits), "cross_entropy")
    return np.argsort((p * np.log(p)).sum((1, 2))).tolist()


@pytest.mark.parametrize("name", slow_except(["last"], ["last", "logs", "first", "conv"]))
def test_the_classes_of_a_tagger_are_found_under_either_loss(name):
    torch = pytest.importorskip("torch")
    from tests.pytorch.zoo import Net

    nn = torch.nn
    torch.manual_seed(0)
    # As many classes as tokens and features, so that no length gives the axis away.
    forward, axis = {
        "last": (lambda m, x: m.b(m.a(x).tanh()), 2),
        "logs": (lambda m, x: m.b(m.a(x).flatten(0, 1)).view(-1, 5, 5).log_softmax(2), 2),
        "first": (lambda m, x: m.b(m.a(x)).transpose(1, 2), 1),
        "conv": (lambda m, x: m.c(x), 1),
    }[name]
    net = Net(forward, a=nn.Linear(5, 4), b=nn.Linear(4, 5), c=nn.Conv1d(5, 5, 3, padding=1))
    x = TOKENS @ np.eye(3, 5, dtype="f")
    logits = net(torch.tensor(x)).detach().movedim(axis, -1)
    for loss in (nn.NLLLoss() if name == "logs" else nn.CrossEntropyLoss(), "cross_entropy"):
        assert jg.select(net, x, 24, method="entropy", loss=loss).tolist() == by_entropy(logits)


@pytest.mark.slow
def test_a_taggers_scores_are_those_of_its_transposed_logits():
    torch = pytest.importorskip("torch")
    loss = torch.nn.CrossEntropyLoss(torch.tensor([1, 3.0]), reduction="sum", label_smoothing=0.1)
    plain, transposed = Tagger(2), Tagger(2, lambda logits: logits.mT)
    assert_close(*(jg.expected_grad_norms(each, TOKENS, loss=loss) for each in (plain, transposed)))
    with pytest.raises(ValueError, match='classes on the last axis, pass loss="cross_entropy"'):
        jg.losses(plain, TOKENS, np.zeros((24, 5), int), loss=loss)


def test_an_axis_of_classes_that_is_in_doubt_warns():
    loss = pytest.importorskip("torch").nn.CrossEntropyLoss()
    model = Tagger(2, lambda logits: logits[:, 1:])
    with pytest.warns(UserWarning, match='as 4 classes.*2 units.*loss="cross_entropy"'):
        picks = jg.select(model, TOKENS, 24, method="entropy", loss=loss)
    assert picks.tolist() == by_entropy(model(TOKENS).mT)
