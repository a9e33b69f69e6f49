"""Runs the GPU tests, then times the table on the GPU, and writes both to a file.

    python benchmarks/gpu.py --out gpu.json

Each figure is written as soon as it is measured, and the tests' whole output goes to `gpu.log`.
It needs only what `pytest -m gpu` does. `--rehearse` runs the same code, tiny, on a CPU.
"""

import argparse
import contextlib
import functools
import json
import signal
import statistics
import subprocess
import sys
import time
import traceback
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
_TEST_SECONDS, _SUMMARY_SECONDS = 330, 20
# A job in the background starts with SIGINT ignored, and `run_tests` stops pytest with it.
_PYTEST = """import signal, sys, pytest
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.exit(pytest.main())"""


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


def filled(capacity, dim, scale, implementation):
    """A table of the first multiples of `scale`, with `ID % 251` in every element of each row.

    The multiples make a rehearsal's IDs as large as a real run's.
    """
    table = jml.Table.create(capacity, dim, implementation=implementation)
    count, batch = int(capacity * LOAD), 2**20 // scale
    for start in range(0, count, batch):
        numbers = jnp.minimum(start + jnp.arange(batch), count - 1) * scale
        values = (numbers % 251).astype(jnp.float32)  # float32 cannot hold the IDs themselves.
        table = write(table, numbers, jnp.broadcast_to(values[:, None], (batch, dim)))
    return table


def time_table(implementation, scale):
    """Yields the name and value of each figure."""
    batch = 2**20 // scale

    def draws(count, new_share=0.0):
        rng, shape = np.random.default_rng(0), (1 + 5 * CALLS, batch)
        new = np.arange(np.prod(shape)).reshape(shape) + 2**30
        stored = rng.integers(count, size=shape) * scale
        numbers = np.where(rng.random(shape) < new_share, new, stored)
        return list(jnp.asarray(numbers, jnp.int32))

    def time_lookups(method, table, count):
        numbers, call = draws(count), jax.jit(method)
        ids = [as_ids(each) for each in numbers]
        return seconds_a_call(lambda i: call(table, ids[i])), call(table, ids[0]), numbers[0]

    capacity = 2**27 // scale
    count = int(capacity * LOAD)
    table = filled(capacity, 1, scale, implementation)
    seconds, slots, _ = time_lookups(jml.Table.locate, table, count)
    assert (slots >= 0).mean() > 0.999
    yield "locate: billion IDs a second", batch / seconds / 1e9

    capacity, count = capacity // 4, count // 4
    table = filled(capacity, DIM, scale, implementation)
    seconds, out, numbers = time_lookups(jml.Table.read, table, count)
    assert (out.rows[:, -1] == numbers % 251).mean() > 0.999
    yield "read: GB a second", 2 * out.rows.nbytes / seconds / 1e9
    yield from time_kernels(table, kernels.Kernels(implementation), batch)

    numbers, rows = draws(count, new_share=0.2), jnp.ones((batch, DIM))
    state = [table]

    def step(index):
        state[0] = write(state[0], numbers[index], rows)
        return state[0].size

    # A fifth of each batch is new, so the table fills up and later calls evict.
    seconds = seconds_a_call(step)
    assert (state[0].read(as_ids(numbers[-1])).rows == 1).all()
    yield "write: ms", 1e3 * seconds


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
    timers = {
        "probe": lambda: timed(probe, arrays["tags"], arrays["keys"], batches=(tags, keys, homes)),
        "oldest": lambda: timed(oldest, arrays["stamps"], batches=(homes,)),
        "gather": lambda: timed(run.gather, arrays["rows"], batches=(slots,)),
        "gather_dequantized": lambda: timed(
            run.gather_dequantized, frozen["rows"], frozen["scales"], batches=(slots,)
        ),
        "scatter": lambda: seconds_a_call(scatter_rows),
    }
    for name, timer in timers.items():
        yield f"{name} kernel: ms", 1e3 * timer()


def run_tests(arguments, log, seconds):
    """Whether pytest passed in time, and its last lines. All of them go to `log` as they come."""
    command = [sys.executable, "-u", "-c", _PYTEST, "-v", *arguments]
    with (
        log.open("w") as file,
        subprocess.Popen(command, cwd=ROOT, stdout=file, stderr=subprocess.STDOUT) as tests,
    ):
        try:
            passed, note = tests.wait(seconds) == 0, []
        except subprocess.TimeoutExpired:
            passed, note = False, [f"unfinished after {seconds} s"]
            tests.send_signal(signal.SIGINT)  # pytest then explains the failures so far.
            with contextlib.suppress(subprocess.TimeoutExpired):
                tests.wait(_SUMMARY_SECONDS)
        finally:
            tests.kill()
    return passed, log.read_text(errors="replace").splitlines()[-30:] + note


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu.json"))
    parser.add_argument("--rehearse", action="store_true")
    options, results, passed = parser.parse_args(arguments), {"jax": jax.__version__}, True

    def record(name, value):
        results[name] = value
        print(name, json.dumps(value, indent=2), flush=True)
        options.out.write_text(json.dumps(results, indent=2) + "\n")

    if not options.rehearse:  # The tests come before this process takes the GPU's memory.
        passed, report = run_tests(["-m", "gpu"], options.out.with_suffix(".log"), _TEST_SECONDS)
        record("tests", report)
        if jax.default_backend() != "gpu":
            raise SystemExit("JAX finds no GPU")

    scale = 1024 if options.rehearse else 1
    record("device", jax.devices()[0].device_kind)
    record("copy: GB a second", copy_bandwidth(2**28 // scale))
    for implementation in "numba" if options.rehearse else "pallas", "xla":
        try:
            for name, value in time_table(implementation, scale):
                record(f"{implementation} {name}", value)
        except Exception:  # The other implementation may still work.
            record(f"{implementation} failed", traceback.format_exc().splitlines())
            passed = False
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
