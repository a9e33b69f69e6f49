"""One table's changes on the host: the newest contents of each slot, until they are cut."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jmemlayer.deltas import taps
from jmemlayer.deltas.history import History, fingerprints
from jmemlayer.deltas.message import Rows
from jmemlayer.deltas.patching import batch_sizes, in_batches
from jmemlayer.kernels.quantization import quantize_rows
from jmemlayer.table.spec import TableSpec, first_device


class PendingRows:
    """Its buffers follow the number of distinct slots that changed, so the table bounds them."""

    def __init__(self, spec: TableSpec, history: History, fingerprints: np.ndarray) -> None:
        self.spec, self.history = spec, history
        self.fingerprints = fingerprints  # Of the table that all the changes so far add up to.
        # np.zeros takes memory only where it is written.
        self._versions = np.zeros(spec.geometry.capacity, np.int64)
        self._places = np.zeros(spec.geometry.capacity, np.int32)  # In the buffers, from 1.
        self._words = np.empty((0, taps.FEATURES.start + 2 * spec.num_features), np.uint32)
        self._codes, self._scales = np.empty((0, spec.dim), np.int8), np.empty(0, np.float32)
        self.count = 0

    def add(self, records: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
        """Takes the words and rows of `Record`s. An entry never replaces a later one."""
        revisions, sizes = [], []
        for words, _ in records:
            for each in words.reshape(-1, *words.shape[-2:]):
                first = each[0].tolist()
                before, after = (
                    self.history.revision(*first[c]) for c in (taps.BEFORE, taps.AFTER)
                )
                self.history.note(before, after)
                revisions.append(after)
                sizes.append(len(each))
        words, rows = (
            np.concatenate([part.reshape(-1, part.shape[-1]) for part in parts])
            for parts in zip(*records, strict=True)
        )
        live = np.flatnonzero(words[:, taps.SLOT] < len(self._versions))
        slots = words[:, taps.SLOT][live].astype(np.intp)
        versions = np.repeat(revisions, sizes)[live]
        np.maximum.at(self._versions, slots, versions)
        newest = versions == self._versions[slots]
        # Entries that are left with one slot are equal, so either may win.
        chosen, slots = live[newest], slots[newest]
        places = self._reserve(slots)
        self._words[places] = words.take(chosen, axis=0)
        # All are dispatched before any is awaited, since each may queue behind training steps.
        parts = [
            self._quantized(words.take(batch, axis=0), rows.take(batch, axis=0))
            for batch in in_batches(chosen, self.spec)
        ]
        start = 0
        for codes, scales, prints in jax.device_get(parts):
            part, start = slice(start, start + len(codes)), start + len(codes)
            where = places[part]
            self._codes[where], self._scales[where] = codes[: len(where)], scales[: len(where)]
            self.fingerprints[slots[part]] = prints[: len(where)]

    def cut(self) -> Rows:
        """All that is pending."""
        slots = np.sort(self._words[: self.count, taps.SLOT].astype(np.int32))
        order = self._places[slots] - 1
        words = self._words.take(order, axis=0)
        entries: dict[str, Any] = _columns(words) | {
            "rows": self._codes.take(order, axis=0),
            "scales": self._scales[order],
        }
        self._places[slots] = 0
        room, self.count = 2 * self.count, 0
        if len(self._words) > 4 * room:  # Gives back what a backlog took.
            self._resize(room)
        return Rows(slots, entries)

    def warm_up(self) -> None:
        for size in [] if self.spec.frozen else batch_sizes(self.spec):
            words = np.zeros((size, self._words.shape[1]), np.uint32)
            width = self.spec.dim + 4 * self.spec.is_int8
            self._quantized(words, np.zeros((size, width), self.spec.dtype))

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

    def _quantized(self, words: np.ndarray, rows: np.ndarray) -> tuple[jax.Array, ...]:
        """On the kind of device that quantises snapshots, since another may round differently."""
        placement = self.spec.placement
        device = placement.mesh.local_devices[0] if placement else first_device(None)
        return _quantize(words, jax.device_put(rows, device))


@jax.jit
def _quantize(words: jax.Array, rows: jax.Array) -> tuple[jax.Array, ...]:
    """The codes, the scales and the fingerprints."""
    if rows.dtype == np.int8:  # The table has done it.
        codes, scales = rows[:, :-4], jax.lax.bitcast_convert_type(rows[:, -4:], np.float32)
        return codes, scales, fingerprints(_columns(words) | {"rows": codes, "scales": scales})
    return *quantize_rows(rows), fingerprints(_columns(words) | {"rows": rows})


def _columns(words: Any) -> dict[str, Any]:
    """The table's columns that `Record.words` holds."""
    columns = {"tags": words[:, taps.TAG].astype(np.uint16), "keys": words[:, taps.KEY]}
    if num_features := words[:, taps.FEATURES].shape[1] // 2:
        columns["features"] = words[:, taps.FEATURES].reshape(len(words), num_features, 2)
    return columns
