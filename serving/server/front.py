"""A predictor that holds identities and features, and gets some tables' rows from shards."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jmemlayer.deltas.message import Delta, Rows
from jmemlayer.kernels.quantization import dequantize
from jmemlayer.serving.artifacts import artifact, recommending
from jmemlayer.serving.artifacts.predictor import PADDED_SIZES, BasePredictor
from jmemlayer.serving.artifacts.scoring import Programs, run_stages
from jmemlayer.serving.server.rows import REMOTE_COLUMNS, remote_tables
from jmemlayer.serving.server.shards import Fetched, Shards, Wanted
from jmemlayer.table.ids import Int64
from jmemlayer.table.lookups import miss
from jmemlayer.table.results import Lookup
from jmemlayer.table.spec import Column, TableSpec
from jmemlayer.table.table import Table


@dataclasses.dataclass(frozen=True)
class Identities(TableSpec):
    """A table without its rows, which are therefore never read, allocated or patched."""

    @property
    def columns(self) -> tuple[Column, ...]:
        return tuple(column for column in super().columns if column.name not in REMOTE_COLUMNS)


class _Plan(NamedTuple):
    programs: list[Any]
    tables: list[str]  # Of each remote read, in order.


class _Rounds(Programs):
    """For each size, a program for each stage that reads remote rows, and one that scores."""

    def _compile(self, inputs: Sequence[jax.ShapeDtypeStruct]) -> _Plan:
        specs = self._manifest.tables
        reads = [read for read in self._manifest.reads if isinstance(specs[read.table], Identities)]
        programs: list[Any] = []
        fetched: list[Fetched] = []
        for stage in [*sorted({read.stage for read in reads}), None]:
            dims = [specs[read.table].dim for read in reads if read.stage == stage]
            program = jax.jit(functools.partial(self._round, len(dims)), out_shardings=self._whole)
            lowered = program.lower(*self._state, inputs, fetched)
            programs.append(lowered.compile())
            for dim, (slots, _) in zip(dims, lowered.out_info if dims else (), strict=True):
                fetched.append(_abstract_reply(slots.shape, dim))
        return _Plan(programs, [read.table for read in reads])

    def _round(
        self,
        next_reads: int,
        parameters: Sequence[Array],
        tables: dict[str, Table],
        inputs: Sequence[Array],
        fetched: Sequence[Fetched],
    ) -> Any:
        """The slots and keys of the `next_reads` remote reads; or, if none is left, the outputs."""
        replies, located = iter(fetched), []

        def read(path: str, ids: Int64) -> Lookup:
            table = tables[path]
            if not isinstance(table.spec, Identities):
                return table.read(ids)
            if (reply := next(replies, None)) is not None:
                return _join(table, ids, reply)
            located.append((table.locate(ids), ids.words))
            return miss(table.spec, ids.shape)

        outputs = run_stages(self._manifest, self._functions, read, parameters, inputs)
        return located[:next_reads] or outputs


class Front(BasePredictor):
    """Scores in rounds: each finds the slots to fetch next, and the last scores.

    Every round starts from the inputs again. So the last sees the front's tables at one moment,
    and a row that was fetched for a key which a delta has since changed is a miss.
    """

    programs_type = _Rounds

    def __init__(
        self,
        source: artifact.Artifact,
        shards: Shards,
        lineage: str,
        tables: Sequence[str] = (),
        mesh: Mesh | None = None,
        replaces: BasePredictor | None = None,
    ) -> None:
        manifest, self._shards, self._lineage = source.manifest, shards, lineage
        self._remote = remote_tables(manifest, tables)
        specs = {path: Identities(**vars(manifest.tables[path])) for path in self._remote}
        local = copy.copy(source)
        local.manifest = dataclasses.replace(manifest, tables=manifest.tables | specs)
        super().__init__(local, mesh=mesh, replaces=replaces)

    def take_over(self) -> None:
        """Waits until the shards have loaded this snapshot too. They still keep the last one."""
        table = self._remote[0]
        self._shards.expect(self._lineage, table, self.manifest.tables[table])

    def apply(self, delta: Delta) -> None:
        def without_rows(rows: Rows) -> Rows:
            return Rows(
                rows.slots, {k: v for k, v in rows.entries.items() if k not in REMOTE_COLUMNS}
            )

        tables = {p: without_rows(r) if p in self._remote else r for p, r in delta.tables.items()}
        super().apply(delta._replace(tables=tables))

    def warm_up(self, pairs: bool = False, largest: int = PADDED_SIZES[-1]) -> None:
        super().warm_up(pairs, largest)
        if self._searches_shards:
            for count in recommending.EXCLUDED_SIZES:
                self._slots_to_skip(np.zeros(count, np.int64))

    @property
    def _searches_shards(self) -> bool:
        return self.manifest.index is not None and self.manifest.index.table in self._remote

    def _one_state(self) -> contextlib.AbstractContextManager[Any]:
        """Neither deltas nor other requests may wait for the network."""
        return contextlib.nullcontext()

    def _warm_search(
        self, size: int, excluded: Sequence[int] = recommending.EXCLUDED_SIZES
    ) -> None:
        if not self._searches_shards:
            super()._warm_search(size, excluded)

    def _search(self, query: Array, size: int, exclude: np.ndarray) -> tuple[Any, Any]:
        if not self._searches_shards:
            with self.reading():
                return super()._search(query, size, exclude)
        assert self.manifest.index
        table, skip = self.manifest.index.table, self._slots_to_skip(exclude)
        best = self._shards.search(self._lineage, table, np.asarray(query)[0, 0], size, skip)
        best = best[~np.isin(best, exclude)]  # A shard that is out of step has them elsewhere.
        keys = np.zeros((size, 1), np.int64)
        keys[: len(best), 0] = best
        return keys.view(np.uint32), np.arange(size) < len(best)

    def _slots_to_skip(self, exclude: np.ndarray) -> np.ndarray:
        assert self.manifest.index
        if not len(exclude):
            return np.empty(0, np.int32)
        words, _ = recommending.padded_exclusions(exclude)
        with self.reading() as (_, tables):
            slots = tables[self.manifest.index.table].locate(Int64(words))
        return np.asarray(slots)[: len(exclude)]

    def _dispatch(self, calls: Sequence[tuple[Any, list[np.ndarray]]]) -> list[Sequence[Array]]:
        return [self._score_in_rounds(*call) for call in calls]

    def _score_in_rounds(self, plan: _Plan, inputs: list[np.ndarray]) -> Sequence[Array]:
        programs, paths = plan.programs, iter(plan.tables)
        fetched: list[Fetched] = []
        for program in programs[:-1]:
            with self.reading() as state:
                located = program(*state, inputs, fetched)
            fetched += self._shards.fetch(
                self._lineage,
                [
                    Wanted(path, self.manifest.tables[path], np.asarray(slots), np.asarray(keys))
                    for (slots, keys), path in zip(located, paths, strict=False)
                ],
            )
        with self.reading() as state:
            return programs[-1](*state, inputs, fetched)


def _join(table: Table, ids: Int64, reply: Fetched) -> Lookup:
    """What `Table.read` would return. An item without its row is a miss, features included."""
    slots = table.locate(ids)
    found = (slots >= 0) & reply.valid & (Int64(reply.keys) == ids)
    rows = jnp.where(found[..., None], dequantize(reply.codes, reply.scales), 0)
    features = miss(table.spec, ids.shape).features
    if table.num_features:
        features = Int64(table.take(jnp.where(found, slots, -1))["features"])
    return Lookup(rows, found, features)


def _abstract_reply(shape: tuple[int, ...], dim: int) -> Fetched:
    return Fetched(
        jax.ShapeDtypeStruct((*shape, dim), np.int8),
        jax.ShapeDtypeStruct(shape, np.float32),
        jax.ShapeDtypeStruct((*shape, 2), np.uint32),
        jax.ShapeDtypeStruct(shape, np.bool_),
    )
