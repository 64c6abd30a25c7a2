"""What start-up does for speculative decoding: checks the options, opens the draft model, and times a draft."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from autodeploy.config.llm_args import LlmArgs
from autodeploy.config.speculative import SpeculativeConfig
from autodeploy.core.step_costs import StepCosts
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.engine.spec_decode.runner import measure_costs
from autodeploy.errors import AutoDeployError, CheckpointError, NotEnoughMemoryError, OptionError
from autodeploy.factories import ModelFactory

# The draft model's share of the free memory. Drafts pay in small batches, and a sequence that finds no room in this
# cache only goes without a draft.
_DRAFT_CACHE_FRACTION = 0.05

_Vocabulary = dict[int, str | None]  # Each token's text, or None for an added token.


@dataclass(frozen=True)
class DraftModel:
    """A draft model that is ready to be loaded."""

    args: LlmArgs
    factory: ModelFactory
    has_same_tokenizer: bool  # False if that is unknown, because one of the two models has no tokenizer.


def check_options(args: LlmArgs) -> None:
    """Raises `OptionError` if another option rules `speculative_config` out."""
    if not args.speculative_config:
        return
    if args.runtime == "demollm":
        conflict = "DemoLLM, which has no scheduler"
    elif args.mode == "transformers":
        conflict = 'mode="transformers", whose cache cannot be rolled back'
    elif args.disable_overlap_scheduler is False:
        conflict = "disable_overlap_scheduler=False, as a draft needs the tokens of the step before"
    else:
        return
    raise OptionError(f"speculative_config does not work with {conflict}. Leave one of them out.")


def check_generates(args: LlmArgs, factory: ModelFactory) -> None:
    """Raises `OptionError` if `speculative_config` is set for a model that only embeds."""
    if factory.pooling and args.speculative_config:
        raise OptionError(f"{args.model!r} only embeds, so speculative_config can have no effect. Leave it unset.")


def check_can_roll_back(target: LoadedModel) -> None:
    """Raises `NotEnoughMemoryError` if a recurrent model has no room for its states from before the drafts."""
    if not target.can_roll_back:
        raise NotEnoughMemoryError(
            f"speculative_config needs further recurrent states of {target.config.model!r}, and no memory is left for"
            " them. Lower max_batch_size, or raise kv_cache_config.free_gpu_memory_fraction."
        )


def open_draft_model(target_args: LlmArgs, target_factory: ModelFactory) -> DraftModel | None:
    """Fetches the draft model and checks its tokenizer. Returns None if drafts need no model."""
    assert target_args.speculative_config
    name = target_args.speculative_config.speculative_model
    if not name:
        return None
    target_vocabulary = _vocabulary(target_args, target_factory)
    with blaming_the_draft_model():
        factory = draft_args(target_args, name, quantize=None).create_factory()
        if factory.pooling:
            raise OptionError(f"{name!r} only embeds. Choose a model that generates.")
        args = draft_args(target_args, name, _draft_quantization(target_args, factory))
        vocabulary = _vocabulary(args, factory) if target_vocabulary else {}
        if vocabulary:
            _check_same_vocabulary(vocabulary, target_vocabulary, target_args.model)
        factory.prefetch_checkpoint()
    return DraftModel(args, factory, has_same_tokenizer=bool(vocabulary))


def blaming_the_draft_model() -> AbstractContextManager[None]:
    """Makes an error in the block say that it is about the draft model."""
    return blaming("speculative_model cannot be used")


@contextmanager
def blaming(sentence: str) -> Iterator[None]:
    """Puts a sentence before the message of an error in the block."""
    try:
        yield
    except AutoDeployError as error:
        error.args = (f"{sentence}. {error}",)
        raise


def check_vocab_sizes(target: LoadedModel, draft: LoadedModel) -> None:
    """Raises `OptionError` if the vocabularies differ in size. Without two tokenizers, no more can be checked."""
    if draft.vocab_size != target.vocab_size:
        raise OptionError(
            f"speculative_model {draft.config.model!r} has a vocabulary of {draft.vocab_size} tokens, and"
            f" {target.config.model!r} one of {target.vocab_size}. Choose a draft model with the same tokenizer."
        )


def with_drafts(target: LoadedModel, draft: LoadedModel | None) -> LoadedModel:
    """Returns the target with its draft model, if any, and with the measured cost of a draft token."""
    with target.report.stage("speculation"):
        costs = measure_costs(target, draft)
    _report_speculation(target, draft, costs)
    return replace(target, draft_model=draft, draft_costs=costs)


def with_suffix_drafts(args: LlmArgs, target: LoadedModel) -> LoadedModel:
    """Turns suffix drafts on for `auto_speculation`, if they work with this model and cannot change its results."""
    config = target.config
    program = target.program
    is_batch_invariant = config.backend == "cpu" and program.kernels != "pytorch" and not program.pytorch_ops
    can_roll_back = config.disable_overlap_scheduler and args.runtime != "demollm" and target.can_roll_back
    if target.pooling or not (is_batch_invariant and can_roll_back):
        return target
    config = replace(config, speculative_config=SpeculativeConfig(decoding_type="Suffix"))
    return with_drafts(replace(target, config=config), None)


def draft_args(target: LlmArgs, name: str, quantize: str | None) -> LlmArgs:
    """Returns the options of the draft model. Those that are not named here have their defaults."""
    assert target.speculative_config
    cache_size = {
        "free_gpu_memory_fraction": _DRAFT_CACHE_FRACTION,
        "max_tokens": target.speculative_config.max_cache_tokens or target.kv_cache_config.max_tokens,
    }
    return LlmArgs.model_construct(  # Unlike the constructor, it reads no `AD_*` variable: those describe the target.
        model=name,
        mode="graph",
        quantize=quantize,
        kv_cache_config=target.kv_cache_config.model_copy(update=cache_size),
        disable_overlap_scheduler=True,
        # The rest is the target's.
        skip_loading_weights=target.skip_loading_weights,
        skip_tokenizer_init=target.skip_tokenizer_init,
        trust_remote_code=target.trust_remote_code,
        gpu_memory_utilization=target.gpu_memory_utilization,
        device=target.device,
        dtype=target.dtype,
        num_threads=target.num_threads,
        attn_backend=target.attn_backend,
        compile_backend=target.compile_backend,
        cuda_graph_batch_sizes=target.cuda_graph_batch_sizes,
        cuda_graph_config=target.cuda_graph_config,
        cache_dir=target.cache_dir,
        cache_max_gb=target.cache_max_gb,
        max_batch_size=target.max_batch_size,
        max_num_tokens=target.max_num_tokens,
    )


def _draft_quantization(target: LlmArgs, draft_factory: ModelFactory) -> str | None:
    """Returns the target's `quantize` if it can be applied to the draft model, which must be a float checkpoint."""
    if target.quantize == "gptq" or draft_factory.get_quant_config() or draft_factory.is_artifact:
        return None
    return target.quantize


def _vocabulary(args: LlmArgs, factory: ModelFactory) -> _Vocabulary:
    """Returns the vocabulary of the model's tokenizer. It is empty if there is no tokenizer."""
    tokenizer: Any = args.tokenizer
    if isinstance(tokenizer, str | None):
        if args.skip_tokenizer_init:
            return {}
        try:
            tokenizer = factory.init_tokenizer()
        except CheckpointError:
            return {}
    if tokenizer is None:
        return {}
    texts = {token: text for text, token in tokenizer.get_vocab().items()}
    return texts | dict.fromkeys(tokenizer.added_tokens_decoder)


def _check_same_vocabulary(draft: _Vocabulary, target: _Vocabulary, target_name: str) -> None:
    for token in sorted(draft.keys() | target.keys()):
        draft_text = draft.get(token, "")
        target_text = target.get(token, "")
        # The models of one family differ in their added tokens, such as those for images, and in their padding.
        if draft_text is None or target_text is None:
            continue
        if draft_text != target_text:
            raise OptionError(
                f"Its vocabulary is not that of {target_name!r}: token {token} is {draft.get(token, 'missing')!r} in"
                f" the one and {target.get(token, 'missing')!r} in the other. Choose a model with the same tokenizer."
            )


def _report_speculation(target: LoadedModel, draft: LoadedModel | None, costs: StepCosts) -> None:
    report = target.report
    config = target.config.speculative_config
    assert config
    if draft:
        kind = {"MTP": "the MTP layer of ", "Eagle3": "the EAGLE-3 head "}.get(config.decoding_type, "")
        proposer = (
            f"{kind}{draft.config.model} (verified, largest logprob error {draft.report.max_logprob_error:.2g},"
            f" max_seq_len {draft.config.max_seq_len:,})"
        )
        report.seconds["draft model"] = sum(draft.report.seconds.values())
        for name, num_bytes in draft.report.memory.items():
            report.memory[f"draft_{name}"] = num_bytes
    elif config.decoding_type == "Suffix":
        proposer = "matches in the request and in earlier answers"
    else:
        proposer = f"n-grams of up to {config.max_matching_ngram_size} tokens"
    report.speculation = (
        f"drafts of up to {config.max_draft_len} tokens from {proposer};"
        f" a draft token costs about {costs.row + costs.draft_step:.0%} of a step"
    )
