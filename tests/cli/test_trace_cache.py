"""A command that has run before skips tracing, and still does what a fresh one would."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import runs

pytestmark = pytest.mark.slow

TRAIN = "train events.csv --user user --item item --time time --label click --context tab"
OWN_MODEL = """
from jmemlayer.trainers.ranker.model import Ranker

class Own(Ranker):
    def logits(self, user, item):
        return super().logits(user, item) + {}
"""


@pytest.fixture
def command(tmp_path):
    """Runs one in a new process. Returns its output, and what it traced."""
    runs.small_run(tmp_path)
    kernels = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    variables = {"XDG_CACHE_HOME": str(tmp_path), "NUMBA_CACHE_DIR": kernels}
    variables |= {"JAX_LOG_COMPILES": "1", "PYTHONDONTWRITEBYTECODE": "1"}

    def run(line, **more):
        code = "from jmemlayer.cli.main import main; main()"
        done = subprocess.run(
            [sys.executable, "-c", code, *line.split()],
            cwd=tmp_path,
            env=os.environ | variables | more,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr[-3000:]
        traced = [line for line in done.stderr.splitlines() if "Finished tracing" in line]
        return done.stdout, {word for line in traced for word in line.split()}

    return run


def test_the_results_are_those_of_a_run_with_no_cache(command, tmp_path):
    def trained(name, flags="", **variables):
        _, traced = command(f"{TRAIN} --dim 4 --out {name} {flags}", **variables)
        scores, also_traced = command(f"score {name} events.csv", **variables)
        metrics = json.loads((tmp_path / name / "metrics.json").read_text())
        return (metrics["labels"], scores), (traced | also_traced) & {"_scan", "_run", "staged"}

    first, traced = trained("first")
    assert traced == {"_scan", "_run", "staged"}
    assert trained("second") == (first, set())

    # Some programs are found, and others are made from what those return.
    (tmp_path / "faster.toml").write_text("learning_rate = 0.03")
    changed, traced = trained("changed", "--config faster.toml")
    assert "_scan" in traced and changed != first
    uncached = trained("uncached", "--config faster.toml", JAX_ENABLE_COMPILATION_CACHE="false")
    assert changed == uncached[0]

    programs = sorted(tmp_path.glob("*/programs/*"), key=lambda file: file.stat().st_size)
    for evicted in programs[-len(programs) // 4 :]:
        evicted.unlink()
    assert trained("evicted")[0] == first


def test_a_change_to_the_users_model_is_noticed(command, tmp_path):
    def score(offset):
        (tmp_path / "own.py").write_text(OWN_MODEL.format(offset))
        command(f"{TRAIN} --dim 4 --model own.py:Own --out run{offset}")
        return float(command(f"score run{offset} events.csv")[0].split(",")[-1])

    assert score(-30) < 0.01 and score(30) > 0.99
