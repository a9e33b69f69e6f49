"""Finds out which of many columns have anything to do with the labels.

Every column that a model learns from adds noise to its scores, and hides the useful columns a
little more. So where there are many, each starts turned down, and is let in once the data speaks
for it.

The evidence is the model's own errors. They are summed for each of a column's values, and for
each pair of a value and the ID on the other side, such as a topic and a user. If the column is
noise, the errors in a sum cancel out as far as chance allows. If it is not, the sums grow faster.
"""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jmemlayer.trainers import OPTIONAL, Feature, Tokens
from jmemlayer.trainers.ranker.damping import damped

_FEW = 4  # This many columns do too little harm to be worth screening.
_CELLS = 2048  # Errors are summed for each value of a column, hashed into this many cells.
# A column's weight rises from 0 to 1 between these, in standard deviations of its evidence.
_SUSPECTED, _PROVEN = 3.5, 5.5
_MEMORY = 2**20  # Evidence fades over about this many events.


class Screen(nnx.Module):
    """Holds a weight from 0 to 1 for each column of a group, such as the item tower's.

    Lists, texts and vectors always have the weight 1. A weight never falls, since the model's
    errors stop pointing to a column as soon as the model has learned from it.

    Args:
        features: The group's columns.
        active: False if `observe` will never be called, so that every weight must be 1.
    """

    def __init__(self, features: Sequence[Feature], active: bool) -> None:
        simple = np.array([not (f.is_list or f.kind == "vector") for f in features], bool)
        count = int(simple.sum())
        self._screened = tuple(np.flatnonzero(simple).tolist()) if active and count > _FEW else ()
        if self._screened:
            # A column starts with a small weight, which is smaller the more columns there are.
            doubt = (1 - (_FEW / count) ** 2) * simple
            self.doubt = nnx.BatchStat(jnp.asarray(doubt, jnp.float32), tag=OPTIONAL)
            # The axes are: alone or paired with the other ID; column; cell; errors or squares.
            cells = jnp.zeros((2, 2 + count, _CELLS, 2), jnp.float32)
            self.sums = nnx.BatchStat(cells, tag=OPTIONAL)

    @property
    def is_active(self) -> bool:
        return bool(self._screened)

    @property
    def weights(self) -> Array:
        """Each column's weight, `[columns]`; or one that stands for all."""
        return 1 - self.doubt[...] if self._screened else jnp.ones(1, jnp.float32)

    def __call__(self, rows: Array) -> Array:
        """Weighs the columns' rows, `[n, columns, width]`."""
        return damped(rows, self.weights[:, None]) if self._screened else rows

    def observe(
        self, columns: Mapping[str, Tokens], own: Tokens, other: Tokens, errors: Array
    ) -> None:
        """Adds a batch to the evidence.

        Args:
            columns: The group's columns.
            own: The ID of the user or item that the columns describe.
            other: The ID on the other side of each event.
            errors: Labels less predicted chances, `[n, labels]`. They are 0 for padding.
        """
        if not self._screened:
            return
        listed = list(columns.values())
        screened = [listed[place] for place in self._screened]
        # Two more columns come first, to show what chance allows: a constant, and the own ID.
        words = [jnp.zeros_like(own["ids"].words), own["ids"].words]
        keys = _hashed(jnp.concatenate(words + [c["ids"].words for c in screened], axis=1))
        present = (
            jnp.hstack([jnp.ones((len(keys), 2), "f4"), *(c["weights"] for c in screened)]) > 0
        )
        owners = np.repeat(np.arange(2 + len(screened)), [1, 1, *map(_width, screened)])
        keys = jnp.stack([keys, _mixed(keys + _mixed(_hashed(other["ids"].words)))], axis=1)

        # With a random sign for each sum and label, those that share a cell do not add up.
        bits = 31 - np.arange(errors.shape[1], dtype=np.uint32) % 16
        errors = lax.stop_gradient(errors)[:, None, None] * present[:, None, :, None]
        signed = jnp.where(keys[..., None] >> bits & 1, errors, -errors)
        added = jnp.stack([signed.sum(axis=-1), jnp.square(signed).sum(axis=-1)], axis=-1)
        kept = jnp.exp(-own["weights"].sum() / _MEMORY * np.array([1, 2], np.float32))
        places = np.arange(2)[:, None], owners, keys % _CELLS
        self.sums[...] = sums = (self.sums[...] * kept).at[places].add(added)

        doubt = (_PROVEN - _evidence(sums)) / (_PROVEN - _SUSPECTED)
        self.doubt[...] = self.doubt[...].at[np.array(self._screened)].min(jnp.maximum(doubt, 0))


def _evidence(sums: Array) -> Array:
    """By how many standard deviations each column's squared sums exceed those of noise."""
    squared, variances = jnp.square(sums[..., 0]).sum(axis=-1), sums[..., 1]
    total = variances[0, 0].sum() + 1e-6
    shares = variances[:, 2:] / total
    tokens_per_event, collision_rate = shares.sum(axis=-1), jnp.square(shares).sum(axis=-1)
    # One ID's events err alike and share their values, so noise has large sums too.
    together, by_id = squared[:, :1], jnp.maximum(squared[:, 1:2], total)
    expected = tokens_per_event * by_id + collision_rate[0] * (together - by_id)
    excess, spread = (squared[:, 2:] - expected) / by_id, jnp.sqrt(2 * collision_rate + 1e-9)
    # With few values, noise has a long tail. Wilson and Hilferty's cube root makes it normal.
    mean = tokens_per_event + 1e-6
    third = spread / mean / 3
    scores = (jnp.cbrt(1 + excess / mean) - 1) / third + third
    return jnp.where(tokens_per_event > 0, scores, 0).max(axis=0)


def _hashed(words: Array) -> Array:
    return _mixed(words[..., 0] + _mixed(words[..., 1] + np.uint32(1)))


def _mixed(word: Array) -> Array:
    for odd in np.array([0x7FEB352D, 0x846CA68B], np.uint32):
        word = (word ^ word >> 16) * odd
    return word ^ word >> 16


def _width(column: Tokens) -> int:
    return column["weights"].shape[1]
