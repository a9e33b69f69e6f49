"""Builds a catalogue from the records that its source holds at the start of a run."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from jmemlayer.serving.encoding import cells
from jmemlayer.serving.encoding.features import Feature, canonical_name
from jmemlayer.storage.processes import Arrays
from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.data import validation
from jmemlayer.trainers.data.catalogue import Catalogue, CatalogueParser, joined, last_of_each
from jmemlayer.trainers.data.features import SAMPLE_ROWS, fit_feature, inherit, sample_stride
from jmemlayer.trainers.data.records import Records
from jmemlayer.trainers.data.revising import OpenColumns
from jmemlayer.trainers.data.sources import Source
from jmemlayer.trainers.data.times import NEVER
from jmemlayer.trainers.errors import InputError


class Listing:
    """A catalogue's first records, whose IDs and times are checked and whose features are text."""

    def __init__(
        self, source: Source, parser: CatalogueParser, open_columns: OpenColumns | None = None
    ) -> None:
        self._open_columns = open_columns or OpenColumns()
        self.source, self._parser = source, parser
        self.notes: list[str] = []
        # A Python source may never end, and a tower cannot be built before its columns show.
        opening = list(source.opening(math.inf if source.is_files else SAMPLE_ROWS, True))
        for records in opening:
            validation.refuse_totals(records, parser.ids.column)
        good = list(source.sift(opening, lambda records: (records, parser.parse(records))))
        if not (good or source.followed):
            raise InputError(f"{source.path}: has a header and no rows")
        self._records = [records for records, _ in good]
        parsed = joined([parsed for _, parsed in good]) or Catalogue().records()
        self._rows = last_of_each(parsed["keys"])
        self._keys = parsed["keys"][self._rows]
        self._arrival = parsed["arrival"][self._rows]
        if (repeated := len(parsed["keys"]) - len(self._rows)) and not source.followed:
            place = f"{source.path}: column {parser.ids.column!r}"
            self.notes.append(f"{place}: {repeated:,} rows repeat an ID; the last is used.")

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
        rows, features = self._rows[self._arrival <= until], []
        for name in names:
            unused = name in self._parser.columns or settings.kind_of(name) == "ignore"
            if unused and name not in served:
                continue
            parts = [cells.as_text(records[name]) for records in self._records]
            text = pa.chunked_array(parts, pa.string()).take(rows)
            sample, distinct = (
                text.take(np.arange(0, len(rows), sample_stride(len(rows)))),
                text.unique(),
            )
            empty = cells.as_feature_text(distinct).null_count == len(distinct)
            if name in served or self.source.followed or not empty:
                feature, notes = fit_feature(
                    name, sample, [distinct], self.source, settings.kind_of(name)
                )
                features.append(inherit(feature, earlier))
                self.notes += notes
                if self.source.followed and features[-1] is feature:
                    self._open_columns.watch(name, sample)
        return self._tokenized(features)

    def _tokenized(self, features: Sequence[Feature]) -> Catalogue:
        """A part at a time, since a large catalogue must not be in memory several times over."""

        def parse(records: Records) -> Arrays:
            parsed = self._parser.parse(records, features)
            self._open_columns.note(records, parsed["keys"])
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
