"""What any release wrote still opens whole."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jmemlayer as jml
from jmemlayer import deltas, serving
from jmemlayer.trainers import id_salt
from jmemlayer.trainers.online.activity import RecordLayout
from jmemlayer.trainers.online.checkpoints import Checkpoint
from jmemlayer.trainers.train import train
from support.runs import small_run, small_timed_run


def each_version_of(sample):
    folders = sorted(path.parent for path in Path(__file__).parent.glob(f"version*/{sample}"))
    return pytest.mark.parametrize("folder", folders, ids=lambda folder: folder.name)


@each_version_of("table")
def test_a_table_opens_and_trains_on(folder):
    table, ids = jml.restore(folder / "table"), jml.int64([0, -1, 2**40 + 5, 7])
    assert table.read(ids).found.tolist() == [True, True, True, False]
    assert table.items().last_written.tolist() == [100] * 3
    np.testing.assert_allclose(table.read(ids[:3]).rows, -0.5, rtol=1e-4)

    adam, layer = optax.adam(0.5), jml.HashEmbedding(8, 2, optimizer=optax.adam(0.5))
    layer.load(table)
    jml.value_and_grad(lambda layer: -3 * layer(ids, feature="post").sum())(layer)
    second_step, _ = adam.update(-3.0, adam.update(1.0, adam.init(0.0))[1])
    np.testing.assert_allclose(layer(ids[:3]), second_step - 0.5, rtol=1e-4)


@each_version_of("table_of_depth_255")
def test_a_table_of_the_depth_that_is_now_the_default_opens(folder):
    table = jml.restore(folder / "table_of_depth_255")
    assert (table.read(jml.int64([2**40 + 5])).rows.item(), int(table.size)) == (3, 1)


@pytest.mark.parametrize("sample", ["table_of_int8", "table_from_a_store"])
def test_a_table_of_version_2_opens_and_is_written_to(sample):
    table = jml.restore(Path(__file__).parent / "version2" / sample)
    table, _ = table.write([7], np.array([[127, 1]], np.float32))
    np.testing.assert_allclose(table.read([2**40 + 5, 7]).rows, [[254, -6], [127, 1]], rtol=1e-6)


@each_version_of("artifact")
def test_an_artifact_scores_and_takes_its_deltas(folder):
    predictor, inputs = serving.Predictor.load(folder / "artifact"), {"item": [2**62, -5]}
    np.testing.assert_allclose(predictor(inputs)["scores"], [[254, -6], [0, 0]], rtol=1e-6)
    for file in sorted(folder.glob("delta*")):
        predictor.apply(deltas.decode(file.read_bytes())[1])
    np.testing.assert_allclose(predictor(inputs)["scores"], [[381, -9], [3, 381]], rtol=1e-6)
    features = predictor.tables["cache"].read(inputs["item"]).features
    assert np.asarray(features).tolist() == [[~(2**62)], [4]]


@each_version_of("recommender")
def test_an_artifact_with_an_index_recommends_what_was_clicked(folder):
    predictor = serving.Predictor.load(folder / "recommender")
    best = predictor.recommend(predictor.encoding.encode_request({"user": [1], "tab": [0]}), 3)
    assert sorted(best.items) == ["0", "1", "2"]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    return train(*small_run(folder), folder / "run", devices=1).metrics


@pytest.mark.slow
@each_version_of("run")
def test_a_stopped_run_resumes_and_ends_as_an_undisturbed_one(folder, undisturbed, tmp_path):
    run, trained = shutil.copytree(folder / "run", tmp_path / "run"), []

    def progress(stage, done, total):
        trained.extend([done] * (stage == "Training"))

    resumed = train(*small_run(tmp_path), run, progress, devices=1).metrics
    assert (trained, resumed["finished"]) == ([8192, 808], True)
    served = [metrics["labels"]["click"]["served_ne"] for metrics in (resumed, undisturbed)]
    # The undisturbed run has today's ranker from its first step, and the resumed one an older one.
    assert served[0] == pytest.approx(served[1], abs=0.005) and served[0] < 0.5


@pytest.mark.slow
def test_a_stopped_run_with_activity_resumes_and_has_counted_every_event(tmp_path):
    run = shutil.copytree(Path(__file__).parent / "version4/timed_run", tmp_path / "run")
    assert train(*small_timed_run(tmp_path), run, devices=1).metrics["finished"]
    predictor = serving.Predictor.load(run)
    schema = Checkpoint.newest(run / "checkpoint").schema
    records = predictor.tables["user_activity"].read([0]).features
    activity, history = RecordLayout.of(schema, "user").describe(records, jml.int64([9000 * 10**6]))
    own = range(0, 9000, 11)
    assert (round(activity.age.item()), activity.events[0, -1].item()) == (9000, len(own))
    items = np.asarray(history["item"]["ids"])[0] ^ id_salt("item")
    assert items.tolist() == [event % 7 for event in own[:-3:-1]]


def test_a_predictor_follows_a_log_of_version_1_and_scores_as_it_did(tmp_path):
    run = shutil.copytree(Path(__file__).parent / "version1/followed_run", tmp_path / "run")
    request = {
        "user": ["u3"],
        "tab": ["Home"],
        "item": ["sku-0", "sku-1", "sku-5", "sku-late", "unknown"],
        "brand": ["Acme", "acme", "ACME", "Acme", "Zeta"],
        "tags": ["1,2", "2,3", "5", "1,2", ""],
    }
    with serving.Predictor.follow(run, warm_up=False) as live:
        outputs = live.predict(live.predictor.encoding.encode(request))
    assert live.stats().deltas == 8 and outputs["found"].tolist() == [True] * 4 + [False]
    scored_by_its_release = [0.99985576, 0.99979907, 5.5407076e-05, 0.07798751, 0.44174942]
    np.testing.assert_allclose(outputs["scores"][:, 0], scored_by_its_release, rtol=1e-4)


def test_an_encoding_of_version_2_gives_the_tokens_that_it_gave():
    sample = json.loads((Path(__file__).parent / "version2/encoding.json").read_text("utf-8"))
    inputs = serving.Encoding.from_json(sample["encoding"]).encode(sample["request"])
    listed = jax.tree.map(lambda x: np.asarray(x).tolist(), inputs, is_leaf=_is_int64)
    assert listed == sample["inputs"]


def _is_int64(value):
    return isinstance(value, jml.Int64)
