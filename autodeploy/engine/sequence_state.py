"""One answer that is being generated: when it stops, and what its caller gets of it."""

from autodeploy.core.outputs import CompletionOutput, FinishReason, TokenLogprobs
from autodeploy.engine.logit_rows import LogitRows
from autodeploy.engine.request import Request
from autodeploy.engine.sampling_state import SamplingState
from autodeploy.engine.sequence import Sequence
from autodeploy.engine.structured_output.grammar import GrammarMatcher
from autodeploy.engine.text_buffer import TextBuffer


class SequenceState(Sequence):
    """One of a request's answers.

    The base class holds what the scheduler needs, `sampling` the random numbers, `matcher` the state of the grammar,
    and a `TextBuffer` the text and the stop strings. This class adds the stop conditions and the logprobs.

    Args:
        request: The request.
        index: Which of its answers this is.
        prompt_scores: For any answer but the first, the first one's `prompt_logprobs`. They must be complete before
            this sequence runs.
    """

    def __init__(self, request: Request, index: int, prompt_scores: list[TokenLogprobs] | None = None) -> None:
        params = request.params
        prompt = request.prompt
        super().__init__(list(prompt), request.max_length, logits_from=len(prompt) - 1, salt=request.salt)
        self.priority = params.priority or 0
        self.request = request
        self.index = index
        self.num_prompt_tokens = len(prompt)
        self.scheduled_time: float | None = None  # Of its first step.
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None

        self.sampling = SamplingState(params, index, self.token_ids)
        self.matcher = GrammarMatcher(request.grammar) if request.grammar else None
        self._text = TextBuffer(request, self.token_ids)
        self._num_sent_tokens = 0
        self._owes_prompt = not params.exclude_input_from_output  # Whether the next output starts with the prompt.

        self.wants_logprobs = params.logprobs is not None or params.num_sequences > params.n
        self.wants_context_logits = params.return_context_logits and index == 0
        self.wants_prompt_logits = params.prompt_logprobs is not None or self.wants_context_logits
        self.cumulative_logprob = 0.0
        self.logprobs: list[TokenLogprobs] = []
        self.next_logprobs: list[TokenLogprobs] = []  # Those of a token that is sampled and not yet appended.
        self.prompt_logprobs: list[TokenLogprobs] = []  # With `prompt_scores`, only that of its own first token.
        self._prompt_scores = prompt_scores
        self._owes_prompt_logprobs = params.prompt_logprobs is not None
        self.context_logits = LogitRows()
        self.generation_logits = LogitRows()

        if self.wants_prompt_logits and prompt_scores is None:
            self.logits_from = 0
        if request.mm_inputs:
            self.extra_hash_keys = request.mm_inputs.extra_hash_keys()
            self.spans = request.mm_inputs.spans
        if request.pooling:
            self.logits_from = request.pooling.rows_from
        if request.is_bidirectional:
            self.spans = [range(len(prompt))]

    @property
    def num_generated(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens

    @property
    def generated_token_ids(self) -> list[int]:
        return self.token_ids[self.num_prompt_tokens :]

    def can_start(self, position: int) -> bool:
        mm_inputs = self.request.mm_inputs
        return mm_inputs is None or not mm_inputs.unencoded_tiles(position)

    def process_new_token(self, token: int) -> None:
        """Adds the logprobs and the text of the token that was just appended, and checks the stop conditions."""
        request = self.request
        if self.next_logprobs:
            logprobs = self.next_logprobs.pop()
            self.logprobs.append(logprobs)
            self.cumulative_logprob += logprobs[token].logprob
        if token in request.final_ids:
            self._finish_at_token(token)
            return
        self._text.append(token)
        if request.stop_words and self.num_generated > (request.params.min_tokens or 0):
            stop_string = self._text.cut_at_stop_string(request.stop_words)
            if stop_string is not None:
                self.finish("stop", stop_string)
                return
        if self.matcher:
            self.check_matcher(self.matcher)
        elif len(self.token_ids) == self.max_length:
            self.finish("length")

    def check_matcher(self, matcher: GrammarMatcher) -> None:
        """Checks the last stop conditions of a constrained answer. For a pending matcher, a later call does that."""
        if matcher.is_pending:
            return
        if matcher.is_complete:
            self.finish("stop")
        elif len(self.token_ids) == self.max_length:
            self.finish("length")
        elif matcher.error:
            raise matcher.error

    def _finish_at_token(self, token: int) -> None:
        """Ends at a stop token or an end-of-sequence token. By default the output has only the id of the latter."""
        is_stop_token = token in self.request.stop_ids
        if self.request.params.include_stop_str_in_output:
            self._text.append(token)
        elif not is_stop_token:
            self._text.append_without_text()
        self.finish("stop", token if is_stop_token else None)

    def finish(self, reason: FinishReason, stop_reason: str | int | None = None) -> None:
        self.finish_reason = reason
        self.stop_reason = stop_reason

    def should_stream(self, stream_interval: int) -> bool:
        """Whether a caller who streams gets an output for the latest token."""
        count = self.num_generated
        return self.finish_reason is not None or count == 1 or count % stream_interval == 0

    def take_output(self) -> CompletionOutput:
        """Returns what the caller has not seen yet."""
        params = self.request.params
        is_finished = self.finish_reason is not None
        if is_finished and not isinstance(self.stop_reason, str):  # No text may follow a stop string.
            self._text.flush_detokenizer()
        text, num_tokens = self._text.take(is_finished)
        first = self.num_prompt_tokens + self._num_sent_tokens
        self._num_sent_tokens += num_tokens
        output = CompletionOutput(self.index, text, self.token_ids[first : first + num_tokens])
        output.finish_reason = self.finish_reason
        output.stop_reason = self.stop_reason
        if self._owes_prompt_logprobs:
            output.prompt_logprobs = self._take_prompt_logprobs()
        if self.wants_logprobs:
            output.cumulative_logprob = self.cumulative_logprob
            if params.logprobs is not None:
                output.logprobs = self.logprobs[:num_tokens]
            del self.logprobs[:num_tokens]
        if is_finished and self.generation_logits:
            output.generation_logits = self.generation_logits.take()[: self._num_sent_tokens]
        if self._owes_prompt:
            self._prepend_prompt(output)
        if not params.detokenize:  # The text was only made to find stop strings in.
            output.text = ""
        return output

    def _take_prompt_logprobs(self) -> list[TokenLogprobs]:
        """Returns them in a new list, since a step in flight may still add to this sequence's."""
        self._owes_prompt_logprobs = False
        shared = self._prompt_scores or []
        return shared[: self.num_prompt_tokens - 1] + self.prompt_logprobs

    def _prepend_prompt(self, output: CompletionOutput) -> None:
        output.token_ids = self.request.prompt + output.token_ids
        output.text = self.request.prompt_text + output.text
        self._owes_prompt = False
