"""A trainer that follows growing files, and a predictor in another process that times new items."""

import csv
import dataclasses
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

import pyarrow.csv
import pyarrow.parquet as pq

from jmemlayer import serving
from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.online.run_folder import RunFolder
from jmemlayer.trainers.synthetic import Feed
from jmemlayer.trainers.train import train

_FEED = Feed(events=10_000, items=500)
_SETTINGS = Settings(capacity=4096, embedding_capacity=8192)
_NEW_ITEMS = 8
_PATIENCE_SECONDS = 300.0


def run_live_demo(folder: Path) -> list[dict[str, Any]]:
    """For each new item, its score as a miss and as a hit, and the seconds in between."""
    data = _FEED.write(folder)
    events, items, run = folder / "events.csv", folder / "items.csv", folder / "run"
    for path in (events, items):
        pyarrow.csv.write_csv(pq.read_table(path.with_suffix(".parquet")), path)
    data = dataclasses.replace(data, events=events, items=items, follow=True)
    command = [sys.executable, "-P", "-m", __name__, str(run), str(items)]
    on_cpu = os.environ | {"JAX_PLATFORMS": "cpu"}  # This process may hold all of the GPU.
    # In a session of its own, so that Ctrl-C reaches the trainer alone.
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=on_cpu, start_new_session=True
    ) as predictor:
        done = threading.Event()

        def watch() -> None:
            predictor.wait()
            done.set()

        threading.Thread(target=watch, daemon=True).start()
        try:
            train(data, _SETTINGS, run, devices=1, stop=done)
        finally:
            predictor.kill()
        printed = predictor.communicate()[0]
    if predictor.returncode:
        raise OSError(f"the demo's predictor ended with status {predictor.returncode}")
    return json.loads(printed)


def _time_new_items(run: Path, items: Path) -> list[dict[str, Any]]:
    """Appends items to the catalogue's file, and asks for each until it is found."""
    deadline, rows = time.monotonic() + _PATIENCE_SECONDS, []

    def pause() -> None:
        if time.monotonic() > deadline:
            raise TimeoutError("the trainer did not answer")
        time.sleep(0.005)

    with serving.Predictor.follow(run, timeout=_PATIENCE_SECONDS) as live:
        encoding = live.predictor.encoding
        assert encoding is not None
        metrics = RunFolder(run).metrics
        while not (metrics.exists() and json.loads(metrics.read_text())["events"] == _FEED.events):
            pause()
        for author in range(_NEW_ITEMS):
            item = _FEED.items + author
            request = encoding.encode({"user_id": [0], "item_id": [item], "author_id": [author]})
            before, started = live.predict(request), time.monotonic()
            with items.open("a", newline="") as file:
                csv.writer(file).writerow([item, author, author, 20.0, time.time_ns() // 10**6])
            while not (after := live.predict(request))["found"][0]:
                pause()
            rows.append(
                {
                    "item_id": item,
                    "found before": bool(before["found"][0]),
                    "click before": float(before["scores"][0, 0]),
                    "found after": bool(after["found"][0]),
                    "click after": float(after["scores"][0, 0]),
                    "seconds": time.monotonic() - started,
                }
            )
    return rows


if __name__ == "__main__":
    print(json.dumps(_time_new_items(*map(Path, sys.argv[1:]))))
