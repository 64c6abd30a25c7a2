"""The options of speculative decoding."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, PositiveInt


class SpeculativeConfig(BaseModel):
    model_config = ConfigDict(extra="forbid")

    decoding_type: Literal["NGram", "DraftTarget"]
    max_draft_len: PositiveInt = 4
    speculative_model: str | None = None
