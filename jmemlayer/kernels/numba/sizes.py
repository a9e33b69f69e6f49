"""The sizes that the native code and its callers must agree on. It does not import Numba."""

CACHE_LINE = 64
TAG_LANES = 32  # The tags that a probe compares at once.
LANES = 8  # The float32 values in a vector.

# The rest are the search's.
PACKED_LANES = 2 * LANES  # The int16 values in a vector.
TILE_ROWS, TILE_QUERIES = 4, 2 * LANES  # The sums of a tile stay in registers.
PACKED_NORM = 32_000  # Each element fits int16, and each inner product int32.
SMALLEST_NORM = 1e-15  # Below it, squares underflow.
CHUNK = 4096  # The slots that a thread takes at a time.
COPIED_ROWS = 2 * LANES  # At the column's end, where a vector could run past the buffer.
