"""What the front and the replicas tell each other. Ray pickles it."""

from dataclasses import dataclass, replace
from typing import Any, Self

from autodeploy.config.engine_config import EngineConfig
from autodeploy.config.llm_args import LlmArgs
from autodeploy.core.report import Report
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.engine.multimodal.support import MultimodalSupport
from autodeploy.engine.sampling_defaults import SamplingDefaults
from autodeploy.inputs.processor import InputProcessor
from autodeploy.ops.pooling import Pooling


@dataclass(frozen=True)
class ModelLimits:
    """The fields of a `LoadedModel` against which `RequestBuilder` checks a request."""

    config: EngineConfig
    num_blocks: int
    vocab_size: int
    num_logits: int
    hidden_size: int | None
    is_two_way: bool
    pooling: Pooling | None
    multimodal: MultimodalSupport

    @classmethod
    def of(cls, model: LoadedModel) -> Self:
        return cls(
            config=model.config,
            num_blocks=model.num_blocks,
            vocab_size=model.vocab_size,
            num_logits=model.num_logits,
            hidden_size=model.hidden_size,
            is_two_way=model.is_two_way,
            pooling=model.pooling,
            multimodal=replace(model.multimodal, vision=None),  # Placing images takes the module, so a replica does it.
        )


@dataclass(frozen=True)
class ModelDescription:
    """All that the front needs of the model, so that it reads none of the model's files."""

    identity: str  # Equal for replicas that give the same meaning to token ids.
    args: LlmArgs
    report: Report
    limits: ModelLimits
    tokenizer: Any
    input_processor: InputProcessor
    eos_token_ids: list[int]
    sampling_defaults: SamplingDefaults


@dataclass(frozen=True)
class AdapterPath:
    """Stands for a LoRA adapter in the front's requests. The replica that gets one reads the adapter itself."""

    path: str
    digest: bytes  # Of the path.
