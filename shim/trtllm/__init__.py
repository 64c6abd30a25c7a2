"""A plug-in that runs this engine as TensorRT-LLM's `_autodeploy` backend.

Importing it changes nothing: call `install`. docs/migrating/trtllm.md describes it.
"""

from autodeploy.shim.trtllm.hooks import install

__all__ = ["install"]
