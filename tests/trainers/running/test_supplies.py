"""The steps that sources give to the loop. No model is built."""

import contextlib
import dataclasses
import itertools
import json
import queue
import threading

import grain
import jax
import numpy as np
import pyarrow.parquet as pq
import pytest

import jmemlayer as jml
from jmemlayer.storage import processes
from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.labels import parse_labels
from jmemlayer.trainers.live.supply import LiveSupply
from jmemlayer.trainers.model.batches import Batcher, Share
from jmemlayer.trainers.model.template import Template
from jmemlayer.trainers.reading.catalogue import Catalogue
from jmemlayer.trainers.reading.corpus import open_corpus
from jmemlayer.trainers.reading.events import Events
from jmemlayer.trainers.reading.times import NEVER
from jmemlayer.trainers.running.run_folder import open_run
from jmemlayer.trainers.running.supply import LogSupply
from jmemlayer.trainers.synthetic import Feed

SETTINGS = Settings(batch_size=8, timeout=0.01)
RECORDS = [{"u": i, "i": i % 5, "t": i, "y": i % 2, "tab": "home"} for i in range(50)]


def followed(events, **changes):
    return Data(events, "u", "i", "t", parse_labels(["y"]), ("tab",), follow=True, **changes)


@contextlib.contextmanager
def live(data, out, saved=(None, {})):
    with open_run(out) as run, contextlib.ExitStack() as stack:
        (run.checkpoints / "0").mkdir(parents=True, exist_ok=True)
        yield LiveSupply(data, SETTINGS, run, Share(), *saved, stack, threading.Event())


def save(supply):
    return supply.template, processes.unpack(processes.pack(supply.get_state()))


def users_of(steps):
    return np.asarray(steps.batches.inputs["u"])[steps.batches.mask].tolist() if steps else []


def until(supply, condition):
    for steps in (supply.take() for _ in range(3000)):
        if condition(steps):
            return steps
    raise AssertionError("the condition never held")


def rest_of(supply):
    users = []
    until(supply, lambda steps: users.extend(users_of(steps)) or supply.ended)
    return users


@contextlib.contextmanager
def finite(data, scratch, share=Share()):  # noqa: B008
    scratch.mkdir()
    with open_corpus(data, SETTINGS, scratch) as corpus:
        yield LogSupply(corpus, Template.of_corpus(corpus, SETTINGS), 8, share, {})


def test_finite_python_sources_give_the_steps_that_files_do(tmp_path):
    files = Feed(events=100, items=30).write(tmp_path)
    events, items = (pq.read_table(path) for path in (files.events, files.items))
    forms = [
        (files.events, files.items),
        (iter(events.to_pylist()), items),
        (grain.MapDataset.source(events.to_pylist()).batch(7), items.to_batches(4)),
    ]
    seen = []
    for index, (events, items) in enumerate(forms):
        data = dataclasses.replace(files, events=events, items=items)
        with finite(data, tmp_path / str(index)) as supply:
            seen.append(
                (supply.identity, [x.tolist() for x in jax.tree.leaves(supply.take().batches)])
            )
    assert seen[0] == seen[1] == seen[2]


def test_the_shares_of_the_processes_make_up_each_batch(tmp_path):
    data, parts = Feed(events=100, items=30).write(tmp_path), []
    for index, share in enumerate([Share(), *(Share(p, 3, 6) for p in range(3))]):
        with finite(data, tmp_path / str(index), share) as supply:
            parts.append(supply.take().batches.items)
    whole, *shares = parts
    assert {share.mask.shape[1] for share in shares} == {8}  # 8 events and 8 items, padded to 12.
    for step in range(len(whole.mask)):
        expected, *found = (np.asarray(p.ids)[step][p.mask[step]] for p in parts)
        assert sorted(np.concatenate(found)) == sorted(expected)


def test_new_items_enter_a_full_cache_and_a_flood_of_them_spares_those_in_use(tmp_path):
    with finite(Feed(events=10).write(tmp_path), tmp_path / "scratch") as supply:
        encoding = dataclasses.replace(supply.template.encoding, context=(), always_on=())
    arrival = np.append(np.ones(8, int), np.full(2000, 2))
    items = Catalogue(np.arange(1000, 3008), arrival=arrival, retirement=np.full(2008, NEVER))
    table = jml.Table.create(capacity=128, dim=1)
    write = jax.jit(lambda t, ids, **options: t.write(ids, np.ones((*ids.shape, 1)), **options)[0])
    in_use = np.arange(table.capacity).reshape(2, -1)
    for ids in in_use:
        table = write(table, jml.int64(ids))
    batcher = Batcher(encoding, items, Catalogue(), 64, start=0, capacity=table.capacity)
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
    with live(followed(SOURCES[kind]()), tmp_path) as supply:
        first, saved = users_of(until(supply, users_of)), save(supply)
    with live(followed(SOURCES[kind]()), tmp_path, saved) as supply:
        assert first + rest_of(supply) == list(range(50))


def test_a_live_source_that_has_moved_on_loses_nothing(tmp_path):
    with live(followed(iter(RECORDS[:20])), tmp_path) as supply:
        first, saved = rest_of(supply), save(supply)
    with live(followed(iter(RECORDS[20:])), tmp_path, saved) as supply:
        assert first + rest_of(supply) == list(range(50))


def test_a_late_source_is_a_dummy_and_a_partial_batch_goes_at_the_timeout(tmp_path):
    events, items = queue.Queue(), queue.Queue()
    items.put({"i": 1, "price": 2.5})
    data = followed(iter(events.get, None), items=iter(items.get, None))
    with live(data, tmp_path) as supply:
        steps = supply.take()
        assert (steps.events, steps.pool_rows.tolist()) == (0, [1])
        shapes = [
            [*map(np.shape, jax.tree.leaves(b))] for b in (steps.batches, supply.batcher.dummy())
        ]
        assert shapes[0] == shapes[1]
        assert supply.take() is None
        items.put({"i": 1, "price": 2.5})  # No news.
        assert [supply.take() for _ in range(5)] == [None] * 5
        events.put({key: [value] * 3 for key, value in RECORDS[7].items()})
        assert users_of(until(supply, users_of)) == [7] * 3
        events.put("nonsense")
        with pytest.raises(InputError, match="<events>: an element must be"):
            until(supply, users_of)


def test_bad_cells_are_set_aside_once(tmp_path):
    log, out = tmp_path / "log.csv", tmp_path / "run"
    log.write_text("u,i,t,y,tab\n-1,1,1,1,a\n1,,1,1,a\n")
    with live(followed(log), out) as supply:
        assert users_of(until(supply, users_of)) == [-1]
        saved = save(supply)
    bad = ["2,1,soon,1,a", "2,1,1,maybe,a", "2,1,1,1,1.2E+18", f"{2**63},1,1,1,a", "2"]
    with log.open("a") as file:
        file.writelines(f"{line}\n3,1,1,1,a\n" for line in bad)
    for _ in range(2):  # As after a kill.
        with live(followed(log), out, saved) as supply:
            assert users_of(until(supply, users_of)) == [3] * 5
    lines = (out / "rejected.jsonl").read_text().splitlines()
    assert supply.rejected == len(lines) == 6
    assert json.loads(lines[0])["cause"] == "column 'i': an empty cell is not an ID"


def test_flags_that_fit_no_record_are_an_error(tmp_path):
    data = followed([record | {"y": 5} for record in RECORDS])
    with pytest.raises(InputError, match="'5' is not 0 or 1"), live(data, tmp_path):
        pass


def test_a_tiny_sample_leaves_room_for_what_is_to_come(tmp_path):
    items = [{"i": 1, "seconds": 30, "price": 2.5, "tags": "a", "shop_id": 4, "topic": "x"}]
    with live(followed([], items=items), tmp_path) as supply:
        features = {feature.name: feature for feature in supply.template.item_features}
    for name, values in {"price": [1.5, 90.5], "topic": ["y", "z"], "seconds": [1, 900]}.items():
        first, second = features[name].tokenize(values)[0]
        assert set(first).isdisjoint(set(second) - {0})
    near = features["seconds"].tokenize([900, 901])[0]
    assert near[0, -1] == near[1, -1]
    assert np.count_nonzero(features["tags"].tokenize(["a|b|c"])[1]) == 3
    assert min(supply.template.capacities.item_memory, supply.template.capacities.embeddings) > 1e5


def test_an_endless_catalogue_does_not_keep_a_run_from_ending(tmp_path):
    items = itertools.cycle([{"i": np.arange(5000)}])
    with live(followed(RECORDS, items=items), tmp_path) as supply:
        assert rest_of(supply) == list(range(50))
