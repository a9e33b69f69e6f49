"""Compiled programs on disk: reused, bounded, repaired, and kept out of the user's settings."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest
from jax._src.lib import xla_client

from jmemlayer.jax_internals.program_cache import Store

READ = """
import collections, json, os, pathlib, warnings, jax, numpy as np, jmemlayer as jml
from jmemlayer.jax_internals import program_cache

warnings.simplefilter("error", UserWarning)
events, report = collections.Counter(), {}
jax.monitoring.register_event_listener(lambda name, **_: events.update([name.split("/")[-1]]))
ids = jml.int64([2**40 + 5])
table = jml.Table.create(64, 2).write(ids, np.float32([[3, 4]]))[0]
before = dict(jax.config.values)

def read(case):
    jax.clear_caches(), events.clear()
    with program_cache.enabled():
        lowered = jax.jit(lambda table, ids: table.read(ids).rows).lower(table, ids)
        program = lowered.compile()
    assert "custom_call @jmemlayer" in lowered.as_text()
    assert program(table, ids).tolist() == [[3, 4]]
    assert program.memory_analysis().argument_size_in_bytes > 64 * 2 * 4
    report[case] = events["cache_hits"]

read("first")
assert jax.config.values == before
if report["first"]:
    for entry in pathlib.Path(os.environ["XDG_CACHE_HOME"]).glob("*/programs/*"):
        entry.write_bytes(entry.read_bytes()[:-9] + bytes(9))
    read("damaged"), read("repaired")
    jax.config.update("jax_enable_compilation_cache", False)
    read("off")
print(json.dumps(report))
"""


@pytest.mark.slow
def test_a_second_process_reuses_a_program_that_calls_our_kernels(tmp_path):
    kernels = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "NUMBA_CACHE_DIR": kernels}

    def hits():
        return json.loads(subprocess.check_output([sys.executable, "-c", READ], env=variables))

    assert hits() == {"first": 0}
    (folder,) = tmp_path.glob("*/programs")
    assert folder.stat().st_mode & 0o777 == 0o700 and len(list(folder.iterdir())) == 1
    assert hits() == {"first": 1, "damaged": 0, "repaired": 1, "off": 0}


def test_a_key_covers_the_features_of_the_cpu():
    """So machines that share a home folder never run each other's instructions."""
    described = xla_client.get_topology_for_devices(jax.devices()).serialize()
    assert b"+sse2" in described or b"+neon" in described


def test_the_least_recently_used_programs_are_removed(tmp_path):
    store = Store(tmp_path, max_bytes=10_000)
    for number in range(40):
        for entry in tmp_path.iterdir():  # A second passes.
            os.utime(entry, (0, entry.stat().st_mtime - 1))
        store.put(f"jit_a/b-{number}", bytes([number]) * 1000)
        assert store.get("jit_a/b-0") == bytes(1000)
        assert sum(entry.stat().st_size for entry in tmp_path.iterdir()) <= 10_000
    assert store.get("jit_a/b-1") is None and store.get("jit_a/b-39") == bytes([39]) * 1000


def test_a_reader_never_sees_half_of_a_program(tmp_path):
    Store(tmp_path).put("key", bytes(2**18))

    def rewrite(number):
        Store(tmp_path).put("key", bytes([number]) * 2**18)
        return len(set(Store(tmp_path).get("key")))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(rewrite, range(100))) == {1}
    assert len(list(tmp_path.iterdir())) == 1


def test_a_folder_that_was_deleted_costs_only_the_cache(tmp_path):
    store = Store(tmp_path / "deleted")
    store.put("key", b"program")
    assert store.get("key") is None
