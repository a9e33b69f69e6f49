"""The records of `compare.json`: how each system did, overall and on parts of the events."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jmemlayer.trainers.online.metrics import FORMAT_VERSION
from jmemlayer.trainers.replay import statistics
from jmemlayer.trainers.replay.delays import SECOND, Delays
from jmemlayer.trainers.replay.outcomes import Evaluated, Lists, Outcome
from jmemlayer.trainers.replay.quality import ListQuality, Record, ScoreQuality
from jmemlayer.trainers.replay.systems import MAIN, System

NEW_SECONDS, FRESH_SECONDS = 300, 900
_AGE_EDGES = (0, NEW_SECONDS, FRESH_SECONDS, 3600, 6 * 3600, 86_400, 7 * 86_400)


def make_records(
    events: Evaluated, outcomes: Mapping[System, Outcome], delays: Delays
) -> dict[str, Record]:
    """Returns each system's record, by its name."""
    main = {system.name: outcomes[system] for system in MAIN if system in outcomes}
    records = {}
    for system, outcome in outcomes.items():
        others = {name: other.answers for name, other in main.items() if name != system.name}
        records[system.name] = _record(events, outcome, others, delays) | {
            "summary": system.summary,
            "delays": dataclasses.asdict(delays),
        }
    return records


def _record(
    events: Evaluated, outcome: Outcome, others: Mapping[str, Any], delays: Delays
) -> Record:
    answers, cost, ages = outcome.answers, outcome.cost, events.item_ages
    found, new = answers.found, ages < NEW_SECONDS
    edges: set[float] = set(_AGE_EDGES)
    quality: ListQuality | ScoreQuality
    if isinstance(answers, Lists):
        quality = ListQuality(events, answers, others)
    else:
        quality = ScoreQuality(events, answers, others)
        edges.add(delays.serving_delay)  # No cache can hold an item that is younger.

    def part(kept: np.ndarray, paired: bool = False) -> Record:
        hit_rate = float(found[kept].mean()) if kept.any() else None
        return {"events": int(kept.sum()), "hit_rate": hit_rate} | quality.of_part(kept, paired)

    return {
        "format_version": FORMAT_VERSION,
        "events": events.total,
        "evaluated_events": len(found),
        "coverage": float(outcome.scored.mean()),
        "hit_rate": float(found.mean()),
        **quality.overall(),
        "new_items": part(new, paired=True),
        "older_items": part(~new, paired=True),
        "misses": part(~found),
        "unseen_items": part(events.unseen),
        "fresh_items": part((ages >= delays.serving_delay) & (ages < FRESH_SECONDS)),
        "item_age_since": events.age_since,
        "by_item_age": [
            span | part(kept, paired=isinstance(answers, Lists))
            for span, kept in _age_spans(ages, sorted(edges))
        ],
        "over_time": [span | part(kept) for span, kept in _time_spans(events.times)],
        "staleness": _staleness(outcome.staleness[found]),
        "seconds": cost and {"train": cost.train_seconds, "publish": cost.publish_seconds},
        "tower_rows": cost and {"train": cost.train_rows, "publish": cost.publish_rows},
    }


def _age_spans(ages: np.ndarray, edges: list[Any]) -> Iterator[tuple[Record, np.ndarray]]:
    for low, high in itertools.zip_longest(edges, edges[1:]):
        yield {"from_seconds": low, "to_seconds": high}, (ages >= low) & (ages < (high or np.inf))


def _time_spans(times: np.ndarray) -> Iterator[tuple[Record, np.ndarray]]:
    blocks = statistics.blocks_of(len(times))
    for block in np.unique(blocks):
        first, last = (_iso(time) for time in times[blocks == block][[0, -1]])
        yield {"from": first, "to": last}, blocks == block


def _staleness(of_hits: np.ndarray) -> Record | None:
    known = of_hits[~np.isnan(of_hits[:, 0])]
    if not len(known):
        return None
    median, p99 = np.quantile(known, [0.5, 0.99], axis=0).tolist()
    return {
        unit: {"median": median[index], "p99": p99[index]}
        for index, unit in enumerate(("seconds", "steps"))
    }


def _iso(time: int) -> str:
    return f"{np.datetime64(int(time) // SECOND, 's')}Z"
