"""Waits, up to a timeout, for the records of followed sources, and parses those that came."""

import contextlib
import dataclasses
import itertools
import json
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jmemlayer.serving.encoding.features import Feature
from jmemlayer.storage.processes import Arrays
from jmemlayer.trainers.config import Data
from jmemlayer.trainers.errors import InputError, located
from jmemlayer.trainers.live.catalogue import parse_items
from jmemlayer.trainers.live.fit import Sample
from jmemlayer.trainers.live.loaders import Loader, iterate
from jmemlayer.trainers.live.rejects import Rejects
from jmemlayer.trainers.live.tail import Tail
from jmemlayer.trainers.model.batches import EVENTS_PER_DISPATCH
from jmemlayer.trainers.reading.catalogue import Lifetimes
from jmemlayer.trainers.reading.events import EventParser, Events, required_columns
from jmemlayer.trainers.reading.features import SAMPLE_ROWS
from jmemlayer.trainers.reading.files import Batch
from jmemlayer.trainers.reading.id_spaces import IdSpace
from jmemlayer.trainers.reading.python_sources import as_batches, select
from jmemlayer.trainers.running.run_folder import RunFolder
from jmemlayer.trainers.running.state import prefixed, under

_SAMPLE_SECONDS = 1.0  # How long a Python source gets for its first records.
_HOPELESS_RECORDS = 20  # If a source begins with this many bad ones, the flags are wrong.


class Inlet:
    """One source: its loader, and the position of what has been taken from it."""

    def __init__(
        self, name: Path, loader: Loader, is_files: bool, position: Any, rejects: Rejects
    ) -> None:
        self.name, self.loader, self.is_files = name, loader, is_files
        self.position, self._rejects = position, rejects
        self._separator = ","

    def take(self) -> list[Batch]:
        batches = []
        for origin, group in itertools.groupby(self.loader.take(), lambda chunk: chunk.origin):
            chunks = list(group)
            elements = [element for chunk in chunks for element in chunk.elements]
            columns = elements if self.is_files else as_batches(origin, elements)
            batches += [Batch(origin, None, each) for each in columns]
            self._rejects.add(reject for chunk in chunks for reject in chunk.rejects)
            self.position, self._separator = chunks[-1].position, chunks[-1].separator
        return batches

    def sample(
        self, changed: threading.Condition, rows: float, required: bool, stop: threading.Event
    ) -> Sample:
        """About the first `rows` that it has now; if `required`, at least its columns' names."""
        batches: list[Batch] = []
        deadline, taken = time.monotonic() + _SAMPLE_SECONDS, 0
        while taken < rows:
            with changed:
                changed.wait_for(lambda: self.loader.ready, _SAMPLE_SECONDS / 20)
            batches += (new := self.take())
            taken += sum(len(batch.columns) for batch in new)
            late = not self.is_files and time.monotonic() > deadline
            if self.loader.ended or ((late or self.loader.caught_up) and (batches or not required)):
                break
            if stop.is_set() and not batches and required:
                raise InputError(f"{self.name}: stopped before its first record")
        return Sample(self.name, batches, self._separator)


class Intake:
    """The first process has it. Its `state` holds the events that were read and not yet given."""

    def __init__(
        self, data: Data, run: RunFolder, state: Arrays, stack: contextlib.ExitStack
    ) -> None:
        self._data, self._changed = data, threading.Condition()
        saved = json.loads(str(state["positions"])) if state else {}
        self.rejects = Rejects(run.rejected, *saved.get("rejects", ()))
        self._user_ids = IdSpace(data.user, *saved.get("user_ids", ()))
        self._item_ids = IdSpace(data.item, *saved.get("item_ids", ()))
        self._saved_events = under("pending", state)

        def inlet(role: str, given: Any, required: list[str], wanted: Any) -> Inlet:
            is_files, position = isinstance(given, Path), saved.get(role)
            name = given if is_files else Path(f"<{role}>")
            chunks: Iterable[Any]
            if is_files:
                (scratch := run.scratch / role).mkdir()
                chunks = Tail(given, required, wanted, scratch, position, rereads=role == "items")
            else:
                chunks = iterate(given, name, position)
            loader = Loader(iter(chunks), self._changed)
            stack.callback(loader.close, wait=is_files)
            return Inlet(name, loader, is_files, position, self.rejects)

        served = [*data.context, *data.always_on]
        self._events = inlet(
            "events", data.events, list(dict.fromkeys(required_columns(data))), served
        )
        self._items = None
        if data.items is not None:
            required = [data.item, *Lifetimes(data.item_time, data.retire_time).columns]
            self._items = inlet("items", data.items, required, None)

    def sample(self, stop: threading.Event) -> tuple[Sample, Sample]:
        """The first events and items. The tower cannot be built before the items' columns show."""
        items = Sample(Path(), [])
        if self._items:
            rows = np.inf if self._items.is_files else SAMPLE_ROWS
            items = self._items.sample(self._changed, rows, True, stop)
        return self._events.sample(self._changed, SAMPLE_ROWS, False, stop), items

    def start(
        self,
        event_features: Sequence[Feature],
        item_features: Sequence[Feature],
        samples: tuple[Sample, Sample] | None,
    ) -> Arrays:
        """Begins to parse. Returns the items of the `samples`, and keeps their events."""
        self._event_features, self._item_features = event_features, item_features
        names = [feature.name for feature in event_features]
        if samples is None:
            self.pending = Events.from_arrays(self._saved_events, names)
            return {}
        self.pending = Events.empty(len(self._data.labels), names)
        _check_hope(samples[0], self._parse_events)
        _check_hope(samples[1], self._parse_items)
        self._add_events(samples[0].batches)
        return _joined(self._sifted(samples[1].batches, self._parse_items))

    @property
    def events_ended(self) -> bool:
        return self._events.loader.ended and not len(self.pending)

    def take(self, batch_size: int, timeout: float) -> tuple[Events, Arrays]:
        """Whole batches of events; or at the timeout, what there is. Also the items that came."""
        deadline, loader = time.monotonic() + timeout, self._events.loader
        most = max(EVENTS_PER_DISPATCH // batch_size, 1) * batch_size
        while True:
            if len(self.pending) < most:
                self._add_events(self._events.take())
            left = deadline - time.monotonic()
            if len(self.pending) >= batch_size or left <= 0:
                break
            with self._changed:
                self._changed.wait_for(lambda: loader.ready, left)
        count = min(len(self.pending), most)
        count -= count % batch_size if count >= batch_size else 0
        events, self.pending = self.pending[:count], self.pending[count:]
        batches = self._items.take() if self._items else []
        return events, _joined(self._sifted(batches, self._parse_items))

    def get_state(self) -> Arrays:
        positions = {
            "events": self._events.position,
            "items": self._items and self._items.position,
            "rejects": [self.rejects.count, self.rejects.size],
            "user_ids": self._user_ids.signs,
            "item_ids": self._item_ids.signs,
        }
        pending = prefixed("pending", self.pending.to_arrays())
        return pending | {"positions": np.array(json.dumps(positions))}

    def _add_events(self, batches: Sequence[Batch]) -> None:
        if parts := list(self._sifted(batches, self._parse_events)):
            self.pending = Events.joined([self.pending, *parts])

    def _sifted(self, batches: Sequence[Batch], parse: Any) -> Iterator[Any]:
        for batch in batches:
            if len(batch.columns):
                yield from self.rejects.sift(batch, parse)

    def _parse_events(self, batch: Batch) -> Events:
        names = [feature.name for feature in self._event_features]
        with _on_success(self._user_ids) as users, _on_success(self._item_ids) as items:
            parser = EventParser(self._data, names, users, items)
            events = parser.parse(select(batch, parser.columns))
            for feature in self._event_features:
                with located(batch.file, feature.name):
                    feature.tokenize(events.features[feature.name])
        return events

    def _parse_items(self, batch: Batch) -> Arrays:
        times, features = (
            Lifetimes(self._data.item_time, self._data.retire_time),
            self._item_features,
        )
        names = dict.fromkeys([self._data.item, *times.columns, *(f.name for f in features)])
        with _on_success(self._item_ids) as ids:
            return parse_items(select(batch, list(names)), ids, features, times)


@contextlib.contextmanager
def _on_success(ids: IdSpace) -> Iterator[IdSpace]:
    """A record that is set aside must leave no trace in what later ones are checked against."""
    trial = IdSpace(ids.column, *ids.signs)
    yield trial
    ids.signs = trial.signs


def _check_hope(sample: Sample, parse: Any) -> None:
    rows = (
        dataclasses.replace(batch, columns=batch.columns[row : row + 1])
        for batch in sample.batches
        for row in range(len(batch.columns))
    )
    errors = []
    for row in itertools.islice(rows, _HOPELESS_RECORDS):
        try:
            parse(row)
            return
        except InputError as error:
            errors.append(error)
    if len(errors) == _HOPELESS_RECORDS:
        raise errors[0]


def _joined(parts: Iterable[Arrays]) -> Arrays:
    listed = list(parts)
    return {k: np.concatenate([part[k] for part in listed]) for k in (listed[0] if listed else ())}
