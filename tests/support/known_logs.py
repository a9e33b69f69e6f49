"""Logs whose true chances are known, so that a model can be held against the best possible NE."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jmemlayer.trainers.config import Data
from jmemlayer.trainers.labels import parse_labels

_FACTORS = 16  # The numbers of which a vector is a noisy mixture, as a real embedding is.
PLACES = ("items", "users", "context", "always-on", "always-on in events")


class Log(NamedTuple):
    data: Data
    items: np.ndarray
    labels: np.ndarray
    logits: np.ndarray  # The true ones.

    @property
    def best_ne(self):
        half = len(self.labels) // 2
        return ne(self.logits[half:], self.labels[half:])


def ne(logits, labels):
    rate = labels.mean()
    entropy = -rate * np.log(rate) - (1 - rate) * np.log(1 - rate)
    return float(np.mean(np.logaddexp(0, logits) - labels * logits) / entropy)


def arriving(rng, events, items):
    """Each event's item. A tenth exist at the start, the rest arrive evenly, and new ones lead."""
    arrived = items // 10 + np.arange(events) * (items - items // 10) // events
    return arrived - 1 - (arrived * rng.random(events) ** 2).astype(int)


def write(folder, rng, logits, events, items=None, users=None, **roles):
    """`events` has the columns `user` and `item`. The other tables are by ID, from 0."""
    folder.mkdir(exist_ok=True)
    labels = rng.logistic(size=len(logits)) < logits
    times = 1_700_000_000 + 10 * np.arange(len(logits))
    pq.write_table(pa.table(events | {"time": times, "y": labels}), folder / "events.parquet")
    for role, columns in (("item", items), ("user", users)):
        if columns:
            ids = np.arange(len(next(iter(columns.values()))))
            roles[f"{role}s"] = path = folder / f"{role}s.parquet"
            pq.write_table(pa.table({role: ids} | columns), path)
    data = Data(folder / "events.parquet", "user", "item", "time", parse_labels(["y"]), **roles)
    return Log(data, events["item"], labels, logits)


def vectors(folder, deciding, width, events=40_000, items=4000, factors=_FACTORS):
    """A log whose label depends on the item's vector: `deciding` says with what else.

    That is "item" for nothing; "user ID" for one of 100 users' tastes, which vary along four
    directions; "user vector" for the vector of one of 1,000 users; or "context" for a vector that
    each event brings, in place of the item's.
    """
    rng = np.random.default_rng(0)

    def embedded(count):
        truth = seen = rng.normal(size=(count, min(factors, width)))
        if width > factors:
            mixed = truth @ rng.normal(size=(factors, width)) / np.sqrt(factors)
            seen = mixed + 0.5 * rng.normal(size=(count, width))
        flat = pa.array((seen / np.sqrt(width)).astype(np.float32).ravel())
        return truth, pa.FixedSizeListArray.from_arrays(flat, width)

    users = 100 if deciding == "user ID" else 1000
    user, item = rng.integers(users, size=events), arriving(rng, events, items)
    (of_items, column), (of_users, user_column) = embedded(items), embedded(users)
    turned = of_items @ np.linalg.qr(rng.normal(size=(of_items.shape[1],) * 2))[0]
    directions = {"user ID": 4, "user vector": _FACTORS}.get(deciding)
    logits = (turned[item] * of_users[user])[:, :directions].sum(axis=1)
    tables = {"events": {"user": user, "item": item}, "items": {"embedding": column}}
    if deciding == "user vector":
        tables["users"] = {"profile": user_column}
    elif deciding == "item":
        logits = turned[item, 0]
    elif deciding == "context":
        shown = rng.permutation(item)
        logits, tables["items"], tables["context"] = turned[shown, 0], None, ("query",)
        tables["events"]["query"] = column.take(shown)
    return write(folder, rng, 2.5 * logits / logits.std(), **tables)


def titles(folder, events=40_000, items=20_000):
    """Items with two events each on average, whose appeal is the sum of their titles' words'."""
    rng = np.random.default_rng(0)
    vocabulary = np.array(["".join(rng.choice(list("abcdefghijkl"), 6)) for _ in range(500)])
    words = (len(vocabulary) * rng.random((items, 8)) ** 2).astype(int)
    appeal = rng.normal(0, 0.7, len(vocabulary))[words].sum(axis=1)
    columns = {"user": rng.integers(100, size=events), "item": arriving(rng, events, items)}
    logits = (appeal - appeal.mean())[columns["item"]]
    return write(folder, rng, logits, columns, {"title": list(map(" ".join, vocabulary[words]))})


def with_noise(data, place, kind, count=100):
    """Adds random columns, of the `kind` "categories" or "numbers", at one of `PLACES`."""
    rng, names = np.random.default_rng(1), tuple(f"{kind}{number}" for number in range(count))
    role = {"items": "items", "always-on": "items", "users": "users"}.get(place, "events")
    if source := getattr(data, role):
        table = pq.read_table(source)
    else:
        table = pa.table({data.user: pq.read_table(data.events)[data.user].unique()})
    for number, name in enumerate(names):
        cells = rng.normal(size=len(table))
        if kind == "categories":
            values = pa.array([f"v{value}" for value in range((3, 10, 30, 300)[number % 4])])
            cells = values.take(rng.integers(len(values), size=len(table)))
        table = table.append_column(name, pa.array(cells))
    path = data.events.with_name(f"{role} with {kind}.parquet")
    pq.write_table(table, path)
    return dataclasses.replace(
        data,
        context=data.context + names * (place == "context"),
        always_on=data.always_on + names * place.startswith("always-on"),
        **{role: path},
    )
