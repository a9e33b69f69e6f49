"""`recommend` on a model of the user's own, against NumPy over every item."""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jmemlayer as jml
from jmemlayer import deltas, serving

COUNT, DIM, ID_BYTES = 3000, 4, 24
ODD = ["007", "-1", "0", str(2**64 - 2), "naïve 猫", "x" * ID_BYTES, "=1+1"]
NAMES = ODD + [f"sku-{i}" for i in range(COUNT - len(ODD))]
RNG = np.random.default_rng(0)
# Whole numbers, with 127 among them, are exact in int8.
ROWS = np.float32(np.c_[RNG.integers(-127, 128, (COUNT, DIM - 1)), np.full(COUNT, 127)])
BONUS = RNG.integers(50, size=COUNT)
TASTE = np.float32([3, -2, 127, 0])
USER = {"user": [5]}


def query(model, inputs):
    taste = model.users.read(inputs["user"]).rows * model.only_for_query[...]
    return jnp.stack([taste, -taste], axis=1)


def score(model, inputs):
    match = (model.cache.read(inputs["item"]).rows * model.users.read(inputs["user"]).rows).sum(1)
    bonus = inputs["bonus"] * inputs["boost"] * model.weight[...]
    return {"like": match + bonus, "dislike": bonus - match}


def candidates(ids, features):
    return {"item": ids, "bonus": features[:, 0].words[:, 0].astype(jnp.float32)}


RETRIEVAL = serving.Retrieval("cache", query, candidates, ("like", "dislike"), ID_BYTES)


def write(model, names, rows, bonus):
    features = jml.concatenate([jml.int64(bonus[:, None]), serving.spell_ids(names, ID_BYTES)], 1)
    jml.committing(lambda m: m.cache.write(serving.encode_ids(names), rows, features))(model)


def publisher(model, retrieval=RETRIEVAL):
    ones = np.ones(2, np.float32)
    example = {"user": jml.int64([5]), "item": jml.int64([1, 2]), "bonus": ones, "boost": ones}
    return serving.Publisher(
        model, score, example, per_request=["user"], defaults={"boost": 2}, retrieval=retrieval
    )


@pytest.fixture(scope="module")
def model():
    model = nnx.Dict(
        cache=jml.MemoryLayer(2 * COUNT, DIM, num_features=1 + ID_BYTES // 8),
        users=jml.MemoryLayer(8, DIM),
        weight=nnx.Param(jnp.float32(10)),
        only_for_query=nnx.Param(jnp.float32(1)),
    )
    write(model, NAMES, ROWS, BONUS)
    jml.committing(lambda m: m.users.write(jml.int64([5]), TASTE[None]))(model)
    return model


@pytest.fixture(scope="module")
def published(model, tmp_path_factory):
    each = publisher(model)
    each.write(path := tmp_path_factory.mktemp("recommending"), each.freeze(model))
    return path, each


@pytest.fixture(scope="module")
def predictor(published):
    return serving.Predictor.load(published[0])


def assert_best(best, k, sign=1, excluded=()):
    scores = dict(zip(NAMES, sign * ROWS @ TASTE + 20 * BONUS, strict=True))
    wanted = sorted((score for name, score in scores.items() if name not in excluded), reverse=True)
    got = best.outputs["like" if sign > 0 else "dislike"]
    assert got.tolist() == wanted[:k] == [scores[name] for name in best.items]
    assert best.ids.tolist() == np.asarray(serving.encode_ids(best.items)).tolist()
    assert len(set(best.items) - set(excluded)) == len(best.items)


@pytest.mark.slow
def test_the_full_score_ranks_the_shortlist(predictor):
    best = predictor.recommend(USER)
    assert_best(best, 10)
    assert set(best.items) != {NAMES[i] for i in np.argsort(-ROWS @ TASTE)[:10]}
    assert_best(predictor.recommend(USER, 100, by="dislike"), 100, sign=-1)


def test_exclusions_leave_the_rest_and_ids_come_back_as_written(predictor):
    best = predictor.recommend(USER, 1000, exclude=NAMES[len(ODD) :])
    assert sorted(best.items) == sorted(ODD)
    seen = set(predictor.recommend(USER, 30).items)
    assert_best(predictor.recommend(USER, exclude=seen), 10, excluded=seen)


@pytest.mark.slow
def test_on_a_mesh(published):
    mesh = jax.make_mesh((2,), ("devices",))
    assert_best(serving.Predictor.load(published[0], mesh=mesh).recommend(USER), 10)


def test_deltas_add_and_delete_items_and_move_the_query(model, published):
    predictor, model = serving.Predictor.load(published[0]), nnx.clone(model)
    capture = deltas.Capture(model, parameters=published[1].parameters(model))

    def streamed():
        capture.observe(model, published[1].parameters(model))
        for delta in capture.cut():
            predictor.apply(delta)
        return predictor.recommend(USER, 2).items.tolist()

    first, second = streamed()
    write(model, ["new"], np.float32([[0, 0, 1000, 0]]), np.array([0]))
    model.cache.delete(serving.encode_ids([first]))
    assert streamed() == ["new", second]
    model.only_for_query[...] = -1
    assert not {"new", second} & set(streamed())
    capture.close()


@pytest.mark.parametrize(
    ("inputs", "options", "error"),
    [
        (USER, {"k": 0}, "k must be an integer from 1 to 1,024"),
        (USER, {"k": 1025}, "k must be"),
        (USER, {"by": "click"}, r"one of \['like', 'dislike'\]"),
        (USER, {"exclude": np.arange(16385)}, "at most 16,384"),
        (USER, {"exclude": ["a", ""]}, "exclude: an empty cell is not an ID"),
        ({"user": [5, 6]}, {}, "'user' must have one row"),
        (USER | {"item": [1]}, {}, "'item' is unknown"),
    ],
)
def test_a_bad_request_is_refused(predictor, inputs, options, error):
    with pytest.raises(ValueError, match=error):
        predictor.recommend(inputs, **options)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"table": "memory"}, r"one of \['cache', 'users'\]"),
        ({"query": lambda model, inputs: jnp.ones(DIM)}, r"shape \(1, 4\) or \(1, 2, 4\)"),
        ({"labels": ("like", "share")}, "must name outputs"),
        ({"id_bytes": 40}, "takes 5 features, and 'cache' has 4"),
        ({"candidates": None}, "a search gives only its ID"),
        ({"candidates": lambda ids, _: {"item": ids, "bonus": ids}}, "'bonus' as float32"),
    ],
)
def test_a_bad_retrieval_is_refused_at_publishing(model, change, error):
    with pytest.raises(ValueError, match=error):
        publisher(model, dataclasses.replace(RETRIEVAL, **change))


@pytest.mark.parametrize("name", ["x" * (ID_BYTES + 1), "猫" * 9, "a\0"])
def test_an_id_is_never_cut_short(name):
    with pytest.raises(ValueError, match="longer than 24 bytes, or has a NUL"):
        serving.spell_ids([name], ID_BYTES)


def test_an_old_artifact_says_that_it_cannot_recommend():
    old = serving.Predictor.load(Path(__file__).parent.parent / "formats/version1/artifact")
    with pytest.raises(ValueError, match=r"cannot recommend.*retrieval=serving.Retrieval"):
        old.recommend({})


def test_the_stored_sample_recommends_and_has_its_defaults():
    """It is the model of docs/recommending.md, with defaults for `taste` and `in_stock`."""
    folder = Path(__file__).parent.parent / "formats/version2/artifact_that_recommends"
    predictor = serving.Predictor.load(folder)
    assert predictor.recommend({"taste": [[1, 0]]}).items.tolist() == ["tent", "map", "stove"]
    assert predictor.recommend({}, 1).items.tolist() == ["map"]
