"""The order of work, with one worker that is let go by hand, and a clock that is set by hand."""

import asyncio
import contextlib
import threading
import time
import types

import pytest

from jmemlayer.serving.server import lanes
from jmemlayer.serving.server.service import Abandoned


def served(monkeypatch, script):
    """Runs `(time, name)` pairs: a name's first is its arrival, and a second its client's going."""
    now, order, free = 0.0, [], threading.Event()
    monkeypatch.setattr(lanes, "time", types.SimpleNamespace(monotonic=lambda: now))

    async def play(lane):
        nonlocal now
        busy, tasks, gone = threading.Event(), {}, {}
        blocker = lane.run(lambda _: (busy.set(), free.wait()), asyncio.Event().wait())
        tasks["blocker"] = asyncio.create_task(blocker)
        await asyncio.to_thread(busy.wait)
        for at, name in script:
            now = at
            if name in tasks:
                gone[name].set()
                with pytest.raises(Abandoned):
                    await tasks.pop(name)
            else:
                gone[name] = asyncio.Event()
                job = lane.run(lambda _, name=name: order.append(name), gone[name].wait())
                tasks[name] = asyncio.create_task(job)
                await asyncio.sleep(0)
        free.set()
        await asyncio.gather(*tasks.values())

    with contextlib.closing(lanes.Lane(1)) as lane:
        try:
            asyncio.run(play(lane))
        finally:
            free.set()
    return "".join(order)


@pytest.mark.parametrize(
    ("script", "order"),
    [
        pytest.param([(0, "a"), (1, "b"), (9, "c")], "abc", id="in turn, while nobody gives up"),
        pytest.param(
            [(0, "x"), (0.2, "a"), (0.5, "b"), (1, "x"), (1, "c")], "cba", id="then newest first"
        ),
        pytest.param(
            [(0, "a"), (2, "x"), (2.5, "b"), (3, "x"), (3, "c")], "acb", id="but for the patient"
        ),
        pytest.param(
            [(0, "x"), (1, "x"), (20, "a"), (20, "b")], "ab", id="and in turn again later"
        ),
    ],
)
def test_the_order_of_work(monkeypatch, script, order):
    assert served(monkeypatch, script) == order


def test_work_under_way_is_told_that_its_client_has_gone():
    started, told = threading.Event(), []

    def work(abandoned):
        started.set()
        told.append(abandoned.wait(60))

    with contextlib.closing(lanes.Lane(1)) as lane, pytest.raises(Abandoned):
        asyncio.run(lane.run(work, asyncio.to_thread(started.wait)))
    assert told == [True]


def test_the_loop_runs_quick_jobs_itself_and_hands_slow_ones_to_threads():
    def where(seconds):
        return lambda _: time.sleep(seconds) or threading.current_thread()

    async def main():
        def run(seconds):
            return lane.run(where(seconds), asyncio.Event().wait())

        threads = [await run(0)]  # Nothing is known of the first.
        threads += await asyncio.gather(run(0), run(0.6), run(0))
        return [thread is threading.current_thread() for thread in threads]

    with contextlib.closing(lanes.Lane(1, quick_seconds=0.5)) as lane:
        assert asyncio.run(main()) == [False, True, True, False]


def test_once_a_client_gives_up_the_loop_gets_turns_in_which_to_accept_connections():
    turns = 0

    def count():
        nonlocal turns
        turns += 1
        asyncio.get_running_loop().call_soon(count)

    async def turns_between_jobs():
        """The second arrives only when the first is done, so that no queue shows the overload."""
        first, second = [
            await lane.run(lambda _: time.sleep(0.01) or turns, asyncio.Event().wait())
            for _ in range(2)
        ]
        return second - first

    async def main():
        count()
        await turns_between_jobs()
        calm = await turns_between_jobs()
        with pytest.raises(Abandoned):
            await lane.run(lambda _: None, asyncio.sleep(0))
        return calm, await turns_between_jobs()

    with contextlib.closing(lanes.Lane(1, quick_seconds=60)) as lane:
        calm, hurried = asyncio.run(main())
    assert calm < 10 and hurried >= 100
