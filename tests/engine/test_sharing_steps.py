"""No request holds up another. The engine is stepped by hand, so that waits are counted in steps."""

from dataclasses import replace
from itertools import count

import pytest

from autodeploy import LLM, SamplingParams
from autodeploy.engine.core import Engine
from autodeploy.llmapi.result import OutputQueue, RequestOutput
from tests.support import tiny

BATCH = 8


@pytest.fixture(scope="module")
def loaded(checkpoint):
    """The loaded model of an idle LLM, and its builder of requests."""
    with pytest.MonkeyPatch.context() as patch:
        models = []
        start = Engine.__init__
        patch.setattr(Engine, "__init__", lambda engine, model: start(engine, model) or models.append(model))
        llm = LLM(checkpoint, max_num_tokens=48, max_batch_size=BATCH, num_threads=1)
    with llm:
        yield models[0], llm._builder


class Stepper:
    def __init__(self, loaded, **options):
        model, self.builder = loaded
        self.engine = Engine(replace(model, config=replace(model.config, **options)))
        self.ids, self.num_rows = count(), 0
        schedule = self.engine.scheduler.schedule

        def count_rows():
            chunks = schedule()
            self.num_rows += sum(chunk.num_logits for chunk in chunks)
            return chunks

        self.engine.scheduler.schedule = count_rows

    def prepare(self, prompt, streaming=False, **params):
        params, queue = SamplingParams(**{"ignore_eos": True, "logprobs": 0} | params), OutputQueue()
        request = self.builder.build(next(self.ids), prompt, params, None, streaming, queue.put)
        return request, RequestOutput(request.id, None, prompt, params.n, queue, self.engine.abort)

    def add(self, prompt, **params):
        request, result = self.prepare(prompt, **params)
        self.engine.add(request)
        return result

    def step(self, number=1):
        for _ in range(number):
            self.engine.step()

    def steps_until_finished(self, result):
        for number in range(2000):
            result.catch_up()
            if result.finished:
                result.result()
                return number
            self.step()
        raise AssertionError("It is stuck.")

    def assert_is_idle(self):
        self.step(2)
        pool = self.engine.scheduler.pool
        assert not self.engine.has_work
        assert not self.engine.output_processor.begun_parallel_requests
        assert pool.num_free == pool.num_blocks


overlaps = pytest.mark.parametrize("overlap", [False, True])
SAMPLED = {"temperature": 1, "seed": 0}
(LONG,) = tiny.prompts(380)


@overlaps
@pytest.mark.parametrize(
    ("prompt", "params"),
    [
        (LONG, {"max_tokens": 2}),
        (LONG, {"max_tokens": 2, "prompt_logprobs": 2, "n": 3} | SAMPLED),
        (LONG[:40], {"max_tokens": 9, "n": BATCH} | SAMPLED),
        (LONG[:40], {"max_tokens": 9, "n": 2, "best_of": 3 * BATCH} | SAMPLED),
    ],
    ids=["long", "scored", "a batch of answers", "more than a batch"],
)
def test_a_short_request_waits_one_step_and_no_answer_changes(loaded, prompt, params, overlap):
    outputs, waits = {}, {}
    for policy in ("fair", "fcfs"):
        stepper = Stepper(loaded, scheduling_policy=policy, disable_overlap_scheduler=not overlap)
        large = stepper.add(prompt, **params)
        stepper.step(3)
        short = stepper.add([5], max_tokens=1)
        waits[policy] = stepper.steps_until_finished(short) - overlap
        stepper.steps_until_finished(large)
        stepper.assert_is_idle()
        outputs[policy] = large.outputs + short.outputs
    assert waits["fair"] == 1
    assert waits["fcfs"] >= 5
    assert outputs["fair"] == outputs["fcfs"]


def test_a_request_that_is_alone_gets_the_whole_batch(loaded):
    stepper = Stepper(loaded)
    assert stepper.steps_until_finished(stepper.add([1, 2], max_tokens=5, n=2 * BATCH, **SAMPLED)) == 10


@overlaps
@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("length", [1, 64, 100])
def test_a_prompt_is_scored_once_for_all_of_its_answers(loaded, length, streaming, overlap):
    stepper = Stepper(loaded, disable_overlap_scheduler=not overlap)
    params = {"max_tokens": 1, "prompt_logprobs": 2} | SAMPLED
    alone = stepper.add(LONG[:length], **params)  # It also fills the prefix cache, so the other answers could go first.
    stepper.steps_until_finished(alone)
    stepper.num_rows = 0
    result = stepper.add(LONG[:length], n=32, streaming=streaming, **params)
    stepper.steps_until_finished(result)
    assert stepper.num_rows == length + 31
    assert len({output.token_ids[0] for output in result.outputs}) > 10
    for output in result.outputs:
        *of_prompt, of_first_token = output.prompt_logprobs
        assert of_prompt == alone.outputs[0].prompt_logprobs[:-1]
        assert of_first_token[output.token_ids[0]] == output.logprobs[0][output.token_ids[0]]


@pytest.mark.parametrize("streaming", [False, True])
def test_an_abort_ends_the_answers_that_have_not_begun(loaded, streaming):
    stepper = Stepper(loaded)
    result = stepper.add([1, 2], n=1024, streaming=streaming, **SAMPLED)
    stepper.step(2)
    assert len(stepper.engine.requests[0].sequences) == BATCH
    stepper.add([5], max_tokens=1)
    stepper.step()
    result.abort()
    assert [output.finish_reason for output in result.result().outputs] == ["cancelled"] * 1024
    stepper.assert_is_idle()


def test_very_many_requests_are_added_between_steps(loaded):
    stepper = Stepper(loaded)
    requests, results = zip(*[stepper.prepare([1], max_tokens=1) for _ in range(600)], strict=True)
    stepper.engine.add_all(list(requests))
    assert len(stepper.engine.requests) == 256
    results[500].abort()
    assert results[500].result().outputs[0].finish_reason == "cancelled"
    assert stepper.steps_until_finished(results[-1]) == 600 // BATCH
    assert sum(result.result(0).outputs[0].length for result in results) == 599
    stepper.assert_is_idle()
