"""`LlmArgs`: the sources of options, their aliases and their errors."""

import pytest
import torch

from autodeploy import LLM, KvCacheConfig, LlmArgs, OptionError


def test_keywords_beat_the_environment_which_beats_yaml_where_the_last_file_wins(tmp_path, monkeypatch):
    (tmp_path / "a.yaml").write_text(
        "max_batch_size: 1\nmax_seq_len: 11\nstream_interval: 1\nkv_cache_config: {max_tokens: 64, dtype: float32}"
    )
    (tmp_path / "b.yaml").write_text("max_batch_size: 2\nstream_interval: 2\nkv_cache_config: {max_tokens: 96}")
    monkeypatch.setenv("AD_MAX_SEQ_LEN", "33")
    monkeypatch.setenv("AD_MAX_BATCH_SIZE", "3")
    monkeypatch.setenv("AD_KV_CACHE_CONFIG__TOKENS_PER_BLOCK", "64")
    files = [tmp_path / "a.yaml", tmp_path / "b.yaml"]
    cache = KvCacheConfig(enable_block_reuse=False)
    args = LlmArgs(model="m", yaml_extra=files, max_batch_size=4, kv_cache_config=cache)
    assert (args.max_batch_size, args.max_seq_len, args.stream_interval) == (4, 33, 2)
    assert args.kv_cache_config == KvCacheConfig(
        max_tokens=96, dtype="float32", tokens_per_block=64, enable_block_reuse=False
    )


def test_what_llm_is_not_given_comes_from_the_environment(checkpoint, monkeypatch):
    monkeypatch.setenv("AD_MODEL", str(checkpoint))
    monkeypatch.setenv("AD_DTYPE", "half")
    with LLM(num_threads=1, max_batch_size=3) as llm:
        assert (llm.report.weight_dtype, llm.report.threads, llm.report.kv_cache_tokens) == ("float16", 1, 3 * 416)
        assert (llm.args.max_seq_len, llm.args.max_num_tokens, llm.args.enable_chunked_prefill) == (400, 512, True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_yaml_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "a.yaml").write_text("model: é\r\n\r\nmax_batch_size: 5\r\n", encoding)
    args = LlmArgs(yaml_extra=tmp_path / "a.yaml")
    assert (args.model, args.max_batch_size) == ("é", 5)


def test_a_variable_keeps_its_place_under_another_name(tmp_path, monkeypatch):
    (tmp_path / "a.yaml").write_text("world_size: 4")
    monkeypatch.setenv("AD_TENSOR_PARALLEL_SIZE", "2")
    assert LlmArgs(model="m", yaml_extra=tmp_path / "a.yaml").world_size == 2
    assert LlmArgs(model="m", world_size=1).tensor_parallel_size == 1


def test_other_spellings():
    args = LlmArgs(
        model="m",
        free_mem_ratio=0.3,
        attn_page_size=64,
        kv_cache_dtype="fp16",
        model_kwargs={"torch_dtype": torch.bfloat16},
    )
    assert args.kv_cache_config == KvCacheConfig(free_gpu_memory_fraction=0.3, tokens_per_block=64, dtype="float16")
    assert (args.dtype, args.model_kwargs) == ("bfloat16", {})


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"max_seq_length": 8}, "Unknown option 'max_seq_length'. Did you mean 'max_seq_len'"),
        ({"kv_cache_config": {"max_token": 8}}, "'kv_cache_config.max_token'. Did you mean 'max_tokens'"),
        ({"max_batch_size": 0}, "max_batch_size=0"),
        ({"dtype": "int3"}, "dtype='int3'"),
        ({"backend": "pytorch"}, "backend='pytorch'"),
        ({"tokenizer": 5}, "transformers tokenizer, not int"),
        ({"tokenizer_mode": "slow"}, "no slow tokenizer"),
        ({"device": "tpu"}, "device='tpu'"),
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size: 2 is not supported"),
        ({"world_size": 2, "tensor_parallel_size": 3}, "mean the same, and differ"),
        ({"world_size": 0}, "is for DemoLLM"),
        ({"runtime": "demollm", "data_parallel_size": 2}, "runs one replica"),
        ({"devices": [0, 0]}, "a GPU of its own"),
        ({"devices": "0,1", "device": "cpu"}, "Give only one of them"),
        ({"max_beam_width": 2}, "max_beam_width"),
        ({"speculative_config": {"max_draft_len": 2}}, "speculative_config"),
        ({"yaml_extra": ["absent.yaml"]}, "absent.yaml"),
        ({"model_factory": "Other"}, "'Other'. Registered: AutoModelForCausalLM"),
        ({"model_kwargs": {"num_hidden_layer": 1}}, "Did you mean 'num_hidden_layers'"),
        ({"transforms": {"fuse_kqv": {}}}, "Did you mean 'fuse_qkv'"),
        ({"transforms": {"fuse_qkv": {"fast": True}}}, "only 'enabled'"),
        ({"attn_page_size": 64, "kv_cache_config": {"tokens_per_block": 32}}, "older name"),
        ({"revision": "main"}, "is a folder"),
        ({"max_seq_len": 401}, "exceeds the 400 positions"),
        ({"max_seq_len": 300, "kv_cache_config": {"max_tokens": 64}}, "exceeds the KV cache's 64 tokens"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_bad_option_gives_one_line_that_names_it(checkpoint, options, reason):
    with pytest.raises(OptionError, match=reason) as caught:
        LLM(checkpoint, **options)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "reason"), [("a: [", "line 1"), ("- a", "option: value"), ("max_bach_size: 1", "max_bach_size")]
)
def test_a_bad_yaml_file(tmp_path, text, reason):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(OptionError, match=reason):
        LlmArgs(model="m", yaml_extra=[tmp_path / "a.yaml"])


def test_importing_the_released_path_of_the_sources_leaves_them_working():
    from autodeploy.option_sources import dtype_name

    assert dtype_name("bf16") == LlmArgs(model="m", dtype="bf16").dtype == "bfloat16"
