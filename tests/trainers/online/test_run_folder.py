import pytest

from jmemlayer.storage import files, folders
from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.online.run_folder import open_run
from support.object_store import shared_server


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


@pytest.fixture
def s3(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "first"))
    with shared_server() as server:
        yield server


def checkpoint(run, number):
    folders.write(run.checkpoints / str(number), "test", 1, None, {}, {})
    run.note_checkpoint(3, with_history=False)


def test_in_a_store_a_run_that_fails_leaves_nothing_and_other_objects_are_left_alone(s3, tmp_path):
    with pytest.raises(KeyboardInterrupt), open_run(url := s3.new_url()) as run:
        run.begin({"dim": 8})
        run.write_metrics({})
        folders.write(run.root / "snapshots/00000000", "test", 1, None, {}, {})
        raise KeyboardInterrupt
    assert not s3.objects(url) and not files.sizes(tmp_path)
    files.write(run.root / "unfinished/notes.txt", b"mine")
    with pytest.raises(InputError, match="not empty"), open_run(url):
        pass
    assert len(s3.objects(url)) == 1


def test_in_a_store_a_run_moves_between_hosts_and_finishes(s3, tmp_path, monkeypatch, caplog):
    with open_run(url := s3.new_url()) as run:
        run.begin({"dim": 8})
        files.write(run.journal / "0", b"read")
        run.rejected.write_text("bad\n")
        checkpoint(run, 0)
    with open_run(url) as run:
        assert names(run.journal) == ["0"] and "another host" not in caplog.text
    with monkeypatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path / "second"))
        with open_run(url) as run:
            assert run.rejected.read_text() == "bad\n" and "another host" in caplog.text
            checkpoint(run, 1)
    with open_run(url) as run:
        assert not run.journal.exists()  # The other host has read on from there.
        run.write_metrics({})
        files.write(run.curves / "events", b"curve")
        run.finish(with_history=False)
    with pytest.raises(InputError, match="not empty"), open_run(url):
        pass
    kept = ["checkpoint/1/manifest.json", "metrics.json", "rejected.jsonl", "tensorboard/events"]
    assert sorted(files.sizes(run.root)) == kept and not files.sizes(tmp_path / "first")
