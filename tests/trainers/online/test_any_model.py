"""What the system promises of any model, checked on the reference ranker and on two others."""

import dataclasses
import json
import threading

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from flax import nnx
from scipy.stats import spearmanr

import jmemlayer as jml
from jmemlayer import serving
from jmemlayer.trainers import Side
from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.online import transfer
from jmemlayer.trainers.online.activity import RecordLayout
from jmemlayer.trainers.online.checkpoints import Checkpoint
from jmemlayer.trainers.online.run_folder import RunFolder
from jmemlayer.trainers.replay.compare import compare
from jmemlayer.trainers.replay.delays import Delays
from jmemlayer.trainers.synthetic import Feed
from jmemlayer.trainers.train import chosen, train
from support import models, training
from support.servers import Server
from support.source import ROOT

pytestmark = pytest.mark.slow

FEED = Feed(events=12_000, users=60, items=150, authors=10)
SETTINGS = Settings(dim=8, batch_size=128, learning_rate=0.01)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("feed")
    users = np.arange(FEED.users)
    pq.write_table(pa.table({"user_id": users, "plan": users % 3}), folder / "users.parquet")
    return dataclasses.replace(
        models.with_history(FEED.write(folder)), users=folder / "users.parquet"
    )


@pytest.fixture(scope="module", params=models.MODELS)
def model(request):
    return models.load(request.param)


@pytest.fixture(scope="module")
def stopped(data, model, tmp_path_factory):
    """A run that is stopped part of the way, and a trainer with the state of its checkpoint."""
    run, stop = tmp_path_factory.mktemp("run"), threading.Event()

    def progress(stage, done, total):
        if stage == "Training":
            stop.set()

    train(data, SETTINGS, run, progress, model=model, devices=1, stop=stop)
    with training.read(data, SETTINGS) as dataset:
        trainer = training.new_trainer(dataset.schema, SETTINGS, chosen(model))
        transfer.restore(trainer, Checkpoint.newest(RunFolder(run).checkpoints).origin)
        dataset.schema = trainer.harness.schema  # Without user features, if it has no such tower.
        return run, trainer, dataset, list(training.calls(dataset, SETTINGS))


def test_served_scores_are_those_of_the_models_own_methods(stopped):
    run, trainer, dataset, _ = stopped
    model, encoding = nnx.clone(trainer.model), dataset.schema.encoding
    model.eval()
    items = np.array([0, 1, 2, 30, 31, 10**6])
    request = {"user_id": [3], "device": ["phone"], "history": ["4,1,9"], "item_id": items}
    request["author_id"] = items % 10
    inputs = encoding.encode(request)

    def side(role, name, features):
        ids, cache = inputs[name], getattr(model, f"{role}_memory", None)
        salt = serving.id_rules.hash_text(f"id:{role}")
        token = {
            "ids": jml.int64(np.asarray(ids)[:, None] ^ salt),
            "weights": np.ones((len(ids), 1), "f4"),
        }
        cached = cache.read(ids)[:2] if cache else (np.zeros((1, 8), "f4"), np.zeros(1, bool))
        columns = {feature.name: inputs[feature.name] for feature in features}
        records = getattr(model, f"{role}_activity").read(ids).features
        now = inputs.get(encoding.time)
        activity, entries = RecordLayout.of(dataset.schema, role).describe(records, now)
        if role == "user":
            return Side(token, columns, *cached, activity, history=entries)
        return Side(token, columns, *cached, activity, cached=entries | columns)

    with jml.as_served():
        sides = (
            side("user", "user_id", encoding.context),
            side("item", "item_id", encoding.always_on),
        )
        expected = jax.nn.sigmoid(nnx.jit(type(model).logits)(model, *sides))
    assert np.ptp(expected[:, 0]) > 0.01
    predicted = serving.Predictor.load(run).predict(inputs)
    assert predicted["found"].tolist() == [True] * 5 + [False]
    np.testing.assert_allclose(predicted["scores"], expected, atol=1e-5)
    with Server(run) as server:
        np.testing.assert_allclose(server.ready().infer(request)["scores"], expected, atol=1e-5)


def test_a_search_orders_items_as_the_model_does(stopped):
    run, trainer, _, _ = stopped
    predictor, request = serving.Predictor.load(run), {"user_id": [3], "history": ["4,1,9"]}
    inputs = predictor.encoding.encode_request(request)
    best = predictor.recommend(inputs, 200)
    assert len(best.ids) == predictor.tables["item_memory"].size > 100
    query = trainer.compiled(trainer.harness.query)(inputs)[0, 0]
    products = predictor.tables["item_index"].read(best.ids).rows @ query
    assert spearmanr(products, best.outputs["scores"][:, 0]).statistic > 0.9


def test_the_cache_holds_the_towers_output_without_dropout_and_padding_trains_nothing(stopped):
    _, trainer, dataset, (first, _) = stopped

    def learned():
        leaves = jax.tree.leaves_with_path(trainer.state)
        kept = (
            x for path, x in leaves if not any(c in str(path) for c in ("last_commit", "counters"))
        )
        return [np.array(jax.random.key_data(x) if "key" in x.dtype.name else x) for x in kept]

    before = learned()
    padding = jax.tree.map(lambda x: np.zeros_like(x) if x.dtype == bool else x, first)
    trainer.train(padding)
    jax.tree.map(np.testing.assert_array_equal, learned(), before)

    model, rows = nnx.clone(trainer.model), np.arange(20)
    model.eval()
    tokens = {f.name: dataset.items.tokens(f, rows) for f in dataset.schema.item_features}
    features = {name: {"ids": jml.int64(ids), "weights": w} for name, (ids, w) in tokens.items()}
    expected = np.array(nnx.jit(type(model).embed_items)(model, features))
    only_the_first_step = jax.tree.map(lambda x, y: np.concatenate([x[:1], y[1:]]), first, padding)
    trainer.train(only_the_first_step)
    cached = trainer.model.item_memory.read(jml.int64(dataset.items.keys[rows])).rows
    half_a_step = np.abs(expected).max(axis=1, keepdims=True) / 254  # Of int8.
    assert (np.abs(cached - expected) <= half_a_step + 1e-5).all()


def test_compare_measures_the_model(data, model, tmp_path):
    hourly = Delays(serving_delay=60, pool_interval=6 * 3600, new_item_interval=6 * 3600)
    result = compare(data, SETTINGS, tmp_path, model=model, delays=hourly)
    assert json.loads((tmp_path / "compare.json").read_text()) == result.records
    conventional, ours, best = (record["labels"]["click"] for record in result.records.values())
    assert ours["served_ne"] < 0.95
    assert ours["served_ne"] == pytest.approx(best["served_ne"], rel=0.01)
    assert ours["served_ne"] < conventional["served_ne"]
    assert (
        result.records["memory_layer"]["hit_rate"]
        > 0.99
        > result.records["conventional"]["hit_rate"]
    )
    unused = any("does not use ['plan'] of --users" in note for note in result.notes)
    assert unused == (model is not None and model.__name__ == "Ranker")


def test_the_example_is_short():
    assert len((ROOT / "examples/own_ranker.py").read_text().splitlines()) <= 80
