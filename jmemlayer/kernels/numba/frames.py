"""The native side of a custom call: it reads XLA's call frame, and shares the work among threads.

`ffi.py` says what bodies and plans are.
"""

from typing import Any

import numpy as np
from numba import types

from jmemlayer.jax_internals import ffi_layout as layout
from jmemlayer.kernels.numba.ffi import (
    ASSIST,
    BODY,
    CHUNK,
    CHUNKS_PER_THREAD,
    ENTRIES,
    ROW_STEPS,
    SETTINGS,
)
from jmemlayer.kernels.numba.intrinsics import (
    atomic_add,
    call,
    inlined,
    load,
    store,
    symbol_address,
)

# A job is a call's frame, what its threads share, and room for a request to XLA.
_FRAME, _TOTAL, _SIZE, _CLAIMED, _FINISHED, _USERS, _REQUEST, _JOB_WORDS = *range(7), 12

_calloc = types.ExternalFunction("calloc", types.int64(types.int64, types.int64))
_free = types.ExternalFunction("free", types.void(types.int64))
_yield_thread = types.ExternalFunction("sched_yield", types.int32())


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
    return _planned(frame, SETTINGS + index)


@inlined
def row_step(frame: int) -> Any:
    """The address of the code that `ffi.register_row_step` gave the first two settings for."""
    digest = load(np.int64, data(frame, layout.ARGUMENT, 0) + 4 * SETTINGS, 0)
    node = _word(symbol_address("jmemlayer_functions"), ROW_STEPS)
    while _word(node, 0) != digest:
        node = _word(node, 2)
    return _word(node, 1)


@inlined
def _run(frame: int, start: int, stop: int) -> None:
    body = _word(symbol_address("jmemlayer_functions"), _planned(frame, BODY))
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


def assist(job: int) -> None:
    """What XLA's other threads run."""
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
    store(request, layout.TASK, _word(symbol_address("jmemlayer_functions"), ASSIST))
    store(request, layout.TASK_DATA, job)
    for _ in range(threads - 1):
        if not _ask(job, layout.SCHEDULE, layout.TASK_DATA):
            _leave(job)
    # It waits only for chunks that are running, so a busy pool delays nothing.
    _work(job)
    while atomic_add(job, _FINISHED, 0) < _word(job, _TOTAL):
        _yield_thread()
    _leave(job)


def handle(frame: int) -> int:
    """What XLA calls, for every body."""
    extension = _word(frame, layout.EXTENSION)
    if (
        extension
        and load(np.int32, extension, 2 * layout.EXTENSION_TYPE) == layout.METADATA_EXTENSION
    ):
        version = np.int64(layout.API_MAJOR | layout.API_MINOR << 32)
        store(_word(extension, layout.METADATA), layout.VERSION, version)
        return 0
    entries, chunk = _planned(frame, ENTRIES), _planned(frame, CHUNK)
    most_threads = entries // (chunk * CHUNKS_PER_THREAD)
    job = _calloc(_JOB_WORDS, 8) if most_threads > 1 else 0
    if job:
        store(job, _FRAME, frame)
        store(job, _TOTAL, entries)
        store(job, _SIZE, chunk)
        _run_together(job, most_threads)
    else:
        _run(frame, 0, entries)
    return 0
