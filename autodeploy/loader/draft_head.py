"""What start-up does for a draft head: opens it, sizes it by its target, and joins the two.

The head is exported before the target is loaded, so that one which cannot run is refused early, and so that the target
can leave memory for it. It is loaded after the target, whose blocks and embeddings it shares.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch

from autodeploy.config.llm_args import LlmArgs
from autodeploy.core.report import Report
from autodeploy.engine.loaded_model import DraftHead, LoadedModel
from autodeploy.engine.spec_decode.draft_head import spare_blocks_per_sequence
from autodeploy.errors import DeploymentError, NotEnoughMemoryError, OptionError
from autodeploy.factories import ModelFactory
from autodeploy.factories.draft_head import DraftHeadFactory, is_borrowed
from autodeploy.factories.model_source import ModelSource
from autodeploy.loader import planning, speculation
from autodeploy.loader.draft_role import DraftRole
from autodeploy.ops.hidden_states import input_width
from autodeploy.plan import Plan, in_order
from autodeploy.store.exported_model import ExportedGraph
from autodeploy.worker.tp_group import TensorParallelGroup


@dataclass(frozen=True)
class OpenHead:
    """A draft head whose config fits its target. Its `args` have no sizes yet."""

    args: LlmArgs
    factory: DraftHeadFactory


@dataclass(frozen=True)
class ExportedHead(OpenHead):
    """A draft head that has a graph."""

    graph: ExportedGraph
    plan: Plan
    token_ids: torch.Tensor | None


def open_head(target_args: LlmArgs, target_factory: ModelFactory) -> OpenHead:
    """Makes the factory of the head that `speculative_config` names."""
    from autodeploy.factories.eagle3 import Eagle3Factory
    from autodeploy.factories.mtp import MtpFactory

    config = target_args.speculative_config
    assert config
    name = config.speculative_model or target_args.model
    # At 4 bits, weights are rounded to suit their inputs, which a head does not have without its target.
    quantize = "int8" if target_args.quantize in ("int8", "int4") and not target_factory.is_artifact else None
    args = speculation.draft_args(target_args, name, quantize)
    factory: DraftHeadFactory
    if config.decoding_type == "Eagle3":
        factory = Eagle3Factory(name, target_factory, config.eagle3_layers_to_capture, args.skip_loading_weights)
    else:
        checkpoint = args.create_factory() if config.speculative_model else target_factory
        factory = MtpFactory(target_factory, checkpoint, args.skip_loading_weights)
    # The compile cache must know of the target's overrides. The target's share of the memory includes the head.
    args = args.model_copy(update={"model_kwargs": target_args.model_kwargs, "gpu_memory_utilization": None})
    return OpenHead(args, factory)


def check_configs(target_args: LlmArgs, target_factory: ModelFactory) -> None:
    """Raises `OptionError` if the configs show that the head cannot run. The target's weights need not be there."""
    with blaming_the_head(target_args):
        open_head(target_args, target_factory).factory.build_model("meta")


def blaming_the_head(target_args: LlmArgs) -> AbstractContextManager[None]:
    """Makes an error in the block say that it is about the draft head."""
    assert target_args.speculative_config
    decoding_type = target_args.speculative_config.decoding_type
    return speculation.blaming(f'decoding_type="{decoding_type}" cannot draft for {target_args.model!r}')


def export_head(head: OpenHead, source: ModelSource, alone: TensorParallelGroup) -> ExportedHead:
    """Exports a head that has been opened as `source`.

    Raises:
        DeploymentError: It cannot be captured.
        OptionError: It is of a kind that cannot draft.
    """
    report = Report(head.args.model)
    try:
        exported = planning.export(head.args, source, alone, report)
        (plan,) = planning.shard(head.args, exported, 1, report, [head.factory.own_layer_id]).plans
    except DeploymentError as error:
        raise DeploymentError(f"It cannot run in graph mode: {str(error).rstrip('.')}.") from error
    if plan.states:
        raise OptionError("It has a recurrent state, which is not supported. Use another decoding_type.")
    assert exported.graph
    return ExportedHead(head.args, head.factory, exported.graph, plan, head.factory.token_ids())


def target_role(head: ExportedHead, tp_size: int) -> DraftRole:
    """Returns what the head asks of its target."""
    shared_names = _borrowed_names(head.plan) if tp_size == 1 else frozenset()
    return DraftRole(head.factory.target_layer_ids, head_plan=head.plan, shared_names=shared_names)


def head_role(head: ExportedHead, target: LoadedModel) -> DraftRole:
    """Returns how the head is loaded beside its target."""
    return DraftRole((head.factory.own_layer_id,), known_graph=head.graph, shared_weights=_shared_weights(head, target))


def _borrowed_names(plan: Plan) -> frozenset[str]:
    names = (node["name"] for node in in_order(plan.output) if node.op == "weight")
    return frozenset(filter(is_borrowed, names))


def _shared_weights(head: ExportedHead, target: LoadedModel) -> Mapping[str, Any]:
    """Returns the target's matrices, unless it has quantized those that the head borrows in another way."""
    assert target.source
    target_types = target.source.quant_types
    if any(head.plan.coded.get(name) != target_types.get(name) for name in _borrowed_names(head.plan)):
        return {}
    return target.program.shared_weights


def sized_args(head: ExportedHead, target: LoadedModel) -> LlmArgs:
    """Returns the head's options, with room for every block and every step of the target."""
    config = target.config
    budget = target.budget
    cache_size = {"free_gpu_memory_fraction": 1.0, "max_tokens": _count_blocks(target) * config.cache.block_size}
    sizes = {
        "kv_cache_config": head.args.kv_cache_config.model_copy(update=cache_size),
        "max_seq_len": min(config.max_seq_len, head.plan.max_positions or config.max_seq_len),
        "max_batch_size": budget.sequences,
        # A step may overrun its budget to finish a span, and each held sequence has a token left from an earlier one.
        "max_num_tokens": budget.tokens + target.multimodal.longest_span + budget.sequences,
    }
    return head.args.model_copy(update=sizes)


def _count_blocks(target: LoadedModel) -> int:
    config = target.config
    assert config.speculative_config
    spare_blocks = spare_blocks_per_sequence(config.speculative_config.max_draft_len, config.cache.block_size)
    return target.num_pages + target.budget.sequences * spare_blocks


def joined(target: LoadedModel, head: ExportedHead, loaded_head: LoadedModel) -> LoadedModel:
    """Returns the target with its loaded head.

    Raises:
        NotEnoughMemoryError: The head's KV cache has fewer blocks than the target's.
    """
    if loaded_head.num_blocks < _count_blocks(target):
        raise NotEnoughMemoryError(
            "No memory is left for the KV cache of the draft head. Lower kv_cache_config.free_gpu_memory_fraction."
        )
    token_ids = head.token_ids
    if token_ids is None:
        token_ids = torch.arange(loaded_head.num_logits)
    token_ids = token_ids.clamp(max=target.num_logits - 1)  # Some models cut the padding off their logits.
    # The blocks behind the target's window stay for as long as the head reads them.
    window = max(target.window, loaded_head.window) if target.window and loaded_head.window else None
    offered = target.program.shared_weights
    shared_keys = [key for key, weight in loaded_head.program.shared_weights.items() if weight is offered.get(key)]
    loaded_head.report.memory["weights"] -= sum(offered[key].nbytes for key in shared_keys)
    target = replace(target, window=window, draft_head=DraftHead(input_width(head.plan.runtime_nodes()), token_ids))
    return speculation.with_drafts(target, loaded_head)
