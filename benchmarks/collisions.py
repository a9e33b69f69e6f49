"""MPZCH's experiment: 150M IDs in 200M slots at probe depth 256, beside the hashing trick.

python benchmarks/collisions.py [--ids N] [--seeds N]
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import jmemlayer as jml

BATCH = 2**16
PATTERNS = ("random", "sequential", "strided")


def batches(pattern, seed, count):
    """`count` distinct IDs, in padded batches with their masks."""
    rng = np.random.default_rng(seed)
    first = rng.integers(2**63, dtype=np.uint64)
    for start in range(0, count, BATCH):
        positions = np.arange(start, start + BATCH, dtype=np.uint64)
        if pattern == "random":
            ids = scramble(first + positions)
        else:
            ids = first + positions * np.uint64(
                1 if pattern == "sequential" else 2 ** (8 + 7 * seed % 29)
            )
        yield jml.int64(ids), positions < count


def scramble(values):
    """SplitMix64. It is a bijection, so the IDs are as good as random and certain to differ."""
    values = values * np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)


@jax.jit(donate_argnums=0)
def insert(table, ids, mask):
    table, report = table.write(ids, jnp.zeros((BATCH, 1)), mask=mask)
    return table, report.metrics.refusals


@jax.jit(donate_argnums=(1, 2))
def mark(table, rows, homes, ids, mask):
    """Marks the row that each ID reads, and the row that the hashing trick would give it."""
    slots, nowhere = table.locate(ids), table.capacity
    rows = rows.at[jnp.where(mask & (slots >= 0), slots, nowhere)].set(True, mode="drop")
    hashed, _ = table.spec.geometry.address(ids.words)
    homes = homes.at[jnp.where(mask, hashed, nowhere)].set(True, mode="drop")
    return rows, homes, (mask & (slots < 0)).sum()


def run(pattern, seed, count):
    """The IDs that share a row, those with no slot, and the hashing trick's collision rate."""
    options = {"max_probe": 256, "eviction": None, "dtype": jnp.bfloat16}
    table, refused, missing = jml.Table.create(count * 4 // 3, 1, **options), 0, 0
    for batch in batches(pattern, seed, count):
        table, refusals = insert(table, *batch)
        refused += int(refusals)
    rows, homes = (jnp.zeros(table.capacity, bool) for _ in range(2))
    for batch in batches(pattern, seed, count):
        rows, homes, misses = mark(table, rows, homes, *batch)
        missing += int(misses)
    assert missing == refused, "an ID that was reported as written cannot be found"
    shared = count - missing - np.count_nonzero(np.asarray(rows))
    return shared, missing, 1 - np.count_nonzero(np.asarray(homes)) / count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ids", type=int, default=150_000_000)
    parser.add_argument("--seeds", type=int, default=5)
    options, failed = parser.parse_args(), False
    print("IDs         seed  share a row  no slot  hashing trick collides")
    for pattern in PATTERNS:
        for seed in range(options.seeds):
            shared, missing, rate = run(pattern, seed, options.ids)
            print(f"{pattern:10} {seed:5} {shared:12} {missing:8} {rate:23.2%}", flush=True)
            failed |= shared > 0 or missing > options.ids / 10_000_000
    raise SystemExit(int(failed))


if __name__ == "__main__":
    main()
