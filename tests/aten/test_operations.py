"""Every entry of the table of operations against ATen: values, dtypes and gradients."""

import math
import operator
import typing

import jax
import numpy as np
import pytest

from jaxgrad._aten.ir import OpNode, Ref, Subgraph
from jaxgrad._aten.ops import OPERATIONS, check_node
from jaxgrad._aten.ops.dtypes import DType
from jaxgrad._aten.run import run
from jaxgrad._torch.errors import torch_version
from tests.aten.operation_cases import EDGES, FAMILIES, RANDOM, at_edge
from tests.helpers import slow_except

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

UNUSED = {"device", "layout", "pin_memory", "memory_format", "non_blocking", "implicit"}
UNUSED |= {"cudnn_enabled", "cudnn_enable"}
QUICK_FAMILIES = "pointwise activations creation views products norms pooling spectra".split()
"""The others take seconds to compile. A quick run still traces each case, for its shapes."""
FIRST_RESULT_ONLY = ("embedding_bag", "native_dropout")
CHOOSING_FREELY = "topk kthvalue linalg_eigvalsh linalg_svdvals".split()
"""ATen does not say which of equal elements these take, so only their values are compared."""
ON_SIZES = {
    **{name: getattr(operator, name) for name in "add sub mul floordiv truediv mod pow".split()},
    **{name: getattr(math, name) for name in ("floor", "ceil", "trunc", "sqrt")},
    **{"max": max, "min": min, "neg": operator.neg, "float": float},
}


def _written_through_strides(x, src, *view):
    x = x.clone()
    x.as_strided(*view).copy_(src)
    return x


def _clamp(x, low=None, high=None):
    x = x if low is None else torch.where(x < low, low, x)
    return x if high is None else torch.where(x > high, high, x)


ORACLES = {
    "copy": lambda x, src: x.clone().copy_(src),
    "as_strided_scatter": _written_through_strides,
    "clamp": _clamp,  # Up to torch 2.13, a lower bound that equals the upper loses its gradient.
    "polar": lambda radius, angle: radius * (1j * angle).exp(),  # Wrong for a radius up to 0.
}
"""What these stand for in a model. Their own gradients in ATen are missing or wrong."""

if torch_version() >= (2, 14):
    # The table keeps the gradients that these had at ties up to 2.13, since saved models use it.
    # test_graphs.py checks that a module gets those of the torch that is installed.
    ORACLES |= {
        "fmax": lambda x, y: torch.where((x >= y) | y.isnan(), x, y),
        "fmin": lambda x, y: torch.where((x <= y) | y.isnan(), x, y),
    }


@pytest.fixture(autouse=True)
def _torch_in_float64():
    torch.set_default_dtype(torch.float64)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield
    torch.set_default_dtype(torch.float32)


class Trial:
    """A case as a node over named arrays, and what ATen makes of it."""

    def __init__(self, case):
        self.tensors, self.arrays = {}, {}
        args = [self._to_torch(each) for each in case.args]
        kwargs = {name: self._to_torch(each) for name, each in case.kwargs.items()}
        overload = torch._C._jit_resolve_packet(f"aten::{case.op}", *args, **kwargs)
        function = getattr(getattr(torch.ops.aten, case.op), overload)
        self.node = self._node(case.op, function._schema.arguments, args, kwargs)
        check_node(self.node)
        results = ORACLES.get(case.op, function)(*args, **kwargs)
        if case.op in (
            "clamp",
            "fmax",
            "fmin",
            "polar",
        ):  # Only a gradient may differ from ATen's own.
            assert_equal("oracle", plain(results), plain(function(*args, **kwargs)))
        results = list(results) if isinstance(results, tuple | list) else [results]
        self.results = results[:1] if any(op in case.op for op in FIRST_RESULT_ONLY) else results
        # These have results that only serve ATen's backward pass, and take no gradient.
        self.compared = 1 if case.op.startswith("native_") else len(self.results)

    def _to_torch(self, value):
        if isinstance(value, list):
            return [self._to_torch(item) for item in value]
        if isinstance(value, np.ndarray):
            name = f"x{len(self.arrays)}"
            self.arrays[name], self.tensors[name] = value, torch.tensor(value)
            return self.tensors[name]
        return getattr(torch, value) if value in typing.get_args(DType) else value

    def _node(self, op, schema, args, kwargs):
        given = dict(zip([each.name for each in schema], args, strict=False)) | kwargs
        arguments = {}
        for each in schema:
            value = given.get(each.name, each.default_value)
            if each.name == "dtype" and isinstance(value, int):  # The schema's code for int64.
                value = torch.int64
            is_loss_weight = op == "binary_cross_entropy" and each.name == "weight"
            is_fixed = each.name.startswith("running_") or is_loss_weight
            for tensor in value if isinstance(value, list) else [value]:
                if torch.is_tensor(tensor) and not is_fixed:
                    tensor.requires_grad_(tensor.dtype in (torch.float64, torch.complex128))
            if each.name not in UNUSED:
                arguments["input" if each.name == "self" else each.name] = self._argument(value)
        return OpNode("y", op, tuple(arguments.items()), "")

    def _argument(self, value):
        if isinstance(value, list):
            return tuple(map(self._argument, value))
        if torch.is_tensor(value):
            return next(Ref(name) for name, each in self.tensors.items() if each is value)
        return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value

    def forward(self, arrays, key=None):
        """The results, and the running statistics."""
        seen = []
        name = next(iter(arrays), "none")
        values = {"none": 0} | arrays
        watch = lambda node, value: seen.extend(jax.tree.leaves(value))
        _, updates = run(Subgraph((self.node,), Ref(name)), values, key, watch=watch)
        return seen[: len(self.results)], updates

    def cotangents(self):
        """By the place of each result that has a gradient."""
        return {
            place: np.cos(np.arange(y.numel()) + place).reshape(y.shape).astype(plain(y).dtype)
            for place, y in enumerate(self.results[: self.compared])
            if y.dtype in (torch.float64, torch.complex128)
        }

    def with_gradients(self, arrays, cotangents):
        def outputs(floats):
            results, updates = self.forward(arrays | floats)
            return {place: results[place] for place in cotangents}, (results, updates)

        floats = {name: arrays[name] for name, x in self.tensors.items() if x.requires_grad}
        _, vjp, (results, updates) = jax.vjp(outputs, floats, has_aux=True)
        return results, updates, vjp(cotangents)[0]

    def check(self, results, updates, gradients, *, at_edge):
        for place, cotangent in self.cotangents().items():
            if self.results[place].requires_grad:
                self.results[place].backward(torch.tensor(cotangent), retain_graph=True)
        if at_edge and self.node.op in CHOOSING_FREELY:
            return assert_equal("value", results[0], plain(self.results[0]), at_edge)
        for ours, theirs in zip(results, self.results, strict=True):
            assert_equal("value", ours, plain(theirs), at_edge)
        for name, tensor in self.tensors.items():
            assert_equal("argument", updates.get(name, self.arrays[name]), plain(tensor))
        for name, ours in gradients.items():
            theirs = self.tensors[name].grad
            # For a complex array, JAX's gradient is the conjugate of PyTorch's.
            theirs = np.zeros_like(ours) if theirs is None else plain(theirs).conj()
            if at_edge:  # Where ATen has no gradient, or is at a pole, any will do.
                largest = 1e20 if self.node.op == "digamma" else np.inf
                ours = np.where(np.abs(theirs) < largest, ours, theirs)
            assert_equal(f"gradient by {name}", ours, theirs, at_edge)


def plain(tensor):
    return tensor.detach().resolve_conj().resolve_neg().numpy()


def assert_equal(what, ours, theirs, at_edge=False):
    # ATen keeps a few constants, such as a sixth, in 32 bits. At an edge, large terms cancel.
    atol = 1e-9 * float(np.abs(theirs[np.isfinite(theirs)]).max(initial=1)) if at_edge else 1e-11
    np.testing.assert_allclose(ours, theirs, rtol=1e-7, atol=atol, err_msg=what, strict=True)


def trial_at(edge, case, rng):
    if edge == "saturation" and case.op.endswith(("matrix_exp", "householder_product")):
        return Trial(case)  # The first overflows, and ATen's gradient of the second loses digits.
    try:
        return Trial(at_edge(case, EDGES[edge], rng))
    except RuntimeError:  # It is outside the operation's domain, as a singular matrix is.
        assert case.op.startswith(("linalg_", "binary_cross_entropy"))
        return Trial(case)


def test_every_operation_has_a_case():
    cases = [*RANDOM, *(case for family in FAMILIES.values() for case in family)]
    on_sizes = {f"size_{name}" for name in ON_SIZES} | {"sym_size", "sym_numel", "getitem"}
    # ATen has no "listed", which test_rounding.py covers.
    assert {case.op for case in cases} | on_sizes | {"listed"} == set(OPERATIONS)


@pytest.mark.parametrize("family", slow_except(QUICK_FAMILIES, FAMILIES))
def test_values_and_gradients_are_pytorchs(family):
    trials = [Trial(case) for case in FAMILIES[family]]

    def everything(operands):
        return [trial.with_gradients(*each) for trial, each in zip(trials, operands, strict=True)]

    # The shapes stay, so one program serves every edge.
    program, failures, rng = jax.jit(everything), [], np.random.default_rng(0)
    for edge in (None, *EDGES):
        tried = [trial_at(edge, case, rng) for case in FAMILIES[family]] if edge else trials
        with jax.enable_x64():
            found = program([(trial.arrays, trial.cotangents()) for trial in tried])
        for trial, outcome in zip(tried, jax.device_get(found), strict=True):
            try:
                trial.check(*outcome, at_edge=edge is not None)
            except AssertionError as error:
                failures.append(f"{trial.node.op}{dict(trial.node.arguments)} at {edge}{error}")
    assert not failures, "\n\n".join(failures)


def test_every_case_keeps_its_shape_and_kind_in_32_bits():
    trials = [Trial(case) for family in FAMILIES.values() for case in family]
    found = jax.eval_shape(lambda: [trial.forward(trial.arrays)[0] for trial in trials])
    for trial, results in zip(trials, found, strict=True):
        wanted = [(y.shape, jax.dtypes.canonicalize_dtype(plain(y).dtype)) for y in trial.results]
        assert [(y.shape, y.dtype) for y in results] == wanted, trial.node


def test_an_lstm_stores_no_slopes_and_has_pytorchs_second_derivatives():
    trial = Trial(FAMILIES["recurrent"][1])
    x, h, c, *weights = trial.tensors.values()
    steps = lambda x: torch.lstm(x, (h, c), weights, True, 1, 0.0, False, False, False)[0]
    expected = plain(torch.autograd.functional.hessian(lambda x: steps(x).sum(), x))
    total = lambda x: trial.forward(trial.arrays | {"x0": x})[0][0].sum()
    with jax.enable_x64():
        for derivative in (jax.jacfwd, jax.jacrev):
            assert_equal("Hessian", jax.jit(derivative(jax.grad(total)))(plain(x)), expected)
        stored = jax.tree.leaves(jax.eval_shape(lambda x: jax.vjp(total, x)[1], plain(x)))
    # Four gates, the cell, and its tanh.
    assert sum(each.shape == trial.results[0].shape for each in stored) == 6


def test_random_operations_have_pytorchs_distributions():
    trials = [Trial(case) for case in RANDOM]
    with jax.enable_x64():
        draw = lambda arrays, key: [
            t.forward(x, key)[0][0] for t, x in zip(trials, arrays, strict=True)
        ]
        found = jax.jit(draw)([trial.arrays for trial in trials], jax.random.key(0))
    for trial, ours in zip(trials, jax.device_get(found), strict=True):
        theirs = plain(trial.results[0])
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), trial.node
        ours, theirs = ours.reshape(4000, -1), theirs.reshape(4000, -1)
        # The last moment tells whether the elements of a row are drawn together.
        for moment in (lambda x: x, np.square, lambda x: np.square(x[:, :1] - x[:, -1:])):
            error = np.abs(moment(ours).mean(0) - moment(theirs).mean(0))
            assert np.all(error <= 5 * moment(theirs).std(0) * (2 / 4000) ** 0.5 + 1e-12), (
                trial.node
            )


@pytest.mark.parametrize("name", ON_SIZES)
def test_sizes_follow_python(name):
    entry = OPERATIONS[f"size_{name}"]
    operands = dict(zip(entry.parameters, (7.5, -2), strict=False))
    assert repr(entry(operands)) == repr(ON_SIZES[name](*operands.values()))
