"""Opens everything that a run trains on, and fits the encoding and the tables' sizes to it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from jmemlayer.serving.encoding.features import Encoding, Feature
from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.errors import InputError, located
from jmemlayer.trainers.reading.catalogue import Catalogue, Lifetimes
from jmemlayer.trainers.reading.events import EventLog, EventParser, required_columns
from jmemlayer.trainers.reading.features import count_tokens, fit_whole_feature, sample_stride
from jmemlayer.trainers.reading.files import Source
from jmemlayer.trainers.reading.id_spaces import IdSpace
from jmemlayer.trainers.reading.python_sources import open_source
from jmemlayer.trainers.reading.times import refuse_day_numbers

_FIRST_DATE = 10**14  # In 1973.


@dataclasses.dataclass(frozen=True)
class Counts:
    """How many distinct IDs there are of each sort, in the events and the catalogues together."""

    items: int
    users: int
    feature_tokens: int  # Of context and always-on columns.
    tower_tokens: int


@dataclasses.dataclass(frozen=True)
class Corpus:
    log: EventLog
    items: Catalogue
    users: Catalogue
    encoding: Encoding
    counts: Counts
    notes: tuple[str, ...]  # What the user should know about their files.


@contextlib.contextmanager
def open_corpus(
    data: Data, settings: Settings, scratch: Path, on_rows: Callable[[int], None] = lambda _: None
) -> Iterator[Corpus]:
    """Reads and checks all the files. Their sorted copy lives in the existing folder `scratch`."""
    events = open_source(data.events, "events", required_columns(data))
    lifetimes = Lifetimes(data.item_time, data.retire_time)
    item_file = user_file = None
    if data.items is not None:
        item_file = open_source(data.items, "items", [data.item, *lifetimes.columns])
    if data.users is not None:
        user_file = open_source(data.users, "users", [data.user])
    sources = [source for source in (events, item_file, user_file) if source]
    served = (*data.context, *data.always_on)
    homes = {name: _home_of(name, sources) for name in (*served, *settings.columns)}
    for name in served:
        if settings.kind_of(name) == "ignore":
            raise InputError(f"column {name!r} is an input, and --config says to ignore it")

    def held_by(source: Source | None) -> list[str]:
        return [name for name in served if homes[name] is source]

    def read(source: Source | None, ids: IdSpace, times: Lifetimes) -> Catalogue:
        if source is None:
            return Catalogue()
        return Catalogue.read(source, ids, settings, held_by(source), times)

    parser = EventParser(data, held_by(events), IdSpace(data.user), IdSpace(data.item))
    items = read(item_file, parser.items, lifetimes)
    users = read(user_file, parser.users, Lifetimes())
    with contextlib.closing(EventLog(events, parser, scratch, on_rows)) as log:
        _check_times(data, log, items)
        features: dict[str, Feature] = {}
        feature_tokens = 0
        notes: list[str] = []
        for name in held_by(events):
            sample = log.sample(name, sample_stride(len(log)))
            feature, remarks = fit_whole_feature(
                name, sample, log.distinct_cells(name), events, settings.kind_of(name)
            )
            features[name], notes = feature, notes + remarks
            with located(events.path, name):
                for distinct in log.distinct_cells(name):
                    feature_tokens += count_tokens(*feature.tokenize(distinct))
        for catalogue in (items, users):
            for feature in catalogue.features:
                if feature.name in catalogue.served:
                    features[feature.name] = feature
                    feature_tokens += catalogue.count_tokens(feature.name)

        item_count = _join(log.distinct_items(), items, item_file, data.item, notes)
        user_count = _join(log.distinct_users(), users, user_file, data.user, notes)
        tower_tokens = sum(c.count_tokens(f.name) for c in (items, users) for f in c.features)
        tower_tokens += 0 if items.features else item_count
        encoding = make_encoding(data, features, items.served)
        counts = Counts(item_count, user_count, feature_tokens, tower_tokens)
        yield Corpus(log, items, users, encoding, counts, tuple(notes))


def make_encoding(data: Data, features: Mapping[str, Feature], of_items: Sequence[str]) -> Encoding:
    # A column of the items file differs between candidates, whichever flag named it.
    context = [name for name in data.context if name not in of_items]
    always_on = [name for name in (*data.context, *data.always_on) if name not in context]
    return Encoding(
        data.user,
        data.item,
        context=tuple(features[name] for name in context),
        always_on=tuple(features[name] for name in always_on),
        labels=tuple(label.name for label in data.labels),
    )


def _check_times(data: Data, log: EventLog, items: Catalogue) -> None:
    span = np.concatenate([log.read(at, at + 1).time for at in (0, len(log) - 1)])
    refuse_day_numbers(f"{data.events}: column {data.time!r}", span)
    if span[0] > _FIRST_DATE:  # Or the times count steps, and may be any number.
        refuse_day_numbers(f"{data.items}: column {data.item_time!r}", items.arrival)
        refuse_day_numbers(f"{data.items}: column {data.retire_time!r}", items.retirement)


def _home_of(name: str, sources: list[Source]) -> Source:
    """The events come first, since they hold what was true at the time."""
    for source in sources:
        if source.has(name):
            return source
    files = " and ".join(str(source.path) for source in sources)
    raise InputError(f"{files}: column {name!r} is missing")


def _join(
    seen: Iterable[np.ndarray],
    catalogue: Catalogue,
    source: Source | None,
    column: str,
    notes: list[str],
) -> int:
    """Counts the IDs of the events and the catalogue together, and notes how well they match."""
    total = absent = 0
    for keys in seen:
        total += len(keys)
        absent += int((catalogue.rows_of(keys) < 0).sum())
    if source is not None:
        place = f"{source.path}: column {column!r}"
        if absent == total:
            raise InputError(f"{place} matches none of the events")
        if absent:
            notes.append(f"{place} lacks {absent:,} of the events' {total:,} IDs.")
        notes += catalogue.notes
    return len(catalogue) + absent
