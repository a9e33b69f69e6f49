"""The data and settings of the runs in `tests/formats`. They must never change."""

import dataclasses

from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.labels import parse_labels


def small_run(folder):
    events = [f"{i % 11},{i % 7},{i},{int(i % 7 < 3)},{i % 2}\n" for i in range(9000)]
    (folder / "events.csv").write_text("user,item,time,click,tab\n" + "".join(events))
    items = [f"{i},author{i % 3},{i}.5\n" for i in range(9)]
    (folder / "items.csv").write_text("item,author,price\n" + "".join(items))
    columns = "user", "item", "time", parse_labels(["click"]), ("tab",), ("author",)
    data = Data(folder / "events.csv", *columns, items=folder / "items.csv")
    return data, Settings(capacity=32, embedding_capacity=64, dim=2)


def small_timed_run(folder):
    """The same events with no labels, so that the run keeps activity and samples negatives."""
    data, settings = small_run(folder)
    settings = dataclasses.replace(settings, history=2, negatives=2)
    return dataclasses.replace(data, labels=()), settings
