"""Two workers on one port, and a front with its shard, serving a model with a time and vectors."""

import contextlib
import os
import signal
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from support import timed
from support.servers import Server, front_and_shards, wait_until

pytestmark = pytest.mark.slow
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="workers are found through /proc")

LATER = timed.NOW * 10**6 + 5 * 2**32
USER = {"user": [1], "taste": np.float32([[1, 2]])}
REQUEST = USER | {"item": timed.ITEMS}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    path = timed.publish(tmp_path_factory.mktemp("timed") / "model")
    with (
        Server(path, "--workers", 2, "--drain-seconds", 0) as team,
        front_and_shards(path, "--shard-deadline", 60, count=1) as (front, _),
    ):
        yield types.SimpleNamespace(team=team.ready(), front=front.ready())


@pytest.mark.parametrize("name", ["team", "front"])
@pytest.mark.parametrize(
    ("inputs", "scores"),
    [
        ({}, [3, 2, 2]),
        ({"at": [LATER]}, [8, 7, 7]),
        ({"at": [LATER / 1e6]}, [8, 7, 7]),
        ({"at": [f"{np.datetime64(LATER, 'us')}Z"]}, [8, 7, 7]),
        ({"taste": np.float64([0, 1])}, [0, 0, 1]),
        ({"taste": ["[0, 1]"]}, [0, 0, 1]),
        ({"look": np.float32([[1, 0], [0, 1], [0, 0]])}, [4, 4, 2]),
        ({"look": ["1 0", "", "[0, 0.5]"]}, [4, 2, 3]),
    ],
)
def test_a_request_gives_its_time_and_vectors_in_any_form(served, name, inputs, scores):
    for binary in False, True:
        outputs = getattr(served, name).infer(REQUEST | inputs, binary=binary)
        np.testing.assert_allclose(outputs["scores"][:, 0], scores, atol=1e-4)


@pytest.mark.parametrize("name", ["team", "front"])
def test_recommending_takes_them_too(served, name):
    request = USER | {"taste": np.float32([1, 9]), "at": [LATER], "k": [2]}
    best = getattr(served, name).infer(request, model="recommend")
    assert best["items"].tolist() == [b"map", b"tent"]
    np.testing.assert_allclose(best["scores"][:, 0], [14, 8], atol=1e-4)


def test_the_metadata_lists_them(served):
    inputs = served.team.call("GET", "/v2/models/ranker")[1]["inputs"]
    assert [tuple(port.values()) for port in inputs[2:]] == [
        ("taste", "FP32", [1, 2], True),
        ("look", "FP32", [-1, 2], True),
        ("at", "INT64", [1], True),
    ]


@pytest.mark.parametrize(
    ("inputs", "error"),
    [
        ({"at": ["soon"]}, "'at'.* not a time"),
        ({"at": np.float32([timed.NOW])}, "'at': its datatype"),
        ({"taste": np.float32([[1, 2, 3]])}, r"'taste': its shape must be \[1, 2\]"),
        ({"look": np.float32([1, 2, 3])}, "'look'"),
    ],
)
def test_a_bad_time_or_vector_is_named(served, inputs, error):
    with pytest.raises(InferenceServerException, match=rf"\[400\].*{error}"):
        served.team.infer(REQUEST | inputs)


def second_worker(server):
    """Its process ID. The other child is `multiprocessing`'s tracker of resources."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # It has exited.
            is_child = f"PPid:\t{server.process.pid}\n" in (process / "status").read_text()
            if is_child and b"spawn_main" in (process / "cmdline").read_bytes():
                return int(process.name)
    raise AssertionError("there is no second worker")


@on_linux
def test_each_worker_answers_and_any_reports_for_all(served):
    server = served.team

    def candidates():
        return np.array([server.metric("jmemlayer_candidates_total", worker=n) for n in "01"])

    before = candidates()
    for _ in range(30):  # Each has a connection of its own.
        assert server.infer(REQUEST)["found"].all()
    counts = candidates() - before
    assert counts.sum() == 30 * len(timed.ITEMS) and counts.all()


@on_linux
def test_a_worker_that_dies_is_replaced_and_all_stop_together(served):
    """It stops the server, so it comes last."""
    server = served.team
    os.kill(second_worker(server), signal.SIGKILL)
    wait_until(lambda: "Worker 1 exited with status -9" in server.log)
    assert server.infer(REQUEST)["found"].all()
    wait_until(lambda: server.metric("jmemlayer_ready") == 2)
    replacement = second_worker(server)
    server.process.terminate()
    assert server.process.wait(60) == 0 and "Traceback" not in server.log
    with pytest.raises(ProcessLookupError):
        os.kill(replacement, 0)
