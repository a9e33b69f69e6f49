"""Vectors and timed records, from the files through training to each way of asking for a score.

The model learns nothing, so every score can be worked out from the data.
"""

import csv
import io
import json

import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pytest
from flax import nnx

from jmemlayer import serving
from jmemlayer.trainers import Model
from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.labels import parse_labels
from jmemlayer.trainers.pairs import score_pairs
from jmemlayer.trainers.train import train
from support import servers

pytestmark = pytest.mark.slow

START, ITEMS, VERSIONS, SPAN = 1_700_000_000, 12, 5, 100
RNG = np.random.default_rng(0)
# An item's look is a multiple of its sign, which flips with each new record.
SIGNS = (-1.0) ** np.add.outer(np.arange(ITEMS), np.arange(VERSIONS))
LOOKS = SIGNS[..., None] * RNG.uniform(0.9, 1.1, (ITEMS, VERSIONS, 3))
TASTES = RNG.normal(size=(40, 2))


class Fixed(Model):
    def __init__(self, setup, rngs):
        self.unused = nnx.Param(jnp.zeros(()))

    def embed_items(self, features):
        return features["look"]["values"]

    def embed_users(self, features):
        return jnp.pad(features["taste"]["values"], [(0, 0), (0, 1)])

    def logits(self, user, item):
        look, mood = item.features["look"]["values"], user.features["mood"]["values"]
        small = user.rows[:, :1] + mood[:, :1] * look[:, 2:]
        return 2 * item.rows[:, :1] + 2 * look[:, 1:2] + small / 10


def run(folder, follow):
    records = [
        {"item": i, "from": START + version * SPAN + i, "look": LOOKS[i, version].tolist()}
        for version in (3, 0, 4, 1, 2)
        for i in range(ITEMS)
    ]
    times = np.arange(ITEMS, 4 * SPAN)  # The last records come after the last event.
    items = times * 5 % ITEMS
    events = {"user": times % 40, "item": items, "time": START + times}
    events |= {"click": SIGNS[items, (times - items) // SPAN] > 0}
    events |= {"mood": np.random.default_rng(1).normal(size=(len(times), 2)).tolist()}
    users = [{"user": u, "taste": json.dumps(taste)} for u, taste in enumerate(TASTES.tolist())]
    data = Data(
        *([pa.table(events)], "user", "item", "time", parse_labels(["click"])),
        *(("mood",), ("look",), [pa.Table.from_pylist(records)], users),
        item_time="from",
        follow=follow,
    )
    settings = Settings(dim=3, batch_size=64, gate=False, history=0)
    return train(data, settings, folder, model=Fixed, devices=1).metrics["labels"]["click"]


@pytest.fixture(scope="module", params=[False, True], ids=["finite", "followed"])
def trained(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("columns") / "run"
    return folder, run(folder, request.param)


def expected_scores(user, mood, encoding):
    def scaled(vectors):
        centred = vectors - vectors.mean(axis=0)
        return centred / np.sqrt(np.mean(centred**2))

    look = scaled(LOOKS.reshape(-1, 3)).reshape(LOOKS.shape)[:, -1]
    (feature,) = encoding.context
    small = scaled(TASTES)[user, 0] + (mood[0] - feature.center[0]) / feature.scale * look[:, 2]
    return 1 / (1 + np.exp(-(2 * look[:, 0] + 2 * look[:, 1] + small / 10)))


def test_each_event_is_trained_with_the_record_then_in_force(trained):
    # One event in a hundred with the record before or after would make this over 0.08.
    assert trained[1]["train_ne"] < 0.045


def test_the_last_records_are_scored_and_recommended(trained, tmp_path):
    predictor, mood = serving.Predictor.load(trained[0]), [1.5, -0.5]
    expected = expected_scores(7, mood, predictor.encoding)
    best = predictor.recommend(predictor.encoding.encode_request({"user": [7], "mood": [mood]}), 12)
    order = list(map(int, best.items))
    assert sorted(order) == list(range(ITEMS))
    np.testing.assert_allclose(best.outputs["scores"][:, 0], expected[order], atol=1e-3)

    rows = [f'7,{i},"{mood}","{LOOKS[i, -1].tolist()}"\n' for i in range(ITEMS)]
    (tmp_path / "pairs.csv").write_text("user,item,mood,look\n" + "".join(rows))
    score_pairs(trained[0], tmp_path / "pairs.csv", out := io.StringIO())
    scored = [float(row["click"]) for row in csv.DictReader(io.StringIO(out.getvalue()))]
    np.testing.assert_allclose(scored, expected, atol=1e-3)


@pytest.mark.parametrize("trained", [False], indirect=True, ids=["finite"])
def test_the_server_takes_vectors(trained):
    mood = np.float32([1.5, -0.5])
    expected = expected_scores(7, mood, serving.Predictor.load(trained[0]).encoding)
    request = {"user": [7], "item": range(ITEMS), "mood": mood, "look": np.float32(LOOKS[:, -1])}
    with servers.Server(trained[0]) as server:
        scores = server.ready().infer(request)["scores"][:, 0]
        best = server.infer({"user": [7], "mood": [str(mood)]}, model="recommend")
    np.testing.assert_allclose(scores, expected, atol=1e-3)
    np.testing.assert_allclose(best["scores"][:, 0], expected[best["ids"]], atol=1e-3)
