"""Fits a template to what followed sources hold at the start, which may be little or nothing."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from jmemlayer.serving.encoding import cells
from jmemlayer.serving.encoding.features import Feature
from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.model.template import Template, fit_capacities
from jmemlayer.trainers.reading.catalogue import Catalogue, Lifetimes, feature_names
from jmemlayer.trainers.reading.corpus import Counts, make_encoding
from jmemlayer.trainers.reading.features import fit_open_feature, spread_sample
from jmemlayer.trainers.reading.files import Batch, Part, Source
from jmemlayer.trainers.reading.python_sources import select

_GROWTH = 2  # Tables have room for this many times the IDs at the start,
_MIN_IDS = 2**16  # and for this many of each sort.


@dataclasses.dataclass(frozen=True)
class Sample:
    """The first batches of a source. A CSV file with only its header gives one of no rows."""

    name: Path
    batches: Sequence[Batch]
    separator: str = ","

    @property
    def source(self) -> Source:
        names = dict.fromkeys(tuple(batch.columns.column_names) for batch in self.batches)
        return Source(
            self.name, tuple(Part(self.name, n, "", {"sep": self.separator}) for n in names)
        )

    def column(self, name: str) -> pa.ChunkedArray:
        parts = [cells.as_text(select(batch, [name]).columns[0]) for batch in self.batches]
        return pa.chunked_array(parts, pa.string())

    def count_distinct(self, name: str) -> int:
        return len(self.column(name).unique())

    def fit(self, name: str, settings: Settings) -> Feature:
        text = spread_sample(self.column(name))
        return fit_open_feature(name, text, self.source, settings.kind_of(name))


def from_users(data: Data, events: Sample, items: Sample, users: Source | None) -> list[str]:
    """The context and always-on columns that only the users' file has."""
    elsewhere = (events.source, items.source)
    return [
        name
        for name in (*data.context, *data.always_on)
        if users and users.has(name) and not any(source.has(name) for source in elsewhere)
    ]


def fit_template(
    data: Data, settings: Settings, events: Sample, items: Sample, users: Catalogue
) -> Template:
    """A column that no source has shown is expected in the events, if they have shown none."""
    served = [name for name in (*data.context, *data.always_on) if name not in users.served]
    of_items = [name for name in served if items.source.has(name) and not events.source.has(name)]
    of_events = [name for name in served if name not in of_items]
    times = Lifetimes(data.item_time, data.retire_time)
    for sample, names in ((events, of_events), (items, [data.item])):
        for name in names:
            if sample.batches and not sample.source.has(name):
                raise InputError(f"{sample.name}: column {name!r} is missing")
    tower = feature_names(items.source.names, data.item, of_items, times, settings)
    item_features = tuple(items.fit(name, settings) for name in tower)
    features = {feature.name: feature for feature in (*users.features, *item_features)}
    features |= {name: events.fit(name, settings) for name in of_events}
    features |= {
        feature.name: feature for feature in users.features if feature.name in users.served
    }

    def room(ids: int) -> int:
        return max(_GROWTH * ids, _MIN_IDS)

    item_count = max(sample.count_distinct(data.item) for sample in (events, items))
    tokens = sum(map(events.count_distinct, of_events)) + sum(map(items.count_distinct, of_items))
    tower_tokens = sum(map(items.count_distinct, tower)) if tower else item_count
    counts = Counts(
        items=room(item_count),
        users=room(max(events.count_distinct(data.user), len(users))),
        feature_tokens=_GROWTH * (tokens + sum(map(users.count_tokens, users.served))),
        tower_tokens=room(tower_tokens + sum(map(users.count_tokens, users.tokens))),
    )
    return Template(
        make_encoding(data, features, of_items),
        item_features,
        tuple(of_items),
        fit_capacities(counts, settings, bool(users.features)),
        rates=(0.5,) * len(data.labels),
    )
