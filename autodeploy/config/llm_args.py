"""The options of a deployment. docs/options.md explains each."""

import os
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict, SettingsError

from autodeploy.config import trtllm_options
from autodeploy.config.sources import YamlFiles, dtype_name, normalize_aliases, path_list, path_text
from autodeploy.config.speculative import SpeculativeConfig
from autodeploy.errors import OptionError, suggestion

if TYPE_CHECKING:
    from autodeploy.factories import ModelFactory

MAX_RANKS = 1024
DEFAULT_RANK_TIMEOUT = 300

# Options whose feature does not exist here, with the values that ask for nothing.
_ONLY: dict[str, tuple[Any, ...]] = {
    "pipeline_parallel_size": (1,),
    "context_parallel_size": (1,),
    "moe_tensor_parallel_size": (None, -1, 1),
    "max_beam_width": (1,),
}


def _gpu_numbers(value: Any) -> Any:
    """Takes [0, 1], ["cuda:0", "cuda:1"] and "0,1"."""
    items = value.strip("[] ").split(",") if isinstance(value, str) else [value] if isinstance(value, int) else value
    if not isinstance(items, list | tuple | range):
        return items
    return [str(item).strip("\"' ").removeprefix("cuda:") for item in items]


Dtype = Annotated[Literal["auto", "float32", "float16", "bfloat16"], BeforeValidator(dtype_name)]
Share = Annotated[float, Field(ge=0, le=1), AfterValidator(lambda share: share or None)]  # AutoDeploy's 0 sets none.
AttentionBackend = Annotated[
    Literal["auto", "triton", "torch", "flashinfer", "trtllm"],
    BeforeValidator(lambda name: str(name).lower().removesuffix("_paged")),
]


class KvCacheConfig(BaseModel):
    model_config = ConfigDict(extra="forbid")

    free_gpu_memory_fraction: Share | None = None  # 0.9 on a GPU, 0.5 on a CPU.
    max_tokens: PositiveInt | None = None
    tokens_per_block: Annotated[int, Field(gt=0, le=4096)] = 32
    enable_block_reuse: bool = True
    enable_partial_reuse: bool = True  # A hint. Whole blocks are reused.
    dtype: Annotated[Literal["auto", "float32", "float16", "bfloat16", "int8", "fp8"], BeforeValidator(dtype_name)] = (
        "auto"
    )


class CudaGraphConfig(BaseModel):
    model_config = ConfigDict(extra="forbid")

    batch_sizes: list[PositiveInt] | None = None
    max_batch_size: Annotated[int, Field(ge=0)] = 0
    enable_padding: bool = True


class LoraConfig(BaseModel):
    model_config = ConfigDict(extra="forbid")

    max_loras: Annotated[int, Field(gt=0, le=1024)] = 8  # In the program, and so in one step.
    max_cpu_loras: PositiveInt = 32  # As read from their files.
    max_lora_rank: PositiveInt | None = None
    lora_dir: list[Annotated[str, BeforeValidator(path_text)]] = []  # These are read and checked at the start.
    lora_ckpt_source: Literal["hf"] = "hf"
    # Hints. Every product takes adapters.
    lora_target_modules: list[str] = []
    trtllm_modules_to_hf_modules: dict[str, str] = {}


_NESTED: dict[str, type[BaseModel]] = {
    "kv_cache_config": KvCacheConfig,
    "cuda_graph_config": CudaGraphConfig,
    "lora_config": LoraConfig,
    "speculative_config": SpeculativeConfig,
}


class LlmArgs(BaseSettings):
    """Keywords beat `AD_*` variables, which beat YAML files. None means that the size is chosen to fit."""

    model_config = SettingsConfigDict(
        extra="forbid", env_prefix="AD_", env_nested_delimiter="__", protected_namespaces=()
    )

    model: Annotated[str, BeforeValidator(path_text), Field(min_length=1)]
    revision: str | None = None
    model_factory: str = "auto"
    model_kwargs: dict[str, Any] = {}
    skip_loading_weights: bool = False
    trust_remote_code: bool = False
    tokenizer: Annotated[Any, BeforeValidator(path_text)] = None  # A name, a folder or a transformers tokenizer.
    tokenizer_revision: str | None = None
    tokenizer_mode: Literal["auto", "slow"] = "auto"
    tokenizer_kwargs: dict[str, Any] = {}
    skip_tokenizer_init: bool = False

    backend: Literal["_autodeploy"] = "_autodeploy"
    mode: Literal["auto", "graph", "transformers"] = "auto"
    device: Annotated[str, BeforeValidator(str), Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    dtype: Dtype = "auto"
    num_threads: Annotated[int, Field(gt=0, le=256)] | None = None
    attn_backend: AttentionBackend = "auto"
    compile_backend: Literal["torch-cudagraph", "torch-simple", "torch-compile", "torch-opt"] = "torch-cudagraph"
    cuda_graph_batch_sizes: list[PositiveInt] | None = None
    cuda_graph_config: CudaGraphConfig | None = None
    transforms: dict[str, dict[str, Any]] = {}

    quantize: Literal["int8", "int4", "gptq"] | None = None
    enable_lora: bool = False
    lora_config: LoraConfig | None = None  # It implies enable_lora.
    speculative_config: SpeculativeConfig | None = None

    cache_dir: Annotated[str | None, BeforeValidator(path_text)] = None
    cache_max_gb: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 20  # 0 turns the cache off.

    max_seq_len: Annotated[int, Field(ge=2)] | None = None
    max_input_len: PositiveInt | None = None
    max_batch_size: PositiveInt | None = None
    max_num_tokens: PositiveInt | None = None
    kv_cache_config: KvCacheConfig = KvCacheConfig()
    spare_blocks_ratio: Annotated[float, Field(ge=0, le=1)] = 0
    enable_chunked_prefill: bool = True
    disable_overlap_scheduler: bool | None = None
    stream_interval: PositiveInt = 1
    enable_iter_perf_stats: bool = True
    return_perf_metrics: bool = False
    guided_decoding_backend: Literal["llguidance", "xgrammar"] | None = None  # All three run llguidance.
    reasoning_parser: str | None = None  # For a server.

    yaml_default: Annotated[str | None, BeforeValidator(path_text)] = None
    yaml_extra: Annotated[list[str], BeforeValidator(path_list)] = []

    world_size: Annotated[int, Field(ge=0, le=MAX_RANKS)] = 1  # Under a launcher the default is all of its ranks.
    tensor_parallel_size: Annotated[int, Field(ge=1, le=MAX_RANKS)] = 1  # Another name for it.
    data_parallel_size: Annotated[int, Field(ge=1, le=MAX_RANKS)] = 1
    devices: Annotated[list[Annotated[int, Field(ge=0)]] | None, BeforeValidator(_gpu_numbers), NoDecode] = None
    rank_timeout: Annotated[float, Field(ge=1, le=1e6)] = DEFAULT_RANK_TIMEOUT
    runtime: Literal["trtllm", "demollm"] = "trtllm"

    pipeline_parallel_size: int = 1
    context_parallel_size: int = 1
    moe_tensor_parallel_size: int | None = None
    moe_expert_parallel_size: int | None = None
    max_beam_width: int = 1

    def __init__(self, /, **options: Any) -> None:
        if isinstance(options.get("kv_cache_config"), KvCacheConfig):  # So that it merges by key with a file's.
            options["kv_cache_config"] = options["kv_cache_config"].model_dump(exclude_unset=True)
        try:
            super().__init__(**normalize_aliases(options))
        except ValidationError as error:
            raise OptionError(" ".join(map(_explain, error.errors()))) from None
        except SettingsError as error:
            raise OptionError(f"An AD_* variable must hold JSON: {error}.") from None

    @classmethod
    def settings_customise_sources(cls, settings_cls: type[BaseSettings], *_: Any, **sources: Any) -> tuple[Any, ...]:  # type: ignore[override]
        return (
            sources["init_settings"],
            lambda: normalize_aliases(sources["env_settings"]()),
            YamlFiles(settings_cls, {}),
        )

    @model_validator(mode="before")
    @classmethod
    def _translate(cls, options: dict[str, Any]) -> dict[str, Any]:
        return trtllm_options.translated(options)

    @field_validator(*_ONLY)
    @classmethod
    def _refuse_absent_features(cls, value: Any, info: Any) -> Any:
        if value not in _ONLY[info.field_name]:
            raise ValueError(f"{value!r} is not supported; leave it at {_ONLY[info.field_name][0]!r}")
        return value

    @field_validator("tokenizer")
    @classmethod
    def _check_tokenizer(cls, value: Any) -> Any:
        if not isinstance(value, str | None) and not hasattr(value, "added_tokens_decoder"):
            raise ValueError(f"give a name, a folder or a transformers tokenizer, not {type(value).__name__}")
        return value

    @model_validator(mode="after")
    def _check_ranks(self) -> Self:
        if "world_size" in self.model_fields_set:
            self.tensor_parallel_size = self.world_size or 1
        if not self.world_size and self.runtime != "demollm":
            raise ValueError("world_size=0 is for DemoLLM. With world_size=1 the model runs in this process too")
        if self.runtime == "demollm" and self.data_parallel_size > 1:
            raise ValueError("DemoLLM runs one replica. Leave data_parallel_size unset, or use LLM")
        if self.devices is not None:
            if not self.devices or len(set(self.devices)) < len(self.devices):
                raise ValueError(f"devices={self.devices} must name a GPU of its own for each rank of a host")
            if self.device not in ("auto", "cuda"):
                raise ValueError(f"devices names GPUs, and device is {self.device!r}. Give only one of them")
        return self

    @model_validator(mode="after")
    def _check_spare_blocks(self) -> Self:
        if self.spare_blocks_ratio and self.runtime == "demollm":
            raise ValueError(
                "spare_blocks_ratio is for the scheduler, and DemoLLM has none. Leave it unset, or use LLM"
            )
        return self

    @model_validator(mode="after")
    def _complete_lora(self) -> Self:
        if self.lora_config and not self.enable_lora and "enable_lora" in self.model_fields_set:
            raise ValueError("lora_config needs adapters, and enable_lora is false. Leave one of them out")
        if self.lora_config or self.enable_lora:
            self.enable_lora, self.lora_config = True, self.lora_config or LoraConfig()
        return self

    def to_data(self, with_model: bool = True) -> dict[str, Any]:
        """For another rank. A tokenizer object stays behind, as do the model's own arguments unless `with_model`."""
        data = self.model_dump(exclude_unset=True, exclude={"tokenizer", "model_kwargs", "tokenizer_kwargs"})
        own = {"model_kwargs": self.model_kwargs, "tokenizer_kwargs": self.tokenizer_kwargs} if with_model else {}
        names = {"model": self.model, "tokenizer": self.tokenizer if isinstance(self.tokenizer, str) else None}
        return data | own | {key: os.path.abspath(x) if x and os.path.exists(x) else x for key, x in names.items()}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        """Reads neither the environment nor a file."""
        nested = {name: kind(**data[name]) for name, kind in _NESTED.items() if data.get(name) is not None}
        return cls.model_construct(None, **data | nested)

    def create_factory(self) -> "ModelFactory":
        from autodeploy.factories import ModelFactoryRegistry
        from autodeploy.factories.artifact import open_artifact
        from autodeploy.factories.sentence_transformers import choose_any_factory
        from autodeploy.store.folder import is_stored

        make: Any = choose_any_factory if self.model_factory == "auto" else ModelFactoryRegistry.get(self.model_factory)
        make = open_artifact if is_stored(self.model) else make
        return make(
            model=self.model,
            model_kwargs=self.model_kwargs,
            tokenizer=self.tokenizer if isinstance(self.tokenizer, str) else None,
            tokenizer_kwargs=self.tokenizer_kwargs | ({"use_fast": False} if self.tokenizer_mode == "slow" else {}),
            skip_loading_weights=self.skip_loading_weights,
            max_seq_len=self.max_seq_len or 512,  # For a factory whose model has no limit of its own.
            revision=self.revision,
            tokenizer_revision=self.tokenizer_revision,
            trust_remote_code=self.trust_remote_code,
        )


def explicit_options(args: LlmArgs) -> dict[str, Any]:
    """Keywords that mean the same, and read no file again."""
    options = args.to_data() | {"tokenizer": args.tokenizer}
    return options | {"yaml_default": None, "yaml_extra": []}


def _explain(error: Any) -> str:
    path = [str(part) for part in error["loc"]]
    name = ".".join(path)
    reason = error["msg"].removeprefix("Value error, ")
    if error["type"] == "extra_forbidden":
        owner = _NESTED.get(path[0] if path[1:] else "", LlmArgs)
        return f"Unknown option {name!r}.{suggestion(path[-1], owner.model_fields)}"
    if error["type"] in ("missing", "value_error"):
        reason += "" if reason.endswith((".", "?")) else "."
        return f"Option {name}: {reason}" if name else reason
    return f"Option {name}={error['input']!r}: {reason}."
