"""Plugs our LLM into TensorRT-LLM. docs/trtllm.md describes it. Importing this changes nothing."""

from autodeploy.shim.trtllm.hooks import install

__all__ = ["install"]
