"""The limits on what a request may hold. docs/serving/server.md has them all in one table."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

MAX_DEPTH = 200  # Of a body's JSON.
MAX_FIELDS = 256  # Of one object in a body.
MAX_NAME_LENGTH = 1024

MAX_MESSAGES = 16_384
MAX_PARTS = 2048  # Of one message.
MAX_TOTAL_PARTS = 65_536  # Of all messages together. Tool calls count too.
MAX_TOOLS = 2048
MAX_DOCUMENTS = 4096
MAX_TEMPLATE_LENGTH = 1_000_000
MAX_METADATA = 16  # Keys, as OpenAI allows.
MAX_NOTE_LENGTH = 16_384  # Of a text that a response only repeats.

MAX_PROMPTS = 2048  # Or texts to embed. It is OpenAI's limit for those.
MAX_STOPS = 64  # The engine looks for each after every token, while all other requests wait.
MAX_STOP_LENGTH = 256
MAX_STOP_TOKEN_IDS = 1024
MAX_BAD_WORDS = 1024
MAX_STOP_SIZE = 2**17  # Stop ids and characters of stops and bad words, times prompts. Each prepares them anew.
MAX_LOGIT_BIASES = 2**18  # And `allowed_token_ids`.
MAX_CHOICES = 16_384  # Of `structured_outputs`.
MAX_CONTEXT_LOGITS = 2**22  # Numbers in one reply. They make about 80 MB of JSON.
MAX_ADAPTERS = 4096

Name = Annotated[str, Field(max_length=MAX_NAME_LENGTH)]


def at_most(limit: int) -> BeforeValidator:
    """Returns an annotation that limits the length of a list or a dict.

    Unlike pydantic's `max_length`, it is checked before any item is validated.
    """
    return BeforeValidator(lambda value: check_length(value, limit))


def check_length(value: Any, limit: int) -> Any:
    """Returns the value. Raises `ValueError` if it is a list or a dict with more items than the limit."""
    if isinstance(value, list | dict) and len(value) > limit:
        raise ValueError(f"It has {len(value):,} items, and may have at most {limit:,}. Send fewer.")
    return value
