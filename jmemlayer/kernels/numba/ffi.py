"""Runs Numba functions as XLA custom calls, on XLA's own threads when the batch is large.

A *body* is `body(frame, start, stop)`, which handles some entries of a call. The call's first
argument is its int32 *plan*: the body's number, the entries, the entries in a chunk, and then the
body's own settings. Offsets count 64-bit words in `xla/ffi/api/c_api.h`.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import numba
import numpy as np
from llvmlite import binding
from numba import types

from jmemlayer.kernels.numba.intrinsics import (
    atomic_add,
    call,
    inlined,
    load,
    store,
    symbol_address,
)

Body = Callable[[int, int, int], None]

ARGUMENT, RESULT = 9, 14  # XLA_FFI_CallFrame.args.args and .rets.rets
_API, _CONTEXT = 2, 3  # Also in the frame.
_DESTROY_ERROR, _SCHEDULE, _NUM_THREADS = 8, 17, 18  # In XLA_FFI_Api.
# The version whose layout these offsets follow. XLA refuses a handler that it cannot serve.
_API_MAJOR, _API_MINOR = 0, 3
_METADATA_EXTENSION = 1

_BODY, _ENTRIES, _CHUNK, _SETTINGS = range(4)
_CHUNK_NANOSECONDS = 12_000
_CHUNKS_PER_THREAD = 2  # With less to do, a thread wakes too late to be of use.

# A job is a call's frame, what its threads share, and room for a request to XLA.
_FRAME, _TOTAL, _SIZE, _CLAIMED, _FINISHED, _USERS, _REQUEST, _JOB_WORDS = *range(7), 12

# Cached machine code cannot hold addresses, so it finds them here: the bodies, then `_help`.
_MAX_BODIES = 15
_FUNCTIONS = (ctypes.c_int64 * (_MAX_BODIES + 1))()
binding.add_symbol("jmemlayer_functions", ctypes.addressof(_FUNCTIONS))

_REGISTERING = threading.Lock()

_calloc = types.ExternalFunction("calloc", types.int64(types.int64, types.int64))
_free = types.ExternalFunction("free", types.void(types.int64))
_yield_thread = types.ExternalFunction("sched_yield", types.int32())


def plan(number: int, entries: int, nanoseconds_each: float, *settings: int) -> np.ndarray:
    chunk = max(1, int(_CHUNK_NANOSECONDS / nanoseconds_each))
    return np.array([number, entries, chunk, *settings], np.int32)


def register(body: Body, number: int) -> str:
    """Compiles `body`, or loads it from Numba's cache on disk, and names it to XLA."""
    with _REGISTERING:  # XLA refuses a name twice, and threads may trace at the same time.
        return _register(body, number)


@functools.cache
def _register(body: Body, number: int) -> str:
    assert 0 <= number < _MAX_BODIES
    _FUNCTIONS[number] = _compile(body, "void(int64, int64, int64)").address
    _FUNCTIONS[_MAX_BODIES] = _compile(_help, "void(int64)").address
    name, handler = f"jmemlayer_{body.__name__}", _compile(_handle, "int64(int64)")
    capsule = jax.ffi.pycapsule(ctypes.c_void_p(handler.address))
    jax.ffi.register_ffi_target(name, capsule, platform="cpu")
    return name


@functools.cache  # Also keeps the machine code alive.
def _compile(function: Callable[..., Any], signature: str) -> Any:
    return numba.cfunc(signature, cache=True, error_model="numpy")(function)


@inlined
def _word(address: int, index: int) -> Any:
    return load(np.int64, address, index)


@inlined
def data(frame: int, side: int, index: int) -> Any:
    """The address of an argument or a result."""
    return _word(_word(_word(frame, side), index), 3)


@inlined
def dimension(frame: int, side: int, index: int, axis: int) -> Any:
    return _word(_word(_word(_word(frame, side), index), 5), axis)


@inlined
def _planned(frame: int, index: int) -> Any:
    return np.int64(load(np.int32, data(frame, ARGUMENT, 0), index))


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
def _ask(job: int, function: int, words: int) -> bool:
    """Calls XLA with the job's request, whose own fields the caller has set."""
    frame, request = _word(job, _FRAME), job + 8 * _REQUEST
    store(request, 0, np.int64(8 * words))
    store(request, 2, _word(frame, _CONTEXT))
    error = call(_word(_word(frame, _API), function), (request,))
    if error:  # There is no thread pool.
        store(request, 0, np.int64(8 * 3))
        store(request, 2, error)
        call(_word(_word(frame, _API), _DESTROY_ERROR), (request,))
    return error == 0


@inlined
def _run_together(job: int, most_threads: int) -> None:
    request = job + 8 * _REQUEST
    store(request, 3, request + 8 * 4)
    threads = min(most_threads, _word(request, 4)) if _ask(job, _NUM_THREADS, 4) else 1
    store(job, _USERS, np.int64(max(threads, 1)))
    store(request, 3, _word(symbol_address("jmemlayer_functions"), _MAX_BODIES))
    store(request, 4, job)
    for _ in range(threads - 1):
        if not _ask(job, _SCHEDULE, 5):
            _leave(job)
    # It waits only for chunks that are running, so a busy pool delays nothing.
    _work(job)
    while atomic_add(job, _FINISHED, 0) < _word(job, _TOTAL):
        _yield_thread()
    _leave(job)


def _handle(frame: int) -> int:
    extension = _word(frame, 1)
    if extension and load(np.int32, extension, 2) == _METADATA_EXTENSION:
        store(_word(extension, 3), 3, np.int64(_API_MAJOR | _API_MINOR << 32))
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
