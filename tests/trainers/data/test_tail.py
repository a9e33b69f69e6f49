import gzip
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jmemlayer.trainers.data import tail
from jmemlayer.trainers.data.records import among
from jmemlayer.trainers.errors import InputError


class Reader:
    """Each `read` is by a new `Tail` if `restarts`, as after a checkpoint."""

    def __init__(self, path, scratch, restarts=False):
        self.path, self.scratch, self.restarts = path, scratch, restarts
        self.chunks = self.position = None
        self.rejects = []

    def read(self):
        if self.restarts or not self.chunks:
            position = json.loads(json.dumps(self.position))
            self.chunks = iter(
                tail.Tail(self.path, ["id"], among(["id", "note"]), self.scratch, position, False)
            )
        rows = []
        for chunk in iter(self.chunks.__next__, None):
            rows += [
                tuple(r.values()) for batch in chunk.elements for r in batch.columns.to_pylist()
            ]
            self.rejects += chunk.rejects
            self.position = chunk.position
        return rows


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


def test_a_rotated_file_is_not_read_again_and_a_replaced_one_is_refused(folder):
    reader = Reader(folder, folder.parent, restarts=True)
    append(folder / "log.csv", b"id\n1\n")
    assert reader.read() == [("1",)]
    append((folder / "log.csv").rename(folder / "log.csv.1"), b"2\n")
    append(folder / "log.csv", b"id\n3\n")
    assert sorted(reader.read()) == [("2",), ("3",)]
    (folder / "log.csv.1").unlink()
    assert reader.read() == []
    (folder / "log.csv").write_text("id\n4\n5\n")
    with pytest.raises(InputError, match=r"log\.csv: no longer begins with the 5 bytes"):
        reader.read()


@pytest.mark.parametrize("name", ["part.parquet", "part.csv.gz"])
def test_a_whole_file_waits_until_it_is_complete(folder, name):
    pq.write_table(pa.table({"id": ["1", "2"]}), folder.parent / "part.parquet")
    (folder.parent / "part.csv.gz").write_bytes(gzip.compress(b"id\n1\n2\n"))
    data, reader = (folder.parent / name).read_bytes(), Reader(folder, folder.parent)
    append(folder / name, data[:-12])
    assert reader.read() == []
    append(folder / name, data[-12:])
    assert (reader.read(), reader.read(), reader.rejects) == ([("1",), ("2",)], [], [])
