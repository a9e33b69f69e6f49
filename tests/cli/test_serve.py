import json
import shutil
import socket

import numpy as np
import pytest
from typer.testing import CliRunner

from jmemlayer import serving
from jmemlayer.cli.main import app
from jmemlayer.serving.artifacts import artifact
from support import servers

OLD, NEW = servers.item_ids(range(8)), servers.item_ids(range(8, 16))


def jmemlayer(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def inspect(*words):
    result = jmemlayer("inspect", *words)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its snapshot has the old items, and only its log has the new."""
    run, model = tmp_path_factory.mktemp("inspected"), servers.Model()
    servers.write(model, OLD)
    streamer = serving.Streamer(run, model, servers.score, servers.EXAMPLE, per_request=["user"])
    servers.write(model, NEW)
    assert streamer.flush(model, timeout=60)
    streamer.abort()
    return run


@pytest.mark.slow
def test_inspect_shows_sizes_occupancy_and_lag(run):
    report = inspect(run)
    memory = report["tables"]["memory"]
    assert (memory["capacity"], memory["ids"], memory["occupancy"]) == (520, 8, round(8 / 520, 4))
    assert memory["bytes"] == 520 * (2 + 8 + servers.DIM + 4 + 8)
    assert report["model"]["inputs"]["user"] == "int64[1]"
    assert report["log"]["snapshot_lag_messages"] == len(list(run.glob("log/*/*/[0-9]*"))) > 0
    assert inspect(artifact.find(run))["log"] is None


@pytest.mark.parametrize("item", [OLD[:1], NEW[-1:]])
def test_inspect_shows_what_is_stored_for_an_id(run, item):
    stored = inspect(run, "--id", item[0])["id"]["tables"]
    np.testing.assert_allclose([stored["memory"]["row"]], servers.row_of(item), atol=1e-3)
    assert stored["memory"]["features"] == servers.author_of(item).tolist()
    assert stored["authors"] == {"found": False}


def test_inspect_does_not_take_an_empty_slot_for_id_zero(run):
    assert inspect(run, "--id", 0)["id"]["tables"]["memory"] == {"found": False}


def test_inspect_reports_a_damaged_snapshot(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    artifact.snapshot_path(copy, 9).mkdir()
    assert ["error" in snapshot for snapshot in inspect(copy)["snapshots"]] == [False, True]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("inspect absent", "absent does not exist"),
        ("inspect RUN --id 1.2E+18", "rounded"),
        ("export absent --out saved", "absent does not exist"),
        ("serve RUN --port 0 --shard half", "I/N"),
        ("serve RUN --port 0 --shard 2/2", "from 0 to N - 1"),
        ("serve RUN --port 0 --shard-url 8001", "a shard's URL"),
        ("serve RUN --port 0 --token-file absent", "absent"),
        ("serve RUN --port 0 --token-file empty", "not empty"),
        ("serve empty --port 0", "is a file"),
        ("serve RUN --port TAKEN", "in use"),
    ],
)
def test_an_error_is_one_line(run, tmp_path, monkeypatch, line, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").touch()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        values = {"RUN": run, "TAKEN": taken.getsockname()[1]}
        result = jmemlayer(*(values.get(word, word) for word in line.split()))
    (error,) = result.stderr.splitlines()
    assert (result.exit_code, error[:7]) == (1, "error: ")
    assert message in error
