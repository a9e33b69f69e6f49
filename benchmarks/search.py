"""`Table.search` beside Faiss's exhaustive indexes and a bare read of the same memory.

    JAX_PLATFORMS=cpu python benchmarks/search.py [--items 1000000] [--dim 64] [--k 100]

All sides use every core, and take turns, so that a busy machine slows them alike.
"""

import argparse
import functools
import os
import time
from concurrent.futures import ThreadPoolExecutor

import faiss
import jax
import numba
import numpy as np

import jmemlayer as jml
from jmemlayer.table.allocation import on_huge_pages

THREADS = len(os.sched_getaffinity(0))
PEERS = {"float32": ["Flat"], "int8": ["Flat", "SQ8"]}  # Those that keep the rows' precision.
SETTLE_SECONDS = 0.03  # Faiss's threads spin for a while after a search.


@numba.njit(nogil=True)
def add_up(words):
    """In two streams, which a core reads faster than one."""
    total, half = np.uint64(0), len(words) // 2
    first, second = words[:half], words[half:]
    for index in range(half):
        total += first[index] + second[index]
    return total


def bare_read(table, pool):
    """A call that reads each byte that a search must: all slots' rows, scales and tags."""
    names = {"rows", "scales", "tags"} & set(table.arrays)
    words = [np.asarray(table.arrays[name]).reshape(-1).view(np.uint64) for name in names]
    shares = list(zip(*(np.array_split(column, THREADS) for column in words), strict=True))
    size = sum(column.nbytes for column in words)
    return size, lambda: list(pool.map(lambda share: list(map(add_up, share)), shares))


def fill(dtype, rows, load):
    table = jml.Table.create(int(len(rows) / load), rows.shape[1], dtype=dtype, eviction=None)
    table, _ = table.write(np.arange(len(rows)), rows, donate=True)
    assert table.size == len(rows)
    on_huge_pages(table.arrays)
    return table


def make_index(name, rows):
    index = faiss.index_factory(rows.shape[1], name, faiss.METRIC_INNER_PRODUCT)
    index.train(rows[:100_000])
    index.add(rows)
    return index


def check(table, queries, k):
    """The scores are the highest that NumPy finds."""
    scores = queries @ table.items().rows.T
    highest = -np.sort(np.partition(-scores, k - 1, axis=1)[:, :k], axis=1)
    for count in 1, len(queries):
        np.testing.assert_allclose(table.search(queries[:count], k).scores, highest[:count], 1e-5)


def median_milliseconds(calls, rounds):
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(SETTLE_SECONDS)
            jax.block_until_ready(call())  # Wakes its threads.
            start = time.perf_counter()
            jax.block_until_ready(call())
            times[name].append(time.perf_counter() - start)
    return {name: 1e3 * np.median(each) for name, each in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in ("items", 10**6), ("dim", 64), ("k", 100), ("queries", 32), ("rounds", 11):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--load", type=float, default=0.75)
    options = parser.parse_args()
    print(f"{vars(options)}, {THREADS} threads, Faiss {faiss.__version__}")

    faiss.omp_set_num_threads(THREADS)
    rng, pool = np.random.default_rng(0), ThreadPoolExecutor(THREADS)
    rows = rng.standard_normal((options.items, options.dim), np.float32)
    queries = rng.standard_normal((options.queries, options.dim), np.float32)
    indexes = {name: make_index(name, rows) for name in PEERS["int8"]}
    for dtype, peers in PEERS.items():
        table = fill(dtype, rows, options.load)
        check(table, queries, options.k)
        size, read = bare_read(table, pool)
        for count in 1, options.queries:
            sides = {"jmemlayer": table} | {name: indexes[name] for name in peers}
            calls = {
                name: functools.partial(side.search, queries[:count], options.k)
                for name, side in sides.items()
            }
            times = median_milliseconds(calls | {"read": read}, options.rounds)
            ours, reading = times.pop("jmemlayer"), times.pop("read")
            theirs = ", ".join(
                f"{name} {ms:.1f} ms ({ms / ours:.2f}x)" for name, ms in times.items()
            )
            print(
                f"{dtype:7} {count:3} queries: {ours:5.1f} ms | {theirs} |"
                f" bare read {reading:.1f} ms at {size / reading / 1e6:.0f} GB/s"
                f" ({reading / ours:.0%})"
            )


if __name__ == "__main__":
    main()
