"""The entry point: a model's name in, a running engine out."""

import os
from collections.abc import Collection
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from autodeploy.engine.core import Engine
from autodeploy.engine.request import RequestBuilder
from autodeploy.errors import CheckpointError, OptionError
from autodeploy.executor import startup
from autodeploy.executor.base import GenerationExecutor
from autodeploy.executor.local import LocalExecutor
from autodeploy.inputs.processor import ADInputProcessor
from autodeploy.llmapi.engine_control import EngineControl
from autodeploy.llmapi.lora_manager import LoraManager
from autodeploy.llmapi.torch_llm import TorchLLM
from autodeploy.llmapi.weight_sources import load_source, open_catalog
from autodeploy.store.folder import is_stored

if TYPE_CHECKING:
    from autodeploy.factories import ModelFactory
    from autodeploy.loader.weight_update import NamedTensors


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
        find_weights = partial(open_catalog, args, self._source, self._snapshot, config.max_seq_len, self._takes_images)
        self._control = EngineControl(executor, find_weights, needs_plan=self._snapshot is not None)
        lora_manager.updated_weights = self._control.updated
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
            OptionError: The model needs code that is not in transformers, and an artifact holds none. Or
                `update_weights` has changed it.
            CheckpointError: The checkpoint has changed since it was loaded, or the folder cannot be written.
        """
        from autodeploy.loader.saving import save_artifact  # It imports PyTorch.

        if self._control.updated:
            raise OptionError(
                "An artifact holds the checkpoint's weights, and update_weights has replaced those. Save the"
                " trainer's model, and build an artifact from that."
            )
        folder = Path(path).expanduser().resolve()
        source = load_source(self._snapshot, self.report.max_seq_len) if self._snapshot else self._source
        assert source
        save_artifact(folder, source, self.input_processor, self._takes_images, self.report)
        return folder

    def update_weights(self, named_tensors: "NamedTensors") -> None:
        """Overwrites some or all weights in place, on every rank, and empties the prefix cache.

        Open requests first finish on the old weights. Those that come meanwhile wait, and get the new ones.

        Args:
            named_tensors: A state dict, or pairs of a name and a tensor, as `named_parameters()` gives them. Each
                tensor is whole and in floats, on any device. It is copied, and tied, fused, quantized and split as
                the checkpoint's was.

        Raises:
            OptionError: A name, shape, type or value is wrong, or a weight cannot be updated. Nothing has changed.
            CheckpointError: Something must be read from the checkpoint, which has changed. Nothing has changed here.
        """
        self._control.update_weights(named_tensors)

    def sleep(self, level: int = 1) -> None:
        """Frees memory for a trainer, once the open requests have ended. Until `wake_up`, new requests fail.

        Args:
            level: 1 frees the KV cache, and moves the weights from a GPU to the host. 2 frees the weights too.
        """
        self._control.sleep(level)

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        """Ends a sleep. After level 2, the weights that were never updated are read from the checkpoint again.

        The others must come from `update_weights`, before or after this call. Requests fail until they have.

        Args:
            tags: What to wake: "weights", "kv_cache" or, by default, both. Requests need both.

        Raises:
            DeploymentError: The memory is not free. With one rank to a replica, the call can be repeated.
        """
        self._control.wake_up(tags)

    def is_sleeping(self) -> bool:
        """Returns whether any part of the model is asleep."""
        return self._control.is_sleeping

    @property
    def refusal(self) -> str | None:
        """Why requests fail for now: the LLM is asleep, or lacks weights after that. None while they are served."""
        return self._control.refusal

    def reset_prefix_cache(self) -> bool:
        """Forgets all cached prefixes and states, once the open requests have ended. As in vLLM, True means done."""
        self._control.reset_prefix_cache()
        return True

    def shutdown(self) -> None:
        """Fails the open requests and frees the model. Calling it again, or in a fork, does nothing."""
        super().shutdown()
        self._control.close()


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
