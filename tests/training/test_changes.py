"""What `on_epoch` changes takes effect from the next epoch, or is said at that epoch."""

import os
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._engine.watch import Watch, reach_of
from jaxgrad._training import changes
from tests.helpers import assert_close, assert_same_model, compiles, mlp, slow_except, table
from tests.training.counter import Counter, downhill

X, Y = table(16)
EYE, ZEROS = np.eye(2, dtype=np.float32), np.zeros(2)
# Each epoch adds the slope to both weights of a `Counter`.
COUNTING = {"loss": downhill, "optimizer": optax.sgd(2.0), "batch_size": 2, "epochs": 5}
config = types.ModuleType("config")
GAIN = 1.0


def after(epoch, change):
    return lambda e: change() if e.epoch == epoch else None


class Gained(Counter):
    def __init__(self):
        super().__init__(2)
        self.gain, self.buffer = 1.0, nnx.Variable(jnp.ones(()))

    def __call__(self, x):
        return self.gain * self.buffer[...] * GAIN * super().__call__(x)


def tenfold(what, model, monkeypatch):
    """Options, and a change after which every step is ten times as long."""
    box, array, rate, config.w = [1.0], np.ones(1, np.float32), np.array(1.0), 1.0
    put = lambda: box.__setitem__(0, 10.0)
    adam = {"optimizer": None}  # With a constant gradient, its step is as long as the rate.
    return {
        "schedule": (adam | {"learning_rate": lambda step: box[0]}, put),
        "plain schedule": (adam | {"learning_rate": lambda s: box[0] if s >= 0 else 0}, put),
        "rate's array": (adam | {"learning_rate": rate}, lambda: rate.fill(10)),
        "optimizer": ({"optimizer": optax.sgd(lambda step: 2 * box[0])}, put),
        "loss": ({"loss": lambda p, t: -box[0] * p}, put),
        "loss's array": ({"loss": lambda p, t: -array * p}, lambda: array.fill(10)),
        "config": ({"loss": lambda p, t: -config.w * p}, lambda: setattr(config, "w", 10.0)),
        "attribute": ({}, lambda: setattr(model, "gain", 10.0)),
        "buffer": ({}, lambda: model.buffer.set_value(10 * jnp.ones(()))),
        "global": ({}, lambda: monkeypatch.setitem(globals(), "GAIN", 10.0)),
    }[what]


SOURCES = ["schedule", "plain schedule", "optimizer", "loss", "loss's array", "config"]
SOURCES += ["rate's array", "attribute", "buffer", "global"]


@pytest.mark.parametrize("what", slow_except(["schedule", "loss", "attribute", "buffer"], SOURCES))
def test_a_change_takes_effect_from_the_next_epoch(what, monkeypatch):
    options, change = tenfold(what, model := Gained(), monkeypatch)
    jg.fit(model, EYE, ZEROS, on_epoch=after(1, change), **COUNTING | options)
    assert_close(model.w[...], [2 + 3 * 10] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("stack", [False, True])
@pytest.mark.parametrize("what", ["schedule", "loss's array", "attribute"])
def test_so_it_does_for_each_of_many(what, stack, monkeypatch):
    models, each = [Gained() for _ in range(3)], []
    for model, epochs in zip(models, (5, 4, 1), strict=True):
        options, change = tenfold(what, model, monkeypatch)
        each.append(options | {"on_epoch": after(1, change), "epochs": epochs})
    jg.fit_many(models, EYE, ZEROS, each=each, stack=stack, **COUNTING)
    assert_close([model.w[0] for model in models], [32, 22, 1])


def test_new_rates_weights_and_arrays_compile_nothing():
    def work(on_epoch):
        options = {"optimizer": None, "learning_rate": lambda s: rate[0], "sample_weight": weights}
        options |= {"loss": lambda p, t: -array * p, "on_epoch": on_epoch}
        jg.fit(model := Counter(2), EYE, ZEROS, **COUNTING | options)
        return model.w[...]

    def change():
        rate[0], array[0], weights[1] = 0.5, 0.5, 1

    rate, array, weights = [1.0], np.ones(1, np.float32), np.array([1.0, 0])
    assert_close(work(None), [5, 0])
    with compiles() as seen:
        moved = work(after(1, change))
    assert not seen
    # Adam in float64, on the gradients of those five steps.
    mean = square = expected = np.zeros(2)
    for step, (lr, slope) in enumerate([(1, [1, 0])] * 2 + [(0.5, [0.25, 0.25])] * 3, 1):
        mean, square = 0.9 * mean + 0.1 * np.array(slope), 0.999 * square + 0.001 * np.square(slope)
        expected = expected + lr * mean / (1 - 0.9**step) / (
            np.sqrt(square / (1 - 0.999**step)) + 1e-8
        )
    assert_close(moved, expected)


@pytest.mark.slow
def test_a_metric_follows_too():
    box = [1.0]
    options = {"validation": (EYE, ZEROS), "metrics": {"mine": lambda p, t: box[0] * p}}
    on_epoch = after(1, lambda: box.__setitem__(0, 10.0))
    history = jg.fit(Counter(2), EYE, ZEROS, on_epoch=on_epoch, **COUNTING, **options)
    assert_close(history.metrics["mine"], [1, 2, 30, 40, 50])


@pytest.fixture
def plans(monkeypatch):
    """Gains each plan that is made again."""
    seen, planned_again = [], changes._planned_again
    monkeypatch.setattr(changes, "_planned_again", lambda p: seen.append(p) or planned_again(p))
    return seen


def test_a_callback_that_changes_nothing_costs_no_trace(plans):
    jg.fit(mlp(), X, Y, epochs=20, on_epoch=[].append)
    assert not plans
    jg.fit(Gained(), EYE, ZEROS, on_epoch=[].append, **COUNTING | {"epochs": 20})
    assert len(plans) <= 2  # One is at the end, for what no watch can see.


@pytest.mark.slow
def test_a_log_beside_the_loss_changes_no_result():
    class Trainer:
        def __init__(self):
            self.model, self.log = mlp(dropout=0.2), []

        def loss(self, p, t):
            return (p - t) ** 2

        def fit(self, on_epoch):
            jg.fit(self.model, X, Y, epochs=4, batch_size=8, loss=self.loss, on_epoch=on_epoch)
            return self.model

    trainer = Trainer()
    assert_same_model(trainer.fit(trainer.log.append), Trainer().fit(None))


@pytest.mark.slow
@pytest.mark.parametrize("reader", ["loss", "learning_rate"])
def test_a_change_that_cannot_be_seen_is_said_at_the_end(reader, tmp_path):
    (file := tmp_path / "gain").write_text("1")

    def gain():
        with open(name) as opened:
            return float(opened.read())

    name = str(file)
    function = {"loss": lambda p, t: -gain() * p, "learning_rate": lambda step: gain()}[reader]
    options = COUNTING | {"optimizer": None, reader: function}
    with pytest.warns(UserWarning, match=f"The {reader} was changed during the run"):
        jg.fit(Counter(2), EYE, ZEROS, on_epoch=lambda e: file.write_text("2"), **options)


@pytest.mark.slow
def test_a_dataset_that_grows_is_said():
    items = list(zip(EYE, ZEROS, strict=True))
    with pytest.warns(UserWarning, match="length of a Dataset changed before epoch 2"):
        jg.fit(Counter(2), items, on_epoch=after(1, lambda: items.append(items[0])), **COUNTING)


def test_the_model_keeps_its_starting_weights_until_the_run_ends():
    model, moved = Counter(2), []
    on_epoch = lambda e: moved.append(float(e.model.w[0] - model.w[0]))
    jg.fit(model, EYE, ZEROS, on_epoch=on_epoch, **COUNTING)
    assert moved == [1, 2, 3, 4, 5]


@pytest.mark.slow
@pytest.mark.parametrize("stack", [False, True])
def test_a_best_epoch_from_before_a_change_is_said_if_it_now_scores_otherwise(stack):
    def train(change):
        model, rate = Gained(), [2.0]
        options = COUNTING | {"optimizer": optax.sgd(lambda step: rate[0]), "patience": 2}
        options |= {"validation": (EYE, ZEROS), "on_epoch": after(1, lambda: change(model, rate))}
        jg.fit_many([model], EYE, ZEROS, stack=stack, **options)
        assert model.w[0] == 2

    with pytest.warns(UserWarning, match=r"epoch 1, whose validation loss was -2\. .* it is -0\.2"):
        train(lambda model, rate: setattr(model, "gain", 0.1))
    train(lambda model, rate: rate.__setitem__(0, -2.0))


def test_an_edit_of_trained_weights_is_said_at_that_epoch():
    model, epochs = Gained(), []

    def on_epoch(e):
        epochs.append(e.epoch)
        if e.epoch == 1:
            nnx.update(model, nnx.state(e.model))  # This is no edit.
        if e.epoch == 3:
            model.w[...] *= 0.5

    with pytest.raises(UserWarning, match="edited the model's 'w' before epoch 4"):
        jg.fit(model, EYE, ZEROS, on_epoch=on_epoch, **COUNTING)
    assert epochs == [0, 1, 2, 3] and model.w[...].tolist() == [4, 4]


@pytest.mark.slow
def test_other_rows_are_said_and_the_run_goes_on():
    model, subset = Counter(2), [0]
    on_epoch = after(1, lambda: subset.append(1))
    with pytest.warns(UserWarning, match="before epoch 2 does not take effect.*its subset"):
        jg.fit(model, EYE, ZEROS, subset=subset, on_epoch=on_epoch, **COUNTING)
    assert model.w[...].tolist() == [10, 0]


@pytest.mark.slow
def test_a_stack_follows_a_shared_change_and_declines_one_that_would_split_it(monkeypatch):
    options, change = tenfold("loss", None, monkeypatch)
    models = [Gained(), Gained()]
    jg.fit_many(models, EYE, ZEROS, stack=True, on_epoch=after(1, change), **COUNTING | options)
    assert [model.w[0] for model in models] == [32, 32]

    models = [Gained(), Gained()]
    on_epoch = after(1, lambda: setattr(models[0], "gain", 10.0))
    with pytest.warns(UserWarning, match="before epoch 2 does not take effect.*stack=False"):
        jg.fit_many(models, EYE, ZEROS, stack=True, on_epoch=on_epoch, **COUNTING)
    assert [model.w[0] for model in models] == [5, 5]


@pytest.mark.slow
@pytest.mark.parametrize("what", ["schedule", "loss"])
def test_networks_at_their_own_pace_must_not_share_what_changes(what, monkeypatch):
    monkeypatch.setattr("jaxgrad._engine.placement.Placement.concurrent_runs", 1)
    options, change = tenfold(what, None, monkeypatch)
    with pytest.warns(UserWarning, match="depend on timing"):
        jg.fit_many(
            [Gained(), Gained()], EYE, ZEROS, on_epoch=after(1, change), **COUNTING | options
        )


@pytest.mark.slow
@pytest.mark.parametrize("stack", [False, True])
def test_a_tree_follows_its_schedule(stack):
    def grown(**options):
        make = lambda rngs: jg.MLP(3, 1, depth=1, width=4, batch_norm=False, rngs=rngs)
        return jg.fit_tree(make, X, Y, max_depth=0, epochs=4, stack=stack, **options)

    rate = [0.1]
    live = grown(learning_rate=lambda s: rate[0], on_epoch=after(1, lambda: rate.insert(0, 0.0)))
    planned = grown(learning_rate=lambda s: 0.1 * (s < 2))
    assert_close(jg.predict(live, X), jg.predict(planned, X))


@pytest.mark.slow
@pytest.mark.parametrize("library", ["flax", "torch"])
def test_a_tree_follows_its_nodes_and_needs_them_to_end_alike(library):
    def make(rngs):
        nodes.append(torch_net()[1] if library == "torch" else Gained())
        return nodes[-1]

    def grown(gain):
        nodes.clear()

        def on_epoch(e):
            nodes[e.index].gain = gain(e.index)
            losses.append(e.history.train_loss[-1])

        x = X if library == "torch" else X[:, :2]
        return jg.fit_tree(make, x, Y, max_depth=1, min_points=2, epochs=2, on_epoch=on_epoch)

    nodes, losses = [], []
    grown(lambda index: 0.0)
    assert_close(losses[1], 1.0)  # The root then predicts 0 for standardized targets.
    with pytest.raises(ValueError, match="on_epoch must leave all nodes alike"):
        grown(lambda index: float(index > 0))


# Checkpoints.


def halving(path, start=1.0, stop=None):
    rate = [start]

    def on_epoch(e):
        rate[0] /= 2
        return e.epoch == stop

    options = COUNTING | {"optimizer": None, "learning_rate": lambda step: rate[0]}
    model = Counter(2)
    jg.fit(model, EYE, ZEROS, checkpoint=path, on_epoch=on_epoch, **options)
    return model.w[0]


def test_a_run_resumes_with_the_changes_so_far_or_says_that_it_lacks_them(tmp_path):
    for name in "abc":
        assert_close(halving(tmp_path / name, stop=1), 1.5)
    assert_close(halving(tmp_path / "a", start=0.25), 1 + 0.5 + 0.25 + 0.125 + 0.0625)
    with pytest.warns(UserWarning, match="on_epoch had changed the run"):
        assert_close(halving(tmp_path / "b", start=1.0), 1.5 + 1 + 0.5 + 0.25)
    with pytest.raises(ValueError, match="another learning_rate"):
        halving(tmp_path / "c", start=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("stack", [False, True])
@pytest.mark.parametrize("what", ["attribute", "buffer"])
def test_a_folder_resumes_after_ctrl_c(what, stack, tmp_path, monkeypatch):
    def on_epoch(e):
        if e.epoch == 1:
            change()
        if e.epoch == 2:
            raise KeyboardInterrupt

    options, change = tenfold(what, model := Gained(), monkeypatch)
    options = COUNTING | options | {"checkpoint": tmp_path, "stack": stack, "on_epoch": on_epoch}
    with pytest.raises(KeyboardInterrupt):
        jg.fit_many([model], EYE, ZEROS, **options)
    jg.fit_many([model], EYE, ZEROS, **options)
    assert_close(model.w[...], [32, 32])


# PyTorch, against its own loop.


def torch_net():
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = torch.nn.Linear(3, 4), torch.nn.Linear(4, 1)
            self.gain, self.drop = 1.0, torch.nn.Dropout(0.0)
            self.register_buffer("mask", torch.ones(4))
            self.body.bias.requires_grad_(False)

        def forward(self, x):
            return GAIN * self.gain * self.head(self.drop(self.mask * self.body(x).tanh()))

    with torch.random.fork_rng():
        torch.manual_seed(0)
        return torch, Net(), torch.nn.HuberLoss(delta=0.5)


IN_TORCH = {
    "attribute": lambda net, loss, patch: setattr(net, "gain", 3.0),
    "global": lambda net, loss, patch: patch.setitem(globals(), "GAIN", 3.0),
    "buffer": lambda net, loss, patch: net.mask[:2].zero_(),
    "frozen weight": lambda net, loss, patch: net.body.bias.data.fill_(0.5),
    "unfreeze": lambda net, loss, patch: net.body.bias.requires_grad_(True),
    "freeze": lambda net, loss, patch: net.head.requires_grad_(False),
    "dropout": lambda net, loss, patch: setattr(net.drop, "p", 1.0),
    "criterion": lambda net, loss, patch: setattr(loss, "delta", 0.1),
}


@pytest.mark.slow
@pytest.mark.parametrize("what", IN_TORCH)
def test_a_module_trains_as_in_pytorch(what, monkeypatch):
    torch, theirs, criterion = torch_net()
    x, y = torch.tensor(X), torch.tensor(Y)[:, None]
    optimizer, expected = torch.optim.SGD(theirs.parameters(), 0.1, momentum=0.9), []
    for epoch in range(5):
        optimizer.zero_grad()
        criterion(theirs.train()(x), y).backward()
        optimizer.step()
        expected.append(criterion(theirs.eval()(x), y).item())
        if epoch == 1:
            IN_TORCH[what](theirs, criterion, monkeypatch)
    monkeypatch.undo()

    _, ours, criterion = torch_net()
    on_epoch = after(1, lambda: IN_TORCH[what](ours, criterion, monkeypatch))
    options = {"loss": criterion, "optimizer": optax.sgd(0.1, 0.9), "validation": (x, y)}
    history = jg.fit(ours, x, y, epochs=5, on_epoch=on_epoch, **options)
    assert_close(history.val_loss, expected)
    for name, tensor in theirs.state_dict().items():
        assert_close(ours.state_dict()[name], tensor)


@pytest.mark.slow
def test_adam_starts_afresh_when_a_layer_joins_and_a_checkpoint_needs_that_layer(tmp_path):
    _, ours, _ = torch_net()
    _, theirs, _ = torch_net()
    options = {"epochs": 4, "learning_rate": 0.1, "checkpoint": tmp_path / "run"}
    thaw = lambda net: net.requires_grad_(True)
    with pytest.warns(UserWarning, match="join the run in epoch 2"):
        jg.fit(jg.standardized(ours, X), X, Y, on_epoch=after(1, lambda: thaw(ours)), **options)
    for _ in range(2):
        jg.fit(jg.standardized(theirs, X), X, Y, epochs=2, learning_rate=0.1)
        thaw(theirs)
    for name, tensor in theirs.state_dict().items():
        assert_close(ours.state_dict()[name], tensor)

    fresh = torch_net()[1]
    with pytest.raises(ValueError, match="other arrays to train"):
        jg.fit(jg.standardized(fresh, X), X, Y, **options)
    jg.fit(jg.standardized(thaw(fresh), X), X, Y, **options)
    assert_close(fresh.body.bias.detach(), ours.body.bias.detach())


@pytest.mark.slow
def test_a_wrapped_module_is_read_again_only_after_it_was_touched(plans):
    _, net, _ = torch_net()
    jg.fit(jg.standardized(net, X), X, Y, epochs=9, on_epoch=after(1, net.eval))
    assert 1 <= len(plans) <= 3


@pytest.mark.slow
def test_a_module_that_can_no_longer_be_read_goes_on_as_it_was():
    nets = [torch_net()[1] for _ in range(2)]
    on_epoch = after(1, lambda: nets[0].head.register_forward_hook(lambda *_: None))
    with pytest.warns(UserWarning, match="before epoch 2 does not take effect.*hooks"):
        jg.fit(nets[0], X, Y, epochs=4, on_epoch=on_epoch)
    jg.fit(nets[1], X, Y, epochs=4)
    np.testing.assert_array_equal(*(net.head.weight.detach() for net in nets))


# A loss or a metric that reads the weights.


def l2(model):
    return sum(jnp.sum(w**2) for w in jax.tree.leaves(nnx.state(model, nnx.Param)))


class Scalar(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.ones(()))

    def __call__(self, x):
        return self.w * x[:, 0]


READERS = {
    "state": lambda m: lambda p, t: (p - t) ** 2 + l2(m),
    "variable": lambda m: lambda p, t: (p - t) ** 2 + jnp.abs(m.w[...]).sum(),
    "array": lambda m: lambda p, t, w=m.w[...]: (p - t) ** 2 + jnp.sum(w * w),
    "jit": lambda m: jax.jit(lambda p, t: (p - t) ** 2 + l2(m)),
    "earlier state": lambda m: lambda p, t, s=nnx.state(m): p + jnp.sum(s["w"][...]),  # noqa: B008
    "call": lambda m: lambda p, t: (p - m(jnp.ones((1, 3)))) ** 2,
}


@pytest.mark.parametrize("make", [lambda: Counter(3), Scalar])
@pytest.mark.parametrize("reader", READERS)
def test_a_loss_that_reads_the_weights_is_told(reader, make):
    model = make()
    with pytest.raises(UserWarning, match="The loss reads the model's own 'w'"):
        jg.fit(model, X, Y, epochs=1, loss=READERS[reader](model))


@pytest.mark.slow
@pytest.mark.parametrize("on_epoch", [None, [].append])
def test_so_is_one_that_reads_them_through_numpy_once_they_have_moved(on_epoch):
    model = Counter(3)
    loss = lambda p, t: p + np.square(np.array(model.w[...])).sum()
    with pytest.warns(UserWarning, match="seems to read the model's own weights"):
        jg.fit(model, X, Y, epochs=1, loss=loss, on_epoch=on_epoch)


def test_so_are_a_score_and_a_metric():
    model = Counter(3)
    loss = READERS["state"](model)
    with pytest.raises(UserWarning, match="The loss reads"):
        jg.grad_norms(model, X, Y, loss=loss)
    with pytest.raises(UserWarning, match=r"metrics\['size'\] reads the model's own 'w'"):
        jg.fit(model, X, Y, epochs=1, validation=(X, Y), metrics={"size": loss})


@pytest.mark.slow
def test_a_teacher_a_layer_outside_wrt_and_plain_losses_are_right_as_they_are():
    model = mlp(batch_norm=False)
    teacher = nnx.clone(model)
    with_penalty = lambda p, t: (p - t) ** 2 + l2(model.head)
    expected = jg.losses(model, X, Y) + l2(model.head)
    assert_close(jg.losses(model, X, Y, loss=with_penalty), expected)
    jg.fit(model, X, Y, epochs=1, loss=lambda p, t: (p - t) ** 2 + l2(teacher))
    jg.fit(model, X, Y, epochs=1, loss=with_penalty, wrt=lambda path, _: path[0] != "head")


@pytest.mark.parametrize("reader", ["item", "numpy", "state_dict", "wrapped"])
def test_a_loss_that_reads_a_modules_weights_is_told(reader):
    _, net, _ = torch_net()
    state = net.state_dict()
    penalty = {
        "numpy": lambda: jnp.square(net.head.weight.data.numpy()).sum(),
        "state_dict": lambda: float(state["head.weight"].abs().sum()),
    }.get(reader, lambda: (net.head.weight**2).sum().item())
    model = jg.standardized(net, X) if reader == "wrapped" else net
    with pytest.raises(UserWarning, match=r"The loss reads the model's own 'head\.weight',"):
        jg.fit(model, X, Y, epochs=1, loss=lambda p, t: (p - t) ** 2 + penalty())


@pytest.mark.slow
def test_a_modules_shapes_and_frozen_weights_may_be_read():
    _, net, _ = torch_net()
    penalty = lambda: net.head.weight.shape[1] + net.body.bias.sum().item()
    losses = jg.grad_norms(net, X, Y, loss=lambda p, t: (p - t) ** 2 + penalty()).loss
    assert_close(losses, jg.losses(net, X, Y) + penalty())


# The watch.


def test_a_watch_stays_out_of_installed_code_unless_it_is_given_that_code():
    frame = pytest.importorskip("pandas").DataFrame(X)
    reach = reach_of(lambda: frame)
    assert reach.is_whole and len(reach.holders) < 500
    assert "ApproxScalar" in {name for _, name in reach_of(pytest.approx).names}


def test_a_watch_sees_each_way_to_change_what_code_reads(monkeypatch):
    class Holder:
        __slots__ = ("slot",)
        shared = 1

    holder, first, second, cell = Holder(), [1], [], 0
    nested, array = {"a": [types.SimpleNamespace(b=1)]}, np.zeros(3)
    config.w = 0

    def code():
        named = getattr(config, "w")  # noqa: B009
        return holder, first, second, cell, nested, array, named, GAIN, os.environ.get("GAIN")

    def rebind():
        nonlocal cell
        cell = 1

    for change in [
        lambda: setattr(holder, "slot", 2),
        lambda: setattr(Holder, "shared", 2),
        lambda: second.append(first.pop()),
        lambda: setattr(nested["a"][0], "b", 2),
        lambda: array.put(1, 1),
        lambda: setattr(config, "w", 1),
        lambda: monkeypatch.setitem(globals(), "GAIN", 2.0),
        lambda: monkeypatch.setenv("GAIN", "2"),
        rebind,
    ]:
        watch = Watch(code)
        assert not watch.has_changed()
        change()
        assert watch.has_changed()
    assert Watch(list(range(10**5))).has_changed()  # Too much to look at.
