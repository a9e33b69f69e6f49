"""What publishing needs of JAX beyond `jax.export`."""

from collections.abc import Container
from typing import Any

from jax._src import config
from jax.interpreters import partial_eval


def needed_inputs(jaxpr: Any, outputs: Container[int]) -> list[bool]:
    """For each input of `jaxpr`, whether the outputs at these positions depend on it."""
    return partial_eval.dce_jaxpr(jaxpr, [i in outputs for i in range(len(jaxpr.outvars))])[1]


def without_locations() -> Any:
    """A context in which lowered programs do not name the source files that they came from."""
    return config.traceback_in_locations_limit(0)
