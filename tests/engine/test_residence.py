"""The code for an accelerator, on whatever the default device is. NumPy's path is the oracle."""

import dataclasses
import re
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxgrad as jg
from jaxgrad._data import resident
from jaxgrad._data.tables import Table
from jaxgrad._engine import feed
from jaxgrad._engine.feed import Feed
from jaxgrad._engine.placement import Placement
from tests.helpers import (
    assert_close,
    assert_same_model,
    compiles,
    last_program,
    mlp,
    slow_except,
    table,
)

pytestmark = pytest.mark.usefixtures("accelerator")

X, Y = table(1000, 100)
SUBSET = np.random.default_rng(0).permutation(1000)[:333]


def wide(**options):
    return mlp(100, **options)


def on_host(monkeypatch, work):
    with monkeypatch.context() as patch:
        patch.setattr(resident, "HOST_PLATFORMS", {jax.default_backend()})
        return work()


@dataclasses.dataclass
class Traffic:
    sent: int = 0
    """Bytes of NumPy arrays that were given to a device."""
    read: int = 0
    """Bytes of rows that the host read from any table."""
    fetched: int = 0
    events: str = ""
    """L for each launch of a program, and W for each wait for one."""


@pytest.fixture
def watch(monkeypatch):
    """Gives the traffic of a call, once it has compiled."""

    def host_bytes(tree):
        return sum(a.nbytes for a in jax.tree.leaves(tree) if isinstance(a, np.ndarray))

    def run(work):
        traffic, lock = Traffic(), threading.Lock()

        def spy(owner, name, counter, event="", of_result=False):
            def spying(*args, **kwargs):
                result = original(*args, **kwargs)
                with lock:
                    vars(traffic)[counter] += host_bytes(result if of_result else args)
                    traffic.events += event
                return result

            original = getattr(owner, name)
            patch.setattr(owner, name, spying)

        work()
        with monkeypatch.context() as patch:
            spy(jax, "device_put", "sent")
            spy(jax.stages.Compiled, "__call__", "sent", "L")
            spy(Placement, "fetch", "fetched", "W", of_result=True)
            for kind in (Table, resident.ResidentTable):
                spy(kind, "take", "read", of_result=True)
            work()
        return traffic

    return run


def memmap(values, path):
    np.save(path, values)
    return np.load(path, mmap_mode="r")


def tensor(values):
    torch = pytest.importorskip("torch")
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    return torch.tensor(values, device=device)


FORMS = {
    "numpy": lambda path: (X, Y),
    "float64": lambda path: (X.astype(np.float64), Y.astype(np.float64)),
    "memmap": lambda path: (memmap(X, path / "x.npy"), Y),
    "jax": lambda path: (jnp.asarray(X), jnp.asarray(Y)),
    "jax and numpy": lambda path: (jnp.asarray(X), Y),
    "torch": lambda path: (tensor(X.T).T.requires_grad_(), tensor(Y.astype(np.float64))),
}


@pytest.mark.parametrize(
    "subset", [None, pytest.param(SUBSET, marks=pytest.mark.slow)], ids=["all", "subset"]
)
@pytest.mark.parametrize("form", slow_except(["jax"], FORMS))
def test_results_do_not_depend_on_where_the_rows_are(form, subset, tmp_path, monkeypatch):
    def work(x, y):
        model = wide(dropout=0.1)
        options = {"sample_weight": np.arange(1000), "validation": (x, y), "batch_size": 50}
        history = jg.fit(model, x, y, epochs=2, subset=subset, learning_rate=1e-4, **options)
        return model, history.val_loss, jg.grad_norms(model, x, y, subset=subset).norm

    model, val_loss, norms = work(*FORMS[form](tmp_path))
    placed = work(X, Y)
    assert_same_model(model, placed[0])
    np.testing.assert_array_equal(val_loss, placed[1])
    np.testing.assert_array_equal(norms, placed[2])
    _, val_loss_on_host, norms_on_host = on_host(monkeypatch, lambda: work(X, Y))
    assert_close(val_loss, val_loss_on_host)
    assert_close(norms, norms_on_host, 1e-3)


@pytest.mark.parametrize("form", slow_except(["jax"], ["jax", "torch"]))
def test_a_pass_over_device_data_sends_no_rows_and_never_starves_the_device(form, watch):
    x, y = (jnp.asarray(X), jnp.asarray(Y)) if form == "jax" else (tensor(X), tensor(Y))
    model = wide()
    traffic = watch(lambda: jg.grad_norms(model, x, y))
    assert traffic.read == traffic.sent == 0
    assert traffic.fetched <= 2 * 4 * 1024 + 200  # A loss and a norm per row, once.
    assert traffic.events == 16 * "L" + 16 * "W"  # Every block is queued before the first wait.
    assert watch(lambda: jg.predict(model, x, subset=SUBSET)).sent == 4 * 6 * 64


@pytest.mark.slow
@pytest.mark.parametrize("form", ["numpy", "jax", "windows"])
def test_an_epoch_sends_indices_and_not_rows(form, watch, tmp_path):
    data = (jg.Windows(Y, length=100, horizon=1),) if form == "windows" else FORMS[form](tmp_path)
    model, validation = wide(), data[0] if form == "windows" else data

    def traffic(epochs):
        options = {"batch_size": 128, "validation": validation, "epochs": epochs}
        return watch(lambda: jg.fit(model, *data, **options))

    short, long = traffic(1), traffic(11)
    assert long.read == short.read
    assert (long.sent - short.sent) / 10 < 1.1 * 4 * 1024
    assert (long.fetched - short.fetched) / 10 < 400  # Losses by step, and a sum by block.
    if form == "jax":
        assert short.read == 0 and short.sent < X.nbytes / 4


@pytest.mark.slow
def test_a_callback_may_edit_the_rows_in_place(monkeypatch):
    def work():
        def relabel(epoch):
            if epoch.epoch == 1:
                y[[3, 900]] = y[[900, 3]] + 1000

        y = Y.copy()
        history = jg.fit(wide(), X, y, epochs=4, validation=(X, y), on_epoch=relabel)
        return np.array([history.train_loss, history.val_loss])

    losses = work()
    assert_close(losses, on_host(monkeypatch, work))
    assert np.all(losses[:, 2] > 100 * losses[:, 1])


@pytest.mark.slow
def test_strict_settings_and_unusual_memory():
    expected = jg.select(model := wide(), X, 3, labeled=[1])
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        np.testing.assert_array_equal(jg.select(model, X, 3, labeled=[1], chunk_size=32), expected)
    pinned = jnp.zeros(1).sharding.with_memory_kind("pinned_host")
    for x in (jax.device_put(X[1:], pinned), tensor(X)[1:]):
        np.testing.assert_array_equal(jg.predict(model, x), jg.predict(model, X[1:]))


@pytest.mark.slow
def test_fit_many_places_its_rows_once(watch, monkeypatch):
    monkeypatch.setattr(feed, "_PAGE_BYTES", 2**14)
    models = [wide(seed=seed) for seed in range(6)]
    assert X.nbytes < watch(lambda: jg.fit_many(models, X, Y, epochs=1)).sent < 2 * X.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("reason", ["memmap", "no room"])
def test_what_is_not_placed_streams_behind_the_work(reason, watch, tmp_path, monkeypatch):
    expected, model = wide(), wide()
    options = {"epochs": 2, "batch_size": 128}
    jg.fit(expected, X, Y, **options)
    x = memmap(X, tmp_path / "x.npy") if reason == "memmap" else X
    if reason == "no room":
        monkeypatch.setattr(Placement, "free_bytes", lambda self: X.nbytes)
    jg.fit(model, x, Y, **options)
    assert_same_model(model, expected)
    assert watch(lambda: jg.fit(model, x, Y, **options)).sent > 2 * X.nbytes

    # Each wait goes on only once the next block has been staged, which another thread must do.
    staged, stage, fetch, waits = threading.Semaphore(0), Feed.batches, Placement.fetch, []

    def staging(*args):
        block = stage(*args)
        staged.release()
        return block

    def fetching(*args):
        waits.append(all(staged.acquire(timeout=60) for _ in range([2, 1, 1, 0][len(waits)])))
        return fetch(*args)

    monkeypatch.setattr(Feed, "batches", staging)
    monkeypatch.setattr(Placement, "fetch", fetching)
    monkeypatch.setattr("jaxgrad._training.driver._SECONDS_PER_CALL", 1e9)
    jg.fit(model, x, Y, **options)
    assert waits == [True] * 4


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lcmd", "coreset", "badge"])
def test_select_does_not_wait_for_each_pick(method, watch, monkeypatch):
    model, x = mlp(100, 3), jnp.asarray(X)
    options = {"labeled": range(70), "method": method, "loss": "cross_entropy"}
    traffic = watch(lambda: jg.select(model, x, 128, **options))
    assert traffic.events.endswith("LLLLWWWW")  # All four calls are queued before any wait.
    one_pick = watch(lambda: jg.select(model, x, 1, **options))
    assert traffic.events.count("W") == one_pick.events.count("W") + 3
    assert traffic.read == 0 and traffic.fetched < 6 * 1024  # Squared norms, and the picks.
    expected = on_host(monkeypatch, lambda: jg.select(model, X, 20, **options))
    np.testing.assert_array_equal(jg.select(model, x, 20, **options), expected)


def spoiled(values, value, dtype=None):
    values = values.astype(dtype or values.dtype)
    values[777, ...].flat[-1:] = value
    values[900] = value
    return values


LABELS = np.arange(1000) % 3
BAD_DATA = {
    "NaN": (spoiled(X, np.nan), LABELS, "x has NaN at row 777, column 99"),
    "infinity in float16": (spoiled(X, np.inf, np.float16), LABELS, "x has infinity at row 777"),
    "too large": (spoiled(X, 1e300, np.float64), LABELS, "row 777.*finite in float32"),
    "label": (X, spoiled(LABELS, 3, np.int32), "y has 3 at row 777.*from 0 to 2"),
    "label of 64 bits": (X, spoiled(LABELS, 2**32), "y has 4294967296 at row 777"),
    "half a label": (X, spoiled(LABELS, 0.5, np.float32), "y has 0.5 at row 777"),
    "probabilities": (X, spoiled(np.eye(3)[LABELS], 0.7, np.float32), "row 777.*sum to 1"),
}


@pytest.mark.parametrize(
    "put", [np.asarray, pytest.param(tensor, marks=pytest.mark.slow)], ids=["sent", "resident"]
)
@pytest.mark.parametrize("case", slow_except(["NaN", "label"], BAD_DATA))
def test_a_device_finds_bad_rows_and_the_error_is_the_hosts(case, put):
    x, y, message = BAD_DATA[case]
    model, x, y = mlp(100, 3), put(x), put(y)
    for use in (jg.losses, lambda *args, **options: jg.fit(*args, epochs=1, **options)):
        for subset in (None, np.arange(500, 1000)):
            with pytest.raises(ValueError, match=message):
                use(model, x, y, loss="cross_entropy", subset=subset)
    assert_same_model(model, mlp(100, 3))
    assert np.isfinite(jg.losses(model, x, y, loss="cross_entropy", subset=range(777))).all()


@pytest.mark.slow
def test_the_models_programs_do_not_depend_on_the_number_of_rows():
    def work(put, rows):
        model, x, y = wide(seed=rows), put(X[:rows]), put(Y[:rows])
        jg.fit(model, x, y, epochs=1, validation=(x, y))
        jg.grad_norms(model, x, y)

    work(np.asarray, 1000), work(jax.device_put, 1000)
    with compiles() as seen:
        work(np.asarray, 501)
    assert not seen
    with compiles() as seen:
        work(jax.device_put, 501)
    assert all("_gather" in each["fun_name"] for each in seen)


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="It needs four default devices.")
def test_sharded_arrays_and_meshes(monkeypatch):
    mesh = jax.make_mesh((4,), ("rows",))
    sharded = jax.device_put(X, NamedSharding(mesh, PartitionSpec("rows")))
    elsewhere = jax.device_put(Y, jax.devices()[2])

    def work(x, y, mesh):
        model = wide(batch_norm=False)
        loss = jg.fit(model, x, y, epochs=1, batch_size=99, mesh=mesh).train_loss
        picks = jg.select(model, x, 5, labeled=[1, 2], mesh=mesh)
        return np.concatenate([loss, jg.losses(model, x, y, mesh=mesh), picks])

    expected = on_host(monkeypatch, lambda: work(X, Y, None))
    for x, y, on in ((sharded, elsewhere, None), (sharded, elsewhere, mesh), (X, Y, mesh)):
        assert_close(work(x, y, on), expected, 1e-3)


@pytest.mark.slow
def test_what_reads_device_data_on_the_host_still_works(tmp_path):
    x, y = jnp.asarray(X[:, :2], jnp.bfloat16), jnp.asarray(Y)
    plain = np.asarray(x, np.float32)
    assert_same_model(jg.standardized(mlp(2), x, y), jg.standardized(mlp(2), plain, Y))
    tree = jg.fit_tree(lambda rngs: mlp(2), x, y, max_depth=0, epochs=1)
    np.testing.assert_array_equal(jg.predict(tree, x), jg.predict(tree, plain))
    # The digest of the data is the same, so a run may move between the two.
    options = {"epochs": 2, "checkpoint": tmp_path / "run"}
    jg.fit(mlp(2), plain, Y, **options, on_epoch=lambda epoch: True)
    assert len(jg.fit(mlp(2), x, y, **options).train_loss) == 2


@pytest.mark.slow
def test_programs_multiply_in_full_float32_by_default(own_programs):
    with jax.default_matmul_precision(None):
        jg.grad_norms(wide(), X, Y)
    products = re.findall(r" (?:dot|custom-call)\(.*", last_program().run.compiled.as_text())
    assert any("highest" in product.lower() for product in products)
