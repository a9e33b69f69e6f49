"""The defaults of the options that `Table.create` and the layers, in NNX and Linen, have alike."""

from typing import Final

import jax.numpy as jnp

from jmemlayer.table.eviction import LRU
from jmemlayer.table.geometry import DEFAULT_PROBE

EVICTION: Final = LRU()
ADMISSION: Final = 1.0
MAX_PROBE: Final = DEFAULT_PROBE
DTYPE: Final = jnp.float32
IMPLEMENTATION: Final = "auto"

READ_ORDER: Final = "after"  # Of a `MemoryLayer`.
INIT_SCALE: Final = 0.01  # Of a `HashEmbedding`.
