"""The vector loops of the search, as LLVM's portable IR, since Numba has no vectors.

A `kind` is the NumPy type of the rows' elements, with uint16 for bfloat16. `slots` is the address
of a list of int32 slots, and `column` is a `Column`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 8
PACKED_LANES = 2 * LANES  # The int16 values in a vector.
TILE_ROWS, TILE_QUERIES = 4, 2 * LANES  # The sums of a tile stay in registers.
PACKED_NORM = 32_000  # Each element fits int16, and each inner product int32.
SMALLEST_NORM = 1e-15  # Below it, squares underflow.

# Adding it rounds a float32 to an integer, and leaves that in the low bits.
_ROUNDER = 1.5 * 2**23

_I16, _I32, _I64, _F32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
_FLOATS, _WORDS = ir.VectorType(_F32, LANES), ir.VectorType(_I32, LANES)
_SHORTS = ir.VectorType(_I16, PACKED_LANES)


class Column(NamedTuple):
    """The addresses of the rows. Vector loads run past the end of each into the next."""

    rows: int
    scales: int
    dim: int
    first_copied: int  # From this slot they would run past the buffer, so a copy is read.
    copied_rows: int  # Where that copy's slot 0 would be.


class _Emitter:
    """Vector operations on one IR builder."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def pointer(self, kind: Any, address: Any, offset: Any = 0) -> Any:
        offset = _I64(offset) if isinstance(offset, int) else offset
        base = self.builder.inttoptr(address, ir.IntType(8).as_pointer())
        return self.builder.bitcast(self.builder.gep(base, [offset]), kind.as_pointer())

    def load(self, kind: Any, address: Any, offset: Any = 0) -> Any:
        return self.builder.load(self.pointer(kind, address, offset), align=1)

    def store(self, value: Any, address: Any, offset: Any = 0) -> None:
        self.builder.store(value, self.pointer(value.type, address, offset), align=1)

    def times(self, value: Any, factor: int) -> Any:
        return self.builder.mul(value, _I64(factor))

    def shuffle(self, first: Any, second: Any, lanes: Sequence[int]) -> Any:
        order = ir.VectorType(_I32, len(lanes))(list(lanes))
        return self.builder.shuffle_vector(first, second, order)

    def splat(self, value: Any, count: int = LANES) -> Any:
        vector = ir.VectorType(value.type, count)(ir.Undefined)
        first = self.builder.insert_element(vector, value, _I32(0))
        return self.shuffle(first, first, [0] * count)

    def call(self, name: str, *vectors: Any) -> Any:
        kind = ir.FunctionType(_FLOATS, [_FLOATS] * len(vectors))
        function = cgutils.get_or_insert_function(self.builder.module, kind, f"llvm.{name}.v8f32")
        return self.builder.call(function, vectors)

    def bits(self, flags: Sequence[Any]) -> Any:
        """One word with a bit for each lane of these vectors of booleans."""
        while len(flags) > 1:
            both = range(2 * flags[0].type.count)
            flags = [self.shuffle(*flags[i : i + 2], both) for i in range(0, len(flags), 2)]
        word = self.builder.bitcast(flags[0], ir.IntType(flags[0].type.count))
        return self.builder.zext(word, _I64)

    def totals(self, sums: Sequence[Any]) -> Any:
        """The sum of each vector's lanes, in a lane of its own. All are added in one order."""
        neighbours = [0, 2, 8, 10, 4, 6, 12, 14], [1, 3, 9, 11, 5, 7, 13, 15]
        halves = [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]
        for orders in neighbours, neighbours, halves:
            pairs = zip(sums[::2], sums[1::2] or sums, strict=True)
            sums = [self.builder.fadd(*(self.shuffle(*p, o) for o in orders)) for p in pairs]
        return sums[0]

    def pair_products(self, first: Any, second: Any) -> Any:
        """The products of int16 lanes, added in neighbouring pairs: one instruction on x86."""
        wide = ir.VectorType(_I32, PACKED_LANES)
        left, right = (self.builder.sext(vector, wide) for vector in (first, second))
        products = self.builder.mul(left, right)
        evens, odds = (self.shuffle(products, products, range(i, PACKED_LANES, 2)) for i in (0, 1))
        return self.builder.add(evens, odds)


class _Rows(_Emitter):
    """Reads the rows in the first `count` slots of a list."""

    def __init__(self, builder: Any, kind: Any, column: Any, slots: Any, count: int) -> None:
        super().__init__(builder)
        self.column = Column(*cgutils.unpack_tuple(builder, column))
        self.bits_each = kind.instance_type.bitwidth
        self.slots = [builder.zext(self.load(_I32, slots, 4 * i), _I64) for i in range(count)]
        rows, _, dim, first_copied, copied_rows = self.column
        width, self.addresses = self.times(dim, self.bits_each // 8), []
        for slot in self.slots:
            base = builder.select(builder.icmp_signed("<", slot, first_copied), rows, copied_rows)
            self.addresses.append(builder.add(base, builder.mul(slot, width)))

    @property
    def is_int8(self) -> bool:
        return self.bits_each == 8

    def scales(self) -> Any:
        scales = _FLOATS(None)
        for lane, slot in enumerate(self.slots):
            scale = self.load(_F32, self.column.scales, self.times(slot, 4))
            scales = self.builder.insert_element(scales, scale, _I32(lane))
        return scales

    def each_vector(self, lanes: int, visit: Callable[[Any, Callable[..., Any]], None]) -> None:
        """Calls `visit(element, read)` along the rows. `read(row)` has zeros past a row's end."""
        builder, dim = self.builder, self.column.dim
        whole = builder.and_(dim, _I64(-lanes))

        def step(element: Any, last: bool) -> None:
            def read(row: int, skip: int = 0, count: int = LANES) -> Any:
                first = builder.add(element, _I64(skip))
                kind = ir.VectorType(ir.IntType(self.bits_each), count)
                raw = self.load(kind, self.addresses[row], self.times(first, self.bits_each // 8))
                values = self._widened(raw)
                if not last:
                    return values
                left = self.splat(builder.trunc(builder.sub(dim, first), _I32), count)
                inside = builder.icmp_signed("<", left.type(list(range(count))), left)
                return builder.select(inside, values, values.type(None))

            visit(element, read)

        with cgutils.for_range_slice(builder, _I64(0), whole, _I64(lanes)) as (element, _):
            step(element, False)
        with builder.if_then(builder.icmp_signed("<", whole, dim)):
            step(whole, True)

    def sums_of_products(self, query: Any | None) -> Any:
        """Each row's inner product with the floats at `query`, or else with itself."""
        sums = [cgutils.alloca_once_value(self.builder, _FLOATS(None)) for _ in self.slots]

        def add(element: Any, read: Callable[..., Any]) -> None:
            other = query and self.load(_FLOATS, query, self.times(element, 4))
            for row, total in enumerate(sums):
                values = read(row)
                added = self.call("fmuladd", values, other or values, self.builder.load(total))
                self.builder.store(added, total)

        self.each_vector(LANES, add)
        return self.totals([self.builder.load(total) for total in sums])

    def _widened(self, raw: Any) -> Any:
        builder = self.builder
        if raw.type.count == PACKED_LANES:
            return builder.sext(raw, _SHORTS)
        if self.is_int8:
            return builder.sitofp(raw, _FLOATS)
        if self.bits_each == 16:
            raw = builder.shl(builder.zext(raw, _WORDS), _WORDS([16] * LANES))
        return builder.bitcast(raw, _FLOATS)


def _scores(rows: _Rows, query: Any) -> Any:
    sums = rows.sums_of_products(query)
    return rows.builder.fmul(sums, rows.scales()) if rows.is_int8 else sums


@intrinsic
def score_row(_typing: Any, kind: Any, column: Any, slots: Any, query: Any) -> Any:
    """The score of one row, with the bits that `score_rows` gives it."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        scores = _scores(_Rows(builder, kind, *args[1:3], 1), args[3])
        return builder.extract_element(scores, _I32(0))

    return types.float32(kind, column, types.int64, types.int64), emit


@intrinsic
def score_rows(
    _typing: Any, kind: Any, column: Any, slots: Any, query: Any, floor: Any, scores: Any
) -> Any:
    """Stores the scores of `LANES` rows, and returns a bit for each that is above `floor`."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        rows = _Rows(builder, kind, *args[1:3], LANES)
        scores = _scores(rows, args[3])
        rows.store(scores, args[5])
        return rows.bits([builder.fcmp_ordered(">", scores, rows.splat(args[4]))])

    return types.int64(kind, column, types.int64, types.int64, types.float32, types.int64), emit


@intrinsic
def pack_rows(_typing: Any, kind: Any, column: Any, slots: Any, packed: Any, units: Any) -> Any:
    """Stores `LANES` rows as int16, and the float32 that 1 stands for in each.

    The rows take turns, a vector at a time. Codes keep their values and their order. Floats are
    scaled to `PACKED_NORM` and rounded, and each vector is the two halves of its floats, zipped.
    """

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        rows = _Rows(builder, kind, *args[1:3], LANES)
        if rows.is_int8:
            units = rows.scales()
        else:
            floor = _FLOATS([SMALLEST_NORM**2] * LANES)
            norms = rows.call("sqrt", builder.fadd(rows.sums_of_products(None), floor))
            units = builder.fmul(norms, _FLOATS([1 / PACKED_NORM] * LANES))
            factors = builder.fdiv(_FLOATS([float(PACKED_NORM)] * LANES), norms)
            spread = [rows.shuffle(factors, factors, [row] * LANES) for row in range(LANES)]
        rows.store(units, args[4])

        def rounded(read: Callable[..., Any], row: int) -> Any:
            rounder = _FLOATS([_ROUNDER] * LANES)
            low, high = (
                builder.bitcast(rows.call("fmuladd", read(row, skip), spread[row], rounder), _WORDS)
                for skip in (0, LANES)
            )
            low = builder.and_(low, _WORDS([0xFFFF] * LANES))
            return builder.or_(low, builder.shl(high, _WORDS([16] * LANES)))

        def pack(element: Any, read: Callable[..., Any]) -> None:
            target = builder.add(args[3], rows.times(element, 2 * LANES))
            for row in range(LANES):
                vector = read(row, 0, PACKED_LANES) if rows.is_int8 else rounded(read, row)
                rows.store(vector, target, 2 * PACKED_LANES * row)

        rows.each_vector(PACKED_LANES, pack)

    return types.void(kind, column, *[types.int64] * 3), emit


@intrinsic
def screen_tile(
    _typing: Any, packed: Any, units: Any, queries: Any, dim: Any, margin: Any, bars: Any
) -> Any:
    """A bit for each row and query, unless `(inner product + margin) * unit` is below its bar.

    `packed` and `units` are `TILE_ROWS` of those from `pack_rows`. `queries` is
    `int16[dim / 2, TILE_QUERIES, 2]`, and `dim` is a multiple of `PACKED_LANES`.
    """

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        packed, units, queries, dim, margin, bars = args
        vectors, halves = _Emitter(builder), range(TILE_QUERIES // LANES)
        start = vectors.splat(builder.trunc(margin, _I32))
        sums = [
            [cgutils.alloca_once_value(builder, start) for _ in halves] for _ in range(TILE_ROWS)
        ]
        with cgutils.for_range_slice(builder, _I64(0), dim, _I64(PACKED_LANES)) as (element, _):
            some_rows = builder.add(packed, vectors.times(element, 2 * LANES))
            some_queries = builder.add(queries, vectors.times(element, 2 * TILE_QUERIES))
            for pair in range(LANES):
                offsets = (4 * (TILE_QUERIES * pair + LANES * half) for half in halves)
                asked = [vectors.load(_SHORTS, some_queries, offset) for offset in offsets]
                for row, totals in enumerate(sums):
                    word = vectors.load(_I32, some_rows, 4 * (LANES * row + pair))
                    values = builder.bitcast(vectors.splat(word), _SHORTS)
                    for total, each in zip(totals, asked, strict=True):
                        products = vectors.pair_products(values, each)
                        builder.store(builder.add(builder.load(total), products), total)
        flags = []
        for row, totals in enumerate(sums):
            unit = vectors.splat(vectors.load(_F32, units, 4 * row))
            for half, total in enumerate(totals):
                most = builder.fmul(builder.sitofp(builder.load(total), _FLOATS), unit)
                bar = vectors.load(_FLOATS, bars, 4 * LANES * half)
                flags.append(builder.fcmp_unordered(">=", most, bar))
        return vectors.bits(flags)

    return types.int64(*[types.int64] * 6), emit
