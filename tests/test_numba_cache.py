"""The CPU kernels' machine code, with folders that cannot be written and upgrades in place."""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import jmemlayer as jml
from jmemlayer.kernels.numba import caching, ffi

# Root can write anywhere, so the process first gives up all of its capabilities.
GATHER = """
import ctypes
assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522), (ctypes.c_uint32 * 6)()) == 0
import sys
import numpy as np
from jmemlayer.kernels import numba as kernels
print(kernels.__file__, kernels.gather(np.uint8([7, 8]), np.int32([1, -1])).tolist())
print("compiled" if "numba" in sys.modules else "loaded")
"""


@pytest.fixture
def machine():
    """A read-only copy of the package and a read-only home, beside a /tmp that all may write."""
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(Path(jml.__file__).parent, root / "site" / "jmemlayer", ignore=ignore)
        for name in "home", "tmp":
            (root / name).mkdir()
        for folder in (root, *(path for path in root.rglob("*") if path.is_dir())):
            folder.chmod(0o555)
        (root / "tmp").chmod(0o1777)
        yield root


def gather_on(machine, **variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("NUMBA", "XDG"))}
    places = {"HOME": "home", "TMPDIR": "tmp", "PYTHONPATH": "site"}
    variables |= {name: str(machine / place) for name, place in places.items()}
    variables |= {"PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(
        [sys.executable, "-c", GATHER],
        env=inherited | variables,
        cwd=machine,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert f"{machine}/site/jmemlayer/kernels/numba/__init__.py" in done.stdout
    return done.stdout


@pytest.mark.slow
def test_machine_code_is_cached_without_a_home_and_never_stale(machine):
    assert "[8, 0]" in gather_on(machine)
    (private,) = (machine / "tmp").iterdir()
    assert private.stat().st_mode & 0o777 == 0o700
    again = gather_on(machine)
    assert "[8, 0]" in again and "loaded" in again

    (cached,) = private.glob("*/handlers.gather")
    cached.write_bytes(cached.read_bytes()[:-100])
    assert "[8, 0]\ncompiled" in gather_on(machine)

    called = machine / "site/jmemlayer/kernels/numba/intrinsics.py"
    called.write_text(called.read_text().replace("args[1], 0)", "args[1], 9)"))
    assert "[8, 9]" in gather_on(machine)


@pytest.mark.slow
def test_machine_code_is_never_cached_where_another_user_can_write(machine):
    (machine / "tmp").chmod(0o777)  # With no sticky bit, anyone could replace a folder in it.
    printed = gather_on(machine, NUMBA_CACHE_DIR=str(machine / "tmp"))
    assert "[8, 0]" in printed
    assert not list((machine / "tmp").iterdir())


@pytest.mark.slow
def test_processes_that_start_together_compile_a_kernel_once(tmp_path):
    program = """
from jmemlayer.kernels.numba import caching, ffi
compile = caching._compile
caching._compile = lambda name, signature: print(name) or compile(name, signature)
ffi.register("handlers.gather")
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    started = [
        subprocess.Popen([sys.executable, "-c", program], env=environment, stdout=subprocess.PIPE)
        for _ in range(3)
    ]
    compiled = b"".join(process.communicate()[0] for process in started).split()
    assert [process.returncode for process in started] == [0, 0, 0]
    assert sorted(compiled) == [b"frames.assist", b"frames.handle", b"handlers.gather"]


def test_a_process_that_is_stuck_holds_nobody_up_for_good(tmp_path, monkeypatch):
    ffi.register("handlers.gather")  # It names the symbols that the code asks for.
    monkeypatch.setattr(caching, "_folder", lambda: tmp_path)
    monkeypatch.setattr(caching, "_PATIENCE", 0.1)
    with (tmp_path / "frames.assist.lock").open("ab") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        code = caching._machine_code("frames.assist", "void(int64)")
    assert (tmp_path / "frames.assist").read_bytes().endswith(code)


AHEAD = """
import os, sys, time
from jmemlayer.kernels.numba import ahead, caching, ffi

def has_children():
    try:
        return os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
    except ChildProcessError:
        return False

with ahead.compiling(ahead.TRAINING):
    assert has_children()
assert not has_children() and caching.is_missing("step_handlers.descend")
with ahead.compiling(ahead.TRAINING):
    while has_children():
        time.sleep(0.1)
with ahead.compiling(ahead.TRAINING):
    assert not has_children()
    ffi.register("step_handlers.descend")
assert "numba" not in sys.modules

sys.executable = "/no/such/python"
with ahead.compiling(["step_handlers.compact"]):
    assert not has_children()
"""


@pytest.mark.slow
def test_a_helper_compiles_what_is_missing_and_never_outlives_its_command(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", AHEAD], env=environment, check=True, timeout=300)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder to another user")
def test_a_folder_that_another_user_made_first_is_not_used(machine, monkeypatch):
    theirs = machine / "tmp" / "jmemlayer-0"
    theirs.mkdir(0o700)
    os.chown(theirs, 65534, 65534)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(machine / "tmp"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(machine / "home"))
    assert caching._folder.__wrapped__().is_relative_to(machine / "home")
    assert not list(theirs.iterdir())


# Before each link, the only free pages near the top of memory are a few, with 2 GiB taken below.
FRAGMENTED = """
import ctypes
from jmemlayer.kernels.numba import caching

libc = ctypes.CDLL(None)
libc.mmap.restype = word = ctypes.c_int64
libc.mmap.argtypes, libc.munmap.argtypes = [word] * 6, [word] * 2
code = caching._machine_code("handlers.locate", "void(int64, int64, int64)")
caching._machine_code = lambda *_: code

def reserve(size):
    return libc.mmap(0, size, 0, 0x22, -1, 0)

for pages in range(1, 8):
    hole = reserve(2**32) + 2**32 - 2**20
    for size in (2**bits for bits in range(30, 11, -1)):
        while (address := reserve(size)) > hole - 2**31:
            pass
        libc.munmap(address, size)
    libc.munmap(hole, 4096 * pages)
    assert caching.address_of(f"copy.{pages}", "")
"""


@pytest.mark.slow
def test_a_kernel_links_where_free_memory_lies_far_apart():
    done = subprocess.run([sys.executable, "-c", FRAGMENTED], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
