import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from jmemlayer.cli.main import app
from support import baselines

pytestmark = pytest.mark.optimized

KUAIRAND = Path(__file__).parents[3] / "shared" / "data" / "kuairand-pure"


def jmemlayer(line, *paths):
    return CliRunner().invoke(app, [*line.split(), *map(str, paths)], catch_exceptions=False)


def test_help_does_not_import_jax():
    code = "from jmemlayer.cli.main import main; main()"
    command = [sys.executable, "-X", "importtime", "-c", code, "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--always-on" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"jax", "duckdb", "pyarrow"}


def test_demo_then_score(tmp_path):
    shown = jmemlayer("demo --out", tmp_path / "run")
    assert shown.exit_code == 0
    assert all(word in shown.stdout for word in ("synthetic", " yes ", " no ", "Time to serve"))
    assert "a synthetic feed" in (tmp_path / "run" / "report.html").read_text()
    live = shown.stdout.partition("Live:")[2].splitlines()
    assert sum(line.split()[1::2][:2] == ["no", "yes"] for line in live) == 8
    (tmp_path / "pairs.csv").write_text("user_id,item_id\n1,1\n1,new\n")
    header, *rows = jmemlayer("score", tmp_path / "run", tmp_path / "pairs.csv").stdout.splitlines()
    assert header == "user_id,item_id,found,click,like"
    assert [row.split(",")[:3] for row in rows] == [["1", "1", "1"], ["1", "new", "0"]]


TRAIN = "train --user u --item i --time t --label y --devices 1"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{TRAIN} --out run absent.csv", "absent.csv: no such file"),
        (f"{TRAIN} --out run log.csv --context [red]x", "log.csv: column '[red]x' is missing"),
        (f"{TRAIN} --out run log.csv --config absent.toml", "absent.toml"),
        (f"{TRAIN} --out run log.csv --dim 0", "dim must be"),
        (f"{TRAIN} --out run log.csv --dim 4096 --capacity 1000000000", "bytes"),
        (f"{TRAIN} --out . log.csv", "exists and is not empty"),
        (f"{TRAIN} --out run log.csv --item-time t", "columns of --items"),
        (f"{TRAIN} --out run log.csv --stream kafka://x", "not kafka://"),
        (f"{TRAIN} --out run log.csv --process-id 1", "need --coordinator"),
        (f"{TRAIN} --out run absent.csv --follow", "absent.csv: no such file"),
        (f"{TRAIN} --out run log.csv --follow --context x", "column 'x' is missing"),
        (f"{TRAIN} --out run log.csv --follow --label z", "log.csv: column 'z' is missing"),
        (f"{TRAIN} --out run .", "would be read as data"),
        ("score run log.csv", "run"),
    ],
)
def test_an_error_is_one_line_and_leaves_nothing(tmp_path, monkeypatch, line, message):
    monkeypatch.chdir(tmp_path)
    Path("log.csv").write_text("u,i,t,y\n1,1,1,0\n")
    result = jmemlayer(line)
    assert result.exit_code == 1
    (error,) = result.stderr.splitlines()
    assert error.startswith("error: ")
    assert message in error
    assert [path.name for path in tmp_path.iterdir()] == ["log.csv"]


@pytest.mark.skipif(not KUAIRAND.exists(), reason="needs the public logs in ../shared/data")
def test_kuairand_beats_logistic_regression(tmp_path, monkeypatch):
    monkeypatch.chdir(KUAIRAND)
    result = jmemlayer(
        "train log_standard_4_22_to_5_08_pure.csv.gz --user user_id --item video_id --time time_ms"
        " --label is_click --label long_view --label is_like --context tab"
        " --items video_features_basic_pure.csv.gz --always-on tag --always-on author_id"
        " --devices 1 --out",
        tmp_path,
    )
    assert result.exit_code == 0
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert (metrics["events"], metrics["hit_rate"]) == (228_329, 1)
    events, items = (next(KUAIRAND.glob(start)) for start in ("log_standard*", "video_features*"))
    columns = "user_id", "video_id", "tab", "tag"  # With `author_id` too, it does worse.
    assert metrics["labels"]["is_click"]["served_ne"] < baselines.logistic_regression_ne(
        events, "time_ms", "video_id", "is_click", columns, items
    )
    assert abs(metrics["labels"]["is_click"]["gap_percent"]) < 0.5


def test_sigterm_ends_a_command_even_if_it_lands_in_a_finalizer():
    program = """
import signal, time
from jmemlayer.cli import main

class Unlucky:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

main.app = lambda: (bool(Unlucky()), time.sleep(30))
main.main()
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 143
