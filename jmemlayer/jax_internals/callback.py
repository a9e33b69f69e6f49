"""Host callbacks that are cheap enough for every step.

Most of the cost of `io_callback` is around the call: its effect takes the whole jitted function
off JAX's fast dispatch, and it makes device arrays of its arguments. These declare no effect.
`hand_over` runs whenever the function that holds it does, and has returned once that function's
outputs are ready.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, partial_eval
from jax.sharding import Mesh, make_single_device_sharding


def hand_over(receive: Callable[..., None], *arrays: Array, mesh: Mesh | None) -> None:
    """Calls `receive` with the whole `arrays`, on the first process, in no particular order."""
    if mesh is not None and mesh.devices.flat[0].process_index != 0:
        device = min(mesh.devices.flat, key=lambda device: device.process_index)
        io_callback(receive, None, *arrays, sharding=make_single_device_sharding(device))
    else:
        _hand_over.bind(*arrays, receive=receive)


def checked(value: Array, check: Callable[[np.ndarray], Any]) -> Array:
    """`value`, once `check` has seen it on the host and not raised.

    Every device calls it. `pure_callback` would fail on one, and leave the others waiting for it.
    """
    return _checked.bind(value, check=check)


def _lower_checked(context: Any, value: Any, *, check: Callable[[np.ndarray], Any]) -> Any:
    def run(view: np.ndarray) -> tuple[np.ndarray]:
        check(view)
        return (np.array(view),)

    types = context.avals_in, context.avals_out
    return mlir.emit_python_callback(
        context, run, None, [value], *types, has_side_effect=False, returns_token=False
    )[0]


def _lower(context: Any, *operands: Any, receive: Callable[..., None]) -> Any:
    def on_first_device(*arrays: Array) -> tuple[()]:
        io_callback(receive, None, *arrays)
        return ()

    def copying(*views: np.ndarray) -> tuple[()]:
        receive(*map(np.array, views))  # The views die with the call.
        return ()

    if getattr(context.module_context.axis_context, "num_devices", None) != 1:
        return mlir.lower_fun(on_first_device)(context, *operands)
    mlir.emit_python_callback(
        context,
        copying,
        None,
        operands,
        context.avals_in,
        [],
        has_side_effect=True,
        returns_token=False,
    )
    return []


def _keep(*arguments: Any) -> tuple[list[bool], Any]:
    """It has no outputs, but is not dead code. The equation comes last in every JAX version."""
    return [True] * len(arguments[-1].invars), arguments[-1]


_hand_over = Primitive("jmemlayer_hand_over")
_hand_over.multiple_results = True
_hand_over.def_impl(lambda *arrays, receive: receive(*arrays) or [])
_hand_over.def_abstract_eval(lambda *arrays, receive: [])
partial_eval.dce_rules[_hand_over] = _keep
mlir.register_lowering(_hand_over, _lower, cacheable=False)

_checked = Primitive("jmemlayer_checked")
_checked.def_impl(lambda value, check: (check(np.asarray(value)), value)[1])
_checked.def_abstract_eval(lambda value, check: value)
batching.defvectorized(_checked)
mlir.register_lowering(_checked, _lower_checked, cacheable=False)
