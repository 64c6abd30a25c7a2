"""The way of a stream's outputs from a replica to the front, with delays of chance in the place of Ray."""

import asyncio
import random
import subprocess
import sys
from contextlib import aclosing

import pytest

from autodeploy.core.outputs import CompletionOutput, EngineOutput
from autodeploy.replicas.errors import ReplicaLostError
from autodeploy.replicas.mailbox import Inbox, Mailbox, Outbox


class Network:
    """A mailbox, and both of its ends. Each call takes some turns of the event loop."""

    def __init__(self, seed=0):
        self.rng = random.Random(seed)
        self.mailbox = Mailbox()
        self.num_messages = 0
        self.broken = None
        self.outbox = Outbox(self.put)
        self.inbox = Inbox(self.take)
        self.num_running = 0

    async def delay(self):
        for _ in range(self.rng.randrange(20)):
            await asyncio.sleep(0)

    async def put(self, message):
        await self.delay()
        if self.broken == "put":
            raise OSError("gone")
        self.num_messages += 1
        await self.mailbox.put(message)

    async def take(self):
        messages = await self.mailbox.take()
        await self.delay()
        if self.broken == "take":
            raise OSError("gone")
        if self.broken == "silence":
            await asyncio.Event().wait()
        return messages

    async def generate(self, tokens):
        self.num_running += 1
        try:
            for token in tokens:
                yield [EngineOutput([CompletionOutput(0, token_ids=[token])], finished=token == tokens[-1])]
        finally:
            self.num_running -= 1

    async def stream(self, tokens, leave_after=None):
        async def call(key):
            async with aclosing(self.generate(tokens)) as batches:
                ending = await self.outbox.send(key, batches)
            await self.delay()
            return ending

        received = []
        async with aclosing(self.inbox.receive(call)) as batches:
            async for (output,) in batches:
                received += output.outputs[0].token_ids
                if len(received) == leave_after:
                    break
        return received


def run(scenario):
    asyncio.run(asyncio.wait_for(scenario(), 60))


@pytest.mark.parametrize("seed", range(10))
def test_each_stream_gets_its_outputs_once_and_in_order_while_others_leave(seed):
    async def scenario():
        network = Network(seed)
        answers = [range(100 * number, 100 * number + network.rng.randint(1, 12)) for number in range(40)]
        leaving = [network.rng.choice([None, 1, 5]) for _ in answers]
        received = await asyncio.gather(*map(network.stream, answers, leaving))
        assert received == [list(answer[:count]) for answer, count in zip(answers, leaving, strict=True)]
        assert network.num_messages <= 12
        for _ in range(5):
            await asyncio.sleep(0)
        assert network.num_running == 0

    run(scenario)


def test_an_answer_in_one_piece_needs_no_message():
    async def scenario():
        network = Network()
        assert (await network.stream([7]), network.num_messages) == ([7], 0)

    run(scenario)


@pytest.mark.parametrize("end", ["put", "take", "silence"])
def test_all_streams_are_lost_with_the_mailbox(end, monkeypatch):
    if end == "silence":
        monkeypatch.setattr("autodeploy.replicas.mailbox._SILENCE_SECONDS", 0.01)

    async def scenario():
        network = Network()
        network.broken = end
        errors = await asyncio.gather(*(network.stream(range(5)) for _ in range(3)), return_exceptions=True)
        assert list(map(type, errors)) == [ReplicaLostError] * 3
        assert network.inbox.is_lost == (end != "put")

    run(scenario)


def test_a_call_that_runs_twice_is_lost_and_never_joined():
    async def scenario():
        network = Network()

        async def twice(key):
            parts = await asyncio.gather(*(network.outbox.send(key, network.generate(range(6))) for _ in range(2)))
            return parts[0]

        batches = network.inbox.receive(twice)
        (first,) = await anext(batches)
        assert first.outputs[0].token_ids == [0]
        with pytest.raises(ReplicaLostError, match="two replicas"):
            await anext(batches)

    run(scenario)


def test_an_empty_mailbox_answers_a_poll(monkeypatch):
    monkeypatch.setattr("autodeploy.replicas.mailbox._POLL_SECONDS", 0)
    assert asyncio.run(Mailbox().take()) == []


def test_the_mailbox_s_process_needs_no_pytorch():
    program = "import sys, autodeploy.replicas.mailbox; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
