"""How long each system takes to get a change to its predictor."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from jmemlayer.trainers.errors import InputError

SECOND = 1_000_000  # Event times are in microseconds.
_SHORTEST, _LONGEST = 0.001, 366 * 86_400
_MAY_BE_ZERO = ("checkpoint_age", "feature_delay")


@dataclasses.dataclass(frozen=True)
class Delays:
    """In seconds of event time."""

    serving_delay: float = 1  # From a step until what it wrote is served, in every system.
    pool_interval: float = 300  # The longest that the trainer waits for a full batch of events.
    rebuild_interval: float = 3600  # Between conventional rebuilds; or snapshots, if unstreamed.
    checkpoint_age: float = 3600  # Of the checkpoint from which a rebuild is computed.
    feature_delay: float = 7200  # A rebuild lacks the items that are younger than this.
    new_item_interval: float = 300  # Between runs of the conventional job that adds new items.

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            least = 0 if name in _MAY_BE_ZERO else _SHORTEST
            if not least <= value <= _LONGEST:
                flag = "--" + name.replace("_", "-")
                raise InputError(
                    f"{flag} must be from {least} to {_LONGEST:,} seconds, not {value}"
                )

    @property
    def oldest_checkpoint(self) -> float:
        """No row of the conventional cache comes from a checkpoint that is older than this."""
        return self.feature_delay + 2 * self.rebuild_interval + self.checkpoint_age

    @classmethod
    def given(cls, flags: Mapping[str, Any]) -> Self:
        """From a command's flags, with the default for each that is None."""
        names = (field.name for field in dataclasses.fields(cls))
        return cls(**{name: flags[name] for name in names if flags[name] is not None})


def microseconds(seconds: float) -> int:
    return round(seconds * SECOND)


def next_multiple(time: int, interval: int) -> int:
    return time - time % interval + interval
