"""Lanes on a GPU: inline PTX, in registers, with no shared memory and no barrier."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from .lanes import Atomic, Body, Chunks, Ref

_BLOCK_AXIS = "jmemlayer_block"
_PTX_TYPE = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}
_PTX_ATOMIC = {
    "max": "max.u32 $0, [$1],",
    "swap": "exch.b32 $0, [$1],",
    "fill": "cas.b32 $0, [$1], 0,",
}
_SCALAR = plgpu.ShapeDtypeStruct((), jnp.dtype("uint32"), plgpu.Layout.WG_SPLAT(()))
_READ_ONLY: Any = plgpu.RefType()
if hasattr(_READ_ONLY, "write"):  # New in jax 0.12.
    _READ_ONLY = type(_READ_ONLY)(write=False)


def run(
    body: Body,
    blocks: int,
    block_size: int,
    inputs: Sequence[Array],
    outputs: Sequence[Array | ShapeDtypeStruct],
) -> list[Array]:
    in_place = {i: jax.new_ref(x) for i, x in enumerate(outputs) if isinstance(x, Array)}

    def run_block(*refs: Ref) -> None:
        fresh = iter(refs[len(inputs) :])
        written = [in_place[i] if i in in_place else next(fresh) for i in range(len(outputs))]
        body(CompiledLanes(block_size, written), *refs[: len(inputs)], *written)

    kernel = pl.kernel(
        run_block,
        out_type=[x for i, x in enumerate(outputs) if i not in in_place],
        mesh=plgpu.Mesh(grid=(blocks,), grid_names=(_BLOCK_AXIS,)),
        name=body.__name__,
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )
    fresh = iter(kernel(*inputs))
    return [jax.freeze(in_place[i]) if i in in_place else next(fresh) for i in range(len(outputs))]


class CompiledLanes:
    """Thread t holds lanes t, t + 128 and so on, and issues their accesses back to back."""

    def __init__(self, block_size: int, written: Sequence[Ref]) -> None:
        self.block_size, self._written = block_size, written
        self._layout = plgpu.Layout.WG_STRIDED((block_size,), vec_size=1)
        self._word = plgpu.ShapeDtypeStruct((block_size,), jnp.dtype("uint32"), self._layout)
        self.block = self._operand(jnp.full(block_size, lax.axis_index(_BLOCK_AXIS), jnp.int32))
        self.lane = self._operand(
            plgpu.broadcasted_iota(jnp.int32, (block_size,), 0, layout=self._layout)
        )
        self.index = self.block * block_size + self.lane

    def load(
        self, chunks: Chunks, mask: Array, row: Array, part: Array | None = None
    ) -> list[Array]:
        results = [f"${i}" for i in range(chunks.words)]
        zero = " ".join(f"mov.b32 {result}, 0;" for result in results)
        # ".nc" lets the assembler move the load past a store, so it suits only what is not written.
        cache = "" if any(chunks.ref is ref for ref in self._written) else ".nc"
        ptx = _with_predicate(
            f"${chunks.words + 1}",
            f"{zero} @p ld.global{cache}.{_PTX_TYPE[chunks.width]}"
            f" {_vector_operand(results)}, [${chunks.words}];",
        )
        return self._access(ptx, chunks.words, _READ_ONLY, chunks, mask, row, part)

    def store(
        self,
        chunks: Chunks,
        words: Sequence[Array],
        mask: Array,
        row: Array,
        part: Array | None = None,
    ) -> None:
        sources = _vector_operand([f"${i + 2}" for i in range(chunks.words)])
        ptx = _with_predicate("$1", f"@p st.global.{_PTX_TYPE[chunks.width]} [$0], {sources};")
        self._access(ptx, 0, plgpu.RefType(), chunks, mask, row, part, *words)

    def atomic(
        self,
        operation: Atomic,
        chunks: Chunks,
        word: Array,
        mask: Array,
        row: Array,
        part: Array | None = None,
    ) -> Array:
        ptx = _with_predicate("$2", f"mov.b32 $0, 0; @p atom.global.{_PTX_ATOMIC[operation]} $3;")
        return self._access(ptx, 1, plgpu.RefType(), chunks, mask, row, part, word)[0]

    def exchange(self, word: Array, distance: int) -> Array:
        ptx = f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, 0xffffffff;"

        @plgpu.inline_mgpu(arg_types=(self._layout,), return_type=self._word)
        def emit(_context: Any, word: mgpu.FragmentedArray) -> Any:
            return _lane_vector([_asm(ptx, [each], 1)[0] for each in _registers(word)], like=word)

        theirs = emit(self._operand(word))
        if word.dtype == jnp.float32:
            return lax.bitcast_convert_type(theirs, word.dtype)
        return theirs.astype(word.dtype)

    def any(self, mask: Array) -> Array:
        ptx = _with_predicate("$1", "vote.sync.ballot.b32 $0, p, 0xffffffff;")

        @plgpu.inline_mgpu(arg_types=(self._layout,), return_type=_SCALAR)
        def emit(_context: Any, mask: mgpu.FragmentedArray) -> Any:
            (ballot,) = _asm(ptx, [functools.reduce(arith.ori, _registers(mask))], 1)
            return mgpu.FragmentedArray.splat(ballot, (), is_signed=False)

        return emit(self._operand(mask)) != 0

    def _access(
        self, ptx: str, results: int, ref_type: Any, chunks: Chunks, *operands: Array | None
    ) -> list[Array]:
        """Emits `ptx` for each lane. `operands` are the mask, the row, the part and any words."""

        @plgpu.inline_mgpu(
            arg_types=(ref_type, *[self._layout] * len(operands)),
            return_type=[self._word] * results,
        )
        def emit(_context: Any, ref: ir.Value, *operands: mgpu.FragmentedArray) -> list[Any]:
            loaded = [
                _asm(ptx, [_address(ref, chunks, row, part), mask, *words], results)
                for mask, row, part, *words in zip(*map(_registers, operands), strict=True)
            ]
            return [_lane_vector(word, like=operands[0]) for word in zip(*loaded, strict=True)]

        return emit(chunks.ref, *map(self._operand, operands))

    def _operand(self, x: Array | None) -> Array:
        """`x` as `inline_mgpu` needs it; without the layout cast, a constant stays a splat."""
        if x is None:
            x = jnp.zeros(self.block_size, jnp.uint32)
        if x.dtype == jnp.float32:  # A bitcast between integers keeps the old signedness.
            x = lax.bitcast_convert_type(x, jnp.uint32)
        return plgpu.layout_cast(x.astype(jnp.uint32), self._layout)


def _with_predicate(mask: str, ptx: str) -> str:
    return f"{{ .reg .pred p; setp.ne.u32 p, {mask}, 0; {ptx} }}"


def _vector_operand(registers: Sequence[str]) -> str:
    return registers[0] if len(registers) == 1 else f"{{{', '.join(registers)}}}"


def _registers(x: mgpu.FragmentedArray) -> list[ir.Value]:
    return [vector.extract(register, [], [0]) for register in x.registers.flat]


def _lane_vector(words: Sequence[ir.Value], like: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
    registers = np.empty_like(like.registers)
    for i, word in enumerate(words):
        registers.flat[i] = vector.broadcast(like.registers.flat[i].type, word)
    return mgpu.FragmentedArray(_registers=registers, _layout=like.layout, _is_signed=False)


def _address(ref: ir.Value, chunks: Chunks, row: ir.Value, part: ir.Value) -> ir.Value:
    i64 = ir.IntegerType.get_signless(64)
    address = llvm.ptrtoint(i64, mgpu.utils.memref_ptr(ref))
    for index, stride in (row, chunks.per_row * chunks.width), (part, chunks.width):
        address = arith.addi(address, arith.muli(arith.extui(i64, index), mgpu.c(stride, i64)))
    return address


def _asm(ptx: str, operands: list[ir.Value], results: int) -> list[ir.Value]:
    """Emits `ptx`, in which `$0...` are the 32-bit results and then the operands."""
    i32 = ir.IntegerType.get_signless(32)
    # "=&r" keeps a result that is written early out of the operands' registers.
    kinds = ["=&r"] * results + ["r" if x.type == i32 else "l" for x in operands]
    struct = llvm.StructType.get_literal([i32] * results)
    out_type = {0: ir.Type.parse("!llvm.void"), 1: i32}.get(results, struct)
    out: Any = llvm.inline_asm(
        out_type, operands, ptx, ",".join([*kinds, "~{memory}"]), has_side_effects=True
    )
    if results == 1:
        return [out]
    return [llvm.extractvalue(i32, out, [i]) for i in range(results)]
