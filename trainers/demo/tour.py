"""Trains and serves a synthetic feed live, and meanwhile compares the systems on it."""

import dataclasses
import shutil
import tempfile
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.demo.arrivals import FEED, run_live_demo
from jmemlayer.trainers.replay import compare
from jmemlayer.trainers.train import Progress, Result, quiet

_SETTINGS = Settings(capacity=4096, embedding_capacity=8192)
_QUICK_COMPILING = "jax_disable_most_optimizations"


@dataclasses.dataclass(frozen=True)
class Demo:
    result: Result
    candidates: list[dict[str, Any]]  # One request's items, with `found` and a score a label.
    arrivals: list[dict[str, Any]]  # New items, each as a miss and then as a hit.
    comparison: compare.Comparison
    report: Path


def run_demo(out: Path | None, progress: Progress = quiet) -> Demo:
    """Keeps the run in `out`, if given. Otherwise only the report is kept, in a new folder."""
    leaving, optimizations = threading.Event(), jax.config.values[_QUICK_COMPILING]

    def unless_leaving(*_: Any) -> None:
        if leaving.is_set():
            raise CancelledError

    # Most of the time goes in compiling programs that then run for a second or two.
    with (
        tempfile.TemporaryDirectory(prefix="jmemlayer-demo-") as name,
        ThreadPoolExecutor(1) as pool,
    ):
        folder = Path(name)
        data, compared = FEED.write(folder), folder / "compared"
        jax.config.update(_QUICK_COMPILING, True)
        try:
            comparing = pool.submit(
                compare.compare,
                data,
                _SETTINGS,
                compared,
                unless_leaving,
                title="a synthetic feed",
                timed=False,
            )
            run = out or folder / "run"
            result, served = run_live_demo(data, _SETTINGS, run, progress, after=comparing)
        finally:
            leaving.set()
            jax.config.update(_QUICK_COMPILING, optimizations)
        comparison, reports = (
            comparing.result(),
            out or tempfile.mkdtemp(prefix="jmemlayer-report-"),
        )
        for file in compared.iterdir():
            shutil.copy(file, reports)
    return Demo(result, *served, comparison, Path(reports) / compare.REPORT)
