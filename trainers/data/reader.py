"""Opens everything that a run trains on, and fits the schema to it.

Finite, followed and replayed logs all come through here. They differ only in how much of the log
is known when the schema is fitted.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from jmemlayer.serving.encoding.features import Encoding, Feature
from jmemlayer.storage.processes import Arrays
from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.data import sizing, validation
from jmemlayer.trainers.data.catalogue import Catalogue, CatalogueParser, joined
from jmemlayer.trainers.data.crossing import with_history
from jmemlayer.trainers.data.event_log import EventLog
from jmemlayer.trainers.data.events import EventParser, Events
from jmemlayer.trainers.data.features import (
    SAMPLE_ROWS,
    fit_feature,
    inherit,
    refuse_wide_vectors,
    sample_stride,
)
from jmemlayer.trainers.data.id_spaces import IdSpace, ItemIds, VisitorIds, unchanged_on_error
from jmemlayer.trainers.data.listing import Listing
from jmemlayer.trainers.data.numbers import as_requested
from jmemlayer.trainers.data.records import Records, Wanted, among
from jmemlayer.trainers.data.revising import OpenColumns
from jmemlayer.trainers.data.schema import Capacities, Schema
from jmemlayer.trainers.data.sources import FollowedSource, Following, Layout, Source
from jmemlayer.trainers.data.times import NEVER
from jmemlayer.trainers.data.watchdog import Watchdog
from jmemlayer.trainers.errors import InputError, located

_RATE_EVENTS = 4096
_RATE_OF_ANY_ITEM = 0.002  # With positives only: the chance that an event is with a given item.


@dataclasses.dataclass(frozen=True)
class Dataset:
    """What a run knows of its data before the first step."""

    schema: Schema
    items: Catalogue  # It is empty if there is no `--items`.
    users: Catalogue
    notes: tuple[str, ...] = ()  # What the user should know about their files.


class Reader:
    """The sources of a run, and their parsers.

    Args:
        data, settings: The run's.
        scratch: An existing folder for the sorted events.
        stack: Closes the sources and the sorted events.
        following: Given if the events and the items are followed.
        positions: What `positions` returned, to go on from there.
    """

    log: EventLog  # The events that `fit` read: all of a finite log, or a followed one's first.
    counts: sizing.Counts

    def __init__(
        self,
        data: Data,
        settings: Settings,
        scratch: Path,
        stack: contextlib.ExitStack,
        following: Following | None = None,
        positions: Mapping[str, Any] | None = None,
    ) -> None:
        self._data, self._settings, self._scratch, self._stack = data, settings, scratch, stack
        positions = positions or {}
        self._user_ids = IdSpace(data.user, *positions.get("user_ids", ()))
        self._item_ids = ItemIds(data.item, *positions.get("item_ids", ()))
        self._event_parser = EventParser(data, VisitorIds(self._user_ids), self._item_ids)
        self._item_parser = CatalogueParser(self._item_ids, data.item_time, data.retire_time)
        self._watchdog = Watchdog(data)
        self._opening: list[Records] = []
        self._open_events, self._open_items = map(OpenColumns, positions.get("open", (None, None)))

        def open_source(role: str, required: Sequence[str], wanted: Wanted) -> Any:
            given = getattr(data, role)
            field = "header" if role == "events" else f"{role}_header"
            layout = Layout(getattr(data, field), f"--{field.replace('_', '-')}", data.time_format)
            if given is None or following is None or role == "users":
                return None if given is None else Source(given, role, required, wanted, layout)
            position = positions.get(role)
            source = FollowedSource(given, role, required, wanted, following, position, layout)
            source.dates.day_first |= positions.get("day_first", {}).get(role, {})
            return stack.enter_context(source)

        def open_catalogue(role: str, required: Sequence[str]) -> Any:
            needed = among(required)
            return open_source(
                role, required, lambda n: needed(n) or settings.kind_of(n) != "ignore"
            )

        self.events = open_source("events", data.required, among([*data.required, *data.served]))
        self.items = open_catalogue("items", self._item_parser.columns)
        self._users = open_catalogue("users", [data.user])
        if "expected" in positions:
            self.events.expect(positions["expected"])

    def fit(
        self,
        on_rows: Callable[[int], None] = lambda _: None,
        warm_up: bool = False,
        earlier: Schema | None = None,
    ) -> Dataset:
        """Reads and checks what the sources hold now, and fits the schema to it.

        With `warm_up`, kinds and bins depend only on the first half of the events, and on the
        items that have arrived by then. The columns of an `earlier` schema keep theirs.
        """
        data, settings = self._data, self._settings
        # A run that was begun before requests had a time also had no records that change.
        last_only = not data.follow and _takes_time(data, None) and not _takes_time(data, earlier)
        items = self.items and Listing(self.items, self._item_parser, self._open_items, last_only)
        users = self._users and Listing(self._users, CatalogueParser(self._user_ids))
        opening = self.events.opening(SAMPLE_ROWS)
        sources = [source for source in (self.events, self.items, self._users) if source]
        homes = validation.find_homes(data, settings, sources)
        of_events, of_items, of_users = (
            tuple(name for name in data.served if homes[name] is source)
            for source in (self.events, self.items, self._users)
        )

        def parse(records: Records) -> Events:
            if not records.first_row:
                refuse_wide_vectors(records, of_events)
            with unchanged_on_error(self._user_ids, self._item_ids):
                events = self._event_parser.parse(records, of_events)
            if data.follow:
                self._opening.append(records)
            else:
                self._watchdog.note(events)
            on_rows(len(events))
            return events

        parts = self.events.sift(opening, parse)
        log = EventLog(parts, len(data.outputs), of_events, self._scratch)
        self.log = self._stack.enter_context(contextlib.closing(log))
        if not (len(log) or data.follow):
            raise InputError(f"{self.events.path}: has a header and no rows")
        half = len(log) // 2
        known, until = (log.first(half), log.time_at(half)) if warm_up else (log, NEVER)

        old_items, old_users = (
            (earlier.item_features, earlier.user_features) if earlier else ((), ())
        )
        item_rows = items.fit(of_items, settings, old_items, until) if items else Catalogue()
        user_rows = users.fit(of_users, settings, old_users) if users else Catalogue()
        validation.check_times(data, log, self._item_parser, item_rows)
        features = {f.name: f for f in item_rows.features if f.name in of_items}
        features |= {f.name: f for f in user_rows.features if f.name in of_users}
        notes = validation.check_horizon(data, log) + self._watchdog.notes(self.events.path)
        for name in of_events:
            sample, cells = known.sample(name, sample_stride(len(known))), log.distinct_cells(name)
            fitted, remarks = fit_feature(name, sample, cells, self.events, settings.kind_of(name))
            features[name] = inherit(fitted, earlier.encoding.features if earlier else ())
            notes += remarks
            if data.follow and features[name] is fitted:
                self._open_events.watch(name, sample)
        # The starting rates come from the first half only, which the metrics leave out.
        labels = log.read(0, min(half, _RATE_EVENTS)).labels
        rates = tuple(((labels.sum(axis=0) + 0.5) / (len(labels) + 1)).tolist())
        rates = rates if data.labels else (_RATE_OF_ANY_ITEM,)
        encoding, unsized = _encoding(data, features, of_items), Capacities(0, 0, 0, 0)
        if _takes_time(data, earlier):
            end = None if data.follow else log.horizon
            encoding = dataclasses.replace(encoding, time=data.time, default_time=end)
        schema = Schema(
            encoding, item_rows.features, of_items, unsized, rates, user_rows.features, of_users
        )

        counts = self.counts = sizing.count(data, schema, log, item_rows, user_rows)
        for listing, column, ids in (
            (items, data.item, counts.items),
            (users, data.user, counts.users),
        ):
            if listing and not data.follow:
                notes += validation.check_overlap(listing.source, column, ids.seen, ids.unlisted)
            notes += listing.notes if listing else []
        if not earlier:  # A trained model may well go on from a short file of positives.
            self._watchdog.check_labels(self.events.path)
        for feature in () if data.follow else schema.event_features:
            if feature.kind in ("category", "number", "integer"):
                log.convert(feature.name, functools.partial(_quick_cells, feature))
        sizes = sizing.capacities(counts, settings, bool(user_rows.features), data.follow)
        id_bytes = max(self._id_bytes(), earlier.id_bytes if earlier else 0)
        schema = dataclasses.replace(
            schema, capacities=sizes, id_bytes=id_bytes, positives_only=not data.labels
        )
        schema = with_history(schema, settings, earlier)
        return Dataset(schema, item_rows, user_rows, tuple(notes))

    def read_users(self, served: Sequence[str], earlier: Sequence[Feature]) -> Catalogue:
        """For a followed run that resumes, whose checkpoint has the rest of what `fit` gave."""
        if self._users is None:
            return Catalogue()
        return Listing(self._users, CatalogueParser(self._user_ids)).fit(
            served, self._settings, earlier
        )

    def take_events(self, features: Sequence[Feature]) -> Iterator[Events]:
        """The followed events that have come since the last call, those that `fit` read first."""

        def parse(records: Records) -> Events:
            with unchanged_on_error(self._user_ids, self._item_ids):
                events = self._event_parser.parse(records, [feature.name for feature in features])
                ready = {f.name: as_requested(f, events.features[f.name]) for f in features}
                for feature in features:
                    with located(records.file, feature.name):
                        feature.tokenize(ready[feature.name])
            self._open_events.note(events.features)
            self._watchdog.note(events)
            for warning in self._watchdog.take_warnings():
                self.events.warn(warning)
            return dataclasses.replace(events, features=ready)

        taken, self._opening = self._opening or self.events.take(), []
        self.events.report_missing(taken, [self._data.user, *(f.name for f in features)])
        return self.events.sift(taken, parse)

    def take_items(self, features: Sequence[Feature]) -> Arrays:
        """The followed items that have come since the last call, for `Catalogue.update`."""

        def parse(records: Records) -> Arrays:
            validation.refuse_totals(records, self._data.item)
            with unchanged_on_error(self._item_ids):
                parsed = self._item_parser.parse(records, features)
                validation.check_lifetimes(records.file, self._item_parser, parsed)
            self._open_items.note(records, parsed["keys"], parsed["arrival"])
            return parsed

        taken = self.items.take() if self.items else []
        if not taken:
            return {}
        self.items.report_missing(taken, [feature.name for feature in features])
        return joined(list(self.items.sift(taken, parse)))

    def revisions(self, schema: Schema) -> Any:
        """As JSON, what new values have changed: features, and the room for an item's ID."""
        of_events = self._open_events.revise(schema.event_features, self.events, self._settings)
        of_items = self._open_items.revise(schema.item_features, self.items, self._settings)
        return {
            "events": [dataclasses.asdict(feature) for feature, _ in of_events],
            "items": [(dataclasses.asdict(f), list(values.items())) for f, values in of_items],
            "id_bytes": self._id_bytes() * (self._item_ids.longest > schema.id_bytes),
        }

    def positions(self) -> dict[str, Any]:
        """Where the followed sources stand after all that was taken, as JSON for a checkpoint."""
        return {
            "events": self.events.save(),
            "items": self.items and self.items.save(),
            "open": [self._open_events.to_json(), self._open_items.to_json()],
            "day_first": {
                "events": self.events.dates.day_first,
                "items": self.items.dates.day_first if self.items else {},
            },
            "expected": self.events.expected,
            "user_ids": self._user_ids.signs,
            "item_ids": self._item_ids.signs,
        }

    def _id_bytes(self) -> int:
        return sizing.id_bytes(self._item_ids.longest, self._data.follow)


def _quick_cells(feature: Feature, text: pa.Array) -> pa.Array:
    """Cells that have the same tokens as `text`, and that a training step reads in less time."""
    if feature.kind != "category":
        return as_requested(feature, text)
    tokens, weights = feature.tokenize(text)
    return pa.array(tokens[:, 0] ^ feature.salt, mask=weights[:, 0] == 0)  # An integer is its key.


def _takes_time(data: Data, earlier: Schema | None) -> bool:
    """Whether a request may say when it is made, from which a model knows an item's age."""
    if among([data.user, data.item, *data.served])(data.time):
        return False
    if earlier:  # A model that goes on training must keep the inputs that it was built with.
        return earlier.encoding.time is not None
    return bool(data.item_time or not data.labels)


def _encoding(data: Data, features: Mapping[str, Feature], of_items: Sequence[str]) -> Encoding:
    # A column of the items file differs between candidates, whichever flag named it.
    context = [name for name in data.context if name not in of_items]
    return Encoding(
        data.user,
        data.item,
        context=tuple(features[name] for name in context),
        always_on=tuple(features[name] for name in data.served if name not in context),
        labels=data.outputs,
    )
