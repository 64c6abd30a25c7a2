"""The server's own options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """The options of the server, as opposed to those of its LLM. Each has a flag, which cli/serve_flags.py explains."""

    host: str = "localhost"
    port: int = 8000  # 0 takes a free one.
    served_model_name: str | None = None
    check_model_name: bool = False
    api_key: str | None = field(default=None, repr=False)
    chat_template: str | None = None  # Its text.
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    allow_request_chat_template: bool = False
    tool_parser: str | None = None  # None finds one from the tokenizer.
    reasoning_parser: str | None = None
    stop_in_reasoning: bool = False
    penalize_prompt: bool = False
    ignore_unsupported_fields: bool = False
    lora: Sequence[tuple[str, str]] = ()  # Names and paths.
    allow_adapter_updates: bool = False
    allow_weight_updates: bool = False
    enable_sleep_mode: bool = False

    max_queued_requests: int = 1024  # Beyond those that run.
    max_body_bytes: int = 32 * 2**20
    max_update_bytes: int = 4 * 2**30  # The embeddings of a 70B model fit, in 16 bits.
    max_body_values: int = 2**20
    max_n: int = 128
    max_reply_logprobs: int = 2**22
    drain_seconds: float = 30
    read_seconds: float | None = None

    allowed_origins: Sequence[str] = ()
    public_metrics: bool = False
    probe_port: int | None = None
    otlp_traces_endpoint: str | None = None

    max_images: int = 16
    max_image_bytes: int = 20 * 2**20
    image_fetch_seconds: float = 10
    allow_private_image_urls: bool = False
    allowed_image_folder: Path | None = None
