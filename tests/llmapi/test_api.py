import asyncio
import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest

import autodeploy
from autodeploy import LLM, ModelFactoryRegistry, OptionError, RequestError, RequestOutput, SamplingParams, TorchLLM
from autodeploy.factories import AutoModelForCausalLMFactory
from tests.support import tiny
from tests.support.tiny import VOCAB, generate

LONG = SamplingParams(max_tokens=300, ignore_eos=True)


def blocks_in_use(llm):
    generate(llm, [1], max_tokens=1)
    return llm.get_stats()[-1]["kvCacheStats"]["usedNumBlocks"]


class Gate:
    """A logits processor that holds the engine at the third token until it is opened."""

    def __init__(self):
        self.reached, self.opened, self.calls = threading.Event(), threading.Event(), 0
        self.params = SamplingParams(max_tokens=300, ignore_eos=True, logits_processor=self)

    def __call__(self, *_):
        self.calls += 1
        if self.calls == 3:
            self.reached.set()
            assert self.opened.wait(60)


def test_every_exported_name_exists():
    names = {name: getattr(autodeploy, name).__name__ for name in autodeploy.__all__}
    assert {name: own for name, own in names.items() if own != name} == {"Eagle3DecodingConfig": "EagleDecodingConfig"}
    assert issubclass(LLM, TorchLLM)


def test_one_prompt_gives_one_result_and_a_list_gives_a_list(llm, capsys):
    single, flat, (first, second) = llm.generate("Hi"), llm.generate([1, 2]), llm.generate([[1, 2], {"prompt": "Hi"}])
    assert "Processed requests" in capsys.readouterr().err
    assert isinstance(single, RequestOutput)
    assert (single.prompt, flat.prompt, flat.prompt_token_ids, single.finished) == ("Hi", None, [1, 2], True)
    assert (first.outputs, second.outputs) == (flat.outputs, single.outputs)
    assert llm.generate([], use_tqdm=False) == []
    assert not capsys.readouterr().err


def test_the_callers_objects_are_never_changed(llm):
    prompts, params = (
        [[1, 2], {"messages": [{"role": "user", "content": "Hi"}]}],
        SamplingParams(stop=["x"], max_tokens=None),
    )
    before = copy.deepcopy((prompts, params))
    llm.generate(prompts, params)
    assert (prompts, params) == before


@pytest.mark.parametrize("max_tokens", [None, 10**9])
def test_an_answer_ends_at_the_context_limit(llm, max_tokens):
    output = generate(llm, [1] * 390, max_tokens=max_tokens).outputs[0]
    assert (llm.args.max_seq_len, output.length, output.finish_reason) == (400, 10, "length")


def test_a_bad_prompt_is_named_and_the_others_go_on(llm):
    prompts = [[1, 2], [1] * 400, [1, VOCAB], [-1], [], [1, 2]]
    first, *errors, last = llm.generate(prompts, return_errors=True)
    assert first.outputs == last.outputs == llm.generate([1, 2]).outputs
    reasons = ["400 tokens, and max_seq_len=400", f"id {VOCAB}, outside the vocabulary", "id -1", "empty"]
    assert all(isinstance(e, RequestError) and reason in str(e) for e, reason in zip(errors, reasons, strict=True))
    with pytest.raises(ValueError, match="Prompt 1: The prompt has 400 tokens"):
        llm.generate(prompts)


def test_streaming_yields_the_same_object_and_advances_only_when_consumed(llm):
    expected = generate(llm, "Hi", max_tokens=5).outputs[0]
    result = llm.generate_async("Hi", SamplingParams(max_tokens=5, ignore_eos=True), streaming=True)
    generate(llm, "Hi", max_tokens=9)
    assert (result.finished, result.outputs[0].length) == (False, 0)
    assert [(step is result, step.outputs[0].length, step.finished) for step in result] == [
        (True, n, n == 5) for n in range(1, 6)
    ]
    assert result.result().outputs == [expected]


def test_several_answers_stream_side_by_side(llm):
    params = SamplingParams(max_tokens=6, n=3, temperature=1, seed=0, ignore_eos=True)
    streamed = [[], [], []]
    for result in llm.generate_async("Hi", params, streaming=True):
        for output in result.outputs:
            streamed[output.index] += output.token_ids_diff
    assert streamed == [output.token_ids for output in llm.generate("Hi", params).outputs]


def test_async_iteration_and_await(llm):
    early = llm.generate_async("Hi")  # Before there is a loop.

    async def stream():
        return "".join([result.outputs[0].text_diff async for result in llm.generate_async("Hi", streaming=True)])

    async def main():
        text, first, second = await asyncio.gather(stream(), early.aresult(), early.aresult())
        assert first is second is await early
        assert text == early.outputs[0].text
        return [record async for record in llm.get_stats_async()]

    assert asyncio.run(main())


def test_threads_share_one_llm(llm):
    prompts = tiny.prompts(*range(1, 70, 3))
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda prompt: generate(llm, prompt, logprobs=0), prompts))
    assert [result.outputs for result in results] == [result.outputs for result in generate(llm, prompts, logprobs=0)]


@pytest.mark.parametrize("streaming", [False, True])
def test_abort_stops_the_work_and_frees_the_blocks(llm, streaming):
    gate = Gate()
    result = llm.generate_async("Hi", gate.params, streaming=streaming)
    assert gate.reached.wait(60)
    with pytest.raises(TimeoutError):
        result.result(timeout=0.01)
    queued = llm.generate_async("Hi", LONG)
    queued.abort()
    result.abort()
    gate.opened.set()
    assert (result.result().aborted(), result.outputs[0].finish_reason, gate.calls) == (True, "cancelled", 3)
    assert result.outputs[0].length in (2, 3)
    assert (queued.result().outputs[0].finish_reason, queued.outputs[0].length) == ("cancelled", 0)
    assert blocks_in_use(llm) == 0


def test_a_prefix_is_reused_only_under_the_same_salt(llm):
    (prompt,) = tiny.prompts(96, seed=7)
    assert [llm.generate(prompt, cache_salt=salt).cached_tokens for salt in ("a", "a", "b", None)] == [0, 64, 0, 0]
    assert llm.generate([*prompt, 1], cache_salt="a").cached_tokens == 96


@pytest.mark.parametrize("overlap", [False, True])
def test_eight_long_generations_finish_in_a_pool_that_holds_two(checkpoint, llm, overlap, caplog):
    prompts, params = (
        tiny.prompts(*[10] * 8),
        {"max_tokens": 110, "temperature": 1, "seed": 0, "logprobs": 1, "prompt_logprobs": 0},
    )
    with LLM(checkpoint, kv_cache_config={"max_tokens": 256}, disable_overlap_scheduler=not overlap) as tight:
        assert "max_seq_len is lowered from 400 to the KV cache's 256" in caplog.text
        with pytest.raises(RequestError, match="max_seq_len=256"):
            tight.generate([1] * 300)
        assert [r.outputs for r in generate(tight, prompts, **params)] == [
            r.outputs for r in generate(llm, prompts, **params)
        ]
        assert sum(step["inflightBatchingStats"]["numPausedRequests"] for step in tight.get_stats()) > 5
        assert blocks_in_use(tight) == 0


def test_stats_and_metrics_describe_the_steps(llm):
    llm.get_stats()
    results = generate(llm, tiny.prompts(5, 7, seed=1), max_tokens=3, return_perf_metrics=True)
    steps = llm.get_stats()
    batches = [step["inflightBatchingStats"] for step in steps[:3]]
    assert [(b["numContextRequests"], b["numCtxTokens"], b["numGenRequests"]) for b in batches] == [
        (2, 12, 0),
        (0, 0, 2),
        (0, 0, 2),
    ]
    assert sum(step["numCompletedRequests"] for step in steps) == 2
    assert llm.get_stats() == []
    metrics = results[0].metrics_dict
    assert 0 < metrics["request_queue_time"] < metrics["ttft"] < metrics["e2e"]


def test_switches_for_chunking_reuse_stats_and_the_tokenizer(checkpoint):
    options = {
        "enable_chunked_prefill": False,
        "max_num_tokens": 80,
        "enable_iter_perf_stats": False,
        "max_input_len": 90,
    }
    with LLM(checkpoint, skip_tokenizer_init=True, kv_cache_config={"enable_block_reuse": False}, **options) as llm:
        assert [llm.generate([1] * 80).cached_tokens for _ in range(2)] == [0, 0]
        assert (llm.tokenizer, llm.generate([1]).outputs[0].text, llm.get_stats()) == (None, "", [])
        errors = llm.generate([[1] * 81, [1] * 91, "Hi"], return_errors=True)
    assert all(
        name in str(e)
        for e, name in zip(errors, ["max_num_tokens", "max_input_len", "skip_tokenizer_init"], strict=True)
    )


@pytest.mark.parametrize("name", ["prompt_adapter_request", "disaggregated_params", "scheduling_params"])
def test_unsupported_arguments_are_refused_by_name(llm, name):
    for method in (llm.generate, llm.generate_async):
        with pytest.raises(OptionError, match=name):
            method("Hi", **{name: object()})


def test_on_update_sees_each_update_and_its_errors_stop_nothing(llm, caplog):
    seen = SimpleQueue()

    def on_update(update):
        seen.put(update)
        raise ValueError("mine")

    params = SamplingParams(max_tokens=4, ignore_eos=True)
    token_ids = llm.generate_async("Hi", params, streaming=True, on_update=on_update).result(60).outputs[0].token_ids
    updates = [seen.get(timeout=60) for _ in token_ids]
    assert [update.outputs[0].token_ids for update in updates] == [[token] for token in token_ids]
    assert [update.finished for update in updates] == [False, False, False, True]
    assert "ValueError: mine" in caplog.text


@pytest.mark.parametrize("timeout", [None, float("inf")])
def test_get_stats_waits_for_a_record_only_while_a_request_is_open(llm, timeout):
    gate = Gate()
    llm.get_stats(0)
    result = llm.generate_async("Hi", gate.params)
    try:
        assert gate.reached.wait(60)
        llm.get_stats(0)
        assert llm.get_stats(0.01) == []
    finally:
        threading.Timer(0.05, gate.opened.set).start()
    assert llm.get_stats(timeout)
    result.abort()
    result.result(60)
    llm.get_stats(0)
    assert len(llm.get_stats(timeout)) <= 1  # It returns at once. With overlap, one empty step may have followed.


def test_shutdown_fails_open_requests_frees_the_model_and_can_be_repeated(checkpoint):
    llm, gate = LLM(checkpoint), Gate()
    with pytest.raises(RuntimeError, match="cannot be pickled"):
        pickle.dumps(llm)
    result = llm.generate_async("Hi", gate.params)
    assert gate.reached.wait(60)
    program = weakref.ref(llm._executor._thread._args[0].program)
    llm._executor._calls.put(None)
    gate.opened.set()
    llm.shutdown()
    llm.shutdown()
    with pytest.raises(RequestError, match="shut down"):
        result.result()
    with pytest.raises(RuntimeError, match="shut down"):
        llm.generate_async("Hi")
    gc.collect()
    assert program() is None


def test_an_llm_lives_as_long_as_its_requests_and_no_longer(checkpoint):
    before = set(threading.enumerate())
    result = LLM(checkpoint).generate_async("Hi", LONG)
    (thread,) = [thread for thread in set(threading.enumerate()) - before if thread.name == "autodeploy-engine"]
    gc.collect()
    assert result.result().outputs[0].length == 300
    gc.collect()
    assert not thread.is_alive()


def test_if_the_engine_fails_every_request_hears_of_it(checkpoint, monkeypatch):
    with LLM(checkpoint) as llm:
        monkeypatch.setattr("autodeploy.engine.sampling.sampler.Sampler.sample", lambda *_: 1 / 0)
        assert all("ZeroDivisionError" in str(error) for error in llm.generate(["a", "b"], return_errors=True))
        with pytest.raises(RuntimeError, match="engine failed"):
            llm.generate("c")


def test_llm_calls_the_factorys_hooks(checkpoint):
    @ModelFactoryRegistry.register("Shouting")
    class Shouting(AutoModelForCausalLMFactory):
        def init_processor(self):
            return "the processor"

        def init_input_processor(self, base):
            assert base.processor == "the processor"
            return lambda prompt, params: base(prompt.upper(), params)

    with LLM(checkpoint, model_factory="Shouting") as llm:
        assert isinstance(llm.factory, Shouting)
        assert llm.generate("hi").prompt_token_ids == llm.tokenizer.encode("HI")


def test_in_a_forked_process_a_request_is_refused_and_does_not_hang(llm, monkeypatch):
    monkeypatch.setattr("os.getpid", lambda: -1)
    with pytest.raises(RuntimeError, match="fork"):
        llm.generate_async("Hi")
