"""The service that answers clients: alone, or as the front of row shards."""

import logging
from collections.abc import Callable, Mapping

import jax

from jmemlayer.serving.artifacts.artifact import Artifact
from jmemlayer.serving.artifacts.predictor import BasePredictor
from jmemlayer.serving.server import ranker, recommender
from jmemlayer.serving.server.front import Front
from jmemlayer.serving.server.metrics import ServerMetrics
from jmemlayer.serving.server.options import Options
from jmemlayer.serving.server.service import Model, lineage
from jmemlayer.serving.server.shards import Shards
from jmemlayer.serving.streaming.live import PredictorReplica

_LOGGER = logging.getLogger("jmemlayer")


class PredictorService(PredictorReplica):
    """`is_held` says whether the snapshot that is being loaded is a rollback's."""

    names: tuple[str, ...] = (ranker.NAME, recommender.NAME)

    def __init__(
        self,
        options: Options,
        metrics: ServerMetrics,
        shards: Shards | None,
        is_held: Callable[[], bool],
    ) -> None:
        super().__init__(self._make_ready)
        self._tables, self._metrics = options.tables, metrics
        self._shards, self._is_held = shards, is_held
        self._mesh = jax.sharding.Mesh(jax.local_devices(), ("devices",)) if options.mesh else None
        if self._mesh:
            _LOGGER.info("Sharding the tables over %d devices", self._mesh.size)
        self.models: Mapping[str, Model] = {}

    def _make_ready(self, snapshot: Artifact, replaces: BasePredictor | None) -> BasePredictor:
        held, mesh = self._is_held(), self._mesh
        predictor = (
            Front(snapshot, self._shards, lineage(snapshot, held), self._tables, mesh, replaces)
            if self._shards
            else BasePredictor(snapshot, mesh=mesh, replaces=replaces)
        )
        models = {ranker.NAME: ranker.model(predictor, self._metrics)}
        if predictor.manifest.index:
            models[recommender.NAME] = recommender.model(predictor)
        predictor.warm_up()
        if isinstance(predictor, Front):
            predictor.take_over()
        # A rollback may go back to before a feature that clients now send.
        self.models = {name: m._replace(skips_unknown_inputs=held) for name, m in models.items()}
        return predictor
