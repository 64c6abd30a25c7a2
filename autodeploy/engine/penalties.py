"""What a request does to its logits before a token is drawn."""

import torch
from torch import Tensor

from autodeploy.backends.program import Program
from autodeploy.engine.completion import Completion
from autodeploy.engine.request import Request
from autodeploy.errors import as_request_error
from autodeploy.sampling_params import SamplingParams, as_list


def edits_logits(request: Request) -> bool:
    params = request.params
    bans = params.min_tokens or params.no_repeat_ngram_size or request.bad_words
    return bool(_has_penalty(params) or bans or params.logits_processor or request.bias is not None)


def _has_penalty(params: SamplingParams) -> bool:
    return bool(params.repetition_penalty not in (None, 1) or params.presence_penalty or params.frequency_penalty)


class LogitsEditor:
    """For one completion. It follows the tokens as they come, so a step costs the same however long the text is."""

    def __init__(self, completion: Completion, program: Program) -> None:
        self.completion, self.request, self.program = completion, completion.request, program
        self.bias = None if self.request.bias is None else program.upload(self.request.bias)
        self.num_seen = 0
        self.counts: dict[int, int] = {}  # A token of the ignored start of the prompt is here with the count 0.
        self.followers: dict[tuple[int, ...], set[int]] = {}  # What came after each run of n - 1 tokens.

    def __call__(self, logits: Tensor) -> None:
        """Edits one row in place: the caller's processors, then the bias, the penalties and the bans."""
        params = self.request.params
        self._catch_up()
        for processor in as_list(params.logits_processor):
            self._run_processor(processor, logits)
        if self.bias is not None:
            logits += self.bias
        if _has_penalty(params):
            self._penalise(logits)
        if banned := self._banned():
            logits.index_fill_(0, self._tensor([token for token in banned if token < len(logits)]), -torch.inf)

    def _tensor(self, values: list[int]) -> Tensor:
        return self.program.upload(torch.tensor(values, dtype=torch.long))

    def _catch_up(self) -> None:
        tokens, params = self.completion.token_ids, self.request.params
        ignored, size = min(params.prompt_ignore_length or 0, len(self.request.prompt)), params.no_repeat_ngram_size
        for position in range(self.num_seen, len(tokens)):
            token = tokens[position]
            self.counts[token] = self.counts.get(token, 0) + (position >= ignored)
            if size and position >= size - 1:
                self.followers.setdefault(tuple(tokens[position - size + 1 : position]), set()).add(token)
        self.num_seen = len(tokens)

    def _run_processor(self, processor: object, logits: Tensor) -> None:
        assert callable(processor)
        view = logits.view(1, 1, -1)
        stream = torch.cuda.current_stream(logits.device).cuda_stream if logits.is_cuda else None
        try:
            result = processor(self.request.id, view, [list(self.completion.token_ids)], stream, None)
            if result is not None and result is not view:
                view.copy_(torch.as_tensor(result))
        except BaseException as error:  # On this thread even a SystemExit or a cancellation is the processor's own.
            raise as_request_error(error, "The request's logits_processor") from error

    def _penalise(self, logits: Tensor) -> None:
        params = self.request.params
        seen = [token for token in self.counts if token < len(logits)]
        ids, counts = self._tensor(seen), self._tensor([self.counts[token] for token in seen])
        values, factor = logits[ids], params.repetition_penalty or 1
        values = torch.where(values > 0, values / factor, values * factor)
        logits[ids] = values - (params.presence_penalty or 0) * (counts > 0) - (params.frequency_penalty or 0) * counts

    def _banned(self) -> set[int]:
        request, tokens = self.request, self.completion.token_ids

        def ending(size: int) -> list[int]:
            return tokens[max(0, len(tokens) - size) :]

        banned = {word[-1] for word in request.bad_words if ending(len(word) - 1) == word[:-1]}
        if size := request.params.no_repeat_ngram_size:
            banned |= self.followers.get(tuple(ending(size - 1)), set())
        if self.completion.num_generated < (request.params.min_tokens or 0):
            banned |= request.end_ids | request.stop_ids
        return banned
