"""The entry point: a model's name in, a running engine out."""

import os
from pathlib import Path
from typing import Any, Self

from autodeploy.config.llm_args import DEFAULT_RANK_TIMEOUT, LlmArgs
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.engine.request import RequestBuilder
from autodeploy.errors import CheckpointError, OptionError
from autodeploy.executor import rank_main
from autodeploy.executor.cluster import Cluster
from autodeploy.inputs.processor import ADInputProcessor
from autodeploy.llmapi.lora_manager import LoraManager
from autodeploy.llmapi.torch_llm import TorchLLM
from autodeploy.loader import saving
from autodeploy.loader.inputs import open_inputs
from autodeploy.shim.demollm import DemoGenerationExecutor
from autodeploy.store.folder import is_stored


class LLM(TorchLLM):
    """Deploys a model and serves requests on it. The keywords are the fields of `LlmArgs`.

    `args` holds the options with every size filled in, and `report` says how the model was deployed.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        tokenizer: Any = None,
        tokenizer_mode: str | None = None,
        skip_tokenizer_init: bool | None = None,
        trust_remote_code: bool | None = None,
        tensor_parallel_size: int | None = None,
        dtype: Any = None,
        revision: str | None = None,
        tokenizer_revision: str | None = None,
        **kwargs: Any,
    ) -> None:
        named = {
            "model": model,
            "tokenizer": tokenizer,
            "tokenizer_mode": tokenizer_mode,
            "skip_tokenizer_init": skip_tokenizer_init,
            "trust_remote_code": trust_remote_code,
            "tensor_parallel_size": tensor_parallel_size,
            "dtype": dtype,
            "revision": revision,
            "tokenizer_revision": tokenizer_revision,
        }
        # What the caller left out must not hide a value from the environment or a YAML file.
        ranks = start_ranks({name: value for name, value in named.items() if value is not None} | kwargs)
        try:
            args = ranks.args
            self.factory = args.create_factory()
            self.factory.prefetch_checkpoint()
            tokenizer, input_processor, example = open_inputs(args, self.factory)
            loaded_model = ranks.deploy(self.factory, example)
            self.report = loaded_model.report
            if isinstance(input_processor, ADInputProcessor):
                input_processor.max_seq_len = loaded_model.config.max_seq_len
            builder = RequestBuilder(loaded_model, tokenizer, self.factory.get_eos_token_ids())
            self._source = loaded_model.source
            adapters = LoraManager(args.lora_config, loaded_model.source)
            executor = (
                _demo_executor(loaded_model, ranks) if args.runtime == "demollm" else ranks.executor(loaded_model)
            )
        except BaseException:
            ranks.close()
            raise
        if args.runtime == "demollm" and type(self) is LLM:  # A file or a variable may have asked for it.
            self.__class__ = DemoLLM
        super().__init__(
            loaded_model.config.fill_in(args), tokenizer, input_processor, builder, executor, ranks.close, adapters
        )

    @classmethod
    def from_artifacts(cls, path: str | os.PathLike[str], **kwargs: Any) -> Self:
        """The same as `LLM(model=path)`, for a folder that must be an artifact."""
        if not is_stored(os.fspath(path)):
            raise CheckpointError(f"{os.fspath(path)!r} is no artifact. `autodeploy build MODEL -o DIR` makes one.")
        return cls(model=path, **kwargs)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes an artifact, from which a later start needs no capture, no checkpoint and no network."""
        assert self._source
        saving.save(folder := Path(path).expanduser().resolve(), self._source, self.report, self.input_processor)
        return folder


class DemoLLM(LLM):
    """The same model and sampler under a plain loop that runs in the caller's thread, for debugging."""

    def __init__(self, **kwargs: Any) -> None:
        if (runtime := kwargs.setdefault("runtime", "demollm")) != "demollm":
            raise OptionError(f"DemoLLM cannot have runtime={runtime!r}. Leave it unset, or use LLM.")
        super().__init__(**kwargs)


def _demo_executor(loaded_model: LoadedModel, ranks: Cluster) -> DemoGenerationExecutor:
    executor = DemoGenerationExecutor(loaded_model)
    ranks.on_failure(executor.fail)
    return executor


def start_ranks(options: dict[str, Any]) -> Cluster:
    """Under a launcher only rank 0 returns, or raises: it alone must cope with bad options."""
    try:
        args = LlmArgs(**options)
    except OptionError:
        rank_main.join_launcher(DEFAULT_RANK_TIMEOUT)
        raise
    return Cluster(args, rank_main.join_launcher(args.rank_timeout), rank_main.__name__)
