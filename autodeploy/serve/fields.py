"""The fields that clients of OpenAI, TensorRT-LLM and vLLM may send, and that no route here declares.

One that could change the answer is refused, unless its value asks for nothing. The others are hints.
"""

import logging
from dataclasses import dataclass
from typing import Any

from autodeploy.serve.settings import ServerSettings

logger = logging.getLogger(__name__)

_MAX_WARNINGS = 100
_warnings: set[str] = set()


def warn_once(message: str) -> None:
    """Logs a warning, unless it has been logged before or too many others have."""
    if message not in _warnings and len(_warnings) < _MAX_WARNINGS:
        _warnings.add(message)
        logger.warning("%s", message)


def refuse(problem: str, settings: ServerSettings | None) -> None:
    """Raises `ValueError` for a field that cannot be obeyed, or only warns if the server ignores such fields.

    Args:
        problem: It names the field, and says what to do.
        settings: The context of a body's validation. FastAPI runs a finished body's "after" validators again without
            one, so call this from `model_post_init`.
    """
    if settings is None or not settings.ignore_unsupported_fields:
        raise ValueError(f"{problem} A server with --ignore_unsupported_fields ignores it.")
    warn_once(f"A field of a request is ignored: {problem}")


@dataclass(frozen=True)
class Unsupported:
    """A field that is refused.

    Attributes:
        advice: What to use instead, as a sentence.
        neutral: The values that ask for nothing, and are accepted. Null always is.
    """

    advice: str = ""
    neutral: tuple[Any, ...] = ()

    def check(self, name: str, value: Any, settings: ServerSettings | None) -> None:
        """Refuses a value that is not neutral."""
        if value is not None and value not in self.neutral:
            refuse(f"{name} is not supported; leave it out. {self.advice}".rstrip(), settings)


_ANY_VALUE = Unsupported()
_OFF = Unsupported(neutral=(False,))  # It equals 0.
_EMPTY = Unsupported(neutral=("", [], {}))
_USE_RESPONSE_FORMAT = Unsupported("Use response_format.")

HINTS = frozenset({"user", "metadata", "service_tier", "safety_identifier", "request_id", "session_id", "priority"})
GENERATION_HINTS = HINTS | {
    *("store", "prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("stream_interval", "pad_id", "guided_decoding_backend", "conversation_params"),
}

UNSUPPORTED = {
    "lora_request": Unsupported("Load the adapter with --lora NAME=PATH, and give its name as model.", ({},)),
    **dict.fromkeys(("media_io_kwargs", "prompt_embeds", "vllm_xargs"), _EMPTY),
}
UNSUPPORTED_IN_GENERATION = UNSUPPORTED | {
    # OpenAI's.
    **dict.fromkeys(("suffix", "audio", "moderation"), _EMPTY),
    "web_search_options": _ANY_VALUE,  # Even an empty one turns the search on.
    **dict.fromkeys(("functions", "function_call"), Unsupported("Use tools and tool_choice.", ([], "", "none"))),
    # TensorRT-LLM's, and those of `SamplingParams`.
    **dict.fromkeys(("disaggregated_params", "logits_processor", "lookahead_config"), _EMPTY),
    **dict.fromkeys(("beam_width_array", "additional_model_outputs", "reasoning_markers"), _EMPTY),
    **dict.fromkeys(("no_repeat_ngram_size", "beam_search_diversity_rate", "apply_batched_logits_processor"), _OFF),
    **dict.fromkeys(("return_generation_logits", "return_encoder_output", "return_perf_metrics"), _OFF),
    **dict.fromkeys(("bad", "bad_token_ids", "embedding_bias"), Unsupported("Use bad_words or logit_bias.", ([],))),
    "end_id": Unsupported("Use stop_token_ids."),
    "top_p_decay": Unsupported(neutral=(1,)),
    "top_p_reset_ids": _ANY_VALUE,
    "exclude_input_from_output": Unsupported("Use echo.", (True,)),
    "guided_decoding": _USE_RESPONSE_FORMAT,
    "return_context_logits": Unsupported("Use /v1/completions.", (False,)),
    "detokenize": Unsupported("Use return_token_ids.", (True,)),
    # vLLM's.
    **dict.fromkeys(("structural_tag", "guided_whitespace_pattern"), _USE_RESPONSE_FORMAT),
    **dict.fromkeys(("logprob_token_ids", "logits_processors", "repetition_detection"), _EMPTY),
    **dict.fromkeys(("kv_transfer_params", "ec_transfer_params"), _EMPTY),
    **dict.fromkeys(("watermarking", "return_token_offsets", "routed_experts_prompt_start"), _OFF),
    "thinking_token_budget": Unsupported(neutral=(-1,)),
    "truncation_side": Unsupported("truncate_prompt_tokens keeps the end of the prompt.", ("left",)),
}
_USE_CHAT = "Use /v1/chat/completions."
UNSUPPORTED_IN_COMPLETIONS = UNSUPPORTED_IN_GENERATION | {
    **dict.fromkeys(
        ("messages", "tools", "documents", "chat_template", "chat_template_kwargs", "reasoning_effort"),
        Unsupported(_USE_CHAT, _EMPTY.neutral),
    ),
    **dict.fromkeys(("add_generation_prompt", "continue_final_message"), Unsupported(_USE_CHAT, (False,))),
    "mm_processor_kwargs": Unsupported(_USE_CHAT, _EMPTY.neutral),
    "tool_choice": Unsupported(_USE_CHAT, ("none", "auto")),
    "modalities": Unsupported(neutral=(["text"],)),
    "top_logprobs": Unsupported("Give their number as logprobs.", (0,)),
    "prompt_token_ids": Unsupported("Give the token ids as prompt."),
}
UNSUPPORTED_IN_EMBEDDINGS = UNSUPPORTED | {
    **dict.fromkeys(("messages", "chat_template", "chat_template_kwargs", "mm_processor_kwargs"), _EMPTY),
    **dict.fromkeys(("add_generation_prompt", "continue_final_message"), _OFF),
    **dict.fromkeys(("input_type", "prompt", "instruction", "task"), Unsupported("Use prompt_name.", ("",))),
    **dict.fromkeys(("output_dimension", "truncate_dim"), Unsupported("Use dimensions.")),
    "add_special_tokens": Unsupported("Send token ids, which are taken as they are.", (True,)),
    "truncation_side": Unsupported("Truncation keeps the start of the text.", ("right",)),
    **dict.fromkeys(("use_activation", "activation"), Unsupported("Use normalize.")),
    "embed_dtype": Unsupported(neutral=("float32",)),
    "endianness": Unsupported(neutral=("native", "little")),
    "cache_salt": _ANY_VALUE,
}
UNSUPPORTED_IN_LORA = {
    "lora_ckpt_source": Unsupported("Convert the adapter to PEFT's form.", ("hf",)),
    "is_3d_lora_weight": _OFF,
}
