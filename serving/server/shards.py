"""A front's calls to its row shards: in parallel, within a deadline, and around those that fail."""

import asyncio
import contextlib
import dataclasses
import itertools
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import uvloop

from jmemlayer.deltas.errors import ErrorCount
from jmemlayer.serving.server import protocol, rows
from jmemlayer.serving.server.buckets import shard_slots
from jmemlayer.serving.server.client import Client
from jmemlayer.serving.server.metrics import ServerMetrics
from jmemlayer.serving.server.options import Options
from jmemlayer.serving.server.service import Unavailable
from jmemlayer.table.spec import TableSpec

_FAILURES_UNTIL_DOWN = 3
_FAULTS = (OSError, ValueError)
_NO_SLOTS = np.empty(0, np.int32)
_PROBE_SECONDS = 0.25
_WAIT_SECONDS = 30  # After which a front serves a snapshot that a shard lacks.
_LOADING_SECONDS = 0.05  # Between asking whether the shards have loaded a snapshot.


class Wanted(NamedTuple):
    """The slots of one table in which the front has `keys`; -1 where it has none."""

    table: str
    spec: TableSpec
    slots: np.ndarray  # int32[...]
    keys: np.ndarray  # uint32[..., 2]


class Fetched(NamedTuple):
    """For each entry of a `Wanted`. Where `valid`, the row is that of the key beside it."""

    codes: Any  # int8[..., dim]
    scales: Any  # float32[...]
    keys: Any  # uint32[..., 2]
    valid: Any  # bool[...]


class _Shard:
    def __init__(self, index: int, url: str, token: str | None, metrics: ServerMetrics) -> None:
        self.index = index
        self.client = Client(url, {"authorization": f"Bearer {token}"} if token else {})
        self.failures = _FAILURES_UNTIL_DOWN  # In a row. It is down until it first answers.
        self.log = ErrorCount(f"shard {index}, at {url}")
        self.errors = metrics.shard_errors.labels(index)
        self.unreachable = metrics.shard_misses.labels(index, "unreachable")
        self.out_of_step = metrics.shard_misses.labels(index, "out_of_step")
        metrics.shard_up.labels(index).set_function(lambda: self.is_up)

    @property
    def is_up(self) -> bool:
        return self.failures < _FAILURES_UNTIL_DOWN


@dataclasses.dataclass
class _Call:
    shard: _Shard
    model: str
    inputs: dict[str, np.ndarray]
    parameters: dict[str, Any]
    outputs: Sequence[protocol.Port]
    part: Any = None  # Of a read's distinct slots.
    reply: dict[str, np.ndarray] | None = None


class Shards:
    """Any thread may fetch. The calls run on an event loop that nothing else delays."""

    def __init__(self, options: Options, metrics: ServerMetrics) -> None:
        self._shards = [
            _Shard(i, url, options.token, metrics) for i, url in enumerate(options.shard_urls)
        ]
        self._deadline = options.shard_deadline
        self._probed: tuple[str, str, int] | None = None
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="jmemlayer-shards", daemon=True
        )
        self._thread.start()
        self._run(self._open())

    @property
    def all_up(self) -> bool:
        return all(shard.is_up for shard in self._shards)

    def wait_until_up(self) -> None:
        deadline = time.monotonic() + _WAIT_SECONDS
        while not self.all_up and time.monotonic() < deadline:
            time.sleep(_LOADING_SECONDS)

    def expect(self, lineage: str, table: str, spec: TableSpec) -> None:
        """From now on a shard is up if it has `lineage`. Waits for those still on the last one."""
        if self._probed and self._probed[0] != lineage:
            self._run(self._until_past(*self._probed))
        self._probed = lineage, table, spec.dim

    def fetch(self, lineage: str, wanted: Sequence[Wanted]) -> list[Fetched]:
        """A row that does not arrive in time, or has another key, is not valid."""
        distinct = [np.unique_inverse(each.slots) for each in wanted]
        calls = [
            self._divide(lineage, each, d.values) for each, d in zip(wanted, distinct, strict=True)
        ]
        self._run(self._call_all([*itertools.chain(*calls)]))
        return [*map(_assemble, wanted, distinct, calls)]

    def search(
        self, lineage: str, table: str, query: np.ndarray, k: int, skip: np.ndarray
    ) -> np.ndarray:
        """The keys of the best `k` on the shards that answer, as the whole table ranks them."""
        inputs, asked = {"query": query, "skip": skip}, {"lineage": lineage, "table": table, "k": k}
        calls = [_Call(shard, rows.SEARCH, inputs, asked, rows.MATCHES) for shard in self._shards]
        self._run(self._call_all(calls))
        if not (replies := [call.reply for call in calls if call.reply]):
            raise Unavailable("no shard answered the search: the front's log says why")
        keys, scores = (np.concatenate([r[name] for r in replies]) for name in ("keys", "scores"))
        # Ties go to the lower slot, and shards come in the order of their slots.
        return keys[np.argsort(-scores, kind="stable")[:k]]

    def close(self) -> None:
        self._run(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _divide(self, lineage: str, wanted: Wanted, slots: np.ndarray) -> list[_Call]:
        """`slots` ascend, so each shard has a run of them."""
        calls = []
        for shard in self._shards:
            held = shard_slots(wanted.spec.geometry, shard.index, len(self._shards))
            first, end = slots.searchsorted((held.start, held.stop)).tolist()
            for start in range(first, end, protocol.MAX_ROWS):
                part = slice(start, min(start + protocol.MAX_ROWS, end))
                calls.append(_read(shard, lineage, wanted.table, wanted.spec.dim, slots, part))
        return calls

    def _run(self, coroutine: Any) -> Any:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _open(self) -> None:
        self._watchers = [asyncio.create_task(self._watch(shard)) for shard in self._shards]

    async def _close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        await asyncio.gather(*self._watchers, return_exceptions=True)
        for shard in self._shards:
            shard.client.close()

    async def _watch(self, shard: _Shard) -> None:
        """Requests do not wait for a shard that is down: this finds out when it is back."""
        while True:
            if self._probed and not shard.is_up:
                await self._call(_read(shard, *self._probed))
            await asyncio.sleep(_PROBE_SECONDS)

    async def _until_past(self, lineage: str, table: str, dim: int) -> None:
        async def is_behind(shard: _Shard) -> bool:
            with contextlib.suppress(*_FAULTS):
                return (await self._exchange(_read(shard, "", table, dim)))[1] == lineage
            return False

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_WAIT_SECONDS):
                for shard in self._shards:
                    while await is_behind(shard):
                        await asyncio.sleep(_LOADING_SECONDS)

    async def _call_all(self, calls: Sequence[_Call]) -> None:
        await asyncio.gather(*(self._call(call) for call in calls if call.shard.is_up))

    async def _call(self, call: _Call) -> None:
        shard = call.shard
        try:
            reply, lineage = await self._exchange(call)
            if lineage != (own := call.parameters["lineage"]):
                raise ValueError(f"it serves {lineage[:60]}, and this front {own}")
        except _FAULTS as error:
            shard.failures += 1
            shard.errors.inc()
            late = isinstance(error, TimeoutError)
            shard.log.note(f"no answer within {self._deadline} s" if late else error)
        else:
            shard.failures, call.reply = 0, reply

    async def _exchange(self, call: _Call) -> tuple[dict[str, np.ndarray], str]:
        """The outputs, and their lineage: the shard's current one, if it lacks the call's."""
        path = f"/v2/models/{call.model}/infer"
        message = protocol.write_request(call.inputs, **call.parameters)
        async with asyncio.timeout(self._deadline):
            status, reply = await call.shard.client.post(path, message)
        if status != 200:
            raise protocol.ProtocolError(f"status {status}: {reply.body[:300]!r}")
        arrays, about = protocol.read_response(reply, call.outputs)
        if about.shard != (expected := f"{call.shard.index}/{len(self._shards)}"):
            raise protocol.ProtocolError(f"it is shard {about.shard[:20]}, not {expected}")
        return arrays, about.lineage


def _read(
    shard: _Shard,
    lineage: str,
    table: str,
    dim: int,
    slots: np.ndarray = _NO_SLOTS,
    part: slice = slice(0),
) -> _Call:
    """With no slots, it only shows what the shard serves."""
    asked, outputs = {"lineage": lineage, "table": table}, rows.output_ports(len(slots[part]), dim)
    return _Call(shard, rows.ROWS, {"slots": slots[part]}, asked, outputs, part)


def _assemble(wanted: Wanted, distinct: tuple[Any, Any], calls: Sequence[_Call]) -> Fetched:
    slots, places = distinct  # Each entry's place among the distinct slots.
    keys = np.empty(len(slots), np.int64)
    keys[places] = wanted.keys.view(np.int64)[..., 0]
    codes = np.zeros((len(slots), wanted.spec.dim), np.int8)
    scales, valid = np.zeros(len(slots), np.float32), np.zeros(len(slots), bool)
    for call in calls:
        shard, part, reply = call.shard, call.part, call.reply
        if reply is None:
            shard.unreachable.inc(len(keys[part]))
            continue
        codes[part], scales[part] = reply["rows"], reply["scales"]
        # A shard that is ahead or behind may have another item in the slot, or none.
        valid[part] = reply["occupied"] & (reply["keys"] == keys[part])
        shard.out_of_step.inc(len(keys[part]) - int(valid[part].sum()))
    return Fetched(codes.take(places, axis=0), scales[places], wanted.keys, valid[places])
