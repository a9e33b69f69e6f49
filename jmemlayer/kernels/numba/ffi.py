"""Names Numba functions to XLA as custom calls. `frames.py` is the native side of each call.

A *body* is a function `body(frame, start, stop)`, which handles some entries of a call, perhaps
beside other threads. The call's first argument is its int32 *plan*: the body's number, the entries,
the entries that a thread takes at a time, and then the body's own settings.
"""

import ctypes
import functools
import hashlib
import threading

import jax
import numpy as np

from jmemlayer.jax_internals import trace_cache
from jmemlayer.kernels.numba import caching

# A body's number is its position here.
BODIES = (
    "handlers.probe",
    "handlers.locate",
    "handlers.locate_dequantized",
    "handlers.gather",
    "handlers.gather_dequantized",
    "handlers.scatter",
    "slot_handlers.oldest",
    "slot_handlers.argmax_by_key",
    "slot_handlers.assign",
    "step_handlers.inspect_rows",
    "step_handlers.round_trip",
    "step_handlers.initialize",
    "step_handlers.pool",
    "step_handlers.chain",
    "step_handlers.sum_chains",
    "step_handlers.descend",
    "step_handlers.keep_finite",
    "step_handlers.compact",
    *(
        f"search_handlers.{method}_{dtype}"
        for method in ("scan", "screen")
        for dtype in ("float32", "bfloat16", "int8")
    ),
)
BODY, ENTRIES, CHUNK, SETTINGS = range(4)  # The words of a plan.
CHUNKS_PER_THREAD = 2  # With less to do, a thread wakes too late to be of use.
_CHUNK_NANOSECONDS = 12_000

# Cached machine code cannot hold addresses, so it finds them here: the bodies, then `assist`, and
# then a linked list of the rows' steps. Each node is a digest, an address and the next node.
ASSIST, ROW_STEPS = len(BODIES), len(BODIES) + 1
_FUNCTIONS = (ctypes.c_int64 * (ROW_STEPS + 1))()
_REGISTERING = threading.Lock()


def plan(body: str, entries: int, nanoseconds_each: float, *settings: int) -> np.ndarray:
    chunk = max(1, int(_CHUNK_NANOSECONDS / nanoseconds_each))
    return np.array([BODIES.index(body), entries, chunk, *settings]).astype(np.int32)


def entries_for(threads: int) -> tuple[int, float]:
    """The entries, and the cost of each, for a body that at most `threads` may run at once."""
    return threads * CHUNKS_PER_THREAD, _CHUNK_NANOSECONDS


def register(body: str) -> str:
    """Compiles `body`, or loads it from the cache on disk. Returns XLA's name for it."""
    trace_cache.needs(register, body)
    with _REGISTERING:  # XLA refuses a name twice, and threads may trace at the same time.
        return _register(body)


def register_row_step(code: str) -> list[int]:
    """Compiles what `row_code` wrote. Returns the two settings by which a body finds it."""
    trace_cache.needs(register_row_step, code)
    with _REGISTERING:
        return np.array([_row_step_node(code)[0]]).view(np.int32).tolist()


@functools.cache  # It also keeps the node alive.
def _row_step_node(code: str) -> ctypes.Array[ctypes.c_int64]:
    digest = int.from_bytes(hashlib.sha256(code.encode()).digest()[:8], signed=True)
    node = (ctypes.c_int64 * 3)(digest, caching.address_of_text(code), _FUNCTIONS[ROW_STEPS])
    _FUNCTIONS[ROW_STEPS] = ctypes.addressof(node)
    return node


@functools.cache
def _register(body: str) -> str:
    load = functools.partial(caching.address_of, jmemlayer_functions=ctypes.addressof(_FUNCTIONS))
    _FUNCTIONS[BODIES.index(body)] = load(body, "void(int64, int64, int64)")
    _FUNCTIONS[ASSIST] = load("frames.assist", "void(int64)")
    name, handler = f"jmemlayer_{body.split('.')[1]}", load("frames.handle", "int64(int64)")
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.c_void_p(handler)), platform="cpu")
    return name
