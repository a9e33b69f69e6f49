"""`train` and a real server: a new item is recommended, and then the model gains a column."""

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from jmemlayer.trainers.train import train
from support import shop
from support.servers import Server, keep_asking, wait_until

pytestmark = pytest.mark.slow

OLD = {"user": [0], "item": ["sku-0", "sku-1"]}


def test_a_new_item_is_recommended_and_a_column_is_rolled_out(tmp_path):
    run = tmp_path / "run"
    shop.write(tmp_path)
    with Server(run) as server:
        with shop.followed(tmp_path, run):
            server.ready()
            shop.add_item(tmp_path, "née 007", author=0)
            wait_until(lambda: "née 007" in shop.recommended(server, 0, shop.ITEMS_EACH + 1))
            own = {f"sku-{1 + shop.AUTHORS * i}" for i in range(shop.ITEMS_EACH)}
            assert set(shop.recommended(server, 1, shop.ITEMS_EACH)) == own

        def scores(**context):
            return server.infer(OLD | context)["scores"]

        def has_the_column():
            ports = server.call("GET", "/v2/models/ranker")[1]["inputs"]
            return any(port["name"] == "device" and port["optional"] for port in ports)

        with pytest.raises(InferenceServerException, match="'device' is unknown"):
            scores(device=["tv"])
        with keep_asking(scores), keep_asking(lambda: shop.recommended(server, 0, 1)):
            before = run.rename(tmp_path / "before")
            train(
                shop.data(tmp_path, ("device",)), shop.SETTINGS, run, devices=1, start_from=before
            )
            wait_until(has_the_column)
            wait_until(lambda: (scores(device=["tv"]) > scores(device=["web"]) + 0.05).all())
        np.testing.assert_array_less(*scores()[::-1])  # An old client still gets the user's taste.
        assert len(shop.recommended(server, 0, 3, device=["tv"])) == 3
