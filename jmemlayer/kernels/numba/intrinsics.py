"""What Numba lacks for the CPU kernels: raw addresses, atomics, prefetches and vectors."""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from jmemlayer.kernels import hashing
from jmemlayer.kernels.numba.sizes import CACHE_LINE, LANES, TAG_LANES

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_BYTES = ir.IntType(8).as_pointer()

# Numba's reference counting and division checks have no use on borrowed buffers. `njit` would
# compile a function again for each constant that it is called with.
inlined: Any = register_jitable(forceinline=True, error_model="numpy", _nrt=False)


@intrinsic
def load(_typing: Any, kind: Any, address: Any, index: Any) -> Any:
    """Element `index` of the array of `kind` at `address`."""
    element = kind.instance_type

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        base = builder.inttoptr(args[1], context.get_data_type(element).as_pointer())
        return builder.load(builder.gep(base, [args[2]]))

    return element(kind, types.int64, types.int64), emit


@intrinsic
def store(_typing: Any, address: Any, index: Any, value: Any) -> Any:
    """Sets element `index` of the array of `value`'s type at `address`."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        base = builder.inttoptr(args[0], args[2].type.as_pointer())
        builder.store(args[2], builder.gep(base, [args[1]]))

    return types.void(types.int64, types.int64, value), emit


@intrinsic
def atomic_add(_typing: Any, address: Any, index: Any, amount: Any) -> Any:
    """Adds to element `index` of the int64 array at `address`, and returns what it held."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        element = builder.gep(builder.inttoptr(args[0], _I64.as_pointer()), [args[1]])
        return builder.atomic_rmw("add", element, args[2], "seq_cst")

    return types.int64(types.int64, types.int64, types.int64), emit


@intrinsic
def call(_typing: Any, function: Any, arguments: Any) -> Any:
    """Calls the C function at an address with a tuple of words. A void one returns garbage."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(_I64, [_I64] * len(arguments))
        words = cgutils.unpack_tuple(builder, args[1])
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), words)

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), emit


@intrinsic(prefer_literal=True)
def symbol_address(_typing: Any, name: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, _args: Any) -> Any:
        symbol = builder.module.globals.get(name.literal_value)
        symbol = symbol or ir.GlobalVariable(builder.module, _I64, name.literal_value)
        return builder.ptrtoint(symbol, _I64)

    return types.int64(name), emit


@intrinsic(prefer_literal=True)
def on_stack(_typing: Any, size: Any) -> Any:
    """The address of `size` bytes, which last until the function returns."""

    def emit(_context: Any, builder: Any, _signature: Any, _args: Any) -> Any:
        space = cgutils.alloca_once(builder, ir.IntType(8), size.literal_value)
        space.align = CACHE_LINE
        return builder.ptrtoint(space, _I64)

    return types.int64(size), emit


@intrinsic
def copy_bytes(_typing: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        pointers = (builder.inttoptr(address, _BYTES) for address in args[:2])
        cgutils.raw_memcpy(builder, *pointers, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def stream_line(_typing: Any, target: Any, source: Any) -> Any:
    """Copies to an aligned cache line without first fetching it. `fence` must follow."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        line = ir.VectorType(_I64, CACHE_LINE // 8).as_pointer()
        value = builder.load(builder.inttoptr(args[1], line), align=1)
        stored = builder.store(value, builder.inttoptr(args[0], line), align=CACHE_LINE)
        stored.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))

    return types.void(types.int64, types.int64), emit


@intrinsic
def add_scaled(_typing: Any, total: Any, row: Any, factor: Any) -> Any:
    """Adds `factor` times the `LANES` float32 values at `row` to those at `total`."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        vector = ir.VectorType(ir.FloatType(), LANES)
        target, source = (builder.inttoptr(address, vector.as_pointer()) for address in args[:2])
        terms = builder.fmul(builder.load(source, align=4), emit_splat(builder, args[2]))
        builder.store(builder.fadd(builder.load(target, align=4), terms), target, align=4)

    return types.void(types.int64, types.int64, types.float32), emit


def emit_splat(builder: Any, value: Any, lanes: int = LANES) -> Any:
    """A vector with `value` in every lane."""
    first = builder.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, _I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_I32, lanes)(None))


@intrinsic
def fence(_typing: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, _args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit


@intrinsic
def zero_bytes(_typing: Any, target: Any, count: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        cgutils.memset(builder, builder.inttoptr(args[0], _BYTES), args[1], 0)

    return types.void(types.int64, types.int64), emit


def emit_prefetch(builder: Any, address: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [_BYTES, _I32, _I32, _I32])
    call = builder.module.declare_intrinsic("llvm.prefetch", [_BYTES], kind)
    builder.call(call, [builder.inttoptr(address, _BYTES), _I32(0), _I32(3), _I32(1)])


@intrinsic
def prefetch(_typing: Any, address: Any) -> Any:
    """Starts to load a cache line. Any address is safe: a prefetch never faults."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        emit_prefetch(builder, args[0])

    return types.void(types.int64), emit


@inlined
def prefetch_bytes(address: int, count: int) -> None:
    line = address & -CACHE_LINE
    while line < address + count:
        prefetch(line)
        line += CACHE_LINE


@intrinsic
def tags_equal(_typing: Any, address: Any, tag: Any) -> Any:
    """One bit for each of the `TAG_LANES` uint16 values at `address`, set where it is `tag`."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        vector = ir.VectorType(ir.IntType(16), TAG_LANES)
        seen = builder.load(builder.inttoptr(args[0], vector.as_pointer()), align=2)
        equal = builder.icmp_unsigned("==", seen, emit_splat(builder, args[1], TAG_LANES))
        return builder.zext(builder.bitcast(equal, ir.IntType(TAG_LANES)), _I64)

    return types.int64(types.int64, types.uint16), emit


@intrinsic
def lowest_bit(_typing: Any, bits: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.int64), emit


class _Word:
    """A uint32 whose operators emit the instructions that compute them."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def _apply(self, instruction: str, other: Any) -> "_Word":
        operand = other.value if isinstance(other, _Word) else _I32(int(other))
        return _Word(self.builder, getattr(self.builder, instruction)(self.value, operand))

    __add__ = functools.partialmethod(_apply, "add")
    __mul__ = functools.partialmethod(_apply, "mul")
    __and__ = functools.partialmethod(_apply, "and_")
    __xor__ = functools.partialmethod(_apply, "xor")
    __rshift__ = functools.partialmethod(_apply, "lshr")


@intrinsic
def address_of(_typing: Any, low: Any, high: Any, num_buckets: Any, bucket_size: Any) -> Any:
    """`hashing.address`, compiled."""
    pair = types.UniTuple(types.uint32, 2)

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        words = hashing.address(*(_Word(builder, arg) for arg in args))
        return context.make_tuple(builder, pair, [word.value for word in words])

    return pair(*[types.uint32] * 4), emit


@intrinsic
def random_bits(_typing: Any, low: Any, high: Any, stream: Any) -> Any:
    """`hashing.random_bits`, compiled."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return hashing.random_bits(*(_Word(builder, arg) for arg in args)).value

    return types.int32(*[types.uint32] * 3), emit


@inlined
def index_at(array: int, position: int) -> Any:
    """An element of an int32 array, such as a slot, widened for arithmetic on addresses."""
    return np.int64(load(np.int32, array, position))


@inlined
def remainder(value: int, divisor: int) -> Any:
    """A 32-bit division, which is several times faster than Python's signed one."""
    return np.int64(np.uint32(np.uint32(value) % np.uint32(divisor)))
