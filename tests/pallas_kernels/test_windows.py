import jax
import numpy as np
import pytest

from jmemlayer.kernels import xla
from jmemlayer.pallas_kernels import oldest, probe

GEOMETRIES = pytest.mark.parametrize(
    ("buckets", "bucket_size", "max_probe", "empty", "x64"),
    [
        pytest.param(3, 512, 128, 0.01, False, id="usual"),
        pytest.param(5, 40, 40, 0.0, False, id="whole-buckets-that-straddle-spans"),
        pytest.param(3, 264, 45, 0.05, True, id="odd-depth-x64"),
        pytest.param(1, 8, 1, 0.2, False, id="smallest"),
    ],
)
QUERIES = 601

xla_probe = jax.jit(xla.probe, static_argnames=("bucket_size", "max_probe"))
xla_oldest = jax.jit(xla.oldest, static_argnames=("bucket_size", "max_probe"))


def window(home, capacity, bucket_size, max_probe):
    if not 0 <= home < capacity:
        return []
    start = home // bucket_size * bucket_size
    return [start + (home - start + step) % bucket_size for step in range(max_probe)]


def add_padding(homes, capacity):
    homes[5:10] = [-1, capacity, capacity + 8, -(2**31), 2**31 - 1]
    homes[10:12] = [0, capacity - 1]
    return homes.astype(np.int32)


@pytest.mark.slow
@GEOMETRIES
def test_probe(run, buckets, bucket_size, max_probe, empty, x64):
    rng = np.random.default_rng(0)
    capacity = buckets * bucket_size
    # Few distinct tags and key words: tags collide, keys half match, and some keys repeat.
    common = rng.choice(np.uint16([1, 0x7FFF, 0x8000, 0x8001, 0xFFFF]), capacity)
    tags = np.where(rng.random(capacity) < 0.6, common, rng.integers(1, 2**16, capacity, np.uint16))
    keys = rng.choice(rng.integers(0, 2**32, 4, np.uint32) * np.uint32([0, 1, 1, 1]), (capacity, 2))
    # Each query names a stored key that is in reach, just too far, or just before its home.
    target = rng.integers(0, capacity, QUERIES)
    edges = rng.choice([-1, 0, max_probe - 1, max_probe], QUERIES)
    distance = np.where(rng.random(QUERIES) < 0.4, edges, rng.integers(0, max_probe, QUERIES))
    homes = target - target % bucket_size + (target - distance) % bucket_size
    homes = add_padding(homes, capacity)
    query_tags, query_keys = tags[target].astype(np.uint32), keys[target]
    query_tags[20:30] = 0
    query_tags[30:40] += 2**16
    tags[rng.random(capacity) < empty] = 0  # Stale keys stay behind.

    expected = np.full(QUERIES, -1, np.int32)
    for query, home in enumerate(homes.tolist()):
        for slot in window(home, capacity, bucket_size, max_probe):
            if tags[slot] == 0:
                break
            if tags[slot] == query_tags[query] and (keys[slot] == query_keys[query]).all():
                expected[query] = slot
                break
    assert 0.1 < np.mean(expected >= 0) < 0.99

    args = tags, keys, query_tags, query_keys, homes
    options = {"bucket_size": bucket_size, "max_probe": max_probe}
    with jax.enable_x64(x64):
        np.testing.assert_array_equal(run(probe, *args, **options), expected, strict=True)
    np.testing.assert_array_equal(xla_probe(*args, **options), expected)


@GEOMETRIES
def test_oldest(run, buckets, bucket_size, max_probe, empty, x64):
    rng = np.random.default_rng(0)
    capacity = buckets * bucket_size
    # Stamps tie and lie on both sides of 2^31, and some windows hold only the highest.
    stamps = rng.choice(rng.integers(2**31 - 2**28, 2**32, 30, np.uint32), capacity)
    stamps[rng.random(capacity) < empty] = 0
    stamps[: capacity // 4] = 0xFFFFFFFF
    homes = add_padding(rng.integers(0, capacity, QUERIES), capacity)

    windows = [window(home, capacity, bucket_size, max_probe) for home in homes.tolist()]
    slots = np.int32([min(slots, key=stamps.__getitem__, default=-1) for slots in windows])
    expected = slots, np.where(slots >= 0, stamps[slots], np.uint32(0xFFFFFFFF))

    options = {"bucket_size": bucket_size, "max_probe": max_probe}
    with jax.enable_x64(x64):
        got = run(oldest, stamps, homes, **options)
    for results in got, xla_oldest(stamps, homes, **options):
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_array_equal(result, wanted, strict=True)


@pytest.mark.parametrize(
    ("stamps", "homes", "bucket_size", "max_probe", "message"),
    [
        (np.zeros(16, np.uint16), np.int32([0]), 8, 8, r"stamps must be uint32\[16\]"),
        (np.zeros(16, np.uint32), np.int32([[0]]), 8, 8, r"homes must be int32\[1\]"),
        (np.zeros(16, np.uint32), np.int32([]), 8, 8, "non-empty rows"),
        (np.zeros(16, np.uint32), np.int32([0]), 4, 4, "multiple of 8"),
        (np.zeros(24, np.uint32), np.int32([0]), 16, 8, "divides the 24 slots"),
        (np.zeros(16, np.uint32), np.int32([0]), 8, 9, "max_probe must be in 1..8"),
        (np.zeros(16, np.uint32), np.int32([0]), 8, 0, "max_probe must be in 1..8"),
    ],
)
def test_bad_arguments_are_refused(stamps, homes, bucket_size, max_probe, message):
    with pytest.raises(ValueError, match=message):
        oldest(stamps, homes, bucket_size=bucket_size, max_probe=max_probe, interpret=True)
