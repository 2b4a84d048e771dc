import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._gradients import influence
from tests.gradients.zoo import ZOO, Custom
from tests.helpers import assert_close, compiles, flat, mlp, plain_grads, slow_except, table

X, Y = table(70)
ON = table(5, seed=1)


def damped(moment, damping):
    return moment + damping * np.trace(moment) / len(moment) * np.eye(len(moment))


def kronecker(inputs, errors, damping):
    """From factors of shape (rows, steps, features)."""
    rows, steps = inputs.shape[:2]
    a, e = (np.einsum("nti,ntj->ij", f, f) / (rows * steps) for f in (inputs, errors))
    return steps * np.kron(damped(a, damping), damped(e, damping))


def explicit(gradients, factors, n, damping):
    """The scores of the first `n` rows on all, with each parameter's matrix written out."""
    scores = 0
    for path, g in gradients.items():
        g = g.reshape(len(g), -1)
        if path in factors:
            block = kronecker(*(np.float64(f[:n]) for f in factors[path]), damping)
        else:
            block = damped(np.diag(np.mean(g[:n] ** 2, axis=0)), damping)
        scores += g[:n] @ np.linalg.solve(block, g.T)
    return scores


class Reader(nnx.Module):
    """A layer of each kind. `nudges` are added to their outputs, to find their errors."""

    def __init__(self, rngs):
        self.words = nnx.Embed(30, 3, rngs=rngs)
        self.conv = nnx.Conv(3, 4, (2,), padding="VALID", rngs=rngs)
        self.norm = nnx.LayerNorm(4, rngs=rngs)
        self.along = nnx.Linear(4, 2, rngs=rngs)
        self.head = nnx.Linear(6, 2, rngs=rngs)

    def __call__(self, x):
        return self.run(x, [0] * 4)[0]

    def run(self, x, nudges):
        words = self.words(x) + nudges[0]
        steps = self.norm(self.conv(words) + nudges[1])
        hidden = jnp.tanh(self.along(steps) + nudges[2]).reshape(len(x), 1, 6)
        patches = jnp.concatenate([words[:, :-1], words[:, 1:]], axis=-1)
        inputs = [jax.nn.one_hot(x, 30), patches, steps, hidden]
        return (self.head(hidden) + nudges[3])[:, 0], inputs


@pytest.fixture(scope="module")
def reader():
    """A model, 48 rows, and their gradients and factors by plain autodiff."""
    model, rng = Reader(nnx.Rngs(0)), np.random.default_rng(0)
    x, y = np.array([rng.permutation(30)[:4] for _ in range(48)]), table(48, 2)[0]

    def loss(nudges):
        outputs, inputs = model.run(x, nudges)
        return jnp.mean((outputs - y) ** 2, axis=1).sum(), inputs

    nudges = [jnp.zeros((48, *shape)) for shape in ((4, 3), (3, 4), (3, 2), (1, 2))]
    errors, inputs = jax.jit(jax.grad(loss, has_aux=True))(nudges)
    paths = ["words.embedding", "conv.kernel", "along.kernel", "head.kernel"]
    factors = dict(zip(paths, zip(inputs, errors, strict=True), strict=True))
    gradients = plain_grads(model, x, y)[1]
    # A dense layer's bias is the kernel's row for an input of 1.
    rows = gradients["head.kernel"], gradients.pop("head.bias")[:, None]
    gradients["head.kernel"] = np.concatenate(rows, axis=1)
    factors["head.kernel"] = np.dstack([inputs[3], np.ones((48, 1, 1))]), errors[3]
    return model, x, y, gradients, factors


@pytest.mark.slow
@pytest.mark.parametrize("damping", [1.0, 0.01])
def test_kfac_equals_the_explicit_kronecker_matrix(reader, damping):
    model, x, y, gradients, factors = reader
    expected = explicit(gradients, factors, 40, damping)
    options = {"subset": range(40), "damping": damping, "chunk_size": 16}
    assert_close(jg.influence(model, x, y, on=(x[40:], y[40:]), **options), expected[:, 40:], 1e-3)
    assert_close(jg.influence(model, x, y, **options), np.diag(expected))


class Added(nnx.Module):
    """All three layers have the same errors."""

    def __init__(self, rngs):
        self.a = nnx.Linear(3, 2, use_bias=False, rngs=rngs)
        self.b, self.c = nnx.Linear(3, 2, rngs=rngs), nnx.Linear(3, 2, rngs=rngs)

    def __call__(self, x):
        return self.a(x) + self.b(x**2) + self.c(jnp.sin(x))


def test_layers_that_are_added_each_keep_their_own_bias():
    model, y, ones = Added(nnx.Rngs(0)), table(70, 2, seed=2)[0], np.ones((70, 1))
    errors = np.float64(jg.predict(model, X) - y)
    inputs = {"a": np.float64(X), "b": np.hstack([X**2, ones]), "c": np.hstack([np.sin(X), ones])}
    gradients = {name: a[:, :, None] * errors[:, None] for name, a in inputs.items()}
    factors = {name: (a[:, None], errors[:, None]) for name, a in inputs.items()}
    assert_close(jg.influence(model, X, y), np.diag(explicit(gradients, factors, 70, 1.0)))


def test_an_error_about_on_says_so():
    with pytest.raises(TypeError, match="This is about on"):
        jg.influence(mlp(), X, Y, on=(X, None))


@pytest.mark.slow
@pytest.mark.usefixtures("own_programs")
def test_a_very_wide_factor_keeps_its_diagonal(monkeypatch):
    monkeypatch.setattr(influence, "_WIDEST", 6)
    model, x = nnx.Linear(7, 1, use_bias=False, rngs=nnx.Rngs(0)), table(70, 7)[0]
    g = plain_grads(model, x, Y)[1]["kernel"][..., 0]
    squares, errors = np.mean(x**2, axis=0), g[:, 0] / x[:, 0]
    expected = np.sum(g**2 / (squares + squares.mean()), axis=1) / (2 * np.mean(errors**2))
    assert_close(jg.influence(model, x, Y), expected)


@pytest.mark.slow
def test_each_group_has_its_own_moments_and_a_bias_is_never_a_product():
    def forward(m, x):
        h = jnp.einsum("ngi,gio->ngo", x.reshape(-1, 2, 70), m.w[...]).reshape(-1, 6)
        return (h + m.b[...]) @ m.v[...]

    w, b, v = (nnx.Param(jnp.asarray(table(420, 1)[0][:n])) for n in (420, 6, 6))
    w, b = nnx.Param(w[...].reshape(2, 70, 3)), nnx.Param(b[...].ravel())
    model, x = Custom(forward, w=w, b=b, v=v), table(70, 140)[0]
    g = plain_grads(model, x, Y)[1]
    gradients = {"b": g["b"]} | {i: g["w"][:, i] for i in range(2)}
    factors = {
        i: (x.reshape(-1, 2, 1, 70)[:, i], g["b"].reshape(-1, 2, 1, 3)[:, i]) for i in (0, 1)
    }
    expected = np.diag(explicit(gradients, factors, 70, 1.0))
    assert_close(jg.influence(model, x, Y, wrt=["w", "b"]), expected)


@pytest.mark.parametrize(
    "name", slow_except(["plain"], ["plain", "tied, transposed", "attention", "scan", "masked"])
)
def test_dot_equals_products_of_gradients_and_kfac_tends_to_it(name):
    model, x, y = ZOO[name](nnx.Rngs(0)), table(12, 4)[0], table(12, 4, seed=1)[0]
    g = flat(jg.grads(model, x, y))
    assert_close(jg.influence(model, x, y, on=(x[:3], y[:3]), method="dot"), g @ g[:3].T)
    assert_close(jg.influence(model, x, y, method="dot"), np.square(g).sum(axis=1))
    wrt = "a.query.kernel" if name == "attention" else "a.kernel"
    kfac = jg.influence(model, x, y, wrt=wrt, damping=1e6)
    squares = np.square(flat(jg.grads(model, x, y, wrt=wrt))).sum(axis=1)
    assert_close(kfac / kfac.sum(), squares / squares.sum())


@pytest.mark.slow
def test_a_score_is_positive_where_a_step_on_the_row_lowers_the_loss():
    model = mlp(batch_norm=False)
    scores, before = jg.influence(model, X, Y, on=ON, method="dot"), jg.losses(model, *ON)
    jg.fit(model, X, Y, subset=[3], steps=1, optimizer=optax.sgd(1e-4))
    assert_close((before - jg.losses(model, *ON)) / 1e-4, scores[3], rtol=0.1)


@pytest.mark.slow
@pytest.mark.usefixtures("host_or_accelerator")
def test_chunks_meshes_and_the_longer_side_change_nothing(monkeypatch):
    model, mesh = mlp(), jax.make_mesh((jax.device_count(),), ("rows",))
    x, y = table(600, seed=2)
    expected = jg.influence(model, x[:300], y[:300], on=(x, y))
    assert_close(np.diag(expected), jg.influence(model, x[:300], y[:300]))
    monkeypatch.setattr(influence, "_KEPT_BYTES", 1)
    options = {"subset": np.arange(300)[::-1], "chunk_size": 24, "mesh": mesh}
    assert_close(jg.influence(model, x, y, on=(x, y), **options), expected[::-1], 1e-3)
    assert_close(jg.influence(model, x, y, on=(x[:9], y[:9]), **options), expected[::-1, :9], 1e-3)


@pytest.mark.slow
def test_windows_datasets_and_dicts():
    model, windows = mlp(), jg.Windows(Y, length=3, horizon=1)
    x, y = windows.batch(np.arange(len(windows)))
    expected = jg.influence(model, x, y, on=(x, y))
    assert_close(jg.influence(model, windows, on=windows), expected)

    class Pairs:
        __len__ = lambda self: len(x)
        __getitem__ = lambda self, i: (x[i], y[i])

    assert_close(jg.influence(model, Pairs(), on=Pairs()), expected)
    named = {"a": x[:, :1], "b": x[:, 1:]}
    assert_close(jg.influence(mlp({"a": 1, "b": 2}), named, y, on=(named, y)), expected)


@pytest.mark.slow
def test_dead_units_constant_features_and_copies_give_finite_scores():
    model = mlp(activation="relu", batch_norm=False)
    x = np.tile(X[:2] * [1, 0, 0] + [0, 0, 5], (35, 1))
    model.blocks[0].linear.bias[...] = jnp.where(jnp.arange(8) < 4, -1e3, 1.0)
    scores = jg.influence(model, x, np.tile(Y[:2], 35), on=ON)
    assert np.isfinite(scores).all() and scores.all()
    assert_close(scores[2:], scores[:-2])
    model.blocks[1].linear.bias[...] = jnp.full(8, -1e3)  # Now every gradient is 0.
    for method in ("kfac", "dot"):
        assert not jg.influence(model, x, Y, on=ON, method=method).any()


@pytest.mark.slow
def test_a_large_table_is_never_squared():
    model = Custom(lambda m, x: m.words(x).sum(1), words=nnx.Embed(200_000, 2, rngs=nnx.Rngs(0)))
    x, y = np.array([[7, 7], [7, 199_999], [3, 4]]), np.ones((3, 2))
    is_related = jg.influence(model, x, y, on=(x, y)) != 0
    assert is_related.tolist() == [[True, True, False], [True, True, False], [False, False, True]]


def test_what_cannot_fit_is_refused_before_any_work(monkeypatch):
    model, (x, y), wide = mlp(), table(1_000_000), mlp(3000)
    with compiles() as seen:
        with pytest.raises(ValueError, match=r"\(1000000, 1000000\) would take 3,725.3 GiB"):
            jg.influence(model, x, y, on=(x, y))
        monkeypatch.setattr("jaxgrad._base.machine.free_bytes", lambda: 2**27)
        with pytest.raises(ValueError, match=r"covariances .* would take 343\.\d MiB.*wrt="):
            jg.influence(wide, *table(4, 3000))
    assert not seen


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"method": "ekfac"}, ValueError, "method must be one of 'kfac', 'dot'"),
        ({"damping": 0}, ValueError, "damping must be above 0"),
        ({"damping": -1}, ValueError, "damping must be at least 0"),
        pytest.param(
            {"damping": 1e-9, "subset": [0, 1]},
            ValueError,
            "damping=1e-09 is too small",
            marks=pytest.mark.slow,
        ),
        ({"on": X}, TypeError, "on must be a pair"),
        ({"on": (X, Y[:3])}, ValueError, "on's y"),
        ({"on": (X * [1, np.nan, 1], Y)}, ValueError, "on's x has NaN at row 0"),
        ({"wrt": "tail"}, ValueError, "matches no parameter"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        jg.influence(mlp(), X, Y, **options)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["kfac", "dot"])
def test_numbers_out_of_range_are_reported(method):
    model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
    scaled = lambda unit: {"loss": lambda p, t: unit * (p - t) ** 2, "method": method}
    with pytest.warns(UserWarning, match="end of float32's range"):
        jg.influence(model, X, Y, **scaled(np.float32([1e-22])))
    with pytest.raises(FloatingPointError, match="overflow"):
        jg.influence(model, X, Y, **scaled(np.float32([1e22])))
    with pytest.raises(FloatingPointError, match="of row 9 is not finite"):
        jg.influence(model, X, np.arange(70.0) - 9, loss=lambda p, t: p / t, method=method)


@pytest.mark.slow
def test_no_rows_and_later_calls():
    model = mlp()
    assert jg.influence(model, X[:0], Y[:0], on=ON).shape == (0, 5)
    assert jg.influence(model, X, Y, on=(X[:0], Y[:0])).shape == (70, 0)
    jg.influence(model, X, Y, on=ON)
    model = mlp(seed=1)
    with compiles() as seen:
        jg.influence(model, *table(3000), on=table(300), damping=0.5)
    assert not seen
