"""A model that breaks the interface is refused before training, with the fix."""

import textwrap

import flax.linen as nn
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jmemlayer as jml
from jmemlayer import serving
from jmemlayer.trainers import Model, ModelError
from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.labels import parse_labels
from jmemlayer.trainers.online.interface import load_model
from jmemlayer.trainers.train import train
from support.models import Minimal

RECORDS = [{"u": n % 7, "i": n % 5, "t": n, "y": int(n % 5 < 2)} for n in range(2000)]
DATA = Data(RECORDS, "u", "i", "t", parse_labels(["y"]))
SETTINGS = Settings(dim=4, batch_size=16, learning_rate=0.05)


def broken(**methods):
    return type("Broken", (Minimal,), methods)


def with_own_cache(self, setup, rngs):
    self.item_memory = jml.MemoryLayer(8, 4)


class Incomplete(Model):
    __init__, logits = Minimal.__init__, Minimal.logits


CASES = {
    "not a Model": (nnx.Linear, r"as in `class Linear\(Model\):`"),
    "an instance": (Incomplete.__base__(), "the class Model itself"),
    "no tower": (Incomplete, r"add `def embed_items\(self, features\):`"),
    "arguments": (
        broken(__init__=lambda self, rngs: None),
        r"`def __init__\(self, setup, rngs\):`",
    ),
    "own cache": (broken(__init__=with_own_cache), "sets self.item_memory.*rename it"),
    "raises": (
        broken(__init__=lambda *_: 1 / 0),
        r"test_interface.py, line \d+: .*ZeroDivisionError",
    ),
    "optimizer": (broken(optimizer=lambda *_: optax.adam), r"such as optax.adamw\(1e-3\)"),
    "flat logits": (
        broken(logits=lambda self, user, item: item.rows.sum(1)),
        "a column for each label, even if there is one",
    ),
    "no broadcast": (
        broken(logits=lambda self, user, item: jnp.hstack([user.rows, item.rows])[:, :1]),
        r"`user` has one row.*jnp.broadcast_to",
    ),
    "tower width": (
        broken(embed_items=lambda self, features: features["i"]["weights"]),
        r"embed_items must return floats of shape \[16, 4\], not float32\[16, 1\].*settings.dim",
    ),
    "tower column": (
        broken(embed_items=lambda self, features: features["price"]),
        r"KeyError: 'price' Its features are \['i'\]",
    ),
    "half a search": (
        broken(search_vectors=lambda self, item: item.rows),
        r"add `def search_queries\(self, user\):`",
    ),
    "query width": (
        broken(
            search_vectors=lambda self, item: item.rows[:, :2],
            search_queries=lambda self, user: user.rows,
        ),
        r"search_queries must return floats of shape \[1, 1, 2\], not float32\[1, 4\]",
    ),
    "summed loss": (
        broken(loss=lambda self, user, item, labels, key: (labels.sum(), labels)),
        "do not sum over events",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_broken_model_is_refused_and_leaves_nothing(tmp_path, case):
    model, message = CASES[case]
    trained = []

    def progress(stage, done, total):
        trained.append(done * (stage == "Training"))

    with pytest.raises(ModelError, match=message) as caught:
        train(DATA, SETTINGS, tmp_path / "run", progress, model=model, devices=1)
    assert "\n" not in str(caught.value)
    assert not any(trained) and not (tmp_path / "run").exists()


class Head(nn.Module):
    @nn.compact
    def __call__(self, rows, deterministic):
        return nn.Dense(1)(nn.Dropout(0.1, deterministic=deterministic)(rows))


class WithLinen(Minimal):
    def __init__(self, setup, rngs):
        self.tokens, self.deterministic = setup.embedding(4), False
        self.head = nnx.bridge.ToNNX(Head(), rngs=rngs).lazy_init(jnp.zeros((1, 4)), False)

    def logits(self, user, item):
        return self.head(item.rows, self.deterministic)


@pytest.mark.slow
def test_a_model_may_hold_linen_modules(tmp_path):
    result = train(DATA, SETTINGS, tmp_path, model=WithLinen, devices=1)
    assert result.metrics["labels"]["y"]["served_ne"] < 0.1
    predictor = serving.Predictor.load(tmp_path)
    scores = predictor.predict(predictor.encoding.encode({"u": [0], "i": range(5)}))["scores"]
    assert scores[:, 0].round().tolist() == [1, 1, 0, 0, 0]


@pytest.mark.slow
def test_a_run_resumes_only_with_a_model_of_the_same_shape(tmp_path):
    class Stopped:
        def is_set(self):
            return True

    def wider(self, setup, rngs):
        Minimal.__init__(self, setup, rngs)
        self.more = nnx.Linear(1, 1, rngs=rngs)

    train(DATA, SETTINGS, tmp_path, model=broken(), devices=1, stop=Stopped())
    with pytest.raises(InputError, match='--model was "Broken" and is null'):
        train(DATA, SETTINGS, tmp_path, devices=1)
    with pytest.raises(
        InputError, match=r"run's checkpoint: more.bias, more.kernel, the optimizer"
    ):
        train(DATA, SETTINGS, tmp_path, model=broken(__init__=wider), devices=1)


def test_a_models_file_may_import_its_neighbours_and_share_a_name_with_a_module(tmp_path):
    (tmp_path / "my_sizes.py").write_text("HIDDEN = 3\n")
    source = """
        import dataclasses, json
        from jmemlayer.trainers import Model
        from my_sizes import HIDDEN
        @dataclasses.dataclass
        class Sizes:
            hidden: "int" = json.loads(str(HIDDEN))
        class Mine(Model):
            sizes = Sizes()
    """
    (tmp_path / "json.py").write_text(textwrap.dedent(source))
    assert load_model(f"{tmp_path}/json.py:Mine").sizes.hidden == 3
    with pytest.raises(ModelError, match=r"does not define Yours; its models are \['Mine'\]"):
        load_model(f"{tmp_path}/json.py:Yours")


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("model.py", "must be FILE.py:NAME"),
        ("absent.py:Mine", "absent.py: no such file"),
        ("model.py:Mine", "model.py, line 2: importing model.py raised ModuleNotFoundError"),
    ],
)
def test_a_file_that_cannot_be_loaded(tmp_path, monkeypatch, where, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text("\nimport absent_package\n")
    with pytest.raises(ModelError, match=message):
        load_model(where)
