"""OpenLLM's options for generation: each has a meaning in `SamplingParams`, or is refused."""

from collections.abc import Mapping
from typing import Any

from autodeploy.config.sampling_params import SamplingParams, as_list
from autodeploy.errors import OptionError, suggestion

DEFAULTS = {"max_new_tokens": 128}

_SPELLINGS = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "num_return_sequences": "n"}
_SAME = """
    bad best_of frequency_penalty guided_decoding ignore_eos min_p n no_repeat_ngram_size presence_penalty
    repetition_penalty seed stop stop_token_ids temperature top_k top_p truncate_prompt_tokens
""".split()  # noqa: SIM905
_FIELDS = {name: name for name in _SAME} | {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "pad_token_id": "pad_id",
    "suppress_tokens": "bad_token_ids",
}
_OBEYED = {*_FIELDS, "context_length", "do_sample", "eos_token_id"}
# Features that do not exist here, with the values that ask for nothing, besides None.
_ABSENT: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "length_penalty", "typical_p"), (1,)),
    **dict.fromkeys(("encoder_repetition_penalty", "use_cache"), (1,)),
    **dict.fromkeys(("min_length", "epsilon_cutoff", "eta_cutoff", "diversity_penalty", "penalty_alpha"), (0,)),
    **dict.fromkeys(("early_stopping", "use_beam_search", "renormalize_logits", "remove_invalid_values"), (False,)),
    **dict.fromkeys(("output_attentions", "output_hidden_states", "output_scores"), (False,)),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "begin_suppress_tokens", "constraints"), ([],)),
    **dict.fromkeys(("bos_token_id", "forced_bos_token_id", "forced_eos_token_id", "forced_decoder_ids"), ()),
    **dict.fromkeys(("max_time", "logprobs", "exponential_decay_length_penalty", "decoder_start_token_id"), ()),
    "encoder_no_repeat_ngram_size": (0,),
    "use_default_prompt_template": (False,),
}
_GROUPS = ("llm_config", "generation_config", "sampling_config")
NAMES = frozenset({*_OBEYED, *_SPELLINGS, *_ABSENT, *_GROUPS})


def stated(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that ask for something, in one flat dict and one spelling. A keyword beats the same in a group."""
    grouped = dict[str, Any]()
    own = dict[str, Any]()
    for name, value in options.items():
        if name not in NAMES:
            raise OptionError(f"Unknown generation option {name!r}.{suggestion(str(name), NAMES)}")
        if value is None or value in _ABSENT.get(name, ()):
            continue
        if name in _ABSENT:
            raise OptionError(f"{name}={value!r} is not supported; leave it unset.")
        if name in _GROUPS:
            if not isinstance(value, Mapping):
                raise OptionError(f"{name} must be a dict of generation options, not {type(value).__name__}.")
            grouped |= stated(value)
        elif own.setdefault(usual := _SPELLINGS.get(name, name), value) is not value and own[usual] != value:
            other = next(spelling for spelling, meaning in _SPELLINGS.items() if meaning == usual)
            raise OptionError(f"{usual} and {other} mean the same, and differ. Give one of them.")
    return grouped | own


def sampling_params(config: Mapping[str, Any], echo: bool = False) -> SamplingParams:
    """`config` is `DEFAULTS`, and over them what is `stated`."""
    fields = {_FIELDS[name]: value for name, value in config.items() if name in _FIELDS}
    fields["max_tokens"] = counted("max_new_tokens", config["max_new_tokens"])
    if "do_sample" in config:
        fields["temperature"] = fields.get("temperature", 1) if config["do_sample"] else 0
    if "eos_token_id" in config:
        stop_ids = as_list(config["eos_token_id"]) + as_list(config.get("stop_token_ids"))
        fields |= {"end_id": -1, "stop_token_ids": stop_ids}
    if "context_length" in config:
        room = counted("context_length", config["context_length"]) - fields["max_tokens"] - 1  # As OpenLLM counts.
        if room < 1:
            raise OptionError(
                f"context_length={config['context_length']} leaves no room for a prompt beside"
                f" max_new_tokens={fields['max_tokens']}. Raise the first, or lower the second."
            )
        kept = counted("truncate_prompt_tokens", config.get("truncate_prompt_tokens", room))
        fields["truncate_prompt_tokens"] = min(room, kept)
    return SamplingParams(**fields, exclude_input_from_output=not echo)


def counted(name: str, value: Any) -> int:
    if not isinstance(value, int) or value < 1:
        raise OptionError(f"{name} must be an integer of at least 1, not {value!r}.")
    return value
