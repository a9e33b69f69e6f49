"""A front's calls to its row shards: in parallel, within a deadline, and around those that fail."""

import asyncio
import dataclasses
import itertools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import aiohttp
import numpy as np
import uvloop

from jmemlayer.deltas.errors import ErrorCount
from jmemlayer.serving.server import protocol, rows
from jmemlayer.serving.server.buckets import shard_slots
from jmemlayer.serving.server.metrics import ServerMetrics
from jmemlayer.serving.server.options import Options
from jmemlayer.table.spec import TableSpec

_FAILURES_UNTIL_DOWN = 3
_PROBE_SECONDS = 0.25
_LINEAGES = 8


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
    def __init__(self, index: int, url: str, metrics: ServerMetrics) -> None:
        self.index, self.url = index, f"{url.rstrip('/')}/v2/models/{rows.NAME}/infer"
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
    table: str
    dim: int
    slots: np.ndarray
    part: slice  # Of the read's distinct slots.
    reply: dict[str, np.ndarray] | None = None


class Shards:
    """Any thread may fetch. The calls run on an event loop that nothing else delays."""

    def __init__(self, options: Options, metrics: ServerMetrics) -> None:
        self._shards = [_Shard(i, url, metrics) for i, url in enumerate(options.shard_urls)]
        self._deadline = options.shard_deadline
        self._headers = {"authorization": f"Bearer {options.token}"} if options.token else {}
        self._lineages: tuple[str, ...] = ()
        self._probed: tuple[str, int] | None = None
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="jmemlayer-shards", daemon=True
        )
        self._thread.start()
        self._run(self._open())

    @property
    def all_up(self) -> bool:
        return all(shard.is_up for shard in self._shards)

    def expect(self, lineage: str, table: str, spec: TableSpec) -> None:
        """Accepts rows from a snapshot that the front has loaded. Another run's mean nothing."""
        self._lineages = (*(x for x in self._lineages if x != lineage), lineage)[-_LINEAGES:]
        self._probed = table, spec.dim

    def fetch(self, wanted: Sequence[Wanted]) -> list[Fetched]:
        """A row that does not arrive in time, or has another key, is not valid."""
        distinct = [np.unique_inverse(each.slots) for each in wanted]
        calls = [self._divide(each, d.values) for each, d in zip(wanted, distinct, strict=True)]
        self._run(self._call_all([*itertools.chain(*calls)]))
        return [*map(_assemble, wanted, distinct, calls)]

    def close(self) -> None:
        self._run(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _divide(self, wanted: Wanted, slots: np.ndarray) -> list[_Call]:
        """`slots` ascend, so each shard has a run of them."""
        calls = []
        for shard in self._shards:
            held = shard_slots(wanted.spec.geometry, shard.index, len(self._shards))
            first, end = slots.searchsorted((held.start, held.stop)).tolist()
            for start in range(first, end, protocol.MAX_ROWS):
                part = slice(start, min(start + protocol.MAX_ROWS, end))
                calls.append(_Call(shard, wanted.table, wanted.spec.dim, slots[part], part))
        return calls

    def _run(self, coroutine: Any) -> Any:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _open(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers=self._headers,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
        )
        self._watchers = [asyncio.create_task(self._watch(shard)) for shard in self._shards]

    async def _close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        await asyncio.gather(*self._watchers, return_exceptions=True)
        await self._session.close()

    async def _watch(self, shard: _Shard) -> None:
        """Requests do not wait for a shard that is down: this finds out when it is back."""
        while True:
            if self._probed and not shard.is_up:
                await self._call(_Call(shard, *self._probed, np.empty(0, np.int32), slice(0)))
            await asyncio.sleep(_PROBE_SECONDS)

    async def _call_all(self, calls: Sequence[_Call]) -> None:
        await asyncio.gather(*(self._call(call) for call in calls if call.shard.is_up))

    async def _call(self, call: _Call) -> None:
        shard, request = call.shard, protocol.write_request({"slots": call.slots}, table=call.table)
        try:
            async with asyncio.timeout(self._deadline):
                reply = await self._post(shard, request)
            arrays, about = protocol.read_response(
                reply, rows.output_ports(len(call.slots), call.dim)
            )
            if about.shard != (expected := f"{shard.index}/{len(self._shards)}"):
                raise protocol.ProtocolError(f"it is shard {about.shard[:20]}, not {expected}")
            if about.lineage not in self._lineages:
                raise protocol.ProtocolError("it serves a model that this front has not loaded")
        except (aiohttp.ClientError, OSError, ValueError) as error:
            shard.failures += 1
            shard.errors.inc()
            late = isinstance(error, TimeoutError)
            shard.log.note(f"no answer within {self._deadline} s" if late else error)
        else:
            shard.failures, call.reply = 0, arrays

    async def _post(self, shard: _Shard, message: protocol.Message) -> protocol.Message:
        async with self._session.post(
            shard.url, data=message.body, headers=message.headers, allow_redirects=False
        ) as response:
            body = await response.read()
        if response.status != 200:
            raise protocol.ProtocolError(f"status {response.status}: {body[:300]!r}")
        return protocol.Message(body, response.headers.get(protocol.JSON_LENGTH_HEADER))


def _assemble(wanted: Wanted, distinct: tuple[Any, Any], calls: Sequence[_Call]) -> Fetched:
    slots, places = distinct  # Each entry's place among the distinct slots.
    keys = np.empty(len(slots), np.int64)
    keys[places] = wanted.keys.view(np.int64)[..., 0]
    codes = np.zeros((len(slots), wanted.spec.dim), np.int8)
    scales, valid = np.zeros(len(slots), np.float32), np.zeros(len(slots), bool)
    for call in calls:
        shard, part, reply = call.shard, call.part, call.reply
        if reply is None:
            shard.unreachable.inc(len(call.slots))
            continue
        codes[part], scales[part] = reply["rows"], reply["scales"]
        # A shard that is ahead or behind may have another item in the slot, or none.
        valid[part] = reply["occupied"] & (reply["keys"] == keys[part])
        shard.out_of_step.inc(len(call.slots) - int(valid[part].sum()))
    return Fetched(codes.take(places, axis=0), scales[places], wanted.keys, valid[places])
