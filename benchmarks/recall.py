"""How much of the exhaustive top 10 `recommend` returns, on three real logs.

python benchmarks/recall.py DATA [--model FILE.py:NAME] [--derived]

DATA has the folders kuairand-pure, polis-austria-climate and travel-stackexchange. Each run is
stopped midway, so that its vectors are as stale as in a live run. The exhaustive ranking scores
every cached item with `predict`, and takes always-on columns from the catalogue's file.
"""

import argparse
import dataclasses
import tempfile
import threading
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jmemlayer import serving
from jmemlayer.trainers import Model
from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.labels import parse_labels
from jmemlayer.trainers.online.interface import load_model
from jmemlayer.trainers.ranker.model import Ranker
from jmemlayer.trainers.train import train

TOP, REQUESTS, TRAINED_SHARE = 10, 500, 0.5
NEW_ITEM_EVENTS = 2  # An item is new if it has been trained on at most this often.


def kuairand(folder, scratch):
    folder /= "kuairand-pure"
    return Data(
        folder / "log_standard_4_22_to_5_08_pure.csv.gz",
        *("user_id", "video_id", "time_ms", parse_labels(["is_click", "is_like"])),
        context=("tab",),
        always_on=("tag", "author_id"),
        items=folder / "video_features_basic_pure.csv.gz",
    )


def polis(folder, scratch):
    folder /= "polis-austria-climate"
    return Data(
        folder / "votes.csv.gz",
        *("voter-id", "comment-id", "timestamp", parse_labels(["vote==1"])),
        always_on=("author-id",),
        items=folder / "comments.csv.gz",
        item_time="timestamp",
    )


def travel(folder, scratch):
    """It has only positives. Each gets two negatives: one of the 100 newest questions, and any."""
    folder /= "travel-stackexchange"
    replies, questions = read(folder / "replies.csv.gz"), read(folder / "questions.csv.gz")
    questions, rng = questions.sort_by("asked"), np.random.default_rng(0)
    asked = np.searchsorted(questions["asked"].to_numpy(), replies["time"].to_numpy(), "right")
    parts = [replies.append_column("replied", [np.ones(len(replies), bool)])]
    for oldest in (np.maximum(asked - 100, 0), 0):
        others = questions["question_id"].take(rng.integers(oldest, asked))
        columns = {"time": replies["time"], "user_id": replies["user_id"], "question_id": others}
        parts.append(pa.table(columns | {"replied": np.zeros(len(replies), bool)}))
    pq.write_table(pa.concat_tables(parts), scratch / "replies.parquet")
    return Data(
        scratch / "replies.parquet",
        *("user_id", "question_id", "time", parse_labels(["replied"])),
        always_on=("asker_id",),
        items=folder / "questions.csv.gz",
        item_time="asked",
    )


LOGS = {log.__name__: log for log in (kuairand, polis, travel)}


def read(file):
    return duckdb.sql(f"FROM '{file}'").to_arrow_table()


def stopped_run(data, run, model, events):
    """Trains on about `TRAINED_SHARE` of the events, and returns how many."""
    stop, trained = threading.Event(), []

    def progress(stage, done, total):
        trained.append(done * (stage == "Training"))
        if sum(trained) >= TRAINED_SHARE * events:
            stop.set()

    settings = Settings(gate=False)  # So that the last state is the one that is published.
    return train(data, settings, run, progress, model=model, stop=stop).metrics["events"]


def measure(data, run, model, without_items):
    events = read(data.events).sort_by(data.time)
    catalogue = read(data.items)
    if without_items:
        data = dataclasses.replace(data, items=None, item_time=None, always_on=())
    trained = stopped_run(data, run, model, len(events))
    predictor = serving.Predictor.load(run)
    encoding, cached = predictor.encoding, predictor.tables["item_memory"].items().ids
    catalogue = catalogue.filter(np.isin(catalogue[data.item], cached))
    items = {name: catalogue[name] for name in (data.item, *data.always_on)}
    ids = items[data.item].to_numpy()
    met, counts = np.unique(events[data.item][:trained], return_counts=True)
    new = ~np.isin(ids, met[counts > NEW_ITEM_EVENTS])

    rows = np.random.default_rng(0).integers(trained, trained + len(events) // 10, REQUESTS)
    kept = {label: [] for label in encoding.labels}
    for event in events.take(rows).to_pylist():
        request = {name: [event[name]] for name in encoding.per_request}
        scores = predictor.predict(encoding.encode(request | items))["scores"]
        inputs = encoding.encode_request(request)
        for label, column in zip(encoding.labels, scores.T, strict=True):
            order = np.argsort(-column, kind="stable")
            everything = predictor.recommend(inputs, TOP, by=label).ids
            only_new = predictor.recommend(inputs, TOP, exclude=ids[~new], by=label).ids
            found = np.isin(ids[order[:TOP]], everything)
            new_found = np.isin(ids[order[new[order]][:TOP]], only_new)
            is_new = new[order[:TOP]]
            kept[label].append((found.mean(), found[is_new].sum(), is_new.sum(), new_found.mean()))
    for label, figures in kept.items():
        overall, new_kept, new_count, among_new = np.sum(figures, axis=0)
        print(
            f"  {label}: {len(ids):,} items, {new.sum():,} new. Kept {overall / REQUESTS:.1%} of"
            f" the top {TOP}, {new_kept:.0f} of the {new_count:.0f} new items in it, and"
            f" {among_new / REQUESTS:.1%} of the top {TOP} among new items."
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--logs", nargs="+", choices=LOGS, default=list(LOGS))
    parser.add_argument("--model", type=load_model, default=Ranker)
    parser.add_argument("--derived", action="store_true", help="Ignore its search methods.")
    parser.add_argument("--without-items", action="store_true", help="Train on the events alone.")
    arguments = parser.parse_args()
    if arguments.derived:
        arguments.model.search_vectors = Model.search_vectors
        arguments.model.search_queries = Model.search_queries
    for name in arguments.logs:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            data = LOGS[name](arguments.data, Path(scratch))
            measure(data, Path(scratch) / "run", arguments.model, arguments.without_items)


if __name__ == "__main__":
    main()
