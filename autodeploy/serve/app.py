"""Builds the FastAPI application from the routes and the middleware."""

from collections import Counter

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from autodeploy import LLM, __version__
from autodeploy.serve import anthropic, page, responses
from autodeploy.serve.errors import ApiError, as_api_error
from autodeploy.serve.middleware import GuardMiddleware
from autodeploy.serve.request_log import RequestLogMiddleware
from autodeploy.serve.request_record import ID_HEADER
from autodeploy.serve.routes import chat, completions, embeddings, lora, scoring, status, tokenize, training
from autodeploy.serve.service import Service
from autodeploy.serve.settings import ServerSettings
from autodeploy.serve.tracing import Tracing


def create_app(llm: LLM, settings: ServerSettings) -> FastAPI:
    """Builds the application that serves an LLM.

    Routes find `llm`, `settings` and `service` in `app.state`.

    Args:
        llm: The loaded model. From here on, none of its prompts may name a file.
        settings: The server's own options.

    Returns:
        An ASGI application.
    """
    # A factory's own input processor may lack the attribute. That is safe, since `resolve_images` passes on no path.
    if hasattr(llm.input_processor, "allow_paths"):
        llm.input_processor.allow_paths = False
    app = model_app(settings)
    app.state.llm = llm
    app.state.service = Service(llm, settings)
    return app


def empty_app(settings: ServerSettings) -> FastAPI:
    """Builds an application with the middleware and the error responses, and with no routes."""
    app = FastAPI(
        title="autodeploy",
        version=__version__,
        docs_url=None,  # These two pages load their scripts from other sites.
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": {"description": "The request is rejected."}},
        exception_handlers={
            HTTPException: _error_response,
            RequestValidationError: _error_response,
        },  # `GuardMiddleware` answers all others.
    )
    app.state.settings = settings
    app.state.error_counts = Counter[int]()  # By status.
    app.add_middleware(GuardMiddleware, settings=settings)
    if settings.allowed_origins:  # It goes around the guard, since a browser's preflight has no key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=[ID_HEADER, "retry-after"],
        )
    tracing = Tracing(settings.otlp_traces_endpoint) if settings.otlp_traces_endpoint else None
    app.add_middleware(RequestLogMiddleware, error_counts=app.state.error_counts, tracing=tracing)
    return app


def model_app(settings: ServerSettings) -> FastAPI:
    """Builds the application with all the routes of one model, which is still to be added."""
    app = empty_app(settings)
    app.include_router(chat.router)
    app.include_router(completions.router)
    app.include_router(embeddings.router)
    app.include_router(scoring.router)
    app.include_router(lora.router)
    app.include_router(tokenize.router)
    app.include_router(training.router)
    app.include_router(status.router)
    app.include_router(responses.router)
    app.include_router(anthropic.router)
    app.include_router(page.router)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if "route" not in request.scope and isinstance(error, HTTPException) and error.status_code == 404:
        error = ApiError(404, f"There is no route {request.scope['path'][:80]!r}. /openapi.json lists them.")
    return as_api_error(error).response(request.scope["path"])
