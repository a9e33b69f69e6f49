"""What a server serves: one named model, which a `Follower` keeps up to date."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jmemlayer.serving.server.protocol import Port, Request
from jmemlayer.serving.streaming.follower import Replica

Answer = tuple[Mapping[str, np.ndarray], Mapping[str, str]]  # Outputs, and parameters.


class Model(NamedTuple):
    """One snapshot's model. `infer` suits any thread, and raises `ProtocolError` for bad input."""

    inputs: Sequence[Port]
    outputs: Sequence[Port]
    infer: Callable[[Request], Answer]


class Service(Replica, Protocol):
    name: str
    model: Model | None  # Replaced whole by each snapshot.
