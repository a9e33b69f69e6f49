"""Lets a small program on a CPU run beside a long one, instead of waiting behind it."""

import threading
from typing import Any

from jax._src.lib import xla_client


def aside() -> Any:
    """A context in which this thread's programs have a queue of their own.

    A program still waits for its arguments, and a donation for the programs that read the array.
    Programs with collectives must not use it, since every device must run those in one order.
    """
    return xla_client.execution_stream_id(threading.get_native_id())
