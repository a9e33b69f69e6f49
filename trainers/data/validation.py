"""The checks of the flags against the data, which are the same for finite and followed logs."""

from collections.abc import Sequence

import numpy as np

from jmemlayer.serving.encoding import cells
from jmemlayer.storage.processes import Arrays
from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.data.catalogue import Catalogue, CatalogueParser
from jmemlayer.trainers.data.event_log import EventLog
from jmemlayer.trainers.data.records import Records, among
from jmemlayer.trainers.data.sources import FollowedSource, Source
from jmemlayer.trainers.data.times import FIRST_DATE, are_day_numbers, refuse_day_numbers
from jmemlayer.trainers.errors import BadCellsError, InputError

_TOTAL = r"(?i)^((grand |sub)?totals?|sum|summe|gesamt):?$"


def find_homes(data: Data, settings: Settings, sources: Sequence[Source]) -> dict[str, Source]:
    """The source of each context and always-on column. Refuses a name that matches no column.

    The events come first among the `sources`, since they hold what was true at the time.
    """
    events, places = sources[0], " and ".join(str(source.path) for source in sources)
    homes = {name: next((s for s in sources if s.has(name)), events) for name in data.served}
    missing = [name for name, home in homes.items() if not home.has(name)]
    if isinstance(events, FollowedSource):
        events.expect([*events.expected, *missing])
    elif missing:
        raise InputError(f"{places}: column {missing[0]!r} is missing")
    named = among([*data.required, *data.served])
    for name in settings.columns:
        if not (named(name) or any(source.has(name) for source in sources)):
            raise InputError(f"{places}: column {name!r}, under [columns] in --config, is missing")
    for name in data.served:
        if settings.kind_of(name) == "ignore":
            raise InputError(f"column {name!r} is an input, and --config says to ignore it")
    return homes


def refuse_totals(records: Records, key: str) -> None:
    """A spreadsheet's row of totals would be one more item, and would shift the numbers' bins."""
    last = cells.as_text(records[key][-1:])
    if cells.matches(last, _TOTAL).any():
        cause = "looks like a row of totals: remove it; or, if that is an ID, move it up"
        message = f"{records.file}: column {key!r}: the row {last[0].as_py()!r} {cause}"
        rows = np.flatnonzero(cells.matches(cells.as_text(records[key]), _TOTAL))
        raise BadCellsError(message, key, rows, cause)


def check_times(data: Data, log: EventLog, parser: CatalogueParser, items: Catalogue) -> None:
    """Refuses days since 1900, as a spreadsheet may save dates. They would pass for seconds."""
    if data.time_format:
        return
    span = np.array([log.time_at(at) for at in (0, len(log) - 1) if len(log)], np.int64)
    if are_day_numbers(span).all():
        refuse_day_numbers(data.events, data.time, span)
    # A finite log's times may count steps, and be any number. A followed run has the real clock.
    if data.follow or span[0] > FIRST_DATE:
        check_lifetimes(data.items, parser, items.records())


def check_horizon(data: Data, log: EventLog) -> list[str]:
    """Notes the events whose times are too late to be believed."""
    if data.follow or not (data.item_time or data.retire_time):
        return []
    if log.time_at(len(log) - 1) == log.horizon:
        return []
    last, horizon = (
        np.datetime64(time // 10**6, "s") for time in (log.time_at(len(log) - 1), log.horizon)
    )
    return [
        f"{data.events}: column {data.time!r}: a few times, up to {last}, are far later than the "
        f"rest. Those events are trained on, but items arrive and retire only up to {horizon}."
    ]


def check_lifetimes(place: object, parser: CatalogueParser, parsed: Arrays) -> None:
    for time, key in zip(parser.times, ("arrival", "retirement"), strict=True):
        refuse_day_numbers(place, str(time.name), parsed[key])


def check_overlap(source: Source, column: str, seen: int, unlisted: int) -> list[str]:
    """Notes how many of the `seen` IDs of a whole log its catalogue lacks. Some must match."""
    place = f"{source.path}: column {column!r}"
    if unlisted == seen:
        raise InputError(f"{place} matches none of the events")
    return [f"{place} lacks {unlisted:,} of the events' {seen:,} IDs."] if unlisted else []
