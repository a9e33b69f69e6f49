"""What a server serves: named models, which a `Follower` keeps up to date."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jmemlayer.serving.artifacts.artifact import Artifact
from jmemlayer.serving.artifacts.predictor import PADDED_SIZES
from jmemlayer.serving.server.protocol import Port, Request
from jmemlayer.serving.streaming.follower import Replica

# The device runs programs in order, so a small request may wait for one piece of a large one.
PIECE_ROWS = PADDED_SIZES[-1]

Answer = tuple[Mapping[str, np.ndarray], Mapping[str, str]]  # Outputs, and parameters.


class Abandoned(Exception):
    """The client has gone, so nobody would read the answer."""


class Unavailable(Exception):
    """A sound request that cannot be answered now."""


class Model(NamedTuple):
    """One snapshot's model. `infer` suits any thread, and raises `ProtocolError` for bad input.

    Its event is set once the client has gone, after which it may raise `Abandoned`.
    """

    inputs: Sequence[Port]
    outputs: Sequence[Port]
    infer: Callable[[Request, threading.Event], Answer]
    skips_unknown_inputs: bool = False


class Service(Replica, Protocol):
    names: tuple[str, ...]
    models: Mapping[str, Model]  # Replaced whole by each snapshot.


def lineage(snapshot: Artifact, held: bool) -> str:
    """Names the epoch or rollback that a server is on. A front uses only shards on its own.

    A rollback gets a name of its own, or a front that was rolled back could still be given the
    later, bad rows of the same epoch.
    """
    return f"the rollback to {snapshot.version}" if held else snapshot.lineage
