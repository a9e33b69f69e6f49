from pathlib import Path

import pytest

from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.labels import parse_labels


def test_flags_override_the_file(tmp_path):
    file = tmp_path / "run.toml"
    file.write_text('dim = 8\nbatch_size = 64\n[columns]\nzip = "category"\n')
    expected = Settings(dim=16, batch_size=64, columns={"zip": "category"})
    assert Settings.load(file, dim=16, batch_size=None) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dims = 8", "unknown setting 'dims'"),
        ("dim = 0", "dim must be an integer"),
        ("seed = true", "seed must be an integer"),
        ("learning_rate = nan", "positive number"),
        ("columns = {a = 'prose'}", "'prose' is not one of"),
        ("dim = ", "Invalid value"),
    ],
)
def test_bad_settings_name_the_file(tmp_path, text, message):
    (tmp_path / "run.toml").write_text(text)
    with pytest.raises(InputError, match=rf"run\.toml: .*{message}"):
        Settings.load(tmp_path / "run.toml")


def test_a_label_cannot_leak_in_as_a_feature():
    with pytest.raises(InputError, match="'Rating' is a label"):
        Data(Path("log.csv"), "u", "i", "t", parse_labels(["rating>3"]), context=("Rating",))
