"""The kernels that race, against IDs that take their turns in Python."""

import chex
import jax
import numpy as np
import pytest

from jmemlayer import kernels
from jmemlayer.kernels import hashing
from jmemlayer.pallas_kernels import argmax_by_key, assign, locate
from support import emulated, h100

pytestmark = pytest.mark.slow

PINNED = 2**32 - 1


def windows_of(keys, address, max_probe):
    """Each key's tag, and the slots of its window in order."""
    homes, tags = (np.asarray(x).astype(int) for x in address(*jax.numpy.asarray(keys).T))
    offsets = homes % address.bucket_size
    steps = (offsets[:, None] + np.arange(max_probe)) % address.bucket_size
    return tags, (homes - offsets)[:, None] + steps


def by_turns(columns, keys, ranks, stamps, limits, address, max_probe):
    tags, stored, ages = (np.array(column) for column in columns)
    n, groups = len(keys), {}
    key_tags, windows = windows_of(keys, address, max_probe)
    for i in np.flatnonzero(ranks >= 0):
        groups.setdefault(tuple(keys[i]), []).append(i)
    leaders, slots = np.full((2, n), -1, np.int32)
    previous, inserted, evicted = np.zeros(n, np.uint32), np.zeros(n, bool), np.zeros_like(keys)
    members = {max(group, key=ranks.__getitem__): group for group in groups.values()}
    for leader, group in members.items():
        leaders[group] = leader
        for slot in windows[leader]:
            if tags[slot] == key_tags[leader] and (stored[slot] == keys[leader]).all():
                slots[leader], previous[leader], ages[slot] = slot, ages[slot], PINNED
    for leader in sorted(members, reverse=True):
        slot = min(windows[leader], key=ages.__getitem__)
        if slots[leader] < 0 and ranks[leader] >= n and ages[slot] < limits[members[leader]].max():
            slots[leader], previous[leader], inserted[leader] = slot, ages[slot], True
            evicted[leader] = stored[slot] if ages[slot] else 0
            tags[slot], stored[slot], ages[slot] = key_tags[leader], keys[leader], PINNED
    for leader, group in members.items():
        if slots[leader] >= 0:
            kept = 0 if inserted[leader] else previous[leader]
            ages[slots[leader]] = max(kept, stamps[group].max())
    return [tags, stored, ages, leaders, slots, previous, inserted, evicted]


def crowded(n, num_slots, num_buckets, bucket_size, max_probe):
    """A table that is nearly full, and a batch with repeats, hits and more new IDs than fit."""
    rng = np.random.default_rng(0)
    address = hashing.Address(num_slots, num_buckets, bucket_size)
    # Few words, so that keys half match; and few stamps, on both sides of 2^31, so that they tie.
    pool = rng.choice(rng.integers(0, 2**32, 40, np.uint32), (2 * num_slots, 2))
    times = np.uint32([1, 7, 8, 2**31 + 5, PINNED - 1])

    def batch(keys):
        count = len(keys)
        ranks = np.arange(count, dtype=np.int32) + np.int32(count) * (rng.random(count) < 0.9)
        ranks = np.where(rng.random(count) < 0.9, ranks, np.int32(-1))
        limits = rng.choice(np.uint32([0, 1, 8, PINNED]), count, p=[0.1, 0.1, 0.3, 0.5])
        return [keys, ranks, rng.choice(times, count), limits]

    empty = [np.zeros(shape, dtype) for shape, dtype in [(num_slots, "u2"), ((num_slots, 2), "u4")]]
    empty.append(np.zeros(num_slots, "u4"))
    columns = by_turns(empty, *batch(pool[:num_slots]), address, max_probe)[:3]
    operands = batch(rng.choice(pool, n))
    options = {"address": address, "bucket_size": bucket_size, "max_probe": max_probe}
    return [*columns, *operands], options, by_turns(columns, *operands, address, max_probe)


def with_rows(args, expected, dtype, dim):
    """The same case, in which the low ranks are those of rows that are not finite."""
    rng, ranks, dtype = np.random.default_rng(1), args[4], jax.numpy.dtype(dtype)
    n, (_, _, _, leaders, slots, _, inserted, _) = len(ranks), expected
    column, values = (rng.normal(size=(size, dim)).astype(dtype) for size in (len(args[0]), n))
    values[:, 0] = jax.numpy.finfo(dtype).max
    finite = ranks >= n
    flawed = np.flatnonzero(~finite)
    values[flawed, rng.integers(dim, size=len(flawed))] = rng.choice([np.nan, -np.inf], len(flawed))
    last = dict(zip(leaders, range(n), strict=True))
    stored = (slots >= 0) & ~inserted & finite & [last.get(i) == i for i in range(n)]
    assert stored.any()
    refreshed = column.copy()
    refreshed[slots[stored]] = values[stored]
    ranks = np.where(ranks < 0, ranks, np.arange(n, 2 * n, dtype=np.int32))
    args = [*args[:4], ranks, *args[5:], None, (column, values)]
    return args, [*expected, refreshed, finite, stored]


@pytest.mark.parametrize(
    ("n", "layout", "rows", "x64"),
    [
        pytest.param(300, (240, 6, 40, 19), ("float32", 12), False, id="crowded"),
        pytest.param(40, (64, 4, 16, 2), ("bfloat16", 67), False, id="wide-rows"),
        pytest.param(1, (16, 6, 8, 8), None, True, id="one-known-id-on-a-shard-x64"),
    ],
)
def test_assign(run, n, layout, rows, x64):
    args, options, expected = crowded(n, *layout)
    if n > 100:
        assert expected[6].sum() > 50 and expected[7].any(axis=1).sum() > 20
    if rows:
        args, expected = with_rows(args, expected, *rows)
    else:
        args.append(np.where(expected[6], np.int32(-1), expected[4]))
    with jax.enable_x64(x64):
        chex.assert_trees_all_equal(run(assign, *args, **options), expected, strict=True)


@pytest.mark.parametrize("implementation", ["numba", "xla"])
@pytest.mark.parametrize("layout", [(240, 6, 40, 19), (128, 6, 64, 64)], ids=["whole", "shard"])
def test_the_other_implementations_assign_alike(implementation, layout):
    args, _, expected = crowded(300, *layout)
    options = dict(zip(["num_buckets", "bucket_size", "max_probe"], layout[1:], strict=True))
    call = jax.jit(lambda *args: kernels.Kernels(implementation).assign(*args, **options))
    chex.assert_trees_all_equal(jax.device_get(call(*args)), expected, strict=True)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [(2**16, 64, 1024, 255), (2**18, 8, 2**15, 32)])
def test_a_batch_that_fills_the_gpu_gives_one_result(gpu, layout):
    args, options, expected = crowded(200_000, *layout)
    args, expected = with_rows(args, expected, "float32", 128)
    for _ in range(20):
        chex.assert_trees_all_equal(jax.device_get(assign(*args, **options)), expected)


def test_locate(run):
    (tags, keys, _, queries, *_), options, _ = crowded(300, 240, 6, 40, 19)
    places = {tuple(key): slot for slot, key in enumerate(keys) if tags[slot]}
    expected = np.int32([places.get(tuple(key), -1) for key in queries])
    got = run(locate, tags, keys, queries, **options)
    chex.assert_trees_all_equal(got, (expected, expected >= 0), strict=True)


def repeats(words):
    rng, n = np.random.default_rng(0), 400
    keys = rng.choice(rng.integers(0, 2**32, 100 // words**3, np.uint32), (n, words))
    ranks = np.where(rng.random(n) < 0.9, np.arange(n) + n * (rng.random(n) < 0.5), -1)
    best = {tuple(keys[i]): i for i in np.argsort(ranks)}
    expected = np.where(ranks >= 0, [best[tuple(key)] for key in keys], -1)
    return keys, ranks.astype(np.int32), expected


@pytest.mark.parametrize("words", [1, 2])
def test_argmax_by_key(run, words):
    keys, ranks, expected = repeats(words)
    np.testing.assert_array_equal(run(argmax_by_key, keys, ranks), expected)


@pytest.mark.h100_compile
def test_a_race_fails_in_the_emulator():
    h100.require_compiler()
    keys, ranks, _ = repeats(1)

    def last_writer_wins(ptx):
        assert "atom.global.max.u32" in ptx
        return ptx.replace("atom.global.max.u32", "atom.global.exch.b32")

    with pytest.raises(AssertionError, match=r"and . differ"):
        emulated.run(argmax_by_key, keys, ranks, edit=last_writer_wins)
