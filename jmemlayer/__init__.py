"""A collision-free item embedding cache for JAX that training writes and serving reads."""

from typing import TYPE_CHECKING

from jmemlayer import lazy

if TYPE_CHECKING:
    from jmemlayer.audit import DroppedWriteError as DroppedWriteError
    from jmemlayer.audit import TableCopyWarning as TableCopyWarning
    from jmemlayer.checkpoint import restore as restore
    from jmemlayer.checkpoint import save as save
    from jmemlayer.checkpoint import save_in_background as save_in_background
    from jmemlayer.commit import committing as committing
    from jmemlayer.commit import metrics as metrics
    from jmemlayer.commit import value_and_grad as value_and_grad
    from jmemlayer.cross_features import count_overlap as count_overlap
    from jmemlayer.eviction import LRU as LRU
    from jmemlayer.eviction import TTL as TTL
    from jmemlayer.hash_embedding import HashEmbedding as HashEmbedding
    from jmemlayer.ids import Int64 as Int64
    from jmemlayer.ids import concatenate as concatenate
    from jmemlayer.ids import int64 as int64
    from jmemlayer.memory_layer import MemoryLayer as MemoryLayer
    from jmemlayer.optimizers import rowwise_adagrad as rowwise_adagrad
    from jmemlayer.rehashing import resize as resize
    from jmemlayer.results import Items as Items
    from jmemlayer.results import Lookup as Lookup
    from jmemlayer.results import Metrics as Metrics
    from jmemlayer.results import WriteReport as WriteReport
    from jmemlayer.storage import FormatError as FormatError
    from jmemlayer.table import Table as Table
    from jmemlayer.table_layer import TableState as TableState
    from jmemlayer.table_layer import as_served as as_served
    from jmemlayer.torchrec import from_torchrec as from_torchrec

# Each name loads on first use: `jmemlayer --help` need not wait for JAX, nor a predictor for Flax.
_EXPORTS = {
    "audit": ("DroppedWriteError", "TableCopyWarning"),
    "checkpoint": ("restore", "save", "save_in_background"),
    "commit": ("committing", "metrics", "value_and_grad"),
    "cross_features": ("count_overlap",),
    "eviction": ("LRU", "TTL"),
    "hash_embedding": ("HashEmbedding",),
    "ids": ("Int64", "concatenate", "int64"),
    "memory_layer": ("MemoryLayer",),
    "optimizers": ("rowwise_adagrad",),
    "rehashing": ("resize",),
    "results": ("Items", "Lookup", "Metrics", "WriteReport"),
    "storage": ("FormatError",),
    "table": ("Table",),
    "table_layer": ("TableState", "as_served"),
    "torchrec": ("from_torchrec",),
}
__all__, __getattr__, __dir__ = lazy.exports(__name__, _EXPORTS)
