"""The clock of a followed run: a step is made of whatever has arrived by a timeout."""

import contextlib
import dataclasses
import json
import logging
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np

from jmemlayer.serving.encoding.features import Feature
from jmemlayer.storage import processes
from jmemlayer.storage.processes import Arrays
from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.data.catalogue import Catalogue
from jmemlayer.trainers.data.events import Events
from jmemlayer.trainers.data.reader import Dataset, Reader
from jmemlayer.trainers.data.rejects import Rejects
from jmemlayer.trainers.data.schema import Schema
from jmemlayer.trainers.data.sources import Following
from jmemlayer.trainers.online.clocks import EVENTS_PER_CALL, Arrivals, Backlog
from jmemlayer.trainers.online.run_folder import RunFolder
from jmemlayer.trainers.online.state import prefixed, under

_LOG = logging.getLogger("jmemlayer")


class WallClock:
    """The time is the real one, since predictors serve the present whatever the backlog.

    Timeouts differ between processes, so the first one reads, and tells the others what came.

    Args:
        data, settings: The run's.
        scratch, run: A folder of its own, and the run's.
        schema, state: A checkpoint's. One of another run gives only its schema.
        stack: Closes the sources.
        stop: Ends the wait for a catalogue's first record.
    """

    live, steps_per_call = True, 1

    def __init__(
        self,
        data: Data,
        settings: Settings,
        scratch: Path,
        run: RunFolder,
        schema: Schema | None,
        state: Arrays,
        stack: contextlib.ExitStack,
        stop: threading.Event,
    ) -> None:
        self._settings, self.rejected, self.ended = settings, 0, False
        self.timeout = round(settings.timeout * 1e6)
        self._revisions: dict[str, Any] = {}

        def begin() -> Arrays:
            positions = json.loads(str(state["intake/positions"])) if state else {}
            self._rejects = Rejects(run.rejected, *positions.get("rejects", ()))
            following = Following(scratch, run.journal, self._rejects, threading.Condition(), stop)
            self._reader = Reader(data, settings, scratch, stack, following, positions)
            self.dataset = (
                self._resume(schema, state)
                if schema and state
                else self._reader.fit(earlier=schema)
            )
            self._pending = Events.empty(len(data.outputs), self._names)
            if state:
                self._pending = Events.from_arrays(under("intake/pending", state), self._names)
            self._receive_events()  # No checkpoint may lack those that were read to fit the schema.
            return {"now": np.array(_now())} | _to_arrays(self.dataset)

        began = processes.from_first(begin)
        self.now = int(began["now"])
        if not processes.is_first():
            self.dataset = _from_arrays(began)

    def take(self, backlog: Backlog) -> Arrivals:
        """Gives no events if they have changed the schema, so that the run can adopt it first."""

        def receive() -> Arrays:
            self._wait_for_events(0 if backlog == Backlog.URGENT else self._settings.timeout)
            items = self._reader.take_items(self.dataset.schema.item_features)
            revisions = self._reader.revisions(self.dataset.schema)
            events = self._pending[:0] if any(revisions.values()) else self._take_events()
            ended = self._reader.events.loader.ended and not len(self._pending)
            status = {
                "status": np.array(json.dumps([_now(), self._rejects.count, ended, revisions]))
            }
            return prefixed("events", events.to_arrays()) | prefixed("items", items) | status

        arrived = processes.from_first(receive)
        self.now, self.rejected, self.ended, self._revisions = json.loads(str(arrived["status"]))
        events = Events.from_arrays(under("events", arrived), self._names)
        if len(events):
            self.dataset.items.forget(min(int(events.time.min()), self.now))
        return Arrivals(events, under("items", arrived))

    def revise(self) -> Schema | None:
        """Applies what the last arrivals showed of the columns' kinds. Returns any new schema."""
        if not any(self._revisions.values()):
            return None
        of_events = list(map(Feature.from_json, self._revisions["events"]))
        of_items = [Feature.from_json(feature) for feature, _ in self._revisions["items"]]
        for feature, (_, values) in zip(of_items, self._revisions["items"], strict=True):
            self.dataset.items.redefine(feature, dict(values))
        for feature in (*of_events, *of_items):
            _LOG.info(
                "From its values so far, column %r is read as: %s.", feature.name, feature.kind
            )
        schema = self.dataset.schema.with_features(of_events, of_items)
        if id_bytes := self._revisions["id_bytes"]:
            _LOG.info("Items' IDs now have room for %d bytes.", id_bytes)
            schema = dataclasses.replace(schema, id_bytes=id_bytes)
        self._revisions = {}
        self.dataset = dataclasses.replace(self.dataset, schema=schema)
        return schema

    def get_state(self) -> Arrays:
        """The position after all that was taken. Only the first process has it."""
        if not processes.is_first():
            return {}
        rejects = {"rejects": [self._rejects.count, self._rejects.size]}
        return (
            {"intake/positions": np.array(json.dumps(self._reader.positions() | rejects))}
            | prefixed("intake/pending", self._pending.to_arrays())
            | prefixed("items", self.dataset.items.records())
            | {"user_served": np.array(json.dumps(self.dataset.schema.user_served))}
        )

    @property
    def _names(self) -> list[str]:
        return [feature.name for feature in self.dataset.schema.event_features]

    def _resume(self, schema: Schema, state: Arrays) -> Dataset:
        served = tuple(json.loads(str(state["user_served"])))
        users = self._reader.read_users(served, schema.user_features)
        schema = dataclasses.replace(schema, user_features=users.features, user_served=served)
        return Dataset(schema, Catalogue(schema.item_features, under("items", state)), users)

    def _receive_events(self) -> None:
        if parts := list(self._reader.take_events(self.dataset.schema.event_features)):
            self._pending = Events.joined([self._pending, *parts])

    def _wait_for_events(self, timeout: float) -> None:
        """Until there is a whole batch."""
        deadline, size = time.monotonic() + timeout, self._settings.batch_size
        while True:
            if len(self._pending) < max(EVENTS_PER_CALL, size):
                self._receive_events()
            left = deadline - time.monotonic()
            if len(self._pending) >= size or left <= 0:
                break
            self._reader.events.wait(left)

    def _take_events(self) -> Events:
        """Whole batches; or if there is none, what there is."""
        size = self._settings.batch_size
        count = min(len(self._pending), max(EVENTS_PER_CALL, size))
        count -= count % size if count >= size else 0
        events, self._pending = self._pending[:count], self._pending[count:]
        return events


def _to_arrays(dataset: Dataset) -> dict[str, np.ndarray]:
    return (
        {"schema": np.array(json.dumps(dataset.schema.to_json()))}
        | prefixed("items", dataset.items.records())
        | prefixed("users", dataset.users.records())
    )


def _from_arrays(arrays: Arrays) -> Dataset:
    schema = Schema.from_json(json.loads(str(arrays["schema"])))
    users = Catalogue(schema.user_features, under("users", arrays))
    return Dataset(schema, Catalogue(schema.item_features, under("items", arrays)), users)


def _now() -> int:
    return time.time_ns() // 1000
