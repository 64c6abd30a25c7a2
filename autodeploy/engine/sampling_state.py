"""A sequence's sampling settings and random numbers, and the table of them that a step's sampling kernel reads."""

import random
from array import array
from collections.abc import Sequence
from operator import attrgetter

import numpy
from numpy.typing import NDArray

from autodeploy.config.sampling_params import SamplingParams
from autodeploy.core.sampling_settings import Settings
from autodeploy.utils.lazy_torch import torch

_NUM_SETTINGS = len(Settings._fields)
_is_greedy = attrgetter("is_greedy")


class SamplingState:
    """How one sequence samples: its temperature and filters, and a random number for each position.

    Because each position has its own number, a seed gives the same text in any batch, and with any draft tokens.

    Args:
        params: The request's options.
        index: Which of the request's sequences this is.
        token_ids: The sequence's own list of tokens. It holds the prompt now, and goes on growing.
    """

    __slots__ = ("_num_prompt_tokens", "_random", "_token_ids", "_uniforms", "is_greedy", "settings")

    def __init__(self, params: SamplingParams, index: int, token_ids: list[int]) -> None:
        self.is_greedy = params.is_greedy
        self.settings = array("f", _settings_of(params)).tobytes()
        self._token_ids = token_ids
        self._num_prompt_tokens = len(token_ids)
        self._uniforms: list[float] = []
        self._random: random.Random | None = None
        if not self.is_greedy:
            seed = None if params.seed is None else f"{params.seed} {index}"
            self._random = random.Random(seed)

    def uniform(self, ahead: int = 0) -> float:
        """Returns the random number that picks the next token, or the one `ahead` tokens later. Greedy gives 0."""
        if self._random is None:
            return 0.0
        uniforms = self._uniforms
        position = len(self._token_ids) - self._num_prompt_tokens + ahead
        while len(uniforms) <= position:
            uniforms.append(self._random.getrandbits(24) / 2**24)
        return uniforms[position]


def _settings_of(params: SamplingParams) -> Settings:
    if params.is_greedy:
        return Settings()
    temperature = max(params.temperature or 1, 1e-20)
    top_k = min(max(params.top_k or 0, 0), 2**30)
    return Settings(temperature, top_k, params.top_p or 1, params.min_p or 0)


def settings_array(states: list[SamplingState], aheads: Sequence[int] = ()) -> NDArray[numpy.float32] | None:
    """Returns a row of `Settings` for each sequence, on the host. None if all are greedy.

    Args:
        states: One for each row of logits.
        aheads: How far each row's token lies after its sequence's next token. Empty means 0 for all.
    """
    if all(map(_is_greedy, states)):
        return None
    if aheads:
        uniforms = [state.uniform(ahead) for state, ahead in zip(states, aheads, strict=True)]
    else:
        uniforms = [state.uniform() for state in states]
    table = array("f", b"".join([state.settings for state in states]))
    table[_NUM_SETTINGS - 1 :: _NUM_SETTINGS] = array("f", uniforms)  # The last column.
    return numpy.asarray(table).reshape(-1, _NUM_SETTINGS)


def settings_table(states: list[SamplingState], aheads: Sequence[int] = ()) -> "torch.Tensor | None":
    """Returns `settings_array` as a tensor."""
    settings = settings_array(states, aheads)
    return None if settings is None else torch.from_numpy(settings)
