"""What each kind of column becomes under the defaults."""

import dataclasses
import json
import types

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from jmemlayer.serving.encoding.features import Feature
from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.data.features import fit_feature, inherit
from jmemlayer.trainers.data.revising import OpenColumns
from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.labels import parse_labels
from support import training

FILE = types.SimpleNamespace(path="items.csv", followed=False, may_have_decimal_commas=False)
FOLLOWED = types.SimpleNamespace(**vars(FILE) | {"followed": True})
RNG = np.random.default_rng(0)
WORDS = [a + b + c for a in "bdgkmst" for b in "aeiou" for c in ("n", "rl", "st", "ppe")]
NAMES = [f"{a.title()} {b.title()}" for a, b in RNG.choice(WORDS, (300, 2))]
VECTORS = RNG.normal(3, 0.1, (50, 9)).astype(np.float32)


def phrases(low, high, values=WORDS, between=" ", count=200):
    rng = np.random.default_rng(1)
    return [between.join(rng.choice(values, rng.integers(low, high + 1))) for _ in range(count)]


def fit(cells, name="x", declared=None, source=FILE):
    column = pa.array(cells)
    feature, notes = fit_feature(name, column, [column], source, declared)
    assert Feature.from_json(json.loads(json.dumps(dataclasses.asdict(feature)))) == feature
    return feature, " ".join(notes)


COLUMNS = {
    "text": {
        "titles": phrases(3, 9),
        "short titles": phrases(2, 3),
        "commas": [f"{a}, {b}" for a, b in zip(phrases(2, 3), phrases(3, 5), strict=True)],
        "films": [f"{t}, The (1999)" if len(t) % 4 == 0 else f"{t} (1995)" for t in phrases(1, 4)],
        "repeated titles": phrases(4, 9, count=20) * 50,
        "chinese": phrases(6, 14, list("東京大阪旅行美食天气新闻电影音乐"), ""),
        "thai": phrases(3, 6, ["เที่ยว", "อาหาร", "กรุงเทพ", "ทะเล"], ""),
    },
    "category": {
        "cities": ["New York", "Los Angeles", "Rio de Janeiro"],
        "brands": NAMES[:60] * 5,
        "chinese cities": ["北京市", "上海市", "乌鲁木齐"] * 20,
        "codes": [f"sku-{i}-a-b" for i in range(99)],
        "links": [f"https://example.com/some/long/{word}" for word in WORDS],
        "dates": [f"Wed Apr 27 07:51:{i:02} PDT 2022" for i in range(60)],
    },
    "list": {
        "genres": phrases(1, 4, ["Film Noir", "Science Fiction", "Drama"], "|"),
        "cast": phrases(1, 6, NAMES, ", "),
        "json": [json.dumps(cell.split("|")) for cell in phrases(1, 3, phrases(3, 4), "|")],
        "spaced IDs": phrases(1, 30, [f"N{i}" for i in range(999)]),
        "padded IDs": [[*row, -1, -1] for row in RNG.integers(9999, size=(50, 20)).tolist()],
        "IDs as floats": RNG.integers(9999, size=(50, 20)).astype(float).tolist(),
        "sizes": phrases(1, 4, ["7.5", "8", "8.5"], ","),
    },
    "vector": {
        "floats": list(VECTORS),
        "json": [json.dumps(row) for row in VECTORS.tolist()],
        "numpy": [str(row) for row in VECTORS],
        "spaces": [" ".join(map(str, row)) for row in VECTORS],
        "places": [f"{a:.3f},{b:.3f}" for a, b in VECTORS[:, :2]],
        "int8": RNG.integers(-127, 128, (50, 16)).tolist(),
        "multi-hot": RNG.integers(2, size=(50, 16)).tolist(),
    },
    "number": {"grouped": [f"{i},234.5" for i in range(1, 50)]},
}


@pytest.mark.parametrize(("kind", "case"), [(k, case) for k in COLUMNS for case in COLUMNS[k]])
def test_the_kind_is_told_from_the_cells(kind, case):
    assert fit(COLUMNS[kind][case])[0].kind == kind


@pytest.mark.parametrize(
    ("name", "cells", "declared", "folded"),
    [
        ("city", ["Paris", "Köln"], None, True),
        ("tab", ["t1", "T1", "t2"], None, True),
        ("tags", ["Jazz|Rock", "Pop"], None, True),
        ("x", ["Jazz|Rock", "jazz"], None, True),
        ("author_id", ["ab", "Ab"], None, False),
        ("lastItem", ["Apple"], None, False),
        ("author", [f"U{i}x" for i in range(99)], None, False),
        ("seen", ["Apple|Pear", "Fig"], None, False),
        ("seen", ["aB3|Ab3", *phrases(2, 3, [f"x{i}" for i in range(99)], "|")], "list", False),
        ("city", ["Paris", "paris"], "id", False),
        ("tags", ["a|A"], "ids", False),
    ],
)
def test_letter_case_counts_only_in_ids(name, cells, declared, folded):
    ids, _ = fit(cells, name, declared)[0].tokenize(["Straße", "STRASSE"])
    assert np.array_equal(*ids) == folded


def histories(*lengths):
    return ["|".join(map(str, range(length))) for length in lengths]


@pytest.mark.parametrize(
    ("lengths", "declared", "kept"),
    [
        ([2] * 5000 + [40], None, 40),
        ([2] * 50 + [700], None, 700),
        ([2] * 5000 + [300] * 20 + [900], None, 900),
        ([2] * 5000 + [700], None, 16),
        ([2] * 5000 + [700], "list", 700),
        ([2000] * 3, None, 1024),
    ],
)
def test_lists_are_whole_but_for_lone_outliers(lengths, declared, kept):
    feature, notes = fit(histories(*lengths), declared=declared)
    assert np.count_nonzero(feature.tokenize(histories(lengths[-1]))[1]) == kept
    assert (f"only the first {kept:,} members" in notes) == (kept < lengths[-1])


def test_a_long_list_that_many_events_repeat_is_no_outlier():
    short = [f"1|{i}" for i in range(500)]
    parts = [pa.array([*short, *histories(300)])]
    assert fit_feature("x", short + histories(300) * 9, parts, FILE, None)[0].length == 300


def test_an_earlier_feature_keeps_its_rules_and_may_grow():
    fitted, _ = fit(histories(3, 40), "tags")
    stored = {"name": "tags", "kind": "list", "edges": []}
    short, cut = (Feature.from_json(stored | {"length": length}) for length in (3, 16))
    assert inherit(fitted, [short]) == dataclasses.replace(short, length=40)
    assert inherit(fitted, [cut]) == cut and fitted.fold_case and not cut.fold_case


def test_a_long_description_keeps_its_first_words():
    cells = phrases(300, 900, count=20)
    feature, _ = fit(cells)
    opening = " ".join(cells[0].split()[:128])
    np.testing.assert_array_equal(*feature.tokenize([cells[0], opening])[0])
    assert feature.width == 128


def read_items(folder, file):
    (folder / "log.csv").write_text("user,item,time,click\n1,1,1,0\n1,2,2,1\n")
    data = Data(folder / "log.csv", "user", "item", "time", parse_labels(["click"]), items=file)
    with training.read(data, Settings()) as dataset:
        items = dataset.items
        return items.arrays(items.features[0], np.arange(len(items))), " ".join(dataset.notes)


def write_items(file, vectors):
    if file.suffix == ".parquet":
        pq.write_table(pa.table({"item": range(len(vectors)), "x": vectors}), file)
    elif file.suffix == ".csv":
        text = [None if row is None else str(row) for row in vectors]
        pyarrow.csv.write_csv(pa.table({"item": range(len(vectors)), "x": text}), file)
    else:
        file.write_text(
            "".join(json.dumps({"item": i, "x": x}) + "\n" for i, x in enumerate(vectors))
        )
    return file


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
def test_vectors_are_centred_and_scaled_whatever_the_file(tmp_path, suffix):
    vectors = [*VECTORS.tolist(), None]
    vectors[0][4] = None
    arrays, notes = read_items(tmp_path, write_items(tmp_path / f"items.{suffix}", vectors))
    given = np.array(vectors[:-1], float)
    centred = given - np.nanmean(given, axis=0)
    expected = np.nan_to_num(centred / np.sqrt(np.nanmean(centred**2)))
    np.testing.assert_allclose(arrays["values"], [*expected, [0] * 9], atol=1e-3)
    assert arrays["weights"][:, 0].tolist() == [1] * 50 + [0]
    assert "1 of 50 vectors" in notes


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        ([*VECTORS.tolist(), [0.5] * 8], r"'x', data row 51: .* 9 numbers: it has 8"),
        ([[0.5] * 4097] * 2, "vectors of 4,097 numbers, and the limit is 4,096"),
        ([np.linspace(0, 1, 1001)] * 9, r"'x', data row 1: .*not a number"),  # NumPy prints "...".
    ],
)
def test_bad_vectors_are_refused(tmp_path, vectors, message):
    with pytest.raises(InputError, match=message):
        read_items(tmp_path, write_items(tmp_path / "items.csv", vectors))


def test_one_huge_vector_does_not_flatten_the_others():
    feature, _ = fit([*VECTORS.tolist(), [1e30] * 9])
    assert feature.encode(VECTORS)["values"].std() == pytest.approx(1, abs=0.01)


def follow(*arrivals, keyed=False):
    """The features that a followed column has in turn, as these cells come after an empty start."""
    columns, features, count = OpenColumns(), [fit([None], source=FOLLOWED)[0]], 0
    columns.watch("x", [])
    for cells in arrivals:
        keys = np.arange(count, count := count + len(cells))
        columns.note({"x": pa.array(cells)}, keys if keyed else None)
        features += [feature for feature, _ in columns.revise(features[-1:], FOLLOWED, Settings())]
    return features[1:]


def test_a_followed_list_grows_with_its_histories_and_not_for_one_outlier(caplog):
    arrivals = [(2, 3), (5,), (4,) * 1000, (900,), (20, 30), (31,), (300,) * 10]
    assert [f.length for f in follow(*(histories(*each) for each in arrivals))] == [16, 32, 1024]
    assert caplog.text.count("a list is cut to its first 16 members") == 1


def test_a_followed_vector_is_centred_once_there_are_enough(caplog):
    first = [*VECTORS[:3].tolist(), [0.5] * 8]
    early, settled = follow(first, *([row] for row in VECTORS[3:].tolist()), keyed=True)
    assert (early.kind, early.center, len(settled.center)) == ("vector", (), 9)
    assert "it has 8, so it counts as empty" in caplog.text


def test_followed_titles_become_text_at_once_and_categories_rebuild_nothing():
    titles = phrases(5, 9, count=1200)
    assert [f.length for f in follow(titles[:1], titles[1:9], titles[9:])] == [32, 9]
    assert follow(["Paris"], ["Köln", "PARIS"] * 600) == []
