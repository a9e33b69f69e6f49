"""The inputs that both sides of a benchmark share, and the way that a call is timed."""

import dataclasses
import functools
import itertools
import time

import numpy as np

MAX_PROBE = 128
_DISTINCT_IDS = 2**19  # Batches repeat only after this many IDs, far more than the caches hold.
_SECONDS = 0.25


@dataclasses.dataclass(frozen=True)
class Case:
    capacity: int
    dim: int
    load: float
    batch: int
    zipf: bool = False

    def __str__(self):
        kind = "zipf" if self.zipf else "uniform"
        return f"{self.capacity // 1024}k x {self.dim}, {self.load:.0%}, {self.batch}, {kind}"

    @property
    def table(self):
        return self.capacity, self.dim, self.load


@functools.lru_cache(1)
def candidates(capacity, load):
    """IDs to insert. A table only fills up if it is offered more than it holds."""
    count = int(capacity * (1.25 if load == 1 else load))
    return np.random.default_rng(0).integers(1, 2**62, count)


def rows_for(ids, dim, version=0):
    """Rows that follow from their IDs, so that any answer can be checked."""
    return ((ids % 251 + version)[:, None] + np.arange(dim) % 7).astype(np.float32) / 256


def batches(case, resident, new_share=0.0):
    """Batches of `resident` IDs, with some that no table has seen."""
    rng = np.random.default_rng(1)
    shape = max(4, _DISTINCT_IDS // case.batch), case.batch
    # Drawing ranks log-uniformly is Zipf's law with exponent 1.
    ranks = (
        len(resident) ** rng.random(shape) - 1 if case.zipf else len(resident) * rng.random(shape)
    )
    ids = rng.permutation(resident)[ranks.astype(np.int64)]
    return np.where(rng.random(shape) < new_share, rng.integers(2**62, 2**63, shape), ids)


def measure(benchmark, call, inputs, rounds=None):
    """Times `call` on each input in turn. Returns the index of the last, and its result."""
    indices = itertools.cycle(range(len(inputs)))
    call(inputs[next(indices)])  # Compiles.
    start = time.perf_counter()
    call(inputs[next(indices)])
    rounds = rounds or int(np.clip(_SECONDS / (time.perf_counter() - start), 5, 2000))
    last = {}

    def setup():
        last["index"] = next(indices)
        return (inputs[last["index"]],), {}

    result = benchmark.pedantic(call, setup=setup, rounds=rounds)
    return last["index"], result
