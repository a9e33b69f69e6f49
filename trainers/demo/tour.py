"""Trains on a synthetic feed as it grows, while a second process compares and then serves."""

import contextlib
import dataclasses
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import pyarrow.csv
import pyarrow.parquet as pq

from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.demo import client
from jmemlayer.trainers.replay import compare
from jmemlayer.trainers.synthetic import Feed
from jmemlayer.trainers.train import Progress, Result, quiet, train

_FEED = Feed(events=20_000, items=300, authors=30, hours=12)
_SETTINGS = Settings(capacity=4096, embedding_capacity=8192, history=0)
# Most of the demo's time goes in compiling programs that then run for a second or two.
_QUICK_COMPILING = "jax_disable_most_optimizations"


@dataclasses.dataclass(frozen=True)
class Demo:
    result: Result
    candidates: client.Rows  # One request's items, with `found` and a score for each label.
    arrivals: client.Rows  # New items, each as a miss and then as a hit.
    comparison: compare.Comparison
    report: Path


def run_demo(out: Path | None, progress: Progress = quiet) -> Demo:
    """Keeps the run in `out`, if given. Otherwise only the report is kept, in a new folder."""
    with tempfile.TemporaryDirectory(prefix="jmemlayer-demo-") as name:
        folder = Path(name)
        # It ended within the hour, so that the live trainer does not seem to lag by years.
        hours = int(time.time() - _FEED.start_ms / 1000) // 3600 - int(_FEED.hours)
        data = dataclasses.replace(_FEED, start_ms=_FEED.start_ms + 3_600_000 * hours).write(folder)
        events, items = _as_csv(data.events), _as_csv(data.items)
        job = client.Job(data, _SETTINGS, folder / "compared", out or folder / "run", items)
        with _second_process(job, folder) as ended, _compiling_quickly():
            followed = dataclasses.replace(data, events=events, items=items, follow=True)
            result = train(followed, _SETTINGS, job.run, progress, devices=1, stop=ended)
        candidates, arrivals = json.loads((folder / "answers.json").read_text())
        reports = out or Path(tempfile.mkdtemp(prefix="jmemlayer-report-"))
        for file in job.compared.iterdir():
            shutil.copy(file, reports)
    records = json.loads((reports / compare.RECORDS).read_text(encoding="utf-8"))
    return Demo(
        result, candidates, arrivals, compare.Comparison(records, ()), reports / compare.REPORT
    )


def _as_csv(parquet: Any) -> Path:
    """A copy to which lines can be added."""
    pyarrow.csv.write_csv(pq.read_table(parquet), path := parquet.with_suffix(".csv"))
    return path


@contextlib.contextmanager
def _second_process(job: client.Job, folder: Path) -> Iterator[threading.Event]:
    """Yields an event that is set when the process ends. It leaves `answers.json` in `folder`."""
    (folder / "job").write_bytes(pickle.dumps(job))
    command = [sys.executable, "-P", "-m", client.__name__, folder / "job", folder / "answers.json"]
    # On the CPU, since this process may hold all of the GPU.
    environment = os.environ | {"JAX_PLATFORMS": "cpu", _QUICK_COMPILING.upper(): "1"}
    # In a session of its own, so that Ctrl-C reaches the trainer alone.
    with subprocess.Popen(
        list(map(str, command)), env=environment, start_new_session=True
    ) as child:
        ended = threading.Event()

        def watch() -> None:
            child.wait()
            ended.set()

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield ended
        finally:
            child.kill()
    if child.returncode:
        raise OSError(f"the demo's second process ended with status {child.returncode}")


@contextlib.contextmanager
def _compiling_quickly() -> Iterator[None]:
    before = jax.config.values[_QUICK_COMPILING]
    jax.config.update(_QUICK_COMPILING, True)
    try:
        yield
    finally:
        jax.config.update(_QUICK_COMPILING, before)
