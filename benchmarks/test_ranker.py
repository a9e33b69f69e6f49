"""The reference ranker's training step beside the same model on TorchRec and FBGEMM.

Ours also scores each batch as it would be served, which the peers are spared. Neither side has
items' ages or users' histories.
"""

import dataclasses

import jax
import numpy as np
import pytest
from workloads import measure

from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.synthetic import Feed
from support import training

pytest.importorskip("torchrec", reason="benchmarks/run installs the peers")
import peer_ranker


@pytest.fixture(scope="module", params=[256, 4096])
def trained(request, tmp_path_factory):
    """A trainer that has seen every ID, since FBGEMM cannot add one; and whole dispatches."""
    settings = Settings(batch_size=request.param, history=0)
    feed = Feed(300_000, users=100_000, items=100_000, authors=5_000)
    data = dataclasses.replace(feed.write(tmp_path_factory.mktemp("feed")), item_time=None)
    with training.read(data, settings) as dataset:
        trainer = training.new_trainer(dataset.schema, settings)
        dispatches = list(training.calls(dataset, settings))
    for dispatch in dispatches:
        trainer.train(dispatch)
    return trainer, settings, [dispatch for dispatch in dispatches if dispatch.mask.all()][-4:]


@pytest.mark.parametrize("side", ["jmemlayer", "TorchRec", "FBGEMM"])
def test_training_steps(benchmark, trained, side):
    trainer, settings, dispatches = trained
    steps, size = dispatches[0].mask.shape
    benchmark.group = f"reference ranker: {steps} steps of {size}"
    benchmark.extra_info.update(side=side, ids=steps * size)
    if side == "jmemlayer":
        inputs = jax.device_put(dispatches)
        measure(benchmark, lambda dispatch: jax.block_until_ready(trainer.train(dispatch)), inputs)
        return

    def prepared(dispatch):
        parts = (jax.tree.map(lambda x, i=i: x[i], dispatch) for i in range(steps))
        return [peer_ranker.prepare(trainer.harness.schema.encoding, part) for part in parts]

    peer = peer_ranker.Ranker(
        trainer.model, trainer.harness.schema.encoding, settings, managed=side == "TorchRec"
    )
    inputs = [prepared(dispatch) for dispatch in dispatches]
    expected = trainer.train(dispatches[0]).predictions.train_logits[0]
    # Near a tie, the two may round a cached value to different codes.
    assert np.isclose(peer(inputs[0][0]), expected, atol=1e-3).mean() > 0.99
    measure(benchmark, lambda batches: [peer(batch) for batch in batches], inputs, rounds=3)
