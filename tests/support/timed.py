"""A model that takes a request's time and vectors, and whose scores can be worked out by hand."""

import jax.numpy as jnp
import numpy as np

import jmemlayer as jml
from jmemlayer import serving
from jmemlayer.serving.encoding.features import Encoding, Feature

NOW = 1_700_000_000  # The default time, in seconds.
ITEMS = ["tent", "stove", "map"]
ENCODING = Encoding(
    "user",
    "item",
    context=(Feature("taste", "vector", length=2),),
    always_on=(Feature("look", "vector", length=2),),
    labels=("score",),
    time="at",
    default_time=NOW * 10**6,
)


def publish(path):
    """A score is `taste @ (row + look)`, plus the units of 2**32 microseconds since `NOW`."""

    def score(cache, inputs):
        item = cache.read(inputs["item"])
        match = ((item.rows + inputs["look"]["values"]) * inputs["taste"]["values"]).sum(axis=1)
        elapsed = inputs["at"].words[:, 1].astype(jnp.float32) - (NOW * 10**6 >> 32)
        return {"scores": (match + elapsed)[:, None], "found": item.found}

    cache, rows = jml.MemoryLayer(64, 2, num_features=1), np.float32([[3, 0], [2, 0], [0, 1]])
    cache.load(cache.table.write(serving.encode_ids(ITEMS), rows, serving.spell_ids(ITEMS, 8))[0])
    retrieval = serving.Retrieval("", lambda _, inputs: inputs["taste"]["values"], id_bytes=8)
    options = {"per_request": ENCODING.per_request, "encoding": ENCODING, "retrieval": retrieval}
    serving.publish(path, cache, score, ENCODING.example(), **options)
    return path
