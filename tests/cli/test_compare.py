import json
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from jmemlayer.cli.main import app
from jmemlayer.trainers.replay.delays import Delays

pytestmark = pytest.mark.optimized

COMPARE = "compare log.csv --user u --item i --time t --label [b]y"


def jmemlayer(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch):
    """A new item every ten events, and an event every ten seconds."""
    monkeypatch.chdir(tmp_path)
    rows = (f"{n % 7},{n // 10},{1_700_000_000 + 10 * n},{int(n % 7 < 3)}\n" for n in range(1000))
    Path("log.csv").write_text("u,i,t,[b]y\n" + "".join(rows))


@pytest.mark.slow
def test_a_bare_log_gets_a_table_records_and_a_report():
    delays = "--serving-delay 15 --feature-delay 600"
    result = jmemlayer(f"{COMPARE} --out run --batch-size 32 --dim 4 {delays}")
    assert result.exit_code == 0
    assert sorted(path.name for path in Path("run").iterdir()) == ["compare.json", "report.html"]
    records = json.loads(Path("run/compare.json").read_text())
    assert list(records) == ["conventional", "memory_layer", "upper_bound"]
    conventional, ours, _ = records.values()
    assert (ours["events"], ours["coverage"], ours["hit_rate"]) == (1000, 1, 0.8)
    assert conventional["coverage"] == conventional["hit_rate"] < 0.5
    served = ours["labels"]["[b]y"]["served_ne"]
    assert served < 0.2 < conventional["labels"]["[b]y"]["served_ne"]
    # The second half has 49 new items, and a rebuild at 6,400 s of the 59 that came by 5,800 s.
    assert conventional["tower_rows"]["publish"] == 49 + 59
    assert 500 <= conventional["tower_rows"]["train"] < 532
    assert all(seconds > 0 for r in records.values() for seconds in r["seconds"].values())
    for text in (result.stdout, Path("run/report.html").read_text(encoding="utf-8")):
        assert all(part in text for part in (*records, "[b]y", f"{served:.4f}", "[b]y better"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--out run --serving-delay 0", "--serving-delay must be from 0.001"),
        ("--out run --checkpoint-age nan", "--checkpoint-age must be from 0"),
        ("--out run --context absent", "column 'absent' is missing"),
        ("--out run --item-time born", "--items"),
        ("--out .", "report.html: exists"),
    ],
)
def test_an_error_is_one_line_and_changes_nothing(flags, message):
    Path("report.html").write_text("mine")
    result = jmemlayer(f"{COMPARE} {flags}")
    assert result.exit_code == 1
    (error,) = result.stderr.splitlines()
    assert message in error
    assert sorted(path.name for path in Path().iterdir()) == ["log.csv", "report.html"]
    assert Path("report.html").read_text() == "mine"


def test_the_help_has_the_real_defaults():
    helps = {p.name: p.help for p in typer.main.get_command(app).commands["compare"].params}
    for name, default in vars(Delays()).items():
        assert f"[{default}]" in helps[name]


def test_help_imports_nothing_heavy():
    code = "from jmemlayer.cli.main import main; main()"
    command = [sys.executable, "-X", "importtime", "-c", code, "compare", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--ablations" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"jax", "duckdb", "matplotlib"}
