"""A collision-free item embedding cache for JAX that training writes and serving reads."""

from typing import TYPE_CHECKING

from jmemlayer import lazy

if TYPE_CHECKING:
    from jmemlayer.jax_internals.audit import DroppedWriteError as DroppedWriteError
    from jmemlayer.jax_internals.audit import TableCopyWarning as TableCopyWarning
    from jmemlayer.layers.commit import committing as committing
    from jmemlayer.layers.commit import metrics as metrics
    from jmemlayer.layers.commit import value_and_grad as value_and_grad
    from jmemlayer.layers.cross_features import count_overlap as count_overlap
    from jmemlayer.layers.hash_embedding import HashEmbedding as HashEmbedding
    from jmemlayer.layers.memory_layer import MemoryLayer as MemoryLayer
    from jmemlayer.layers.optimizers import rowwise_adagrad as rowwise_adagrad
    from jmemlayer.layers.table_layer import TableState as TableState
    from jmemlayer.layers.table_layer import as_served as as_served
    from jmemlayer.storage.checkpoint import restore as restore
    from jmemlayer.storage.checkpoint import save as save
    from jmemlayer.storage.checkpoint import save_in_background as save_in_background
    from jmemlayer.storage.folders import FormatError as FormatError
    from jmemlayer.storage.torchrec import from_torchrec as from_torchrec
    from jmemlayer.table.eviction import LRU as LRU
    from jmemlayer.table.eviction import TTL as TTL
    from jmemlayer.table.ids import Int64 as Int64
    from jmemlayer.table.ids import concatenate as concatenate
    from jmemlayer.table.ids import int64 as int64
    from jmemlayer.table.rehashing import resize as resize
    from jmemlayer.table.results import Items as Items
    from jmemlayer.table.results import Lookup as Lookup
    from jmemlayer.table.results import Matches as Matches
    from jmemlayer.table.results import Metrics as Metrics
    from jmemlayer.table.results import WriteReport as WriteReport
    from jmemlayer.table.searching import Between as Between
    from jmemlayer.table.table import Table as Table

# Each name loads on first use: `jmemlayer --help` need not wait for JAX, nor a predictor for Flax.
__all__, __getattr__, __dir__ = lazy.exports(__name__)
