"""The guarantee of `fit(privacy=)`. With SGD at a rate of 1, a step's move is its gradient."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx
from jax.extend.random import threefry_2x32

import jaxgrad as jg
from jaxgrad._training import noise, privacy
from jaxgrad._training.accounting import Guarantee, noise_for
from jaxgrad._training.options import Options
from jaxgrad._training.plan import Plan
from jaxgrad._training.shared import Shared
from jaxgrad._training.step import StepBatch
from tests.helpers import (
    arrays,
    assert_close,
    assert_same_model,
    compiles,
    flat,
    mlp,
    plain_grads,
    table,
)

pytest.importorskip("dp_accounting")
stats = pytest.importorskip("scipy.stats")

X, Y = table(16)
FRAME = pd.DataFrame(X, columns=list("abc")).assign(t=Y)
SGD = optax.sgd(1.0)
SECRET = np.arange(1, 11, dtype=np.uint32) * np.uint32(0x1234567)
slow = pytest.mark.slow


def plain(**options):
    return mlp(**{"batch_norm": False, "depth": 1} | options)


def private(clip=1.0, **options):
    return jg.Privacy(clip=clip, delta=1e-5, **options or {"noise": 1.0})


def fit(model, x=X, y=Y, **options):
    usual = {"epochs": 1, "batch_size": 16, "optimizer": SGD, "privacy": private()}
    return jg.fit(model, x, y, **usual | options)


def move(model, *data, **options):
    """Of every parameter, as one vector."""
    before = arrays(nnx.state(model, nnx.Param))
    fit(model, *data, **options)
    after = arrays(nnx.state(model, nnx.Param))
    return np.concatenate([(before[path] - after[path]).ravel() for path in before])


def clipped(model, x, y, clip):
    gradients = flat(plain_grads(model, x, y)[1])
    return gradients * np.minimum(1, clip / np.linalg.norm(gradients, axis=1, keepdims=True))


@pytest.fixture
def known_secret(monkeypatch):
    """So that a statistical test cannot fail by chance."""
    monkeypatch.setattr(privacy, "new_secret", lambda processes: SECRET)


# The sum.


def test_a_step_is_the_mean_of_the_clipped_gradients():
    model, clip = plain(), np.median(jg.grad_norms(plain(), X, Y).norm)
    expected = clipped(model, X, Y, clip).mean(axis=0)
    assert_close(move(model, privacy=private(clip, noise=0)), expected)
    history = fit(plain(), privacy=private(noise=0))
    assert_close(history.train_loss, [jg.losses(plain(), X, Y).mean()])
    assert history.privacy.epsilon == np.inf and jg.History(*[Y] * 3).privacy is None


@slow
@pytest.mark.parametrize("sizes", [[0], [1], [25], [46], [0, 200, 7, 47]], ids=str)
def test_a_batch_of_any_size_counts_in_full_and_over_the_expected_size(monkeypatch, sizes):
    """A chunk has 24 rows and a batch room for 46."""
    (x, y), model, per_epoch = table(208), plain(), 13
    batches = [np.arange(208)[::-1][:size] for size in sizes]
    monkeypatch.setattr(
        privacy.PoissonBatches, "_batch", lambda _, i: batches[i] if i < len(sizes) else Y[:0]
    )
    expected = plain()
    for rows in filter(len, batches):
        total = jg.grad_sum(expected, x, y, clip=0.5, subset=rows)
        for path, variable in nnx.to_flat_state(nnx.state(expected, nnx.Param)):
            variable[...] -= total[".".join(map(str, path))] / 16
    history = fit(model, x, y, privacy=private(0.5, noise=0))
    assert_same_model(model, expected, atol=1e-5)
    assert history.privacy.steps == per_epoch


class Risky(nnx.Module):
    """It has dropout, and gives NaN for a row whose first column is below -50."""

    def __init__(self):
        self.inner = plain(depth=2, dropout=0.5)

    def __call__(self, x):
        return self.inner(x) * jnp.sqrt(x[:, :1] + 50)


@slow
def test_no_row_moves_the_sum_by_more_than_the_clip_with_dropout_on(known_secret):
    clip, (x, y) = 0.1, table(40)
    options = Options(epochs=1, batch_size=16, privacy=private(clip, noise=0))
    plan = Plan(Risky(), x, y, options, Shared())
    leaves, argument = plan.job.leaves, plan.job.operands.argument._replace(gain=jnp.float32(1))

    @jax.jit
    def total(x, y, is_in, step=3):
        weights, number = is_in.astype(np.float32), jnp.uint32(step)
        batch = StepBatch(x, y[:, None], weights, jnp.int32(40), None, [], number, argument)
        gradients = plan.gradient.compute(plan.wrt.get(leaves), leaves, batch).gradients
        return jnp.concatenate([each.ravel() for each in gradients.values()])

    def effects(x, y):
        every = total(x, y, np.ones(40, bool))
        return np.array([every - total(x, y, np.arange(40) != row) for row in range(40)])

    x[0, 0], x[1], x[2], x[3, 1], y[4], y[5] = -99, 1e8, 1e18, 3e38, 1e30, np.nan
    norms = np.linalg.norm(effects(x, y), axis=1)
    assert np.all(norms <= clip * 1.0001)
    assert np.all(norms[[0, 5]] < 1e-5) and np.median(norms) > clip * 0.999
    assert norms[1] == pytest.approx(clip, rel=1e-3)
    # Only a few masks leave the largest row finite.
    for step in range(300):
        assert np.linalg.norm(np.float64(total(x, y, np.arange(40) == 3, step))) <= clip * 1.0001
    # Copies of one row have masks of their own.
    copies = effects(np.tile(x[9], (40, 1)), np.full(40, y[9]))
    assert len(np.unique(copies.round(4), axis=0)) > 35


@slow
def test_a_row_that_gives_nan_neither_ends_nor_spoils_the_run(known_secret):
    model, x = Risky(), X.copy()
    x[3, 0] = -99
    with pytest.warns(UserWarning, match="not finite, first in epoch 0"):
        history = fit(model, x, epochs=3)
    assert history.privacy.steps == 3 and np.isnan(history.train_loss).all()
    assert all(np.isfinite(each).all() for each in arrays(model).values())


# The noise.


class Words(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.table, self.head = nnx.Embed(1001, 5, rngs=rngs), nnx.Linear(5, 1, rngs=rngs)
        self.unused, self.frozen = nnx.Param(jnp.zeros(3001)), nnx.Param(jnp.zeros(3))

    def __call__(self, ids):
        return self.head(self.table(ids).mean(axis=1))


@slow
def test_every_trained_number_gets_the_stated_noise(known_secret):
    model, ids, seen = Words(), np.zeros((16, 2), int), []
    seen.append(arrays(model))
    watch = lambda epoch: seen.append(arrays(epoch.model))
    options = {"wrt": ["table", "head", "unused"], "on_epoch": watch, "epochs": 100}
    fit(model, ids, privacy=private(0.01, noise=300.0), **options)
    moves = {path: np.diff([each[path] for each in seen], axis=0) * 16 / 3 for path in seen[0]}
    assert not moves.pop("frozen").any()
    each = flat(moves)
    assert 0.65 < each.std(axis=0).min() and each.std(axis=0).max() < 1.35
    assert each.std() == pytest.approx(1, rel=0.005)
    between_steps = np.corrcoef(each) - np.eye(100)
    assert np.abs(between_steps).max() < 0.06


@slow
def test_the_noise_is_normal_and_independent_and_needs_all_of_its_key():
    like = {"a": jnp.zeros((501, 999)), "b": jnp.zeros(500_000, jnp.bfloat16)}
    draw = jax.jit(lambda key, step: noise.noise_like(like, jnp.float32(2), key, step))
    z = lambda *args: flat({p: np.array(v)[None] for p, v in draw(*args).items()})[0] / 2
    first = z(SECRET[:4], np.uint32(0))
    assert first.dtype == np.float32 and stats.kstest(first, "norm").pvalue > 0.01
    assert 40 < np.sum(np.abs(first) > 4) < 90
    half = len(first) // 2 + 1  # The two numbers of a block lie this far apart.
    pairs = [(first[:-half], first[half:]), (first[1:], first[:-1])]
    pairs += [
        (first, z(SECRET[:4] ^ bit, np.uint32(0))) for bit in np.eye(4, dtype=np.uint32) << 31
    ]
    for a, b in [*pairs, (first, z(SECRET[:4], np.uint32(1)))]:
        assert max(abs(np.corrcoef(a**n, b**n)[0, 1]) for n in (1, 2)) < 0.006


@slow
def test_the_bits_are_threefry():
    counters = np.arange(8, dtype=np.uint32) * np.uint32(0x1FFFFFFF)
    ours = jax.jit(noise.threefry)(SECRET[:2], *np.split(counters, 2))
    np.testing.assert_array_equal(np.concatenate(ours), threefry_2x32(SECRET[:2], counters))


def test_two_runs_of_one_seed_differ_and_compile_nothing():
    first = move(plain(), seed=1)
    model, other = plain(), plain()
    with compiles() as seen:
        second = move(model, seed=1)
        fit(other, *table(100), privacy=private(0.3, noise=2.0))
    assert not seen and np.all(first != second)


def test_a_second_run_of_one_model_is_told_that_it_counts_only_itself(tmp_path):
    call = {"epochs": 2, "checkpoint": tmp_path / "run"}
    fit(model := plain(), **call, on_epoch=lambda epoch: True)
    assert fit(model, **call).privacy.steps == 2  # It resumes, so it counts both.
    with pytest.warns(UserWarning, match="counts only this call's steps"):
        assert fit(model).privacy.steps == 1


@slow
def test_batches_and_dropout_do_not_come_from_the_seed_either():
    for options, rows in (({}, 160), ({"dropout": 0.5}, 16)):
        runs = [move(plain(**options), *table(rows), privacy=private(noise=0)) for _ in range(2)]
        assert np.abs(runs[0] - runs[1]).max() > 1e-4


def test_an_empty_batch_still_takes_a_step(monkeypatch):
    monkeypatch.setattr(privacy.PoissonBatches, "_batch", lambda *_: np.empty(0, int))
    assert np.all(move(plain()) != 0)


# The batches.


def test_each_row_is_in_each_batch_by_a_coin_of_its_own():
    steps, batches = 4000, privacy.PoissonBatches(38, 4, SECRET)
    (drawn,) = batches.draw(range(steps))
    is_in = np.zeros((steps, 38))
    for step, (at, size) in enumerate(zip(drawn.at, drawn.sizes, strict=True)):
        np.add.at(is_in[step], at[:size], 1)
    assert is_in.max() == 1 and batches.share == 10 / 38
    seen = np.bincount(np.minimum(drawn.sizes, 9))
    chances = np.diff([0, *stats.binom.cdf(range(9), 38, 0.1), 1])
    assert stats.chisquare(seen, steps * chances).pvalue > 0.01
    assert np.abs(is_in.mean(axis=0) - 0.1).max() < 0.02
    # Neither two rows nor two steps in a row go together.
    assert np.abs(np.corrcoef(is_in[1:].T, is_in[:-1].T) - np.eye(76)).max() < 0.08
    np.testing.assert_array_equal(batches.draw(range(7, 9))[0].at, drawn.at[7:9])


# The accounts.

OPACUS = {
    (1.3, 0.004, 3750): 0.8436,
    (0.7, 0.01, 1000): 4.6287,
    (8.0, 0.0625, 300): 0.4916,
    (3.0, 0.5, 10): 2.3716,
}
"""What Opacus 1.6's `PRVAccountant` gives at a delta of 1e-5: an upper bound, within 0.02."""


@pytest.mark.parametrize("run", OPACUS, ids=str)
def test_epsilon_agrees_with_opacus(run):
    epsilon = Guarantee(1.0, run[0], 1e-5, *run[1:]).epsilon
    assert OPACUS[run] - 0.02 < epsilon < OPACUS[run]


def test_epsilon_of_whole_batches_is_that_of_one_gaussian():
    epsilon, mu = Guarantee(1.0, 4.0, 1e-5, 1.0, 25).epsilon, 5 / 4
    low, high = stats.norm.cdf([-epsilon / mu - mu / 2, -epsilon / mu + mu / 2])
    assert 0.98e-5 < high - np.exp(epsilon) * low <= 1e-5


@slow
@pytest.mark.parametrize("run", [(0.05, 0.1, 10), (1, 0.004, 3750), (8, 1 / 16, 300), (60, 1, 2)])
def test_the_noise_for_an_epsilon_is_just_enough(run):
    epsilon, *steps = run
    found = Guarantee(1.0, noise_for(epsilon, 1e-5, *steps), 1e-5, *steps)
    assert found.epsilon <= epsilon < dataclasses.replace(found, noise=found.noise * 0.998).epsilon


def test_a_run_that_stops_early_counts_the_steps_it_took():
    seen = []

    def stop(epoch):
        seen.append(epoch.history.privacy)
        return epoch.epoch == 1

    spent = fit(plain(), *table(40), epochs=5, on_epoch=stop, privacy=private(epsilon=2)).privacy
    assert [each.steps for each in seen] == [3, 6] and spent == seen[1] and spent.rate == 1 / 3
    assert seen[0].epsilon < spent.epsilon < 1.5
    assert 1.99 < dataclasses.replace(spent, steps=15).epsilon <= 2
    assert pickle.loads(pickle.dumps(spent)) == spent and "epsilon=1." in repr(spent)


@slow
def test_patience_counts_the_epochs_after_the_best(known_secret):
    history = fit(plain(), *table(64), epochs=500, validation=range(16), patience=2)
    assert history.privacy.steps == 3 * (history.best_epoch + 3) < 1500


@slow
def test_a_resumed_run_counts_all_its_steps_and_no_file_holds_a_key(tmp_path, monkeypatch):
    secrets, draw = [], privacy.new_secret
    monkeypatch.setattr(privacy, "new_secret", lambda p: secrets.append(draw(p)) or secrets[-1])
    monkeypatch.setenv("JAXGRAD_CACHE_DIR", str(tmp_path / "cache"))
    path, data = tmp_path / "run", table(40)
    call = {"epochs": 4, "checkpoint": path, "privacy": private(epsilon=2)}
    first = fit(plain(dropout=0.1), *data, **call, on_epoch=lambda epoch: True)
    rest = fit(model := plain(dropout=0.1), *data, **call)
    again = fit(plain(dropout=0.1), *data, **call)
    assert (first.privacy.steps, rest.privacy.steps) == (3, 12) and again.privacy == rest.privacy
    assert 1.99 < rest.privacy.epsilon <= 2 and rest.train_loss[0] == first.train_loss[0]
    assert not np.isin(secrets[0], secrets[-2]).any()

    jg.save(model, tmp_path / "model")
    stored = b"".join(each.read_bytes() for each in tmp_path.rglob("*") if each.is_file())
    for pair in np.reshape(secrets, (-1, 2)):
        assert pair.tobytes() not in stored and str(pair.tolist())[1:-1].encode() not in stored
    for other in (None, private(epsilon=3), private(2.0, epsilon=2)):
        with pytest.raises(ValueError, match=r"written by a run with other .*privacy"):
            fit(plain(dropout=0.1), *data, **call | {"privacy": other})


@slow
def test_a_run_without_privacy_does_not_go_on_with_it(tmp_path):
    fit(plain(), checkpoint=tmp_path / "run", privacy=None)
    with pytest.raises(ValueError, match="other privacy"):
        fit(plain(), checkpoint=tmp_path / "run")


@slow
def test_patience_may_follow_other_rows_of_one_array():
    assert fit(plain(), X[::2], Y[::2], validation=(X[1::2], Y[1::2]), patience=1).privacy
    assert fit(plain(), FRAME, "t", validation=range(8), patience=1).privacy.steps == 1


def test_an_error_says_what_the_run_has_cost():
    def cost(steps):
        return f"epsilon={Guarantee(1, 1, 1e-5, 1, steps).epsilon:.4g}"

    def fail(epoch):
        return 1 / (2 - epoch.epoch)

    with pytest.raises(ZeroDivisionError, match=f"3 private steps cost {cost(3)}.*5: {cost(5)}"):
        fit(plain(), epochs=5, on_epoch=fail)
    exploding = optax.sgd(lambda step: jnp.where(step < 2, 0.1, jnp.inf))
    with pytest.raises(FloatingPointError, match=f"2 private steps cost {cost(2)}.*5: {cost(5)}"):
        fit(plain(), epochs=5, optimizer=exploding)


def test_a_delta_above_one_over_the_rows_is_warned_of():
    fit(plain(), privacy=jg.Privacy(clip=1, delta=1 / 16, noise=1))
    with pytest.warns(UserWarning, match="above one over the 16 rows"):
        fit(plain(), privacy=jg.Privacy(clip=1, delta=0.07, noise=1))


@slow
def test_statistics_that_the_model_holds_are_warned_of():
    with pytest.warns(UserWarning, match="does not cover standardized's statistics"):
        fit(jg.Ensemble([plain(), jg.standardized(plain(), X)]))


@slow
def test_categories_that_the_model_lists_are_warned_of():
    frame = pd.DataFrame({"sold": np.arange(64.0), "buyer": ["many"] * 60 + ["one"] * 4})
    windows = jg.Windows(frame, "sold", length=3, horizon=1, stride=4, categorical="buyer")
    model = jg.MLP(windows.input_shape, windows.target_shape, batch_norm=False, rngs=nnx.Rngs(0))
    with pytest.warns(UserWarning, match="does not cover the categories of 'buyer'"):
        fit(model, windows, None)


# With the other options.


class Counting(nnx.Module):
    def __init__(self, *, reads_rows):
        self.inner, self.seen, self.reads_rows = plain(), nnx.Variable(jnp.zeros(())), reads_rows
        self.deterministic = True

    def __call__(self, x):
        if not self.deterministic:
            self.seen[...] += jnp.arange(9.0)[x.argmax()] if self.reads_rows else 1
        return self.inner(x)


class Mixup(nnx.Module):
    def __init__(self):
        self.inner, self.deterministic = plain(), True

    def __call__(self, x):
        return self.inner(x if self.deterministic else (x + x[::-1]) / 2)


WINDOWS = jg.Windows(np.sin(np.arange(64.0)), length=3, horizon=1, stride=4)
LIKE_PLAIN = {
    "held statistics": lambda: (mlp(depth=1), (X, Y), {"frozen_stats": True, "wrt": "blocks"}),
    "a counter": lambda: (Counting(reads_rows=False), (X, Y), {}),
    "windows": lambda: (plain(), (WINDOWS, None), {}),
    "standardized": lambda: (jg.standardized(plain(), X, 3 * Y), (X, 3 * Y), {}),
    "a mesh": lambda: (plain(), (X, Y), {"mesh": jax.make_mesh((3,), ("a",), devices=cpus(3))}),
}


def cpus(count):
    return jax.devices("cpu")[:count]


@slow
@pytest.mark.filterwarnings("ignore:privacy does not cover standardized")
@pytest.mark.parametrize("case", LIKE_PLAIN)
def test_without_clipping_and_noise_whole_batches_are_plain_steps(case):
    (model, data, options), (other, *_) = LIKE_PLAIN[case](), LIKE_PLAIN[case]()
    options |= {"epochs": 3, "optimizer": optax.sgd(0.01)}
    history = fit(model, *data, **options, privacy=private(1e6, noise=0))
    assert_close(history.train_loss, fit(other, *data, **options, privacy=None).train_loss)
    assert_same_model(model, other, atol=1e-5)


@slow
def test_a_mesh_and_an_accelerator_take_the_same_steps(known_secret, request):
    one, data = plain(dropout=0.2), table(100)
    fit(one, *data)
    fit(sharded := plain(dropout=0.2), *data, mesh=jax.make_mesh((3,), ("a",), devices=cpus(3)))
    request.getfixturevalue("accelerator")
    fit(resident := plain(dropout=0.2), *data)
    assert_same_model(sharded, one, atol=1e-4)
    assert_same_model(resident, one, atol=1e-4)


@slow
def test_each_of_many_networks_has_its_own_guarantee():
    models, each = [plain() for _ in range(3)], [{}, {}, {"privacy": None}]
    options = {"epochs": 2, "batch_size": 16, "optimizer": SGD, "privacy": private()}
    a, b, c = jg.fit_many(models, X, Y, each=each, **options)
    assert a.privacy == b.privacy and a.privacy.steps == 2 and c.privacy is None
    assert a.train_loss[1] != b.train_loss[1]
    with pytest.raises(ValueError, match=r"privacy .* stack=False"):
        jg.fit_many(models, X, Y, stack=True, **options)


# What is refused.

SLIDING = jg.Windows(np.arange(64.0), length=3, horizon=1, stride=3)
LATER = jg.Windows(np.arange(64.0), length=3, horizon=1)
REFUSED = {
    "BatchNorm's statistics.*frozen_stats": lambda: fit(mlp()),
    "seen of the rows to 'seen'": lambda: fit(Counting(reads_rows=True)),
    "windows overlap.*stride=4": lambda: fit(plain(), SLIDING, None),
    "subset repeats": lambda: fit(plain(), subset=[2, 3, 2]),
    "sample_weight": lambda: fit(plain(), sample_weight=np.ones(16)),
    "shuffle=False": lambda: fit(plain(), shuffle=False),
    "must be a Privacy": lambda: fit(plain(), privacy=1.0),
    "fit_tree cannot": lambda: jg.fit_tree(plain, X, Y, max_depth=1, epochs=1, privacy=private()),
    "either epsilon or noise": lambda: private(epsilon=1, noise=1),
    "clip must be above 0": lambda: private(0),
    "epsilon must be": lambda: private(epsilon=np.inf),
    "delta must be": lambda: jg.Privacy(clip=1, delta=1, noise=1),
}
SLOWLY_REFUSED = {
    "model mixes the rows": lambda: fit(Mixup()),
    "reads the loss": lambda: fit(plain(), optimizer=optax.polyak_sgd()),
    "a line search": lambda: fit(plain(), optimizer=optax.lbfgs()),
    "patience follows": lambda: fit(plain(), validation=(X, Y), patience=1),
    "validation reads": lambda: fit(plain(), validation=(X[9::2], Y[9::2]), patience=1),
    "Validate on other": lambda: fit(plain(), FRAME, "t", validation=(FRAME, "t"), patience=1),
    "on other rows": lambda: fit(plain(), validation=(X.tolist(), Y.tolist()), patience=1),
    "Dataset repeats": lambda: fit(plain(), list(zip(X[:8], Y[:8], strict=True)) * 2, None),
    "rows that privacy protects": lambda: fit(
        plain(), LATER, None, subset=[0, 4, 9], validation=[9, 5], patience=1
    ),
    "No noise can": lambda: fit(plain(), privacy=jg.Privacy(clip=1, delta=1e-30, epsilon=1)),
}


@pytest.mark.parametrize(
    "words", [*REFUSED, *(pytest.param(w, marks=slow) for w in SLOWLY_REFUSED)]
)
def test_what_would_void_the_guarantee_is_refused(words):
    with pytest.raises((ValueError, TypeError), match=words):
        (REFUSED | SLOWLY_REFUSED)[words]()
