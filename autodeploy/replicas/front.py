"""The LLM that the front's server runs on. It checks and tokenizes requests, and has no weights."""

import hashlib
import os
from typing import TYPE_CHECKING, Any, cast

from autodeploy.config.llm_args import LoraConfig
from autodeploy.config.lora_request import LoRARequest
from autodeploy.config.sources import absolute_if_local
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.engine.request import RequestBuilder
from autodeploy.inputs.processor import ADInputProcessor
from autodeploy.llmapi.lora_manager import LoraManager
from autodeploy.llmapi.torch_llm import TorchLLM
from autodeploy.replicas.executor import FailoverExecutor, Replicas
from autodeploy.replicas.messages import AdapterPath

if TYPE_CHECKING:
    from autodeploy import LLM


class FrontLLM(TorchLLM):
    """The request API over replicas. Making one waits for the first of them.

    Args:
        replicas: The way to them.
        max_replicas: The most that there can be. The server admits as many requests as those can run.
    """

    refusal = None  # It never sleeps.

    def __init__(self, replicas: Replicas, max_replicas: int) -> None:
        executor = FailoverExecutor(replicas)
        model = executor.description
        self.report = model.report
        args = model.args.model_copy(update={"data_parallel_size": max_replicas})
        if isinstance(model.input_processor, ADInputProcessor):
            model.input_processor.max_seq_len = model.limits.config.max_seq_len
        limits = cast(LoadedModel, model.limits)
        builder = RequestBuilder(limits, model.tokenizer, model.eos_token_ids, model.sampling_defaults)
        adapters = _AdapterNames(args.lora_config, executor)
        super().__init__(args, model.tokenizer, model.input_processor, builder, executor, adapters=adapters)

    def as_llm(self) -> "LLM":
        """Returns this object for the server, which uses nothing of an `LLM` but the request API and the report."""
        return cast("LLM", self)


class _AdapterNames(LoraManager):
    """Keeps the names of adapters. Each request carries the path, so that any replica can serve it."""

    def __init__(self, config: LoraConfig | None, executor: FailoverExecutor) -> None:
        super().__init__(config, source=None)
        self._executor = executor

    def load(self, name: str, path: str | os.PathLike[str]) -> LoRARequest:
        full_path = str(absolute_if_local(os.fspath(path)))
        self._executor.check_adapter(full_path)
        return super().load(name, full_path)

    def get(self, path: str) -> Any:
        return AdapterPath(path, hashlib.sha256(os.fsencode(path)).digest())
