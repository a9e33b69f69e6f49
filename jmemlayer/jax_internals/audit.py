"""Checks how the outermost `jit` treats a table: that it donates it, and that it returns it.

Neither can be seen while a function is traced. Both can when it is lowered, so the checks ride on
a primitive that computes nothing, and they cost nothing at run time.
"""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir

from jmemlayer.table.spec import TableSpec

T = TypeVar("T")

_SMALL_TABLE_BYTES = 16 * 2**20  # Copying less takes about as long as a training step.
_DONATED = ("tf.aliasing_output", "jax.buffer_donor")


class TableCopyWarning(UserWarning):
    """A compiled function copies a whole table each time that it writes to it."""


class DroppedWriteError(RuntimeError):
    """A write to a table would have been lost."""


def expect_donated(tree: T, spec: TableSpec) -> T:
    return _attach(tree, _Donated(spec)) if spec.shard_bytes >= _SMALL_TABLE_BYTES else tree


def expect_returned(tree: T, specs: tuple[TableSpec, ...], tags: Sequence[Array]) -> T:
    """`tree`, whose use in a `jit` that takes these tables but does not return them raises.

    The tables' `tags` are kept alive, or `jit` would prune them from its arguments as unused.
    """
    return _attach(tree, _Returned(specs), *tags)


@dataclasses.dataclass(frozen=True)
class _Donated:
    spec: TableSpec

    def __call__(self, main: Any) -> None:
        positions = _positions(main.type.inputs, self.spec)
        marked = "arg_attrs" in main.attributes
        attributes = [ir.DictAttr(main.arg_attrs[i]) for i in positions if marked]
        if positions and not any(name in each for each in attributes for name in _DONATED):
            warnings.warn(
                f"each call copies a table of {self.spec.shard_bytes / 2**20:,.0f} MiB, because it"
                " is not donated. Pass donate_argnums= to jax.jit or nnx.jit for the argument that"
                " holds it; outside jit, pass donate=True.",
                TableCopyWarning,
                stacklevel=1,
            )


@dataclasses.dataclass(frozen=True)
class _Returned:
    specs: tuple[TableSpec, ...]

    def __call__(self, main: Any) -> None:
        for spec in self.specs:
            written = sum(_tags_type(other) == _tags_type(spec) for other in self.specs)
            taken = min(written, len(_positions(main.type.inputs, spec)))
            if len(_positions(main.type.results, spec)) < taken:
                raise DroppedWriteError(
                    "a jitted function writes to a table but does not return it, so the write"
                    " would be lost. Use nnx.jit, or return nnx.state(model) from the function."
                )


def _tags_type(spec: TableSpec) -> str:
    return f"tensor<{spec.shard_slots * spec.num_shards}xui16>"


def _positions(types: Any, spec: TableSpec) -> list[int]:
    """Where a table stands in a signature, going by the type of its tags."""
    return [position for position, kind in enumerate(types) if str(kind) == _tags_type(spec)]


def _attach(tree: T, check: Any, *kept: Array) -> T:
    leaves, structure = jax.tree.flatten(tree)
    traced = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)]
    for i in traced:
        leaves[i] = _audit.bind(leaves[i], *kept, check=check)
    return jax.tree.unflatten(structure, leaves)


def _lower(context: Any, value: Any, *_: Any, check: Any) -> list[Any]:
    functions = context.module_context.module.body.operations
    for main in (op for op in functions if str(op.attributes["sym_name"]) == '"main"'):
        check(main)
    return [value]


_audit = Primitive("jmemlayer_audit")
_audit.def_impl(lambda value, *_, check: value)
_audit.def_abstract_eval(lambda value, *_, check: value)
mlir.register_lowering(_audit, _lower)
ad.primitive_jvps[_audit] = lambda values, tangents, check: (
    _audit.bind(*values, check=check),
    tangents[0],
)
batching.fancy_primitive_batchers[_audit] = lambda _, values, axes, check: (values[0], axes[0])
