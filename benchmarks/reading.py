"""Times the way from a log's file to the tokens that training steps take, in several forms.

    python benchmarks/reading.py FOLDER [FORM ...]

The logs are written to FOLDER unless they are there already. No model is trained.
"""

import contextlib
import sys
import tempfile
import time
from pathlib import Path

import duckdb

from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.data.reader import Reader
from jmemlayer.trainers.labels import parse_labels
from jmemlayer.trainers.synthetic import Feed

BLOCK = 8192
FORMS = {
    "events.parquet": "FROM feed",
    "events.csv": "FROM feed",
    "byuser.parquet": "SELECT * REPLACE (time_ms // 1000 AS time_ms) FROM feed ORDER BY user_id",
    "text.csv": """SELECT strftime(make_timestamp(time_ms * 1000), '%Y-%m-%dT%H:%M:%S') time_ms,
        'u' || substr(md5(user_id::VARCHAR), 1, 12) user_id, 'sku-' || item_id item_id, device,
        click::INT click, "like"::INT "like", (user_id * 7 + item_id) % 5000 author_id
        FROM feed LIMIT 3000000""",
}


def write(folder: Path, form: str) -> Data:
    if not (feed := folder / "events.parquet").exists():
        folder.mkdir(parents=True, exist_ok=True)
        Feed(10_000_000, users=100_000, items=100_000, authors=5_000).write(folder)
    if not (folder / form).exists():
        rows = duckdb.read_parquet(str(feed)).query("feed", FORMS[form])
        (rows.write_csv if form.endswith(".csv") else rows.write_parquet)(str(folder / form))
    items = None if form == "text.csv" else folder / "items.parquet"
    roles = "user_id", "item_id", "time_ms", parse_labels(["click", "like"])
    return Data(folder / form, *roles, context=("device",), always_on=("author_id",), items=items)


def measure(data: Data) -> str:
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        start = time.perf_counter()
        reader = Reader(data, Settings(), Path(scratch), stack)
        features, log = reader.fit().schema.event_features, reader.log
        log.digest()
        ready = time.perf_counter()
        for first in range(0, len(log), BLOCK):
            events = log.read(first, first + BLOCK)
            for feature in features:
                feature.tokenize(events.features[feature.name])
        end = time.perf_counter()
    return (
        f"{len(log):,} events: {ready - start:.1f} s to the first step, {end - ready:.1f} s to read"
        f" back, {(end - start) / len(log) * 1e6:.2f} us an event"
    )


if __name__ == "__main__":
    for name in sys.argv[2:] or FORMS:
        print(f"{name:15}", measure(write(Path(sys.argv[1]), name)), flush=True)
