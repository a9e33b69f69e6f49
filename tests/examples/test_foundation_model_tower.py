import runpy
from pathlib import Path

import pytest

from jmemlayer import serving

EXAMPLE = Path(__file__).parents[2] / "examples" / "foundation_model_tower.py"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def example():
    for module in ("onnxruntime", "tokenizers", "huggingface_hub"):
        pytest.importorskip(module, reason=f"needs {module}, of the extra 'text'")
    return runpy.run_path(EXAMPLE)


@pytest.fixture(scope="module")
def encoder(example):
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    try:
        return example["TextEncoder"]()
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        pytest.skip(f"cannot download the encoder: {error}")


def test_padding_does_not_change_a_text(encoder):
    alone, beside = encoder(["jazz"]), encoder(["jazz", "a much longer title about the Moon"])
    assert beside[0] == pytest.approx(alone[0], abs=1e-5)


def test_new_subjects_are_ranked_by_an_artifact_without_the_encoder(example, encoder, tmp_path):
    assert example["main"](tmp_path, encoder) > 0.8  # Chance is 0.25.
    predictor = serving.Predictor.load(tmp_path)
    assert [parameter.name for parameter in predictor.manifest.parameters] == ["bias"]
    assert set(predictor.tables) == {"memory", "users"}
    # Nor as constants of its functions: the encoder's smallest layer matrix alone is larger.
    size = sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file())
    assert size < example["ENCODER_DIM"] ** 2 < encoder.weights.stat().st_size / 100
