"""`train` from file to artifact, beside Vowpal Wabbit on the same events.

    python benchmarks/against_vowpal_wabbit.py FOLDER --events 10000000 --peer-python PYTHON

PYTHON has `vowpalwabbit` installed. Vowpal Wabbit is given its own text format with the items'
columns already joined, and writes no model. Each NE is over the second half of the log.
"""

import argparse
import contextlib
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb

from jmemlayer.trainers.synthetic import Feed

PEER_SETTINGS = ("--lrq ui32 -l 0.1", "-l 0.3", "-l 0.1")
PEER_PROGRAM = "import sys, vowpalwabbit; vowpalwabbit.Workspace(sys.argv[1]).finish()"
FLAGS = "--user user_id --item item_id --time time_ms --label click --context device"
FLAGS += " --always-on author_id"


def write_files(folder, events, population=100_000):
    data = Feed(events, users=population, items=population, authors=population // 20).write(folder)
    items = duckdb.read_parquet(str(data.items)).select("item_id, author_id, topic")
    items.write_parquet(str(folder / "categories.parquet"))
    log = duckdb.read_parquet(str(data.events))  # noqa: F841 - the query names it
    duckdb.sql(
        "SELECT format('{} |u {} |i i{} a{} t{} |c {}', 2 * click::INT - 1, user_id, item_id,"
        " author_id, topic, device) FROM log JOIN items USING (item_id) ORDER BY time_ms"
    ).write_csv(str(folder / "events.vw"), header=False)


def timed(command, out=None):
    """Its seconds, and what it printed. Standard output goes to the file `out`, if there is one."""
    start = time.perf_counter()
    with out.open("w") if out else contextlib.nullcontext(subprocess.PIPE) as stdout:
        done = subprocess.run(command, check=True, stdout=stdout, stderr=subprocess.PIPE, text=True)
    return time.perf_counter() - start, (done.stdout or "") + done.stderr


def ours(folder, settings):
    shutil.rmtree(run := folder / "run", ignore_errors=True)
    (folder / "settings.toml").write_text(settings)
    files = ["--items", folder / "categories.parquet", "--config", folder / "settings.toml"]
    command = [Path(sys.executable).with_name("jmemlayer"), "train", folder / "events.parquet"]
    seconds, _ = timed([*command, *FLAGS.split(), *files, "--out", run])
    return seconds, json.loads((run / "metrics.json").read_text())["labels"]["click"]


def peer(folder, python, settings, events):
    """Its progress lines give the mean loss of each half, at no cost in time."""
    flags = f"-d {folder / 'events.vw'} --loss_function logistic -b 24 --progress {events // 2}"
    seconds, printed = timed([python, "-c", PEER_PROGRAM, f"{flags} {settings}"])
    return seconds, float(re.findall(r"^[\d.]+ +([\d.]+) +\d+ ", printed, re.MULTILINE)[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--events", type=int, default=10_000_000)
    parser.add_argument("--peer-python", default=sys.executable)
    arguments = parser.parse_args()
    folder = arguments.folder / str(arguments.events)
    if not (folder / "events.vw").exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_files(folder, arguments.events)
    os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=folder.resolve())
    runs = {"with nothing cached": "", "again": "", "history = 0": "history = 0"}
    for name, settings in runs.items():
        seconds, figures = ours(folder, settings)
        print(f"jmemlayer train, {name}: {seconds:.1f} s, NE {figures['served_ne']:.4f}")
    rate = figures["rate"]
    entropy = -rate * math.log(rate) - (1 - rate) * math.log(1 - rate)
    for settings in PEER_SETTINGS:
        seconds, loss = peer(folder, arguments.peer_python, settings, arguments.events)
        print(f"Vowpal Wabbit {settings}: {seconds:.1f} s, NE {loss / entropy:.4f}")


if __name__ == "__main__":
    main()
