"""Whether a log that is followed from an empty folder trains as well as the finite one.

python benchmarks/follow.py FOLDER [--events 3000000]

Both runs train on all but the last twentieth of a synthetic feed, and are scored on that.
"""

import argparse
import dataclasses
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq

from jmemlayer import serving
from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.synthetic import Feed
from jmemlayer.trainers.train import train

PART_EVENTS = 50_000


def follow(data, events, items, folder):
    """Writes each part of the log, and the items that it brings, once the last is trained on."""
    (log := folder / "log").mkdir()
    catalogue, stop, trained, listed = folder / "items.csv", threading.Event(), 0, 0
    pyarrow.csv.write_csv(items[:0], catalogue)
    published, written = items["published_ms"].to_numpy(), 0

    def progress(stage, done, total):
        nonlocal trained, listed, written
        trained += done * (stage == "Following")
        if stage != "Following" or trained < written:
            return
        if written == len(events):
            stop.set()
            return
        part = events[written : written + PART_EVENTS]
        written += len(part)
        arrived = np.searchsorted(published, part["time_ms"][-1].as_py(), side="right")
        arrived = len(items) if written == len(events) else arrived
        with catalogue.open("ab") as file:
            options = pyarrow.csv.WriteOptions(include_header=False)
            pyarrow.csv.write_csv(items[listed:arrived], file, options)
        pq.write_table(part, log / ".part")
        (log / ".part").rename(log / f"{written:09d}.parquet")
        listed = arrived

    followed = dataclasses.replace(data, events=log, items=catalogue, follow=True)
    train(followed, Settings(), folder / "followed", progress, stop=stop)


def held_out(run, events, items):
    predictor = serving.Predictor.load(run)
    columns = {name: events[name] for name in ("user_id", "item_id", "device", "time_ms")}
    columns["author_id"] = items["author_id"].take(events["item_id"])
    outputs = predictor.predict(predictor.encoding.encode(columns))
    clicked, scores = events["click"].to_numpy(), outputs["scores"][:, 0]

    def loss(scores):
        return -np.log(np.where(clicked, scores, 1 - scores)).mean()

    return loss(scores) / loss(clicked.mean()), outputs["found"].mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--events", type=int, default=3_000_000)
    options = parser.parse_args()
    folder, count = options.folder, options.events
    folder.mkdir()
    data = Feed(count * 20 // 19, users=count // 6, items=count // 6, authors=5000).write(folder)
    events, items = pq.read_table(data.events), pq.read_table(data.items)
    runs = {
        "followed": lambda: follow(data, events[:count], items, folder),
        "finite": lambda: train(
            dataclasses.replace(data, events=events[:count]), Settings(), folder / "finite"
        ),
    }
    for name, run in runs.items():
        started = time.monotonic()
        run()
        seconds, (ne, found) = (
            time.monotonic() - started,
            held_out(folder / name, events[count:], items),
        )
        print(f"{name}: held-out NE {ne:.4f}, {found:.2%} found, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
