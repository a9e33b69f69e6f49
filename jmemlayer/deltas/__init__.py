"""Deltas: capturing what training changes, the message format, and the logs that carry it."""

from typing import TYPE_CHECKING

from jmemlayer import lazy

if TYPE_CHECKING:
    from jmemlayer.deltas.capture import Capture as Capture
    from jmemlayer.deltas.logs import Log as Log
    from jmemlayer.deltas.logs import open_log as open_log
    from jmemlayer.deltas.message import Channel as Channel
    from jmemlayer.deltas.message import Delta as Delta
    from jmemlayer.deltas.message import Position as Position
    from jmemlayer.deltas.message import Rows as Rows
    from jmemlayer.deltas.message import decode as decode
    from jmemlayer.deltas.message import encode as encode
    from jmemlayer.deltas.patching import Patcher as Patcher
    from jmemlayer.deltas.taps import collect as collect

__all__, __getattr__, __dir__ = lazy.exports(__name__)
