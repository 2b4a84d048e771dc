import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad import Padded
from jaxgrad._engine.inputs import as_rows
from tests.helpers import assert_close, assert_same_model, compiles, mlp


class Tagger(nnx.Module):
    """Logits for each token, from it and the mean of its text. Id 0 is padding."""

    def __init__(self, masks=True, pools=False):
        rngs = nnx.Rngs(0)
        self.words = nnx.Embed(20, 6, rngs=rngs)
        self.mix, self.head = nnx.Linear(6, 6, rngs=rngs), nnx.Linear(6, 3, rngs=rngs)
        self.masks, self.pools = masks, pools

    def __call__(self, ids):
        h = jnp.tanh(self.mix(self.words(ids)))
        keep = (ids != 0)[..., None] | (not self.masks)
        mean = (h * keep).sum(1, keepdims=True) / keep.sum(1, keepdims=True)
        return self.head(mean[:, 0] if self.pools else h + mean)


def texts(count=300, seed=0, longest=45):
    rng = np.random.default_rng(seed)
    lengths = np.clip(rng.lognormal(2.6, 0.6, count).astype(int), 2, longest)
    return [rng.integers(1, 20, length) for length in lengths]


def by_hand(model, ids, labels=None):
    """The outputs of one unpadded row in float64, or its loss and its gradient's norm."""
    w = {
        ".".join(path): np.asarray(v[...], np.float64)
        for path, v in nnx.to_flat_state(nnx.state(model))
    }
    e = w["words.embedding"][ids]
    h = np.tanh(e @ w["mix.kernel"] + w["mix.bias"])
    top = h.mean(0, keepdims=True) if model.pools else h + h.mean(0)
    logits = top @ w["head.kernel"] + w["head.bias"]
    if labels is None:
        return logits[0] if model.pools else logits
    p = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    onehot = np.eye(3)[np.atleast_1d(labels)]
    errors = (p - onehot) / len(p)
    back = errors @ w["head.kernel"].T
    back = (back.sum(0) / len(ids) + (0 if model.pools else back)) * (1 - h**2)
    table = np.zeros((20, 6))
    np.add.at(table, ids, back @ w["mix.kernel"].T)
    parts = table, e.T @ back, back.sum(0), top.T @ errors, errors.sum(0)
    return -(onehot * np.log(p)).sum(1).mean(), np.concatenate([a.ravel() for a in parts])


@pytest.mark.slow
def test_norms_are_those_of_the_unpadded_rows_in_their_order():
    model, x = Tagger(), texts()
    y = [ids % 3 for ids in x]
    data = Padded(list(zip(x, y, strict=True)), fill={"y": -100})
    assert len(as_rows(data).lengths.sizes) > 1
    scores = jg.grad_norms(model, data, loss="cross_entropy")
    losses, gradients = zip(*(by_hand(model, *row) for row in data), strict=True)
    assert_close(scores.loss, losses)
    assert_close(scores.norm, np.linalg.norm(gradients, axis=1))

    with compiles() as seen:
        some = jg.grad_norms(model, data, loss="cross_entropy", subset=[7, 2, 7, 150])
    assert_close(some.norm, scores.norm[[7, 2, 7, 150]])
    assert not seen


def classes(x):
    return np.array([ids.sum() % 3 for ids in x])


def gradients_by_hand(model, x, y):
    return np.array([by_hand(model, *row)[1] for row in zip(x, y, strict=True)])


def joined(by_path):
    """In the order of `by_hand`."""
    order = "words.embedding", "mix.kernel", "mix.bias", "head.kernel", "head.bias"
    return np.concatenate([by_path[path].ravel() for path in order])


def test_an_output_for_each_position_is_zero_past_the_rows_end():
    model, x = Tagger(), texts()
    outputs = jg.predict(model, Padded(x))
    assert outputs.shape == (300, 45, 3)
    expected = np.zeros(outputs.shape)
    for row, ids in zip(expected, x, strict=True):
        row[: len(ids)] = by_hand(model, ids)
    assert_close(outputs, expected)
    assert jg.predict(model, Padded(x), subset=[]).shape == (0, 45, 3)
    with pytest.raises(ValueError, match="an output for each position"):
        jg.select(model, Padded(x), 2, method="entropy", loss="cross_entropy")


@pytest.mark.slow
def test_gradients_and_their_sums_are_those_of_the_unpadded_rows():
    model, x = Tagger(pools=True), texts(120)
    y, data, options = classes(x), Padded(x), {"loss": "cross_entropy"}
    assert len(as_rows(data).lengths.sizes) == 2
    expected = gradients_by_hand(model, x, y)
    positions, chunks = zip(*jg.iter_grads(model, data, y, **options), strict=True)
    assert np.concatenate(positions).tolist() == list(range(120))
    assert_close(np.concatenate([each["head.bias"] for each in chunks]), expected[:, -3:])

    weights = np.where(np.arange(120) < 100, 0, np.arange(120.0))
    total = jg.grad_sum(model, data, y, weights=weights, **options)
    assert_close(joined(total), weights @ expected)
    with pytest.raises(ValueError, match="Padding changes"):
        jg.grad_sum(Tagger(masks=False, pools=True), data, y, weights=0 * weights, **options)


@pytest.mark.slow
def test_products_between_two_sets_take_the_longer_length():
    model, x, other = Tagger(pools=True), texts(20), texts(3, seed=1, longest=6)
    y, labels = classes(x), classes(other)
    options = {"on": (Padded(other), labels), "loss": "cross_entropy"}
    products = gradients_by_hand(model, x, y) @ gradients_by_hand(model, other, labels).T
    assert_close(jg.influence(model, Padded(x), y, method="dot", **options), products, 1e-3)

    # A longer row outside the subset adds padding, and nothing else.
    more = Padded([*x, np.ones(60, int)]), [*y, 0]
    scores = jg.influence(model, Padded(x), y, **options)
    assert_close(jg.influence(model, *more, subset=range(20), **options), scores, 1e-3)

    kernel = jg.grad_kernel(model, Padded(other[:1]), Padded(x), wrt="head.bias")
    assert_close(kernel, np.full((1, 20), 3.0))


@pytest.mark.slow
def test_picks_and_a_stack_equal_those_on_padded_arrays():
    model, x = Tagger(pools=True), texts(20, longest=9)
    arrays, y = np.array([np.pad(ids, (0, 9 - len(ids))) for ids in x]), classes(x)
    for method in ("lcmd", "margin"):
        options = {"method": method, "loss": "cross_entropy", "labeled": [1], "wrt": "head"}
        picks = (jg.select(model, each, 3, **options).tolist() for each in (Padded(x), arrays))
        assert next(picks) == next(picks)

    options = {"epochs": 1, "loss": "cross_entropy", "optimizer": optax.sgd(0.5), "stack": True}
    ours, plain = ([nnx.clone(model) for _ in range(2)] for _ in range(2))
    jg.fit_many(ours, Padded(x), y, validation=(Padded(x[:5]), y[:5]), **options)
    jg.fit_many(plain, arrays, y, **options)
    assert_same_model(ours[1], plain[1], atol=1e-6)


@pytest.mark.slow
def test_a_run_equals_one_on_padded_arrays_and_resumes(tmp_path):
    x, held = texts(24, longest=9), texts(8, seed=1, longest=12)
    fit = functools.partial(
        jg.fit, epochs=2, batch_size=8, loss="cross_entropy", optimizer=optax.sgd(0.5)
    )
    arrays = lambda rows, fill: np.array([[*r, *[fill] * (12 - len(r))] for r in rows])
    plain = Tagger()
    fit(plain, arrays(x, 0), arrays([ids % 3 for ids in x], -100))

    data, validation = (
        Padded([{"ids": ids, "labels": ids % 3, "id": "a"} for ids in rows], fill={"labels": -100})
        for rows in (x, held)
    )
    model = Tagger()
    options = {"validation": validation, "metrics": ["accuracy"], "checkpoint": tmp_path / "run"}
    fit(Tagger(), data, "labels", **options)
    history = fit(model, data, "labels", **options)
    assert_same_model(model, plain, atol=1e-6)
    is_right = np.concatenate([by_hand(model, ids).argmax(1) == ids % 3 for ids in held])
    assert_close(history.metrics["accuracy"][-1], is_right.mean())

    options = {"validation": Padded(list(validation)), "metrics": ["accuracy"]}
    with pytest.raises(ValueError, match=r"validation loss.*fill=\{'labels': -100\}"):
        fit(model, data, "labels", **options)


@pytest.mark.parametrize(
    ("masks", "fill", "cure"),
    [
        (False, {"y": -100}, "Give it a mask"),
        pytest.param(True, 0, r"fill=\{'y': -100\}", marks=pytest.mark.slow),
    ],
)
def test_padding_that_changes_a_result_is_refused(masks, fill, cure):
    data = Padded([(ids, ids % 3) for ids in texts(20)], fill=fill)
    with pytest.raises(ValueError, match=f"Padding changes the results.*{cure}"):
        jg.losses(Tagger(masks), data, loss="cross_entropy")


@pytest.mark.slow
def test_padding_that_changes_only_a_gradient_is_refused():
    """Biases start at 0, so zeros add nothing to the sum until the first step."""

    class Summed(nnx.Linear):
        def __call__(self, x):
            return super().__call__(x).sum(axis=1)

    model, x = Summed(2, 1, rngs=nnx.Rngs(0)), [np.ones((n, 2)) for n in (3, 5, 4, 9)]
    assert_close(jg.predict(model, Padded(x))[:, 0], model.kernel.sum() * np.array([3, 5, 4, 9]))
    before = nnx.clone(model)
    for function in (jg.grad_norms, functools.partial(jg.fit, epochs=1)):
        with pytest.raises(ValueError, match="Padding changes"):
            function(model, Padded(x), np.zeros(4))
    assert_same_model(model, before)


@pytest.mark.slow
def test_neither_a_close_fit_nor_augmentation_passes_for_an_effect_of_padding():
    model, x = Tagger(pools=True), texts(40)
    y = np.array([by_hand(model, ids) for ids in x]) + 1e-6
    assert jg.losses(model, Padded(x), y).max() < 1e-10

    class Shuffled(list):
        generator = np.random.default_rng(0)

        def __getitem__(self, index):
            return self.generator.integers(1, 20, len(x[index]))

    assert jg.losses(model, Padded(Shuffled(x)), y).min() > 1e-8


@pytest.mark.slow
def test_outputs_follow_the_right_one_of_two_lengths():
    class Translator(nnx.Module):
        def __call__(self, source, target):
            return target[:, 1:] + source.sum(axis=1, keepdims=True)

    lengths = [(4, 4), (4, 4), (4, 4), (9, 9), (2, 7), (6, 3)]
    data = Padded([{"source": [1] * a, "target": [10] * b} for a, b in lengths])
    expected = [[10 + a] * (b - 1) + [0] * (9 - b) for a, b in lengths]
    assert jg.predict(Translator(), data).tolist() == expected


# The choice of lengths, and the forms of data.


@pytest.mark.parametrize("seed", range(5))
def test_every_row_gets_one_of_a_few_sizes_that_keep_tied_lengths_tied(seed):
    x = texts(2000, seed, longest=int(np.random.default_rng(seed).integers(30, 200)))
    lengths = as_rows(Padded([(ids, ids[1:]) for ids in x])).lengths
    split = lengths.split(np.arange(2000))
    assert 1 < len(split) <= 4 and sorted(np.concatenate(list(split.values()))) == list(range(2000))
    for size, numbers in split.items():
        assert size[0] == size[1] + 1 >= max(len(x[i]) for i in numbers)
    assert sum(size[0] * len(numbers) for size, numbers in split.items()) < 1.6 * sum(map(len, x))


def test_similar_data_choose_the_same_lengths():
    chosen = {tuple(as_rows(Padded(texts(5000, seed))).lengths.sizes) for seed in range(3)}
    assert chosen == {((8,), (16,), (24,), (45,))}


def read(x, y=None):
    rows = as_rows(x, y)
    return jax.tree.map(np.ndarray.tolist, rows.example(3)), rows.y_shape


def test_forms_of_data():
    rows, padded = [[1, 2], [], [3]], [[1, 2], [0, 0], [3, 0]]
    assert read(Padded(rows)) == read(Padded(tuple(map(tuple, rows)))) == (padded, None)
    assert read(Padded(pd.Series(rows, index=[2, 1, 0]))) == (padded, None)
    assert (
        read(Padded(rows), Padded(rows)) == read(Padded([(r, r) for r in rows])) == (padded, (2,))
    )
    assert read(Padded([[r, 1] for r in rows])) == (padded, ())

    columns = {"ids": rows, "mask": [[True] * len(r) for r in rows], "labels": rows}
    expected = {"ids": [[1, 2], [9, 9], [3, 9]], "mask": [[1, 1], [0, 0], [1, 0]]}
    for form in (collections.UserDict, pd.DataFrame):
        assert read(Padded(form(columns), fill={"ids": 9}), "labels") == (expected, (2,))

    images = [np.ones((1, 2), np.uint8), np.ones((2, 1), np.uint8)]
    assert read(Padded(images, fill=-1))[0] == [[[1, 1], [-1, -1]], [[1, -1], [1, -1]]]
    assert repr(Padded(rows)) == "Padded(3 rows of lengths 0 to 2)"

    growing = Padded(rows)
    rows.append([1, 2, 3])
    assert read(growing)[0][0] == [1, 2, 0]


def edited():
    rows = [[1, 2], [3]]
    data = Padded(rows)
    rows[1].append(4)
    return read(data)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jg.predict(mlp(), [[1, 2], [3]]), "jg.Padded"),
        (lambda: jg.predict(mlp(), {"ids": [[1, 2], [3]]}), "jg.Padded"),
        (lambda: read([(np.ones(2), 0), (np.ones(3), 1)]), "jg.Padded"),
        (lambda: Padded([]), "no rows"),
        (lambda: Padded(iter([[1]])), r"list\(dataset\)"),
        (lambda: Padded({"a": [[1]], "b": [[1], [2]]}), "one number of rows"),
        (lambda: Padded([([1], [1])], fill={"labels": -100}), "'labels', but .* 'x', 'y'"),
        (lambda: Padded([[1]], fill=np.nan), "finite"),
        (lambda: Padded([[1]], fill="pad"), "must be a number"),
        (lambda: Padded([np.ones(2), np.ones((3, 2))]), "cannot add an axis"),
        (edited, "make a new Padded"),
        (lambda: jg.predict(mlp(), Padded([[1, 2, 3], [1, 2]])), "take any length"),
        (lambda: jg.standardized(mlp(), Padded([[1, 2, 3], [1]])), "takes no Padded"),
        (
            lambda: jg.fit_tree(
                lambda rngs: mlp(), Padded([[1, 2], [1]]), [0, 1], max_depth=1, steps=1
            ),
            "no Padded",
        ),
    ],
)
def test_mistakes(call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        call()


@pytest.mark.slow
def test_parts_and_loaders_of_it_are_padded_alike():
    data = pytest.importorskip("torch.utils.data")
    model, ids = Tagger(), texts(12, longest=8)
    ids[1], ids[3] = ids[1][:3], ids[3][:5]
    whole = Padded([(each, each % 3) for each in ids], fill={"y": -100})
    part = data.Subset(data.Subset(whole, range(1, 12)), [2, 0, 5])
    expected = [by_hand(model, ids[i], ids[i] % 3)[0] for i in (3, 1, 6)]
    for given in part, data.DataLoader(part, batch_size=2, shuffle=True):
        np.testing.assert_allclose(jg.losses(model, given, loss="cross_entropy"), expected, 1e-5)
    history = jg.fit(model, whole, epochs=1, loss="cross_entropy", validation=part)
    assert np.isfinite(history.val_loss).all()
    with pytest.raises(TypeError, match="does not pad the items of a Padded"):
        jg.fit(model, data.DataLoader(part, batch_size=2), epochs=1, loss="cross_entropy")
