import importlib.util
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from jmemlayer import serving
from jmemlayer.cli.main import app
from support import servers, timed

HAS_TENSORFLOW = importlib.util.find_spec("tensorflow") is not None
# With TensorFlow alone, as TensorFlow Serving would.
LOAD = """
import sys
import numpy as np
import tensorflow as tf

model = tf.saved_model.load("saved")
for name in sys.argv[1:]:
    inputs = {k: tf.constant(v) for k, v in np.load(name).items()}
    outputs = model.signatures["serving_default"](**inputs)
    np.savez(name, **{k: v.numpy() for k, v in outputs.items()})
"""


@pytest.fixture
def path(tmp_path):
    model = servers.Model(capacity=200_000)
    servers.write(model, servers.item_ids(range(50)))
    serving.publish(tmp_path / "m", model, servers.score, servers.EXAMPLE, per_request=["user"])
    return tmp_path / "m"


def export(path, out):
    return CliRunner().invoke(app, ["export", str(path), "--out", str(out)], catch_exceptions=False)


@pytest.mark.skipif(not HAS_TENSORFLOW, reason="needs jmemlayer[savedmodel]")
def test_tensorflow_scores_as_the_predictor_does(path, tmp_path):
    saved = tmp_path / "saved"
    assert export(path, saved).exit_code == 0
    # All of these IDs have the same low 32 bits.
    requests = {f"{n}.npz": servers.request(servers.item_ids(range(n))) for n in (1, 70)}
    for name, inputs in requests.items():
        np.savez(tmp_path / name, **inputs)
    subprocess.run([sys.executable, "-c", LOAD, *requests], cwd=tmp_path, check=True)
    predictor = serving.Predictor.load(path)
    for name, inputs in requests.items():
        outputs = np.load(tmp_path / name)
        assert outputs["found"].tolist() == [i < 50 for i in range(len(inputs["item"]))]
        for key, expected in predictor.predict(inputs).items():
            np.testing.assert_allclose(outputs[key], expected, rtol=1e-5, atol=1e-4)
    variables = sum(file.stat().st_size for file in (saved / "variables").iterdir())
    assert (saved / "saved_model.pb").stat().st_size < 200_000 * servers.DIM < variables
    assert "already exists" in export(path, saved).stderr


@pytest.mark.skipif(not HAS_TENSORFLOW, reason="needs jmemlayer[savedmodel]")
def test_tensorflow_takes_a_time_and_vectors(tmp_path):
    assert export(timed.publish(tmp_path / "m"), tmp_path / "saved").exit_code == 0
    columns = {"user": [1], "item": timed.ITEMS, "at": [timed.NOW * 10**6 + 5 * 2**32]}
    columns |= {"taste": np.float32([[1, 2]]), "look": np.float32([[1, 0], [0, 1], [0, 0]])}
    predictor = serving.Predictor.load(tmp_path / "m")
    np.savez(tmp_path / "r.npz", **predictor.complete(predictor.encoding.encode(columns)))
    subprocess.run([sys.executable, "-c", LOAD, "r.npz"], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "r.npz")["scores"][:, 0], [9, 9, 7], atol=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(HAS_TENSORFLOW, reason="TensorFlow is installed")
def test_the_missing_extra_is_named(path, tmp_path):
    result = export(path, tmp_path / "saved")
    assert (result.exit_code, "jmemlayer[savedmodel]" in result.stderr) == (1, True)
