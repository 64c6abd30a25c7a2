"""Guesses with a smaller model, which has a scheduler and pages of its own."""

from itertools import takewhile

from torch import Tensor

from autodeploy.core.step_input import StepInput
from autodeploy.engine.block_pool import PagePool
from autodeploy.engine.loaded_model import Deployment
from autodeploy.engine.sampling.sampler import settings_table
from autodeploy.engine.scheduler import Chunk, Scheduler, Sequence
from autodeploy.engine.sequence import Completion
from autodeploy.engine.spec_decode.runner import Runner

_FIRST_CHANCE = 0.75
_LEARNING_RATE = 0.08
_RECOVERY_RATE = 0.01  # Without drafts there is nothing to learn from, so hope returns until one is tried again.


class Shadow(Sequence):
    """A completion as the draft model has it. Guesses are its pending tokens, so they never enter the prefix cache."""

    def __init__(self, completion: Completion, bias: Tensor | None) -> None:
        super().__init__([], 0, 0, completion.request.salt)
        self.completion, self.bias, self.chance = completion, bias, _FIRST_CHANCE
        self.guesses: list[int] = []

    def follow(self, vocab_size: int) -> None:
        """Takes the completion's new tokens, and keeps what was computed for those that it had guessed."""
        new, valid = self.completion.token_ids[len(self.token_ids) :], len(self.token_ids)
        for guess, token in zip(self.guesses, new, strict=False):
            self.chance += _LEARNING_RATE * ((guess == token) - self.chance)
            if guess != token:
                break
            valid += 1
        if not self.guesses:
            self.chance += _RECOVERY_RATE * (_FIRST_CHANCE - self.chance)
        self.token_ids += [token if token < vocab_size else 0 for token in new]
        self.guesses, self.num_pending, self.logits_from = [], 0, len(self.token_ids) - 1
        self.num_computed = min(self.num_computed, valid, self.logits_from)


class ModelDrafter:
    """It knows of no picture, adapter, penalty or grammar. That costs acceptance, and never changes an answer."""

    def __init__(self, deployment: Deployment, target_logits: int, max_draft_len: int) -> None:
        cache, window = deployment.args.kv_cache_config, deployment.window
        self._runner, self._position_axes = Runner(deployment), deployment.position_axes
        self._max_seq_len, self._vocab_size = deployment.report.max_seq_len, deployment.vocab_size
        self._num_logits = min(deployment.num_logits, target_logits)
        self._scheduler = Scheduler[Shadow](
            PagePool(deployment.num_pages),
            cache.tokens_per_block,
            deployment.budget,
            reuse=cache.enable_block_reuse,
            window=window and window + max_draft_len,  # Taking guesses back moves the window back too.
        )
        self._shadows: dict[Completion, Shadow] = {}

    def chances(self, completion: Completion, most: int) -> list[float]:
        if not (shadow := self._shadows.get(completion)):
            if (bias := completion.request.bias) is not None:
                bias = self._runner.program.upload(bias[: self._num_logits])
            shadow = self._shadows[completion] = Shadow(completion, bias)
        shadow.follow(self._vocab_size)
        return [shadow.chance] * min(most, self._max_seq_len - len(shadow.token_ids))

    def propose(self, lengths: dict[Completion, int]) -> dict[Completion, list[int]]:
        """A step for each depth. A shadow that spends some of them on its prompt gets a shorter draft, or none."""
        scheduler, program = self._scheduler, self._runner.program
        for shadow in scheduler.running:
            shadow.max_length = shadow.num_tokens  # The scheduler passes over a sequence of full length.
        for completion, length in lengths.items():
            shadow = self._shadows[completion]
            shadow.max_length = shadow.num_tokens + length
            if shadow not in scheduler.running:
                scheduler.add(shadow)
        steps: list[tuple[list[Shadow], Tensor]] = []
        drawn, tokens = list[Shadow](), None
        for _ in range(max(lengths.values())):  # The tokens of each step stay on the device for the next.
            if not (chunks := self._schedule()):
                break
            drawn, tokens = self._step(chunks, drawn, tokens)
            if tokens is not None:
                steps.append((drawn, program.download(tokens)))
        for shadow in list(scheduler.waiting):
            scheduler.remove(shadow)
        program.fence()()
        for drawn, tokens in steps:
            for shadow, token in zip(drawn, tokens.tolist(), strict=True):
                shadow.guesses.append(token)
        # A row that is not finite gives -1.
        return {key: list(takewhile(lambda token: token >= 0, self._shadows[key].guesses)) for key in lengths}

    def _schedule(self) -> list[Chunk[Shadow]]:
        """A shadow that has lost its pages guesses no further, unless it has yet to begin."""
        chunks = self._scheduler.schedule()
        for shadow in list(self._scheduler.waiting):
            if shadow.num_pending or shadow.num_tokens == shadow.max_length:
                self._scheduler.remove(shadow)
        return chunks

    def _step(
        self, chunks: list[Chunk[Shadow]], drawn: list[Shadow], tokens: Tensor | None
    ) -> tuple[list[Shadow], Tensor | None]:
        """From the shadows that drew a token in the step before, and those tokens, to the same of this step."""
        step, pending = StepInput(self._scheduler.page_size), {shadow: -1 - row for row, shadow in enumerate(drawn)}
        for chunk in chunks:
            shadow = chunk.sequence
            token_ids = shadow.token_ids[chunk.start : chunk.stop] or [pending[shadow]]
            step.add(token_ids, chunk.start, shadow.pages, chunk.num_logits, self._position_axes, shadow.state_slot)
        logits = self._runner.forward(step, tokens)[:, : self._num_logits]
        if not (drawn := [chunk.sequence for chunk in chunks if chunk.num_sampled]):
            return [], None
        for row, shadow in enumerate(drawn):
            if shadow.bias is not None:
                logits[row] += shadow.bias
        # With the random number that the target will use, like distributions give the same token.
        aheads = [shadow.num_pending - 1 for shadow in drawn]
        settings = settings_table([shadow.completion for shadow in drawn], aheads)
        return drawn, self._runner.program.sample(logits, settings)

    def remove(self, completion: Completion) -> None:
        if shadow := self._shadows.pop(completion, None):
            self._scheduler.remove(shadow)

    def close(self) -> None:
        self._runner.program.close()
