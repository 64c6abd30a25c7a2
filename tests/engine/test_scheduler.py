"""The scheduler, driven by a made-up model whose "cache" shows any block that is wrongly shared, kept or lost."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from autodeploy.core.layer_groups import LayerGroups
from autodeploy.engine.block_pool import BlockPool
from autodeploy.engine.fair_scheduler import FairScheduler
from autodeploy.engine.priority_scheduler import PriorityScheduler
from autodeploy.engine.scheduler import Budget, Scheduler
from autodeploy.engine.sequence import Sequence
from autodeploy.engine.state_cache import MIN_EXTRA_STATES, StateCache
from autodeploy.engine.windowed_pages import WindowedPages

SPAN = 5


def next_token(salt, token_ids):
    return hash((len(salt), *token_ids)) % 3


def continued(salt, token_ids, length):
    token_ids = list(token_ids)
    while len(token_ids) < length:
        token_ids.append(next_token(salt, token_ids))
    return token_ids


class WithImages(Sequence):
    """Its images are ranges of positions, each with a content. It cannot start before one that is not encoded."""

    def see(self, images, bidirectional):
        self.images, self.unencoded = images, list(images)
        self.extra_hash_keys, self.spans = (
            {span.start: content for span, content in images.items()},
            list(images) * bidirectional,
        )

    def can_start(self, position):
        return all(span.stop <= position for span in self.unencoded)

    def cached_at(self, position, tokens):
        """All that a model's keys and values at this position depend on."""
        horizon = max([position + 1] + [span.stop for span in self.spans if position in span])
        return self.salt, tokens[:horizon], [item for item in self.images.items() if item[0].start <= position]


class World:
    def __init__(self, seed, model="plain"):
        rng = self.rng = random.Random(seed)
        self.size, self.overlap = rng.choice([1, 2, 4]), rng.random() < 0.5
        self.pool = BlockPool(rng.randint(4, 12))
        self.budget = Budget(rng.randint(1, 20), rng.randint(1, 6), rng.randint(1, 8))
        self.window, self.bidirectional = rng.choice([None, rng.randint(1, 6)]), rng.random() < 0.5
        reuse, chunked = rng.random() < 0.8, rng.random() < 0.8
        scheduler_type = {0: Scheduler, 4: PriorityScheduler}.get(seed % 8, FairScheduler)
        states = None
        if "recurrent" in model:
            states = StateCache(self.budget.sequences + MIN_EXTRA_STATES + rng.choice([0, 8]), self.size, reuse)
        self.groups, self.capacity, windowed = None, self.pool.num_blocks * self.size, None
        if "mixed windows" in model:
            self.budget = replace(self.budget, tokens=rng.randint(1, 8))
            step_tokens = self.budget.tokens + (SPAN - 1) * self.bidirectional
            self.groups = LayerGroups(list(range(rng.randint(2, 4))), rng.randint(1, 6), step_tokens)
            self.capacity = self.groups.most_blocks(self.pool.num_blocks, self.size) * self.size
            self.pool, self.window = BlockPool(self.pool.num_blocks * self.groups.count), None
            windowed = WindowedPages(self.pool, self.size, self.groups.count, self.groups.window)
        options = {"states": states, "windowed": windowed}
        self.scheduler = scheduler_type(self.pool, self.size, self.budget, reuse, chunked, self.window, **options)
        self.cache, self.states, self.in_flight, self.open = {}, {}, {}, {}
        self.seen = Counter()

    def arrive(self):
        rng, capacity = self.rng, self.capacity
        prompt = [int(rng.random() < 0.1) for _ in range(rng.randint(1, capacity - 1))]  # Many share a prefix.
        salt, length = rng.choice([b"", b"x"]), rng.randint(len(prompt) + 1, capacity)
        sequence = WithImages(list(prompt), length, rng.choice([0, len(prompt) - 1, len(prompt) - 1]), salt)
        places = [span for span in (range(1, 1 + SPAN), range(9, 9 + SPAN)) if span.stop <= len(prompt)]
        sequence.see({span: rng.choice([b"red", b"blue"]) for span in places if rng.random() < 0.5}, self.bidirectional)
        for span in sequence.images:
            sequence.token_ids[span.start : span.stop] = prompt[span.start : span.stop] = [2] * SPAN
        stop = rng.choice([length, rng.randint(len(prompt) + 1, length)])  # As an end token would, unannounced.
        self.open[sequence] = {
            "answer": continued(salt, prompt, stop),
            "scored": [],
            "from": sequence.logits_from,
            "prompt": len(prompt),
        }
        sequence.priority = length % 3
        self.scheduler.add(sequence)

    def end(self, sequence):
        self.scheduler.remove(sequence)
        del self.open[sequence]

    def step(self):
        chunks = self.scheduler.schedule()
        spare = SPAN - 1 if any(span.stop == chunk.stop for chunk in chunks for span in chunk.sequence.spans) else 0
        assert len({chunk.sequence for chunk in chunks}) == len(chunks)
        total = sum(chunk.stop - chunk.start for chunk in chunks)
        assert total <= self.budget.tokens + spare
        assert sum(chunk.num_logits for chunk in chunks) <= self.budget.logit_rows + spare
        self.seen["overruns"] += total > self.budget.tokens
        slots = [sequence.state_slot for sequence in self.scheduler.running]
        num_slots = self.scheduler.states.pool.num_blocks if self.scheduler.states else self.budget.sequences
        assert len(set(slots) & set(range(num_slots))) == len(slots) <= self.budget.sequences
        assert chunks or self.in_flight or self.scheduler.stalled or not self.open, "stuck"
        tokens = {
            c.sequence: c.sequence.token_ids + self.in_flight.get(c.sequence, []) + c.sequence.draft_token_ids
            for c in chunks
        }
        for chunk in chunks:
            assert chunk.start < chunk.stop < chunk.sequence.max_length
            self.write(chunk, tokens[chunk.sequence])
        if self.scheduler.states:
            self.scan(chunks, tokens)
        sampled = {chunk.sequence: self.attend(chunk, tokens[chunk.sequence]) for chunk in chunks}
        self.collect()
        self.in_flight = {sequence: new for sequence, new in sampled.items() if new}
        if not self.overlap:
            self.collect()
        if self.scheduler.stalled and self.scheduler.stalled[0] in self.open:
            sequence, position = self.scheduler.stalled
            sequence.unencoded.remove(next(span for span in sequence.unencoded if span.stop > position))
            self.seen["overtaken"] += bool(chunks)

    def write(self, chunk, tokens):
        sequence = chunk.sequence
        assert sequence.can_start(chunk.start)
        assert not any(edge in span[1:] for span in sequence.spans for edge in (chunk.start, chunk.stop))
        self.seen["images never encoded"] += bool(sequence.unencoded and chunk.num_sampled)
        if not (self.scheduler.enable_block_reuse or self.scheduler.states):  # It may go on from a state of its own.
            assert not chunk.start or self.states[sequence.state_slot] is sequence
            self.states[sequence.state_slot] = sequence
        for position in range(chunk.start, chunk.stop):
            self.cache[self.slot(sequence, position)] = sequence.cached_at(position, tokens)
            for group, slot in self.windowed_slots(sequence, position):
                self.cache[slot] = group, sequence.cached_at(position, tokens)

    def windowed_slots(self, sequence, position):
        if self.groups:
            index, count = position // self.size, self.groups.count
            assert index in sequence.windowed_blocks
            assert sequence.pages[::count] == sequence.block_table
            yield from ((x, (sequence.pages[index * count + x], position % self.size)) for x in range(1, count))

    def held_by(self, sequence):
        held = set(sequence.block_table[sequence.num_dropped_blocks :])
        for index in sequence.windowed_blocks:
            held |= {page for _, (page, _) in self.windowed_slots(sequence, index * self.size)}
        return held

    def scan(self, chunks, tokens):
        """A recurrent layer, whose state is all that it has taken in. The sequences of a step run in no order."""
        written = {}
        for chunk in chunks:
            sequence = chunk.sequence
            source, middle, tail_length = sequence.state_route
            assert 0 <= tail_length < chunk.stop - chunk.start
            assert bool(tail_length) == (middle != sequence.state_slot)
            if chunk.start:
                assert self.states[source] == (chunk.start, sequence.cached_at(chunk.start - 1, tokens[sequence]))
            for slot, stop in {middle: chunk.stop - tail_length, sequence.state_slot: chunk.stop}.items():
                assert slot not in written
                assert all(other.sequence.state_route.source != slot for other in chunks if other is not chunk)
                written[slot] = stop, sequence.cached_at(stop - 1, tokens[sequence])
            self.seen["tails in prompts"] += bool(tail_length and not sequence.draft_token_ids)
            self.seen["replays"] += bool(sequence.draft_token_ids and chunk.stop - chunk.start > chunk.num_sampled)
        self.states |= written

    def slot(self, sequence, position):
        assert position // self.size >= sequence.num_dropped_blocks
        return sequence.block_table[position // self.size], position % self.size

    def attend(self, chunk, tokens):
        sequence = chunk.sequence
        for position in range(max(0, chunk.start - self.window + 1) if self.window else 0, chunk.stop):
            assert self.cache[self.slot(sequence, position)] == sequence.cached_at(position, tokens)
        for position in range(max(0, chunk.start - self.groups.window + 1), chunk.stop) if self.groups else ():
            for group, slot in self.windowed_slots(sequence, position):
                assert self.cache[slot] == (group, sequence.cached_at(position, tokens))
        self.seen["dropped"] += bool(sequence.num_dropped_blocks or sequence.windowed_blocks.start)
        self.open[sequence]["scored"] += range(chunk.stop - chunk.num_logits, chunk.stop)
        new = []
        for position in range(chunk.stop - chunk.num_sampled, chunk.stop):
            new.append(next_token(sequence.salt, tokens[: position + 1]))
            if tokens[position + 1 : position + 2] != new[-1:]:
                break
        self.seen["accepted"] += max(0, len(new) - 1)
        return new

    def collect(self):
        for sequence, new in self.in_flight.items():
            if state := self.open.get(sequence):
                sequence.commit_tokens(new)
                if len(sequence.token_ids) >= len(state["answer"]):
                    assert sequence.token_ids[: len(state["answer"])] == state["answer"]
                    assert [p for p in state["scored"] if p < state["prompt"]] == list(
                        range(state["from"], state["prompt"])
                    )
                    self.end(sequence)
                elif not self.overlap and self.rng.random() < 0.3:
                    continuation = continued(sequence.salt, sequence.token_ids, len(sequence.token_ids) + 2)
                    sequence.draft_token_ids = [
                        *continuation[len(sequence.token_ids) :][: self.rng.randint(0, 2)],
                        0,
                        1,
                    ]
        self.in_flight = {}


@pytest.mark.parametrize(
    ("model", "num_seeds", "least_seen"),
    [
        ("plain", 400, 200),
        ("recurrent", 150, 15),
        ("mixed windows", 60, 15),
        ("recurrent, mixed windows", 60, 5),
        pytest.param("recurrent", 700, 200, marks=pytest.mark.heavy),
        pytest.param("mixed windows", 400, 200, marks=pytest.mark.heavy),
        pytest.param("recurrent, mixed windows", 700, 50, marks=pytest.mark.heavy),
    ],
)
def test_every_request_ends_with_its_own_answer_and_every_block_comes_back(model, num_seeds, least_seen, monkeypatch):
    monkeypatch.setattr("autodeploy.engine.state_cache._MARGIN_TOKENS", 1)
    monkeypatch.setattr("autodeploy.engine.state_cache._NEAREST_INTERVAL_BLOCKS", 2)
    seen = Counter()
    for seed in range(num_seeds):
        world = World(seed, model)
        for _ in range(60):
            if world.rng.random() < 0.4:
                world.arrive()
            if world.open and world.rng.random() < 0.08:
                world.end(world.rng.choice(list(world.open)))
            world.step()
            held = set().union(*map(world.held_by, world.open))
            assert len(held) + world.pool.num_free == world.pool.num_blocks, seed
        for _ in range(5000):
            if not world.open:
                break
            world.step()
        assert not [*world.open, *world.scheduler.waiting, *world.scheduler.running], seed
        assert sorted(world.pool.allocate([], world.pool.num_blocks)) == list(range(world.pool.num_blocks)), seed
        if states := world.scheduler.states:
            assert not world.scheduler.schedule()
            assert states.pool.num_free == states.pool.num_blocks, seed
        seen.update(world.seen, preempted=world.scheduler.num_preempted, reused=world.scheduler.num_reused_blocks)
    assert len(seen) == (9 if "recurrent" in model else 7)
    assert min(seen.values()) > least_seen, seen  # The runs did reach the hard cases.


def test_urgent_prompts_run_first_and_the_least_urgent_sequence_is_preempted():
    scheduler = PriorityScheduler(BlockPool(7), 4, Budget(4, 3, 4), enable_block_reuse=False)
    late, plain, second, urgent = (Sequence([1] * 8, 12, 7, priority=priority) for priority in (5, 0, 0, -1))

    def step():
        chunks = scheduler.schedule()
        for chunk in chunks:
            if chunk.num_sampled:
                chunk.sequence.commit_tokens([0])
        return [chunk.sequence for chunk in chunks]

    scheduler.add(late)
    assert step() == [late]
    for sequence in (plain, second, urgent):
        scheduler.add(sequence)
    assert [step(), step()] == [[urgent], [urgent]]
    assert step() == [urgent, plain]
    assert step() == [urgent, plain]
    assert step() == [urgent, plain, late]  # The batch is full, so `second` waits.
    assert step() == [plain]  # It has grown into a third block.
    assert list(scheduler.waiting) == [second, late]


def run_alone(scheduler, sequence):
    """Yields each chunk, and ends the sequence at its full length."""
    scheduler.add(sequence)
    while len(sequence.token_ids) < sequence.max_length:
        (chunk,) = scheduler.schedule()
        yield chunk
        if chunk.num_sampled:
            sequence.commit_tokens([0])
    scheduler.remove(sequence)


@pytest.mark.parametrize("reuse", [False, True])
def test_a_sequence_holds_only_the_blocks_in_its_window(reuse):
    scheduler = Scheduler(pool := BlockPool(25), 4, Budget(8, 4, 4), reuse, window=9)
    held = [pool.num_blocks - pool.num_free for _ in run_alone(scheduler, Sequence([1, 2], 100, 1))]
    assert max(held) == 3
    assert pool.num_free == pool.num_blocks


def test_a_state_slot_goes_to_the_next_sequence_only_when_its_owner_has_left():
    scheduler = Scheduler(BlockPool(8), 4, Budget(8, 2, 4))
    first, second, third = sequences = [Sequence([token], 4, 0) for token in range(3)]
    for sequence in sequences:
        scheduler.add(sequence)
    assert [chunk.sequence.state_slot for chunk in scheduler.schedule()] == [0, 1]
    second.commit_tokens([0])
    scheduler.remove(first)
    scheduler.remove(first)  # Its slot must not be freed twice.
    scheduler.add(Sequence([4], 4, 0))
    assert [(chunk.sequence, chunk.sequence.state_slot) for chunk in scheduler.schedule()] == [(second, 1), (third, 0)]


@pytest.mark.parametrize(
    ("spans", "length", "content", "cached"),
    [([], 14, b"red", 12), ([], 14, b"blue", 4), ([range(6, 11)], 14, b"red", 12), ([range(6, 11)], 12, b"red", 4)],
)
def test_a_prefix_is_shared_up_to_another_image_and_never_to_the_middle_of_a_span(spans, length, content, cached):
    scheduler = Scheduler(BlockPool(12), 4, Budget(3, 4, 4))
    list(run_alone(scheduler, Sequence([1] * 14, 15, 13, extra_hash_keys={6: b"red"}, spans=spans)))
    second = Sequence([1] * length, 15, length - 1, extra_hash_keys={6: content}, spans=spans)
    assert next(run_alone(scheduler, second)).start == cached


@pytest.mark.parametrize(("chunked", "expected"), [(True, [6, 2]), (False, [6])])
def test_a_prompt_is_split_only_with_chunked_prefill(chunked, expected):
    scheduler = Scheduler(BlockPool(8), 4, Budget(8, 4, 4), enable_chunked_prefill=chunked)
    for token in (1, 2):
        scheduler.add(Sequence([token] * 6, 10, 5))
    assert [chunk.stop - chunk.start for chunk in scheduler.schedule()] == expected


def test_the_pool_reuses_blank_blocks_first_and_evicts_the_oldest_prefix_from_its_end():
    pool = BlockPool(4)
    block_table = pool.allocate([], 3)
    pool.cache_full_block(0, b"a")
    pool.cache_full_block(1, b"ab")
    pool.release(block_table)
    assert pool.allocate([], 3) == [2, 3, 1]
    assert (pool.get_cached_block(b"a"), pool.get_cached_block(b"ab")) == (0, None)
    assert pool.allocate([0], 1) is None
