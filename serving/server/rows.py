"""The `rows` model: a row shard, which returns the 8-bit rows of its slots, each with its key."""

import functools
import threading
from collections.abc import Mapping, Sequence

from jmemlayer.deltas.message import Delta
from jmemlayer.serving.artifacts import artifact
from jmemlayer.serving.server.buckets import Buckets, patch, shard_slots
from jmemlayer.serving.server.protocol import Port, ProtocolError, Request
from jmemlayer.serving.server.service import Answer, Model
from jmemlayer.table.geometry import FIRST_TAG

NAME = "rows"
REMOTE_COLUMNS = ("rows", "scales")  # The front has the others.


def output_ports(count: int = -1, dim: int = -1) -> list[Port]:
    return [
        Port("rows", "INT8", (count, dim)),
        Port("scales", "FP32", (count,)),
        Port("keys", "INT64", (count,)),
        Port("occupied", "BOOL", (count,)),
    ]


def remote_tables(manifest: artifact.Manifest, named: Sequence[str]) -> list[str]:
    """The tables whose rows are on shards: those `named`, or else the caches."""
    paths = list(dict.fromkeys(named or manifest.caches))
    if not paths or not set(paths) <= set(manifest.tables):
        raise ValueError(f"give --table the tables to shard, from {list(manifest.tables)}")
    for path in paths:
        if manifest.tables[path].shares_home:
            raise ValueError(f"IDs share the rows of {path!r}, so those cannot be on shards")
    return paths


class RowService:
    """Shard `index` of `count`."""

    name = NAME

    def __init__(self, index: int, count: int, tables: Sequence[str]) -> None:
        self._index, self._count, self._named = index, count, tables
        self._parts: dict[str, Buckets] = {}
        self._lock = threading.Lock()  # A row and its key change together.
        self.model: Model | None = None

    def load(self, snapshot: artifact.Artifact) -> None:
        parts = {}
        for path in remote_tables(snapshot.manifest, self._named):
            slots = shard_slots(snapshot.manifest.tables[path].geometry, self._index, self._count)
            parts[path] = Buckets(snapshot, path, slots, ("tags", "keys", *REMOTE_COLUMNS))
        about = {"shard": f"{self._index}/{self._count}", "lineage": snapshot.lineage}
        infer = functools.partial(self._infer, parts, about)
        self._parts = parts
        self.model = Model([Port("slots", "INT32", (-1,))], output_ports(), infer)

    def apply(self, delta: Delta) -> None:
        with self._lock:
            patch(self._parts, delta)

    def _infer(
        self, parts: Mapping[str, Buckets], about: Mapping[str, str], request: Request
    ) -> Answer:
        if request.parameters.table not in parts:
            raise ProtocolError(f"the parameter 'table' must be one of {list(parts)}")
        part, slots = parts[request.parameters.table], request.inputs["slots"]
        if len(slots) and not part.slots.start <= slots.min() <= slots.max() < part.slots.stop:
            raise ProtocolError(
                f"the input 'slots' must be from {part.slots.start} to {part.slots.stop - 1} on"
                f" shard {about['shard']}"
            )
        with self._lock:
            entries = part.take(slots)
        keys, occupied = entries["keys"].view("int64")[:, 0], entries["tags"] >= FIRST_TAG
        return entries | {"keys": keys, "occupied": occupied}, about
