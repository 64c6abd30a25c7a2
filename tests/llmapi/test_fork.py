"""A forked child has none of an LLM's threads, so whatever would wait for one must raise."""

import asyncio
import os
import signal
import threading

import pytest

from autodeploy import SamplingParams
from autodeploy.shim.stepwise import LLMEngine


def outcome(call):
    try:
        result = call()
        if hasattr(result, "__await__"):
            asyncio.run(asyncio.wait_for(result, None))
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "returned"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_in_a_fork_every_call_gives_the_same_error_and_the_parent_goes_on(llm, tmp_path):
    finished = llm.generate("Hi")
    gate = threading.Event()
    held = SamplingParams(max_tokens=2, ignore_eos=True, logits_processor=lambda *_: gate.wait() and None)
    request = llm.generate_async("Hi", held, streaming=True)
    stepwise = LLMEngine.from_llm(llm)
    stepwise.add_request("a", "Hi", held)
    refused = [
        lambda: llm.generate("Hi"),
        lambda: llm.generate_async("Hi"),
        lambda: llm.embed("Hi"),
        lambda: llm.embed_async("Hi"),
        lambda: llm.get_stats(None),
        lambda: anext(llm.get_stats_async(None)),
        lambda: llm.load_adapter("a", tmp_path),
        lambda: llm.unload_adapter("a"),
        request.result,
        lambda: request.result(timeout=60),
        request.aresult,
        lambda: request,
        lambda: next(request),
        lambda: anext(request),
        request.abort,
        stepwise.step,
        lambda: stepwise.abort_request("a"),
    ]
    allowed = [lambda: finished.result().outputs, stepwise.shutdown, llm.shutdown]
    child = os.fork()
    if not child:
        try:
            signal.alarm(60)  # A call that hangs ends the child.
            (tmp_path / "outcomes").write_text("\n".join(map(outcome, refused + allowed)))
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    gate.set()
    error = "RuntimeError: An LLM does not survive a fork. Make it in the process that uses it."
    assert (tmp_path / "outcomes").read_text().splitlines() == [error] * len(refused) + ["returned"] * len(allowed)
    assert request.result().outputs[0].length == 2
    stepwise.shutdown()
