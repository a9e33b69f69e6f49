"""A front and two shards under load, while the trainer streams and restarts and a shard dies."""

import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jmemlayer import serving
from jmemlayer.serving.streaming import versions
from support import servers
from support.servers import Server, assert_own_rows, item_ids, request, reserved_port, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

CLIENTS = 32
CANDIDATES = 1000
ITEM_NUMBERS = 1000  # Twice the capacity, so that slots keep changing hands.
TABLES = ["--table", "memory", "--table", "authors"]


class Load:
    """Clients that check every answer, and go on until they are stopped."""

    def __init__(self, server):
        self._server, self._stopped, self.hit_rates = server, threading.Event(), []
        self._pause, self._pool = 0.05, ThreadPoolExecutor(CLIENTS)
        self._clients = [self._pool.submit(self._run, seed) for seed in range(CLIENTS)]

    def phase(self, until=lambda: True, requests=2 * CLIENTS):
        """Waits for `until`, and then for more requests. Returns their hit rate."""

        def alive():
            return not any(client.done() and client.result() for client in self._clients)

        self._pause = 1  # Servers that are loading need the cores.
        wait_until(lambda: alive() and until())
        self._pause = 0.05
        start = len(self.hit_rates) + CLIENTS
        wait_until(lambda: alive() and len(self.hit_rates) >= start + requests)
        return np.mean(self.hit_rates[start:])

    def close(self):
        self._stopped.set()
        self._pool.shutdown()
        for client in self._clients:
            client.result()

    def _run(self, seed):
        rng = np.random.default_rng(seed)
        with self._server.client() as client:
            while not self._stopped.is_set():
                items = item_ids(rng.integers(ITEM_NUMBERS, size=CANDIDATES))
                outputs = servers.infer(client, request(items))
                assert_own_rows(items, outputs)
                assert np.isfinite(outputs["scores"]).all()
                self.hit_rates.append(outputs["found"].mean())
                self._stopped.wait(self._pause * rng.uniform(0.5, 1.5))


class Trainer:
    """Streams from a thread."""

    def __init__(self, run, model):
        self.streamer = serving.Streamer(
            run, model, servers.score, servers.EXAMPLE, per_request=["user"], interval=0.05
        )
        self._stopped, self._pool = threading.Event(), ThreadPoolExecutor(1)
        self._training = self._pool.submit(self._train, model)

    def close(self):
        self._stopped.set()
        self._pool.shutdown()
        self._training.result()

    def _train(self, model):
        rng = np.random.default_rng(0)
        with self.streamer:
            while not self._stopped.wait(0.1):
                servers.write(model, item_ids(rng.integers(ITEM_NUMBERS, size=8)))
                self.streamer.update(model)


@pytest.mark.skipif(sys.platform != "linux", reason="the servers' memory is read from /proc")
def test_no_request_fails_and_no_row_is_wrong(tmp_path):
    run, model = tmp_path / "run", servers.Model()
    with contextlib.ExitStack() as stack:

        def start_shard(index):
            flags = [*TABLES, "--shard", f"{index}/2"]
            return stack.enter_context(Server(run, *flags, port=ports[index]))

        def held():
            return sum(server.metric("jmemlayer_rolled_back") for server in (front, *shards))

        def version(server, name="ranker"):
            return server.call("GET", f"/v2/models/{name}")[1]["versions"][0]

        def memory():
            return np.array([s.metric("process_resident_memory_bytes") for s in (front, shards[0])])

        ports = [stack.enter_context(reserved_port()) for _ in range(2)]
        urls = [word for port in ports for word in ("--shard-url", f"http://127.0.0.1:{port}")]
        front = stack.enter_context(Server(run, *TABLES, *urls, "--shard-deadline", 10))
        shards = [start_shard(0), start_shard(1)]
        for items in item_ids(range(ITEM_NUMBERS)).reshape(-1, 8):
            servers.write(model, items)
        trainer = stack.enter_context(contextlib.closing(Trainer(run, model)))
        load = stack.enter_context(contextlib.closing(Load(front.ready())))

        healthy = load.phase(lambda: front.metric("jmemlayer_shard_up") == 2)
        assert healthy > 0.3
        trainer.close()  # The next opens a new epoch, whose snapshot every server must load.
        trainer = stack.enter_context(contextlib.closing(Trainer(run, model)))
        load.phase(
            lambda: all(s.metric("jmemlayer_snapshot_loads_total") > 1 for s in (front, *shards))
        )
        versions.rollback(run)
        load.phase(lambda: held() == 3)
        assert len({version(front), *(version(shard, "rows") for shard in shards)}) == 1
        versions.release(run)
        load.phase(lambda: held() == 0)
        # Through all three swaps, the front never asked for a state that a shard lacked.
        assert front.metric("jmemlayer_shard_misses_total", reason="unreachable") == 0
        load.phase(requests=320)  # Buffers and pools reach their full size.
        before = memory()

        shards[1].kill()
        degraded = load.phase(requests=320)
        assert 0.1 * healthy < degraded < 0.7 * healthy
        assert front.metric("jmemlayer_shard_errors_total", shard="1") > 0
        assert front.metric("jmemlayer_shard_misses_total", shard="1", reason="unreachable") > 0

        shards[1] = start_shard(1)
        assert load.phase(lambda: front.metric("jmemlayer_shard_up") == 2, 320) > 0.8 * healthy
        # Keeping the requests or the answers since then would have taken over 25 MB.
        assert (memory() - before < 16 * 2**20).all(), (before, memory())

        load.close()
        trainer.close()
        assert front.metric("jmemlayer_requests_total") == len(load.hit_rates)
        assert front.metric("jmemlayer_time_to_serve_seconds_count") > 0
        inputs = request(item_ids(range(ITEM_NUMBERS)))
        expected = serving.Predictor.load(run).predict(inputs)["scores"]
        wait_until(lambda: np.allclose(front.infer(inputs)["scores"], expected, 1e-5, 1e-4))
        assert "Traceback" not in front.log
