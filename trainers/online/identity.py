"""What decides the result of a run. An unfinished run stores it, and resumes only with the same."""

import os
from pathlib import Path
from typing import Any

from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.data.event_log import EventLog
from jmemlayer.trainers.data.reader import Dataset
from jmemlayer.trainers.online.model import Model

_COLUMNS = ("user", "item", "time", "context", "always_on", "item_time", "retire_time", "follow")


def of_flags(data: Data, settings: Settings, model: type[Model] | None) -> dict[str, Any]:
    """Under the names that the user gave them. Finite files and the model's file may move."""

    def place(source: Any) -> str | None:
        if isinstance(source, Path) and data.follow:
            return os.path.abspath(source)  # noqa: PTH100 - a link may be pointed elsewhere
        return None if source is None else "given"

    labels = [
        f"{label.column}{label.comparison}{label.value}" if label.comparison else label.column
        for label in data.labels
    ]
    return (
        {f"--{name.replace('_', '-')}": getattr(data, name) for name in _COLUMNS}
        | {"--label": labels, "EVENTS": place(data.events), "--items": place(data.items)}
        | {"--users": data.users is not None, "--model": model and model.__name__}
        | settings.deciding()
    )


def of_data(dataset: Dataset, log: EventLog | None = None) -> dict[str, str]:
    """`log` is given if it is finite. The events and items of a followed run may change."""
    users = {"the content of --users": dataset.users.describe()}
    if log is None:
        return users
    events = {"the content of the events": f"{len(log):,} events, digest {log.digest()}"}
    return events | {"the content of --items": dataset.items.describe()} | users
