"""Writes and reads a folder of arrays and files, with a manifest whose checksums reveal damage."""

import contextlib
import functools
import io
import json
import re
import uuid
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils

from jmemlayer.storage import drafts, files, loading, orbax_arrays, packed_arrays, paths, processes
from jmemlayer.storage.drafts import MANIFEST as MANIFEST
from jmemlayer.storage.paths import Location
from jmemlayer.table.spec import first_device

_MAX_MANIFEST_BYTES = 2**28


class FormatError(ValueError):
    """Stored data is damaged, of another kind, or from a newer version of the library."""


def write(
    path: str | Location,
    kind: str,
    version: int,
    about: Any,
    arrays: Mapping[str, Array],
    block_rows: Mapping[str, int],
    contents: Mapping[str, bytes | Path] | None = None,
) -> None:
    """Writes a new folder, which appears whole or not at all. Every process calls it.

    Args:
        path: Where to write it. Nothing may be there yet.
        kind: The name of its format, which `Folder` checks.
        version: The version of that format.
        about: Any JSON value that describes the contents.
        arrays: The arrays, by name.
        block_rows: For each array that may be sharded, the rows that always share a device.
        contents: Files by name. One that is too large for memory is a local file to be moved in.
    """
    target, contents = paths.locate(path), contents or {}
    draft = drafts.place(target)
    arrays = {name: array for name, array in arrays.items() if array.size}  # orbax needs data.
    gathered = {name: x if name in block_rows else _on_host(x) for name, x in arrays.items()}
    entries = {
        name: {"block_rows": block_rows.get(name), "crc32": _checksums(x, block_rows.get(name))}
        for name, x in gathered.items()
    }

    def begin() -> processes.Arrays:
        if not drafts.is_vacant(target):
            return {}
        drafts.begin(target)
        return {"attempt": np.array(uuid.uuid4().hex[:8])}

    def write_arrays() -> None:
        if not isinstance(draft, Path):
            for name, entry in packed_arrays.write(draft, gathered, str(begun["attempt"])).items():
                entries[name] |= entry
        elif arrays:
            orbax_arrays.write(draft, arrays)

    def commit() -> None:
        sizes = files.sizes(draft)
        sizes = {name: size for name, size in sizes.items() if "/" in name}  # Those of the arrays.
        if not isinstance(draft, Path) and not packed_arrays.are_whole(entries, sizes):
            raise FileExistsError(f"{target} was begun again by another writer")
        sums = {name: _crc_of_file(data) for name, data in contents.items()}
        for name, data in contents.items():
            if isinstance(data, Path):
                files.move(data, draft / name)
            else:
                files.write(draft / name, data)
        content = {"about": about, "arrays": entries, "files": sums, "sizes": sizes}
        manifest = {"format": kind, "version": version, "crc32": _crc(content), **content}
        drafts.commit(target, json.dumps(manifest).encode())

    if not (begun := processes.from_first(begin)):
        raise FileExistsError(f"{target} already exists")
    try:
        processes.in_each(write_arrays)
        processes.from_first(commit)
    except BaseException:
        if processes.is_first():
            drafts.abandon(target)
        raise


def exists(path: Location) -> bool:
    """Whether `path` is a folder that `write` has finished."""
    return (path / MANIFEST).is_file()


class Folder:
    """Reads what `write` wrote. It refuses another `kind`, or a version newer than `version`."""

    def __init__(self, path: str | Location, kind: str, version: int) -> None:
        self.path = path = paths.locate(path)
        if not exists(path) and (drafts.is_leftover(path) or not path.exists()):
            raise FileNotFoundError(f"{path} does not exist")
        with reporting_damage(path):
            stored = bytes(files.read_range(path / MANIFEST, 0, _MAX_MANIFEST_BYTES))
            manifest, self.crc32 = json.loads(stored), zlib.crc32(stored)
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

    @property
    def file_names(self) -> list[str]:
        return list(self._files)

    def file(self, name: str) -> Path | BinaryIO:
        """A file that has passed its checksum: its path if it is local, or else its content."""
        if not isinstance(self.path, Path):
            return io.BytesIO(self.read_file(name))
        with reporting_damage(self.path):
            self._verify(name, _crc_of_file(self.path / name) == self._files[name])
        return self.path / name

    def read_file(self, name: str) -> bytes:
        with reporting_damage(self.path):
            data = (self.path / name).read_bytes()
            self._verify(name, _crc_of_file(data) == self._files[name])
        return data

    def read_arrays(self, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, Array]:
        """Reads arrays straight onto their devices, adding or dropping the shards' padding."""
        empty = {
            name: jnp.zeros(like.shape, like.dtype, device=like.sharding)
            for name, like in wanted.items()
            if not like.size
        }
        names = {self._stored_name(name): name for name in wanted if name not in empty}
        if not names:
            return empty
        here = jax.sharding.make_single_device_sharding(first_device(None))
        wanted = {
            stored: jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=like.sharding or here)
            for stored, name in names.items()
            for like in [wanted[name]]
        }
        with reporting_damage(self.path):
            for name, like in wanted.items():
                self._check_fits(name, like)
            arrays = loading.load(self._stored, wanted)
            for name in wanted:
                stored = self._arrays[name]
                pairs = zip(
                    _checksums(arrays[name], stored["block_rows"]), stored["crc32"], strict=False
                )
                self._verify(name, all(a == b for a, b in pairs))
        return {name: arrays[stored] for stored, name in names.items()} | empty

    def read_blocks(self, name: str, rows: range) -> np.ndarray:
        """Some whole blocks of an array, on the host."""
        with reporting_damage(self.path):
            array = self._stored.read(name, rows)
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
            for name, array in self._stored.types.items():
                size, sums = self._arrays[name]["block_rows"], self._arrays[name]["crc32"]
                if size is None:
                    self._verify(name, [_crc_of_array(self._stored.read(name))] == sums)
                    continue
                rows = size * max(
                    1, loading.STEP_BYTES * len(sums) // (array.size * array.dtype.itemsize)
                )
                for start in range(0, array.shape[0], rows):
                    self.read_blocks(name, range(start, min(start + rows, array.shape[0])))

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        with reporting_damage(self.path):
            return {name: array.shape for name, array in self._stored.types.items()}

    @property
    def most_rows(self) -> int:
        """The length of the longest array. Readers check sizes in `about` against it."""
        return max((shape[0] for shape in self.shapes.values() if shape), default=0)

    @functools.cached_property
    def _stored(self) -> loading.StoredArrays:
        """Opens the arrays without reading them, and checks that no file is cut short."""
        sizes = files.sizes(self.path)
        for name, size in self._sizes.items():
            if sizes.get(name) != size:
                raise FormatError(f"{self.path} is damaged: {name} is missing or cut short")
        if all("spans" in entry for entry in self._arrays.values()):
            self._verify(MANIFEST, packed_arrays.are_whole(self._arrays, sizes))
            return packed_arrays.PackedArrays(self.path, self._arrays)
        return orbax_arrays.OrbaxArrays(self.path, list(self._arrays), list(self._sizes))

    def _stored_name(self, name: str) -> str:
        """Finds the counters of a table with `max_probe=255`, which 0.1.0 named differently."""
        return name if name in self._arrays else name.replace("_probe128", "_probe255")

    def _check_fits(self, name: str, like: jax.ShapeDtypeStruct) -> None:
        """Raises unless the stored array has the type of `like`, but for the padding of shards."""
        stored, block = self._stored.types[name], self._arrays[name]["block_rows"]
        fits = stored.shape == like.shape
        if block and stored.shape[1:] == like.shape[1:]:
            shards = like.sharding.num_devices
            fits = like.shape[0] < stored.shape[0] + shards * min(block, stored.shape[0])
        if not fits or stored.dtype != like.dtype:
            raise FormatError(
                f"{self.path} is damaged: {name} is {stored.dtype.name}{list(stored.shape)}, not"
                f" {like.dtype}{list(like.shape)}"
            )

    def _verify(self, part: str, intact: bool) -> None:
        if not intact:
            raise FormatError(f"{self.path} is damaged: {part} fails its checksum")


@contextlib.contextmanager
def reporting_damage(path: str | Location) -> Iterator[None]:
    """Turns whatever goes wrong while reading `path` into a `FormatError` that names it."""
    try:
        yield
    except (FormatError, PermissionError, paths.StoreError):
        raise
    except Exception as error:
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


def _on_host(array: Array) -> np.ndarray:
    if not (array.is_fully_addressable or array.is_fully_replicated):
        array = multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def _checksums(array: Any, block_rows: int | None) -> list[int]:
    """The CRC-32 of each block, which is the same however the array is sharded."""
    if block_rows is None:
        return [_crc_of_array(array if isinstance(array, np.ndarray) else _on_host(array))]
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


def _crc_of_file(content: bytes | Path) -> int:
    if isinstance(content, bytes):
        return zlib.crc32(content)
    crc = 0
    with content.open("rb") as file:
        while block := file.read(loading.STEP_BYTES):
            crc = zlib.crc32(block, crc)
    return crc


def _crc_of_array(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data)


def _crc(content: Any) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
