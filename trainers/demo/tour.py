"""Trains on a synthetic feed, publishes, scores, compares systems, then goes live."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from jmemlayer import serving
from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.demo.arrivals import run_live_demo
from jmemlayer.trainers.replay import compare
from jmemlayer.trainers.synthetic import Feed
from jmemlayer.trainers.train import Progress, Result, quiet, train

_SHOWN = 3


@dataclasses.dataclass(frozen=True)
class Demo:
    feed: Feed
    result: Result
    candidates: list[dict[str, Any]]  # One request's items, with `found` and a score a label.
    arrivals: list[dict[str, Any]]  # What `run_live_demo` returns.
    comparison: compare.Comparison
    report: Path


def run_demo(out: Path | None, progress: Progress = quiet) -> Demo:
    """Keeps the run in `out`, if given. Otherwise only the report is kept, in a new folder."""
    feed, reports = Feed(), out or Path(tempfile.mkdtemp(prefix="jmemlayer-report-"))
    with tempfile.TemporaryDirectory(prefix="jmemlayer-demo-") as folder:
        data = feed.write(Path(folder))
        out = out or Path(folder) / "run"
        result = train(data, Settings(), out, progress, devices=1)
        predictor = serving.Predictor.load(out)
        known = (
            pq.read_table(Path(folder) / "items.parquet").slice(feed.items // 2, _SHOWN).to_pydict()
        )
        # Each known item is followed by a brand-new one from the same author.
        items = [i for n, item in enumerate(known["item_id"]) for i in (item, feed.items + n)]
        authors = [author for author in known["author_id"] for _ in range(2)]
        request = {"user_id": [0], "device": ["phone"], "item_id": items, "author_id": authors}
        assert predictor.encoding is not None
        outputs = predictor.predict(predictor.encoding.encode(request))
        progress("Comparing with a conventional cache", 0, 1)
        comparison = compare.compare(data, Settings(), reports, title="a synthetic feed")
        progress("Training and serving live", 0, 1)
        (live := Path(folder) / "live").mkdir()
        arrivals = run_live_demo(live)
    candidates = [
        {"item_id": item, "author_id": author, "found": bool(found)}
        | dict(zip(predictor.encoding.labels, scores.tolist(), strict=True))
        for item, author, found, scores in zip(
            items, authors, outputs["found"], outputs["scores"], strict=True
        )
    ]
    return Demo(feed, result, candidates, arrivals, comparison, reports / compare.REPORT)
