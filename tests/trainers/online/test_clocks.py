"""The records that sources give to the loop. No model is built."""

import contextlib
import dataclasses
import json
import queue
import threading

import grain
import jax
import numpy as np
import pyarrow.parquet as pq
import pytest

import jmemlayer as jml
from jmemlayer.serving import Encoding
from jmemlayer.storage import processes
from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.data.catalogue import Catalogue
from jmemlayer.trainers.data.events import EventParser, Events
from jmemlayer.trainers.data.schema import Capacities, Schema
from jmemlayer.trainers.data.times import NEVER
from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.labels import parse_labels
from jmemlayer.trainers.online import identity
from jmemlayer.trainers.online.batches import Batcher
from jmemlayer.trainers.online.clocks import Backlog, LogClock
from jmemlayer.trainers.online.cluster import Share
from jmemlayer.trainers.online.following import WallClock
from jmemlayer.trainers.online.run_folder import open_run
from jmemlayer.trainers.synthetic import Feed
from support import training

SETTINGS = Settings(batch_size=8, timeout=0.01)
RECORDS = [{"u": i, "i": i % 5, "t": i, "y": i % 2, "tab": "home"} for i in range(50)]


def followed(events, **changes):
    return Data(events, "u", "i", "t", parse_labels(["y"]), ("tab",), follow=True, **changes)


@contextlib.contextmanager
def live(data, out, saved=(None, {}), settings=SETTINGS):
    with open_run(out) as run, contextlib.ExitStack() as stack:
        (run.checkpoints / "0").mkdir(parents=True, exist_ok=True)
        run.begin({})
        yield WallClock(data, settings, run.scratch, run, *saved, stack, threading.Event())


def save(clock):
    return clock.dataset.schema, processes.unpack(processes.pack(clock.get_state()))


def users_of(arrivals):
    return arrivals.events.user.tolist()


def until(clock, condition):
    for arrivals in (clock.take(Backlog.NONE) for _ in range(3000)):
        if condition(arrivals):
            return arrivals
    raise AssertionError("the condition never held")


def rest_of(clock):
    users = []
    until(clock, lambda arrivals: users.extend(users_of(arrivals)) or clock.ended)
    return users


def test_finite_python_sources_give_the_steps_that_files_do(tmp_path):
    files = Feed(events=100, items=30).write(tmp_path)
    events, items = (pq.read_table(path) for path in (files.events, files.items))
    forms = [
        (files.events, files.items),
        (iter(events.to_pylist()), items),
        (grain.MapDataset.source(events.to_pylist()).batch(7), items.to_batches(4)),
    ]
    seen = []
    for events, items in forms:
        with training.read(
            dataclasses.replace(files, events=events, items=items), SETTINGS
        ) as read:
            arrays = jax.tree.leaves(list(training.calls(read, SETTINGS)))
            seen.append((identity.of_data(read, read.log), [x.tolist() for x in arrays]))
    assert seen[0] == seen[1] == seen[2]


def test_a_followed_log_gets_the_columns_of_the_finite_one(tmp_path):
    data = Feed(events=3000, items=1500).write(tmp_path)
    with (
        training.read(data, SETTINGS) as finite,
        live(dataclasses.replace(data, follow=True), tmp_path / "run") as clock,
    ):
        # Only the sizes differ: a followed run leaves room for items, and for IDs that are text.
        assert (clock.dataset.schema.id_bytes, finite.schema.id_bytes) == (64, 0)
        sizes = {"capacities": finite.schema.capacities, "id_bytes": 0}
        # And a request that gives no time is at the log's end, where a followed run has none.
        encoding = clock.dataset.schema.encoding
        assert encoding.default_time is None
        encoding = dataclasses.replace(encoding, default_time=finite.log.horizon)
        schema = dataclasses.replace(clock.dataset.schema, encoding=encoding, **sizes)
        assert schema == finite.schema
        assert clock.dataset.items.describe() == finite.items.describe()


def test_the_shares_of_the_processes_make_up_each_batch(tmp_path):
    with training.read(Feed(events=100, items=30).write(tmp_path), SETTINGS) as dataset:
        shares = [Share(), *(Share(p, 3, 6) for p in range(3))]
        parts = [next(training.calls(dataset, SETTINGS, share)).items for share in shares]
    whole, *shares = parts
    assert {share.mask.shape[1] for share in shares} == {8}  # 8 events and 8 items, padded to 12.
    for step in range(len(whole.mask)):
        expected, *found = (np.asarray(p.ids)[step][p.mask[step]] for p in parts)
        assert sorted(np.concatenate(found)) == sorted(expected)


def test_new_items_enter_a_full_cache_and_a_flood_of_them_spares_those_in_use(tmp_path):
    encoding = Encoding("u", "i", labels=("a", "b"))
    schema = Schema(encoding, (), (), Capacities(128, 0, 1, 1), (0.5, 0.5))
    arrival = np.append(np.ones(8, int), np.full(2000, 2))
    items = Catalogue(
        (), {"keys": np.arange(1000, 3008), "arrival": arrival, "retirement": np.full(2008, NEVER)}
    )
    table = jml.Table.create(capacity=128, dim=1)
    write = jax.jit(lambda t, ids, **options: t.write(ids, np.ones((*ids.shape, 1)), **options)[0])
    in_use = np.arange(table.capacity).reshape(2, -1)
    for ids in in_use:
        table = write(table, jml.int64(ids))
    batcher = Batcher(schema, items, Catalogue(), 64, start=0)
    for now in range(1, 50):
        batcher.pool.advance(now)
        batch = batcher.stack(Events.empty(2, ()), 1).batches.items
        table = write(table, batch.ids, mask=batch.mask, background=batch.pool)
    assert table.read(items.keys[:8]).found.all()
    assert table.read(in_use[1]).found.all()


SOURCES = {
    "generator": lambda: (record for record in RECORDS),
    "grain": lambda: grain.MapDataset.source(RECORDS).batch(3).to_iter_dataset(),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_a_followed_python_source_resumes_after_its_last_trained_event(tmp_path, kind):
    with live(followed(SOURCES[kind]()), tmp_path) as clock:
        first, saved = users_of(until(clock, users_of)), save(clock)
    with live(followed(SOURCES[kind]()), tmp_path, saved) as clock:
        assert first + rest_of(clock) == list(range(50))


def test_a_live_source_that_has_moved_on_loses_nothing(tmp_path):
    with live(followed(iter(RECORDS[:20])), tmp_path) as clock:
        first, saved = rest_of(clock), save(clock)
    with live(followed(iter(RECORDS[20:])), tmp_path, saved) as clock:
        assert first + rest_of(clock) == list(range(50))


def test_a_late_source_gives_nothing_and_a_partial_batch_goes_at_the_timeout(tmp_path):
    events, items = queue.Queue(), queue.Queue()
    items.put({"i": 1, "price": 2.5})
    data = followed(iter(events.get, None), items=iter(items.get, None))
    with live(data, tmp_path) as clock:
        assert clock.dataset.items.keys.tolist() == [1]
        assert [users_of(clock.take(Backlog.NONE)) for _ in range(5)] == [[]] * 5
        items.put({"i": 2, "price": 2.5})
        assert until(clock, lambda arrivals: arrivals.items).items["keys"].tolist() == [2]
        events.put({key: [value] * 3 for key, value in RECORDS[7].items()})
        assert users_of(until(clock, users_of)) == [7] * 3
        events.put("nonsense")
        with pytest.raises(InputError, match="<events>: an element must be"):
            until(clock, users_of)


def test_bad_cells_are_set_aside_once(tmp_path):
    log, out = tmp_path / "log.csv", tmp_path / "run"
    log.write_text("u,i,t,y,tab\n-1,1,1,1,a\n1,,1,1,a\n")
    with live(followed(log), out) as clock:
        assert users_of(until(clock, users_of)) == [-1]
        saved = save(clock)
    bad = ["2,1,soon,1,a", "2,1,1,maybe,a", "2,1,1,1,1.2E+18", f"{2**63},1,1,1,a", "2"]
    with log.open("a") as file:
        file.writelines(f"{line}\n3,1,1,1,a\n" for line in bad)
    for _ in range(2):  # As after a kill.
        with live(followed(log), out, saved) as clock:
            assert users_of(until(clock, users_of)) == [3] * 5
    lines = (out / "rejected.jsonl").read_text().splitlines()
    assert clock.rejected == len(lines) == 6
    assert json.loads(lines[0])["cause"] == "column 'i': an empty cell is not an ID"


def test_flags_that_fit_no_record_are_an_error(tmp_path):
    data = followed([record | {"y": 5} for record in RECORDS])
    with pytest.raises(InputError, match="'5' is not 0 or 1"), live(data, tmp_path):
        pass


def test_a_tiny_sample_leaves_room_for_what_is_to_come(tmp_path):
    items = [{"i": 1, "seconds": 30, "price": 2.5, "tags": "a", "shop_id": 4, "topic": "x"}]
    with live(followed([], items=items), tmp_path) as clock:
        features = {feature.name: feature for feature in clock.dataset.schema.item_features}
    for name, values in {"price": [1.5, 90.5], "topic": ["y", "z"], "seconds": [1, 900]}.items():
        first, second = features[name].tokenize(values)[0]
        assert set(first).isdisjoint(set(second) - {0})
    near = features["seconds"].tokenize([900, 901])[0]
    assert near[0, -1] == near[1, -1]
    assert np.count_nonzero(features["tags"].tokenize(["a|b|c"])[1]) == 3
    assert (
        min(clock.dataset.schema.capacities.item_memory, clock.dataset.schema.capacities.embeddings)
        > 1e5
    )


EVENTS = "u,i,t,y,tab\n1,1,1700000000,1,a\n"
MISTAKES = {
    "a misspelt key": (
        "i,likes\n1,5\n",
        {},
        {"like": "ignore"},
        "'like', under .columns., is missing",
    ),
    "a misspelt context": ("i\n1\n", {"context": ("tabs",)}, {}, "'tabs' is missing"),
    "day numbers": ("i,end\n1,45365\n2,\n", {"retire_time": "end"}, {}, "'end': .*days since 1900"),
    "totals": ("i,likes\n1,5\nTotal,5\n", {}, {}, "row of totals"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.parametrize("start", ["finite", "followed", "followed from an empty folder"])
def test_every_run_refuses_the_same_mistakes(tmp_path, start, mistake):
    items, flags, columns, message = MISTAKES[mistake]
    (events := tmp_path / "events").mkdir()
    (tmp_path / "items.csv").write_text(items)
    data = dataclasses.replace(followed(events, items=tmp_path / "items.csv"), **flags)
    settings = dataclasses.replace(SETTINGS, columns=columns)
    if "empty" not in start:
        (events / "0.csv").write_text(EVENTS)
    with pytest.raises(InputError, match=message.replace(", is", ".* is")):
        if start == "finite":
            with training.read(dataclasses.replace(data, follow=False), settings):
                pass
        with live(data, tmp_path / "run", settings=settings) as clock:
            assert "empty" in start
            (events / "0.csv").write_text(EVENTS)
            until(clock, users_of)


def test_a_column_that_never_shows_is_refused_after_a_restart_but_a_sparse_key_is_not(tmp_path):
    (events := tmp_path / "events").mkdir()
    with live(followed(events), tmp_path / "run") as clock:
        saved = save(clock)
    lines = [json.dumps({"u": 1, "i": 1, "t": 1, "y": 1}) + "\n"] * 30
    (events / "0.jsonl").write_text("".join(lines))
    with (
        pytest.raises(InputError, match="'tab' is missing"),
        live(followed(events), tmp_path / "run", saved) as clock,
    ):
        until(clock, users_of)
    (events / "0.jsonl").write_text("".join([*lines[:3], json.dumps(RECORDS[1]) + "\n", *lines]))
    with live(followed(events), tmp_path / "run", saved) as clock:
        assert users_of(until(clock, users_of))


def test_later_items_with_day_numbers_or_totals_are_set_aside(tmp_path):
    items = tmp_path / "items.csv"
    items.write_text("i,end\n1,\n")
    with live(followed(RECORDS, items=items, retire_time="end"), tmp_path / "run") as clock:
        with items.open("a") as file:
            file.write("2,45365\n3,2999-01-01\nTotal,\n")
        assert until(clock, lambda arrivals: arrivals.items).items["keys"].tolist() == [3]
    assert clock.rejected == 2


def take_users(clock, count):
    users = []
    until(clock, lambda arrivals: users.extend(users_of(arrivals)) or len(users) >= count)
    return users


def causes_in(out):
    lines = (out / "rejected.jsonl").read_text().splitlines()
    return [json.loads(line)["cause"] for line in lines]


def test_a_flood_of_bad_cells_costs_one_try_for_each_kind(tmp_path, monkeypatch, caplog):
    (log := tmp_path / "log.csv").write_text("u,i,t,y,tab\n-1,1,1,1,a\n")
    bad = ["{n},1,,1,a", "1,1,1/2/{n:04},1,a", "1,1,1,x{n},a", "1,1,1,1,1.{n}E+18", "{big},1,1,1,a"]
    tries, parse = [], EventParser.parse
    settings = dataclasses.replace(SETTINGS, batch_size=512)
    with live(followed(log), tmp_path / "run", settings=settings) as clock:
        assert take_users(clock, 1) == [-1]
        monkeypatch.setattr(EventParser, "parse", lambda *a: tries.append(1) or parse(*a))
        lines = [line.format(n=n, big=2**63 + n) for n in range(200) for line in bad]
        # A time in another unit than the rest is no fault of theirs.
        good = ["0,1,1700000000000,1,a", *(f"{n},1,1700000000,{n % 2},a" for n in range(1, 1000))]
        with log.open("a") as file:
            file.write("".join(f"{a}\n{b}\n" for a, b in zip(good, lines, strict=True)))
        assert take_users(clock, 1000) == list(range(1000))
    causes = causes_in(tmp_path / "run")
    assert clock.rejected == len(causes) == 1000 and len(tries) <= 2 * (len(bad) + 1)
    assert any(cause.startswith("column 'y': 'x199' is not 0 or 1") for cause in causes)
    assert len(caplog.records) == 1 and "set aside" in caplog.text


@pytest.mark.parametrize("name", ["1.csv", "1.jsonl"])
def test_a_column_that_is_renamed_later_is_reported_once(tmp_path, name, caplog):
    (events := tmp_path / "events").mkdir()
    (events / "0.csv").write_text(EVENTS)
    with live(followed(events), tmp_path / "run") as clock:
        take_users(clock, 1)
        saved = save(clock)
    line = "2,1,1,1,a\n" if "csv" in name else '{"u":2,"i":1,"t":1,"y":1,"page":"a"}\n'
    (events / name).write_text("u,i,t,y,page\n" * ("csv" in name))
    with live(followed(events), tmp_path / "run", saved) as clock:
        for _ in range(2):
            with (events / name).open("a") as file:
                file.write(line * 24)
            assert take_users(clock, 24) == [2] * 24
    (cause,) = causes_in(tmp_path / "run")
    assert "'tab' no longer comes" in cause and "'page'" in cause and cause in caplog.text
    assert clock.rejected == 0


@pytest.mark.parametrize(
    ("count", "extra", "believed"),
    [
        (17, [4_070_908_800], 0),
        (400, [0, 4_070_908_800, 4_070_908_801, 9_000_000_000], 0),
        (400, [1_700_000_000 + 400 * 60 + 86_400], 0),
        (400, [1_700_000_000 + 420 * 60], 1),
        (400, [1_800_000_000 + n for n in range(40)], 1),
    ],
)
def test_stray_times_do_not_move_the_clock_of_a_finite_log(tmp_path, count, extra, believed):
    times = [1_700_000_000 + 60 * n for n in range(count)]
    events = [RECORDS[0] | {"t": time} for time in times + extra]
    data = followed(events, items=[{"i": 0, "end": 2_000_000_000}], retire_time="end")
    with training.read(dataclasses.replace(data, follow=False), SETTINGS) as dataset:
        seen = []
        with contextlib.closing(LogClock(dataset.log, 8, {})) as clock:
            while not clock.ended:
                seen += clock.take(Backlog.NONE).events.time.tolist()
        assert dataset.log.time_at(len(events) - 1) == max(extra) * 10**6
    assert len(seen) == len(events)
    assert clock.now == max(seen) == (extra if believed else times)[-1] * 10**6
    assert any("far later" in note for note in dataset.notes) != believed


def test_files_that_are_deleted_once_read_survive_a_kill(tmp_path, caplog):
    (events := tmp_path / "events").mkdir()
    out, journal = tmp_path / "run", tmp_path / "run" / "unfinished" / "journal" / "events"

    def pass_through(clock, user):
        (events / f"{user}.csv").write_text(f"u,i,t,y,tab\n{user},1,1,1,a\nbad\n")
        assert take_users(clock, 1) == [user]
        (events / f"{user}.csv").unlink()

    with live(followed(events), out) as clock:
        pass_through(clock, 1)
        oldest = save(clock)
        pass_through(clock, 2)
        pass_through(clock, 3)
    for _ in range(2):
        with live(followed(events), out, oldest) as clock:
            assert take_users(clock, 2) == [2, 3]
            assert clock.rejected == len(causes_in(out)) == 3
    with live(followed(events), out, oldest) as clock:
        take_users(clock, 2)
        for _ in range(4):
            save(clock)
        assert not any(journal.iterdir())
        pass_through(clock, 4)
    assert "are lost" not in caplog.text
    with live(followed(events), out, oldest) as clock:
        pass_through(clock, 5)
    assert "are lost" in caplog.text
