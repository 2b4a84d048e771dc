"""Whatever saves, loads as it was, or the user is told."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._files import container, recipes
from jaxgrad._models.chain import Chain, Step
from jaxgrad._models.structure import take_apart
from jaxgrad._models.tree import ResidualTree
from tests.files.forging import FORMAT1, without_optional_keys
from tests.helpers import assert_same_model, mlp, slow_except, table

X, Y = table(16)


class Holder(nnx.Module):
    def __init__(self, **values):
        for name, value in values.items():
            setattr(self, name, nnx.Variable(value))


def dropping(impl):
    return jg.MLP(3, 1, depth=1, width=4, dropout=0.5, rngs=nnx.Rngs(jax.random.key(0, impl=impl)))


def one_node_tree(network):
    parts = take_apart(network)
    columns = {name: jnp.zeros((1, 3)) for name in ("low", "side", "cut", "blend")}
    columns |= {"high": jnp.ones((1, 3)), "mean": jnp.zeros((1, 1)), "scale": jnp.ones((1, 1))}
    columns |= {"lineage": jnp.zeros((1, 1), int), "n_points": jnp.ones(1, int)}
    columns |= {"rmse": jnp.ones(1), "seconds": jnp.ones(1)}
    return ResidualTree(parts.evaluating([leaf[None] for leaf in parts.leaves]), **columns)


def zeroed(model):
    """A `like` with none of the model's values, so that only the file can supply them."""
    parts = take_apart(model)
    return parts.assemble([jax.device_put(np.zeros_like(leaf)) for leaf in parts.leaves])


def assert_identical(loaded, model):
    ours, theirs = take_apart(loaded), take_apart(model)
    assert (ours.names, ours.key_kinds) == (theirs.names, theirs.key_kinds)
    for a, b in zip(ours.leaves, theirs.leaves, strict=True):
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


@pytest.mark.parametrize("impl", slow_except(["rbg"], ["threefry2x32", "rbg", "unsafe_rbg"]))
def test_keys_keep_their_generator(impl, tmp_path):
    with jax.default_prng_impl(impl):
        chain = Chain([Step("dropout", (("p", 0.5),), "0")])
    nested = jg.standardized(one_node_tree(jg.standardized(dropping(impl), X)), X)
    for model in (chain, nested, dropping(impl)):
        jg.save(model, path := tmp_path / "m")
        assert_identical(jg.load(path), model)
        with jax.default_prng_impl("unsafe_rbg" if impl == "rbg" else "rbg"):
            assert_identical(jg.load(path), model)
    assert_identical(jg.load(path, like=dropping("threefry2x32")), model)
    assert_identical(jg.load(without_optional_keys(path), like=zeroed(model)), model)


def test_released_files_open_whatever_the_generator():
    expected = json.loads((FORMAT1 / "rbg.json").read_text())
    model = jg.load(FORMAT1 / "rbg.safetensors")
    key = model.blocks[0].dropout.rngs.key[...]
    assert jax.random.key_impl(key) == "rbg"
    assert jax.random.key_data(key).tolist() == expected["key"]
    np.testing.assert_allclose(jg.predict(model, expected["x"]), expected["predictions"], 1e-5)

    model = jg.load(FORMAT1 / "mlp.safetensors")
    with jax.default_prng_impl("rbg"):
        assert_identical(jg.load(FORMAT1 / "mlp.safetensors"), model)


@pytest.mark.parametrize("shape", [(), (0, 2), (3,)])
def test_every_dtype_comes_back(shape, tmp_path):
    names = "bool int4 uint4 int8 uint16 float8_e4m3fn float8_e5m2 bfloat16 float16 complex64"
    model = Holder(**{name: jax.device_put(np.ones(shape, name)) for name in names.split()})
    jg.save(model, tmp_path / "m")
    assert_identical(jg.load(tmp_path / "m", like=zeroed(model)), model)


def test_odd_models_come_back(tmp_path):
    quantized = mlp(depth=0)
    quantized.head.kernel.set_value(jnp.ones((3, 1), jnp.int32))
    numpy_option = mlp()
    numpy_option.fourier_scale = np.float64(numpy_option.fourier_scale)
    sizes = ("in_features", np.int64(3)), ("out_features", 1), ("bias", True)
    for model, like in (
        (Holder(), Holder()),
        (Holder(**{"training/x": jnp.ones(2)}), Holder(**{"training/x": jnp.zeros(2)})),
        (Chain([Step("linear", sizes, "training/é 1.__metadata__")]), None),
        (Chain([]), None),
        (quantized, None),
        (numpy_option, None),
        (one_node_tree(one_node_tree(mlp(depth=0))), None),
    ):
        jg.save(model, tmp_path / "m")
        assert_identical(jg.load(tmp_path / "m", like=like), model)


def test_big_endian_arrays_come_back(tmp_path):
    jg.save(Holder(v=np.arange(3, dtype=">f4")), tmp_path / "m")
    assert jg.load(tmp_path / "m", like=Holder(v=np.zeros(3, ">f4"))).v[...].tolist() == [0, 1, 2]


def test_odd_metadata_comes_back(tmp_path):
    deep = json.loads("[" * 190 + "]" * 190)
    metadata = {"nan": np.nan, "inf": -np.inf, "big": 2**70, "text": "\ud800\0", "deep": deep}
    jg.save(Holder(), tmp_path / "m", metadata=metadata)
    assert repr(jg.load_metadata(tmp_path / "m")) == repr(metadata)
    with pytest.raises(TypeError, match="two keys that JSON writes as '1'"):
        jg.save(Holder(), tmp_path / "m", metadata={"a": {1: 2, "1": 3}})


def test_what_could_not_load_is_not_saved(tmp_path):
    twice = Holder(**{"a.b": jnp.ones(1)})
    twice.a = Holder(b=jnp.zeros(1))
    jg.save(mlp(), path := tmp_path / "m")
    for model, message in (
        (twice, "two of its arrays have the path 'a.b'"),
        (Holder(__metadata__=jnp.ones(1)), "reserves the name"),
        (Holder(v=np.array(["text"])), "'v' holds str"),
    ):
        with pytest.raises(ValueError, match=f"Cannot save .*m'.*{message}"):
            jg.save(model, path)
    assert_same_model(jg.load(path), mlp())


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model.model.head.kernel.set_value(jnp.ones((3, 5))),
        lambda model: setattr(model.model.head, "dot_general", lambda *a, **k: 0),
        lambda model: model.model.head.kernel.set_metadata(on_get_value=lambda _, v: v),
        lambda model: setattr(model.model, "activation", "unknown"),
        lambda model: setattr(model.model, "__class__", type("Mine", (jg.MLP,), {})),
        lambda model: setattr(model, "extra", nnx.Param(jnp.ones(2))),
    ],
)
def test_an_edited_model_needs_like(edit, tmp_path):
    edit(model := jg.standardized(mlp(depth=0), X))
    jg.save(model, tmp_path / "m")
    assert_identical(jg.load(tmp_path / "m", like=zeroed(model)), model)
    with pytest.raises(ValueError, match="like="):
        jg.load(tmp_path / "m")


def test_an_edited_wrapper_in_a_checkpoint_opens_with_like(tmp_path):
    model = jg.standardized(mlp(depth=0), X)
    model.extra = nnx.Param(jnp.ones(2))
    parts = take_apart(model)
    tensors = dict(zip(parts.names, parts.leaves, strict=True))
    container.write(tmp_path / "m", container.Contents({"model": recipes.describe(model)}, tensors))
    assert_identical(jg.load(tmp_path / "m", like=zeroed(model)), model)
    with pytest.raises(ValueError, match="like="):
        jg.load(tmp_path / "m")


@pytest.mark.parametrize(
    "value",
    [np.int64(2**40 + 5), np.uint64(2**63 + 5), np.float64(0.1), np.complex128(0.1j)],
    ids=lambda value: value.dtype.name,
)
def test_wide_numbers_are_kept_or_warned_of(value, tmp_path):
    jg.save(Holder(v=np.array([value])), path := tmp_path / "m")
    kept = jg.load(path, like=Holder(v=np.zeros(1, value.dtype))).v.get_value()
    assert (type(kept), kept.dtype, kept[0]) == (np.ndarray, value.dtype, value)

    is_integer = value.dtype.kind in "iu"
    with pytest.warns(UserWarning, match="32 bits in 'v'" if is_integer else value.dtype.name):
        loaded = jg.load(path, like=Holder(v=jax.device_put(np.zeros_like(kept)))).v.get_value()
    assert loaded[0] == (value if is_integer else pytest.approx(value))


@pytest.mark.filterwarnings("error")
def test_integers_that_fit_need_no_warning(tmp_path):
    jg.save(Holder(small=np.array(5), plain=2**40 + 5), tmp_path / "m")
    loaded = jg.load(tmp_path / "m", like=Holder(small=jnp.array(0), plain=0))
    assert isinstance(loaded.small.get_value(), jax.Array)
    assert (loaded.small.get_value(), loaded.plain.get_value()) == (5, 2**40 + 5)


def test_an_mlp_is_laid_out_without_counting_keys(monkeypatch):
    """Each count would walk the whole trace."""
    recipe = recipes.describe(mlp(dropout=0.1, fourier_features=2))
    monkeypatch.setattr(nnx.RngStream, "__call__", None)
    assert "blocks.1.dropout.rngs.key" in recipes.blueprint(recipe).names


def test_like_must_have_the_edits_and_the_options_of_the_saved_mlp(tmp_path):
    edited = mlp()
    edited.blocks[0].norm.eps = 0.5
    jg.save(edited, tmp_path / "edited")
    with pytest.raises(ValueError, match="an MLP that was edited"):
        jg.load(tmp_path / "edited")
    with pytest.warns(UserWarning, match="Make the same changes to `like`"):
        jg.load(tmp_path / "edited", like=mlp())

    jg.save(mlp(activation="tanh"), tmp_path / "tanh")
    with pytest.raises(ValueError, match="with activation='tanh', but `like` has activation='sin'"):
        jg.load(tmp_path / "tanh", like=mlp(activation="sin"))
