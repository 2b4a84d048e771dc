"""A module as it is now: its graph, read and checked only when it computes something new.

Trained weights go back the same way, into the module itself or into a copy.
"""

import contextlib
import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Hashable, Iterable
from typing import Literal, NamedTuple, TypeVar

import jax
import numpy as np
import torch
from torch import nn

from jaxgrad._aten.ir import Definition, GraphInput
from jaxgrad._aten.model import Graph, arrays_of, definition_of, graph_with
from jaxgrad._aten.ops.dtypes import narrowed
from jaxgrad._aten.traits import id_limits
from jaxgrad._base import checks, waiting
from jaxgrad._base.cache import Cache, LastingCache
from jaxgrad._base.types import Array
from jaxgrad._data import resident
from jaxgrad._data.columns import to_numpy
from jaxgrad._engine.keys import digest
from jaxgrad._models.hidden_state import doubt_about
from jaxgrad._models.layers import default_float
from jaxgrad._models.outputs import PREDICTIONS, Choice, Chosen, Output, Place, places_in
from jaxgrad._torch import batches, modules, read
from jaxgrad._torch.batches import TorchBatch
from jaxgrad._torch.check import (
    ModeCheck,
    TorchResult,
    encoders_with_fast_paths,
    refuse_fast_path,
    refuse_mixing_rows,
    refuse_state,
)
from jaxgrad._torch.comparison import Outcome
from jaxgrad._torch.errors import Refusal, SeveralOutputs, refusal
from jaxgrad._torch.example import ExampleInput
from jaxgrad._torch.modules import (
    UserModule,
    refuse_opaque,
    refuse_overflow,
    source_of,
    warn_of_shared_memory,
)
from jaxgrad._torch.read import Evidence, Premises, naming_mode
from jaxgrad._torch.record import Precedent, Recording, record, repeated, returned_by
from jaxgrad._torch.sandbox import Sandbox

T = TypeVar("T")

_Recordings = dict[bool, Recording]
"""Of the example, by `training`."""

_SAME_ARCHITECTURE = "Pass a module of the architecture that the model was converted from."
_CURE_FOR_A_LOSS = (
    "It is called as loss(output, target) on a batch, with the targets in their own shape and "
    "dtype. The outputs that it is tried on lie between 0 and 1."
)
_WRONG_DERIVATIVES = (
    "Under a second derivative, PyTorch's own gradient is wrong through LayerNorm, and through "
    "BatchNorm in training mode. Take those out, or use RMSNorm or GroupNorm. Otherwise look for a "
    "use of `.data`, or of a tensor before its requires_grad_()."
)


class _Conversion(NamedTuple):
    """What is kept of a reading. It goes to disk, so it holds none of the user's arrays."""

    definition: Definition
    digests: dict[str, str]
    """Of the constants that each recording brings along, by path."""
    literals: dict[str, np.ndarray]
    """The other constants, such as the 1 in `h[:, 0] = 1`."""
    premises: dict[bool, Premises]
    evidence: dict[bool, Hashable]
    """How they stood."""


_CONVERSIONS = LastingCache(64, doing="reading the module")
_LATEST = Cache(64)
"""For modules of one outline, the recordings that the next call is likely to repeat."""
_PASSED = LastingCache(128, doing="checking the module")


def graph_of(
    module: nn.Module,
    example: ExampleInput,
    *,
    training: bool,
    batch_size: int | None = None,
    stands_in: bool = False,
    choose: Choice = PREDICTIONS,
) -> Graph:
    """The module with a copy of its present weights, in evaluation mode.

    Args:
        module: Is left as it was.
        example: Any number of rows, as an array or as a dict of forward's keywords.
        training: Whether to read training mode too.
        batch_size: What it will be trained at, if that is known.
        stands_in: Whether it is made anew for each call. Its weights then stay on the module's
            accelerator. That pins them there, which a model of the user's own must not be.
        choose: Picks the outputs that the graph computes.
    """
    source = dataclasses.replace(
        source_of(module), batch_size=batch_size, is_sampled=choose.is_sampled
    )
    refuse_opaque(source)
    # Most modules leave no choice, and are spared the calls that find all that they return.
    with contextlib.suppress(SeveralOutputs):
        usual = dataclasses.replace(source, takes_logits=choose.takes_logits)
        return _graph_of(usual, example, training=training, stands_in=stands_in)
    with modules.isolated(), waiting.stage("reading the module"):
        returned = _in_each_mode(returned_by, source, example, training=training)
    chosen = {mode: Chosen.of(each, choose) for mode, each in returned.items()}
    source = dataclasses.replace(source, chosen=chosen)
    return _graph_of(source, example, training=training, stands_in=stands_in)


def graph_of_loss(module: nn.Module, example: ExampleInput) -> Graph:
    """For a module that makes a scalar of its inputs `output` and `target`."""
    scalar = Chosen((Output(Place(), None, (), "float32"),), None)
    source = dataclasses.replace(source_of(module), chosen={False: scalar}, is_loss=True)
    refuse_opaque(source)
    return _graph_of(source, example, training=False, stands_in=False)


def graph_of_objective(source: UserModule, example: ExampleInput, *, training: bool) -> Graph:
    """For a module whose `call` gives a loss for each row."""
    refuse_opaque(source)
    return _graph_of(source, example, training=training, stands_in=True)


def first_call(source: UserModule, example: ExampleInput) -> ExampleInput | None:
    """The rows that an Objective first calls its module on. None if it calls only parts of it."""
    calls: list[tuple[tuple, dict]] = []

    def run(source: UserModule, batch: TorchBatch, *, training: bool) -> None:
        calls.clear()
        sandbox = Sandbox(source, modules.tensors_of(source), source.dtype, training=training)
        note = lambda _, *arguments: calls.append(arguments)
        sandbox.module.register_forward_pre_hook(note, with_kwargs=True)
        sandbox.call(batch)

    with modules.isolated():
        _on_first_form(run, source, example)
    if not calls:
        return None
    args, named = calls[0]
    if len(args) == 1 and not named:
        if isinstance(args[0], torch.Tensor):
            return to_numpy("x", args[0])
        named = args[0]  # One dict.
    else:
        named |= zip(inspect.signature(source.module.forward).parameters, args, strict=False)
    return {name: to_numpy(name, x) for name, x in named.items() if isinstance(x, torch.Tensor)}


def _graph_of(
    source: UserModule, example: ExampleInput, *, training: bool, stands_in: bool
) -> Graph:
    with modules.isolated(), waiting.stage("reading the module"):
        outline, likeliest = _outline(source), next(batches.forms(example, source.dtype))
        latest = _LATEST.get((outline, batches.form_of(likeliest)), dict[bool, Precedent])
        for _ in range(2):  # The first call may fill a cache of the forward's own.
            # Even a known module runs again, since anything that it reads may have changed.
            recordings = _repeat(source, likeliest, latest, training=training)
            recordings = recordings or _in_each_mode(record, source, example, training=training)
            if found := _conversion_of(source, outline, recordings):
                break
        else:
            raise refusal(
                f"a {type(source.module).__name__} that does something else each time it is called",
                "A graph would keep one call for good. Draw with torch, and only in training mode.",
            )
        conversion, recorded = found
        for mode, each in recordings.items():
            # A rehearsal has no values, so it can stand in only where the forward reads none.
            needs_values = each.reads_values or conversion.premises[mode].settled
            is_plain = not (needs_values or each.second_call)
            if is_plain and batches.form_of(each.batch) == batches.form_of(likeliest):
                latest[mode] = Precedent(each.script, each.reached, each.key)
        # What is kept holds only digests of the user's constants. Their values are this call's.
        constants = conversion.literals | {p: recorded[d] for p, d in conversion.digests.items()}
        arrays: dict[str, Array] = {**constants}
        for path, tensor in source.tensors.items():
            copied = _copy_on_device(tensor) if stands_in else None
            arrays[path] = _on_host(path, tensor) if copied is None else copied
    # Outside `isolated()`, which a check enters for itself, since it may be put off.
    for mode, premises in conversion.premises.items():
        decided = source.with_answers(premises.answers)
        check = ModeCheck(decided, recordings[mode].batch, conversion.definition, constants, mode)
        # Evaluation mode may read what a call in training mode has left behind.
        evidence = conversion.evidence[mode], conversion.evidence[False]
        _require_passed(check, (outline, mode, evidence, check.key))
    if doubts := [path for each in recordings.values() for path in each.doubts]:
        checks.warn(doubt_about(doubts))
    trained = [(p, t) for p, t in source.tensors.items() if t.requires_grad and t.numel()]
    warn_of_shared_memory(trained, "To tie them, assign one Parameter to both.")
    return graph_with(conversion.definition, arrays)


def write_back(graph: Graph, module: nn.Module) -> None:
    """Copies what training changed into the module's own tensors, so that its optimizer works."""
    source, arrays = source_of(module), arrays_of(graph)
    with modules.isolated():
        # Not only what this graph trains: `on_epoch` may have frozen a layer in mid-run.
        _write(graph, source, [path for path in source.tensors if path in arrays])


def copy_like(graph: Graph, like: nn.Module) -> nn.Module:
    """Gives a graph's weights to a copy of a module, and checks that the two then agree."""
    definition, arrays = definition_of(graph), arrays_of(graph)
    constants = {
        t.path: np.asarray(arrays[t.path]) for t in definition.tensors if t.kind == "constant"
    }
    paths = [path for path in arrays if path not in constants]
    refuse_opaque(source_of(like))
    source = source_of(modules.duplicate(like))
    with modules.isolated():
        if lacking := [path for path in source.tensors if path not in paths]:
            what = f"this model, which lacks the {lacking[0]!r} of `like`"
            raise refusal(what, _SAME_ARCHITECTURE)
        _write(graph, source, paths)
        batch = _made_up_batch(definition, source)
        # `like` keeps its own dropout and momentum, so training mode is not compared.
        try:
            if (form := definition.evaluation.form) is not None:
                theirs = {o.place: o for o in returned_by(source, batch, training=False).outputs}
                if lacking := [str(place) for place in places_in(form) if place not in theirs]:
                    raise refusal(
                        f"this model, whose {lacking[0]} `like` lacks", _SAME_ARCHITECTURE
                    )
                chosen = Chosen(tuple(theirs[place] for place in places_in(form)), form)
                source = dataclasses.replace(source, chosen={False: chosen})
            check = ModeCheck(source, batch, definition, constants, training=False)
            runs = check.in_torch()
            found = check.difference(runs, check.in_jax(runs))
        except (RuntimeError, TypeError, IndexError) as error:
            found = f"the rows that they take ({error})"
    if found:
        what = f"this model: with the same weights, it and `like` differ in {found}"
        raise refusal(what, _SAME_ARCHITECTURE)
    source.module.eval()
    return source.module


def _conversion_of(
    source: UserModule, outline: Hashable, recordings: _Recordings
) -> tuple[_Conversion, dict[str, np.ndarray]] | None:
    """With the recorded constants. None if the forward would not do the same again."""

    # For this call alone: evidence runs the forward, and is asked for several times.
    @functools.cache
    def evidence_for(premises: Premises, training: bool) -> Evidence:
        return read.evidence_for(premises, source, recordings[training], training=training)

    def arrays_for(premises: dict[bool, Premises]) -> dict[str, np.ndarray]:
        return {
            k: a for mode, p in premises.items() for k, a in evidence_for(p, mode).arrays.items()
        }

    def keys_for(premises: dict[bool, Premises]) -> dict[bool, Hashable]:
        return {mode: evidence_for(each, mode).key for mode, each in premises.items()}

    def convert() -> _Conversion | Literal[False]:
        # A second recording shows a forward that varies by itself, before a graph of it is kept.
        for mode, recording in recordings.items():
            if record(source, recording.batch, training=mode).key != recording.key:
                return False  # Not None, which the cache takes for a miss.
        definition, constants, premises = read.read(source, recordings)
        digests = {path: digest(array) for path, array in constants.items()}
        recorded = arrays_for(premises)
        digests = {path: each for path, each in digests.items() if each in recorded}
        literals = {path: array for path, array in constants.items() if path not in digests}
        return _Conversion(definition, digests, literals, premises, keys_for(premises))

    key: Hashable = outline, *(each.key for each in recordings.values())
    while conversion := _CONVERSIONS.get(key, convert):
        evidence = keys_for(conversion.premises)
        if evidence == conversion.evidence:
            return conversion, arrays_for(conversion.premises)
        key = key, *evidence.values()  # It was read from a sibling, which the example cannot tell.
    return None


def _outline(source: UserModule) -> Hashable:
    """What a recording leaves out."""
    tensors = [
        (path, tuple(t.shape), t.dtype, t.requires_grad, path in source.parameters)
        for path, t in source.tensors.items()
    ]
    layers = list(source.layers), source.aliases, encoders_with_fast_paths(source)
    kind = [(each, each.weights) for each in source.chosen.values()], source.is_loss
    return repr((tensors, layers, kind, torch.__version__, torch.get_default_dtype()))


def _require_passed(check: ModeCheck, key: Hashable) -> None:
    """The check may be put off, so that JAX's side compiles on a thread beside the work itself."""
    source, batch, training = check.source, check.batch, check.training

    def start() -> waiting.Verdict:
        with modules.isolated():
            with naming_mode(training=training):
                refuse_state(source, batch, training=training)
            # Rows may mix in training mode, as BatchNorm makes them do.
            if not training:
                refuse_mixing_rows(source, batch)
                refuse_fast_path(source, batch)
            runs = check.in_torch()
        return waiting.Verdict(lambda: check.in_jax(runs), functools.partial(judge, runs))

    def judge(runs: list[TorchResult], outcomes: list[Outcome | str]) -> None:
        with modules.isolated():
            found = check.difference(runs, outcomes)
        if found and source.is_objective:
            raise refusal(
                f"the Objective: its graph differs from it in {found}", _WRONG_DERIVATIVES
            )
        if found:
            raise refusal(
                f"this {type(source.module).__name__}: its graph differs from it in {found}",
                "A graph misses what is done behind torch's back, as through `.data`, and rounds "
                "arithmetic on halves otherwise. Take that out of forward, or write an nnx.Module.",
            )
        # Only a pass is kept, so a module that has failed is checked again.
        _PASSED.get(key, lambda: True)

    if not _PASSED.holds(key):
        waiting.require(start, key)


def _repeat(
    source: UserModule, batch: TorchBatch, latest: dict[bool, Precedent], *, training: bool
) -> _Recordings | None:
    """`record` the quick way, which works if the module does what the latest one did."""
    recordings = {}
    for mode in (False, True) if training else (False,):
        recording = repeated(source, batch, latest[mode], training=mode) if mode in latest else None
        if recording is None:
            return None
        recordings[mode] = recording
    return recordings


def _in_each_mode(
    run: Callable[..., T], source: UserModule, example: ExampleInput, *, training: bool
) -> dict[bool, T]:
    """What `run(source, batch, training=)` gives, by `training`."""
    batch, result = _on_first_form(run, source, example)
    if not training:
        return {False: result}
    with naming_mode(training=True):
        return {False: result, True: _in_training(run, source, batch)}


def _in_training(run: Callable[..., T], source: UserModule, batch: TorchBatch) -> T:
    try:
        return run(source, batch, training=True)
    except Refusal:
        raise
    except Exception as error:  # The user's forward may raise anything.
        what = f"this {type(source.module).__name__}, which fails on the example ({error})"
        raise refusal(what, "Its forward must run on x alone.") from error


def _on_first_form(
    run: Callable[..., T], source: UserModule, example: ExampleInput
) -> tuple[TorchBatch, T]:
    """The first form of `example` that the module runs on, in evaluation mode."""
    failures: list[tuple[TorchBatch, Exception]] = []
    for batch in batches.forms(example, source.dtype):
        try:
            return batch, run(source, batch, training=False)
        except Refusal:
            raise
        except Exception as error:  # The user's forward may raise anything.
            failures.append((batch, error))
    # Integers that were meant as floats fail on their dtype first, which hides the real cause.
    telling = [] if source.is_loss else [f for f in failures if not _is_about_dtype(f[1])]
    batch, cause = (telling or failures)[0]
    given = ", ".join(f"{name} {tuple(x.shape)}" for name, x in batches.named(batch).items())
    if source.is_objective:
        raise refusal(
            f"the Objective, which fails on a batch of {given}: {cause}",
            "It is called as f(model, x, y), and for a PyTorch module is written in torch.",
        ) from cause
    raise refusal(
        f"this {type(source.module).__name__}, which fails on a batch of {given}: {cause}",
        _CURE_FOR_A_LOSS if source.is_loss else _cure_for(cause),
    ) from cause


def _cure_for(error: Exception) -> str:
    if isinstance(error, IndexError) and "index out of range in self" in str(error):
        return (
            "An id in the first rows is negative, or not below the size of its embedding. With "
            "ids up to n, an embedding needs n + 1 rows."
        )
    if "unexpected keyword" in str(error) or re.search(r"\bdict\b", str(error)):
        return (
            "A dict's entries are passed to forward by name, or as one dict if it names none. "
            'Give it an argument for each, or if one is the target, name that, as in y="label".'
        )
    return (
        "Pass rows as its forward takes them, with the batch axis first and ids as integers. "
        "Several inputs are a dict, by the names of forward's arguments."
    )


def _is_about_dtype(error: Exception) -> bool:
    return any(word in str(error) for word in ("dtype", "type (", "scalar type", "not implemented"))


def _made_up_batch(definition: Definition, source: UserModule) -> TorchBatch:
    """A graph keeps none of the rows that it was read on."""
    limits, generator = id_limits(definition), np.random.default_rng(0)

    def rows(input: GraphInput) -> torch.Tensor:
        shape, dtype = (batches.ROWS, *input.shape), getattr(torch, input.dtype)
        if dtype.is_floating_point:
            return torch.from_numpy(generator.random(shape)).to(source.dtype)
        # Other integers are masks, lengths or codes, and 1 suits most of those.
        low, high = (0, limits[input.name]) if input.name in limits else (1, 2)
        if dtype == torch.bool:  # True means padding in some masks and data in others.
            low = 0
        return torch.from_numpy(generator.integers(low, high, shape)).to(dtype)

    named = {each.name: rows(each) for each in definition.inputs}
    return named if definition.takes_keywords else named[definition.inputs[0].name]


def _on_host(path: str, tensor: torch.Tensor) -> np.ndarray:
    """It may share the module's memory. A graph makes its own copy."""
    array = to_numpy(path, tensor)
    if array.dtype == np.float64:
        rounded = narrowed(array, default_float())
        refuse_overflow(path, array, rounded, "float32", "Turn on jax_enable_x64.")
    return array


def _copy_on_device(tensor: torch.Tensor) -> jax.Array | None:
    """None if it must go through the host, where whatever is narrowed is checked."""
    if tensor.device.type in resident.HOST_PLATFORMS or not tensor.is_floating_point():
        return None
    dtype = getattr(torch, default_float().name)
    if tensor.dtype.itemsize > dtype.itemsize:
        return None
    try:  # A copy, since JAX takes its arrays never to change, and an optimizer writes in place.
        return resident.shared_with_jax(tensor.detach().to(dtype, copy=True))
    except RuntimeError:  # JAX has left PyTorch too little of the card.
        return None


def _as_tensor_like(tensor: torch.Tensor, array: Array) -> torch.Tensor | None:
    """A copy on the accelerator that `tensor` is on, if the values need no rounding."""
    if tensor.device.type in resident.HOST_PLATFORMS or not isinstance(array, jax.Array):
        return None
    if str(tensor.dtype) == f"torch.{array.dtype}":
        with contextlib.suppress(RuntimeError, BufferError):  # torch cannot reach it, or is full.
            # A copy, since JAX may free its array before PyTorch's stream has come to the write.
            return torch.from_dlpack(array).to(tensor.device, copy=True)
    return None


def _write(graph: Graph, source: UserModule, paths: Iterable[str]) -> None:
    """All or nothing. An element that still equals the module's own keeps its full precision."""
    arrays, changes = arrays_of(graph), []
    for path in paths:
        tensor, shape = source.tensors.get(path), arrays[path].shape
        if tensor is None or tensor.shape != shape:
            raise ValueError(f"The module has no tensor {path!r} of shape {shape}.")
        if (values := _as_tensor_like(tensor, arrays[path])) is not None:
            if not torch.equal(values, tensor):  # This also waits for the copy.
                changes.append((tensor, values))
            continue
        new, old = np.array(arrays[path]), to_numpy(path, tensor)
        is_same = narrowed(old, new.dtype) == new
        if is_same.all():
            continue
        values = torch.from_numpy(new)
        if values.dtype != tensor.dtype:
            values = torch.from_numpy(np.where(is_same, old, new)).to(tensor.dtype)
            cure = "Use the module's float() or double()."
            refuse_overflow(path, new, to_numpy(path, values), tensor.dtype, cure)
        changes.append((tensor, values))
    with torch.inference_mode():  # It may write to a parameter, and to a tensor made in that mode.
        for tensor, values in changes:
            tensor.copy_(values)
