"""The online system: it trains a model of yours on a log, publishes it, and measures its gain."""

from typing import TYPE_CHECKING

from jmemlayer import lazy

if TYPE_CHECKING:
    from jmemlayer.serving.encoding.features import Feature as Feature
    from jmemlayer.serving.encoding.features import Tokens as Tokens
    from jmemlayer.trainers.config import Settings as Settings
    from jmemlayer.trainers.data.schema import Schema as Schema
    from jmemlayer.trainers.online.interface import ModelError as ModelError
    from jmemlayer.trainers.online.model import HALF_LIVES as HALF_LIVES
    from jmemlayer.trainers.online.model import OPTIONAL as OPTIONAL
    from jmemlayer.trainers.online.model import Activity as Activity
    from jmemlayer.trainers.online.model import Model as Model
    from jmemlayer.trainers.online.model import Setup as Setup
    from jmemlayer.trainers.online.model import Side as Side
    from jmemlayer.trainers.online.pool import Pool as Pool
    from jmemlayer.trainers.online.tokens import as_item_ids as as_item_ids
    from jmemlayer.trainers.online.tokens import embed_columns as embed_columns
    from jmemlayer.trainers.online.tokens import id_salt as id_salt

__all__, __getattr__, __dir__ = lazy.exports(__name__)
