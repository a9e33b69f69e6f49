"""Turns Ctrl-C and SIGTERM into a request that the loop grants between two steps."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Iterator
from typing import Any


@dataclasses.dataclass
class Caught:
    number: int | None = None  # Of the signal.


@contextlib.contextmanager
def deferring_signals() -> Iterator[Caught]:
    """Holds back the first signal. A second has its usual effect at once."""
    caught = Caught()
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def defer(number: int, _: Any) -> None:
        caught.number = number
        restore()

    previous = {number: signal.getsignal(number) for number in numbers}
    for number in numbers:
        signal.signal(number, defer)
    try:
        yield caught
    finally:
        restore()
