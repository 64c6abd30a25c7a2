"""The options of speculative decoding, under TensorRT-LLM's names. docs/speculation.md explains each."""

import logging
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, field_serializer, model_validator

from autodeploy.config.sources import path_text

logger = logging.getLogger(__name__)

_TYPE_ALIASES = {"AUTO": "NGram", "Draft_Target": "DraftTarget"}
_ALIASES = {
    "speculative_model_dir": "speculative_model",
    "pytorch_weights_path": "speculative_model",
    "prompt_lookup_num_tokens": "max_draft_len",
}
# They tune how TensorRT-LLM makes and checks its drafts, and cannot change an answer.
_HINTS = """
    acceptance_length_threshold acceptance_rate_threshold acceptance_rate_window_size acceptance_window
    advanced_sampling_mode allow_advanced_sampling draft_len_schedule enable_penalty is_keep_all is_public_pool
    moe_backend moe_tactic use_rejection_sampling
""".split()  # noqa: SIM905
_NGRAM_ONLY = {"max_matching_ngram_size", "is_use_oldest"}


class SpeculativeConfig(BaseModel):
    model_config = ConfigDict(extra="forbid")

    decoding_type: Literal["NGram", "DraftTarget"]
    max_draft_len: Annotated[int, Field(gt=0, le=128)] = 4
    max_concurrency: PositiveInt | None = None  # With more running sequences, none gets a draft.
    speculative_model: Annotated[str, Field(min_length=1)] | None = None
    max_cache_tokens: PositiveInt | None = None  # For that model, in place of kv_cache_config.max_tokens.
    max_matching_ngram_size: Annotated[int, Field(gt=0, le=32)] = 3
    is_use_oldest: bool = True

    @model_validator(mode="before")
    @classmethod
    def _translate(cls, stated: Any) -> Any:
        if isinstance(stated, BaseModel):  # TensorRT-LLM's own, whose type may be a default or a class variable.
            names = stated.model_fields_set | {"decoding_type"}
            stated = {name: getattr(stated, name, None) for name in names}
        if not isinstance(stated, Mapping):
            return stated
        options: dict[str, Any] = {}
        for name, value in stated.items():
            if value is not None and name not in _HINTS:
                value = path_text(value)
                if options.setdefault(own := _ALIASES.get(name) or name, value) != value:
                    raise ValueError(f"{own} is also set, differently, under its other name")
        if hints := [name for name in _HINTS if stated.get(name) is not None]:
            logger.info("Passed over, as hints for TensorRT-LLM's own drafts: %s", ", ".join(hints))
        if (total := options.pop("max_total_draft_tokens", None)) and total != options.get("max_draft_len"):
            raise ValueError("max_total_draft_tokens must equal max_draft_len, as a draft is one chain of tokens")
        if options.pop("load_format", "auto") not in ("auto", "AUTO"):
            raise ValueError("load_format is not supported; leave it out")
        field = cls.model_fields["decoding_type"]
        if kind := options.get("decoding_type", None if field.is_required() else field.default):
            options["decoding_type"] = _TYPE_ALIASES.get(str(kind), kind)  # As stated, it reaches the other ranks.
        return options

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        for name in ("speculative_model", "max_cache_tokens") if self.decoding_type == "NGram" else ():
            if getattr(self, name):
                raise ValueError(f'{name} needs decoding_type="DraftTarget"')
        if self.decoding_type == "DraftTarget":
            if not self.speculative_model:
                raise ValueError('decoding_type="DraftTarget" needs speculative_model')
            if changed := [
                name for name in _NGRAM_ONLY if getattr(self, name) != type(self).model_fields[name].default
            ]:
                raise ValueError(f'{changed[0]} needs decoding_type="NGram"')
        return self

    @field_serializer("speculative_model")
    def _absolute(self, name: str | None) -> str | None:
        """Another rank may work in another folder."""
        return os.path.abspath(name) if name and os.path.exists(name) else name


class NGramDecodingConfig(SpeculativeConfig):
    decoding_type: Literal["NGram"] = "NGram"


class DraftTargetDecodingConfig(SpeculativeConfig):
    decoding_type: Literal["DraftTarget"] = "DraftTarget"
