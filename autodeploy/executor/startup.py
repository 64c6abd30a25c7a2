"""The two ways in which an `LLM` starts: from a snapshot, or by loading the model.

Only the second imports PyTorch, so what it needs is imported where it is used.
"""

from __future__ import annotations

import glob
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from autodeploy.config.llm_args import DEFAULT_RANK_TIMEOUT, LlmArgs
from autodeploy.distributed.job import LaunchedJob
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.engine.sampling_defaults import SamplingDefaults
from autodeploy.errors import OptionError
from autodeploy.executor import rank_main
from autodeploy.inputs.processor import ADInputProcessor, InputProcessor
from autodeploy.utils.gc import gc_paused

if TYPE_CHECKING:
    from autodeploy.executor.cluster import Cluster
    from autodeploy.factories import ModelFactory
    from autodeploy.loader.snapshot_entry import SnapshotEntry

_GPU_FILES = ("/dev/nvidia[0-9]*", "/dev/kfd", "/dev/dxg")


@dataclass
class Started:
    """A verified model, and what turns a prompt into its input."""

    args: LlmArgs
    loaded_model: LoadedModel
    tokenizer: Any
    input_processor: InputProcessor
    eos_token_ids: list[int]
    sampling_defaults: SamplingDefaults
    # A model that was loaded has the first two, and one that was restored has the third.
    factory: ModelFactory | None = None
    cluster: Cluster | None = None
    snapshot: SnapshotEntry | None = None


def start(options: dict[str, Any]) -> Started:
    """Starts the model that the options of an `LLM` describe. The caller must close the result's `cluster`."""
    args, launched = read_options(options)
    snapshot = None
    if not launched and _may_have_snapshot(args):
        with gc_paused():
            from autodeploy.loader.snapshot_entry import SnapshotEntry

        snapshot = SnapshotEntry(args)
        restored = snapshot.restore()
        if restored:
            loaded_model, tokenizer, eos_token_ids, generation_config = restored
            processor = ADInputProcessor(
                tokenizer, allow_special_tokens=args.allow_special_tokens, max_image_pixels=args.max_image_pixels
            )
            defaults = SamplingDefaults.from_options(args, generation_config)
            return Started(args, loaded_model, tokenizer, processor, eos_token_ids, defaults, snapshot=snapshot)
    return load(start_ranks(args, launched), snapshot)


def read_options(options: dict[str, Any]) -> tuple[LlmArgs, LaunchedJob | None]:
    """Reads the options, and joins the job of a launcher, if there is one.

    Under mpirun or torchrun only rank 0 returns from this, and only rank 0 raises for bad options.
    """
    try:
        args = LlmArgs(**options)
    except OptionError:
        rank_main.join_launcher(DEFAULT_RANK_TIMEOUT)
        raise
    return args, rank_main.join_launcher(args.rank_timeout)


def start_ranks(args: LlmArgs, launched: LaunchedJob | None) -> Cluster:
    """Starts the other ranks, unless a launcher has."""
    with gc_paused():
        from autodeploy.executor.cluster import Cluster

    return Cluster(args, launched, rank_main.__name__)


def load(cluster: Cluster, snapshot: SnapshotEntry | None = None) -> Started:
    """Loads and verifies the model on all ranks, and stores its snapshot. A failure closes the cluster."""
    try:
        from autodeploy.loader.inputs import open_inputs
        from autodeploy.loader.opening import fetch_checkpoint

        args = cluster.args
        factory = args.create_factory()
        fetch_checkpoint(args, factory)
        if snapshot:
            snapshot.find_key()
        defaults = SamplingDefaults.from_options(args, factory.get_generation_config())
        tokenizer, input_processor, make_example = open_inputs(args, factory)
        if snapshot:
            from autodeploy.loader.snapshot_writer import recording_notes, store_snapshot

            with recording_notes() as notes:
                loaded_model = cluster.load_model(factory, make_example)
            store_snapshot(snapshot, args, loaded_model, tokenizer, notes)
        else:
            loaded_model = cluster.load_model(factory, make_example)
        eos_token_ids = factory.get_eos_token_ids()
        return Started(args, loaded_model, tokenizer, input_processor, eos_token_ids, defaults, factory, cluster)
    except BaseException:
        cluster.close()
        raise


def _may_have_snapshot(args: LlmArgs) -> bool:
    """Whether the options ask for a model that one process runs on the CPU kernels, with the model's own tokenizer."""
    has_gpu = bool(args.devices) or any(map(glob.glob, _GPU_FILES))
    is_on_cpu = args.device == "cpu" or (args.device == "auto" and not has_gpu)
    is_alone = args.tensor_parallel_size == args.data_parallel_size == 1 and args.runtime != "demollm"
    drafts = args.speculative_config
    has_draft_model = drafts and (drafts.speculative_model or drafts.has_draft_head)
    needs_pytorch = args.mode == "transformers" or args.compile_backend == "torch-simple" or args.enable_lora
    has_other_tokenizer = args.tokenizer is not None or args.tokenizer_revision or args.tokenizer_kwargs
    if has_draft_model or needs_pytorch or has_other_tokenizer or args.trust_remote_code:
        return False
    return is_on_cpu and is_alone and args.cache_max_gb > 0
