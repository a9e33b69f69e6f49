"""A server's life: it binds, loads, becomes ready, answers and drains."""

import contextlib
import gc
import logging
import signal
import socket
import sys
import threading
from pathlib import Path

import uvicorn

from jmemlayer.serving.server.admission import Admission
from jmemlayer.serving.server.app import Endpoints
from jmemlayer.serving.server.lanes import Lanes
from jmemlayer.serving.server.metrics import ServerMetrics
from jmemlayer.serving.server.options import OptionError, Options
from jmemlayer.serving.server.predicting import PredictorService
from jmemlayer.serving.server.rows import RowService
from jmemlayer.serving.server.service import Service
from jmemlayer.serving.server.shards import Shards
from jmemlayer.serving.streaming.follower import Follower
from jmemlayer.storage import paths

_LOGGER = logging.getLogger("jmemlayer")
_SHUTDOWN_SECONDS = 25
_KEEP_ALIVE_SECONDS = 75  # Longer than proxies keep theirs, so that they are the ones to close.
_SWITCH_SECONDS = 0.0005  # By default one thread can keep the others waiting for 5 ms.


def serve(run: str | paths.Location, options: Options) -> None:
    """Serves a run or an artifact until SIGTERM or SIGINT. Call it from the main thread.

    It tunes the interpreter for latency, so give it a process of its own.
    """
    family, address = options.address()
    run = paths.locate(run)
    if isinstance(run, Path) and run.is_file():  # A store may be away, and is not asked.
        raise OptionError(f"{run} is a file, not the folder of a run or an artifact")
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(address, family=family))
        sys.setswitchinterval(_SWITCH_SECONDS)
        metrics, shards = ServerMetrics(), None
        if options.shard_urls:
            shards = stack.enter_context(contextlib.closing(Shards(options, metrics)))
        service: Service = (
            RowService(*options.shard, options.tables, lambda: follower.holding)
            if options.shard
            else PredictorService(options, metrics, shards, lambda: follower.holding)
        )
        follower: Follower = stack.enter_context(_follower(run, service, options, metrics))
        lanes = stack.enter_context(contextlib.closing(Lanes(service.names, shards is not None)))
        serving = threading.Event()
        endpoints = Endpoints(
            service,
            follower,
            Admission(options),
            metrics,
            lanes,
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


def _follower(
    run: str | paths.Location, service: Service, options: Options, metrics: ServerMetrics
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
    if shards:
        shards.wait_until_up()
    # A full collection would otherwise walk all of JAX's objects, in the middle of a request.
    gc.collect()
    gc.freeze()
    serving.set()
    _LOGGER.info("Ready, from %s", follower.stats().snapshot)
