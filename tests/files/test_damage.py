"""Damage that the bytes do not show, the limits, and headers under a valid checksum."""

import json
import random
import re

import jax
import numpy as np
import pytest

import jaxgrad as jg
from jaxgrad._files import container
from jaxgrad._models.chain import Chain, Step
from jaxgrad._scaling.model import Standardized
from tests.files.forging import FORMAT1, forge, mutated, opened, with_index
from tests.helpers import assert_same_model, mlp, slow_except

KINDS = ["mlp", "chain", "standardized", "tree", "custom", "checkpoint", "rbg"]


def fixture(name):
    return FORMAT1 / f"{name}.safetensors"


@pytest.mark.parametrize("entry", [{"dtype": "I32"}, {"shape": [1, 8]}])
def test_the_checksum_covers_dtypes_and_shapes(entry, tmp_path):
    jg.save(mlp(), path := tmp_path / "m")
    with_index(path, path, "head.kernel", **entry)
    for read in (jg.load, jg.load_metadata):
        with pytest.raises(ValueError, match="m': it is damaged: its dtypes or shapes"):
            read(path)


def test_the_checksum_covers_a_checkpoint_and_the_layout_itself(tmp_path):
    container.write(path := tmp_path / "m", container.read(fixture("checkpoint")))
    with pytest.raises(ValueError, match="dtypes or shapes"):
        container.read(with_index(path, tmp_path / "other", "training/val_loss", dtype="I64"))
    path.write_bytes(path.read_bytes().replace(b"layout", b"layoff"))
    with pytest.raises(ValueError, match="checksum"):
        container.read(path)


@pytest.mark.parametrize(
    ("kind", "name", "dtype"),
    [
        ("mlp", "head.kernel", "I32"),
        ("rbg", "blocks.0.dropout.rngs.key", "F32"),
        ("rbg", "blocks.0.dropout.rngs.count", "I32"),
        ("standardized", "x_mean", "U32"),
        ("tree", "table.scale", "I32"),
        ("tree", "table.lineage", "F32"),
    ],
)
def test_a_changed_dtype_is_caught_without_a_layout(kind, name, dtype, tmp_path):
    path = with_index(fixture(kind), tmp_path / "m", name, dtype=dtype)
    for like in (None, jg.load(fixture(kind))):
        with pytest.raises(ValueError, match=r"Cannot load .*m'.*(int32|float32)"):
            jg.load(path, like=like)


def test_limits_hold_for_saving_and_loading(tmp_path, monkeypatch):
    jg.save(small := mlp(depth=0), path := tmp_path / "m")
    wrapped = small
    for _ in range(3):
        wrapped = Standardized(wrapped, None, np.zeros(3, "f4"), np.ones(3, "f4"))
    for name, most, model, metadata in (
        ("HEADER_BYTES", 2000, small, {"text": '"' * 600}),
        ("NESTING", 6, small, {"deep": [[[[[]]]]]}),
        ("TENSORS", 3, mlp(), None),
        ("WRAPPERS", 2, wrapped, None),
        ("STEPS", 2, Chain([Step("relu")] * 3), None),
    ):
        jg.save(model, large := tmp_path / "large", metadata=metadata)
        with monkeypatch.context() as patch:
            patch.setattr(container, name, limit := getattr(container, name)._replace(most=most))
            with pytest.raises(ValueError, match=f"Cannot save .*m'.*{limit.unit} allowed"):
                jg.save(model, path, metadata=metadata)
            with pytest.raises(ValueError, match=f"Cannot load .*large'.*{limit.unit} allowed"):
                jg.load(large)
            assert_same_model(jg.load(path), small)


def test_nesting_is_refused_before_it_exhausts_the_stack(tmp_path):
    endless = []
    endless += [endless, endless]
    with pytest.raises(ValueError, match="levels of nesting"):
        jg.save(mlp(), tmp_path / "m", metadata={"endless": endless})
    forge(tmp_path / "m", '{"dtypes": {}, "metadata": ' + "[" * 10**5 + "]" * 10**5 + "}", {})
    with pytest.raises(ValueError, match="Cannot load"):
        jg.load_metadata(tmp_path / "m")


@pytest.mark.parametrize("version", ["1e999", "[]", '"x"'])
def test_a_version_that_is_no_number_is_damage(version, tmp_path):
    text = f'{{"__metadata__": {{"jaxgrad.format": {version}}}}}'.encode()
    (tmp_path / "m").write_bytes(len(text).to_bytes(8, "little") + text)
    with pytest.raises(ValueError, match="header is damaged"):
        jg.load(tmp_path / "m")


@pytest.mark.parametrize(
    ("op", "options", "name"),
    [
        ("relu", {"slope": 1}, None),
        ("softmax", {}, None),
        ("elu", {"alpha": "1"}, None),
        ("leaky_relu", {"negative_slope": 2**40}, None),
        ("reshape", {"shape": [-1, -1]}, None),
        ("reshape", {"shape": [3]}, None),
        ("flatten", {"start_dim": 2, "end_dim": 1}, None),
        ("layer_norm", {"shape": [2], "eps": None, "scale": False, "bias": False}, "1"),
        ("dropout", {"p": 0.5}, ""),
        ("dropout", {"p": 0.5}, "0"),
    ],
)
def test_a_step_that_could_not_run_is_refused(op, options, name, tmp_path):
    linear = {"in_features": 3, "out_features": 2, "bias": False}
    steps = [{"op": "linear", "name": "0", "options": linear}]
    steps += [{"op": op, "name": name, "options": options}]
    header = {"model": {"kind": "chain", "steps": steps, "frozen": []}, "dtypes": {}}
    with pytest.raises(ValueError, match=r"m'.*describes no model \(RecipeError"):
        jg.load(forge(tmp_path / "m", header, {"0.kernel": np.ones((3, 2), "f4")}))


@pytest.mark.parametrize(
    ("name", "edit", "cause"),
    [
        ("format1/mlp", lambda r: r["options"].update(width="8"), "the MLP .*`int`.*`str`.*width"),
        ("format1/mlp", lambda r: r["options"].pop("depth"), "the MLP .*missing.*depth"),
        (
            "format1/chain",
            lambda r: r["steps"][0]["options"].update(gain=2),
            "step .*unknown.*gain",
        ),
        ("format2/per_window", lambda r: r.update(window=None), "standardized .*null.*window"),
        ("format2/text", lambda r: r["tensors"][1].update(dtype="f4"), r"'f4'.*tensors\[1\].dtype"),
    ],
)
def test_a_malformed_recipe_is_refused_with_its_field(name, edit, cause, tmp_path):
    header, tensors = opened(FORMAT1.parent / f"{name}.safetensors")
    edit(header["model"])
    with pytest.raises(ValueError, match=f"m'.*describes no model.*{cause}"):
        jg.load(forge(tmp_path / "m", header, tensors))


@pytest.mark.parametrize(
    ("kind", "names", "change"),
    [
        ("standardized", ["x_mean"], lambda array: array[:0]),
        ("standardized", ["y_scale"], lambda array: np.ones(7, "f4")),
        ("tree", ["table.low"], lambda array: array.astype("f2")),
        ("tree", ["table.lineage"], lambda array: array[:, :1].copy()),
        ("tree", ["table.mean", "table.scale"], lambda array: np.tile(array, 2)),
    ],
)
def test_a_wrapper_that_could_not_run_is_refused(kind, names, change, tmp_path):
    header, tensors = opened(fixture(kind))
    tensors |= {name: change(tensors[name]) for name in names}
    with pytest.raises(ValueError, match=r"m'.*describes no model"):
        jg.load(forge(tmp_path / "m", header, tensors))


@pytest.mark.filterwarnings("ignore:.*holds float64")
@pytest.mark.parametrize("kind", slow_except(["mlp", "chain", "standardized"], KINDS))
def test_any_header_gives_a_model_or_a_plain_error(kind, tmp_path):
    x = np.array(json.loads((FORMAT1 / "predictions.json").read_text())["x"], np.float32)
    header, tensors = opened(fixture(kind))
    header["keys"] = {name: "rbg" for name in tensors if kind == "rbg" and name.endswith(".key")}
    rng, path = random.Random(kind), tmp_path / "forged"
    for _ in range(25):
        forge(path, *mutated(header, tensors, rng))
        try:
            assert isinstance(jg.load_metadata(path), dict)
            model = jg.load(path, best=kind == "checkpoint" and rng.random() < 0.5)
        except ValueError as error:
            assert str(error).startswith(f"Cannot load {str(path)!r}: ")
            continue
        repr(model)
        try:
            jax.eval_shape(lambda x, model=model: model(x), x)
        except ValueError as error:  # Only the input can show these.
            assert re.search("takes|channels|batch axis", str(error))
