"""OpenLLM's `LLM` class, implemented on `autodeploy.LLM`."""

import json
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any, Self

import torch

import autodeploy
from autodeploy.config.llm_args import LlmArgs
from autodeploy.config.lora_request import LoRARequest
from autodeploy.config.sampling_params import as_list
from autodeploy.errors import InvalidRequestError, OptionError, suggestion
from autodeploy.factories import ModelFactory
from autodeploy.shim.openllm import config, loading
from autodeploy.shim.openllm.running_request import RunningRequest
from autodeploy.shim.openllm.store import Store, StoredModel, Tag


class LLM:
    """A model behind the interface of OpenLLM's `LLM`.

    Create it with `from_pretrained`, which checks the options. The model is downloaded and loaded on first use.

    Attributes:
        config: The default generation options.
    """

    def __init__(
        self,
        model_id: str | os.PathLike[str],
        model_version: str | None,
        generation: dict[str, Any],
        options: dict[str, Any],
        adapters: dict[str, str],
        active_adapter: str | None,
    ) -> None:
        self.config = generation
        self._options = options
        self._adapters = adapters
        self._active_adapter = active_adapter
        self._args = LlmArgs(model=model_id, **options)
        self._store = Store(self._args, model_version)
        self._engine: autodeploy.LLM | None = None
        self._starting = threading.Lock()

    @classmethod
    def from_pretrained(
        cls,
        model_id: str | os.PathLike[str],
        model_version: str | None = None,
        quantize: str | None = None,
        adapter_id: str | os.PathLike[str] | None = None,
        adapter_name: str | None = None,
        adapter_map: Mapping[Any, str | None] | None = None,
        quantization_config: Any = None,
        trust_remote_code: bool = False,
        **attrs: Any,
    ) -> Self:
        """Checks the options and creates an `LLM`. Nothing is downloaded or loaded yet.

        Args:
            model_id: A Hub name or a folder.
            model_version: A revision on the Hub or, for a folder, the version in its `tag`.
            quantize: "int8", "int4" or "gptq".
            adapter_id: The folder or Hub name of one LoRA adapter, which is active from the start.
            adapter_name: That adapter's name. The default is "default".
            adapter_map: Several adapters, as a dict from folder or Hub name to name. The one named "default" or None
                is active from the start.
            quantization_config: A `BitsAndBytesConfig` with `load_in_8bit` or `load_in_4bit`, in place of `quantize`.
            trust_remote_code: Whether to run code that comes with the checkpoint.
            **attrs: Default generation options, such as `max_new_tokens`, or fields of `LlmArgs`.

        Raises:
            OptionError: An option is unknown, has a bad value or is not supported.
        """
        if not isinstance(model_version, str | None):
            raise OptionError(f"model_version must be a string, not {type(model_version).__name__}.")
        generation_options = {name: attrs.pop(name) for name in config.NAMES & attrs.keys()}
        generation = config.DEFAULTS | config.normalize(generation_options)
        config.sampling_params(generation)  # A bad value fails now.
        adapters = loading.named_adapters(adapter_id, adapter_name, adapter_map)
        if adapters:
            attrs.setdefault("enable_lora", True)
            if not attrs["enable_lora"]:
                raise OptionError("Adapters are given, and enable_lora is false. Leave it unset.")
        attrs["quantize"] = loading.quantization(quantize, quantization_config)
        options = loading.engine_options(attrs) | {"trust_remote_code": trust_remote_code}
        if "tokenizer_revision" in options:  # The engine is given a folder, which has no revisions.
            options.setdefault("tokenizer", model_id)
        default_name = adapter_name or loading.DEFAULT_ADAPTER
        active_adapter = default_name if default_name in adapters else None
        return cls(model_id, model_version, generation, options, adapters, active_adapter)

    @property
    def model_id(self) -> str:
        """The model's Hub name or folder."""
        return self._args.model

    @property
    def tag(self) -> Tag:
        """The model's name and version. The version is the Hub commit, or a hash of a folder's content."""
        return self._store.tag

    @property
    def llm_type(self) -> str:
        """A short name of the model: its folder's name, or its Hub name with dashes."""
        return self._store.name

    @property
    def identifying_params(self) -> dict[str, Any]:
        """Everything that affects the output. LangChain's cache is keyed by it."""
        from_variables = self._args.model_dump(exclude_unset=True, exclude={"model", *self._options})
        return {
            "configuration": _as_json(self.config),
            "model_ids": _as_json([self.model_id]),
            "tag": str(self.tag),
            "options": _as_json(self._options | from_variables),
            "class": f"{type(self).__module__}.{type(self).__qualname__}",
            "adapters": {name: self._store.adapter_hash(path) for name, path in self._adapters.items()},
            "adapter_name": self._active_adapter,
        }

    def import_model(self) -> StoredModel:
        """Downloads the model and its adapters from the Hub. Later starts use those files, and do not contact the Hub.

        Returns:
            The model's tag and local folder.
        """
        return self._store.add(list(self._adapters.values()), refresh=True)

    def ensure_model_id_exists(self) -> StoredModel:
        """Like `import_model`, but downloads only what has not been imported yet."""
        return self._store.add(list(self._adapters.values()), refresh=False)

    @property
    def engine(self) -> "autodeploy.LLM":
        """The `autodeploy.LLM` that runs the requests. The first access loads the model."""
        with self._starting:
            if self._engine is None:
                with ExitStack() as on_failure:
                    engine = on_failure.enter_context(autodeploy.LLM(self._store.folder(), **self._options))
                    self._load_adapters(engine, self._adapters)
                    on_failure.pop_all()
                self._engine = engine
            return self._engine

    @cached_property
    def model(self) -> Any:
        """The transformers module, in float32 and without adapters. It is a copy that generation does not use."""
        return self._load_module()

    @cached_property
    def tokenizer(self) -> Any:
        """The transformers tokenizer, set up for batches as OpenLLM's was.

        The engine has its own copy, unless an object was passed as `tokenizer`.
        """
        if not isinstance(self._args.tokenizer, str | None):
            return self._args.tokenizer
        factory = self._factory(weights=False)
        factory.tokenizer_kwargs = {"padding_side": "left", "truncation_side": "left"} | factory.tokenizer_kwargs
        tokenizer = factory.init_tokenizer()
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer

    def _factory(self, weights: bool) -> ModelFactory:
        return self._args.model_copy(update={"model": str(self._store.folder(weights))}).create_factory()

    def _load_module(self) -> Any:
        device = self._args.device.replace("auto", "cuda" if torch.cuda.is_available() else "cpu")
        module: Any = self._factory(weights=True).load_model(torch.float32, torch.device(device))
        module.name_or_path = self.model_id  # PEFT writes it into an adapter's config.
        return module

    def sanitize_parameters(self, prompt: str, **attrs: Any) -> tuple[str, dict[str, Any], dict[str, Any]]:
        """A hook for subclasses, which prepares a call of the model.

        Args:
            prompt: The prompt of the call.
            **attrs: The keywords of the call.

        Returns:
            The prompt, the keywords for `generate`, and the keywords for `postprocess_generate`.
        """
        return prompt, attrs, attrs

    def postprocess_generate(self, prompt: str, generation_result: Any, **attrs: Any) -> Any:
        """A hook for subclasses, which makes the result of a call.

        Args:
            prompt: The prompt from `sanitize_parameters`.
            generation_result: What `generate` has returned.
            **attrs: The keywords from `sanitize_parameters`.

        Returns:
            By default the text, or a list of texts if `n` is above 1.
        """
        records = [generation_result] if isinstance(generation_result, Mapping) else generation_result
        texts = [record["text"] if isinstance(record, Mapping) else record for record in records]
        return texts[0] if len(texts) == 1 else texts

    def __call__(self, prompt: str, **attrs: Any) -> Any:
        """Completes a prompt through `sanitize_parameters`, `generate` and `postprocess_generate`."""
        prompt, for_generate, for_postprocess = self.sanitize_parameters(prompt, **attrs)
        return self.postprocess_generate(prompt, self.generate(prompt, **for_generate), **for_postprocess)

    def predict(self, prompt: str, **attrs: Any) -> Any:
        """The same as calling the model."""
        return self(prompt, **attrs)

    def generate(self, prompt: str, **attrs: Any) -> list[dict[str, Any]]:
        """Completes a prompt.

        Args:
            prompt: The text to continue.
            **attrs: Generation options for this call, and `adapter_name`.

        Returns:
            For each of the `n` completions, a dict of its `text`, `usage` and `finish_reason`.
        """
        with self._start(prompt, attrs) as request:
            return request.wait()

    def generate_one(self, prompt: str, stop: str | Iterable[str] | None, **attrs: Any) -> list[dict[str, str]]:
        """Completes a prompt up to a stop string.

        Args:
            prompt: The text to continue.
            stop: Strings that end the completion.
            **attrs: Generation options for this call, and `adapter_name`.

        Returns:
            For each of the `n` completions, a dict of its `generated_text`.
        """
        with self._start(prompt, attrs | {"stop": stop}) as request:
            return [{"generated_text": record["text"]} for record in request.wait()]

    def generate_iterator(
        self,
        prompt: str,
        context_length: int | None = None,
        echo: bool = False,
        stream_interval: int = 2,
        stop: str | Iterable[str] | None = None,
        stop_token_ids: list[int] | None = None,
        **attrs: Any,
    ) -> Iterator[dict[str, Any]]:
        """Streams a completion. Closing the iterator aborts the request.

        Args:
            prompt: The text to continue.
            context_length: If given, the prompt loses its start until it fits in this many tokens with the completion.
            echo: Whether the text starts with the prompt.
            stream_interval: The number of tokens between two records.
            stop: Strings that end the completion.
            stop_token_ids: Tokens that end the completion.
            **attrs: Generation options for this call, and `adapter_name`.

        Yields:
            Dicts of the `text` so far, its `usage` and the `finish_reason`, which is None until the last.
        """
        attrs |= {"context_length": context_length, "echo": echo, "stop": stop, "stop_token_ids": stop_token_ids}
        with self._start(prompt, attrs | {"stream_interval": stream_interval}, streaming=True) as request:
            yield from request

    def _start(self, prompt: str, attrs: Mapping[str, Any], streaming: bool = False) -> RunningRequest:
        """Starts a request. Every way to generate calls this, also the service and the LangChain model."""
        attrs = dict(attrs)
        adapter_name = attrs.pop("adapter_name", None)
        echo = bool(attrs.pop("echo", False))
        interval = config.positive_int("stream_interval", attrs.pop("stream_interval", 1))
        stop = attrs.get("stop")
        if isinstance(stop, Iterable) and not isinstance(stop, str):
            attrs["stop"] = list(stop)
        generation = config.DEFAULTS | config.normalize(self.config) | config.normalize(attrs)
        params = config.sampling_params(generation, echo)
        if streaming and params.n > 1:
            raise OptionError(f"A stream holds one completion, and n is {params.n}. Use generate for several.")
        adapter = self._adapter(adapter_name)
        result = self.engine.generate_async(prompt, params, adapter, streaming=streaming)
        return RunningRequest(result, echo, interval)

    def embeddings(
        self, prompts: str | Sequence[str], adapter_name: str | None = None, truncate: bool = False
    ) -> dict[str, Any]:
        """Embeds texts.

        Args:
            prompts: One text or several.
            adapter_name: The adapter to use, in place of the active one.
            truncate: Whether a text that is too long is truncated. Otherwise it is an error.

        Returns:
            A dict of `embeddings`, with a list of floats for each text, and `num_tokens`, the tokens of all texts.
        """
        if not isinstance(prompts, Iterable):
            raise InvalidRequestError(f"prompts must be a list of texts, not {type(prompts).__name__}.")
        adapter = self._adapter(adapter_name)
        if isinstance(prompts, str):
            prompts = [prompts]
        results = []
        with ExitStack() as at_end:
            for prompt in prompts:
                results.append(self.engine.embed_async(prompt, lora_request=adapter, truncate=truncate))
                at_end.callback(results[-1].abort)
            vectors: list[Any] = [result.result().embedding for result in results]
        num_tokens = sum(len(result.prompt_token_ids) for result in results)
        return {"embeddings": [vector.tolist() for vector in vectors], "num_tokens": num_tokens}

    def set_adapter(self, adapter_name: str | None) -> None:
        """Chooses the adapter for calls that name none.

        Args:
            adapter_name: The name of an adapter that `from_pretrained` was given, or None for the base model.
        """
        if adapter_name is not None:
            self._check_adapter_name(adapter_name)
        self._active_adapter = adapter_name

    def apply_adapter(
        self,
        inference_mode: bool = True,
        adapter_type: str = "lora",
        load_adapters: str | list[str] | None = None,
        use_cache: bool = True,
    ) -> None:
        """Loads the model and checks the adapters now. Their files are read again whenever they have changed.

        Args:
            inference_mode: Must be True. For training, use `prepare_for_training`.
            adapter_type: Must be "lora".
            load_adapters: The names of the adapters to check. None and "all" mean all of them.
            use_cache: Accepted for compatibility, and ignored.
        """
        _require_lora(adapter_type)
        if not inference_mode:
            raise OptionError("inference_mode=False is not supported. Use prepare_for_training.")
        names = list(self._adapters) if load_adapters in (None, "all") else as_list(load_adapters)
        for name in names:
            self._check_adapter_name(name)
        self._load_adapters(self.engine, names)

    def _load_adapters(self, engine: "autodeploy.LLM", names: Iterable[str]) -> None:
        for name in names:
            engine.load_adapter(name, self._store.adapter_folder(self._adapters[name]))

    def _adapter(self, name: str | None) -> LoRARequest | None:
        """Returns the adapter for a call: the one that it names, or else the active one."""
        if name is None:
            name = self._active_adapter
        else:
            self._check_adapter_name(name)
        if name is None:
            return None
        return self.engine.adapters[name]

    def _check_adapter_name(self, name: Any) -> None:
        if not isinstance(name, str) or name not in self._adapters:
            advice = suggestion(str(name), self._adapters) or " Give it to from_pretrained in adapter_map."
            raise OptionError(f"No adapter is named {name!r}.{advice}")

    def prepare_for_training(
        self, adapter_type: str = "lora", use_gradient_checkpointing: bool = True, **peft_options: Any
    ) -> tuple[Any, Any]:
        """Wraps a new copy of the transformers module in a LoRA adapter that can be trained.

        Args:
            adapter_type: Must be "lora".
            use_gradient_checkpointing: Whether activations are computed again in the backward pass, to save memory.
            **peft_options: Fields of PEFT's `LoraConfig`.

        Returns:
            The PEFT model and the tokenizer.
        """
        from autodeploy.shim.openllm.training import trainable

        _require_lora(adapter_type)
        return trainable(self._load_module, use_gradient_checkpointing, peft_options), self.tokenizer

    def to_runner(self, **options: Any) -> Any:
        """Creates a BentoML service, whose workers each load the model.

        Args:
            **options: Options of `bentoml.service`.
        """
        from autodeploy.shim.openllm.runner import make_runner

        return make_runner(self, options)

    def shutdown(self) -> None:
        """Frees the engine. The next use loads the model again."""
        with self._starting:
            engine = self._engine
            self._engine = None
        if engine:
            engine.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()


def Runner(
    model_id: str | os.PathLike[str], *, ensure_available: bool = False, init_local: bool = False, **attrs: Any
) -> Any:
    """Creates a BentoML service for a model, as `LLM.from_pretrained(model_id, **attrs).to_runner()` does.

    Args:
        model_id: A Hub name or a folder.
        ensure_available: Whether to download the model now.
        init_local: Whether to load the model now, in this process.
        **attrs: The other arguments of `LLM.from_pretrained`.
    """
    runner = LLM.from_pretrained(model_id, **attrs).to_runner()
    if ensure_available:
        runner.download_model()
    if init_local:
        runner.init_local()
    return runner


def _require_lora(adapter_type: str) -> None:
    if str(getattr(adapter_type, "value", adapter_type)).lower() != "lora":
        raise OptionError(f"adapter_type={adapter_type!r} is not supported, because only 'lora' can be served.")


def _as_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)
