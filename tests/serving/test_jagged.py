"""A published model with jagged inputs, against Python loops."""

import numpy as np
import pytest

import jmemlayer as jml
from jmemlayer import serving
from support.servers import Server

RNG = np.random.default_rng(0)
KEYS = np.arange(20) * 2**33 - 1
ROWS = RNG.integers(-127, 128, (20, 4)).astype(np.float32)
ROWS[:, 0] = 127  # So int8 holds them exactly.


def score(layer, inputs):
    tags, history = inputs["tags"], inputs["history"]
    item = layer(tags.ids, offsets=tags.offsets, weights=tags.weights, pooling="sum")
    return (item * layer(history.ids, offsets=history.offsets, pooling="mean")).sum(axis=1)


def lists(count, histories=1):
    """The inputs under their flat names, and their scores."""
    tags = [RNG.integers(20, size=RNG.integers(6)) for _ in range(count)]
    weights = [RNG.random(len(each), np.float32) for each in tags]
    past = [RNG.integers(20, size=RNG.integers(1, 9)) for _ in range(histories)]
    inputs = {"tags/weights": np.concatenate(weights)}
    for name, each in ("tags", tags), ("history", past):
        inputs[f"{name}/ids"] = KEYS[np.concatenate(each)]
        inputs[f"{name}/offsets"] = np.cumsum([0, *map(len, each)])
    users = [ROWS[each].mean(axis=0) for each in past] * (count // histories)
    return inputs, [w @ ROWS[t] @ u for w, t, u in zip(weights, tags, users, strict=True)]


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    layer, path = jml.HashEmbedding(64, 4), tmp_path_factory.mktemp("jagged") / "model"
    layer.load(layer.table.write(KEYS, ROWS)[0])
    example = {
        "tags": serving.Jagged(jml.int64([1, 2]), [0, 2, 2], np.ones(2), max_length=5),
        "history": serving.Jagged(jml.int64([3]), [0, 1], max_length=8),
    }
    serving.publish(path, layer, score, example, per_request=["history"])
    return path


@pytest.mark.parametrize(("count", "histories"), [(1, 1), (7, 7), (16_400, 1)])
def test_the_predictor_scores_one_request_pairs_and_several_chunks(artifact, count, histories):
    flat, expected = lists(count, histories)
    inputs = {
        name: serving.Jagged(
            *(flat.get(f"{name}/{part}") for part in ("ids", "offsets", "weights"))
        )
        for name in ("tags", "history")
    }
    scores = serving.Predictor.load(artifact).predict(inputs)
    np.testing.assert_allclose(scores, expected, rtol=1e-4, atol=0.1)


BAD = [
    ({"tags/offsets": np.array([0, 6])}, "'tags'.* 6 IDs.* max_length is 5"),
    ({"tags/offsets": np.array([0, 3, 2])}, "'tags'.* never fall"),
    ({"tags/offsets": np.array([0, 2**40])}, "'tags'.* no more than"),
    ({"tags/weights": np.ones(1, np.float32)}, "'tags'.* one length"),
]


def test_bad_lists_are_refused(artifact, tmp_path):
    predictor, (inputs, _) = serving.Predictor.load(artifact), lists(30)
    for change, message in [*BAD, ({"history/offsets": None}, "'history/offsets' is missing")]:
        with pytest.raises(ValueError, match=message):
            predictor.predict(inputs | change)
    example = {"tags": serving.Jagged(jml.int64([1]), [0, 1])}
    with pytest.raises(TypeError, match="max_length"):
        serving.publish(tmp_path, jml.HashEmbedding(8, 1), score, example)


@pytest.mark.slow
def test_the_server_takes_flat_ids_and_offsets(artifact):
    inputs, expected = lists(30)
    with Server(artifact) as server:
        for form in np.int64, str:
            outputs = server.ready().infer(inputs | {"tags/ids": inputs["tags/ids"].astype(form)})
            np.testing.assert_allclose(outputs["scores"], expected, rtol=1e-4, atol=0.1)
        ports = server.call("GET", "/v2/models/ranker")[1]["inputs"]
        assert {port["name"]: port["shape"] for port in ports} == {
            name: [2 if name == "history/offsets" else -1] for name in inputs
        }
        for change, message in BAD:
            with pytest.raises(Exception, match=rf"\[400\].*{message}"):
                server.infer(inputs | change)
