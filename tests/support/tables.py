"""A plain-Python MPZCH, and what the tests need to hold a real table against it."""

import dataclasses

import jax
import numpy as np
import pytest

import jmemlayer as jml

IMPLEMENTATIONS = [
    "numba",
    "xla",
    "pallas_interpret",
    pytest.param("pallas", marks=pytest.mark.gpu),
    pytest.param("xla", marks=pytest.mark.gpu, id="xla-gpu"),
]
# The interpreter copies columns, so it is left out where size or memory is the point.
COMPILED_IMPLEMENTATIONS = [each for each in IMPLEMENTATIONS if each != "pallas_interpret"]
EDGE_IDS = [0, -1, 1, 2**32, 2**32 + 1, 2**63 - 1, -(2**63), 2**53 + 1]
WORD = 2**32


def mix(word):
    word %= WORD
    word = (word ^ word >> 16) * 0x85EBCA6B % WORD
    word = (word ^ word >> 13) * 0xC2B2AE35 % WORD
    return word ^ word >> 16


def window(geometry, key):
    """The slots in which `key` may live, in the order of probing."""
    high, low = divmod(key % 2**64, WORD)
    high ^= mix(low + 0x9E3779B9)
    low ^= mix(high + 0x7F4A7C15)
    bucket = mix(low) * geometry.num_buckets // WORD
    home = (high ^ mix(low + 0x94D049BB)) * geometry.bucket_size // WORD
    distances = range(min(geometry.max_probe, geometry.bucket_size))
    return [bucket * geometry.bucket_size + (home + d) % geometry.bucket_size for d in distances]


@dataclasses.dataclass
class Entry:
    key: int
    row: list = None
    features: list = None
    written: int = 0
    deadline: int = -1  # -1 if it was only ever written in the background.


class Model:
    def __init__(self, table):
        self.geometry, self.policy = table.spec.geometry, table.spec.eviction
        self.slots, self.clock = {}, 0

    def locate(self, key):
        return next((slot for slot, entry in self.slots.items() if entry.key == key), -1)

    def delete(self, keys):
        slots = [self.locate(key) for key in keys]
        for slot in slots:
            self.slots.pop(slot, None)
        return slots

    def write(self, keys, rows, features, mask, now, lifetime, background):
        """Returns which entries were written, the evicted IDs, and the metrics."""
        now = self.clock + 1 if now is None else now
        self.clock = max(self.clock, now) if any(mask) else self.clock
        finite = np.isfinite(rows).all(axis=1)
        touched = {key for key, live in zip(keys, mask, strict=True) if live}
        used = {keys[i] for i in range(len(keys)) if mask[i] and not background[i]}
        last = {keys[i]: i for i in range(len(keys)) if mask[i] and finite[i]}
        hits = sum(self.locate(key) >= 0 for key in touched)
        waiting = sorted((key for key in last if self.locate(key) < 0), key=last.get)
        new, evicted = len(waiting), []
        for key in reversed(waiting):
            if (slot := self._best_slot(key, touched, now, key in used)) is not None:
                evicted += [self.slots[slot]] if slot in self.slots else []
                self.slots[slot] = Entry(key)
        for entry in self.slots.values():
            if entry.key in last:
                entry.row, entry.features = rows[last[entry.key]], features[last[entry.key]]
            if entry.key in used and now + lifetime > entry.deadline:
                entry.written, entry.deadline = now, now + lifetime
        written = [mask[i] and finite[i] and self.locate(k) >= 0 for i, k in enumerate(keys)]
        refusals = sum(self.locate(key) < 0 for key in last)
        ages = [max(0, now - entry.written) for entry in evicted if entry.deadline >= 0]
        metrics = jml.Metrics(
            hits=hits,
            inserts=new - refusals,
            evictions=len(evicted),
            refusals=refusals,
            unadmitted=0,
            non_finite=int((np.array(mask) & ~finite).sum()),
            occupancy=len(self.slots) / self.geometry.capacity,
            eviction_age=np.mean(ages) if ages else 0,
        )
        return written, sorted(entry.key for entry in evicted), metrics

    def _best_slot(self, key, touched, now, in_use):
        slots = window(self.geometry, key)
        if free := [slot for slot in slots if slot not in self.slots]:
            return free[0]
        if isinstance(self.policy, jml.TTL):
            before = now
        else:
            before = -1 if self.policy is None else np.inf if in_use else 0
        entries = [(self.slots[slot], slot) for slot in slots]
        victims = [
            (e.deadline, s) for e, s in entries if e.key not in touched and e.deadline < before
        ]
        return min(victims, key=lambda victim: victim[0])[1] if victims else None


class Harness:
    """Applies each operation to a table and to the model, and compares them."""

    BATCH, DIM = 12, 3
    POOL = np.array([*EDGE_IDS, *range(7, 7 + 56 * 2**32, 2**32)])

    def __init__(self, eviction, **options):
        options = {"capacity": 32, "num_buckets": 2, "max_probe": 5} | options
        self.table = jml.Table.create(dim=self.DIM, num_features=2, eviction=eviction, **options)
        self.model = Model(self.table)

    def write(self, keys, seed, now=None, long_lived=False):
        rng = np.random.default_rng(seed)
        rows = rng.normal(size=(len(keys), self.DIM)).astype(np.float32)
        rows[rng.random(len(keys)) < 0.1, 1] = rng.choice([np.nan, np.inf])
        features = rng.integers(-(2**63), 2**63, (len(keys), 2))
        mask, background = rng.random(len(keys)) < 0.9, rng.random(len(keys)) < 0.2
        feature, lifetime = None, 0
        if isinstance(self.model.policy, jml.TTL):
            feature, lifetime = ("long", 5) if long_lived else ("short", 1)
        expected = self.model.write(keys, rows, features, mask, now, lifetime, background)
        self.table, report = self.table.write(
            jml.int64(keys),
            rows,
            features,
            mask=mask,
            # Always given, so that there is one program to compile.
            now=int(self.table.clock) + 1 if now is None else now,
            feature=feature,
            background=background,
            donate=True,
        )
        report = jax.device_get(report)
        assert report.written.tolist() == expected[0]
        assert sorted(np.asarray(report.evicted_ids)[report.evicted]) == expected[1]
        assert report.metrics._asdict() == pytest.approx(expected[2]._asdict())
        slots = [self.model.locate(k) if w else -1 for k, w in zip(keys, expected[0], strict=True)]
        assert report.slots.tolist() == slots
        assert set(report.changed_slots.tolist()) - {-1} == set(slots) - {-1}

    def delete(self, keys):
        self.table, slots = self.table.delete(jml.int64(keys), donate=True)
        assert slots.tolist() == self.model.delete(keys)

    def check(self):
        slots = [self.model.locate(key) for key in self.POOL.tolist()]
        nothing = Entry(0, np.zeros(self.DIM), np.zeros(2, np.int64))
        entries = [self.model.slots.get(slot, nothing) for slot in slots]
        out = self.table.read(self.POOL)
        assert self.table.locate(self.POOL).tolist() == slots
        assert out.found.tolist() == [slot >= 0 for slot in slots]
        np.testing.assert_array_equal(out.rows, [entry.row for entry in entries])
        np.testing.assert_array_equal(np.asarray(out.features), [e.features for e in entries])
        assert (self.table.size, self.table.clock) == (len(self.model.slots), self.model.clock)

    def run(self, seed, steps, pool=None):
        """A random walk, for where Hypothesis is not installed or too slow."""
        rng = np.random.default_rng(seed)
        for step in range(steps):
            keys = rng.choice(self.POOL if pool is None else pool, self.BATCH).tolist()
            if rng.random() < 0.15:
                self.delete(keys)
            else:
                self.write(keys, [seed, step], step + int(rng.integers(3)), rng.random() < 0.5)
            self.check()


POLICIES = {"lru": jml.LRU(), "ttl": jml.TTL({"short": 1, "long": 5}), "none": None}


def assert_same_arrays(first, second):
    """Bit for bit, apart from the padding of shards."""
    assert first.arrays.keys() == second.arrays.keys()
    for name in first.arrays:
        one, other = (np.asarray(table.arrays[name])[: first.capacity] for table in (first, second))
        assert one.tobytes() == other.tobytes(), name


def assert_in_place(compiled, table_bytes, column_bytes):
    memory = compiled.memory_analysis() if hasattr(compiled, "memory_analysis") else compiled.memory
    assert memory.alias_size_in_bytes >= table_bytes
    assert memory.temp_size_in_bytes < column_bytes
