"""The step-wise engines, against `LLM.generate`."""

import asyncio
import inspect
import runpy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from autodeploy import AsyncLLMEngine, LLMEngine, RequestError, RequestOutput, SamplingParams, TextPrompt, TokensPrompt
from tests.support import tiny
from tests.support.paths import EXAMPLES

PROMPTS = {"text": "héllo", "dict": TextPrompt(prompt="x" * 70), "tokens": TokensPrompt(prompt_token_ids=[5, 6, 7])}


def params(**fields):
    return SamplingParams(**{"max_tokens": 6, "ignore_eos": True} | fields)


def drained(engine):
    """All outputs, by id."""
    outputs = {}
    while engine.has_unfinished_requests():
        step = engine.step()
        assert len({output.request_id for output in step}) == len(step) > 0
        for output in step:
            outputs.setdefault(output.request_id, []).append(output)
    return outputs


def assert_builds_up_to(outputs, expected):
    """Checked after the end, so an output that later tokens had changed would show."""
    whole = expected.outputs[0]
    assert [x.outputs[0].token_ids for x in outputs] == [whole.token_ids[: n + 1] for n in range(whole.length)]
    assert [x.outputs[0].token_ids_diff for x in outputs] == [[token] for token in whole.token_ids]
    assert [x.finished for x in outputs] == [False] * (whole.length - 1) + [True]
    assert all(isinstance(x, RequestOutput) and whole.text.startswith(x.outputs[0].text) for x in outputs)
    last = outputs[-1]
    assert (last.prompt, last.prompt_token_ids, last.outputs) == (expected.prompt, expected.prompt_token_ids, [whole])


class Held:
    """A long request, in whose third token the engine waits until the block ends."""

    def __init__(self, llm):
        self.llm, self.calls, self.gate = llm, 0, threading.Event()
        self.params = params(max_tokens=300, logits_processor=self.hold)

    def hold(self, *arguments):
        self.calls += 1
        if self.calls > 2:
            self.gate.wait(60)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.gate.set()

    def assert_freed(self):
        tiny.generate(self.llm, [1], max_tokens=3)
        last = self.llm.get_stats()[-1]
        assert (last["numActiveRequests"], last["kvCacheStats"]["usedNumBlocks"]) == (0, 0)
        assert self.calls <= 3


def test_outputs_are_cumulative_and_carry_the_callers_id(llm):
    engine = LLMEngine.from_llm(llm)
    assert (engine.step(), engine.has_unfinished_requests()) == ([], False)
    for name, prompt in PROMPTS.items():
        engine.add_request(name, prompt, params(logprobs=1))
    assert engine.get_num_unfinished_requests() == 3
    outputs = drained(engine)
    for name, prompt in PROMPTS.items():
        assert_builds_up_to(outputs[name], llm.generate(prompt, params(logprobs=1), use_tqdm=False))
    assert engine.step() == []


def test_several_answers_to_one_request(llm):
    engine, several = LLMEngine.from_llm(llm), params(n=2, temperature=1.0, seed=3)
    engine.add_request("a", "hi", several)
    assert drained(engine)["a"][-1].outputs == llm.generate("hi", several, use_tqdm=False).outputs


def test_an_id_is_taken_until_its_request_ends_and_a_bad_request_takes_none(llm):
    engine = LLMEngine.from_llm(llm)
    engine.add_request("a", "one", params())
    with pytest.raises(ValueError, match="'a' has not finished"):
        engine.add_request("a", "two", params())
    with pytest.raises(ValueError, match="request_id must be a string"):
        engine.add_request(1, "two", params())
    with pytest.raises(ValueError, match="Unknown key 'promt'"):
        engine.add_request("b", {"promt": "two"}, params())
    assert {name: outputs[-1].prompt for name, outputs in drained(engine).items()} == {"a": "one"}
    engine.add_request("a", "two")
    assert drained(engine)["a"][-1].prompt == "two"


def test_an_aborted_request_gives_nothing_more_and_frees_its_id(llm):
    engine = LLMEngine.from_llm(llm)
    with Held(llm) as held:
        engine.add_request("a", "one", held.params)
        assert not engine.step()[0].finished
        engine.abort_request(["unknown", "a"])
        assert (engine.has_unfinished_requests(), engine.step()) == (False, [])
        engine.add_request("a", "two", params())
    assert_builds_up_to(drained(engine)["a"], tiny.generate(llm, "two", max_tokens=6))
    held.assert_freed()


def test_an_abort_from_another_thread_ends_a_step_that_waits(llm):
    engine = LLMEngine.from_llm(llm)
    with ThreadPoolExecutor() as pool, Held(llm) as held:
        held.calls = 2
        engine.add_request("a", "one", held.params)
        step = pool.submit(engine.step)
        engine.abort_request("a")
        assert step.result(30) == []
    held.assert_freed()


def test_a_failed_request_raises_once_and_the_others_lose_nothing(llm):
    engine = LLMEngine.from_llm(llm)
    engine.add_request("good", "one", params())
    engine.add_request("bad", "two", params(logits_processor=lambda *arguments: 1 / 0))
    expected = tiny.generate(llm, "one", max_tokens=6)  # After this, both have news.
    with pytest.raises(RequestError, match=r"Request 'bad'.*ZeroDivisionError"):
        engine.step()
    assert_builds_up_to(drained(engine)["good"], expected)


def test_the_engines_seed_repeats_a_run_and_a_requests_own_seed_beats_it(llm):
    def run(seed):
        engine, sampled = LLMEngine.from_llm(llm, seed), params(temperature=2.0)
        for name, each in {"a": sampled, "b": sampled, "own": params(temperature=2.0, seed=9)}.items():
            engine.add_request(name, "hi", each)
        assert sampled.seed is None
        return {name: outputs[-1].outputs[0].token_ids for name, outputs in drained(engine).items()}

    first, other = run(0), run(1)
    assert first == run(0)
    assert first["b"] != first["a"] != other["a"]
    assert first["own"] == other["own"]


def test_shutdown_aborts_and_leaves_the_callers_llm_running(llm):
    with Held(llm) as held, LLMEngine.from_llm(llm) as engine:
        engine.add_request("a", "one", held.params)
    held.assert_freed()


def test_async_outputs_are_cumulative_in_each_way_to_ask(llm):
    async def collected(stream):
        return [output async for output in stream]

    async def main():
        engine = AsyncLLMEngine.from_llm(llm)
        streams = [
            engine.generate(PROMPTS["text"], params(), "text"),
            engine.add_request("dict", PROMPTS["dict"], params()),
            await engine.add_request("tokens", PROMPTS["tokens"], params()),
        ]
        assert inspect.isasyncgen(streams[0])
        with pytest.raises(ValueError, match="'dict' has not finished"):
            await anext(engine.generate("again", params(), "dict"))
        outputs = await asyncio.gather(*map(collected, streams))
        assert len(await collected(engine.generate("again", params(), "dict"))) == 6
        return outputs

    for (name, prompt), outputs in zip(PROMPTS.items(), asyncio.run(main()), strict=True):
        assert {output.request_id for output in outputs} == {name}
        assert_builds_up_to(outputs, tiny.generate(llm, prompt, max_tokens=6))


def test_an_async_abort_ends_the_generator_and_spares_the_next_owner_of_its_id(llm):
    async def main():
        engine = AsyncLLMEngine.from_llm(llm)
        with Held(llm) as held:
            stream = engine.generate("one", held.params, "a")
            await anext(stream)
            await engine.abort("a")
            await engine.abort("unknown")
            successor = engine.add_request("a", "two", params(max_tokens=40))
        for each, reason in ((stream, "cancelled"), (successor, "length")):
            last = [output async for output in each][-1]
            assert (last.finished, last.outputs[0].finish_reason) == (True, reason)
        held.assert_freed()

    asyncio.run(main())


@pytest.mark.parametrize("method", ["generate", "add_request"])
@pytest.mark.parametrize("leaving", ["cancelled while waiting", "cancelled while busy", "closed"])
def test_a_consumer_that_leaves_frees_its_request(llm, method, leaving):
    async def consume(stream, started):
        async for _ in stream:
            started.set()
            if leaving != "cancelled while waiting":
                await asyncio.Event().wait()

    async def main():
        engine, started = AsyncLLMEngine.from_llm(llm), asyncio.Event()
        with Held(llm) as held:
            stream = getattr(engine, method)(request_id="a", prompt="one", sampling_params=held.params)
            consumer = asyncio.create_task(consume(stream, started))
            await started.wait()
            if leaving == "closed":
                await stream.aclose()
            else:
                consumer.cancel()
                await asyncio.wait([consumer])
        held.assert_freed()
        assert (await anext(engine.generate("two", params(), "a"))).prompt == "two"

    asyncio.run(main())


def test_a_generator_that_is_dropped_unread_frees_its_request(llm):
    with Held(llm) as held:
        AsyncLLMEngine.from_llm(llm).add_request("a", "one", held.params)
    held.assert_freed()


def test_an_async_failure_reaches_its_consumer_and_frees_its_id(llm):
    async def main():
        engine = AsyncLLMEngine.from_llm(llm)
        for _ in range(2):
            with pytest.raises(RequestError, match="ZeroDivisionError"):
                await anext(engine.generate("one", params(logits_processor=lambda *arguments: 1 / 0), "a"))

    asyncio.run(main())


def test_the_example(checkpoint, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["stepwise.py", "--model", str(checkpoint), "--seed", "1"])
    runpy.run_path(str(EXAMPLES / "stepwise.py"), run_name="__main__")
    names = sorted(line.split(":")[0] for line in capsys.readouterr().out.splitlines())
    assert names == ["sampled", *["streamed"] * 4, "text", "tokens"]
