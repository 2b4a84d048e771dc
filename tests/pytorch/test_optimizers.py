"""torch.optim's optimizers and schedulers in `fit`, against PyTorch's own loop."""

import copy
import functools
import inspect
import random
import types

import jax
import numpy as np
import optax
import pytest

import jaxgrad as jg
from tests.helpers import compiles, mlp, slow_except

torch = pytest.importorskip("torch")
nn, optim, lr = torch.nn, torch.optim, torch.optim.lr_scheduler

from torch.optim.optimizer import register_optimizer_step_pre_hook  # noqa: E402

from jaxgrad._torch import schedulers  # noqa: E402

BATCH, PER_EPOCH = 8, 3
X, Y = (torch.randn(24, n, generator=torch.Generator().manual_seed(n)) for n in (3, 2))
SGD = functools.partial(optim.SGD, lr=0.05, momentum=0.9, dampening=0.2)
every = nn.Module.parameters
slow = pytest.mark.slow


def small():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))


def in_groups(net):
    return [{"params": net[0].parameters()}, {"params": net[2].parameters(), "lr": 0.02}]


def made(optimizer=SGD, scheduler=None, net=small, parameters=in_groups, seed=0):
    """Equal arguments give twins."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        net = net()
    optimizer = optimizer(parameters(net))
    return types.SimpleNamespace(
        net=net, optimizer=optimizer, scheduler=scheduler and scheduler(optimizer)
    )


def twins(*args, **kwargs):
    return made(*args, **kwargs), made(*args, **kwargs)


def fit(own, epochs=3, unit=None, model=None, **options):
    scheduler = (own.scheduler, unit) if unit else own.scheduler
    options = {"batch_size": BATCH, "shuffle": False, "scheduler": scheduler} | options
    return jg.fit(model or own.net, X, Y, epochs=epochs, optimizer=own.optimizer, **options)


def loop(own, epochs=3, unit="epoch", after=None, judge=None, forward=None):
    """PyTorch's own. Gives the first group's rate at each epoch's last step."""
    rates, dtype = [], next(own.net.parameters()).dtype
    for epoch in range(epochs):
        own.net.train()
        losses = []
        for x, y in zip(X.to(dtype).split(BATCH), Y.to(dtype).split(BATCH), strict=True):
            own.optimizer.zero_grad()
            losses.append(nn.functional.mse_loss((forward or own.net)(x), y))
            losses[-1].backward()
            own.optimizer.step()
            rate = float(own.optimizer.param_groups[0]["lr"])
            if own.scheduler and unit == "step":
                own.scheduler.step()
        if isinstance(own.scheduler, lr.ReduceLROnPlateau):
            own.scheduler.step((judge(own.net) if judge else torch.stack(losses).mean()).item())
        elif own.scheduler and unit == "epoch":
            own.scheduler.step()
        rates.append(rate)
        if after:
            after(own, epoch)
    return rates


def assert_alike(a, b, rtol, where=""):
    assert type(a) is type(b) or isinstance(a, float), where
    if isinstance(a, dict):
        assert a.keys() == b.keys(), where
        for key in a:
            assert_alike(a[key], b[key], rtol, f"{where}/{key}")
    elif isinstance(a, list | tuple):
        for i, pair in enumerate(zip(a, b, strict=True)):
            assert_alike(*pair, rtol, f"{where}/{i}")
    elif isinstance(a, torch.Tensor):
        atol = rtol * float(b.abs().max())
        torch.testing.assert_close(a, b, rtol=0, atol=atol, msg=lambda text: f"{where}: {text}")
    elif not callable(a):
        assert a == (pytest.approx(b, rel=rtol) if isinstance(a, float) else b), where


def states(own):
    return {name: each.state_dict() for name, each in vars(own).items() if each is not None}


def assert_twins(ours, theirs, rtol=2e-5):
    assert_alike(states(ours), states(theirs), rtol)


# Optimizers.

OPTIMIZERS = {
    "SGD": lambda p: optim.SGD(p, 0.05),
    "dampening": SGD,
    "nesterov": lambda p: optim.SGD(p, 0.05, 0.8, weight_decay=0.1, nesterov=True, foreach=True),
    "fused SGD uphill": lambda p: optim.SGD(p, 0.01, 0.5, 0.1, 0.1, maximize=True, fused=True),
    "momentum in one group": lambda p: optim.SGD([p[0], p[1] | {"momentum": 0.9}], 0.05),
    "Adam": lambda p: optim.Adam(p, 0.01),
    "Adam with L2": lambda p: optim.Adam(p, 0.01, (0.0, 0.9), 1e-3, 0.3, maximize=True),
    "decoupled": lambda p: optim.Adam(p, 0.01, weight_decay=0.3, decoupled_weight_decay=True),
    "fused AdamW": lambda p: optim.AdamW([p[0] | {"weight_decay": 0}, p[1]], 0.01, fused=True),
    "tensors": lambda p: optim.AdamW(p, torch.tensor(0.01), (torch.tensor(0.8), torch.tensor(0.9))),
    "amsgrad": lambda p: optim.AdamW([p[0], p[1] | {"amsgrad": True}], 0.05, (0.5, 0.5)),
    "RMSprop": lambda p: optim.RMSprop(p, 0.003),
    "RMSprop uphill": lambda p: optim.RMSprop(p, 0.003, 0.9, 1e-2, 0.2, 0.7, maximize=True),
    "centered": lambda p: optim.RMSprop(p, 0.003, 0.8, momentum=0.5, centered=True),
    "a subclass": lambda p: type("Mine", (optim.AdamW,), {"note": "kept"})(p, 0.01),
}


@pytest.mark.parametrize("name", slow_except({"SGD", "dampening", "nesterov", "Adam"}, OPTIMIZERS))
def test_a_run_may_change_hands_at_any_epoch(name):
    ours, theirs = twins(OPTIMIZERS[name])
    fit(ours, 2), loop(theirs, 2)
    assert_twins(ours, theirs)
    held = [each for state in ours.optimizer.state.values() for each in state.values()]
    loop(ours, 1), fit(ours, 1), loop(theirs, 2)
    assert_twins(ours, theirs)
    now = [each for state in ours.optimizer.state.values() for each in state.values()]
    assert list(map(id, held)) == list(map(id, now))


@slow
@pytest.mark.parametrize("seed", range(12))
def test_random_options_in_each_group(seed):
    def optimizer(groups):
        draw = random.Random(seed)
        kind = [optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop][seed % 4]
        for group in groups:
            group |= {"lr": draw.uniform(0, 0.01), "eps": 10 ** draw.uniform(-8, -2)}
            group |= {name: draw.random() < 0.5 for name in ("maximize", "nesterov")}
            for name in ("momentum", "dampening", "weight_decay", "alpha"):
                group[name] = draw.choice([0, draw.random(), draw.random()])
            group["betas"] = draw.random(), draw.random()
        return kind(groups)

    ours, theirs = twins(optimizer)
    fit(ours), loop(theirs)
    assert_twins(ours, theirs, rtol=1e-4)


def test_two_calls_equal_one_bit_for_bit():
    ours, whole = twins(optim.Adam, lambda o: lr.OneCycleLR(o, 0.05, 12))
    with torch.inference_mode():
        fit(ours, 1)
    fit(ours, 3), fit(whole, 4)
    assert_twins(ours, whole, rtol=0)
    assert not any(t.is_inference() for s in ours.optimizer.state.values() for t in s.values())


class Mixed(nn.Module):
    """It has a tied, a frozen and an unused layer, and one that only evaluation uses."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4)
        self.a, self.b, self.frozen, self.outside = (nn.Linear(4, 4) for _ in range(4))
        self.unused, self.head = nn.Linear(4, 4), nn.Linear(4, 2)
        self.temperature = nn.Parameter(torch.ones(()))
        self.b.weight = self.a.weight
        self.frozen.requires_grad_(False)

    def forward(self, x):
        h = self.b(self.a(self.norm(self.first(x))).tanh())
        y = self.head(self.outside(self.frozen(h)))
        return y if self.training else y / self.temperature


@slow
def test_only_parameters_with_a_gradient_and_a_group_are_decayed_and_trained():
    inside = lambda net: [pair for pair in net.named_parameters() if "outside" not in pair[0]]
    ours, theirs = twins(functools.partial(SGD, weight_decay=0.5), net=Mixed, parameters=inside)
    fit(ours), loop(theirs)
    assert_twins(ours, theirs)


@slow
def test_wrt_narrows_what_the_optimizer_trains():
    ours, theirs = twins()
    theirs.net[0].requires_grad_(False)
    fit(ours, wrt=ours.net[2]), loop(theirs)
    assert_twins(ours, theirs)


@slow
def test_a_standardized_module():
    ours, theirs = twins()
    seen = []
    on_epoch = lambda epoch: seen.append(copy.deepcopy(states(ours)))
    fit(ours, model=jg.standardized(ours.net, X, Y), on_epoch=on_epoch)
    assert_alike(seen[-1], states(ours), 0)
    scaled = lambda x: theirs.net((x - X.mean(0)) / X.std(0, False)) * Y.std(0, False) + Y.mean(0)
    loop(theirs, forward=scaled)
    assert_twins(ours, theirs)


@slow
def test_the_members_of_an_ensemble():
    pair = lambda: nn.ModuleList([small(), small()])
    ours, theirs = twins(net=pair, parameters=every)
    fit(ours, model=jg.Ensemble(list(ours.net)), on_epoch=lambda epoch: None)
    loop(theirs, forward=lambda x: (theirs.net[0](x) + theirs.net[1](x)) / 2)
    assert_twins(ours, theirs)


@slow
@pytest.mark.parametrize(("is_wide", "rtol"), [(False, 2e-5), (True, 1e-11)])
def test_a_module_in_float64(is_wide, rtol):
    ours, theirs = twins(optim.AdamW, net=lambda: small().double())
    with jax.enable_x64(is_wide):
        fit(ours, 1), fit(ours, 1), loop(theirs, 2)
    assert_twins(ours, theirs, rtol)


@slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_module_in_16_bits_is_trained_in_32_and_its_state_is_rounded(dtype):
    ours = made(optim.Adam, net=lambda: small().to(dtype))
    theirs = made(optim.Adam, net=lambda: small().to(dtype).float())
    fit(ours), loop(theirs)
    for own, other in zip(ours.net.parameters(), theirs.net.parameters(), strict=True):
        torch.testing.assert_close(own, other.to(dtype))
        for name in ("exp_avg", "exp_avg_sq"):
            expected = theirs.optimizer.state[other][name].to(dtype)
            torch.testing.assert_close(ours.optimizer.state[own][name], expected)
    fit(ours, 1, loss=lambda p, t: 1e-6 * ((p - t) ** 2).mean())
    ours.optimizer.state.clear()
    fit(ours, 1, loss=lambda p, t: 1e-6 * ((p - t) ** 2).mean())
    assert all(state["exp_avg_sq"].all() for state in ours.optimizer.state.values())


@slow
def test_on_a_mesh():
    ours, theirs = twins(scheduler=lambda o: lr.OneCycleLR(o, 0.1, 9))
    fit(ours, mesh=jax.make_mesh((jax.device_count(),), ("rows",))), loop(theirs, unit="step")
    assert_twins(ours, theirs)


@slow
def test_weight_decay_makes_the_default_adam_an_adamw():
    for decay in (0.5, 0.0):
        ours, theirs = twins(
            functools.partial(optim.AdamW, lr=0.01, weight_decay=decay),
            parameters=every,
        )
        options = {"learning_rate": 0.01, "weight_decay": decay, "shuffle": False}
        with compiles() as seen:
            jg.fit(ours.net, X, Y, epochs=3, batch_size=BATCH, **options)
        loop(theirs)
        assert_alike(ours.net.state_dict(), theirs.net.state_dict(), 2e-5)
    assert not seen


# Schedulers.


class Halving:
    """A `lr_lambda` with a state of its own."""

    factor = 2.0

    def __call__(self, epoch):
        self.factor /= 2
        return self.factor


class WarmUp(lr.LRScheduler):
    """A user's own, which keeps a log, sets the decay too, and then hands over to another."""

    def __init__(self, optimizer):
        self.log, self.then = [], lr.ExponentialLR(optimizer, 0.7)
        super().__init__(optimizer)

    def get_lr(self):
        self.log.append(self.last_epoch)
        self.optimizer.param_groups[0]["weight_decay"] = 0.1 * self.last_epoch
        if self.last_epoch < 2:
            return [np.float64(rate * (self.last_epoch + 1) / 2) for rate in self.base_lrs]
        self.then.step()
        return self.then.get_last_lr()

    def state_dict(self):
        return super().state_dict() | {"then": self.then.state_dict()}


def warm_cycle(o):
    return lr.SequentialLR(o, [lr.LinearLR(o, total_iters=4), lr.OneCycleLR(o, 0.1, 11)], [4])


BY_EPOCH = {
    "LambdaLR": lambda o: lr.LambdaLR(o, [lambda epoch: 1 / (1 + epoch), Halving()]),
    "MultiplicativeLR": lambda o: lr.MultiplicativeLR(o, lambda epoch: 0.7),
    "StepLR": lambda o: lr.StepLR(o, 2, 0.5),
    "MultiStepLR": lambda o: lr.MultiStepLR(o, [1, 3, 3], 0.5),
    "ConstantLR": lambda o: lr.ConstantLR(o, total_iters=3),
    "LinearLR": lambda o: lr.LinearLR(o, total_iters=3),
    "ExponentialLR": lambda o: lr.ExponentialLR(o, 0.6),
    "PolynomialLR": lambda o: lr.PolynomialLR(o, 4, 2.0),
    "CosineAnnealingLR": lambda o: lr.CosineAnnealingLR(o, 3, 0.001),
    "CosineAnnealingWarmRestarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 1, 2),
    "SequentialLR": lambda o: lr.SequentialLR(o, [lr.ConstantLR(o), lr.StepLR(o, 1)], [3]),
    "ChainedScheduler": lambda o: lr.ChainedScheduler([lr.ConstantLR(o), lr.StepLR(o, 2)]),
    "ReduceLROnPlateau": lambda o: lr.ReduceLROnPlateau(o, "min", 0.5, 0, threshold=0.1),
    "SWALR": lambda o: optim.swa_utils.SWALR(o, 0.01, 3),
    "LRScheduler": WarmUp,
}
BY_STEP = {
    "OneCycleLR": lambda o: lr.OneCycleLR(o, [0.1, 0.05], epochs=5, steps_per_epoch=PER_EPOCH),
    "CyclicLR": lambda o: lr.CyclicLR(o, 0.01, 0.1, 2, mode="exp_range", base_momentum=0.0),
    "a cycle in a sequence": warm_cycle,
    "a cycle in a chain": lambda o: lr.ChainedScheduler(
        [lr.CyclicLR(o, 0, 0.1, 4), lr.StepLR(o, 5)]
    ),
}
SCHEDULERS = BY_EPOCH | BY_STEP
QUICK = {"StepLR", "ReduceLROnPlateau", "OneCycleLR"}


def unit_of(name):
    return "step" if name in BY_STEP else "epoch"


def test_every_scheduler_of_torch_is_tested():
    assert {name for name in lr.__all__ if inspect.isclass(getattr(lr, name))} <= SCHEDULERS.keys()


@pytest.mark.parametrize("name", slow_except(QUICK, SCHEDULERS))
def test_a_scheduler_is_stepped_as_in_a_loop(name):
    ours, theirs = twins(scheduler=SCHEDULERS[name])
    fit(ours, 4), loop(theirs, 4, unit_of(name))
    assert_twins(ours, theirs)
    loop(ours, 1, unit_of(name)), loop(theirs, 1, unit_of(name))
    assert_twins(ours, theirs)


@slow
@pytest.mark.parametrize(
    ("scheduler", "unit"),
    [(lambda o: lr.CosineAnnealingLR(o, 9), "step"), (lambda o: lr.OneCycleLR(o, 0.1, 4), "epoch")],
)
def test_the_unit_can_be_chosen(scheduler, unit):
    ours, theirs = twins(lambda p: optim.Adam(p, torch.tensor(0.01)), scheduler)
    rate = ours.optimizer.param_groups[0]["lr"]
    fit(ours, unit=unit), loop(theirs, unit=unit)
    assert_twins(ours, theirs)
    assert ours.optimizer.param_groups[0]["lr"] is rate


@slow
@pytest.mark.parametrize("monitor", [None, "mae"])
def test_a_plateau_is_judged_by_the_monitored_value(monitor):
    ours, theirs = twins(scheduler=SCHEDULERS["ReduceLROnPlateau"])
    fit(ours, 5, validation=(X, -Y), metrics=["mae"], monitor=monitor)
    error = nn.functional.l1_loss if monitor else nn.functional.mse_loss
    loop(theirs, 5, judge=lambda net: error(net(X), -Y))
    assert_twins(ours, theirs)
    assert ours.optimizer.param_groups[0]["lr"] < 0.05


def test_a_recursion_with_new_optimizers_and_cycles_compiles_once():
    counts = []
    for depth in range(7):
        rows = int(600 * 0.6**depth)
        x, y = X.repeat(25, 1)[:rows], Y.repeat(25, 1)[:rows]
        steps = -(-rows // BATCH)
        kind = optim.AdamW if depth % 2 else optim.Adam
        own = made(kind, lambda o, n=steps: lr.OneCycleLR(o, 1 / n, n), seed=depth)
        options = {"optimizer": own.optimizer, "scheduler": own.scheduler, "batch_size": BATCH}
        with compiles() as seen:
            jg.fit(own.net, x, y, epochs=1, **options)
        counts.append(len(seen))
        assert own.scheduler.last_epoch == steps
    assert counts[1:] == [0] * 6


# Runs that end early.


@slow
@pytest.mark.parametrize("name", SCHEDULERS)
def test_patience_keeps_the_best_weights_and_the_last_state(name):
    ours, theirs = twins(scheduler=SCHEDULERS[name])
    start = ours.net(X).detach()  # Every step leads away from these.
    history = fit(ours, 5, validation=(X, start), patience=1)
    done, weights = len(history.val_loss), []
    assert done < 5
    keep = lambda own, epoch: weights.append(copy.deepcopy(own.net.state_dict()))
    judge = lambda net: nn.functional.mse_loss(net(X), start)
    loop(theirs, done, unit_of(name), keep, judge)
    theirs.net.load_state_dict(weights[history.best_epoch])
    assert_twins(ours, theirs)


@slow
@pytest.mark.parametrize("good_epochs", [0, 2])
def test_divergence_leaves_all_at_the_last_good_epoch(good_epochs):
    factor = lambda step: 1e30 if step > good_epochs * PER_EPOCH - 1 else 1 / (1 + step)
    ours, theirs = twins(scheduler=lambda o: lr.LambdaLR(o, factor))
    with pytest.raises(FloatingPointError, match=f"epoch {good_epochs}"):
        fit(ours, 40, "step")
    loop(theirs, good_epochs, "step")
    assert_twins(ours, theirs)


@slow
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_an_error_in_mid_epoch_leaves_all_at_the_last_whole_one(error):
    def factor(step):
        if step == 7:
            raise error
        return 1 / (1 + step)

    ours, theirs = twins(scheduler=lambda o: lr.LambdaLR(o, factor))
    with pytest.raises(error):
        fit(ours, 4, "step", validation=(X, Y))
    loop(theirs, 2, "step")
    assert_twins(ours, theirs)


class MixesRows(nn.Linear):
    def forward(self, x):
        return super().forward(x).cumsum(0)


@slow
def test_a_module_that_fails_its_check_leaves_the_scheduler_unstepped():
    """The first steps are staged before that check ends."""
    ours, theirs = twins(SGD, SCHEDULERS["CyclicLR"], lambda: MixesRows(3, 2), every)
    with pytest.raises(ValueError, match="Cannot convert"):
        fit(ours)
    assert_twins(ours, theirs, rtol=0)


# on_epoch.


def test_an_epoch_has_its_step_and_rate_and_the_module_and_optimizer_are_up_to_date():
    ours, theirs = twins(scheduler=SCHEDULERS["OneCycleLR"])
    seen, expected = [], []
    saved = lambda own: copy.deepcopy(states(own))
    fit(ours, 5, on_epoch=lambda epoch: seen.append((epoch, saved(ours))) or epoch.epoch == 2)
    rates = loop(theirs, 3, "step", lambda own, epoch: expected.append(saved(own)))
    assert [(e.step, e.learning_rate) for e, _ in seen] == list(zip([3, 6, 9], rates, strict=True))
    assert_alike([state for _, state in seen], expected, 2e-5)
    assert_twins(ours, theirs)


@slow
def test_an_epoch_of_the_default_adam_and_of_optax():
    seen = []
    options = {"epochs": 2, "batch_size": BATCH, "on_epoch": seen.append}
    jg.fit(mlp(3, 2), X, Y, learning_rate=lambda step: step / 64, weight_decay=0.1, **options)
    jg.fit(mlp(3, 2), X, Y, optimizer=optax.sgd(0.1), **options)
    expected = [(3, 2 / 64), (6, 5 / 64), (3, None), (6, None)]
    assert [(each.step, each.learning_rate) for each in seen] == expected
    assert jg.Epoch(1, None, seen[0].history, 2).index == 2


def retune(own, epoch):
    first, second = own.optimizer.param_groups
    first["lr"] *= 0.5
    first["momentum"] = 0.9 * (epoch % 2)
    second["weight_decay"] += 0.1


def unfreeze(own, epoch):
    if epoch == 1:
        own.optimizer.add_param_group({"params": own.net[0].parameters(), "lr": 0.003})


def toggle(own, epoch):
    own.net[0].requires_grad_(epoch % 2 == 1)


def roll_back(own, epoch):
    if epoch == 0:
        own.optimizer.kept = copy.deepcopy(own.optimizer.state_dict())
    elif epoch == 2:
        own.optimizer.load_state_dict(own.optimizer.kept)


CHANGES = {
    "numbers": (retune, {"scheduler": SCHEDULERS["StepLR"]}),
    "a new group": (unfreeze, {"optimizer": optim.Adam, "parameters": lambda n: n[2].parameters()}),
    "requires_grad": (toggle, {"optimizer": optim.Adam}),
    "a reset": (lambda own, epoch: epoch == 1 and own.optimizer.state.clear(), {}),
    "load_state_dict": (roll_back, {"scheduler": SCHEDULERS["ExponentialLR"]}),
}


@slow
@pytest.mark.parametrize("name", CHANGES)
def test_what_on_epoch_does_to_the_optimizer_is_followed(name):
    change, options = CHANGES[name]
    ours, theirs = twins(**options)
    fit(ours, 4, on_epoch=lambda epoch: change(ours, epoch.epoch)), loop(theirs, 4, after=change)
    assert_twins(ours, theirs)


@slow
def test_on_epoch_may_step_a_scheduler_itself():
    ours, theirs = twins(scheduler=SCHEDULERS["ExponentialLR"])
    fit(ours, scheduler=None, on_epoch=lambda epoch: ours.scheduler.step()), loop(theirs)
    assert_twins(ours, theirs)


@slow
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_weights_that_on_epoch_is_shown_are_not_taken_for_its_edits(dtype):
    own, seen = made(net=lambda: small().append(nn.BatchNorm1d(2)).to(dtype)), []

    def on_epoch(epoch):
        seen.append(copy.deepcopy(own.net.state_dict()))
        toggle(own, epoch.epoch)

    fit(own, on_epoch=on_epoch)
    assert_alike(seen[-1], own.net.state_dict(), 0)
    assert [each["3.num_batches_tracked"] for each in seen] == [3, 6, 9]
    with pytest.warns(UserWarning, match="edited the model's '2.bias'"):
        fit(own, on_epoch=lambda epoch: own.net[2].bias.data.add_(1))


@slow
def test_a_scheduler_that_reads_the_weights_is_warned_of_and_works_from_on_epoch():
    def by_norm(o):
        weight = o.param_groups[0]["params"][0]
        return lr.LambdaLR(o, lambda epoch: weight.norm().item() ** -8)

    with pytest.warns(UserWarning, match="sees old ones"):
        fit(made(scheduler=by_norm))
    ours, theirs = twins(scheduler=by_norm)
    fit(ours, scheduler=None, on_epoch=lambda epoch: ours.scheduler.step()), loop(theirs)
    assert_twins(ours, theirs)


@slow
@pytest.mark.parametrize(
    "scheduler",
    [
        lambda o: lr.LambdaLR(o, lambda step: min(step / 4, 1)),
        lambda o: lr.CosineAnnealingLR(o, 9),
        lambda o: lr.SequentialLR(o, [lr.LinearLR(o), lr.CosineAnnealingLR(o, 7)], [2]),
    ],
)
def test_a_schedule_in_steps_that_is_stepped_by_epochs_is_warned_of(scheduler):
    with pytest.warns(UserWarning, match="If it counts steps"):
        fit(made(scheduler=scheduler))
    fit(made(scheduler=scheduler), unit="epoch")


@slow
def test_a_hook_from_on_epoch_is_warned_of():
    own = made()
    with pytest.warns(UserWarning, match="does not take effect.*step hooks"):
        fit(own, on_epoch=lambda epoch: own.optimizer.register_step_pre_hook(print))


# Checkpoints.


def stop_after(last):
    return lambda epoch: epoch.epoch == last


@slow
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_checkpoint_resumes_with_the_scheduler(name, tmp_path):
    path = tmp_path / "run.safetensors"
    first, second, whole = (made(optim.Adam, SCHEDULERS[name]) for _ in range(3))
    fit(whole, 5)
    fit(first, 5, checkpoint=path, on_epoch=stop_after(1))
    fit(second, 5, checkpoint=path, on_epoch=stop_after(3))  # As in a new process.
    fit(second, 5, checkpoint=path)  # As after Ctrl-C.
    assert_twins(second, whole, rtol=0)


@slow
def test_a_checkpoint_has_what_on_epoch_did_to_the_groups(tmp_path):
    path = tmp_path / "run.safetensors"
    first, second, theirs = (made(scheduler=SCHEDULERS["StepLR"]) for _ in range(3))
    fit(first, 4, checkpoint=path, on_epoch=lambda e: retune(first, e.epoch) or e.epoch == 1)
    fit(second, 4, checkpoint=path, on_epoch=lambda e: retune(second, e.epoch))
    loop(theirs, 4, after=retune)
    assert_twins(second, theirs)
    assert jg.predict(jg.load(path), X) == pytest.approx(theirs.net(X).detach(), abs=1e-5)


def test_a_position_tells_one_lr_lambda_from_another():
    class Trainer(types.SimpleNamespace):
        def factor(self, epoch):
            return epoch / self.warm

    def factors(n):
        args, config, milestones = Trainer(warm=n, name=object()), {"warm": n}, [1, n]
        helper = lambda epoch: epoch / n
        return [
            (lambda epoch: 0.9**epoch) if n == 2 else (lambda epoch: 0.9 * epoch),
            lambda epoch: epoch / args.warm,
            lambda epoch: epoch / config["warm"],
            lambda epoch: float(epoch in milestones),
            lambda epoch: helper(epoch),
            args.factor,
        ]

    def position(factor):
        own = made(scheduler=lambda o: lr.LambdaLR(o, factor))
        schedule = schedulers.schedule_of(own.scheduler, own.optimizer)
        return schedulers.position_of(own.optimizer, schedule)

    for first, same, other in zip(factors(2), factors(2), factors(3), strict=True):
        assert position(first) == position(same) != position(other)


@slow
def test_a_checkpoint_refuses_another_optimizer_or_scheduler(tmp_path):
    path = tmp_path / "run.safetensors"
    decaying = lambda base: lambda o: lr.LambdaLR(o, lambda epoch: base**epoch)
    fit(made(SGD, decaying(0.9)), checkpoint=path, on_epoch=stop_after(0))
    for other in [
        made(functools.partial(SGD, momentum=0.5), decaying(0.9)),
        made(SGD, decaying(0.8)),
        made(SGD, SCHEDULERS["StepLR"]),
        made(SGD),
        made(optim.Adam, decaying(0.9)),
    ]:
        before = copy.deepcopy(states(other))
        with pytest.raises(ValueError, match=r"written by a run with .*(optimizer|scheduler)"):
            fit(other, checkpoint=path)
        assert_alike(states(other), before, 0)


# Many networks.


@slow
@pytest.mark.parametrize("stack", [False, True])
def test_each_of_many_networks_has_its_own(stack, tmp_path):
    names = ["OneCycleLR", "ReduceLROnPlateau", "StepLR"]
    new = lambda: [made(scheduler=SCHEDULERS[name], seed=i) for i, name in enumerate(names)]

    def fit_many(owns, **options):
        each = [
            {"optimizer": own.optimizer, "scheduler": own.scheduler, "epochs": 3 + i}
            for i, own in enumerate(owns)
        ]
        options |= {"batch_size": BATCH, "shuffle": False, "stack": stack}
        jg.fit_many([own.net for own in owns], X, Y, each=each, **options)

    whole, resumed = new(), new()
    fit_many(whole)
    fit_many(new(), checkpoint=tmp_path, on_epoch=stop_after(9))
    fit_many(resumed, checkpoint=tmp_path)
    for i, theirs in enumerate(new()):
        loop(theirs, 3 + i, unit_of(names[i]))
        assert_twins(whole[i], theirs)
        assert_twins(resumed[i], theirs)


# What is refused.


class Clipped(optim.SGD):
    @torch.no_grad()
    def step(self):
        super().step()


def patched(parameters):
    optimizer = SGD(parameters)
    optimizer.step = functools.wraps(optimizer.step)(lambda: None)
    return optimizer


def hooked(parameters):
    optimizer = SGD(parameters)
    optimizer.register_step_post_hook(print)
    return optimizer


def with_gradient_hook():
    net = small()
    net[0].weight.register_hook(torch.neg)
    return net


class ByEpoch(lr.StepLR):
    def step(self, epoch):
        pass

    def _initial_step(self):
        pass


def spent(optimizer):
    scheduler = lr.OneCycleLR(optimizer, 0.1, 9)
    optimizer.step(), scheduler.step()
    return scheduler


extra = nn.Parameter(torch.zeros(7))
REFUSED = {
    "steps of Adagrad": {"optimizer": optim.Adagrad},
    "LBFGS, which needs a closure": {"optimizer": optim.LBFGS, "parameters": every},
    "Clipped has a step of its own": {"optimizer": Clipped},
    "SGD has a step of its own": {"optimizer": patched},
    "step hooks on this SGD": {"optimizer": hooked},
    "gradient hooks on '0.weight'": {"net": with_gradient_hook},
    "differentiable=True": {"optimizer": functools.partial(SGD, differentiable=True)},
    "not a finite number": {"optimizer": functools.partial(SGD, lr=float("inf"))},
    "another model's": {"parameters": lambda net: small().parameters()},
    r"not the model's, with the shapes \(7,\)": {"parameters": lambda n: [*n.parameters(), extra]},
    "no parameter that gets": {"parameters": lambda n: n[0].requires_grad_(False).parameters()},
    "belongs to another optimizer": {"scheduler": lambda o: lr.StepLR(SGD(in_groups(small())), 1)},
    "total_steps=8, .* to 9": {"scheduler": lambda o: lr.OneCycleLR(o, 0.1, 8)},
    "total_steps=9, .* to 10": {"scheduler": spent},
    "total_steps=6, .* to 7": {
        "scheduler": lambda o: lr.SequentialLR(o, [lr.LinearLR(o), lr.OneCycleLR(o, 1, 6)], [2])
    },
    "mode='max', but it would be given the loss": {
        "scheduler": lambda o: lr.ReduceLROnPlateau(o, "max")
    },
    "cannot call ByEpoch.step": {"scheduler": lambda o: ByEpoch(o, 1)},
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_followed_is_refused_and_left_as_it_was(message):
    own = made(**REFUSED[message])
    before = copy.deepcopy(states(own))
    with pytest.raises((TypeError, ValueError), match=message):
        fit(own)
    assert_alike(states(own), before, 0)
    assert own.net.training


def test_wrong_arguments_are_refused(tmp_path):
    own = made(scheduler=SCHEDULERS["ReduceLROnPlateau"], parameters=lambda n: n[2].parameters())
    given = {"epochs": 1, "optimizer": own.optimizer, "batch_size": BATCH}
    drawing = lr.StepLR(own.optimizer, 1)
    drawing.noise = random.Random(0)
    for message, options in {
        "judges whole epochs": {"scheduler": (own.scheduler, "step")},
        "unit must be one of": {"scheduler": (own.scheduler, "batch")},
        "ChainedScheduler": {"scheduler": [own.scheduler, own.scheduler]},
        "with its torch.optim optimizer": {"scheduler": own.scheduler, "optimizer": None},
        "Pass it as scheduler=": {"optimizer": own.scheduler},
        "cannot be given with an optimizer": {"learning_rate": 0.1},
        "weight_decay makes": {"weight_decay": 0.1},
        "weight_decay must be at least 0": {"weight_decay": -1, "optimizer": None},
        "wrt names '0.bias', which the optimizer does not hold": {"wrt": "0.bias"},
        "holds a Random": {"scheduler": drawing, "checkpoint": tmp_path / "run"},
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            jg.fit(own.net, X, Y, **given | options)
    with pytest.raises(TypeError, match="a MLP that holds none"):
        jg.fit(mlp(3, 2), X, Y, **given)
    with pytest.raises(TypeError, match="each="):
        jg.fit_many([own.net, small()], X, Y, **given)
    with pytest.raises(TypeError, match="fit_tree makes a model for each node"):
        jg.fit_tree(lambda rngs: small(), X, Y, max_depth=0, **given)
    with register_optimizer_step_pre_hook(print):
        with pytest.raises(ValueError, match="global optimizer step hooks"):
            jg.fit(own.net, X, Y, **given)


# With the rest of the user's code.


def train(net, loader, epochs, criterion, optimizer, scheduler=None):
    for _ in range(epochs):
        net.train()
        for x, y in loader:
            optimizer.zero_grad()
            criterion(net(x), y).backward()
            optimizer.step()
            if scheduler:
                scheduler.step()


def normalised():
    first = nn.Linear(3, 4, bias=False)
    return nn.Sequential(first, nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))


def loader_of(**options):
    rows = torch.utils.data.TensorDataset(X, Y)
    generator = torch.Generator().manual_seed(0)
    return torch.utils.data.DataLoader(rows, 10, shuffle=True, generator=generator, **options)


def robust(output, target):
    return torch.log1p((output - target) ** 2).mean()


@slow
@pytest.mark.parametrize("collate", [None, lambda items: torch.utils.data.default_collate(items)])
@pytest.mark.parametrize("scheduler", [None, SCHEDULERS["OneCycleLR"]])
def test_a_training_function_is_one_line(collate, scheduler):
    groups = lambda net: [{"params": net[:2].parameters()}, {"params": net[3].parameters()}]
    ours, theirs = twins(optim.AdamW, scheduler, normalised, groups)
    loader, given = (
        loader_of(collate_fn=collate),
        {"scheduler": ours.scheduler} if scheduler else {},
    )
    jg.fit(ours.net, loader, epochs=3, loss=robust, optimizer=ours.optimizer, **given)
    train(theirs.net, loader_of(), 3, robust, theirs.optimizer, theirs.scheduler)
    assert_twins(ours, theirs, rtol=1e-4)


@slow
def test_a_checkpoint_resumes_with_the_loader_and_the_scheduler(tmp_path):
    first, second, theirs = (made(SGD, SCHEDULERS["CyclicLR"]) for _ in range(3))
    for own, on_epoch in ((first, stop_after(1)), (second, None)):
        options = {"optimizer": own.optimizer, "scheduler": own.scheduler, "on_epoch": on_epoch}
        jg.fit(own.net, loader_of(), epochs=4, checkpoint=tmp_path / "run", **options)
    train(theirs.net, loader_of(), 4, nn.MSELoss(), theirs.optimizer, theirs.scheduler)
    assert_twins(second, theirs)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.spare, self.weights = nn.Linear(3, 2), nn.Linear(3, 5), nn.Linear(3, 1)

    def forward(self, x):
        return self.main(x), self.spare(x), self.weights(x)


@slow
@pytest.mark.parametrize(
    ("is_detached", "mixes_rows"), [(False, False), (True, False), (True, True)]
)
def test_a_head_that_the_loss_ignores_or_detaches_is_not_decayed(is_detached, mixes_rows):
    def criterion(outputs, target):
        weights = outputs[2].detach() if is_detached else outputs[2]
        weights = weights.softmax(0) if mixes_rows else weights.sigmoid()
        return (weights * (outputs[0] - target) ** 2).mean()

    ours, theirs = twins(functools.partial(SGD, weight_decay=0.5), None, TwoHeads, every)
    fit(ours, loss=criterion)
    batches = list(zip(X.split(BATCH), Y.split(BATCH), strict=True))
    train(theirs.net, batches, 3, criterion, theirs.optimizer)
    assert_twins(ours, theirs)


class Autoencoder(nn.Linear):
    def forward(self, x):
        return nn.functional.mse_loss(super().forward(x), x)


@slow
def test_a_model_with_its_own_loss():
    ours, theirs = twins(net=lambda: Autoencoder(3, 3), parameters=every)
    options = {"batch_size": BATCH, "shuffle": False, "optimizer": ours.optimizer}
    jg.fit(ours.net, X, epochs=3, loss="model", **options)
    batches = [(x, None) for x in X.split(BATCH)]
    train(theirs.net, batches, 3, lambda loss, _: loss, theirs.optimizer)
    assert_twins(ours, theirs)


@slow
def test_privacy_takes_a_scheduler_unless_it_reads_the_private_rows():
    pytest.importorskip("dp_accounting")
    options = {"privacy": jg.Privacy(clip=1.0, delta=1e-5, noise=1.0), "shuffle": True}
    own = made(scheduler=SCHEDULERS["ReduceLROnPlateau"])
    for validation in (None, (X, Y)):
        with pytest.raises(ValueError, match="ReduceLROnPlateau"):
            fit(own, validation=validation, **options)
    own = made(optim.Adam, SCHEDULERS["OneCycleLR"])
    fit(own, **options)
    assert own.scheduler.last_epoch == own.optimizer.state[own.net[0].bias]["step"] == 9
