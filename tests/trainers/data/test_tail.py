import gzip
import json
import os
import random
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jmemlayer.trainers.data import database, marks, parts, tail, watching
from jmemlayer.trainers.data.records import Columns, among
from jmemlayer.trainers.errors import InputError

COLUMNS = Columns(["id"], among(["id", "note"]))


class Reader:
    """Each `read` is by a new `Tail` if `restarts`, as after a checkpoint."""

    def __init__(self, path, scratch, restarts=False, rereads=False):
        self.rereads = rereads
        self.path, self.scratch, self.restarts = path, scratch, restarts
        self.chunks = self.position = None
        self.rejects = []

    def read(self):
        if self.restarts or not self.chunks:
            position = json.loads(json.dumps(self.position))
            self.chunks = iter(tail.Tail(self.path, COLUMNS, self.scratch, position, self.rereads))
        rows = []
        for chunk in iter(self.chunks.__next__, None):
            rows += [
                tuple(r.values()) for batch in chunk.elements for r in batch.columns.to_pylist()
            ]
            self.rejects += chunk.rejects
            self.position, self.step = marks.advance(self.position, chunk.position), chunk.position
        return rows

    def ids(self):
        return [int(row[0]) for row in self.read()]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "log").mkdir()
    return tmp_path / "log"


def append(path, data):
    with path.open("ab") as file:
        file.write(data)


ROWS = [("1", "plain"), ("2", 'two\nlines, "quoted"'), ("3", '12" ü'), ("4", "last")]
TEXTS = {
    "log.csv": '\ufeffA title\r\nID;note\r\n1;plain\r\n\r\n2;"two\nlines, ""quoted"""\r\n'
    '3;12" ü\r\n4;last\r\n',
    "log.jsonl": "".join(json.dumps({"id": int(i), "note": note}) + "\n" for i, note in ROWS),
}


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("name", TEXTS)
def test_records_cut_anywhere_are_read_once_and_whole(folder, monkeypatch, name, restarts):
    monkeypatch.setattr(tail, "_QUOTE_SECONDS", 1e9)
    reader, rows = Reader(folder, folder.parent, restarts), []
    data, rng = TEXTS[name].encode(), random.Random(restarts)
    while data:
        size = rng.randint(1, 9)
        append(folder / name, data[:size])
        data, rows = data[size:], rows + reader.read()
    assert (rows, reader.rejects) == (ROWS, [])


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("log.csv", b"7"),
        ("log.csv", b"7,a,b"),
        ("log.csv", b'7,"open'),
        ("log.csv", b"7,\xff"),
        ("log.csv", b"7," + b"x" * 2_100_000),
        ("log.jsonl", b'{"id": 7'),
    ],
    ids=lambda value: repr(value[:9]),
)
def test_a_bad_record_is_set_aside(folder, monkeypatch, name, bad):
    monkeypatch.setattr(tail, "_QUOTE_SECONDS", 0)
    header, good = (b"id,note\n", b"1,a\n") if "csv" in name else (b"", b'{"id":1,"note":"a"}\n')
    append(folder / name, header + good * 3 + bad + b"\n" + good * 2)
    reader = Reader(folder / name, folder.parent)
    assert reader.read() == [("1", "a")] * 5
    (reject,) = reader.rejects
    assert "7" in reject.record
    assert reject.source == str(folder / name)


class Log:
    """Numbers its events, and checks that the reader has had each of them once."""

    def __init__(self, file, reader):
        self.file, self.reader, self.written, self.seen = file, reader, 0, []

    def write(self, count, file=None):
        file, is_csv = file or self.file, "csv" in self.file.name
        if is_csv and not (file.exists() and file.stat().st_size):
            append(file, b"id\n")
        ids = range(self.written, self.written + count)
        append(file, "".join(f"{n}\n" if is_csv else f'{{"id":{n}}}\n' for n in ids).encode())
        self.written += count

    def check(self):
        self.seen += self.reader.ids()
        assert (sorted(self.seen), self.reader.rejects) == (list(range(self.written)), [])

    def named(self, suffix):
        return self.file.with_name(self.file.name + suffix)


def packed(file, codec="gzip"):
    return pa.compress(file.read_bytes(), codec, asbytes=True)


def rename_then_compress(log, suffix=".1", ending=".gz", codec="gzip"):
    log.write(2)
    rotated = log.file.rename(log.named(suffix))
    log.write(1)
    log.check()
    log.write(2, rotated)
    log.check()
    log.write(1, rotated)
    data = packed(rotated, codec)
    append(log.named(suffix + ending), data[:-9])
    log.check()
    append(log.named(suffix + ending), data[-9:])
    log.check()
    rotated.unlink()
    log.check()
    log.named(suffix + ending).rename(log.named(".2" + ending))


def date_then_zstd(log):
    rename_then_compress(log, "-2024-12-31", ".zst", "zstd")


def two_rotations_unseen(log):
    for suffix in (".2.gz", ".1.gz"):
        log.write(2)
        log.named(suffix).write_bytes(packed(log.file))
        log.file.unlink()


def copytruncate(log):
    log.write(2)
    shutil.copy(log.file, log.named(".1"))
    log.file.write_bytes(b"")
    log.write(40)


def copytruncate_slowly(log):
    log.write(3)
    data = log.file.read_bytes()
    append(log.named(".1"), data[: len(data) // 2])
    log.check()
    append(log.named(".1"), data[len(data) // 2 :])
    log.check()
    log.write(2)  # These are read, and are in no copy.
    log.check()
    log.file.write_bytes(b"")
    log.check()
    log.named(".1.gz").write_bytes(packed(log.named(".1")))
    log.named(".1").unlink()


ROTATIONS = [
    rename_then_compress,
    date_then_zstd,
    two_rotations_unseen,
    copytruncate,
    copytruncate_slowly,
]


@pytest.mark.parametrize(
    ("name", "path", "first", "restarts"),
    [("e.jsonl", "", 3, False), ("e.csv", "", 2000, True), ("e.csv", "e.csv", 3, True)],
)
@pytest.mark.parametrize("rotate", ROTATIONS)
def test_rotation_leaves_each_event_read_once(folder, rotate, name, path, first, restarts):
    log = Log(folder / name, Reader(folder / path, folder.parent, restarts))
    log.write(first)
    log.check()
    rotate(log)
    log.check()
    log.write(2)
    log.check()


def test_a_file_that_is_truncated_between_two_blocks_is_not_read_from_its_middle(
    folder, monkeypatch
):
    monkeypatch.setattr(tail, "MAX_RECORD_BYTES", 20_000)
    log = Log(folder / "e.jsonl", Reader(folder, folder.parent))
    log.write(3000)
    log.reader.chunks = iter(tail.Tail(folder, COLUMNS, folder.parent, None, False))
    log.seen = [int(id_) for id_ in next(log.reader.chunks).elements[0]["id"].to_pylist()]
    copytruncate(log)
    log.write(3000)
    log.check()


def test_files_that_only_begin_alike_are_both_read(folder):
    reader, start = Reader(folder, folder.parent), b"id\n" + b"0\n" * 3000
    append(folder / "a.csv", start + b"1\n1\n")
    append(folder / "b.csv", start + b"2\n")
    append(folder / "c.csv", b"id\n3\n")
    append(folder / "d.csv", b"id\n3\n")
    assert reader.ids() == [0] * 3000 + [1, 1] + [0] * 3000 + [2, 3, 3]


def test_a_file_that_is_delivered_again_is_reported_and_not_read_again(folder, caplog):
    log = Log(folder / "e.csv", Reader(folder, folder.parent))
    log.write(2000)
    log.check()
    shutil.copy(log.file, folder / "again.csv")
    log.check()
    assert "again.csv begins with what was read from" in caplog.text


def test_an_edited_file_is_reported_and_not_read_again(folder, caplog):
    log = Log(folder / "e.csv", Reader(folder, folder.parent))
    log.write(30)
    log.check()
    log.file.write_text(log.file.read_text().replace("25", "52") + "30\n")
    assert log.reader.ids() == [30]
    assert "e.csv was edited" in caplog.text


def test_a_file_that_begins_anew_is_reported_unless_it_was_rotated(folder, caplog):
    log = Log(folder / "e.csv", Reader(folder, folder.parent))
    log.write(3)
    log.check()
    log.file.write_bytes(b"")
    log.write(3)
    log.check()
    assert caplog.text.count("begins anew") == 1
    copytruncate(log)
    log.check()
    assert caplog.text.count("begins anew") == 1


def test_a_glob_leaves_out_what_was_rotated_before_the_run(folder):
    (folder / "day" / "_temporary").mkdir(parents=True)
    for name, id_ in {"a.csv.1": 1, "a.csv": 2, "day/b.csv": 3, "c.tsv": 4, ".d.csv": 5}.items():
        (folder / name).write_text(f"id\n{id_}\n")
    reader = Reader(folder / "**" / "*.csv", folder.parent, restarts=True)
    assert reader.ids() == [2, 3]
    (folder / "a.csv.2.gz").write_bytes(packed(folder / "a.csv.1"))
    assert reader.ids() == []
    assert [Path(reject.source).name for reject in reader.rejects] == ["a.csv.1", "a.csv.2.gz"]


@pytest.mark.parametrize("restarts", [False, True])
def test_other_files_are_reported_once_and_reading_goes_on(folder, monkeypatch, restarts):
    reader = Reader(folder, folder.parent, restarts)
    (folder / "README.txt").write_text("Events land here.\n")
    pq.write_table(pa.table({"id": ["1"]}), folder / "part.parquet.tmp")
    assert (reader.ids(), len(reader.rejects)) == ([], 1)
    (folder / "part.parquet.tmp").rename(folder / "part.parquet")
    append(folder / "README.txt", b"Ask us.\n")
    assert reader.ids() == [1]
    monkeypatch.setattr(tail, "_UNFINISHED_SECONDS", 0)
    (folder / "part.parquet").rename(folder / "moved.parquet")
    (folder / "renamed.csv").write_text("key\n2\n")
    (folder / "stuck.csv.tmp").write_text("id\n3\n")
    assert reader.ids() == reader.ids() == []
    names = [Path(reject.source).name for reject in reader.rejects]
    assert names == ["README.txt", "renamed.csv", "stuck.csv.tmp"]
    (folder / "stuck.csv.tmp").rename(folder / "stuck.csv")
    assert reader.ids() == [3]


def test_a_first_table_without_the_columns_is_an_error(folder):
    (folder / "e.csv").write_text("key\n2\n")
    with pytest.raises(InputError, match=r"e\.csv: column 'id' is missing"):
        Reader(folder, folder.parent).read()


def test_a_catalogue_that_is_replaced_is_read_again(folder, caplog):
    reader = Reader(folder / "items.csv", folder.parent, rereads=True)
    for middle in (1, 2, 1):
        ids = [0] * 3000 + [middle] + [0] * 3000
        (folder / "new").write_text("id\n" + "".join(f"{id_}\n" for id_ in ids))
        (folder / "new").replace(folder / "items.csv")
        assert reader.ids() == ids
    append(folder / "items.csv", b"7\n")
    assert reader.ids() == [7]
    assert caplog.text.count("An item that it leaves out is still served") == 2


def test_a_position_of_the_first_release_is_gone_on_from(folder):
    def mark(name, rows=0):
        with (folder / name).open("rb") as stream:
            size = stream.seek(0, 2)
            return [size, marks.digest_at(stream, size), rows]

    for name, id_ in {"a.csv": 1, "b.csv": 2, "moved.csv": 3}.items():
        (folder / name).write_text(f"id\n{id_}\n")
    (folder / "c.csv.gz").write_bytes(gzip.compress(b"id\n4\n"))
    (folder / "d.csv.gz").write_bytes(gzip.compress(b"id\n5\n6\n"))
    known = {"a.csv": mark("a.csv"), "b.csv": mark("b.csv"), "c.csv.gz": mark("c.csv.gz", 1)}
    known = {str(folder / name): m for name, m in (known | {"d.csv.gz": [0, "", 1]}).items()}
    reader = Reader(folder, folder.parent, restarts=True)
    reader.position = {"files": known, "departed": [mark("moved.csv")]}
    append(folder / "a.csv", b"7\n")
    (folder / "b.csv.1.gz").write_bytes(packed(folder / "b.csv"))
    (folder / "b.csv").unlink()
    assert (reader.ids(), reader.ids(), reader.rejects) == ([7, 6], [], [])


def test_old_files_add_no_work_and_are_still_watched(folder, monkeypatch):
    for number in range(600):
        (folder / f"{number}.csv").write_text("id\n")
        os.utime(folder / f"{number}.csv", (number, number))
    os.utime(folder, (0, 0))
    log = Log(folder / "599.csv", Reader(folder, folder.parent))
    log.check()
    for name in ("_RECENT", "_OTHERS"):
        monkeypatch.setattr(watching, name, 8)
    log.check()
    calls, stat, scandir = [], os.stat, os.scandir
    log.write(1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", lambda *a, **k: calls.append(1) or stat(*a, **k))
        patch.setattr(os, "scandir", lambda path: calls.append(600) or scandir(path))
        log.check()
    assert sum(calls) < 60 and len(json.dumps(log.reader.step)) < 500
    log.write(1, folder / "new.csv")
    log.check()
    log.write(1, folder / "0.csv")
    assert [id_ for _ in range(100) for id_ in log.reader.ids()] == [2]


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("log.jsonl", [b'{"id": 7', b"7,a", b"[7]", b'{"id":"\xff"}', b'{"id":7,"id":7}']),
        ("log.csv", [b"7", b'7,"a"b', b"7,\xff", b"7,a,b"]),
    ],
)
def test_a_flood_of_bad_lines_costs_a_few_calls_of_duckdb(folder, monkeypatch, name, bad):
    header, good = (b"id,note\n", b"1,a\n") if "csv" in name else (b"", b'{"id":1,"note":"a"}\n')
    append(folder / name, header + b"".join(good + line + b"\n" for line in bad) * 200)
    calls, connect = [], database.connect
    for module in (database, parts):
        monkeypatch.setattr(module, "connect", lambda: calls.append(1) or connect())
    reader = Reader(folder, folder.parent)
    assert len(reader.read()) == len(reader.rejects) == 200 * len(bad)
    assert len(calls) <= 5


@pytest.mark.parametrize("name", ["part.parquet", "part.csv.gz"])
def test_a_whole_file_waits_until_it_is_complete(folder, name):
    pq.write_table(pa.table({"id": ["1", "2"]}), folder.parent / "part.parquet")
    (folder.parent / "part.csv.gz").write_bytes(gzip.compress(b"id\n1\n2\n"))
    data, reader = (folder.parent / name).read_bytes(), Reader(folder, folder.parent)
    append(folder / name, data[:-12])
    assert reader.read() == []
    append(folder / name, data[-12:])
    assert (reader.read(), reader.read(), reader.rejects) == ([("1",), ("2",)], [], [])


def test_a_parquet_file_that_is_finished_as_it_is_opened_is_read_once(folder, monkeypatch):
    pq.write_table(pa.table({"id": ["1", "2"]}), folder.parent / "whole")
    content, open_part = (folder.parent / "whole").read_bytes(), parts.open_part
    (folder / "part.parquet").write_bytes(content[:20])

    def finishing(file, *arguments):
        append(file, content[file.stat().st_size :])
        return open_part(file, *arguments)

    monkeypatch.setattr(parts, "open_part", finishing)
    reader = Reader(folder, folder.parent, restarts=True)
    assert reader.ids() + reader.ids() == [1, 2]
