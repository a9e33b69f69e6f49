"""What to train on, and with which settings."""

import dataclasses
import math
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self, get_args

from jmemlayer.serving.encoding.features import Kind, canonical_name
from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.labels import Label

COLUMN_KINDS = (*get_args(Kind), "id", "ids", "ignore")
_PACING = ("timeout", "checkpoint_interval")
_PUBLISHING = ("gate", "keep")
_CAPACITIES = ("capacity", "embedding_capacity")
_ADDED_LATER = ("history", "negatives")  # Runs of earlier releases were saved without these.
_INTEGER_RANGES = {
    "capacity": (1, 2**30),
    "embedding_capacity": (1, 2**30),
    "dim": (1, 4096),
    "batch_size": (1, 2**20),
    "seed": (0, 2**30),
    "keep": (1, 2**20),
    "history": (0, 256),
    "negatives": (1, 255),
}


@dataclasses.dataclass(frozen=True)
class Data:
    """The data to train on, and the role of each column. The fields are the flags of `train`.

    `events`, `items` and `users` are each the path of a file, a folder or a glob. Each may also be
    a grain dataset or another iterable, whose elements are records (dicts of values), dicts of
    columns or Arrow tables.

    Example:
        >>> from jmemlayer.trainers.labels import parse_labels
        >>> data = Data("log.csv", "user_id", "video_id", "time", parse_labels(["click"]))
        >>> data.outputs
        ('click',)
    """

    events: Path | Iterable[Any]  # The log, with a row for each event.
    user: str  # The column of users' IDs.
    item: str  # The column of items' IDs.
    time: str  # The column that says when each event happened.
    labels: tuple[Label, ...] = ()  # The outcomes to predict. With none, every event is a positive.
    context: tuple[str, ...] = ()  # The features that come with each request.
    always_on: tuple[str, ...] = ()  # The item features that come with each candidate.
    items: Path | Iterable[Any] | None = None  # A row of features for each item.
    users: Path | Iterable[Any] | None = None  # A row of features for each user.
    item_time: str | None = None  # The column of `items` that says when each one arrives.
    retire_time: str | None = None  # The column of `items` that says when each one leaves.
    follow: bool = False  # Whether events and items are read as they arrive, and need never end.
    time_format: str | None = None  # As in `strptime`, for times that cannot be told otherwise.
    header: tuple[str, ...] = ()  # The names of the events' columns, if their CSV has no header.
    items_header: tuple[str, ...] = ()  # The names of the columns of `items`, if it has none.
    users_header: tuple[str, ...] = ()  # The names of the columns of `users`, if it has none.

    def __post_init__(self) -> None:
        for role in ("events", "items", "users"):
            if isinstance(source := getattr(self, role), str):
                object.__setattr__(self, role, Path(source))
        if (self.item_time or self.retire_time) and self.items is None:
            raise InputError("--item-time and --retire-time name columns of --items: give that too")
        for role in ("items", "users"):
            if getattr(self, f"{role}_header") and getattr(self, role) is None:
                raise InputError(f"--{role}-header names the columns of --{role}: give that too")
        inputs = [self.user, self.item, *self.served]
        names = [canonical_name(name) for name in inputs]
        outcomes = {canonical_name(label.column) for label in self.labels}
        for given, name in zip(inputs, names, strict=True):
            if names.count(name) > 1:
                raise InputError(
                    f"column {given!r} is named twice among --user, --item, --context, --always-on"
                )
            if name in outcomes:
                raise InputError(f"column {given!r} is a label, so it cannot be an input too")

    @property
    def required(self) -> tuple[str, ...]:
        """The columns that every event needs."""
        return (self.user, self.item, self.time, *(label.column for label in self.labels))

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of the model's scores: one for each label, or `score` if there are none."""
        return tuple(label.name for label in self.labels) or ("score",)

    @property
    def served(self) -> tuple[str, ...]:
        """The features that a request carries."""
        return (*self.context, *self.always_on)


@dataclasses.dataclass(frozen=True)
class Settings:
    """How a model is trained. Each field is also a key of a `--config` file.

    Example:
        >>> Settings(dim=64, columns={"postcode": "category"}).batch_size
        256
    """

    capacity: int | None = None  # Rows of the item cache. With None it fits the data, and grows.
    dim: int = 32  # The width of a cached row.
    batch_size: int = 256  # The events in a training step.
    learning_rate: float = 0.003  # Adam, for the dense layers.
    embedding_learning_rate: float = 0.1  # Adagrad, for the embedding tables.
    seed: int = 0
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Kinds, by column name.
    embedding_capacity: int | None = None  # Rows of each embedding table. None as for `capacity`.
    timeout: float = 0.1  # Seconds for which a step waits for a followed source.
    checkpoint_interval: float = 60.0  # Seconds between checkpoints.
    gate: bool = True  # Holds back a model that is clearly worse than the one being served.
    keep: int | None = None  # If set, only this many snapshots are kept, and no older versions.
    history: int = 32  # How many of a user's recent items are kept. 0 keeps none.
    negatives: int = 15  # Items sampled against each event of a log that has no labels.

    def __post_init__(self) -> None:
        for name, (low, high) in _INTEGER_RANGES.items():
            value = getattr(self, name)
            if value is not None and (type(value) is not int or not low <= value <= high):
                raise InputError(f"{name} must be an integer from {low} to {high:,}, not {value!r}")
        for name in ("learning_rate", "embedding_learning_rate", *_PACING):
            value = getattr(self, name)
            if type(value) not in (int, float) or not 0 < value < math.inf:
                raise InputError(f"{name} must be a positive number, not {value!r}")
        if type(self.gate) is not bool:
            raise InputError(f"gate must be true or false, not {self.gate!r}")
        if not isinstance(self.columns, Mapping):
            raise InputError("columns must be a table of column names and kinds")
        for name, kind in self.columns.items():
            if kind not in COLUMN_KINDS:
                raise InputError(f"column {name!r}: {kind!r} is not one of {list(COLUMN_KINDS)}")

    @classmethod
    def load(cls, file: Path | None = None, **flags: Any) -> Self:
        """Reads settings from a TOML file.

        Args:
            file: The file. With None, the defaults are used.
            **flags: Settings that override the file's. One that is None is ignored.
        """
        settings = cls()
        if file is not None:
            known = [field.name for field in dataclasses.fields(cls)]
            try:
                values = tomllib.loads(file.read_text(encoding="utf-8-sig"))
                for key in values.keys() - known:
                    raise InputError(f"unknown setting {key!r}; the settings are {known}")
                settings = cls(**values)
            except ValueError as error:
                raise InputError(f"{file}: {error}") from None
        return dataclasses.replace(settings, **{k: v for k, v in flags.items() if v is not None})

    def deciding(self) -> dict[str, Any]:
        """Internal: returns the settings that cannot change when a run is resumed."""
        free = (*_PACING, *_PUBLISHING, *_CAPACITIES)
        settings = {k: v for k, v in vars(self).items() if k not in free}
        # None stands for the default, so that a run which was saved without the key resumes.
        settings |= {k: None for k in _ADDED_LATER if settings[k] == getattr(Settings, k)}
        return settings | {"columns": dict(self.columns)}

    def kind_of(self, column: str) -> str | None:
        """Internal: returns the kind that `columns` gives to `column`, however it is spelled."""
        kinds = {canonical_name(name): kind for name, kind in self.columns.items()}
        return kinds.get(canonical_name(column))
