"""The options of speculative decoding, under TensorRT-LLM's names.

docs/features/speculative-decoding.md explains each.
"""

import logging
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, field_serializer, model_validator

from autodeploy.config.sources import absolute_if_local, path_text

logger = logging.getLogger(__name__)

_TYPE_ALIASES = {"AUTO": "NGram", "Draft_Target": "DraftTarget", "Eagle": "Eagle3"}
_ALIASES = {
    "speculative_model_dir": "speculative_model",
    "pytorch_weights_path": "speculative_model",
    "pytorch_eagle_weights_path": "speculative_model",
    "prompt_lookup_num_tokens": "max_draft_len",
    "num_nextn_predict_layers": "max_draft_len",
}
# These tune how TensorRT-LLM proposes and verifies draft tokens, and cannot change an output.
_HINTS = """
    acceptance_length_threshold acceptance_rate_threshold acceptance_rate_window_size acceptance_window
    advanced_sampling_mode allow_advanced_sampling draft_len_schedule enable_penalty is_keep_all is_public_pool
    moe_backend moe_tactic use_rejection_sampling
    begin_thinking_phase_token end_thinking_phase_token eagle3_one_model max_non_leaves_per_layer mtp_eagle_one_model
    num_eagle_layers num_nextn_predict_layers_from_model_config
""".split()  # noqa: SIM905
_SUFFIX_DRAFT_LEN = 16  # The engine drafts so many only where a long match keeps going on.
_ONE_CHAIN = "a draft is one chain of tokens"
_EXACT = "a draft token is accepted only if the target samples it"
# TensorRT-LLM's options that are accepted only at their default, each with that and the reason.
_ONLY_AT_DEFAULT = {
    "eagle_choices": (None, _ONE_CHAIN),
    "use_dynamic_tree": (False, _ONE_CHAIN),
    "dynamic_tree_max_topK": (None, _ONE_CHAIN),
    "greedy_sampling": (True, _EXACT),
    "posterior_threshold": (None, _EXACT),
    "use_relaxed_acceptance_for_thinking": (False, _EXACT),
    "relaxed_topk": (1, _EXACT),
    "relaxed_delta": (0, _EXACT),
    "use_mtp_vanilla": (False, "the first MTP layer drafts every token"),
    "eagle3_model_arch": ("llama3", "a head's own config names its layers"),
}
# The options that only some decoding types have.
_OWNERS = {
    "speculative_model": ("DraftTarget", "Eagle3", "MTP"),
    "max_cache_tokens": ("DraftTarget",),
    "max_matching_ngram_size": ("NGram",),
    "is_use_oldest": ("NGram",),
    "eagle3_layers_to_capture": ("Eagle3",),
}


class SpeculativeConfig(BaseModel):
    """The options of speculative decoding, for any way of proposing draft tokens.

    TensorRT-LLM's own config objects and older option names are accepted too.

    Args:
        decoding_type: "NGram" looks draft tokens up in the sequence itself, and "Suffix" also in earlier answers.
            "DraftTarget" runs a smaller model. "MTP" runs the checkpoint's multi-token prediction layer, and "Eagle3"
            an EAGLE-3 head.
        max_draft_len: The most draft tokens for one sequence in one step. The default is 4, or 16 for "Suffix".
        max_concurrency: With more running sequences than this, none gets draft tokens.
        speculative_model: The Hub name or folder of the draft model or the EAGLE-3 head. For "MTP": a checkpoint that
            holds the layer, if the target's does not.
        max_cache_tokens: For "DraftTarget": a cap on the draft model's KV cache, in place of
            `kv_cache_config.max_tokens`.
        max_matching_ngram_size: For "NGram": the longest run of tokens that is looked up.
        is_use_oldest: For "NGram": whether to continue as after the first match, rather than the latest.
        eagle3_layers_to_capture: For "Eagle3": the target's layers whose outputs the head reads, in place of those
            that its config names.
    """

    model_config = ConfigDict(extra="forbid")

    decoding_type: Literal["NGram", "DraftTarget", "Suffix", "MTP", "Eagle3"]
    max_draft_len: Annotated[int, Field(gt=0, le=128)] = 4
    max_concurrency: PositiveInt | None = None
    speculative_model: Annotated[str, Field(min_length=1)] | None = None
    max_cache_tokens: PositiveInt | None = None
    max_matching_ngram_size: Annotated[int, Field(gt=0, le=32)] = 3
    is_use_oldest: bool = True
    eagle3_layers_to_capture: Annotated[list[Annotated[int, Field(ge=-1)]], Field(min_length=1)] | None = None

    @property
    def has_draft_head(self) -> bool:
        """Whether draft tokens come from the target's hidden states."""
        return self.decoding_type in ("MTP", "Eagle3")

    @model_validator(mode="before")
    @classmethod
    def _translate(cls, given: Any) -> Any:
        """Converts TensorRT-LLM's options to our fields."""
        if isinstance(given, BaseModel):  # TensorRT-LLM's own, whose type may be a default or a class variable.
            names = given.model_fields_set | {"decoding_type"}
            given = {name: getattr(given, name, None) for name in names}
        if not isinstance(given, Mapping):
            return given

        options = _normalize_aliases(given)
        hints = [name for name in _HINTS if given.get(name) is not None]
        if hints:
            logger.info("Ignored, as hints for TensorRT-LLM's own speculative decoding: %s", ", ".join(hints))

        total_draft_tokens = options.pop("max_total_draft_tokens", None)
        if total_draft_tokens and total_draft_tokens != options.get("max_draft_len"):
            raise ValueError(f"max_total_draft_tokens must equal max_draft_len, as {_ONE_CHAIN}")
        for name, (default, reason) in _ONLY_AT_DEFAULT.items():
            if options.pop(name, default) != default:
                raise ValueError(f"{name} is not supported, as {reason}; leave it out")
        if options.pop("load_format", "auto") not in ("auto", "AUTO"):
            raise ValueError("load_format is not supported; leave it out")

        # A subclass's default type is set explicitly, because only explicit options reach the other ranks.
        type_field = cls.model_fields["decoding_type"]
        if not type_field.is_required():
            options.setdefault("decoding_type", type_field.default)
        decoding_type = str(options.get("decoding_type"))
        if decoding_type in _TYPE_ALIASES:
            options["decoding_type"] = _TYPE_ALIASES[decoding_type]
        if decoding_type == "Suffix":
            options.setdefault("max_draft_len", _SUFFIX_DRAFT_LEN)
        return options

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        """Rejects options that belong to another decoding type."""
        if self.decoding_type in ("DraftTarget", "Eagle3") and not self.speculative_model:
            raise ValueError(f'decoding_type="{self.decoding_type}" needs speculative_model')
        for name, owners in _OWNERS.items():
            is_default = getattr(self, name) == type(self).model_fields[name].default
            if self.decoding_type not in owners and not is_default:
                choices = " or ".join(f'"{owner}"' for owner in owners)
                raise ValueError(f"{name} needs decoding_type={choices}")
        return self

    @field_serializer("speculative_model")
    def _serialize_model(self, name: str | None) -> str | None:
        return absolute_if_local(name)


class NGramDecodingConfig(SpeculativeConfig):
    """Speculative decoding whose draft tokens are looked up in the prompt and the output so far (prompt lookup).

    Args:
        max_draft_len: The most draft tokens for one sequence in one step.
        max_concurrency: With more running sequences than this, none gets draft tokens.
        max_matching_ngram_size: The longest run of tokens that is looked up.
        is_use_oldest: Whether to continue as after the first match, rather than the latest.
    """

    decoding_type: Literal["NGram"] = "NGram"


class DraftTargetDecodingConfig(SpeculativeConfig):
    """Speculative decoding whose draft tokens come from a smaller model with the same vocabulary.

    Args:
        speculative_model: The draft model's Hub name or folder. It is required.
        max_draft_len: The most draft tokens for one sequence in one step.
        max_concurrency: With more running sequences than this, none gets draft tokens.
        max_cache_tokens: A cap on the draft model's KV cache, in place of `kv_cache_config.max_tokens`.
    """

    decoding_type: Literal["DraftTarget"] = "DraftTarget"


class MTPDecodingConfig(SpeculativeConfig):
    """Speculative decoding whose draft tokens come from the checkpoint's own multi-token prediction layer.

    Args:
        max_draft_len: The most draft tokens for one sequence in one step. It is also called `num_nextn_predict_layers`.
        max_concurrency: With more running sequences than this, none gets draft tokens.
        speculative_model: A checkpoint that holds the layer, if the target's does not.
    """

    decoding_type: Literal["MTP"] = "MTP"


class EagleDecodingConfig(SpeculativeConfig):
    """Speculative decoding whose draft tokens come from an EAGLE-3 head in the format of the `speculators` library.

    Args:
        speculative_model: The head's Hub name or folder. It is required.
        max_draft_len: The most draft tokens for one sequence in one step.
        max_concurrency: With more running sequences than this, none gets draft tokens.
        eagle3_layers_to_capture: The target's layers whose outputs the head reads, in place of those that its config
            names.
    """

    decoding_type: Literal["Eagle3"] = "Eagle3"


Eagle3DecodingConfig = EagleDecodingConfig  # Its name in later releases of TensorRT-LLM.


def _normalize_aliases(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options under their standard names, without hints and without those that are None."""
    options: dict[str, Any] = {}
    for alias, value in given.items():
        if value is None or alias in _HINTS:
            continue
        name = _ALIASES.get(alias, alias)
        value = path_text(value)
        options.setdefault(name, value)
        if options[name] != value:
            raise ValueError(f"{name} is also set, differently, under its other name")
    return options
