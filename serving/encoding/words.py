"""Splits text into words, and gives each word a 64-bit key.

These rules decide the stored tokens, so they are part of the artifact's format:

- A word is a run of letters, digits and combining marks.
- In a script that does not put spaces between words, each pair of neighbouring characters stands
  for a word, so that `東京タワー` shares `東京` with `東京駅`.
- A word's key is the sum of its code points, each times a constant for its position, modulo 2^64.

A whole column is processed as one array of code points. That is several times faster than a regular
expression over Unicode's classes, which would also be compiled again for each request.
"""

from __future__ import annotations

import functools
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jmemlayer.serving.encoding.ragged import Ragged, spans
from jmemlayer.serving.id_rules import hash_text

MAX_CHARACTERS = 2048  # Only this much of a cell is read.

BREAK, SPACED, UNSPACED = range(3)  # The classes of characters.
_UNSPACED_RANGES = (
    (0x0E00, 0x109F),  # Thai, Lao, Tibetan and Myanmar
    (0x1780, 0x17FF),  # Khmer
    (0x3000, 0x9FFF),  # Kana and Han
    (0xAC00, 0xD7FF),  # Hangul, which attaches particles to its words
    (0xF900, 0xFAFF),  # Han
    (0x20000, 0x3FFFF),  # Han
)
_POSITIONS = np.array([hash_text(f"letter:{place}") | 1 for place in range(MAX_CHARACTERS)])
_CELLS_AT_ONCE = 2048  # Keeps the temporaries small.


def split_words(text: pa.Array) -> Ragged:
    """Returns the keys of each cell's words, in order. Letter case must be folded beforehand.

    >>> split_words(pa.array(["old, old town", None, "東京駅"])).counts.tolist()
    [3, 0, 2]
    """
    starts = range(0, max(len(text), 1), _CELLS_AT_ONCE)
    parts = (_split(text[start : start + _CELLS_AT_ONCE]) for start in starts)
    return Ragged(*map(np.concatenate, zip(*parts, strict=True)))


def characters(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Returns the cells' code points, with a break around each cell, and where each cell ends."""
    cut = pc.utf8_slice_codeunits(text, 0, MAX_CHARACTERS).fill_null("")
    joined = pc.binary_join(pa.ListArray.from_arrays([0, len(cut)], cut), " ")[0].as_py()
    codes = np.frombuffer(f" {joined} ".encode("utf-32-le"), np.uint32)
    return codes, np.cumsum(pc.utf8_length(cut).to_numpy() + 1)


def classify(codes: np.ndarray) -> np.ndarray:
    """Returns `BREAK`, `SPACED` or `UNSPACED` for each code point."""
    return _classes().take(codes, mode="clip")


def _split(text: pa.Array) -> Ragged:
    codes, ends = characters(text)
    classes = classify(codes)
    runs = np.flatnonzero(classes[1:] != classes[:-1]) + 1
    starts, lengths = runs[:-1], np.diff(runs)
    starts, lengths = (array[classes[starts] != BREAK] for array in (starts, lengths))
    if (paired := (classes[starts] == UNSPACED) & (lengths > 1)).any():
        words = np.where(paired, lengths - 1, 1)
        starts, lengths = spans(starts, words), np.repeat(np.where(paired, 2, lengths), words)
    places = spans(np.zeros_like(starts), lengths)
    terms = codes[np.repeat(starts, lengths) + places] * _POSITIONS[places]
    keys = np.add.reduceat(terms, np.cumsum(lengths) - lengths)
    return Ragged(keys, np.diff(np.searchsorted(starts, ends), prepend=0))


@functools.cache
def _classes() -> np.ndarray:
    classes = np.zeros(0x40001, np.uint8)  # The last entry stands for all higher code points.
    classes[:0x20000] = [unicodedata.category(chr(code))[0] in "LMN" for code in range(0x20000)]
    classes[0x20000:-1] = SPACED
    classes[0xFE00:0xFE10] = BREAK  # The marks that follow emoji.
    for first, last in _UNSPACED_RANGES:
        classes[first : last + 1] *= UNSPACED
    return classes
