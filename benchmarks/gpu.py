"""Runs the GPU tests, then times the table on the GPU, and writes both to a file.

    python benchmarks/gpu.py --out gpu.json

It needs only what `pytest -m gpu` does. `--rehearse` runs the same code, tiny, on a CPU.
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

import jmemlayer as jml  # noqa: E402
from jmemlayer import kernels  # noqa: E402

jml.__path__.append(str(ROOT))  # The subpackages of a checkout that is not installed.

DIM, LOAD, CALLS = 128, 0.75, 8
_TEST_SECONDS = 330


def seconds_a_call(call):
    """The median of five runs of `CALLS` calls, each on its own batch, dispatched back to back."""
    jax.block_until_ready(call(0))
    times = []
    for run in range(5):
        start = time.perf_counter()
        jax.block_until_ready([call(1 + run * CALLS + index) for index in range(CALLS)][-1])
        times.append((time.perf_counter() - start) / CALLS)
    return statistics.median(times)


def copy_bandwidth(size):
    source, copy = jnp.zeros(size), jax.jit(jnp.copy)
    return 2 * source.nbytes / seconds_a_call(lambda _: copy(source)) / 1e9


def as_ids(numbers):
    return jml.Int64.from_int32(numbers)


@functools.partial(jax.jit, donate_argnums=0)
def write(table, numbers, rows):
    return table.write(as_ids(numbers), rows)[0]


def filled(capacity, dim, count, batch, implementation):
    """A table of the IDs below `count`, each with its number's low bits in every element."""
    table = jml.Table.create(capacity, dim, implementation=implementation)
    for start in range(0, count, batch):
        numbers = jnp.minimum(start + jnp.arange(batch), count - 1)
        table = write(table, numbers, jnp.broadcast_to((numbers % 251.0)[:, None], (batch, dim)))
    return table


def time_table(implementation, scale):
    batch, results = 2**20 // scale, {}

    def draws(count, new_share=0.0):
        rng, shape = np.random.default_rng(0), (1 + 5 * CALLS, batch)
        new = np.arange(np.prod(shape)).reshape(shape) + 2**30
        numbers = np.where(rng.random(shape) < new_share, new, rng.integers(count, size=shape))
        return list(jnp.asarray(numbers, jnp.int32))

    def time_lookups(method, table, count):
        numbers, call = draws(count), jax.jit(method)
        ids = [as_ids(each) for each in numbers]
        return seconds_a_call(lambda i: call(table, ids[i])), call(table, ids[0]), numbers[0]

    capacity = 2**27 // scale
    count = int(capacity * LOAD)
    table = filled(capacity, 1, count, batch, implementation)
    seconds, slots, _ = time_lookups(jml.Table.locate, table, count)
    assert (slots >= 0).mean() > 0.999
    results["locate: billion IDs a second"] = batch / seconds / 1e9

    capacity, count = capacity // 4, count // 4
    table = filled(capacity, DIM, count, batch, implementation)
    seconds, out, numbers = time_lookups(jml.Table.read, table, count)
    assert (out.rows[:, -1] == numbers % 251).mean() > 0.999
    results["read: GB a second"] = 2 * out.rows.nbytes / seconds / 1e9
    results |= time_kernels(table, kernels.load(implementation), batch)

    numbers, rows = draws(count, new_share=0.2), jnp.ones((batch, DIM))
    state = [table]

    def step(index):
        state[0] = write(state[0], numbers[index], rows)
        return state[0].size

    # A fifth of each batch is new, so the table fills up and later calls evict.
    results["write: ms"] = 1e3 * seconds_a_call(step)
    assert (state[0].read(as_ids(numbers[-1])).rows == 1).all()
    return results


def time_kernels(table, run, batch):
    arrays, geometry = table.arrays, table.spec.geometry
    slots = [
        jnp.asarray(np.random.default_rng(i).permutation(batch) * 31, jnp.int32) for i in (0, 1)
    ]
    keys = [run.gather(arrays["keys"], each) for each in slots]
    homes, tags = zip(*map(geometry.address, keys), strict=True)
    frozen, column = table.quantize().arrays, [jnp.copy(arrays["rows"])]
    rows, scatter = jnp.ones((batch, DIM)), jax.jit(run.scatter, donate_argnums=0)

    def scatter_rows(index):
        column[0] = scatter(column[0], slots[index % 2], rows)
        return column[0]

    def timed(kernel, *tables, batches):
        call = jax.jit(kernel)
        return seconds_a_call(lambda index: call(*tables, *(b[index % 2] for b in batches)))

    probe, oldest = (functools.partial(k, **geometry.window) for k in (run.probe, run.oldest))
    seconds = {
        "probe": timed(probe, arrays["tags"], arrays["keys"], batches=(tags, keys, homes)),
        "oldest": timed(oldest, arrays["stamps"], batches=(homes,)),
        "gather": timed(run.gather, arrays["rows"], batches=(slots,)),
        "gather_dequantized": timed(
            run.gather_dequantized, frozen["rows"], frozen["scales"], batches=(slots,)
        ),
        "scatter": seconds_a_call(scatter_rows),
    }
    return {f"{name} kernel: ms": 1e3 * value for name, value in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu.json"))
    parser.add_argument("--rehearse", action="store_true")
    options, results = parser.parse_args(), {"jax": jax.__version__}

    def record(name, value):
        results[name] = value
        print(name, json.dumps(value, indent=2), flush=True)
        options.out.write_text(json.dumps(results, indent=2) + "\n")

    # Before this process takes the GPU's memory.
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu"]
    status = 0
    if not options.rehearse:
        try:
            tests = subprocess.run(
                command, cwd=ROOT, capture_output=True, text=True, timeout=_TEST_SECONDS
            )
            status, report = tests.returncode, tests.stdout.splitlines()[-30:]
        except subprocess.TimeoutExpired:
            status, report = 1, [f"unfinished after {_TEST_SECONDS} s"]
        record("tests", report)
        if jax.default_backend() != "gpu":
            raise SystemExit("JAX finds no GPU")

    scale = 1024 if options.rehearse else 1
    record("device", jax.devices()[0].device_kind)
    record("copy: GB a second", copy_bandwidth(2**28 // scale))
    for implementation in "numba" if options.rehearse else "pallas", "xla":
        record(implementation, time_table(implementation, scale))
    raise SystemExit(status)


if __name__ == "__main__":
    main()
