"""Which parts of an item, a dict or a frame are inputs, and which is the target."""

import collections
import dataclasses
import pathlib

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._engine.inputs import as_rows
from jaxgrad._torch.signatures import signature_of
from tests.data.test_datasets import Items
from tests.helpers import assert_same_model, mlp, table

N = 24
A, B, Y, W = np.random.default_rng(0).normal(size=(4, N, 3)).astype(np.float32)
Y, W = Y[:, 0], W[:, 0]


class One(nnx.Module):
    def __call__(self, x, training=False):
        return x.sum(1)


class Two(nnx.Module):
    def __call__(self, a, b):
        return (a - 2 * (1 if b is None else b)).sum(1)


class Masked(nnx.Module):
    def __call__(self, a, attention_mask=None, scale=1.0):
        return scale * (a if attention_mask is None else a * attention_mask).sum(1)


class Loose(nnx.Module):
    def __call__(self, a, attention_mask=None, **rest):
        return a.sum(1) + rest.get("b", jnp.zeros_like(a)).sum(1)


Named = collections.namedtuple("Named", "b index price a")
Renamed = collections.namedtuple("Renamed", "left right label")
Record = dataclasses.make_dataclass("Record", ["a", "b", "price", "file"])
BOTH = {"a": A, "b": B}
WITH_MASK = {"a": A, "attention_mask": B}

ITEMS = [
    (One, lambda i: (A[i], Y[i], i), None, A),
    (One, lambda i: [A[i], Y[i], 1000 + i, f"{i}.png"], None, A),
    (One, lambda i: (i, A[i], Y[i]), None, A),
    (One, lambda i: (pathlib.Path("p"), A[i], Y[i]), 2, A),
    (One, lambda i: (A[i], Y[i], W[i]), 1, A),
    (One, lambda i: (Y[i], A[i]), 0, A),
    (One, lambda i: (A[i], {"price": Y[i], "file": "f"}), "price", A),
    (One, lambda i: {"image": A[i], "price": Y[i], "age": W[i], "id": "s"}, "price", A),
    (One, lambda i: {"x": A[i], "y": Y[i], "ragged": np.ones(i)}, "y", {"x": A}),
    (Two, lambda i: (A[i], B[i], Y[i]), None, BOTH),
    (Two, lambda i: (A[i], B[i], Y[i], i), None, BOTH),
    (Two, lambda i: (A[i], B[i], Y[i]), -1, BOTH),
    (Two, lambda i: ((A[i], B[i]), Y[i]), None, BOTH),
    (Two, lambda i: ({"b": B[i], "a": A[i], "id": "s"}, Y[i], i), None, BOTH),
    (Two, lambda i: (A[i], None, Y[i]), None, {"a": A}),
    (Two, lambda i: Named(B[i], i, Y[i], A[i]), None, BOTH),
    (Two, lambda i: Named(B[i], i, Y[i], A[i]), "price", BOTH),
    (Two, lambda i: Renamed(A[i], B[i], Y[i]), "label", BOTH),
    (Two, lambda i: Record(A[i], B[i], Y[i], "f"), "price", BOTH),
    (Masked, lambda i: (A[i], Y[i], i), None, A),
    (Masked, lambda i: (A[i], None, Y[i]), None, A),
    (Masked, lambda i: (A[i], B[i], Y[i], i), 2, WITH_MASK),
    (Masked, lambda i: {"a": A[i], "attention_mask": None, "y": Y[i]}, "y", {"a": A}),
    (Loose, lambda i: {"a": A[i], "b": B[i], "y": Y[i], "id": "s"}, "y", BOTH),
]


def read(model, data, y=None):
    rows = as_rows(data, y, signature=signature_of(model))
    return rows.example(N), np.concatenate(list(rows.channels(targets=True)))[:, 0]


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize(("model", "item", "y", "inputs"), ITEMS)
def test_the_parts_of_an_item_find_their_places(model, item, y, inputs, as_list):
    data = list(map(item, range(N))) if as_list else Items(N, item)
    np.testing.assert_equal(read(model(), data, y), (inputs, Y))


@pytest.mark.parametrize(
    ("model", "item", "y", "message"),
    [
        (One, lambda i: (A[i], Y[i], W[i]), None, "more than one could be the target.*y=1"),
        (One, lambda i: (A[i], Y[i], i % 3), None, "more than one could be the target"),
        (One, lambda i: (A[i], 3 * i // 2, W[i]), None, "more than one could be the target"),
        (One, lambda i: (A[i], Y[i]), 2, "position from 0 to 1"),
        (One, lambda i: {"x": A[i], "y": Y[i]}, "label", "not among the entries of x: 'x', 'y'"),
        (One, lambda i: {"x": A[i], "y": Y[i]}, None, "name it, as in y='y'"),
        (One, lambda i: {"x": A[i], "y": Y[i]}, ["y"], "Name one, as in y='y'"),
        (One, lambda i: {"p": A[i], "q": B[i], "y": Y[i]}, "y", "Name the input 'x'"),
        (One, lambda i: {"y": Y[i], "text": "s"}, "y", "holds no numbers"),
        (Two, lambda i: (A[i], B[i], i), None, "more than one could be the target"),
        (Two, lambda i: (A[i], B[i]), None, "only the model's inputs"),
        (Two, lambda i: (A[i], B[i]), 1, "the target cannot also be one"),
        (Two, lambda i: {"a": A[i], "b": B[i]}, "b", "lacks 'b'"),
        (Two, lambda i: (A[i], B[i] if i < 20 else None, Y[i]), None, "None in only one of"),
        (Masked, lambda i: (A[i], B[i], Y[i]), None, "more than one could be the target"),
        (Masked, lambda i: (A[i], Y[i], B[i]), 1, "part 2 could be the model's 'attention_mask'"),
        (Masked, lambda i: (A[i], i, Y[i]), 2, "part 1 could be the model's 'attention_mask'"),
        (Masked, lambda i: (A[i], B[i] if i else None, Y[i]), None, "None in only one of"),
        (Masked, lambda i: {"a": A[i], "atention_mask": B[i], "y": Y[i]}, "y", "'atention_mask'"),
        (Masked, lambda i: {"a": A[i], "mask": B[i], "y": Y[i]}, "y", "no 'attention_mask'"),
        (Masked, lambda i: {"a": A[i], "scale": None, "y": Y[i]}, "y", "another default"),
        (
            Masked,
            lambda i: {"a": A[i], "y": Y[i]} | ({"attention_mask": B[i]} if i else {}),
            "y",
            "of x has 'a', 'attention_mask', 'y'",
        ),
    ],
)
def test_a_guess_that_could_be_wrong_is_refused(model, item, y, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jg.losses(model(), Items(N, item), y)


class WithLengths(nnx.Module):
    def __call__(self, a, seq_lens):
        return a.sum(1) / seq_lens


class WithMask(nnx.Module):
    def __call__(self, a, mask):
        return (a * mask).sum(1)


LENGTHS, RATINGS = 1 + np.arange(N) % 3, 1 + np.arange(N) // 2 % 3
IS_REAL = np.arange(3) < LENGTHS[:, None]


@pytest.mark.parametrize(
    ("model", "name", "values"), [(WithLengths, "seq_lens", LENGTHS), (WithMask, "mask", IS_REAL)]
)
def test_lengths_or_a_mask_after_the_target_are_not_taken_for_it(model, name, values):
    a = A * IS_REAL
    expected = {"a": a, name: values}, RATINGS
    np.testing.assert_equal(read(model(), list(zip(a, values, RATINGS, strict=True))), expected)
    items = list(zip(a, RATINGS, values, strict=True))
    with pytest.raises(ValueError, match=f"suit the model's '{name}'. Name the target, as in y=1"):
        read(model(), items)
    np.testing.assert_equal(read(model(), items, 1), expected)


def test_nor_are_lengths_of_rows_whose_padding_does_not_show():
    labels = RATINGS - 1
    np.testing.assert_equal(
        read(WithLengths(), list(zip(A, LENGTHS, labels, strict=True)))[1], labels
    )
    with pytest.raises(ValueError, match="suit the model's 'seq_lens'"):
        read(WithLengths(), list(zip(A, labels, LENGTHS, strict=True)))


def test_a_label_that_equals_its_position_is_no_index():
    weighted = [(A[i], i % 2, W[i]) for i in range(N)]
    assert as_rows(weighted, subset=[0, 1], signature=signature_of(One())).y_shape is None
    triples = [(A[i], B[i], i % 2) for i in range(N)]
    assert as_rows(triples, subset=[0, 1], signature=signature_of(Two())).y_is_integer


def test_none_is_passed_and_extras_need_no_name_to_predict():
    expected = (A - 2).sum(1)
    np.testing.assert_allclose(jg.predict(Two(), {"a": A, "b": None}), expected, 1e-5)
    data = [{"a": A[i], "b": None, "price": Y[i], "id": "s"} for i in range(N)]
    np.testing.assert_allclose(jg.predict(Two(), data), expected, 1e-5)
    weighted = Items(N, lambda i: (A[i], Y[i], W[i]))
    np.testing.assert_allclose(jg.predict(One(), weighted), A.sum(1), 1e-5)


def test_what_kwargs_may_swallow_or_leak_is_told():
    class Greedy(nnx.Module):
        def __call__(self, **inputs):
            return sum(each.reshape(len(each), -1).sum(1) for each in inputs.values())

    with pytest.warns(UserWarning, match="'atention_mask'.*kwargs"):
        as_rows({"a": A, "atention_mask": B}, signature=signature_of(Loose()))
    data = {"a": A, "label": Y}
    with pytest.warns(UserWarning, match="depends on 'label'"):
        jg.predict(Greedy(), data)
    np.testing.assert_allclose(jg.predict(Loose(), data), A.sum(1), 1e-5)
    np.testing.assert_allclose(jg.losses(Greedy(), data, "label"), (A.sum(1) - Y) ** 2, 1e-4)


def frames():
    columns = {"id": [f"row{i}" for i in range(N)], "x": A[:, 0], "price": Y}
    columns |= {"q": A[:, 1], "day": np.arange(N).astype("M8[D]").astype("M8[ms]"), "r": A[:, 2]}
    return columns


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_a_column_is_named_and_text_is_left_out(library):
    module = pytest.importorskip(library)
    make = module.table if library == "pyarrow" else module.DataFrame
    frame = make(frames())
    np.testing.assert_equal(read(One(), frame, "price"), (A, Y))
    rows = as_rows(frame, ["price", "x"], signature=signature_of(One()))
    assert (rows.columns, rows.target_columns) == (("q", "r"), ("price", "x"))
    nested = make({"a": A.tolist(), "y": Y, "attention_mask": B.tolist(), "text": ["s"] * N})
    np.testing.assert_equal(read(Masked(), nested, "y"), (WITH_MASK, Y))
    flat = make({"b": W, "y": Y, "a": A[:, 0], "row": np.arange(N)})
    np.testing.assert_equal(read(Two(), flat, "y"), ({"a": A[:, 0], "b": W}, Y))
    with pytest.raises(ValueError, match="y names 'cost', but the columns of x are 'id'"):
        jg.losses(One(), frame, "cost")
    with pytest.raises(ValueError, match="left out: 'id', 'day'"):
        jg.losses(mlp(5), frame, "price")
    amounts = make(frames() | {"q": ["1,200.5"] * N})
    with pytest.raises(TypeError, match=r"'1,200\.5' at row 0"):
        jg.losses(One(), amounts, "price")


def test_a_column_that_numbers_the_rows_is_left_out():
    frame = pd.DataFrame(A).assign(Id=np.arange(N)[::-1] * 7, price=Y)
    np.testing.assert_equal(read(One(), frame, "price"), (A, Y))
    np.testing.assert_equal(read(One(), frame[["Id", "price"]], "price")[0][:, 0], frame["Id"])
    shops = frame.assign(Id=np.arange(N) % 3)
    assert read(One(), shops, "price")[0].shape == (N, 4)
    assert read(One(), frame.drop(columns="price"), Y)[0].shape == (N, 4)


@pytest.mark.slow
def test_a_trained_model_knows_whether_an_id_is_its_input():
    frame = pd.DataFrame(A).assign(id=np.arange(N), price=Y)
    for data, width in (frame, 3), (frame.assign(id=np.arange(N) % 3), 4):
        model = mlp(width)
        jg.fit(model, data, "price", epochs=1, validation=data[:2])
        expected = jg.predict(model, data.to_numpy()[:2, :width])
        np.testing.assert_array_equal(jg.predict(model, data[:2]), expected)


def test_errors_say_what_to_pass_in_its_place():
    with pytest.raises(ValueError, match=r"the input is part 1.*\(x, x\)"):
        jg.losses(mlp(), Items(N, lambda i: (A[i], Y[i])), 0)
    with pytest.raises(TypeError, match="name one of them as y"):
        jg.losses(mlp(), Items(N, lambda i: (A[i], {"a": Y[i], "b": W[i]})))
    with pytest.raises(TypeError, match="pass the loader itself"):
        jg.predict(mlp(), (batch for batch in [A, B]))


@pytest.mark.slow
def test_fit_reads_no_item_outside_its_subset():
    (x, y), seen = table(), set()
    data = Items(64, lambda i: seen.add(i) or (x[i], int(y[i] > 0), i))
    jg.fit(mlp(), data, epochs=1, subset=range(40, 60))
    assert seen == set(range(40, 60))
    jg.fit_many([mlp(), mlp()], data, epochs=1, subsets=[range(40, 60), range(20, 40)])
    assert seen == set(range(20, 60))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["frame", "dict", "list", "reversed"])
def test_the_name_holds_in_every_function(form):
    data, name = {
        "frame": (pd.DataFrame(frames()), "price"),
        "dict": ({"features": A, "price": Y, "id": frames()["id"]}, "price"),
        "list": ([{"features": A[i], "price": Y[i], "idx": i} for i in range(N)], "price"),
        "reversed": ([(Y[i], A[i], W[i]) for i in range(N)], 0),
    }[form]
    same = np.testing.assert_array_equal
    ours, theirs = jg.standardized(mlp(), data, name), jg.standardized(mlp(), A, Y)
    history = jg.fit(ours, data, name, epochs=2, validation=data)
    same(history.val_loss, jg.fit(theirs, A, Y, epochs=2, validation=(A, Y)).val_loss)
    same(jg.predict(ours, data), jg.predict(theirs, A))
    same(jg.select(ours, data, 3), jg.select(theirs, A, 3))
    same(jg.grad_norms(ours, data, name).norm, jg.grad_norms(theirs, A, Y).norm)
    options = {"method": "dot"}
    same(
        jg.influence(ours, data, name, on=data, **options),
        jg.influence(theirs, A, Y, on=(A, Y), **options),
    )
    many = [mlp(), mlp()]
    jg.fit_many(many[:1], data, name, epochs=1, validation=data)
    jg.fit_many(many[1:], A, Y, epochs=1)
    assert_same_model(*many)
    make = lambda rngs: jg.MLP(3, 1, depth=0, rngs=rngs)
    trees = [jg.fit_tree(make, *each, epochs=1, max_depth=0) for each in [(data, name), (A, Y)]]
    same(jg.predict(trees[0], data), jg.predict(trees[1], A))


@pytest.mark.slow
def test_pytorch_modules_need_no_wrapper():
    torch = pytest.importorskip("torch")
    a, b, y = map(torch.tensor, (A, B, Y[:, None]))

    class Pair(torch.nn.Linear):
        def forward(self, right, left):
            return super().forward(right if left is None else right - 2 * left)

    class Optional(torch.nn.Linear):
        def forward(self, x, mask=None):
            return super().forward(x if mask is None else x * mask)

    class OfBatch(torch.nn.Linear):
        def forward(self, batch):
            return super().forward(batch["image"])

    def check(net, data, name, *inputs, model=None):
        expected = net(*inputs).detach()
        np.testing.assert_allclose(jg.predict(model or net, data), expected, atol=1e-5)
        losses = jg.losses(model or net, data, name)
        np.testing.assert_allclose(losses, ((expected - y) ** 2)[:, 0], atol=1e-4)

    pair, triples = Pair(3, 1), torch.utils.data.TensorDataset(a, b, y)
    check(pair, triples, None, a, b)
    check(pair, triples, 2, a, b, model=jg.from_torch(pair, triples))
    check(pair, triples, 2, a, b, model=jg.from_torch(pair, triples[:4]))
    check(pair, triples, None, a, b, model=jg.Ensemble([pair]))
    gaps = [(a[i], None, y[i]) for i in range(N)]
    check(pair, gaps, None, a, None)
    graph = jg.from_torch(pair, {"right": a, "left": None})
    check(pair, gaps, None, a, None, model=graph)
    np.testing.assert_allclose(graph(right=A, left=None), pair(a, None).detach(), atol=1e-5)

    dicts = [{"image": a[i], "label": y[i], "id": "s"} for i in range(N)]
    check(torch.nn.Sequential(torch.nn.Linear(3, 1)), dicts, "label", a)
    check(OfBatch(3, 1), dicts, "label", {"image": a})

    net = Optional(3, 1)
    with pytest.raises(ValueError, match="For predict and select"):
        jg.predict(net, triples)
    jg.fit(net, triples, 2, epochs=1)
    check(net, triples, 2, a, b)
    with pytest.raises(ValueError, match="would not get 'mask'"):
        jg.predict(jg.standardized(net, a), {"x": a, "mask": b})
    with pytest.raises(TypeError, match="outputs=False"):
        jg.standardized(net, dicts)
