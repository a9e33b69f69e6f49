import pytest

from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.run_folder import new_run


def finish(run, text):
    run.snapshot(1).mkdir()
    run.metrics.write_text(text)


def test_a_failed_run_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), new_run(tmp_path / "run") as run:
        finish(run, "half")
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_of_two_runs_in_one_folder_the_first_to_finish_stays(tmp_path):
    with pytest.raises(InputError, match="not empty"), new_run(tmp_path) as slow:
        finish(slow, "slow")
        with new_run(tmp_path) as quick:  # As after a kill, the other's files do not block it.
            finish(quick, "quick")
    with pytest.raises(InputError, match="not empty"), new_run(tmp_path):
        pass
    assert (tmp_path / "metrics.json").read_text() == "quick"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["metrics.json", "snapshots"]
