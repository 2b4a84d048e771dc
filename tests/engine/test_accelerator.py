"""What a GPU does otherwise than a CPU, acted out on the CPU. tests/h100.py has its compiler."""

import math
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._data import resident
from jaxgrad._door import prepare
from jaxgrad._engine import forward, passes
from jaxgrad._engine.feed import Residence
from jaxgrad._engine.placement import Placement
from tests.helpers import assert_close, mlp, slow_except, table

X, Y = table(40)
GIB = 2**30


@pytest.fixture
def full_size(monkeypatch):
    """Takes the default device for an accelerator, with the limits that users have."""
    monkeypatch.setattr(resident, "HOST_PLATFORMS", set())


# Sums in no fixed order.

WORDS = np.random.default_rng(0).normal(size=(50, 16)).astype(np.float32)
BAGS = np.random.default_rng(1).integers(50, size=(12, 2000))


class Bag(nnx.Module):
    """Adds up each row's words in another order at every call, as a GPU's scatter-add does."""

    def __init__(self, dtype=jnp.float32, after=lambda y: y):
        self.head, self.after = nnx.Linear(16, 2, dtype=dtype, rngs=nnx.Rngs(0)), after

    def __call__(self, ids):
        def add(ids):
            shuffled = orders.permuted(np.asarray(ids, int), axis=-1)
            return WORDS[shuffled].astype(self.head.dtype).cumsum(axis=-2)[..., -1, :].astype("f4")

        orders, sums = np.random.default_rng(0), jax.ShapeDtypeStruct((len(ids), 16), np.float32)
        x = jax.pure_callback(add, sums, ids, vmap_method="expand_dims") / ids.shape[1]
        return self.after(self.head(x).astype(jnp.float32))


@pytest.mark.parametrize(
    ("dtype", "words"), [("float32", 2000), pytest.param("bfloat16", 20, marks=pytest.mark.slow)]
)
def test_sums_in_another_order_are_no_mixing(dtype, words, accelerator):
    model, bags = Bag(dtype), BAGS[:, :words]
    x = WORDS[bags].mean(axis=1, dtype=np.float64)
    errors = x @ model.head.kernel[...] - 1  # The gradient of their mean square is e (x, 1)^T.
    expected = np.linalg.norm(errors, axis=1) * np.sqrt(np.square(x).sum(axis=1) + 1)
    norms = jg.grad_norms(model, bags, np.ones((12, 2))).norm
    assert_close(norms, expected, 1e-4 if dtype == "float32" else 3e-2)
    assert jg.predict(model, bags[[0] * 12]).shape == (12, 2)  # No spread, and no warning.


MIXINGS = {
    "weak": (jnp.float32, lambda y: y + 0.01 * y.mean(0)),
    "under an offset": (jnp.float32, lambda y: y - y.mean(0) + 1000),
    "beside infinity": (jnp.float32, lambda y: (y - y.mean(0)).at[:, 0].set(jnp.inf)),
    "in bfloat16": (jnp.bfloat16, lambda y: y - y.mean(0)),
    "of integers": (jnp.float32, lambda y: y.argsort(0)),
}


@pytest.mark.parametrize("case", slow_except(["weak"], MIXINGS))
def test_mixing_is_still_found_among_such_sums(case, accelerator):
    with pytest.warns(UserWarning, match="affect each other"):
        jg.predict(Bag(*MIXINGS[case]), BAGS[:, :20])


# Chunks and blocks.


def failing_compiler(monkeypatch, message, most_rows):
    def compile_now(function, leaves, operands, block, *args, **options):
        if block[0].shape[1] > most_rows:
            raise jax.errors.JaxRuntimeError(message)
        return real(function, leaves, operands, block, *args, **options)

    real = passes.compile_now
    monkeypatch.setattr(passes, "compile_now", compile_now)


OUT_OF_MEMORY = [
    "INTERNAL: Autotuning failed for HLO: %gemm_fusion with error: Out of memory while trying",
    "INTERNAL: Autotuning failed for HLO: %cudnn-conv with error: NOT_FOUND: No valid config found",
    "RESOURCE_EXHAUSTED: Failed to allocate request for 24.41GiB",
    "INTERNAL: CUDA_ERROR_OUT_OF_MEMORY: out of memory",
]


@pytest.mark.parametrize("message", slow_except(OUT_OF_MEMORY[:1], OUT_OF_MEMORY))
def test_a_chunk_shrinks_until_the_compiler_has_room(message, full_size, own_programs, monkeypatch):
    failing_compiler(monkeypatch, message, most_rows=10_000)
    model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
    assert_close(jg.predict(model, X), X @ np.asarray(model.kernel[...]))
    with pytest.raises(jax.errors.JaxRuntimeError):  # The caller's own size is kept.
        jg.predict(model, X, chunk_size=10_001)


def test_other_failures_of_the_compiler_are_raised(full_size, own_programs, monkeypatch):
    failing_compiler(monkeypatch, "INTERNAL: ptxas exited", most_rows=10_000)
    with pytest.raises(jax.errors.JaxRuntimeError, match="ptxas"):
        jg.predict(nnx.Linear(3, 1, rngs=nnx.Rngs(0)), X)


def test_a_block_is_one_chunk_unless_the_caller_chose_its_size(full_size):
    job = prepare(mlp(depth=1, width=5000, batch_norm=False), X)
    automatic, chosen = forward.prediction_pass(job), forward.prediction_pass(job, 32)
    assert automatic.block_rows == automatic.chunk_size < job.placement.limits.block_rows
    assert (chosen.chunk_size, chosen.block_rows) == (32, job.placement.limits.block_rows)


# The card's memory.


class Card:
    platform = "gpu"

    def __init__(self, stats, **attributes):
        vars(self).update(attributes, memory_stats=lambda: stats)


@pytest.mark.parametrize(
    ("card", "free"),
    [
        (Card({"bytes_limit": 6 * GIB, "bytes_in_use": 2 * GIB}), 4 * GIB),
        (Card(None, device_memory_bytes_limit=8 * GIB), 5 * GIB),
        (Card({"bytes_limit": 0, "bytes_in_use": 0}, device_memory_bytes_limit=8 * GIB), 5 * GIB),
        (Card(None), math.inf),
    ],
)
def test_the_hosts_memory_is_never_taken_for_the_cards(card, free, monkeypatch):
    def gibibyte_on(device):
        sharding = types.SimpleNamespace(device_set={device}, shard_shape=lambda shape: shape)
        return types.SimpleNamespace(shape=(GIB // 4,), dtype=np.dtype("f4"), sharding=sharding)

    monkeypatch.setattr(Placement, "devices", [card])
    monkeypatch.setattr(jax, "live_arrays", lambda _: [gibibyte_on(card), gibibyte_on("another")])
    assert Placement().free_bytes() == free


def test_rows_are_not_copied_to_a_card_of_unknown_size(monkeypatch):
    rows = prepare(mlp(), X).rows
    monkeypatch.setattr(Placement, "devices", [Card(None)])
    monkeypatch.setattr(jax, "live_arrays", lambda _: [])
    assert Residence().place(rows, Placement()) is rows
