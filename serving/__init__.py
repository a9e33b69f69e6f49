"""Publishing and streaming a model, and scoring with what was published."""

from typing import TYPE_CHECKING

from jmemlayer import lazy

if TYPE_CHECKING:
    from jmemlayer.serving.encoding import Encoding as Encoding
    from jmemlayer.serving.follower import Follower as Follower
    from jmemlayer.serving.follower import FollowerStats as FollowerStats
    from jmemlayer.serving.follower import Replica as Replica
    from jmemlayer.serving.live import LivePredictor as LivePredictor
    from jmemlayer.serving.predictor import Predictor as Predictor
    from jmemlayer.serving.publishing import Publisher as Publisher
    from jmemlayer.serving.publishing import publish as publish
    from jmemlayer.serving.snapshots import RunInUseError as RunInUseError
    from jmemlayer.serving.streamer import Streamer as Streamer
    from jmemlayer.serving.streamer import StreamerStats as StreamerStats

_EXPORTS = {
    "encoding": ("Encoding",),
    "follower": ("Follower", "FollowerStats", "Replica"),
    "live": ("LivePredictor",),
    "predictor": ("Predictor",),
    "publishing": ("Publisher", "publish"),
    "snapshots": ("RunInUseError",),
    "streamer": ("Streamer", "StreamerStats"),
}
__all__, __getattr__, __dir__ = lazy.exports(__name__, _EXPORTS)
