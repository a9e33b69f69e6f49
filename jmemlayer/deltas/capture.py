"""Follows what training changes in a model, and cuts it into deltas. It starts no thread."""

from __future__ import annotations

import collections
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jmemlayer.deltas.coalescing import PendingRows
from jmemlayer.deltas.history import History, fingerprints
from jmemlayer.deltas.message import MAX_MESSAGE_BYTES, Channel, Delta, Rows
from jmemlayer.deltas.taps import Record, Tap
from jmemlayer.layers.table_layer import layer_at, table_layers
from jmemlayer.storage import processes
from jmemlayer.table.spec import SIZE, WRITES
from jmemlayer.table.table import Table

ROW_BYTES_PER_DELTA = 2**25  # A longer backlog is divided, so that no request waits long for it.
_MAX_QUEUED_BYTES = 2**27

_copy = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree))


class TableChangedError(ValueError):
    """A table has another capacity or dtype than the one from which deltas started."""


class _Observation(NamedTuple):
    counters: dict[str, Any]
    parameters: dict[str, Any]
    passed: bool = True


class Capture:
    """Follows what training changes in a model, and cuts those changes into deltas.

    `serving.Streamer` runs one for you. Use it directly to carry deltas in a way of your own; it
    starts no thread.

    Changes reach it in two ways. It sets a hook on the model's layers, which reports each write.
    A copy of the model that was made earlier, as by `nnx.split`, lacks that hook: a step on such a
    copy gathers its changes with `collect(model)`, and you pass them to `add`.

    Under `jax.distributed`, every process calls the constructor, `add`, `observe`, `audit` and
    `reset` together, and only the first has anything to cut. The other methods suit any thread.

    Args:
        model: The model to follow. Deltas start from its present state.
        tables: The paths of the layers to follow; by default, all.
        parameters: The present values of the dense parameters, by name. Only changes are sent.
        clock: Gives each delta's `changed_at`.
        gated: If true, a cut takes a replica only to a state that was observed, and that passed.
            It is then one delta, as far as that has room, so that no request sees a part of it.

    Example:
        >>> import jmemlayer as jml
        >>> cache = jml.MemoryLayer(capacity=100, dim=2)
        >>> capture = Capture({"items": cache})
        >>> jml.committing(jml.MemoryLayer.write)(cache, jml.int64([7]), np.ones((1, 2)))
        >>> [delta.num_rows for delta in capture.cut()]
        [1]
    """

    def __init__(
        self,
        model: Any,
        tables: Collection[str] | None = None,
        parameters: Mapping[str, Any] | None = None,
        clock: Callable[[], float] = time.time,
        gated: bool = False,
    ) -> None:
        self._gated = gated
        self.paused = False  # Nothing is cut while it is set.
        self._layers = {
            path: layer
            for path, layer in table_layers(model).items()
            if tables is None or path in tables
        }
        for path, layer in self._layers.items():
            if layer.on_change is not None:
                raise RuntimeError(f"{path!r} is already streamed: close that Streamer first")
        # Read now: `nnx.jit` empties a layer for a moment, while another thread may be cutting.
        self._takes_gradients = {p: layer.rule.takes_gradients for p, layer in self._layers.items()}
        self._replaced: dict[str, str] = {}  # The tables that changed in other ways, and how.
        self._clock, self._keeps = clock, processes.is_first()
        self._lock = threading.RLock()  # Never taken by a callback: its holder may await a step.
        self._queue: collections.deque[tuple[float, int, Any]] = collections.deque()
        self._drained = self._queued_bytes = self._drained_bytes = 0
        self._changed: dict[str, None] = {}  # The dense parameters to send, in order.
        self._parameters_since = 0.0
        self.num_records = 0  # The changes received so far, which shows if the trainer is idle.
        self.reset(model, parameters)
        for path, layer in self._layers.items():
            layer.on_change = Tap(path, self._enqueue, self._note_replaced)

    def add(self, changes: Iterable[Record]) -> None:
        """Takes the `changes` that a step gathered with `collect`, without waiting for the step."""
        for record in changes:
            if record.path in self._layers:
                self._enqueue(record)
        if self._queued_bytes - self._drained_bytes > _MAX_QUEUED_BYTES:
            self.coalesce()  # Nothing else is emptying the queue fast enough.

    def observe(
        self, model: Any, parameters: Mapping[str, Any] | None = None, passed: bool = True
    ) -> None:
        """Notes the model's present state, for the next cut, and checks that no write was missed.

        Args:
            model: The model as it is now.
            parameters: Its dense parameters, by name. They are copied.
            passed: Whether this state may be served. If not, nothing is cut until a later one may.
        """
        tables = self._tables(model)
        # The next step may donate the model's own arrays.
        counters, values = _copy((_counters(tables), dict(parameters or {})))
        if self._gated:  # The steps' callbacks must be in the queue before their verdict.
            jax.block_until_ready(counters)
        self._enqueue(_Observation(counters, values, passed))
        for path, table in tables.items():
            old, new = self._pending[path].spec, table.spec
            if (old.geometry, old.dtype) != (new.geometry, new.dtype):
                self._note_replaced(path)
                raise TableChangedError(
                    f"the table {path!r} changed its capacity or dtype: publish the model again,"
                    " and reset the Capture"
                )

    def audit(self, model: Any) -> None:
        """Checks that the changes so far add up to the tables of `model`, which it reads whole.

        It finds what `observe` cannot: other contents under the same counters, as after restoring
        another run's checkpoint of the same step. It waits for the last step.
        """
        found = _fingerprints(self._tables(model))
        with self._lock:
            self.coalesce()
            for path, pending in self._pending.items():
                if self._keeps and not np.array_equal(found[path], pending.fingerprints):
                    self._replaced.setdefault(path, "differs from the changes that were captured")

    def coalesce(self, wait: bool = True) -> None:
        """Merges the queued changes, keeping only the newest contents of each slot.

        Args:
            wait: If false, it leaves in the queue what the device has yet to compute.
        """
        with self._lock:
            self._drain(wait)
            if self._expected:
                self._drain(wait)  # Callbacks may be queued behind an observation of their step.
            while self._expected and self._expected[0][0] <= self._drained:
                _, history, revision, seen_before = self._expected.popleft()
                history.expect(revision, seen_before)

    def cut(self, wait: bool = True) -> list[Delta]:
        """Returns the changes since the last cut, as deltas to be applied in order.

        The list is empty while the changes are `held`.

        Args:
            wait: If true, it waits for every step before the last `observe` or `add`. If false, it
                takes only the steps that have ended.
        """
        with self._lock:
            self.coalesce(wait)
            if self.held:
                return []
            deltas: list[Delta] = []
            for channel in Channel:
                tables = {
                    path: pending.cut()
                    for path, pending in self._pending.items()
                    if pending.count and self._channel(path) == channel
                }
                since = self._since.pop(channel, 0.0)
                deltas += (Delta(channel, part, {}, since) for part in _divided(tables))
            if self._changed:
                dense = {name: self._parameters[name] for name in self._changed}
                last = Delta(Channel.PARAMETERS, {}, dense, self._parameters_since)
                size = sum(value.nbytes for value in dense.values())
                if self._gated and deltas and size <= MAX_MESSAGE_BYTES // 2:
                    last = deltas.pop()._replace(parameters=dense)
                deltas.append(last)
                self._changed.clear()
            return deltas

    def reset(self, model: Any, parameters: Mapping[str, Any] | None = None) -> None:
        """Forgets all changes, so that deltas start again from the present state.

        Args:
            model: The model as it is now.
            parameters: Its dense parameters, by name.
        """
        tables = self._tables(model)
        present = _counters(tables), dict(parameters or {})
        counters, values = jax.tree.map(np.array, _addressable(present))
        prints = _fingerprints(tables)
        with self._lock:
            self._queue.clear()
            self._drained_bytes = self._queued_bytes
            self._pending = {
                path: PendingRows(
                    table.spec, History(*_writes_and_size(counters[path])), prints[path]
                )
                for path, table in tables.items()
            }
            self._replaced.clear()
            self._parameters: dict[str, np.ndarray] = values
            self.non_finite: tuple[str, ...] = ()  # The dense parameters, as last observed.
            self._passed = True  # Whether the state that is coalesced may go out.
            self._changed.clear()
            self._since: dict[Channel, float] = {}
            self._expected: collections.deque[tuple[int, History, int, int]] = collections.deque()

    def warm_up(self) -> None:
        """Compiles the quantiser, which the first cuts would otherwise wait for."""
        for pending in self._pending.values():
            pending.warm_up()

    def close(self) -> None:
        """Unhooks the layers. What steps that are already compiled hand over is dropped."""
        self._keeps = False
        for layer in self._layers.values():
            layer.on_change = None

    @property
    def pending_rows(self) -> int:
        """The number of merged rows that await a cut."""
        return sum(pending.count for pending in self._pending.values())

    @property
    def has_changes(self) -> bool:
        """Whether anything that was coalesced awaits a cut."""
        return bool(self.pending_rows or self._changed)

    @property
    def held(self) -> bool:
        """Whether what was coalesced must wait, rows and dense parameters alike."""
        return self.paused or not self._passed or bool(self.non_finite)

    @property
    def broken(self) -> str | None:
        """Why deltas no longer add up to the model, if so. A replica then needs a snapshot."""
        causes = (
            (path, pending.history.broken or self._replaced.get(path))
            for path, pending in self._pending.items()
        )
        return next((f"the table {path!r} {cause}" for path, cause in causes if cause), None)

    def _tables(self, model: Any) -> dict[str, Table]:
        return {path: layer_at(model, path).table for path in self._layers}

    def _note_replaced(self, path: str) -> None:
        self._replaced[path] = "was replaced"

    def _channel(self, path: str) -> Channel:
        together = self._gated or self._takes_gradients[path]
        return Channel.PARAMETERS if together else Channel.CACHE

    def _enqueue(self, item: Record | _Observation) -> None:
        item = _addressable(item)
        if self._keeps:
            size = sum(array.nbytes for array in _arrays(item))
            self._queued_bytes += size
            self.num_records += isinstance(item, Record)
            self._queue.append((self._clock(), size, item))

    def _drain(self, wait: bool) -> None:
        records: dict[str, list[Any]] = collections.defaultdict(list)

        def merge() -> None:
            # All tables' rows are dispatched before any is awaited, since each may queue behind
            # training steps.
            for finish in [self._pending[path].add(each) for path, each in records.items()]:
                finish()
            records.clear()

        for _ in range(self._drainable()):
            at, size, item = self._queue[0]
            if not (wait or all(map(_is_ready, _arrays(item)))):
                break
            self._queue.popleft()
            self._drained, self._drained_bytes = self._drained + 1, self._drained_bytes + size
            if isinstance(item, Record):
                records[item.path].append((np.asarray(item.words), np.asarray(item.rows)))
                self._since.setdefault(self._channel(item.path), at)
                self._passed &= not self._gated
                continue
            merge()
            self._passed = item.passed
            self._note_parameters(item.parameters, at)
            for path, counters in item.counters.items():
                history = self._pending[path].history
                revision = history.revision(*_writes_and_size(counters))
                # Those steps have ended, so all that they hand over is in the queue by now.
                due = self._drained + (0 if self._gated else len(self._queue))
                self._expected.append((due, history, revision, history.newest))
        merge()

    def _drainable(self) -> int:
        """How many queued items may be merged.

        Behind a gate, changes stay in the queue until they are observed. Merged any sooner, they
        would hold back the earlier changes that have already passed.
        """
        if not self._gated or self._queued_bytes - self._drained_bytes > _MAX_QUEUED_BYTES:
            return len(self._queue)
        items = enumerate(self._queue.copy(), 1)
        return max((n for n, (*_, item) in items if isinstance(item, _Observation)), default=0)

    def _note_parameters(self, parameters: Mapping[str, Any], at: float) -> None:
        if not parameters:
            return
        changed = {}
        for name, array in parameters.items():
            value, known = np.asarray(array), self._parameters.get(name)
            if known is None or known.tobytes() != value.tobytes():
                changed[name] = value
        self.non_finite = tuple(name for name, x in changed.items() if not np.isfinite(x).all())
        if not self.non_finite:
            self._parameters_since = self._parameters_since if self._changed else at
            self._parameters |= changed
            self._changed |= dict.fromkeys(changed)


def _counters(tables: Mapping[str, Table]) -> dict[str, Any]:
    return {path: table.arrays[table.spec.counters_name] for path, table in tables.items()}


def _writes_and_size(counters: Any) -> list[int]:
    return np.asarray(counters)[[WRITES, SIZE]].tolist()


def _fingerprints(tables: Mapping[str, Table]) -> dict[str, np.ndarray]:
    found = _addressable({path: fingerprints(table.arrays) for path, table in tables.items()})
    return {path: np.array(found[path])[: table.capacity] for path, table in tables.items()}


def _arrays(item: Record | _Observation) -> list[Any]:
    if isinstance(item, Record):
        return [item.words, item.rows]
    return [*item.counters.values(), *item.parameters.values()]


def _is_ready(array: Any) -> bool:
    return isinstance(array, np.ndarray) or array.is_ready()


def _addressable(tree: Any) -> Any:
    """`tree` in arrays that this process can read from any thread, with no collective."""
    if jax.process_count() == 1:
        return tree

    def local(array: Any) -> Any:
        if not isinstance(array, jax.Array) or array.is_fully_addressable:
            return array
        if array.is_fully_replicated:
            return array.addressable_data(0)
        return jnp.asarray(multihost_utils.process_allgather(array, tiled=True))

    return jax.tree.map(local, tree)


def _divided(tables: Mapping[str, Rows]) -> Iterator[dict[str, Rows]]:
    part: dict[str, Rows] = {}
    room = ROW_BYTES_PER_DELTA
    for path, (slots, entries) in tables.items():
        row_bytes = sum(array[:1].nbytes for array in (slots, *entries.values()))
        start = 0
        while start < len(slots):
            if room < row_bytes:
                yield part
                part, room = {}, ROW_BYTES_PER_DELTA
            end = min(len(slots), start + max(1, room // row_bytes))
            part[path] = Rows(slots[start:end], {k: v[start:end] for k, v in entries.items()})
            room, start = room - (end - start) * row_bytes, end
    if part:
        yield part
