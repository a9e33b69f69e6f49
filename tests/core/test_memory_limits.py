"""Limits on memory: a container's, and a device's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmemlayer as jml

V1 = "4:cpu,memory:/pod/box\n0::/", "1 1 0:1 {root} {mount} rw shared:1 - cgroup cgroup rw,memory"
V2 = "0::/pod/box", "1 1 0:1 {root} {mount} rw - cgroup2 cgroup2 rw"
LIMIT = 50_000_000


@pytest.mark.parametrize(
    ("version", "root", "files"),
    [
        (V2, "/", {"pod/box/memory.max": LIMIT, "pod/memory.max": "max", "other/memory.max": 1}),
        (V2, "/", {"pod/box/memory.max": 2 * LIMIT, "pod/memory.max": LIMIT}),
        (V2, "/pod/box", {"memory.max": LIMIT}),
        (V1, "/", {"pod/box/memory.limit_in_bytes": 2**63, "pod/memory.limit_in_bytes": LIMIT}),
        (V1, "/pod/box", {"memory.stat": f"rss 1\nhierarchical_memory_limit {LIMIT}"}),
    ],
)
def test_a_table_beyond_the_containers_limit_is_refused(
    tmp_path, monkeypatch, version, root, files
):
    mount = version[1].format(root=root, mount=tmp_path / "groups")
    files = {f"groups/{name}": text for name, text in files.items()}
    for name, text in (files | {"cgroup": version[0], "mountinfo": mount}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr("jmemlayer.table.host_memory._PROCESS", tmp_path)
    assert jml.Table.create(1000, 64).capacity >= 1000
    with pytest.raises(MemoryError, match="50,000,000"):
        jml.Table.create(200_000, 64)


@pytest.mark.parametrize(
    ("module", "name", "allocate"), [(jax, "device_put", jnp.zeros), (np, "zeros", np.ones)]
)
def test_running_out_of_memory_is_not_reported_as_damage(
    tmp_path, monkeypatch, module, name, allocate
):
    jml.save(tmp_path, jml.Table.create(64, 2))
    jml.restore(tmp_path)
    # Real errors of XLA and of NumPy, from where the loader finds room for what it reads.
    monkeypatch.setattr(module, name, lambda *_, **__: jax.block_until_ready(allocate(2**50)))
    with pytest.raises(MemoryError, match="out of memory while loading"):
        jml.restore(tmp_path)
