"""The reference ranker, trained by the command, behind real servers."""

import contextlib
import csv
import io
import json
import os
import re
import shutil
import signal
import types

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException
from typer.testing import CliRunner

from jmemlayer import serving
from jmemlayer.cli.main import app
from jmemlayer.serving.artifacts import artifact
from jmemlayer.storage import folders
from support.servers import Server, infer, reserved_port, triton_inputs, wait_until
from support.source import ROOT

pytestmark = pytest.mark.slow

TOKEN = "s3cret-token"
INFER = "/v2/models/ranker/infer"
ITEMS = [*(2**60 + np.arange(30)).tolist(), 12345]
REQUEST = {
    "user": np.array([3]),
    "item": np.array(ITEMS),
    "device": np.array(["tv"]),
    "author": np.array([f"a{item % 4}" for item in ITEMS]),
}


def command(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def write_csv(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header.split(), *rows])
    return path


def as_json(**changes):
    tensors = {
        "user": {"datatype": "INT64", "shape": [1], "data": [3]},
        "item": {"datatype": "INT64", "shape": [2], "data": ITEMS[:2]},
    }
    for name, change in changes.items():
        tensors[name] = change and tensors.get(name, {}) | change
    return {"inputs": [{"name": name, **tensor} for name, tensor in tensors.items() if tensor]}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """They all start before the run exists."""
    folder, rng = tmp_path_factory.mktemp("served"), np.random.default_rng(0)
    run, stack = folder / "run", contextlib.ExitStack()
    with stack:
        ports = [stack.enter_context(reserved_port()) for _ in range(2)]
        urls = [word for port in ports for word in ("--shard-url", f"http://127.0.0.1:{port}")]
        flags = {
            "alone": (["--max-body-mib", 4, "--max-queue", 2], 0),
            "front": ([*urls, "--shard-deadline", 60], 0),
            **{f"shard{i}": (["--shard", f"{i}/2"], port) for i, port in enumerate(ports)},
        }
        started = {
            name: stack.enter_context(Server(run, *words, port=port, token=TOKEN))
            for name, (words, port) in flags.items()
        }
        early = [started["alone"].call("GET", f"/v2/health/{p}")[0] for p in ("live", "ready")]
        early.append(started["alone"].call("POST", INFER, as_json())[0])
        events = [
            (t, rng.integers(9), item, rng.choice(["tv", "web"]), int(rng.random() < item % 3 / 2))
            for t, item in enumerate(rng.choice(ITEMS[:-1], 600).tolist())
        ]
        write_csv(folder / "events.csv", "t user item device click", events)
        write_csv(
            folder / "items.csv", "item author", zip(ITEMS[:-1], REQUEST["author"], strict=False)
        )
        words = "--user user --item item --time t --label click --context device --always-on author"
        command(
            "train",
            folder / "events.csv",
            "--items",
            folder / "items.csv",
            *words.split(),
            "--dim",
            8,
            "--out",
            run,
        )
        predictor = serving.Predictor.load(run)
        expected = predictor.predict(predictor.encoding.encode(REQUEST))
        started = {name: server.ready() for name, server in started.items()}
        yield types.SimpleNamespace(
            run=run, early=early, predictor=predictor, expected=expected, **started
        )


def test_it_is_live_but_not_ready_before_the_first_snapshot(cluster):
    assert cluster.early == [200, 503, 503]


def test_score_predictor_server_and_front_agree(cluster, tmp_path):
    pairs = [(3, item, "tv", author) for item, author in zip(ITEMS, REQUEST["author"], strict=True)]
    printed = command("score", cluster.run, write_csv(tmp_path / "p.csv", " ".join(REQUEST), pairs))
    rows = list(csv.DictReader(io.StringIO(printed)))
    scored = {
        "scores": np.array([[float(row["click"])] for row in rows]),
        "found": np.array([row["found"] == "1" for row in rows]),
    }
    assert cluster.expected["found"].tolist() == [True] * 30 + [False]
    assert len(np.unique(cluster.expected["scores"])) > 20
    for outputs in scored, cluster.alone.infer(REQUEST), cluster.front.infer(REQUEST):
        np.testing.assert_allclose(outputs["scores"], cluster.expected["scores"], atol=1e-6)
        np.testing.assert_array_equal(outputs["found"], cluster.expected["found"])
    for shard in cluster.shard0, cluster.shard1:
        assert shard.metric("jmemlayer_requests_total", code="200") >= 2  # A probe, and this.


def test_predictor_server_and_front_recommend_alike(cluster):
    request = {name: REQUEST[name] for name in ("user", "device")}
    inputs = cluster.predictor.encoding.encode_request(request)
    expected = cluster.predictor.recommend(inputs, 20, exclude=ITEMS[:3])
    for server in cluster.alone, cluster.front:
        best = server.infer(request | {"k": [20], "exclude": ITEMS[:3]}, model="recommend")
        np.testing.assert_allclose(best["scores"], expected.outputs["scores"], atol=1e-6)
        assert [*map(int, best["items"])] == best["ids"].tolist() == expected.ids.tolist()
    assert cluster.shard0.metric("jmemlayer_request_latency_seconds_count", model="search") == 1


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("form", [np.int64, np.uint64, str])
def test_an_id_means_the_same_in_every_form(cluster, form, binary):
    ids = {name: REQUEST[name].astype(form) for name in ("user", "item")}
    outputs = cluster.alone.infer(REQUEST | ids, binary=binary)
    np.testing.assert_allclose(outputs["scores"], cluster.expected["scores"], atol=1e-6)


def test_plain_json_with_features_left_out(cluster):
    status, body = cluster.alone.call("POST", INFER, as_json() | {"id": "7"})
    assert (status, body["id"], body["model_name"]) == (200, "7", "ranker")
    found, scores = body["outputs"]
    assert found == {"name": "found", "datatype": "BOOL", "shape": [2], "data": [True, True]}
    assert (scores["datatype"], scores["shape"], len(scores["data"])) == ("FP32", [2, 1], 2)


def test_health_and_metadata(cluster):
    headers = cluster.alone.headers
    with cluster.alone.client() as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        assert client.is_model_ready("ranker")
        assert not client.is_model_ready("other")
        assert client.get_server_metadata(headers)["extensions"] == ["binary_tensor_data"]
        model = client.get_model_metadata("ranker", headers=headers)
        (version,) = model["versions"]
        assert version == artifact.Artifact(artifact.find(cluster.run)).version
        result = client.infer(
            "ranker", triton_inputs(REQUEST), version, headers=cluster.alone.headers
        )
        assert result.get_response()["model_version"] == version
        with pytest.raises(InferenceServerException, match="not being served"):
            infer(client, REQUEST, model_version="1", headers=headers)
        with pytest.raises(InferenceServerException, match="the model is 'ranker' or 'recommend'"):
            infer(client, REQUEST, model="other", headers=headers)
        with pytest.raises(InferenceServerException, match="not be compressed"):
            infer(client, REQUEST, request_compression_algorithm="gzip", headers=headers)
    assert [tuple(tensor.values()) for tensor in model["inputs"] + model["outputs"]] == [
        ("user", "INT64", [1]),
        ("item", "INT64", [-1]),
        ("device", "BYTES", [1], True),  # Optional.
        ("author", "BYTES", [-1], True),
        ("found", "BOOL", [-1]),
        ("scores", "FP32", [-1, 1]),
    ]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"user": None}, "'user' is missing"),
        ({"colour": {"datatype": "BYTES", "shape": [1], "data": ["red"]}}, "'colour' is unknown"),
        ({"item": {"datatype": "INT32", "data": [1, 2]}}, "'item': its datatype"),
        ({"item": {"shape": [1, 2]}}, "'item': its shape"),
        ({"item": {"shape": [100_001]}}, "'item': it has 100,001 rows"),
        ({"user": {"shape": [2], "data": [1, 2]}}, "'user': its shape must be [1]"),
        ({"author": {"datatype": "BYTES", "shape": [1], "data": ["a"]}}, "'author' has 1 rows"),
        ({"item": {"datatype": "BYTES", "data": ["1", "1.2E+18"]}}, "'item', row 2"),
        ({"item": {"datatype": "BYTES", "data": ["", "1"]}}, "'item', row 1"),
    ],
)
def test_a_bad_input_is_named(cluster, changes, words):
    status, body = cluster.alone.call("POST", INFER, as_json(**changes))
    assert status == 400
    assert words in body["error"]


@pytest.mark.parametrize("count", [0, 100_000])
def test_the_fewest_and_the_most_candidates(cluster, count):
    request = REQUEST | {name: np.resize(REQUEST[name], count) for name in ("item", "author")}
    expected = np.resize(cluster.expected["scores"], (count, 1))
    for server in cluster.alone, cluster.front:
        np.testing.assert_allclose(server.infer(request)["scores"], expected, atol=1e-6)


def test_a_bad_cell_of_a_large_request_is_named_by_its_row(cluster):
    items = np.array(["1"] * 9000 + [""])
    with pytest.raises(InferenceServerException, match="'item', row 9001"):
        cluster.alone.infer({"user": REQUEST["user"], "item": items})


def test_a_request_whose_client_has_gone_is_dropped_and_counted(cluster):
    server, count = cluster.alone, 100_000
    body = json.dumps(as_json(item={"shape": [count], "data": [1] * count}))
    names = "jmemlayer_candidates_total", "jmemlayer_request_latency_seconds_count"
    before = [*map(server.metric, names)]
    with contextlib.closing(server.connect()) as connection:
        connection.request("POST", INFER, body[:-1], server.headers | {"Content-Length": len(body)})
        server.process.send_signal(signal.SIGSTOP)  # So that it cannot answer before the close.
        os.waitpid(server.process.pid, os.WUNTRACED)
        connection.send(body[-1:].encode())
    server.process.send_signal(signal.SIGCONT)
    wait_until(lambda: 'code="499"' in server.call("GET", "/metrics")[1].decode())
    assert server.infer(REQUEST | {n: np.resize(REQUEST[n], count) for n in ("item", "author")})
    assert [*map(server.metric, names)] == [before[0] + count, before[1] + 1]


def test_the_token_guards_all_but_health(cluster):
    wrong = [{}, {"Authorization": f"Bearer {TOKEN}x"}, {"Authorization": f"Basic {TOKEN}"}]
    for server, model in (cluster.alone, "ranker"), (cluster.shard0, "rows"):
        for headers in [*wrong, {"Authorization": "Bearer é"}]:
            assert server.call("POST", f"/v2/models/{model}/infer", as_json(), headers)[0] == 401
            for path in "/v2", f"/v2/models/{model}", "/metrics":
                assert server.call("GET", path, headers=headers)[0] == 401
    for server in cluster.alone, cluster.front, cluster.shard0:
        assert TOKEN not in server.log + server.call("GET", "/metrics")[1].decode()


def test_a_large_body_is_refused(cluster):
    server = cluster.alone
    assert server.call("POST", INFER, None, server.headers | {"Content-Length": 2**40})[0] == 413
    assert server.call("POST", INFER, iter([bytes(2**20)] * 5))[0] == 413  # Of unknown length.


def test_a_full_queue_refuses_and_recovers(cluster):
    server, body = cluster.alone, json.dumps(as_json())
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(contextlib.closing(server.connect())) for _ in range(12)]
        for connection in connections:
            connection.request("GET", "/v2/health/live")
            connection.getresponse().read()
        server.process.send_signal(signal.SIGSTOP)  # So that all of them arrive at once.
        os.waitpid(server.process.pid, os.WUNTRACED)
        for connection in connections:
            connection.request("POST", INFER, body, server.headers)
        server.process.send_signal(signal.SIGCONT)
        assert {connection.getresponse().status for connection in connections} == {200, 503}
    assert server.call("POST", INFER, body)[0] == 200
    assert server.metric("jmemlayer_queued_requests") == 0


def test_metrics_count_what_was_served(cluster):
    names = "candidates_total covered_candidates_total cache_hits_total cache_misses_total"
    names = [f"jmemlayer_{name}" for name in [*names.split(), "request_latency_seconds_count"]]
    before = np.array([*map(cluster.alone.metric, names)])
    cluster.alone.infer(REQUEST)
    assert (np.array([*map(cluster.alone.metric, names)]) - before).tolist() == [31, 31, 30, 1, 1]
    assert 0 < cluster.alone.metric("jmemlayer_hit_rate") < 1
    assert cluster.alone.metric("jmemlayer_coverage") == 1
    assert cluster.alone.metric("jmemlayer_snapshot_age_seconds") > 0


def test_the_manual_alerts_on_metrics_that_exist(cluster):
    names = set(re.findall(r"jmemlayer_\w+", (ROOT / "docs/operations.md").read_text()))
    exported = cluster.front.call("GET", "/metrics")[1].decode()
    assert len(names) > 10 and names <= set(re.findall(r"^\w+", exported, re.MULTILINE))


def test_a_damaged_snapshot_is_rejected(cluster):
    """Its manifest is sound, so each server is part way through loading when it finds no table."""
    source, damaged = artifact.Artifact(artifact.find(cluster.run)), cluster.run / "damaged"
    arrays = {artifact.parameter_key(i): x for i, x in enumerate(cluster.predictor.parameters)}
    files = {file.name: file.read_bytes() for file in source.path.glob("*.jaxexport")}
    folders.write(
        damaged, artifact.FORMAT, artifact.VERSION, source.manifest.to_json(), arrays, {}, files
    )
    damaged.rename(artifact.snapshot_path(cluster.run, 99))
    for server in cluster.alone, cluster.front, cluster.shard0:
        wait_until(lambda server=server: server.metric("jmemlayer_rejected_snapshots_total"))
    for server in cluster.alone, cluster.front:
        np.testing.assert_allclose(
            server.infer(REQUEST)["scores"], cluster.expected["scores"], atol=1e-6
        )
    shutil.rmtree(artifact.snapshot_path(cluster.run, 99))


def test_sigterm_drains(cluster):
    """It stops the server, so it comes last."""
    server, body = cluster.alone, json.dumps(as_json()).encode()
    with contextlib.closing(server.connect()) as connection:
        connection.request("POST", INFER, body[:9], server.headers | {"Content-Length": len(body)})
        assert server.call("GET", "/v2/health/ready")[0] == 200
        server.process.send_signal(signal.SIGTERM)

        def has_stopped_listening():
            try:
                server.call("GET", "/v2/health/live")
            except ConnectionError:
                return True

        wait_until(has_stopped_listening)
        connection.send(body[9:])
        assert connection.getresponse().status == 200
    assert server.process.wait(60) == 0
    assert "Traceback" not in server.log
