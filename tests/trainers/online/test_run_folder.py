import pytest

from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.online.run_folder import open_run


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_run_that_fails_before_its_first_checkpoint_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), open_run(tmp_path / "run") as run:
        run.begin({"dim": 8})
        run.write_metrics({})
        (run.root / "snapshots/00000000").mkdir(parents=True)
        raise KeyboardInterrupt
    assert not names(tmp_path)


def test_a_folder_has_one_trainer_and_a_finished_run_stays(tmp_path):
    with open_run(tmp_path) as run:
        with pytest.raises(InputError, match="another trainer"), open_run(tmp_path):
            pass
        for folder in (
            "snapshots/00000000",
            "snapshots/00000001",
            "log/1",
            "unfinished/checkpoints/0",
            "unfinished/checkpoints/1",
        ):
            (tmp_path / folder).mkdir(parents=True)
        run.write_metrics({})
        run.finish()
    with pytest.raises(InputError, match="not empty"), open_run(tmp_path):
        pass
    assert names(tmp_path) == ["checkpoint", "metrics.json", "snapshots"]
    assert names(tmp_path / "checkpoint") == ["1"]
    assert names(tmp_path / "snapshots") == ["00000001"]


@pytest.mark.parametrize("file", ["notes.txt", "unfinished/notes.txt"])
def test_a_folder_of_other_files_is_left_alone(tmp_path, file):
    (tmp_path / "unfinished").mkdir()
    (tmp_path / file).touch()
    with pytest.raises(InputError, match="not empty"), open_run(tmp_path):
        pass
    assert (tmp_path / file).exists()


def test_resuming_names_a_difference_and_clears_leftovers(tmp_path):
    with open_run(tmp_path) as run:
        run.begin({"dim": 8, "--context": ("tab",)})
        for name in ("00000000", ".00000001.partial"):
            (run.checkpoints / name).mkdir(parents=True)
    (run.scratch / "0").mkdir(parents=True)
    with pytest.raises(InputError, match=r"which dim was 8 and is 16\."), open_run(tmp_path) as run:
        assert not names(run.scratch)
        run.begin({"dim": 16, "--context": ("tab",)})
    assert names(run.checkpoints) == ["00000000"]
