import json
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jmemlayer as jml
from jmemlayer import serving
from jmemlayer.serving.artifacts import artifact

ITEMS = np.arange(40, dtype=np.int64) * 2**40 - 1
AUTHORS = np.arange(40, dtype=np.int64) % 7 + 2**53
USER = np.array([2**62 + 1])


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.tower = nnx.Linear(3, 8, rngs=rngs)
        self.tower_only = jml.HashEmbedding(64, 8)
        self.memory = jml.MemoryLayer(128, 8, num_features=1)
        self.ids = jml.HashEmbedding(128, 8, init_scale=1.0)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(8, 2, rngs=rngs)

    def scores(self, item, inputs):
        # The author comes from the cache, so this lookup has to wait for that one.
        author = self.ids(item.features[:, 0], item.found)
        hidden = (item.rows + author) * self.ids(inputs["user"]) + inputs["boost"]["by"][:, None]
        return self.head(self.dropout(hidden))


def score(model, inputs):
    item = model.memory.read(inputs["item"])
    model.tower_only(inputs["item"])  # Read, but of no effect on the scores.
    return {"scores": model.scores(item, inputs), "found": item.found}


def request(items, user=USER):
    boost = np.linspace(0, 1, len(items), dtype=np.float32)
    return {"user": jml.int64(user), "item": jml.int64(items), "boost": {"by": boost}}


@pytest.fixture(scope="module")
def model():
    def loss(model, inputs):
        x = jax.random.normal(jax.random.key(0), (len(ITEMS), 3))
        rows = model.tower(x) + model.tower_only(inputs["item"])
        item = model.memory.write_and_read(inputs["item"], rows, jml.int64(AUTHORS[:, None]))
        return model.scores(item, inputs).sum()

    model = Model()
    nnx.jit(jml.value_and_grad(loss))(model, request(ITEMS))
    return model


@pytest.fixture(scope="module")
def path(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("published") / "model"
    serving.publish(path, model, score, request(ITEMS[:2]), per_request=["user"])
    return path


@pytest.fixture(scope="module")
def predictor(path):
    return serving.Predictor.load(path)


def reference(model, inputs):
    """In NumPy, from the contents of the quantised tables."""

    def contents(layer):
        items = layer.table.quantize().items()
        return dict(
            zip(items.ids.tolist(), zip(items.rows, items.features, strict=True), strict=True)
        )

    cache, embeddings, zero = contents(model.memory), contents(model.ids), (np.zeros(8), None)
    items = np.asarray(inputs["item"]).tolist()
    users = np.broadcast_to(np.asarray(inputs["user"]), len(items)).tolist()
    hidden = np.zeros((len(items), 8))
    for i, (item, user) in enumerate(zip(items, users, strict=True)):
        if item in cache:
            row, (author,) = cache[item]
            hidden[i] = (row + embeddings[author][0]) * embeddings.get(user, zero)[0]
    hidden += inputs["boost"]["by"][:, None]
    return hidden @ np.asarray(model.head.kernel[...]) + np.asarray(model.head.bias[...])


@pytest.mark.parametrize("count", [0, 1, 17, 16385])
def test_scores_match_the_quantised_model(model, predictor, count):
    items = np.resize(np.append(ITEMS[:9], 12345), count)
    out = predictor.predict(request(items))
    np.testing.assert_allclose(out["scores"], reference(model, request(items)), atol=1e-5)
    np.testing.assert_array_equal(out["found"], items != 12345)


def test_pairs_each_have_their_own_user(model, predictor):
    inputs = request(ITEMS[:4], np.array([USER[0], 9, USER[0], 10]))
    np.testing.assert_allclose(predictor(inputs)["scores"], reference(model, inputs), atol=1e-5)


def test_as_served_predicts_the_artifact(model, predictor):
    with jml.as_served():
        expected = score(nnx.view(model, deterministic=True), request(ITEMS))["scores"]
    np.testing.assert_allclose(predictor(request(ITEMS))["scores"], expected, atol=1e-6)


def test_only_what_serving_needs_is_kept(model, predictor):
    assert sorted(predictor.tables) == ["ids", "memory"]
    assert [p.name for p in predictor.manifest.parameters] == ["head/bias", "head/kernel"]
    assert [read.stage for read in predictor.manifest.reads] == [0, 0, 1]
    for table in predictor.tables.values():
        assert table.arrays["rows"].dtype == np.int8
        assert not [name for name in table.arrays if name.startswith(("stamps", "state"))]
    assert not model.dropout.deterministic


@pytest.mark.slow
def test_the_portable_function_needs_only_jax_and_orbax(model, path):
    program = """
import json, sys, jax, numpy as np, orbax.checkpoint as ocp
path = sys.argv[1]
about = json.load(open(f"{path}/manifest.json"))["about"]
arrays = ocp.PyTreeCheckpointer().restore(f"{path}/checkpoint")
whole = jax.export.deserialize(bytearray(open(f"{path}/portable.jaxexport", "rb").read()))
parameters = tuple(arrays[f"parameter{i}"] for i in range(len(about["parameters"])))
tables = {
    name: {k.partition("_")[2]: v for k, v in arrays.items() if k.startswith(f"table{i}_")}
    for i, name in enumerate(about["tables"])
}
words = lambda ids: np.array([ids])[..., None].view(np.uint32)
inputs = np.float32([[0, 0.5, 1]]), words([-1, 2**40 - 1, 3]), words([2**62 + 1])
found, scores = whole.call(parameters, tables, inputs)
assert "jmemlayer" not in sys.modules and "flax" not in sys.modules
print(json.dumps(scores[0].tolist()))
"""
    done = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    expected = reference(model, request(np.array([-1, 2**40 - 1, 3])))
    np.testing.assert_allclose(json.loads(done.stdout), expected, atol=1e-5)


def test_an_empty_parameter(tmp_path):
    model, inputs = nnx.Dict(empty=nnx.Param(jnp.ones((0, 1)))), {"x": np.ones((2, 0))}
    serving.publish(tmp_path, model, lambda model, x: x["x"] @ model["empty"][...] + 1, inputs)
    assert serving.Predictor.load(tmp_path)(inputs).tolist() == [[1], [1]]


def test_a_model_with_one_output_and_no_tables(tmp_path):
    linear, x = nnx.Linear(2, 1, rngs=nnx.Rngs(0)), np.eye(2)
    serving.publish(tmp_path, linear, lambda model, inputs: model(inputs["x"])[:, 0], {"x": x})
    np.testing.assert_allclose(serving.Predictor.load(tmp_path)({"x": x}), linear(x)[:, 0])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"extra": np.zeros(2)}, ValueError, "'extra' is unknown"),
        ({"user": None}, ValueError, "'user' is missing"),
        ({"user": jml.int64([1, 2, 3])}, ValueError, "'user' has 3 rows"),
        ({"item": jnp.arange(2, dtype=jnp.int32)}, TypeError, "'item'.*truncated"),
        ({"item": np.zeros((2, 2), np.int64)}, ValueError, "'item' must have shape"),
        ({"boost": {"by": np.array(["a", "b"])}}, TypeError, "'boost/by' must be float32"),
    ],
)
def test_a_bad_request_names_its_input(predictor, change, error, message):
    with pytest.raises(error, match=message):
        predictor(request(ITEMS[:2]) | change)


@pytest.mark.parametrize(
    ("score_fn", "inputs", "error", "message"),
    [
        (score, request(ITEMS[:2]), ValueError, "per_request"),
        (score, {"item": ITEMS}, TypeError, "jml.int64"),
        (lambda m, x: x["x"].sum(), {"x": np.ones(2)}, ValueError, "a row for each candidate"),
    ],
)
def test_what_cannot_be_published(model, tmp_path, score_fn, inputs, error, message):
    with pytest.raises(error, match=message):
        serving.publish(tmp_path / "model", model, score_fn, inputs)
    assert not list(tmp_path.iterdir())


def test_an_artifact_holds_no_path_of_the_trainers(path):
    for file in path.rglob("*"):
        data = file.read_bytes() if file.is_file() else b""
        assert b"test_publishing.py" not in data and bytes(path.parent) not in data, file


def test_an_artifact_is_never_overwritten(model, path):
    with pytest.raises(FileExistsError):
        serving.publish(path, model, score, request(ITEMS[:2]), per_request=["user"])


def test_a_damaged_function_is_refused(path, tmp_path):
    copy = shutil.copytree(path, tmp_path / "copy")
    data = bytearray((copy / artifact.SCORE).read_bytes())
    data[len(data) // 2] ^= 1
    (copy / artifact.SCORE).write_bytes(data)
    with pytest.raises(jml.FormatError, match=r"score\.jaxexport fails its checksum"):
        serving.Predictor.load(copy)


def test_a_run_folder_gives_its_newest_snapshot(path, tmp_path):
    with pytest.raises(FileNotFoundError, match="no published model"):
        serving.Predictor.load(tmp_path)
    for name in "9", "10", ".11.partial":
        shutil.copytree(path, tmp_path / "snapshots" / name)
    assert artifact.find(tmp_path).name == "10"


def test_a_remembered_portable_function_is_only_used_for_the_same_model(tmp_path, monkeypatch):
    def portable(name, factor, capacity=64):
        def score(layer, inputs):
            return layer.read(inputs["item"]).rows[:, 0] * factor

        layer = jml.MemoryLayer(capacity, 1)
        serving.publish(tmp_path / name, layer, score, {"item": jml.int64([1, 2])})
        return (tmp_path / name / "portable.jaxexport").read_bytes()

    first = portable("first", 2)
    assert len({first, portable("another function", 3), portable("another table", 2, 512)}) == 3
    monkeypatch.setattr("jmemlayer.serving.artifacts.publishing._export_portable", None)
    assert portable("again", 2) == first
