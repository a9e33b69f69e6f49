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
from typing import Any, Literal, NotRequired, Self, TypedDict, cast, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import jmemlayer as jml
from jmemlayer.serving.encoding import cells, times
from jmemlayer.serving.encoding.cells import CellError, Values
from jmemlayer.serving.encoding.memo import Memo
from jmemlayer.serving.encoding.ragged import Ragged
from jmemlayer.serving.encoding.spreadsheets import plain_numbers
from jmemlayer.serving.encoding.vectors import MAX_VECTOR_LENGTH, read_vectors
from jmemlayer.serving.encoding.words import split_words
from jmemlayer.serving.id_rules import hash_text, parse_ids, required_ids, user_ids

FORMAT_VERSION = 2
MAX_LIST_LENGTH = 1024
_REQUEST_ROWS = 8192  # Only columns up to this long use the memo. Longer ones come from files.
_LARGEST_ELEMENT = 100  # Of a scaled vector, so that one damaged row cannot derail training.

Kind = Literal["category", "number", "integer", "list", "text", "vector"]


class Tokens(TypedDict):
    """A column as a model gets it: for each row, a padded list of tokens to look up.

    A token is a 64-bit ID that stands for a value, a bin or a word. A row's weights sum to 1. A
    weight of 0 marks padding, so a row whose value is unknown has only zeros.
    """

    ids: jml.Int64  # [n, width]
    weights: Any  # float32[n, width]
    values: NotRequired[Any]  # Only for a vector: float32[n, length], zeros if unknown.


def canonical_name(name: str) -> str:
    """What is left of a column's name when `User ID`, `user-id` and `user_id` are the same."""
    return re.sub(r"[\s_-]+", "_", name.strip()).casefold()


@dataclasses.dataclass(frozen=True)
class Feature:
    """Says how one column's cells become tokens. Training fits one to each column.

    Tokens are salted by the column's name, so columns can share an embedding table.

    Attributes:
        name: The column's name.
        kind: What a cell becomes. A `category` is one token. A `number` is the token of its bin.
            An `integer`, which may be a quantity or a code, is both. A `list` has a token for each
            member, and a `text` for each word. A `vector` has one token that says it is present,
            and its numbers as `values`.
        edges: The boundaries between the bins of a number or an integer.
        length: The most members or words that are used, or the number of a vector's elements.
        fold_case: Whether letter case is ignored. A text's always is.
        split_at_spaces: Whether spaces separate a list's members, as `,`, `;` and `|` do.
        center: What is subtracted from each of a vector's elements, if anything.
        scale: What they are then divided by.
        rules: The version of the encoding that the feature was first fitted under. Version 1 also
            reads numbers such as `1.234,5` in requests.

    Example:
        >>> Feature("tags", "list", length=3).encode(["a|b", None])["weights"].tolist()
        [[0.5, 0.5, 0.0], [0.0, 0.0, 0.0]]
    """

    name: str
    kind: Kind = "category"
    edges: tuple[float, ...] = ()
    length: int = 1
    # An unfinished run recognises its data by a digest that includes `repr`, which must not change.
    fold_case: bool = dataclasses.field(default=False, repr=False)
    split_at_spaces: bool = dataclasses.field(default=False, repr=False)
    center: tuple[float, ...] = dataclasses.field(default=(), repr=False)
    scale: float = dataclasses.field(default=1.0, repr=False)
    rules: int = dataclasses.field(default=FORMAT_VERSION, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.kind not in get_args(Kind):
            raise ValueError(f"feature {self.name!r} has the unknown kind {self.kind!r}")
        most = MAX_VECTOR_LENGTH if self.kind == "vector" else MAX_LIST_LENGTH
        if not isinstance(self.length, int) or not 1 <= self.length <= most:
            raise ValueError(f"feature {self.name!r} needs a length from 1 to {most:,}")
        if not all(a < b for a, b in itertools.pairwise((-math.inf, *self.edges, math.inf))):
            raise ValueError(f"feature {self.name!r} needs finite, increasing edges")
        if len(self.center) not in (0, self.length) or not all(map(math.isfinite, self.center)):
            raise ValueError(f"feature {self.name!r} needs a finite center for each element")
        if not 0 < self.scale < math.inf:
            raise ValueError(f"feature {self.name!r} needs a positive scale")

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Rebuilds a feature from the fields that `dataclasses.asdict` gave, as `stored`."""
        edges, center = (tuple(map(float, x)) for x in (stored["edges"], stored.get("center", ())))
        return cls(**{"rules": 1, **stored, "edges": edges, "center": center})

    @property
    def width(self) -> int:
        """The number of tokens in each row, padding included."""
        return self.length if self.is_list else 2 if self.kind == "integer" else 1

    @property
    def is_list(self) -> bool:
        """Whether a cell may have any number of tokens, as a list or a text does."""
        return self.kind in ("list", "text")

    @functools.cached_property
    def salt(self) -> np.int64:
        """A value's token is its key, by the ID rules, XOR this."""
        return hash_text(f"value:{canonical_name(self.name)}")

    def encode(self, values: Values) -> Tokens:
        """Returns the cells `values` as a model gets them. Raises `ValueError` for a bad cell."""
        return as_tokens(self.arrays(values))

    def tokenize(self, values: Values) -> tuple[np.ndarray, np.ndarray]:
        """Returns the tokens of the cells `values`, as `int64[n, width]`, and their weights."""
        arrays = self.arrays(values)
        return arrays["ids"], arrays["weights"]

    def arrays(self, values: Values) -> dict[str, np.ndarray]:
        """Internal: what `encode` returns, with the tokens as plain int64."""
        if self.kind == "vector":
            return self._vectors(values)
        distinct, rows = self._distinct_members(values)
        arrays = dict(zip(("ids", "weights"), distinct.padded(self.width), strict=True))
        return arrays if rows is None else {k: x.take(rows, axis=0) for k, x in arrays.items()}

    def unknown(self, rows: int) -> dict[str, np.ndarray]:
        """Internal: what `arrays` returns for empty cells."""
        shape = rows, self.width
        arrays: dict[str, np.ndarray]
        arrays = {"ids": np.zeros(shape, np.int64), "weights": np.zeros(shape, np.float32)}
        if self.kind == "vector":
            arrays["values"] = np.zeros((rows, self.length), np.float32)
        return arrays

    def members(self, values: Values) -> Ragged:
        """Internal: each cell's tokens, neither padded nor cut to `length`. Not for a vector."""
        distinct, rows = self._distinct_members(values)
        return distinct if rows is None else distinct.take(rows)

    def _distinct_members(self, values: Values) -> tuple[Ragged, np.ndarray | None]:
        """Text repeats, so each distinct cell is read once. Also returns which each row has."""
        is_short = self.kind in ("category", "list") and len(values) <= _REQUEST_ROWS
        strings = cells.as_strings(values) if is_short else None
        if strings and (remembered := self._memo.members(strings)):
            return remembered.first(MAX_LIST_LENGTH), None
        column = cells.as_arrow(values)
        if self._takes_as_it_is(column):
            return self._members(column), None
        distinct = pc.dictionary_encode(cells.as_text(column), null_encoding="encode")
        rows, text = distinct.indices.to_numpy(), cells.as_feature_text(distinct.dictionary)
        if self.fold_case or self.kind == "text":
            text = cells.fold_case(text)
        try:
            return self._members(text), rows
        except CellError as error:
            raise error.at(np.flatnonzero(np.isin(rows, error.rows))) from None

    def _takes_as_it_is(self, column: pa.Array) -> bool:
        """Whether the cells are numbers that have the same tokens without being written as text."""
        if self.kind == "number" and pa.types.is_floating(column.type):
            return not np.isinf(column.to_numpy(zero_copy_only=False)).any()
        if self.kind == "list" and cells.is_list(column.type):
            return pa.types.is_integer(column.type.value_type)
        return self.kind != "text" and pa.types.is_integer(column.type)

    def _members(self, column: pa.Array) -> Ragged:
        if self.kind == "text":
            keys, counts = split_words(column).first(MAX_LIST_LENGTH)
            return Ragged(keys ^ self.salt, counts)
        if self.kind in ("number", "integer"):
            return self._values_and_bins(column)
        members, rows = column, np.arange(len(column))
        if cells.is_list(column.type):
            members, rows = column.flatten(), np.repeat(rows, cells.list_lengths(column))
        elif self.kind == "list" and not pa.types.is_integer(column.type):
            members, rows = cells.split_lists(column, self.split_at_spaces)
        return Ragged.from_rows(*self._tokens(members, rows), len(column)).first(MAX_LIST_LENGTH)

    def _tokens(self, members: pa.Array, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens of those `members` that are not empty, and their `rows`."""
        try:
            parsed = parse_ids(members)
        except CellError as error:
            raise error.at(rows[error.rows]) from None
        return parsed.keys[parsed.present] ^ self.salt, rows[parsed.present]

    def _values_and_bins(self, column: pa.Array) -> Ragged:
        lenient = self.rules == 1 and pa.types.is_string(column.type)
        # Compared as float32, so that a value falls in one bin whichever float carried it.
        with np.errstate(over="ignore"):
            numbers = cells.as_numbers(plain_numbers(column) if lenient else column).astype("f4")
        ids, present = np.zeros((len(column), 2), np.int64), np.zeros((len(column), 2), bool)
        ids[:, 1] = np.searchsorted(self._edges, numbers) ^ self._bin_salt
        present[:, 1] = ~np.isnan(numbers)
        # Text among numbers is a category.
        rows = np.flatnonzero(~present[:, 1] | (self.kind == "integer"))
        if len(rows):
            tokens, rows = self._tokens(column.take(rows), rows)
            ids[rows, 0], present[rows, 0] = tokens, True
        return Ragged.from_padded(ids, present)

    def _vectors(self, values: Values) -> dict[str, np.ndarray]:
        vectors = read_vectors(values, self.length)
        known = np.isfinite(vectors)
        with np.errstate(over="ignore"):
            scaled = vectors - self._center
            scaled /= np.float32(self.scale)
        scaled.clip(-_LARGEST_ELEMENT, _LARGEST_ELEMENT, out=scaled)
        scaled[~known] = 0  # A missing element is taken to be average.
        present = known.any(axis=1, keepdims=True)
        return {"ids": present * self.salt, "weights": present.astype("f4"), "values": scaled}

    @functools.cached_property
    def _memo(self) -> Memo:
        def read_plain(words: list[str]) -> np.ndarray:
            folded = list(map(str.lower, words)) if self.fold_case else words
            return parse_ids(folded).keys ^ self.salt

        return Memo(self.members, read_plain, ",;|" if self.kind == "list" else "")

    @functools.cached_property
    def _bin_salt(self) -> np.int64:
        return hash_text(f"bin:{canonical_name(self.name)}")

    @functools.cached_property
    def _edges(self) -> np.ndarray:
        return np.array(self.edges, np.float32)

    @functools.cached_property
    def _center(self) -> np.ndarray:
        return np.array(self.center or 0, np.float32)


def as_tokens(arrays: Mapping[str, np.ndarray]) -> Tokens:
    """Internal: wraps the tokens of `Feature.arrays` so that `jit` cannot truncate them."""
    return cast(Tokens, {**arrays, "ids": jml.int64(arrays["ids"])})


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
        """The context features, and then the always-on ones."""
        return self.context + self.always_on

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of all the columns that `encode` takes."""
        return (self.user, self.item, *(feature.name for feature in self.features), *self._timed)

    @property
    def per_request(self) -> tuple[str, ...]:
        """The inputs that one request's candidates share."""
        return (self.user, *(feature.name for feature in self.context), *self._timed)

    @property
    def _timed(self) -> tuple[str, ...]:
        return () if self.time is None else (self.time,)

    def encode(self, columns: Mapping[str, Values]) -> dict[str, Any]:
        """Turns raw values, under the log's column names, into a predictor's inputs.

        Args:
            columns: A list, a NumPy array or an Arrow array for each column. The item column has a
                value for each candidate. The user, the context and the time have one value, for a
                request, or a value for each candidate, for independent pairs. A feature that is
                left out is unknown, and an empty user is one who is logged out.

        Returns:
            `jml.Int64` for the user, the item and the time, and `Tokens` for each feature.

        Raises:
            ValueError: A column is unknown or has a bad cell. The message names it.

        Example:
            >>> encoding = Encoding("user", "item", always_on=(Feature("author"),))
            >>> inputs = encoding.encode({"user": ["ann"], "item": [1, 2], "author": ["bo", None]})
            >>> inputs["author"]["weights"].tolist()
            [[1.0], [0.0]]
        """
        return self._encode(columns, self.columns)

    def encode_request(self, columns: Mapping[str, Values]) -> dict[str, Any]:
        """Does what `encode` does for `columns` that have no items, as `recommend` takes them."""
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
                read = user_ids if name == self.user else required_ids
                inputs[name] = jml.int64(read(columns[name]).keys)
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
        """Returns inputs of the right shapes, to publish a model with."""
        return self.encode({self.user: [0], self.item: [0, 1]})

    def to_json(self) -> dict[str, Any]:
        """Returns the encoding as an artifact's manifest stores it."""
        return {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}

    @classmethod
    def from_json(cls, obj: Any) -> Self:
        """Rebuilds an encoding from `obj`. Raises `ValueError` unless `to_json` wrote it."""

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
    arrays = feature.unknown(rows) if values is None else feature.arrays(values)
    return as_tokens({key: _fill(feature.name, array, rows) for key, array in arrays.items()})


def _fill(name: str, array: np.ndarray, rows: int) -> np.ndarray:
    """A column that has one value gives it to every row."""
    if len(array) not in (1, rows):
        raise ValueError(f"column {name!r} has {len(array)} values, not {rows}")
    return array if len(array) == rows else array.repeat(rows, axis=0)
