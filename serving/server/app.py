"""The protocol's HTTP endpoints, and `/metrics`."""

import asyncio
import importlib.metadata
import time
from collections.abc import Callable
from concurrent.futures import Executor

import prometheus_client as prometheus
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from jmemlayer.serving.server import protocol
from jmemlayer.serving.server.admission import Admission
from jmemlayer.serving.server.metrics import ServerMetrics
from jmemlayer.serving.server.service import Model, Service


class Endpoints:
    """The event loop only moves bytes, so probes and refusals never wait for a model.

    Args:
        service, admission, metrics: See each.
        workers: Where requests are parsed and answered.
        is_serving: Whether the model has become ready.
        is_draining: Whether it still answers, but is about to stop.
    """

    def __init__(
        self,
        service: Service,
        admission: Admission,
        metrics: ServerMetrics,
        workers: Executor,
        is_serving: Callable[[], bool],
        is_draining: Callable[[], bool],
    ) -> None:
        self._service, self._admission, self._metrics = service, admission, metrics
        self._workers, self._is_serving, self._is_draining = workers, is_serving, is_draining
        self._version = importlib.metadata.version("jmemlayer")
        metrics.ready.set_function(self._is_ready)
        metrics.queued.set_function(lambda: admission.queued)

    def app(self) -> Starlette:
        routes = [
            Route("/v2/models/{model}/infer", self._infer, methods=["POST"]),
            Route("/v2/models/{model}/ready", self._model_ready),
            Route("/v2/models/{model}", self._model_metadata),
            Route("/v2/models/{model}/versions/{rest:path}", _no_versions, methods=["GET", "POST"]),
            Route("/v2/health/live", self._live),
            Route("/v2/health/ready", self._ready),
            Route("/v2", self._server_metadata),
            Route("/v2/", self._server_metadata),
            Route("/metrics", self._export_metrics),
        ]
        return Starlette(routes=routes, exception_handlers={HTTPException: _error, 500: _error})

    async def _live(self, _: Request) -> Response:
        return JSONResponse({"live": True})

    async def _ready(self, _: Request) -> Response:
        ready = self._is_ready()
        return JSONResponse({"live": True, "ready": ready}, 200 if ready else 503)

    async def _model_ready(self, request: Request) -> Response:
        self._check_name(request)
        ready = self._is_ready()
        return JSONResponse({"name": self._service.name, "ready": ready}, 200 if ready else 503)

    async def _server_metadata(self, request: Request) -> Response:
        self._admission.authorize(request)
        extensions = ["binary_tensor_data"]
        return JSONResponse(
            {"name": "jmemlayer", "version": self._version, "extensions": extensions}
        )

    async def _model_metadata(self, request: Request) -> Response:
        model = self._model(request)
        return JSONResponse(
            {
                "name": self._service.name,
                "platform": "jmemlayer_artifact",
                "inputs": [port.metadata() for port in model.inputs],
                "outputs": [port.metadata() for port in model.outputs],
            }
        )

    async def _export_metrics(self, request: Request) -> Response:
        self._admission.authorize(request)
        text = prometheus.generate_latest(self._metrics.registry)
        return Response(text, headers={"content-type": prometheus.CONTENT_TYPE_PLAIN_0_0_4})

    async def _infer(self, request: Request) -> Response:
        start, code = time.perf_counter(), 500
        try:
            self._model(request)
            async with self._admission.admit(request) as body:
                message = protocol.Message(body, request.headers.get(protocol.JSON_LENGTH_HEADER))
                loop = asyncio.get_running_loop()
                answer = await loop.run_in_executor(self._workers, self._answer, message)
            if isinstance(answer, str):
                raise HTTPException(400, answer)
            code = 200
            self._metrics.latency.observe(time.perf_counter() - start)
            return Response(answer.body, headers=answer.headers)
        except HTTPException as refusal:
            code = refusal.status_code
            raise
        finally:
            self._metrics.requests.labels(code).inc()

    def _answer(self, message: protocol.Message) -> protocol.Message | str:
        """The response, or what is wrong: an exception in a future would keep the body alive."""
        model = self._service.model
        assert model is not None
        try:
            request = protocol.read_request(message, model.inputs, model.outputs)
            return protocol.write_response(self._service.name, request, *model.infer(request))
        except protocol.ProtocolError as error:
            return str(error)

    def _model(self, request: Request) -> Model:
        self._admission.authorize(request)
        self._check_name(request)
        if self._service.model is None or not self._is_serving():
            cause = self._metrics.follower_stats().last_error or "it is waiting or loading"
            raise HTTPException(503, f"the model is not ready: {cause}", {"retry-after": "1"})
        return self._service.model

    def _check_name(self, request: Request) -> None:
        if (name := request.path_params["model"]) != self._service.name:
            raise HTTPException(404, f"the model is {self._service.name!r}, not {name[:80]!r}")

    def _is_ready(self) -> bool:
        return self._is_serving() and not self._is_draining()


async def _no_versions(_: Request) -> Response:
    raise HTTPException(404, "the model has no versions: leave the version out")


async def _error(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    return JSONResponse({"error": "an internal error, which is in the server's log"}, 500)
