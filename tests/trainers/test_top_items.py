"""What a trained run recommends, against its own scores of every item."""

import csv
import io
import logging
import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from typer.testing import CliRunner

from jmemlayer import serving
from jmemlayer.cli.main import app
from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.data.catalogue import Catalogue
from jmemlayer.trainers.labels import parse_labels
from jmemlayer.trainers.train import train
from support.brokers import eventually
from support.models import Minimal

pytestmark = pytest.mark.slow

SETTINGS = Settings(dim=4, batch_size=64, learning_rate=0.02, timeout=0.01)
ODD = ["007", "-5", "naïve 猫", 'a,"b"', "=SUM(A1)", "x" * 256]
TOO_LONG, RETIRED, UNLISTED = "y" * 257, "retired", "unlisted"
LISTED = [*ODD, TOO_LONG, RETIRED, *(f"sku-{i}" for i in range(4000))]
MET = [*LISTED[:400], UNLISTED]  # The rest are new: they have no events.
OFFERED = [item for item in (*LISTED, UNLISTED) if item not in (TOO_LONG, RETIRED)]


def columns(items):
    """`tags` is in the catalogue, and `shop` in the events, which only some items have."""
    numbers = {item: number for number, item in enumerate(LISTED)}
    tags = {item: f"{n % 5}|size{n % 3}" if n % 2 else f"{n % 5}" for item, n in numbers.items()}
    shops = {item: f"shop{number % 4}" for number, item in enumerate(MET)}
    return {"tags": [tags.get(i) for i in items], "shop": [shops.get(i) for i in items]}


@pytest.fixture(scope="module")
def data():
    rng, size = np.random.default_rng(0), 8000
    user, number = rng.integers([10, len(MET)], size=(size, 2)).T
    items = [MET[n] for n in number]
    events = {"time": np.arange(size), "user": user, "item": items, "shop": columns(items)["shop"]}
    events["click"] = rng.logistic(size=size) < 3 * (number % 5 == user % 5) - 1
    events["like"] = rng.logistic(size=size) < number % 4 - 2
    catalogue = {"item": LISTED, "tags": columns(LISTED)["tags"]}
    catalogue["end"] = [100 if item == RETIRED else None for item in LISTED]
    roles = "user", "item", "time", parse_labels(["click", "like"])
    return Data([events], *roles, always_on=("tags", "shop"), items=[catalogue], retire_time="end")


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    train(data, SETTINGS, run := tmp_path_factory.mktemp("run"), devices=1)
    return run


@pytest.fixture(scope="module")
def predictor(run):
    return serving.Predictor.load(run)


def scores(predictor, user, items):
    known = {k: v for k, v in columns(items).items() if k in predictor.encoding.columns}
    return predictor(predictor.encoding.encode({"user": [user], "item": items} | known))["scores"]


def recommend(predictor, user, *arguments, **options):
    request = predictor.encoding.encode_request({"user": [user]})
    return predictor.recommend(request, *arguments, **options)


def everything(predictor):
    """Each item that can be recommended, with its scores."""
    found = {}
    while len((best := recommend(predictor, 0, 1024, exclude=list(found))).ids):
        found |= zip(best.items, best.outputs["scores"], strict=True)
    return found


@pytest.mark.parametrize("label", [0, 1])
def test_the_best_are_those_of_scoring_every_item(predictor, label):
    for user in (0, 1, 2, "a stranger"):
        best = recommend(predictor, user, by=predictor.encoding.labels[label])
        wanted = -np.sort(-scores(predictor, user, OFFERED)[:, label])[:10]
        np.testing.assert_allclose(best.outputs["scores"][:, label], wanted, rtol=1e-5)


def test_items_come_back_as_written_with_their_own_columns_and_never_once_retired(predictor):
    found = everything(predictor)
    assert sorted(found) == sorted(OFFERED)
    np.testing.assert_allclose(list(found.values()), scores(predictor, 0, list(found)), rtol=1e-5)


def test_a_run_that_goes_on_with_other_columns_keeps_items_and_theirs(data, run, tmp_path, caplog):
    events = {"time": [9000], "user": [1], "item": [TOO_LONG], "click": [1], "like": [0]}
    events |= {"shop": ["shop0"], "colour": ["red"]}
    later = Data([events], "user", "item", "time", data.labels, always_on=("colour", "shop"))
    train(later, SETTINGS, tmp_path, start_from=run, devices=1)
    assert "is longer than 256 bytes" in caplog.text and "never recommended" in caplog.text
    found = everything(predictor := serving.Predictor.load(tmp_path))
    assert sorted(found) == sorted(OFFERED)
    np.testing.assert_allclose(list(found.values()), scores(predictor, 0, list(found)), rtol=1e-5)


def command(*arguments):
    return CliRunner().invoke(app, ["recommend", *map(str, arguments)])


def test_the_command_prints_csv(run, predictor, tmp_path):
    (tmp_path / "users.csv").write_text("User\n3\n@bob\n")
    with (tmp_path / "seen.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["user", "item"], *([3, i] for i in OFFERED if i not in ODD)])
    flags = "--top", 7, "--by", "like", "--exclude", tmp_path / "seen.csv"
    header, *rows = csv.reader(io.StringIO(command(run, tmp_path / "users.csv", *flags).stdout))
    assert header == ["user", "rank", "item", "click", "like"]
    ranks = [["3", str(n)] for n in range(1, 7)] + [["'@bob", str(n)] for n in range(1, 8)]
    assert [row[:2] for row in rows] == ranks
    order = np.argsort(-(wanted := scores(predictor, 3, ODD))[:, 1])
    assert [row[2] for row in rows[:6]] == [ODD[i].replace("=", "'=") for i in order]
    np.testing.assert_allclose(np.float32([row[3:] for row in rows[:6]]), wanted[order], rtol=1e-5)


@pytest.mark.parametrize(
    ("users", "flags", "error"),
    [
        ("user\n1\n", ["--top", 0], "from 1 to 1,024"),
        ("user\n1\n", ["--by", "share"], "one of ['click', 'like']"),
        ("name,age\n1,2\n", [], "column 'user' is missing"),
        ("user\n1\n1.2E+18\n", [], "data row 2"),
    ],
)
def test_the_command_refuses_in_one_line(run, tmp_path, users, flags, error):
    (tmp_path / "users.csv").write_text(users)
    result = command(run, tmp_path / "users.csv", *flags)
    assert (result.exit_code, result.stdout) == (1, "") and error in result.stderr


def test_a_followed_item_is_recommended_until_it_retires_and_ids_may_grow(tmp_path, caplog):
    caplog.set_level(logging.INFO, "jmemlayer")
    events, items, long = queue.Queue(), queue.Queue(), "z" * 100
    sources = {"items": iter(items.get, None), "retire_time": "end", "follow": True}
    data = Data(iter(events.get, None), "user", "item", "time", parse_labels(["click"]), **sources)
    items.put({"item": 1, "end": None})
    with (
        ThreadPoolExecutor() as threads,
        serving.Predictor.follow(tmp_path, timeout=None, warm_up=False) as live,
    ):
        run = threads.submit(train, data, SETTINGS, tmp_path, model=Minimal, devices=1)

        def offers(*wanted):
            assert not run.done() or run.result()
            return set(recommend(live.predictor, 0).items) == set(wanted)

        try:
            assert live.wait_until_ready(120) and offers("1")
            items.put({"item": "new", "end": None})
            events.put({"user": 0, "item": "unlisted", "time": 5, "click": 1})
            eventually(lambda: offers("1", "new", "unlisted"), 60)
            items.put({"item": "new", "end": 1})
            eventually(lambda: offers("1", "unlisted"), 60)
            items.put({"item": long, "end": None})
            eventually(lambda: offers("1", "unlisted", long), 120)
        finally:
            events.put(None)
            items.put(None)
    assert run.result().metrics["finished"] and "room for 128 bytes" in caplog.text


def test_an_old_catalogue_never_passes_a_hash_off_as_an_id(caplog):
    keys = np.asarray(serving.encode_ids([7, -7, "sku-7"]))
    old = Catalogue(records={"keys": keys, "arrival": keys * 0, "retirement": keys * 0})
    assert old.spellings.tolist() == [b"", b"", b"\xff"]
    assert "without the text of 1 item IDs" in caplog.text
