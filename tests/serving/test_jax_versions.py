"""Every supported jax serves what any other published."""

import dataclasses
import json
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx

import jmemlayer as jml
from jmemlayer import serving
from jmemlayer.serving.artifacts import artifact, publishing
from support import other_jax

# The interpreters of other environments, separated by spaces. .ci/run lists one for each jax.
OTHERS = os.environ.get("JMEMLAYER_OTHER_PYTHONS", "").split()
INPUTS = {"x": np.ones((2, 2), np.float32)}


def publish(path, score=lambda model, inputs: model(inputs["x"])):
    serving.publish(path, nnx.Linear(2, 1, rngs=nnx.Rngs(0)), score, INPUTS)


@pytest.mark.skipif(not OTHERS, reason="needs JMEMLAYER_OTHER_PYTHONS")
def test_each_jax_serves_what_each_published(tmp_path):
    def run(python, *arguments):
        command = [python, other_jax.__file__, *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, f"{python}: {done.stderr}"

    runs = {python: tmp_path / str(i) for i, python in enumerate([sys.executable, *OTHERS])}
    for python, folder in runs.items():
        run(python, "publish", folder)
    for python in runs:
        run(python, "serve", *runs.values())
    versions = {artifact.Artifact(artifact.find(folder)).jax_version for folder in runs.values()}
    assert len(versions) == len(runs)


def test_an_artifact_records_its_jax_and_holds_stablehlo_that_the_oldest_reads(tmp_path):
    publish(tmp_path)
    for file in artifact.SCORE, artifact.PORTABLE:
        minor = re.search(rb"StableHLO_v1\.(\d+)", (tmp_path / file).read_bytes())[1]
        assert int(minor) <= 17
    assert json.loads((tmp_path / "manifest.json").read_text())["about"]["jax"] == jax.__version__


@pytest.mark.parametrize("fault", ["unreadable", "unknown operation"])
def test_what_cannot_run_fails_as_it_loads_and_names_both_versions(tmp_path, monkeypatch, fault):
    def from_the_future(stages):
        files = export_functions(stages)
        function = jax.export.deserialize(bytearray(files[artifact.SCORE]))
        cut = dataclasses.replace(function, mlir_module_serialized=b"ML\xefR\xff")
        return files | {artifact.SCORE: bytes(cut.serialize())}

    def unknown(_, inputs):
        like = jax.ShapeDtypeStruct((2,), np.float32)
        call = jax.ffi.ffi_call("from_the_future", like, vmap_method="sequential")
        return inputs["x"] + call(np.ones(2, np.float32))

    export, export_functions = jax.export.export, publishing.export_functions
    allowed = [jax.export.DisabledSafetyCheck.custom_call("from_the_future")]
    with monkeypatch.context() as patch:
        patch.setattr(jax, "__version__", "9.9.9")
        if fault == "unreadable":
            patch.setattr(publishing, "export_functions", from_the_future)
            publish(tmp_path)
        else:
            patch.setattr(
                jax.export, "export", lambda f, **o: export(f, **o, disabled_checks=allowed)
            )
            publish(tmp_path, unknown)
    both = rf"jax 9\.9\.9, and jax {re.escape(jax.__version__)} cannot run it"
    with pytest.raises(jml.FormatError, match=both):
        serving.Predictor.load(tmp_path)
    follower = serving.Follower(tmp_path, serving.Predictor.replica(warm_up=False))
    assert not follower.poll() and re.search(both, follower.stats().last_error)
