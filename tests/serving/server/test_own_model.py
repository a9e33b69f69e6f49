"""A model of the user's own behind a real server: it recommends, and it gains an input."""

import contextlib
import types

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from tritonclient.utils import InferenceServerException

import jmemlayer as jml
from jmemlayer import serving
from jmemlayer.serving.streaming import versions
from support.servers import Server, keep_asking, triton_inputs, wait_until

pytestmark = pytest.mark.slow

NAMES = ["007", "naïve 猫", "-1", str(2**64 - 2), *(f"sku-{i}" for i in range(20))]
LIKING = np.random.default_rng(0).permutation(len(NAMES)).astype(np.float32)
BEST_FIRST = [NAMES[index] for index in np.argsort(-LIKING)]
OLD = {"user": np.array(["ann"]), "item": np.array(NAMES)}
NEW = OLD | {"bonus": np.arange(len(NAMES), dtype=np.float32), "k": np.float32([10])}


def query(model, inputs):
    taste = model.users.read(inputs["user"]).rows
    return jnp.stack([taste, -taste], axis=1)


def score(model, inputs):
    rows = model.cache.read(inputs["item"]).rows * model.users.read(inputs["user"]).rows
    like = rows.sum(axis=1) + inputs.get("bonus", 0) * inputs.get("k", 0)
    return {"like": like, "dislike": -like}


def stream(run, model, defaults):
    """The second version has two more inputs, one of them named like an option of `recommend`."""
    example = {"user": jml.int64([1]), "item": jml.int64([1, 2])}
    example |= {"bonus": np.zeros(2, "f4"), "k": np.zeros(1, "f4")} if defaults else {}
    return serving.Streamer(
        run,
        model,
        score,
        example,
        per_request=[name for name in ("user", "k") if name in example],
        defaults=defaults,
        retrieval=serving.Retrieval("cache", query, labels=("like", "dislike"), id_bytes=24),
    )


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    run = tmp_path_factory.mktemp("own") / "run"
    with Server(run) as server:
        model = nnx.Dict(cache=jml.MemoryLayer(64, 1, num_features=3), users=jml.MemoryLayer(8, 1))
        ids, spellings = serving.encode_ids(NAMES), serving.spell_ids(NAMES, 24)
        model.cache.load(model.cache.table.write(ids, LIKING[:, None], spellings)[0])
        model.users.load(model.users.table.write(serving.encode_ids(["ann"]), np.ones((1, 1)))[0])
        stream(run, model, {}).close()
        yield types.SimpleNamespace(run=run, model=model, server=server.ready())


def recommend(served, binary=True, **inputs):
    inputs = {"user": ["ann"], **inputs}
    outputs = served.server.infer(inputs, binary=binary, model="recommend")
    return outputs | {"items": [item.decode() for item in outputs["items"]]}


@pytest.mark.parametrize("binary", [False, True])
def test_the_best_items_come_back_as_they_were_written(served, binary):
    best = recommend(served, binary, k=[100])
    assert best["items"] == BEST_FIRST
    np.testing.assert_array_equal(best["ids"], np.asarray(serving.encode_ids(BEST_FIRST)))
    np.testing.assert_allclose(best["like"], np.sort(LIKING)[::-1], rtol=1e-5)


def test_k_exclusions_and_the_label_that_ranks(served):
    assert recommend(served)["items"] == BEST_FIRST[:10]
    assert recommend(served, k=np.int32([3]), exclude=BEST_FIRST[:2])["items"] == BEST_FIRST[2:5]
    keys = np.asarray(serving.encode_ids(BEST_FIRST[1:]))
    assert recommend(served, exclude=keys)["items"] == BEST_FIRST[:1]
    assert recommend(served, exclude=NAMES)["items"] == []
    assert recommend(served, by=["dislike"])["items"] == BEST_FIRST[:-11:-1]


def test_recommending_in_plain_json(served):
    user = {"name": "user", "datatype": "BYTES", "shape": [1], "data": ["ann"]}
    body = {"inputs": [user], "parameters": {"k": 24}, "outputs": [{"name": "items"}]}
    status, answer = served.server.call("POST", "/v2/models/recommend/infer", body)
    assert (status, answer["model_name"]) == (200, "recommend")
    assert answer["outputs"] == [
        {"name": "items", "datatype": "BYTES", "shape": [24], "data": BEST_FIRST}
    ]


@pytest.mark.parametrize(
    ("inputs", "error"),
    [
        ({"k": [0]}, "k must be an integer from 1 to 1,024, not 0"),
        ({"k": [2**40]}, "k must be an integer from 1 to 1,024"),
        ({"k": [1.5]}, "'k': its datatype"),
        ({"exclude": np.arange(16385)}, "at most 16,384 IDs"),
        ({"exclude": ["1", ""]}, "exclude: an empty cell"),
        ({"by": ["love"]}, "ranks by one of"),
        ({"item": [1]}, "'item' is unknown"),
        ({"user": ["a", "b"]}, "'user': its shape"),
    ],
)
def test_a_bad_request_to_recommend_is_explained(served, inputs, error):
    with pytest.raises(InferenceServerException, match=rf"\[400\].*{error}"):
        recommend(served, **inputs)


def test_the_model_goes_first_then_the_clients_and_a_rollback_fails_neither(served):
    """It changes the model, so it comes last."""
    server = served.server

    def optional(model="ranker"):
        ports = server.call("GET", f"/v2/models/{model}")[1]["inputs"]
        return [port["name"] for port in ports if port.get("optional")]

    def answers(inputs, liking):
        return np.allclose(server.infer(inputs)["like"], liking, atol=1e-3)

    def version():
        with server.client() as client:
            result = client.infer("ranker", triton_inputs(OLD))
        return result.get_response()["model_version"]

    first = version()
    with pytest.raises(InferenceServerException, match="'bonus' is unknown"):
        server.infer(NEW)
    with contextlib.ExitStack() as stack:
        stack.enter_context(keep_asking(lambda: server.infer(OLD)))
        stack.enter_context(stream(served.run, served.model, {"bonus": 1, "k": 2}))
        wait_until(lambda: optional() == ["bonus", "k"])
        assert answers(OLD, LIKING + 2)
        assert optional("recommend") == ["k", "recommend/k", "exclude", "by"]
        best = recommend(served, k=np.float32([5]), **{"recommend/k": [1]})
        assert best["like"] == pytest.approx([LIKING.max() + 5])

        stack.enter_context(keep_asking(lambda: server.infer(NEW)))
        assert answers(NEW, LIKING + 10 * NEW["bonus"])
        wait_until(lambda: version() != first)
        versions.rollback(served.run, first)
        wait_until(lambda: server.metric("jmemlayer_rolled_back"))
        assert version() == first and answers(NEW, LIKING)
        versions.release(served.run)
        wait_until(lambda: not server.metric("jmemlayer_rolled_back"))
        assert answers(NEW, LIKING + 10 * NEW["bonus"])
        wait_until(lambda: server.metric("jmemlayer_heartbeat_age_seconds") >= 0)
        assert server.metric("jmemlayer_trainer_stopped") == 0
        assert server.metric("jmemlayer_gate_closed") == 0
    wait_until(lambda: server.metric("jmemlayer_trainer_stopped") == 1)
    assert server.log.count(f"Serving version {first},") == 2
