"""A synthetic feed: items arrive, authors share their items' appeal, and tastes drift."""

import dataclasses
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jmemlayer.trainers.config import Data
from jmemlayer.trainers.labels import parse_labels

_TOPICS = 12
_FACTORS = 4
_CHUNK = 500_000


@dataclasses.dataclass(frozen=True)
class Feed:
    """The size of a feed. Items are numbered in order of arrival, a fifth of them at the start."""

    events: int = 100_000
    users: int = 1_000
    items: int = 2_000
    authors: int = 100
    seed: int = 0
    hours: float = 7 * 24  # From the first event to the last.
    start_ms: int = 1_700_000_000_000  # The time of the first event.

    def write(self, folder: Path) -> Data:
        """Writes `events.parquet` and `items.parquet` in `folder`, and says how to read them."""
        rng, span_ms = np.random.default_rng(self.seed), self.hours * 3_600_000
        author = rng.integers(self.authors, size=self.items)
        topic = rng.integers(_TOPICS, size=self.items)
        seconds = rng.lognormal(3, 0.7, self.items).round(1)
        appeal = rng.normal(0, 0.8, self.authors)[author] + rng.normal(0, 0.5, self.items)
        appeal -= 0.5 * (np.log(seconds) - 3)
        topic_factors = rng.normal(0, 0.7, (_TOPICS, _FACTORS))
        keenness = rng.normal(0, 0.6, self.users)
        first_taste, last_taste = rng.normal(0, 0.7, (2, self.users, _FACTORS))
        at_start = self.items // 5 + 1
        arrival = np.maximum(np.arange(self.items) + 1 - at_start, 0) / (self.items + 1 - at_start)

        def draw(start: int) -> pa.Table:
            now = np.arange(start, min(start + _CHUNK, self.events)) / self.events
            size = len(now)
            user = (self.users * rng.random(size) ** 2).astype(np.int64)
            arrived = np.searchsorted(arrival, now, side="right")
            # The newer an item is, the more often it is shown.
            item = arrived - 1 - (arrived * rng.random(size) ** 2).astype(np.int64)
            drift = 0.5 * now[:, None]
            taste = (1 - drift) * first_taste[user] + drift * last_taste[user]
            phone = rng.random(size) < 0.7
            logit = appeal[item] + keenness[user] + (taste * topic_factors[topic[item]]).sum(axis=1)
            click = rng.logistic(size=size) < logit + 0.5 * phone - 1
            return pa.table(
                {
                    "time_ms": self.start_ms + (now * span_ms).astype(np.int64),
                    "user_id": user,
                    "item_id": item,
                    "device": pa.array(["desktop", "phone"]).take(phone.astype(np.int8)),
                    "click": click,
                    "like": click & (rng.logistic(size=size) < logit - 2),
                }
            )

        data = Data(
            folder / "events.parquet",
            user="user_id",
            item="item_id",
            time="time_ms",
            labels=parse_labels(["click", "like"]),
            context=("device",),
            always_on=("author_id",),
            items=folder / "items.parquet",
            item_time="published_ms",
        )
        items = {
            "item_id": np.arange(self.items),
            "author_id": author,
            "topic": topic,
            "seconds": seconds,
            "published_ms": self.start_ms + (arrival * span_ms).astype(np.int64),
        }
        pq.write_table(pa.table(items), data.items)
        first = draw(0)
        with pq.ParquetWriter(data.events, first.schema) as writer:
            writer.write_table(first)
            for start in range(_CHUNK, self.events, _CHUNK):
                writer.write_table(draw(start))
        return data
