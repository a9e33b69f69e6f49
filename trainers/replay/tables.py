"""The records as tables of text, for the terminal and the report alike."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jmemlayer.trainers.replay.quality import Record
from jmemlayer.trainers.replay.systems import CONVENTIONAL, MEMORY_LAYER

_UNITS = (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1))


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def cache_table(records: Mapping[str, Record]) -> Table:
    def staleness(record: Record) -> str:
        return duration(record["staleness"]["seconds"]["median"]) if record["staleness"] else "-"

    return _by_system(
        records,
        {
            "coverage": lambda r: _share(r["coverage"]),
            "hits": lambda r: _share(r["hit_rate"]),
            "fresh": lambda r: _share(r["fresh_items"]["hit_rate"]),
            "stale": staleness,
        },
    )


def label_table(records: Mapping[str, Record], label: str) -> Table:
    return _by_system(
        {name: record["labels"][label] for name, record in records.items()},
        {
            "train NE": lambda f: _number(f["train_ne"]),
            "served NE": lambda f: _number(f["served_ne"]),
            "gap %": lambda f: _number(f["gap_percent"], "+.2f"),
            "on hits": lambda f: _number(f["hits_only"]["gap_percent"], "+.2f"),
            "vs memory_layer %": lambda f: _versus(f, "served_ne_percent"),
        },
    )


def detail_table(records: Mapping[str, Record], label: str) -> Table:
    def of(record: Record) -> Record:
        return record["labels"][label]

    return _by_system(
        records,
        {
            "AUC": lambda r: _number(of(r)["auc"]),
            "calibration": lambda r: _number(of(r)["calibration"], ".3f"),
            "train NE, hits": lambda r: _number(of(r)["hits_only"]["train_ne"]),
            "served NE, hits": lambda r: _number(of(r)["hits_only"]["served_ne"]),
            "misses": lambda r: f"{r['misses']['events']:,}",
            "NE, misses": lambda r: _number(r["misses"]["served_ne"][label]),
            "NE, unseen items": lambda r: _number(r["unseen_items"]["served_ne"][label]),
        },
    )


def difference_table(records: Mapping[str, Record], label: str) -> Table:
    return _by_system(
        {name: record["labels"][label] for name, record in records.items()},
        {
            "gap from own training, %": lambda f: _estimate(f["gap_percent"], f["gap_interval"]),
            "NE on shared hits, %": lambda f: _versus(f, "served_ne_percent_on_shared_hits"),
            "NE on unseen items, %": lambda f: _versus(f, "served_ne_percent_on_unseen_items"),
            "AUC": lambda f: _versus(f, "auc", "+.4f"),
        },
    )


def list_table(records: Mapping[str, Record]) -> Table:
    def margin(record: Record, metric: str) -> str:
        return _estimate(record[metric], record[f"{metric}_interval"], ".3f")

    return _by_system(
        records,
        {
            "recall at 10": lambda r: margin(r, "recall_at_10"),
            "MRR": lambda r: margin(r, "mrr"),
            "recall vs memory_layer": lambda r: _versus(r, "recall_at_10", "+.4f"),
        },
    )


def age_table(records: Mapping[str, Record], metric: str) -> Table:
    """A metric of the lists by item age, with the memory layer's lead."""
    rows = []
    spans = (records[name]["by_item_age"] for name in (CONVENTIONAL, MEMORY_LAYER))
    for theirs, ours in zip(*spans, strict=True):
        if ours["events"]:
            both = (_estimate(s[metric], s[f"{metric}_interval"], ".3f") for s in (theirs, ours))
            lead = _estimate(**ours["versus"][CONVENTIONAL][metric], spec="+.3f")
            rows.append([age_span(ours), f"{ours['events']:,}", *both, lead])
    return Table(["item age", "events", CONVENTIONAL, MEMORY_LAYER, "difference"], rows)


def compute_table(records: Mapping[str, Record]) -> Table:
    return _by_system(
        records,
        {
            "train, CPU s": lambda r: f"{r['seconds']['train']:,.1f}",
            "publish, CPU s": lambda r: f"{r['seconds']['publish']:,.1f}",
            "tower rows to train": lambda r: f"{r['tower_rows']['train']:,}",
            "tower rows to publish": lambda r: f"{r['tower_rows']['publish']:,}",
        },
    )


def age_span(span: Record) -> str:
    low, high = span["from_seconds"], span["to_seconds"]
    if not high:
        return f"over {duration(low)}"
    return f"{duration(low)} to {duration(high)}" if low else f"under {duration(high)}"


def duration(seconds: float) -> str:
    unit, size = next((pair for pair in _UNITS if seconds >= pair[1]), _UNITS[-1])
    return f"{float(f'{seconds / size:.3g}'):g} {unit}"


def _by_system(
    records: Mapping[str, Record], columns: Mapping[str, Callable[[Record], str]]
) -> Table:
    rows = [[name, *(cell(r) for cell in columns.values())] for name, r in records.items()]
    return Table(["system", *columns], rows)


def _versus(figures: Record, key: str, spec: str = "+.2f") -> str:
    versus = figures["versus"].get(MEMORY_LAYER)
    return _estimate(**versus[key], spec=spec) if versus else ""


def _estimate(value: float | None, interval: Any, spec: str = "+.2f") -> str:
    margin = f" ± {(interval[1] - interval[0]) / 2:{spec.lstrip('+')}}" if interval else ""
    return _number(value, spec) + margin


def _number(value: float | None, spec: str = ".4f") -> str:
    return "-" if value is None else format(value, spec.replace("+", "+z"))


def _share(value: float | None) -> str:
    """Only a whole is shown as 100%."""
    return "-" if value is None else f"{value if value == 1 else min(value, 0.9999):.2%}"
