"""The interface through which `train` and `compare` take a model."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import optax
from flax import nnx
from jax import Array
from jax.sharding import Mesh

import jmemlayer as jml
from jmemlayer.serving.encoding.features import Tokens
from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.data.schema import Schema

HALF_LIVES = (600, 7200, 86_400, 14 * 86_400, math.inf)
"""The seconds in which an `Activity`'s counts halve: ten minutes, up to two weeks, and never."""

OPTIONAL = "optional"
"""Marks a variable that older checkpoints may lack, as in `nnx.Param(value, tag=OPTIONAL)`.

A run that resumes from one of those has zeros in it.
"""

_HASHING_TRICK: dict[str, Any] = {"fallback": "home", "max_probe": 1, "eviction": None}


@dataclasses.dataclass(frozen=True, eq=False)
class Setup:
    """What a model is built from.

    Attributes:
        schema: The columns of the data, and the rates of its labels.
        settings: The run's. A tower returns rows of `settings.dim` numbers.
        mesh: The run's devices, if it has several.
        hashing_trick: Set by the ablation in which IDs that hash alike share a row.
        on_embedding: Tells the system of each table that `embedding` makes.
    """

    schema: Schema
    settings: Settings
    mesh: Mesh | None = None
    hashing_trick: bool = False
    on_embedding: Callable[[jml.HashEmbedding], None] = lambda embedding: None

    def embedding(
        self,
        dim: int,
        *,
        used_by: Literal["logits", "towers", "both"] = "both",
        optimizer: optax.GradientTransformation | None = None,
    ) -> jml.HashEmbedding:
        """A trainable table on the run's devices, which the system keeps large enough.

        Args:
            dim: The width of a row.
            used_by: The methods that look tokens up in it. A table that only the towers use is
                left out of what is published, so two tables serve more cheaply than one.
            optimizer: By default, Adagrad at `settings.embedding_learning_rate`.
        """
        logits, towers = self.schema.capacities.embeddings, self.schema.capacities.tower_embeddings
        both = self.settings.embedding_capacity or logits + towers
        capacities = {"logits": logits, "towers": towers, "both": both}
        if used_by not in capacities:
            raise ValueError(f"used_by must be one of {list(capacities)}, not {used_by!r}")
        embedding = jml.HashEmbedding(
            capacities[used_by],
            dim,
            optimizer=optimizer or optax.adagrad(self.settings.embedding_learning_rate),
            seed=self.settings.seed,
            mesh=self.mesh,
            **(_HASHING_TRICK if self.hashing_trick else {}),
        )
        self.on_embedding(embedding)
        return embedding


class Activity(NamedTuple):
    """How old `n` items or users are at the time of a request, and how busy they have been.

    Each count comes once for each of `HALF_LIVES`, after which an event counts half as much. So the
    first tells of the last few minutes, and the last is a plain total. A time is infinite if it is
    not known.
    """

    age: Array  # [n]: seconds since the item arrived, or else since its first event.
    idle: Array  # [n]: seconds since its last event, or `age` if it has had none.
    events: Array  # [n, half-lives]: the count of its events.
    positives: Array  # [n, half-lives, labels]: the count of those in which each label was true.
    log_ages: Array  # [n, half-lives]: the sum over its events of log(1 + the item's age).


class Side(NamedTuple):
    """What is known of `n` users, or of `n` items.

    Every column comes as `Tokens`: `ids` and `weights`, each `[n, width]`. A weight of 0 marks
    padding, or a value that is unknown. The tokens of different columns never clash, so columns can
    share an embedding table.
    """

    id: Tokens  # The ID, as one token.
    features: Mapping[str, Tokens]  # By name: the user's context, or the item's always-on columns.
    rows: Array  # [n, dim]: the tower's cached output, which is zeros on a miss.
    found: Array  # bool[n]: whether the cache has a row.
    # The run keeps the rest for you. `activity` is None unless requests have a time.
    activity: Activity | None = None
    cached: Mapping[str, Tokens] = {}  # An item's token of each of `schema.crossed`, `[n, 1]`.
    # A user's recent items, newest first: their IDs and each of `schema.crossed`, by column.
    history: Mapping[str, Tokens] = {}
    columns: Mapping[str, Tokens] = {}  # Only in `loss`: what the tower was given for these rows.


class Model(nnx.Module):
    """The base class of a model for `train` and `compare`.

    A subclass has `__init__(self, setup: Setup, rngs: nnx.Rngs)`, `embed_items` and `logits`. The
    other methods are optional. The system adds the caches, as the attributes `item_memory`,
    `user_memory`, `item_index`, `item_activity` and `user_activity`, and turns off dropout and
    batch statistics for whatever is cached or served.
    """

    if TYPE_CHECKING:
        item_memory: jml.MemoryLayer
        user_memory: jml.MemoryLayer
        item_index: jml.MemoryLayer

    def embed_items(self, features: Mapping[str, Tokens]) -> Array:
        """The item tower. Its output is cached, so it never runs in serving.

        Args:
            features: The columns of `--items`, by name. Without any, it holds the item's ID.

        Returns:
            `[n, settings.dim]`. A row must not depend on the other rows.
        """
        raise NotImplementedError

    def embed_users(self, features: Mapping[str, Tokens]) -> Array:
        """The user tower, over the `features` of `--users`. It is like `embed_items`."""
        raise NotImplementedError

    def logits(self, user: Side, item: Side) -> Array:
        """Scores pairs of a user and an item. This is the function that is served.

        Args:
            user: It has `n` rows in training. In serving it has one row, which all the items
                share, so combine it with the items by broadcasting.
            item: It has `n` rows.

        Returns:
            `[n, labels]`, before the sigmoid. A row must not depend on the other items.
        """
        raise NotImplementedError

    def search_vectors(self, item: Side) -> Array:
        """Returns for each `item` the vector that `recommend` searches to make its shortlist.

        Define it together with `search_queries`, so that their inner product orders a user's items
        roughly as `logits` does. Without the two, the system derives them from `logits`, and the
        shortlist follows a user's taste only as far as `item.rows` can tell it.

        Returns:
            `[n, width]`, of any width. It is cached when the item's row is.
        """
        raise NotImplementedError

    def search_queries(self, user: Side) -> Array:
        """Returns one `user`'s query, `[1, width]`, or one for each label, `[1, labels, width]`."""
        raise NotImplementedError

    def loss(self, user: Side, item: Side, labels: Array, key: Array) -> tuple[Array, Array]:
        """The loss of each event, by default its log loss. The system leaves out padding and sums.

        A log with positives only does not use it. There the system trains `logits` to rank each
        event's item above sampled ones.

        Args:
            user: The events' users, as for `logits`.
            item: The events' items.
            labels: float32 `[n, labels]`, each 0 or 1.
            key: A random key, which differs at each step.

        Returns:
            The losses, `[n]`; and the logits, `[n, labels]`, from which metrics are computed.
        """
        logits = self.logits(user, item)
        return optax.sigmoid_binary_cross_entropy(logits, labels).sum(axis=1), logits

    def optimizer(self, settings: Settings) -> optax.GradientTransformation:
        """Returns the optimizer of every `nnx.Param`: by default Adam, as `settings` say."""
        return optax.flatten(optax.adam(settings.learning_rate))
