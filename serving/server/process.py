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
from collections.abc import Callable
from pathlib import Path
from types import FrameType

import jax
import uvicorn

from jmemlayer.jax_internals import program_cache
from jmemlayer.serving.server.admission import Admission
from jmemlayer.serving.server.app import Endpoints
from jmemlayer.serving.server.lanes import Lanes
from jmemlayer.serving.server.metrics import ServerMetrics
from jmemlayer.serving.server.options import OptionError, Options
from jmemlayer.serving.server.predicting import PredictorService
from jmemlayer.serving.server.rows import RowService
from jmemlayer.serving.server.service import Service
from jmemlayer.serving.server.shards import Shards
from jmemlayer.serving.server.workers import Team, Worker, when_orphaned
from jmemlayer.serving.streaming.follower import Follower
from jmemlayer.storage import paths

_LOGGER = logging.getLogger("jmemlayer")
_POLL_SECONDS = 0.02
_SHUTDOWN_SECONDS = 25
_KEEP_ALIVE_SECONDS = 75  # Longer than proxies keep theirs, so that they are the ones to close.
_SWITCH_SECONDS = 0.0005  # By default one thread can keep the others waiting for 5 ms.


def serve(run: str | paths.Location, options: Options) -> None:
    """Answers requests over HTTP until SIGTERM or SIGINT, as `jmemlayer serve` does.

    Call it from the main thread. It tunes the interpreter for latency, so give it a process of its
    own. With several workers, call it under `if __name__ == "__main__"`.

    Args:
        run: A run's folder or URL, which need not exist yet; or an artifact.
        options: Where to listen, and the limits.

    Example:
        >>> from jmemlayer.serving import server
        >>> server.serve("run", server.Options(port=8080, workers=2))  # doctest: +SKIP
    """
    family, address = options.address()
    run = paths.locate(run)
    if isinstance(run, Path) and run.is_file():  # A store may be away, and is not asked.
        raise OptionError(f"{run} is a file, not the folder of a run or an artifact")
    with socket.create_server(address, family=family) as listener:
        if options.workers == 1:
            return _work(None, run, options, lambda: listener, lambda: None)
        # It binds alone first, since a shared port could be bound even beside another server.
        listen = functools.partial(
            socket.create_server, listener.getsockname(), family=family, reuse_port=True
        )
    # XLA would give each worker a thread for every core. The other workers inherit this.
    os.environ.setdefault("PJRT_NPROC", str(max(1, (os.cpu_count() or 1) // options.workers)))
    with (
        listen() as listener,
        contextlib.closing(Team(options.workers, _assist, str(run), options, listen)) as team,
    ):
        return _work(team.first, run, options, lambda: listener, team.stop)


def log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    _LOGGER.setLevel(logging.INFO)


def _assist(
    worker: Worker, run: str, options: Options, listen: Callable[[], socket.socket]
) -> None:
    """Runs in each extra worker's process."""
    log_to_stderr()
    when_orphaned(lambda: os.kill(os.getpid(), signal.SIGTERM))
    _work(worker, paths.locate(run), options, listen, lambda: None)


class _Server(uvicorn.Server):
    on_exit: Callable[[], None]

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.on_exit()
        super().handle_exit(sig, frame)


@program_cache.enabled()
def _work(
    worker: Worker | None,
    run: paths.Location,
    options: Options,
    listen: Callable[[], socket.socket],
    on_exit: Callable[[], None],
) -> None:
    with contextlib.ExitStack() as stack:
        sys.setswitchinterval(_SWITCH_SECONDS)
        # Handing each program to another thread, and waiting for it, adds 0.3 ms to a request.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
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
        server: _Server = _Server(_config(endpoints, options))
        server.on_exit = on_exit
        # uvicorn raises the signal again after it has drained, which would make that a failure.
        for number in signal.SIGTERM, signal.SIGINT:
            stack.callback(signal.signal, number, signal.signal(number, server.handle_exit))
        if is_first := not (worker and worker.number):
            _LOGGER.info("Listening on %s, and waiting for a snapshot in %s", _url(listen()), run)
        follower.start()
        arguments = follower, shards, worker, metrics, serving
        threading.Thread(target=_become_ready, args=arguments, daemon=True).start()
        # The first worker answers probes at once. The others would answer 503 until they load.
        while not (is_first or server.should_exit or serving.wait(_POLL_SECONDS)):
            pass
        if is_first or serving.is_set():
            server.run([listen()])


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return (
        f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"
    )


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


def _become_ready(
    follower: Follower,
    shards: Shards | None,
    worker: Worker | None,
    metrics: ServerMetrics,
    serving: threading.Event,
) -> None:
    follower.wait_until_ready()
    if shards:
        shards.wait_until_up()
    # A full collection would otherwise walk all of JAX's objects, in the middle of a request.
    gc.collect()
    gc.freeze()
    if worker:
        worker.offer(metrics.registry.collect)
        metrics.reported = worker
        while not worker.all_are_ready():  # Or the first connections would all go to one worker.
            time.sleep(_POLL_SECONDS)
        if worker.number:  # By then the first, which already listens, is ready too.
            time.sleep(2 * _POLL_SECONDS)
    serving.set()
    _LOGGER.info("Ready, from %s", follower.stats().snapshot)
