"""An input that has a default may be left out, and then scores as if the default had been sent."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jmemlayer as jml
from jmemlayer import serving
from jmemlayer.serving.encoding.features import Feature

EXAMPLE = {
    "item": jml.int64([1, 2]),
    "author": jml.int64([1, 2]),
    "price": np.zeros((2, 2), np.float32),
    "tags": serving.Jagged(jml.int64([1]), np.array([0, 1, 1]), max_length=3),
    "hour": np.zeros(1, np.int32),
    "history": jml.int64([[1, 2, 3]]),
    "history_mask": np.ones((1, 3), bool),
    "history_ages": np.zeros((1, 3), np.float32),
}
PER_REQUEST = ["hour", "history", "history_mask", "history_ages"]
DEFAULTS = {
    "author": 2**62 + 1,
    "price": [float("nan"), 0.1],
    "tags": [5, 6],
    "hour": 12,
    "history": [],
    "history_ages": [],
}


def echo(model, inputs):
    count = inputs["item"].shape[0]
    shared = {name: inputs[name] for name in ("hour", "history_mask", "history_ages")}
    return {
        "author": inputs["author"].words,
        "price": inputs["price"],
        "tags": jnp.diff(inputs["tags"].offsets),
        **{name: jnp.broadcast_to(x, (count, *x.shape[1:])) for name, x in shared.items()},
    }


def publish(path, defaults):
    serving.publish(path, nnx.Dict(), echo, EXAMPLE, per_request=PER_REQUEST, defaults=defaults)


@pytest.fixture(scope="module")
def predictor(tmp_path_factory):
    publish(path := tmp_path_factory.mktemp("defaults"), DEFAULTS)
    return serving.Predictor.load(path)


def test_what_is_left_out_has_its_default(predictor):
    out = predictor({"item": [7, 8, 9]})
    assert np.asarray(jml.Int64(out["author"])).tolist() == [2**62 + 1] * 3
    np.testing.assert_array_equal(out["price"], np.float32([[np.nan, 0.1]] * 3))
    assert (out["tags"].tolist(), out["hour"].tolist()) == ([2] * 3, [12] * 3)
    assert not out["history_mask"].any()
    assert {t.name for t in predictor.manifest.inputs} - predictor.manifest.optional == {"item"}


def test_what_is_sent_replaces_the_default(predictor):
    tags = serving.Jagged(jml.int64([4]), np.array([0, 1]))
    out = predictor({"item": [7], "hour": [3], "tags": tags, "history": [4, 5]})
    assert (out["hour"].tolist(), out["tags"].tolist()) == ([3], [1])
    assert out["history_mask"].tolist() == [[True, True, False]]


@pytest.mark.parametrize(
    ("inputs", "error"),
    [
        ({"hour": [3]}, "'item' is missing"),
        ({"item": [7], "huor": [3]}, "'huor' is unknown"),
        ({"item": [7], "history_mask": [[True] * 3]}, "'history' is missing"),
        ({"item": [7], "tags": {"ids": [4]}}, "'tags/offsets' is missing"),
    ],
)
def test_a_default_hides_no_mistake(predictor, inputs, error):
    with pytest.raises(ValueError, match=error):
        predictor(inputs)


@pytest.mark.parametrize(
    ("defaults", "error"),
    [
        ({"prize": 1}, "'prize', which is not one of the inputs"),
        ({"price": [1, 2, 3]}, "'price' must have shape"),
        ({"hour": 0.5}, "'hour' has values that do not fit"),
        ({"tags": [1, 2, 3, 4]}, "max_length is 3"),
        (DEFAULTS | {"item": 0}, "at least one input"),
    ],
)
def test_a_bad_default_is_refused_at_publishing(tmp_path, defaults, error):
    with pytest.raises(ValueError, match=error):
        publish(tmp_path, defaults)


def test_a_model_that_gains_a_column_takes_requests_that_were_encoded_without_it(tmp_path):
    old = serving.Encoding("user", "item")
    new = serving.Encoding("user", "item", (Feature("tab"),), (Feature("tags", "list", length=2),))

    def known(model, inputs):
        return inputs["tab"]["weights"].sum(axis=1) + inputs["tags"]["weights"].sum(axis=1)

    serving.publish(
        tmp_path, nnx.Dict(), known, new.example(), per_request=new.per_request, encoding=new
    )
    predictor, request = serving.Predictor.load(tmp_path), {"user": [1], "item": [2, 3]}
    assert predictor(old.encode(request)).tolist() == [0, 0]
    assert predictor(new.encode(request | {"tab": ["a"], "tags": ["x", ""]})).tolist() == [2, 1]
