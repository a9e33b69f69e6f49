"""The arrays that a training step takes."""

from typing import Any, NamedTuple

import jmemlayer as jml
from jmemlayer.serving.encoding.features import Tokens
from jmemlayer.trainers.online.activity import Seen


class TowerBatch(NamedTuple):
    """Items or users for a tower to compute and cache."""

    ids: jml.Int64  # [n]
    tokens: Tokens  # [n, width]
    mask: Any  # bool[n]
    pool: Any  # bool[n]. A row of the pool's cycle never evicts one that events use.


class Candidates(NamedTuple):
    """For a log with positives only: each event's item and then its sampled ones, in one list."""

    items: TowerBatch  # The mask is false for one that did not exist at the event's time.
    always_on: dict[str, Tokens]  # Those columns that the catalogue has.
    log_chances: Any  # float32, of one draw giving that item
    records: Any = None  # Each item's activity, as the event saw it.


class StepBatch(NamedTuple):
    """One training step. In `items` and `users`, the events' rows come first, then the pool's.

    A log with positives only has nothing to measure a model on. So there, `inputs` holds for each
    event either its own item, with a true label, or its first sampled one, with a false label.
    """

    inputs: dict[str, Any]  # As `Encoding.encode` returns them.
    labels: Any  # bool[batch, labels]
    mask: Any  # bool[batch], false for padding
    items: TowerBatch
    users: TowerBatch | None  # None where users have no features.
    seen: Seen | None = None  # For `inputs`. Without it, the records are read from their tables.
    candidates: Candidates | None = None
