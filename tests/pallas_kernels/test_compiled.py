"""What the H100 code does at production sizes: copies, addresses, access widths and traffic."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from jax import ShapeDtypeStruct, lax

from jmemlayer.pallas_kernels import gather, gather_dequantized, oldest, probe, scatter
from support import h100, ptx_emulator

pytestmark = pytest.mark.h100_compile


@pytest.fixture(autouse=True)
def compiler():
    h100.require_compiler()


@pytest.fixture
def sparse(tmp_path):
    """Makes arrays of zeros that take neither memory nor disk until they are written."""

    def make(shape, dtype):
        path = tmp_path / "array"
        array = np.memmap(path, dtype, "w+", shape=shape)
        path.unlink()
        return np.asarray(array)

    return make


def compile_kernel(function, *args, **options):
    donated = 0 if function is scatter else ()
    jitted = jax.jit(partial(function, **options), donate_argnums=donated)
    report = h100.compile_for_h100(jitted, *args)
    (kernel,) = report.kernels
    assert report.memory.temp_size_in_bytes < 2**12
    assert report.memory.alias_size_in_bytes == (args[0].nbytes if function is scatter else 0)
    assert kernel.spill_bytes == 0
    assert kernel.registers <= 40  # Leaves room for 48 of a multiprocessor's 64 warps.
    return kernel


def test_rows_past_32_gib(sparse):
    column = sparse((62_000_000, 256), np.float32)
    slots = np.int32([5, 2**22 + 1, 2**25 + 2, len(column) - 1])
    values = np.arange(1, 1025, dtype=np.float32).reshape(4, 256)
    ptx_emulator.run(compile_kernel(scatter, column, slots, values), [slots, values, column])
    np.testing.assert_array_equal(column[slots], values)

    out = np.zeros_like(values)
    ptx_emulator.run(compile_kernel(gather, column, slots), [column, slots, out])
    np.testing.assert_array_equal(out, values)


def test_codes_past_32_gib(sparse):
    codes, scales = sparse((2**31 - 1, 20), np.int8), sparse(2**31 - 1, np.float32)
    codes[-1], scales[-1] = np.arange(-10, 10), 0.5
    args = codes, scales, np.int32([2**31 - 2, 2**31 - 1])
    out = np.ones((2, 20), np.float32)
    ptx_emulator.run(compile_kernel(gather_dequantized, *args), [*args, out])
    np.testing.assert_array_equal(out, [np.arange(-10, 10) / 2, np.zeros(20)])


def test_batch_of_more_than_2_to_the_32_accesses(sparse):
    column = np.random.default_rng(0).integers(1, 100, (4, 4099), np.int8)
    slots = np.arange(1_100_003, dtype=np.int32) % 4
    out = sparse((len(slots), 4099), np.int8)
    kernel = compile_kernel(gather, column, slots)
    ptx_emulator.run(kernel, [column, slots, out], blocks=range(kernel.grid[0])[-20:])
    np.testing.assert_array_equal(out[-2:], column[slots[-2:]])


@pytest.mark.parametrize("buckets", [1, 3])
def test_windows_wrap_at_the_end_of_the_largest_table(sparse, buckets):
    capacity = 2**31 - 8
    options = {"bucket_size": capacity // buckets, "max_probe": 7}
    start = capacity - capacity // buckets
    slots = [*range(capacity - 4, capacity), *range(start, start + 4)]
    tags, keys = sparse(capacity, np.uint16), sparse((capacity, 2), np.uint32)
    stamps = sparse(capacity, np.uint32)
    tags[slots], keys[slots, 1], stamps[slots] = 9, np.arange(8), np.arange(8, 0, -1)
    homes = np.full(8, slots[0], np.int32)
    found, lowest = np.zeros(8, np.int32), np.zeros(8, np.uint32)

    args = tags, keys, np.full(8, 9, np.uint32), keys[slots], homes
    ptx_emulator.run(compile_kernel(probe, *args, **options), [*args, found])
    assert found.tolist() == [*slots[:7], -1]

    kernel = compile_kernel(oldest, stamps, homes, **options)
    ptx_emulator.run(kernel, [stamps, homes, found, lowest])
    assert (found.tolist(), lowest.tolist()) == ([slots[6]] * 8, [2] * 8)


@pytest.mark.parametrize(
    ("row_bytes", "access"), [(512, "v4.b32"), (24, "v2.b32"), (68, "b32"), (6, "u16"), (3, "u8")]
)
def test_rows_move_in_the_widest_accesses_with_four_loads_in_flight(row_bytes, access):
    column, slots = ShapeDtypeStruct((2**25, row_bytes), "int8"), ShapeDtypeStruct((2**20,), "i")
    accesses = re.findall(
        r"(ld|st)\.global(?:\.nc)?\.(\S+)", compile_kernel(gather, column, slots).ptx
    )
    assert accesses == [("ld", "b32")] * 4 + [("ld", access)] * 4 + [("st", access)] * 4


def test_sectors_touched_at_75_percent_load():
    rng = np.random.default_rng(0)
    capacity, n = 2**17, 4096
    tags, keys = np.zeros(capacity, np.uint16), np.zeros((capacity, 2), np.uint32)
    stored = capacity * 3 // 4
    homes = rng.integers(0, capacity, stored + n, np.int32)
    all_tags = rng.integers(1, 2**16, stored + n, np.uint32)
    all_keys = rng.integers(0, 2**32, (stored + n, 2), np.uint32)
    for i, slot in enumerate(homes[:stored].tolist()):
        while tags[slot]:
            slot = (slot + 1) % capacity
        tags[slot], keys[slot] = all_tags[i], all_keys[i]
    options = {"bucket_size": capacity, "max_probe": 128}

    def sectors_per_id(function, args, results):
        kernel = compile_kernel(function, *args, **options)
        sectors = ptx_emulator.run(kernel, [*args, *np.zeros((results, n), np.int32)])
        return [sectors[i] / n for i in range(len(args))]

    def probe_sectors(ids):
        return sectors_per_id(probe, [tags, keys, all_tags[ids], all_keys[ids], homes[ids]], 1)[:2]

    def stamp_sectors(stamps):
        return sectors_per_id(oldest, [stamps.astype(np.uint32), homes[stored:]], 2)[0]

    assert probe_sectors(rng.choice(stored, n)) == pytest.approx([1.1, 1.0], abs=0.05)
    assert probe_sectors(slice(stored, None)) == pytest.approx([1.5, 0.0], abs=0.05)
    assert stamp_sectors(tags) == pytest.approx(2.4, abs=0.1)
    assert stamp_sectors(np.ones(capacity)) == pytest.approx(16.6, abs=0.3)


@pytest.mark.parametrize("gpus", [1, 8, 64])
def test_sharded_step_with_loops_copies_no_column(gpus):
    options = {"bucket_size": 2**16, "max_probe": 128}

    def write(table, batch):
        homes, values = batch
        tags, keys, stamps, rows = table
        query_keys = lax.bitcast_convert_type(values[:, :2], np.uint32)
        slots = probe(tags, keys, query_keys[:, 0], query_keys, homes, **options)

        def claim(state):
            turn, stamps, tags, keys = state
            victims, age = oldest(stamps, homes, **options)
            tags = scatter(tags, victims, age.astype(np.uint16))
            return (
                turn + 1,
                scatter(stamps, victims, age + 1),
                tags,
                scatter(keys, victims, query_keys),
            )

        state = slots.min(), stamps, tags, keys
        _, stamps, tags, keys = lax.while_loop(lambda state: state[0] < 3, claim, state)
        return (tags, keys, stamps, scatter(rows, slots, gather(rows, slots) + values)), None

    mesh, spec = h100.h100_mesh(gpus), jax.P("gpu")
    step = jax.shard_map(
        lambda table, batches: lax.scan(write, table, batches)[0],
        mesh=mesh,
        in_specs=(spec, jax.P()),
        out_specs=spec,
        check_vma=False,
    )
    table = tuple(
        ShapeDtypeStruct((gpus * 2**24, *shape), dtype, sharding=jax.NamedSharding(mesh, spec))
        for shape, dtype in [((), "uint16"), ((2,), "uint32"), ((), "uint32"), ((17,), "float32")]
    )
    batches = ShapeDtypeStruct((4, 1024), "int32"), ShapeDtypeStruct((4, 1024, 17), "float32")
    report = h100.compile_for_h100(jax.jit(step, donate_argnums=0), table, batches)
    assert report.launches == 7
    assert report.memory.alias_size_in_bytes == 2**24 * (2 + 8 + 4 + 68)
    assert report.memory.temp_size_in_bytes < 2**20


def test_kernels_are_reported_when_some_were_compiled_before():
    column, slots = np.zeros((8, 5), np.float32), np.zeros(3, np.int32)
    assert h100.compile_for_h100(gather, column, slots).launches == 1
    both = jax.jit(lambda column, slots: (gather(column, slots), gather(column[:, 1:], slots)))
    kernels = h100.compile_for_h100(both, column, slots).kernels
    assert sorted("v4.b32" in kernel.ptx for kernel in kernels) == [False, True]
