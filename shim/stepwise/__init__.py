"""The step-wise engine of vLLM and Furiosa, over an `LLM`. docs/migrating/stepwise.md says what carries over."""

from autodeploy.shim.stepwise.args import AsyncEngineArgs, EngineArgs
from autodeploy.shim.stepwise.async_engine import AsyncLLMEngine
from autodeploy.shim.stepwise.base import TextPrompt, TokensPrompt
from autodeploy.shim.stepwise.engine import LLMEngine

__all__ = ["AsyncEngineArgs", "AsyncLLMEngine", "EngineArgs", "LLMEngine", "TextPrompt", "TokensPrompt"]
