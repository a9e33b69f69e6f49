"""A trainer that follows growing files, while another process serves it."""

import dataclasses
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import pyarrow.csv
import pyarrow.parquet as pq

from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.demo import client
from jmemlayer.trainers.synthetic import Feed
from jmemlayer.trainers.train import Progress, Result, train

FEED = Feed(events=20_000, items=300, authors=30, hours=12)


def run_live_demo(
    data: Data, settings: Settings, run: Path, progress: Progress, after: Future[Any]
) -> tuple[Result, list[Any]]:
    """Trains on `FEED`'s files until the other process has had its answers, and returns both.

    That process adds its new items only `after` other work has ended, so that it times them fairly.
    """
    events, items = _as_csv(data.events), _as_csv(data.items)
    arguments = map(str, (run, items, FEED.events))
    command = [sys.executable, "-P", "-m", client.__name__, *arguments]
    on_cpu = os.environ | {"JAX_PLATFORMS": "cpu"}  # This process may hold all of the GPU.
    # In a session of its own, so that Ctrl-C reaches the trainer alone.
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=on_cpu, start_new_session=True
    ) as predictor:
        done = threading.Event()

        def watch() -> None:
            wait([after])
            predictor.stdin.close()  # type: ignore[union-attr]
            predictor.wait()
            done.set()

        threading.Thread(target=watch, daemon=True).start()
        try:
            followed = dataclasses.replace(data, events=events, items=items, follow=True)
            result = train(followed, settings, run, progress, devices=1, stop=done)
        finally:
            predictor.kill()
        printed = predictor.stdout.read()  # type: ignore[union-attr]
    if predictor.returncode:
        raise OSError(f"the demo's predictor ended with status {predictor.returncode}")
    return result, json.loads(printed)


def _as_csv(parquet: Any) -> Path:
    """A copy to which lines can be added."""
    pyarrow.csv.write_csv(pq.read_table(parquet), path := parquet.with_suffix(".csv"))
    return path
