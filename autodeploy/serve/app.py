"""Builds the FastAPI application from the routes and the middleware."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from autodeploy import LLM, __version__
from autodeploy.serve import anthropic, page, responses
from autodeploy.serve.errors import ApiError, as_api_error
from autodeploy.serve.middleware import GuardMiddleware
from autodeploy.serve.routes import chat, completions, embeddings, lora, scoring, status, tokenize, training
from autodeploy.serve.service import Service
from autodeploy.serve.settings import ServerSettings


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
    app.add_middleware(GuardMiddleware, settings=settings)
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
