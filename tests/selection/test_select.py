import jax
import numpy as np
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._engine import placement
from jaxgrad._gradients import kernel
from jaxgrad._selection import loops
from tests.gradients.test_sketch import sketcher
from tests.gradients.zoo import dense
from tests.helpers import compiles, flat, mlp, plain_grads, plain_jacobians, slow_except, table

METHODS = ["lcmd", "coreset", "badge", "egl", "random", "bait", "margin", "entropy"]


def squared_distances(vectors):
    return np.array([np.square(vectors - row).sum(axis=1) for row in vectors])


def brute_force(method, vectors, k, labeled, offered):
    d, centres = squared_distances(vectors), list(labeled)
    for _ in range(k):
        pool = np.setdiff1d(offered, centres)
        if not centres:
            centres.append(pool[np.square(vectors[pool]).sum(axis=1).argmax()])
            continue
        distance, cluster = d[pool][:, centres].min(axis=1), d[pool][:, centres].argmin(axis=1)
        if method == "lcmd":
            sizes = [distance[cluster == c].sum() for c in range(len(centres))]
            distance = np.where(cluster == np.argmax(sizes), distance, -1)
        centres.append(pool[distance.argmax()])
    return centres[len(labeled) :]


@pytest.mark.parametrize("method", ["lcmd", "coreset"])
@pytest.mark.parametrize(
    ("seed", "labeled"), slow_except([(2, 9)], [(0, 0), (1, 1), (2, 9), (3, 50), (4, 270)])
)
@pytest.mark.usefixtures("host_or_accelerator")
def test_distance_methods_equal_their_definition(method, seed, labeled):
    rng = np.random.default_rng(seed)
    labeled, offered = rng.choice(400, labeled, replace=False), rng.permutation(400)[:350]
    with jax.enable_x64(True):  # So that no near-tie is settled by rounding.
        model, x = mlp(3, 2, seed), rng.normal(size=(400, 3))
        picks = jg.select(
            model, x, 70, labeled=labeled, method=method, subset=offered, chunk_size=64
        )
        assert picks.tolist() == brute_force(
            method, plain_jacobians(model, x), 70, labeled, offered
        )


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lcmd", "coreset"])
@pytest.mark.parametrize("limit", ["_MOST_KEPT_GUESSES", "_MOST_KEPT_POOLS"])
def test_forgetting_guesses_changes_no_pick(method, limit, monkeypatch):
    monkeypatch.setattr(loops, limit, 1)
    with jax.enable_x64(True):
        model, x = mlp(3, 2), np.random.default_rng(5).normal(size=(400, 3))
        picks = jg.select(model, x, 200, labeled=[7], method=method, chunk_size=64)
        assert picks.tolist() == brute_force(
            method, plain_jacobians(model, x), 200, [7], np.arange(400)
        )


class Cnn(nnx.Module):
    """Its first layer has many more positions than weights, and its second has few."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first = nnx.Conv(1, 4, (3, 3), rngs=rngs)
        self.second = nnx.Conv(4, 24, (3, 3), strides=4, rngs=rngs)
        self.head = nnx.Linear(96, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.tanh(self.second(nnx.tanh(self.first(x)))).reshape(len(x), -1))


@pytest.mark.slow
@pytest.mark.parametrize("room", [0, 2**32])
@pytest.mark.usefixtures("host_or_accelerator")
def test_a_cnn_is_exact_whether_or_not_its_sums_are_formed(room, monkeypatch):
    monkeypatch.setattr(kernel, "_MOST_EXPANDED_BYTES", room)
    with jax.enable_x64(True):
        model, x = Cnn(), np.random.default_rng(0).normal(size=(90, 8, 8, 1))
        jacobians = plain_jacobians(model, x)
        picks = jg.select(model, x, 20, labeled=range(7), chunk_size=4)
        assert picks.tolist() == brute_force("lcmd", jacobians, 20, range(7), np.arange(90))
        products = jg.grad_kernel(model, x, x[:9], chunk_size=4)
        np.testing.assert_allclose(products, jacobians @ jacobians[:9].T, rtol=1e-5, atol=1e-4)


@pytest.mark.slow
def test_a_selection_of_minutes_says_so_at_the_start(monkeypatch):
    monkeypatch.setattr(placement, "_CORE_FLOPS", 1)
    monkeypatch.setattr(placement, "_ACCELERATOR_FLOPS", 1)
    model, x = mlp(), table()[0]
    with pytest.warns(UserWarning, match=r"will take about [\d,]+ minutes.*sketch=512"):
        jg.select(model, x, 5)
    assert len(jg.select(model, x, 5, sketch=16)) == 5  # Any warning would be an error.


@pytest.mark.parametrize("seed", slow_except([0], range(3)))
@pytest.mark.usefixtures("host_or_accelerator")
def test_badge_is_kmeans_pp_on_the_last_layer(seed):
    # The layer that is used last is not the one whose name sorts last.
    model, x = dense(lambda m, x: m.a(nnx.tanh(m.b(x))))(nnx.Rngs(0)), table(80, 4, seed)[0]
    nll = lambda logits, label: -jax.nn.log_softmax(logits)[label]
    gradients = plain_grads(model, x, jg.predict(model, x).argmax(axis=1), nll)[1]
    vectors = flat({path: gradients[path] for path in ("a.kernel", "a.bias")})[10:]
    d, rng = squared_distances(vectors), np.random.default_rng(seed)
    expected = [np.square(vectors).sum(axis=1).argmax()]
    while len(expected) < 12:
        cumulative = np.cumsum(d[expected].min(axis=0))
        expected.append(np.searchsorted(cumulative / cumulative[-1], 1 - rng.random()))
    options = {"labeled": np.arange(80) < 10, "loss": "cross_entropy", "seed": seed}
    assert (jg.select(model, x, 12, method="badge", **options) - 10).tolist() == expected


def test_egl_takes_the_largest_and_random_is_uniform():
    model, x = mlp(), table()[0]
    order = np.argsort(-np.linalg.norm(plain_jacobians(model, x), axis=1))
    picks = jg.select(model, x, 9, labeled=order[:2], method="egl", loss="mse")
    assert picks.tolist() == order[2:11].tolist()
    draws = [jg.select(model, x[:5], 2, labeled=[2], method="random", seed=s) for s in range(200)]
    counts = np.bincount(np.concatenate(draws))
    assert counts[2] == 0 and np.all(np.abs(np.delete(counts, 2) - 100) < 25)


@pytest.mark.parametrize("method", slow_except(["lcmd", "random"], METHODS))
@pytest.mark.parametrize("labeled", [None, [], [0, 5, 5, 6]])
@pytest.mark.parametrize("distinct", slow_except([3], [1, 3, 20]))
@pytest.mark.usefixtures("host_or_accelerator")
def test_picks_are_distinct_and_unlabelled(method, labeled, distinct):
    x, left = table(20)[0][np.arange(20) % distinct], sorted(set(range(20)) - set(labeled or []))
    options = {"labeled": labeled, "method": method, "loss": "cross_entropy"}
    options["sketch"] = 16 if method == "bait" else None
    assert sorted(jg.select(mlp(3, 3), x, len(left), **options)) == left
    with pytest.raises(ValueError, match=f"k is {len(left) + 1}, but only {len(left)} rows"):
        jg.select(mlp(3, 3), x, len(left) + 1, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "best"}, "method must be one of"),
        ({"method": "egl"}, "With method='egl', loss must be one of"),
        ({"method": "badge", "loss": "mse"}, "loss must be one of 'cross_entropy'"),
        ({"method": "bait"}, "With method='bait', loss must be one of 'mse'"),
        ({"method": "margin", "loss": "mse"}, "loss must be one of 'cross_entropy'"),
        ({"method": "entropy", "loss": "cross_entropy"}, "needs a logit for each class"),
        ({"sketch": 0}, "sketch must be at least 1"),
        ({"method": "bait", "loss": "mse", "sketch": 10**6}, "posterior for sketch=1,000,000"),
        ({"labeled": [64]}, "labeled has the index 64"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        jg.select(mlp(), table()[0], 2, **options)


@pytest.mark.slow
@pytest.mark.usefixtures("host_or_accelerator")
def test_factors_that_cannot_fit_are_refused_with_the_way_out(monkeypatch):
    monkeypatch.setattr(placement.Placement, "free_bytes", lambda self: 2**20)
    x = table(10_000)[0]
    with pytest.raises(
        ValueError, match=r"10,000 rows would take 2\.\d MiB.*sketch=.*wrt=.*subset="
    ):
        jg.select(mlp(), x, 2)
    assert len(jg.select(mlp(), x, 2, wrt="head")) == len(jg.select(mlp(), x, 2, sketch=16)) == 2
    with pytest.raises(ValueError, match=r"10,000 rows would take.*a smaller sketch="):
        jg.select(mlp(), x, 2, method="bait", loss="mse", sketch=64)


@pytest.mark.slow
def test_later_rounds_compile_nothing():
    jg.select(mlp(), table(100)[0], 3, labeled=[1])
    model = mlp(seed=1)
    with compiles() as seen:
        jg.select(model, table(40_000)[0], 50, labeled=np.arange(300))
    assert not seen


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lcmd", "coreset"])
@pytest.mark.usefixtures("host_or_accelerator")
def test_distance_methods_on_a_sketch_equal_their_definition(method):
    model, x = mlp(3, 3), table(160)[0]
    picks = jg.select(model, x, 20, labeled=[4, 9], method=method, sketch=48, chunk_size=32)
    features = sketcher(model, x, 48, chunk_size=32)(0)
    assert picks.tolist() == brute_force(method, features, 20, [4, 9], np.arange(160))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["bait", "lcmd", "badge", "margin"])
@pytest.mark.usefixtures("host_or_accelerator")
def test_a_mesh_gives_the_same_picks(method):
    model, x, mesh = mlp(3, 3), table(160)[0], jax.make_mesh((jax.device_count(),), ("rows",))
    options = {"method": method, "loss": "cross_entropy", "sketch": 48, "chunk_size": 32}
    picks = [jg.select(model, x, 9, labeled=[1, 5], mesh=on, **options) for on in (None, mesh)]
    np.testing.assert_array_equal(*picks)
