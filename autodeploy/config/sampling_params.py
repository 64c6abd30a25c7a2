"""How one request is generated. docs/requests.md explains each field."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Literal

from autodeploy.config.guided_decoding import GuidedDecodingParams
from autodeploy.errors import OptionError

MAX_LOGPROBS = 500_000  # Entries in one request. Each is a Python object, made while other requests wait.
FEW_LOGPROBS = 20  # Up to this many for each token, as OpenAI allows, MAX_LOGPROBS does not apply.

# Fields whose feature does not exist here, with the values besides None that ask for nothing.
_ONLY: dict[str, tuple[Any, ...]] = {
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
_HUGE = 1e30  # Finite in float32.
_RANGES: dict[str, tuple[type, float, float]] = {
    **dict.fromkeys(("max_tokens", "n", "best_of", "truncate_prompt_tokens"), (Integral, 1, math.inf)),
    **dict.fromkeys(("min_tokens", "no_repeat_ngram_size", "logprobs", "prompt_logprobs"), (Integral, 0, math.inf)),
    **dict.fromkeys(("top_k", "end_id", "pad_id"), (Integral, -1, math.inf)),
    **dict.fromkeys(("seed", "prompt_ignore_length"), (Integral, -math.inf, math.inf)),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), (Real, -_HUGE, _HUGE)),
    **dict.fromkeys(("top_p", "min_p"), (Real, 0, 1)),
    "temperature": (Real, 0, _HUGE),
    "repetition_penalty": (Real, 1 / _HUGE, _HUGE),
}


@dataclass(kw_only=True, slots=True)
class SamplingParams:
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
            if isinstance(getattr(self, name), bool):  # True asks for the chosen token alone.
                setattr(self, name, 0 if getattr(self, name) else None)
        for name, neutral in _ONLY.items():
            if (value := getattr(self, name)) is not None and value not in neutral:
                raise OptionError(f"SamplingParams.{name} is not supported; leave it unset.")
        for name, (kind, low, high) in _RANGES.items():
            value = getattr(self, name)
            if (value is not None or name == "n") and not (isinstance(value, kind) and low <= value <= high):  # type: ignore[operator]
                what = "an integer" if kind is Integral else "a finite number"
                bounds = "" if low <= -_HUGE else f" of at least {low:g}" if high >= _HUGE else f" from {low} to {high}"
                raise OptionError(f"SamplingParams.{name} must be {what}{bounds}, not {value!r}.")
            if value is not None:  # NumPy's integers wrap around, and PyTorch takes no huge Python integer.
                setattr(self, name, (int if kind is Integral else float)(getattr(self, name)))
        if not isinstance(self.guided_decoding, GuidedDecodingParams | None):
            raise OptionError("SamplingParams.guided_decoding must be a GuidedDecodingParams.")
        if self.guided_decoding:
            replace(self.guided_decoding)  # Checks it again, in case it was edited.
        self._check_lists()
        self._check_combinations()

    def _check_lists(self) -> None:
        for name in ("stop", "bad"):
            if not all(isinstance(text, str) and text for text in as_list(getattr(self, name))):
                raise OptionError(f"SamplingParams.{name} must be a non-empty string or a list of them.")
        for name in ("stop_token_ids", "bad_token_ids"):
            if not all(isinstance(token, Integral) for token in as_list(getattr(self, name))):
                raise OptionError(f"SamplingParams.{name} must be a list of token ids.")
        if not all(map(callable, as_list(self.logits_processor))):
            raise OptionError("SamplingParams.logits_processor must be a function or a list of them.")

    def _check_combinations(self) -> None:
        if self.logprobs_mode not in ("raw", "processed"):
            raise OptionError(f"SamplingParams.logprobs_mode must be 'raw' or 'processed', not {self.logprobs_mode!r}.")
        if self.num_sequences < self.n:
            raise OptionError(f"SamplingParams.best_of={self.best_of} must be at least n={self.n}.")
        if self.num_sequences > 1 and self.is_greedy and not os.environ.get("TLLM_ALLOW_N_GREEDY_DECODING"):
            raise OptionError(
                "With greedy decoding, n or best_of above 1 gives copies of one answer. Set a temperature."
            )
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise OptionError(f"SamplingParams.min_tokens={self.min_tokens} exceeds max_tokens={self.max_tokens}.")

    @property
    def is_greedy(self) -> bool:
        unset = self.temperature is None and self.top_p is None and self.top_k is None
        return unset or self.top_k == 1 or self.top_p == 0 or self.temperature == 0

    @property
    def num_sequences(self) -> int:
        return self.best_of or self.n


def as_list(value: Any) -> list[Any]:
    """A field that takes nothing, one item or several."""
    return [] if value is None else list(value) if isinstance(value, list | tuple | set) else [value]
