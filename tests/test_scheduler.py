"""The scheduler, driven by a made-up model whose "cache" shows any page that is wrongly shared, kept or lost."""

import random

import pytest

from autodeploy.engine.pages import PagePool
from autodeploy.engine.scheduler import Budget, Scheduler, Sequence


def next_token(salt, token_ids):
    return hash((len(salt), *token_ids)) % 3


def continued(salt, token_ids, length):
    token_ids = list(token_ids)
    while len(token_ids) < length:
        token_ids.append(next_token(salt, token_ids))
    return token_ids


class World:
    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.size, self.overlap = rng.choice([1, 2, 4]), rng.random() < 0.5
        self.pool = PagePool(rng.randint(4, 12))
        self.budget = Budget(rng.randint(1, 20), rng.randint(1, 6), rng.randint(1, 8))
        self.scheduler = Scheduler(self.pool, self.size, self.budget, rng.random() < 0.8, rng.random() < 0.8)
        self.cache, self.in_flight, self.open = {}, {}, {}
        self.num_accepted = 0

    def arrive(self):
        rng, capacity = self.rng, self.pool.num_pages * self.size
        prompt = [int(rng.random() < 0.1) for _ in range(rng.randint(1, capacity - 1))]  # Many share a prefix.
        salt, length = rng.choice([b"", b"x"]), rng.randint(len(prompt) + 1, capacity)
        sequence = Sequence(list(prompt), length, rng.choice([0, len(prompt) - 1, len(prompt) - 1]), salt)
        stop = rng.choice([length, rng.randint(len(prompt) + 1, length)])  # As an end token would, unannounced.
        self.open[sequence] = {
            "answer": continued(salt, prompt, stop),
            "scored": [],
            "from": sequence.logits_from,
            "prompt": len(prompt),
        }
        self.scheduler.add(sequence)

    def end(self, sequence):
        self.scheduler.remove(sequence)
        del self.open[sequence]

    def step(self):
        chunks = self.scheduler.schedule()
        assert sum(chunk.stop - chunk.start for chunk in chunks) <= self.budget.tokens
        assert sum(chunk.num_logits for chunk in chunks) <= self.budget.logit_rows
        assert len(self.scheduler.running) <= self.budget.sequences
        assert chunks or self.in_flight or not self.open, "stuck"
        tokens = {
            c.sequence: c.sequence.token_ids + self.in_flight.get(c.sequence, []) + c.sequence.draft for c in chunks
        }
        for chunk in chunks:
            assert chunk.start < chunk.stop < chunk.sequence.max_length
            for position in range(chunk.start, chunk.stop):
                self.cache[self.slot(chunk.sequence, position)] = (
                    chunk.sequence.salt,
                    tokens[chunk.sequence][: position + 1],
                )
        sampled = {chunk.sequence: self.attend(chunk, tokens[chunk.sequence]) for chunk in chunks}
        self.collect()
        self.in_flight = {sequence: new for sequence, new in sampled.items() if new}
        if not self.overlap:
            self.collect()

    def slot(self, sequence, position):
        return sequence.pages[position // self.size], position % self.size

    def attend(self, chunk, tokens):
        sequence = chunk.sequence
        for position in range(chunk.stop):
            assert self.cache[self.slot(sequence, position)] == (sequence.salt, tokens[: position + 1])
        self.open[sequence]["scored"] += range(chunk.stop - chunk.num_logits, chunk.stop)
        new = []
        for position in range(chunk.stop - chunk.num_sampled, chunk.stop):
            new.append(next_token(sequence.salt, tokens[: position + 1]))
            if tokens[position + 1 : position + 2] != new[-1:]:
                break
        self.num_accepted += max(0, len(new) - 1)
        return new

    def collect(self):
        for sequence, new in self.in_flight.items():
            if state := self.open.get(sequence):
                self.scheduler.commit(sequence, new)
                if len(sequence.token_ids) >= len(state["answer"]):
                    assert sequence.token_ids[: len(state["answer"])] == state["answer"]
                    assert [p for p in state["scored"] if p < state["prompt"]] == list(
                        range(state["from"], state["prompt"])
                    )
                    self.end(sequence)
                elif not self.overlap and self.rng.random() < 0.3:
                    guess = continued(sequence.salt, sequence.token_ids, len(sequence.token_ids) + 2)
                    sequence.draft = [*guess[len(sequence.token_ids) :][: self.rng.randint(0, 2)], 0, 1]
        self.in_flight = {}


def test_every_request_ends_with_its_own_answer_and_every_page_comes_back():
    preempted = reused = accepted = 0
    for seed in range(300):
        world = World(seed)
        for _ in range(60):
            if world.rng.random() < 0.4:
                world.arrive()
            if world.open and world.rng.random() < 0.08:
                world.end(world.rng.choice(list(world.open)))
            world.step()
            held = {page for sequence in world.open for page in sequence.pages}
            assert len(held) + world.pool.num_free == world.pool.num_pages, seed
        for _ in range(5000):
            if not world.open:
                break
            world.step()
        assert not [*world.open, *world.scheduler.waiting, *world.scheduler.running], seed
        assert sorted(world.pool.take([], world.pool.num_pages)) == list(range(world.pool.num_pages)), seed
        preempted += world.scheduler.num_preempted
        reused += world.scheduler.num_reused_pages
        accepted += world.num_accepted
    assert min(preempted, reused, accepted) > 200  # The runs did reach the hard cases.


@pytest.mark.parametrize(("chunked", "expected"), [(True, [6, 2]), (False, [6])])
def test_a_prompt_is_split_only_with_chunked_prefill(chunked, expected):
    scheduler = Scheduler(PagePool(8), 4, Budget(8, 4, 4), chunked=chunked)
    for token in (1, 2):
        scheduler.add(Sequence([token] * 6, 10, 5))
    assert [chunk.stop - chunk.start for chunk in scheduler.schedule()] == expected


def test_the_pool_reuses_blank_pages_first_and_evicts_the_oldest_prefix_from_its_end():
    pool = PagePool(4)
    pages = pool.take([], 3)
    pool.publish(0, b"a")
    pool.publish(1, b"ab")
    pool.release(pages)
    assert pool.take([], 3) == [2, 3, 1]
    assert (pool.find(b"a"), pool.find(b"ab")) == (0, None)
    assert pool.take([0], 1) is None
