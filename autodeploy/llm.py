"""The entry point: a model's name in, a running engine out."""

import os
from pathlib import Path
from typing import Any, Self

from autodeploy.config.llm_args import DEFAULT_RANK_TIMEOUT, LlmArgs
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.engine.request import RequestBuilder
from autodeploy.errors import CheckpointError, OptionError
from autodeploy.executor import rank_main
from autodeploy.executor.base import GenerationExecutor
from autodeploy.executor.cluster import Cluster
from autodeploy.inputs.processor import ADInputProcessor
from autodeploy.llmapi.lora_manager import LoraManager
from autodeploy.llmapi.torch_llm import TorchLLM
from autodeploy.loader.inputs import open_inputs
from autodeploy.loader.opening import fetch_checkpoint
from autodeploy.loader.saving import save_artifact
from autodeploy.shim.demollm import DemoGenerationExecutor
from autodeploy.store.folder import is_stored


class LLM(TorchLLM):
    """Loads a model and serves requests on it.

    The arguments are the fields of `LlmArgs`, which docs/reference/options.md explains. Those that are left out are
    read from `AD_*` variables and YAML files.

    Attributes:
        args: The options, with every size filled in.
        report: How the model was loaded and verified.
        factory: The source of the model.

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
        cluster = start_ranks(given | kwargs)
        try:
            args = cluster.args
            self.factory = args.create_factory()
            fetch_checkpoint(args, self.factory)
            tokenizer, input_processor, make_example = open_inputs(args, self.factory)
            loaded_model = cluster.load_model(self.factory, make_example)
            config = loaded_model.config
            if isinstance(input_processor, ADInputProcessor):
                input_processor.max_seq_len = config.max_seq_len
            builder = RequestBuilder(loaded_model, tokenizer, self.factory.get_eos_token_ids())
            lora_manager = LoraManager(args.lora_config, loaded_model.source)
            executor = _start_executor(cluster, loaded_model)
        except BaseException:
            cluster.close()
            raise
        self.report = loaded_model.report
        self._source = loaded_model.source
        self._takes_images = not loaded_model.multimodal.unsupported_reason
        # A YAML file or a variable may ask for the demo, so the class is not known until the options have been read.
        if args.runtime == "demollm" and type(self) is LLM:
            self.__class__ = DemoLLM
        super().__init__(
            config.fill_in(args), tokenizer, input_processor, builder, executor, cluster.close, lora_manager
        )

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
        folder = Path(path).expanduser().resolve()
        save_artifact(folder, self._source, self.input_processor, self._takes_images, self.report)
        return folder


class DemoLLM(LLM):
    """An `LLM` for debugging: the same model and sampler, under a plain loop that runs in the caller's thread."""

    def __init__(self, **kwargs: Any) -> None:
        runtime = kwargs.setdefault("runtime", "demollm")
        if runtime != "demollm":
            raise OptionError(f"DemoLLM cannot have runtime={runtime!r}. Leave it unset, or use LLM.")
        super().__init__(**kwargs)


def start_ranks(options: dict[str, Any]) -> Cluster:
    """Reads the options, and starts the other ranks or joins those of a launcher.

    Under mpirun or torchrun only rank 0 returns from this, and only rank 0 raises for bad options.
    """
    try:
        args = LlmArgs(**options)
    except OptionError:
        rank_main.join_launcher(DEFAULT_RANK_TIMEOUT)
        raise
    return Cluster(args, rank_main.join_launcher(args.rank_timeout), rank_main.__name__)


def _start_executor(cluster: Cluster, loaded_model: LoadedModel) -> GenerationExecutor:
    if cluster.args.runtime != "demollm":
        return cluster.executor(loaded_model)
    executor = DemoGenerationExecutor(loaded_model)
    cluster.on_failure(executor.fail)
    return executor
