"""Shows how a run is doing now: on the terminal, in `metrics.json` and as TensorBoard curves."""

import collections
import logging
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter

from jmemlayer.trainers.online.loop import Loop

_RATE_SECONDS = 10.0  # The rates of events and evictions cover about this long.
_LINE_SECONDS = 10.0
_CURVE_SECONDS = 60.0  # About a megabyte a day.

_LOG = logging.getLogger("jmemlayer")


class Monitor:
    """Only the first process has one. `folder` takes the TensorBoard events."""

    def __init__(self, loop: Loop, folder: Path, held_back: Callable[[], int]) -> None:
        self._loop, self._held_back, now = loop, held_back, time.monotonic()
        # After a crash, TensorBoard hides the points that the run had drawn past its checkpoint.
        self._curves = SummaryWriter(str(folder), purge_step=loop.tally.scorecard.events + 1)
        self._totals = collections.deque([(now, *self._counts())])
        self._lost = collections.Counter(loop.tally.lost)
        self._warned: set[str] = set()
        self._line_at, self._curves_at = now + _LINE_SECONDS, now
        self._shown = loop.tally.scorecard.events

    def look(self) -> None:
        """Call it after each turn of the loop."""
        now, tally = time.monotonic(), self._loop.tally
        if now > self._totals[-1][0] + 1:
            self._totals.append((now, *self._counts()))
            while self._totals[1][0] < now - _RATE_SECONDS:
                self._totals.popleft()
        for table in (tally.lost - self._lost).keys() - self._warned:
            self._warned.add(table)
            capacity = self._loop.trainer.capacities[table]
            _LOG.warning("The table %s is full at %s rows, and now evicts.", table, f"{capacity:,}")
        if now >= self._line_at and tally.scorecard.events != self._shown:
            self._line_at, self._shown = now + _LINE_SECONDS, tally.scorecard.events
            _LOG.info("%s events. Recently: %s", f"{self._shown:,}", _as_line(self.recent()))
        if now >= self._curves_at and tally.scorecard.events:
            self._curves_at = now + _CURVE_SECONDS
            self._draw()

    def recent(self) -> dict[str, Any]:
        """The figures under "recent" in `metrics.json`."""
        loop, (then, events_then, lost_then) = self._loop, self._totals[0]
        seconds, (events, lost) = max(time.monotonic() - then, 1e-3), self._counts()
        capacities = loop.trainer.capacities
        return loop.tally.window.to_json() | {
            "events_per_second": (events - events_then) / seconds,
            "evictions_per_second": (lost - lost_then) / seconds,
            "lag_seconds": loop.lag,
            "events_held_back": self._held_back(),
            "occupancy": {path: size / capacities[path] for path, size in loop.tally.sizes.items()},
        }

    def close(self) -> None:
        self._draw()
        self._curves.close()

    def _counts(self) -> tuple[int, int]:
        return self._loop.tally.scorecard.events, self._loop.tally.lost.total()

    def _draw(self) -> None:
        recent = self.recent()
        labels, occupancy = recent.pop("labels"), recent.pop("occupancy")
        recent |= {f"occupancy/{path}": share for path, share in occupancy.items()}
        recent |= {f"{k}/{name}": v for name, figures in labels.items() for k, v in figures.items()}
        for name, value in recent.items():
            if value is not None and name != "events":
                self._curves.add_scalar(name, value, self._loop.tally.scorecard.events)
        self._curves.flush()


def _as_line(recent: dict[str, Any]) -> str:
    def shown(value: float | None, spec: str) -> str:
        return "-" if value is None else format(value, spec)

    parts = [
        f"{name} NE {shown(label['served_ne'], '.4f')}"
        f" calibration {shown(label['calibration'], '.2f')}"
        for name, label in recent["labels"].items()
    ]
    parts += [
        f"hits {shown(recent['hit_rate'], '.1%')}",
        f"cache {shown(recent['occupancy'].get('item_memory'), '.0%')} full",
        f"{recent['evictions_per_second']:,.0f} evictions/s",
        f"{recent['events_per_second']:,.0f} events/s",
    ]
    if (lag := recent["lag_seconds"]) is not None:
        parts.append(f"lag {lag:.1f} s" if lag < 600 else f"lag {timedelta(seconds=round(lag))}")
    if held_back := recent["events_held_back"]:
        parts.append(f"gate closed for {held_back:,} events")
    return ", ".join(parts)
