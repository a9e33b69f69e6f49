"""The protocol's HTTP endpoints, and `/metrics`."""

import asyncio
import functools
import importlib.metadata
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import prometheus_client as prometheus
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from jmemlayer.serving.server import protocol
from jmemlayer.serving.server.admission import Admission
from jmemlayer.serving.server.lanes import Lanes
from jmemlayer.serving.server.metrics import ServerMetrics
from jmemlayer.serving.server.service import Abandoned, Model, Service, Unavailable
from jmemlayer.serving.streaming.follower import Follower

_CLIENT_GONE = 499  # As in nginx. It is counted, and reaches nobody.


class _Refusal(NamedTuple):
    status: int
    message: str


_CANNOT_RECOMMEND = _Refusal(
    404,
    "the model being served cannot recommend: publish it with retrieval=serving.Retrieval(...),"
    " or train it with this version of jmemlayer",
)


class Endpoints:
    """Slow work goes to the threads of `lanes`, so that probes and refusals do not wait for it.

    Args:
        service, follower, admission, metrics: See each.
        lanes: Where requests are parsed and answered.
        is_serving: Whether the model has become ready.
        is_draining: Whether it still answers, but is about to stop.
    """

    def __init__(
        self,
        service: Service,
        follower: Follower,
        admission: Admission,
        metrics: ServerMetrics,
        lanes: Lanes,
        is_serving: Callable[[], bool],
        is_draining: Callable[[], bool],
    ) -> None:
        self._service, self._admission, self._metrics = service, admission, metrics
        self._lanes, self._is_serving, self._is_draining = lanes, is_serving, is_draining
        self._follower, self._version = follower, importlib.metadata.version("jmemlayer")
        for name in service.names:
            metrics.latency.labels(name)  # So that it is reported from the start.
        metrics.ready.set_function(self._is_ready)
        metrics.queued.set_function(lambda: admission.queued)

    def app(self) -> Starlette:
        routes = [
            route
            for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}")
            for route in (
                Route(f"{model}/infer", self._infer, methods=["POST"]),
                Route(f"{model}/ready", self._model_ready),
                Route(model, self._model_metadata),
            )
        ]
        routes += [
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
        name = self._name(request)
        ready = self._is_ready() and name in self._service.models
        return JSONResponse({"name": name, "ready": ready}, 200 if ready else 503)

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
                "name": request.path_params["model"],
                "versions": [self._follower.version],
                "platform": "jmemlayer_artifact",
                "inputs": [port.metadata() for port in model.inputs],
                "outputs": [port.metadata() for port in model.outputs],
            }
        )

    async def _export_metrics(self, request: Request) -> Response:
        self._admission.authorize(request)
        text = await asyncio.to_thread(self._metrics.as_text)
        return Response(text, headers={"content-type": prometheus.CONTENT_TYPE_PLAIN_0_0_4})

    async def _infer(self, request: Request) -> Response:
        start, code = time.perf_counter(), 500
        try:
            self._model(request)
            name = request.path_params["model"]
            async with self._admission.admit(request) as (message, is_large):
                work = functools.partial(self._answer, name, message)
                # After the body, all that can be received is word that the client has gone.
                answer = await self._lanes[name, is_large].run(work, request.receive())
            if isinstance(answer, _Refusal):
                raise HTTPException(*answer)
            code = 200
            self._metrics.latency.labels(name).observe(time.perf_counter() - start)
            return Response(answer.body, headers=answer.headers)
        except HTTPException as refusal:
            code = refusal.status_code
            raise
        except Abandoned:
            code = _CLIENT_GONE
            return Response(status_code=code)
        finally:
            self._metrics.requests.labels(code).inc()

    def _answer(
        self, name: str, message: protocol.Message, abandoned: threading.Event
    ) -> protocol.Message | _Refusal:
        """A refusal is returned, not raised, since its traceback would keep the body in memory."""
        # The version is read first, so the model is never older than the response says.
        version, model = self._follower.version or "", self._service.models.get(name)
        if model is None:
            return _CANNOT_RECOMMEND
        try:
            request = protocol.read_request(
                message, model.inputs, model.outputs, model.skips_unknown_inputs
            )
            return protocol.write_response(name, version, request, *model.infer(request, abandoned))
        except protocol.ProtocolError as error:
            return _Refusal(400, str(error))
        except (Unavailable, Abandoned) as error:
            return _Refusal(503, str(error))

    def _model(self, request: Request) -> Model:
        self._admission.authorize(request)
        name = self._name(request)
        if not self._is_serving():
            cause = self._follower.stats().last_error or "it is waiting or loading"
            raise HTTPException(503, f"the model is not ready: {cause}", {"retry-after": "1"})
        if (model := self._service.models.get(name)) is None:
            raise HTTPException(*_CANNOT_RECOMMEND)
        return model

    def _name(self, request: Request) -> str:
        if (name := request.path_params["model"]) not in self._service.names:
            known = " or ".join(map(repr, self._service.names))
            raise HTTPException(404, f"the model is {known}, not {name[:80]!r}")
        if request.path_params.get("version") not in (None, self._follower.version):
            message = "that version is not being served: leave it out to get the current one"
            raise HTTPException(404, message)
        return name

    def _is_ready(self) -> bool:
        return self._is_serving() and not self._is_draining()


async def _error(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    return JSONResponse({"error": "an internal error, which is in the server's log"}, 500)
