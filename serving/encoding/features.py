"""How raw columns, under the log's names, become a model's inputs.

Training, `score` and the server all run this code, and an artifact's manifest stores its settings.
"""

import dataclasses
import functools
import itertools
import math
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self, TypedDict, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import jmemlayer as jml
from jmemlayer.serving.encoding import cells, times
from jmemlayer.serving.encoding.cells import CellError, Values
from jmemlayer.serving.id_rules import hash_text, parse_ids, required_ids

FORMAT_VERSION = 2
MAX_LIST_LENGTH = 256

Kind = Literal["category", "number", "integer", "list"]


class Tokens(TypedDict):
    """A feature as a padded list of tokens. A row's weights sum to 1, or to 0 if it is unknown."""

    ids: jml.Int64  # [n, width]
    weights: np.ndarray  # float32[n, width]


def canonical_name(name: str) -> str:
    """What is left of a column's name when `User ID`, `user-id` and `user_id` are the same."""
    return re.sub(r"[\s_-]+", "_", name.strip()).casefold()


@dataclasses.dataclass(frozen=True)
class Feature:
    """One column's tokens, salted by its name so that columns can share an embedding table.

    A `category` is one token, by the ID rules. A `number` is the token of its bin between `edges`.
    An `integer`, which may be a quantity or a code, is both. A `list` is a token for each of its
    first `length` members.
    """

    name: str
    kind: Kind = "category"
    edges: tuple[float, ...] = ()
    length: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.kind not in get_args(Kind):
            raise ValueError(f"feature {self.name!r} has the unknown kind {self.kind!r}")
        if not isinstance(self.length, int) or not 1 <= self.length <= MAX_LIST_LENGTH:
            raise ValueError(f"feature {self.name!r} needs a length from 1 to {MAX_LIST_LENGTH}")
        if not all(a < b for a, b in itertools.pairwise((-math.inf, *self.edges, math.inf))):
            raise ValueError(f"feature {self.name!r} needs finite, increasing edges")

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{**stored, "edges": tuple(map(float, stored["edges"]))})

    @property
    def width(self) -> int:
        return {"list": self.length, "integer": 2}.get(self.kind, 1)

    @functools.cached_property
    def salt(self) -> np.int64:
        """A value's token is its key, by the ID rules, XOR this."""
        return hash_text(f"value:{canonical_name(self.name)}")

    @functools.cached_property
    def _bin_salt(self) -> np.int64:
        return hash_text(f"bin:{canonical_name(self.name)}")

    def tokenize(self, values: Values) -> tuple[np.ndarray, np.ndarray]:
        """Returns token IDs, `int64[n, width]`, and their weights."""
        column = cells.as_arrow(values)
        if pa.types.is_integer(column.type):
            return self._tokenize(column)
        # Features repeat, so only their distinct values are parsed.
        distinct = pc.dictionary_encode(cells.as_text(column), null_encoding="encode")
        rows = distinct.indices.to_numpy()
        try:
            ids, weights = self._tokenize(cells.as_feature_text(distinct.dictionary))
        except CellError as error:
            raise error.at(np.flatnonzero(np.isin(rows, error.rows))) from None
        return ids[rows], weights[rows]

    def unknown(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """What `tokenize` returns for empty cells."""
        return np.zeros((rows, self.width), np.int64), np.zeros((rows, self.width), np.float32)

    def _tokenize(self, column: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        ids, weights = self.unknown(len(column))
        members, rows = column, np.arange(len(column))
        if self.kind == "list" and not pa.types.is_integer(column.type):
            members, rows = cells.split_lists(column)
        elif self.kind in ("number", "integer"):
            # Compared as float32, so that a value falls in one bin whichever float carried it.
            with np.errstate(over="ignore"):
                numbers = cells.as_numbers(column).astype(np.float32)
            numeric = ~np.isnan(numbers)
            ids[:, -1] = np.searchsorted(np.array(self.edges, np.float32), numbers) ^ self._bin_salt
            weights[:, -1] = numeric
            if self.kind == "number":  # Text among numbers is a category.
                members, rows = column.filter(~numeric), rows[~numeric]
        try:
            parsed = parse_ids(members)
        except CellError as error:
            raise error.at(rows[error.rows]) from None
        places = np.arange(len(rows)) - np.searchsorted(rows, rows) if self.length > 1 else 0 * rows
        kept = parsed.present & (places < self.length)
        ids[rows[kept], places[kept]] = parsed.keys[kept] ^ self.salt
        weights[rows[kept], places[kept]] = 1
        ids[weights == 0] = 0
        return ids, weights / np.maximum(weights.sum(axis=1, keepdims=True), 1)


@dataclasses.dataclass(frozen=True)
class Encoding:
    """The columns that a ranker takes, and the names of the scores that it returns.

    Attributes:
        user, item: The names of the columns of IDs.
        context: The features that a request has one value of, such as its device.
        always_on: The features that each candidate has a value of, such as its author.
        labels: The names of the scores.
        time: The name of a column in which a request may give its time, if the model takes one.
        default_time: The time of a request that gives none, in microseconds since 1970. With
            None, it is the present.
    """

    user: str
    item: str
    context: tuple[Feature, ...] = ()
    always_on: tuple[Feature, ...] = ()
    labels: tuple[str, ...] = ()
    time: str | None = None
    default_time: int | None = None

    def __post_init__(self) -> None:
        if not all(isinstance(name, str) for name in (*self.columns, *self.labels)):
            raise ValueError("the names of columns and labels must be text")
        if len(set(self.columns)) < len(self.columns):
            raise ValueError(f"a column is named twice among {self.columns}")
        default = self.default_time
        if default is not None and not (type(default) is int and abs(default) < 2**63):
            raise ValueError(f"default_time must be whole microseconds, not {default!r}")

    @property
    def features(self) -> tuple[Feature, ...]:
        return self.context + self.always_on

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.user, self.item, *(feature.name for feature in self.features), *self._timed)

    @property
    def per_request(self) -> tuple[str, ...]:
        """The inputs that one request's candidates share."""
        return (self.user, *(feature.name for feature in self.context), *self._timed)

    @property
    def _timed(self) -> tuple[str, ...]:
        return () if self.time is None else (self.time,)

    def encode(self, columns: Mapping[str, Values]) -> dict[str, Any]:
        """Returns `jml.Int64` for the user, the item and the time, and `Tokens` for each feature.

        The item column has one value a candidate. The user and context columns have one value,
        for a request, or one a candidate, for independent pairs. A feature that is left out is
        unknown. Raises `ValueError`, naming the column, for anything else.
        """
        return self._encode(columns, self.columns)

    def encode_request(self, columns: Mapping[str, Values]) -> dict[str, Any]:
        """`encode` for the user and context columns alone, which is what `recommend` takes."""
        return self._encode(columns, self.per_request)

    def _encode(self, columns: Mapping[str, Values], wanted: Sequence[str]) -> dict[str, Any]:
        for name in columns:
            if name not in wanted:
                raise ValueError(f"unknown column {name!r}: the model takes {list(wanted)}")
        ids = [name for name in (self.user, self.item) if name in wanted]
        for name in ids:
            if name not in columns:
                raise ValueError(f"column {name!r} is required")
        requests, candidates = len(columns[self.user]), len(columns[ids[-1]])
        if requests not in (1, candidates):
            raise ValueError(f"column {self.user!r} has {requests} values, not 1 or {candidates}")
        inputs: dict[str, Any] = {}
        try:
            for name in ids:
                inputs[name] = jml.int64(required_ids(columns[name]).keys)
            for feature in self.features:
                if (name := feature.name) in wanted:
                    rows = requests if name in self.per_request else candidates
                    inputs[name] = _encode_feature(feature, columns.get(name), rows)
            for name in self._timed:
                inputs[name] = jml.int64(_fill(name, self._times(columns.get(name)), requests))
        except CellError as error:
            raise CellError(error.cause, error.row, name) from None
        return inputs

    def _times(self, values: Values | None) -> np.ndarray:
        default = time.time_ns() // 1000 if self.default_time is None else self.default_time
        return np.array([default]) if values is None else times.as_microseconds(values, default)

    def example(self) -> dict[str, Any]:
        """Inputs to publish a model with."""
        return self.encode({self.user: [0], self.item: [0, 1]})

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}

    @classmethod
    def from_json(cls, obj: Any) -> Self:
        """The inverse of `to_json`. Raises `ValueError` for anything that it did not write."""

        def features(key: str) -> tuple[Feature, ...]:
            return tuple(map(Feature.from_json, obj[key]))

        try:
            if obj["format_version"] not in (1, FORMAT_VERSION):
                raise ValueError(
                    f"the input encoding has format version {obj['format_version']!r}, "
                    f"and this release reads up to version {FORMAT_VERSION}"
                )
            context, always_on = features("context"), features("always_on")
            timing = obj.get("time"), obj.get("default_time")  # Version 1 has neither.
            return cls(obj["user"], obj["item"], context, always_on, tuple(obj["labels"]), *timing)
        except (KeyError, TypeError, OverflowError) as error:
            raise ValueError(f"the input encoding is damaged: {error!r}") from None


def _encode_feature(feature: Feature, values: Values | None, rows: int) -> Tokens:
    ids, weights = feature.unknown(rows) if values is None else feature.tokenize(values)
    ids, weights = (_fill(feature.name, array, rows) for array in (ids, weights))
    return {"ids": jml.int64(ids), "weights": weights}


def _fill(name: str, array: np.ndarray, rows: int) -> np.ndarray:
    """A column that has one value gives it to every row."""
    if len(array) not in (1, rows):
        raise ValueError(f"column {name!r} has {len(array)} values, not {rows}")
    return array if len(array) == rows else array.repeat(rows, axis=0)
