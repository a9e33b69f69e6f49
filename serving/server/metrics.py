"""What a server reports to Prometheus."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from jmemlayer.serving.streaming.follower import FollowerStats

_REQUEST_BUCKETS = (0.0005, 0.001, 0.002, 0.003, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
_DELTA_BUCKETS = (0.05, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300)


class ServerMetrics:
    """No label holds anything that a client sent."""

    def __init__(self) -> None:
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"jmemlayer_{name}", text, labels, registry=registry)

        def gauge(name: str, text: str, *labels: str) -> prometheus.Gauge:
            return prometheus.Gauge(f"jmemlayer_{name}", text, labels, registry=registry)

        def seconds(
            name: str, text: str, buckets: tuple[float, ...], *labels: str
        ) -> prometheus.Histogram:
            name = f"jmemlayer_{name}_seconds"
            return prometheus.Histogram(name, text, labels, buckets=buckets, registry=registry)

        self.requests = counter("requests", "Inference requests, by HTTP status.", "code")
        self.latency = seconds(
            "request_latency", "Of answered requests.", _REQUEST_BUCKETS, "model"
        )
        self.time_to_serve = seconds(
            "time_to_serve", "From a delta's oldest change until it was applied.", _DELTA_BUCKETS
        )
        self.ready = gauge("ready", "Whether it is loaded, compiled and caught up.")
        self.queued = gauge("queued_requests", "Requests that are running or waiting.")
        self.shard_up = gauge("shard_up", "Whether the front is using a shard.", "shard")
        self.shard_errors = counter("shard_errors", "Failed or late calls to a shard.", "shard")
        self.shard_misses = counter(
            "shard_misses", "Rows that the front knew of but did not get.", "shard", "reason"
        )
        self._lock = threading.Lock()
        self._candidates = self._covered = self._hits = self._misses = 0
        self.follower_stats: Callable[[], FollowerStats] = FollowerStats
        registry.register(self)
        self.reported: Any = registry  # With several workers, it collects from them all.

    def as_text(self) -> bytes:
        return prometheus.generate_latest(self.reported)

    def note_scores(self, outputs: Mapping[str, np.ndarray]) -> None:
        count = len(next(iter(outputs.values())))
        covered = np.ones(count, bool)
        for output in outputs.values():
            if not (finite := np.isfinite(output)).all():
                covered &= finite.reshape(count, -1).all(axis=1)
        found = outputs.get("found", np.empty(0))
        hits = int(np.count_nonzero(found))
        with self._lock:
            self._candidates += count
            self._covered += int(np.count_nonzero(covered))
            self._hits += hits
            self._misses += found.size - hits

    def collect(self) -> Iterator[Metric]:
        stats = self.follower_stats()
        with self._lock:
            candidates, covered = self._candidates, self._covered
            hits, misses = self._hits, self._misses
        for name, text, total in (
            ("candidates", "Candidates in answered requests.", candidates),
            ("covered_candidates", "Candidates whose outputs were all finite.", covered),
            ("cache_hits", "True values in the output `found`.", hits),
            ("cache_misses", "False values in the output `found`.", misses),
            ("deltas", "Deltas applied.", stats.deltas),
            ("delta_rows", "Rows in those deltas.", stats.rows),
            ("snapshot_loads", "Snapshots loaded.", stats.loads),
            (
                "rejected_snapshots",
                "Times that a snapshot failed to load.",
                stats.rejected_snapshots,
            ),
            ("rejected_messages", "Damaged messages in the log.", stats.rejected_messages),
            ("log_gaps", "Deltas that were missing or damaged.", stats.gaps),
            ("follower_errors", "All faults in following the run.", stats.errors),
        ):
            yield CounterMetricFamily(f"jmemlayer_{name}", text, total)
        for name, text, value in (
            ("hit_rate", "Since the start.", hits / (hits + misses) if hits + misses else None),
            ("coverage", "Since the start.", covered / candidates if candidates else None),
            ("log_lag_messages", "Messages in the log that are not yet applied.", stats.lag),
            (
                "log_sequence",
                "The last message applied.",
                stats.position and stats.position.sequence,
            ),
            ("snapshot_age_seconds", "Of the run's newest good snapshot.", stats.snapshot_age),
            (
                "gate_closed",
                "Whether the trainer is holding changes back.",
                stats.gate and stats.gate != "open",
            ),
            ("rolled_back", "Whether a rollback holds this server.", stats.rolled_back),
            ("heartbeat_age_seconds", "Since the trainer last showed life.", stats.heartbeat_age),
            ("trainer_update_age_seconds", "Since its loop last turned.", stats.update_age),
            (
                "trainer_stopped",
                "Whether the trainer exited in good order.",
                stats.trainer and stats.trainer == "stopped",
            ),
        ):
            number = math.nan if value is None else float(value)
            yield GaugeMetricFamily(f"jmemlayer_{name}", text, number)
