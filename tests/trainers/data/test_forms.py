"""Each form of a log gives the events of a clean file, whether it is read whole or followed."""

import contextlib
import csv
import dataclasses
import datetime
import gzip
import io
import json
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jmemlayer.serving.encoding.features import Encoding, Feature
from jmemlayer.serving.id_rules import UNKNOWN_USER
from jmemlayer.trainers import request_files
from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.data import batching
from jmemlayer.trainers.data.events import Events
from jmemlayer.trainers.data.reader import Reader
from jmemlayer.trainers.data.rejects import Rejects
from jmemlayer.trainers.data.sources import Following, Layout
from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.labels import parse_labels
from support import training

START = datetime.datetime(2023, 11, 2, tzinfo=datetime.UTC)
CITIES = ["oslo", "rome"]
ROWS = [
    {
        "user": i % 7,
        "item": 100 + i % 11,
        "time": START + datetime.timedelta(hours=5 * i),
        "city": CITIES[i % 2],
        "click": int(i % 3 == 0),
    }
    for i in range(120)
]
NAMES = tuple(ROWS[0])
EXPECTED = [
    (int(row["time"].timestamp()) * 10**6, row["user"], row["item"], row["city"], row["click"])
    for row in ROWS
]


def dated(form="%Y-%m-%dT%H:%M:%S", rows=ROWS):
    return [row | {"time": row["time"].strftime(form)} for row in rows]


def as_csv(rows, separator=",", header=True):
    text = io.StringIO()
    lines = [rows[0]] * header + [row.values() for row in rows]
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(lines)
    return text.getvalue()


def as_parquet(rows):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows), sink)
    return sink.getvalue().to_pybytes()


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def nested(rows):
    return [
        {k: row[k] for k in ("item", "time", "click")}
        | {"user": {"id": row["user"], "it's/~": {"city": row["city"]}}}
        for row in rows
    ]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def data_of(events, **changes):
    data = Data(events, "user", "item", "time", parse_labels(["click"]), ("city",))
    return dataclasses.replace(data, **changes)


def as_tuples(events, features):
    (city,) = features
    names = dict(zip(city.tokenize(CITIES)[0][:, 0], CITIES, strict=True))
    cities = np.array(
        [names[token] for token in city.tokenize(events.features[city.name])[0][:, 0]]
    )
    columns = events.time, events.user, events.item, cities, events.labels[:, 0]
    return list(zip(*(column.tolist() for column in columns), strict=True))


def whole(data, scratch):
    with training.read(data, Settings()) as dataset:
        return as_tuples(dataset.log.read(0, len(dataset.log)), dataset.schema.event_features)


@contextlib.contextmanager
def following(data, scratch, positions=None):
    scratch.mkdir()
    rejects = Rejects(scratch / "rejected.jsonl")
    shared = Following(scratch, scratch / "j", rejects, threading.Condition(), threading.Event())
    with contextlib.ExitStack() as stack:
        data = dataclasses.replace(data, follow=True)
        yield Reader(data, Settings(), scratch, stack, shared, positions)


def followed(data, scratch):
    with following(data, scratch) as reader:
        features = reader.fit().schema.event_features
        return sorted(as_tuples(Events.joined(list(reader.take_events(features))), features))


NESTED = {"user": "user.id", "context": ("user.it's/~.city",)}
DATE_FORMS = [
    "%d.%m.%Y %H:%M",
    "%d/%m/%y %H:%M:%S",
    "%m/%d/%Y %I:%M:%S %p",
    "%m-%d-%Y, %H:%M",
    "%d %b %Y %H:%M",
    "%d-%b-%y %H:%M",
    "%B %d, %Y %I:%M %p",
    "%a, %d %b %Y %H:%M:%S GMT",
    "%d/%b/%Y:%H:%M:%S %z",
    "%Y-%m-%d %I:%M:%S %p",
    "%Y/%m/%d %H:%M:%S UTC",
]
FORMS = {
    **{f"dates {i}.csv": (as_csv(dated(form)), {}) for i, form in enumerate(DATE_FORMS)},
    "compact.csv": (as_csv(dated("%y%m%d%H")), {"time_format": "%y%m%d%H"}),
    "compact.parquet": (
        as_parquet([row | {"time": int(row["time"])} for row in dated("%Y%m%d%H")]),
        {"time_format": "%Y%m%d%H"},
    ),
    "no header.tsv": ("\ufeff" + as_csv(dated(), "\t", header=False), {"header": NAMES}),
    "no header.dat": (as_csv(dated(), "|", header=False).replace("|", "::"), {"header": NAMES}),
    "header after all.csv": (as_csv(dated()), {"header": NAMES}),
    "yes.csv": (as_csv([row | {"click": ["no", "Yes"][row["click"]]} for row in dated()]), {}),
    "array.json": (json.dumps(dated()), {}),
    "indented.json.gz": (gzip.compress(json.dumps(dated(), indent=2).encode()), {}),
    "objects.json": ("".join(json.dumps(row, indent=2) for row in dated()), {}),
    "array.jsonl": (json.dumps(dated()), {}),
    "lines.json": (as_lines(dated()), {}),
    "nested.jsonl": (as_lines(nested(dated())), NESTED),
    "nested.parquet": (as_parquet(nested(ROWS)), NESTED),
}
BOTH_WAYS = pytest.mark.parametrize("read", [whole, followed])


@BOTH_WAYS
@pytest.mark.parametrize("name", FORMS)
def test_forms(tmp_path, read, name):
    content, flags = FORMS[name]
    assert read(data_of(write(tmp_path / name, content), **flags), tmp_path / "s") == EXPECTED


def test_a_python_source_has_nested_fields_too(tmp_path):
    assert whole(data_of(nested(ROWS), **NESTED), tmp_path) == EXPECTED


@BOTH_WAYS
@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (as_csv(dated("%d/%m/%Y", ROWS[:40])), {}, "day or the month first: give --time-format"),
        (as_csv(dated("%y/%m/%d")), {}, "day or the month first"),
        (as_csv(dated("%y%m%d%H")), {}, "--time-format, as in '%y%m%d%H'"),
        (as_csv(dated("%Y%m%d")), {}, "--time-format, as in '%Y%m%d'"),
        (as_csv(dated("2399%d%H")), {"time_format": "%y%m%d%H"}, "not a time in the --time-f"),
        (as_csv(dated()), {"time_format": "%Q"}, "--time-format: .*%Q"),
        (as_csv(dated(), header=False), {}, "no header, name its columns with --header"),
        (as_csv(dated(), header=False), {"header": NAMES[:4]}, "names 4 columns, .* has 5"),
    ],
    ids=range(8),
)
def test_what_cannot_be_told_names_the_flag(tmp_path, read, content, flags, message):
    with pytest.raises(InputError, match=message):
        read(data_of(write(tmp_path / "log.csv", content), **flags), tmp_path / "s")


def test_numbers_that_look_like_dates_can_be_declared_unix_times(tmp_path):
    data = data_of(write(tmp_path / "log.csv", as_csv(dated("%y%m%d%H"))), time_format="%s")
    assert whole(data, tmp_path)[0][0] == 23110200 * 10**6


@BOTH_WAYS
def test_a_later_file_settles_the_order_of_day_and_month(tmp_path, read):
    rows = dated("%d/%m/%Y %H:%M")
    for start in range(0, len(rows), 30):
        write(tmp_path / f"log/{start:03}.csv", as_csv(rows[start : start + 30]))
    assert read(data_of(tmp_path / "log"), tmp_path / "s") == EXPECTED


def test_a_date_in_the_other_order_is_refused(tmp_path):
    rows = dated("%d/%m/%Y") + dated("%m/%d/%Y", ROWS[-1:])
    with pytest.raises(InputError, match=r"data row 121: .* with the day first, as others are"):
        whole(data_of(write(tmp_path / "log.csv", as_csv(rows))), tmp_path)


def test_a_followed_run_remembers_the_order_when_its_files_are_gone(tmp_path):
    rows = dated("%d/%m/%Y %H:%M")
    old = write(tmp_path / "log/old.csv", as_csv(rows[60:]))
    with following(data_of(old.parent), tmp_path / "first") as reader:
        features = reader.fit().schema.event_features
        positions = json.loads(json.dumps(reader.positions()))
    old.unlink()
    write(tmp_path / "log/new.csv", as_csv(rows[:5]))
    with following(data_of(old.parent), tmp_path / "second", positions) as reader:
        while not (taken := list(reader.take_events(features))):
            reader.events.wait(1)
    assert as_tuples(taken[0], features) == EXPECTED[:5]


def test_catalogues_take_the_format_and_their_own_header(tmp_path):
    events = write(tmp_path / "log.csv", as_csv(dated("%y%m%d%H")))
    items = write(tmp_path / "items.csv", "100,23110200\n101,2023-11-02T01:00:00\n")
    data = data_of(events, items=items, item_time="from", time_format="%y%m%d%H")
    with pytest.raises(InputError, match="--items-header"):
        whole(data, tmp_path)
    data = dataclasses.replace(data, items_header=("item", "from"))
    with training.read(data, Settings()) as dataset:
        assert (dataset.items.arrival - EXPECTED[0][0]).tolist() == [0, 3600 * 10**6]


@BOTH_WAYS
@pytest.mark.parametrize(("name", "encode"), [("p.parquet", as_parquet), ("p.csv", as_csv)])
def test_only_folders_below_the_source_give_columns(tmp_path, read, name, encode):
    root = tmp_path / "item=7" / "city=paris" / "events"
    for city in CITIES:
        rows = [{k: v for k, v in r.items() if k != "city"} for r in dated() if r["city"] == city]
        write(root / "user=0" / f"city={city.replace('o', '%6F')}" / name, encode(rows))
    assert read(data_of(root), tmp_path / "s") == EXPECTED
    assert read(data_of(root / "*" / "*" / name), tmp_path / "t") == EXPECTED
    assert read(data_of(root / "user=0" / "city=r%6Fme"), tmp_path / "u") == EXPECTED[1::2]


@BOTH_WAYS
def test_logged_out_users_are_one_unknown_user_and_are_counted(tmp_path, read, caplog):
    rows = [row | {"user": row["user"] or None} for row in dated()]
    data = data_of(write(tmp_path / "log.csv", as_csv(rows)))
    assert read(data, tmp_path / "s") == [(t, u or UNKNOWN_USER, *x) for t, u, *x in EXPECTED]
    with training.read(data, Settings()) as dataset:
        told = caplog.text if read is followed else dataset.notes[0]
    assert "'user' is empty in 18 of 120 events" in told


def test_a_followed_label_that_is_always_true_is_reported(tmp_path, caplog):
    log = write(tmp_path / "log.csv", as_csv([row | {"click": 1} for row in dated()]))
    assert len(followed(data_of(log), tmp_path / "s")) == len(ROWS)
    assert caplog.text.count("leave out --label") == 1


def test_wide_rows_come_in_small_batches_and_vectors_stay_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(batching, "_BATCH_BYTES", 2**20)
    rng, size = np.random.default_rng(0), 3 * batching.PIECE_ROWS
    vectors, time = rng.normal(size=(size, 96)).astype("f4"), rng.permutation(size)
    columns = {"user": time % 5, "item": time % 9, "time": time, "click": time % 2}
    city = pa.FixedSizeListArray.from_arrays(vectors.ravel(), 96)
    pq.write_table(pa.table(columns | {"city": city}), tmp_path / "log.parquet")
    sizes = []
    with contextlib.ExitStack() as stack:
        reader = Reader(data_of(tmp_path / "log.parquet"), Settings(), tmp_path, stack)
        reader.fit(sizes.append)
        read = reader.log.read(0, size).features["city"]
    assert sizes == [batching.PIECE_ROWS] * 3
    np.testing.assert_array_equal(read.flatten(), vectors[np.argsort(time)].ravel())


def test_requests_are_read_as_logs_are(tmp_path):
    price = Feature("price", "number", edges=(10.0, 1000.0))
    encoding = Encoding("user", "item", (price,), time="time", default_time=5)
    pairs = write(tmp_path / "pairs.csv", "7;1;12,5;23110200\n;1;1.234,5;\n")
    layout = Layout(("user", "item", "price", "time"), "--header", "%y%m%d%H")
    ((_, columns),) = request_files.read_requests(pairs, encoding, encoding.columns, layout)
    inputs = encoding.encode(columns)
    assert np.asarray(inputs["user"]).tolist() == [7, UNKNOWN_USER]
    assert np.asarray(inputs["time"]).tolist() == [EXPECTED[0][0], 5]
    np.testing.assert_array_equal(inputs["price"]["ids"], price.tokenize([12.5, 1234.5])[0])


@pytest.mark.parametrize(
    ("row", "message"),
    [("1.004;7;1700000000", "'1.004' has thousands"), ("4;7;45352,5", "days since 1900")],
)
def test_requests_that_a_spreadsheet_has_changed_are_refused(tmp_path, row, message):
    encoding = Encoding("user", "item", time="time")
    pairs = write(tmp_path / "pairs.csv", f"user;item;time\n{row}\n")
    with pytest.raises(InputError, match=message):
        list(request_files.read_requests(pairs, encoding, encoding.columns, Layout()))


def test_written_csv_reads_back_and_runs_no_formula():
    ids, out = ["a,b", 'say "x"', "two\nlines", "=1+1", "-7", None, "é"], io.StringIO()
    request_files.write_csv(out, ["@id", "n"], [[ids, range(7)], [[], []]])
    header, *rows = csv.reader(io.StringIO(out.getvalue()))
    assert header == ["'@id", "n"]
    assert [row[0] for row in rows] == [*ids[:3], "'=1+1", "-7", "", "é"]
