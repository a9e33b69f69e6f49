"""Remembers the tokens of values that requests have sent, since the same ones keep coming.

Reading a column through Arrow has a fixed cost of a few hundred microseconds, which is nothing for
a file but is much of the time that a request may take.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from jmemlayer.serving.encoding.cells import are_plain
from jmemlayer.serving.encoding.ragged import Ragged

_MOST_ENTRIES = 2**17
_LONGEST_ENTRY = 128  # In characters.
_EDGE = "\0"  # Marks a piece that begins or ends its cell, where `null` or a newline is special.


class Memo:
    """A bounded cache in front of the functions that turn cells into tokens.

    Any number of threads may call it.

    Args:
        read: Gives the tokens of each of some cells.
        read_plain: Gives the token of each of some cells that `are_plain`, much faster.
        separators: The characters at which a list's cell is cut into pieces, which are remembered
            one by one. With none, whole cells are.
    """

    def __init__(
        self,
        read: Callable[[pa.Array], Ragged],
        read_plain: Callable[[list[str]], np.ndarray],
        separators: str = "",
    ) -> None:
        self._read, self._read_plain, self._separators = read, read_plain, separators
        self._tokens: dict[str, int] = {}  # 0 stands for no token.

    def members(self, cells: list[str]) -> Ragged | None:
        """Returns what `read` would, or None if the cells are too unusual to remember."""
        pieces, firsts = self._split(cells) if self._separators else (cells, None)
        if firsts is not None and len(firsts) != len(cells):  # A cell holds an `_EDGE`.
            return None
        try:
            tokens = np.fromiter(map(self._tokens.__getitem__, pieces), np.int64, len(pieces))
        except KeyError:
            if (known := self._learn(pieces)) is None:
                return None
            tokens = np.fromiter(map(known.__getitem__, pieces), np.int64, len(pieces))
        present = tokens != 0
        counts = present.astype(np.int64)
        return Ragged(
            tokens[present], counts if firsts is None else np.add.reduceat(counts, firsts)
        )

    def _split(self, cells: list[str]) -> tuple[list[str], np.ndarray]:
        """The pieces of all the cells, and the place of each cell's first."""
        joined = f"{_EDGE}{f'{_EDGE},{_EDGE}'.join(cells)}{_EDGE}"
        for separator in self._separators:
            joined = joined.replace(separator, ",")
        text = np.frombuffer(f",{joined}".encode(), np.uint8)
        starts = np.flatnonzero(text == ord(_EDGE))[::2]
        return joined.split(","), np.searchsorted(np.flatnonzero(text == ord(",")), starts) - 1

    def _learn(self, pieces: list[str]) -> dict[str, int] | None:
        # A full dictionary is replaced and not emptied, since another thread may be reading it.
        known = self._tokens if len(self._tokens) < _MOST_ENTRIES else {}
        new = list(set(pieces).difference(known))
        if max(map(len, new), default=0) > _LONGEST_ENTRY:
            return None
        bare = [piece.strip(_EDGE) for piece in new] if self._separators else new
        try:
            if are_plain(bare):
                ids = self._read_plain(bare)
            else:
                lists = self._read(pa.array(map(self._as_cell, new), pa.string()))
                if lists.counts.max() > 1:
                    return None
                ids = lists.padded(1)[0][:, 0]
        except ValueError:  # The error must name the row, which only a whole column shows.
            return None
        known.update(zip(new, ids.tolist(), strict=True))
        self._tokens = known
        return known

    def _as_cell(self, piece: str) -> str:
        """Builds a cell around `piece` that gives it the same token as its real cell would."""
        if not self._separators:
            return piece
        if piece == _EDGE:
            return ""
        return (
            "," * (not piece.startswith(_EDGE))
            + piece.strip(_EDGE)
            + "," * (not piece.endswith(_EDGE))
        )
