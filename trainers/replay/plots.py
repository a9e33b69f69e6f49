"""The report's plots, as SVG. None holds any of the user's text."""

import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import dates, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jmemlayer.trainers.replay.figures import Record
from jmemlayer.trainers.replay.systems import CONVENTIONAL, MEMORY_LAYER, UPPER_BOUND
from jmemlayer.trainers.replay.tables import duration

_WIDTH = 10
# Lines often coincide, so they differ in width and dashes as well as colour.
_STYLES: dict[str, dict[str, Any]] = {
    MEMORY_LAYER: {"color": "#0072b2", "linewidth": 3, "marker": "o", "markersize": 7},
    CONVENTIONAL: {"color": "#e66100", "linewidth": 1.5, "marker": "s", "markersize": 4},
    UPPER_BOUND: {"color": "#222222", "linewidth": 1, "linestyle": "--"},
    "no_pool": {"color": "#009e73", "linewidth": 1, "marker": "^", "markersize": 4},
    "no_streaming": {"color": "#cc79a7", "linewidth": 1, "marker": "v", "markersize": 4},
}


def hit_rate_by_age(records: Mapping[str, Record]) -> bytes:
    figure, (axes,) = _figure(1, 3.4)
    for name, style in _STYLES.items():
        if name in records and name != UPPER_BOUND:
            rates = _floats([span["hit_rate"] for span in _age_spans(records[name])])
            axes.plot(rates, label=name, **style)
    axes.set(ylim=(-0.04, 1.04), ylabel="Hit rate")
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    _label_ages(axes, records[MEMORY_LAYER])
    axes.legend(frameon=False)
    return _svg(figure)


def ne_by_age(records: Mapping[str, Record], label: str) -> bytes:
    figure, (axes,) = _figure(1, 3.4)
    for name, style in _main_styles():
        values = _floats([span["served_ne"][label] for span in _age_spans(records[name])])
        axes.plot(values, label=name, **style)
    axes.set(ylabel="Served NE")
    _label_ages(axes, records[MEMORY_LAYER])
    axes.legend(frameon=False)
    return _svg(figure)


def ne_over_time(records: Mapping[str, Record], label: str) -> bytes:
    def series(name: str) -> np.ndarray:
        return _floats([span["served_ne"][label] for span in records[name]["over_time"]])

    figure, (level, excess) = _figure(2, 3.4)
    ends = [np.datetime64(s["to"].removesuffix("Z")) for s in records[MEMORY_LAYER]["over_time"]]
    for name, style in _main_styles():
        style = style | {"marker": None}
        level.plot(ends, series(name), label=name, **style)
        excess.plot(ends, 100 * (series(name) / series(UPPER_BOUND) - 1), **style)
    level.set(ylabel="Served NE")
    excess.set(ylabel="Above the upper bound, %")
    for axes in (level, excess):
        locator = dates.AutoDateLocator(minticks=3, maxticks=7)
        axes.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))
        axes.set(xlabel="Event time, UTC")
    level.legend(frameon=False)
    return _svg(figure)


def differences(records: Mapping[str, Record], label: str) -> bytes:
    others = [name for name in records if name != MEMORY_LAYER]
    figure, panels = _figure(2, 1 + 0.32 * len(others), sharey=True)
    keys = {"all events": "served_ne_percent", "unseen items": "served_ne_percent_on_unseen_items"}
    for axes, (events, key) in zip(panels, keys.items(), strict=True):
        for row, name in enumerate(others):
            estimate = records[name]["labels"][label]["versus"][MEMORY_LAYER][key]
            axes.plot(_floats(estimate["interval"] or [None, None]), [row, row], color="#444444")
            axes.plot(_floats([estimate["value"]]), [row], "o", color="#444444")
        axes.axvline(0, color=_STYLES[MEMORY_LAYER]["color"])
        axes.set(xlabel=f"Served NE against memory_layer on {events}, %")
        axes.set(yticks=range(len(others)), yticklabels=others, ylim=(len(others) - 0.5, -0.5))
    return _svg(figure)


def _main_styles() -> Iterator[tuple[str, dict[str, Any]]]:
    return ((name, _STYLES[name]) for name in (MEMORY_LAYER, CONVENTIONAL, UPPER_BOUND))


def _age_spans(record: Record) -> list[Record]:
    return [span for span in record["by_item_age"] if span["events"]]


def _label_ages(axes: Axes, record: Record) -> None:
    def text(span: Record) -> str:
        low, high = span["from_seconds"], span["to_seconds"]
        ages = f"{duration(low)} to {duration(high)}" if high else f"over {duration(low)}"
        return f"{ages}\n{span['events']:,} events"

    spans = _age_spans(record)
    axes.set_xticks(range(len(spans)), [text(span) for span in spans], fontsize=9)
    axes.set(xlabel=f"Time since the item's {record['item_age_since']}")
    axes.set(xlim=(-0.5, max(len(spans), 1) - 0.5))


def _floats(values: Sequence[float | None]) -> np.ndarray:
    """With NaN for None, which leaves a gap in a line."""
    return np.array(values, np.float64)


def _figure(panels: int, height: float, sharey: bool = False) -> tuple[Figure, list[Axes]]:
    figure = Figure((_WIDTH, height), layout="constrained")
    row = list(figure.subplots(1, panels, sharey=sharey, squeeze=False)[0])
    for axes in row:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e6e6e6")
    return figure, row


def _svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()
