"""A server's life: it binds, loads, becomes ready, answers and drains."""

import contextlib
import functools
import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import uvicorn

from jmemlayer.serving.artifacts.predictor import BasePredictor
from jmemlayer.serving.server.admission import Admission
from jmemlayer.serving.server.app import Endpoints
from jmemlayer.serving.server.front import Front
from jmemlayer.serving.server.metrics import ServerMetrics
from jmemlayer.serving.server.options import OptionError, Options
from jmemlayer.serving.server.ranker import RankerService
from jmemlayer.serving.server.rows import RowService
from jmemlayer.serving.server.service import Service
from jmemlayer.serving.server.shards import Shards
from jmemlayer.serving.streaming.follower import Follower
from jmemlayer.storage import paths

_LOGGER = logging.getLogger("jmemlayer")
_SHARD_WAIT_SECONDS = 30  # After which a front that has just started serves without a shard.
_SHUTDOWN_SECONDS = 25
_KEEP_ALIVE_SECONDS = 75  # Longer than proxies keep theirs, so that they are the ones to close.
_SWITCH_SECONDS = 0.0005  # By default one thread can keep the others waiting for 5 ms.


def serve(run: str | Path, options: Options) -> None:
    """Serves a run or an artifact until SIGTERM or SIGINT. Call it from the main thread.

    It tunes the interpreter for latency, so give it a process of its own.
    """
    family, address = options.address()
    if paths.local(run).is_file():
        raise OptionError(f"{run} is a file, not the folder of a run or an artifact")
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(address, family=family))
        sys.setswitchinterval(_SWITCH_SECONDS)
        metrics, shards = ServerMetrics(), None
        if options.shard_urls:
            shards = stack.enter_context(contextlib.closing(Shards(options, metrics)))
        service = _service(options, metrics, shards)
        follower = stack.enter_context(_follower(run, service, options, metrics))
        workers = stack.enter_context(ThreadPoolExecutor(_num_workers(shards), "jmemlayer-infer"))
        serving = threading.Event()
        endpoints = Endpoints(
            service,
            Admission(options),
            metrics,
            workers,
            serving.is_set,
            lambda: server.should_exit,
        )
        server: uvicorn.Server = uvicorn.Server(_config(endpoints, options))
        # uvicorn raises the signal again after it has drained, which would make that a failure.
        for number in signal.SIGTERM, signal.SIGINT:
            stack.callback(signal.signal, number, signal.signal(number, server.handle_exit))
        host, port = listener.getsockname()[:2]
        url = f"http://[{host}]:{port}" if family == socket.AF_INET6 else f"http://{host}:{port}"
        _LOGGER.info("Listening on %s, and waiting for a snapshot in %s", url, run)
        follower.start()
        threading.Thread(
            target=_become_ready, args=(follower, shards, serving), daemon=True
        ).start()
        server.run([listener])


def _service(options: Options, metrics: ServerMetrics, shards: Shards | None) -> Service:
    if options.shard:
        return RowService(*options.shard, options.tables)
    mesh = jax.sharding.Mesh(jax.local_devices(), ("devices",)) if options.mesh else None
    if mesh:
        _LOGGER.info("Sharding the tables over %d devices", mesh.size)
    if shards:
        front = functools.partial(Front, shards=shards, tables=options.tables, mesh=mesh)
        return RankerService(front, metrics)
    return RankerService(functools.partial(BasePredictor, mesh=mesh), metrics)


def _follower(
    run: str | Path, service: Service, options: Options, metrics: ServerMetrics
) -> Follower:
    def on_delta(_: object, seconds: float) -> None:
        if follower.wait_until_ready(0):  # What it replays as it starts was not being waited for.
            metrics.time_to_serve.observe(seconds)

    try:
        follower = Follower(run, service, stream=options.stream, on_delta=on_delta)
    except (ValueError, ModuleNotFoundError) as error:
        raise OptionError(str(error)) from None
    metrics.follower_stats = follower.stats
    return follower


def _num_workers(shards: Shards | None) -> int:
    """More would only contend for the interpreter, unless they are waiting for shards."""
    return 16 if shards else min(8, max(2, os.cpu_count() or 1))


def _config(endpoints: Endpoints, options: Options) -> uvicorn.Config:
    return uvicorn.Config(
        endpoints.app(),
        loop="uvloop",
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_lame_duck=options.drain_seconds,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )


def _become_ready(follower: Follower, shards: Shards | None, serving: threading.Event) -> None:
    follower.wait_until_ready()
    deadline = time.monotonic() + _SHARD_WAIT_SECONDS
    while shards and not shards.all_up and time.monotonic() < deadline:
        time.sleep(0.05)
    # A full collection would otherwise walk all of JAX's objects, in the middle of a request.
    gc.collect()
    gc.freeze()
    serving.set()
    _LOGGER.info("Ready, from %s", follower.stats().snapshot)
