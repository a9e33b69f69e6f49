"""Times whole commands: a tiny `train`, the demo, and `score` beside Vowpal Wabbit.

    python benchmarks/commands.py FOLDER [--peer-python PYTHON]

PYTHON has `vowpalwabbit` installed. It scores the same pairs from its own text format, with the
items' columns already joined, and writes the scores to a file. A repeated figure is the median of
three runs.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import duckdb
from against_vowpal_wabbit import FLAGS, PEER_PROGRAM, timed, write_files

PAIRS = 5_000_000
JMEMLAYER = Path(sys.executable).with_name("jmemlayer")


def train(folder):
    shutil.rmtree(run := folder / "run", ignore_errors=True)
    files = [folder / "events.parquet", "--items", folder / "categories.parquet", "--out", run]
    return timed([JMEMLAYER, "train", *files, *FLAGS.split()])[0]


def show(name, measure, times=1):
    print(f"{name}: {statistics.median(measure() for _ in range(times)):.1f} s", flush=True)


def forget(cache, part="*"):
    for folder in cache.glob(f"jmemlayer-*/{part}"):
        shutil.rmtree(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peer-python", default=sys.executable)
    arguments = parser.parse_args()
    tiny, large = (arguments.folder / str(events) for events in (300, PAIRS))
    for folder in tiny, large:
        folder.mkdir(parents=True, exist_ok=True)
    write_files(tiny, 300, population=100)
    write_files(large, PAIRS)
    cache = Path(tempfile.mkdtemp(dir=arguments.folder)).resolve()
    os.environ["XDG_CACHE_HOME"] = str(cache)

    show("demo, with nothing cached", lambda: timed([JMEMLAYER, "demo"])[0])
    forget(cache, "programs")
    show("demo, with the kernels cached", lambda: timed([JMEMLAYER, "demo"])[0])
    show("demo, again", lambda: timed([JMEMLAYER, "demo"])[0])
    forget(cache)
    show("train on 300 events, with nothing cached", lambda: train(tiny))
    show("train on 300 events, again", lambda: train(tiny), 3)

    train(large)
    joined = duckdb.read_parquet(str(large / "events.parquet")).join(
        duckdb.read_parquet(str(large / "categories.parquet")), "item_id"
    )
    for count in 50_000, PAIRS:
        pairs = joined.select("user_id, item_id, device, author_id").limit(count)
        pairs.write_csv(str(large / "pairs.csv"))
        command = [JMEMLAYER, "score", large / "run", large / "pairs.csv"]
        timed(command, large / "scores.csv")
        show(f"score of {count:,} pairs", lambda: timed(command, large / "scores.csv")[0], 3)  # noqa: B023
    peer, log = [arguments.peer_python, "-c", PEER_PROGRAM], f"--quiet -d {large / 'events.vw'}"
    for settings in "", "--lrq ui32":
        timed([*peer, f"{log} --loss_function logistic -b 24 {settings} -f {large / 'model.vw'}"])
        command = [*peer, f"{log} -t -i {large / 'model.vw'} -p {large / 'scores.vw'}"]
        show(f"Vowpal Wabbit {settings}, {PAIRS:,} pairs", lambda: timed(command)[0])  # noqa: B023


if __name__ == "__main__":
    main()
