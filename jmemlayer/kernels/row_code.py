"""Translates an optimizer's step on one row into LLVM's text, so that a CPU kernel can call it.

XLA gathers, steps, checks and stores a batch in separate passes. With this code, a kernel does all
of that to each row while it is in the cache. It covers the arithmetic of the usual optimizers: any
value is a scalar or has one element for each of the row's, and a sum or a maximum joins the two.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

MAX_DIM, MAX_COLUMNS = 4096, 16  # New entries wait on the stack until they are known to be finite.
ENTRY = "jmemlayer_entry"

_TYPES = {"float32": "float", "int32": "i32", "uint32": "i32", "uint8": "i8", "bool": "i1"}
_CALLS = ("jit", "custom_jvp_call")
_LAYOUTS = ("broadcast_in_dim", "reshape", "squeeze", "copy", "stop_gradient")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def _intrinsic(name: str, operands: int = 1) -> str:
    return f"call {{t}} @llvm.{name}({', '.join(f'{{t}} {{{i}}}' for i in range(operands))})"


def _integers(sign: str) -> dict[str, str]:
    return {
        **{name: f"{name} {{t}} {{0}}, {{1}}" for name in ("add", "sub", "mul", "and", "or")},
        **{name: _intrinsic(sign + name, 2) for name in ("min", "max")},
        **{k: f"icmp {sign * (k not in ('eq', 'ne'))}{k} {{t}} {{0}}, {{1}}" for k in _COMPARISONS},
    }


# By NumPy's kind of the first operand. `{t}` is its type, and `{last}` the line before's result.
_OPERATIONS = {
    "f": {
        **{name: f"f{name} float {{0}}, {{1}}" for name in ("add", "sub", "mul", "div")},
        **{name: _intrinsic(name) for name in ("sqrt", "exp", "log", "cos", "sin", "floor")},
        **{name: f"fcmp {'ou'[name == 'ne']}{name} float {{0}}, {{1}}" for name in _COMPARISONS},
        "neg": "fneg float {0}",
        "square": "fmul float {0}, {0}",
        "abs": _intrinsic("fabs"),
        "pow": _intrinsic("pow", 2),
        "min": _intrinsic("minimum", 2),
        "max": _intrinsic("maximum", 2),
        "rsqrt": _intrinsic("sqrt") + "\nfdiv float 1.0, {last}",
        "reduce_sum": "fadd reassoc float {0}, {1}",
        "reduce_max": _intrinsic("maximum", 2),
    },
    "i": _integers("s"),
    "u": _integers("u"),
    "b": _integers("u") | {"not": "xor i1 {0}, true"},
}
_STARTS = {"reduce_sum": "0.0", "reduce_max": "0xFFF0000000000000"}


class _Unsupported(Exception):
    pass


@dataclasses.dataclass(eq=False)
class _Value:
    """A scalar, which has been computed under a `name`; or a recipe for each lane of a row."""

    dtype: np.dtype
    name: str | None = None
    template: str = ""
    operands: Sequence["_Value"] = ()

    @property
    def type(self) -> str:
        if self.dtype.name not in _TYPES:
            raise _Unsupported
        return _TYPES[self.dtype.name]


@functools.cache
def translate(
    step: Callable[..., Any], columns: tuple[tuple[str, tuple[int, ...], str], ...], dim: int
) -> str | None:
    """The code of `step(entries, gradient, writes)`, or None if it needs more than is covered.

    The code is the C function `int64 ENTRY(void **columns, int64 slot, float *gradient, int64
    writes)`. It replaces the slot's entries and returns 1, unless a new one is not finite.

    Args:
        step: Returns the new entries of one slot, by column.
        columns: The name, the shape and the dtype of each entry, sorted by name.
        dim: The width of a row.
    """
    if dim > MAX_DIM or len(columns) > MAX_COLUMNS:
        return None
    entries = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape, dtype in columns}
    others = jax.ShapeDtypeStruct((dim,), np.float32), jax.ShapeDtypeStruct((), np.uint32)
    try:
        return _Writer(dim).function(jax.make_jaxpr(step)(entries, *others))
    except _Unsupported:
        return None


class _Writer:
    def __init__(self, dim: int) -> None:
        self._dim, self._numbers = dim, itertools.count()
        self._lane = ""  # The counter of the loop that is being written.
        self._lines: list[str] = []
        self._stack: list[str] = []

    def function(self, closed: Any) -> str:
        types = [(np.dtype(aval.dtype), self._size(aval)) for aval in closed.in_avals[:-2]]
        places, inputs = [], []
        for index, (dtype, size) in enumerate(types):
            column = self._emit(f"getelementptr ptr, ptr %columns, i64 {index}")
            column = self._emit(f"load ptr, ptr {column}")
            entry = f"[{size * dtype.itemsize} x i8]"
            places.append(self._emit(f"getelementptr {entry}, ptr {column}, i64 %slot"))
            inputs.append(self._loaded(places[-1], dtype, size))
        inputs.append(self._loaded("%gradient", np.dtype("float32"), self._dim))
        inputs.append(_Value(np.dtype("uint32"), self._emit("trunc i64 %writes to i32")))
        outputs = self._evaluate(closed, inputs)

        drafts = [self._reserve(v.type, size) for v, (_, size) in zip(outputs, types, strict=True)]
        highest = self._reserve("i32", 1)
        self._lines.append(f"store i32 0, ptr {highest}")
        for wanted in sorted({size for _, size in types}):
            for lane in self._each_lane(wanted):
                for value, draft, (_, size) in zip(outputs, drafts, types, strict=True):
                    if size == wanted:
                        self._draft(value, lane(value), draft, highest)
        # The bits of an infinity are above those of any finite float32, and NaN's higher still.
        finite = self._emit(f"load i32, ptr {highest}\nicmp ult i32 {{last}}, {0x7F800000}")
        self._lines += [f"br i1 {finite}, label %keep, label %refuse", "keep:"]
        for place, draft, (dtype, size) in zip(places, drafts, types, strict=True):
            length = f"i64 {size * dtype.itemsize}"
            self._lines.append(f"call void @llvm.memcpy(ptr {place}, ptr {draft}, {length}, i1 0)")
        head = f"define i64 @{ENTRY}(ptr %columns, i64 %slot, ptr %gradient, i64 %writes) {{"
        return "\n".join([head, *self._stack, *self._lines, "ret i64 1", "refuse:", "ret i64 0 }"])

    def _draft(self, value: _Value, name: str, draft: str, highest: str) -> None:
        place = self._emit(f"getelementptr {value.type}, ptr {draft}, i64 {self._lane}")
        self._lines.append(f"store {value.type} {name}, ptr {place}")
        if value.type == "float":
            bits = self._emit(f"bitcast float {name} to i32\nand i32 {{last}}, {2**31 - 1}")
            self._accumulate(highest, "i32", _intrinsic("umax", 2), bits)

    def _evaluate(self, closed: Any, inputs: Sequence[_Value]) -> list[_Value]:
        jaxpr = closed.jaxpr
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, constant in zip(jaxpr.constvars, closed.consts, strict=True):
            known[variable] = self._constant(constant, variable.aval)

        def read(atom: Any) -> _Value:
            return self._constant(atom.val, atom.aval) if isinstance(atom, Literal) else known[atom]

        for equation in jaxpr.eqns:
            operands, name = list(map(read, equation.invars)), equation.primitive.name
            if name in _CALLS:
                inner = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
                results = self._evaluate(inner, operands)
            else:
                results = [self._apply(equation, operands)]
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _apply(self, equation: Any, operands: list[_Value]) -> _Value:
        if len(equation.outvars) != 1 or not operands:
            raise _Unsupported
        name, first, result = equation.primitive.name, operands[0], equation.outvars[0].aval
        same_size = self._size(result) == self._size(equation.invars[0].aval)
        if name in _LAYOUTS or (name in _STARTS and same_size):
            return first
        if name == "convert_element_type":
            return self._converted(first, np.dtype(result.dtype))
        if name == "select_n" and first.type == "i1" and len(operands) == 3:
            select = f"select i1 {{0}}, {operands[1].type} {{2}}, {operands[1].type} {{1}}"
            return self._made(result.dtype, select, operands)
        if name == "integer_pow" and first.type == "float" and (power := equation.params["y"]) > 0:
            lines = ["fmul float {0}, 1.0", *["fmul float {last}, {0}"] * (power - 1)]
            return self._made(result.dtype, "\n".join(lines), operands)
        if name == "pow":
            operands[1] = self._converted(operands[1], first.dtype)
        if (template := _OPERATIONS[first.dtype.kind].get(name)) is None:
            raise _Unsupported
        if name not in _STARTS:
            return self._made(result.dtype, template, operands)
        total = self._reserve("float", 1)
        self._lines.append(f"store float {_STARTS[name]}, ptr {total}")
        for lane in self._each_lane(self._dim):
            self._accumulate(total, "float", template, lane(first))
        return self._loaded(total, first.dtype, 1)

    def _converted(self, value: _Value, dtype: np.dtype) -> _Value:
        source, target, sign = value.type, _Value(dtype).type, "su"[value.dtype.kind != "i"]
        if source == target:
            return dataclasses.replace(value, dtype=dtype)
        if source == "float" or target == "i1":
            raise _Unsupported
        if target == "float":
            cast = f"{sign}itofp"
        else:
            cast = "zext" if int(source[1:]) < int(target[1:]) else "trunc"
        return self._made(dtype, f"{cast} {{t}} {{0}} to {target}", [value])

    def _made(self, dtype: Any, template: str, operands: Sequence[_Value]) -> _Value:
        template = template.replace("{t}", operands[0].type)
        if all(names := [operand.name or "" for operand in operands]):
            return _Value(np.dtype(dtype), self._emit(template, *names))
        return _Value(np.dtype(dtype), None, template, operands)

    def _loaded(self, place: str, dtype: np.dtype, size: int) -> _Value:
        kind = _Value(dtype).type
        if size == 1:
            return _Value(dtype, self._emit(f"load {kind}, ptr {place}"))
        lines = f"getelementptr {kind}, ptr {place}, i64 {{lane}}\nload {kind}, ptr {{last}}"
        return _Value(dtype, None, lines)

    def _constant(self, constant: Any, aval: Any) -> _Value:
        if self._size(aval) > 1 or isinstance(constant, jax.core.Tracer):
            raise _Unsupported
        value = _Value(np.dtype(aval.dtype))
        bits = np.asarray(constant, aval.dtype).view(f"u{value.dtype.itemsize}").item()
        value.name = f"bitcast (i32 {bits} to float)" if value.type == "float" else str(bits)
        return value

    def _each_lane(self, size: int) -> Iterator[Callable[[_Value], str]]:
        """Puts a loop around what is written meanwhile. It yields what computes a lane's value."""
        counter, label = self._reserve("i64", 1), f"loop{next(self._numbers)}"
        self._lines += [f"store i64 0, ptr {counter}", f"br label %{label}", f"{label}:"]
        self._lane = self._emit(f"load i64, ptr {counter}")

        @functools.cache
        def lane(value: _Value) -> str:
            return value.name or self._emit(value.template, *map(lane, value.operands))

        yield lane
        following = self._emit(f"add i64 {self._lane}, 1")
        self._lines.append(f"store i64 {following}, ptr {counter}")
        more = self._emit(f"icmp ult i64 {following}, {size}")
        self._lines += [f"br i1 {more}, label %{label}, label %{label}.end", f"{label}.end:"]

    def _accumulate(self, place: str, kind: str, template: str, term: str) -> None:
        before = self._emit(f"load {kind}, ptr {place}")
        after = self._emit(template.replace("{t}", kind), before, term)
        self._lines.append(f"store {kind} {after}, ptr {place}")

    def _reserve(self, kind: str, size: int) -> str:
        self._stack.append(f"{(name := f'%v{next(self._numbers)}')} = alloca [{size} x {kind}]")
        return name

    def _emit(self, template: str, *operands: str) -> str:
        name = ""
        for line in template.splitlines():
            line = line.format(*operands, last=name, lane=self._lane)
            self._lines.append(f"{(name := f'%v{next(self._numbers)}')} = {line}")
        return name

    def _size(self, aval: Any) -> int:
        if aval.size not in (1, self._dim) or aval.dtype.name not in _TYPES:
            raise _Unsupported
        return aval.size
