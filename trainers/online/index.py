"""What the item index keeps beside each row: the item's always-on columns, and its ID's text.

The index is a cache like the tower's, whose rows are the vectors that `recommend` searches. A
request for recommendations names no items, so all that is needed to score them is stored here, as
the table's int64 features.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jmemlayer as jml
from jmemlayer.serving.encoding.features import Feature, Tokens, canonical_name
from jmemlayer.serving.encoding.spelling import WORD_BYTES
from jmemlayer.storage.processes import Arrays
from jmemlayer.trainers.data.schema import Schema

INDEX = "item_index"
# A search costs what the table has slots, so this one is fuller than the others: at most 3/4.
INDEX_SHARE = 2 / 3


class IndexBatch(NamedTuple):
    """Distinct items whose vectors are to be computed again."""

    ids: Any  # int64[n]
    features: Any  # int64[n, width]
    certain: Any  # bool[n, always-on]. Where false, any tokens that are stored stay.
    pool: Any  # bool[n], as in a `TowerBatch`

    @classmethod
    def empty(cls, layout: Layout) -> IndexBatch:
        features, certain = (
            np.zeros((0, layout.width), int),
            np.zeros((0, len(layout.always_on)), bool),
        )
        return cls(np.zeros(0, np.int64), features, certain, np.zeros(0, bool))


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each part is among an item's features. A token of 0 is padding."""

    always_on: tuple[Feature, ...]
    id_bytes: int

    @classmethod
    def of(cls, schema: Schema) -> Layout:
        return cls(schema.encoding.always_on, schema.id_bytes)

    @property
    def width(self) -> int:
        return sum(map(_words, self.always_on)) + self.id_bytes // WORD_BYTES

    def tokens(self, features: jml.Int64) -> Mapping[str, Tokens]:
        """The always-on columns, as `Encoding.encode` gives them."""

        def unpacked(feature: Feature, packed: jml.Int64) -> Tokens:
            ids = packed[:, : feature.width]
            present = ids.words.any(axis=-1).astype(jnp.float32)
            weights = present / jnp.maximum(present.sum(1, keepdims=True), 1)
            if feature.kind != "vector":
                return {"ids": ids, "weights": weights}
            bits = packed.words[:, 1:].reshape(-1, 2 * (_words(feature) - 1))[:, : feature.length]
            values = lax.bitcast_convert_type(bits, jnp.float32)
            return {"ids": ids, "weights": weights, "values": values}

        return {f.name: unpacked(f, features[:, part]) for f, part in self._parts()}

    def merged(self, given: jml.Int64, certain: Array, stored: jml.Int64) -> jml.Int64:
        """`given`, but with the stored tokens of each column in which it is not `certain`."""
        words = jnp.asarray(given.words)
        for number, (_, part) in enumerate(self._parts()):
            old = stored.words[:, part]
            kept = ~certain[:, number] & old.any(axis=(1, 2))
            words = words.at[:, part].set(jnp.where(kept[:, None, None], old, words[:, part]))
        return jml.Int64(words)

    def sources(self, earlier: Layout) -> np.ndarray:
        """For each feature, its place in an `earlier` layout, or -1 if it is new."""
        places = {place: number for number, place in enumerate(earlier._places())}
        return np.array([places.get(place, -1) for place in self._places()], np.int32)

    def _parts(self) -> list[tuple[Feature, slice]]:
        ends = np.cumsum([_words(feature) for feature in self.always_on]).tolist()
        return [
            (f, slice(end - _words(f), end)) for f, end in zip(self.always_on, ends, strict=True)
        ]

    def _places(self) -> list[tuple[object, int]]:
        columns = [
            ((canonical_name(f.name), f.kind == "vector"), _words(f)) for f in self.always_on
        ]
        parts = (*columns, (None, self.id_bytes // WORD_BYTES))
        return [(part, place) for part, size in parts for place in range(size)]


def packed(arrays: Arrays) -> np.ndarray:
    """A column's part of the features, from `Feature.arrays`. A vector follows its token."""
    if "values" not in arrays:
        return arrays["ids"]
    values = np.pad(arrays["values"], [(0, 0), (0, arrays["values"].shape[1] % 2)])
    return np.hstack([arrays["ids"], values.view(np.int64)])


def _words(feature: Feature) -> int:
    """The features that a column takes. Each holds a token, or two of a vector's numbers."""
    return feature.width + (-(-feature.length // 2) if feature.kind == "vector" else 0)
