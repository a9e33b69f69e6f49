"""What the gate of `train` holds back, what it lets through, and what it costs.

    python benchmarks/gate.py FOLDER burst [--no-gate] [--model FILE.py:NAME]
    python benchmarks/gate.py FOLDER cost [--follow]
    python benchmarks/gate.py FOLDER freshness

`burst` follows a synthetic feed. A predictor scores held-out events after every delta, while the
log has bursts of all-positive events, and then a lasting change of rate. `cost` is the share of the
loop's time that the gate takes. `freshness` is the time from a step until its rows are served, and
from a damaged delta until the predictor has caught up.
"""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import threading
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jmemlayer import serving
from jmemlayer.deltas.folder_log import FolderLog
from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.online.interface import load_model
from jmemlayer.trainers.online.judge import Judge
from jmemlayer.trainers.online.running import Run
from jmemlayer.trainers.synthetic import Feed
from jmemlayer.trainers.train import train

BURST, HELD_OUT = 5_000, 10_000
SIZES = {"capacity": 2**18, "embedding_capacity": 2**19}  # So that no table grows meanwhile.


class Followed:
    """A trainer on a thread, whose log is written a part at a time."""

    def __init__(self, data, settings, folder, model=None):
        self.run, self._log = folder / "run", folder / "log"
        self._log.mkdir()
        self.trained = self.written = 0
        self._stop, data = (
            threading.Event(),
            dataclasses.replace(data, events=self._log, follow=True),
        )
        self._result = concurrent.futures.ThreadPoolExecutor().submit(
            train, data, settings, self.run, self._count, model=model, stop=self._stop
        )

    def feed(self, events, size=50_000, seconds=0.0):
        for start in range(0, len(events), size):
            pq.write_table(part := events[start : start + size], self._log / ".part")
            self.written += len(part)
            (self._log / ".part").rename(self._log / f"{self.written:09d}.parquet")
            time.sleep(seconds)
            while self.trained < self.written and not (
                self._result.done() and self._result.result()
            ):
                time.sleep(0.002)

    def close(self):
        self._stop.set()
        self._result.result()

    def _count(self, stage, done, total):
        self.trained += done * (stage == "Following")


def relabelled(events, change):
    for label in "click", "like":
        values = pa.array(change(events[label].to_numpy()))
        events = events.set_column(events.column_names.index(label), label, values)
    return events


def burst(data, options):
    events, items = pq.read_table(data.events), pq.read_table(data.items)
    at, rng, seen, held_out = options.events, np.random.default_rng(0), [], []

    def take(count):
        nonlocal at
        return events[(at := at + count) - count : at]

    def score(*_):
        for unseen in held_out[-1:]:
            columns = {name: unseen[name] for name in ("user_id", "item_id", "device")}
            columns["author_id"] = items["author_id"].take(unseen["item_id"])
            if clock := live.predictor.encoding.time:  # By default it is today, years later.
                columns[clock] = np.full(len(unseen), events[clock][at].as_py())
            scores = live.predict(live.predictor.encoding.encode(columns))["scores"]
            labels = np.stack([unseen[label].to_numpy() for label in ("click", "like")], axis=1)
            loss, entropy = (
                -np.log(np.where(labels, p, 1 - p).clip(1e-9)).mean(axis=0)
                for p in (scores, labels.mean(axis=0))
            )
            seen.append(loss / entropy)

    def until_open(change=lambda labels: labels):
        start = at
        for _ in range(150):
            trainer.feed(relabelled(take(1000), change), seconds=0.15)
            if at - start > 5000 and live.stats().gate == "open":
                break
        time.sleep(1.5)
        return at - start

    def begin(unseen):
        held_out.append(unseen)
        time.sleep(1)
        seen.clear()
        score()

    trainer = Followed(data, Settings(gate=options.gate, **SIZES), options.folder, options.model)
    with (
        contextlib.closing(trainer),
        serving.Predictor.follow(trainer.run, timeout=None, warm_up=False, on_delta=score) as live,
    ):
        trainer.feed(events[:at])
        live.wait_until_ready()
        for name, size in ("at once", BURST), ("100 at a time", 100):
            begin(take(HELD_OUT))
            trainer.feed(relabelled(take(BURST), np.ones_like), size, seconds=0.1)
            time.sleep(1)
            good = until_open()
            print(
                f"A burst, {name}: live NE {seen[0].round(3)}, at worst {np.max(seen, 0).round(3)},"
                f" then {seen[-1].round(3)}. Open after {good:,} good events.",
                flush=True,
            )
            trainer.feed(take(30_000))

        def thinned(labels):
            return labels & (rng.random(len(labels)) < 1 / 3)

        begin(relabelled(take(HELD_OUT), thinned))
        count = until_open(thinned)
        print(f"A third of the rate: NE {seen[0].round(3)}, {seen[-1].round(3)} after {count:,}.")


def cost(data, options):
    """Runs with and without a gate differ by more than it costs, so its own time is added up."""
    spent, marks = {}, []

    def timed(owner, name):
        function, spent[name] = getattr(owner, name), 0.0

        def call(*arguments, **keywords):
            started = time.perf_counter()
            try:
                return function(*arguments, **keywords)
            finally:
                spent[name] += time.perf_counter() - started

        return mock.patch.object(owner, name, call)

    def progress(stage, done, total):
        if stage in ("Training", "Following") and done:
            marks.append((time.perf_counter(), done, sum(spent.values())))

    events = pq.read_table(data.events)[: options.events]
    parts = map(pa.Table.from_batches, zip(events.to_batches(65_536)))
    data = dataclasses.replace(data, events=parts, follow=options.follow)
    settings = Settings(gate=options.gate, **SIZES)
    publish = Run._publish

    def once_idle(run, changes):
        """Or the gate would be charged for the wait until the steps have ended."""
        jax.block_until_ready(run.loop.trainer.state)
        publish(run, changes)

    with (
        timed(Judge, "add"),
        timed(Judge, "verdict"),
        mock.patch.object(Run, "_publish", once_idle),
    ):
        train(data, settings, options.folder / "run", progress, model=options.model)
    (start, _, before), *rest, (end, _, after) = marks[len(marks) // 4 :]
    print(
        f"{sum(done for _, done, _ in rest) / (end - start):,.0f} events/s;"
        f" {(after - before) / (end - start):.2%} of the time in the gate"
    )


def freshness(data, options):
    events, times = pq.read_table(data.events), []
    settings = Settings(gate=options.gate, **SIZES)
    trainer = Followed(data, settings, options.folder, options.model)
    with contextlib.closing(trainer):
        trainer.feed(events[:100_000])
        note = {"on_delta": lambda _, seconds: times.append(seconds)}
        with serving.Predictor.follow(trainer.run, warm_up=False, **note) as live:
            for name, part, size in (
                ("2,000 events/s", events[100_000:116_000], 200),
                ("flat out", events[116_000:416_000], 100_000),
            ):
                time.sleep(1)
                times.clear()
                trainer.feed(part, size, seconds=0.1)
                print(f"{name}: P50, P99 and worst", np.percentile(times, [50, 99, 100]).round(3))
            append = FolderLog.append
            for _ in range(3):
                time.sleep(1.5)
                loads, started = live.stats().loads, time.monotonic()
                with mock.patch.object(FolderLog, "append", lambda log, n, _: append(log, n, b"")):
                    trainer.feed(events[:256], seconds=0.3)
                while not (live.stats().loads > loads and live.stats().caught_up):
                    time.sleep(0.005)
                print(f"Recovered {time.monotonic() - started:.2f} s after the damaged step.")


PARTS = {"burst": burst, "cost": cost, "freshness": freshness}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--model", type=load_model)
    parser.add_argument("--follow", action="store_true")
    parser.add_argument("--no-gate", dest="gate", action="store_false")
    options = parser.parse_args()
    options.folder.mkdir()
    data = Feed(options.events + 600_000, users=20_000, items=20_000, authors=1000).write(
        options.folder
    )
    PARTS[options.part](data, options)


if __name__ == "__main__":
    main()
