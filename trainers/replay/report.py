"""`report.html`: one page that loads nothing and runs nothing."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from html import escape

from jmemlayer.trainers.replay import plots, statistics, tables, verdict
from jmemlayer.trainers.replay.figures import FRESH_SECONDS
from jmemlayer.trainers.replay.quality import Record
from jmemlayer.trainers.replay.systems import MEMORY_LAYER
from jmemlayer.trainers.replay.tables import Table, duration

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff;
  max-width: 60rem; margin: 2rem auto; padding: 0 1rem; }
h1, h2, p, li { overflow-wrap: anywhere; }
h2 { margin-top: 3rem; border-bottom: 1px solid #ccc; }
h3 { margin: 2rem 0 0.3rem; }
.scroll { overflow-x: auto; margin: 1rem 0; }
.note { color: #555; font-size: 0.9rem; }
img { width: 100%; min-width: 40rem; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: 0.3rem 0.6rem; text-align: right; border-bottom: 1px solid #e6e6e6; }
th { font-size: 0.85rem; vertical-align: bottom; border-color: #999; }
td { white-space: nowrap; }
th:first-child, td:first-child, .prose th, .prose td { text-align: left; }
.prose td { white-space: normal; }
.ours { background: #e8f3fa; }
</style>
"""


def render(records: Mapping[str, Record], source: str, notes: Sequence[str] = ()) -> str:
    """Returns the page. `source` names the log."""
    ours = records[MEMORY_LAYER]
    if "labels" in ours:
        quality = [part for label in ours["labels"] for part in _label_section(records, label)]
    else:
        quality = list(_list_section(records))
    parts = [
        _HEAD,
        _tag("title", f"jmemlayer compare: {source}"),
        *_opening(records, source),
        *(_tag("p", f"Note: {note}", "note") for note in notes),
        *quality,
        *_cache_section(records),
        *(_compute_section(records) if ours["seconds"] else ()),
        *_method_section(records),
    ]
    return "\n".join([*parts, "</html>\n"])


def _opening(records: Mapping[str, Record], source: str) -> Iterator[str]:
    ours = records[MEMORY_LAYER]
    span = ours["over_time"][0]["from"], ours["over_time"][-1]["to"]
    first, last = (time.partition("T")[0] for time in span)
    yield _tag("h1", f"What the memory layer gains on {source}")
    for conclusion, evidence in verdict.findings(records):
        yield f"<p>{_tag('strong', conclusion)} {escape(evidence)}</p>"
    yield _tag(
        "p",
        "To answer quickly, a recommender keeps what its model knows of each item in a cache. A"
        " conventional cache is refilled on a timetable, and the memory layer is updated as the"
        f" model learns. The same model was run both ways through {ours['events']:,} past events,"
        f" and judged on {ours['evaluated_events']:,} from {first} to {last}. This shows how well"
        " each foresaw what users did. Only a live test can show how users would respond.",
    )


def _list_section(records: Mapping[str, Record]) -> Iterator[str]:
    yield _tag("h2", "Recommendations")
    yield _image(plots.recall_by_age(records), "Recall at 10 by item age")
    yield _table(tables.list_table(records))
    yield _tag(
        "p",
        "Just before each event, each system was asked for ten items that the user had not yet"
        " engaged with. Recall at 10 is the share of events whose item was among them. The mean"
        " reciprocal rank (MRR) counts 1 for the first place, 1/2 for the second and so on, and 0"
        " outside the ten. Events that repeat a user's earlier item are left out: there were"
        f" {records[MEMORY_LAYER]['repeated_events']:,}.",
        "note",
    )
    for title, metric in (("Recall at 10", "recall_at_10"), ("MRR", "mrr")):
        yield _tag("h3", f"{title} by item age")
        yield _table(tables.age_table(records, metric))
    yield _tag("h3", "Recall over time")
    yield _image(plots.recall_over_time(records), "Recall at 10 over time")


def _compute_section(records: Mapping[str, Record]) -> Iterator[str]:
    yield _tag("h2", "Compute")
    yield _table(tables.compute_table(records))
    yield _tag(
        "p",
        "This is what each system would spend over the second half of the log, apart from answering"
        " requests. Tower rows count the items that go through the item tower. Seconds are scaled"
        " up from a sample of the work, timed on this machine. The conventional system pays for"
        " each rebuild that has a new checkpoint, but not for an index or for shipping its cache.",
        "note",
    )


def _cache_section(records: Mapping[str, Record]) -> Iterator[str]:
    ours = records[MEMORY_LAYER]
    yield _tag("h2", "The cache")
    yield _table(tables.cache_table(records))
    yield _tag(
        "p",
        "Coverage is the share of events whose item the model could score, and hits are those whose"
        " item was in the cache. Fresh is the hit rate of items from"
        f" {duration(ours['delays']['serving_delay'])} to {duration(FRESH_SECONDS)} past their"
        f" {ours['item_age_since']}, which have {ours['fresh_items']['events']:,} events. Stale"
        " is the median time since a served row left the trainer.",
        "note",
    )
    yield _tag("h3", "Hit rate by item age")
    yield _image(plots.hit_rate_by_age(records), "Hit rate by item age")


def _label_section(records: Mapping[str, Record], label: str) -> Iterator[str]:
    ours = records[MEMORY_LAYER]
    yield _tag("h2", f"Label: {label}")
    if ours["labels"][label]["served_ne"] is None:
        yield _tag("p", "This label is constant over the second half of the log, so it has no NE.")
        return
    yield _table(tables.label_table(records, label))
    yield _tag(
        "p",
        "Normalized entropy (NE) is the prediction error: the log loss, over that of always"
        " predicting the label's rate. Lower is better."
        " The gap is served NE over training NE. Worse training narrows it too, so judge a system"
        " by its served NE, which the last column sets against the memory layer's.",
        "note",
    )
    yield _table(tables.detail_table(records, label))
    yield _tag(
        "p",
        "Calibration is predicted over actual positives. Hits and misses are each system's own, so"
        " their NEs are of different events. An unseen item is one that the served model was not"
        f" yet trained on; those have {ours['unseen_items']['events']:,} events.",
        "note",
    )
    yield _tag("h3", "Differences from memory_layer")
    yield _image(plots.differences(records, label), "Served NE against the memory layer")
    yield _table(tables.difference_table(records, label))
    for title, plot in (("NE over time", plots.ne_over_time), ("NE by item age", plots.ne_by_age)):
        yield _tag("h3", title)
        yield _image(plot(records, label), title)


def _method_section(records: Mapping[str, Record]) -> Iterator[str]:
    yield _tag("h2", "Method")
    systems = [[name, record["summary"]] for name, record in records.items()]
    yield _table(Table(["system", "what it is"], systems), "prose")
    delays = records[MEMORY_LAYER]["delays"].items()
    settings = ", ".join(f"{name.replace('_', ' ')} {duration(value)}" for name, value in delays)
    yield _tag(
        "p",
        f"The systems have the same model, seed and events. Their settings are: {settings}.",
    )
    yield _tag(
        "p",
        "± and bars are 95% confidence intervals, paired on the same events, from a jackknife over"
        f" {statistics.BLOCKS} consecutive blocks. They do not cover the choice of seed. A replay"
        " scores what was shown, so it cannot measure what other rankings would have earned.",
    )


def _tag(name: str, text: str, style: str = "") -> str:
    return f"<{name}{_class(style)}>{escape(text)}</{name}>"


def _class(style: str) -> str:
    return f' class="{style}"' if style else ""


def _table(table: Table, style: str = "") -> str:
    def row(cell: str, texts: Sequence[str]) -> str:
        cells = "".join(_tag(cell, text) for text in texts)
        return f"<tr{_class('ours' if texts[0] == MEMORY_LAYER else '')}>{cells}</tr>"

    rows = "\n".join([row("th", table.header), *(row("td", texts) for texts in table.rows)])
    return f'<div class="scroll"><table{_class(style)}>\n{rows}\n</table></div>'


def _image(svg: bytes, description: str) -> str:
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return f'<div class="scroll"><img alt="{escape(description)}" src="{source}"></div>'
