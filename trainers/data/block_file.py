"""A scratch file of Arrow rows, any stretch and any columns of which can be read back."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

_BLOCK_ROWS = 8192


class BlockFile:
    """Writes `batches`, which share a schema, to `path`. `close` deletes the file."""

    def __init__(self, path: Path, batches: Iterable[pa.RecordBatch]) -> None:
        self._path, sizes, writer = path, [0], None
        with pa.OSFile(str(path), "wb") as sink:
            for batch in batches:
                if writer is None:
                    self._schema, writer = batch.schema, pa.ipc.new_file(sink, batch.schema)
                for start in range(0, len(batch), _BLOCK_ROWS):
                    writer.write_batch(block := batch[start : start + _BLOCK_ROWS])
                    sizes.append(len(block))
            if writer:
                writer.close()
        self._starts = np.cumsum(sizes)
        self._file = pa.OSFile(str(path))  # A memory map would fill memory.
        self._readers: dict[tuple[str, ...], pa.RecordBatchFileReader] = {}

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def row_bytes(self) -> int:
        return self._file.size() // len(self)

    def blocks(self, start: int, stop: int, names: Sequence[str] = ()) -> Iterator[pa.RecordBatch]:
        """Yields the rows from `start` up to `stop`, with those of `names` that it has, or all."""
        if start >= stop:
            return
        first, last = np.searchsorted(self._starts, [start, stop - 1], side="right") - 1
        reader = self._reader(tuple(names))
        for index, at in enumerate(self._starts[first : last + 1].tolist(), first):
            yield reader.get_batch(index)[max(start - at, 0) : stop - at]

    def read(self, start: int, stop: int, names: Sequence[str] = ()) -> pa.RecordBatch:
        """Returns as one batch what `blocks` yields."""
        return pa.concat_batches(list(self.blocks(start, stop, names)))

    def stream(self) -> pa.RecordBatchReader:
        return pa.RecordBatchReader.from_batches(self._schema, self.blocks(0, len(self)))

    def close(self) -> None:
        self._file.close()
        self._path.unlink(missing_ok=True)

    def _reader(self, names: tuple[str, ...]) -> pa.RecordBatchFileReader:
        if names not in self._readers:
            fields = [i for i, name in enumerate(self._schema.names) if name in names]
            options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
            self._readers[names] = pa.ipc.open_file(self._file, options=options)
        return self._readers[names]
