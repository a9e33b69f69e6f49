"""The part of the reference ranker that uses age, recent engagement and the user's history."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

import jmemlayer as jml
from jmemlayer.trainers import HALF_LIVES, Activity, Feature, Schema, Side, id_salt

_HIDDEN = 64
# A time enters as a row of ramps over its logarithm, from seconds to years. A weighted sum of
# them can take any shape, so that the model need not know how fast a log's items go stale.
_RAMPS = np.linspace(2, 18, 13, dtype=np.float32)
_TYPICAL_LOG_AGE = 9.0  # A few hours.
_RECENCY = 0.8  # In a history, each entry counts this much of the one that came after it.
# Age can move a logit by ten or more, which Adam's small steps would take too long to reach.
_GAIN = 4.0


class Signals(nnx.Module):
    """Adds to the logits what the activity of a user and an item says of the pair.

    Its outputs start at zero, so it has no effect until the data shows one.
    """

    def __init__(self, dim: int, schema: Schema, rngs: nnx.Rngs) -> None:
        encoding, zeros = schema.encoding, nnx.initializers.zeros
        labels, self._rates = len(encoding.labels), () if schema.positives_only else schema.rates
        self._salts = tuple((f.name, int(f.salt)) for f in encoding.context if f.kind == "list")
        self._item_salts = tuple((name, int(Feature(name).salt)) for name in schema.crossed)
        self._item, self.is_timed = encoding.item, encoding.time is not None
        self._history = (encoding.item, *schema.crossed) if schema.history else ()
        columns = 1 + len(self._item_salts)
        pair = (2 * bool(schema.history) + len(self._salts) + 1) * columns + self.is_timed
        self.pair = nnx.Linear(pair, labels, use_bias=False, kernel_init=zeros, rngs=rngs)
        if self.is_timed:
            side = 2 * (len(_RAMPS) - 1) + len(HALF_LIVES) * (1 + len(self._rates)) + 1
            self.item_linear = nnx.Linear(side, labels + dim, kernel_init=zeros, rngs=rngs)
            self.item_hidden = nnx.Linear(side + pair, _HIDDEN, rngs=rngs)
            self.user_hidden = nnx.Linear(side + len(HALF_LIVES), _HIDDEN, rngs=rngs)
            self.output = nnx.Linear(_HIDDEN, labels, kernel_init=zeros, rngs=rngs)

    def __call__(self, user: Side | None, item: Side) -> tuple[Array, Side]:
        """Returns logits to add, and the item with its activity mixed into its `rows`.

        Through the rows, each user's embedding learns whether they like new or busy items. With no
        `user`, the logits are those for a user of whom nothing is known.
        """
        rows = item.rows.shape[0]
        pair = jnp.zeros((rows, self.pair.in_features), jnp.float32)
        if user is not None:
            crosses = [jnp.broadcast_to(each, (rows,)) for each in self._crosses(user, item)]
            pair = jnp.log1p(jnp.stack(crosses, axis=1).astype(jnp.float32))
        logits = _GAIN * self.pair(pair)
        if item.activity is None:
            return logits, item
        features = self._features(item.activity)
        own, shift = jnp.split(self.item_linear(features), [logits.shape[1]], axis=1)
        hidden = self.item_hidden(jnp.hstack([features, pair]))
        if user is not None and (activity := user.activity) is not None:
            habit = (activity.log_ages - _TYPICAL_LOG_AGE * activity.events) / (activity.events + 1)
            hidden += self.user_hidden(jnp.hstack([self._features(activity), habit / 2]))
        logits += _GAIN * own + self.output(nnx.relu(hidden))
        return logits, item._replace(rows=item.rows + shift)

    def _features(self, activity: Activity) -> Array:
        times = jnp.log1p(jnp.stack([activity.age, activity.idle], axis=1))[..., None]
        ramps = jnp.clip((times - _RAMPS[:-1]) / np.diff(_RAMPS), 0, 1) - 0.5
        events, rows = activity.events, ramps.shape[0]
        parts = [ramps.reshape(rows, 2 * ramps.shape[2]), jnp.log1p(events), events[:, -1:] == 0]
        for label, rate in enumerate(self._rates):
            # The rate among recent events, against the usual one, which stands in where few came.
            hits = activity.positives[..., label]
            parts.append(jnp.log((hits + 2) / (rate * events + 2)))
        return jnp.hstack(parts).astype(jnp.float32)

    def _crosses(self, user: Side, item: Side) -> Iterator[Array]:
        """How often the item's ID and cached tokens occur among what is known of the user."""
        columns = {self._item: item.id, **item.cached}
        for name in self._history:
            # Padding is 0, which no token with a weight equals.
            same = (user.history[name]["ids"] == columns[name]["ids"]).astype(jnp.float32)
            places = np.arange(same.shape[1], dtype=np.float32)[:, None]
            plain_and_faded = np.array([1, _RECENCY], np.float32) ** places
            yield from (same @ plain_and_faded * columns[name]["weights"]).T
        # A request may bring a history of its own, and a user may be an item's author.
        lists = [(user.features[name], salt) for name, salt in self._salts]
        for tokens, salt in [*lists, (user.id, int(id_salt("user")))]:
            for name, own_salt in [(self._item, int(id_salt("item"))), *self._item_salts]:
                wanted = columns[name]["ids"].words ^ jml.int64(salt ^ own_salt).words
                count = jml.count_overlap(tokens["ids"], jml.Int64(wanted), tokens["weights"] > 0)
                yield count[:, 0] * columns[name]["weights"][:, 0]
        if user.activity is not None and item.activity is not None:
            yield (
                item.activity.idle < user.activity.idle
            )  # It has news since the user's last visit.
