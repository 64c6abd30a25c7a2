"""The entry point of start-up: from a factory to a verified model.

1. `open_model` finds the model in an artifact, in the compile cache or in its checkpoint.
2. `choose_platform` picks the device, and fills in the defaults that depend on it.
3. `GraphLoader` exports, shards, plans memory, loads and verifies.
4. If that fails, `transformers_mode` loads and verifies the model's own code instead.
5. A new graph is stored in the compile cache, and so are a CPU's packed matrices.
"""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

import torch

from autodeploy.config.engine_config import resolve_mode
from autodeploy.config.llm_args import LlmArgs
from autodeploy.core.report import Report
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.errors import CheckpointError, OptionError
from autodeploy.factories import ModelFactory
from autodeploy.factories.model_source import ModelSource
from autodeploy.inputs.hf_processor import Processed
from autodeploy.loader import draft_head, sizing, speculation
from autodeploy.loader.compile_cache import CompileCacheEntry
from autodeploy.loader.draft_role import DraftRole
from autodeploy.loader.graph_mode import GraphLoader, NoGraphError
from autodeploy.loader.image_example import ImageExample, make_image_example
from autodeploy.loader.opening import open_model
from autodeploy.loader.packed_entry import PackedEntry
from autodeploy.platforms import choose_platform
from autodeploy.worker.group_loader import GroupLoader
from autodeploy.worker.tp_group import TensorParallelGroup

logger = logging.getLogger(__name__)

MakeExample = Callable[[], Processed]
_NO_ROLE = DraftRole()


@torch.no_grad()
def load_model(
    args: LlmArgs,
    factory: ModelFactory,
    make_example: MakeExample | None = None,
    tp_group: TensorParallelGroup | None = None,
) -> LoadedModel:
    """Loads a model, and verifies it against its own code.

    Args:
        args: The user's options.
        factory: The source of the model. Its checkpoint must have been fetched.
        make_example: Makes the prompt that images are verified on. Without it the model takes text only.
        tp_group: The ranks that share the model. The default is this process alone.

    Raises:
        OptionError: The options do not work with this model or device.
        CheckpointError: The model's files are damaged.
        DeploymentError: The model does not fit in memory, or fails verification in every mode that is allowed.
    """
    tp_group = tp_group or TensorParallelGroup.alone(args)
    if args.speculative_config and args.speculative_config.has_draft_head:
        loaded_model = _load_with_draft_head(args, factory, make_example, tp_group)
    elif args.speculative_config:
        loaded_model = _load_with_speculation(args, factory, make_example, tp_group)
    else:
        loaded_model = _load_one_model(args, factory, make_example, tp_group)
        if args.auto_speculation:
            loaded_model = speculation.with_suffix_drafts(args, loaded_model)
    for note in loaded_model.notes:  # Those of a draft model are left out, since no option sets its sizes.
        logger.log(note.level, note.text)
    return loaded_model


def _load_one_model(
    args: LlmArgs,
    factory: ModelFactory,
    make_example: MakeExample | None,
    tp_group: TensorParallelGroup,
    taken_bytes: int = 0,
    role: DraftRole = _NO_ROLE,
) -> LoadedModel:
    """Runs the stages of start-up, and begins again if an entry of the compile cache turns out to be bad."""
    cache = CompileCacheEntry(args, factory)
    trusts_packed = True
    while True:
        report = Report(args.model)
        with report.stage("build"):
            source = open_model(args, factory, cache)
        report.origin = source.origin
        if role.known_graph and source.origin == "capture":
            source.known_graph = role.known_graph

        cache_defaults = factory.get_cache_config_updates()
        platform = choose_platform(args, source.exported.dtype, cache_defaults, tp_group.placements[0], taken_bytes)
        sizing.wanted_seq_len(args, source.exported.max_positions)  # Fails before the slow part.
        with report.stage("build"):
            packed = PackedEntry(args, source, platform, tp_group.size, may_read=trusts_packed)
            if not packed.matrices:  # Otherwise the start that stored them has checked these same files.
                source.check_stored()
        group_loader = GroupLoader(tp_group, platform, args, factory, source.exported.dtype)
        example = make_image_example(args.model, make_example if source.exported.has_vision else None)

        try:
            loaded_model = _load_in_either_mode(args, source, group_loader, packed, example, report, role)
            break
        except NoGraphError as error:
            if packed.matrices:
                packed.discard(error)
                trusts_packed = False
                continue
            if source.origin != "cache":
                raise
            is_removed = cache.discard(error)
            if tp_group.size > 1:  # Workers cannot start over.
                raise
            if not is_removed:
                cache = CompileCacheEntry(args, factory, enabled=False)

    weights = loaded_model.source
    assert weights
    if source.origin == "capture" and weights.exported.graph:
        with report.stage("store"):
            stored = cache.store(weights, report)
        weights = replace(weights, stored=stored)  # Saving an artifact then need not quantize again.
        loaded_model = replace(loaded_model, source=weights)
    _check_pooling(loaded_model)
    is_graph_stored = source.origin != "capture" or weights.stored is not None
    if packed.applies and is_graph_stored:
        with report.stage("store"):
            packed.store(loaded_model)
    weights.release()
    platform.release(collect_garbage=source.runs_module)
    return loaded_model


def _load_in_either_mode(
    args: LlmArgs,
    source: ModelSource,
    group_loader: GroupLoader,
    packed: PackedEntry,
    example: ImageExample,
    report: Report,
    role: DraftRole,
) -> LoadedModel:
    """Tries graph mode, and falls back to transformers mode where `mode` allows that."""
    platform = group_loader.platform
    tp_group = group_loader.tp_group
    fallback_reason = None
    if source.known_graph:
        with suppress(NoGraphError):
            return GraphLoader(args, source, group_loader, packed, report, role).load(example)
    source.known_graph = None
    if _should_try_graph(args, source, tp_group.size):
        try:
            return GraphLoader(args, source, group_loader, packed, report, role).load(example)
        except NoGraphError as error:
            tp_group.control.check()  # The loss of a rank explains whatever follows it.
            has_stored_graph = source.exported.graph is not None  # It has passed once, so the model is not at fault.
            if has_stored_graph and source.origin == "artifact":
                error.args = (f"{error} If the artifact is damaged, copy or build it again.",)
            if has_stored_graph or resolve_mode(args) == "graph":
                raise
            fallback_reason = error.reason
            logger.debug("Graph mode failed.", exc_info=True)

    # This is outside the `except` block, where the error's traceback would keep the graph's weights in memory.
    from autodeploy.loader import transformers_mode  # It imports the models of transformers, which takes seconds.

    transformers_mode.check_options(args, source, platform, tp_group.size, fallback_reason)
    if fallback_reason:
        logger.warning(
            "%r falls back to its own code, which is slower than graph mode: %s.", args.model, fallback_reason
        )
    # Of what graph mode has reported, only the times still hold.
    report = Report(args.model, "transformers", fallback_reason, source.origin, seconds=report.seconds)
    return transformers_mode.load_module(args, source, platform, example, report)


def _should_try_graph(args: LlmArgs, source: ModelSource, tp_size: int) -> bool:
    mode = resolve_mode(args)
    if mode != "auto":
        return mode == "graph"
    was_built_without_graph = source.origin == "artifact" and source.exported.graph is None
    return not was_built_without_graph or tp_size > 1  # Several ranks need a graph, and trying gives the reason.


def _check_pooling(loaded_model: LoadedModel) -> None:
    pooling = loaded_model.pooling
    if pooling and not pooling.takes(loaded_model.hidden_size or 0):
        loaded_model.program.close()
        raise CheckpointError(
            f"The dense layers of {loaded_model.config.model!r} do not fit its pooling. Check its modules.json."
        )


def _load_with_speculation(
    args: LlmArgs, factory: ModelFactory, make_example: MakeExample | None, tp_group: TensorParallelGroup
) -> LoadedModel:
    """Loads the draft model first, if there is one, so that the target sizes its cache by the memory that is left."""
    speculation.check_generates(args, factory)
    with ExitStack() as on_failure:
        draft = speculation.open_draft_model(args, factory)
        loaded_draft = None
        if draft:
            # It is whole, on the driver's device.
            alone = tp_group.driver_alone()
            with speculation.blaming_the_draft_model(), closing(alone):
                loaded_draft = _load_for_speculation(draft.args, draft.factory, None, alone)
            on_failure.callback(loaded_draft.program.close)

        taken_bytes = sum(loaded_draft.report.memory.values()) if loaded_draft else 0
        target = _load_for_speculation(args, factory, make_example, tp_group, taken_bytes)
        on_failure.callback(target.program.close)
        speculation.check_can_roll_back(target)
        if draft and loaded_draft and not draft.has_same_tokenizer:
            speculation.check_vocab_sizes(target, loaded_draft)
        target = speculation.with_drafts(target, loaded_draft)
        on_failure.pop_all()
    return target


def _load_with_draft_head(
    args: LlmArgs, factory: ModelFactory, make_example: MakeExample | None, tp_group: TensorParallelGroup
) -> LoadedModel:
    """Exports the draft head, loads the target, and then loads the head whole, on the driver's device."""
    speculation.check_generates(args, factory)
    with ExitStack() as on_failure, closing(tp_group.driver_alone()) as alone:
        with draft_head.blaming_the_head(args):
            opened = draft_head.open_head(args, factory)
            source = open_model(opened.args, opened.factory, CompileCacheEntry(opened.args, opened.factory))
            head = draft_head.export_head(opened, source, alone)
            source.release()

        role = draft_head.target_role(head, tp_group.size)
        target = _load_for_speculation(args, factory, make_example, tp_group, role=role)
        on_failure.callback(target.program.close)
        speculation.check_can_roll_back(target)

        with draft_head.blaming_the_head(args):
            role = draft_head.head_role(head, target)
            head_args = draft_head.sized_args(head, target)
            loaded_head = _load_for_speculation(head_args, head.factory, None, alone, role=role)
        on_failure.callback(loaded_head.program.close)
        target = draft_head.joined(target, head, loaded_head)
        on_failure.pop_all()
    return target


def _load_for_speculation(
    args: LlmArgs,
    factory: ModelFactory,
    make_example: MakeExample | None,
    tp_group: TensorParallelGroup,
    taken_bytes: int = 0,
    role: DraftRole = _NO_ROLE,
) -> LoadedModel:
    """Loads a target or a draft model. Either must be able to roll back the draft tokens that are rejected."""
    try:
        return _load_one_model(args, factory, make_example, tp_group, taken_bytes, role)
    except NoGraphError as error:
        raise OptionError(f"{error} speculative_config needs graph mode. Leave it unset.") from error
