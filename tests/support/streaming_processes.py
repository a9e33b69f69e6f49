"""Trainers and predictors in processes of their own, which answer a line with a line of JSON."""

import functools
import json
import os
import queue
import resource
import subprocess
import sys
import threading
import time
from pathlib import Path


class Process:
    def __init__(self, role, **arguments):
        paths = [str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH", "")]
        self._process = subprocess.Popen(
            [sys.executable, "-m", "support.streaming_processes", role, json.dumps(arguments)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,  # A pipe, which a limit on the size of files leaves alone.
            text=True,
        )
        self._answers, self._printed = queue.Queue(), []
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def ask(self, command):
        print(command, file=self._process.stdin, flush=True)
        return self.answer()

    def answer(self):
        line = self._answers.get(timeout=180)
        assert line is not None, "".join(self._printed[-60:])
        return json.loads(line)

    def kill(self):
        self._process.kill()
        self._process.wait()
        self._reader.join()

    def _read(self):
        for line in self._process.stdout:
            if line.startswith("answer "):
                self._answers.put(line.removeprefix("answer "))
            else:
                self._printed.append(line)
        self._answers.put(None)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._process.stdin.close()
        self._process.stdout.close()


def _answer(value):
    print("answer", json.dumps(value), flush=True)


def trainer(streams, checkpoint, seed):
    """Trains a model for each run, from `checkpoint` if that exists."""
    import numpy as np

    import jmemlayer as jml
    from support import streaming

    rng, models = np.random.default_rng(seed), {run: streaming.Model() for run in streams}
    if Path(checkpoint).exists():
        for model in models.values():
            model.memory.load(jml.restore(checkpoint))
    streaming.train(streaming.Model(), rng)  # Compiles.
    commands = queue.Queue()
    threading.Thread(target=lambda: [*map(commands.put, sys.stdin)], daemon=True).start()
    assert commands.get() == "start\n"
    streamers = {
        run: streaming.open_streamer(run, models[run], stream=stream, parameter_interval=0.02)
        for run, stream in streams.items()
    }
    _answer("started")
    training, limits = True, resource.getrlimit(resource.RLIMIT_FSIZE)
    while True:
        for run, model in models.items():
            streaming.train(model, rng, int(training))
            streamers[run].update(model)
        try:
            command = commands.get(timeout=0.005).strip()
        except queue.Empty:
            continue
        training = {"pause": False, "resume": True}.get(command, training)
        if command == "save":
            jml.save(checkpoint, model.memory.table)
        elif command in ("fill", "free"):  # Writes are cut short and then fail, as on a full disk.
            resource.setrlimit(
                resource.RLIMIT_FSIZE, (99, limits[1]) if command == "fill" else limits
            )
        if command == "pause":
            _answer({run: streaming.trained(model) for run, model in models.items()})
        else:
            _answer({run: streamer.stats()._asdict() for run, streamer in streamers.items()})


def predictor(runs):
    from jmemlayer import serving
    from support import streaming

    assert sys.stdin.readline() == "start\n"
    lives = {run: serving.Predictor.follow(run, warm_up=False) for run in runs}
    _answer("started")
    for _ in sys.stdin:
        _answer({run: streaming.served(live.predictor) for run, live in lives.items()})


def distributed(run, port, index):
    """One of two processes that train a sharded table, by callback and by `collect` in turn."""
    import jax

    address = f"127.0.0.1:{port}"
    jax.config.update("jax_num_cpu_devices", 1)
    jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)
    import numpy as np
    import pytest
    from flax import nnx
    from jax.experimental.multihost_utils import process_allgather

    import jmemlayer as jml
    from jmemlayer import deltas, serving
    from support import streaming

    mesh = jax.sharding.Mesh(jax.devices(), ("devices",))
    layer = jml.MemoryLayer(64, 8, max_probe=8, num_buckets=4, mesh=mesh)
    open_streamer = functools.partial(
        serving.Streamer,
        run,
        layer,
        lambda layer, inputs: layer.read(inputs["item"]).rows,
        {"item": jml.int64([1])},
        interval=0.01,
        parameter_interval=0.02,
        snapshot_interval=0.1,
        keep=100,
        check=lambda _: not (index and spoilt),
    )
    spoilt = False
    streamer = open_streamer()
    with pytest.raises(serving.RunInUseError):  # In both, though only the first takes the lock.
        open_streamer()
    graph, state = nnx.split(layer)

    @jax.jit(donate_argnums=0)
    def step(state, ids, rows):
        layer = nnx.merge(graph, state)
        with deltas.collect() as changes:
            jml.committing(lambda layer: layer.write(ids, rows))(layer)
        layer.delete(ids[:2])
        return nnx.state(layer), changes

    rng = np.random.default_rng(0)
    for number in range(44):
        if number == 40:  # From here on, one process objects. Nothing more may go out.
            assert streamer.flush(state)
            table = process_allgather(nnx.merge(graph, state).table.quantize(), tiled=True)
            spoilt = True
        ids, rows = jml.int64(rng.integers(0, 200, 16)), rng.random((16, 8), np.float32)
        state, changes = step(state, ids, rows)
        streamer.update(state, changes)
        time.sleep(0.003 * index)  # Their clocks must not decide anything.
    streamer.close()
    _answer([streaming.digest([], {"": table}), streamer.stats()._asdict()])


if __name__ == "__main__":
    globals()[sys.argv[1]](**json.loads(sys.argv[2]))
