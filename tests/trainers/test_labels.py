import pyarrow as pa
import pytest

from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.labels import parse_labels


@pytest.mark.parametrize(
    ("spec", "cells", "expected"),
    [
        ("click", ["1", "0", "True", "false", "1.0"], [1, 0, 1, 0, 1]),
        ("click", ["Yes", " no", "Y", "n", "t", "F"], [1, 0, 1, 0, 1, 0]),
        ("vote==-1", ["-1", "1", "-1.0"], [1, 0, 1]),
        ("rating >= 7.5", ["7", "7,5", "10"], [0, 1, 1]),
        ("share>0.1", pa.array([0.1, 0.2], pa.float32()), [0, 1]),
        ("seen==true", [True, False], [1, 0]),
        ("event!='page view'", ["page view", " buy"], [0, 1]),
    ],
)
def test_labels(spec, cells, expected):
    (label,) = parse_labels([spec])
    assert label.read(pa.array(cells)).tolist() == expected


def test_labels_are_named_after_their_column_unless_they_share_it():
    labels = parse_labels(["vote==1", "rating >= 8", "rating<3"])
    assert [label.name for label in labels] == ["vote", "rating>=8", "rating<3"]


@pytest.mark.parametrize("specs", [["a=1"], ["1<a<3"], ["a>b"], ["a=="], ["a>1", "a > 1.0"]])
def test_bad_specs(specs):
    with pytest.raises(InputError):
        parse_labels(specs)


@pytest.mark.parametrize(
    ("cell", "advice"), [("5", "'y>=1'"), ("buy", "'y==buy'"), (None, "give every event a label")]
)
def test_a_cell_that_is_no_label_gets_advice_that_applies(cell, advice):
    with pytest.raises(ValueError, match=advice):
        parse_labels(["y"])[0].read(pa.array(["1", cell]))
