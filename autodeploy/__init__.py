"""Turns a Hugging Face language model into a fast inference engine."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from autodeploy.compat import MOVED_MODULES, MovedModuleImporter
from autodeploy.utils.gc import gc_paused

if TYPE_CHECKING:
    from autodeploy.config.guided_decoding import GuidedDecodingParams
    from autodeploy.config.llm_args import CudaGraphConfig, KvCacheConfig, LlmArgs, LoraConfig
    from autodeploy.config.lora_request import LoRARequest
    from autodeploy.config.sampling_params import SamplingParams
    from autodeploy.config.speculative import (
        DraftTargetDecodingConfig,
        Eagle3DecodingConfig,
        EagleDecodingConfig,
        MTPDecodingConfig,
        NGramDecodingConfig,
        SpeculativeConfig,
    )
    from autodeploy.core.outputs import CompletionOutput, Logprob
    from autodeploy.core.report import Report
    from autodeploy.errors import (
        AutoDeployError,
        CheckpointError,
        DeploymentError,
        OptionError,
        RankError,
        RequestError,
    )
    from autodeploy.factories import ExportInfo, ModelFactory, ModelFactoryRegistry
    from autodeploy.inputs.processor import ADInputProcessor
    from autodeploy.llm import LLM, DemoLLM
    from autodeploy.llmapi.result import RequestOutput
    from autodeploy.llmapi.scoring_output import (
        Classification,
        Entity,
        RankedDocument,
        ScoringOutput,
        TokenClassification,
    )
    from autodeploy.llmapi.torch_llm import TorchLLM
    from autodeploy.shim.stepwise import (
        AsyncEngineArgs,
        AsyncLLMEngine,
        EngineArgs,
        LLMEngine,
        TextPrompt,
        TokensPrompt,
    )

__version__ = "0.2.0"
__all__ = [
    "LLM",
    "ADInputProcessor",
    "AsyncEngineArgs",
    "AsyncLLMEngine",
    "AutoDeployError",
    "CheckpointError",
    "Classification",
    "CompletionOutput",
    "CudaGraphConfig",
    "DemoLLM",
    "DeploymentError",
    "DraftTargetDecodingConfig",
    "Eagle3DecodingConfig",
    "EagleDecodingConfig",
    "EngineArgs",
    "Entity",
    "ExportInfo",
    "GuidedDecodingParams",
    "KvCacheConfig",
    "LLMEngine",
    "LlmArgs",
    "LoRARequest",
    "Logprob",
    "LoraConfig",
    "MTPDecodingConfig",
    "ModelFactory",
    "ModelFactoryRegistry",
    "NGramDecodingConfig",
    "OptionError",
    "RankError",
    "RankedDocument",
    "Report",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "SpeculativeConfig",
    "TextPrompt",
    "TokenClassification",
    "TokensPrompt",
    "TorchLLM",
]

# The module of each public name. It is imported on first use, because importing PyTorch takes seconds.
_MODULE_OF = {
    "GuidedDecodingParams": "config.guided_decoding",
    "CudaGraphConfig": "config.llm_args",
    "KvCacheConfig": "config.llm_args",
    "LlmArgs": "config.llm_args",
    "LoraConfig": "config.llm_args",
    "LoRARequest": "config.lora_request",
    "SamplingParams": "config.sampling_params",
    "DraftTargetDecodingConfig": "config.speculative",
    "Eagle3DecodingConfig": "config.speculative",
    "EagleDecodingConfig": "config.speculative",
    "MTPDecodingConfig": "config.speculative",
    "NGramDecodingConfig": "config.speculative",
    "SpeculativeConfig": "config.speculative",
    "CompletionOutput": "core.outputs",
    "Logprob": "core.outputs",
    "Report": "core.report",
    "AutoDeployError": "errors",
    "CheckpointError": "errors",
    "DeploymentError": "errors",
    "OptionError": "errors",
    "RankError": "errors",
    "RequestError": "errors",
    "ExportInfo": "factories",
    "ModelFactory": "factories",
    "ModelFactoryRegistry": "factories",
    "ADInputProcessor": "inputs.processor",
    "DemoLLM": "llm",
    "LLM": "llm",
    "RequestOutput": "llmapi.result",
    "Classification": "llmapi.scoring_output",
    "Entity": "llmapi.scoring_output",
    "RankedDocument": "llmapi.scoring_output",
    "ScoringOutput": "llmapi.scoring_output",
    "TokenClassification": "llmapi.scoring_output",
    "TorchLLM": "llmapi.torch_llm",
    "AsyncEngineArgs": "shim.stepwise",
    "AsyncLLMEngine": "shim.stepwise",
    "EngineArgs": "shim.stepwise",
    "LLMEngine": "shim.stepwise",
    "TextPrompt": "shim.stepwise",
    "TokensPrompt": "shim.stepwise",
}

sys.meta_path.append(MovedModuleImporter())


@gc_paused()
def __getattr__(name: str) -> Any:
    if name in _MODULE_OF:
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    if f"{__name__}.{name}" in MOVED_MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
