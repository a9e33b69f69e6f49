import runpy
from pathlib import Path

import numpy as np
import optax
import pytest
from flax import nnx

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ["flax_nnx.py", "flax_linen.py"])
def test_the_cache_serves_what_was_learnt(name):
    assert runpy.run_path(EXAMPLES / name)["main"]() > 0.9


def test_the_layer_takes_at_most_ten_lines_and_caches_no_dropout():
    assert (EXAMPLES / "flax_nnx.py").read_text().count("# changed") <= 10
    example = runpy.run_path(EXAMPLES / "flax_nnx.py")
    model, (batch,) = example["Ranker"](nnx.Rngs(0)), example["synthetic_batches"](1)
    expected = model.item_tower(batch["item"], deterministic=True)
    example["train_step"](model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param), batch)
    np.testing.assert_allclose(model.memory.read(batch["id"]).rows, expected, atol=1e-5)
