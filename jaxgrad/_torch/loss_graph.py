"""A loss that is written in torch, as programs take it.

It is put into a module of two inputs, which is read, checked and cached as any module is. Its graph
then shows whether a batch's loss is made of its rows' losses, or must be computed as a whole.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn

from jaxgrad._aten import rowwise
from jaxgrad._aten.ir import Definition, OpNode, Ref, Subgraph
from jaxgrad._aten.model import arrays_of, definition_of
from jaxgrad._aten.ops.dtypes import dtype_named, is_float
from jaxgrad._aten.ops.table import Value
from jaxgrad._aten.run import run
from jaxgrad._aten.traits import label_lookups, traits_of_graph
from jaxgrad._base import checks
from jaxgrad._base.types import Array, External
from jaxgrad._data.fields import Fields
from jaxgrad._engine.losses import ExampleLoss
from jaxgrad._engine.packing import Packing
from jaxgrad._losses.kinds import Sum
from jaxgrad._losses.targets import ClassRange
from jaxgrad._models.layers import default_float
from jaxgrad._torch import batches, live
from jaxgrad._torch.errors import refusal
from jaxgrad._torch.unpacking import LossHolder, unpacked


class Loss(LossHolder):
    """Refusals call it by this name."""

    def forward(self, target: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        value = self.loss(unpacked(self.packing, output), target)
        if not isinstance(value, torch.Tensor):
            raise refusal(
                f"a loss that returns a {type(value).__name__}",
                "Return one tensor, without float(). To report its parts, pass them as metrics.",
            )
        # A metric may give booleans, and reduction="none" a value for each element.
        return (value if value.is_floating_point() else value.float()).mean()


def read_loss(
    loss: External, packing: Packing, targets: np.ndarray, *, gradient: bool
) -> ExampleLoss:
    """`targets` are the first few, as they were given."""
    output = packing.field
    # The model need not run: these serve as logits, as probabilities and as variances.
    made_up = np.random.default_rng(1).uniform(0.05, 0.95, (batches.ROWS, *output.shape))
    example = {
        "target": targets,  # First, so that another form of it is tried before one of the output.
        "output": made_up if is_float(output.dtype) else made_up.round().astype(output.dtype),
    }
    graph = live.graph_of_loss(Loss(loss, packing), example)
    definition, arrays = definition_of(graph), arrays_of(graph)
    form = _form_of(definition, default_float())
    if packing.lacks_rows:  # The model has mixed them already.
        form = form._replace(reduction=None)
    if gradient and not form.has_gradient:
        raise ValueError(
            "The loss has no gradient by the model's output. Look for an item(), a detach(), an "
            "argmax or a comparison between the two. A score of that kind goes in fit's metrics."
        )
    if form.crosses_rows:
        checks.warn(
            "The loss broadcasts an array of shape (n, 1) against one of shape (n,), and so sets "
            "each prediction against the targets of all rows. The results are PyTorch's, but are "
            "probably not what you mean. Give the targets the predictions' shape."
        )
    own = loss.named_parameters() if isinstance(loss, nn.Module) else ()
    return ExampleLoss(
        ("torch", definition.inputs, definition.evaluation.digest, form.paths),
        [arrays[path] for path in form.paths],
        lambda consts: functools.partial(form.of_row, consts),
        target=dict(form.inputs.items)["target"],
        parameters=tuple(p for p, t in own if t.requires_grad and f"loss.{p}" in form.paths),
        **form.for_batches(),
    )


class _Quotient(Sum):
    """Unlike a sum over labels, its total need not be 0 where nothing counts."""

    __slots__ = ()

    @property
    def mean(self) -> jax.Array:
        return self.total / jnp.where((self.counted == 0) & (self.total == 0), 1, self.counted)


class _LossForm(NamedTuple):
    """All that follows from a loss's graph, without the values of its tensors."""

    program: Subgraph
    inputs: Fields
    paths: tuple[str, ...]
    """The tensors that the program reads, in the order of `consts`."""
    reduction: rowwise.Reduction | None
    has_gradient: bool
    crosses_rows: bool

    def for_batches(self) -> dict[str, External]:
        """The fields of `ExampleLoss` that say how rows add up."""
        if self.reduction is None:
            return {"of_batch": self.of_batch}
        if self.reduction.kind == "ratio":
            return {"bind_sum": lambda consts: functools.partial(self._part_of_row, consts)}
        return {"is_summed": self.reduction.kind == "sum"}

    def of_batch(self, consts: Sequence[Array], output: jax.Array, target: jax.Array) -> jax.Array:
        return run(self.program, self._values(consts, output, target))[0]

    def of_row(self, consts: Sequence[Array], output: jax.Array, target: jax.Array) -> jax.Array:
        if self.reduction and self.reduction.kind == "ratio":
            return self._part_of_row(consts, output, target).mean
        return self.of_batch(consts, output[None], target[None])

    def _part_of_row(self, consts: Sequence[Array], output: jax.Array, target: jax.Array) -> Sum:
        """The program without its last division, and the divisor."""
        assert self.reduction is not None
        nodes = {node.name: node for node in self.program.nodes}
        division = nodes[str(self.reduction.division)]
        arguments = tuple((division.given | {"other": 1}).items())
        nodes[division.name] = dataclasses.replace(division, arguments=arguments)
        undivided = dataclasses.replace(self.program, nodes=tuple(nodes.values()))
        results: dict[Ref, Value] = {}
        values = self._values(consts, output[None], target[None])
        total, _ = run(undivided, values, watch=lambda n, v: results.update({Ref(n.name): v}))
        return _Quotient(total, jnp.asarray(results[division.given["other"]], total.dtype))

    def _values(
        self, consts: Sequence[Array], output: jax.Array, target: jax.Array
    ) -> dict[str, Array]:
        given = self.inputs.conform({"output": output, "target": target})
        return {**dict(zip(self.paths, consts, strict=True)), **given}


@functools.lru_cache(64)
def _form_of(definition: Definition, default_float: np.dtype) -> _LossForm:
    program, inputs = definition.evaluation, traits_of_graph(definition, default_float).inputs
    assert isinstance(inputs, Fields)
    used = {ref.name for node in program.nodes for ref in node.refs}
    tensors = {
        each.path: jax.ShapeDtypeStruct(each.shape, dtype_named(each.dtype))
        for each in definition.tensors
        if each.path in used
    }
    shapes = rowwise.shapes_in(program, tensors | inputs.batch(rowwise.TRIAL_ROWS))
    fields = dict(inputs.items)
    for node, ignored in label_lookups(program, "target") if fields["target"].is_integer else ():
        # A bad label is then named before any step, and is not left to make a NaN.
        labels = ClassRange(shapes[node.given["input"]].shape[node.given["dim"]], ignored)
        fields["target"] = dataclasses.replace(fields["target"], constraint=labels)
    sloped = {Ref("output")}
    for node in program.nodes:
        is_real = is_float(shapes[Ref(node.name)].dtype)
        if is_real and node.op != "detach" and not sloped.isdisjoint(node.refs):
            sloped.add(Ref(node.name))
    return _LossForm(
        program,
        Fields.of(fields),
        tuple(tensors),
        rowwise.reduction_of(program, ["output", "target"], shapes),
        has_gradient=program.output in sloped,
        crosses_rows=any(_crosses_rows(node, shapes, sloped) for node in program.nodes),
    )


def _crosses_rows(node: OpNode, shapes: rowwise.Shapes, sloped: set[Ref]) -> bool:
    """As `output - target` does, for a column of predictions and a vector of targets."""
    column, vector = (rowwise.TRIAL_ROWS, 1), (rowwise.TRIAL_ROWS,)
    own = {shapes[ref].shape for ref in node.refs if ref in sloped}
    others = {shapes[ref].shape for ref in node.refs if ref not in sloped}
    is_square = shapes[Ref(node.name)].shape == vector * 2
    return is_square and (
        (column in own and vector in others) or (vector in own and column in others)
    )
