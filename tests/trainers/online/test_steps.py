import dataclasses

import pytest

from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.data.schema import Capacities
from jmemlayer.trainers.synthetic import Feed
from jmemlayer.trainers.train import chosen
from support import models, training

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", models.MODELS)
def test_a_step_copies_no_table(tmp_path, name):
    settings, slots = Settings(dim=8, batch_size=16), 2**20
    data = models.with_history(Feed(events=64).write(tmp_path))
    with training.read(data, settings) as dataset:
        batches = next(training.calls(dataset, settings))
    schema = dataclasses.replace(
        dataset.schema, capacities=Capacities(slots, 0, slots, slots, slots)
    )
    trainer = training.new_trainer(schema, settings, chosen(models.load(name)))
    memory = (
        trainer._steps.compiled.jitted.lower(*trainer._steps.parts(trainer._leaves), (), batches)
        .compile()
        .memory_analysis()
    )
    assert memory.temp_size_in_bytes < slots
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < slots
