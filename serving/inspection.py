"""Describes a run or an artifact, reading no more of its tables than the question needs."""

import contextlib
import dataclasses
import importlib.metadata
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmemlayer.deltas import logs, message
from jmemlayer.kernels.quantization import dequantize
from jmemlayer.serving.artifacts import artifact
from jmemlayer.serving.artifacts.manifest import VERSION, Manifest, Tensor
from jmemlayer.serving.encoding.cells import CellError
from jmemlayer.serving.id_rules import required_ids
from jmemlayer.serving.server.buckets import Buckets, patch, shard_slots
from jmemlayer.serving.streaming import status
from jmemlayer.serving.streaming.follower import Follower
from jmemlayer.storage import files, folders, paths
from jmemlayer.storage.paths import Location
from jmemlayer.table.geometry import FIRST_TAG
from jmemlayer.table.ids import Int64, int64
from jmemlayer.table.spec import SIZE


def inspect(
    run: str | Location, id: int | str | None = None, stream: str | Path | None = None
) -> dict[str, Any]:
    """Describes a run, as `jmemlayer inspect` does.

    Args:
        run: A run's folder or URL, or an artifact.
        id: An ID, as an integer or as text. The result then has what each table stores for it.
        stream: Where the log is, if not where the snapshots say.

    Returns:
        A dict that converts to JSON. It covers the trainer, any rollback, the snapshots, the served
        model, its tables and the log.
    """
    run = paths.locate(run)
    served, opened, snapshots = artifact.find(run), {}, []
    for path in artifact.snapshots(run) or [served]:
        try:
            opened[path] = artifact.Artifact(path)
            snapshots.append(describe_snapshot(opened[path]))
        except (folders.FormatError, FileNotFoundError) as error:
            snapshots.append({"path": str(path), "error": str(error)})
    if not opened:
        raise folders.FormatError(snapshots[-1]["error"])
    newest = [*opened.values()][-1]
    source, held = opened.get(served, newest), artifact.held(run)
    report: dict[str, Any] = {
        "versions": {
            "jmemlayer": importlib.metadata.version("jmemlayer"),
            "jax": jax.__version__,
            "published_with_jax": source.jax_version,
            "artifact_format": VERSION,
            "delta_format": message.VERSION,
        },
        "trainer": _trainer(run),
        "rollback": held
        and {"path": str(held), "version": opened[held].version if held in opened else None},
        "snapshots": snapshots,
        "model": _model(source.manifest),
        "tables": _tables(source),
        "log": None if served == run else _log(run, newest.stream, stream),
    }
    if id is not None:
        head = (report["log"] or {}).get("head") or 0
        report["id"] = _stored(run, id, stream, head)
    return report


def describe_snapshot(source: artifact.Artifact) -> dict[str, Any]:
    stream = source.stream
    taken_at = stream.created_at if stream else files.modified(source.path / folders.MANIFEST)
    return {
        "path": str(source.path),
        "version": source.version,
        "bytes": sum(files.sizes(source.path).values()),
        **dated(taken_at or 0),
        **(stream.position._asdict() | {"metrics": stream.metrics} if stream else {}),
    }


def dated(unix_time: float) -> dict[str, Any]:
    return {
        "time": datetime.fromtimestamp(unix_time, UTC).isoformat(timespec="seconds"),
        "age_seconds": round(time.time() - unix_time, 1),
    }


def _trainer(run: Location) -> dict[str, Any] | None:
    try:
        last = status.read(run)
    except folders.FormatError as error:
        return {"error": str(error)}
    if last is None:
        return None
    report = last.report()
    return {
        "state": last.trainer,
        "gate": last.gate,
        "gate_reason": last.gate_reason,
        "version": last.position.version,
        **{f"{age}_seconds": round(report[age], 1) for age in ("heartbeat_age", "update_age")},
    }


def _model(manifest: Manifest) -> dict[str, Any]:
    def listed(tensors: tuple[Tensor, ...]) -> dict[str, str]:
        return {
            t.name: f"{t.dtype}[{', '.join(map(str, (1 if t.per_request else 'n', *t.shape)))}]"
            for t in tensors
        }

    return {
        "inputs": listed(manifest.inputs),
        "outputs": listed(manifest.outputs),
        "labels": manifest.encoding and manifest.encoding["labels"],
        "dense_parameters": sum(int(np.prod(p.shape)) for p in manifest.parameters),
    }


def _tables(source: artifact.Artifact) -> dict[str, Any]:
    specs = source.manifest.tables
    keys = [artifact.table_key(i, spec.counters_name) for i, spec in enumerate(specs.values())]
    counters = source.folder.read_arrays(dict.fromkeys(keys, jax.ShapeDtypeStruct((3,), np.uint32)))
    sizes = [int(np.asarray(counters[key])[SIZE]) for key in keys]
    return {
        path: {
            "capacity": spec.geometry.capacity,
            "ids": size,
            "occupancy": round(size / spec.geometry.capacity, 4),
            "dim": spec.dim,
            "num_features": spec.num_features,
            "bytes": spec.shard_bytes,
            **dataclasses.asdict(spec.geometry),
        }
        for (path, spec), size in zip(specs.items(), sizes, strict=True)
    }


def _log(
    run: Location, stream: artifact.Stream | None, location: str | Path | None
) -> dict[str, Any] | None:
    if stream is None or not (location := location or stream.location(run)):
        return None
    log = logs.open_log(location, stream.position.epoch)
    with contextlib.closing(log):
        try:
            head = max(log.head(), stream.position.sequence)
        except Exception as error:  # Each kind of log has its own errors.
            return {"location": stream.log, "error": str(error)}
    lag = head - stream.position.sequence
    return {"location": stream.log, "head": head, "snapshot_lag_messages": lag}


def _stored(run: Location, id: int | str, stream: str | Path | None, head: int) -> dict[str, Any]:
    try:
        key = required_ids([str(id)]).keys
    except CellError as error:
        raise ValueError(error.cause) from None
    replica = _OneId(int64(key))
    with Follower(run, replica, stream=stream) as follower:
        # A live trainer's log has no end, so stop at `head`, where it ended when we began.
        while follower.poll() and (at := follower.stats().position) and at.sequence < head:
            pass
        stats = follower.stats()
    if stats.snapshot is None:
        raise folders.FormatError(stats.last_error)
    return {
        "key": int(key[0]),
        "snapshot": str(stats.snapshot),
        "sequence": stats.position and stats.position.sequence,
        "tables": replica.entries(),
    }


class _OneId:
    """A `Replica` of the one bucket of each table in which an ID may live."""

    def __init__(self, key: Int64) -> None:
        self._key = key
        self._buckets: dict[str, Buckets] = {}

    def load(self, snapshot: artifact.Artifact) -> None:
        buckets = {}
        for path, spec in snapshot.manifest.tables.items():
            geometry = spec.geometry
            home = int(geometry.address(jnp.asarray(self._key.words))[0][0])
            slots = shard_slots(geometry, home // geometry.bucket_size, geometry.num_buckets)
            buckets[path] = Buckets(snapshot, path, slots, [column.name for column in spec.columns])
        self._buckets = buckets

    def apply(self, delta: message.Delta) -> None:
        patch(self._buckets, delta)

    def entries(self) -> dict[str, Any]:
        return {path: self._entry(bucket) for path, bucket in self._buckets.items()}

    def _entry(self, bucket: Buckets) -> dict[str, Any]:
        stored = bucket.take(np.asarray(bucket.slots))
        matches = (stored["tags"] >= FIRST_TAG) & (Int64(stored["keys"]) == self._key)
        if not matches.any():
            return {"found": False}
        at = int(matches.argmax())
        features = (
            np.asarray(Int64(stored["features"][at])).tolist() if "features" in stored else []
        )
        return {
            "found": True,
            "slot": bucket.slots[at],
            "features": features,
            "row": dequantize(stored["rows"][at], stored["scales"][at]).tolist(),
        }
