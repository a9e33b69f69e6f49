"""The programs that make a shortlist, and the choice of the best from its scores."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export

from jmemlayer.jax_internals import trace_cache
from jmemlayer.serving.artifacts.manifest import Index, Manifest
from jmemlayer.serving.artifacts.scoring import Programs, everywhere, identity_of
from jmemlayer.table.ids import Int64
from jmemlayer.table.table import Table

# Each size is compiled separately. A shortlist is the smallest that is four times `k`.
SHORTLISTS = (1024, 4096)
MAX_K = SHORTLISTS[-1] // 4
EXCLUDED_SIZES = (1024, 16384)
MAX_EXCLUDED = EXCLUDED_SIZES[-1]


class Recommendations(NamedTuple):
    """The best items, best first. There are fewer than `k` if the table has no more."""

    items: np.ndarray  # Each ID as a `str`: as it was written, if the table keeps its text.
    ids: np.ndarray  # Their int64 keys.
    outputs: Any  # What `predict` returns for them.


class Shortlist(NamedTuple):
    ids: Any  # uint32[size, 2]
    found: Any  # bool[size]
    spellings: Any  # uint32[size, words, 2]
    inputs: Sequence[Any]  # Those of the candidates, each `[1, size, ...]`.


class Shortlister:
    """What is compiled for one model's shortlists: ahead of time, so that no lock is held.

    Args:
        manifest: Of a model that has an index.
        query: The programs of `manifest.query`.
        candidates: The exported function from IDs and their features to their inputs.
        table: The one that is searched.
    """

    def __init__(
        self, manifest: Manifest, query: Programs, candidates: export.Exported, table: Table
    ) -> None:
        assert manifest.index
        self.query, self._candidates = query, candidates.call
        self._id_words = manifest.index.id_words
        self._identity = identity_of(manifest, [candidates]), self._id_words
        self._table = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), table
        )
        self._compiled: dict[Any, Any] = {}

    def search(self, size: int, excluded: int) -> Any:
        """A function of the table, a query and `padded_exclusions`: IDs, and which were found."""

        def search(table: Table, query: Array, exclude: Array, mask: Array) -> tuple[Array, Array]:
            best = table.search(query[0, 0], size, exclude=Int64(exclude), exclude_mask=mask)
            return best.ids.words, best.found

        query = ((1, 1, self._table.dim), "float32")
        exclusions = ((excluded, 2), "uint32"), ((excluded,), "bool")
        return self._compile((size, excluded), search, query, *exclusions)

    def shortlist(self, size: int) -> Any:
        """A function of the table and what a search found: a `Shortlist`."""

        def shortlist(table: Table, ids: Array, found: Array) -> Shortlist:
            # Not `read`, since the rows may be on shards, which may still have a deleted item.
            slots, features = table.locate(Int64(ids)), jnp.zeros((size, 0, 2), jnp.uint32)
            if table.num_features:
                features = table.take(slots)["features"]
            inputs = [x[None] for x in self._candidates(ids, features)]
            spellings = features[:, table.num_features - self._id_words :]
            return Shortlist(ids, found & (slots >= 0), spellings, inputs)

        return self._compile(size, shortlist, ((size, 2), "uint32"), ((size,), "bool"))

    def _compile(self, key: Any, function: Any, *arguments: tuple[tuple[int, ...], str]) -> Any:
        if key not in self._compiled:
            whole = everywhere([self._table])
            shapes = [jax.ShapeDtypeStruct(*argument, sharding=whole) for argument in arguments]
            identity, jitted = (self._identity, key), jax.jit(function, out_shardings=whole)
            self._compiled[key] = trace_cache.compiled(identity, jitted, self._table, *shapes)
        return self._compiled[key]


def shortlist_size(k: Any) -> int:
    if not isinstance(k, numbers.Integral) or isinstance(k, bool) or not 1 <= int(k) <= MAX_K:
        raise ValueError(f"k must be an integer from 1 to {MAX_K:,}, not {k!r}")
    return next(size for size in SHORTLISTS if size >= 4 * int(k))


def label_number(index: Index, by: str | None) -> int:
    if by is not None and by not in index.labels:
        raise ValueError(f"the model ranks by one of {list(index.labels)}, not by {by!r}")
    return 0 if by is None else index.labels.index(by)


def excluded_keys(exclude: Any) -> np.ndarray:
    """The keys of IDs that are written in any way."""
    from jmemlayer.serving.id_rules import encode_ids

    if isinstance(exclude, set | frozenset):
        exclude = list(exclude)
    if getattr(exclude, "dtype", None) != np.int64 and not isinstance(exclude, Int64):
        try:
            exclude = encode_ids(exclude) if np.size(exclude) else Int64(np.zeros((0, 2), "u4"))
        except ValueError as error:
            raise ValueError(f"exclude: {error}") from None
    if len(keys := np.asarray(exclude).ravel()) > MAX_EXCLUDED:
        raise ValueError(f"at most {MAX_EXCLUDED:,} IDs can be excluded, not {len(keys):,}")
    return keys


def excluded_size(keys: np.ndarray) -> int:
    return next(size for size in EXCLUDED_SIZES if size >= len(keys))


def padded_exclusions(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Words, and a mask."""
    padded = np.zeros((excluded_size(keys), 1), np.int64)
    padded[: len(keys), 0] = keys
    return padded.view(np.uint32), np.arange(len(padded)) < len(keys)


def label_scores(manifest: Manifest, outputs: Mapping[str, np.ndarray]) -> np.ndarray:
    """`[candidates, labels]`, from outputs by name."""
    assert manifest.index
    places = map(manifest.ranking, range(len(manifest.index.labels)))
    return np.stack([_column(outputs[name], column) for name, column in places], axis=1)


def _column(output: np.ndarray, column: int) -> np.ndarray:
    return output if output.ndim == 1 else output[:, column]


def best(
    manifest: Manifest, shortlist: Shortlist, results: Sequence[Array], label: int, k: int
) -> Recommendations:
    """Equal scores keep the order of the search."""
    from jmemlayer.serving.encoding.spelling import as_written

    outputs = {t.name: np.asarray(x)[0] for t, x in zip(manifest.outputs, results, strict=True)}
    name, column = manifest.ranking(label)
    scores = _column(outputs[name], column).astype(np.float64)
    found = np.flatnonzero(np.asarray(shortlist.found) & ~np.isnan(scores))
    if len(found) > k:  # Sorting them all would take longer.
        found = found[scores[found] >= np.partition(scores[found], -k)[-k]]
    top = found[np.argsort(-scores[found], kind="stable")[:k]]
    ids, spellings = (
        np.asarray(Int64(np.asarray(words)[top])) for words in (shortlist.ids, shortlist.spellings)
    )
    outputs = {name: output[top] for name, output in outputs.items()}
    returned = outputs if manifest.returns_dict else outputs["scores"]
    return Recommendations(as_written(ids, spellings), ids, returned)
