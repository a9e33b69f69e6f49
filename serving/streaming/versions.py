"""Puts a run's predictors on an earlier snapshot, and lets them go again. It needs no trainer."""

from __future__ import annotations

import contextlib
import json
import re
import time

from jmemlayer.deltas.message import Position
from jmemlayer.serving.artifacts import artifact
from jmemlayer.serving.streaming import status
from jmemlayer.serving.streaming.snapshots import stream_of
from jmemlayer.storage import files, folders, paths
from jmemlayer.storage.paths import Location


def rollback(run: str | Location, to: str | int | None = None) -> artifact.Artifact:
    """Puts every predictor of a run on an earlier snapshot, and keeps it there until `release`.

    It works whether or not the trainer is running. `Streamer` has an example.

    Args:
        run: A run's folder or URL.
        to: A snapshot's number; or a version from a response or from `inspect`, to pick the
            newest snapshot that is no later. By default, the one before what is being served.

    Returns:
        The snapshot that is now served.

    Raises:
        ValueError: The run has no such snapshot.
        FormatError: The snapshot is damaged.
    """
    run = paths.locate(run)
    streams = {path: stream for path in _snapshots(run) if (stream := stream_of(path))}
    target = artifact.Artifact(_previous(run, streams) if to is None else _named(run, streams, to))
    target.folder.verify()
    marker, before = _marker(run), files.read(_marker(run))
    files.write(
        marker, json.dumps({"snapshot": int(target.path.name), "since": time.time()}).encode()
    )
    if not folders.exists(target.path):
        files.write(marker, before) if before else files.remove(marker)
        raise ValueError(f"the trainer has just pruned {target.path}: choose another")
    return target


def release(run: str | Location) -> bool:
    """Ends a `rollback`, so that predictors serve the newest model again.

    Args:
        run: A run's folder or URL.

    Returns:
        Whether the run was rolled back.
    """
    _snapshots(run := paths.locate(run))
    held = _marker(run).exists()
    files.remove(_marker(run))
    return held


def _marker(run: Location) -> Location:
    return run / artifact.SNAPSHOTS / artifact.HOLD


def _snapshots(run: Location) -> list[Location]:
    if not (found := artifact.snapshots(run)):
        cause = "is not a run with snapshots" if run.exists() else "does not exist"
        raise FileNotFoundError(f"{run} {cause}")
    return found


def _previous(run: Location, streams: dict[Location, artifact.Stream]) -> Location:
    earlier, last_word = list(streams), None
    with contextlib.suppress(folders.FormatError):  # A power cut must not prevent a rollback.
        last_word = status.read(run)
    if held := artifact.held(run):
        earlier = [path for path in earlier if int(path.name) < int(held.name)]
    elif earlier and not (last_word and last_word.position > streams[earlier[-1]].position):
        earlier.pop()  # No delta follows the newest snapshot, so that is what is being served.
    if not earlier:
        raise ValueError(f"{run} keeps no snapshot earlier than the one being served")
    return earlier[-1]


def _named(run: Location, streams: dict[Location, artifact.Stream], to: str | int) -> Location:
    if not (name := re.fullmatch(r"([0-9]{1,20})(?:\.([0-9]{1,20}))?", str(to))):
        raise ValueError(f"{to!r} is neither a snapshot's number nor a version, as EPOCH.SEQUENCE")
    if name[2] is None:
        path = artifact.snapshot_path(run, int(name[1]))
        matches = [path] if path.exists() else []
    else:
        wanted = Position(int(name[1]), int(name[2]))
        # An epoch later than any here is not this run's. An earlier one may have been pruned.
        known = any(stream.position.epoch >= wanted.epoch for stream in streams.values())
        matches = [path for path, stream in streams.items() if known and stream.position <= wanted]
    if not matches:
        kept = ", ".join(f"{int(p.name)} ({s.position.version})" for p, s in streams.items())
        raise ValueError(f"{run} keeps no snapshot for {to}. It has: {kept}")
    return matches[-1]
