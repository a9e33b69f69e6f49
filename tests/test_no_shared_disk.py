"""A trainer, a front and two shards that share only S3 and Redis, through a bad day."""

import contextlib
import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest
from typer.testing import CliRunner

from jmemlayer import serving
from jmemlayer.cli.main import app
from jmemlayer.trainers.online import checkpoints
from jmemlayer.trainers.online.run_folder import RunFolder
from support.brokers import Broker
from support.object_store import SECRET, shared_server
from support.servers import front_and_shards, keep_asking, triton_inputs, wait_until

pytestmark = pytest.mark.slow

ITEMS, NEW_ITEM, BURST = np.arange(100), 100, 5_000
RATES = np.where(ITEMS % 2, 0.4, 0.04)  # Of clicks, whoever the user is.
CONFIG = "dim = 8\ncapacity = 512\nembedding_capacity = 1024\ncheckpoint_interval = 5\n"
REQUEST = {"user": np.array([7]), "item": np.append(ITEMS, NEW_ITEM)}


def normalized_entropy(scores):
    """What it would be over endless sound events."""

    def loss(scores):
        return -np.mean(RATES * np.log(scores) + (1 - RATES) * np.log1p(-scores))

    return loss(scores[: len(ITEMS), 0]) / loss(RATES.mean())


class Log:
    """The trainer's input, which no server sees."""

    def __init__(self, folder):
        self.events, self.items, self.count = folder / "events.csv", folder / "items.csv", 0
        self.events.write_text("user,item,time,click\n")
        self.items.write_text("item,kind\n" + "".join(f"{i},k{i}\n" for i in ITEMS))
        self._random = np.random.default_rng(0)

    def add_events(self, count, all_positive=False):
        users, items = self._random.integers(50, size=count), self._random.choice(ITEMS, count)
        clicks = all_positive | (self._random.random(count) < RATES[items])
        rows = np.stack([users, items, self.count + np.arange(count), clicks], axis=1)
        with self.events.open("a") as file:
            file.write("".join("{},{},{},{}\n".format(*row) for row in rows))
        self.count += count

    def add_item(self, item):
        with self.items.open("a") as file:
            file.write(f"{item},k0\n")


@contextlib.contextmanager
def trainer(host, log, run, stream):
    """On a `host` of its own: an empty folder, which is its home."""
    host.mkdir()
    (host / "config.toml").write_text(CONFIG)
    command = [sys.executable, "-c", "from jmemlayer.cli.main import main; main()", "train"]
    command += [log.events, "--items", log.items, "--out", run, "--stream", stream, "--follow"]
    command += ["--user", "user", "--item", "item", "--time", "time", "--label", "click"]
    environment = os.environ | {"XDG_STATE_HOME": str(host), "JAX_NUM_CPU_DEVICES": "1"}
    with subprocess.Popen(
        [*command, "--config", "config.toml"], cwd=host, env=environment
    ) as process:
        try:
            yield process
        finally:
            process.kill()


class Answer:
    def __init__(self, client):
        result = client.infer("ranker", triton_inputs(REQUEST))
        self.version = result.get_response()["model_version"]
        self.scores, self.found = result.as_numpy("scores"), result.as_numpy("found")
        self.epoch, self.entropy = self.version.split(".")[0], normalized_entropy(self.scores)


@contextlib.contextmanager
def load(front):
    """Yields the list to which two clients add their answers. Raises if any request fails."""
    answers = []

    def ask():
        with front.client() as client:
            answers.append(Answer(client))

    with keep_asking(ask), keep_asking(ask):
        yield answers


def command(*arguments):
    result = CliRunner().invoke(app, list(arguments))
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture
def s3():
    with shared_server() as server:
        yield server


def test_a_burst_a_rollback_a_release_and_a_restart_fail_no_request(tmp_path, s3):
    run, log = s3.new_url(), Log(tmp_path)
    log.add_events(30_000)
    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(Broker())
        training = stack.enter_context(trainer(tmp_path / "first", log, run, redis.url))
        front, *shards = servers = stack.enter_context(
            front_and_shards(run, "--shard-deadline", 10)
        )
        client = stack.enter_context(front.ready().client())

        def wait(condition, what):
            def is_met():
                assert training.poll() is None, "the trainer exited"
                return condition()

            return wait_until(is_met, what)

        def everywhere(name, value):
            wait(lambda: all(s.metric(f"jmemlayer_{name}") == value for s in servers), name)

        def trained_on(host):
            """Waits until the trainer has had every event, once."""
            (file,) = wait(lambda: list((tmp_path / host).rglob("metrics.json")), "metrics")
            wait(lambda: json.loads(file.read_text())["events"] >= log.count, "the events")
            assert json.loads(file.read_text())["events"] == log.count

        def checkpointed():
            time.sleep(0.5)
            return checkpoints.history(RunFolder(run))[-1]["events"]

        trained_on("first")
        wait(lambda: Answer(client).entropy < 0.87, "a good model")  # No model beats 0.8.
        with load(front) as answers:
            good = Answer(client)
            assert good.found.tolist() == [True] * len(ITEMS) + [False]

            log.add_events(BURST, all_positive=True)
            trained_on("first")
            everywhere("gate_closed", 1)
            assert json.loads(command("inspect", run))["trainer"]["gate"] == "closed"
            held_back = Answer(client)
            log.add_events(40_000)
            trained_on("first")
            everywhere("gate_closed", 0)
            wait(lambda: Answer(client).version != held_back.version, "the gate to open")
            during = list(answers)
            assert max(answer.entropy for answer in during) < 1.1 * good.entropy
            assert all(answer.found[:-1].all() for answer in during)

            command("rollback", run, "--to", "0")
            everywhere("rolled_back", 1)
            first = json.loads(command("inspect", run))["snapshots"][0]
            reference = serving.Predictor.load(first["path"])
            expected = reference.predict(reference.encoding.encode(REQUEST))["scores"]
            log.add_item(NEW_ITEM)
            log.add_events(1_000)
            trained_on("first")
            rolled_back = Answer(client)
            assert rolled_back.version == first["version"] and not rolled_back.found[-1]
            np.testing.assert_allclose(rolled_back.scores, expected, rtol=1e-4)
            assert rolled_back.entropy > 1.1 * good.entropy  # It is from before any training.

            command("release", run)
            everywhere("rolled_back", 0)
            wait(lambda: Answer(client).found.all(), "the item that came meanwhile")
            wait(lambda: Answer(client).entropy < 1.1 * good.entropy, "the release")

            wait(lambda: checkpointed() == log.count, "a checkpoint")
            released, mark = Answer(client), len(answers)
            training.kill()
            log.add_events(1_000)
            training = stack.enter_context(trainer(tmp_path / "second", log, run, redis.url))
            wait(lambda: front.metric("jmemlayer_heartbeat_age_seconds") > 5, "a late heartbeat")
            trained_on("second")
            wait(lambda: Answer(client).epoch != released.epoch, "the new trainer's model")
            wait(lambda: Answer(client).found.all(), "every item")
            wait(lambda: front.metric("jmemlayer_heartbeat_age_seconds") < 5, "a heartbeat")
            assert Answer(client).entropy < 1.1 * good.entropy
            assert max(answer.entropy for answer in answers[mark:]) < 1.1 * good.entropy

        assert len(during) > 20 and len(answers) > mark + 20
        assert not front.metric("jmemlayer_shard_misses_total", reason="unreachable")
        assert all(shard.metric("jmemlayer_requests_total") for shard in shards)
        assert all("(rolled back)" in s.log and "(released)" in s.log for s in servers)
        for key in s3.objects(run):
            with contextlib.suppress(FileNotFoundError):  # The trainer may still be removing some.
                assert SECRET.encode() not in bytes(s3.client.get(key).bytes())
