"""What a file may say of a model, checked before anything is built from it.

msgspec checks the form of a recipe. The functions here check what no type can say: that its parts
fit each other and the file's arrays. Graphs have a file of their own.
"""

import math
import reprlib
import sys
from collections.abc import Mapping
from typing import Annotated, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from msgspec import UNSET, Meta, UnsetType

from jaxgrad._base.types import Array, Json
from jaxgrad._data.questions import Question
from jaxgrad._data.rows import Columns
from jaxgrad._files import container
from jaxgrad._models import tree
from jaxgrad._models.layers import ACTIVATIONS
from jaxgrad._scaling.plan import LAST, OBSERVED, PAST, InputScaling, ScalingPlan, WindowUnits

T = TypeVar("T")

Recipe: TypeAlias = dict[str, Json]
StackShape: TypeAlias = tuple[int, ...]
"""The leading axes that every array has inside a tree, one for each tree around it."""

MOST_AXES = 32
_MOST_SEGMENTS = 64

# JAX refuses a Python int past int32.
_Integer: TypeAlias = Annotated[int, Meta(gt=-(2**31), lt=2**31)]
_Count: TypeAlias = Annotated[int, Meta(ge=0, lt=2**31)]
# PyTorch takes a bool for a number, as in the common slip `nn.LeakyReLU(True)`.
_Number: TypeAlias = _Integer | float | bool
_Axes: TypeAlias = Annotated[list[_Integer], Meta(max_length=MOST_AXES)]
_Axis: TypeAlias = Annotated[int, Meta(ge=1, le=MOST_AXES)]
BoundedShape: TypeAlias = Annotated[tuple[_Count, ...], Meta(max_length=MOST_AXES)]


class RecipeError(ValueError):
    """A recipe, or the arrays of a wrapper, make no model that could run."""


class Strict(msgspec.Struct, forbid_unknown_fields=True):
    """A part of a recipe. A field that is not known might change what the model computes."""


def parsed(what: str, written: Json, form: type[T]) -> T:
    try:
        return msgspec.convert(written, form)
    except msgspec.ValidationError as error:
        raise RecipeError(f"{what} is malformed: {error}") from None


def check_options(owner: str, options: Json, form: type[msgspec.Struct]) -> None:
    """A live model's options may be NumPy's numbers, which a file will hold as plain ones."""
    plain = jax.tree.map(lambda v: v.item() if isinstance(v, np.number) else v, options)
    parsed(owner, plain, form)


class MLPOptions(Strict):
    in_features: BoundedShape | dict[str, BoundedShape]
    out_features: BoundedShape
    depth: _Count
    width: _Count
    batch_norm: bool
    activation: str
    dropout: _Number
    fourier_features: _Count
    fourier_scale: _Number
    bias: bool = False
    omega: _Number | None = None
    embedded: dict[str, Annotated[int, Meta(ge=1, lt=2**31)]] | None = None


class GridOptions(Strict):
    in_features: _Count
    out_features: BoundedShape
    resolution: BoundedShape
    levels: Annotated[int, Meta(le=2**10)]  # They are laid out before the arrays are compared.
    features: _Count
    table_size: _Count
    depth: _Count
    width: _Count


class _WrittenStep(Strict):
    op: str
    name: str | None
    options: dict[str, Json]


class _WrittenChain(Strict):
    kind: str
    steps: list[_WrittenStep]
    frozen: list[str]


def _options(**types: object) -> type[msgspec.Struct]:
    """The form of one step's options, all of which are required."""
    return msgspec.defstruct("Options", list(types.items()), bases=(Strict,))


_BATCH_NORM = _options(features=_Count, momentum=_Number, eps=_Number, scale=bool, bias=bool)
_LAYERS = {
    "linear": _options(in_features=_Count, out_features=_Count, bias=bool),
    "batch_norm": _BATCH_NORM,
    "held_batch_norm": _BATCH_NORM,
    "layer_norm": _options(shape=BoundedShape, eps=_Number, scale=bool, bias=bool),
    "dropout": _options(p=_Number),
}
_FUNCTIONS = dict.fromkeys([*ACTIVATIONS, "detach"], _options()) | {
    "leaky_relu": _options(negative_slope=_Number),
    "elu": _options(alpha=_Number),
    "gelu": _options(approximate=str),
    "softplus": _options(beta=_Number, threshold=_Number),
    "softmax": _options(dim=_Integer),
    "log_softmax": _options(dim=_Integer),
    "flatten": _options(start_dim=_Integer, end_dim=_Integer),
    "squeeze": _options(dim=_Integer | _Axes | None),
    "reshape": _options(shape=list[_Integer]),
}


def check_chain(recipe: Recipe) -> None:
    chain = parsed("the chain", recipe, _WrittenChain)
    container.STEPS.check(len(chain.steps))
    layers: dict[str, _WrittenStep] = {}
    features = 1  # The size of a row is a multiple of this, whatever the input.
    for step in chain.steps:
        _check_step(step, features)
        if step.op == "linear":
            features = max(step.options["out_features"], 1)
        # A name may come twice, for a layer that is applied twice.
        if step.name is not None and layers.setdefault(step.name, step) != step:
            raise RecipeError(f"two different layers are called {step.name!r}")

    parameters = {f"{name}.{leaf}" for name in layers for leaf in ("kernel", "scale", "bias")}
    if len(parameters.intersection(chain.frozen)) != len(chain.frozen):
        frozen = reprlib.repr(chain.frozen)
        raise RecipeError(f"the frozen paths {frozen} are not distinct parameters")


def _check_step(step: _WrittenStep, features: int) -> None:
    known = _FUNCTIONS if step.name is None else _LAYERS
    if step.op not in known:
        raise RecipeError(f"there is no step called {reprlib.repr(step.op)}")
    if step.name is not None:
        check_path("a layer", step.name)
    options = step.options
    check_options(f"the step {step.op!r}", options, known[step.op])

    if step.op == "dropout" and not 0 <= options["p"] <= 1:
        raise RecipeError(f"the step 'dropout' has p={options['p']}")
    if step.op == "reshape":
        shape = options["shape"]
        sizes = [size for size in shape if size != -1]  # A -1 stands for whatever is left.
        if shape.count(-1) > 1 or min(sizes, default=1) < 1 or len(sizes) > MOST_AXES:
            raise RecipeError(f"the step 'reshape' has shape={reprlib.repr(shape)}")
        if -1 not in shape and math.prod(shape) % features:
            raise RecipeError(f"{features} features cannot take the shape {shape}")
    if step.op == "flatten":
        start, end = options["start_dim"], options["end_dim"]
        if start > end and (start < 0) == (end < 0):  # With mixed signs, only the input can tell.
            raise RecipeError(f"the step 'flatten' runs from axis {start} back to {end}")


def check_path(what: str, path: str) -> None:
    """Each segment becomes a nested module, which Flax walks by recursion."""
    if path.count(".") >= _MOST_SEGMENTS or not all(path.split(".")):
        raise RecipeError(f"{what} is called {reprlib.repr(path)}")


def as_columns(names: Json) -> Columns:
    return None if names is None else parsed("the list of columns", names, tuple[str, ...])


def question_entry(question: Question) -> dict[str, Json]:
    """For a header. A release that has no such entry passes over it."""
    return {} if question == Question() else {"question": msgspec.to_builtins(question)}


def question_in(header: Mapping[str, Json]) -> Question:
    return parsed("the question", header.get("question", {}), Question)


# A standardized model's own part: its plan and its statistics.

STATISTICS = ("x_mean", "x_scale", "y_mean", "y_scale")


class _WrittenInput(Strict):
    name: str | None
    channels: _Count
    skipped: tuple[_Count, ...]
    axis: _Axis = LAST


class _WrittenWindow(Strict):
    floors: tuple[Annotated[float, Meta(gt=0, le=sys.float_info.max)], ...]
    targets: tuple[_Count, ...]


class _WrittenScaling(Strict):
    kind: str
    columns: list[str] | None
    model: Json = None  # It is checked as a recipe of its own.
    # These may be left out, but may not be null.
    inputs: list[_WrittenInput] | UnsetType = UNSET
    window: _WrittenWindow | UnsetType = UNSET
    target_shape: tuple[_Count, ...] | UnsetType = UNSET
    target_axis: _Axis = LAST
    gives_logs: bool = False
    is_masked: bool = False


def checked_plan(recipe: Recipe, arrays: Mapping[str, Array], stack: StackShape) -> ScalingPlan:
    """Raises unless the recipe and the wrapper's own arrays make a model that could run."""
    written = parsed("the standardized model", recipe, _WrittenScaling)
    window = written.window
    plan = ScalingPlan(
        () if written.inputs is UNSET else _checked_inputs(written.inputs),
        None if window is UNSET else WindowUnits(window.floors, window.targets),
        None if written.target_shape is UNSET else written.target_shape,
        written.target_axis,
        written.gives_logs,
        written.is_masked,
    )
    if plan.is_masked and not {PAST, OBSERVED} <= {each.name for each in plan.inputs}:
        raise RecipeError("the past is masked, but it or its mask is not among the inputs")
    if set(arrays) not in ({"x_mean", "x_scale"}, set(STATISTICS)):
        raise RecipeError(f"the statistics are {sorted(arrays)}, not pairs of a mean and a scale")
    planned = sum(each.channels for each in plan.inputs) if plan.inputs else None
    is_strict = plan != ScalingPlan()  # Only the default plan can come from a file of format 1.
    _check_statistics("x", arrays, stack, planned, is_strict=is_strict)
    outputs = 0
    if "y_mean" in arrays:
        _check_statistics("y", arrays, stack, None, is_strict=is_strict)
        outputs = arrays["y_mean"].shape[-1]
    if plan.window is not None:
        _check_window(plan, plan.window, has_statistics=outputs > 0)
        outputs = len(plan.window.targets)
    shape = plan.target_shape
    if shape is not None and (not outputs or 0 in shape or outputs not in (1, *shape[-1:])):
        raise RecipeError(f"{outputs} outputs are scaled, for targets of shape {shape}")
    if plan.target_axis != LAST and (not outputs or shape is not None):
        raise RecipeError("the targets have an axis, but also a shape, or no statistics")
    if plan.gives_logs and not outputs:
        raise RecipeError("the outputs are logs, but are not scaled")
    return plan


def _check_statistics(
    side: str,
    arrays: Mapping[str, Array],
    stack: StackShape,
    channels: int | None,
    *,
    is_strict: bool,
) -> None:
    """Format 1 allows one scale for all channels, and any values."""
    mean, scale = arrays[f"{side}_mean"], arrays[f"{side}_scale"]
    if channels is None:
        channels = max(mean.shape[-1], 1) if mean.ndim else 1
    scales = [mean.shape] if is_strict else [mean.shape, (*stack, 1), stack]
    if mean.shape != (*stack, channels) or scale.shape not in scales:
        raise RecipeError(f"the statistics of {side} have shapes {mean.shape}, {scale.shape}")
    if not _is_float(mean) or not _is_float(scale):
        raise RecipeError(f"the statistics of {side} hold {mean.dtype} and {scale.dtype}")
    if is_strict and not (np.isfinite([mean, scale]).all() and np.all(scale)):
        raise RecipeError(f"the statistics of {side} are not finite, or have a scale of 0")


def _checked_inputs(written: list[_WrittenInput]) -> tuple[InputScaling, ...]:
    for each in written:
        if max(each.skipped, default=-1) >= each.channels:
            raise RecipeError(f"an input of {each.channels} channels skips {max(each.skipped)}")
    # The statistics lie in the order of the inputs' names.
    names = [each.name for each in written]
    in_order = sorted({name for name in names if name is not None})
    if not names or names not in ([None], in_order):
        raise RecipeError(f"the inputs are called {reprlib.repr(names)}")
    return tuple(
        InputScaling(each.name, each.channels, each.skipped, each.axis) for each in written
    )


def _check_window(plan: ScalingPlan, window: WindowUnits, *, has_statistics: bool) -> None:
    channels = [each.channels for each in plan.inputs if plan.is_window(each) and each.axis == LAST]
    if channels != [len(window.floors)] or max(window.targets, default=0) >= channels[0]:
        raise RecipeError("the window's floors and targets are not those of its past")
    if has_statistics or (window.targets and plan.target_shape is None):
        raise RecipeError("outputs that are scaled by window have statistics, or no shape")


CALIBRATION = ("shifts", "minimum")


def check_calibration(arrays: Mapping[str, Array]) -> None:
    shifts, minimum = (arrays[name] for name in CALIBRATION)
    are_floats = _is_float(shifts) and _is_float(minimum)
    if not are_floats or shifts.ndim == 0 or shifts.shape[:-1] != minimum.shape:
        raise RecipeError("the shifts and the minimum are not floats for the same outputs")
    if not (np.isfinite(shifts).all() and np.all(minimum < np.inf)):
        raise RecipeError("the shifts or the minimum are not finite")


# A tree's own part: its table, with a row for each node.

TABLE = tuple(f"table.{name}" for name in tree.COLUMNS)


def check_table(arrays: Mapping[str, Array], stack: StackShape) -> None:
    if set(arrays) != set(TABLE):
        raise RecipeError(f"the tree's table has the columns {sorted(arrays)}")
    table = {name: np.asarray(arrays[f"table.{name}"]) for name in tree.COLUMNS}
    low, lineage, mean = table["low"], table["lineage"], table["mean"]
    if any(column.ndim != len(stack) + 2 or column.size == 0 for column in (low, lineage, mean)):
        raise RecipeError("the tree's boxes, lineage and means are not a row per node")

    nodes = (*stack, low.shape[-2])
    widths = dict.fromkeys(tree.Region._fields, low.shape[-1:])
    widths |= {"lineage": lineage.shape[-1:], "mean": mean.shape[-1:], "scale": mean.shape[-1:]}
    for name, column in table.items():
        if name in ("lineage", "n_points"):
            is_valid = column.dtype.kind in "iu"
        elif name == "side":
            is_signed = _is_float(column) or column.dtype.kind == "i"
            is_valid = is_signed and bool(np.isin(column, (-1, 0, 1, tree.BETWEEN)).all())
        elif name == "high":  # Together with `low`, it sets the dtype of the networks' inputs.
            is_valid = column.dtype == low.dtype
        else:
            is_valid = _is_float(column)
        if not is_valid or column.shape != (*nodes, *widths.get(name, ())):
            raise RecipeError(f"the tree's {name!r} is wrong, as {column.dtype} {column.shape}")

    for index in np.ndindex(stack):
        _check_lineage(lineage[index])


def check_tree_runs(model: tree.ResidualTree) -> None:
    """Whether the networks take the table's axes and give its outputs. Nothing is computed."""
    low, mean = model.table["low"][...], model.table["mean"][...]
    point = jax.ShapeDtypeStruct((1, low.shape[1]), low.dtype)
    outputs = math.prod(jax.eval_shape(lambda x: model(x), point).shape)
    if outputs != mean.shape[1]:
        raise RecipeError(f"the tree scales {mean.shape[1]} outputs, but its nodes give {outputs}")


def _check_lineage(lineage: np.ndarray) -> None:
    """A row is a node, then its ancestors, filled up with the root."""
    nodes = np.arange(len(lineage))
    if not np.array_equal(lineage[:, 0], nodes):
        raise RecipeError("a lineage of the tree does not start with its own node")
    if np.any(lineage < 0) or np.any(lineage[1:, 1:] >= nodes[1:, None]):
        raise RecipeError("a node of the tree comes before its parent")
    # `predict` follows parents and a call follows whole lineages, so the two must agree.
    if lineage.shape[1] == 1:
        agree = len(lineage) == 1
    else:
        ends_at_root = not lineage[0].any() and not lineage[:, -1].any()
        agree = ends_at_root and np.array_equal(lineage[:, 1:], lineage[lineage[:, 1], :-1])
    if not agree:
        raise RecipeError("a node of the tree has other ancestors than its parent")


def _is_float(array: Array) -> bool:
    """JAX promotes no float of 8 bits or fewer, and holds none of more than 64."""
    return jnp.issubdtype(array.dtype, jnp.floating) and 2 <= array.dtype.itemsize <= 8
