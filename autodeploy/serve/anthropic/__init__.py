"""Anthropic's Messages API, as a translation to and from a chat. docs/serving/anthropic.md describes it."""

from autodeploy.serve.anthropic.routes import router

__all__ = ["router"]
