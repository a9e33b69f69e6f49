"""Numba functions as XLA custom calls. Offsets count 64-bit words in `xla/ffi/api/c_api.h`."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import jax
import numba
import numpy as np

from jmemlayer.kernels.numba_intrinsics import inlined, load, store

ARGUMENT, RESULT = 9, 14  # XLA_FFI_CallFrame.args.args and .rets.rets

# The version whose layout these offsets follow. XLA refuses a handler that it cannot serve.
_API_MAJOR, _API_MINOR = 0, 3
_METADATA_EXTENSION = 1


@inlined
def _buffer(frame: int, side: int, index: int) -> Any:
    return load(np.int64, load(np.int64, frame, side), index)


@inlined
def data(frame: int, side: int, index: int) -> Any:
    """The address of an argument or a result."""
    return load(np.int64, _buffer(frame, side, index), 3)


@inlined
def dimension(frame: int, side: int, index: int, axis: int) -> Any:
    return load(np.int64, load(np.int64, _buffer(frame, side, index), 5), axis)


@inlined
def is_execution(frame: int) -> bool:
    """Whether `frame` is a call. Otherwise it is XLA's query for the version, answered here."""
    extension = load(np.int64, frame, 1)
    if extension == 0 or load(np.int32, extension, 2) != _METADATA_EXTENSION:
        return True
    store(load(np.int64, extension, 3), 3, np.int64(_API_MAJOR | _API_MINOR << 32))
    return False


@functools.cache
def register(handler: Callable[[int], int]) -> tuple[str, object]:
    """Compiles `handler`, or loads it from Numba's cache on disk, and names it to XLA.

    The compiled function is returned so that this cache keeps it alive.
    """
    compiled = numba.cfunc("int64(int64)", cache=True, error_model="numpy")(handler)
    name = f"jmemlayer_{handler.__name__}"
    capsule = jax.ffi.pycapsule(ctypes.c_void_p(compiled.address))
    jax.ffi.register_ffi_target(name, capsule, platform="cpu")
    return name, compiled
