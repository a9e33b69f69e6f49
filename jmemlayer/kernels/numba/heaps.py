"""The best k scores so far, as a heap of int64 ranks with the worst at its root."""

from __future__ import annotations

from typing import Any

import numpy as np

from jmemlayer.kernels.numba.intrinsics import inlined, load, store

_LAST_SLOT = 2**31 - 1


@inlined
def _ordered(bits: int) -> int:
    """Turns a float's bits into an integer of the same order, and back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@inlined
def rank_of(score: Any, slot: int) -> Any:
    """It rises with the score, and among equal scores it falls with the slot."""
    bits = np.float32(score + np.float32(0)).view(np.int32)  # The sum makes 0.0 of -0.0.
    return _ordered(np.int64(bits)) << 32 | _LAST_SLOT - slot


@inlined
def score_of(rank: int) -> Any:
    return np.int32(_ordered(rank >> 32)).view(np.float32)


@inlined
def slot_of(rank: int) -> Any:
    return np.int32(_LAST_SLOT - (rank & 0xFFFFFFFF))


@inlined
def clear(heap: int, size: int) -> None:
    for place in range(size):
        store(heap, place, rank_of(np.float32(-np.inf), -1))


@inlined
def worst(heap: int) -> Any:
    return load(np.int64, heap, 0)


@inlined
def replace_worst(heap: int, size: int, rank: int) -> None:
    place, child = 0, 1
    while child < size:
        other = min(child + 1, size - 1)
        left, right = load(np.int64, heap, child), load(np.int64, heap, other)
        if rank <= min(left, right):
            break
        store(heap, place, min(left, right))
        place = child + (right < left)
        child = 2 * place + 1
    store(heap, place, rank)
