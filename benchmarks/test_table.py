"""The table beside FBGEMM and TorchRec, on the same inputs. Every answer is checked."""

import functools
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import ours
import pytest
import workloads
from workloads import Case, measure, rows_for

from jmemlayer.kernels import Kernels

HAS_PEERS = importlib.util.find_spec("torchrec") is not None
if HAS_PEERS:
    import peers

K, M = 2**10, 2**20
CASES = [
    Case(256 * K, 128, 0.75, K),
    Case(256 * K, 128, 0.75, 4 * K),
    Case(256 * K, 384, 0.75, 4 * K),
    Case(512 * K, 512, 0.75, 4 * K),
    Case(2 * M, 64, 0.5, 16 * K, zipf=True),
    Case(2 * M, 64, 0.75, K),
    Case(2 * M, 64, 0.75, 4 * K, zipf=True),
    Case(2 * M, 64, 0.75, 64 * K),
    Case(2 * M, 64, 1.0, 4 * K),
    Case(16 * M, 16, 0.75, 4 * K),
    Case(16 * M, 16, 0.75, 64 * K, zipf=True),
]
EVICTING_CASES = [Case(256 * K, 128, 1.0, 4 * K), Case(2 * M, 64, 1.0, 64 * K)]
needs_peers = pytest.mark.skipif(not HAS_PEERS, reason="benchmarks/run installs the peers")


def sides(*peer_names):
    return pytest.mark.parametrize(
        "side", ["jmemlayer", *(pytest.param(name, marks=needs_peers) for name in peer_names)]
    )


@pytest.fixture(scope="module", params=CASES, ids=str)
def case(request):
    return request.param


@functools.lru_cache(1)
def resident(case):
    """The IDs that both sides found a slot for."""
    ids = workloads.candidates(case.capacity, case.load)
    ids = ids[ours.Side(case).holds(ids)]
    return ids[peers.Side(case).holds(ids)] if HAS_PEERS else ids


def label(benchmark, operation, case, side):
    benchmark.group = f"{operation}: {case}"
    benchmark.extra_info.update(side=side, ids=case.batch)


@sides("FBGEMM")
@pytest.mark.parametrize("hits", [True, False], ids=["hits", "misses"])
def test_locate(benchmark, case, side, hits):
    label(benchmark, f"locate, {'hits' if hits else 'misses'}", case, side)
    locate = (ours if side == "jmemlayer" else peers).Locate(case)
    batches = workloads.batches(case, resident(case), new_share=0 if hits else 1)
    last, slots = measure(benchmark, locate, [locate.ids(ids) for ids in batches])
    assert (locate.ids_at(slots) == batches[last]).all() if hits else (slots == -1).all()


@sides("PyTorch", "FBGEMM")
def test_int8_read(benchmark, case, side):
    label(benchmark, "int8 read", case, side)
    if side == "FBGEMM":
        read = peers.InferenceRead(case)
    else:
        read = (ours if side == "jmemlayer" else peers).Read(case)
    batches = workloads.batches(case, resident(case))
    last, rows = measure(benchmark, read, [read.ids(ids) for ids in batches])
    np.testing.assert_allclose(np.asarray(rows), rows_for(batches[last], case.dim), atol=0.005)


@pytest.mark.parametrize("floor", ["in order", "bytes alone"])
def test_int8_read_floor(benchmark, case, floor):
    """With no probe: it dequantises consecutive rows, or only fetches scattered ones as int8."""
    label(benchmark, "int8 read", case, floor)
    arrays, kernels = ours.Read(case).table.arrays, Kernels("numba")
    slots, columns = np.arange(case.capacity, dtype=np.int32), [arrays["rows"]]
    if floor == "in order":
        read, columns = jax.jit(kernels.gather_dequantized), [*columns, arrays["scales"]]
    else:
        read, slots = jax.jit(kernels.gather), np.random.default_rng(0).permutation(slots)
    batches = slots.reshape(-1, case.batch)[:512]
    last, rows = measure(
        benchmark, lambda each: read(*columns, each).block_until_ready(), [*jnp.asarray(batches)]
    )
    codes, *scales = (np.asarray(column)[batches[last]] for column in columns)
    assert (np.asarray(rows) == (codes * scales[0][:, None] if scales else codes)).all()


def time_writes(benchmark, write, batches, rounds=None, least_stored=1.0):
    # A training step's rows have just been computed, so a few buffers serve every batch.
    rows = [rows_for(np.full(batches.shape[1], k), write.case.dim, 300) for k in range(2)]
    on_side = [write.rows(each) for each in rows]
    inputs = [(write.ids(ids), on_side[i % 2]) for i, ids in enumerate(batches)]
    last, _ = measure(benchmark, write, inputs, rounds)
    stored = np.isclose(write.stored(batches[last]), rows[last % 2], atol=1e-5).all(axis=1)
    assert stored.mean() >= least_stored


@pytest.mark.parametrize("side", ["jmemlayer", pytest.param("FBGEMM", marks=needs_peers), "floor"])
def test_write(benchmark, case, side):
    label(benchmark, "write", case, side)
    write = peers.Write(case) if side == "FBGEMM" else ours.Write(case, side == "floor")
    time_writes(benchmark, write, workloads.batches(case, resident(case)))


@sides("FBGEMM")
def test_memory_layer_step(benchmark, case, side):
    label(benchmark, "MemoryLayer step", case, side)
    step = ours.memory_layer_step(case) if side == "jmemlayer" else peers.Write(case)
    time_writes(benchmark, step, workloads.batches(case, resident(case)))


@sides("TorchRec", "FBGEMM")
def test_adagrad_step(benchmark, case, side):
    """FBGEMM's read-only probe cannot insert an ID, so it is a bound and not a like for like."""
    label(benchmark, "HashEmbedding step", case, side)
    step = (
        ours.adagrad_step(case) if side == "jmemlayer" else peers.Adagrad(case, side == "TorchRec")
    )
    batches = workloads.batches(case, resident(case))
    gradients = step.rows(np.ones((case.batch, case.dim), np.float32))
    inputs = [(step.ids(ids), gradients) for ids in batches]
    step(inputs[-1])  # Adagrad's first step moves each element by the learning rate.
    expected = rows_for(batches[-1], case.dim) - 0.1
    assert np.isclose(step.stored(batches[-1]), expected, atol=1e-4).all(axis=1).mean() > 0.999
    measure(benchmark, step, inputs, rounds=3 if side == "TorchRec" else None)


@sides("TorchRec")
@pytest.mark.parametrize("full", EVICTING_CASES, ids=str)
def test_write_with_eviction(benchmark, full, side):
    label(benchmark, "write, 20% new", full, side)
    write = ours.Write(full) if side == "jmemlayer" else peers.Write(full, managed=True)
    batches = workloads.batches(full, resident(full), new_share=0.2)
    # No batch comes twice, when its IDs would no longer be new.
    rounds = min(len(batches) - 2, 100 if side == "jmemlayer" else 5)
    time_writes(benchmark, write, batches, rounds, least_stored=0.999)


@pytest.mark.parametrize("capacity", [256 * K, 16 * M])
def test_write_cost_follows_the_batch(benchmark, capacity):
    case = Case(capacity, 64, 0.75, 4 * K)
    benchmark.group = "write of 4,096 x 64 by capacity"
    benchmark.extra_info.update(side=f"{capacity // K}k rows", ids=case.batch)
    ids = workloads.candidates(capacity, case.load)
    write = ours.Write(case)
    time_writes(benchmark, write, workloads.batches(case, ids[write.holds(ids)]))
