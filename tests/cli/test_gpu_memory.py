"""Several commands share a GPU."""

import json
import os
import subprocess
import sys

import pytest

# After a command, prints the options with which JAX would open a GPU.
OPTIONS = """
import contextlib, json
from jmemlayer.cli.main import main
with contextlib.suppress(SystemExit):
    main()
from jaxlib import xla_client
print(json.dumps(xla_client.generate_pjrt_gpu_plugin_options()))
"""


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"preallocate": False}),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, {"preallocate": True}),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": ".4"}, {"memory_fraction": 0.4}),
    ],
)
def test_a_command_takes_memory_as_it_needs_it_unless_told_otherwise(settings, expected):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("XLA_")}
    command = [sys.executable, "-c", OPTIONS, "serve", "--help"]
    printed = subprocess.check_output(command, env=inherited | settings, text=True)
    options = json.loads(printed.splitlines()[-1])
    assert {k: options[k] for k in ("preallocate", "memory_fraction") if k in options} == expected
