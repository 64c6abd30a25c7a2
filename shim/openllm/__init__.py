"""OpenLLM's model interface. docs/migrating/openllm.md describes it. The LangChain model is in `.langchain`."""

from autodeploy.shim.openllm.llm import LLM, Runner

__all__ = ["LLM", "Runner"]
