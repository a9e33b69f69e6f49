"""A URL never becomes a local folder named `gs:`."""

import re
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import jmemlayer as jml
from jmemlayer import deltas, serving
from jmemlayer.cli.main import app
from jmemlayer.serving.inspection import inspect
from jmemlayer.serving.saved_model import export_saved_model
from jmemlayer.storage import paths
from support.streaming import EXAMPLE, Model, open_streamer, score

ARTIFACT = Path(__file__).parent.parent / "formats" / "version1" / "artifact"


def write_with_a_publisher(path):
    publisher = serving.Publisher(Model(), lambda _, x: x["item"] == x["user"], EXAMPLE)
    publisher.write(path, publisher.freeze(Model()))


USES = {
    "save": lambda path: jml.save(path, jml.Table.create(8, 2)),
    "save_in_background": lambda path: jml.save_in_background(path, jml.Table.create(8, 2)),
    "restore": jml.restore,
    "publish": lambda path: serving.publish(path, Model(), score, EXAMPLE),
    "Publisher": write_with_a_publisher,
    "load": serving.Predictor.load,
    "follow": lambda path: serving.Predictor.follow(path, timeout=0),
    "Follower": lambda path: serving.Follower(path, serving.Predictor.replica()),
    "Follower's stream": lambda path: serving.Follower("run", None, stream=path),
    "Streamer": lambda path: open_streamer(path, Model()),
    "Streamer's stream": lambda path: open_streamer("run", Model(), stream=path),
    "open_log": lambda path: deltas.open_log(path, 1),
    "inspect": inspect,
    "export from": lambda path: export_saved_model(path, "out"),
    "export to": lambda path: export_saved_model(ARTIFACT, path),
}


@pytest.fixture(autouse=True)
def _writes_nothing(tmp_path, monkeypatch):
    (folder := tmp_path / "cwd").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setitem(sys.modules, "obstore", None)  # So no test here can make a request.
    yield
    assert not list(folder.iterdir())


@pytest.mark.parametrize("use", USES)
def test_a_url_that_cannot_be_used_is_refused(use):
    collapsed = Path("s3://key:secret@bucket/run"), Path("abfs+x://"), Path("gs://b").resolve()
    for path in "s3://bucket/run?token=secret", "s3://", "s3://bucket/a/../b", *collapsed:
        with pytest.raises(ValueError, match=r"(gs|s3|abfs\+x)://") as raised:
            USES[use](path)
        assert not re.search("secret|pip install", str(raised.value))


@pytest.mark.parametrize(
    "arguments",
    [
        # Should the path get through, the bad stream stops the server from waiting for ever.
        ["serve", "abfs://bucket/run", "--port", "0", "--stream", "kafka://127.0.0.1"],
        ["inspect", "abfs://bucket/run"],
        ["export", str(ARTIFACT), "--out", "abfs://bucket/model"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_a_command_refuses_it_in_one_line(arguments):
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 1 and re.fullmatch("error: .*abfs:// URL.*\n", result.output)


def test_the_missing_extra_is_named():
    result = CliRunner().invoke(app, ["inspect", "s3://bucket/run"])
    assert result.exit_code == 1 and "pip install 'jmemlayer[remote]'" in result.output


def test_a_gs_url_is_understood(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: True)
    run = paths.locate(Path("gs://bucket//a/run/"))
    assert (str(run / "x"), run.name, str(run.parent.parent)) == (
        "gs://bucket/a/run/x",
        "run",
        "gs://bucket",
    )


def test_a_colon_elsewhere_is_part_of_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in "run-12:30/table", tmp_path / "notes:" / "table":
        jml.save(path, jml.Table.create(8, 2))
        assert jml.restore(path).dim == 2
