"""The demo's second process: it follows the run, adds new items, and times their arrival."""

import csv
import json
import sys
import time
from pathlib import Path
from typing import Any

from jmemlayer import serving

_SHOWN, _NEW_ITEMS = 3, 8
_PATIENCE_SECONDS = 300.0

type Rows = list[dict[str, Any]]


def serve(run: Path, items: Path, events: int) -> tuple[Rows, Rows]:
    """Starts once the trainer has taken all its `events`, and standard input has closed."""
    with items.open(newline="") as file:
        listed = list(csv.DictReader(file))
    with serving.Predictor.follow(run, timeout=_PATIENCE_SECONDS) as live:
        sys.stdin.read()
        metrics, started = run / "metrics.json", time.monotonic()
        while not (metrics.exists() and json.loads(metrics.read_text())["events"] == events):
            _pause(started)
        return _candidates(live, listed), _time_new_items(live, items, first_id=len(listed))


def _candidates(live: Any, listed: Rows) -> Rows:
    """Some known items, each followed by a brand-new one from the same author."""
    rows = [
        {"item_id": item_id, "author_id": int(known["author_id"])}
        for number, known in enumerate(listed[-_SHOWN:])
        for item_id in (int(known["item_id"]), len(listed) + number)
    ]
    encoding, columns = live.predictor.encoding, {key: [r[key] for r in rows] for key in rows[0]}
    outputs = live.predict(encoding.encode(columns | {"user_id": [0], "device": ["phone"]}))
    return [
        row | {"found": bool(found)} | dict(zip(encoding.labels, scores.tolist(), strict=True))
        for row, found, scores in zip(rows, outputs["found"], outputs["scores"], strict=True)
    ]


def _time_new_items(live: Any, items: Path, first_id: int) -> Rows:
    """Appends items to the catalogue's file, and asks for each until it is found."""
    rows, encode = [], live.predictor.encoding.encode
    for author in range(_NEW_ITEMS):
        item = first_id + author
        request = encode({"user_id": [0], "item_id": [item], "author_id": [author]})
        before, started = live.predict(request), time.monotonic()
        with items.open("a", newline="") as file:
            csv.writer(file).writerow([item, author, author, 20.0, time.time_ns() // 10**6])
        while not (after := live.predict(request))["found"][0]:
            _pause(started)
        rows.append(
            {
                "item_id": item,
                "found before": bool(before["found"][0]),
                "click before": float(before["scores"][0, 0]),
                "found after": bool(after["found"][0]),
                "click after": float(after["scores"][0, 0]),
                "seconds": time.monotonic() - started,
            }
        )
    return rows


def _pause(started: float) -> None:
    if time.monotonic() > started + _PATIENCE_SECONDS:
        raise TimeoutError("the trainer did not answer")
    time.sleep(0.005)


if __name__ == "__main__":
    print(json.dumps(serve(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))))
