"""One table's changes on the host: the newest contents of each slot, until they are cut."""

from collections.abc import Sequence

import jax
import numpy as np

from jmemlayer.deltas import taps
from jmemlayer.deltas.message import Rows
from jmemlayer.deltas.patching import batch_sizes, in_batches
from jmemlayer.kernels.quantization import quantize_rows
from jmemlayer.table.geometry import DELETED_TAG, FIRST_TAG
from jmemlayer.table.spec import TableSpec, first_device

_REORDERING = 2**16  # A write that arrives later than this many others belongs to another history.
_quantize = jax.jit(quantize_rows)


class History:
    """Checks that the table's writes each arrive once, in whatever order.

    They do not if a checkpoint is restored, if a copy of the model trains too, or if a step's
    changes are dropped. Deltas then no longer add up to the table.
    """

    def __init__(self, writes: int) -> None:
        self.newest = self._oldest = writes
        self.broken: str | None = None
        self._missing: set[int] = set()
        self._stored = np.full(_REORDERING, -1)  # The recent writes that stored something.

    def unwrap(self, counter: int) -> int:
        """The number of a write, from the table's 32-bit counter."""
        return self.newest + (counter - self.newest + 2**31) % 2**32 - 2**31

    def note(self, write: int, stores: bool) -> None:
        """A deletion, or a batch of padding, has the number of the write before it."""
        repeated = write == self._oldest or self._stored[write % _REORDERING] == write
        if abs(write - self.newest) >= _REORDERING or write < self._oldest or (stores and repeated):
            self.broken = "was replaced, or written by two copies of the model"
            return
        if stores:
            self._stored[write % _REORDERING] = write
        self._missing.update(range(self.newest + 1, write))
        self._missing.discard(write)
        self.newest = max(self.newest, write)

    def expect(self, writes: int, seen_before: int) -> None:
        """The table was found at `writes`, after `seen_before` had arrived."""
        if writes < seen_before:
            self.broken = "went back to an earlier state"
        elif writes > self.newest or min(self._missing, default=writes + 1) <= writes:
            self.broken = (
                "has writes that were not captured (create the Streamer before nnx.split, and"
                " hand over all that collect() gathers)"
            )


class PendingRows:
    """Its memory follows the number of distinct slots that changed, so the table bounds it."""

    def __init__(self, spec: TableSpec, writes: int) -> None:
        self._spec, self.history = spec, History(writes)
        # np.zeros takes memory only where it is written.
        self._versions = np.zeros(spec.geometry.capacity, np.int64)
        self._places = np.zeros(spec.geometry.capacity, np.int32)  # In the buffers, from 1.
        self._words = np.empty((0, taps.FEATURES.start + 2 * spec.num_features), np.uint32)
        self._codes, self._scales = np.empty((0, spec.dim), np.int8), np.empty(0, np.float32)
        self.count = 0

    def add(self, records: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
        """Takes the words and rows of `Record`s. An entry never replaces a later one."""
        numbers, sizes = [], []
        for words, _ in records:
            for each in words.reshape(-1, *words.shape[-2:]):
                numbers.append(self.history.unwrap(int(each[0, taps.WRITE])))
                sizes.append(len(each))
                self.history.note(numbers[-1], each[:, taps.TAG].max() >= FIRST_TAG)
        words, rows = (
            np.concatenate([part.reshape(-1, part.shape[-1]) for part in parts])
            for parts in zip(*records, strict=True)
        )
        live = np.flatnonzero(words[:, taps.SLOT] < len(self._versions))
        slots = words[:, taps.SLOT][live].astype(np.intp)
        # A deletion does not advance the counter: it follows the write whose number it has.
        versions = (2 * np.repeat(numbers, sizes) + (words[:, taps.TAG] == DELETED_TAG))[live]
        np.maximum.at(self._versions, slots, versions)
        newest = versions == self._versions[slots]
        # Entries that are left with one slot are equal, so either may win.
        chosen, places = live[newest], self._reserve(slots[newest])
        self._words[places] = words.take(chosen, axis=0)
        # All are dispatched before any is awaited, since each may queue behind training steps.
        parts = [self._quantized(rows.take(b, axis=0)) for b in in_batches(chosen, self._spec)]
        for codes, scales in jax.device_get(parts):
            where, places = places[: len(codes)], places[len(codes) :]
            self._codes[where], self._scales[where] = codes[: len(where)], scales[: len(where)]

    def cut(self) -> Rows:
        """All that is pending."""
        slots = np.sort(self._words[: self.count, taps.SLOT].astype(np.int32))
        order = self._places[slots] - 1
        words = self._words.take(order, axis=0)
        entries: dict[str, np.ndarray] = {
            "tags": words[:, taps.TAG].astype(np.uint16),
            "keys": words[:, taps.KEY],
            "rows": self._codes.take(order, axis=0),
            "scales": self._scales[order],
        }
        if self._spec.num_features:
            entries["features"] = words[:, taps.FEATURES].reshape(len(words), -1, 2)
        self._places[slots] = 0
        room, self.count = 2 * self.count, 0
        if len(self._words) > 4 * room:  # Gives back what a backlog took.
            self._resize(room)
        return Rows(slots, entries)

    def warm_up(self) -> None:
        for size in batch_sizes(self._spec):
            self._quantized(np.zeros((size, self._spec.dim), self._spec.dtype))

    def _reserve(self, slots: np.ndarray) -> np.ndarray:
        new = slots[self._places[slots] == 0]
        marks = np.arange(len(new), dtype=np.int32)
        self._places[new] = marks
        new = new[self._places[new] == marks]  # Distinct, with no sort.
        total = self.count + len(new)
        if total > len(self._words):
            self._resize(min(2 * total, len(self._places)))
        self._places[new] = np.arange(self.count, total) + 1
        self.count = total
        return self._places[slots].astype(np.intp) - 1

    def _resize(self, size: int) -> None:
        def resized(old: np.ndarray) -> np.ndarray:
            new = np.empty((size, *old.shape[1:]), old.dtype)
            new[: self.count] = old[: self.count]
            return new

        self._words = resized(self._words)
        self._codes, self._scales = resized(self._codes), resized(self._scales)

    def _quantized(self, rows: np.ndarray) -> tuple[jax.Array, jax.Array]:
        """On the kind of device that quantises snapshots, since another may round differently."""
        placement = self._spec.placement
        device = placement.mesh.local_devices[0] if placement else first_device(None)
        return _quantize(jax.device_put(rows, device))
