"""A folder of arrays (through orbax), files and a manifest, which is never misread when damaged."""

import contextlib
import functools
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils

from jmemlayer.storage import paths, processes
from jmemlayer.table.spec import first_device

MANIFEST = "manifest.json"
_CHECKPOINT = "checkpoint"
_MAX_MANIFEST_BYTES = 2**28
_CHUNK_BYTES = 2**26  # A reader of some buckets reads each chunk that they touch whole.


class FormatError(ValueError):
    """Stored data is damaged, of another kind, or from a newer version of the library."""


def write(
    path: str | Path,
    kind: str,
    version: int,
    about: Any,
    arrays: Mapping[str, Array],
    block_rows: Mapping[str, int],
    files: Mapping[str, bytes | Path] | None = None,
) -> None:
    """Writes a new folder, which appears whole or not at all. Every process calls it.

    Args:
        path, kind, version: `Folder` takes the same.
        about: Any JSON value.
        arrays: By name.
        block_rows: For each array that may be sharded, the rows that always share a device.
        files: Contents by file name. One that is too large for memory is a file to be moved in.
    """
    import orbax.checkpoint as ocp  # It takes a second to import.

    path, files = paths.local(path).resolve(), files or {}
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{path} already exists")
    arrays = {name: array for name, array in arrays.items() if array.size}  # orbax refuses those.
    sums = {name: _checksums(array, block_rows.get(name)) for name, array in arrays.items()}
    content = {
        "about": about,
        "arrays": {
            name: {"block_rows": block_rows.get(name), "crc32": sums[name]} for name in sums
        },
    }
    partial = path.with_name(f".{path.name}.partial")

    def prepare() -> None:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)

    def commit() -> None:
        for marker in partial.glob(f"{_CHECKPOINT}/commit_success.txt"):
            marker.write_text("Committed.\n")  # orbax names this machine's path there.
        for name, data in files.items():
            _put(partial / name, data)
        content["files"] = {name: _crc_of_file(partial / name) for name in files}
        content["sizes"] = _sizes(partial)
        manifest = {"format": kind, "version": version, "crc32": _crc(content), **content}
        _put(partial / MANIFEST, json.dumps(manifest).encode())
        partial.rename(path)

    processes.synchronize("checked")
    processes.from_first(prepare)
    try:
        if arrays:
            # Embeddings barely compress, and trying takes longer than writing them.
            with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False)) as saver:
                chunked = dict.fromkeys(arrays, ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES))
                saver.save(partial / _CHECKPOINT, ocp.args.PyTreeSave(dict(arrays), chunked))
        processes.synchronize("written")
        processes.from_first(commit)
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise


class Folder:
    """What `write` wrote, if it is of this `kind` and no newer than `version`."""

    def __init__(self, path: str | Path, kind: str, version: int) -> None:
        self.path = paths.local(path).resolve()
        if not self.path.exists():
            raise FileNotFoundError(f"{path} does not exist")
        with reporting_damage(path):
            with (self.path / MANIFEST).open("rb") as file:
                manifest = json.loads(file.read(_MAX_MANIFEST_BYTES))
            if manifest["format"] != kind:
                raise FormatError(f"{path} holds a {manifest['format']}, not a {kind}")
            if manifest["version"] not in range(1, version + 1):
                raise FormatError(
                    f"{path} has format version {manifest['version']}, and this jmemlayer reads up"
                    f" to {version}: upgrade it"
                )
            content = {key: manifest[key] for key in ("about", "arrays", "files", "sizes")}
            self._verify(MANIFEST, _crc(content) == manifest["crc32"])
        self.about, self._arrays, self._files, self._sizes = content.values()

    def file(self, name: str) -> Path:
        """The path of a file, once it has passed its checksum."""
        with reporting_damage(self.path):
            self._verify(name, _crc_of_file(self.path / name) == self._files[name])
        return self.path / name

    def read_file(self, name: str) -> bytes:
        with reporting_damage(self.path):
            return self.file(name).read_bytes()

    def read_arrays(self, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, Array]:
        """Some arrays, each shard read onto its own device. Padding is added or left out."""
        import orbax.checkpoint as ocp

        empty = {
            name: jnp.zeros(like.shape, like.dtype, device=like.sharding)
            for name, like in wanted.items()
            if not like.size
        }
        names = {self._stored_name(name): name for name in wanted if name not in empty}
        wanted = {stored: wanted[name] for stored, name in names.items()}
        if not wanted:
            return empty
        here = jax.sharding.make_single_device_sharding(first_device(None))
        targets = {
            name: ocp.ArrayRestoreArgs(
                sharding=like.sharding or here, global_shape=like.shape, strict=False
            )
            for name, like in wanted.items()
        }
        request = ocp.args.PyTreeRestore(dict(wanted), restore_args=targets, partial_restore=True)
        with reporting_damage(self.path), ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as loader:
            for name, like in wanted.items():
                self._check_fits(name, like)
            arrays = loader.restore(self.path / _CHECKPOINT, request)
            for name in wanted:
                stored = self._arrays[name]
                pairs = zip(
                    _checksums(arrays[name], stored["block_rows"]), stored["crc32"], strict=False
                )
                self._verify(name, all(a == b for a, b in pairs))
        return {name: arrays[stored] for stored, name in names.items()} | empty

    def read_blocks(self, name: str, rows: range) -> np.ndarray:
        """Some whole blocks of an array, on the host. orbax restores only whole arrays."""
        with reporting_damage(self.path):
            array = self._stored[name][rows.start : rows.stop].read().result()
            size, sums = self._arrays[name]["block_rows"], self._arrays[name]["crc32"]
            for start in range(0, len(array), size):
                crc = _crc_of_array(array[start : start + size])
                self._verify(name, crc == sums[(rows.start + start) // size])
        return array

    def verify(self) -> None:
        """Reads every file and array, a part at a time, and raises if any is damaged."""
        with reporting_damage(self.path):
            for name in self._files:
                self.file(name)
            for name, array in self._stored.items():
                size, sums = self._arrays[name]["block_rows"], self._arrays[name]["crc32"]
                if size is None:
                    self._verify(name, [_crc_of_array(array.read().result())] == sums)
                    continue
                rows = size * max(
                    1, _CHUNK_BYTES * len(sums) // (array.size * array.dtype.numpy_dtype.itemsize)
                )
                for start in range(0, array.shape[0], rows):
                    self.read_blocks(name, range(start, min(start + rows, array.shape[0])))

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        with reporting_damage(self.path):
            return {name: array.shape for name, array in self._stored.items()}

    @property
    def most_rows(self) -> int:
        """Of any array. It bounds what a reader should allocate on the manifest's word."""
        return max((shape[0] for shape in self.shapes.values() if shape), default=0)

    @functools.cached_property
    def _stored(self) -> dict[str, Any]:
        """The arrays, unread. orbax would report a bad file only with pages of tracebacks."""
        import tensorstore

        sizes = _sizes(self.path)
        for name, size in self._sizes.items():
            if sizes.get(name) != size:
                raise FormatError(f"{self.path} is damaged: {name} is missing or cut short")
        base = {"driver": "file", "path": f"{self.path / _CHECKPOINT}/"}
        store = tensorstore.KvStore.open({"driver": "ocdbt", "base": base}).result()
        opening = {
            name: tensorstore.open({"driver": "zarr"}, kvstore=store / f"{name}/", read=True)
            for name in self._arrays
        }
        return {name: future.result() for name, future in opening.items()}

    def _stored_name(self, name: str) -> str:
        """Depth 255 now shares the name of its counters with 128. Release 0.1.0 gave it its own."""
        return name if name in self._arrays else name.replace("_probe128", "_probe255")

    def _check_fits(self, name: str, like: jax.ShapeDtypeStruct) -> None:
        """orbax would pad a stored array to any shape. Only the padding of shards may differ."""
        stored, block = self._stored[name], self._arrays[name]["block_rows"]
        fits = stored.shape == like.shape
        if block and stored.shape[1:] == like.shape[1:]:
            shards = like.sharding.num_devices if like.sharding else 1
            fits = like.shape[0] < stored.shape[0] + shards * min(block, stored.shape[0])
        if not fits or stored.dtype.numpy_dtype != like.dtype:
            raise FormatError(
                f"{self.path} is damaged: {name} is {stored.dtype.name}{list(stored.shape)}, not"
                f" {like.dtype}{list(like.shape)}"
            )

    def _verify(self, part: str, intact: bool) -> None:
        if not intact:
            raise FormatError(f"{self.path} is damaged: {part} fails its checksum")


@contextlib.contextmanager
def reporting_damage(path: str | Path) -> Iterator[None]:
    """Turns whatever goes wrong while reading `path` into a `FormatError` that names it."""
    try:
        yield
    except (FormatError, MemoryError, PermissionError):
        raise
    except Exception as error:  # orbax raises plain `Exception` for a bad file.
        if shortage := _memory_shortage(error):
            raise MemoryError(
                f"ran out of memory while loading {path}. Free some, or shard the tables over more"
                f" devices with mesh=. {shortage}"
            ) from error
        cause = str(error).partition("\n")[0][:200]
        raise FormatError(
            f"{path} is damaged, or is not what jmemlayer wrote: {type(error).__name__}: {cause}"
        ) from error


def _memory_shortage(error: BaseException | None) -> BaseException | None:
    """The error among `error` and its causes that says that the host or a device is full."""
    from_xla = isinstance(error, jax.errors.JaxRuntimeError)
    exhausted = from_xla and re.search("RESOURCE_EXHAUSTED|[Oo]ut of memory", str(error))
    if error is None or exhausted or isinstance(error, MemoryError):
        return error
    return _memory_shortage(error.__cause__)


def _checksums(array: Array, block_rows: int | None) -> list[int]:
    """The CRC-32 of each block, which is the same however the array is sharded."""
    if block_rows is None:
        if not (array.is_fully_addressable or array.is_fully_replicated):
            array = multihost_utils.process_allgather(array, tiled=True)
        return [_crc_of_array(np.asarray(array))]
    sums = np.zeros(len(array) // block_rows, np.uint32)
    for shard in {s.index[0].start: s for s in array.addressable_shards}.values():
        first = (shard.index[0].start or 0) // block_rows
        for block, rows in enumerate(
            np.split(np.asarray(shard.data), len(shard.data) // block_rows)
        ):
            sums[first + block] = _crc_of_array(rows)
    if not array.is_fully_addressable:
        sums = multihost_utils.process_allgather(sums).max(axis=0)
    return sums.tolist()


def _sizes(path: Path) -> dict[str, int]:
    files = (file for file in (path / _CHECKPOINT).rglob("*") if file.is_file())
    return {file.relative_to(path).as_posix(): file.stat().st_size for file in files}


def _put(target: Path, data: bytes | Path) -> None:
    if isinstance(data, Path):
        data.rename(target)
    else:
        target.write_bytes(data)
    with target.open("rb") as file:
        os.fsync(file.fileno())


def _crc_of_file(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(_CHUNK_BYTES):
            crc = zlib.crc32(block, crc)
    return crc


def _crc_of_array(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data)


def _crc(content: Any) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
