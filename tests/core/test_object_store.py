"""Folders, numbering, leases and polling, against a real S3 server."""

import contextlib
import itertools
import select
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmemlayer as jml
from jmemlayer.storage import (
    files,
    folders,
    loading,
    locking,
    numbered,
    objects,
    packed_arrays,
    paths,
    watching,
)
from support.brokers import eventually, free_port
from support.object_store import BUCKET, KEY, SECRET, shared_server
from support.tables import assert_same_arrays

IDS = np.arange(600) * (2**40 + 1) - 1
ROWS = np.linspace(-1, 1, 1800, dtype=np.float32).reshape(600, 3)


@pytest.fixture
def s3():
    with shared_server() as server:
        yield server


@pytest.fixture
def url(s3):
    return paths.locate(s3.new_url())


@pytest.fixture(scope="module")
def table():
    empty = jml.Table.create(1280, 3, num_buckets=5, num_features=1, dtype=jnp.bfloat16)
    return empty.write(IDS, ROWS, IDS[:, None])[0]


@pytest.fixture
def small_parts(monkeypatch):
    """Small arrays then take the path of large ones."""
    monkeypatch.setattr(packed_arrays, "PART_BYTES", 2001)
    monkeypatch.setattr(loading, "STEP_BYTES", 4000)


def write(path, value=0):
    folders.write(path, "test", 1, value, {"x": jnp.arange(5) + value}, {}, {"note": b"hello"})


def read(path):
    folder = folders.Folder(path, "test", 1)
    folder.verify()
    return folder.about


@contextlib.contextmanager
def requests(fail_from=None):
    """Records the requests of the block. From number `fail_from` on, the store is away."""
    made, client = [], objects._client

    class Recording:
        def __init__(self, *arguments):
            self._client = client(*arguments)

        def __getattr__(self, method):
            def request(key, *arguments, **options):
                if fail_from is not None and len(made) >= fail_from:
                    raise paths.StoreError("away")
                made.append((method, options))
                return getattr(self._client, method)(key, *arguments, **options)

            return request

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(objects, "_client", Recording)
        yield made


@pytest.mark.slow
def test_a_table_is_saved_replaced_and_restored(s3, url, table):
    with pytest.raises(FileNotFoundError, match=f"{url} holds no saved table"):
        jml.restore(str(url))
    jml.save(str(url), jml.Table.create(8, 1))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        jml.save(str(url), table)
    jml.save_in_background(f"{url}/", table, overwrite=True).result()
    assert_same_arrays(jml.restore(Path(str(url))), table)
    assert {key.split("/")[1] for key in s3.objects(url)} == {"1"}


@pytest.mark.parametrize("name", ["notes.txt", "2026/notes.txt"])
def test_a_users_objects_are_left_alone(s3, url, table, name):
    s3.client.put(f"{url.key}/{name}", b"mine")
    with pytest.raises(FileExistsError, match="something other"):
        jml.save(url, table, overwrite=True)
    with pytest.raises(FileExistsError):
        write(url)
    numbered.tidy(url)
    assert s3.objects(url) == {f"{url.key}/{name}": 4}


def test_a_large_table_moves_between_meshes_in_parts(s3, url, table, small_parts):
    three, two = (jax.sharding.Mesh(np.array(jax.devices()[:n]), ("x",)) for n in (3, 2))
    jml.save(url / "a", table)
    jml.save(url / "b", jml.restore(url / "a", mesh=three))
    assert len(s3.objects(url / "b")) > 10
    assert_same_arrays(jml.restore(url / "b"), table)
    with jax.set_mesh(two):
        rows = jml.restore(url / "b", mesh=two).arrays["rows"]
    assert np.array_equal(np.asarray(rows)[:1280], table.arrays["rows"])


def test_some_buckets_cost_only_their_own_bytes(url, table, small_parts):
    jml.save(url, table)
    folder = folders.Folder(url / "0", "jmemlayer table", 2)
    with requests() as made:
        rows = folder.read_blocks("rows", range(256, 768))
    assert np.array_equal(rows, np.asarray(table.arrays["rows"])[256:768])
    assert sum(options.get("length", 0) for _, options in made) == rows.nbytes


@pytest.mark.slow
def test_two_processes_each_send_and_fetch_their_own_shards(s3, url, table, tmp_path):
    jml.save(url / "one", table)
    code = f"""
import sys, jax, numpy as np, jmemlayer as jml
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize("127.0.0.1:{(port := free_port())}", 2, int(sys.argv[1]),
    cluster_detection_method="deactivate", coordinator_bind_address="127.0.0.1:{port}")
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
jml.save("{url}/two", jml.restore("{url}/one", mesh=mesh))
"""
    job = [subprocess.Popen([sys.executable, "-c", code, rank], cwd=tmp_path) for rank in "01"]
    try:
        assert [process.wait(200) for process in job] == [0, 0]
    finally:
        for process in job:
            process.kill()
    assert {key.split("-")[1] for key in s3.objects(url / "two/0/arrays")} == {"0", "1"}
    assert_same_arrays(jml.restore(url / "two"), table)


def test_a_copy_opens_on_the_other_side(s3, url, table, tmp_path):
    jml.save(tmp_path / "local", table)
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        s3.client.put(f"{url.key}/{file.relative_to(tmp_path)}", file)
    jml.save(url / "remote", jml.restore(url / "local"))
    for key in s3.objects(url / "remote"):
        (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / key).write_bytes(s3.client.get(key).bytes())
    assert_same_arrays(jml.restore(tmp_path / url.key / "remote"), table)


@pytest.mark.parametrize("damage", ["flip", "truncate", "empty", "delete"])
def test_damage_to_any_object_is_noticed(s3, url, damage):
    write(url)
    for key in s3.objects(url):
        whole = bytes(s3.client.get(key).bytes())
        middle = len(whole) // 2
        flipped = whole[:middle] + bytes([whole[middle] ^ 4]) + whole[middle + 1 :]
        s3.client.put(key, {"flip": flipped, "truncate": whole[:middle]}.get(damage, b""))
        if damage == "delete":
            s3.client.delete(key)
        with pytest.raises(jml.FormatError, match=f"{url} is damaged"):
            read(url)
        s3.client.put(key, whole)
    assert read(url) == 0


@pytest.mark.slow
def test_a_crash_after_any_request_leaves_only_whole_folders_and_is_cleaned_up(s3, url):
    def advance(run, value):
        write(run / str(numbered.next_number(run)), value)
        numbered.keep_newest(run, 1)

    outcomes = []
    for count in itertools.count():
        advance(run := url / str(count), 0)
        with requests(fail_from=count) as made, contextlib.suppress(paths.StoreError):
            advance(run, 1)
        outcomes.append(tuple(map(read, whole := numbered.folders(run))))
        assert [stamp.path for stamp in watching.numbered_folders(run)()] == whole
        advance(run, 2)
        assert len(s3.objects(run)) == 3  # The manifest, the file and the array.
        if len(made) < count:
            break
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == [(0,), (0, 1), (1,)]


def test_of_two_writers_the_one_that_was_overtaken_fails(url, monkeypatch):
    send = packed_arrays.write

    def overtaken(*arguments):
        entries = send(*arguments)
        monkeypatch.setattr(packed_arrays, "write", send)
        write(url, 2)
        return entries

    monkeypatch.setattr(packed_arrays, "write", overtaken)
    with pytest.raises(FileExistsError):
        write(url, 1)
    assert read(url) == 2


def test_a_store_that_fails_is_not_damage_and_no_secret_is_shown(s3, url, monkeypatch):
    write(url)
    folder = folders.Folder(url, "test", 1)
    with pytest.raises(paths.StoreError, match="NoSuchBucket"):
        jml.restore(f"s3://not-{BUCKET}/table")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"not-{SECRET}")
    with pytest.raises(paths.StoreError, match=r"403 Forbidden.*credentials") as raised:
        folder.verify()
    assert KEY not in str(raised.value) and SECRET not in str(raised.value)
    with s3.away() as port, pytest.raises(paths.StoreError) as raised:
        folder.verify()
    assert str(raised.value) == f"{url}/note: no answer from http://127.0.0.1:{port}"


def test_a_lease_keeps_others_out_until_its_holder_is_out_of_touch(url, monkeypatch):
    monkeypatch.setattr(locking, "LEASE_SECONDS", 3)
    lock, taken = url / "lock", RuntimeError("taken")
    with locking.hold(lock, taken):
        pass
    in_touch, renew = threading.Event(), locking._Lease._read
    with locking.hold(lock, taken) as check:
        with pytest.raises(RuntimeError, match="taken"), locking.hold(lock, taken):
            pass
        check()
        monkeypatch.setattr(locking._Lease, "_read", lambda me: in_touch.wait(60) and renew(me))
        time.sleep(0.2)  # A renewal that is under way lands.
        with locking.hold(lock, taken) as check_successor:
            in_touch.set()
            with pytest.raises(RuntimeError, match="taken"):
                eventually(check)
            check_successor()
    assert not lock.exists()


def test_polling_is_cheap_sees_what_is_new_and_never_waits_for_a_stalled_store(
    s3, url, monkeypatch
):
    monkeypatch.setattr(watching, "_ASKING_SECONDS", 0.02)
    write(url / "07")
    stamps, marker = watching.numbered_folders(url), watching.file(url / "marker")
    assert [stamp.path for stamp in stamps()] == [url / "07"] and marker() is None
    with requests() as made:
        eventually(lambda: stamps() and len(made) > 5)
    assert {method for method, _ in made} == {"head"}
    write(url / "08")
    files.write(url / "marker", b"new")
    eventually(lambda: stamps()[-1].path == url / "08" and marker() == b"new", 20)
    with socket.create_server(("127.0.0.1", 0)) as silent, s3.replaced_by(silent):
        eventually(lambda: marker() == b"new" and select.select([silent], [], [], 0)[0])
        assert marker() == b"new"
