"""Deploys a model together with what drafts for it, and refuses what cannot take a token back."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch

from autodeploy.config.llm_args import LlmArgs
from autodeploy.distributed.control import ControlGroup
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.engine.spec_decode.runner import measure_costs
from autodeploy.errors import AutoDeployError, CheckpointError, OptionError
from autodeploy.factories import ModelFactory
from autodeploy.inputs.hf_processor import Processed
from autodeploy.loader.graph_mode import NoGraphError
from autodeploy.worker.tp_group import TensorParallelGroup

# Of the free memory. Drafts pay in small batches, and a sequence that finds no room there only goes without.
_DRAFT_CACHE_SHARE = 0.05
# The options that describe the target alone. The draft model has their defaults.
_TARGETS_OWN = """
    revision model_factory model_kwargs tokenizer tokenizer_revision tokenizer_mode tokenizer_kwargs transforms
    enable_lora lora_config speculative_config max_seq_len enable_chunked_prefill
    world_size tensor_parallel_size data_parallel_size
""".split()  # noqa: SIM905


def check_options(args: LlmArgs) -> None:
    conflicts = {
        "DemoLLM, which has no scheduler": args.runtime == "demollm",
        'mode="transformers", whose cache cannot take a token back': args.mode == "transformers",
        "disable_overlap_scheduler=False, as a draft needs the tokens of the step before": (
            args.disable_overlap_scheduler is False
        ),
    }
    if args.speculative_config and (conflict := next(filter(conflicts.get, conflicts), None)):
        raise OptionError(f"speculative_config does not work with {conflict}. Leave one of them out.")


@torch.no_grad()
def deploy_with_drafts(
    args: LlmArgs,
    factory: ModelFactory,
    make_example: Callable[[], Processed] | None,
    tp_group: TensorParallelGroup,
    deploy: Callable[..., LoadedModel],
) -> LoadedModel:
    """As `deploy`. A draft model goes first, so that the target sizes its cache by the memory that is then left."""
    if not (config := args.speculative_config):
        return deploy(args, factory, make_example, tp_group)
    args = args.model_copy(update={"mode": "graph", "disable_overlap_scheduler": True})
    with ExitStack() as on_failure:
        draft = None
        target_words = None
        if config.speculative_model:
            target_words = _vocabulary(args, factory)
            with _blaming_the_draft_model():
                draft, is_compared = _deploy_draft_model(args, config.speculative_model, target_words, tp_group, deploy)
            on_failure.callback(draft.program.close)
        target = _deploy_graph(args, factory, make_example, tp_group, deploy)
        on_failure.callback(target.program.close)
        if draft and not is_compared and draft.vocab_size != target.vocab_size:
            raise OptionError(
                f"speculative_model {draft.config.model!r} has a vocabulary of {draft.vocab_size} tokens, and"
                f" {args.model!r} one of {target.vocab_size}. Choose a draft model with the same tokenizer."
            )
        with target.report.stage("speculation"):
            target.draft_model, target.draft_costs = draft, measure_costs(target, draft)
        on_failure.pop_all()
    _report(target)
    return target


def _deploy_graph(
    args: LlmArgs,
    factory: ModelFactory,
    make_example: Callable[[], Processed] | None,
    tp_group: TensorParallelGroup,
    deploy: Callable[..., LoadedModel],
) -> LoadedModel:
    try:
        loaded_model = deploy(args, factory, make_example, tp_group)
    except NoGraphError as error:
        raise OptionError(f"{error} speculative_config needs graph mode. Leave it unset.") from error
    if loaded_model.is_recurrent:
        loaded_model.program.close()
        raise OptionError(
            f"speculative_config does not work with {args.model!r}, whose recurrent state cannot take a token back."
            " Leave it unset."
        )
    return loaded_model


def _deploy_draft_model(
    target: LlmArgs,
    name: str,
    target_words: dict[int, str | None] | None,
    tp_group: TensorParallelGroup,
    deploy: Callable[..., LoadedModel],
) -> tuple[LoadedModel, bool]:
    """Whole, on the driver's device. Also returns whether there were two tokenizers to compare."""
    assert target.speculative_config
    tokens = target.speculative_config.max_cache_tokens or target.kv_cache_config.max_tokens
    sizes = {"free_gpu_memory_fraction": _DRAFT_CACHE_SHARE, "max_tokens": tokens}
    cache = target.kv_cache_config.model_copy(update=sizes)
    defaults = {option: LlmArgs.model_fields[option].default for option in _TARGETS_OWN}
    args = target.model_copy(update=defaults | {"model": name, "kv_cache_config": cache})
    factory = args.create_factory()
    factory.prefetch_checkpoint()
    if factory.pooling:
        raise OptionError(f"{name!r} only embeds. Choose a model that generates.")
    if args.quantize == "gptq" or factory.get_quant_config() or factory.blueprint:
        args = args.model_copy(update={"quantize": None})
    words = target_words and _vocabulary(args, factory)
    if words and target_words and (token := _first_difference(words, target_words)) is not None:
        raise OptionError(
            f"Its vocabulary is not that of {target.model!r}: token {token} is {words.get(token, 'missing')!r} in the"
            f" one and {target_words.get(token, 'missing')!r} in the other. Choose a model with the same tokenizer."
        )
    with (
        closing(TensorParallelGroup(tp_group.places[:1], ControlGroup(args.rank_timeout), is_in_job=False)) as alone,
    ):
        return _deploy_graph(args, factory, None, alone, deploy), bool(words)


@contextmanager
def _blaming_the_draft_model() -> Iterator[None]:
    try:
        yield
    except AutoDeployError as error:
        error.args = (f"speculative_model cannot be used. {error}",)
        raise


def _vocabulary(args: LlmArgs, factory: ModelFactory) -> dict[int, str | None] | None:
    """Each token's text, or None for an added token. Without a tokenizer there is no vocabulary."""
    tokenizer: Any = args.tokenizer
    if isinstance(tokenizer, str | None):
        try:
            tokenizer = None if args.skip_tokenizer_init else factory.init_tokenizer()
        except CheckpointError:
            return None
    if tokenizer is None:
        return None
    return {token: text for text, token in tokenizer.get_vocab().items()} | dict.fromkeys(
        tokenizer.added_tokens_decoder
    )


def _first_difference(ours: dict[int, str | None], theirs: dict[int, str | None]) -> int | None:
    """The models of one family differ in their added tokens, such as those for images, and in their padding."""
    pairs = ((token, ours.get(token, ""), theirs.get(token, "")) for token in sorted(ours.keys() | theirs.keys()))
    return next((token for token, one, other in pairs if one != other and None not in (one, other)), None)


def _report(target: LoadedModel) -> None:
    report = target.report
    config = target.config.speculative_config
    costs = target.draft_costs
    draft = target.draft_model
    assert config
    assert costs
    source = f"n-grams of up to {config.max_matching_ngram_size} tokens"
    if draft:
        own = draft.report
        source = f"{own.model} (verified, largest logprob error {own.max_logprob_error:.2g}"
        source += f", max_seq_len {own.max_seq_len:,})"
        report.seconds["draft model"] = sum(own.seconds.values())
        report.memory |= {f"draft_{name}": size for name, size in own.memory.items()}
    report.speculation = (
        f"drafts of up to {config.max_draft_len} tokens from {source};"
        f" a guess is reckoned at {costs.row + costs.draft_step:.0%} of a step"
    )
