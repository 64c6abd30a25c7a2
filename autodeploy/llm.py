"""The entry point: a model's name in, a running engine out."""

import os
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from autodeploy.engine.core import Engine
from autodeploy.engine.request import RequestBuilder
from autodeploy.errors import CheckpointError, OptionError
from autodeploy.executor import startup
from autodeploy.executor.base import GenerationExecutor
from autodeploy.executor.local import LocalExecutor
from autodeploy.inputs.processor import ADInputProcessor
from autodeploy.llmapi.lora_manager import LoraManager
from autodeploy.llmapi.torch_llm import TorchLLM
from autodeploy.store.folder import is_stored

if TYPE_CHECKING:
    from autodeploy.factories import ModelFactory


class LLM(TorchLLM):
    """Loads a model and serves requests on it.

    The arguments are the fields of `LlmArgs`, which docs/reference/options.md explains. Those that are left out are
    read from `AD_*` variables and YAML files.

    Attributes:
        args: The options, with every size filled in.
        report: How the model was loaded and verified.

    Raises:
        OptionError: An option is unknown, or does not work with this model or device.
        CheckpointError: The model's files are missing or damaged.
        DeploymentError: The model does not fit in memory, or fails verification.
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
        given = {name: value for name, value in named.items() if value is not None}
        started = startup.start(given | kwargs)
        args = started.args
        loaded_model = started.loaded_model
        config = loaded_model.config
        input_processor = started.input_processor
        close_ranks = started.cluster.close if started.cluster else lambda: None
        try:
            if isinstance(input_processor, ADInputProcessor):
                input_processor.max_seq_len = config.max_seq_len
            builder = RequestBuilder(loaded_model, started.tokenizer, started.eos_token_ids, started.sampling_defaults)
            lora_manager = LoraManager(args.lora_config, loaded_model.source)
            executor = _start_executor(started)
        except BaseException:
            close_ranks()
            raise
        if started.factory:
            self.factory = started.factory
        self.report = loaded_model.report
        self._source = loaded_model.source
        self._snapshot = started.snapshot
        self._takes_images = not loaded_model.multimodal.unsupported_reason
        # A YAML file or a variable may ask for the demo, so the class is not known until the options have been read.
        if args.runtime == "demollm" and type(self) is LLM:
            self.__class__ = DemoLLM
        super().__init__(
            config.fill_in(args), started.tokenizer, input_processor, builder, executor, close_ranks, lora_manager
        )

    @cached_property
    def factory(self) -> "ModelFactory":
        """The source of the model. After a start from a snapshot, it is made on first use."""
        assert self._snapshot
        factory = self._snapshot.pinned_args().create_factory()
        factory.prefetch_checkpoint()
        return factory

    @classmethod
    def from_artifacts(cls, path: str | os.PathLike[str], **kwargs: Any) -> Self:
        """Starts from an artifact. It is the same as `LLM(model=path)`, except that any other folder is rejected.

        Args:
            path: A folder that `save` or `autodeploy build` has written.
            **kwargs: The other fields of `LlmArgs`.

        Raises:
            CheckpointError: The folder is not an artifact.
        """
        if not is_stored(os.fspath(path)):
            raise CheckpointError(f"{os.fspath(path)!r} is no artifact. `autodeploy build MODEL -o DIR` makes one.")
        return cls(model=path, **kwargs)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes an artifact, from which a later start needs no export, no checkpoint and no network.

        Args:
            path: A new folder, or an artifact to replace.

        Returns:
            The folder's absolute path.

        Raises:
            OptionError: The model needs code that is not in transformers, and an artifact holds none.
            CheckpointError: The checkpoint has changed since it was loaded, or the folder cannot be written.
        """
        from autodeploy.loader.saving import save_artifact  # It imports PyTorch.

        folder = Path(path).expanduser().resolve()
        source = self._source
        with ExitStack() as stack:
            if self._snapshot:  # It holds no graph.
                least_memory = {"max_seq_len": min(self.report.max_seq_len, 512), "max_batch_size": 1}
                args = self._snapshot.pinned_args().model_copy(update=least_memory)
                cluster = stack.enter_context(closing(startup.start_ranks(args, None)))
                source = startup.load(cluster).loaded_model.source
            assert source
            save_artifact(folder, source, self.input_processor, self._takes_images, self.report)
        return folder


class DemoLLM(LLM):
    """An `LLM` for debugging: the same model and sampler, under a plain loop that runs in the caller's thread."""

    def __init__(self, **kwargs: Any) -> None:
        runtime = kwargs.setdefault("runtime", "demollm")
        if runtime != "demollm":
            raise OptionError(f"DemoLLM cannot have runtime={runtime!r}. Leave it unset, or use LLM.")
        super().__init__(**kwargs)


def _start_executor(started: startup.Started) -> GenerationExecutor:
    cluster = started.cluster
    if cluster is None:
        return LocalExecutor(Engine(started.loaded_model))
    if cluster.args.runtime != "demollm":
        return cluster.executor(started.loaded_model)
    from autodeploy.shim.demollm import DemoGenerationExecutor  # It imports PyTorch.

    executor = DemoGenerationExecutor(started.loaded_model)
    cluster.on_failure(executor.fail)
    return executor
