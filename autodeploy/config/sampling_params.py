"""The parameters of one generation request. docs/reference/requests.md explains each field."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, Literal

from autodeploy.config.guided_decoding import GuidedDecodingParams
from autodeploy.errors import OptionError

MAX_LOGPROBS = 500_000  # Entries in one request. Each is a Python object, made while other requests wait.
FEW_LOGPROBS = 20  # Up to this many for each token, as OpenAI allows, MAX_LOGPROBS does not apply.
MAX_STOP_STRINGS = 1024
MAX_BAD_WORDS = 10_000
MAX_WORD_LENGTH = 1024  # The characters of a stop string, a bad word or a reasoning marker.
MAX_CHARACTERS = 262_144  # Of all stop strings together, and of all bad words.
MAX_STOP_TOKEN_IDS = 16_384
MAX_BAD_TOKEN_IDS = 300_000  # More than a vocabulary has, since a request may ban nearly all of it.
MAX_LOGITS_PROCESSORS = 256
MAX_NGRAM_SIZE = 256

# Fields of unsupported features, each with its neutral values. None is always neutral.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "use_beam_search": (False,),
    "length_penalty": (0, 1),
    "early_stopping": (0, 1),
    "beam_search_diversity_rate": (0,),
    "beam_width_array": (),
    "top_p_min": (0,),
    "top_p_decay": (1,),
    "top_p_reset_ids": (),
    "return_encoder_output": (False,),
    "apply_batched_logits_processor": (False,),
    "lookahead_config": (),
    "additional_model_outputs": ([],),
}
_MAX_ITEMS = {
    "stop": MAX_STOP_STRINGS,
    "bad": MAX_BAD_WORDS,
    "stop_token_ids": MAX_STOP_TOKEN_IDS,
    "bad_token_ids": MAX_BAD_TOKEN_IDS,
    "logits_processor": MAX_LOGITS_PROCESSORS,
}
_HUGE = 1e30  # Finite in float32.
# Each numeric field with its type, its lowest value and its highest value.
_RANGES: dict[str, tuple[type, float, float]] = {
    **dict.fromkeys(("max_tokens", "n", "best_of", "truncate_prompt_tokens"), (Integral, 1, math.inf)),
    **dict.fromkeys(("min_tokens", "logprobs", "prompt_logprobs"), (Integral, 0, math.inf)),
    "priority": (Integral, -(2**63), 2**63 - 1),
    **dict.fromkeys(("top_k", "end_id", "pad_id"), (Integral, -1, math.inf)),
    **dict.fromkeys(("seed", "prompt_ignore_length"), (Integral, -math.inf, math.inf)),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), (Real, -_HUGE, _HUGE)),
    **dict.fromkeys(("top_p", "min_p"), (Real, 0, 1)),
    "no_repeat_ngram_size": (Integral, 0, MAX_NGRAM_SIZE),
    "temperature": (Real, 0, _HUGE),
    "repetition_penalty": (Real, 1 / _HUGE, _HUGE),
}


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """How the tokens of one request are sampled, when generation stops, and what is returned.

    Decoding is greedy unless `temperature`, `top_k` or `top_p` is set. The fields from `use_beam_search` on are
    TensorRT-LLM's, for features that are not supported: only their neutral values are accepted.

    Args:
        max_tokens: The most tokens to generate. None means up to `max_seq_len`.
        min_tokens: EOS tokens, stop ids and stop strings do not count before this many tokens.
        n: The number of completions to return.
        best_of: The number of completions to sample. The `n` with the highest logprob are returned.
        temperature: Divides the logits. 0 is greedy.
        top_k: Keeps only this many of the likeliest tokens. 0 and -1 turn it off.
        top_p: Keeps only the likeliest tokens whose probabilities add up to this.
        min_p: Drops tokens whose probability is below this fraction of the highest.
        seed: Makes sampling repeatable, whatever else is running.
        repetition_penalty: Penalizes the tokens of the prompt and the completion, as in transformers.
        presence_penalty: Is subtracted from the logit of each token that has appeared, also in the prompt.
        frequency_penalty: Is subtracted once for each time that a token has appeared, also in the prompt.
        prompt_ignore_length: The number of leading prompt tokens that those two penalties do not count.
        no_repeat_ngram_size: No n-gram of this size may appear twice.
        bad: Words that are never generated.
        bad_token_ids: Tokens that are never generated.
        embedding_bias: One number for each token of the vocabulary, added to the logits.
        logits_processor: One or more functions `f(request_id, logits, token_ids, stream_ptr, client_id)` that edit the
            logits in place. They run on the engine's thread, so they must not wait for a request.
        guided_decoding: A JSON schema, regex or grammar that the completion must follow.
        end_id: A token to use in place of the model's EOS tokens.
        pad_id: Accepted for compatibility with TensorRT-LLM. No input or output is ever padded.
        stop: Strings that end the completion.
        stop_token_ids: Further tokens that end the completion.
        ignore_eos: Whether to continue after EOS tokens and `stop_token_ids`.
        include_stop_str_in_output: Whether to keep the stop string or stop token in the output.
        reasoning_markers: The texts that open and close the model's reasoning, such as ("<think>", "</think>"). With
            them, `stop` applies only to the answer. An empty first text means that the reasoning has begun in the
            prompt.
        logprobs: Returns the logprobs of this many likeliest tokens, and of the chosen one, at each new position.
        prompt_logprobs: The same, for each position of the prompt.
        logprobs_mode: "raw" is the model's own distribution, and "processed" is the one that is sampled from.
        return_context_logits: Whether to return the raw logits of the prompt.
        return_generation_logits: Whether to return the raw logits of the completion.
        return_perf_metrics: Whether to fill the result's `metrics_dict` with the request's latencies.
        exclude_input_from_output: Whether to leave the prompt out of the output.
        add_special_tokens: Whether the tokenizer adds its special tokens to a text prompt.
        truncate_prompt_tokens: Keeps only this many tokens from the end of the prompt.
        detokenize: Whether to decode the tokens into text.
        skip_special_tokens: Whether to leave special tokens out of the text.
        spaces_between_special_tokens: Read only by tokenizers that are written in Python, as in transformers.
        priority: Lower values are scheduled first. It needs `scheduling_policy="priority"`.

    Raises:
        OptionError: A value is out of range or too long, contradicts another one or asks for an unsupported feature.
    """

    max_tokens: int | None = 32
    min_tokens: int | None = None
    n: int = 1
    best_of: int | None = None

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None

    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    prompt_ignore_length: int | None = None
    no_repeat_ngram_size: int | None = None
    bad: str | list[str] | None = None
    bad_token_ids: list[int] | None = None
    embedding_bias: Any = None
    logits_processor: Callable[..., Any] | list[Callable[..., Any]] | None = None
    guided_decoding: GuidedDecodingParams | None = None

    end_id: int | None = None
    pad_id: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    reasoning_markers: tuple[str, str] | None = None

    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprobs_mode: Literal["raw", "processed"] = "raw"
    return_context_logits: bool = False
    return_generation_logits: bool = False
    return_perf_metrics: bool = False
    exclude_input_from_output: bool = True

    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    priority: int | None = None

    use_beam_search: bool = False
    length_penalty: float | None = None
    early_stopping: int | None = None
    beam_search_diversity_rate: float | None = None
    beam_width_array: list[int] | None = None
    top_p_min: float | None = None
    top_p_decay: float | None = None
    top_p_reset_ids: int | None = None
    return_encoder_output: bool = False
    apply_batched_logits_processor: bool = False
    lookahead_config: Any = None
    additional_model_outputs: list[str] | None = None

    def __post_init__(self) -> None:
        for name in ("logprobs", "prompt_logprobs"):
            value = getattr(self, name)
            if value is True:  # This asks for the chosen token alone.
                setattr(self, name, 0)
            elif value is False:
                setattr(self, name, None)
        self._reject_unsupported()
        self._check_numbers()
        self._check_switches()
        if not isinstance(self.guided_decoding, GuidedDecodingParams | None):
            raise OptionError("SamplingParams.guided_decoding must be a GuidedDecodingParams.")
        if self.guided_decoding:
            replace(self.guided_decoding)  # Checks it again, in case it was edited.
        self._check_lengths()
        self._check_lists()
        self._check_reasoning_markers()
        self._check_combinations()

    def _reject_unsupported(self) -> None:
        for name, neutral in _UNSUPPORTED.items():
            value = getattr(self, name)
            if value is not None and value not in neutral:
                raise OptionError(f"SamplingParams.{name} is not supported; leave it unset.")

    def _check_numbers(self) -> None:
        """Checks the range of each numeric field, and converts it to a Python `int` or `float`."""
        for name, (number_type, low, high) in _RANGES.items():
            value: Any = getattr(self, name)
            if value is None and name != "n":
                continue
            is_number = isinstance(value, number_type)
            if not (is_number and low <= value <= high):
                expected = _describe_range(number_type, low, high)
                raise OptionError(f"SamplingParams.{name} must be {expected}, not {value!r}.")
            # NumPy's integers wrap around, and PyTorch takes no huge Python integer.
            if number_type is Integral:
                setattr(self, name, int(value))
            else:
                setattr(self, name, float(value))

    def _check_switches(self) -> None:
        """Refuses a text for a switch, where even "false" would turn it on."""
        for name in _SWITCHES:
            if isinstance(getattr(self, name), str):
                raise OptionError(f"SamplingParams.{name} must be True or False, not a string.")

    def _check_lengths(self) -> None:
        for name, limit in _MAX_ITEMS.items():
            value = getattr(self, name)
            if isinstance(value, list | tuple | set) and len(value) > limit:
                raise OptionError(f"SamplingParams.{name} has {len(value):,} entries, and may have at most {limit:,}.")

    def _check_lists(self) -> None:
        for name in ("stop", "bad"):
            texts = as_list(getattr(self, name))
            if not _are_all(texts, str) or not all(texts):
                raise OptionError(f"SamplingParams.{name} must be a non-empty string or a list of them.")
            if max(map(len, texts), default=0) > MAX_WORD_LENGTH or sum(map(len, texts)) > MAX_CHARACTERS:
                raise OptionError(
                    f"SamplingParams.{name} may have at most {MAX_WORD_LENGTH:,} characters in one text, and"
                    f" {MAX_CHARACTERS:,} in all."
                )
        for name in ("stop_token_ids", "bad_token_ids"):
            if not _are_all(as_list(getattr(self, name)), Integral):
                raise OptionError(f"SamplingParams.{name} must be a list of token ids.")
        if not all(map(callable, as_list(self.logits_processor))):
            raise OptionError("SamplingParams.logits_processor must be a function or a list of them.")

    def _check_reasoning_markers(self) -> None:
        match self.reasoning_markers:
            case None:
                return
            case (str(begin), str(end)) if end and max(len(begin), len(end)) <= MAX_WORD_LENGTH:
                return
        raise OptionError(
            f"SamplingParams.reasoning_markers must be two strings of at most {MAX_WORD_LENGTH:,} characters, such as"
            " ('<think>', '</think>')."
        )

    def _check_combinations(self) -> None:
        if self.logprobs_mode not in ("raw", "processed"):
            raise OptionError(f"SamplingParams.logprobs_mode must be 'raw' or 'processed', not {self.logprobs_mode!r}.")
        if self.num_sequences < self.n:
            raise OptionError(f"SamplingParams.best_of={self.best_of} must be at least n={self.n}.")
        if self.num_sequences > 1 and self.is_greedy and not os.environ.get("TLLM_ALLOW_N_GREEDY_DECODING"):
            raise OptionError(
                "With greedy decoding, n or best_of above 1 gives copies of one completion. Set a temperature."
            )
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise OptionError(f"SamplingParams.min_tokens={self.min_tokens} exceeds max_tokens={self.max_tokens}.")

    @property
    def is_greedy(self) -> bool:
        """Whether the likeliest token is always chosen."""
        unset = self.temperature is None and self.top_p is None and self.top_k is None
        return unset or self.top_k == 1 or self.top_p == 0 or self.temperature == 0

    @property
    def num_sequences(self) -> int:
        """The number of sequences that are generated, of which `n` are returned."""
        return self.best_of or self.n


_SWITCHES = [field.name for field in fields(SamplingParams) if isinstance(field.default, bool)]


def _are_all(items: list[Any], item_type: type) -> bool:
    """Whether all items are of this type. For a long list that is far quicker than an `isinstance` for each."""
    return all(issubclass(found, item_type) for found in set(map(type, items)))


def _describe_range(number_type: type, low: float, high: float) -> str:
    what = "an integer" if number_type is Integral else "a finite number"
    if low <= -_HUGE:
        return what
    if high >= _HUGE:
        return f"{what} of at least {low:g}"
    return f"{what} from {low} to {high}"


def as_list(value: Any) -> list[Any]:
    """Converts a field that takes None, one item or several to a list."""
    if value is None:
        return []
    if isinstance(value, list | tuple | set):
        return list(value)
    return [value]
