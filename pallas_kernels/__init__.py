"""Mosaic GPU kernels of the table. They compute what `jmemlayer.kernels` defines.

Each takes `interpret=True` to run in the Pallas interpreter, which needs no GPU.
"""

from .assigning import assign
from .groups import argmax_by_key
from .rows import gather, gather_dequantized, scatter
from .searching import search
from .sums import sum_runs, sum_to_leaders, tally
from .windows import locate, oldest, probe

__all__ = [
    "argmax_by_key",
    "assign",
    "gather",
    "gather_dequantized",
    "locate",
    "oldest",
    "probe",
    "scatter",
    "search",
    "sum_runs",
    "sum_to_leaders",
    "tally",
]
