"""OpenAI's Responses API, as a translation to and from a chat. docs/serving/responses.md describes it."""

from autodeploy.serve.responses.routes import router, stored_router

__all__ = ["router", "stored_router"]
