import numpy as np

from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.model.ranker import Capacities, Ranker
from jmemlayer.trainers.model.steps import Trainer
from jmemlayer.trainers.reading.corpus import open_corpus
from jmemlayer.trainers.running.supply import dispatches
from jmemlayer.trainers.synthetic import Feed


def test_a_step_copies_no_table(tmp_path, tmp_path_factory):
    settings, slots = Settings(dim=8, batch_size=16), 2**20
    data = Feed(events=64).write(tmp_path)
    with open_corpus(data, settings, tmp_path_factory.mktemp("scratch")) as corpus:
        batches = next(dispatches(corpus, settings))
    capacities = Capacities(slots, 0, slots, slots)
    trainer = Trainer(Ranker(corpus.encoding, capacities, settings, np.full(2, 0.5)), settings)
    memory = trainer._steps.lower(trainer.state, batches).compile().memory_analysis()
    assert memory.temp_size_in_bytes < slots
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < slots
