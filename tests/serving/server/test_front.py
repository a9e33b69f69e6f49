"""A front in this process, with shard processes that are out of step, stopped or mistaken."""

import contextlib
import os
import shutil
import signal
import time
import types

import jax
import numpy as np
import pytest

from jmemlayer import deltas, serving
from jmemlayer.serving.artifacts import artifact
from jmemlayer.serving.server import Options
from jmemlayer.serving.server.buckets import Buckets, shard_slots
from jmemlayer.serving.server.front import Front
from jmemlayer.serving.server.metrics import ServerMetrics
from jmemlayer.serving.server.service import Unavailable
from jmemlayer.serving.server.shards import Shards
from jmemlayer.storage.folders import FormatError
from support import servers
from support.servers import Server, assert_own_rows, item_ids, request, wait_until

pytestmark = pytest.mark.slow

ITEMS = item_ids(range(250))
USER = {"user": ITEMS[7:8]}


def query(model, inputs):
    """Users are items too, so the query reads a row from the shards. Rows tie under it."""
    return model.memory.read(inputs["user"]).rows * (np.arange(servers.DIM) == 1)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    path, model = tmp_path_factory.mktemp("sharded") / "model", servers.Model(capacity=320)
    with Server(path, "--shard", "0/2") as a, Server(path, "--shard", "1/2") as b:
        servers.write(model, ITEMS)
        publisher = serving.Publisher(
            model,
            servers.score,
            servers.EXAMPLE,
            per_request=["user"],
            defaults={"extra/boost": 0},
            retrieval=serving.Retrieval("memory", query, labels=("click", "like")),
        )
        publisher.write(path, publisher.freeze(model))
        capture = deltas.Capture(model, publisher.manifest.tables)
        servers.write(model, item_ids(range(250, 500)))  # Evicts most of the first.
        capture.observe(model, publisher.parameters(model))
        yield types.SimpleNamespace(
            source=artifact.Artifact(path),
            predictor=serving.Predictor.load(path),
            later=capture.cut(),
            shards=[a.ready(), b.ready()],
            front=None,
        )


@contextlib.contextmanager
def open_front(published, order=(0, 1), deadline=60.0, **options):
    urls = [f"http://127.0.0.1:{published.shards[index].port}" for index in order]
    metrics, source = ServerMetrics(), published.source

    def metric(name, **labels):
        return metrics.registry.get_sample_value(f"jmemlayer_{name}", labels)

    with contextlib.closing(
        Shards(Options(shard_urls=urls, shard_deadline=deadline), metrics)
    ) as shards:
        # The fronts share their compiled programs.
        front = Front(source, shards, source.lineage, replaces=published.front, **options)
        front.take_over()
        published.front = published.front if options else front
        wait_until(lambda: shards.all_up or order != (0, 1))
        yield front, shards, metric


def assert_same(outputs, expected):
    for name, array in expected.items():
        np.testing.assert_allclose(outputs[name], array, rtol=1e-5, atol=1e-4)


def test_a_front_holds_no_remote_rows_and_scores_alike(published):
    inputs = request(np.append(ITEMS, [ITEMS[0], 77]))
    expected = published.predictor.predict(inputs)
    assert expected["author"].any(axis=1).sum() > 200
    with open_front(published) as (front, _, _):
        assert_same(front.predict(inputs), expected)
        held = {path: "rows" in table.arrays for path, table in front.tables.items()}
    assert held == {"memory": False, "authors": False, "users": True}


@pytest.mark.parametrize(
    "options", [{}, {"tables": ["authors"]}], ids=["on shards", "on the front"]
)
def test_a_front_recommends_alike(published, options):
    with open_front(published, **options) as (front, _, _):
        for asked in {}, {"exclude": ITEMS[::2], "by": "like"}:
            expected = published.predictor.recommend(USER, 200, **asked)
            best = front.recommend(USER, 200, **asked)
            assert best.ids.tolist() == expected.ids.tolist() and len(best.ids) > 100
            assert_same(best.outputs, expected.outputs)


def test_shards_search_as_the_whole_table_does(published):
    table, vector = published.predictor.tables["memory"], np.eye(8, dtype=np.float32)[1]
    whole = table.search(vector, 1024, exclude=ITEMS[::3])
    skip = np.asarray(table.locate(ITEMS[::3]))
    with open_front(published) as (_, shards, _):
        keys = shards.search(published.source.lineage, "memory", vector, 1024, skip)
    assert keys.tolist() == np.asarray(whole.ids)[np.asarray(whole.found)].tolist()


def test_a_shard_that_is_behind_yields_misses(published):
    items = item_ids(range(125, 375))
    old = published.predictor.predict(request(items))["found"]
    with open_front(published) as (front, _, metric):
        for delta in published.later:
            front.apply(delta)
        known = np.asarray(front.tables["memory"].locate(items)) >= 0
        outputs = front.predict(request(items))
        lost = sum(metric("shard_misses_total", shard=i, reason="out_of_step") for i in "01")
        recommended = front.recommend(USER, 1000).ids
        held = ITEMS[np.asarray(front.tables["memory"].locate(ITEMS)) >= 0]
    assert sorted(recommended) == sorted(held) and len(held) < 200  # None that was evicted.
    assert_own_rows(items, outputs)
    np.testing.assert_array_equal(outputs["found"], old & known)
    assert lost == (known & ~old).sum() > 100


def test_a_stalled_shard_costs_a_deadline_and_rejoins(published):
    stalled, inputs = published.shards[1].process, request(ITEMS)
    slots = np.asarray(published.predictor.tables["memory"].locate(ITEMS))
    first_shard = shard_slots(published.source.manifest.tables["memory"].geometry, 0, 2)
    with open_front(published, deadline=0.5) as (front, shards, metric):
        stalled.send_signal(signal.SIGSTOP)
        os.waitpid(stalled.pid, os.WUNTRACED)
        try:
            start = time.monotonic()
            answers = [front.predict(inputs) for _ in range(40)]
            assert time.monotonic() - start < 40 * 0.5  # Most did not wait for it.
            assert metric("shard_up", shard="1") == 0
            recommended = front.recommend(USER, 1000).ids
        finally:
            stalled.send_signal(signal.SIGCONT)
        assert_own_rows(ITEMS, answers[0])
        hits = np.any([answer["found"] for answer in answers], axis=0)
        np.testing.assert_array_equal(hits, np.isin(slots, first_shard))
        assert sorted(recommended) == sorted(ITEMS[hits])
        assert (
            metric("shard_misses_total", shard="1", reason="unreachable")
            >= 40 * (slots >= first_shard.stop).sum()
        )
        wait_until(lambda: shards.all_up and (front.predict(inputs)["found"] == (slots >= 0)).all())


def test_shards_in_the_wrong_order_are_not_used(published, caplog):
    with open_front(published, order=(1, 0)) as (front, _, _):
        wait_until(lambda: "it is shard 1/2, not 0/2" in caplog.text)
        assert not front.predict(request(ITEMS))["found"].any()
        with pytest.raises(Unavailable, match="no shard answered"):
            front.recommend(USER)


def test_shards_of_another_model_are_not_used(published, caplog):
    urls = [f"http://127.0.0.1:{shard.port}" for shard in published.shards]
    with contextlib.closing(
        Shards(Options(shard_urls=urls, shard_deadline=60), ServerMetrics())
    ) as shards:
        shards.expect("epoch 1", "memory", published.source.manifest.tables["memory"])
        wait_until(lambda: "and this front epoch 1" in caplog.text)
        assert not shards.all_up


def test_a_front_on_a_mesh(published):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("devices",))
    inputs = request(ITEMS[:9])
    with open_front(published, mesh=mesh) as (front, _, _):
        assert_same(front.predict(inputs), published.predictor.predict(inputs))
        best = front.recommend(USER, exclude=ITEMS[:9]).ids
    assert best.tolist() == published.predictor.recommend(USER, exclude=ITEMS[:9]).ids.tolist()


def test_a_shard_is_a_server_like_any_other(published):
    shard, table = published.shards[0], published.predictor.tables["memory"]
    slots = np.arange(100, dtype=np.int32)
    outputs = shard.infer({"slots": slots}, model="rows", parameters={"table": "memory"})
    np.testing.assert_array_equal(outputs["rows"], table.take(slots)["rows"], strict=True)
    for bad in -1, 128:
        tensor = {"name": "slots", "datatype": "INT32", "shape": [1], "data": [bad]}
        body = {"inputs": [tensor], "parameters": {"table": "memory"}}
        status, answer = shard.call("POST", "/v2/models/rows/infer", body)
        assert (status, answer["error"][:39]) == (400, "the input 'slots' must be from 0 to 127")


def test_only_a_shards_own_buckets_are_verified(published, tmp_path):
    source = artifact.Artifact(shutil.copytree(published.source.path, tmp_path / "copy"))
    geometry = source.manifest.tables["memory"].geometry
    first, second = (shard_slots(geometry, index, 2) for index in range(2))
    last_bucket = np.asarray(published.predictor.tables["memory"].arrays["rows"])[-64:].tobytes()
    for file in source.path.glob("checkpoint/ocdbt.process_0/d/*"):
        file.write_bytes(file.read_bytes().replace(last_bucket, last_bucket[::-1]))
    Buckets(source, "memory", first, ["rows"])
    with pytest.raises(FormatError, match="fails its checksum"):
        Buckets(source, "memory", second, ["rows"])
