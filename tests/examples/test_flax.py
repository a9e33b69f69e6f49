import re
import runpy
from pathlib import Path

import chex
import numpy as np
import optax
import pytest
from flax import nnx

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flax_nnx.py", "flax_linen.py"])
def test_the_cache_serves_what_was_learnt(name):
    assert runpy.run_path(EXAMPLES / name)["main"]() > 0.9


def test_the_marked_lines_add_a_cache_and_leave_training_as_it_was():
    """Undoing them gives a loop without jmemlayer, which must learn the same parameters."""
    undone = {
        "import jmemlayer as jml": "",
        "self.memory = jml.MemoryLayer(capacity=10_000, dim=16)": "",
        'without_dropout = model.item_tower(batch["item"], deterministic=True)': "",
        'item = model.memory(batch["id"], item, store=without_dropout)': "",
        "@nnx.jit(donate_argnums=(0, 1))": "@nnx.jit",
        "loss, grads = jml.value_and_grad(loss_fn)(model, batch)": (
            "loss, grads = nnx.value_and_grad(loss_fn)(model, batch)"
        ),
        '"id": jml.int64(chosen + 2**40),': "",
    }
    source = (EXAMPLES / "flax_nnx.py").read_text()
    ordinary = re.sub(r"(\S.*?)  # changed", lambda line: undone[line[1]], source)

    def train(source):
        exec(source, example := {"__name__": "example"})
        model = example["Ranker"](nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        for batch in example["synthetic_batches"](3):
            without_dropout = model.item_tower(batch["item"], deterministic=True)
            example["train_step"](model, optimizer, batch)
        return model, batch, without_dropout

    (model, batch, without_dropout), (reference, *_) = train(source), train(ordinary)
    chex.assert_trees_all_close(
        nnx.state(model, nnx.Param), nnx.state(reference, nnx.Param), atol=1e-6
    )
    np.testing.assert_allclose(model.memory.read(batch["id"]).rows, without_dropout, atol=1e-5)
