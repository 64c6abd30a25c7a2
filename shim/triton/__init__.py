"""NeMo's exporter for Triton Inference Server, over an `LLM`. docs/triton.md says what carries over."""

from autodeploy.shim.triton.exporter import TritonExporter

__all__ = ["TritonExporter"]
