"""Short ID lists and text IDs, through a predictor and through the server."""

import numpy as np
import pyarrow as pa
import pytest
import xxhash
from tritonclient.utils import InferenceServerException

import jmemlayer as jml
from jmemlayer import serving
from jmemlayer.serving.encoding.features import Feature
from support.servers import DIM, Server, row_of

# ID 0 has a row, so padding that the model took for IDs would change the scores.
IDS = np.arange(12) * 2**40
EXAMPLE = {
    "history": jml.int64(np.zeros((1, 10), int)),
    "history_age": np.zeros((1, 10), np.float32),
    "history_mask": np.ones((1, 10), bool),
    "tags": {"ids": jml.int64(np.zeros((2, 3), int)), "weights": np.ones((2, 3), np.float32)},
    "owners": {"ids": jml.int64(np.zeros((2, 3), int)), "mask": np.ones((2, 3), np.float32)},
    "follows": jml.int64([[0, 0]]),
}


def layer_with(ids):
    layer = jml.MemoryLayer(64, DIM)
    layer.load(layer.table.write(ids, row_of(ids))[0])
    return layer


def score(layer, inputs):
    def pooled(ids, weights):
        return (layer.read(ids).rows * weights[..., None]).sum(1)

    history = pooled(inputs["history"], inputs["history_mask"] * (1 + inputs["history_age"]))
    tags, owners = pooled(**inputs["tags"]), pooled(*inputs["owners"].values())
    return history + tags + owners + layer.read(inputs["follows"]).rows.sum(1)


def request(length):
    return {
        "history": IDS[None, :length],
        "history_age": np.arange(length, dtype=np.float32)[None],
        "tags/ids": IDS[:4].reshape(2, 2),
        "tags/weights": np.float32([[1, 2], [3, 4]]),
        "owners/ids": IDS[4:6, None],
        "follows": IDS[None, :2],
    }


def expected(length):
    rows = row_of(IDS)
    shared = np.arange(1, length + 1) @ rows[:length] + rows[0] + rows[1]
    return shared + np.array([[1, 2, 0, 0, 1, 0], [0, 0, 3, 4, 0, 1]]) @ rows[:6]


def flat(inputs):
    return inputs | {name: inputs[name][0] for name in ("history", "history_age")}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path, shared = tmp_path_factory.mktemp("lists"), [n for n in EXAMPLE if n[0] in "hf"]
    serving.publish(path, layer_with(IDS), score, EXAMPLE, per_request=shared)
    return path


@pytest.fixture(scope="module")
def predictor(path):
    return serving.Predictor.load(path)


@pytest.mark.parametrize("length", [0, 1, 7, 10])
def test_a_predictor_pads_short_lists(predictor, length):
    inputs = request(length)
    as_lists = {name: value.tolist() for name, value in flat(inputs).items()}
    for given in inputs, flat(inputs), as_lists, inputs | {"history": jml.int64(inputs["history"])}:
        np.testing.assert_allclose(predictor(given), expected(length), rtol=1e-5)


def test_a_mask_that_is_sent_is_kept(predictor):
    for length in 7, 10:
        inputs = request(length) | {"history_mask": np.arange(length)[None] < 5}
        np.testing.assert_allclose(predictor(inputs), expected(5), rtol=1e-5)


def test_each_candidate_or_pair_may_have_its_own_length(predictor):
    rows, inputs = row_of(IDS), request(7)
    del inputs["owners/ids"]
    inputs |= {"history": [IDS[:7], IDS[:2]], "history_age": [list(range(7)), [0, 1]]}
    scores = predictor(inputs | {"owners": {"ids": [[], IDS[5:8].tolist()]}})
    wanted = [expected(7)[0] - rows[4], expected(2)[1] + rows[6] + rows[7]]
    np.testing.assert_allclose(scores, wanted, rtol=1e-5)


BAD = [
    (request(11), "'history' is a list of 11, and the model takes at most 10"),
    ({"history_age": np.zeros((1, 6), np.float32)}, "'history_age' must have an entry for each ID"),
    ({"history_mask": np.ones((1, 10), bool)}, "'history_mask' must have an entry for each ID"),
    ({"follows": IDS[None, :1]}, "'follows'.*bool input named 'follows_mask'"),
    ({"tags/weights": None}, "'tags/weights' is missing"),
    ({"history": None}, "'history' is missing"),
    ({"owners/ids": IDS[:2]}, "'owners/ids'.*shape"),
    ({"owners/ids": IDS[:3, None]}, "has . rows"),
]


def changed(change):
    return {name: value for name, value in (request(7) | change).items() if value is not None}


@pytest.mark.parametrize(("change", "message"), BAD)
def test_a_list_that_cannot_be_padded_is_named(predictor, change, message):
    with pytest.raises(ValueError, match=message):
        predictor(changed(change))


def test_a_list_that_may_have_been_truncated_is_still_refused(predictor):
    with pytest.raises(TypeError, match=r"'history'.*truncated"):
        predictor(request(7) | {"history": np.arange(7, dtype=np.int32)})


@pytest.mark.slow
def test_a_client_sends_a_short_history_as_it_is(path):
    with Server(path) as server:
        server.ready()
        for length in 0, 7, 10:
            inputs = request(length)
            text = inputs | {"history": inputs["history"].astype(str)}
            for given, binary in (
                (inputs, True),
                (inputs, False),
                (flat(inputs), True),
                (text, True),
            ):
                scores = server.infer(given, binary=binary)["scores"]
                np.testing.assert_allclose(scores, expected(length), rtol=1e-5)
        for change, message in BAD:
            with pytest.raises(InferenceServerException, match=message) as raised:
                server.infer(changed(change))
            assert raised.value.status() == "400"
        shapes = {
            p["name"]: p["shape"] for p in server.call("GET", "/v2/models/ranker")[1]["inputs"]
        }
        assert (shapes["history"], shapes["follows"]) == ([1, -1], [1, 2])


@pytest.mark.slow
def test_a_list_column_of_an_encoding_may_come_as_its_ids(tmp_path):
    seen, tags = Feature("seen", "list", length=10), Feature("tags", "list", length=3)
    encoding = serving.Encoding("user", "item", (seen,), (tags,))
    tokens = np.append(seen.tokenize(["1,2,3,4,5,6,7"])[0][0, :7], tags.tokenize(["8,9"])[0][0, :2])

    def mean(layer, inputs):
        found = (
            layer.read(inputs[n]["ids"]).found * inputs[n]["weights"] for n in ("seen", "tags")
        )
        return sum(each.sum(1) for each in found)

    options = {"per_request": encoding.per_request, "encoding": encoding}
    serving.publish(tmp_path, layer_with(tokens), mean, encoding.example(), **options)
    inputs = {"user": [1], "item": [1, 2], "tags": [[8, 9], [8, 1]]}
    with Server(tmp_path) as server:
        history = np.arange(4, 11)
        for given, share in (history, 4 / 7), (history[None], 4 / 7), (history[:0], 0), (["7"], 1):
            scores = server.ready().infer(inputs | {"seen": given})["scores"]
            np.testing.assert_allclose(scores, [share + 1, share + 0.5], rtol=1e-5)


def test_text_ids_get_the_keys_of_the_id_rules():
    hashed = [xxhash.xxh3_64_intdigest(text.encode()) for text in ("sku-9", "007", "é")]
    text = [["sku-9", " 007 ", "é"], ["720", "-1", str(2**64 - 2)]]
    wanted = np.asarray(jml.int64([hashed, [720, -1, -2]]))
    for given in text, np.array(text), np.array(text, object), np.char.encode(text, "utf-8"):
        assert np.array_equal(serving.encode_ids(given), wanted)
    assert np.array_equal(serving.encode_ids(pa.chunked_array(text)), wanted.ravel())
    assert np.asarray(serving.encode_ids([2**60 + 1, "sku-9", 720.0])).tolist() == [
        *(2**60 + 1, wanted[0, 0], 720)
    ]
    assert serving.encode_ids("sku-9") == wanted[0, 0] and serving.encode_ids([]).shape == (0,)
    assert np.array_equal(serving.encode_ids(jml.int64(wanted)), wanted)
    assert layer_with(wanted[0]).read(serving.encode_ids(text)).found.sum(1).tolist() == [3, 0]


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (["a", ""], "not an ID"),
        (["a", None], "not an ID"),
        (["1.2E+18"], "rounded"),
        ([["a", "b"], ["c"]], "one length"),
        (pa.array([["a"]]), "one length"),
    ],
)
def test_what_is_not_an_id_is_refused(ids, message):
    with pytest.raises(ValueError, match=message):
        serving.encode_ids(ids)


@pytest.mark.parametrize("ids", [["sku-9"], np.array(["sku-9"]), np.array([b"a"]), "sku-9"])
def test_int64_points_text_to_encode_ids(ids):
    with pytest.raises(TypeError, match=r"serving\.encode_ids"):
        jml.int64(ids)
