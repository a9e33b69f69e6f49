"""Builds a catalogue from the records that its source holds at the start of a run."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from jmemlayer.serving.encoding import cells
from jmemlayer.serving.encoding.features import Feature, canonical_name
from jmemlayer.storage.processes import Arrays
from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.data import validation
from jmemlayer.trainers.data.catalogue import Catalogue, CatalogueParser, joined, last_of_each
from jmemlayer.trainers.data.events import joined_cells
from jmemlayer.trainers.data.features import (
    SAMPLE_ROWS,
    TELLING_CELLS,
    fit_feature,
    inherit,
    refuse_wide_vectors,
    sample_stride,
)
from jmemlayer.trainers.data.past_records import in_order
from jmemlayer.trainers.data.records import Records
from jmemlayer.trainers.data.revising import OpenColumns
from jmemlayer.trainers.data.sources import Source
from jmemlayer.trainers.data.times import NEVER
from jmemlayer.trainers.errors import InputError

_SAMPLE_BYTES = 2**24


class Listing:
    """A catalogue's first records, whose IDs and times are checked before features are fitted.

    With `last_only`, an ID's last record replaces its others whatever their times.
    """

    def __init__(
        self,
        source: Source,
        parser: CatalogueParser,
        open_columns: OpenColumns | None = None,
        last_only: bool = False,
    ) -> None:
        self._open_columns = open_columns or OpenColumns()
        self.source, self._parser = source, parser
        self.notes: list[str] = []
        # A Python source may never end, and a tower cannot be built before its columns show.
        opening: list[Records] = []
        for records in source.opening(math.inf if source.is_files else SAMPLE_ROWS, True):
            validation.refuse_totals(records, parser.ids.column)
            if not opening:
                refuse_wide_vectors(records, records.columns.column_names)
            opening.append(records)
        good = list(source.sift(opening, lambda records: (records, parser.parse(records))))
        if not (good or source.followed):
            raise InputError(f"{source.path}: has a header and no rows")
        self._records = [records for records, _ in good]
        parsed = joined([parsed for _, parsed in good]) or Catalogue().records()
        if last_only:
            last = np.isin(np.arange(len(parsed["keys"])), last_of_each(parsed["keys"]))
            masks = np.split(last, np.cumsum([len(records) for records in self._records])[:-1])
            self._records = [x.where(mask) for x, mask in zip(self._records, masks, strict=True)]
            parsed = {name: array[last] for name, array in parsed.items()}
        self._keys, rows = np.unique(parsed["keys"], return_inverse=True)
        # The records that count, in an order that does not depend on the file's.
        self._kept = last_of_each(in_order(rows, parsed["arrival"]))
        self._times = parsed["arrival"][self._kept]
        if (repeated := len(rows) - len(self._kept)) and not source.followed:
            place = f"{source.path}: column {parser.ids.column!r}"
            what = "an ID and its time" if parser.times[0].name else "an ID"
            self.notes.append(f"{place}: {repeated:,} rows repeat {what}; the last is used.")

    def fit(
        self,
        served: Sequence[str],
        settings: Settings,
        earlier: Sequence[Feature],
        until: int = NEVER,
    ) -> Catalogue:
        """The catalogue, with features that are fitted to the rows that have arrived by `until`.

        Every column is a feature but the ID, the times and those that are ignored or empty. The
        `served` ones are features in any case, and keep the user's spelling. A column that
        is among the `earlier` features keeps its kind and bins.
        """
        spelling = {canonical_name(name): name for name in (*self._parser.columns, *served)}
        names = (spelling.get(canonical_name(name), name) for name in self.source.names)
        known, features = self._kept[self._times <= until], []
        for name in names:
            unused = name in self._parser.columns or settings.kind_of(name) == "ignore"
            if unused and name not in served:
                continue
            sample = self._sample(name, known)
            if name in served or self.source.followed or not self._is_empty(name, sample, known):
                parts = self._cells(name, self._kept)
                feature, notes = fit_feature(
                    name, sample, parts, self.source, settings.kind_of(name)
                )
                features.append(inherit(feature, earlier))
                self.notes += notes
                if self.source.followed and features[-1] is feature:
                    self._open_columns.watch(name, sample)
        return self._tokenized(features)

    def _cells(self, name: str, places: np.ndarray) -> Iterator[pa.Array]:
        """The column's cells at these `places` among all the records, in the records' order."""
        places, start = np.sort(places), 0
        for records in self._records:
            low, high = np.searchsorted(places, [start, start + len(records)])
            yield records[name].take(places[low:high] - start)
            start += len(records)

    def _sample(self, name: str, places: np.ndarray) -> pa.Array:
        size = sum(records[name].nbytes for records in self._records)
        # Wide cells are thinned, but not so far that a followed column's kind stays provisional.
        stride = min(size // _SAMPLE_BYTES, len(places) // (4 * TELLING_CELLS))
        places = places[:: max(sample_stride(len(places)), stride)]
        return joined_cells(list(self._cells(name, places))).take(np.argsort(np.argsort(places)))

    def _is_empty(self, name: str, sample: pa.Array, places: np.ndarray) -> bool:
        parts = itertools.chain([sample[:8]], self._cells(name, places))
        return all(cells.as_feature_text(part).null_count == len(part) for part in parts)

    def _tokenized(self, features: Sequence[Feature]) -> Catalogue:
        """A part at a time, since a large catalogue must not be in memory several times over."""

        def parse(records: Records) -> Arrays:
            parsed = self._parser.parse(records, features)
            self._open_columns.keep(records, parsed["keys"], parsed["arrival"])
            return parsed

        # A finite catalogue is in order of key, so that the order of its file has no effect.
        order = {} if self.source.followed else {"keys": self._keys}
        catalogue, self._records = (
            Catalogue(features, order, room=len(self._keys)),
            self._records[::-1],
        )
        for parsed in self.source.sift(
            (self._records.pop() for _ in range(len(self._records))), parse
        ):
            catalogue.update(parsed)
            pa.default_memory_pool().release_unused()
        return catalogue
