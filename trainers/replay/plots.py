"""The report's plots, as SVG. None holds any of the user's text."""

import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import dates, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jmemlayer.trainers.replay.quality import Record
from jmemlayer.trainers.replay.systems import CONVENTIONAL, MEMORY_LAYER, UPPER_BOUND
from jmemlayer.trainers.replay.tables import age_span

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


def recall_by_age(records: Mapping[str, Record]) -> bytes:
    """Bars for the two caches, each with its interval."""
    figure, (axes,) = _figure(1, 3.4)
    for name, offset in ((CONVENTIONAL, -0.2), (MEMORY_LAYER, 0.2)):
        spans = _age_spans(records[name])
        places, values = np.arange(len(spans)) + offset, [s["recall_at_10"] for s in spans]
        axes.bar(places, values, 0.38, label=name, color=_STYLES[name]["color"], zorder=2)
        bounds = _floats([span["recall_at_10_interval"] or [None, None] for span in spans])
        axes.vlines(places, *bounds.reshape(-1, 2).T, color="#222222", zorder=3)
    axes.set(ylim=(0, 1.02), ylabel="Chosen item is among the ten")
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.grid(False, axis="x")
    _label_ages(axes, records[MEMORY_LAYER])
    figure.legend(frameon=False, loc="outside upper center", ncols=2)
    return _svg(figure)


def recall_over_time(records: Mapping[str, Record]) -> bytes:
    figure, (axes,) = _figure(1, 3.4)
    for name, style in _main_styles():
        values = [span["recall_at_10"] for span in records[name]["over_time"]]
        style = style | {"marker": None}
        axes.plot(_ends(records), values, label=name, **style)
    axes.set(ylabel="Recall at 10")
    _label_dates(axes)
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
    ends = _ends(records)
    for name, style in _main_styles():
        style = style | {"marker": None}
        level.plot(ends, series(name), label=name, **style)
        excess.plot(ends, 100 * (series(name) / series(UPPER_BOUND) - 1), **style)
    level.set(ylabel="Served NE")
    excess.set(ylabel="Above the upper bound, %")
    for axes in (level, excess):
        _label_dates(axes)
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


def _ends(records: Mapping[str, Record]) -> np.ndarray:
    spans = records[MEMORY_LAYER]["over_time"]
    return np.array([span["to"].removesuffix("Z") for span in spans], "datetime64[s]")


def _label_dates(axes: Axes) -> None:
    locator = dates.AutoDateLocator(minticks=3, maxticks=7)
    axes.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))
    axes.set(xlabel="Event time, UTC")


def _age_spans(record: Record) -> list[Record]:
    return [span for span in record["by_item_age"] if span["events"]]


def _label_ages(axes: Axes, record: Record) -> None:
    spans = _age_spans(record)
    texts = [f"{age_span(span)}\n{span['events']:,} events" for span in spans]
    axes.set_xticks(range(len(spans)), texts, fontsize=9)
    axes.set(xlabel=f"Time since the item's {record['item_age_since']}")
    axes.set(xlim=(-0.5, max(len(spans), 1) - 0.5))


def _floats(values: Sequence[Any]) -> np.ndarray:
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
