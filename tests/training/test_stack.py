"""`fit` is the oracle of a stack. Its own tests compare it with PyTorch."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._engine import placement
from jaxgrad._engine.programs import PROGRAMS
from jaxgrad._training.stack import StackLayout
from tests.helpers import (
    arrays,
    assert_close,
    assert_same_model,
    compiles,
    finish,
    mlp,
    start,
    table,
)

X, Y = table(300)
WEIGHTS = np.random.default_rng(1).random(300)
SGD = optax.sgd(0.02, 0.9)


class Net(nnx.Module):
    """No bias stands before its BatchNorm: Adam would turn that gradient's rounding into steps."""

    def __init__(self, seed, gain=1.0):
        rngs, self.gain = nnx.Rngs(seed), gain
        self.inner, self.norm = (
            nnx.Linear(3, 8, use_bias=False, rngs=rngs),
            nnx.BatchNorm(8, rngs=rngs),
        )
        self.dropout, self.head = nnx.Dropout(0.2, rngs=rngs), nnx.Linear(8, 1, rngs=rngs)

    def __call__(self, x):
        return self.gain * self.head(self.dropout(jnp.tanh(self.norm(self.inner(x)))))


def plain(seed=0):
    return mlp(seed=seed, depth=1, batch_norm=False, activation="tanh")


def assert_as_fit(make, data, each, mesh=None, state=arrays, **common):
    models = [make(seed) for seed in range(len(each))]
    histories = jg.fit_many(models, *data, each=each, stack=True, mesh=mesh, **common)
    for seed, (model, history) in enumerate(zip(models, histories, strict=True)):
        length = {"epochs": None} if "steps" in each[seed] else {}
        expected = jg.fit(alone := make(seed), *data, **common | length | each[seed])
        for path, values in state(alone).items():
            np.testing.assert_allclose(state(model)[path], values, 1e-4, 2e-5, err_msg=path)
        assert_close(history.train_loss, expected.train_loss)
        assert history.seconds.shape == expected.seconds.shape
        assert (history.val_loss is None) == (expected.val_loss is None)
        if expected.val_loss is not None:
            assert_close(history.val_loss, expected.val_loss)
        assert history.metrics.keys() == expected.metrics.keys()
        for name, values in expected.metrics.items():
            assert_close(history.metrics[name], values)
    return histories


@pytest.fixture
def short_blocks(monkeypatch):
    """Calls of 6 steps, so that an epoch may span several, and several may share one."""
    monkeypatch.setattr("jaxgrad._training.stack.most_steps", lambda job: 6)


@pytest.mark.usefixtures("host_or_accelerator", "short_blocks")
@pytest.mark.parametrize("validated", [False, True])
def test_each_network_is_trained_as_by_fit(validated):
    each = [
        {"subset": np.arange(20, 300), "learning_rate": 0.01, "decay": "cosine"},
        {"subset": np.arange(60, 20, -1), "steps": 61, "seed": 3, "sample_weight": WEIGHTS},
        {"subset": np.arange(20, 47), "epochs": 40, "learning_rate": 0.05, "shuffle": False},
    ]
    if validated:
        each[0] |= {"validation": np.arange(90, 300), "metrics": ["mae"]}
        each[2] |= {"validation": [30, 31, 250], "metrics": ["mae"], "patience": 2}
    x = np.where(np.arange(300)[:, None] < 20, np.nan, X)  # No network reads these rows.
    histories = assert_as_fit(Net, (x, Y), each, epochs=3, batch_size=16)
    assert (len(histories[2].seconds) < 40) == validated


def test_validation_of_their_own_and_a_callback_that_stops_one():
    seen = []

    def on_epoch(e):
        seen.append((e.index, e.epoch, jg.losses(e.model, X, Y).mean(), e.history.val_loss[-1]))
        return e.epoch == 1

    each = [
        {"validation": (X, Y), "on_epoch": on_epoch},
        {"validation": (X[:9], Y[:9], WEIGHTS[:9])},
    ]
    histories = assert_as_fit(plain, (X, Y), each, epochs=3)
    assert [len(history.seconds) for history in histories] == [2, 3]
    assert [row[:2] for row in seen] == [(0, 0), (0, 1)] * 2
    assert_close(*np.array(seen)[:, 2:].T)


@pytest.mark.usefixtures("host_or_accelerator")
def test_a_callback_may_edit_the_rows_in_place():
    def work(stack):
        def relabel(e):
            if e.epoch == 1:
                y[:] += 100

        y, options = Y.copy(), {"epochs": 4, "validation": np.arange(50), "on_epoch": relabel}
        (history,) = jg.fit_many([plain()], X, y, stack=stack, **options)
        return np.array([history.train_loss, history.val_loss])

    assert_close(losses := work(True), work(False))
    assert np.all(losses[:, 2] > 100 * losses[:, 1])


class Items:
    def __init__(self):
        self.reads = 0

    def __len__(self):
        return 40

    def __getitem__(self, i):
        self.reads += 1
        return {"a": X[i, :2], "b": X[i, 2:]}, Y[i]


def test_a_dataset_of_dicts_is_read_only_for_steps_that_are_taken():
    make = lambda seed: mlp({"a": 2, "b": 1}, seed=seed, depth=1, batch_norm=False)
    each, options = [{"subset": range(24)}, {}, {"seed": 1}], {"epochs": 2, "batch_size": 8}
    assert_as_fit(make, (Items(),), each, validation=[0, 1], **options)
    jg.fit_many(map(make, range(3)), items := Items(), each=each, stack=True, **options)
    assert items.reads < 2 * 2 * (24 + 40 + 40)


@pytest.mark.slow
def test_windows_with_scales_of_their_own():
    train, later = jg.Windows(50 * Y + 7, length=3, horizon=1).split(0.7)
    make = lambda seed: jg.standardized(plain(seed), train, subset=range(50 * seed + 20))
    assert_as_fit(make, (train,), [{}, {"seed": 1}], epochs=2, validation=later, metrics=["mae"])


@pytest.mark.slow
def test_windows_scaled_one_by_one_have_metrics_in_raw_units():
    train, later = jg.Windows(50 * Y + 7, length=3, horizon=1).split(0.7)
    rows = lambda seed: range(50 * seed + 20)  # So that each has floors of its own.
    make = lambda seed: jg.standardized(plain(seed), train, per_window=True, subset=rows(seed))
    options = {"epochs": 1, "validation": later, "metrics": ["mae"]}
    history, _ = assert_as_fit(make, (train,), [{}, {"seed": 1}], **options)
    jg.fit(model := make(0), train, epochs=1)
    errors = jg.predict(model, later).ravel() - np.ravel(later.batch(np.arange(len(later)))[1])
    assert_close(history.metrics["mae"], [np.abs(errors).mean()])
    assert_close(history.val_loss, [jg.losses(model, later).mean()])


@pytest.mark.slow
def test_a_model_that_takes_one_step_per_call(monkeypatch, own_programs):
    monkeypatch.setattr("jaxgrad._training.stack.most_steps", lambda job: 1)
    make = lambda seed: nnx.Sequential(
        lambda x: x[..., None],
        nnx.Conv(1, 2, 2, rngs=nnx.Rngs(seed)),
        lambda x: x.mean(axis=(1, 2)),
    )
    each = [{"subset": range(100)}, {"seed": 1}]
    assert_as_fit(make, (X, Y), each, epochs=2, batch_size=32, validation=range(70))


@pytest.mark.slow
def test_an_optimizer_a_loss_and_frozen_parts():
    options = {"optimizer": SGD, "loss": lambda p, t: jnp.abs(p - t) ** 3, "frozen_stats": True}
    assert_as_fit(Net, (X, Y), [{}, {"seed": 1}], epochs=2, wrt=["inner", "head"], **options)


@pytest.mark.slow
def test_narrow_weights_keep_their_float32_copies():
    make = lambda seed: nnx.Linear(3, 1, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(seed))
    state = lambda model: {"kernel": np.float32(model.kernel[...])}
    assert_as_fit(make, (X, Y), [{}, {"seed": 1}], state=state, epochs=30, learning_rate=2e-4)


@pytest.mark.slow
def test_torch_modules_with_class_weights_of_their_own():
    torch = pytest.importorskip("torch")
    nn, labels = torch.nn, np.where(np.arange(300) % 7 == 0, -100, np.digitize(Y, [0.3, 1.2]))

    def make(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3))

    each = [{"loss": nn.CrossEntropyLoss(torch.tensor([1.0, 2, w]))} for w in (1, 5)]
    state = lambda net: {name: value.numpy() for name, value in net.state_dict().items()}
    options = {"epochs": 2, "optimizer": SGD, "validation": range(50), "metrics": ["accuracy"]}
    assert_as_fit(make, (X, labels), each, state=state, **options)


@pytest.mark.parametrize("validation", [None, (X, Y)], ids=["free", "validated"])
def test_a_network_that_diverges_harms_no_other(validation):
    def work(rate):
        models = [plain(seed) for seed in range(3)]
        each = [{}, {"learning_rate": rate}, {}]
        try:
            jg.fit_many(models, X, Y, each=each, stack=True, **options)
        except FloatingPointError as error:
            return models, error
        return models, None

    options = {"epochs": 9, "validation": validation}
    late = lambda step: 1e30 if step >= 8 else 1e-3
    (expected, _), (models, error) = work(1e-3), work(late)
    failed, trained = error.__notes__
    assert failed == "Of 3 networks, those at [1] failed." and "[0, 2] are trained" in trained
    assert [each and len(each.train_loss) for each in error.histories] == [9, None, 9]
    assert_same_model(models[0], expected[0])
    assert_same_model(models[2], expected[2])
    with pytest.raises(FloatingPointError, match=re.escape(str(error))):
        jg.fit(alone := plain(1), X, Y, learning_rate=late, **options)
    assert "in epoch 4" in str(error)
    assert_same_model(models[1], alone, atol=1e-6)


@pytest.mark.usefixtures("short_blocks")
@pytest.mark.parametrize("validation", [None, range(9)], ids=["free", "validated"])
def test_a_network_may_diverge_in_the_middle_of_an_epoch_while_others_wait(validation):
    late = lambda step: 1e30 if step >= 21 else 1e-3  # Its epochs have 19 steps, in four calls.
    each = [{"learning_rate": late}, {"subset": range(49)}, {"subset": range(99), "seed": 1}]
    options = {"epochs": 3, "batch_size": 16, "validation": validation}
    models = [Net(seed) for seed in range(3)]
    with pytest.raises(FloatingPointError, match=r"in epoch 1\b"):
        jg.fit_many(models, X, Y, each=each, stack=True, **options)
    each[0] = {"epochs": 1}
    jg.fit_many(
        expected := [Net(seed) for seed in range(3)], X, Y, each=each, stack=True, **options
    )
    for model, unharmed in zip(models, expected, strict=True):
        assert_same_model(model, unharmed)


def test_another_number_of_networks_compiles_once_for_each_doubling(monkeypatch):
    def work(count):
        each = [
            {"subset": range(300 - 9 * i), "learning_rate": 1 / (count + i)} for i in range(count)
        ]
        models = [plain(seed) for seed in range(count)]
        jg.fit_many(models, X, Y, each=each, stack=True, epochs=count, validation=range(count))
        return models[-1], each[-1]

    for name in ("CPU", "ACCELERATOR"):
        limits = dataclasses.replace(getattr(placement, name), stack_networks=4)
        monkeypatch.setattr(placement, name, limits)
    work(3)
    with compiles() as seen:
        work(4)
        model, options = work(9)  # In three stacks of four.
    assert not seen
    jg.fit(alone := plain(8), X, Y, epochs=9, validation=range(9), **options)
    assert_same_model(model, alone, atol=1e-5)


def test_a_mesh_shares_out_the_networks():
    mesh = jax.make_mesh((4,), ("devices",), devices=jax.devices("cpu"))
    each = [{"seed": seed, "subset": range(300 - 40 * seed)} for seed in range(5)]
    assert_as_fit(Net, (X, Y), each, mesh=mesh, epochs=2, batch_size=16, validation=range(30))
    programs = [
        slot.value.compiled
        for key, slot in PROGRAMS._slots.items()
        if isinstance(key[0], StackLayout) and key[0].placement.size == 4
    ]
    assert len(programs) >= 2
    for program in programs:
        assert not re.search("all-(reduce|gather|to-all)|collective", program.as_text())
        assert not any(s.is_fully_replicated for s in jax.tree.leaves(program.output_shardings))


@pytest.mark.parametrize(
    ("models", "each", "message"),
    [
        (
            [mlp, functools.partial(mlp, width=9)],
            {},
            r"architecture: '.*' is float32\[8\] and float32\[9\]",
        ),
        ([mlp, functools.partial(mlp, activation="tanh")], {}, "architecture: MLP.* other layers"),
        ([lambda: Net(0), lambda: Net(0, gain=2.0)], {}, "traced code"),
        ([mlp, mlp], {"batch_size": 7}, "batch_size: 256 and 7"),
        ([mlp, mlp], {"loss": "mae"}, "differ in loss"),
        ([mlp, mlp], {"optimizer": SGD}, "differ in optimizer"),
        ([mlp, mlp], {"wrt": "blocks"}, "only one trains 'head.kernel'"),
        ([mlp, mlp], {"frozen_stats": True}, "differ in frozen_stats"),
        ([lambda: Net(jax.random.key(0, impl="rbg"))] * 2, {}, "kind 'rbg'"),
    ],
)
def test_what_cannot_be_stacked_is_refused_with_the_difference(models, each, message):
    with pytest.raises(ValueError, match=message):
        jg.fit_many([make() for make in models], X, Y, each=[{}, each], stack=True, epochs=1)


@pytest.mark.slow
def test_memory_stays_flat_over_1000_networks():
    pytest.importorskip("resource")
    # Their bookkeeping takes 50 MiB. One block of rows left behind by each stack would add 50.
    assert float(finish(start("thousand_networks"))[0]) < 80
