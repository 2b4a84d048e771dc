"""What one process has compiled, the next finds on disk, unless anything has changed."""

import json
import os
import pickle
import shutil
import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.extend import core
from jax.interpreters import mlir

import jaxgrad as jg
from jaxgrad._base import cache, naming
from jaxgrad._engine.programs import compiled, jitted
from tests.helpers import assert_close, compiles, finish, mlp, start, table
from tests.scripts import cached_calls

X, Y = table(40)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXGRAD_CACHE_DIR", str(tmp_path / "cache"))
    forget()
    return tmp_path / "cache"


def forget():
    """Leaves what a new process would find."""
    for each in cache._LASTING:
        each.clear()


def outcome(process):
    output, errors = finish(process)
    assert errors == ""  # XLA's false complaints about the processor would be here.
    return json.loads(output)


def run(*arguments):
    return outcome(start("cached_calls", *arguments))


def count_programs(call):
    with compiles() as seen:
        result = call()
    return result, sum("program" in each["fun_name"] for each in seen)


@pytest.mark.slow
@pytest.mark.parametrize("work", ["everything", "flax", "module"])
def test_a_later_process_compiles_nothing_and_gets_the_same_bits(work, folder):
    if work == "module":
        pytest.importorskip("torch")
    first, later = run(work), run(work)
    assert first["programs"] > 0 and first["slow"] == []
    assert later == first | {"programs": 0, "read": 0}


@pytest.mark.slow
@pytest.mark.parametrize("work", ["flax", "module"])
def test_an_edited_script_gets_its_own_results(work, folder, monkeypatch):
    """The oracle is this process, with no cache on disk."""
    if work == "module":
        pytest.importorskip("torch")
    make = {"flax": cached_calls.Own, "module": cached_calls.module}[work]
    seen = [run(work)["results"]]

    def results():
        forget()
        return [np.asarray(call()).tolist() for call in cached_calls.scored_and_trained(make())]

    assert run(work, "gain=2")["results"] not in seen
    known = [results()]
    for name, value in {"gain": 2.0, "offset": 0.5, "power": 3.0, "rate": 0.2}.items():
        with monkeypatch.context() as patch:
            patch.setitem(cached_calls.EDITS, name, value)
            found = results()
            patch.setenv("JAXGRAD_CACHE_DIR", "")
            assert found == results() and found not in known
        known.append(found)


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(jax, "__version__", "9.9"),
        lambda patch: patch.setattr(naming, "source_digest", lambda: "edited"),
        lambda patch: patch.setattr(naming, "_processor", lambda: "another"),
        lambda patch: patch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true"),
        lambda patch: patch.setattr(nnx.Linear, "__call__", lambda self, x: x @ self.kernel[...]),
        lambda patch: patch.setattr(type(jax.config), "values", jax.config.values | {"jax_new": 1}),
    ],
)
def test_other_versions_settings_and_hardware_miss(change, folder, monkeypatch):
    predict = lambda: jg.predict(mlp(depth=0), X)
    assert count_programs(predict)[1] == 1
    forget()
    assert count_programs(predict)[1] == 0
    forget()
    change(monkeypatch)
    assert count_programs(predict)[1] == 1


def test_a_damaged_entry_is_a_miss_and_is_mended(folder):
    predict = lambda: jg.predict(mlp(depth=0), X)
    expected, generator = predict(), np.random.default_rng(0)
    entries = {path: path.read_bytes() for path in folder.iterdir()}

    def flipped(data):
        at = generator.integers(len(data))
        return data[:at] + bytes([data[at] ^ 1 << generator.integers(8)]) + data[at + 1 :]

    other = min(entries.values(), key=len)
    for damage in (
        lambda d: b"",
        lambda d: d[:-1],
        lambda d: d[:99],
        lambda d: other,
        *[flipped] * 3,
    ):
        for path, data in entries.items():
            path.write_bytes(damage(data))
        for programs in (1, 0):
            forget()
            found, count = count_programs(predict)
            assert count == programs and np.array_equal(found, expected)


@pytest.mark.slow
def test_a_kill_or_a_full_disk_leaves_no_entry_and_many_processes_share_one(folder):
    finish(start("cached_calls", "flax", "kill=1"), -signal.SIGKILL)
    (draft,) = folder.iterdir()
    os.utime(draft, (0, 0))
    expected = run("flax", "room=2000")["results"]
    assert all(
        path.suffix == ".jaxgrad" and path.stat().st_size < 2000 for path in folder.iterdir()
    )
    processes = [start("cached_calls", "flax") for _ in range(8)]
    assert [outcome(each)["results"] for each in processes] == [expected] * 8
    assert run("flax") == {"results": expected, "programs": 0, "read": 0, "slow": []}


@pytest.mark.slow
def test_jaxs_own_cache_is_left_on_and_breaks_nothing(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "jax"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    runs = []
    for is_emptied in (True, False, False):
        runs.append(json.loads(finish(start("cached_calls", "flax"))[0]))
        if is_emptied:
            shutil.rmtree(folder)
    assert runs[2] == runs[0] | {"programs": 0} and any((tmp_path / "jax").iterdir())


def test_the_folder_is_private_and_one_that_others_can_write_to_is_not_read(folder, monkeypatch):
    predict = lambda: jg.predict(mlp(depth=0), X)
    predict()
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir()))
    monkeypatch.setattr(pickle, "loads", lambda data: pytest.fail("An entry was read."))
    forget()
    folder.chmod(0o770)
    with pytest.warns(UserWarning, match="Other users can write to.*chmod 700"):
        assert count_programs(predict)[1] == 1
    folder.chmod(0o700)
    for path in folder.iterdir():
        path.chmod(0o666)
    forget()
    assert count_programs(predict)[1] == 1


@pytest.mark.parametrize("named", ["", "file", "file/below", "/proc/self"])
def test_no_folder_is_no_error(named, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAXGRAD_CACHE_DIR", named)
    assert_close(jg.predict(model := mlp(depth=0), X), model(X))
    jg.clear_cache()
    assert os.listdir(tmp_path) == ["file"]


def test_by_default_it_is_in_the_users_cache_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("JAXGRAD_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.cache_folder().is_relative_to(tmp_path) and cache.cache_folder().name == "jaxgrad"


def test_what_was_used_longest_ago_goes_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_BYTES", 3500)
    names = [f"{i:064x}" for i in range(4)]
    (cache.cache_folder() / "notes.txt").write_bytes(bytes(9000))
    for age, name in enumerate(names[:3]):
        cache._write(folder, name, bytes(1000))
        os.utime(folder / f"{name}.jaxgrad", (time.time() - 100 + age,) * 2)
    assert cache._read(folder, names[0]) == bytes(1000)
    cache._write(folder, names[3], bytes(1000))
    cache._write(folder, "f" * 64, bytes(4000))
    assert sorted(path.stem for path in folder.iterdir()) == [names[0], *names[2:], "notes"]
    jg.clear_cache()
    assert os.listdir(folder) == ["notes.txt"]


def test_it_holds_no_weights_and_no_rows(folder):
    teacher, model = nnx.Linear(3, 8, rngs=nnx.Rngs(5)), mlp()
    secrets = [X[0], teacher.kernel[0], model.head.kernel[:4, 0]]
    jg.grad_norms(model, X, Y)
    jg.predict(nnx.Sequential(lambda x: teacher(x)), X)
    jg.predict(nnx.Sequential(lambda x: x @ X.T), X)
    jg.losses(model, X, Y, loss=jax.jit(lambda p, t: p + jnp.sin(t * X).sum()))
    stored = b"".join(path.read_bytes() for path in folder.iterdir())
    assert stored and not any(np.asarray(each).tobytes() in stored for each in secrets)


def test_a_primitive_of_the_users_own_is_not_kept(folder):
    for gain in (2.0, 3.0):
        primitive = core.Primitive("scaled")
        primitive.def_abstract_eval(lambda x: x)
        mlir.register_lowering(primitive, mlir.lower_fun(lambda x, g=gain: g * x, False))
        forget()
        assert_close(jg.predict(nnx.Sequential(lambda x, p=primitive: p.bind(x)), X), gain * X)


def test_a_loaded_programs_results_have_the_same_types():
    x = np.ones((1, 4), np.float32)
    made = compiled(jitted(lambda x: x + 1).trace(x).lower(), {})
    assert jax.typeof(pickle.loads(pickle.dumps(made))(x)) == jax.typeof(made(x))
