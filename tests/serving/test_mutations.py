"""Whatever a trainer does to its tables, a predictor ends equal to it; and never serves NaN."""

import contextlib
import logging
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jmemlayer as jml
from jmemlayer import deltas, serving
from jmemlayer.serving.artifacts import artifact
from jmemlayer.serving.streaming import schedule
from support.brokers import eventually
from support.streaming import (
    EXAMPLE,
    Model,
    make_batch,
    open_streamer,
    score,
    served,
    step,
    train,
    trained,
)

pytestmark = pytest.mark.slow

SEEDS = int(os.environ.get("JMEMLAYER_MUTATION_SEEDS", 3))


class Trainer:
    """Its public methods in `MUTATIONS` are the ways to change a streamed model."""

    def __init__(self, folder, seed=0, **options):
        self.folder, self.rng, self.model = folder, np.random.default_rng(seed), Model()
        train(self.model, self.rng, 2)
        self.streamer = open_streamer(folder / "run", self.model, **options)
        self.replica = serving.Predictor.replica(warm_up=False)
        self.follower = serving.Follower(folder / "run", self.replica)
        self.remember()

    def close(self):
        self.streamer.abort()
        self.follower.close()

    def serves(self):
        while self.follower.poll():
            pass
        return served(self.replica.predictor)

    def converge(self):
        """Only `update` is called, as by a trainer that has gone idle."""
        wanted = trained(self.model)

        def agrees():
            self.streamer.update(nnx.state(self.model))
            return self.serves() == wanted

        eventually(agrees, 30)

    def some_ids(self):
        return jml.int64(self.rng.choice(self.model.memory.table.items().ids, 2))

    def remember(self):
        self.earlier, self.earlier_state = self.model.memory.table, nnx.state(nnx.clone(self.model))

    def step(self):
        train(self.model, self.rng)

    def step_collected(self):
        with deltas.collect() as changes:
            self.step()
        self.streamer.update(self.model, changes)

    def step_dropped(self):
        with deltas.collect():
            self.step()

    def delete(self):
        self.model.memory.delete(self.some_ids())

    def delete_dropped(self):
        with deltas.collect():
            self.delete()

    def load_deleted(self):
        self.model.memory.load(self.model.memory.table.delete(self.some_ids())[0])

    def load_written(self):
        rows = self.rng.normal(size=(2, 8)).astype(np.float32)
        self.model.memory.load(self.model.memory.table.write(self.some_ids(), rows)[0])

    def load_put(self):
        self.model.memory.load(negated(self.model.memory.table, self.some_ids()[:1]))

    def load_put_in_jit(self):
        _load_negated(self.model.memory, self.some_ids()[:1])

    def load_earlier(self):
        self.model.memory.load(self.earlier)

    def load_restored(self):
        jml.save(self.folder / "table", self.earlier, overwrite=True)
        self.model.memory.load(jml.restore(self.folder / "table"))

    def quantize(self):
        """It comes last, since nothing can write to the layer afterwards."""
        table = self.model.memory.table
        for loaded in table.delete(self.some_ids())[0], table:
            self.model.memory.load(loaded.quantize())
            self.converge()

    def load_resized(self):
        table = self.model.memory.table
        self.model.memory.load(jml.resize(table, 192 - table.capacity, drop_oldest=True))
        self.remember()

    def restore_state(self):
        if self.earlier.capacity == self.model.memory.table.capacity:
            nnx.update(self.model, self.earlier_state)

    def restore_twin(self):
        """As from another run's checkpoint of the same step: no counter shows it."""
        state = nnx.state(self.model.memory.arrays)
        other = negated(self.model.memory.table, self.some_ids()[:1])
        nnx.replace_by_pure_dict(state, other.arrays)
        nnx.update(self.model.memory.arrays, state)

    def step_a_copy(self):
        step(nnx.clone(self.model), make_batch(self.rng))

    def snapshot(self):
        self.streamer.snapshot(self.model)

    def flush(self):
        self.streamer.flush(self.model)


def negated(table, ids):
    slots = table.locate(ids)
    entries = table.take(slots)
    return table.put(slots, entries | {"rows": -entries["rows"]})


@nnx.jit
def _load_negated(layer, ids):
    layer.load(negated(layer.table, ids))


CAPTURED = ["step", "step_collected", "delete", "remember", "snapshot", "flush"]
UNSEEN = [
    *("step_dropped", "delete_dropped", "step_a_copy", "restore_state", "restore_twin"),
    *(name for name in vars(Trainer) if name.startswith("load_")),
]
MUTATIONS = CAPTURED + UNSEEN


@pytest.fixture
def open_trainer(tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "_REPAIR_SECONDS", 0)
    with contextlib.ExitStack() as stack:
        yield lambda seed=0, **options: stack.enter_context(
            contextlib.closing(Trainer(tmp_path, seed, parameter_interval=0.01, **options))
        )


def test_each_mutation_by_itself_reaches_the_predictor(open_trainer):
    trainer = open_trainer()
    for name in [*UNSEEN, "quantize"]:
        trainer.step()
        trainer.converge()
        getattr(trainer, name)()
        trainer.converge()


@pytest.mark.parametrize("seed", range(SEEDS))
def test_any_sequence_of_mutations_ends_with_the_predictor_equal_to_the_trainer(open_trainer, seed):
    trainer = open_trainer(seed)
    for _ in range(6):
        for name in trainer.rng.choice(MUTATIONS + CAPTURED, trainer.rng.integers(1, 6)):
            print(name)
            getattr(trainer, name)()
        trainer.converge()
    trainer.quantize()
    trainer.restore_twin()
    trainer.streamer.close(trainer.model)
    assert trainer.serves() == trained(trainer.model)


def test_changes_that_are_captured_need_no_new_epoch(open_trainer):
    trainer = open_trainer()
    for name in trainer.rng.choice(CAPTURED, 20):
        getattr(trainer, name)()
    trainer.model.memory.delete(jml.int64([12345]), donate=True)  # It is absent.
    trainer.converge()
    assert trainer.streamer.flush(trainer.model) and trainer.streamer.stats().errors == 0


@pytest.mark.parametrize("name", ["delete_dropped", "load_deleted", "load_put", "load_put_in_jit"])
def test_a_busy_trainer_notices_without_reading_the_table(open_trainer, monkeypatch, name):
    monkeypatch.setattr(deltas.Capture, "audit", lambda *_: None)
    trainer = open_trainer()
    for _ in range(2):  # The second time, nothing is traced.
        getattr(trainer, name)()
        trainer.step()
        assert not trainer.streamer.flush(trainer.model)
        trainer.snapshot()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_the_last_good_state_serves_until_the_parameters_are_finite(open_trainer, caplog, bad):
    trainer = open_trainer(interval=1000, snapshot_interval=0.01)
    model, streamer = trainer.model, trainer.streamer
    trainer.step()
    trainer.snapshot()
    assert streamer.flush(model)
    good, bias, kept = trainer.serves(), model.head.bias[...], artifact.snapshots(streamer.run)
    assert good == trained(model)

    trainer.step()
    model.head.bias[...] = jnp.full_like(bias, bad)
    with caplog.at_level(logging.WARNING, "jmemlayer"):
        for _ in range(3):
            trainer.delete()
            streamer.update(model)
            assert not streamer.flush(model)
    assert trainer.serves() == good and artifact.snapshots(streamer.run) == kept
    stats = streamer.stats()
    assert stats.errors and "head/bias" in stats.last_error and "head/bias" in caplog.text
    assert stats.non_finite == ("head/bias",)
    with pytest.raises(serving.NonFiniteError, match="head/bias"):
        streamer.snapshot(model)

    model.head.bias[...] = bias
    assert streamer.flush(model) and streamer.stats().non_finite == ()
    assert trainer.serves() == trained(model) and trainer.follower.stats().loads == 1


def test_a_nan_batch_never_reaches_the_scores_and_a_restored_model_does(open_trainer):
    trainer = open_trainer()
    batch = make_batch(trainer.rng)
    step(trainer.model, batch | {"x": batch["x"] * np.nan})
    eventually(lambda: trainer.streamer.update(trainer.model) or trainer.streamer.stats().errors)
    trainer.load_deleted()  # It needs a snapshot, which must wait too.
    trainer.streamer.update(trainer.model)
    trainer.serves()
    assert np.isfinite(trainer.replica.predictor(EXAMPLE)["scores"]).all()
    trainer.restore_state()
    trainer.converge()

    good = trained(trainer.model)
    step(trainer.model, batch | {"x": batch["x"] * np.nan})
    with pytest.raises(serving.NonFiniteError):
        trainer.streamer.close(trainer.model)
    assert served(serving.Predictor.load(trainer.streamer.run)) == good


def test_what_is_not_finite_is_not_published(tmp_path):
    model = Model()
    train(model, np.random.default_rng(0))
    model.tower.bias[...] *= np.nan  # Serving does not need it.
    serving.publish(tmp_path / "good", model, score, EXAMPLE)
    table = model.memory.table
    slots = table.items().slots[:1]
    rows = {"rows": jnp.full((1, 8), np.nan, jnp.float32)}
    model.memory.load(table.put(slots, jax.device_get(table.take(slots)) | rows))
    model.head.kernel[...] *= np.nan
    for publish in serving.publish, serving.Streamer:
        with pytest.raises(ValueError, match=r"'head/kernel', 'memory'.* not finite"):
            publish(tmp_path / "bad", model, score, EXAMPLE)
    assert not list((tmp_path / "bad").rglob("manifest.json"))
