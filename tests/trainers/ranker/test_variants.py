"""The ranker's variants, and its loss for misses."""

import jax
import numpy as np
import pytest
from flax import nnx

import jmemlayer as jml
from jmemlayer.serving.encoding.features import Encoding, Feature
from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.data.schema import Capacities, Schema
from jmemlayer.trainers.online.batches import StepBatch, TowerBatch
from jmemlayer.trainers.online.harness import Harness, Variant
from jmemlayer.trainers.ranker import head, model

pytestmark = pytest.mark.slow

ENCODING = Encoding("user", "item", always_on=(Feature("author"),), labels=("click",))
IDS = np.arange(64)


def make_batch(items):
    inputs = ENCODING.encode({"user": IDS, "item": items, "author": IDS % 4})
    tokens = {"ids": jml.int64(items[:, None]), "weights": np.ones((64, 1), "f4")}
    towers = TowerBatch(jml.int64(items), tokens, IDS >= 0, IDS < 0)
    return StepBatch(inputs, IDS[:, None] % 4 == 0, IDS >= 0, towers, None)


def harness(variant):
    schema = Schema(ENCODING, (), (), Capacities(128, 0, 256, 128), (0.5,))
    return Harness(model.Ranker, schema, Settings(dim=4), variant=variant)


def step(variant):
    """The ranker after one step on `IDS`, and that step's gradients."""

    @nnx.jit(donate_argnums=0)
    def run(ranker):
        differentiate = jml.value_and_grad(harness(variant).loss, has_aux=True)
        return differentiate(ranker, make_batch(IDS), jax.random.key(0))[1]

    ranker, _ = harness(variant).build()
    return ranker, run(ranker)


@pytest.fixture(scope="module")
def plain():
    return step(Variant(int8=False))


def test_the_loss_for_misses_trains_nothing_that_a_hit_uses(plain, monkeypatch):
    monkeypatch.setattr(head.Head, "miss_loss", lambda *_: 0)
    ranker, grads = step(Variant(int8=False))
    for_misses = nnx.Any(nnx.PathContains("unknown_item"), nnx.PathContains("miss_gain"))
    (ours, rest), (without, rest_without) = (
        nnx.split_state(g, for_misses, ...) for g in (plain[1], grads)
    )
    assert all(np.any(g) for g in jax.tree.leaves(ours))
    assert not any(np.any(g) for g in jax.tree.leaves(without))
    for a, b in zip(jax.tree.leaves(rest), jax.tree.leaves(rest_without), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-6)
    rows = [each.embeddings.table.items().rows for each in (ranker, plain[0])]
    np.testing.assert_allclose(*rows, atol=1e-6)


def test_with_the_hashing_trick_items_share_rows_and_l2_goes_part_of_the_way(plain):
    ranker, _ = step(Variant(hashed=True, l2_rate=0.5))
    strangers = make_batch(IDS + 1000).inputs
    assert not nnx.jit(harness(Variant(int8=False)).serve)(plain[0], strangers)[1].any()
    assert (
        0.2 < nnx.jit(harness(Variant(hashed=True)).serve)(ranker, strangers)[1].mean() < 0.6
    )  # 1 - exp(-64 / 128)
    for table in ("item_memory", "embeddings", "tower_embeddings"):
        assert getattr(ranker, table).table.size < getattr(plain[0], table).table.size
    exact = plain[0].item_memory.table.items().rows
    for row in ranker.item_memory.table.items().rows:
        assert np.isclose(exact, 2 * row).all(axis=1).any()
