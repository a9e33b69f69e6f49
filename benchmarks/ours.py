"""jmemlayer's side of each operation: public, jitted calls, waited for."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import workloads
from flax import nnx

import jmemlayer as jml
from jmemlayer.kernels.xla import finite_rows
from jmemlayer.table import allocation
from jmemlayer.table.shard import Shard

_FILL_BATCH = 2**16


def fill(table, ids):
    for start in range(0, len(ids), _FILL_BATCH):
        positions = np.arange(start, start + _FILL_BATCH)
        part = ids.take(positions, mode="clip")
        rows = workloads.rows_for(part, table.dim)
        table, _ = table.write(part, rows, mask=positions < len(ids), donate=True)
        jax.block_until_ready(table)
    return table


@functools.lru_cache(1)
def filled(capacity, dim, load):
    """Filled without eviction, as the peer has to be, and then switched to LRU."""
    table = jml.Table.create(capacity, dim, eviction=None, max_probe=workloads.MAX_PROBE)
    table = fill(table, workloads.candidates(capacity, load))
    return jml.Table(table.arrays, dataclasses.replace(table.spec, eviction=jml.LRU()))


class Side:
    def __init__(self, case):
        self.case, self.table = case, filled(*case.table)

    def ids(self, ids):
        return jax.device_put(jml.int64(ids))

    def rows(self, rows):
        return jnp.asarray(rows)

    def holds(self, ids):
        return np.asarray(self.table.locate(ids)) >= 0

    def stored(self, ids):
        return np.asarray(self.table.read(ids).rows)

    def own(self):
        """A copy to donate, in memory like that of a table that was created or restored."""
        arrays = jax.block_until_ready(jax.tree.map(jnp.copy, self.table.arrays))
        self.table = jml.Table(allocation.on_huge_pages(arrays), self.table.spec)


class Locate(Side):
    _locate = staticmethod(jax.jit(jml.Table.locate))

    def __call__(self, ids):
        return self._locate(self.table, ids).block_until_ready()

    def ids_at(self, slots):
        return np.asarray(jml.Int64(self.table.take(slots)["keys"]))


class Read(Side):
    _read = staticmethod(jax.jit(jml.Table.read))

    def __init__(self, case):
        super().__init__(case)
        self.table = self.table.quantize()
        allocation.on_huge_pages(self.table.arrays)  # As a predictor's, or a restored one.

    def __call__(self, ids):
        return self._read(self.table, ids).rows.block_until_ready()


def least_write(table, ids, rows):
    """A floor for `write` under JAX: no deduplication, insertion or eviction, and a sham report.

    It finds the slots, checks that the rows are finite, and stores rows and stamps.
    """
    shard = Shard(table.spec, table.arrays)
    slots, found, _, tags = shard.locate(ids.words)
    slots = jnp.where(finite_rows(rows), slots, -1)
    shard.scatter("rows", slots, rows)
    shard.scatter("stamps", slots, tags)
    scalars = jml.Metrics(*slots[: len(jml.Metrics._fields)])
    report = jml.WriteReport(found, slots, ~found, jml.Int64(~ids.words), ~slots, scalars)
    return jml.Table(shard.columns, table.spec), report


class Write(Side):
    def __init__(self, case, floor=False):
        super().__init__(case)
        self._write = jax.jit(least_write if floor else jml.Table.write, donate_argnums=0)
        self.own()

    def __call__(self, batch):
        self.table, report = self._write(self.table, *batch)
        report.written.block_until_ready()


class LayerStep(Side):
    """The step of a model that is one layer, and a loss that is as cheap as can be."""

    def __init__(self, case, layer, loss):
        super().__init__(case)
        self.own()
        layer.load(self.table)
        self.graph, self.state = nnx.split(layer)

        def step(state, ids, rows):
            layer = nnx.merge(self.graph, state)
            jml.value_and_grad(loss)(layer, ids, rows)
            return nnx.state(layer)

        # Flat leaves, because jit flattens a `State` in Python.
        self.leaves, self.tree = jax.tree.flatten(self.state)
        self.step = jax.jit(
            lambda leaves, *batch: jax.tree.leaves(step(self.tree.unflatten(leaves), *batch)),
            donate_argnums=0,
        )

    def __call__(self, batch):
        self.leaves = self.step(self.leaves, *batch)
        self.leaves[0].block_until_ready()

    def stored(self, ids):
        return np.asarray(nnx.merge(self.graph, self.tree.unflatten(self.leaves)).read(ids).rows)


def memory_layer_step(case):
    layer = jml.MemoryLayer(8, case.dim)
    return LayerStep(case, layer, lambda layer, ids, rows: layer(ids, rows).sum())


def adagrad_step(case):
    layer = jml.HashEmbedding(8, case.dim, optimizer=optax.adagrad(0.1, 0.0, 1e-10))
    return LayerStep(case, layer, lambda layer, ids, rows: (layer(ids) * rows).sum())
