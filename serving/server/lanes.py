"""The queues in which requests wait for a thread, and the order in which they leave."""

import asyncio
import collections
import dataclasses
import math
import os
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from jmemlayer.serving.server.service import Abandoned

_QUICK_SECONDS = 0.02  # Work this short runs on the event loop, where it delays health checks.
_MEMORY_SECONDS = 10  # After a client gives up, the newest request goes first for this long.
_FREE_TURNS_PER_SECOND = 10_000  # Of work. That is more connections than a loop can take in.


@dataclasses.dataclass(eq=False)
class _Job:
    work: Callable[[threading.Event], Any]
    arrived: float
    result: Future[Any] = dataclasses.field(default_factory=Future)
    abandoned: threading.Event = dataclasses.field(default_factory=threading.Event)


class Lane:
    """A queue with threads of its own.

    It is first come, first served until clients give up. Dropping their requests is then not
    enough: the oldest one left is always about to be given up too, and the work on it is lost. So
    the newest goes first, unless an older one has outlasted those clients and shown its patience.

    While jobs take less than `quick_seconds`, the event loop runs them itself. That saves waking a
    thread and then the loop, and sharing the interpreter between them. But the loop accepts only
    one connection in each of its turns, and the rest wait in the kernel's queue, where the oldest
    goes first. So once clients give up, the loop gets many free turns between jobs.
    """

    def __init__(self, workers: int, quick_seconds: float = 0) -> None:
        self._quick_seconds, self._last_seconds, self._turns = quick_seconds, math.inf, 0
        self._workers = ThreadPoolExecutor(workers, "jmemlayer-infer")
        self._lock = threading.Lock()
        self._waiting: collections.deque[_Job] = collections.deque()
        self._patience, self._hurry_until = 0.0, 0.0

    async def run[T](self, work: Callable[[threading.Event], T], client_gone: Awaitable[Any]) -> T:
        """What `work` returns. Raises `Abandoned` if the client goes first, and sets its event."""
        job = _Job(work, time.monotonic())
        with self._lock:
            self._waiting.append(job)
        if self._last_seconds < self._quick_seconds:
            self._turns += 1
            if self._turns == 1:
                asyncio.get_running_loop().call_soon(self._take_turn)
        else:
            self._workers.submit(self._work_on_next)
        result, gone = asyncio.wrap_future(job.result), asyncio.ensure_future(client_gone)
        try:
            await asyncio.wait((result, gone), return_when=asyncio.FIRST_COMPLETED)
            if gone.done():
                self._drop(job)
                raise Abandoned
            return result.result()
        finally:
            gone.cancel()
            result.cancel()

    def close(self) -> None:
        self._workers.shutdown()

    def _drop(self, job: _Job) -> None:
        job.abandoned.set()
        now = time.monotonic()
        with self._lock:
            if job in self._waiting:
                self._waiting.remove(job)
            if now >= self._hurry_until:
                self._patience = 0
            if now - job.arrived >= self._patience / 2:
                self._patience = max(self._patience, now - job.arrived)
                self._hurry_until = now + _MEMORY_SECONDS

    def _take_turn(self) -> None:
        worked = 0.0
        if self._last_seconds < self._quick_seconds:
            self._work_on_next()
            worked = min(self._last_seconds, self._quick_seconds)
        else:
            self._workers.submit(self._work_on_next)
        hurried = time.monotonic() < self._hurry_until
        self._end_turn(math.ceil(worked * _FREE_TURNS_PER_SECOND) if hurried else 0)

    def _end_turn(self, free_turns: int) -> None:
        loop = asyncio.get_running_loop()
        if free_turns:
            loop.call_soon(self._end_turn, free_turns - 1)
            return
        self._turns -= 1
        if self._turns:  # The loop first looks at its sockets, for probes and clients that left.
            loop.call_soon(self._take_turn)

    def _work_on_next(self) -> None:
        now = time.monotonic()
        with self._lock:
            if not self._waiting:
                return
            hurried = now < self._hurry_until
            if hurried and now - self._waiting[0].arrived < 2 * self._patience:
                job = self._waiting.pop()
            else:
                job = self._waiting.popleft()
        if job.result.set_running_or_notify_cancel():
            try:
                result = job.work(job.abandoned)
                self._last_seconds = time.monotonic() - now
                job.result.set_result(result)
            except Exception as error:
                job.result.set_exception(error)


class Lanes(dict[tuple[str, bool], Lane]):
    """By a model's name, and whether the request is large."""

    def __init__(self, models: Sequence[str], waits_for_shards: bool) -> None:
        # More would only contend for the interpreter, unless they are waiting for shards.
        cores = min(8, max(2, os.cpu_count() or 1))
        workers = (
            {False: 16, True: cores}
            if waits_for_shards
            else {False: cores, True: max(2, cores // 2)}
        )
        quick = {False: 0 if waits_for_shards else _QUICK_SECONDS, True: 0}
        lanes = {
            (name, size): Lane(workers[size], quick[size]) for name in models for size in quick
        }
        super().__init__(lanes)

    def close(self) -> None:
        for lane in self.values():
            lane.close()
