"""Runs the tutorial's own commands, outside the checkout.

They use this environment's jmemlayer, or that in the `bin` folder named by JMEMLAYER_TUTORIAL_BIN.
"""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support.source import ROOT

COMMANDS = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text(), re.S | re.M)
END_OF_BLOCK = "-- end of block --"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def run_in_one_shell(blocks, folder):
    """Returns what each block printed."""
    tools = os.environ.get("JMEMLAYER_TUTORIAL_BIN", Path(sys.executable).parent)
    script = f"echo '{END_OF_BLOCK}'\n".join(blocks).replace("8000", str(free_port()))
    script = f"trap 'kill -9 $(jobs -p) 2>/dev/null || true' EXIT\n{script}"  # After a failure.
    environment = os.environ | {"PATH": f"{tools}:{os.environ['PATH']}", "no_proxy": "127.0.0.1"}
    output = folder / "output.log"
    with output.open("w") as file:
        shell = subprocess.Popen(["bash", "-ec", script], cwd=folder, env=environment, stdout=file)
    try:
        assert shell.wait(timeout=600) == 0
    finally:
        shell.terminate()
        for log in folder.glob("*.log"):
            print(f"{log.name}:\n{log.read_text()}")
    return output.read_text().split(END_OF_BLOCK)


@pytest.mark.slow
def test_a_new_item_is_recommended_rolled_back_and_released(tmp_path):
    printed = run_in_one_shell(COMMANDS, tmp_path)

    systems = json.loads((tmp_path / "report/compare.json").read_text())
    assert systems["memory_layer"]["hit_rate"] > systems["conventional"]["hit_rate"]
    assert (tmp_path / "report/report.html").exists()

    first, new, rolled_back, released = (
        output.strip().splitlines()[-1].split()
        for block, output in zip(COMMANDS, printed, strict=True)
        if "recommend" in block
    )
    assert [len(items) for items in (first, new, rolled_back, released)] == [20] * 4
    assert "new-video" in new and "new-video" in released
    assert "new-video" not in first and set(rolled_back) <= set(map(str, range(500)))

    status = json.loads((tmp_path / "live/snapshots/status.json").read_text())
    assert status["trainer"] == "stopped"
