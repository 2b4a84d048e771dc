"""Calls of each operation, as ATen takes them. Arrays are NumPy's."""

import itertools
from typing import NamedTuple

import numpy as np

_RNG = np.random.default_rng(0)
INF, NAN, INT64_MAX = np.inf, np.nan, 2**63 - 1


class Case(NamedTuple):
    op: str
    args: tuple
    kwargs: dict


def call(op, *args, **kwargs):
    return Case(op, args, kwargs)


def each(ops, *args, **kwargs):
    return [Case(op, args, kwargs) for op in ops.split()]


def real(*shape):
    return _RNG.normal(size=shape)


def tied(*shape):
    return _RNG.integers(-1, 2, shape).astype(float)


def ints(*values):
    return np.array(values)


KINKS = np.array([-40, -6, -3, -1, -0.5, 0, 0.3, 0.5, 1, 2.5, 3, 6, 40])
OTHERS = np.array([2, -6, 2, 1, 3, 0, 0.3, -2, 1, -1, 3, 4, 7])
UNIT, POSITIVE = np.array([-0.9, 0, 0.4]), np.array([0.2, 1.5, 7])
WHOLE, DIVISORS = ints(-7, -2, 0, 3, 8), ints(2, -2, 5, -2, 3)
FLAGS, SPECIAL = np.array([True, False, True, False, False]), np.array([NAN, INF, -INF, 0, -1])
X, TIES, MASK = real(2, 3, 4), tied(2, 3, 4), real(2, 3, 4) > 0
COMPLEX = real(2, 3, 4) + 1j * real(2, 3, 4)

POINTWISE = [
    *each("abs neg sign ceil floor trunc round asinh atan cos cosh sin sinh tan tanh", KINKS),
    *each("exp exp2 expm1 sigmoid erf erfc", KINKS),
    *each("acos asin atanh erfinv log1p", UNIT),
    *each("log log2 log10 sqrt rsqrt reciprocal lgamma digamma", POSITIVE),
    *each("sinc i0 special_i0e special_i1e special_log_ndtr _neg_view", KINKS),
    call("special_ndtri", np.array([1e-9, 0.5, 0.8])),
    *each("fmax fmin", np.array([NAN, 1, 2, 3]), np.array([0, NAN, 2, 4])),
    *each("digamma lgamma", np.array([-88.5, -10.2, -0.3])),
    *each("bitwise_left_shift bitwise_right_shift __lshift__ __rshift__", WHOLE, 2),
    call("acosh", POSITIVE + 1),
    call("round", real(5) * 10, decimals=1),
    *each("abs sign floor round sin sigmoid bitwise_not logical_not isnan", WHOLE),
    *each("exp bitwise_not logical_not", FLAGS),
    *each("isinf isnan signbit sign", SPECIAL),
    *each("add sub mul maximum minimum atan2 copysign logaddexp", KINKS, OTHERS),
    *each("eq ne lt le gt ge logical_and logical_or logical_xor", KINKS, OTHERS),
    *each("div hypot fmod remainder", X, real(4)),
    *each("div fmod remainder floor_divide bitwise_and bitwise_or bitwise_xor", WHOLE, DIVISORS),
    *each("add mul maximum bitwise_and bitwise_xor", FLAGS, FLAGS[::-1].copy()),
    *each("add mul div gt remainder", WHOLE, 2.5),
    *each("add mul", FLAGS, 2),
    *each("add mul", WHOLE, real(2, 1)),
    *each("add sub", X, real(3, 1), alpha=-2.5),
    call("add", ints(200, 3).astype("u1"), np.array(100)),
    call("add", ints(200, 3).astype("u1"), ints(1, -1).astype("i1")),
    call("mul", KINKS.astype("f2"), np.array(2.0)),
    call("mul", real(0, 3), real(3)),
    *each("xlogy special_xlog1py", np.array([0, 0, 0, 0.5, 2]), np.array([-2, 0.5, 2, 0.3, 7])),
    *[
        call("div", x, y, rounding_mode=mode)
        for x, y in ((WHOLE, DIVISORS), (KINKS, 2.0))
        for mode in ("floor", "trunc")
    ],
    *[call("pow", KINKS, exponent) for exponent in (0, 1, 2, 3.0)],
    *[call("pow", POSITIVE, exponent) for exponent in (0.5, -2, -1.5)],
    call("pow", -POSITIVE, -1),
    call("pow", WHOLE, 2),
    call("pow", ints(-3, -1, -1, 1, 2, 2), ints(-1, -2, -3, -2, -1, 3)),
    call("pow", WHOLE, 2.0),
    call("pow", 10.0, WHOLE),
    call("pow", 2, UNIT),
    call("pow", np.array([0, 0, 0, 2, 2.0]), np.array([0, 1, 2, 0, -1.5])),
    call("clamp", KINKS, -1, 3),
    call("clamp", KINKS, 0),
    call("clamp", KINKS, None, 0.5),
    call("clamp", KINKS, 3, 1),
    call("clamp", KINKS, OTHERS),
    call("clamp", KINKS, OTHERS - 1, OTHERS),
    call("clamp", WHOLE, -2.5, 3),
    call("clamp", WHOLE, 0, INT64_MAX),
    call("where", MASK, X, real(4)),
    call("where", FLAGS, WHOLE, np.array(0.5)),
    call("masked_fill", X, MASK[0], -INF),
    call("masked_fill", X, MASK, np.array(2.0)),
    call("masked_fill", WHOLE, FLAGS, 2.7),
]

ACTIVATIONS = [
    *each("relu rrelu leaky_relu hardtanh hardsigmoid hardswish elu celu gelu silu mish", KINKS),
    *each("softplus log_sigmoid", KINKS * 30),
    *each("leaky_relu celu", KINKS, 0.25),
    call("relu", WHOLE),
    call("_prelu_kernel", TIES, real(1, 3, 1)),
    call("hardtanh", KINKS, 0, 6),
    call("threshold", KINKS, 0.5, -2),
    call("elu", KINKS * 30, 1.7, 1.1, 0.5),
    call("gelu", KINKS, approximate="tanh"),
    call("softplus", KINKS, 2, 5),
    *each("softmax log_softmax", X * 100, -2),
    *each("softmax log_softmax", WHOLE, 0, "float64"),
    *each("_softmax _log_softmax", X, 2, False),
    call("_safe_softmax", np.array([[0, -INF, 1], [-INF] * 3]), -1),
]

CREATION = [
    *each("alias clone lift_fresh_copy detach", X),
    *[call("_to_copy", KINKS, dtype=name) for name in ("int64", "bool", "float16", "int8")],
    *[call("_to_copy", x, dtype="float64") for x in (WHOLE, FLAGS)],
    call("copy", X, ints(1, 2, 3, 4)),
    call("copy", X, real(3, 1)),
    call("fill", X, 3),
    call("fill", X, np.array(0.5)),
    *[call("full", [2, 0, 3][:size], value) for size, value in ((1, 1.5), (0, 2), (3, True))],
    call("full", [2], 1.5, dtype="int64"),
    call("full_like", WHOLE, 2.5),
    call("full_like", WHOLE, np.finfo(float).min.item(), dtype="float64"),
    call("empty", [0, 2]),
    call("empty_strided", [2, 0], [1, 1]),
    call("scalar_tensor", 2),
    *[call("arange", *args) for args in ((4,), (2, 2), (5, -2, -3), (0, 1, 0.3))],
    call("arange", 0, 6, 2, dtype="float64"),
]

VIEWS = [
    *each("view _unsafe_view", X, [-1, 6]),
    call("permute", X, [-1, 0, 1]),
    call("expand", real(3, 1), [2, -1, 4]),
    *[call("squeeze", real(1, 3, 1), *dim) for dim in ((), (-1,), (1,), ([0, 1],))],
    call("squeeze", real(), 0),
    call("unsqueeze", X, -2),
    call("flip", X, [0, -1]),
    call("roll", X, [1, -7], [1, -1]),
    call("roll", X, [5]),
    call("repeat", X, [2, 1, 2, 1]),
    call("cat", [X, real(0), MASK[:, :1]], -2),
    call("split_with_sizes", X, [1, 0, 3], -1),
    *[call("slice", X, -1, *at) for at in ((1, INT64_MAX, 2), (-9, -1), (3, 1), (None, None))],
    call("select", X, -2, -1),
    call("slice_scatter", X, real(2, 3, 2), 2, 1, INT64_MAX, 2),
    call("select_scatter", X, real(2, 4), -2, -1),
    *[call("diagonal", X, *at) for at in ((), (1, -1, 1), (-1, 0, 2), (9, 0, 1))],
    call("diagonal_scatter", X, real(2, 2), 1, -1, 1),
    call("unfold", X, 1, 2, 1),
    call("unfold", real(2, 9), -1, 3, 2),
    call("as_strided", X, [3, 2], [2, 5], 1),
    call("as_strided_scatter", X, real(3, 2), [3, 2], [2, 7], 1),
    call("col2im", real(2, 12, 12), [5, 4], [2, 3], [2, 1], [1, 1], [2, 1]),
    call("constant_pad_nd", X, [1, -1, 0, 2], 0.5),
    call("constant_pad_nd", FLAGS, [1, 2]),
]

IDS, PLACES = ints([1, 4, 1], [0, 2, 2]), _RNG.integers(0, 3, (2, 4, 3))
BAGS = real(5, 3), ints(1, 4, 1, 0, 2, 2, 3), ints(0, 3, 3, 6)
INDEXING = [
    *[call("embedding", real(5, 3), IDS, padding) for padding in (-1, 0, 2)],
    *[call("embedding_bag", *BAGS, False, mode, False, None, False, 2) for mode in range(3)],
    call("embedding_bag", *BAGS[:2], ints(0, 2, 7), False, 0, False, real(7), True),
    call("_embedding_bag", *BAGS, False, 1),
    call("_embedding_bag_forward_only", np.float16(BAGS[0]), *BAGS[1:], False, 2),
    call("one_hot", IDS, 6),
    call("index_select", X, -1, ints(3, 0, 3)),
    call("index_select", MASK, 0, np.array(1)),
    call("take_along_dim", X, PLACES[:1, :, :1] - 1, 1),
    call("take_along_dim", X, IDS),
    call("gather", X, -2, PLACES),
    *each("index _unsafe_index", X, [None, ints([0], [-1]), ints(1, -4, 1)]),
    call("index", X, [ints(1, 0), None, ints(3, 3)]),
    *each("index_put _unsafe_index_put", X, [None, ints(-1, 0)], real(4)),
    call("index_put", X, [ints(1, 1), None, ints(3, 3)], real(2, 3), True),
    call("index_put", X, [MASK[..., 0]], np.array(2.0)),
    call("index_put", X, [None, MASK[0]], np.array(2.0), True),
    call("index_add", X, -2, ints(2, 2), real(2, 2, 4), alpha=2),
    call("scatter", X, 1, ints([[2, 0], [1, 2]]), real(1, 2, 2)),
    call("scatter", X, -1, PLACES[:, :3], 1.5),
    call("scatter", MASK, -1, PLACES[:, :3], True),
    call("scatter_add", X, 1, PLACES, real(2, 4, 3)),
    *[
        call("scatter_reduce", TIES, 1, PLACES, tied(2, 4, 3), reduce, include_self=include)
        for reduce in ("sum", "mean", "amax", "amin")
        for include in (True, False)
    ],
    call("scatter_reduce", WHOLE, 0, ints(0, 0, 1, 1, 4), DIVISORS, "mean"),
    call("masked_scatter", X, MASK[0], real(24)),
]

ORDERED = np.sort(tied(2, 5))
REDUCTIONS = [
    *each("sum prod mean amax amin max min argmax argmin any all median", TIES),
    *each("sum mean amax amin any all logsumexp var std", TIES, [0, -1]),
    *each("prod argmax argmin any max min", TIES, -2, True),
    *each("cumsum cumprod cummax cummin logcumsumexp max sort", TIES, -1),
    *each("sum max any", MASK),
    *each("cumsum max sort", MASK, 1),
    *each("sum mean", X, [], True),
    call("sum", real(), [0]),
    call("sum", real(2, 0), [1]),
    call("sum", ints(200, 100).astype("u1")),
    call("mean", WHOLE, dtype="float64"),
    call("logsumexp", np.array([[1000, 999, -INF]]), [1], True),
    *each("max min", KINKS, OTHERS),
    *each("var std var_mean std_mean", X, [1], False, True),
    call("std_mean", X),
    call("var", X, None, correction=2),
    call("std", np.ones((2, 3)), [1]),
    *[
        call("linalg_vector_norm", np.array([[0, 0, 0], [0, 2, -2], [1, -3, 0.5]]), order, [-1])
        for order in (2, 1, 0, 3, 0.5, INF, -INF)
    ],
    call("linalg_vector_norm", X, -1.5, None, True),
    call("cdist", TIES, tied(5, 4)),
    call("_cdist_forward", X, real(2, 2, 4), 1.0, None),
    call("_pdist_forward", real(4, 3)),
    call("sort", TIES, stable=True, dim=1, descending=True),
    *[call("topk", X, 2, 1, largest) for largest in (True, False)],
    call("kthvalue", X, 2),
    call("median", X, 2, True),
    call("median", np.array([[1, NAN, 0], [3, 1, 2]]), 1),
    *[call("searchsorted", ORDERED, tied(2, 3), right=right) for right in (True, False)],
    call("searchsorted", ORDERED[0], 0, side="right"),
    call("bucketize", TIES, UNIT),
    call("logcumsumexp", np.array([0, -INF, -INF, 1]), 0),
    *[
        call("binary_cross_entropy", np.array([1e-30, 0.4, 1 - 1e-15]), POSITIVE / 7, *options)
        for options in ((), (real(3), 0), (None, 2))
    ],
]


def _convolutions():
    for ndim in (1, 2, 3):
        x, options = real(2, 4, *(6, 5, 4)[:ndim]), ([2, 1, 1][:ndim], [1, 0, 2][:ndim])
        weight = real(6, 2, *(3, 2, 1)[:ndim])
        yield call(f"conv{ndim}d", x, weight, real(6), *options, [1, 2, 1][:ndim], 2)
        weight, extra = real(4, 3, *(3, 2, 2)[:ndim]), [1, 0, 0][:ndim]
        yield call(f"conv_transpose{ndim}d", x, weight, None, *options, extra, min(ndim, 2))


def _attention(*shape, **options):
    keys = real(2, 2, 4, 3), real(2, 2, 4, 5)
    return call("scaled_dot_product_attention", real(*shape or (2, 2, 3, 3)), *keys, **options)


ALLOWED = np.array([[True, False, True, True], [False] * 4, [True] * 4])
PRODUCTS = [
    call("linear", X, real(5, 4), real(5)),
    call("linear", real(4), real(5, 4)),
    call("linear", X, real(4)),
    call("bilinear", X, real(2, 3, 2), real(5, 4, 2), real(5)),
    *[call("matmul", X, real(*shape)) for shape in ((4,), (4, 2), (3, 1, 4, 2))],
    call("matmul", real(3), X),
    call("kron", X, real(2, 2)),
    call("mm", IDS, IDS.T.copy()),
    call("bmm", X, real(2, 4, 2)),
    call("addmm", real(2), real(3, 4), real(4, 2), beta=0.5, alpha=2),
    call("addmm", real(2) * NAN, real(3, 4), real(4, 2), beta=0),
    *_convolutions(),
    call("conv1d", real(3, 7), real(2, 3, 3), None, [1], "same", [2]),
    call("conv2d", real(1, 2, 5, 5), real(2, 1, 2, 4), None, [1], "same", [1], 2),
    call("conv2d", real(1, 2, 5, 5), real(2, 2, 2, 4), None, [2], "valid"),
    call("convolution", X, real(3, 2, 2), real(2), [3], [2], [2], True, [2], 1),
    call("convolution", X, real(2, 3, 2), None, [3], [2], [2], False, [0], 1),
    _attention(),
    _attention(is_causal=True, scale=0.3),
    _attention(attn_mask=ALLOWED),
    _attention(attn_mask=np.where(ALLOWED, real(2, 1, 3, 4), -INF)),
    _attention(2, 4, 3, 3, enable_gqa=True),
]


def _recurrent(op, gates, layers=1, directions=1, bias=True, projection=0, batch_first=False):
    hidden, params = projection or 3, []
    for layer, _ in itertools.product(range(layers), range(directions)):
        params += [real(3 * gates, directions * hidden if layer else 4), real(3 * gates, hidden)]
        params += [real(3 * gates), real(3 * gates)] if bias else []
        params += [real(projection, 3)] if projection else []
    states = layers * directions, 2 if batch_first else 3
    start = [real(*states, hidden), real(*states, 3)] if op == "lstm" else real(*states, hidden)
    return call(op, X, start, params, bias, layers, 0.5, False, directions == 2, batch_first)


RECURRENT = [
    _recurrent("lstm", 4, layers=2, directions=2, projection=2, batch_first=True),
    _recurrent("lstm", 4),
    _recurrent("lstm", 4, bias=False, projection=2),
    _recurrent("gru", 3, layers=2, batch_first=True),
    _recurrent("gru", 3, directions=2, bias=False),
    _recurrent("rnn_tanh", 1),
    _recurrent("rnn_relu", 1, layers=2, bias=False),
]

NORMS = [
    call("layer_norm", X + 1e3, [3, 4], real(3, 4), real(3, 4), 0.1),
    *each("layer_norm rms_norm", X, [4]),
    call("native_layer_norm", X, [4], real(4), None, 1e-5),
    call("rms_norm", X, [3, 4], real(3, 4), 0.1),
    call("group_norm", real(2, 4, 3, 2), 2, real(4), real(4)),
    call("group_norm", real(2, 6), 2),
    call("native_group_norm", real(2, 4, 3), real(4), None, 2, 4, 3, 2, 0.1),
    *[
        call(op, X, *affine, *statistics, is_measured, 0.3, 0.01, False)
        for op in ("batch_norm", "instance_norm")
        for affine, statistics, is_measured in (
            ((real(3), real(3)), (real(3), POSITIVE), True),
            ((real(3), real(3)), (real(3), POSITIVE), False),
            ((None, None), (None, None), True),
        )
    ],
]


def _poolings():
    for ndim in (1, 2, 3):
        x, counts = tied(1, 2, *(7, 6, 4)[:ndim]), [3, 2, 5][:ndim]
        options = [3, 2, 2][:ndim], [2, 2, 1][:ndim], [1, 0, 1][:ndim]
        yield call(f"max_pool{ndim}d", x, [2])
        yield call(f"max_pool{ndim}d_with_indices", x, *options, [1, 2, 1][:ndim], True)
        yield call(f"avg_pool{ndim}d", x, *options, True, ndim == 2)
        yield from each(f"adaptive_avg_pool{ndim}d adaptive_max_pool{ndim}d", x, counts)


POOLING = [
    *_poolings(),
    call("max_pool1d_with_indices", tied(2, 30), [9], [4], [2], [2], True),
    call("max_pool2d", tied(1, 2, 7, 6), [3, 2], [2, 1], [1, 1], [1], True),
    call("max_pool2d", tied(1, 2, 7, 6), [3, 2], [1], [1], [2]),
    call("max_pool1d", tied(2, 5), [2], [2], [1], [1], True),
    call("max_pool2d_with_indices", np.array([[[1, NAN, 0, -INF], [2, 0, -INF, -INF]]]), [2, 2]),
    *[
        call("max_pool2d_with_indices", np.zeros((1, 1, 9), "u1"), [1, size], [], [0, 1])
        for size in (2, 9)
    ],
    call("avg_pool1d", real(2, 22), [10], [4], [3], True),
    call("avg_pool1d", real(2, 6), [6]),
    call("avg_pool2d", X, [2], [], [1], False, True, 3),
    call("adaptive_max_pool1d", tied(2, 12), [1]),
    call("_adaptive_avg_pool2d", X, [1, 1]),
    call("_adaptive_avg_pool3d", X[None], [1, 2, 2]),
]


def _resamplings():
    for ndim, linear in enumerate(("linear", "bilinear", "trilinear"), start=1):
        x, sizes, factors = real(1, 2, *(5, 3, 4)[:ndim]), [7, 6, 2][:ndim], [1.7, 1.2, 2.0][:ndim]
        padding = [2, -1, 0, 2, 1, 1][: 2 * ndim]
        yield from each(f"reflection_pad{ndim}d replication_pad{ndim}d", x, padding)
        for nearest in (f"upsample_nearest{ndim}d", f"_upsample_nearest_exact{ndim}d"):
            yield call(nearest, x, sizes, None)
            yield call(nearest, x, None, [1.7, 0.7, 2.0][:ndim])
        for op in [f"upsample_{linear}{ndim}d", *["upsample_bicubic2d"] * (ndim == 2)]:
            yield call(op, x, sizes, True)
            yield call(op, x, None, False, factors)


RESAMPLING = [
    *_resamplings(),
    call("upsample_bilinear2d", X[None], [7, 6], False, 2.5, 1.6),
    *each("_upsample_bilinear2d_aa _upsample_bicubic2d_aa", real(1, 2, 9, 4), [4, 7], False),
    call("_upsample_bilinear2d_aa", real(1, 2, 9, 4), None, False, [0.4, 1.3]),
    call("upsample_nearest1d", X, [9], 2.4),
    *[
        call("grid_sampler_2d", real(2, 2, 3, 4), 1.5 * real(2, 2, 3, 2), *options)
        for options in ((0, 0, False), (0, 1, True), (0, 2, False), (1, 2, True), (2, 2, True))
    ],
    call("grid_sampler_3d", real(1, 2, 3, 4, 2), real(1, 2, 3, 2, 3), 0, 0, True),
]

SPECTRA = [
    call("_fft_r2c", X, [1, 2], 1, True),
    call("_fft_r2c", X, [1], 0, False),
    *[call("_fft_c2c", COMPLEX, [0, 2], 2, forward) for forward in (True, False)],
    *[call("_fft_c2r", np.fft.rfftn(real(3, size)), [0, 1], 2, size) for size in (4, 5)],
    *each("view_as_real _conj _conj_physical angle abs exp", COMPLEX),
    *each("mul div", COMPLEX, real(4)),
    *each("sum mean var std var_mean", COMPLEX, [1]),
    call("mul", COMPLEX, 0.5),
    call("view_as_complex", real(3, 2)),
    *each("complex polar", X * X, real(4)),
    *each("fft_fftfreq fft_rfftfreq", 4, 0.5),
    *each("fft_fftfreq fft_rfftfreq", 5),
]

SQUARE = real(2, 4, 4) + 9 * np.eye(4)
LINALG = [
    *each("linalg_inv linalg_det linalg_slogdet logdet linalg_matrix_exp", SQUARE),
    *each("linalg_cholesky linalg_eigvalsh", SQUARE),
    call("linalg_cholesky", SQUARE, upper=True),
    call("linalg_eigvalsh", SQUARE, "U"),
    call("matrix_exp", real(2, 2)),
    *[call("linalg_solve", SQUARE, real(*shape)) for shape in ((4,), (2, 4), (4, 3))],
    call("linalg_solve", SQUARE[0], X, left=False),
    call("linalg_solve_triangular", SQUARE, real(4, 2), upper=False),
    call("linalg_solve_triangular", SQUARE[0], X, upper=True, left=False, unitriangular=True),
    call("linalg_svdvals", X),
    call("linalg_householder_product", real(2, 4, 3), real(2, 2)),
]

FAMILIES = {
    "pointwise": POINTWISE,
    "activations": ACTIVATIONS,
    "creation": CREATION,
    "views": VIEWS,
    "indexing": INDEXING,
    "reductions": REDUCTIONS,
    "products": PRODUCTS,
    "recurrent": RECURRENT,
    "norms": NORMS,
    "pooling": POOLING,
    "resampling": RESAMPLING,
    "spectra": SPECTRA,
    "linalg": LINALG,
}

ROW = np.broadcast_to(np.array([0.2, 0.9]), (4000, 2)).copy()
RANDOM = [
    *each("dropout alpha_dropout native_dropout", ROW, 0.3, True),
    *each("feature_dropout feature_alpha_dropout", np.ones((4000, 1, 2)), 0.3, True),
    call("dropout", ROW, 1.0, True),
    *each("rand randn", [4000, 2]),
    *each("rand_like randn_like bernoulli", ROW),
    call("bernoulli", ROW, 0.3),
    call("normal", ROW, 2.0),
    call("normal", 1.0, ROW),
    call("normal", 1.0, 2.0, [4000, 2]),
    call("normal_functional", ROW, 1.0, 2.0),
    call("uniform", ROW, -1.0, 3.0),
    call("exponential", ROW, 2.0),
    call("randint", 2, 5, [4000, 2]),
    call("randint_like", ROW, 2, 5),
    call("randperm", 4000),
    call("scaled_dot_product_attention", *[np.ones((4000, 1, 2))] * 3, dropout_p=0.3),
    call(
        "rnn_relu",
        *(np.ones((4000, 1, 2)), np.zeros((2, 4000, 2)), [np.ones((2, 2))] * 4),
        *(False, 2, 0.3, True, False, True),
    ),
]

EDGES = {
    "zeros": [0],
    "ones": [1],
    "ties": [-1, 0, 1],
    "bounds": [-6, -3, -2, -1, -0.5, 0, 0.5, 1, 2, 3, 6],
    "saturation": [-800, -40, 0, 40, 800],
}
"""Each case is also run with all its floats drawn from one of these."""


def at_edge(case, values, rng):
    """The case with other floats, in the same shapes."""

    def drawn(value):
        if isinstance(value, list):
            return list(map(drawn, value))
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "fc":
            return value
        array = np.asarray(rng.choice(values, value.shape), value.dtype)
        return np.sort(array) if case.op in ("searchsorted", "bucketize") else array

    kwargs = {name: drawn(value) for name, value in case.kwargs.items()}
    return Case(case.op, tuple(map(drawn, case.args)), kwargs)
