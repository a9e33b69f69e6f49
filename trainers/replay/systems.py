"""The systems that are compared: each is a way to train and a way to serve."""

import dataclasses
from typing import Literal

from jmemlayer.trainers.online.harness import Variant

CONVENTIONAL, MEMORY_LAYER, UPPER_BOUND = "conventional", "memory_layer", "upper_bound"


@dataclasses.dataclass(frozen=True)
class Training:
    """Systems with equal `Training`s share one run."""

    variant: Variant = dataclasses.field(default_factory=Variant)
    always_on: bool = True
    pool: bool = True


@dataclasses.dataclass(frozen=True)
class System:
    name: str
    summary: str
    serving: Literal["int8", "float", "streamed", "snapshots", "rebuilt", "towers"] = "int8"
    training: Training = dataclasses.field(default_factory=Training)


MAIN = (
    System(
        CONVENTIONAL,
        "A cache rebuilt from an older checkpoint, a job for new items, a fixed score for misses",
        "rebuilt",
    ),
    System(MEMORY_LAYER, "The table that training writes, streamed to a predictor in int8"),
    System(UPPER_BOUND, "The item tower runs on every request, in float32", "towers"),
)
ABLATIONS = (
    System("no_always_on", "No always-on embeddings", training=Training(always_on=False)),
    System("no_pool", "Only training on an item caches it", training=Training(pool=False)),
    System("no_streaming", "Cached rows reach the predictor in snapshots only", "snapshots"),
    System(
        "l2",
        "Rows descend on an L2 loss, halfway at each write",
        training=Training(Variant(l2_rate=0.5)),
    ),
    System(
        "read_before",
        "Training reads the cache before its write",
        training=Training(Variant(read="before")),
    ),
    System(
        "no_int8",
        "The tables are held and served in float32",
        "float",
        Training(Variant(int8=False)),
    ),
    System(
        "hashing_trick",
        "IDs that hash alike share a row, in place of MPZCH",
        training=Training(Variant(hashed=True)),
    ),
)
