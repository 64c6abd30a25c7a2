"""Recurrent models reuse prefixes and verify drafts. On the CPU kernels, that changes no bit of any answer."""

from array import array
from dataclasses import asdict, replace
from uuid import uuid4

import pytest

from autodeploy import LLM, DeploymentError, LoRARequest, SamplingParams, platforms
from autodeploy.backends.cpu.native_step import NativeStep
from autodeploy.engine.block_pool import BlockPool
from autodeploy.engine.fair_scheduler import FairScheduler
from autodeploy.engine.scheduler import Budget
from autodeploy.engine.sequence import Sequence
from autodeploy.engine.state_cache import StateCache
from tests.engine.test_spec_decode import CASES, NGRAM, PROMPTS, answers, drafted_by, save_sibling, speculating, totals
from tests.support import adapters, tiny, zoo_models
from tests.support.gpu.fake_gpu import slow, some_gpu

pytestmark = zoo_models.needs_state_functions
heavy = pytest.mark.heavy
NO_REUSE = {"enable_block_reuse": False}
DELTA_RULE = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}


def serve(scheduler, prompts, new_tokens=1, draft_length=0):
    """Runs the prompts together. Every token is 0. Returns the sequences, and the tokens computed for each."""
    sequences = [Sequence(list(prompt), len(prompt) + new_tokens, len(prompt) - 1) for prompt in prompts]
    computed = dict.fromkeys(sequences, 0)
    for sequence in sequences:
        scheduler.add(sequence)
    while scheduler.running or scheduler.waiting:
        for chunk in scheduler.schedule():
            sequence = chunk.sequence
            computed[sequence] += chunk.stop - chunk.start
            if chunk.num_sampled:
                sequence.commit_tokens([0] * chunk.num_sampled)
                sequence.draft_token_ids = [0] * draft_length
            if len(sequence.token_ids) == sequence.max_length:
                scheduler.remove(sequence)
    return [sequence.token_ids for sequence in sequences], list(computed.values())


def new_scheduler(num_slots=40):
    return FairScheduler(BlockPool(2000), 32, Budget(512, 8, 64), states=StateCache(num_slots, 32, True))


@pytest.mark.parametrize(("draft_length", "most_blocks"), [(0, 1), (6, 3), (50, 3)])
def test_the_next_turn_computes_its_new_tokens_and_few_blocks(draft_length, most_blocks):
    for answer_length in range(200, 300, 7):
        scheduler = new_scheduler()
        (chat,), _ = serve(scheduler, [range(1, 100)], answer_length, draft_length)
        assert serve(scheduler, [[*chat, *range(10)]])[1][0] <= 10 + 1 + 32 * most_blocks


@pytest.mark.parametrize("length", [96, 97, 100, 104, 127])
def test_a_turn_that_drops_the_last_answer_and_the_end_of_its_prompt_starts_near_there(length):
    scheduler = new_scheduler()
    serve(scheduler, [range(1, length + 1)], 200)
    assert serve(scheduler, [[*range(1, length - 3), *[7] * 50]])[1][0] <= 50 + 32 + 4


def test_a_long_answer_evicts_no_other_chat_and_touches_few_slots():
    scheduler = new_scheduler()
    serve(scheduler, [range(1, 110)])
    serve(scheduler, [range(2, 110)], 3000)
    assert serve(scheduler, [range(1, 110)])[1] == [109 - 96]
    assert len(scheduler.states.pool._ref_counts) <= 5


def test_prompts_that_arrive_together_compute_a_shared_prefix_twice_and_an_identical_one_once():
    prefix = list(range(1, 321))
    _, computed = serve(new_scheduler(), [prefix + [index] * 100 for index in range(8)])
    assert computed == [420, 420, *[100] * 6]
    assert serve(new_scheduler(), [[*prefix, *range(10)]] * 8)[1] == [330, *[10] * 7]


@pytest.mark.parametrize("question", [100, 600, 3000])
def test_another_question_about_a_long_document_computes_a_few_times_what_differs(question):
    scheduler = new_scheduler()
    document = list(range(1, 20_000))
    serve(scheduler, [document + [1] * question])
    assert serve(scheduler, [document + [2] * question])[1][0] <= max(4 * question, 550)
    assert serve(scheduler, [document + [3] * question])[1][0] <= question + 32


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text", **DELTA_RULE)


@pytest.fixture(scope="module")
def plain(hybrid):
    with LLM(hybrid, mode="graph", kv_cache_config=NO_REUSE) as llm:
        yield llm


@pytest.fixture(scope="module", params=["overlap", "NGram", pytest.param("DraftTarget", marks=heavy)])
def cached(request, hybrid, tmp_path_factory):
    """Its cache is small enough for preemptions."""
    options = {"max_num_tokens": 48, "max_batch_size": 6, "kv_cache_config": {"max_tokens": 416}}
    if request.param == "overlap":
        deployment = LLM(hybrid, disable_overlap_scheduler=False, **options)
    elif request.param == "NGram":
        deployment = speculating(hybrid, NGRAM, **options)
    else:
        sibling = save_sibling(hybrid, tmp_path_factory.mktemp("sibling"))
        deployment = speculating(hybrid, drafted_by(sibling), **options)
    with deployment as llm:
        yield llm


def chat(llm, num_turns=3, params=None, **options):
    """Returns each turn's output, and the tokens of its prompt that were computed."""
    params = SamplingParams(max_tokens=50, ignore_eos=True, logprobs=2, **params or {})
    options = {"cache_salt": uuid4().hex} | options
    history = []
    outputs = []
    computed = []
    for question in tiny.prompts(70, *[9] * (num_turns - 1)):
        history += question
        result = llm.generate(history, params, use_tqdm=False, **options)
        outputs.append([asdict(output) for output in result.outputs])
        computed.append(len(history) - result.cached_tokens)
        history += result.outputs[0].token_ids
    return outputs, computed


def assert_chats_alike(llm, plain, **options):
    outputs, computed = chat(llm, **options)
    assert (outputs, [70, 129, 188]) == chat(plain, **options)
    assert computed[0] == 70
    assert max(computed[1:]) <= 9 + 1 + (96 if llm.report.speculation else 32)


def test_a_chat_reuses_its_turns_and_gives_the_same_bits(cached, plain):
    assert_chats_alike(cached, plain)


@pytest.mark.parametrize("case", ["seeded", "best of", "logprobs", "stop words", "grammar"])
def test_answers_are_those_of_plain_decoding(cached, plain, case):
    assert answers(cached, **CASES[case]) == answers(plain, **CASES[case])
    if cached.report.speculation:
        drafted, accepted = totals(cached)
        assert 0 < accepted < drafted


def test_preempted_sequences_go_on_from_cached_states(cached, plain):
    prompts = [*tiny.prompts(60, 90, 31, 64, 33, seed=2), *PROMPTS] * 2
    assert answers(cached, prompts, max_tokens=70, logprobs=1) == answers(plain, prompts, max_tokens=70, logprobs=1)
    steps = cached.get_stats(0)
    assert any(step["inflightBatchingStats"]["numPausedRequests"] for step in steps)
    assert steps[-1]["kvCacheStats"]["usedNumBlocks"] == 0


def test_the_answers_of_one_request_compute_its_prompt_once(cached):
    answers(cached, tiny.prompts(105), n=3, temperature=1, max_tokens=2)
    assert sum(step["inflightBatchingStats"]["numCtxTokens"] for step in cached.get_stats(0)) == 105 + 2 * 9


@heavy
def test_a_state_is_shared_only_under_the_same_salt_and_adapter(hybrid, tmp_path):
    adapter = LoRARequest("a", 1, str(adapters.save(tmp_path, hybrid)))
    lora = {"lora_config": {"max_loras": 1}}
    with LLM(hybrid, **lora) as llm, LLM(hybrid, kv_cache_config=NO_REUSE, **lora) as plain:
        for options in ({"cache_salt": "a"}, {"cache_salt": "b"}, {"cache_salt": "a", "lora_request": adapter}):
            assert_chats_alike(llm, plain, **options)
        assert chat(llm, 1, **options)[1] == [70 - 32]


@heavy
def test_kernels_that_ignore_the_routes_fail_verification(hybrid, monkeypatch):
    stage = NativeStep.stage
    monkeypatch.setattr(
        NativeStep, "stage", lambda self, step, x: stage(self, replace(step, state_routes=array("i")), x)
    )
    with pytest.raises(DeploymentError, match="logprob"):
        LLM(hybrid, mode="graph", max_batch_size=5)


@heavy
@pytest.mark.parametrize("cache", [{}, NO_REUSE], ids=["reuse", "no reuse"])
def test_a_recurrent_model_that_drafts_for_itself_is_always_right(hybrid, cache):
    """Penalties, which it knows nothing of, first have it roll back."""
    with speculating(hybrid, drafted_by(hybrid), max_batch_size=4, kv_cache_config=cache) as llm:
        answers(llm, repetition_penalty=1.5, **CASES["seeded"])
        drafted, accepted = totals(llm)
        assert accepted < drafted
        answers(llm, tiny.prompts(100, 5, 64) * 2, max_tokens=70)
        drafted, accepted = totals(llm)
        assert accepted == drafted > 100


@heavy
@pytest.mark.parametrize("family", ["mamba", "mamba2", "bamba", "lfm2", "kimi_linear", "nemotron_h"])
def test_each_kind_of_recurrent_layer(family, tmp_path):
    zoo_models.build(family, tmp_path)
    options = {"skip_tokenizer_init": True, "max_seq_len": 256}
    with (
        LLM(tmp_path, mode="graph", kv_cache_config=NO_REUSE, **options) as plain,
        speculating(tmp_path, NGRAM, **options) as llm,
    ):
        assert_chats_alike(llm, plain)
        drafted, accepted = totals(llm)
    assert drafted > accepted


@heavy
def test_two_ranks(hybrid):
    with LLM(hybrid, world_size=2, kv_cache_config=NO_REUSE) as plain, speculating(hybrid, NGRAM, world_size=2) as llm:
        assert_chats_alike(llm, plain)
        assert answers(llm, **CASES["best of"]) == answers(plain, **CASES["best of"])
        drafted, accepted = totals(llm)
    assert 0 < accepted < drafted


@pytest.mark.parametrize("drafts", [slow(None), slow(NGRAM)], ids=["overlap", "drafts"])
def test_cuda_graphs_follow_the_routes(drafts, tmp_path, monkeypatch):
    gpu, replays = some_gpu(), []
    capture = gpu.capture

    def counting(function):
        replay = capture(function)
        return lambda: (replays.append(function), replay())

    monkeypatch.setattr(platforms, "open_gpu", lambda *_: gpu)
    monkeypatch.setattr(gpu, "capture", counting)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    checkpoint = tiny.save(tmp_path, "qwen3_5_text", **DELTA_RULE | sizes | {"linear_num_value_heads": 1})
    with speculating(checkpoint, drafts, device="cuda", max_num_tokens=64, max_batch_size=2) as llm:
        replays.clear()
        prompt = tiny.prompts(9)[0] * 6
        first, second = tiny.generate(llm, [prompt, [*prompt[:40], 5]], max_tokens=14, logprobs=3)
        third = tiny.generate(llm, prompt + first.outputs[0].token_ids, max_tokens=3, logprobs=3)
        steps = llm.get_stats(0)
    assert [result.cached_tokens for result in (first, second, third)] == [0, 32, 64]
    assert len(replays) == sum(bool(step["inflightBatchingStats"]["numScheduledRequests"]) for step in steps)
    assert not drafts or any(step["specDecodingStats"]["numDraftTokens"] for step in steps)
    for result in (first, second, third):
        tiny.assert_follows(tiny.reference(checkpoint), result, 1e-3)
