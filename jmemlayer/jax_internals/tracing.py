"""Questions about the transformation that JAX is running."""

import jax
import jax.numpy as jnp
from jax.extend.core import find_top_trace


def is_tracing() -> bool:
    return isinstance(jnp.zeros(()), jax.core.Tracer)


def under_autodiff() -> bool:
    trace = find_top_trace(())
    while trace is not None and type(trace).__name__ not in ("JVPTrace", "LinearizeTrace"):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None
