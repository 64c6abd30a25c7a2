"""Turns a Hugging Face language model into a fast inference engine."""

import importlib
from typing import TYPE_CHECKING, Any

from autodeploy.importing import collector_paused

if TYPE_CHECKING:
    from autodeploy.args import CudaGraphConfig, KvCacheConfig, LlmArgs, LoraConfig
    from autodeploy.errors import (
        AutoDeployError,
        CheckpointError,
        DeploymentError,
        OptionError,
        RankError,
        RequestError,
    )
    from autodeploy.factories import ExportInfo, ModelFactory, ModelFactoryRegistry
    from autodeploy.guided import GuidedDecodingParams
    from autodeploy.inputs import ADInputProcessor
    from autodeploy.llm import LLM, DemoLLM
    from autodeploy.lora_request import LoRARequest
    from autodeploy.outputs import CompletionOutput, Logprob
    from autodeploy.report import Report
    from autodeploy.result import RequestOutput
    from autodeploy.sampling_params import SamplingParams
    from autodeploy.shim.stepwise import (
        AsyncEngineArgs,
        AsyncLLMEngine,
        EngineArgs,
        LLMEngine,
        TextPrompt,
        TokensPrompt,
    )
    from autodeploy.speculative import DraftTargetDecodingConfig, NGramDecodingConfig, SpeculativeConfig
    from autodeploy.torch_llm import TorchLLM

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "ADInputProcessor",
    "AsyncEngineArgs",
    "AsyncLLMEngine",
    "AutoDeployError",
    "CheckpointError",
    "CompletionOutput",
    "CudaGraphConfig",
    "DemoLLM",
    "DeploymentError",
    "DraftTargetDecodingConfig",
    "EngineArgs",
    "ExportInfo",
    "GuidedDecodingParams",
    "KvCacheConfig",
    "LLMEngine",
    "LlmArgs",
    "LoRARequest",
    "Logprob",
    "LoraConfig",
    "ModelFactory",
    "ModelFactoryRegistry",
    "NGramDecodingConfig",
    "OptionError",
    "RankError",
    "Report",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "SpeculativeConfig",
    "TextPrompt",
    "TokensPrompt",
    "TorchLLM",
]

# Searched in order, lightest first: importing PyTorch takes seconds.
_MODULES = (
    "errors",
    "guided",
    "lora_request",
    "outputs",
    "report",
    "sampling_params",
    "speculative",
    "args",
    "result",
    "shim.stepwise",
    "inputs",
    "factories",
    "torch_llm",
    "llm",
)


@collector_paused()
def __getattr__(name: str) -> Any:
    for module in _MODULES if name in __all__ else ():
        if found := getattr(importlib.import_module(f"{__name__}.{module}"), name, None):
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
