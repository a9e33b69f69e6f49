"""One table's changes on the host: the newest contents of each slot, until they are cut."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jmemlayer.deltas import taps
from jmemlayer.deltas.history import History, fingerprints
from jmemlayer.deltas.message import Rows
from jmemlayer.deltas.patching import fitting_size
from jmemlayer.jax_internals import queues, trace_cache
from jmemlayer.kernels.quantization import quantize_rows
from jmemlayer.table.spec import TableSpec, first_device

_BATCH_SIZES = 128, 4096  # The quantiser is compiled for each.


class PendingRows:
    """Keeps one entry for each slot that changed, so a backlog never outgrows the table."""

    def __init__(self, spec: TableSpec, history: History, fingerprints: np.ndarray) -> None:
        self.spec, self.history = spec, history
        self.fingerprints = fingerprints  # Of the table that all the changes so far add up to.
        # np.zeros takes memory only where it is written.
        self._versions = np.zeros(spec.geometry.capacity, np.int64)
        self._places = np.zeros(spec.geometry.capacity, np.int32)  # In the buffers, from 1.
        self._words = np.empty((0, taps.FEATURES.start + 2 * spec.num_features), np.uint32)
        self._codes, self._scales = np.empty((0, spec.dim), np.int8), np.empty(0, np.float32)
        self._sizes = [fitting_size(size, spec) for size in _BATCH_SIZES]
        # The kind of device that quantises snapshots, since another may round differently.
        self._device = (
            spec.placement.mesh.local_devices[0] if spec.placement else first_device(None)
        )
        self.count = 0

    def add(self, records: Sequence[tuple[np.ndarray, np.ndarray]]) -> Callable[[], None]:
        """Takes the words and rows of `Record`s. An entry never replaces a later one.

        The device quantises the rows meanwhile. Call the function that is returned before any other
        method: it waits for them.
        """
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
        all_words, all_rows = (list(map(_flat, parts)) for parts in zip(*records, strict=True))
        slots = np.concatenate([words[:, taps.SLOT] for words in all_words], dtype=np.intp)
        live = np.flatnonzero(slots < len(self._versions))
        slots = slots[live]
        versions = np.repeat(revisions, sizes)[live]
        np.maximum.at(self._versions, slots, versions)
        newest = versions == self._versions[slots]
        # If two of these have one slot they are equal, so it does not matter which is kept.
        chosen, slots = live[newest], slots[newest]
        places = self._reserve(slots)
        starts = np.cumsum([0, *map(len, all_words)])
        (small, large), start, parts = self._sizes, 0, []
        while start < len(chosen):
            size = large if 4 * (len(chosen) - start) > large else small
            part, start = slice(start, start + size), start + size
            words, rows = (_gathered(x, starts, chosen[part], size) for x in (all_words, all_rows))
            self._words[places[part]] = words[: len(places[part])]
            parts.append((places[part], slots[part], self._quantized(words, rows)))

        def finish() -> None:
            for where, their_slots, results in parts:
                codes, scales, prints = (np.asarray(array)[: len(where)] for array in results)
                self._codes[where], self._scales[where] = codes, scales
                self.fingerprints[their_slots] = prints

        return finish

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
        for size in [] if self.spec.frozen else self._sizes:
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
        with jax.default_device(self._device), queues.aside():
            return _quantize(words, rows)


def _flat(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, array.shape[-1])


def _gathered(
    parts: Sequence[np.ndarray], starts: np.ndarray, chosen: np.ndarray, size: int
) -> np.ndarray:
    """The `chosen` rows, in ascending order, of `parts` as if they were joined; and then zeros.

    `starts` has the number of each part's first row, and then the total.
    """
    gathered = np.empty((size, parts[0].shape[1]), parts[0].dtype)
    gathered[len(chosen) :] = 0
    bounds = np.searchsorted(chosen, starts)
    for n in np.flatnonzero(np.diff(bounds)).tolist():
        own = slice(bounds[n], bounds[n + 1])
        # In any other mode, NumPy would gather into a buffer and copy that.
        parts[n].take(chosen[own] - starts[n], axis=0, out=gathered[own], mode="clip")
    return gathered


@trace_cache.Program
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
