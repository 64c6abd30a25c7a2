"""Each field of `EngineArgs` takes effect, or is refused by name."""

import argparse
import shutil
import subprocess
import sys

import pytest

from autodeploy import AsyncEngineArgs, AsyncLLMEngine, EngineArgs, KvCacheConfig, LlmArgs, LLMEngine, OptionError
from autodeploy.engine.block_pool import BlockPool
from autodeploy.engine.scheduler import Budget, Scheduler
from autodeploy.engine.sequence import Sequence
from tests.shim.test_stepwise import drained, params
from tests.support import tiny


def parsed(words, kind=EngineArgs):
    return kind.from_cli_args(kind.add_cli_args(argparse.ArgumentParser()).parse_args(words.split()))


def test_flags():
    assert parsed("--model m") == EngineArgs("m")
    words = "--model m --is-offline --use-speculative-decoding-if-possible False --spare-blocks-ratio 0.5 --seed 3"
    fields = {"is_offline": True, "use_speculative_decoding_if_possible": False, "spare_blocks_ratio": 0.5, "seed": 3}
    assert parsed(words, AsyncEngineArgs) == AsyncEngineArgs("m", **fields)
    with pytest.raises(SystemExit):
        parsed("--model m --is-offline perhaps")


def test_parsing_flags_does_not_import_pytorch():
    program = "import sys; from autodeploy import EngineArgs, LLMEngine; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"devices": "cpu:0"}, {"device": "cpu", "devices": None}),
        ({"devices": "cuda:1, cuda:3"}, {"devices": [1, 3], "data_parallel_size": 2}),
        ({"devices": [2], "data_parallel_size": 4}, {"devices": [2], "data_parallel_size": 4}),
        ({"npu_queue_limit": 1, "is_offline": False}, {"disable_overlap_scheduler": True, "stream_interval": 1}),
        ({"num_speculative_tokens": 3, "use_speculative_decoding_if_possible": False}, {"speculative_config": None}),
    ],
)
def test_fields_become_options(fields, expected, monkeypatch):
    monkeypatch.delenv("AD_DEVICE")
    args = LlmArgs(**EngineArgs("m", **fields).llm_options())
    assert {name: getattr(args, name) for name in expected} == expected


def test_variables_fill_in_what_is_unset_and_cannot_turn_speculation_back_on(monkeypatch):
    monkeypatch.setenv("AD_MAX_BATCH_SIZE", "3")
    monkeypatch.setenv("AD_SPECULATIVE_CONFIG", '{"decoding_type": "NGram"}')
    args = LlmArgs(**EngineArgs("m", use_speculative_decoding_if_possible=False).llm_options())
    assert (args.max_batch_size, args.speculative_config) == (3, None)


@pytest.mark.parametrize("kind", [dict, KvCacheConfig])
def test_a_nested_keyword_keeps_what_the_fields_put_in_it(kind):
    args = EngineArgs("m", paged_attention_num_blocks=2, num_speculative_tokens=7)
    further = {"kv_cache_config": kind(dtype="int8"), "speculative_config": {"decoding_type": "NGram"}}
    merged = LlmArgs(**args.llm_options(**further))
    assert (merged.kv_cache_config.dtype, merged.kv_cache_config.max_tokens) == ("int8", 64)
    assert merged.speculative_config.max_draft_len == 7
    assert args.llm_options(kv_cache_config=kind(max_tokens=96))["kv_cache_config"]["max_tokens"] == 96
    args.use_speculative_decoding_if_possible = False
    assert args.llm_options(**further)["speculative_config"] is None


def test_the_fields_shape_a_running_engine(checkpoint, tmp_path):
    own_tokenizer = tiny.tokenizer()
    own_tokenizer.add_special_tokens({"pad_token": "<turn>"})
    own_tokenizer.save_pretrained(tmp_path / "tokenizer")
    args = parsed(
        f"--model {checkpoint} --tokenizer {tmp_path}/tokenizer --cache-dir {tmp_path}/cache --devices cpu"
        " --backend _autodeploy --paged-attention-num-blocks 16 --max-processing-samples 3 --npu-queue-limit 2"
        " --spare-blocks-ratio 0.75 --is-offline true --packing-type IDENTITY"
    )
    with LLMEngine.from_engine_args(args, cache_max_gb=1, kv_cache_config={"enable_block_reuse": False}) as engine:
        llm = engine.llm
        for length, at_once in ((4, 3), (40, 2)):  # Four blocks are not spare, and the longer prompts take two each.
            tiny.generate(llm, tiny.prompts(*[length] * 5), max_tokens=8)
            stats = llm.get_stats()
            assert max(step["numActiveRequests"] for step in stats) == at_once
        assert stats[-1]["kvCacheStats"]["maxNumBlocks"] == 16
        engine.add_request("long", tiny.prompts(200)[0], params(max_tokens=40))
        assert [output.outputs[0].length for output in drained(engine)["long"]] == [1, 16, 32, 40]
        assert (engine.tokenizer.pad_token, llm.args.disable_overlap_scheduler) == ("<turn>", False)
        assert any((tmp_path / "cache").iterdir())
    with pytest.raises(RuntimeError, match="shut down"):
        engine.add_request("late", "hi")
    assert not engine.has_unfinished_requests()


def test_speculation_from_an_artifact(llm, checkpoint, tmp_path):
    args = AsyncEngineArgs(llm.save(tmp_path / "artifact"), num_speculative_tokens=3)
    if has_draft_model := llm.args.disable_overlap_scheduler:  # One kind of draft for each form of the fixture.
        args.speculative_model = shutil.copytree(checkpoint, tmp_path / "draft")
        args.paged_attention_num_blocks, args.speculative_model_paged_attention_num_blocks = 26, 13
    with AsyncLLMEngine.from_engine_args(args) as owner:
        engine, config = LLMEngine.from_llm(owner.llm), owner.llm.args.speculative_config
        engine.add_request("a", "abab" * 5, params(max_tokens=30))
        assert drained(engine)["a"][-1].outputs == tiny.generate(llm, "abab" * 5, max_tokens=30).outputs
        assert (config.max_draft_len, config.decoding_type) == (3, "DraftTarget" if has_draft_model else "NGram")
        if has_draft_model:
            assert 2 * owner.llm.report.memory["draft_kv_cache"] == owner.llm.report.memory["kv_cache"]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"devices": "npu:0:*"}, r"devices='npu:0:\*' is not supported"),
        ({"backend": "furiosa_rt_v2"}, "backend='furiosa_rt_v2'"),
        ({"packing_type": "GREEDY"}, "packing_type='GREEDY'"),
        ({"tokenizer_mode": "slow"}, "no slow tokenizer"),
        ({"npu_queue_limit": 3}, "npu_queue_limit=3"),
        ({"npu_queue_limit": 2, "num_speculative_tokens": 2}, "comes from npu_queue_limit=2"),
        ({"num_speculative_tokens": 1000}, "comes from num_speculative_tokens=1000"),
        ({"max_processing_samples": 0}, "max_processing_samples must be"),
        ({"paged_attention_num_blocks": 1.5}, "paged_attention_num_blocks must be"),
        ({"spare_blocks_ratio": 1.5}, "spare_blocks_ratio=1.5"),
        ({"data_parallel_size": 0}, "data_parallel_size=0"),
        ({"is_offline": "false"}, "is_offline must be"),
        ({"seed": "x"}, "seed must be"),
        ({"speculative_model_paged_attention_num_blocks": 8}, "num_blocks needs speculative_model"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_what_cannot_take_effect_is_refused_by_name(checkpoint, fields, reason):
    with pytest.raises(OptionError, match=reason):
        LLMEngine.from_engine_args(EngineArgs(checkpoint, **fields))


def test_the_demo_runtime_refuses_spare_blocks():
    with pytest.raises(OptionError, match="spare_blocks_ratio is for the scheduler"):
        LlmArgs(model="m", runtime="demollm", spare_blocks_ratio=0.1)


@pytest.mark.parametrize(("ratio", "preempts"), [(0, True), (0.5, False), (1, False)])
def test_spare_blocks_let_the_running_sequences_grow(ratio, preempts):
    scheduler = Scheduler(pool := BlockPool(8), 4, Budget(64, 8, 8), spare_ratio=ratio)
    for token in range(8):
        scheduler.add(Sequence([token] * 3, 8, 2))
    while scheduler.running or scheduler.waiting:
        chunks = scheduler.schedule()
        assert chunks
        for chunk in chunks:
            chunk.sequence.commit_tokens([0])
            if chunk.sequence.num_tokens == 8:
                scheduler.remove(chunk.sequence)
    assert (bool(scheduler.num_preempted), pool.num_free) == (preempts, 8)


@pytest.mark.parametrize(("running_token", "is_admitted"), [(1, True), (2, False)])
def test_a_cached_prefix_takes_spare_blocks_only_if_nobody_holds_it(running_token, is_admitted):
    scheduler = Scheduler(pool := BlockPool(8), 4, Budget(64, 8, 8), spare_ratio=0.5)
    scheduler.add(first := Sequence([1] * 9, 12, 8))
    scheduler.schedule()
    scheduler.remove(first)
    scheduler.add(Sequence([running_token] * 9, 12, 8))
    scheduler.add(last := Sequence([1] * 9, 12, 8))
    scheduler.schedule()
    assert (last in scheduler.running, pool.num_free) == (is_admitted, 5 - is_admitted)
