"""Runs Numba functions as XLA custom calls, on XLA's own threads when the batch is large.

A *body* is `body(frame, start, stop)`, which handles some entries of a call. The call's first
argument is its int32 *plan*: the body's number, the entries, the entries in a chunk, and then the
body's own settings.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from llvmlite import binding
from numba import types

from jmemlayer.jax_internals import ffi_layout as layout
from jmemlayer.kernels.numba.caching import compiled
from jmemlayer.kernels.numba.intrinsics import (
    atomic_add,
    call,
    inlined,
    load,
    store,
    symbol_address,
)

Body = Callable[[int, int, int], None]

_BODY, _ENTRIES, _CHUNK, _SETTINGS = range(4)
_CHUNK_NANOSECONDS = 12_000
_CHUNKS_PER_THREAD = 2  # With less to do, a thread wakes too late to be of use.

# A job is a call's frame, what its threads share, and room for a request to XLA.
_FRAME, _TOTAL, _SIZE, _CLAIMED, _FINISHED, _USERS, _REQUEST, _JOB_WORDS = *range(7), 12

# Cached machine code cannot hold addresses, so it finds them here: the bodies, then `_help`.
_MAX_BODIES = 31
_FUNCTIONS = (ctypes.c_int64 * (_MAX_BODIES + 1))()
binding.add_symbol("jmemlayer_functions", ctypes.addressof(_FUNCTIONS))

_REGISTERING = threading.Lock()

_calloc = types.ExternalFunction("calloc", types.int64(types.int64, types.int64))
_free = types.ExternalFunction("free", types.void(types.int64))
_yield_thread = types.ExternalFunction("sched_yield", types.int32())


def plan(number: int, entries: int, nanoseconds_each: float, *settings: int) -> np.ndarray:
    chunk = max(1, int(_CHUNK_NANOSECONDS / nanoseconds_each))
    return np.array([number, entries, chunk, *settings], np.int32)


def entries_for(threads: int) -> tuple[int, float]:
    """The entries, and the cost of each, for a body that at most `threads` may run at once."""
    return threads * _CHUNKS_PER_THREAD, _CHUNK_NANOSECONDS


def register(body: Body, number: int) -> str:
    """Compiles `body`, or loads it from Numba's cache on disk, and names it to XLA."""
    with _REGISTERING:  # XLA refuses a name twice, and threads may trace at the same time.
        return _register(body, number)


@functools.cache
def _register(body: Body, number: int) -> str:
    assert 0 <= number < _MAX_BODIES
    _FUNCTIONS[number] = compiled(body, "void(int64, int64, int64)").address
    _FUNCTIONS[_MAX_BODIES] = compiled(_help, "void(int64)").address
    name, handler = f"jmemlayer_{body.__name__}", compiled(_handle, "int64(int64)")
    capsule = jax.ffi.pycapsule(ctypes.c_void_p(handler.address))
    jax.ffi.register_ffi_target(name, capsule, platform="cpu")
    return name


@inlined
def _word(address: int, index: int) -> Any:
    return load(np.int64, address, index)


@inlined
def data(frame: int, side: int, index: int) -> Any:
    """The address of an argument or a result."""
    return _word(_word(_word(frame, side), index), layout.DATA)


@inlined
def dimension(frame: int, side: int, index: int, axis: int) -> Any:
    return _word(_word(_word(_word(frame, side), index), layout.DIMENSIONS), axis)


@inlined
def _planned(frame: int, index: int) -> Any:
    return np.int64(load(np.int32, data(frame, layout.ARGUMENT, 0), index))


@inlined
def setting(frame: int, index: int) -> Any:
    return _planned(frame, _SETTINGS + index)


@inlined
def _run(frame: int, start: int, stop: int) -> None:
    body = _word(symbol_address("jmemlayer_functions"), _planned(frame, _BODY))
    call(body, (frame, start, stop))


@inlined
def _work(job: int) -> None:
    """Runs chunks until none is left. The frame is alive for as long as one is unfinished."""
    total, size = _word(job, _TOTAL), _word(job, _SIZE)
    start = atomic_add(job, _CLAIMED, size)
    while start < total:
        stop = min(start + size, total)
        _run(_word(job, _FRAME), start, stop)
        atomic_add(job, _FINISHED, stop - start)
        start = atomic_add(job, _CLAIMED, size)


@inlined
def _leave(job: int) -> None:
    """A helper may start after the call has returned, so the last user frees the job."""
    if atomic_add(job, _USERS, -1) == 1:
        _free(job)


def _help(job: int) -> None:
    _work(job)
    _leave(job)


@inlined
def _ask(job: int, function: int, last_field: int) -> bool:
    """Calls XLA with the job's request, whose own fields the caller has set."""
    frame, request = _word(job, _FRAME), job + 8 * _REQUEST
    store(request, 0, np.int64(8 * (last_field + 1)))
    store(request, layout.REQUEST_CONTEXT, _word(frame, layout.CONTEXT))
    error = call(_word(_word(frame, layout.API), function), (request,))
    if error:  # There is no thread pool.
        store(request, 0, np.int64(8 * (layout.ERROR + 1)))
        store(request, layout.ERROR, error)
        call(_word(_word(frame, layout.API), layout.DESTROY_ERROR), (request,))
    return error == 0


@inlined
def _run_together(job: int, most_threads: int) -> None:
    request = job + 8 * _REQUEST
    store(request, layout.THREAD_COUNT, job + 8 * _USERS)  # XLA writes its answer there.
    has_pool = _ask(job, layout.NUM_THREADS, layout.THREAD_COUNT)
    threads = min(most_threads, _word(job, _USERS)) if has_pool else 1
    store(job, _USERS, np.int64(max(threads, 1)))
    store(request, layout.TASK, _word(symbol_address("jmemlayer_functions"), _MAX_BODIES))
    store(request, layout.TASK_DATA, job)
    for _ in range(threads - 1):
        if not _ask(job, layout.SCHEDULE, layout.TASK_DATA):
            _leave(job)
    # It waits only for chunks that are running, so a busy pool delays nothing.
    _work(job)
    while atomic_add(job, _FINISHED, 0) < _word(job, _TOTAL):
        _yield_thread()
    _leave(job)


def _handle(frame: int) -> int:
    extension = _word(frame, layout.EXTENSION)
    if (
        extension
        and load(np.int32, extension, 2 * layout.EXTENSION_TYPE) == layout.METADATA_EXTENSION
    ):
        version = np.int64(layout.API_MAJOR | layout.API_MINOR << 32)
        store(_word(extension, layout.METADATA), layout.VERSION, version)
        return 0
    entries, chunk = _planned(frame, _ENTRIES), _planned(frame, _CHUNK)
    most_threads = entries // (chunk * _CHUNKS_PER_THREAD)
    job = _calloc(_JOB_WORDS, 8) if most_threads > 1 else 0
    if job:
        store(job, _FRAME, frame)
        store(job, _TOTAL, entries)
        store(job, _SIZE, chunk)
        _run_together(job, most_threads)
    else:
        _run(frame, 0, entries)
    return 0
