import dataclasses
import datetime
import json
import time
from decimal import Decimal

import jax
import numpy as np
import pyarrow as pa
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from jmemlayer.serving.encoding import memo
from jmemlayer.serving.encoding.cells import CellError, as_numbers
from jmemlayer.serving.encoding.features import Encoding, Feature
from jmemlayer.serving.id_rules import parse_ids

ENCODING = Encoding(
    "user",
    "item",
    context=(Feature("tab"), Feature("price", "number", edges=(0.1, 5.0))),
    always_on=(Feature("tags", "list", length=3),),
    labels=("click",),
)


VECTOR = Feature("place", "vector", length=2, center=(1.0, 1.0), scale=2.0)
REMEMBERING = (
    Feature("city", fold_case=True),
    Feature("tags", "list", length=3),
    Feature("seen", "list", length=3, split_at_spaces=True),
)


def keys(values):
    return parse_ids(values).keys.view(np.uint64).tolist()


def tokens(feature, values):
    ids, weights = feature.tokenize(values)
    return [row[mask].tolist() for row, mask in zip(ids, weights > 0, strict=True)]


@pytest.mark.parametrize(
    "values",
    [
        [720],
        [720.0],
        ["720"],
        [" 720.00 "],
        ["720,0"],
        ["7.2E+02"],
        [b"720"],
        np.array([720], np.int16),
        np.array([720], np.float32),
        np.array(["720"]),
        np.array([b"720"], object),
        pa.array([Decimal("720.0")]),
        pa.chunked_array([["720"]]),
        pa.array(["720"], pa.large_string()).dictionary_encode(),
    ],
)
def test_an_id_is_the_same_however_it_is_written(values):
    assert keys(values) == [720]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.integers(-(2**63), 2**64 - 1), max_size=5))
def test_integers_keep_every_bit(integers):
    expected = [value % 2**64 for value in integers]
    assert keys(integers) == expected
    assert keys([str(value) for value in integers]) == expected
    assert keys([f"{value}.0" for value in integers]) == expected
    assert keys([*integers, 720.0, None])[:-2] == expected
    assert keys([*integers, "text"])[:-1] == expected


@pytest.mark.parametrize(
    "text", ["a", "007", "0x10", "12e45", "1.5", "1,000", "Köln", str(2**64), str(-(2**63) - 1)]
)
def test_other_text_is_hashed(text):
    assert keys([text]) == keys(["5", text])[1:] == [xxhash.xxh3_64_intdigest(text.encode())]


def test_the_hash_is_that_of_the_format():
    assert keys(["a"]) == [0xE6C632B61E964E1F]


@pytest.mark.parametrize(
    "values",
    [["1", "1.2E+18"], ["1", "1,23457E+11"], [1, 1.2e18], ["a", 2.0**53], np.float32([1, 2**24])],
)
def test_a_rounded_id_is_refused(values):
    with pytest.raises(CellError, match="rounded") as caught:
        parse_ids(values)
    assert caught.value.row == 1


def test_a_request_has_plain_numbers():
    numbers = as_numbers(["1234.5", " 1.2345E+3", "True", "n/a", "1,5", None])
    np.testing.assert_array_equal(numbers, [1234.5, 1234.5, 1] + [np.nan] * 3)


def test_a_feature_of_version_1_keeps_its_rules():
    stored = {"name": "price", "kind": "number", "edges": [5, 1234, 1235], "length": 1}
    old = Feature.from_json(stored)
    written = ["1234,5", "1,234.5", "1.234,5", "1\u00a0234,5"]
    assert tokens(old, written) == tokens(old, [1234.5] * 4)
    assert tokens(old, ["Free"]) != tokens(old, ["free"])
    assert Feature.from_json(dataclasses.asdict(old)) == old


def test_a_list_is_the_same_however_it_is_written():
    feature = Feature("tags", "list", length=3)
    expected = [[token for (token,) in tokens(Feature("tags"), [12, 39])]]
    forms = (["12,39"], ["12|39"], ["[12, 39]"], ['["12", "39"]'], [[12, 39]], np.array([[12, 39]]))
    for values in (*forms, pa.array([[1], [12.0, None, 39.0]])[1:]):
        assert tokens(feature, values) == expected
    _, weights = feature.tokenize(["1,2,3,4", None, "[]", "5"])
    np.testing.assert_allclose(weights, [[1 / 3] * 3, [0] * 3, [0] * 3, [1, 0, 0]])


def test_numbers_share_a_token_within_a_bin():
    feature = Feature("price", "number", edges=(0.1, 5.0))
    low, edge, middle, same, high, text, empty = tokens(feature, [-1, 0.1, 1, "4.5", 1e99, "x", ""])
    assert low == edge == tokens(feature, np.float32([0.1]))[0]
    assert middle == same == tokens(feature, np.array([3]))[0]
    assert len({*low, *middle, *high, *text}) == 4
    assert empty == []


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Paris, PARIS: what's on?", "paris paris what s on"),
        ("Große ΟΔΟΣ ﬁve 😀", "grosse οδος five"),
        ("東京タワー、iPhone15の夜", "東京 京タ タワ ワー iphone15 の夜"),
        ("हिन्दी भाषा 夜", "हिन्दी भाषा 夜"),
        ("?!", ""),
    ],
)
def test_a_text_has_a_token_for_each_word(text, words):
    feature = Feature("title", "text", length=8)
    each = tokens(feature, words.split())
    assert all(len(own) == 1 for own in each) and len({*map(tuple, each)}) == len({*words.split()})
    assert tokens(feature, [None, text, "x"])[:2] == [[], [token for (token,) in each]]


def test_a_word_has_the_key_of_the_format():
    feature = Feature("title", "text")
    factors = [xxhash.xxh3_64_intdigest(f"letter:{place}".encode()) | 1 for place in range(2)]
    key = (ord("o") * factors[0] + ord("k") * factors[1]) % 2**64
    assert (feature.tokenize(["OK"])[0] ^ feature.salt).view(np.uint64).item() == key


@pytest.mark.parametrize(
    "values",
    [
        *(["[3, 5.0]"], ["3 5"], ["[ 3.\n 5e0]"], ["{3,5}"], ["3;5"], ['["3", "5"]'], [[3, 5]]),
        *(np.float32([[3, 5]]), jax.numpy.array([[3.0, 5]]), pa.array([[0.0], [3, 5]])[1:]),
    ],
)
def test_a_vector_is_the_same_however_it_is_written(values):
    encoded = VECTOR.encode(values)
    assert (encoded["values"].tolist(), encoded["weights"].tolist()) == ([[1, 2]], [[1]])


def test_missing_numbers_are_average_and_a_missing_vector_is_unknown():
    encoded = VECTOR.encode(["[3, null]", "inf,5", "3,", "[nan, nan]", "[]", None])
    assert encoded["values"].tolist() == [[1, 0], [0, 2], [1, 0]] + [[0, 0]] * 3
    assert encoded["weights"].ravel().tolist() == [1, 1, 1, 0, 0, 0]
    left_out = Encoding("user", "item", always_on=(VECTOR,)).example()["place"]
    assert left_out["values"].tolist() == [[0, 0]] * 2


AWKWARD = [*'aB7 ,|;\n\0[]"ß，', "null", "True", "0", ".0", "-", "E+2", "e+18", "sku"]  # noqa: RUF001
AWKWARD_CELLS = st.lists(st.lists(st.sampled_from(AWKWARD), max_size=4).map("".join), max_size=4)


def outcome(read, values):
    try:
        return [np.asarray(part).tolist() for part in read(values)]
    except CellError as error:
        return error.row, error.cause


@settings(derandomize=True, max_examples=120, deadline=None)
@given(AWKWARD_CELLS)
def test_a_request_is_read_as_a_file_is(texts):
    """Python strings take shortcuts, and the null keeps the Arrow column from taking any."""
    column = pa.array([*texts, None], pa.string())
    readers = [lambda values: parse_ids(values)[:3], *(f.tokenize for f in REMEMBERING)]
    for read in readers:
        expected = outcome(lambda values, read=read: [x[:-1] for x in read(values)], column)
        assert outcome(read, texts) == outcome(read, column[:-1]) == expected


def test_remembered_values_are_bounded(monkeypatch):
    monkeypatch.setattr(memo, "_MOST_ENTRIES", 20)
    feature = Feature("tags", "list", length=2)
    for start in range(0, 100, 5):
        texts = [f"a{i}|b{i}" for i in range(start, start + 10)]
        assert tokens(feature, texts) == tokens(feature, pa.array(texts))
        assert len(feature._memo._tokens) <= 40


def test_tokens_differ_between_columns_and_not_between_spellings():
    assert tokens(Feature("a"), [1]) != tokens(Feature("b"), [1])
    assert tokens(Feature("Is Live"), [True, "o\u0308"]) == tokens(Feature("is_live"), [1, "ö"])


def test_a_request_has_one_row_of_context_and_pairs_have_many():
    request = ENCODING.encode({"user": ["u"], "item": [1, 2], "tab": [3]})
    assert request["user"].shape == (1,)
    assert request["tab"]["weights"].tolist() == [[1]]
    assert request["price"]["weights"].tolist() == [[0]]
    assert request["tags"]["weights"].tolist() == [[0, 0, 0]] * 2
    pairs = ENCODING.encode({"user": ["u", "v"], "item": [1, 2], "tab": [3]})
    assert {len(leaf) for leaf in jax.tree.leaves(pairs)} == {2}
    empty = ENCODING.encode({"user": ["u"], "item": [], "tags": []})
    assert empty["tags"]["weights"].shape == (0, 3)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"user": [1]}, "'item' is required"),
        ({"user": [1], "item": [1], "tag": [1]}, "unknown column 'tag'"),
        ({"user": [1, 2], "item": [1, 2, 3]}, "'user' has 2 values"),
        ({"user": [1], "item": [1, 2, 3], "tags": [1, 2]}, "'tags' has 2 values, not 3"),
        ({"user": [1], "item": [1, None]}, "column 'item', row 2: an empty cell"),
        ({"user": [1], "item": [1, 2, 3], "tags": ["1", "1", "2,1E+18"]}, "'tags', row 3"),
    ],
)
def test_a_bad_request_is_explained(columns, message):
    with pytest.raises(ValueError, match=message):
        ENCODING.encode(columns)


NOON = datetime.datetime(2024, 3, 1, 12, tzinfo=datetime.UTC)
TIMED = dataclasses.replace(ENCODING, time="at", default_time=5)


@pytest.mark.parametrize(
    "value",
    [
        *(int(NOON.timestamp()) * 1000**power for power in range(4)),
        *(NOON, NOON.timestamp(), "1709294400", "2024-03-01 12:00", "2024-03-01T13:00:00+01:00"),
        "2024-03-01T12:00:00.000000400Z",
    ],
)
def test_a_time_is_the_same_however_it_is_written(value):
    inputs = TIMED.encode({"user": [1, 2], "item": [1, 2], "at": [value, None]})
    assert np.asarray(inputs["at"]).tolist() == [NOON.timestamp() * 1e6, 5]


def test_a_request_without_a_time_gets_the_default_or_the_present():
    assert "at" in TIMED.per_request and np.asarray(TIMED.example()["at"]).tolist() == [5]
    live, before = dataclasses.replace(TIMED, default_time=None), time.time_ns() // 1000
    assert before <= np.asarray(live.encode_request({"user": [1]})["at"])[0] <= time.time() * 1e6
    assert Encoding.from_json(TIMED.to_json()) == TIMED


def test_a_bad_time_is_named():
    times = ["2024-03-01", "", "2024-02-30", "soon"]
    with pytest.raises(ValueError, match="column 'at', row 3: '2024-02-30' is not a time"):
        TIMED.encode({"user": [1] * 4, "item": [1] * 4, "at": times})


def test_json_round_trip():
    assert Encoding.from_json(json.loads(json.dumps(ENCODING.to_json()))) == ENCODING


@pytest.mark.parametrize(
    "damage",
    [
        {"format_version": 3},
        {"default_time": "noon"},
        {"time": "user"},
        {"user": 5},
        {"item": "user"},
        {"context": [{"name": "a"}]},
        {"context": [{"name": "a", "kind": "number", "edges": [2, 1]}]},
        {"context": [{"name": "a", "kind": "list", "edges": [], "length": 10**12}]},
        {"always_on": None},
    ],
)
def test_damaged_json_is_refused(damage):
    with pytest.raises(ValueError):
        Encoding.from_json(ENCODING.to_json() | damage)
