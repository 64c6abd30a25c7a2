"""What start-up resolves the options to, and what it asks of a factory."""

from dataclasses import FrozenInstanceError

import pytest

from autodeploy import LLM, DemoLLM, LlmArgs
from autodeploy.factories import AutoModelForCausalLMFactory
from autodeploy.loader.load import load_model


def load(args):
    factory = args.create_factory()
    factory.prefetch_checkpoint()
    return load_model(args, factory)


def test_the_options_stay_as_given_and_the_config_has_every_size(checkpoint):
    args = LlmArgs(model=checkpoint, device="cpu", kv_cache_config={"tokens_per_block": 20, "dtype": "fp8"})
    given = args.model_dump()
    loaded_model = load(args)
    loaded_model.program.close()
    assert args.model_dump() == given
    with pytest.raises(FrozenInstanceError):
        loaded_model.config.max_seq_len = 2

    filled = loaded_model.config.fill_in(args)
    assert (filled.max_seq_len, filled.max_batch_size, filled.max_num_tokens) == (400, 64, 512)
    assert (filled.num_threads, filled.disable_overlap_scheduler) == (loaded_model.report.threads, True)
    assert (filled.mode, filled.max_input_len) == ("auto", None)
    cache = filled.kv_cache_config
    assert (cache.tokens_per_block, cache.dtype, cache.free_gpu_memory_fraction) == (32, "int8", 0.5)


def test_a_draft_model_lowers_its_sizes_without_a_warning(checkpoint, caplog):
    speculation = {"decoding_type": "DraftTarget", "speculative_model": checkpoint, "max_cache_tokens": 64}
    args = LlmArgs(model=checkpoint, speculative_config=speculation, kv_cache_config={"max_tokens": 128})
    target = load(args)
    target.program.close()
    target.draft_model.program.close()
    assert (target.config.max_seq_len, target.draft_model.config.max_seq_len) == (128, 64)
    assert target.config.fill_in(args).mode == "graph"
    assert caplog.text.count("max_seq_len is lowered") == 1
    assert "the KV cache's 128 tokens" in caplog.text


def test_a_subclass_of_a_builtin_factory_is_the_users_own(checkpoint):
    class Subclass(AutoModelForCausalLMFactory):
        pass

    builtin = AutoModelForCausalLMFactory(model=str(checkpoint))
    own = Subclass(model=str(checkpoint))
    assert (builtin.is_builtin, builtin.is_cacheable, builtin.is_artifact) == (True, True, False)
    assert (own.is_builtin, own.is_cacheable, own.is_artifact) == (False, False, False)


def test_a_variable_that_asks_for_the_demo_gives_a_demollm(checkpoint, monkeypatch):
    monkeypatch.setenv("AD_RUNTIME", "demollm")
    with LLM(checkpoint) as llm:
        assert isinstance(llm, DemoLLM)


def test_the_input_processor_of_a_mixin_is_used_wherever_it_is_listed():
    class Mixin:
        def init_input_processor(self, base):
            return "wrapped", base

    for bases in (Mixin, AutoModelForCausalLMFactory), (AutoModelForCausalLMFactory, Mixin):
        assert type("Factory", bases, {})("model").init_input_processor("base") == ("wrapped", "base")
    assert AutoModelForCausalLMFactory("model").init_input_processor("base") == "base"
