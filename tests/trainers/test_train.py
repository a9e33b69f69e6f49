import csv
import dataclasses
import io
import json
from pathlib import Path

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jmemlayer import serving
from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.labels import parse_labels
from jmemlayer.trainers.pairs import score_pairs
from jmemlayer.trainers.train import train
from support import baselines, training

pytestmark = pytest.mark.optimized

PUBLIC = Path(__file__).parents[3] / "shared" / "data"
SETTINGS = Settings(dim=8, batch_size=128)
SEEN, LISTED_ITEMS, LISTED_USERS = 200, 12_000, 300


def true_logit(user, item, tab):
    """Each term comes from another source: users file, items file, always-on column, context."""
    return 2 * (user % 2) + 2 * (item % 2) + 2 * (item // 2 % 2) + tab - 3.5


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("log")
    rng = np.random.default_rng(0)
    size = 10_000  # Too few steps for the pool to get through the catalogue.
    user, item, tab = rng.integers([SEEN, SEEN, 2], size=(size, 3)).T
    click = rng.logistic(size=size) < true_logit(user, item, tab)
    items, users = np.arange(LISTED_ITEMS), np.arange(LISTED_USERS)
    tables = {
        "events": {
            "t": np.arange(size),
            "user": user,
            "item": item,
            "tab": tab,
            "author": item // 2 % 2,
            "click": click,
        },
        "items": {"item": items, "colour": items % 2},
        "users": {"user": users, "plan": users % 2},
    }
    paths = [folder / f"{name}.parquet" for name in tables]
    for path, columns in zip(paths, tables.values(), strict=True):
        pq.write_table(pa.table(columns), path)
    labels = parse_labels(["click"])
    return Data(paths[0], "user", "item", "t", labels, ("tab",), ("author",), *paths[1:])


@pytest.fixture(scope="module")
def run(data):
    out = data.events.parent / "run"
    assert train(data, SETTINGS, out, devices=1).notes == ()
    return out


@pytest.fixture(scope="module")
def predictor(run):
    return serving.Predictor.load(run)


@pytest.fixture(scope="module")
def predict(predictor):
    return lambda **columns: predictor.predict(predictor.encoding.encode(columns))


def test_the_model_comes_close_to_the_truth(data, run):
    events = pq.read_table(data.events)[5000:]
    user, item, tab, click = (events[name].to_numpy() for name in ("user", "item", "tab", "click"))
    loss = np.logaddexp(0, np.where(click, -1, 1) * true_logit(user, item, tab)).mean()
    rate = click.mean()
    best = loss / -(rate * np.log(rate) + (1 - rate) * np.log(1 - rate))
    metrics = json.loads((run / "metrics.json").read_text())
    assert (metrics["events"], metrics["hit_rate"]) == (10_000, 1)
    # Scoring a batch after learning from it would beat the truth.
    assert best < metrics["labels"]["click"]["served_ne"] < 1.06 * best


def test_the_whole_catalogue_is_served_by_its_features(predict):
    items = np.arange(SEEN, LISTED_ITEMS + 1)
    out = predict(user=[0], item=items)
    assert out["found"].tolist() == (items < LISTED_ITEMS).tolist()
    scores = out["scores"][:-1, 0]
    assert scores[1::2].min() > scores[::2].max() + 0.15


def test_users_with_no_events_are_served_by_their_features(predict):
    users = np.arange(SEEN, LISTED_USERS)
    scores = predict(user=users, item=np.zeros_like(users))["scores"][:, 0]
    assert scores[1::2].min() > scores[::2].max() + 0.15


def test_what_is_unknown_is_averaged_over(predict):
    user, item, tab = np.indices((2, 4, 2))
    truth = 1 / (1 + np.exp(-true_logit(user, item, tab)))
    nothing = predict(user=["new"], item=["new"])
    assert nothing["scores"].item() == pytest.approx(truth.mean(), abs=0.1)
    by_author = predict(user=["new"], item=["a", "b"], author=[0, 1])["scores"][:, 0]
    assert by_author == pytest.approx([truth[:, :2].mean(), truth[:, 2:].mean()], abs=0.1)


def test_the_artifact_holds_no_tower(predictor):
    assert set(predictor.tables) == {
        "embeddings",
        "item_memory",
        "user_memory",
        "item_index",
        "item_activity",
        "user_activity",
    }
    assert not [p.name for p in predictor.manifest.parameters if "tower" in p.name]


def test_pairs_are_scored_in_order_and_stay_text(run, predict, tmp_path):
    items = ["7.0", "=SUM(A1)", "-5", 'a,"b"', "-2+3", "@x"]
    with (tmp_path / "pairs.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows(
            [["Tab", "ITEM", "user"]] + [[1, i, 3] for i in items]
        )
    out = io.StringIO()
    score_pairs(run, tmp_path / "pairs.csv", out)
    header, *rows = csv.reader(io.StringIO(out.getvalue()))
    assert header == ["user", "item", "found", "click"]
    assert [row[1] for row in rows] == ["7.0", "'=SUM(A1)", "-5", 'a,"b"', "'-2+3", "'@x"]
    assert [row[2] for row in rows] == ["1", "0", "0", "0", "0", "0"]
    expected = predict(user=[3], item=items, tab=[1])["scores"][:, 0]
    assert [float(row[3]) for row in rows] == pytest.approx(expected, rel=1e-5)


def test_bad_pairs_print_nothing(run, tmp_path):
    (tmp_path / "pairs.csv").write_text("user,item\n1,2\n1,1.2E+18\n")
    out = io.StringIO()
    with pytest.raises(InputError, match=r"pairs\.csv: column 'item', data row 2: .*rounded"):
        score_pairs(run, tmp_path / "pairs.csv", out)
    assert out.getvalue() == ""


def test_served_figures_are_those_of_the_artifact(data, tmp_path):
    with training.read(data, SETTINGS) as dataset:
        trainer = training.new_trainer(dataset.schema, SETTINGS)
        first, second = training.calls(dataset, SETTINGS)
    trainer.train(first)
    inputs = jax.tree.map(lambda x: x[0], second.inputs)
    serving.publish(tmp_path / "artifact", trainer.model, trainer.harness.published, inputs)
    published = serving.Predictor.load(tmp_path / "artifact").predict(inputs)
    served = trainer.train(second).predictions.served_logits[0]
    np.testing.assert_allclose(jax.nn.sigmoid(served), published["scores"], atol=1e-6)


def test_a_cache_that_is_too_small_is_reported(data, tmp_path):
    data = dataclasses.replace(data, users=None)
    result = train(data, dataclasses.replace(SETTINGS, capacity=64), tmp_path, devices=1)
    assert result.metrics["hit_rate"] < 0.5
    # A miss still has its user, its context and its author. A fixed score would give 1.
    assert result.metrics["labels"]["click"]["served_ne"] < 0.85
    (note,) = result.notes
    assert "too small" in note
    assert "--capacity 24000, the default for 12,000 items" in note


@pytest.mark.skipif(not PUBLIC.exists(), reason="needs the public logs in ../shared/data")
def test_polis_beats_logistic_regression(tmp_path):
    folder = PUBLIC / "polis-austria-climate"
    data = Data(
        folder / "votes.csv.gz",
        "voter-id",
        "comment-id",
        "timestamp",
        parse_labels(["vote==1"]),
        always_on=("author-id",),
        items=folder / "comments.csv.gz",
    )
    vote = train(data, Settings(), tmp_path, devices=1).metrics["labels"]["vote"]
    columns = "voter-id", "comment-id", "author-id"
    assert vote["served_ne"] < baselines.logistic_regression_ne(
        data.events, "timestamp", "comment-id", "vote", columns, data.items
    )
    assert abs(vote["gap_percent"]) < 0.5
