"""What is fitted to the data before the first step, and then fixes every batch and table."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, Self

import msgspec

from jmemlayer.serving.encoding.features import Encoding, Feature
from jmemlayer.serving.encoding.spelling import check_id_bytes

USUAL_ID_BYTES = 64  # A followed run starts with this much room, for IDs that it has not yet met.


@dataclasses.dataclass(frozen=True)
class Capacities:
    """The slots that each table needs."""

    item_memory: int
    user_memory: int  # 0 where users have no features.
    embeddings: int  # For the IDs of users and items, and the context and always-on tokens.
    tower_embeddings: int  # For the tokens of the catalogues.
    users: int = 0  # For the users' activity.


@dataclasses.dataclass(frozen=True)
class Schema:
    """The columns of the data, as a model gets them.

    Attributes:
        encoding: What a request carries: the `user` and `item` columns, the `context` and
            `always_on` features, and the names of the `labels`.
        item_features: The item tower's. With none, it gets the item's ID.
        item_served: Those of them that are context or always-on as well.
        capacities: The sizes of tables that hold every ID.
        rates: Each label's rate in the first events, strictly between 0 and 1.
        user_features, user_served: The same for users. With no features there is no user tower.
        id_bytes: The room for the text of an item's ID, with which it is recommended.
        positives_only: Whether the log has no labels, so that every event is a positive.
        history: How many of the items that a user engaged with are kept for them.
        crossed: The item columns, such as the author, that a history keeps beside each item.
    """

    encoding: Encoding
    item_features: tuple[Feature, ...]
    item_served: tuple[str, ...]
    capacities: Capacities
    rates: tuple[float, ...]
    user_features: tuple[Feature, ...] = ()
    user_served: tuple[str, ...] = ()
    id_bytes: int = 0
    positives_only: bool = False
    history: int = 0
    crossed: tuple[str, ...] = ()

    @property
    def event_features(self) -> tuple[Feature, ...]:
        """The features whose values are in the events, and not in a catalogue."""
        listed = (*self.item_served, *self.user_served)
        return tuple(feature for feature in self.encoding.features if feature.name not in listed)

    def with_features(self, of_events: Sequence[Feature], of_items: Sequence[Feature]) -> Self:
        """Internal: a copy with these features in place of those of the same names."""

        def swapped(old: Sequence[Feature], new: Sequence[Feature]) -> tuple[Feature, ...]:
            by_name = {feature.name: feature for feature in new}
            return tuple(by_name.get(feature.name, feature) for feature in old)

        served, encoding = (
            [*of_events, *(f for f in of_items if f.name in self.item_served)],
            self.encoding,
        )
        context, always_on = swapped(encoding.context, served), swapped(encoding.always_on, served)
        encoding = dataclasses.replace(encoding, context=context, always_on=always_on)
        return dataclasses.replace(
            self, encoding=encoding, item_features=swapped(self.item_features, of_items)
        )

    def with_capacities(self, capacity: int | None, embedding_capacity: int | None) -> Self:
        """Internal: a copy with the capacities that the user has set, in place of fitted ones."""
        given = {"item_memory": capacity}
        given |= dict.fromkeys(("embeddings", "tower_embeddings"), embedding_capacity)
        sizes = dataclasses.replace(self.capacities, **{k: v for k, v in given.items() if v})
        return dataclasses.replace(self, capacities=sizes)

    def to_json(self) -> dict[str, Any]:
        """Internal: what a checkpoint stores."""
        return dataclasses.asdict(self) | {"encoding": self.encoding.to_json()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Internal: reads what `to_json` gave, in this release or an earlier one."""
        schema = cls(
            Encoding.from_json(stored["encoding"]),
            tuple(map(Feature.from_json, stored["item_features"])),
            msgspec.convert(stored["item_served"], tuple[str, ...]),
            msgspec.convert(stored["capacities"], Capacities),
            msgspec.convert(stored["rates"], tuple[float, ...]),
            # Version 1 of the checkpoint lacks these two, and its users' file is fitted again.
            tuple(map(Feature.from_json, stored.get("user_features", ()))),
            msgspec.convert(stored.get("user_served", ()), tuple[str, ...]),
            stored.get("id_bytes", USUAL_ID_BYTES),  # Versions 1 and 2 lack it.
            msgspec.convert(stored.get("positives_only", False), bool),
            msgspec.convert(stored.get("history", 0), Annotated[int, msgspec.Meta(ge=0, le=256)]),
            msgspec.convert(stored.get("crossed", ()), tuple[str, ...]),
        )
        check_id_bytes(schema.id_bytes)
        if sum(0 < rate < 1 for rate in schema.rates) != len(schema.encoding.labels):
            raise ValueError("each label needs a rate")
        return schema
