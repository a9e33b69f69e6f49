"""The file of `--items` or `--users`: tokenised features, looked up by ID."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

import jmemlayer as jml
from jmemlayer.serving.encoding import cells
from jmemlayer.serving.encoding.features import Feature, Tokens, canonical_name
from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.errors import InputError, located
from jmemlayer.trainers.reading.features import count_tokens, fit_whole_feature, sample_stride
from jmemlayer.trainers.reading.files import Batch, Source
from jmemlayer.trainers.reading.id_spaces import IdSpace
from jmemlayer.trainers.reading.times import ALWAYS, NEVER, TimeReader

_TOTAL = r"(?i)^((grand |sub)?totals?|sum|summe|gesamt):?$"


def _no_rows() -> np.ndarray:
    return np.zeros(0, np.int64)


@dataclasses.dataclass
class Lifetimes:
    """Reads when each row arrives and retires. An empty cell, or no column, sets no bound."""

    arrival: str | None = None
    retirement: str | None = None
    _readers: dict[tuple[Path, str], TimeReader] = dataclasses.field(default_factory=dict)

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.arrival, self.retirement) if name]

    def read(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        def times(name: str | None, default: int) -> np.ndarray:
            if name is None:
                return np.full(len(batch.columns), default)
            reader = self._readers.setdefault((batch.file, name), TimeReader())
            with located(batch.file, name, batch.first_row):
                return reader.read_or(default, batch.columns[name])

        return times(self.arrival, ALWAYS), times(self.retirement, NEVER)


def feature_names(
    columns: Sequence[str], key: str, served: Sequence[str], times: Lifetimes, settings: Settings
) -> list[str]:
    """The `columns` that feed a tower. Those in `served` keep the user's spelling."""
    spelling = {canonical_name(name): name for name in (*times.columns, *served, key)}
    names = [spelling.get(canonical_name(name), name) for name in columns]
    others = {key, *times.columns} - set(served)
    return [name for name in names if name not in others and settings.kind_of(name) != "ignore"]


def _refuse_totals(batch: Batch, key: str) -> None:
    """A spreadsheet's row of totals would be one more item, and would shift the numbers' bins."""
    last = cells.as_text(batch.columns[key][-1:])
    if cells.matches(last, _TOTAL).any():
        raise InputError(
            f"{batch.file}: column {key!r}: the row {last[0].as_py()!r} looks like a row of totals:"
            " remove it; or, if that is an ID, move it up"
        )


@dataclasses.dataclass
class Catalogue:
    """Held in memory, as the tables that it fills are. `Catalogue()` stands for no file."""

    keys: np.ndarray = dataclasses.field(default_factory=_no_rows)  # Sorted.
    features: tuple[Feature, ...] = ()
    # Each feature's token IDs and weights, by row. One more row, all unknown, ends each array.
    tokens: Mapping[str, tuple[np.ndarray, np.ndarray]] = dataclasses.field(default_factory=dict)
    served: tuple[str, ...] = ()  # The features that are context or always-on as well.
    notes: tuple[str, ...] = ()  # What the user should know about the file.
    # By row, in microseconds since 1970 as `Events.time` is; or `ALWAYS` and `NEVER`.
    arrival: np.ndarray = dataclasses.field(default_factory=_no_rows)
    retirement: np.ndarray = dataclasses.field(default_factory=_no_rows)

    @classmethod
    def read(
        cls,
        source: Source,
        ids: IdSpace,
        settings: Settings,
        served: Sequence[str],
        times: Lifetimes,
    ) -> Self:
        """Reads every column. One that is empty stays only if it is in `served`."""
        names = feature_names(source.names, ids.column, served, times, settings)
        key_parts, text_parts, time_parts = [], [], []
        for batch in source.batches(list(dict.fromkeys([ids.column, *names, *times.columns]))):
            _refuse_totals(batch, ids.column)
            time_parts.append(times.read(batch))
            key_parts.append(ids.read(batch))
            text_parts.append([cells.as_text(batch.columns[name]) for name in names])
        if not key_parts:
            raise InputError(f"{source.path}: has a header and no rows")
        all_keys = np.concatenate(key_parts)
        keys, from_end = np.unique(all_keys[::-1], return_index=True)
        rows = len(all_keys) - 1 - from_end  # The last row of a repeated ID wins.

        features, tokens, notes = [], {}, []
        if repeated := len(all_keys) - len(keys):
            place = f"{source.path}: column {ids.column!r}"
            notes.append(f"{place}: {repeated:,} rows repeat an ID; the last is used.")
        for name, parts in zip(names, zip(*text_parts, strict=True), strict=True):
            sample = pa.chunked_array(parts).take(rows[:: sample_stride(len(rows))])
            feature, remarks = fit_whole_feature(
                name, sample, parts, source, settings.kind_of(name)
            )
            notes += remarks
            with located(source.path, name):
                pieces = [*map(feature.tokenize, parts), feature.unknown(1)]
            token_ids, weights = (
                np.concatenate(arrays)[np.append(rows, -1)] for arrays in zip(*pieces, strict=True)
            )
            if weights.any() or name in served:
                features.append(feature)
                tokens[name] = token_ids, weights
        arrival, retirement = np.concatenate(time_parts, axis=1)[:, rows]
        return cls(keys, tuple(features), tokens, tuple(served), tuple(notes), arrival, retirement)

    def __len__(self) -> int:
        return len(self.keys)

    def turn_size(self, batch_size: int) -> int:
        """The width of a step's pool batch."""
        return min(len(self), batch_size)

    def rows_of(self, keys: np.ndarray) -> np.ndarray:
        """Each key's row, or -1, which is the row of unknowns."""
        if not len(self):
            return np.full(keys.shape, -1)
        order = np.argsort(keys)  # In order, searches hit the cache.
        rows = np.empty(len(keys), np.int64)
        rows[order] = np.minimum(np.searchsorted(self.keys, keys[order]), len(self) - 1)
        return np.where(self.keys[rows] == keys, rows, -1)

    def feature_tokens(self, name: str, rows: np.ndarray) -> Tokens:
        ids, weights = self.tokens[name]
        return {"ids": jml.int64(ids[rows]), "weights": weights[rows]}

    def tower_tokens(self, keys: np.ndarray, rows: np.ndarray) -> Tokens:
        """All features side by side. Where there are none, a tower has the ID to go on."""
        if not self.features:
            return {"ids": jml.int64(keys[..., None]), "weights": np.ones((*keys.shape, 1), "f4")}
        ids, weights = (
            np.concatenate([array.take(rows, axis=0) for array in arrays], axis=-1)
            for arrays in zip(*self.tokens.values(), strict=True)
        )
        return {"ids": jml.int64(ids), "weights": weights}

    def count_tokens(self, name: str) -> int:
        return count_tokens(*self.tokens[name])
