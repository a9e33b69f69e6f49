"""Lets one job at a time write to a folder."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jmemlayer.storage import processes


@contextlib.contextmanager
def hold(path: Path, if_taken: Exception) -> Iterator[None]:
    """Locks the file `path`, which it creates, until the block ends or the process dies.

    Every process of a job calls it. The first takes the lock, and all of them raise `if_taken`
    when another job has it.
    """

    def lock() -> processes.Arrays:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = stack.enter_context(path.open("ab"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return {"held": np.array(False)}
        # The file is gone if its last holder has just finished and removed it.
        return {"held": np.array(path.exists())}

    with contextlib.ExitStack() as stack:
        if not processes.from_first(lock)["held"]:
            raise if_taken
        yield
