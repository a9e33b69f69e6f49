"""What the Flax layers share: a table held as variables, and a ledger of its pending writes."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import errors, nnx
from jax import Array

from jmemlayer.jax_internals.audit import DroppedWriteError, expect_returned
from jmemlayer.kernels.quantization import round_trip
from jmemlayer.table import allocation, batches, explicit, rehashing
from jmemlayer.table.ids import Int64
from jmemlayer.table.lookups import miss
from jmemlayer.table.results import Lookup, Metrics
from jmemlayer.table.spec import TableSpec
from jmemlayer.table.table import Table
from jmemlayer.table.updates import Rule

_as_served = jax.make_user_context(False)  # Part of jit's cache key, unlike a plain global.


class TableState(nnx.Variable):
    """An array of a table. It is not a `Param`, so optimizers and `grad` leave it alone."""


class TableMetrics(nnx.Variable):
    """The `Metrics` of a layer's last commit, in one array to keep dispatch cheap."""


class _LedgerState(nnx.Variable):
    """Carries a ledger through NNX transforms."""


@dataclasses.dataclass(eq=False)
class Scope:
    """One forward pass. Under "gradient" and "write" layers record writes; under "serve", reads."""

    purpose: Literal["gradient", "write", "serve"]
    recorded: int = 0  # Counted here too, to notice records that a transform has dropped.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ledger:
    """The writes that a layer has recorded in this forward pass, to be committed after it.

    `supplied` has a value to hand back for each record: zeros that will receive a gradient, or the
    rows that a predictor has looked up. It is None until a first trace has found their shapes.
    """

    records: tuple[batches.Batch, ...]
    supplied: tuple[Any, ...] | None
    scope: Scope = dataclasses.field(metadata={"static": True})
    frozen: bool = dataclasses.field(metadata={"static": True})  # This pass must not train it.


class Change(NamedTuple):
    """What a commit or a deletion did to a table."""

    slots: Array  # The slots that changed. The other entries are -1.
    counters_before: Array


# `deltas.collect` sets this to a function that takes a layer's change. If that returns False, the
# change goes to the layer's `on_change` instead.
collector: contextvars.ContextVar[Callable[[TableLayer, Change], bool]] = contextvars.ContextVar(
    "collector", default=lambda layer, change: False
)


class TableLayer(nnx.Module):
    """The base of `MemoryLayer` and `HashEmbedding`. A forward pass never changes its table."""

    def __init__(self, spec: TableSpec, rule: Rule) -> None:
        if spec.is_int8 and rule.computes:
            raise ValueError(
                "an optimizer cannot train int8 rows, since rounding would undo its small steps."
                " Use bfloat16 or float32: dtype='int8' is for a MemoryLayer with no optimizer."
            )
        self.spec, self.rule = spec, rule
        self.declared_spec = spec  # `load` changes `spec`, and this keeps the layer's own options.
        self.arrays = _as_variables(allocation.allocate(spec))
        whole = spec.abstract_arrays()[spec.counters_name].sharding
        self.last_commit = TableMetrics(jnp.zeros(len(Metrics._fields), jnp.float32, device=whole))
        self.ledger: _LedgerState | None = nnx.data(None)
        # Called while a step is traced, with the new table. `load` passes no `Change`.
        self.on_change: Callable[[Table, Change | None], None] | None = nnx.static(None)
        self.deterministic = False  # Set by `eval()` and `train()`.

    def set_view(self, deterministic: bool | None = None, **others: Any) -> dict[str, Any]:
        """Internal: takes part in `nnx.view`.

        Args:
          deterministic: if True, calls outside a training step read the table.
        """
        if deterministic is not None:
            self.deterministic = deterministic
        return others

    @property
    def table(self) -> Table:
        """The layer's `Table`, as it is now."""
        return Table(
            {name: state.get_raw_value() for name, state in self.arrays.items()}, self.spec
        )

    @property
    def metrics(self) -> Metrics:
        """What the last step did to the table, and its occupancy now."""
        packed = zip(Metrics._fields, self.last_commit.get_raw_value(), strict=True)
        last = Metrics(*(v if k == "eviction_age" else v.astype(jnp.int32) for k, v in packed))
        size = self.table.size.astype(jnp.float32)
        return last._replace(occupancy=size / float(self.spec.geometry.capacity))

    def load(self, table: Table) -> None:
        """Replaces the layer's table with `table`, such as one from `restore` or `resize`.

        The table brings its contents, geometry and devices. The layer keeps its eviction, admission
        and optimizer. If the table lacks that optimizer's state, each row's state starts afresh.
        An int8 layer quantises a table of floats.
        """
        self._check_idle("load")
        own = self.declared_spec
        table.spec.check_arrays(table.arrays)
        wanted, given = ((s.dim, s.num_features) for s in (own, table.spec))
        if given != wanted:
            raise ValueError(f"this layer has (dim, num_features) = {wanted}; the table, {given}")
        if own.is_int8 and not table.spec.is_int8:
            table = table.quantize(writable=True)
        spec = dataclasses.replace(table.spec, shares_home=own.shares_home)
        if not spec.frozen:
            if spec.dtype != own.dtype:
                raise ValueError(f"this layer holds {own.dtype}; the table, {spec.dtype}")
            spec = dataclasses.replace(
                spec, eviction=own.eviction, admission=own.admission, state=own.state
            )
        self.spec = spec
        self.arrays = _as_variables(_to_be_returned(rehashing.adapt(table, spec)).arrays)
        if self.on_change is not None:
            self.on_change(self.table, None)

    def read(self, ids: Int64) -> Lookup:
        """Returns the stored row and features of each of `ids`, as serving would see them.

        An ID that is not stored gives zeros and `found=False`. There is no gradient.
        """
        if self.purpose == "serve":
            keys = batches.make_keys(ids)
            supplied = self._record(batches.Batch(keys, {}))
            if supplied is not None:
                return supplied
            return miss(self.spec, keys.shape[:-1])
        lookup = self.table.read(ids)
        if self._rounds_reads:
            return lookup._replace(rows=self._rounded(lookup.rows))
        return lookup

    def delete(self, ids: Int64, *, mask: Any = None, donate: bool = False) -> Array:
        """Removes IDs at once. Call it between steps, and not inside a forward pass.

        Args:
            ids: The IDs, in an array of any shape.
            mask: False for padding.
            donate: Outside `jit`, deletes in place. Any `table` taken earlier is then unusable.

        Returns:
            The slot that each ID had, or -1 if it was not stored.
        """
        self._check_idle("delete")
        before = jnp.copy(self.table.counters)  # It may be donated.
        table, slots = self.table.delete(ids, mask=mask, donate=donate)
        self._changed(table, Change(slots, before))
        return slots

    def commit(self, batch: batches.Batch, *, now: Any, after: Any) -> None:
        """Internal: applies what a forward pass recorded."""
        table, report = self.table.update(batch, self.rule, now=now, after=after)
        self._changed(table, Change(report.changed_slots, self.table.counters))
        self.last_commit.set_raw_value(_packed(report.metrics))

    def clear_metrics(self) -> None:
        """Internal: records a step that left the table alone."""
        self.last_commit.set_raw_value(jnp.zeros_like(self.last_commit.get_raw_value()))

    @property
    def purpose(self) -> str | None:
        """Internal: why the model is being run; "frozen" if this layer is left out of training."""
        if self.ledger is None:
            return None
        ledger = self.ledger.get_raw_value()
        return "frozen" if ledger.frozen else ledger.scope.purpose

    @property
    def _rounds_reads(self) -> bool:
        return _as_served.value and not self.spec.is_int8

    def _rounded(self, rows: Array) -> Array:
        """`rows`, which have no gradient, as an int8 table would return them."""
        has_kernel = self.spec.on_one_cpu and rows.size and explicit.is_whole(rows)
        return self.spec.batch_kernels.round_trip(rows) if has_kernel else round_trip(rows)

    def _record(self, batch: batches.Batch) -> Any:
        """Adds to the ledger, and returns what was supplied for this record, if anything."""
        if self.ledger is None:
            raise DroppedWriteError(
                f"nothing would commit this write to a {type(self).__name__}. Call the model inside"
                " jml.value_and_grad(loss_fn)(model, ...), or jml.committing(fn)(model, ...), as"
                " the first argument; with Linen, their namesakes in jmemlayer.linen. To evaluate,"
                " use .read(ids) or model.eval()."
            )
        ledger = self.ledger.get_raw_value()
        try:
            self.ledger.set_value(dataclasses.replace(ledger, records=(*ledger.records, batch)))
        except errors.TraceContextError as error:
            raise DroppedWriteError(_LOST_IN_TRANSFORM) from error
        ledger.scope.recorded += 1
        return None if ledger.supplied is None else ledger.supplied[len(ledger.records)]

    def _changed(self, table: Table, change: Change) -> None:
        self._store(_to_be_returned(table))
        if not collector.get()(self, change) and self.on_change is not None:
            self.on_change(self.table, change)

    def _store(self, table: Table) -> None:
        for name, array in table.arrays.items():
            if self.arrays[name].get_raw_value() is not array:
                self.arrays[name].set_value(array)

    def _check_idle(self, method: str) -> None:
        if self.ledger is not None:
            raise RuntimeError(f"call {method}() before or after the forward pass, not inside it")


_LOST_IN_TRANSFORM = (
    "a layer was called inside a transform that cannot hand back what it recorded. Pass the module"
    " as an argument to nnx.remat or nnx.jit, instead of closing over it or using jax.checkpoint"
    " or jax.jit; and call the layer outside scan, vmap, cond and Linen's lifted transforms, on IDs"
    " of any shape."
)


def as_served() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which reads are rounded to int8, as they are in serving.

    Use it to compute the served loss during training. It rounds only the rows that are read.

    Example:
        >>> import jmemlayer as jml
        >>> cache, ids = jml.MemoryLayer(capacity=100, dim=2), jml.int64([7])
        >>> jml.committing(jml.MemoryLayer.write)(cache, ids, jnp.array([[127.0, 1.25]]))
        >>> with jml.as_served():
        ...     cache.read(ids).rows.tolist()
        [[127.0, 1.0]]
    """
    return _as_served(True)


def table_layers(model: Any) -> dict[str, TableLayer]:
    """Each `MemoryLayer` and `HashEmbedding` of `model`, once, by its path."""
    found = ((path, node) for path, node in nnx.iter_graph(model) if isinstance(node, TableLayer))
    return {"/".join(map(str, path)): layer for path, layer in found}


def layer_at(model: Any, path: str) -> TableLayer:
    """`table_layers(model)[path]`. It is much faster for a path of attributes or dict keys."""
    node = model
    for name in path.split("/"):
        node = node.get(name) if isinstance(node, Mapping) else getattr(node, name, None)
    return node if isinstance(node, TableLayer) else table_layers(model)[path]


@contextlib.contextmanager
def recording(
    model: Any, scope: Scope, supplied: Sequence[Any] | None = None, frozen: Container[int] = ()
) -> Iterator[list[tuple[batches.Batch, ...]]]:
    """Opens the ledgers of `model`. At the end, the yielded list has each layer's records.

    `supplied` has each layer's values to hand back, and `frozen` the positions of some layers.
    """
    layers = list(table_layers(model).values())
    tables = [layer.table for layer in layers]
    for layer in layers:
        layer._check_idle("jml.value_and_grad")
    for index, layer in enumerate(layers):
        values = supplied[index] if supplied else None
        layer.ledger = _LedgerState(Ledger((), values, scope, index in frozen))
    records: list[tuple[batches.Batch, ...]] = []
    try:
        yield records
        records += [layer.ledger.get_raw_value().records for layer in layers]  # type: ignore[union-attr]
    finally:
        for layer, table in zip(layers, tables, strict=True):
            layer.ledger = nnx.data(None)
            layer._store(table)  # What comes back from a remat is equal, but may be a copy.
    if sum(map(len, records)) != scope.recorded:
        raise DroppedWriteError(_LOST_IN_TRANSFORM)


@jax.jit
def _packed(metrics: Metrics) -> Array:
    return jnp.stack([value.astype(jnp.float32) for value in metrics])


def _to_be_returned(table: Table) -> Table:
    return Table(table.arrays | {"tags": expect_returned(table.arrays["tags"])}, table.spec)


def _as_variables(arrays: dict[str, Array]) -> nnx.Dict:
    return nnx.Dict({name: TableState(array) for name, array in sorted(arrays.items())})
