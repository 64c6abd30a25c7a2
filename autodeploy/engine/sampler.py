"""From a step's logits to tokens and logprobs. Nothing here waits for the device until the results are read."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from autodeploy.backends.program import Program
from autodeploy.engine.completion import Completion
from autodeploy.engine.masks import Masker
from autodeploy.engine.penalties import LogitsEditor, edits_logits
from autodeploy.engine.scheduler import Chunk
from autodeploy.errors import RequestError, as_request_error
from autodeploy.ops.sampling import Settings, token_weights
from autodeploy.outputs import Logprob, TokenLogprobs

_NO_DISTRIBUTION = (
    "The logits give no token to choose: the request bans them all, or they are not finite."
    ' If it bans none, values may have overflowed 16 bits; dtype="float32" avoids that.'
)


class Scores:
    """For rows of logits: the logprob and rank of a given token, and the `top` likeliest tokens."""

    def __init__(self, program: Program, logits: Tensor, tokens: Tensor, top: int) -> None:
        logprobs, ids = logits.log_softmax(-1), tokens.long().clamp(0, logits.shape[1] - 1).unsqueeze(1)
        chosen = logprobs.gather(1, ids)
        self.tensors = list(map(program.download, [ids, chosen, (logprobs > chosen).sum(1) + 1, *logprobs.topk(top)]))

    def read(self) -> list[TokenLogprobs]:
        rows = []
        for (token,), (logprob,), rank, values, ids in zip(*(tensor.tolist() for tensor in self.tensors), strict=True):
            best = {i: Logprob(value, place) for place, (i, value) in enumerate(zip(ids, values, strict=True), 1)}
            rows.append(best if token in best else best | {token: Logprob(logprob, rank)})
        return rows


@dataclass
class Outcome:
    """What a step gave one completion."""

    completion: Completion
    row: int | None = None  # Of its new token in `Sampled.tokens`.
    scores: Scores | None = None
    prompt_scores: Scores | None = None
    logits: Tensor | None = None
    prompt_logits: Tensor | None = None
    error: RequestError | None = None

    def read(self, token: int | None, program: Program) -> TokenLogprobs | None:
        """Gives the completion its logits and the prompt's scores, and returns the token's. Raises if it has failed."""
        completion = self.completion
        if self.error or token == -1:
            raise self.error or program.fault(completion.state_slot) or RequestError(_NO_DISTRIBUTION)
        if self.prompt_scores:
            completion.prompt_logprobs += self.prompt_scores.read()
        if self.prompt_logits is not None:
            completion.context_logits.append(self.prompt_logits.clone())  # Out of pinned memory.
        if self.logits is not None:
            completion.generation_logits.append(self.logits)
        return self.scores.read()[0] if self.scores else None


@dataclass
class Sampled:
    tokens: Tensor  # On the device, for the next step.
    host_tokens: Tensor
    outcomes: list[Outcome]
    wait: Callable[[], None]  # Until it returns, nothing that is on the host here may be read.


class Sampler:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._editors: dict[Completion, LogitsEditor] = {}

    @cached_property
    def _masker(self) -> Masker:
        return Masker(self.program)

    def add(self, completion: Completion) -> None:
        if edits_logits(completion.request):
            self._editors[completion] = LogitsEditor(completion, self.program)

    def remove(self, completion: Completion) -> None:
        self._editors.pop(completion, None)

    def sample(
        self, logits: Tensor, chunks: list[Chunk[Completion]], only: Container[Completion] | None = None
    ) -> Sampled:
        """One token for each completion, from the row before what is left of its draft.

        All earlier tokens of these completions must be known by now. Those that have ended are passed over.
        """
        outcomes, end = [], 0
        rows: list[int] = []
        settings: list[Settings] = []
        unedited: list[tuple[Outcome, Chunk[Completion], Tensor]] = []
        guided: dict[int, Completion] = {}
        for chunk in chunks:
            completion, params, end = chunk.sequence, chunk.sequence.request.params, end + chunk.num_logits
            if not chunk.num_logits or completion.finish_reason or (only is not None and completion not in only):
                continue
            last = end - 1 - len(completion.draft)
            outcomes.append(outcome := Outcome(completion))
            if completion.scores_prompt or completion.wants_logprobs or params.return_generation_logits:
                unedited.append((outcome, chunk, logits[end - chunk.num_logits : last + 1].clone()))
            if chunk.num_sampled:
                outcome.row = len(rows)
                rows.append(last)
                settings.append(settings_for(completion))
                if completion.guide:
                    guided[last] = completion
                if editor := self._editors.get(completion):
                    try:
                        editor(logits[last])
                    except Exception as error:
                        outcome.error = as_request_error(error, "Editing the request's logits")
        if guided and (failures := self._masker(logits, guided)):  # Last, so that no edit can lift a ban.
            for outcome in outcomes:
                outcome.error = outcome.error or failures.get(outcome.completion.request)
        drawn = logits if len(rows) == end else logits[self._upload(rows, torch.long)]
        tokens = self.program.sample(drawn, settings_table(settings))
        for outcome, chunk, raw in unedited:
            self._score_prompt(outcome, chunk, raw, tokens)
            if outcome.row is not None:
                row = slice(outcome.row, outcome.row + 1)
                self._score_token(outcome, raw[-1:], drawn[row], settings[outcome.row], tokens[row])
        return Sampled(tokens, self.program.download(tokens), outcomes, self.program.fence())

    def _upload(self, values: list[int] | list[Settings], dtype: torch.dtype) -> Tensor:
        return self.program.upload(torch.tensor(values, dtype=dtype))

    def _score_prompt(self, outcome: Outcome, chunk: Chunk[Completion], raw: Tensor, tokens: Tensor) -> None:
        """The row of each prompt position scores the token after it. For the last that is the first new token."""
        completion, request = outcome.completion, outcome.completion.request
        if chunk.stop > len(request.prompt):
            return
        if completion.keeps_context_logits:
            outcome.prompt_logits = self.program.download(raw)
        if request.params.prompt_logprobs is not None:
            targets = self._upload(request.prompt[chunk.stop - len(raw) + 1 : chunk.stop + 1], torch.int32)
            if outcome.row is not None:
                targets = torch.cat([targets, tokens[outcome.row : outcome.row + 1]])
            outcome.prompt_scores = Scores(self.program, raw, targets, request.params.prompt_logprobs)

    def _score_token(self, outcome: Outcome, raw: Tensor, edited: Tensor, settings: Settings, token: Tensor) -> None:
        params = outcome.completion.request.params
        if params.return_generation_logits:
            outcome.logits = self.program.download(raw[0])
        if outcome.completion.wants_logprobs:
            logits = raw if params.logprobs_mode == "raw" else edited
            if params.logprobs_mode == "processed" and settings.temperature:
                kept = token_weights(edited, self._upload([settings], torch.float32)) > 0
                kept.scatter_(1, token.long().clamp(min=0).unsqueeze(1), True)  # A kernel may round the cut otherwise.
                logits = torch.where(kept, (edited - edited.max()) / settings.temperature, -torch.inf)
            outcome.scores = Scores(self.program, logits, token, params.logprobs or 0)


_GREEDY = Settings()


def settings_table(settings: list[Settings]) -> Tensor | None:
    return torch.tensor(settings, dtype=torch.float32) if any(row.temperature for row in settings) else None


def settings_for(completion: Completion, ahead: int = 0) -> Settings:
    if (uniform := completion.uniform(ahead)) is None:
        return _GREEDY
    params = completion.request.params
    top_k = min(max(params.top_k or 0, 0), 2**30)
    return Settings(max(params.temperature or 1, 1e-20), top_k, params.top_p or 1, params.min_p or 0, uniform)
