"""The choice between the implementations of the table's kernels. `xla` defines their meaning."""

import functools
import importlib
from types import SimpleNamespace
from typing import Any, Literal, get_args

import jax

from jmemlayer.jax_internals.tracing import is_tracing

Implementation = Literal["auto", "numba", "pallas", "pallas_interpret", "xla"]

_HOPPER = "9.0"


def resolve(implementation: Implementation, device: jax.Device) -> Implementation:
    """The implementation to run on `device`. One asked for by name either runs or raises."""
    if implementation not in get_args(Implementation):
        raise ValueError(
            f"implementation must be one of {get_args(Implementation)}, not {implementation!r}"
        )
    needs = {"numba": "cpu", "pallas": "gpu"}.get(implementation, device.platform)
    # Under `eval_shape`, a table may be meant for a compiler that targets another machine.
    if needs != device.platform and not is_tracing():
        raise ValueError(
            f"implementation={implementation!r} needs a {needs.upper()}, but the table is on"
            f" {device}. Use 'auto', or 'pallas_interpret' to check the GPU kernels on a CPU."
        )
    if implementation != "auto":
        return implementation
    if device.platform == "cpu":
        return "numba"
    return "pallas" if getattr(device, "compute_capability", None) == _HOPPER else "xla"


@functools.cache
def load(implementation: Implementation) -> Any:
    """The kernels of a resolved implementation. Numba and Pallas are slow to import."""
    if not implementation.startswith("pallas"):
        return importlib.import_module(f"jmemlayer.kernels.{implementation}")
    pallas = importlib.import_module("jmemlayer.pallas_kernels")
    interpret = implementation == "pallas_interpret"
    own = {k: functools.partial(getattr(pallas, k), interpret=interpret) for k in pallas.__all__}
    return SimpleNamespace(argmax_by_key=load("xla").argmax_by_key, **own)
