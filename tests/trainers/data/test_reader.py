"""Files as people have them must give the training steps the same arrays as a clean file."""

import csv
import dataclasses
import datetime
import gzip
import io
import json

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.data.features import check_numbers
from jmemlayer.trainers.data.sources import Source
from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.labels import parse_labels
from support import training

ITEMS = [2**53 + 1, 2**64 - 1, 720, 0]
ROWS = [
    {
        "user_id": f"#u{i % 5}",
        "item": ITEMS[i % 4],
        "time": 1_700_000_000 + i // 3,
        "click": i % 3 // 2,
        "price": None if i == 7 else i + 0.25,
        "tags": ["12,39,7", "12", None][i % 3],
    }
    for i in range(40)
]
HEADER = "user_id,item,time,click,price,tags\n"


def as_csv(rows=ROWS, separator=",", **changes):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator="\n")
    writer.writerow(rows[0])
    for row in rows:
        writer.writerow(
            changes[k](v) if k in changes and v is not None else v for k, v in row.items()
        )
    return text.getvalue()


def iso(seconds, hours=0):
    zone = datetime.timezone(datetime.timedelta(hours=hours))
    return datetime.datetime.fromtimestamp(seconds, zone).isoformat()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def opened(events, settings=None, **changes):
    data = Data(events, "user_id", "item", "time", parse_labels(["click"]), ("price",), ("tags",))
    return training.read(dataclasses.replace(data, **changes), settings or Settings())


def seen_by_training(events, **changes):
    with opened(events, **changes) as dataset:
        arrays = jax.tree.leaves(list(training.calls(dataset, Settings(batch_size=16))))
        return dataset.log.read(0, 99).time.tolist(), [array.tolist() for array in arrays]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return seen_by_training(write(tmp_path_factory.mktemp("clean") / "log.csv", as_csv()))


def test_events_are_read_exactly_and_in_time_order(tmp_path):
    with opened(write(tmp_path / "log.csv", as_csv(ROWS[::-1]))) as dataset:
        events = dataset.log.read(0, 99)
    assert events.time.tolist() == [row["time"] * 10**6 for row in ROWS]
    read = zip(events.time // 10**6, events.item.view(np.uint64), events.labels[:, 0], strict=True)
    assert sorted(read) == sorted((row["time"], row["item"], row["click"]) for row in ROWS)
    assert (dataset.counts.users.total, dataset.counts.items.total) == (5, 4)


TEXT_VARIANTS = {
    "semicolons.csv": as_csv(separator=";", price=lambda x: str(x).replace(".", ",")),
    "tabs.TSV": as_csv(separator="\t"),
    "colons.dat": as_csv(separator="\t").replace("\t", "::"),
    "windows.csv": "\ufeff" + as_csv().replace("\n", "\r\n"),
    "title.csv": "Clicks,,,,,\n\n" + as_csv(),
    "endings.csv": as_csv().replace("\n#u3", "\r\n#u3").replace("\n#u1", "\r#u1"),
    "title ending.csv": 'On 5" screens\r\n' + as_csv().replace("\n#u3", "\r\n#u3"),
    "wide digits.csv": as_csv(price=lambda x: str(x).replace("5", "\uff15")),
    "blank.csv": as_csv().replace("\n#u3", "\n\n,,,,,\n  \n#u3") + ",,\n",
    "names.csv": as_csv().replace(HEADER, " User ID ,ITEM,Time,Click,price ,tags\n"),
    "columns.csv": as_csv([{"": 1} | dict(reversed(row.items())) for row in ROWS]),
    "shuffled.csv": as_csv(ROWS[1::2] + ROWS[::2]),
    "ms.csv": as_csv(time=lambda t: t * 1000, click=bool),
    "us.csv": as_csv(time=lambda t: t * 10**6, click=float, item=lambda i: f"{i}.0"),
    "iso.csv": as_csv(time=lambda t: iso(t)[:19], click=lambda c: str(bool(c)).lower()),
    "zones.csv": as_csv(time=lambda t: iso(t, t % 5 - 2)),
    "it's [1].csv.gz": gzip.compress(as_csv().encode()),
    "lines.jsonl": "".join(
        json.dumps({k: v for k, v in r.items() if v is not None}) + "\n" for r in ROWS
    ),
}


@pytest.mark.parametrize("name", TEXT_VARIANTS)
def test_text_variants(tmp_path, clean, name):
    assert seen_by_training(write(tmp_path / name, TEXT_VARIANTS[name])) == clean


def test_a_folder_or_glob_of_mixed_parts(tmp_path, clean):
    write(tmp_path / "log/part-1.csv", as_csv(ROWS[:9]))
    write(tmp_path / "log/part-2.csv", "")
    write(tmp_path / "log/_SUCCESS", "done")
    columns = {name: [row[name] for row in ROWS[9:]] for name in ROWS[0]}
    typed = {
        "user_id": pa.array(columns["user_id"], pa.large_string()).dictionary_encode(),
        "item": pa.array(columns["item"], pa.uint64()),
        "time": pa.array(columns["time"], pa.timestamp("s", "Asia/Tokyo")),
        "click": np.array(columns["click"], bool),
        "price": pa.array(columns["price"], pa.float32()),
        "tags": [tags and [int(tag) for tag in tags.split(",")] for tags in columns["tags"]],
    }
    pq.write_table(pa.table(typed), tmp_path / "log/part-0.snappy.parquet")
    assert seen_by_training(tmp_path / "log") == clean
    assert seen_by_training(tmp_path / "log/part-*") == clean


def test_a_long_log_whose_columns_turn_to_text(tmp_path):
    size = 70_000  # More than one batch of the reader.
    lines = [f"1,{i},{size - i},{i % 2},{i}.5,\n" for i in range(size)] + ["1,last,0,1,free,\n"]
    with opened(write(tmp_path / "log.csv", HEADER + "".join(lines))) as dataset:
        assert dataset.log.read(8190, 8200).item.tolist() == [size - i for i in range(8190, 8200)]
        assert dataset.counts.items.total == len(dataset.log) == size + 1
        assert sum(batch.mask.sum() for batch in training.calls(dataset, Settings())) == size + 1


GOOD = "u,1,1700000000,1,2.5,a\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "the file is empty"),
        (HEADER, "has a header and no rows"),
        (HEADER.replace("time", "when") + GOOD, "column 'time' is missing; it has .*'when'"),
        (HEADER.replace("tags", "x") + GOOD, "column 'tags' is missing"),
        (HEADER.replace("tags", "tags,time") + GOOD.replace("a", "a,1"), "'time' appears 2 times"),
        (HEADER + GOOD + "u,1,1700000000\n", "line 3: Expected Number of Columns: 6"),
        ("Title\n" + HEADER + GOOD + "u,1\n", "line 4: Expected Number of Columns: 6"),
        (HEADER + GOOD + "u,1,soon,1,,\n", "column 'time', data row 2: 'soon' is not a time"),
        (HEADER + "u,1,01/02/2024,1,,\n", "column 'time', .*day or the month first"),
        (HEADER + GOOD + "u,1,1700000000000,1,,\n", "not a Unix time in seconds"),
        (HEADER + "u,1,45365.37,1,,\nu,1,45366,1,,\n", "column 'time': .*days since 1900"),
        (HEADER + 'u,1,1,1,999,\nu,1,1,1,"12,045",\n', "'price': '12,045' may have thousands"),
        (HEADER + "u,1,1,1,1.234.567,\n", "'price': '1.234.567' may have thousands"),
        ((HEADER + "u,1,1,1,999,\nu,1,1,1,1.234,\n").replace(",", ";"), "'1.234' may have thou"),
        (HEADER + 'u,999,1,1,,\nu,"1,004",1,1,,\n', "'item', data row 2: '1,004' has thousands"),
        (HEADER + "u,1.2E+18,1,1,,\n", "column 'item', .*rounded"),
        (HEADER + "u,1,1,1,,1.2E+18\n", "column 'tags'.*rounded"),
        (HEADER + f"u,-1,1,1,,\nu,{2**63},1,1,,\n", "column 'item': negative IDs and IDs of 2"),
        (HEADER + "u,,1,1,,\n", "column 'item', data row 1: an empty cell is not an ID"),
        (HEADER + "u,1,1,5,,\n", "column 'click', data row 1: '5' is not 0 or 1"),
        (
            (HEADER + GOOD + "u,1,1,1,2,a\nu,1,1,1,2.5,a\n").replace(",", ";").replace(".", ","),
            "number or a list",
        ),
        ((HEADER + "ü" + GOOD).encode("latin-1"), "not UTF-8"),
        (HEADER + GOOD + 'u,1,1,1,"2,a\n' + GOOD, "line 3: .*quote"),
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, content, message):
    with pytest.raises(InputError, match=message) as caught:
        seen_by_training(write(tmp_path / "log.csv", content))
    assert str(caught.value).startswith(str(tmp_path / "log.csv"))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("name", ["log.parquet", "log.jsonl", "log.csv.gz"])
def test_a_damaged_file_gets_one_line(tmp_path, name):
    with pytest.raises(InputError, match=rf"{name}: cannot be read: [^\n]+$"):
        seen_by_training(write(tmp_path / name, gzip.compress(as_csv().encode())[:-30]))


def test_a_long_compressed_file_that_is_cut_short(tmp_path):
    rows = "".join(f"u,{i},1700000000,1,2.5,a\n" for i in range(200_000))
    cut = gzip.compress((HEADER + rows).encode(), 1)[:-8]  # It ends after a whole row.
    with pytest.raises(InputError, match="cannot be read: Truncated"):
        seen_by_training(write(tmp_path / "log.csv.gz", cut))


def test_column_names_stay_text(tmp_path, clean):
    name = "u\"'); DROP TABLE log; --$path"
    rows = [{name if k == "user_id" else k: v for k, v in row.items()} for row in ROWS]
    assert seen_by_training(write(tmp_path / "log.csv", as_csv(rows)), user=name) == clean


def test_the_catalogue_joins_by_id_and_cycles_through_the_pool(tmp_path):
    rows = [f"{i}.0,a{i % 7}\n" for i in range(700, 730)]
    items = write(tmp_path / "items.csv", "Item,Author\n720,old\n" + "".join(rows))
    events = write(tmp_path / "log.csv", as_csv())
    with opened(events, items=items, always_on=("author",)) as dataset:
        batch = next(training.calls(dataset, Settings(batch_size=16)))
    assert np.asarray(batch.items.ids)[:, 16:].ravel().tolist() == [*range(700, 730), 700, 701]
    listed = np.asarray(batch.inputs["item"]) == 720
    author = batch.inputs["author"]
    expected, _ = dataset.schema.encoding.always_on[0].tokenize([f"a{720 % 7}"])
    assert set(np.asarray(author["ids"])[listed].ravel()) == {expected.item()}
    np.testing.assert_array_equal(author["weights"][..., 0], listed)
    assert dataset.counts.items.total == 33
    assert "lacks 3 of the events' 4 IDs" in dataset.notes[0]
    assert "1 rows repeat an ID" in dataset.notes[1]


def test_item_times_share_the_events_unit_and_keep_items_out_of_the_pool(tmp_path):
    rows = f"720,,{iso(1_700_000_005)}\n8,1700000005000,\n9,1700000006000,\n"
    items = write(tmp_path / "items.csv", "item,From,until\n" + rows)
    flags = {"items": items, "item_time": "from", "retire_time": "until"}
    with opened(write(tmp_path / "log.csv", as_csv()), **flags) as dataset:
        pool = jax.tree.map(
            lambda x: x[:, 16:], next(training.calls(dataset, Settings(batch_size=16))).items
        )
    assert dataset.items.arrival[:2].tolist() == [1_700_000_005 * 10**6, 1_700_000_006 * 10**6]
    assert not dataset.items.features
    assert np.asarray(pool.ids)[pool.mask].tolist() == [720, 8]
    assert pool.pool[pool.mask].tolist() == [True, False]


def test_a_catalogue_that_matches_nothing_is_an_error(tmp_path):
    items = write(tmp_path / "items.csv", "item\n5\n")
    with pytest.raises(InputError, match=r"items\.csv: column 'item' matches none of the events"):
        seen_by_training(write(tmp_path / "log.csv", as_csv()), items=items)


def test_kinds_are_inferred_and_can_be_overridden(tmp_path):
    rows = [
        {
            "item": i,
            "author_id": i,
            "genres": "a|b" if i else "a",
            "height": i % 50,
            "level": i % 3,
            "notes": "x",
            "rating": i / 8,
            "unfilled": None,
            "views": i * 7,
            "zip": i,
        }
        for i in range(100)
    ]
    items = write(tmp_path / "items.csv", as_csv(rows))
    settings = Settings(columns={"ZIP": "category", "notes": "ignore"})
    with opened(write(tmp_path / "log.csv", as_csv()), settings, items=items) as dataset:
        assert {feature.name: feature.kind for feature in dataset.items.features} == {
            "author_id": "category",
            "genres": "list",
            "height": "integer",
            "level": "category",
            "rating": "number",
            "views": "number",
            "zip": "category",
        }


def test_day_numbers_are_refused_beside_dates_but_not_beside_steps(tmp_path):
    flags = {
        "items": write(tmp_path / "items.csv", "item,from\n720,45365\n0,\n"),
        "item_time": "from",
    }
    with pytest.raises(InputError, match=r"items\.csv: column 'from': .*45365 .*days since 1900"):
        seen_by_training(write(tmp_path / "log.csv", as_csv()), **flags)
    steps = as_csv(time=lambda t: t % 100 * 5000)
    with opened(write(tmp_path / "steps.csv", steps), **flags) as dataset:
        assert dataset.items.arrival[1] == 45365 * 10**6


@pytest.mark.parametrize(
    ("cells", "edges"), [("2 1.125", (1.125, 2)), ("1,125 2,500", (1.125, 2.5))]
)
def test_three_decimals_are_not_thousands(tmp_path, cells, edges):
    rows = [row | {"price": cell} for row, cell in zip(ROWS, cells.split(), strict=False)]
    with opened(write(tmp_path / "log.csv", as_csv(rows))) as dataset:
        assert dataset.schema.encoding.context[0].edges == edges


@pytest.mark.parametrize(
    ("cells", "cause"), [(["$5.25", None], "drop its unit"), (["999", "1,250"], "thousands")]
)
def test_numbers_to_score_are_refused_if_they_would_be_misread(tmp_path, cells, cause):
    source = Source(write(tmp_path / "pairs.csv", HEADER), "pairs", (), bool)
    check_numbers("price", ["5.25", "1.250", "free", None], source)
    with pytest.raises(InputError, match=rf"pairs\.csv: column 'price': .*{cause}"):
        check_numbers("price", cells, source)


def test_a_row_of_totals_is_not_an_item(tmp_path):
    items = write(tmp_path / "items.csv", "item,views\n720,5\n0,7\nTotal,12\n\n")
    with pytest.raises(InputError, match=r"items\.csv: column 'item': .*'Total'.*row of totals"):
        seen_by_training(write(tmp_path / "log.csv", as_csv()), items=items)


@pytest.mark.parametrize(
    ("longest", "kind", "length"),
    [(40, None, 40), (1100, "list", 1024)],
)
def test_lists_are_as_long_as_a_row_outside_the_sample_or_are_noted(
    tmp_path, longest, kind, length
):
    cells = ["a|b"] * 100_001
    cells[1] = "|".join(map(str, range(longest)))
    rows = "".join(f"{item},{cell}\n" for item, cell in enumerate(cells))
    items = write(tmp_path / "items.csv", "item,genres\n" + rows)
    settings = Settings(columns={"genres": kind} if kind else {})
    with opened(write(tmp_path / "log.csv", as_csv()), settings, items=items) as dataset:
        assert np.count_nonzero(dataset.items.tokens(dataset.items.features[0], 1)[1]) == length
    noted = f"only the first {length:,} members of a list are used" in "".join(dataset.notes)
    assert noted == (longest > length)


@pytest.mark.parametrize(
    ("form", "noted"), [("${}.50", True), ("{} kg", True), ("{}%", True), ("{}ab", False)]
)
def test_a_quantity_with_its_unit_is_noted(tmp_path, form, noted):
    rows = [row | {"price": form.format(index)} for index, row in enumerate(ROWS)]
    with opened(write(tmp_path / "log.csv", as_csv(rows))) as dataset:
        assert any("'price' is read as categories" in note for note in dataset.notes) == noted


def test_a_log_without_labels_has_only_positives(tmp_path):
    with opened(write(tmp_path / "log.csv", as_csv()), labels=()) as dataset:
        assert dataset.log.read(0, 99).labels.tolist() == [[True]] * len(ROWS)
    assert dataset.schema.positives_only
    assert dataset.schema.encoding.labels == ("score",)
    assert dataset.schema.encoding.time == "time"
    assert dataset.schema.encoding.default_time == ROWS[-1]["time"] * 10**6


def test_a_label_may_be_always_false_but_not_always_true(tmp_path):
    with opened(write(tmp_path / "rare.csv", as_csv(click=lambda _: 0))) as dataset:
        assert not dataset.schema.positives_only
    with pytest.raises(InputError, match=r"true for all 40 events.* leave out --label"):
        seen_by_training(write(tmp_path / "log.csv", as_csv(click=lambda _: 1)))


def test_a_run_of_an_earlier_release_keeps_each_items_last_record_alone(tmp_path):
    """Its checkpoint holds a digest of that catalogue, and would not resume with another."""
    events = write(tmp_path / "events.csv", "u,i,t,y\n1,a,50,1\n2,b,60,0\n")

    def catalogue(items, earlier=None):
        items = write(tmp_path / "items.csv", "i,born,brand\n" + items)
        data = Data(events, "u", "i", "t", parse_labels(["y"]), items=items, item_time="born")
        with training.read(data, Settings(), earlier) as dataset:
            return dataset.schema, dataset.items.describe()

    schema, last_alone = catalogue("b,5,y\na,20,z\n")
    untimed = dataclasses.replace(schema, encoding=dataclasses.replace(schema.encoding, time=None))
    assert catalogue("a,30,x\nb,5,y\na,20,z\n", untimed)[1] == last_alone
    assert catalogue("a,30,x\nb,5,y\na,20,z\n", schema)[1] != last_alone
