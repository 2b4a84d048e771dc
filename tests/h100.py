"""Every kind of program compiles for an H100, within its memory budget. `make h100` runs this.

XLA's CUDA plugin compiles without a card. So the public functions take their path for an
accelerator, at the sizes that users get, and hear that compiler's own account of each program's
memory. The programs cannot run, and give ones. What they compute is tested on the CPU.

pytest does not collect this file by itself. The plugin must be on the path, and beside a JAX
that looks for a card it prints a traceback in every process.
"""

import ast
import collections
import dataclasses
import functools
import sys
import threading
import traceback
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxgrad as jg
from jaxgrad._data import resident
from jaxgrad._door import prepare
from jaxgrad._engine import placement, probe, programs
from jaxgrad._gradients import influence, sums
from tests.helpers import ROOT, table

torch = pytest.importorskip("torch")
nn = torch.nn

LIMITS = placement.ACCELERATOR

# A `GpuTargetConfigProto`, with the limits of the SXM card.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 minor: 0 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 85000000000  memory_bandwidth: 3350000000000
}
"""


@functools.cache
def cards(count):
    found = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x2")
    return Mesh(found.devices[:count], "rows")


def cpus():
    """These hold the arrays of two cards."""
    return Mesh(jax.devices("cpu")[:2], "rows")


def to_cards(sharding):
    return NamedSharding(cards(sharding.num_devices), sharding.spec)


def on_cards(tree):
    """Each array as its shape and dtype, laid out on the cards as it is on the CPU's devices."""
    shardings = [getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(tree)]
    mesh = cards(max((each.num_devices for each in shardings if each), default=1))

    def move(leaf):
        if isinstance(leaf, NamedSharding):
            return to_cards(leaf)
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct):
            return leaf  # A static argument.
        spec = getattr(getattr(leaf, "sharding", None), "spec", PartitionSpec())
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, spec))

    return jax.tree.map(move, tree)


class Built(NamedTuple):
    """A program as the H100's compiler made it."""

    callers: list[traceback.FrameSummary]
    """In the library, from the innermost that knows what the program is for."""
    text: str
    working_bytes: int
    """On each card, as are the two below."""
    argument_bytes: int
    result_bytes: int

    @property
    def maker(self):
        return f"{Path(self.callers[0].filename).stem}.{self.callers[0].name}"


# The library, turned to the H100.

BUILT = []


def compile_and_note(lowered, options, compiled=programs.compiled):
    program = compiled(lowered, options)
    plumbing = "programs.py", "cache.py", "waiting.py"
    callers = [
        frame
        for frame in reversed(traceback.extract_stack())
        if frame.filename.startswith(str(ROOT / "jaxgrad"))
        and not frame.filename.endswith(plumbing)
    ]
    memory = program.compiled.memory_analysis()
    sizes = program.working_bytes(), memory.argument_size_in_bytes, memory.output_size_in_bytes
    BUILT.append(Built(callers, program.compiled.as_text(), *sizes))
    return Pretence(program.compiled)


class Pretence(programs.Executable):
    """Gives ones, which pass for finite losses, row numbers and so on. The probe finds nothing."""

    def __call__(self, *args):
        def made_up(shape, sharding):
            place = NamedSharding(cpus(), sharding.spec) if sharding.num_devices > 1 else None
            return jax.device_put(np.full(shape.shape, value, shape.dtype), place)

        value = 0 if isinstance(self.compiled.out_info, probe._Findings) else 1
        return jax.tree.map(made_up, self.compiled.out_info, self.compiled.output_shardings)


TRACING = threading.local()


def named_sharding(mesh, spec):
    """A placement's sharding, which within a program's trace must be that of the cards."""
    return NamedSharding(cards(mesh.size) if getattr(TRACING, "is_on", False) else mesh, spec)


class InsteadOfTheCpu:
    """In place of `programs.jitted`."""

    def __init__(self, function, out, jitted=programs.jitted):
        self._jitted = jitted(function, jax.tree.map(to_cards, out))

    def trace(self, *args):
        TRACING.is_on = True
        try:
            return self._jitted.trace(*on_cards(args))
        finally:
            TRACING.is_on = False


class BesideTheCpu:
    """A jitted function whose results are needed, so that it also runs on the CPU."""

    def __init__(self, jitted, options=()):
        self._jitted, self._options, self.seen = jitted, dict(options), set()

    def __call__(self, *args, **kwargs):
        self._compile(args, kwargs)
        return self._jitted(*args, **kwargs)

    def trace(self, *args):
        self._compile(args, {})
        return self._jitted.trace(*args)

    def _compile(self, args, kwargs):
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(args)):
            return
        traced = self._jitted.trace(*on_cards(args), **kwargs)
        if traced.jaxpr not in self.seen:  # JAX keeps a trace for each set of shapes.
            self.seen.add(traced.jaxpr)
            compile_and_note(traced.lower(), self._options)


@pytest.fixture(scope="module", autouse=True)
def helpers():
    """Turns the library to the H100. Gives its small programs that are plain `jax.jit`s."""
    from jaxgrad._torch import comparison

    def checking(function):
        return BesideTheCpu(jitted(function), comparison._QUICK_COMPILE)

    jitted, found = programs.jitted, {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXGRAD_CACHE_DIR", "")
        patch.setattr(programs.PROGRAMS, "_slots", collections.OrderedDict())
        patch.setattr(resident, "HOST_PLATFORMS", set())
        patch.setattr(placement, "NamedSharding", named_sharding)
        patch.setattr(programs, "_is_for_cpu", lambda args: False)
        patch.setattr(programs, "jitted", InsteadOfTheCpu)
        patch.setattr(programs, "compiled", compile_and_note)
        patch.setattr(comparison, "jitted", checking)
        for module in [each for name, each in sys.modules.items() if name.startswith("jaxgrad.")]:
            for name, value in list(vars(module).items()):
                if isinstance(value, jax.stages.Wrapped) and value.__module__.startswith("jaxgrad"):
                    found[f"{module.__name__}.{name}"] = helper = BesideTheCpu(value)
                    patch.setattr(module, name, helper)
        yield found


# The work. Models are as shallow as will do, since compiling is most of the time.

X, Y = table(300, 14)
LABELS = np.arange(300) % 10
IMAGES = np.random.default_rng(0).random((300, 1, 28, 28), np.float32)
TOKENS = np.random.default_rng(0).integers(30_000, size=(300, 80))
SERIES = jg.Windows(np.resize(X, (2000, 4)), length=96, horizon=24)
CLASSES = {"loss": "cross_entropy"}


def mlp(inputs=14, outputs=1, **options):
    return jg.MLP(inputs, outputs, **{"depth": 1} | options, rngs=nnx.Rngs(0))


def grid():
    return jg.GridMLP(3, 1, resolution=512, depth=1, rngs=nnx.Rngs(0))


def cnn():
    layers = nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.MaxPool2d(8), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(576, 10))


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.lstm = nn.Embedding(30_000, 32), nn.LSTM(32, 32, batch_first=True)
        self.attention, self.head = (
            nn.MultiheadAttention(32, 4, batch_first=True),
            nn.Linear(32, 10),
        )

    def forward(self, tokens):
        x = self.lstm(self.words(tokens))[0]
        return self.head(self.attention(x, x, x)[0].mean(1))


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.EmbeddingBag(30_000, 16), nn.Linear(16, 10)

    def forward(self, tokens):
        return self.head(self.words(tokens))


class Rounding(nn.Linear):
    def forward(self, x):
        return super().forward(x.bfloat16().float())


def narrow_words():
    """Its factors are tiny beside the products of two rows."""
    return nnx.Sequential(nnx.Embed(30_000, 2, rngs=nnx.Rngs(0)), lambda x: x.sum(axis=(1, 2)))


def large_images():
    """Only a few rows fit in a chunk, though their factors are small."""
    pool = lambda x: jnp.tanh(x).mean(axis=(1, 2))
    return nnx.Sequential(nnx.Conv(1, 32, (3, 3), rngs=nnx.Rngs(0)), pool)


def forecaster():
    flat = lambda x: x.reshape(len(x), -1)
    layers = nnx.Sequential(flat, mlp(96 * 4, 24 * 4), lambda y: y.reshape(-1, 24, 4))
    return jg.standardized(layers, SERIES, per_window=True)


def fit(model, *data, **options):
    return jg.fit(model, *data, **{"epochs": 1, "optimizer": optax.sgd(0.1)} | options)


def padded():
    rngs, pool = nnx.Rngs(0), lambda x: x.sum(axis=1)
    layers = pool, nnx.BatchNorm(14, rngs=rngs), nnx.Linear(14, 1, rngs=rngs)
    fit(nnx.Sequential(*layers), jg.Padded([X[:3], X[3:6], X[:5]]), Y[:3])


def auc():
    with pytest.warns(match="the same label"):  # The labels too come back as ones.
        fit(mlp(outputs=10), X, LABELS, validation=range(20), metrics=["auc"], **CLASSES)


def masked():
    jg.losses(mlp(outputs=14), X, X, loss=jg.Masked("mse"))
    with pytest.raises(ValueError, match="cannot leave them out"):  # Ones do not add up.
        jg.losses(mlp(outputs=14), X, X, loss=jg.Masked(optax.l2_loss))


def mixed_rows():
    root = lambda output, y: (output[:, 0] - y).square().mean().sqrt()
    fit(mlp(), X, Y, loss=root, validation=(X, Y), metrics={"root": root})


def adamw():
    net = nn.Sequential(nn.Linear(14, 64), nn.ReLU(), nn.Linear(64, 1))
    fit(net, X, Y, optimizer=torch.optim.AdamW(net.parameters()))


def loader():
    rows = torch.utils.data.TensorDataset(torch.as_tensor(X), torch.as_tensor(Y))
    return torch.utils.data.DataLoader(rows, 256)


def stack():
    models = [nnx.clone(model) for model in [mlp(width=4096)] * 64]
    jg.fit_many(models, X, Y, epochs=1, validation=(X, Y), stack=True)


def tree():
    jg.losses(jg.fit_tree(lambda rngs: mlp(), X, Y, max_depth=0, epochs=1), X, Y)


def careful_norms():
    """Ones are never out of range, so this rare pass must be asked for."""
    influence._norm_pass(prepare(mlp(), X, Y, "mse"), None, None)


def variance():
    """Nor do they agree so closely that the noise scale takes a second pass."""
    job = prepare(mlp(), X, Y, "mse")
    mean = job.network.parameters(None).get(job.network.leaves)
    sums._variance(dataclasses.replace(job, argument=mean), None, None)


PRIVACY = jg.Privacy(clip=1.0, delta=1e-5, noise=1.0)
SLOPE = jg.Objective(lambda model, x, y: jax.grad(lambda x: model(x).sum())(x) ** 2)

WORK = {
    "predict, many outputs": lambda: jg.predict(mlp(outputs=50_000), X),
    "losses, many classes": lambda: jg.losses(mlp(outputs=50_000), X, LABELS, **CLASSES),
    "norms": lambda: jg.grad_norms(mlp(depth=5), X, Y, by_param=True),
    "norms, a wide layer": lambda: jg.grad_norms(mlp(width=50_000), X, Y),
    "careful norms": careful_norms,
    "expected norms": lambda: jg.expected_grad_norms(mlp(), X, loss=nn.BCELoss()),
    "grads": lambda: jg.grads(mlp(), X, Y),
    "sum": lambda: jg.grad_sum(mlp(), X, Y),
    "clipped sum": lambda: jg.grad_sum(cnn(), IMAGES, LABELS, clip=1.0, **CLASSES),
    "moments": lambda: jg.grad_moments(narrow_words(), TOKENS, Y),
    "true Fisher": lambda: jg.grad_moments(mlp(outputs=40), X, **CLASSES),
    "variance": variance,
    "dot": lambda: jg.grad_dot(mlp(), X, Y, direction=jg.grad_sum(mlp(), X, Y)),
    "kernel, embeddings": lambda: jg.grad_kernel(narrow_words(), TOKENS),
    "kernel, large images": lambda: jg.grad_kernel(large_images(), np.ones((3, 256, 256, 1))),
    "influence": lambda: jg.influence(mlp(), X, Y, on=(X, Y)),
    "self-influence": lambda: jg.influence(mlp(), X, Y, method="dot"),
    "lcmd": lambda: jg.select(mlp(), np.tile(X, (250, 1)), 3, labeled=[0]),
    "coreset, sketched": lambda: jg.select(mlp(), X, 3, method="coreset", sketch=512),
    "badge": lambda: jg.select(mlp(outputs=10), X, 3, method="badge", **CLASSES),
    "bait": lambda: jg.select(mlp(), X, 3, labeled=[0], method="bait", loss="mse"),
    "entropy": lambda: jg.select(mlp(outputs=10), X, 3, method="entropy", **CLASSES),
    "fit": lambda: jg.fit(mlp(dropout=0.1), X, Y, epochs=1, validation=(X, Y), metrics=["mae"]),
    "badge, a user's loss": lambda: jg.select(mlp(), X, 3, method="badge", loss=optax.l2_loss),
    "fit, auc": auc,
    "a masked loss": masked,
    "a loss that mixes rows": mixed_rows,
    "an objective": lambda: fit(mlp(batch_norm=False), X, Y, loss=SLOPE),
    "samples": lambda: jg.predict(mlp(dropout=0.1), X, samples=50),
    "bald": lambda: jg.select(jg.Ensemble([mlp(), mlp()]), X, 3, method="bald", loss="mse"),
    "posterior": lambda: jg.posterior_variance(mlp(), X, labeled=[0], noise=1),
    "standardized, resident rows": lambda: jg.standardized(mlp(), jnp.asarray(X), Y),
    "PyTorch's AdamW": adamw,
    "fit, a loader": lambda: jg.fit(mlp(), loader(), epochs=1),
    "fit, padded rows": padded,
    "stack": stack,
    "windows": lambda: (fit(forecaster(), SERIES), SERIES.batch([0])),
    "calibrated": lambda: jg.calibrated(mlp(outputs=3), X, Y, quantiles=[0.3, 0.5, 0.7]),
    "tree": tree,
    "a grid, fit": lambda: fit(grid(), np.abs(np.sin(X[:, :3])), Y),
    "a grid, norms": lambda: jg.grad_norms(grid(), np.abs(np.sin(X[:, :3])), Y),
    "a chain of layers": lambda: jg.from_torch(nn.Sequential(nn.Linear(14, 1), nn.ReLU())),
    "rounding": lambda: jg.predict(Rounding(14, 1), X),
    "cnn, norms": lambda: jg.grad_norms(cnn(), IMAGES, LABELS, **CLASSES),
    "cnn, fit": lambda: fit(cnn(), IMAGES, LABELS, **CLASSES),
    "lstm and attention": lambda: jg.grad_norms(Reader(), TOKENS, LABELS, **CLASSES),
    "embedding bag": lambda: jg.grad_norms(Bag(), TOKENS, LABELS, **CLASSES),
    "cnn, private": lambda: fit(cnn(), IMAGES, LABELS, privacy=PRIVACY, **CLASSES),
    "two cards, fit": lambda: fit(mlp(), X, Y, mesh=cpus()),
    "two cards, lcmd": lambda: jg.select(mlp(), X, 3, mesh=cpus()),
}


@functools.cache
def programs_of(name):
    """Those that no earlier work has compiled."""
    before = len(BUILT)
    WORK[name]()
    return BUILT[before:]


def made_by(maker, name):
    (program,) = (each for each in programs_of(name) if each.maker == maker)
    return program


@pytest.mark.parametrize("name", WORK)
def test_it_compiles_within_its_budget(name):
    assert programs_of(name)
    for each in programs_of(name):
        is_stack = each.maker.startswith("stack.")
        budget = LIMITS.stack_step_bytes if is_stack else LIMITS.chunk_bytes
        assert each.working_bytes + each.result_bytes <= budget, each.maker
        # A card hands such a loop's count to the host at every turn. Only training accepts that.
        if not is_stack and not each.maker.startswith("driver."):
            loops = [line for line in each.text.splitlines() if " while(" in line]
            assert all("known_trip_count" in loop for loop in loops), each.maker


@pytest.mark.parametrize("name", ["lcmd", "two cards, lcmd"])
def test_picking_does_not_copy_the_pool(name):
    picker = made_by("loops.calls", name)
    assert picker.working_bytes < picker.argument_bytes / 2


def test_a_cast_to_bfloat16_and_back_is_kept():
    assert "bf16[" in made_by("passes._compile", "rounding").text


def test_the_work_reaches_every_place_that_compiles(helpers):
    """A new kind of program needs a line in `WORK`."""
    callers = [frame for name in WORK for each in programs_of(name) for frame in each.callers]
    compilers = {"compile_now", "call_compiled", "check_program", "Pass"}
    compilers |= {"example_pass", "examples_pass"}
    missed = [name for name, helper in helpers.items() if not helper.seen]
    for path in set((ROOT / "jaxgrad").rglob("*.py")) - {Path(programs.__file__)}:
        reached = {frame.lineno for frame in callers if frame.filename == str(path)}
        for function in ast.walk(ast.parse(path.read_text())):
            if not isinstance(function, ast.FunctionDef):
                continue
            calls = [node for node in ast.walk(function) if isinstance(node, ast.Call)]
            names = {getattr(each, "id", "") for call in calls for each in [call.func, *call.args]}
            lines = range(function.lineno, function.end_lineno + 1)
            if names & compilers and reached.isdisjoint(lines):
                missed.append(f"{path.name}: {function.name}")
    assert not missed
