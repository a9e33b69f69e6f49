"""The predictor as a server of the Open Inference Protocol, alone or in front of row shards."""

from typing import TYPE_CHECKING

from jmemlayer import lazy

if TYPE_CHECKING:
    from jmemlayer.serving.server.options import OptionError as OptionError
    from jmemlayer.serving.server.options import Options as Options
    from jmemlayer.serving.server.process import serve as serve

__all__, __getattr__, __dir__ = lazy.exports(__name__)
