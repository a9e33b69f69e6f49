"""The vector loops of the search, as LLVM's portable IR, since Numba has no vectors.

A `kind` is the NumPy type of the rows' elements, with uint16 for bfloat16. Rows are given by their
addresses, and each is read to the end of a vector of `PACKED_LANES` elements.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jmemlayer.kernels.numba.intrinsics import emit_prefetch, emit_splat
from jmemlayer.kernels.numba.sizes import (
    LANES,
    PACKED_LANES,
    PACKED_NORM,
    SMALLEST_NORM,
    TILE_QUERIES,
    TILE_ROWS,
)

RUN = LANES // 2

_PAIRS_PER_TURN = 2
# Adding it rounds a float32 to an integer, and leaves that in the low bits.
_ROUNDER = 1.5 * 2**23

_I32, _I64, _F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()
_FLOATS, _WORDS = ir.VectorType(_F32, LANES), ir.VectorType(_I32, LANES)
_SHORTS = ir.VectorType(ir.IntType(16), PACKED_LANES)


class _Emitter:
    """Vector operations on one IR builder."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def at(self, address: Any, index: Any, size: Any = 1) -> Any:
        """`address + index * size`."""
        index, size = (_I64(x) if isinstance(x, int) else x for x in (index, size))
        return self.builder.add(address, self.builder.mul(index, size))

    def load(self, kind: Any, address: Any) -> Any:
        return self.builder.load(self.builder.inttoptr(address, kind.as_pointer()), align=1)

    def store(self, value: Any, address: Any) -> None:
        self.builder.store(value, self.builder.inttoptr(address, value.type.as_pointer()), align=1)

    @contextlib.contextmanager
    def loop(self, stop: Any, step: int) -> Iterator[Any]:
        """A loop from 0 that LLVM leaves rolled: unrolled, it would spill its sums to memory."""
        builder, module = self.builder, self.builder.module
        with cgutils.for_range_slice(builder, _I64(0), stop, _I64(step)) as (index, _):
            yield index
            last = builder.block
        name = ir.MDValue(module, [], name=str(len(module.metadata)))
        name.operands = name, module.add_metadata(["llvm.loop.unroll.disable"])
        last.terminator.set_metadata("llvm.loop", name)

    def shuffle(self, first: Any, second: Any, lanes: Sequence[int]) -> Any:
        order = ir.VectorType(_I32, len(lanes))(list(lanes))
        return self.builder.shuffle_vector(first, second, order)

    def splat(self, value: Any) -> Any:
        return emit_splat(self.builder, value)

    def call(self, name: str, *vectors: Any) -> Any:
        kind = ir.FunctionType(_FLOATS, [_FLOATS] * len(vectors))
        function = cgutils.get_or_insert_function(self.builder.module, kind, f"llvm.{name}.v8f32")
        return self.builder.call(function, vectors)

    def reaching(self, bounds: Sequence[Any], bars: Sequence[Any]) -> Any:
        """One word with a bit for each lane of `bounds`, unless that is below its bar."""
        flags = [self.builder.fcmp_unordered(">=", *p) for p in zip(bounds, bars, strict=True)]
        while len(flags) > 1:
            both = range(2 * flags[0].type.count)
            flags = [self.shuffle(flags[i], flags[i + 1], both) for i in range(0, len(flags), 2)]
        word = self.builder.bitcast(flags[0], ir.IntType(flags[0].type.count))
        return self.builder.zext(word, _I64)

    def totals(self, sums: Sequence[Any]) -> Any:
        """The sum of each vector's lanes, in a lane of its own. All are added in one order."""
        add = self.builder.fadd if sums[0].type == _FLOATS else self.builder.add
        # Lanes are zipped, since x86's own horizontal sum is slower.
        zipped = [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]
        zipped_pairs = [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]
        halves = [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]
        for orders in zipped, zipped_pairs, halves:
            pairs = zip(sums[::2], sums[1::2] or sums, strict=True)
            sums = [add(*(self.shuffle(*pair, order) for order in orders)) for pair in pairs]
        return sums[0]

    def add_pair_products(self, total: Any, first: Any, second: Any) -> None:
        """Adds the products of int16 lanes, in neighbouring pairs, which x86 makes in one step."""
        builder, wide = self.builder, ir.VectorType(_I32, PACKED_LANES)
        products = builder.mul(builder.sext(first, wide), builder.sext(second, wide))
        evens, odds = (self.shuffle(products, products, range(i, PACKED_LANES, 2)) for i in (0, 1))
        builder.store(builder.add(builder.load(total), builder.add(evens, odds)), total)


class _Rows(_Emitter):
    """Reads some rows side by side."""

    def __init__(self, builder: Any, kind: Any, dim: Any, addresses: Sequence[Any]) -> None:
        super().__init__(builder)
        self.size, self.dim, self.addresses = kind.instance_type.bitwidth // 8, dim, addresses
        self.are_codes = self.size == 1

    def codes(self, row: int, element: Any) -> Any:
        """A vector of int16. Past the row's end it has other codes, which zeros must meet."""
        return self.builder.sext(self._raw(row, element, PACKED_LANES), _SHORTS)

    def each_vector(self, lanes: int, visit: Callable[[Any, Callable[..., Any]], None]) -> None:
        """Calls `visit(element, floats)` along the rows. `floats(row)` has zeros past the end."""
        builder = self.builder
        whole = builder.and_(self.dim, _I64(-lanes))

        def step(element: Any, last: bool) -> None:
            def floats(row: int, skip: int = 0) -> Any:
                first = builder.add(element, _I64(skip))
                values = self._floats(self._raw(row, first, LANES))
                if not last:
                    return values
                left = self.splat(builder.trunc(builder.sub(self.dim, first), _I32))
                inside = builder.icmp_signed("<", _WORDS(list(range(LANES))), left)
                return builder.select(inside, values, _FLOATS(None))

            visit(element, floats)

        with self.loop(whole, lanes) as element:
            step(element, False)
        with builder.if_then(builder.icmp_signed("<", whole, self.dim)):
            step(whole, True)

    def sums_of_products(self, query: Any | None) -> Any:
        """Each row's inner product with the floats at `query`, or else with itself."""
        sums = [cgutils.alloca_once_value(self.builder, _FLOATS(None)) for _ in self.addresses]

        def add(element: Any, floats: Callable[..., Any]) -> None:
            other = query and self.load(_FLOATS, self.at(query, element, 4))
            for row, total in enumerate(sums):
                values = floats(row)
                added = self.call("fmuladd", values, other or values, self.builder.load(total))
                self.builder.store(added, total)

        self.each_vector(LANES, add)
        return self.totals([self.builder.load(total) for total in sums])

    def _raw(self, row: int, element: Any, count: int) -> Any:
        kind = ir.VectorType(ir.IntType(8 * self.size), count)
        return self.load(kind, self.at(self.addresses[row], element, self.size))

    def _floats(self, raw: Any) -> Any:
        if self.are_codes:
            return self.builder.sitofp(raw, _FLOATS)
        if self.size == 2:
            raw = self.builder.shl(self.builder.zext(raw, _WORDS), _WORDS([16] * LANES))
        return self.builder.bitcast(raw, _FLOATS)


@intrinsic
def inner_product(_typing: Any, kind: Any, dim: Any, row: Any, query: Any) -> Any:
    """That of one row with the floats at `query`."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        sums = _Rows(builder, kind, args[1], [args[2]]).sums_of_products(args[3])
        return builder.extract_element(sums, _I32(0))

    return types.float32(kind, *[types.int64] * 3), emit


@intrinsic
def sift_group(
    _typing: Any, kind: Any, dim: Any, runs: Any, scales: Any, query: Any, margin: Any, bar: Any
) -> Any:
    """A bit for each row of two runs of `RUN`, unless its bound is below `bar`.

    `runs` and `scales` are pairs of addresses. For floats the bound is `inner_product` itself.
    For codes `query` is int16, and the bound is `(inner product + margin) * scale`.
    """

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        _, dim, runs, scales, query, margin, bar = args
        runs, scales = (cgutils.unpack_tuple(builder, pair) for pair in (runs, scales))
        rows = _Rows(builder, kind, dim, [])
        rows.addresses = [rows.at(run, dim, row * rows.size) for run in runs for row in range(RUN)]
        if not rows.are_codes:
            return rows.reaching([rows.sums_of_products(query)], [rows.splat(bar)])
        sums = [cgutils.alloca_once_value(builder, _WORDS(None)) for _ in range(LANES)]
        with rows.loop(dim, PACKED_LANES) as element:
            asked = rows.load(_SHORTS, rows.at(query, element, 2))
            for row, total in enumerate(sums):
                rows.add_pair_products(total, rows.codes(row, element), asked)
        most = rows.totals([builder.load(total) for total in sums])
        most = builder.sitofp(builder.add(most, rows.splat(builder.trunc(margin, _I32))), _FLOATS)
        low, high = (rows.load(ir.VectorType(_F32, RUN), each) for each in scales)
        units = rows.shuffle(low, high, range(LANES))
        return rows.reaching([builder.fmul(most, units)], [rows.splat(bar)])

    word, pair = types.int64, types.UniTuple(types.int64, 2)
    return word(kind, word, pair, pair, word, word, types.float32), emit


@intrinsic
def pack_rows(
    _typing: Any, kind: Any, dim: Any, addresses: Any, packed: Any, stride: Any, units: Any
) -> Any:
    """Stores as int16 the `LANES` rows that are listed at `addresses`, `stride` bytes apart.

    Codes keep their values and their order. Floats are scaled to `PACKED_NORM` and rounded, each
    vector is the two halves of its floats zipped, and `units` gets what 1 stands for in each row.
    """

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        _, dim, addresses, packed, stride, units = args
        rows = _Rows(builder, kind, dim, [])
        rows.addresses = [rows.load(_I64, rows.at(addresses, row, 8)) for row in range(LANES)]
        targets = [rows.at(packed, row, stride) for row in range(LANES)]
        if rows.are_codes:
            with rows.loop(dim, PACKED_LANES) as element:
                for row, target in enumerate(targets):
                    rows.store(rows.codes(row, element), rows.at(target, element, 2))
            return
        squares = builder.fadd(rows.sums_of_products(None), _FLOATS([SMALLEST_NORM**2] * LANES))
        norms = rows.call("sqrt", squares)
        rows.store(builder.fmul(norms, _FLOATS([1 / PACKED_NORM] * LANES)), units)
        factors = builder.fdiv(_FLOATS([float(PACKED_NORM)] * LANES), norms)
        spread = [rows.shuffle(factors, factors, [row] * LANES) for row in range(LANES)]

        def pack(element: Any, floats: Callable[..., Any]) -> None:
            for row, target in enumerate(targets):
                halves = (floats(row, skip) for skip in (0, LANES))
                rounder = _FLOATS([_ROUNDER] * LANES)
                rounded = (rows.call("fmuladd", half, spread[row], rounder) for half in halves)
                low, high = (builder.bitcast(half, _WORDS) for half in rounded)
                low = builder.and_(low, _WORDS([0xFFFF] * LANES))
                zipped = builder.or_(low, builder.shl(high, _WORDS([16] * LANES)))
                rows.store(zipped, rows.at(target, element, 2))

        rows.each_vector(PACKED_LANES, pack)

    return types.void(kind, *[types.int64] * 5), emit


@intrinsic
def sift_tile(
    _typing: Any,
    packed: Any,
    stride: Any,
    units: Any,
    queries: Any,
    margin: Any,
    bars: Any,
    coming: Any,
    pace: Any,
) -> Any:
    """A bit for each row and query, unless `(inner product + margin) * unit` is below its bar.

    `packed` is `TILE_ROWS` rows from `pack_rows`. `queries` is `int16[pairs, TILE_QUERIES, 2]`.
    Meanwhile it fetches `pace * stride` bytes from `coming`: in a burst, they would stall it.
    """

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        packed, stride, units, queries, margin, bars, coming, pace = args
        run, parts = _Emitter(builder), range(TILE_QUERIES // LANES)
        start = run.splat(builder.trunc(margin, _I32))
        rows = [run.at(packed, row, stride) for row in range(TILE_ROWS)]
        sums = [[cgutils.alloca_once_value(builder, start) for _ in parts] for _ in rows]
        with run.loop(stride, 4 * _PAIRS_PER_TURN) as turn:
            for pair in range(_PAIRS_PER_TURN):
                byte = run.at(turn, pair, 4)
                emit_prefetch(builder, run.at(coming, byte, pace))
                pairs = run.at(queries, byte, TILE_QUERIES)
                asked = [run.load(_SHORTS, run.at(pairs, part, 4 * LANES)) for part in parts]
                for row, totals in zip(rows, sums, strict=True):
                    values = builder.bitcast(run.splat(run.load(_I32, run.at(row, byte))), _SHORTS)
                    for total, some in zip(totals, asked, strict=True):
                        run.add_pair_products(total, values, some)
        bounds = [
            builder.fmul(
                builder.sitofp(builder.load(total), _FLOATS),
                run.splat(run.load(_F32, run.at(units, row, 4))),
            )
            for row, totals in enumerate(sums)
            for total in totals
        ]
        each = [run.load(_FLOATS, run.at(bars, part, 4 * LANES)) for part in parts]
        return run.reaching(bounds, each * TILE_ROWS)

    return types.int64(*[types.int64] * 8), emit
