"""Puts the routes together, and gives FastAPI's own errors OpenAI's shape."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from ramet.protocol.errors import ApiError, ErrorBody, invalid_body
from ramet.server.gate import Gate
from ramet.server.generation_routes import generation_routes
from ramet.server.model_routes import model_routes
from ramet.server.operator_routes import control_routes, status_routes
from ramet.server.responses import error_response
from ramet.server.rollout_routes import rollout_routes
from ramet.server.scoring_routes import scoring_routes
from ramet.server.service import Service
from ramet.server.trainer_routes import trainer_routes


def build_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="Ramet",
        docs_url=None,  # Those pages load scripts from other hosts.
        redoc_url=None,
        redirect_slashes=False,
        responses={"default": {"model": ErrorBody, "description": "An error."}},
        telemetry={"logs": False, "tracing": False, "metrics": False},  # They can quote a body.
        exception_handlers={RequestValidationError: _bad_body, HTTPException: _no_route},
    )
    app.add_middleware(Gate, service=service)
    for routes in (generation_routes, rollout_routes, scoring_routes, model_routes, status_routes):
        app.include_router(routes(service))
    if service.options.enable_control:
        app.include_router(control_routes(service))
        app.include_router(trainer_routes(service))
    return app


async def _bad_body(request: Request, error: RequestValidationError) -> Response:
    faults = error.errors()
    if faults[0]["type"] == "json_invalid":
        cause = f"{faults[0]['ctx']['error']} at character {faults[0]['loc'][1]}"
        return error_response(ApiError(400, f"the body is not valid JSON: {cause}"))
    return error_response(invalid_body([fault | {"loc": fault["loc"][1:]} for fault in faults]))


async def _no_route(request: Request, error: HTTPException) -> Response:
    message = f"{request.method} {request.scope['path']:.200}: {error.detail}"
    if error.status_code == 405 and request.scope["path"] == "/prefill_fairness":
        message += " (POST needs --enable-control)"
    return error_response(ApiError(error.status_code, message), error.headers)
