"""A pretrained text encoder in the item tower, at no cost to serving.

The encoder is frozen, and the ranking loss trains the layers above it. Serving reads their cached
output, so the artifact holds neither. Items that nobody has clicked, on subjects that training
never saw, are ranked by what their titles mean.

    pip install 'jmemlayer[text]'
    python examples/foundation_model_tower.py
"""

import itertools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnxruntime
import optax
from flax import nnx
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import jmemlayer as jml
from jmemlayer import serving

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
ENCODER_AS_ONNX = "Xenova/all-MiniLM-L6-v2"  # The same weights, which run without PyTorch.
ENCODER_DIM, DIM = 384, 16
USERS, STEPS, BATCH, POOL_BATCH = 40, 300, 128, 16

FORMS = ("A beginner's guide to {}", "Ten facts about {}", "Why I love {}", "The history of {}")
# A topic a row. Only the pool ever has the last NEW_SUBJECTS of each.
SUBJECTS = (
    ("pasta", "baking bread", "curry", "soup", "grilled fish", "salads", "dumplings", "pancakes"),
    ("football", "tennis", "marathons", "boxing", "cycling", "golf", "basketball", "rugby"),
    ("galaxies", "black holes", "Mars", "telescopes", "comets", "the Moon", "Saturn", "nebulae"),
    ("jazz", "the violin", "opera", "drumming", "guitars", "choirs", "the piano", "symphonies"),
)
NEW_SUBJECTS = 2


class TextEncoder:
    """Runs on the host, outside the model, so no gradient and no checkpoint can reach it."""

    def __init__(self) -> None:
        self.tokenizer = Tokenizer.from_file(hf_hub_download(ENCODER, "tokenizer.json")).compile()
        self.weights = Path(hf_hub_download(ENCODER_AS_ONNX, "onnx/model.onnx"))
        self.session = onnxruntime.InferenceSession(self.weights)

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """The mean of each text's token vectors, at unit length."""
        encoded = self.tokenizer.encode_batch(list(texts))  # Cut or padded to 128 tokens.
        ids = np.array([text.ids for text in encoded], np.int64)
        mask = np.array([text.attention_mask for text in encoded], np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        (tokens,) = self.session.run(["last_hidden_state"], inputs)
        pooled = tokens.sum(axis=1, where=mask[..., None] > 0)
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


class Ranker(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.tower = nnx.Sequential(
            nnx.Linear(ENCODER_DIM, 64, rngs=rngs), nnx.gelu, nnx.Linear(64, DIM, rngs=rngs)
        )
        self.memory = jml.MemoryLayer(capacity=1024, dim=DIM)
        self.users = jml.HashEmbedding(capacity=1024, dim=DIM)
        self.bias = nnx.Param(np.zeros((), np.float32))

    def logits(self, users: jml.Int64, item_rows: jax.Array) -> jax.Array:
        return (self.users(users) * item_rows).sum(axis=-1) + self.bias[...]


def loss_fn(model: Ranker, events: dict[str, Any], pool: dict[str, Any]) -> jax.Array:
    model.memory.write(pool["item"], model.tower(pool["text"]), background=True)
    rows = model.memory(events["item"], model.tower(events["text"]))
    logits = model.logits(events["user"], rows)
    return optax.sigmoid_binary_cross_entropy(logits, events["click"]).mean()


@nnx.jit(donate_argnums=(0, 1))
def train_step(model: Ranker, optimizer: nnx.Optimizer, events: Any, pool: Any) -> None:
    _, grads = jml.value_and_grad(loss_fn)(model, events, pool)
    optimizer.update(model, grads)


def score(model: Ranker, inputs: dict[str, Any]) -> dict[str, jax.Array]:
    item = model.memory.read(inputs["item"])
    return {"scores": jax.nn.sigmoid(model.logits(inputs["user"], item.rows)), "found": item.found}


def main(artifact: Path, encoder: TextEncoder) -> float:
    """Returns the share of the best-ranked new items that are on their user's topic."""
    subjects = np.array(SUBJECTS)
    titles = [form.format(subject) for subject, form in itertools.product(subjects.flat, FORMS)]
    topic, subject, _ = np.indices((*subjects.shape, len(FORMS))).reshape(3, -1)
    is_new = subject >= subjects.shape[1] - NEW_SUBJECTS
    old, new = np.flatnonzero(~is_new), np.flatnonzero(is_new)
    texts = encoder(titles)  # A frozen encoder needs to see each item only once.
    taste = np.arange(USERS) % len(SUBJECTS)

    model, rng = Ranker(nnx.Rngs(0)), np.random.default_rng(0)
    optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)
    for step in range(STEPS):
        user, item = rng.integers(USERS, size=BATCH), rng.choice(old, BATCH)
        click = rng.random(BATCH) < np.where(taste[user] == topic[item], 0.7, 0.1)
        events = {"user": jml.int64(user), "item": jml.int64(item), "text": texts[item]}
        pool = (step * POOL_BATCH + np.arange(POOL_BATCH)) % len(titles)
        pool_items = {"item": jml.int64(pool), "text": texts[pool]}
        train_step(model, optimizer, events | {"click": click.astype(np.float32)}, pool_items)

    example = {"user": jml.int64([0]), "item": jml.int64(new)}
    serving.publish(artifact, model, score, example, per_request=["user"])
    predictor = serving.Predictor.load(artifact)
    scores = np.stack(
        [predictor(example | {"user": jml.int64([u])})["scores"] for u in range(USERS)]
    )
    best = new[np.argsort(-scores, axis=1)[:, : NEW_SUBJECTS * len(FORMS)]]
    for user in range(len(SUBJECTS)):
        print(f"A user who clicks on {SUBJECTS[user][0]} is shown: {titles[best[user, 0]]}")
    return float((topic[best] == taste[:, None]).mean())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        on_topic = main(Path(folder), TextEncoder())
    print(f"{on_topic:.0%} of the best new items are on topic; chance is {1 / len(SUBJECTS):.0%}.")
