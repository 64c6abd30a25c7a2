"""OpenLLM's generation options. Each is converted to `SamplingParams`, or is rejected as unsupported."""

from collections.abc import Mapping
from typing import Any

from autodeploy.config.sampling_params import SamplingParams, as_list
from autodeploy.errors import OptionError, suggestion

DEFAULTS = {"max_new_tokens": 128}

_ALIASES = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "num_return_sequences": "n"}
_SAME_NAME = """
    bad best_of frequency_penalty guided_decoding ignore_eos min_p n no_repeat_ngram_size presence_penalty
    repetition_penalty seed stop stop_token_ids temperature top_k top_p truncate_prompt_tokens
""".split()  # noqa: SIM905
# The field of `SamplingParams` for each option.
_FIELDS = {name: name for name in _SAME_NAME} | {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "pad_token_id": "pad_id",
    "suppress_tokens": "bad_token_ids",
}
_SUPPORTED = {*_FIELDS, "context_length", "do_sample", "eos_token_id"}
# Options of unsupported features, each with its neutral values. None is always neutral.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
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
# Options that hold a dict of further options.
_GROUPS = ("llm_config", "generation_config", "sampling_config")
NAMES = frozenset({*_SUPPORTED, *_ALIASES, *_UNSUPPORTED, *_GROUPS})


def normalize(options: Mapping[str, Any]) -> dict[str, Any]:
    """Flattens generation options into one dict under their standard names, and drops the neutral ones.

    A top-level option overrides the same option inside a group such as `llm_config`.

    Raises:
        OptionError: An option is unknown or unsupported, or is set to different values under two names.
    """
    grouped = dict[str, Any]()
    top_level = dict[str, Any]()
    for name, value in options.items():
        if name not in NAMES:
            raise OptionError(f"Unknown generation option {name!r}.{suggestion(str(name), NAMES)}")
        if value is None or value in _UNSUPPORTED.get(name, ()):
            continue
        if name in _UNSUPPORTED:
            raise OptionError(f"{name}={value!r} is not supported; leave it unset.")
        if name in _GROUPS:
            if not isinstance(value, Mapping):
                raise OptionError(f"{name} must be a dict of generation options, not {type(value).__name__}.")
            grouped |= normalize(value)
        else:
            _set_once(top_level, _ALIASES.get(name, name), value)
    return grouped | top_level


def _set_once(options: dict[str, Any], name: str, value: Any) -> None:
    if name in options and options[name] is not value and options[name] != value:
        alias = next(alias for alias, standard in _ALIASES.items() if standard == name)
        raise OptionError(f"{name} and {alias} mean the same, and differ. Give one of them.")
    options.setdefault(name, value)


def sampling_params(config: Mapping[str, Any], echo: bool = False) -> SamplingParams:
    """Converts generation options to `SamplingParams`.

    Args:
        config: `DEFAULTS`, updated with options from `normalize`.
        echo: Whether the output starts with the prompt.
    """
    fields = {_FIELDS[name]: value for name, value in config.items() if name in _FIELDS}
    fields["max_tokens"] = positive_int("max_new_tokens", config["max_new_tokens"])
    if "do_sample" in config:
        if config["do_sample"]:
            fields.setdefault("temperature", 1)
        else:
            fields["temperature"] = 0
    if "eos_token_id" in config:
        fields["end_id"] = -1
        fields["stop_token_ids"] = as_list(config["eos_token_id"]) + as_list(config.get("stop_token_ids"))
    if "context_length" in config:
        fields["truncate_prompt_tokens"] = _max_prompt_tokens(config)
    return SamplingParams(**fields, exclude_input_from_output=not echo)


def _max_prompt_tokens(config: Mapping[str, Any]) -> int:
    context_length = positive_int("context_length", config["context_length"])
    available = context_length - config["max_new_tokens"] - 1  # As OpenLLM counts.
    if available < 1:
        raise OptionError(
            f"context_length={context_length} leaves no room for a prompt beside"
            f" max_new_tokens={config['max_new_tokens']}. Raise the first, or lower the second."
        )
    requested = positive_int("truncate_prompt_tokens", config.get("truncate_prompt_tokens", available))
    return min(available, requested)


def positive_int(name: str, value: Any) -> int:
    """Returns the value of the option `name`, after checking that it is an integer of at least 1."""
    if not isinstance(value, int) or value < 1:
        raise OptionError(f"{name} must be an integer of at least 1, not {value!r}.")
    return value
