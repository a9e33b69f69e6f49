"""What publishing needs of JAX beyond `jax.export`."""

from collections.abc import Container
from typing import Any

from jax._src import config
from jax.extend.mlir import deserialize_portable_artifact, serialize_portable_artifact
from jax.interpreters import mlir, partial_eval


def needed_inputs(jaxpr: Any, outputs: Container[int]) -> list[bool]:
    """For each input of `jaxpr`, whether the outputs at these positions depend on it."""
    return partial_eval.dce_jaxpr(jaxpr, [i in outputs for i in range(len(jaxpr.outvars))])[1]


def without_locations() -> Any:
    """A context in which lowered programs do not name the source files that they came from."""
    return config.traceback_in_locations_limit(0)


def in_stablehlo_version(program: bytes, version: str) -> bytes:
    """An exported program, written again for a reader of that `version` of StableHLO."""
    with mlir.make_ir_context():
        return serialize_portable_artifact(deserialize_portable_artifact(program), version, True)


def check_readable(program: bytes) -> None:
    """Raises if this jax cannot read an exported program, which it would not try until later."""
    with mlir.make_ir_context():
        deserialize_portable_artifact(program)
