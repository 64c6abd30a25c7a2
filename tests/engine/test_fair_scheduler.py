"""How long prompts wait for one another, in steps of the integer scheduler."""

import random
from itertools import count

import pytest

from autodeploy.engine.block_pool import BlockPool
from autodeploy.engine.fair_scheduler import FairScheduler
from autodeploy.engine.scheduler import Budget, Scheduler
from autodeploy.engine.sequence import Sequence

BLOCK = 32


class Run:
    """Steps a scheduler, and notes how many steps each sequence has waited for its first token."""

    def __init__(self, scheduler_type=FairScheduler, num_blocks=10_000, budget=(512, 64, 192), **options):
        self.scheduler = scheduler_type(BlockPool(num_blocks), BLOCK, Budget(*budget), **options)
        self.steps, self.arrived, self.waited, self.tokens = [], {}, {}, count(1)

    def add(self, length, answer=1, prefix=0, scored=False, sequence_type=Sequence, **fields):
        token_ids = [0] * prefix + [next(self.tokens)] * (length - prefix)
        sequence = sequence_type(token_ids, length + answer, 0 if scored else length - 1, **fields)
        self.arrived[sequence] = len(self.steps)
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        chunks = self.scheduler.schedule()
        self.steps.append([(chunk.start, chunk.stop) for chunk in chunks])
        for chunk in chunks:
            sequence = chunk.sequence
            if chunk.num_sampled:
                self.waited.setdefault(sequence, len(self.steps) - self.arrived[sequence])
                sequence.commit_tokens([0])
                if len(sequence.token_ids) == sequence.max_length:
                    self.scheduler.remove(sequence)
        return {chunk.sequence: chunk.stop - chunk.start for chunk in chunks}

    def finish(self):
        while self.scheduler.running or self.scheduler.waiting:
            self.step()
        return self


@pytest.mark.parametrize("steps_before", [0, 1, 2])
@pytest.mark.parametrize(("number", "scored"), [(1, False), (1, True), (100, False)])
def test_a_short_prompt_behind_long_ones_takes_one_step(number, scored, steps_before):
    waits = []
    for scheduler_type in (FairScheduler, Scheduler):
        run = Run(scheduler_type)
        for _ in range(number):
            run.add(2000, scored=scored)
        for _ in range(steps_before):
            run.step()
        short = run.add(1)
        waits.append(run.finish().waited[short])
    assert waits[0] == 1
    assert waits[1] > 2000 * number // 512 - steps_before


def test_a_long_chat_whose_history_is_cached_counts_as_short():
    run = Run()
    run.add(5000, prefix=5000)
    run.finish().add(4000)
    run.step()
    turn = run.add(5020, prefix=5000)
    assert run.finish().waited[turn] == 1


@pytest.mark.parametrize(
    ("lengths", "prefix"), [([128] * 32, 0), ([512], 0), ([2000] * 8, 0), ([2000] * 8, 1900), ([2000, 1900, 1800], 0)]
)
def test_prompts_of_a_similar_length_run_as_they_would_in_order(lengths, prefix):
    runs = [Run(FairScheduler), Run(Scheduler)]
    for run in runs:
        for length in lengths:
            run.add(length, answer=16, prefix=prefix)
    assert runs[0].finish().steps == runs[1].finish().steps


def test_a_short_prompt_does_not_compute_the_prefix_that_a_long_one_is_computing():
    run = Run()
    run.add(8000, prefix=2048)
    run.step()
    short = run.add(2050, prefix=2048)
    assert run.finish().waited[short] == 4
    assert short.num_cached_tokens == 2048


def test_a_prompt_that_waits_for_blocks_is_overtaken_by_one_batch_and_no_more():
    run = Run(num_blocks=100, budget=(512, 8, 136))
    run.add(50 * BLOCK, answer=40)
    blocked = run.add(99 * BLOCK)
    for _ in range(5):
        run.step()
    shorts = []
    while blocked not in run.waited:
        assert len(run.steps) < 60
        shorts.append(run.add(40, answer=10))
        run.step()
    run.finish()
    assert [run.waited[short] for short in shorts[:6]] == [1] * 6
    assert blocked.num_overtakers == 8


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize("answer", [200, 700])
def test_overtakers_that_are_preempted_do_not_let_further_ones_in(answer, reuse):
    run = Run(num_blocks=40, budget=(512, 8, 136), enable_block_reuse=reuse)
    run.add(40, answer=answer)
    run.step()
    blocked = run.add(39 * BLOCK)
    while blocked in run.scheduler.waiting:
        assert len(run.waited) <= 1 + 8
        if len(run.scheduler.waiting) < 20:
            run.add(2, answer=answer)
        run.step()
    assert run.scheduler.num_preempted


def test_in_a_full_batch_a_slot_goes_to_the_oldest_prompt():
    run = Run(budget=(512, 2, 130))
    run.add(1, answer=100)
    long = run.add(400)
    for _ in range(10):
        run.add(1)
    assert run.finish().waited[long] == 1


class Pictured(Sequence):
    tiles = 0

    def can_start(self, position):
        return not self.tiles


def test_the_vision_encoder_takes_turns_between_many_images_and_one():
    run = Run()
    album, photo = run.add(6400, sequence_type=Pictured), run.add(200, sequence_type=Pictured)
    album.tiles, photo.tiles = 100, 3
    while album not in run.waited:
        run.step()
        if run.scheduler.stalled:
            run.scheduler.stalled[0].tiles -= 1
    assert run.waited[photo] <= 2 * 3 + 1
    assert run.waited[album] <= 100 + 3 + 13


@pytest.mark.parametrize("seed", range(30))
def test_under_any_load_decodes_never_pause_and_the_oldest_prompt_gets_half_of_the_rest(seed):
    rng = random.Random(seed)
    tokens = rng.choice([128, 512])
    run = Run(budget=(tokens, 32, min(tokens, 160)), enable_block_reuse=rng.random() < 0.5)
    lengths = [rng.randint(2 * tokens, 10 * tokens) for _ in range(3)]
    longs = [run.add(length) for length in lengths]
    longest_short = rng.choice([8, tokens // 2, tokens])
    while not all(sequence in run.waited for sequence in longs):
        assert len(run.steps) < 4 * sum(lengths) / (tokens - 32) + 10
        for _ in range(rng.randint(0, 4)):  # Far more than the steps can take.
            length = rng.randint(1, longest_short)
            spans = [range(length)] * (rng.random() < 0.2)  # As an image, or a text for a bidirectional encoder.
            run.add(length, answer=rng.randint(1, 3), scored=rng.random() < 0.1, spans=spans)
        decodes = [sequence for sequence in run.scheduler.running if sequence in run.waited]
        scheduled = run.step()
        assert all(scheduled[sequence] == 1 for sequence in decodes)
    assert run.waited[longs[0]] <= 2 * lengths[0] / (tokens - 32) + 3
    assert len(run.waited) > len(longs)


def test_a_prompt_that_cannot_be_split_gets_a_whole_step_in_the_end():
    run = Run(budget=(512, 8, 136), enable_chunked_prefill=False)
    whole = run.add(512)
    for _ in range(9):
        run.add(4)
        run.step()
    assert run.waited[whole] == 9


def test_a_sequence_that_is_suspended_while_it_waits_for_its_bitmask_samples_that_token_again():
    run = Run()
    sequence = run.add(3, answer=2)
    run.scheduler.schedule()
    sequence.hold()
    run.scheduler.suspend(sequence)
    run.scheduler.add(sequence)
    assert run.finish().steps == [[(0, 3)], [(3, 4)]]
