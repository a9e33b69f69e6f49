"""Checks what the surrounding transformations do with a table.

Whether the outermost `jit` donates and returns a table cannot be seen while a function is traced.
Nor can a later `grad` of a trace that is cached. So the checks ride on a primitive that computes
nothing, and they cost nothing at run time. A table is recognised by the type of its tags.
"""

import dataclasses
import warnings
from typing import Any

import jax
from jax import Array
from jax._src import effects
from jax.extend.core import Effect, Primitive, no_effects
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir, partial_eval

from jmemlayer.jax_internals.tracing import under_autodiff

_SMALL_TABLE_BYTES = 16 * 2**20  # Copying less takes about as long as a training step.
_DONATED = ("tf.aliasing_output", "jax.buffer_donor")


class TableCopyWarning(UserWarning):
    """A compiled function copies a whole table each time that it writes to it."""


class DroppedWriteError(RuntimeError):
    """A write to a table would have been lost."""


def expect_donated(value: Array, slots: int, table_bytes: int) -> Array:
    """`value`, whose use warns in a `jit` that takes a large table of `slots` and keeps it."""
    large = table_bytes >= _SMALL_TABLE_BYTES
    return _attach(value, _Donated(slots, table_bytes)) if large else value


def expect_returned(tags: Array) -> Array:
    """The new `tags` of a table. A `jit` that takes the table raises unless it returns them."""
    return _attach(tags, _Returned(len(tags)))


def refuse_autodiff(value: Array, message: str) -> Array:
    """`value`, which raises `message` under autodiff, even if that replays a cached trace."""
    return _attach(value, _Check(unless_differentiated=message))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Check:
    unless_differentiated: str | None = None

    def when_traced(self) -> None:
        if self.unless_differentiated and under_autodiff():
            raise DroppedWriteError(self.unless_differentiated)

    def when_lowered(self, main: Any) -> None:
        pass


@dataclasses.dataclass(frozen=True)
class _Donated(_Check):
    slots: int
    table_bytes: int

    def when_lowered(self, main: Any) -> None:
        positions = _positions(main.type.inputs, self.slots)
        marked = "arg_attrs" in main.attributes
        attributes = [ir.DictAttr(main.arg_attrs[i]) for i in positions if marked]
        if positions and not any(name in each for each in attributes for name in _DONATED):
            warnings.warn(
                f"each call copies a table of {self.table_bytes / 2**20:,.0f} MiB, because it"
                " is not donated. Pass donate_argnums= to jax.jit or nnx.jit for the argument that"
                " holds it; outside jit, pass donate=True.",
                TableCopyWarning,
                stacklevel=1,
            )


@dataclasses.dataclass(frozen=True)
class _Returned(_Check):
    slots: int
    used: bool | None = None  # Dead-code elimination finds out whether anything uses the tags.

    def when_lowered(self, main: Any) -> None:
        returned = self.used is not False and _positions(main.type.results, self.slots)
        if _positions(main.type.inputs, self.slots) and not returned:
            raise DroppedWriteError(
                "a jitted function writes to a table but does not return it, so the write would be"
                " lost. Use nnx.jit, or return nnx.state(model) from the function; with Linen,"
                " return the new variables."
            )


class _Unchecked(Effect):
    """Keeps a write that nothing uses from being pruned before its check has run.

    Any effect would take a function off JAX's fast dispatch, so `_prune` drops this one again.
    """


def _attach(value: Array, check: _Check) -> Array:
    check.when_traced()
    return _audit.bind(value, check=check) if isinstance(value, jax.core.Tracer) else value


def _positions(types: Any, slots: int) -> list[int]:
    """Where the tags of a table of `slots` stand in a signature."""
    return [position for position, kind in enumerate(types) if str(kind) == f"tensor<{slots}xui16>"]


def _effects(check: _Check) -> Any:
    return {_UNCHECKED} if isinstance(check, _Returned) and not check.used else no_effects


def _prune(*arguments: Any) -> tuple[list[bool], Any]:
    """The used outputs come first and the equation last, in every JAX version."""
    (used,), equation = arguments[0], arguments[-1]
    check = equation.params["check"]
    if not isinstance(check, _Returned):
        return [used], equation if used else None
    check = dataclasses.replace(check, used=used)
    return [True], equation.replace(params={"check": check}, effects=_effects(check))


def _lower(context: Any, value: Any, *, check: _Check) -> list[Any]:
    functions = context.module_context.module.body.operations
    for main in (op for op in functions if str(op.attributes["sym_name"]) == '"main"'):
        check.when_lowered(main)
    return [value]


class _Audit(Primitive):
    def bind(self, value: Array, *, check: _Check) -> Array:
        # A transformation binds each equation of a cached trace again. A JVP rule would not do,
        # since it is skipped for a value that has no tangent.
        check.when_traced()
        return super().bind(value, check=check)


_UNCHECKED = _Unchecked()
effects.lowerable_effects.add_type(_Unchecked)
effects.control_flow_allowed_effects.add_type(_Unchecked)
effects.remat_allowed_effects.add_type(_Unchecked)
effects.custom_derivatives_allowed_effects.add_type(_Unchecked)

_audit = _Audit("jmemlayer_audit")
_audit.def_impl(lambda value, check: value)
_audit.def_effectful_abstract_eval(lambda value, check: (value, _effects(check)))
partial_eval.dce_rules[_audit] = _prune
mlir.register_lowering(_audit, _lower, cacheable=False)
ad.primitive_jvps[_audit] = lambda values, tangents, check: (
    _audit.bind(*values, check=check),
    tangents[0],
)
batching.fancy_primitive_batchers[_audit] = lambda _, values, axes, check: (
    _audit.bind(*values, check=check),
    axes[0],
)
