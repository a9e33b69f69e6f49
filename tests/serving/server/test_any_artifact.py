import numpy as np
import pytest

import jmemlayer as jml
from jmemlayer import serving
from support.servers import DIM, Server, item_ids, row_of

pytestmark = pytest.mark.slow


def score(layer, inputs):
    return layer.read(inputs["pair"]["ids"]).rows.sum(axis=1) * inputs["times"][:, None]


def test_a_model_with_no_encoding_on_a_mesh(tmp_path):
    items = item_ids(range(6))
    with Server(tmp_path / "model", "--mesh", devices=2) as server:
        layer = jml.MemoryLayer(64, DIM, num_buckets=4)
        layer.load(layer.table.write(items, row_of(items))[0])
        inputs = {"pair/ids": items.reshape(3, 2), "times": np.array([1, 2, -3], np.int32)}
        example = {"pair": {"ids": jml.int64(inputs["pair/ids"])}, "times": inputs["times"]}
        serving.publish(tmp_path / "model", layer, score, example)

        expected = row_of(items).reshape(3, 2, DIM).sum(axis=1) * inputs["times"][:, None]
        for form in np.int64, str:
            outputs = server.ready().infer(inputs | {"pair/ids": inputs["pair/ids"].astype(form)})
            np.testing.assert_allclose(outputs["scores"], expected, rtol=1e-5)
        assert server.call("GET", "/v2/models/ranker")[1]["inputs"] == [
            {"name": "pair/ids", "datatype": "INT64", "shape": [-1, 2]},
            {"name": "times", "datatype": "INT32", "shape": [-1]},
        ]
        assert "over 2 devices" in server.log
        assert server.call("GET", "/v2/models/recommend/ready")[0] == 503
        status, answer = server.call("POST", "/v2/models/recommend/infer", {"inputs": []})
        assert status == 404 and "publish it with retrieval=" in answer["error"]
