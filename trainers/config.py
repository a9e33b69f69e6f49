"""What to train on, and with which settings."""

import dataclasses
import math
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, get_args

from jmemlayer.serving.encoding import Kind, canonical_name
from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.labels import Label

COLUMN_KINDS = (*get_args(Kind), "ignore")
_INTEGER_RANGES = {
    "capacity": (1, 2**30),
    "dim": (1, 4096),
    "batch_size": (1, 2**20),
    "seed": (0, 2**30),
}


@dataclasses.dataclass(frozen=True)
class Data:
    """The files, and the role of each column. A path may be a file, a folder or a glob."""

    events: Path
    user: str
    item: str
    time: str
    labels: tuple[Label, ...]
    context: tuple[str, ...] = ()
    always_on: tuple[str, ...] = ()
    items: Path | None = None
    users: Path | None = None
    item_time: str | None = None  # The column of `items` that says when each one arrives.
    retire_time: str | None = None  # The one that says when it leaves.

    def __post_init__(self) -> None:
        if (self.item_time or self.retire_time) and self.items is None:
            raise InputError("--item-time and --retire-time name columns of --items: give that too")
        inputs = [self.user, self.item, *self.context, *self.always_on]
        names = [canonical_name(name) for name in inputs]
        outcomes = {canonical_name(label.column) for label in self.labels}
        for given, name in zip(inputs, names, strict=True):
            if names.count(name) > 1:
                raise InputError(
                    f"column {given!r} is named twice among --user, --item, --context, --always-on"
                )
            if name in outcomes:
                raise InputError(f"column {given!r} is a label, so it cannot be an input too")


@dataclasses.dataclass(frozen=True)
class Settings:
    """The keys of a `--config` file."""

    capacity: int | None = None  # Rows of the item cache. None sizes it from the data.
    dim: int = 32
    batch_size: int = 256
    learning_rate: float = 0.003  # Adam, for the dense layers.
    embedding_learning_rate: float = 0.1  # Adagrad, for the embedding tables.
    seed: int = 0
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Overrides of kinds.

    def __post_init__(self) -> None:
        for name, (low, high) in _INTEGER_RANGES.items():
            value = getattr(self, name)
            if value is not None and (type(value) is not int or not low <= value <= high):
                raise InputError(f"{name} must be an integer from {low} to {high:,}, not {value!r}")
        for name in ("learning_rate", "embedding_learning_rate"):
            value = getattr(self, name)
            if type(value) not in (int, float) or not 0 < value < math.inf:
                raise InputError(f"{name} must be a positive number, not {value!r}")
        if not isinstance(self.columns, Mapping):
            raise InputError("columns must be a table of column names and kinds")
        for name, kind in self.columns.items():
            if kind not in COLUMN_KINDS:
                raise InputError(f"column {name!r}: {kind!r} is not one of {list(COLUMN_KINDS)}")

    @classmethod
    def load(cls, file: Path | None = None, **flags: Any) -> Self:
        """The settings of a TOML file, overridden by the `flags` that are not None."""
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

    def kind_of(self, column: str) -> str | None:
        kinds = {canonical_name(name): kind for name, kind in self.columns.items()}
        return kinds.get(canonical_name(column))
