"""A log in which each user likes one author's items, and a trainer that follows its files."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.labels import parse_labels
from jmemlayer.trainers.train import train
from support.servers import wait_until

AUTHORS, ITEMS_EACH, EVENTS = 4, 10, 10_000
SETTINGS = Settings(dim=8, batch_size=64, capacity=512, embedding_capacity=512)


def write(folder):
    """User `u` likes the items of author `u`, and everyone clicks more on the TV."""
    rng, items = np.random.default_rng(0), AUTHORS * ITEMS_EACH
    user, item, tv = (rng.integers(count, size=EVENTS) for count in (AUTHORS, items, 2))
    click = rng.random(EVENTS) < 0.05 + 0.7 * (item % AUTHORS == user) + 0.2 * tv
    rows = zip(range(EVENTS), user, item, np.where(tv, "tv", "web"), click * 1, strict=True)
    lines = ["t,user,item,device,click", *("{},{},sku-{},{},{}".format(*row) for row in rows)]
    (folder / "events.csv").write_text("\n".join(lines) + "\n")
    (folder / "items.csv").write_text("item,author\n")
    for number in range(items):
        add_item(folder, f"sku-{number}", number % AUTHORS)


def add_item(folder, name, author):
    with (folder / "items.csv").open("a") as file:
        file.write(f"{name},author-{author}\n")


def data(folder, context=(), follow=False):
    columns = "user", "item", "t", parse_labels(["click"]), context, ("author",)
    return Data(folder / "events.csv", *columns, items=folder / "items.csv", follow=follow)


@contextlib.contextmanager
def followed(folder, run):
    """A trainer that has read the whole log, and waits for more."""

    def has_read_all():
        if training.done():
            training.result()
        file = run / "metrics.json"
        return file.exists() and json.loads(file.read_text())["events"] == EVENTS

    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(
            train, data(folder, follow=True), SETTINGS, run, devices=1, stop=stop
        )
        try:
            wait_until(has_read_all, "the trainer to read the log")
            yield
        finally:
            stop.set()
    training.result()


def recommended(server, user, k, **context):
    outputs = server.infer({"user": [user], "k": [k], **context}, model="recommend")
    return [item.decode() for item in outputs["items"]]
