"""Publishing and streaming a model, and scoring with what was published."""

from typing import TYPE_CHECKING

from jmemlayer import lazy

if TYPE_CHECKING:
    from jmemlayer.serving.artifacts.jagged import Jagged as Jagged
    from jmemlayer.serving.artifacts.publishing import NonFiniteError as NonFiniteError
    from jmemlayer.serving.artifacts.publishing import Publisher as Publisher
    from jmemlayer.serving.artifacts.publishing import publish as publish
    from jmemlayer.serving.artifacts.recommending import Recommendations as Recommendations
    from jmemlayer.serving.artifacts.retrieval import Retrieval as Retrieval
    from jmemlayer.serving.encoding.features import Encoding as Encoding
    from jmemlayer.serving.encoding.spelling import spell_ids as spell_ids
    from jmemlayer.serving.id_rules import encode_ids as encode_ids
    from jmemlayer.serving.streaming.follower import Follower as Follower
    from jmemlayer.serving.streaming.follower import FollowerStats as FollowerStats
    from jmemlayer.serving.streaming.follower import Replica as Replica
    from jmemlayer.serving.streaming.gate import HeldBackError as HeldBackError
    from jmemlayer.serving.streaming.live import LivePredictor as LivePredictor
    from jmemlayer.serving.streaming.live import Predictor as Predictor
    from jmemlayer.serving.streaming.row_feed import RowFeed as RowFeed
    from jmemlayer.serving.streaming.snapshots import RunInUseError as RunInUseError
    from jmemlayer.serving.streaming.streamer import Streamer as Streamer
    from jmemlayer.serving.streaming.streamer import StreamerStats as StreamerStats
    from jmemlayer.serving.streaming.versions import release as release
    from jmemlayer.serving.streaming.versions import rollback as rollback

__all__, __getattr__, __dir__ = lazy.exports(__name__)
