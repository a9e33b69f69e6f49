"""Publishing a model, and scoring with what was published."""

from typing import TYPE_CHECKING

from jmemlayer import lazy

if TYPE_CHECKING:
    from jmemlayer.serving.encoding import Encoding as Encoding
    from jmemlayer.serving.predictor import Predictor as Predictor
    from jmemlayer.serving.publishing import publish as publish

_EXPORTS = {"encoding": ("Encoding",), "predictor": ("Predictor",), "publishing": ("publish",)}
__all__, __getattr__, __dir__ = lazy.exports(__name__, _EXPORTS)
