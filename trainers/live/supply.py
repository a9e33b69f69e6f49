"""The supply of followed sources: steps are made of whatever has arrived by a timeout."""

import contextlib
import dataclasses
import json
import threading
import time

import numpy as np

from jmemlayer.storage import processes
from jmemlayer.storage.processes import Arrays
from jmemlayer.trainers import cluster
from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.live import fit
from jmemlayer.trainers.live.catalogue import LiveCatalogue
from jmemlayer.trainers.live.intake import Intake
from jmemlayer.trainers.model.batches import Batcher, Steps
from jmemlayer.trainers.model.template import Template, fit_rates
from jmemlayer.trainers.reading.catalogue import Catalogue, Lifetimes
from jmemlayer.trainers.reading.events import Events
from jmemlayer.trainers.reading.id_spaces import IdSpace
from jmemlayer.trainers.reading.python_sources import open_source
from jmemlayer.trainers.running.run_folder import RunFolder
from jmemlayer.trainers.running.state import prefixed, under
from jmemlayer.trainers.running.supply import describe


class LiveSupply:
    """Timeouts differ between processes, so the first one reads, and tells the others what came.

    The pool's clock is the real one, since predictors serve the present whatever the backlog.
    """

    total: int | None = None
    dispatch_steps = 1

    def __init__(
        self,
        data: Data,
        settings: Settings,
        run: RunFolder,
        share: cluster.Share,
        template: Template | None,
        state: Arrays,
        stack: contextlib.ExitStack,
        stop: threading.Event,
    ) -> None:
        """`template` and `state` are a checkpoint's. `stack` closes the sources."""
        self._data, self._settings, self._run = data, settings, run
        self._user_source = (
            None if data.users is None else open_source(data.users, "users", [data.user])
        )
        self._users: Catalogue | None = None

        def begin() -> Arrays:
            self._intake = Intake(data, run, under("intake", state), stack)
            fitted, items = (template, self._start(template, None)) if template else self._fit(stop)
            agreed = {"template": np.array(json.dumps(fitted.to_json())), "now": np.array(_now())}
            users = np.array(json.dumps(self._user_served))
            return agreed | {"user_served": users} | prefixed("items", items)

        self._user_served = json.loads(str(state["user_served"])) if state else []
        began = processes.from_first(begin)
        self.template = Template.from_json(json.loads(str(began["template"])))
        self._user_served = json.loads(str(began["user_served"]))
        self.users = self._read_users()
        self.identity = {"the content of --users": describe(self.users)}
        self._catalogue = LiveCatalogue(self.template.item_features, self.template.item_served)
        self._catalogue.update(under("items", state or began))
        self.items: Catalogue = Catalogue() if data.items is None else self._catalogue
        self.batcher = Batcher(
            self.template.encoding,
            self.items,
            self.users,
            settings.batch_size,
            int(began["now"]),
            self.template.capacities.item_memory,
            share,
        )
        # Steps until the pools have been round once: since the start, and since the last event.
        self._unwritten = self._stale = self._lap()
        self.rejected, self.ended = 0, False
        self._overlap = np.zeros(2, np.int64)  # Events, and those whose item was listed.

    def take(self) -> Steps | None:
        pool, size = self.batcher.pool, self._settings.batch_size
        hurry = pool.urgent or self._unwritten > 0

        def receive() -> Arrays:
            events, items = self._intake.take(size, 0 if hurry else self._settings.timeout)
            status = [_now(), self._intake.rejects.count, self._intake.events_ended]
            arrived = prefixed("events", events.to_arrays())
            return arrived | prefixed("items", items) | {"status": np.array(status)}

        arrived = processes.from_first(receive)
        now, self.rejected, events_ended = arrived["status"].tolist()
        events = Events.from_arrays(under("events", arrived), self._event_names(self.template))
        pool.advance(now)
        rows = self._catalogue.update(under("items", arrived))
        pool.schedule(rows, self.items.arrival[rows], self.items.retirement[rows])
        # The items get one more timeout after the events end, for as long as they bring news.
        self.ended = bool(events_ended and not (len(events) or len(rows) or hurry))
        if not (len(events) or pool.urgent or self._stale > 0):
            return None
        steps = max(1, -(-len(events) // size))
        self._unwritten -= steps
        self._stale = self._lap() if len(events) else self._stale - 1
        self._overlap += len(events), (self.items.rows_of(events.item) >= 0).sum()
        return self.batcher.stack(
            dataclasses.replace(events, time=np.full(len(events), now)), steps
        )

    def advice(self) -> str:
        return "Raise --capacity in the next run."

    def notes(self) -> list[str]:
        notes = []
        if self.rejected:
            notes.append(f"{self.rejected:,} bad records were set aside in {self._run.rejected}.")
        if self._data.items is not None and self._overlap[0] and not self._overlap[1]:
            notes.append(f"Column {self._data.item!r} of the items matched none of the events.")
        return notes

    def get_state(self) -> Arrays:
        if not processes.is_first():
            return {}
        return (
            prefixed("intake", self._intake.get_state())
            | prefixed("items", self._catalogue.records())
            | {"user_served": np.array(json.dumps(self._user_served))}
        )

    def _fit(self, stop: threading.Event) -> tuple[Template, Arrays]:
        samples = self._intake.sample(stop)
        self._user_served = fit.from_users(self._data, *samples, self._user_source)
        template = fit.fit_template(self._data, self._settings, *samples, self._read_users())
        items = self._start(template, samples)
        return dataclasses.replace(template, rates=fit_rates(self._intake.pending.labels)), items

    def _start(self, template: Template, samples: tuple[fit.Sample, fit.Sample] | None) -> Arrays:
        names = self._event_names(template)
        features = [feature for feature in template.encoding.features if feature.name in names]
        return self._intake.start(features, template.item_features, samples)

    def _event_names(self, template: Template) -> list[str]:
        elsewhere = (*template.item_served, *self._user_served)
        return [f.name for f in template.encoding.features if f.name not in elsewhere]

    def _read_users(self) -> Catalogue:
        if self._users is None:
            self._users = Catalogue()
            if self._user_source:
                self._users = Catalogue.read(
                    self._user_source,
                    IdSpace(self._data.user),
                    self._settings,
                    self._user_served,
                    Lifetimes(),
                )
        return self._users

    def _lap(self) -> int:
        rows = max(len(self.items), len(self.users) if self.users.features else 0)
        return -(-rows // self._settings.batch_size)


def _now() -> int:
    return time.time_ns() // 1000
