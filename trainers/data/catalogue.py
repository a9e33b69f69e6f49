"""The items or the users of a run: their features over time, and when each of them exists."""

import dataclasses
import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from jmemlayer.serving.encoding import spelling
from jmemlayer.serving.encoding.features import Feature, Tokens, as_tokens
from jmemlayer.storage.processes import Arrays
from jmemlayer.trainers.data.feature_stores import FeatureStores, encode_column, grown
from jmemlayer.trainers.data.id_spaces import IdSpace
from jmemlayer.trainers.data.past_records import PastRecords, in_order
from jmemlayer.trainers.data.records import Records
from jmemlayer.trainers.data.times import ALWAYS, NEVER, TimeColumn
from jmemlayer.trainers.errors import located

# A time for each row, or one for all of them. None stands for the time after the last record.
type When = np.ndarray | int | None

_MIN_RECENT_KEYS = 4096
_MIN_PAST_RECORDS = 4096
_DIGEST_ROWS = 4096
_DAY = 86_400 * 10**6


class CatalogueParser:
    """Checks the records of a catalogue, and converts them to what `Catalogue.update` takes."""

    def __init__(
        self, ids: IdSpace, arrival: str | None = None, retirement: str | None = None
    ) -> None:
        self.ids = ids
        self.times = TimeColumn(arrival, ALWAYS), TimeColumn(retirement, NEVER)

    @property
    def columns(self) -> list[str]:
        """Those that are not features."""
        return [self.ids.column, *(time.name for time in self.times if time.name)]

    def parse(self, records: Records, features: Sequence[Feature] = ()) -> Arrays:
        arrival, retirement = (time.read(records) for time in self.times)
        rows = {"arrival": arrival, "retirement": retirement}
        for number, feature in enumerate(features):
            with located(records.file, feature.name, records.first_row):
                rows |= encode_column(feature, number, records[feature.name])
        keys, spellings = self.ids.read(records)
        return rows | {"keys": keys, "spellings": spellings}


class Catalogue:
    """The items or the users, held in memory with a row for each ID in the order of first arrival.

    An ID may have several records with different times. Each is in force from its time until the
    next one's, and the first also stands for any time before it. Row -1 stands for an ID that is
    not listed, whose features are all unknown. Times are in microseconds since 1970.

    Args:
        features: The columns that describe an ID.
        records: What `records` returned; or only "keys", to give the rows their order.
        room: The number of rows to allocate at once. It grows past that if it must.
    """

    def __init__(
        self, features: Sequence[Feature] = (), records: Arrays | None = None, room: int = 0
    ) -> None:
        self.features = tuple(features)
        self._length = 0
        # "since" is the time of a row's last record, whose features are in `_last`.
        names = ("keys", "arrival", "retirement", "since")
        self._arrays = {name: np.zeros(room + 1, np.int64) for name in names}
        self._arrays["spellings"] = np.zeros(room + 1, "S1")
        self._last, self._past = FeatureStores(features, room), PastRecords(features)
        self._changes = np.zeros((2, 0), np.int64)
        self._forget_at = _MIN_PAST_RECORDS
        # Sorted keys over their rows. New ones gather in the second until merging is worth it.
        self._indexes = [np.zeros((2, 0), np.int64)] * 2
        if records and "arrival" in records and "spellings" not in records:
            records = {**records, "spellings": _recovered_spellings(records["keys"])}
        rows = self._add_rows(records["keys"] if records else self.keys)
        if records and "arrival" in records:
            self._take(rows, records["arrival"], records)

    def __len__(self) -> int:
        return self._length

    @property
    def keys(self) -> np.ndarray:
        return self._arrays["keys"][: len(self)]

    @property
    def arrival(self) -> np.ndarray:
        """The time of each row's first record."""
        return self._arrays["arrival"][: len(self)]

    @property
    def retirement(self) -> np.ndarray:
        """When each row leaves, by its last record."""
        return self._arrays["retirement"][: len(self)]

    @property
    def spellings(self) -> np.ndarray:
        return self._arrays["spellings"][: len(self)]

    def has_retired(self, rows: np.ndarray, now: np.ndarray | int) -> np.ndarray:
        return (rows >= 0) & (self._arrays["retirement"][rows] <= now)

    def rows_of(self, keys: np.ndarray) -> np.ndarray:
        """Each key's row, or -1."""
        rows, order = np.full(len(keys), -1), np.argsort(keys)  # In order, searches hit the cache.
        for known, known_rows in (index for index in self._indexes if index.size):
            places = np.minimum(np.searchsorted(known, keys[order]), len(known) - 1)
            rows[order] = np.where(known[places] == keys[order], known_rows[places], rows[order])
        return rows

    def keys_at(self, rows: np.ndarray) -> np.ndarray:
        return self._arrays["keys"][rows]

    def arrays(self, feature: Feature, rows: np.ndarray, at: When = None) -> Arrays:
        """A feature of the records in force `at` a time, in the form of `Feature.arrays`."""
        return self._read([self._number(feature)], rows, at)[0]

    def tokens(
        self, feature: Feature, rows: np.ndarray, at: When = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The token IDs and the weights of `arrays`."""
        arrays = self.arrays(feature, rows, at)
        return arrays["ids"], arrays["weights"]

    def tower_tokens(self, keys: np.ndarray, rows: np.ndarray, at: When = None) -> Tokens:
        """All features side by side, for `tower_columns` to split. With none, it gives the ID."""
        if not self.features:
            return as_tokens({"ids": keys[..., None], "weights": np.ones((*keys.shape, 1), "f4")})
        parts: dict[str, list[np.ndarray]] = {}
        for arrays in self._read(range(len(self.features)), rows, at):
            for name, array in arrays.items():
                parts.setdefault(name, []).append(array)
        return as_tokens({k: np.concatenate(x, -1) if x[1:] else x[0] for k, x in parts.items()})

    def record_times(self, rows: np.ndarray, at: When = None) -> np.ndarray:
        """The time of each row's record in force `at` a time, which tells its records apart."""
        times = self._arrays["since"][rows].ravel()
        earlier, places = self._past_places(rows, at)
        times[earlier] = self._past.times[places]
        return times.reshape(np.shape(rows))

    def changes(self, after: int = ALWAYS, until: int = NEVER) -> tuple[np.ndarray, np.ndarray]:
        """The times in this span at which one record replaces another, in order, and their rows."""
        start, stop = np.searchsorted(self._changes[0], [after, until], side="right")
        return self._changes[0, start:stop], self._changes[1, start:stop]

    def count_tokens(self, feature: Feature, until: int = NEVER) -> int:
        """The number of a feature's distinct tokens, in the records up to the time `until`."""
        number, past = self._number(feature), self._past
        tokens = (
            self._last[number].tokens(np.flatnonzero(self._arrays["since"][: len(self)] <= until)),
            past.stores[number].tokens(past.slots[past.times <= until]),
        )
        return pc.count_distinct(pa.chunked_array(tokens)).as_py()

    def update(self, records: Arrays) -> np.ndarray:
        """Takes parsed records, and returns the rows that are new or changed.

        A record replaces one with the same ID and time. One with no time replaces its ID's last.
        """
        if not records:
            return np.zeros(0, np.int64)
        known, rows = len(self), self._add_rows(records["keys"])
        if "arrival" not in records:  # Bare keys get a row each, and nothing else is stored.
            return np.arange(known, len(self))
        return self._take(rows, self._times_of(rows, records["arrival"]), records)

    def forget(self, now: int) -> None:
        """Frees, now and then, the records that were replaced over a day before `now`.

        A row's first record is kept, and is read in their place if an event comes later than that.
        """
        if self._changes.shape[1] >= self._forget_at:
            self._past.forget(now - _DAY)
            self._changes = np.stack(self.changes(after=now - _DAY))
            self._forget_at = max(_MIN_PAST_RECORDS, 2 * self._changes.shape[1])

    def redefine(self, feature: Feature, values: Mapping[Any, str]) -> None:
        """Gives a feature another definition. `values` has its text, by `record_name`.

        A list whose length alone has changed needs no values, since all its members are held.
        """
        number = self._number(feature)
        old, self.features = (
            self.features[number],
            (*self.features[:number], feature, *self.features[number + 1 :]),
        )
        if old.is_list and dataclasses.replace(old, length=feature.length) == feature:
            return
        self._last.clear(number, feature)
        self._past.stores.clear(number, feature)
        names = [str(name).partition("@") for name in values]
        keys = np.array([int(key) for key, _, _ in names], np.int64)
        times = np.array([int(time or ALWAYS) for _, _, time in names], np.int64)
        column = encode_column(feature, number, pa.array(values.values(), pa.string()))
        self.update({"keys": keys, "arrival": times, **column})

    def records(self) -> Arrays:
        """All its records, from which it can be built again."""
        rows, past = slice(len(self)), self._past
        last = self._lifetimes(rows, self._arrays["since"][rows]) | self._last.records(rows)
        if not len(past):
            return last
        return joined(
            [last, self._lifetimes(past.rows, past.times) | past.stores.records(past.slots)]
        )

    def describe(self) -> str:
        """A digest of the content, which an unfinished run stores to recognise it."""
        digest = xxhash.xxh3_64(repr(self.features).encode())
        for array in (self.keys, self.arrival, self.retirement):
            digest.update(array.tobytes())
        stored = [(self._last, np.append(np.arange(len(self)), -1))]
        if len(past := self._past):
            digest.update(
                np.concatenate([self._arrays["since"][: len(self)], past.rows, past.times])
            )
            stored.append((past.stores, past.slots))
        for (stores, slots), (number, feature) in itertools.product(
            stored, enumerate(self.features)
        ):
            for name in feature.unknown(0):
                for part in np.split(slots, range(_DIGEST_ROWS, len(slots), _DIGEST_ROWS)):
                    digest.update(stores[number].read(part, feature.width)[name].tobytes())
        return f"{len(self):,} rows, digest {digest.hexdigest()}"

    def _number(self, feature: Feature) -> int:
        return [each.name for each in self.features].index(feature.name)

    def _read(self, numbers: Sequence[int], rows: np.ndarray, at: When) -> list[Arrays]:
        earlier, places = self._past_places(rows, at)
        columns: list[Arrays] = []
        for number in numbers:
            width = self.features[number].width
            arrays = self._last[number].read(np.ravel(rows), width)
            if len(earlier):
                past = self._past.stores[number].read(self._past.slots[places], width)
                for name, array in arrays.items():
                    array[earlier] = past[name]
            columns.append({k: x.reshape(*np.shape(rows), x.shape[1]) for k, x in arrays.items()})
        return columns

    def _past_places(self, rows: np.ndarray, at: When) -> tuple[np.ndarray, np.ndarray]:
        """Which of the flattened `rows` have a past record in force, and its place."""
        if at is None or not len(self._past):
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        rows, times = np.ravel(rows), np.broadcast_to(at, np.shape(rows)).ravel()
        earlier = np.flatnonzero(times < self._arrays["since"][rows])
        places = self._past.find(rows[earlier], times[earlier])
        return earlier[places >= 0], places[places >= 0]

    def _lifetimes(self, rows: np.ndarray | slice, times: np.ndarray) -> dict[str, np.ndarray]:
        names = ("keys", "retirement", "spellings")
        return {name: self._arrays[name][rows] for name in names} | {"arrival": times}

    def _add_rows(self, keys: np.ndarray) -> np.ndarray:
        """Returns each key's row, after giving one to each key that has none."""
        rows = self.rows_of(keys)
        new, firsts, inverse = np.unique(keys[rows < 0], return_index=True, return_inverse=True)
        added = len(self) + np.argsort(np.argsort(firsts))
        rows[rows < 0] = added[inverse]
        self._length += len(new)
        self._add_to_index(np.stack([new, added]))
        self._arrays = {name: grown(array, len(self)) for name, array in self._arrays.items()}
        self._last.reserve(len(self))
        for name, value in (("keys", new), ("arrival", NEVER), ("since", ALWAYS)):
            self._arrays[name][added] = value
        return rows

    def _take(self, rows: np.ndarray, times: np.ndarray, records: Arrays) -> np.ndarray:
        picked = last_of_each(in_order(rows, times) if (times > ALWAYS).any() else rows)
        rows, times = rows[picked], times[picked]
        arrival, since = self._arrays["arrival"][rows], self._arrays["since"][rows]
        is_last = (np.diff(rows, append=-1) != 0) & (times >= since)

        # The arrival of a row that has no record yet is NEVER.
        if len(old := rows[is_last & (times > since) & (arrival < NEVER)]):
            replaced = self._last.records(old)
            self._past.add(old, self._arrays["since"][old], replaced, np.arange(len(old)))
        changed = np.zeros(len(rows), bool)
        changed[~is_last] = self._past.add(
            rows[~is_last], times[~is_last], records, picked[~is_last]
        )
        changed[is_last] = self._write_last(rows[is_last], times[is_last], records, picked[is_last])
        changed |= arrival == NEVER
        np.minimum.at(self._arrays["arrival"], rows, times)

        # A record that comes before a row's first one turns that one into a change.
        moments = np.stack([np.append(times, arrival), np.append(rows, rows)])[
            :, np.tile(changed, 2)
        ]
        is_change = (moments[0] > self._arrays["arrival"][moments[1]]) & (moments[0] < NEVER)
        is_change[changed.sum() :] &= (times < arrival)[changed]
        if is_change.any():
            self._changes = _merged(self._changes, np.unique(moments[:, is_change], axis=1))
        return np.unique(rows[changed])

    def _times_of(self, rows: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Gives a record that has no time the latest of those that came before it for its row."""
        latest, untimed = np.maximum(times, self._arrays["since"][rows]), times == ALWAYS
        if untimed.any() and not untimed.all():
            order = np.argsort(rows, kind="stable")
            latest[order] = np.maximum.accumulate(in_order(rows, latest)[order]).imag
        return np.where(untimed, latest, times)

    def _write_last(
        self, rows: np.ndarray, times: np.ndarray, records: Arrays, picked: np.ndarray
    ) -> np.ndarray:
        changed = self._last.write(rows, records, picked)
        given = {k: records[k][picked] for k in ("retirement", "spellings") if k in records}
        for name, values in (given | {"since": times}).items():
            if values.itemsize > self._arrays[name].itemsize:  # A longer spelling.
                self._arrays[name] = self._arrays[name].astype(values.dtype)
            changed |= self._arrays[name][rows] != values
            self._arrays[name][rows] = values
        return changed

    def _add_to_index(self, new: np.ndarray) -> None:
        main, recent = self._indexes
        recent = _merged(recent, new)
        if recent.shape[1] > max(_MIN_RECENT_KEYS, main.shape[1] // 64):
            main, recent = _merged(main, recent), recent[:, :0].copy()
        self._indexes = [main, recent]


def tower_columns(features: Sequence[Feature], tokens: Tokens) -> dict[str, Tokens]:
    """Splits what `Catalogue.tower_tokens` gave into its columns, by name."""
    columns, start, first = {}, 0, 0
    for feature in features:
        own = slice(start, start := start + feature.width)
        column: Tokens = {"ids": tokens["ids"][:, own], "weights": tokens["weights"][:, own]}
        if feature.kind == "vector":
            column["values"] = tokens["values"][:, first : (first := first + feature.length)]
        columns[feature.name] = column
    return columns


def record_name(key: int, time: int) -> str:
    """Returns a text key that is unique to the record with this ID and time."""
    return str(key) if time == ALWAYS else f"{key}@{time}"


def last_of_each(keys: np.ndarray) -> np.ndarray:
    """The position of each distinct key's last occurrence, in order of key."""
    return len(keys) - 1 - np.unique(keys[::-1], return_index=True)[1]


def joined(parts: Sequence[Arrays]) -> Arrays:
    """Parsed records, one part after another."""
    return {name: np.concatenate([part[name] for part in parts]) for name in (parts or [{}])[0]}


def _recovered_spellings(keys: np.ndarray) -> np.ndarray:
    """A followed run's checkpoint has none before version 3."""
    spellings = spelling.recovered(keys)
    if lost := int((spellings == spelling.UNSPELLED).sum()):
        logging.getLogger("jmemlayer").warning(
            "An earlier release saved this run without the text of %s item IDs. Each can be"
            " recommended once an event or a record of --items names it again.",
            f"{lost:,}",
        )
    return spellings


def _merged(index: np.ndarray, new: np.ndarray) -> np.ndarray:
    return np.insert(index, np.searchsorted(index[0], new[0]), new, axis=1)
