"""Clients that put a server under pressure. Bodies are built once, so that they cost little CPU."""

import asyncio
import contextlib
import itertools
import time

import numpy as np
import uvloop

from jmemlayer.serving.server import protocol
from jmemlayer.serving.server.client import Client


@contextlib.asynccontextmanager
async def _sender(port, model="ranker"):
    """Yields a function that sends a message, and returns its status and how long it took."""

    async def send(message, patience=None):
        start = time.perf_counter()
        try:
            async with asyncio.timeout(patience):
                status, _ = await client.post(f"/v2/models/{model}/infer", message)
        except TimeoutError:
            return None, patience
        return status, time.perf_counter() - start

    with contextlib.closing(Client(f"http://127.0.0.1:{port}")) as client:
        yield send


async def _in_turn(send, message, seconds, pause=0.0):
    taken, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end:
        status, latency = await send(message)
        assert status == 200
        taken.append(latency)
        await asyncio.sleep(pause)
    return taken


async def _full_rate(send, message, seconds):
    start = time.perf_counter()
    clients = await asyncio.gather(*(_in_turn(send, message, seconds) for _ in range(4)))
    return sum(map(len, clients)) / (time.perf_counter() - start)


def latencies(port, requests, seconds, clients=1, model="ranker"):
    """How long each answer took, for clients that send `requests` in turn with no pause."""

    async def measure():
        async def send_next(_):
            return await send(next(messages))

        async with _sender(port, model) as send:
            return await asyncio.gather(
                *(_in_turn(send_next, None, seconds) for _ in range(clients))
            )

    messages = itertools.cycle([*map(protocol.write_request, requests)])
    return np.concatenate(uvloop.run(measure()))


def overload(port, inputs, seconds, patience=0.25, times=2):
    """Requests arrive at `times` the rate that four patient clients get, and give up in time."""

    async def measure():
        async with _sender(port) as send:
            rate = await _full_rate(send, message, seconds / 2)
            start, sent, answered = time.perf_counter(), set(), []

            async def ask():
                if (await send(message, patience))[0] == 200:
                    answered.append(time.perf_counter() - start)

            for at in np.arange(0, seconds, 1 / (times * rate)):
                await asyncio.sleep(start + at - time.perf_counter())
                sent.add(asyncio.create_task(ask()))
            await asyncio.gather(*sent)
            # The queue has built up by the second half.
            steady = sum(seconds / 2 <= at < seconds for at in answered)
            return {
                "full_rate": rate,
                "answered_a_second": steady / (seconds / 2),
                "seconds_to_recover": (await send(message))[1],
            }

    message = protocol.write_request(inputs)
    return uvloop.run(measure())


def small_beside_large(port, small, large, seconds):
    """One client's latency for `small`: alone, and while four others send `large` with no pause."""

    async def measure():
        async with _sender(port) as send:
            alone = await _in_turn(send, messages[0], seconds / 4, pause=0.002)
            beside, rate = await asyncio.gather(
                _in_turn(send, messages[0], seconds, pause=0.002),
                _full_rate(send, messages[1], seconds),
            )
        return {
            "small_p99_ms_alone": np.percentile(alone, 99) * 1e3,
            "small_p50_ms": np.percentile(beside, 50) * 1e3,
            "small_p99_ms": np.percentile(beside, 99) * 1e3,
            "large_a_second": rate,
        }

    messages = [*map(protocol.write_request, (small, large))]
    return uvloop.run(measure())
