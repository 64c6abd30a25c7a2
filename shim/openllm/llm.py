"""OpenLLM's `LLM`, over ours."""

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
from autodeploy.shim.openllm.answer import Answer
from autodeploy.shim.openllm.store import Store, StoredModel, Tag


class LLM:
    """Made by `from_pretrained`, which checks the options. The model is fetched and deployed on first use.

    `config` holds the defaults for generation.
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
        """Further keywords are defaults for generation, or fields of `LlmArgs`."""
        if not isinstance(model_version, str | None):
            raise OptionError(f"model_version must be a string, not {type(model_version).__name__}.")
        generation = config.DEFAULTS | config.stated({name: attrs.pop(name) for name in config.NAMES & attrs.keys()})
        config.sampling_params(generation)  # A bad value fails now.
        adapters = loading.named_adapters(adapter_id, adapter_name, adapter_map)
        if adapters and not attrs.setdefault("enable_lora", True):
            raise OptionError("Adapters are given, and enable_lora is false. Leave it unset.")
        attrs |= {"quantize": loading.quantization(quantize, quantization_config)}
        options = loading.engine_options(attrs) | {"trust_remote_code": trust_remote_code}
        if "tokenizer_revision" in options:  # The engine is given a folder, which has no revisions.
            options.setdefault("tokenizer", model_id)
        first = adapter_name or loading.DEFAULT_ADAPTER
        return cls(model_id, model_version, generation, options, adapters, first if first in adapters else None)

    @property
    def model_id(self) -> str:
        return self._args.model

    @property
    def tag(self) -> Tag:
        """Its version is the Hub commit, or a hash of a folder's content."""
        return self._store.tag

    @property
    def llm_type(self) -> str:
        return self._store.name

    @property
    def identifying_params(self) -> dict[str, Any]:
        """What shapes an answer. LangChain's cache is keyed by it."""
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
        """Fetches the model and its adapters from the Hub. Later starts take those files, and ask the Hub nothing."""
        return self._store.add(list(self._adapters.values()), refresh=True)

    def ensure_model_id_exists(self) -> StoredModel:
        """Imports what has not been imported yet."""
        return self._store.add(list(self._adapters.values()), refresh=False)

    @property
    def engine(self) -> "autodeploy.LLM":
        """The deployment that answers."""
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
        """Set up for batches as OpenLLM's was. The engine has its own, unless an object was passed as `tokenizer`."""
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
        """For subclasses: the prompt, the keywords for `generate`, and those for `postprocess_generate`."""
        return prompt, attrs, attrs

    def postprocess_generate(self, prompt: str, generation_result: Any, **attrs: Any) -> Any:
        """For subclasses: the result of a call, from that of `generate`. Here it is the text, or a list of `n`."""
        records = [generation_result] if isinstance(generation_result, Mapping) else generation_result
        texts = [record["text"] if isinstance(record, Mapping) else record for record in records]
        return texts[0] if len(texts) == 1 else texts

    def __call__(self, prompt: str, **attrs: Any) -> Any:
        prompt, for_generate, for_postprocess = self.sanitize_parameters(prompt, **attrs)
        return self.postprocess_generate(prompt, self.generate(prompt, **for_generate), **for_postprocess)

    def predict(self, prompt: str, **attrs: Any) -> Any:
        return self(prompt, **attrs)

    def generate(self, prompt: str, **attrs: Any) -> list[dict[str, Any]]:
        """For each of the `n` answers, the record with which `generate_iterator` would end."""
        with self._start(prompt, attrs) as answer:
            return answer.wait()

    def generate_one(self, prompt: str, stop: str | Iterable[str] | None, **attrs: Any) -> list[dict[str, str]]:
        with self._start(prompt, attrs | {"stop": stop}) as answer:
            return [{"generated_text": record["text"]} for record in answer.wait()]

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
        """Records of the `text` so far, its `usage` and, in the last, the `finish_reason`. Closing it ends the work."""
        attrs |= {"context_length": context_length, "echo": echo, "stop": stop, "stop_token_ids": stop_token_ids}
        with self._start(prompt, attrs | {"stream_interval": stream_interval}, streaming=True) as answer:
            yield from answer

    def _start(self, prompt: str, attrs: Mapping[str, Any], streaming: bool = False) -> Answer:
        """Every way to generate comes through here, also the service and the LangChain model."""
        attrs = dict(attrs)
        adapter_name = attrs.pop("adapter_name", None)
        echo = bool(attrs.pop("echo", False))
        interval = config.counted("stream_interval", attrs.pop("stream_interval", 1))
        if isinstance(stop := attrs.get("stop"), Iterable) and not isinstance(stop, str):
            attrs["stop"] = list(stop)
        params = config.sampling_params(config.DEFAULTS | config.stated(self.config) | config.stated(attrs), echo)
        if streaming and params.n > 1:
            raise OptionError(f"A stream holds one answer, and n is {params.n}. Use generate for several.")
        adapter = self._adapter(adapter_name)
        return Answer(self.engine.generate_async(prompt, params, adapter, streaming=streaming), echo, interval)

    def embeddings(
        self, prompts: str | Sequence[str], adapter_name: str | None = None, truncate: bool = False
    ) -> dict[str, Any]:
        """`embeddings` has a list of floats for each prompt, and `num_tokens` counts the tokens of all."""
        if not isinstance(prompts, Iterable):
            raise InvalidRequestError(f"prompts must be a list of texts, not {type(prompts).__name__}.")
        adapter = self._adapter(adapter_name)
        results = []
        with ExitStack() as at_end:
            for prompt in [prompts] if isinstance(prompts, str) else prompts:
                results.append(self.engine.embed_async(prompt, lora_request=adapter, truncate=truncate))
                at_end.callback(results[-1].abort)
            vectors: list[Any] = [result.result().embedding for result in results]
        num_tokens = sum(len(result.prompt_token_ids) for result in results)
        return {"embeddings": [vector.tolist() for vector in vectors], "num_tokens": num_tokens}

    def set_adapter(self, adapter_name: str | None) -> None:
        """Chooses the adapter for calls that name none. None is the base model."""
        self._active_adapter = None if adapter_name is None else self._known(adapter_name)

    def apply_adapter(
        self,
        inference_mode: bool = True,
        adapter_type: str = "lora",
        load_adapters: str | list[str] | None = None,
        use_cache: bool = True,
    ) -> None:
        """Deploys the model and checks the adapters now. Their files are read again whenever they have changed."""
        _need_lora(adapter_type)
        if not inference_mode:
            raise OptionError("inference_mode=False is not supported. Use prepare_for_training.")
        wanted = self._adapters if load_adapters in (None, "all") else as_list(load_adapters)
        names = [self._known(name) for name in wanted]
        self._load_adapters(self.engine, names)

    def _load_adapters(self, engine: "autodeploy.LLM", names: Iterable[str]) -> None:
        for name in names:
            engine.load_adapter(name, self._store.adapter_folder(self._adapters[name]))

    def _adapter(self, name: str | None) -> LoRARequest | None:
        name = self._active_adapter if name is None else self._known(name)
        return None if name is None else self.engine.adapters[name]

    def _known(self, name: Any) -> str:
        if not isinstance(name, str) or name not in self._adapters:
            advice = suggestion(str(name), self._adapters) or " Give it to from_pretrained in adapter_map."
            raise OptionError(f"No adapter is named {name!r}.{advice}")
        return name

    def prepare_for_training(
        self, adapter_type: str = "lora", use_gradient_checkpointing: bool = True, **peft_options: Any
    ) -> tuple[Any, Any]:
        """A PEFT model around a new copy of the module, and the tokenizer. The options are those of `LoraConfig`."""
        from autodeploy.shim.openllm.training import trainable

        _need_lora(adapter_type)
        return trainable(self._load_module, use_gradient_checkpointing, peft_options), self.tokenizer

    def to_runner(self, **options: Any) -> Any:
        """A BentoML service, whose workers each deploy the model. The options are those of `bentoml.service`."""
        from autodeploy.shim.openllm.runner import make_runner

        return make_runner(self, options)

    def shutdown(self) -> None:
        """Frees the deployment. The next use makes a new one."""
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
    """`LLM.from_pretrained(model_id, **attrs).to_runner()`. The two flags import the model, and deploy it here."""
    runner = LLM.from_pretrained(model_id, **attrs).to_runner()
    if ensure_available:
        runner.download_model()
    if init_local:
        runner.init_local()
    return runner


def _need_lora(adapter_type: str) -> None:
    if str(getattr(adapter_type, "value", adapter_type)).lower() != "lora":
        raise OptionError(f"adapter_type={adapter_type!r} is not supported, because only 'lora' can be served.")


def _as_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)
