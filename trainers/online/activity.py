"""The records of what has happened to each item and each user, and what a model sees of them.

A record is a row of int64 features in a table that is streamed like the caches. Training and
serving turn it into a `Side`'s fields with the same function, `RecordLayout.describe`.
"""

import dataclasses
from typing import Any, Literal, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jmemlayer as jml
from jmemlayer.serving.encoding.features import Tokens
from jmemlayer.trainers.data.schema import Schema
from jmemlayer.trainers.online.model import HALF_LIVES, Activity

type Role = Literal["item", "user"]

TABLES: dict[Role, str] = {"item": "item_activity", "user": "user_activity"}
FIRST, LAST, COUNTS = 0, 1, 2  # Where a timed record has its two times, and where its counts begin.
TIME_OFFSET = 2**62  # It is added to a stored time, so that 0 can mean that there is none.


class Seen(NamedTuple):
    """The records of some events' items and users, as they stood just before each event."""

    item: Any  # [n, width], as NumPy's int64 on the host and as `jml.Int64` in a step
    user: Any


@dataclasses.dataclass(frozen=True)
class RecordLayout:
    """Where each part is in a record. A record of zeros says that nothing is known.

    If requests have a time, a record begins with the times of its first and last activity and with
    float32 counts, two to a feature. Then comes a list of entries, newest first. An item has one,
    with its token of each crossed column. A user has one for each item in their history.

    Attributes:
        channels: The things that are counted: events, the positives of each label, and log ages.
        columns: The names of the tokens in an entry.
        depth: The number of entries.
    """

    channels: int
    columns: tuple[str, ...]
    depth: int

    @classmethod
    def of(cls, schema: Schema, role: Role) -> Self:
        encoding = schema.encoding
        channels = 2 + len(encoding.labels) if encoding.time else 0
        if role == "item":
            return cls(channels, schema.crossed, 1)
        return cls(channels, (encoding.item, *schema.crossed), schema.history)

    @property
    def head(self) -> int:
        """The number of features before the entries."""
        return self.channels and COUNTS + -(-len(HALF_LIVES) * self.channels // 2)

    @property
    def width(self) -> int:
        return self.head + self.depth * len(self.columns)

    def blank(self, rows: int) -> jml.Int64:
        return jml.Int64(jnp.zeros((rows, self.width, 2), jnp.uint32))

    def describe(
        self, records: jml.Int64, now: jml.Int64 | None
    ) -> tuple[Activity | None, dict[str, Tokens]]:
        """The activity at the time `now`, and the entries' tokens by column, `[n, depth]`."""
        words = jnp.asarray(records.words)
        entries = words[:, self.head :].reshape(words.shape[0], self.depth, len(self.columns), 2)
        tokens: dict[str, Tokens] = {
            name: {
                "ids": jml.Int64(entries[:, :, place]),
                "weights": _is_set(entries[:, :, place]).astype(jnp.float32),
            }
            for place, name in enumerate(self.columns if self.depth else ())
        }
        return self._activity(words, now) if self.channels and now is not None else None, tokens

    def _activity(self, words: Array, now: jml.Int64) -> Activity:
        rows, shape = words.shape[0], (len(HALF_LIVES), self.channels)
        age, since_last = (_seconds_since(words[:, place], now) for place in (FIRST, LAST))
        floats = lax.bitcast_convert_type(words[:, COUNTS : self.head], jnp.float32)
        stored = floats.reshape(rows, 2 * (self.head - COUNTS))[:, : np.prod(shape)]
        elapsed = jnp.where(jnp.isfinite(since_last), since_last, 0)
        decay = jnp.exp2(-elapsed[:, None] / np.array(HALF_LIVES, np.float32))
        counts = stored.reshape(rows, *shape) * decay[:, :, None]
        idle = jnp.minimum(age, since_last)
        return Activity(age, idle, counts[..., 0], counts[..., 1:-1], counts[..., -1])


def as_int64(records: np.ndarray) -> jml.Int64:
    """`jml.int64` without its copy, for records that nothing else will change."""
    return jml.Int64(np.ascontiguousarray(records)[..., None].view(np.uint32))


def _is_set(words: Array) -> Array:
    return (words[..., 0] | words[..., 1]) != 0


def _seconds_since(stored: Array, now: jml.Int64) -> Array:
    """Infinite where no time is stored, and 0 for a time that is still to come."""
    low, high = now.words[:, 0], now.words[:, 1] + jnp.uint32(TIME_OFFSET >> 32)
    # Subtracted as integers, since a float32 holds today's time only to two minutes.
    high = (high - stored[:, 1] - (low < stored[:, 0])).astype(jnp.int32)
    seconds = (high.astype("f4") * 2.0**32 + (low - stored[:, 0]).astype("f4")) / 1e6
    return jnp.where(_is_set(stored), jnp.where(high < 0, 0, seconds), jnp.inf)
