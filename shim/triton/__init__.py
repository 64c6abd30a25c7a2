"""NeMo's exporter for Triton Inference Server, implemented on an `LLM`. docs/serving/triton-server.md describes it."""

from autodeploy.shim.triton.exporter import TritonExporter

__all__ = ["TritonExporter"]
