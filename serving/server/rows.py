"""A row shard's models: `rows` returns the 8-bit rows of slots, and `search` finds the best.

Each takes the request parameter `table`. `rows` takes `slots`, and returns `rows`, `scales`, `keys`
and `occupied`. `search` takes a `query` and slots to `skip`, and returns `keys` and `scores`.
"""

import dataclasses
import itertools
import threading
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jmemlayer.deltas.message import Delta
from jmemlayer.serving.artifacts import artifact
from jmemlayer.serving.artifacts.manifest import Manifest
from jmemlayer.serving.artifacts.recommending import (
    EXCLUDED_SIZES,
    MAX_EXCLUDED,
    SHORTLISTS,
    excluded_size,
)
from jmemlayer.serving.server.buckets import Buckets, SearchedBuckets, patch, shard_slots
from jmemlayer.serving.server.protocol import Parameters, Port, ProtocolError, Request
from jmemlayer.serving.server.service import Answer, Model, lineage
from jmemlayer.table.geometry import FIRST_TAG

ROWS, SEARCH = "rows", "search"
REMOTE_COLUMNS = ("rows", "scales")  # The front has the others.
MATCHES = (Port("keys", "INT64", (-1,)), Port("scores", "FP32", (-1,)))

_COLUMNS = ("tags", "keys", *REMOTE_COLUMNS)
_KEPT_SECONDS = 60  # How long a replaced state is kept after a front last asked for it.
_IN_USE_SECONDS = 2


def output_ports(count: int = -1, dim: int = -1) -> list[Port]:
    return [
        Port("rows", "INT8", (count, dim)),
        Port("scales", "FP32", (count,)),
        Port("keys", "INT64", (count,)),
        Port("occupied", "BOOL", (count,)),
    ]


def remote_tables(manifest: Manifest, named: Sequence[str]) -> list[str]:
    """The tables whose rows are on shards: those `named`, or else the caches."""
    paths = list(dict.fromkeys(named or manifest.caches))
    if not paths or not set(paths) <= set(manifest.tables):
        raise ValueError(f"give --table the tables to shard, from {list(manifest.tables)}")
    for path in paths:
        if manifest.tables[path].shares_home:
            raise ValueError(f"IDs share the rows of {path!r}, so those cannot be on shards")
    return paths


@dataclasses.dataclass
class _State:
    lineage: str
    parts: dict[str, Buckets]
    used_at: float = dataclasses.field(default_factory=time.monotonic)


class RowService:
    """Shard `index` of `count`.

    Servers do not swap at the same moment, so it keeps a replaced state while a front asks for it.
    """

    names: tuple[str, ...] = (ROWS, SEARCH)

    def __init__(
        self, index: int, count: int, tables: Sequence[str], is_held: Callable[[], bool]
    ) -> None:
        self._index, self._count, self._named, self._is_held = index, count, tables, is_held
        self._states: list[_State] = []  # The current one is first.
        self._lock = threading.Lock()  # A row and its key change together.
        self._searching = threading.Lock()  # Keeps deltas out of a search, but not reads.
        slots, query = Port("slots", "INT32", (-1,)), Port("query", "FP32", (-1,))
        self.models: Mapping[str, Model] = {
            ROWS: Model([slots], output_ports(), self._rows),
            SEARCH: Model([query, slots._replace(name="skip")], MATCHES, self._search),
        }

    def load(self, snapshot: artifact.Artifact) -> None:
        with self._lock:
            self._forget(_IN_USE_SECONDS)  # Makes room.
        paths = remote_tables(snapshot.manifest, self._named)
        parts = {path: self._load_part(snapshot, path) for path in paths}
        state = _State(lineage(snapshot, self._is_held()), parts)
        with self._lock:
            for replaced in self._states[:1]:
                replaced.used_at = state.used_at
            self._states = [state, *(s for s in self._states if s.lineage != state.lineage)]

    def apply(self, delta: Delta) -> None:
        with self._searching, self._lock:
            patch(self._states[0].parts, delta)
            self._forget(_KEPT_SECONDS)

    def _load_part(self, snapshot: artifact.Artifact, path: str) -> Buckets:
        spec, index = snapshot.manifest.tables[path], snapshot.manifest.index
        slots = shard_slots(spec.geometry, self._index, self._count)
        if not index or index.table != path:
            return Buckets(snapshot, path, slots, _COLUMNS)
        part = SearchedBuckets(snapshot, path, slots, _COLUMNS)
        for k, skipped in itertools.product(SHORTLISTS, EXCLUDED_SIZES):  # Compiles each.
            part.search(np.zeros(spec.dim, np.float32), k, np.full(skipped, -1, np.int32))
        return part

    def _forget(self, idle_seconds: float) -> None:
        since = time.monotonic() - idle_seconds
        self._states[1:] = [state for state in self._states[1:] if state.used_at > since]

    def _part(self, asked: Parameters) -> tuple[Buckets, dict[str, str]]:
        """The table of the lineage that was asked for, or else of the current; and whose it is."""
        with self._lock:
            state = next((s for s in self._states if s.lineage == asked.lineage), self._states[0])
            state.used_at = time.monotonic()
            self._forget(_KEPT_SECONDS)
        if asked.table not in state.parts:
            raise ProtocolError(f"the parameter 'table' must be one of {list(state.parts)}")
        about = {"shard": f"{self._index}/{self._count}", "lineage": state.lineage}
        return state.parts[asked.table], about

    def _rows(self, request: Request, _: object) -> Answer:
        (part, about), slots = self._part(request.parameters), request.inputs["slots"]
        if len(slots) and not part.slots.start <= slots.min() <= slots.max() < part.slots.stop:
            raise ProtocolError(
                f"the input 'slots' must be from {part.slots.start} to {part.slots.stop - 1} on"
                f" shard {about['shard']}"
            )
        with self._lock:
            entries = part.take(slots)
        keys, occupied = entries["keys"].view("int64")[:, 0], entries["tags"] >= FIRST_TAG
        return entries | {"keys": keys, "occupied": occupied}, about

    def _search(self, request: Request, _: object) -> Answer:
        (part, about), k = self._part(request.parameters), request.parameters.k
        query, skip = request.inputs["query"], request.inputs["skip"]
        if not isinstance(part, SearchedBuckets):
            raise ProtocolError("the parameter 'table' must be the one that the model searches")
        if k not in SHORTLISTS or len(query) != part.spec.dim or len(skip) > MAX_EXCLUDED:
            raise ProtocolError(
                f"a search takes a parameter 'k' from {list(SHORTLISTS)}, a query of"
                f" {part.spec.dim} numbers, and up to {MAX_EXCLUDED:,} slots to skip"
            )
        padded = np.full(excluded_size(skip), -1, np.int32)
        padded[: len(skip)] = skip
        with self._searching:
            return part.search(query, k, padded), about
