"""A manifest may say anything, even under a right checksum: it opens, or it gets a clear error."""

import functools
import json
import operator
import os
import random
import shutil
import zlib
from pathlib import Path

import pytest

import jmemlayer as jml
from jmemlayer import serving
from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.online import transfer
from jmemlayer.trainers.online.checkpoints import Checkpoint
from jmemlayer.trainers.online.run_folder import RunFolder
from support import training

SAMPLES = Path(__file__).parent
CASES = int(os.environ.get("JMEMLAYER_FUZZ_CASES", 300))
REMOVED = object()
VALUES = [
    *(REMOVED, None, True, "", "../x", "float16", "object", [], [[]], [2**20, 2**8], {}, {"a": 1}),
    *(-1, 0, 1, 3, 8, 0.5, float("nan"), 2**20, 2**24, 2**31, 2**70),
]


def open_table(folder):
    table = jml.restore(folder)
    assert table.read([2**40 + 5]).rows.shape == (1, 2)


def open_artifact(folder):
    predictor = serving.Predictor.load(folder)
    assert predictor.encoding is None
    assert len(predictor({predictor.manifest.inputs[0].name: [2**62]})) == 2


def open_run(folder):
    saved, settings = Checkpoint.open(RunFolder(folder).checkpoints / "00000000"), Settings(dim=2)
    transfer.restore(training.new_trainer(saved.schema, settings), saved.origin)


def places(node, path=()):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    return [path, *(place for key in keys for place in places(node[key], (*path, key)))]


def edited(text, path, value):
    manifest = json.loads(text)
    parent = functools.reduce(operator.getitem, path[:-1], manifest)
    if value is REMOVED:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    content = {key: manifest.get(key) for key in ("about", "arrays", "files", "sizes")}
    return json.dumps(
        manifest | {"crc32": zlib.crc32(json.dumps(content, sort_keys=True).encode())}
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("version1/table", open_table),
        ("version2/table_from_a_store", open_table),
        ("version1/artifact", open_artifact),
        ("version1/run", open_run),
        ("version2/run", open_run),
    ],
)
def test_edited_manifests(tmp_path, name, use):
    folder = shutil.copytree(SAMPLES / name, tmp_path / "sample")
    (file,) = folder.rglob("manifest.json")
    use(folder)
    text, rng, refused = file.read_text(), random.Random(0), 0
    about = places(json.loads(text)["about"], ("about",))
    for _ in range(CASES):
        path = rng.choice(about if rng.random() < 0.8 else places(json.loads(text))[1:])
        value = rng.choice(VALUES)
        file.write_text(edited(text, path, value))
        try:
            use(folder)
        except jml.FormatError as error:
            assert str(folder) in str(error) and "\n" not in str(error)
            refused += 1
        except InputError as error:  # It describes a model that its arrays do not fit.
            assert "not those of the run's checkpoint" in str(error)
            refused += 1
        except MemoryError as error:
            assert "bytes on this host" in str(error)  # Refused, and not attempted.
    assert refused > CASES / 3
