"""A trainer and a server on their defaults, for a set time, while things go wrong upstream.

python benchmarks/soak.py FOLDER [--minutes 30] [--rate 400]

The log starts empty. It is rotated, gzipped and deleted, and one line in 200 is bad. New items
make the tables grow, and the trainer is killed twice. A client on loopback asks all the while.
It needs Linux, and exits with 1 unless every event counted once and every request was answered.
"""

import argparse
import collections
import contextlib
import gzip
import json
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

import numpy as np

COMMAND = [sys.executable, "-c", "from jmemlayer.cli.main import main; main()"]
TRAIN = """train log --follow --user user --item item --time time --label click --context price
--context tags --items items.csv --always-on author --out run"""
TICK_SECONDS, ROTATION_SECONDS, PATIENCE_SECONDS = 0.1, 20, 300
ITEMS = 150_000  # They arrive in the first two thirds, so that the last has nothing to grow for.


class Upstream:
    def __init__(self, folder):
        self.log, self.catalogue = folder / "log", folder / "items.csv"
        self.log.mkdir(parents=True)
        self.catalogue.write_text("item,author,topic\n")
        self.rng, self.items, self.good, self.bad = np.random.default_rng(0), 0, 0, 0
        self.rotations = 0

    def publish_items(self, total):
        with self.catalogue.open("a") as file:
            file.writelines(f"{i},{i % 997},t{i % 13}\n" for i in range(self.items, total))
        self.items = total

    def write_events(self, count, name="events.jsonl"):
        lines = []
        for user, item, tag in self.rng.integers(
            [20_000, self.items, 50], size=(count, 3)
        ).tolist():
            price = round(self.rng.uniform(1, 9), 2)
            click = self.rng.logistic() < item % 997 % 2 + tag % 2 - price / 3
            event = {"user": user, "item": item, "time": time.time(), "click": int(click)}
            line = json.dumps(event | {"price": price, "tags": f"t{tag}|u{user % 9}"})
            if self.rng.random() < 1 / 200:
                broken = (line[:30], json.dumps(event | {"time": ""}), line.replace("click", "c"))
                lines.append(broken[self.bad % 3])
                self.bad += 1
            else:
                lines.append(line)
                self.good += 1
        with (self.log / name).open("a") as file:
            file.write("\n".join(lines) + "\n")

    def rotate(self):
        """As logrotate does with delaycompress, keeping three compressed files."""
        self.rotations += 1
        if (previous := self.log / "events.jsonl.1").exists():
            packed = self.log / f"events.jsonl.{self.rotations + 1:05d}.gz"
            packed.write_bytes(gzip.compress(previous.read_bytes()))
            previous.unlink()
        for old in sorted(self.log.glob("*.gz"))[:-3]:
            old.unlink()
        (self.log / "events.jsonl").rename(previous)
        self.write_events(5, previous.name)  # The writer has yet to reopen its file.


def ask(port, upstream, stop, answers):
    rng, url = np.random.default_rng(1), f"http://127.0.0.1:{port}/v2/models/ranker/infer"
    while not stop.wait(0.05):
        columns = {"user": [7], "item": rng.integers(upstream.items + 1, size=100).tolist()}
        inputs = [
            {"name": k, "shape": [len(v)], "datatype": "INT64", "data": v}
            for k, v in columns.items()
        ]
        try:
            with urllib.request.urlopen(url, json.dumps({"inputs": inputs}).encode(), 10) as reply:
                outputs = {each["name"]: each["data"] for each in json.load(reply)["outputs"]}
            answers["answered" if np.isfinite(outputs["scores"]).all() else "not finite"] += 1
        except OSError as error:
            answers[repr(error)] += 1


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if condition():
                return True
        time.sleep(0.5)
    return False


def resident_mib(process):
    return (
        int(Path(f"/proc/{process.pid}/status").read_text().partition("VmRSS:")[2].split()[0]) >> 10
    )


def disk_mib(folder):
    return int(subprocess.run(["du", "-sm", folder], capture_output=True).stdout.split()[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--rate", type=int, default=400, help="events a second")
    options = parser.parse_args()
    folder, seconds = options.folder, 60 * options.minutes
    upstream, answers, stop = Upstream(folder), collections.Counter(), threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def counts():
        metrics = json.loads((folder / "run/metrics.json").read_text())
        return metrics["events"], metrics["rejected_records"]

    with contextlib.ExitStack() as stack:

        def start(line):
            log = stack.enter_context((folder / f"{line.split()[0]}.txt").open("ab"))
            process = subprocess.Popen(
                [*COMMAND, *line.split()], cwd=folder, stdout=log, stderr=log
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        trainer, server = start(TRAIN), start(f"serve run --port {port}")
        assert wait_until(
            lambda: urllib.request.urlopen(f"http://127.0.0.1:{port}/v2/health/ready")
        )
        stack.callback(stop.set)
        threading.Thread(target=ask, args=(port, upstream, stop, answers)).start()
        kills, began, reports = [0.25 * seconds, 0.5 * seconds], time.monotonic(), 0
        while (now := time.monotonic() - began) < seconds and trainer.poll() is None:
            upstream.publish_items(min(ITEMS, 1 + int(1.5 * ITEMS * now / seconds)))
            upstream.write_events(int(options.rate * TICK_SECONDS))
            if now > (upstream.rotations + 1) * ROTATION_SECONDS:
                upstream.rotate()
            if kills and now > kills[0]:
                del kills[0]
                trainer.kill(), trainer.wait()
                trainer = start(TRAIN)
            if now > (reports + 0.9) * seconds / 15:
                reports += 1
                print(
                    f"{now / 60:4.1f} min: {upstream.good:,} events,"
                    f" trainer {resident_mib(trainer)} MiB, server {resident_mib(server)} MiB,"
                    f" disk {disk_mib(folder / 'run')} MiB",
                    flush=True,
                )
            time.sleep(TICK_SECONDS)
        wait_until(lambda: trainer.poll() is not None or counts() == (upstream.good, upstream.bad))
        trainer.terminate()
        status = trainer.wait()
    print(
        f"written {upstream.good, upstream.bad}, trained and set aside {counts()}, {dict(answers)}"
    )
    sys.exit(
        bool(status) or counts() != (upstream.good, upstream.bad) or set(answers) != {"answered"}
    )


if __name__ == "__main__":
    main()
