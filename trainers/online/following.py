"""The clock of a followed run: a step is made of whatever has arrived by a timeout."""

import contextlib
import dataclasses
import json
import threading
import time
from pathlib import Path

import numpy as np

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
from jmemlayer.trainers.online.state import prefixed, under


class WallClock:
    """The time is the real one, since predictors serve the present whatever the backlog.

    Timeouts differ between processes, so the first one reads, and tells the others what came.

    Args:
        data, settings: The run's.
        scratch, rejected: A folder of its own, and the file for the records that are set aside.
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
        rejected: Path,
        schema: Schema | None,
        state: Arrays,
        stack: contextlib.ExitStack,
        stop: threading.Event,
    ) -> None:
        self._settings, self.rejected, self.ended = settings, 0, False

        def begin() -> Arrays:
            positions = json.loads(str(state["intake/positions"])) if state else {}
            self._rejects = Rejects(rejected, *positions.get("rejects", ()))
            following = Following(scratch, self._rejects, threading.Condition(), stop)
            self._reader = Reader(data, settings, scratch, stack, following, positions)
            self.dataset = (
                self._resume(schema, state)
                if schema and state
                else self._reader.fit(earlier=schema)
            )
            self._pending = Events.empty(len(data.labels), self._names)
            if state:
                self._pending = Events.from_arrays(under("intake/pending", state), self._names)
            self._receive_events()  # No checkpoint may lack those that were read to fit the schema.
            return {"now": np.array(_now())} | _to_arrays(self.dataset)

        began = processes.from_first(begin)
        self.now = int(began["now"])
        if not processes.is_first():
            self.dataset = _from_arrays(began)

    def take(self, backlog: Backlog) -> Arrivals:
        def receive() -> Arrays:
            events = self._wait_for_events(
                0 if backlog == Backlog.URGENT else self._settings.timeout
            )
            items = self._reader.take_items(self.dataset.schema.item_features)
            ended = self._reader.events.loader.ended and not len(self._pending)
            status = {"status": np.array([_now(), self._rejects.count, ended])}
            return prefixed("events", events.to_arrays()) | prefixed("items", items) | status

        arrived = processes.from_first(receive)
        self.now, self.rejected, self.ended = arrived["status"].tolist()
        return Arrivals(
            Events.from_arrays(under("events", arrived), self._names), under("items", arrived)
        )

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

    def _wait_for_events(self, timeout: float) -> Events:
        """Whole batches; or at the timeout, what there is."""
        deadline, size = time.monotonic() + timeout, self._settings.batch_size
        most = max(EVENTS_PER_CALL // size, 1) * size
        while True:
            if len(self._pending) < most:
                self._receive_events()
            left = deadline - time.monotonic()
            if len(self._pending) >= size or left <= 0:
                break
            self._reader.events.wait(left)
        count = min(len(self._pending), most)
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
