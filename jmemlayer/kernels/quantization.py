"""The one quantiser: symmetric int8 with a float32 scale for each row."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

LEVELS = 127
MAX_SCALE = np.nextafter(np.finfo(np.float32).max / np.float32(LEVELS), np.float32(0))


def quantize_rows(rows: Array) -> tuple[Array, Array]:
    """int8 codes and float32 scales. No element moves by more than half of its row's scale."""
    rows = rows.astype(jnp.float32)
    # XLA turns a division by a constant into a product in some programs only, and the two round
    # differently. A delta and a snapshot must agree bit for bit, so it is a product in all.
    scales = jnp.minimum(jnp.abs(rows).max(axis=-1) * np.float32(1 / LEVELS), MAX_SCALE)
    # A GPU's division can be off in its last bits, so it only finds the two nearest codes. A
    # product, which every device rounds alike, decides between them; at a tie, for the even one.
    divisors = jnp.where(scales > 0, scales, 1)[..., None]
    middles = jnp.floor(rows / divisors) + 0.5
    bounds = middles * divisors
    codes = jnp.round(middles + jnp.where(rows > bounds, 0.5, jnp.where(rows < bounds, -0.5, 0)))
    return jnp.clip(codes, -LEVELS, LEVELS).astype(jnp.int8), scales


def quantize_columns(columns: dict[str, Array]) -> dict[str, Array]:
    """`columns` with their "rows" as codes and "scales", unless they are so already."""
    if "scales" in columns:
        return columns | {"rows": columns["rows"].astype(jnp.int8)}
    codes, scales = quantize_rows(columns["rows"])
    return columns | {"rows": codes, "scales": scales}


def dequantize(codes: Any, scales: Any) -> Any:
    """float32 rows, from the arrays of JAX or of NumPy."""
    return codes.astype(np.float32) * scales[..., None]


def round_trip(rows: Array) -> Array:
    """`rows` as a quantised table returns them."""
    return dequantize(*quantize_rows(rows))
