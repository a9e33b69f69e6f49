"""Mosaic GPU kernels of the table, bit for bit those of `jmemlayer.kernels.xla`.

Each takes `interpret=True` to run in the Pallas interpreter, which needs no GPU.
"""

from .rows import gather, gather_dequantized, scatter
from .windows import oldest, probe

__all__ = ["gather", "gather_dequantized", "oldest", "probe", "scatter"]
