import json
import shutil
import threading

import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jmemlayer as jml
from jmemlayer.storage import folders
from support.tables import assert_same_arrays

IDS = np.arange(600) * (2**40 + 1) - 1
POLICY = jml.TTL({"a": 5, "b": 50})


def make_layer(**options):
    options = {"optimizer": optax.adam(0.1), "eviction": POLICY, "max_probe": 64} | options
    return jml.HashEmbedding(1024, 3, **options)


@nnx.jit
def train(layer, ids):
    jml.value_and_grad(lambda layer: jnp.cos(layer(ids, feature="b") + 1).sum())(layer)


@pytest.fixture(scope="module")
def layer():
    layer = make_layer()
    for ids in IDS.reshape(6, 100):
        train(layer, jml.int64(ids))
    return layer


@pytest.fixture(scope="module")
def saved(layer, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "table"
    jml.save(path, layer.table)
    return path


def by_id(table, ids=IDS):
    entries = table.take(table.locate(ids))
    return {name: np.asarray(column).tobytes() for name, column in entries.items()}


@pytest.mark.slow
def test_everything_comes_back(layer, saved):
    table = jml.restore(saved)
    assert table.spec == layer.spec
    assert_same_arrays(table, layer.table)
    assert jml.restore(saved, implementation="xla").read(IDS).found.all()


@pytest.mark.parametrize("frozen", [False, True])
def test_features_bfloat16_and_frozen_tables(tmp_path, monkeypatch, frozen):
    table = jml.Table.create(1024, 2, num_features=1, dtype=jnp.bfloat16)
    table, _ = table.write(IDS, np.arange(1200).reshape(600, 2), IDS[:, None])
    table = table.quantize() if frozen else table
    monkeypatch.chdir(tmp_path)
    jml.save("relative", table)
    assert_same_arrays(jml.restore("relative"), table)


def test_overwriting_is_asked_for_and_atomic(layer, saved, tmp_path, monkeypatch):
    path = shutil.copytree(saved, tmp_path / "table")
    other = jml.Table.create(8, 1)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        jml.save(path, other)

    def disk_full(_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("jmemlayer.storage.files.os.fsync", disk_full)
        jml.save(path, other, overwrite=True)
    assert_same_arrays(jml.restore(path), layer.table)
    jml.save(path, other, overwrite=True)
    assert (jml.restore(path).capacity, len(list(path.iterdir()))) == (8, 1)
    with pytest.raises(FileExistsError, match="something other"):
        jml.save(tmp_path, other, overwrite=True)


@pytest.mark.parametrize("damage", ["flip", "truncate", "delete"])
def test_damage_to_any_file_is_noticed_or_harmless(layer, saved, tmp_path, damage):
    files, noticed = sorted(p.relative_to(saved) for p in saved.rglob("*") if p.is_file()), 0
    for index, file in enumerate(files):
        target = shutil.copytree(saved, tmp_path / str(index)) / file
        data = bytearray(target.read_bytes())
        data[len(data) // 2] ^= 4
        target.write_bytes(data if damage == "flip" else data[: len(data) // 2])
        if damage == "delete":
            target.unlink()
        try:
            table = jml.restore(tmp_path / str(index))
        except jml.FormatError:
            noticed += 1
        else:
            assert table.spec == layer.spec
            assert_same_arrays(table, layer.table)
    assert noticed >= 3


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m["about"]["geometry"].update(num_buckets=2, bucket_size=512), "checksum"),
        (lambda m: m.update(version=3), "version 3.*upgrade"),
        (lambda m: m.update(format="jmemlayer artifact"), "holds a jmemlayer artifact"),
    ],
)
def test_another_geometry_version_or_kind_is_refused(saved, tmp_path, edit, message):
    file = shutil.copytree(saved, tmp_path / "table") / "0" / "manifest.json"
    manifest = json.loads(file.read_text())
    edit(manifest)
    file.write_text(json.dumps(manifest))
    with pytest.raises(jml.FormatError, match=message):
        jml.restore(tmp_path / "table")


def test_training_goes_on_during_a_background_save(tmp_path, monkeypatch):
    table, _ = jml.Table.create(1024, 1).write(IDS, np.ones((600, 1)))
    trained, write = threading.Event(), folders.write
    monkeypatch.setattr(folders, "write", lambda *args: trained.wait(60) and write(*args))
    saving = jml.save_in_background(tmp_path, table)
    table, _ = table.write(IDS, np.full((600, 1), 2), donate=True)
    assert (table.read(IDS).rows == 2).all() and not saving.done()
    trained.set()
    saving.result()
    assert (jml.restore(tmp_path).read(IDS).rows == 1).all()
    assert isinstance(jml.save_in_background(tmp_path, table).exception(), FileExistsError)


def test_nothing_saved(tmp_path):
    with pytest.raises(FileNotFoundError, match="no saved table"):
        jml.restore(tmp_path / "absent")


@pytest.mark.parametrize("capacity", [900, 5000])
def test_another_capacity_keeps_everything_and_trains_on_alike(layer, saved, capacity):
    table = jml.restore(saved, capacity=capacity)
    assert capacity <= table.capacity < 1.1 * capacity
    assert (table.size, table.clock, by_id(table)) == (600, 6, by_id(layer.table))
    original, resized = nnx.clone(layer), nnx.clone(layer)
    resized.load(table)
    for each in original, resized:
        train(each, jml.int64(IDS[:100]))
    assert by_id(resized.table) == by_id(original.table)


def test_a_shrink_loses_only_the_oldest_and_only_if_asked(layer):
    with pytest.raises(ValueError, match=r"344 of 600 entries.*drop_oldest"):
        jml.resize(layer.table, 256)
    table = jml.resize(layer.table, 256, max_probe=256, drop_oldest=True)
    assert table.read(IDS).found.reshape(6, 100).sum(axis=1).tolist() == [0, 0, 0, 56, 100, 100]
    assert by_id(table, IDS[400:]) == by_id(layer.table, IDS[400:])


def test_entries_that_miss_their_window_count_as_lost(layer):
    with pytest.raises(ValueError, match="would not fit"):
        jml.resize(layer.table, 1024, max_probe=1)


def test_loading_without_optimizer_state_starts_it_afresh():
    rows = np.linspace(0, 1, 300, dtype=np.float32).reshape(100, 3)
    layer = make_layer(optimizer=optax.adagrad(0.1))
    layer.load(jml.Table.create(1024, 3, eviction=POLICY).write(IDS[:100], rows, feature="a")[0])
    train(layer, jml.int64(IDS[:100]))
    changes, _ = optax.adagrad(0.1).update(-np.sin(rows + 1), optax.adagrad(0.1).init(rows))
    np.testing.assert_allclose(layer(IDS[:100]), rows + changes, atol=1e-6)
    with pytest.raises(ValueError, match="dim"):
        layer.load(jml.Table.create(8, 2))


@pytest.fixture(scope="module")
def model_checkpoint(layer, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "state"
    with ocp.StandardCheckpointer() as saver:
        saver.save(path, nnx.to_pure_dict(nnx.state(nnx.Dict(layer=layer))))
    return path


def restore_model(path, **options):
    model = nnx.Dict(layer=make_layer(**options))
    with ocp.StandardCheckpointer() as loader:
        nnx.update(model, loader.restore(path, nnx.to_pure_dict(nnx.state(model))))
    return model["layer"]


def test_a_table_rides_in_an_ordinary_model_checkpoint(layer, model_checkpoint):
    assert_same_arrays(restore_model(model_checkpoint).table, layer.table)


@pytest.mark.parametrize("options", [{"num_buckets": 2}, {"max_probe": 32, "num_buckets": 4}])
def test_an_ordinary_checkpoint_of_another_geometry_does_not_load(model_checkpoint, options):
    with pytest.raises(ValueError, match="buckets4x256_probe64"):
        restore_model(model_checkpoint, **options)
