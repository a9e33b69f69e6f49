"""Several processes that answer on one port, since one interpreter can use only one core.

The first worker is the process that was started. It starts the others, and replaces any that dies.
Each listens on a socket of its own, and Linux spreads connections evenly among those.
"""

import contextlib
import logging
import multiprocessing
import pickle
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from prometheus_client.core import Metric

_LOGGER = logging.getLogger("jmemlayer")
_ANSWER_SECONDS = 2
_RESTART_SECONDS = 1


class Worker(NamedTuple):
    """One of `total` workers. Once ready, each offers its metrics on a socket in `folder`."""

    number: int
    total: int
    folder: Path  # Only this user can open it.

    def offer(self, collect: Callable[[], Any]) -> None:
        def answer() -> None:
            while True:
                with contextlib.suppress(OSError), listener.accept()[0] as peer:
                    peer.sendall(pickle.dumps(list(collect())))

        (address := self.folder / str(self.number)).unlink(missing_ok=True)
        listener = socket.create_server(str(address), family=socket.AF_UNIX)
        threading.Thread(target=answer, name="jmemlayer-metrics", daemon=True).start()

    def all_are_ready(self) -> bool:
        return len(list(self.folder.iterdir())) == self.total

    def collect(self) -> Iterator[Metric]:
        """The metrics of every worker that is ready, with its number as the label `worker`."""
        merged: dict[str, Metric] = {}
        for number in map(str, range(self.total)):
            for family in _ask(self.folder / number):
                samples = [s._replace(labels=s.labels | {"worker": number}) for s in family.samples]
                family.samples = []
                merged.setdefault(family.name, family).samples += samples
        yield from merged.values()


def _ask(address: Path) -> list[Metric]:
    with (
        contextlib.suppress(OSError, EOFError, pickle.UnpicklingError),  # It is down.
        socket.socket(socket.AF_UNIX) as peer,
    ):
        peer.settimeout(_ANSWER_SECONDS)
        peer.connect(str(address))
        with peer.makefile("rb") as answer:
            return pickle.load(answer)
    return []


class Team:
    """Runs `work(worker, *arguments)` in a new process for each worker but the first."""

    def __init__(self, total: int, work: Callable[..., None], *arguments: Any) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="jmemlayer-")
        self.first = Worker(0, total, Path(self._folder.name))
        self._stopping = threading.Event()
        self._keepers = [
            threading.Thread(target=self._keep, args=(work, worker, arguments))
            for worker in (self.first._replace(number=number) for number in range(1, total))
        ]
        for keeper in self._keepers:
            keeper.start()

    def stop(self) -> None:
        """Asks the other workers to drain and exit."""
        self._stopping.set()

    def close(self) -> None:
        self.stop()
        for keeper in self._keepers:
            keeper.join()
        self._folder.cleanup()

    def _keep(self, work: Callable[..., None], worker: Worker, arguments: tuple[Any, ...]) -> None:
        spawn = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork.
        while not self._stopping.is_set():
            process = spawn.Process(target=work, args=(worker, *arguments))
            process.start()
            while process.is_alive() and not self._stopping.wait(0.1):
                pass
            process.terminate()
            process.join()
            if not self._stopping.wait(_RESTART_SECONDS):
                message = "Worker %d exited with status %d, and is being replaced"
                _LOGGER.error(message, worker.number, process.exitcode)


def when_orphaned(stop: Callable[[], None]) -> None:
    """In a worker but the first, calls `stop` if the first is killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            stop()

    threading.Thread(target=watch, daemon=True).start()
