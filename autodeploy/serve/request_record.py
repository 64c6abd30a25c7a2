"""What is known of the HTTP request that is being answered, for its line in the log and for its span."""

import re
import time
import uuid
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autodeploy.serve.generation import Generation

ID_HEADER = "x-request-id"
CLIENT_HEADER = "x-autodeploy-client"  # In it, the gateway tells a model's server who has sent the request.
GATEWAY = "gateway"  # The client of its own questions, which are not reported.
CLIENT_HAS_LEFT = 499  # nginx's status for that.

_VALID_ID = re.compile(r"[!-~]{1,128}")  # Visible ASCII.
_LATENCIES = {"request_queue_time": "queue_seconds", "ttft": "first_token_seconds", "tpot": "seconds_per_token"}


@dataclass
class RequestRecord:
    """One HTTP request. It holds no text of the prompt or of the answer.

    Attributes:
        status: The response's. If a stream has ended in an error, it is that error's.
        generations: Its work in the engine.
        is_relayed: Whether the gateway has passed it to a model, whose server then reports it.
    """

    id: str
    client: str
    method: str
    path: str
    status: int = CLIENT_HAS_LEFT
    generations: list["Generation"] = field(default_factory=list)
    is_relayed: bool = False
    start_time: float = field(default_factory=time.monotonic)

    def fields(self) -> dict[str, Any]:
        """Returns what is reported of the request once it has ended. With several prompts, a latency is the longest."""
        fields: dict[str, Any] = {"id": self.id, "client": self.client, "method": self.method, "path": self.path[:200]}
        fields |= {"status": self.status, "seconds": round(time.monotonic() - self.start_time, 4)}
        results = [result for generation in self.generations for result in generation.results]
        if not results:
            return fields
        usages = [generation.usage() for generation in self.generations]
        fields["model"] = self.generations[0].model_name
        fields["prompt_tokens"] = sum(usage["prompt_tokens"] for usage in usages)
        fields["cached_tokens"] = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
        fields["completion_tokens"] = sum(usage["completion_tokens"] for usage in usages)
        for key, name in _LATENCIES.items():
            latencies = [result.metrics_dict[key] for result in results if key in result.metrics_dict]
            if latencies:
                fields[name] = round(max(latencies), 4)
        return fields


current_request: ContextVar[RequestRecord | None] = ContextVar("current_request", default=None)


def request_id(given: str | None) -> str:
    """Returns the client's id for a request, or a new one if it has sent none that fits in a header and a log line."""
    if given and _VALID_ID.fullmatch(given):
        return given
    return uuid.uuid4().hex
