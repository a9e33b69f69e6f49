"""On a machine's first run, compiles the CPU kernels in a second process.

Numba holds the interpreter while it compiles, so a thread could not do this beside the tracing.
"""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence

from jmemlayer.kernels.numba import caching, ffi

# What the commands need, in about the order in which they come to need it.
SCORING = "handlers.locate_dequantized", "handlers.locate", "handlers.gather"
SERVING = *SCORING, "search_handlers.scan_int8", "handlers.scatter"
TRAINING = (
    *SCORING,
    "handlers.scatter",
    "step_handlers.pool",
    "step_handlers.inspect_rows",
    "slot_handlers.assign",
    "step_handlers.initialize",
    "step_handlers.round_trip",
    "step_handlers.chain",
    "step_handlers.descend",
)


@contextlib.contextmanager
def compiling(bodies: Sequence[str]) -> Iterator[None]:
    """The process ends with the block, at the latest. If it fails, the work is only left undone."""
    command, silent = [sys.executable, "-P", "-m", __name__, *bodies], subprocess.DEVNULL
    with contextlib.ExitStack() as stack:
        if any(map(caching.is_missing, bodies)) and (os.process_cpu_count() or 1) > 1:
            with contextlib.suppress(OSError):  # Such as a limit on the number of processes.
                helper = subprocess.Popen(command, stdin=silent, stdout=silent, stderr=silent)
                stack.enter_context(helper)
                stack.callback(helper.kill)
                # A server would otherwise keep the ended process listed for months.
                threading.Thread(target=helper.wait, daemon=True).start()
        yield


if __name__ == "__main__":
    for body in sys.argv[1:]:
        ffi.register(body)
