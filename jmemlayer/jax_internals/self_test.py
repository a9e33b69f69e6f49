"""Checks that the installed JAX still behaves as this package assumes.

Run `python -m jmemlayer.jax_internals.self_test` before trying a JAX that is not supported yet.
Each check's docstring states its assumption.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmemlayer.jax_internals import audit, callback, deferred, exporting, ffi_layout, ordering

_TAGS = jax.ShapeDtypeStruct((8,), np.uint16)


def _donation() -> bool:
    """A lowered program's signature shows which tables are donated."""

    def warns(donated: tuple[int, ...]) -> bool:
        step = jax.jit(lambda t: audit.expect_donated(t + 1, 8, 2**30), donate_argnums=donated)
        with warnings.catch_warnings(action="error", category=audit.TableCopyWarning):
            return _raises(audit.TableCopyWarning, step.lower, _TAGS)

    return warns(()) and not warns((0,))


def _dropped_writes() -> bool:
    """A write that nothing uses reaches its check, and one that is returned keeps fast dispatch."""
    write = jax.jit(lambda tags: audit.expect_returned(tags + 1))
    drops = (lambda tags: (write(tags), None)[1], lambda tags: (write(tags), tags)[1])
    compiled: Any = write.lower(_TAGS).compile()
    fast = not compiled._executable.unsafe_call.has_unordered_effects
    return fast and all(_raises(audit.DroppedWriteError, jax.jit(f).lower, _TAGS) for f in drops)


def _autodiff() -> bool:
    """The stack of traces shows autodiff, which binds the equations of a cached trace again."""
    forward = jax.jit(lambda x: x * audit.refuse_autodiff(jnp.ones(()), "refused"))
    jax.eval_shape(jax.vmap(forward), jnp.ones(2))
    jax.eval_shape(forward, 1.0)
    ways = jax.grad(forward), lambda x: jax.jvp(forward, (x,), (x,)), jax.grad(jax.jit(forward))
    return all(_raises(audit.DroppedWriteError, jax.eval_shape, way, 1.0) for way in ways)


def _callbacks() -> bool:
    """A callback that declares no effect runs, even if it has no outputs."""
    seen: list[Any] = []

    def step(x: Array) -> Array:
        callback.hand_over(seen.append, x + 1, mesh=None)
        return x * 2

    jax.block_until_ready(jax.jit(step)(1))
    checked = jax.jit(lambda x: callback.checked(x, seen.append))
    return int(checked(5)) == 5 and seen == [2, 5]


def _ordering() -> bool:
    """Tracers tell their traces apart, and a write that waits for the reads is done in place."""
    counts = []

    def step(column: Array, slots: Array) -> tuple[Array, Array]:
        def read(_: None, slot: Array) -> tuple[None, Array]:
            ordering.note_read(column, inner := column[slot])
            counts.append(len(ordering.reads_of(column)))
            return None, inner

        lax.scan(read, None, slots)
        ordering.note_read(column, rows := column[slots[::-1] + 1])
        counts.append(len(reads := ordering.reads_of(column)))
        return column.at[ordering.after(slots, reads)].set(1), rows

    column = jax.ShapeDtypeStruct((2**20,), np.float32)
    compiled = jax.jit(step, donate_argnums=0).lower(column, np.arange(4, dtype="i4")).compile()
    memory: Any = compiled.memory_analysis()
    return counts == [0, 1] and memory.temp_size_in_bytes < 2**20


def _exporting() -> bool:
    """Pruning finds unused inputs, and an export can be rewritten and lose its paths."""
    jaxpr = jax.make_jaxpr(jax.jit(lambda a, b: (a + 1, b + 1)))(1.0, 1.0).jaxpr
    with exporting.without_locations():
        exported = jax.export.export(jax.jit(lambda x: lax.sin(x)))(1.0)
    program = exporting.in_stablehlo_version(exported.mlir_module_serialized, "1.17.0")
    exporting.check_readable(program)
    return exporting.needed_inputs(jaxpr, [1]) == [False, True] and b"self_test.py" not in program


def _targets() -> bool:
    """A lowering knows its platform, and whether it is for an export."""
    targets = []

    def choose(target: deferred.Target) -> Callable[[Array], Array]:
        targets.append(target.platform)
        return jnp.negative

    call = jax.jit(functools.partial(deferred.call, choose, [((), np.float32)]))
    call.lower(np.float32(1))
    jax.export.export(call)(np.float32(1))
    return targets == [jax.default_backend(), None]


def _ffi() -> bool:
    """XLA's C interface has the layout that the CPU kernels read."""
    ffi_layout.check()
    return True


CHECKS = _donation, _dropped_writes, _autodiff, _callbacks, _ordering, _exporting, _targets, _ffi


def run() -> None:
    """Raises `RuntimeError`, which lists every assumption that does not hold."""
    broken = []
    for check in CHECKS:
        try:
            if not check():
                broken.append(f"- {check.__doc__}")
        except Exception as error:  # A private name that has gone can fail in any way.
            broken.append(f"- {check.__doc__} Checking it raised {error!r}")
    if broken:
        heading = f"jmemlayer cannot be trusted on jax {jax.__version__}. It assumes, wrongly:"
        raise RuntimeError("\n".join([heading, *broken]))


def _raises(kind: type[Exception], function: Callable[..., Any], *arguments: Any) -> bool:
    try:
        function(*arguments)
    except kind:
        return True
    return False


if __name__ == "__main__":
    run()
    print(f"All {len(CHECKS)} assumptions hold on jax {jax.__version__}.")
