"""The highest inner products in a column, exactly, in one pass over its rows.

The pass keeps only the best score of each *tile* of 32 rows. The best `k` rows lie in the `k`
tiles with the best scores, so only those are scored again, row by row. In the same way, those tiles
lie in the best `k` blocks of 32 tiles.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from .floats import Floats, load_float
from .lanes import WARP, WIDEST_CHUNK, Chunks, Lanes, Ref
from .launch import expect, launch

_MOST_COUNTED = 8192  # Up to here, comparing all pairs is quicker than a sort's many launches.
_QUERIES_PER_WARP = 4
_LANES_PER_ROW = 4  # And so the rows for each lane, whose loads are in flight together.


@partial(jax.jit, static_argnames=("k", "interpret"))
def search(
    rows: Array,
    scales: Array,
    allowed: Array,
    start: Array,
    queries: Array,
    *,
    k: int,
    interpret: bool = False,
) -> tuple[Array, Array]:
    """What `jmemlayer.kernels.xla_search.search` defines."""
    count, span = len(queries), allowed.shape[-1]
    expect("queries", queries, jnp.float32, (count, rows.shape[-1]))
    expect("scales", scales, jnp.float32, (len(rows) if rows.dtype == jnp.int8 else 0,))
    expect("allowed", allowed, bool, (1 if len(allowed) == 1 else count, span))
    expect("start", start, jnp.int32, ())
    score = partial(_score, rows, scales, allowed, start, queries, interpret=interpret)

    def parts(wholes: Array) -> Array:
        return (wholes[..., None] * WARP + jnp.arange(WARP, dtype=jnp.int32)).reshape(count, -1)

    num_blocks = -(-span // WARP**2)
    maxima = score(None, num_blocks * WARP)
    blocks = lax.broadcasted_iota(jnp.int32, (count, num_blocks), 1)
    _, blocks = _best(maxima.reshape(count, num_blocks, WARP).max(axis=-1), blocks, k)
    _, tiles = _best(_take(maxima, parts(blocks)), parts(blocks), k)
    scores, slots = _best(score(tiles, tiles.shape[1]), start + parts(tiles), k)
    padding = (0, 0), (0, k - scores.shape[1])
    scores = jnp.pad(scores, padding, constant_values=-jnp.inf)
    return scores, jnp.where(scores > -jnp.inf, jnp.pad(slots, padding), -1)


def _best(scores: Array, numbers: Array, k: int) -> tuple[Array, Array]:
    """The `k` highest of each row's scores, and their numbers. The lower number wins a tie."""
    size = scores.shape[1]
    if size > _MOST_COUNTED:
        negated, numbers = lax.sort((-scores, numbers), num_keys=2)
        return -negated[:, :k], numbers[:, :k]
    mine, theirs = scores[:, :, None], scores[:, None, :]
    ahead = (theirs > mine) | ((theirs == mine) & (numbers[:, None, :] < numbers[:, :, None]))
    ranks = ahead.sum(axis=-1, dtype=jnp.int32)
    has_rank = ranks[:, None, :] == jnp.arange(min(k, size), dtype=jnp.int32)[None, :, None]
    places = jnp.where(has_rank, lax.broadcasted_iota(jnp.int32, has_rank.shape, 2), 0).max(axis=-1)
    return _take(scores, places), _take(numbers, places)


def _take(array: Array, places: Array) -> Array:
    return jnp.take_along_axis(array, places, axis=1, mode="promise_in_bounds")


def _score(
    rows: Array,
    scales: Array,
    allowed: Array,
    start: Array,
    queries: Array,
    chosen: Array | None,
    tiles: int,
    interpret: bool,
) -> Array:
    """The best score in each of the first `tiles`; or all scores of each query's `chosen` ones.

    A warp scores one tile for a few queries.
    """
    floats, span = Floats.of(rows, WIDEST_CHUNK // rows.dtype.itemsize), allowed.shape[1]
    pieces = Floats.of(queries, min(floats.length, WIDEST_CHUNK // 4))
    pieces_per_chunk = floats.length // pieces.length
    sharing = min(_LANES_PER_ROW, 1 << floats.per_row.bit_length() - 1)  # The lanes of one row.
    together = min(len(queries), _QUERIES_PER_WARP) if chosen is None else 1
    groups = -(-len(queries) // together)
    given = {"rows": rows, "allowed": allowed, "start": start[None], "queries": queries}
    given |= {"scales": scales} if len(scales) else {}
    given |= {} if chosen is None else {"chosen": chosen}

    def search_kernel(lanes: Lanes, *refs: Ref) -> None:
        ref, zero = dict(zip([*given, "out"], refs, strict=True)), lanes.lane & 0
        warp = lanes.block * (lanes.block_size // WARP) + (lanes.lane >> 5)
        tile, in_grid = lax.div(warp, np.uint32(groups)), warp < tiles * groups
        asked = [lax.rem(warp, np.uint32(groups)) * together + i for i in range(together)]
        live = [in_grid & (query < len(queries)) for query in asked]
        first = tile * WARP
        if chosen is not None:
            first = WARP * lanes.load(Chunks(ref["chosen"], 4, tiles), in_grid, asked[0], tile)[0]
        (start,) = lanes.load(Chunks(ref["start"], 4), in_grid, zero)
        place, share = lanes.lane & WARP - 1, lanes.lane & sharing - 1
        offsets = [first + place - share + i for i in range(sharing)]

        def is_inside(offset: Array) -> Array:
            return in_grid & (offset < span) & (start + offset < len(rows))

        def add_chunks(turn: Array, sums: list[list[Array]]) -> list[list[Array]]:
            part = share + turn.astype(jnp.uint32) * sharing
            wanted = part < floats.per_row
            values = [
                floats.load(lanes, ref["rows"], wanted & is_inside(offset), start + offset, part)
                for offset in offsets
            ]
            sums = [list(each) for each in sums]
            for query, is_live, each in zip(asked, live, sums, strict=True):
                for piece in range(pieces_per_chunk):
                    at = part * pieces_per_chunk + piece
                    factors = pieces.load(lanes, ref["queries"], wanted & is_live, query, at)
                    for i, factor in enumerate(factors, piece * pieces.length):
                        each[:] = (s + row[i] * factor for s, row in zip(each, values, strict=True))
            return sums

        nothing = [[lax.bitcast_convert_type(zero, jnp.float32)] * sharing] * together
        sums = lax.fori_loop(0, -(-floats.per_row // sharing), add_chunks, nothing)

        offset = first + place
        inside = is_inside(offset)
        scale = load_float(lanes, ref["scales"], inside, start + offset) if len(scales) else 1.0
        for query, is_live, each in zip(asked, live, sums, strict=True):
            score = _sum_of_own_row(lanes, each) * scale + 0.0  # The sum turns -0.0 into 0.0.
            mask = query if len(allowed) > 1 else zero
            (wanted,) = lanes.load(Chunks(ref["allowed"], 1, span), inside & is_live, mask, offset)
            score = jnp.where((wanted != 0) & (score > -jnp.inf), score, -jnp.inf)
            if chosen is None:
                for distance in 1, 2, 4, 8, 16:
                    score = jnp.maximum(score, lanes.exchange(score, distance))
                lanes.store(
                    Chunks(ref["out"], 4, tiles), [score], is_live & (place == 0), query, tile
                )
            else:
                out = Chunks(ref["out"], 4, tiles * WARP)
                lanes.store(out, [score], is_live, query, tile * WARP + place)

    out = ShapeDtypeStruct((len(queries), tiles if chosen is None else tiles * WARP), jnp.float32)
    lanes = tiles * groups * WARP
    return launch(search_kernel, list(given.values()), [out], lanes=lanes, interpret=interpret)[0]


def _sum_of_own_row(lanes: Lanes, parts: list[Array]) -> Array:
    """Neighbouring lanes each hold a part of the sum of each of their rows. The i-th gets row i's.

    Every row's parts are paired alike, so equal rows get equal scores.
    """
    distance = 1
    while len(parts) > 1:
        odd = (lanes.lane & distance) != 0
        parts = [
            jnp.where(odd, high, low) + lanes.exchange(jnp.where(odd, low, high), distance)
            for low, high in zip(parts[::2], parts[1::2], strict=True)
        ]
        distance *= 2
    return parts[0]
