"""Fits a followed column again when what comes shows that its feature no longer suits it."""

import dataclasses
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from jmemlayer.serving.encoding import cells
from jmemlayer.serving.encoding.features import MAX_LIST_LENGTH, Feature
from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.data import kinds
from jmemlayer.trainers.data.catalogue import record_name
from jmemlayer.trainers.data.features import (
    TELLING_CELLS,
    TELLING_VECTORS,
    count_lengths,
    fit_feature,
    list_length,
    with_room,
)
from jmemlayer.trainers.data.numbers import as_requested
from jmemlayer.trainers.data.sources import Source
from jmemlayer.trainers.data.times import ALWAYS

_LOG = logging.getLogger("jmemlayer")


class OpenColumns:
    """Watches the columns of one followed source.

    A column that began with few values is open: every value is kept, and the column is fitted to
    them again as more come. It is settled once it has `TELLING_CELLS` values, so little is ever
    held. After that only a list can change, by growing longer.

    Args:
        stored: What `to_json` returned.
    """

    def __init__(self, stored: Any = None) -> None:
        # By column, each value under its record's name; or in the events, under its position.
        self._values: dict[str, dict[str, str]] = {
            column: {str(name): value for name, value in values}
            for column, values in (stored or {}).items()
        }
        self._changed: set[str] = set()
        self._unmeasured: list[Any] = []
        self._lengths: dict[str, np.ndarray] = {}  # By list column, how many cells have each.
        self._of_items = False

    def watch(self, name: str, sample: cells.Values) -> None:
        """Leaves a column open, if the `sample` to which it was fitted is small."""
        column = cells.as_arrow(sample).drop_null()
        if len(column) >= TELLING_VECTORS and kinds.vector_length(name, column):
            return
        if len(cells.as_feature_text(column).drop_null()) < TELLING_CELLS:
            self._values[name] = {}

    def note(self, columns: Any, keys: Any = None, times: Any = ALWAYS) -> None:
        """Takes the cells of good records, by column, for the next `revise`."""
        self._unmeasured.append(columns)
        self.keep(columns, keys, times)

    def keep(self, columns: Any, keys: Any = None, times: Any = ALWAYS) -> None:
        """Keeps the open columns' cells. A record replaces one with the same key and time."""
        self._of_items = keys is not None
        for column, values in self._values.items():
            text = cells.as_text(columns[column])
            filled = cells.flags(cells.as_feature_text(text).is_valid())
            if keys is None:
                numbered = enumerate(text.filter(filled).to_pylist(), len(values))
                values.update((str(place), value) for place, value in numbered)
            else:
                pairs = np.stack(np.broadcast_arrays(keys, times), axis=1).tolist()
                names = itertools.starmap(record_name, pairs)
                for name, value, is_filled in zip(names, text.to_pylist(), filled, strict=True):
                    values.pop(name, None)
                    if is_filled:
                        values[name] = value
            self._changed |= {column} if filled.any() else set()

    def revise(
        self, features: Sequence[Feature], source: Source, settings: Settings
    ) -> Iterator[tuple[Feature, dict[str, str]]]:
        """The `features` that new values have changed, each with its values if it was open."""
        changed, self._changed = self._changed, set()
        unmeasured, self._unmeasured = self._unmeasured, []
        for old in features:
            declared, values = settings.kind_of(old.name), self._values.get(old.name, {})
            new = old
            if old.name in changed:
                new = self._refitted(old, source, declared)
            elif old.kind == "list" and unmeasured:
                new = self._lengthened(old, unmeasured, bool(declared))
            if new != old:
                yield new, values

    def to_json(self) -> Any:
        return {name: list(values.items()) for name, values in self._values.items()}

    def _refitted(self, old: Feature, source: Source, declared: str | None) -> Feature:
        values = self._values[old.name]
        text = pa.array(values.values(), pa.string())
        try:
            new, notes = fit_feature(old.name, text, [text], source, declared)
            self._check(new, values)
        except ValueError as error:
            del self._values[old.name]
            _LOG.warning("Column %r stays %s: %s", old.name, old.kind, error)
            return old
        if len(values) >= TELLING_CELLS or new.center:
            del self._values[old.name]
            for note in notes:
                _LOG.warning("%s", note)
        if old.rules == 1:
            new = dataclasses.replace(new, rules=1, fold_case=False)
        if old.kind == new.kind == "list":  # It keeps the room that it had.
            new = dataclasses.replace(new, length=max(old.length, with_room(new.length)))
        if old.kind == new.kind == "vector" and (old.center or not new.center):
            return old
        return old if _reads_alike(old, new, text) else new

    def _check(self, feature: Feature, values: dict[str, str]) -> None:
        """Drops the items' `values` that `feature` cannot read. Events must all stay readable."""
        while True:
            try:
                feature.arrays(as_requested(feature, list(values.values())))
            except cells.CellError as error:
                if not self._of_items or feature.kind != "vector":
                    raise
                _LOG.warning("Column %r: %s, so it counts as empty.", feature.name, error.cause)
                for name in np.array(list(values))[error.rows].tolist():
                    del values[name]
            else:
                return

    def _lengthened(self, old: Feature, parts: Sequence[Any], declared: bool) -> Feature:
        before = self._lengths.get(old.name, count_lengths(old, []))
        counts = sum((count_lengths(old, columns[old.name]) for columns in parts), before)
        self._lengths[old.name], needed = counts, list_length(counts, keep_outliers=declared)
        length = with_room(needed) if needed > old.length else old.length
        if counts[length + 1 :].any() and not before[length + 1 :].any():
            cause = "" if length == MAX_LIST_LENGTH else " unless more such lists come"
            _LOG.warning(
                "Column %r: a list is cut to its first %d members%s.", old.name, length, cause
            )
        return dataclasses.replace(old, length=length)


def _reads_alike(old: Feature, new: Feature, text: pa.Array) -> bool:
    """Whether a change would only rebuild the model, and give every value the token that it has."""
    simplified = old.kind == "integer" and new.kind == "category"
    recased = not old.is_list and dataclasses.replace(old, fold_case=new.fold_case) == new
    if old == new or not (simplified or recased):
        return False
    return np.array_equal(old.members(text).tokens, new.members(text).tokens)
