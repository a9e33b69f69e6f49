"""`report.html`: one page that loads nothing and runs nothing."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from html import escape

from jmemlayer.trainers.replay import plots, statistics, tables
from jmemlayer.trainers.replay.figures import FRESH_SECONDS, Record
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
    """`source` names the log."""
    ours = records[MEMORY_LAYER]
    span = ours["over_time"][0]["from"], ours["over_time"][-1]["to"]
    first, last = (time.replace("T", " ").removesuffix("Z") for time in span)
    parts = [
        _HEAD,
        _tag("title", f"jmemlayer compare: {source}"),
        _tag("h1", "What the memory layer gains"),
        _tag(
            "p",
            f"{source}: {ours['events']:,} events, replayed in event time. The figures cover the"
            f" last {ours['evaluated_events']:,}, from {first} to {last} UTC. Normalized entropy"
            " (NE) is the log loss over that of predicting the label's rate: lower is better.",
        ),
        *(
            f"<p>{_tag('strong', label)}: {escape(tables.verdict(records, label))}</p>"
            for label in ours["labels"]
        ),
        *(_tag("p", f"Note: {note}", "note") for note in notes),
        *_cache_section(records),
        *(part for label in ours["labels"] for part in _label_section(records, label)),
        *_method_section(records),
    ]
    return "\n".join([*parts, "</html>\n"])


def _cache_section(records: Mapping[str, Record]) -> Iterator[str]:
    ours = records[MEMORY_LAYER]
    yield _tag("h2", "The cache")
    yield _table(tables.cache_table(records))
    yield _tag(
        "p",
        "Coverage is the share of events that the model scored. Fresh is the hit rate of items from"
        f" {duration(ours['delays']['serving_delay'])} to {duration(FRESH_SECONDS)} past their"
        f" {ours['item_age_since']}, which have {ours['fresh_items']['events']:,} events. Stale"
        " is the median time since a served row left the trainer. The seconds to train and"
        " publish are this machine's.",
        "note",
    )
    yield _tag("h3", "Hit rate by item age")
    yield _image(plots.hit_rate_by_age(records), "Hit rate by item age")


def _label_section(records: Mapping[str, Record], label: str) -> Iterator[str]:
    ours = records[MEMORY_LAYER]
    yield _tag("h2", f"Label: {label}")
    if ours["labels"][label]["served_ne"] is None:
        yield _tag("p", tables.verdict(records, label))
        return
    yield _table(tables.label_table(records, label))
    yield _tag(
        "p",
        "The gap is served NE over training NE. Worse training narrows it too, so judge a system"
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
        f"The systems have the same model, seed and events. Their settings are: {settings}. A"
        " conventional miss is scored with the label's rate so far.",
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
