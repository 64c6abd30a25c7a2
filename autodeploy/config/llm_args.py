"""The options of an `LLM`, as the user gives them. docs/reference/options.md explains each."""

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

from autodeploy.config import trtllm_options, vllm_options
from autodeploy.config.kv_events import KvEventsConfig
from autodeploy.config.sources import (
    YamlFiles,
    absolute_if_local,
    normalize_aliases,
    normalize_dtype,
    path_list,
    path_text,
)
from autodeploy.config.speculative import SpeculativeConfig
from autodeploy.errors import OptionError, suggestion

if TYPE_CHECKING:
    from autodeploy.factories import ModelFactory

MAX_RANKS = 1024
DEFAULT_RANK_TIMEOUT = 300
DEFAULT_MAX_IMAGE_PIXELS = 500_000_000

# Options of unsupported features, each with its neutral values.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "pipeline_parallel_size": (1,),
    "context_parallel_size": (1,),
    "moe_tensor_parallel_size": (None, -1, 1),
    "max_beam_width": (1,),
}


def _parse_devices(value: Any) -> Any:
    """Converts 0, [0, 1], ["cuda:0", "cuda:1"] or "0,1" to a list of GPU indices, as text for pydantic to check."""
    if isinstance(value, str):
        value = value.strip("[] ").split(",")
    elif isinstance(value, int):
        value = [value]
    if not isinstance(value, list | tuple | range):
        return value
    return [str(item).strip("\"' ").removeprefix("cuda:") for item in value]


def _cache_dtype(value: Any) -> str:
    """Returns the standard name of a KV cache's type. vLLM has one for each kind of fp8."""
    return "fp8" if value in ("fp8_e4m3", "fp8_e5m2") else normalize_dtype(value)


Dtype = Annotated[Literal["auto", "float32", "float16", "bfloat16"], BeforeValidator(normalize_dtype)]
KvCacheDtype = Annotated[
    Literal["auto", "float32", "float16", "bfloat16", "int8", "fp8"], BeforeValidator(_cache_dtype)
]
# In AutoDeploy, 0 means that no fraction is set.
Share = Annotated[float, Field(ge=0, le=1), AfterValidator(lambda fraction: fraction or None)]
AttentionBackend = Annotated[
    Literal["auto", "triton", "torch", "flashinfer", "trtllm"],
    BeforeValidator(lambda name: str(name).lower().removesuffix("_paged")),
]


class KvCacheConfig(BaseModel):
    """The size and layout of the KV cache.

    Args:
        free_gpu_memory_fraction: The fraction of the memory left after the weights that the cache may take. The
            default is 0.9 on a GPU and 0.5 on a CPU.
        max_tokens: A second cap on the cache's size, in tokens.
        max_gpu_total_bytes: A third, in bytes for each rank, also on a CPU. 0 sets none.
        tokens_per_block: The block size. It is rounded up to a multiple of 32.
        enable_block_reuse: Whether to reuse the blocks of a prefix that was seen before (prefix caching).
        enable_partial_reuse: An ignored hint. Only whole blocks are reused.
        dtype: The type in which keys and values are stored. "auto" follows the model's `dtype`, and "fp8" gives an
            int8 cache.
    """

    model_config = ConfigDict(extra="forbid")

    free_gpu_memory_fraction: Share | None = None
    max_tokens: PositiveInt | None = None
    max_gpu_total_bytes: Annotated[int, Field(ge=0)] | None = 0
    tokens_per_block: Annotated[int, Field(gt=0, le=4096)] = 32
    enable_block_reuse: bool = True
    enable_partial_reuse: bool = True
    dtype: KvCacheDtype = "auto"


class CudaGraphConfig(BaseModel):
    """Which decode batches are captured as CUDA graphs. It has no effect on a CPU.

    Args:
        batch_sizes: The batch sizes to capture. The default is 1, 2, 4, and then steps of 8, 16 and 32.
        max_batch_size: The largest batch to capture. With 0, only the LLM's own limits apply.
        enable_padding: Whether a batch is padded to the next captured size. Otherwise only exact sizes are replayed.
    """

    model_config = ConfigDict(extra="forbid")

    batch_sizes: list[PositiveInt] | None = None
    max_batch_size: Annotated[int, Field(ge=0)] = 0
    enable_padding: bool = True


class LoraConfig(BaseModel):
    """The limits on LoRA adapters, and the adapters to load at start-up.

    Args:
        max_loras: The most adapters that the running requests can use at once, and so the most in one step.
        max_cpu_loras: The most adapters that are kept in host memory, as read from their files.
        max_cpu_gb: The most memory that they take together, in float32. One adapter is kept however large it is.
        max_lora_rank: Adapters of a higher rank are rejected.
        lora_dir: Adapters that are read and checked at start-up.
        lora_ckpt_source: The adapters' format. Only "hf", which is PEFT's, is supported.
        lora_target_modules: An ignored hint. Every linear layer takes adapters.
        trtllm_modules_to_hf_modules: An ignored hint, for the same reason.
    """

    model_config = ConfigDict(extra="forbid")

    max_loras: Annotated[int, Field(gt=0, le=1024)] = 8
    max_cpu_loras: PositiveInt = 32
    max_cpu_gb: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 8
    max_lora_rank: PositiveInt | None = None
    lora_dir: list[Annotated[str, BeforeValidator(path_text)]] = []
    lora_ckpt_source: Literal["hf"] = "hf"
    lora_target_modules: list[str] = []
    trtllm_modules_to_hf_modules: dict[str, str] = {}


_NESTED: dict[str, type[BaseModel]] = {
    "kv_cache_config": KvCacheConfig,
    "kv_events_config": KvEventsConfig,
    "cuda_graph_config": CudaGraphConfig,
    "lora_config": LoraConfig,
    "speculative_config": SpeculativeConfig,
}


class LlmArgs(BaseSettings):
    """The options of an `LLM`, under TensorRT-LLM's names.

    Keywords override `AD_*` environment variables, which override YAML files. A size that is None is chosen to fit
    the model and the machine. The fields from `pipeline_parallel_size` on are accepted for compatibility, and a value
    that asks for an unsupported feature is rejected.

    Args:
        model: A Hub name, a checkpoint's folder or an artifact's folder.
        revision: A branch, tag or commit on the Hub.
        model_factory: A name in `ModelFactoryRegistry`. "auto" chooses by the checkpoint.
        model_kwargs: Overrides for fields of the model's config.
        skip_loading_weights: Whether to use random weights.
        trust_remote_code: Whether to run code that comes with the checkpoint.
        tokenizer: A Hub name, a folder or a transformers tokenizer. The default is the model's own.
        tokenizer_revision: The tokenizer's revision on the Hub.
        tokenizer_mode: "slow" asks for a tokenizer that is written in Python.
        tokenizer_kwargs: Keywords for `AutoTokenizer.from_pretrained`.
        skip_tokenizer_init: Whether to run without a tokenizer, on token ids alone.
        allow_special_tokens: Whether a special token that is typed in a chat acts as that token, and not as text.
        backend: Always "_autodeploy", as in TensorRT-LLM.
        mode: "graph" runs the captured graph, and "transformers" runs the unmodified module. "auto" tries the first,
            and falls back to the second.
        device: "cpu", "cuda" or "cuda:N". "auto" takes a GPU if there is one.
        dtype: The type of the weights and the KV cache and, on a GPU, of the activations.
        num_threads: The number of CPU threads. The default is one for each usable core.
        attn_backend: "torch" runs attention in PyTorch. All other values select this engine's own kernel.
        compile_backend: How the graph is run. "torch-simple" uses no CUDA graphs, and on a CPU no C kernels.
        cuda_graph_batch_sizes: Another name for `cuda_graph_config.batch_sizes`.
        cuda_graph_config: Which batches are captured as CUDA graphs.
        transforms: Turns optional graph passes off, as in `{"fuse_qkv": {"enabled": False}}`.
        quantize: "int8" or "int4" quantizes the weights as they are loaded. "gptq" expects a GPTQ checkpoint.
        calibration_text: With `quantize="int4"`, a text like the model's real input, to which the rounding is fitted.
        enable_lora: Whether requests may use LoRA adapters.
        lora_config: The limits on adapters. It implies `enable_lora`.
        speculative_config: Turns on speculative decoding.
        auto_speculation: Without `speculative_config`, uses suffix drafts wherever they cannot change a result.
        cache_dir: The folder of the compile cache.
        cache_max_gb: The compile cache's size limit. 0 turns the cache off.
        max_seq_len: The most tokens of a prompt and its completion together.
        max_input_len: The most tokens of a prompt.
        max_image_pixels: The most pixels in all images of a prompt together.
        max_batch_size: The most sequences that run at once.
        max_num_tokens: The most tokens in one step.
        kv_cache_config: The size and layout of the KV cache.
        gpu_memory_utilization: The fraction of the device's total memory that the model and its KV cache may take.
        kv_events_config: Where the changes of the prefix cache are published, for a router.
        spare_blocks_ratio: The fraction of the KV cache that a new request must leave free.
        enable_chunked_prefill: Whether a prompt may be split over several steps.
        scheduling_policy: "fair" shares a step's tokens between the oldest prompt and shorter ones. "fcfs" computes
            prompts strictly in their order of arrival.
        disable_overlap_scheduler: With False, each step is launched before the tokens of the previous one are read.
            The default is True on a CPU and False on a GPU.
        stream_interval: A stream is updated at its first token, and then after every so many tokens.
        enable_iter_perf_stats: Whether to keep the records that `LLM.get_stats` returns.
        return_perf_metrics: Whether to fill `metrics_dict` for every request.
        generation_config: Where requests get sampling defaults from: "auto" for the model's generation_config.json,
            or a folder with such a file. None, "trtllm" and "vllm" give no defaults.
        override_generation_config: Further sampling defaults, under the keys of that file.
        seed: Sampled requests with no seed of their own each draw one from it, in the order of their arrival.
        guided_decoding_backend: If set, structured output is prepared at start-up. It always runs on llguidance.
        reasoning_parser: The server's reasoning parser.
        yaml_default: A YAML file of options, with the lowest priority.
        yaml_extra: More YAML files. A later one overrides an earlier one.
        world_size: The number of tensor-parallel ranks. Under a launcher, the default is all of its ranks.
        tensor_parallel_size: Another name for `world_size`.
        data_parallel_size: The number of replicas of the model.
        devices: The GPUs for the ranks of a host, as `[0, 1]` or "0,1".
        rank_timeout: The seconds after which a silent rank, or an unfinished step, ends the job.
        orchestrator_type: With "ray", a Ray cluster starts the ranks besides this process.
        runtime: "demollm" selects `DemoLLM`, the executor for debugging.

    Raises:
        OptionError: An option is unknown, has a bad value or contradicts another one.
    """

    model_config = SettingsConfigDict(
        extra="forbid", env_prefix="AD_", env_nested_delimiter="__", protected_namespaces=()
    )

    model: Annotated[str, BeforeValidator(path_text), Field(min_length=1)]
    revision: str | None = None
    model_factory: str = "auto"
    model_kwargs: dict[str, Any] = {}
    skip_loading_weights: bool = False
    trust_remote_code: bool = False
    tokenizer: Annotated[Any, BeforeValidator(path_text)] = None
    tokenizer_revision: str | None = None
    tokenizer_mode: Literal["auto", "slow"] = "auto"
    tokenizer_kwargs: dict[str, Any] = {}
    skip_tokenizer_init: bool = False
    allow_special_tokens: bool = False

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
    calibration_text: Annotated[str | None, Field(repr=False)] = None
    enable_lora: bool = False
    lora_config: LoraConfig | None = None
    speculative_config: SpeculativeConfig | None = None
    auto_speculation: bool = False

    cache_dir: Annotated[str | None, BeforeValidator(path_text)] = None
    cache_max_gb: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 20

    max_seq_len: Annotated[int, Field(ge=2)] | None = None
    max_input_len: PositiveInt | None = None
    max_image_pixels: PositiveInt = DEFAULT_MAX_IMAGE_PIXELS
    max_batch_size: PositiveInt | None = None
    max_num_tokens: PositiveInt | None = None
    kv_cache_config: KvCacheConfig = KvCacheConfig()
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | None = None
    kv_events_config: KvEventsConfig | None = None
    spare_blocks_ratio: Annotated[float, Field(ge=0, le=1)] = 0
    enable_chunked_prefill: bool = True
    scheduling_policy: Literal["fair", "fcfs", "priority"] = "fair"
    disable_overlap_scheduler: bool | None = None
    stream_interval: PositiveInt = 1
    enable_iter_perf_stats: bool = True
    return_perf_metrics: bool = False
    generation_config: Annotated[str | None, BeforeValidator(path_text)] = None
    override_generation_config: dict[str, Any] = {}
    seed: int | None = None
    guided_decoding_backend: Literal["llguidance", "xgrammar"] | None = None
    reasoning_parser: str | None = None

    yaml_default: Annotated[str | None, BeforeValidator(path_text)] = None
    yaml_extra: Annotated[list[str], BeforeValidator(path_list)] = []

    world_size: Annotated[int, Field(ge=0, le=MAX_RANKS)] = 1
    tensor_parallel_size: Annotated[int, Field(ge=1, le=MAX_RANKS)] = 1
    data_parallel_size: Annotated[int, Field(ge=1, le=MAX_RANKS)] = 1
    devices: Annotated[list[Annotated[int, Field(ge=0)]] | None, BeforeValidator(_parse_devices), NoDecode] = None
    rank_timeout: Annotated[float, Field(ge=1, le=1e6)] = DEFAULT_RANK_TIMEOUT
    orchestrator_type: Annotated[Literal["ray"] | None, BeforeValidator(lambda name: name or None)] = None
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
        """Lists the sources of options for pydantic-settings, from the highest priority to the lowest."""
        return (
            sources["init_settings"],
            lambda: normalize_aliases(sources["env_settings"]()),
            YamlFiles(settings_cls, {}),
        )

    @model_validator(mode="before")
    @classmethod
    def _translate(cls, options: dict[str, Any]) -> dict[str, Any]:
        return trtllm_options.translate(options)

    @field_validator(*_UNSUPPORTED)
    @classmethod
    def _reject_unsupported(cls, value: Any, info: Any) -> Any:
        neutral = _UNSUPPORTED[info.field_name]
        if value not in neutral:
            raise ValueError(f"{value!r} is not supported; leave it at {neutral[0]!r}")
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
    def _check_kv_events(self) -> Self:
        if not (self.kv_events_config and self.kv_events_config.enable_kv_cache_events):
            return self
        if self.data_parallel_size > 1 or self.runtime == "demollm" or not self.kv_cache_config.enable_block_reuse:
            raise ValueError(
                "kv_events_config needs the prefix cache of one replica, so it does not go with data_parallel_size,"
                " DemoLLM or enable_block_reuse=False. Start a server for each replica"
            )
        return self

    @model_validator(mode="after")
    def _check_calibration(self) -> Self:
        if self.calibration_text is not None and self.quantize != "int4":
            raise ValueError('calibration_text needs quantize="int4"')
        return self

    @model_validator(mode="after")
    def _complete_lora(self) -> Self:
        if self.lora_config and not self.enable_lora and "enable_lora" in self.model_fields_set:
            raise ValueError("lora_config needs adapters, and enable_lora is false. Leave one of them out")
        if self.lora_config or self.enable_lora:
            self.enable_lora = True
            self.lora_config = self.lora_config or LoraConfig()
        return self

    def to_data(self, with_model: bool = True) -> dict[str, Any]:
        """Returns the options that were set, as plain data to send to another rank.

        Local paths become absolute, and a tokenizer object is left out.

        Args:
            with_model: Whether to include `model_kwargs` and `tokenizer_kwargs`.
        """
        data = self.model_dump(exclude_unset=True, exclude={"tokenizer", "model_kwargs", "tokenizer_kwargs"})
        if with_model:
            data["model_kwargs"] = self.model_kwargs
            data["tokenizer_kwargs"] = self.tokenizer_kwargs
        data["model"] = absolute_if_local(self.model)
        data["tokenizer"] = absolute_if_local(self._tokenizer_name())
        return data

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        """Rebuilds the options from the result of `to_data`. It reads neither the environment nor a file."""
        fields = dict(data)
        for name, config_class in _NESTED.items():
            if data.get(name) is not None:
                fields[name] = config_class(**data[name])
        return cls.model_construct(None, **fields)

    def _tokenizer_name(self) -> str | None:
        """Returns the tokenizer's Hub name or folder, or None if it is unset or is an object."""
        return self.tokenizer if isinstance(self.tokenizer, str) else None

    def create_factory(self) -> "ModelFactory":
        """Creates the factory that builds the model and reads its weights and tokenizer.

        Raises:
            OptionError: `model_factory` is not registered.
            CheckpointError: The checkpoint cannot be found or read.
        """
        from autodeploy.factories import ModelFactoryRegistry
        from autodeploy.factories.artifact import open_artifact
        from autodeploy.factories.sentence_transformers import choose_any_factory
        from autodeploy.store.folder import is_stored
        from autodeploy.store.gguf_files import is_gguf

        make: Any = choose_any_factory
        if self.model_factory != "auto":
            make = ModelFactoryRegistry.get(self.model_factory)
        if self.model_factory in ("auto", "AutoModelForCausalLM") and is_gguf(self.model):
            from autodeploy.factories.gguf.factory import GgufFactory

            make = GgufFactory
        if is_stored(self.model):
            make = open_artifact
        tokenizer_kwargs = dict(self.tokenizer_kwargs)
        if self.tokenizer_mode == "slow":
            tokenizer_kwargs["use_fast"] = False
        return make(
            model=self.model,
            model_kwargs=self.model_kwargs,
            tokenizer=self._tokenizer_name(),
            tokenizer_kwargs=tokenizer_kwargs,
            skip_loading_weights=self.skip_loading_weights,
            max_seq_len=self.max_seq_len or 512,  # For a factory whose model has no limit of its own.
            revision=self.revision,
            tokenizer_revision=self.tokenizer_revision,
            trust_remote_code=self.trust_remote_code,
        )


def explicit_options(args: LlmArgs) -> dict[str, Any]:
    """Returns keywords that give an `LlmArgs` equal to `args`, without reading its YAML files again."""
    options = args.to_data() | {"tokenizer": args.tokenizer}
    return options | {"yaml_default": None, "yaml_extra": []}


def _explain(error: Any) -> str:
    """Turns one of pydantic's validation errors into a sentence that names the option."""
    path = [str(part) for part in error["loc"]]
    name = ".".join(path)
    reason = error["msg"].removeprefix("Value error, ")
    if error["type"] == "extra_forbidden":
        owner: type[BaseModel] = LlmArgs
        if len(path) > 1:
            owner = _NESTED.get(path[0], LlmArgs)
        known = [*owner.model_fields, *(vllm_options.TABLE if owner is LlmArgs else ())]
        return f"Unknown option {name!r}.{suggestion(path[-1], known)}"
    if error["type"] not in ("missing", "value_error"):
        return f"Option {name}={error['input']!r}: {reason}."
    if not reason.endswith((".", "?")):
        reason += "."
    if not name:  # The error is about several options together.
        return reason
    return f"Option {name}: {reason}"
