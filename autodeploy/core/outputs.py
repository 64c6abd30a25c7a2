"""What generation produces, as plain data."""

from collections import deque
from dataclasses import dataclass, field
from itertools import repeat
from typing import TYPE_CHECKING, Literal

from autodeploy.errors import RequestError

if TYPE_CHECKING:
    from torch import Tensor

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log probability at one position, and its rank among all tokens there."""

    logprob: float
    rank: int  # 1 is the likeliest token.


TokenLogprobs = dict[int, Logprob]


def logprobs_from(values: list[float], ranks: list[int]) -> list[Logprob]:
    """Returns a `Logprob` for each value and rank.

    It fills the slots directly, since a step may make thousands and a frozen class's `__init__` is slow.
    """
    logprobs = list(map(object.__new__, repeat(Logprob, len(values))))
    for name, column in (("logprob", values), ("rank", ranks)):
        set_slot = vars(Logprob)[name].__set__
        deque(map(set_slot, logprobs, column), maxlen=0)  # Runs the loop in C, and keeps nothing.
    return logprobs


@dataclass
class CompletionOutput:
    """One answer to a prompt, as far as it has been generated.

    The `_diff` properties give what the latest step of iteration has added.

    Attributes:
        index: Which of the request's `n` answers this is.
        text: The generated text.
        token_ids: The generated tokens.
        cumulative_logprob: The sum of the tokens' logprobs, with `logprobs` or with `best_of` above `n`.
        logprobs: For each token, the logprobs of that token and of the likeliest ones, by token id.
        prompt_logprobs: The same for the token after each position of the prompt.
        generation_logits: [token, vocabulary], with `return_generation_logits`, once the answer has ended.
        finish_reason: Why the answer has ended. None while it goes on.
        stop_reason: The stop string or the stop token id that ended it, if one did.
    """

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    generation_logits: "Tensor | None" = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    _last_text_len: int = field(default=0, repr=False, compare=False)
    _last_token_ids_len: int = field(default=0, repr=False, compare=False)
    _last_logprobs_len: int = field(default=0, repr=False, compare=False)

    @property
    def length(self) -> int:
        return len(self.token_ids)

    @property
    def text_diff(self) -> str:
        return self.text[self._last_text_len :]

    @property
    def token_ids_diff(self) -> list[int]:
        return self.token_ids[self._last_token_ids_len :]

    @property
    def logprobs_diff(self) -> list[TokenLogprobs]:
        return self.logprobs[self._last_logprobs_len :]


@dataclass
class EngineOutput:
    """One message from the engine about a request. Its `outputs` hold only what is new."""

    outputs: list[CompletionOutput] = field(default_factory=list)
    finished: bool = False
    error: RequestError | None = None
    cached_tokens: int = 0
    context_logits: "Tensor | None" = None
    embedding: "Tensor | None" = None
    metrics: dict[str, float] = field(default_factory=dict)
