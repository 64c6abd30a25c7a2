"""Training loops. The oracle is that an updated LLM gives the same bits as a new one on the saved checkpoint."""

import os
import runpy
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText, BertConfig, BertForSequenceClassification

from autodeploy import LLM, CheckpointError, DemoLLM, LoRARequest, OptionError, RequestError, SamplingParams
from autodeploy.loader import packed_entry, snapshot_entry
from autodeploy.quantization.quantized_weight import QuantizedWeight
from autodeploy.store import cache as compile_cache
from autodeploy.store import packed_weights
from tests.support import adapters, draft_heads, tiny, tiny_vision, zoo_models
from tests.support.paths import EXAMPLES, ROOT
from tests.support.training import Versions, answers, changed

Q_PROJ = "model.layers.0.self_attn.q_proj.weight"
K_PROJ = "model.layers.0.self_attn.k_proj.weight"
NORM = "model.norm.weight"
heavy = pytest.mark.heavy


@pytest.fixture(scope="module")
def cached(tmp_path_factory):
    """Options with which each architecture is traced once."""
    return {"cache_dir": str(tmp_path_factory.mktemp("cache")), "cache_max_gb": 1, "num_threads": 1}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Its weights are tied, and in bfloat16. Some matrices are held as int16, and some span whole pages."""
    return Versions(tmp_path_factory.mktemp("llama"), "llama", torch.bfloat16, hidden_size=96, num_hidden_layers=1)


@pytest.fixture(scope="module")
def fresh(cached):
    """A function that gives the answers of a new LLM on a checkpoint."""

    @cache
    def fresh(folder):
        with LLM(folder, **cached) as llm:
            return answers(llm)

    return fresh


@pytest.fixture
def llm(llama, cached):
    with LLM(llama.old_folder, **cached) as llm:
        yield llm


@pytest.fixture
def warm(tmp_path, monkeypatch):
    """Options with which a tiny model has its packed weights and its snapshot stored."""
    monkeypatch.setattr(packed_entry, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(snapshot_entry, "_EXTENSIBLE_MODULES", ())
    return {"cache_dir": str(tmp_path / "cache"), "cache_max_gb": 1, "num_threads": 1}


def num_cached_tokens(llm):
    tiny.generate(llm, tiny.prompts(70)[0], max_tokens=1)
    return llm.get_stats()[-1]["kvCacheStats"]["reusedBlocks"]


def test_an_update_gives_the_bits_of_a_new_start_and_drops_cached_prefixes(llm, llama, fresh):
    assert answers(llm) == fresh(llama.old_folder) != fresh(llama.new_folder)
    llm.update_weights(llama.new)
    assert answers(llm) == fresh(llama.new_folder)
    llm.update_weights(llama.old.items())
    assert answers(llm) == fresh(llama.old_folder)


def test_a_part_of_a_fused_matrix_is_updated_alone(llm, llama, fresh):
    llm.update_weights({Q_PROJ: llama.new[Q_PROJ]})  # K and V come from the checkpoint.
    assert answers(llm) == fresh(llama.save(llama.old | {Q_PROJ: llama.new[Q_PROJ]}))
    llm.update_weights(llama.new)
    llm.update_weights({K_PROJ: llama.old[K_PROJ]})  # Q and V come from the update before.
    assert answers(llm) == fresh(llama.save(llama.new | {K_PROJ: llama.old[K_PROJ]}))


def test_float32_master_weights_from_one_buffer_are_rounded_as_saving_them_would(llm, llama, fresh):
    def from_one_buffer():
        buffer = torch.empty(max(map(torch.numel, llama.new.values())), requires_grad=True)
        for name, tensor in llama.new.items():
            with torch.no_grad():
                view = buffer[: tensor.numel()].view(tensor.shape).copy_(tensor).mul_(1 + 2**-11)
            yield name, view

    llm.update_weights(from_one_buffer())
    assert answers(llm) == fresh(llama.new_folder)


def test_a_tied_weight_goes_by_either_name(llm, llama, fresh):
    llm.update_weights({name: tensor for name, tensor in llama.new.items() if "embed_tokens" not in name})
    assert answers(llm) == fresh(llama.new_folder)


def test_keys_that_loading_skips_are_skipped_in_an_update(llama, cached, fresh, tmp_path):
    skipped = {"model.layers.1.eh_proj.weight": torch.ones(2, 2), "model.rotary_emb.inv_freq": torch.ones(8)}
    folder = shutil.copytree(llama.old_folder, tmp_path / "model")
    save_file(load_file(folder / "model.safetensors") | skipped, folder / "model.safetensors")
    with LLM(folder, **cached) as llm:
        with pytest.raises(OptionError, match=r"no weight 'model\.layers\.1\.enorm"):
            llm.update_weights({"model.layers.1.enorm.weight": torch.ones(2)})
        llm.update_weights(llama.new | skipped)
        assert answers(llm) == fresh(llama.new_folder)


@heavy
def test_experts_that_a_checkpoint_holds_transposed_under_the_modules_names(tmp_path):
    fields = tiny_vision.FAMILIES["qwen3_vl"][0]
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    config = AutoConfig.for_model("qwen3_vl_moe", **fields | {"text_config": fields["text_config"] | experts})
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    new = changed({key: tensor for key, tensor in weights.items() if ".experts." in key})
    with LLM(tmp_path, skip_tokenizer_init=True, mode="transformers") as llm:
        old = answers(llm)
        llm.update_weights(new)
        expected = answers(llm)
        llm.update_weights(weights)
        llm.update_weights({key: tensor.mT for key, tensor in new.items()})
        assert answers(llm) == expected != old


def test_a_bad_update_changes_nothing(llm, llama, fresh):
    def broken_off():
        yield from llama.new.items()
        raise ZeroDivisionError

    q_proj = llama.new[Q_PROJ]
    for last, message in [
        ({"model.norm.wieght": q_proj}, "no weight 'model.norm.wieght'. Did you mean 'model.norm.weight'"),
        ({Q_PROJ: q_proj[:48]}, r"shape \[48, 96\], but the model needs \[96, 96\]"),
        ({Q_PROJ: q_proj.to(torch.int8)}, "is int8"),
        ({Q_PROJ: q_proj.to("meta")}, "dense tensor with values"),
        ({Q_PROJ: q_proj.tolist()}, "must be a torch.Tensor, not a list"),
        ({Q_PROJ: q_proj.index_fill(1, torch.tensor([50]), torch.nan)}, "NaN"),
        ({NORM: torch.full((96,), -1e39, dtype=torch.float64)}, "infinite in bfloat16"),
        ({"lm_head.weight": llama.old["lm_head.weight"]}, "tied to another weight"),
    ]:
        others = [item for item in llama.new.items() if item[0] not in last]
        with pytest.raises(OptionError, match=message):
            llm.update_weights([*others, *last.items()])
    for update, message in [({}, "no tensors"), ("model.safetensors", "not a str"), ([q_proj], "a Tensor in place")]:
        with pytest.raises(OptionError, match=message):
            llm.update_weights(update)
    with pytest.raises(ZeroDivisionError):
        llm.update_weights(broken_off())
    assert answers(llm) == fresh(llama.old_folder)


def test_an_open_request_ends_on_the_old_weights_and_a_later_one_gets_the_new(llm, llama, fresh):
    has_begun = threading.Event()
    may_go_on = threading.Event()

    def pause(*_):
        has_begun.set()
        may_go_on.wait()

    (prompt,) = tiny.prompts(20)
    params = {"max_tokens": 30, "ignore_eos": True, "logprobs": 0}
    before = tiny.generate(llm, prompt, **params).outputs
    running = llm.generate_async(prompt, SamplingParams(**params, logits_processor=pause))
    has_begun.wait()
    with ThreadPoolExecutor(1) as pool:
        update = pool.submit(llm.update_weights, llama.new)
        while llm._executor._calls.empty():  # Until the update has reached the engine's queue.
            os.sched_yield()
        later, aborted = (llm.generate_async(prompt, SamplingParams(**params)) for _ in range(2))
        aborted.abort()
        may_go_on.set()
        update.result()
    assert running.result().outputs == before
    assert later.result().outputs == tiny.generate(llm, prompt, **params).outputs != before
    assert aborted.result().outputs[0].finish_reason == "cancelled"


def test_a_callback_of_a_request_cannot_wait_for_that_request(llm):
    with pytest.raises(RequestError, match="own callback"):
        tiny.generate(llm, [1, 2], max_tokens=2, logits_processor=lambda *_: llm.reset_prefix_cache())


def test_a_write_that_breaks_off_stops_the_engine(llm, llama, monkeypatch):
    monkeypatch.setattr("autodeploy.backends.cpu.weights.in_panels", None)
    monkeypatch.setattr("autodeploy.backends.cpu.weights.pack_int16", None)
    monkeypatch.setattr("autodeploy.backends.cpu.weights.pack_floats", None)
    with pytest.raises(RuntimeError, match=r"The engine failed.*Make a new LLM"):
        llm.update_weights(llama.new)
    with pytest.raises(RuntimeError, match="Make a new LLM"):
        answers(llm)
    with pytest.raises(RuntimeError, match="Make a new LLM"):
        llm.sleep()


def test_reset_prefix_cache(llm):
    assert [num_cached_tokens(llm), num_cached_tokens(llm)] == [0, 2]
    assert llm.reset_prefix_cache()
    assert [num_cached_tokens(llm), num_cached_tokens(llm)] == [2, 4]  # The count is of all hits so far.


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_refuses_requests_and_waking_up_restores_the_checkpoint(llm, llama, fresh, level):
    answers(llm)
    llm.sleep(level)
    for tag in ("kv_cache", "weights"):
        assert llm.is_sleeping()
        with pytest.raises(RequestError, match="asleep"):
            answers(llm)
        llm.wake_up([tag])
    assert not llm.is_sleeping()
    assert answers(llm) == fresh(llama.old_folder)


def test_level_2_never_falls_back_to_the_checkpoint_for_a_weight_that_was_updated(llm, llama, fresh):
    llm.update_weights(llama.new)
    llm.sleep(1)
    llm.wake_up()
    assert answers(llm) == fresh(llama.new_folder)
    llm.sleep(2)
    llm.wake_up()
    for name, tensor in llama.module.named_parameters():  # One by one, as TRL sends them.
        with pytest.raises(RequestError, match=r"level 2 has freed model\..*Call update_weights"):
            answers(llm)
        llm.update_weights([(name, tensor)])
    assert answers(llm) == fresh(llama.new_folder)


def test_level_2_restores_the_frozen_weights_beside_an_update(llm, llama, fresh):
    update = {Q_PROJ: llama.new[Q_PROJ]}
    for _ in range(2):
        llm.sleep(2)
        llm.wake_up(["weights"])
        llm.update_weights(update)
        llm.wake_up(["kv_cache"])
        assert answers(llm) == fresh(llama.save(llama.old | update))


def test_bad_arguments_and_what_is_not_supported(llm, llama, cached, tmp_path):
    with pytest.raises(OptionError, match="level must be 1"):
        llm.sleep(3)
    with pytest.raises(OptionError, match="tags must be a list"):
        llm.wake_up("weights")
    llm.update_weights({NORM: llama.new[NORM]})
    with pytest.raises(OptionError, match="update_weights has replaced"):
        llm.save(tmp_path / "artifact")
    with DemoLLM(model=llama.old_folder, **cached) as demo, pytest.raises(OptionError, match="DemoLLM cannot"):
        demo.update_weights(llama.new)


def test_a_trainer_may_overwrite_the_checkpoint(llama, cached, fresh, tmp_path):
    folder = shutil.copytree(llama.old_folder, tmp_path / "model")
    with LLM(folder, **cached) as llm:
        llama.module.save_pretrained(folder)
        with pytest.raises(CheckpointError, match=r"lacks weights that are fused .*has changed"):
            llm.update_weights({Q_PROJ: llama.new[Q_PROJ]})
        assert answers(llm) == fresh(llama.old_folder)
        llm.sleep(2)
        llm.wake_up()
        assert "level 2 has freed" in llm.refusal
        llm.update_weights(llama.new)
        assert answers(llm) == fresh(llama.new_folder)


def test_the_logprobs_of_a_rollout_are_those_of_a_later_scoring_pass(llm, llama):
    llm.update_weights(llama.new)
    params = {"max_tokens": 40, "n": 4, "temperature": 1.0, "seed": 0, "logprobs": 0}
    rollouts = tiny.generate(llm, tiny.prompts(3, 45, 70), **params)
    llm.sleep(2)
    llm.update_weights(llama.new)
    llm.wake_up()
    for rollout in rollouts:
        for output in rollout.outputs:
            scored = tiny.generate(llm, rollout.prompt_token_ids + output.token_ids, max_tokens=1, prompt_logprobs=0)
            steps = scored.outputs[0].prompt_logprobs[-output.length - 1 : -1]
            logprobs = [step[token].logprob for step, token in zip(steps, output.token_ids, strict=True)]
            assert logprobs == tiny.chosen_logprobs(output)


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("start", ["snapshot", *(pytest.param(x, marks=heavy) for x in ("mapped", "evicted"))])
def test_an_update_after_a_warm_start_leaves_the_compile_cache_alone(llama, warm, fresh, start):
    LLM(llama.old_folder, **warm).shutdown()
    options = warm | ({"max_batch_size": 7} if start == "mapped" else {})
    with LLM(llama.old_folder, **options) as llm, LLM(llama.old_folder, **warm) as bystander:
        assert ("snapshot" in llm.report.seconds) == (start != "mapped")
        if start == "evicted":
            shutil.rmtree(warm["cache_dir"])
        files = files_of(warm["cache_dir"])
        llm.update_weights({Q_PROJ: llama.new[Q_PROJ]})
        assert answers(llm) == fresh(llama.save(llama.old | {Q_PROJ: llama.new[Q_PROJ]}))
        llm.sleep(2)
        llm.update_weights(llama.new)
        llm.wake_up()
        assert answers(llm) == fresh(llama.new_folder)
        assert answers(bystander) == fresh(llama.old_folder)
    assert start == "evicted" or files_of(warm["cache_dir"]) == files
    with LLM(llama.old_folder, **warm) as llm:
        assert answers(llm) == fresh(llama.old_folder)


@heavy
def test_an_update_waits_until_the_checkpoints_packed_weights_are_stored(llama, warm, fresh, monkeypatch):
    may_write = threading.Event()

    def write_late(folder, matrices):
        may_write.wait()
        packed_weights.write_packed(folder, matrices)

    monkeypatch.setattr(compile_cache, "LARGE_BYTES", 0)
    monkeypatch.setattr(packed_entry, "write_packed", write_late)
    with LLM(llama.old_folder, **warm) as llm, ThreadPoolExecutor(1) as pool:
        update = pool.submit(llm.update_weights, llama.new)
        with pytest.raises(TimeoutError):
            update.result(0.5)
        may_write.set()
        update.result()
    with LLM(llama.old_folder, **warm) as llm:
        assert "snapshot" in llm.report.seconds
        assert answers(llm) == fresh(llama.old_folder)


MOE = {"num_local_experts": 4, "num_hidden_layers": 1}
MAMBA = {"state_size": 8, "num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("family", "fields", "options"),
    [
        ("llama", {"num_hidden_layers": 1}, {"quantize": "int8"}),
        pytest.param("llama", {"num_hidden_layers": 1}, {"mode": "transformers"}, marks=heavy),
        # Its rates are folded from a weight, and its states are cached.
        pytest.param("mamba", MAMBA, {}, marks=zoo_models.needs_state_functions),
        pytest.param("mixtral", MOE, {}, marks=heavy),  # Its checkpoint has a tensor for each expert.
        pytest.param("mixtral", MOE, {"quantize": "int8"}, marks=heavy),
        pytest.param("gemma2", {}, {"dtype": "float16"}, marks=heavy),  # Its norms add 1 to their weights.
        pytest.param("gpt2", {}, {}, marks=heavy),  # Its matrices are transposed, and its positions are a weight.
        pytest.param("gpt2", {}, {"quantize": "int8"}, marks=heavy),
        pytest.param("llama3", {}, {"enable_lora": True}, marks=heavy),
        pytest.param("llama3", {}, {"compile_backend": "torch-simple", "quantize": "int8"}, marks=heavy),
        pytest.param("llama", {}, {"speculative_config": {"decoding_type": "NGram", "max_draft_len": 3}}, marks=heavy),
        pytest.param("llama3", {}, {"world_size": 2}, marks=heavy),
        pytest.param("mixtral", MOE, {"world_size": 2, "quantize": "int8"}, marks=heavy),
        pytest.param("llama", {}, {"data_parallel_size": 2, "quantize": "int8"}, marks=heavy),
        pytest.param("llama", {}, {"data_parallel_size": 2, "world_size": 2}, marks=heavy),
    ],
    ids=str,
)
def test_every_kind_of_deployment(tmp_path, cached, family, fields, options):
    versions = Versions(tmp_path, family, torch.bfloat16, **fields)
    with LLM(versions.new_folder, **cached | options) as llm:
        new = answers(llm)
    with LLM(versions.old_folder, **cached | options) as llm:
        old = answers(llm)
        llm.sleep(2)
        llm.wake_up()
        assert answers(llm) == old != new
        llm.update_weights(versions.new)
        assert answers(llm) == answers(llm) == new  # With two replicas, each has a turn.
        llm.sleep(1)
        llm.update_weights(load_file(versions.old_folder / "model.safetensors"))
        llm.wake_up()
        assert answers(llm) == old


@heavy
@pytest.mark.parametrize("is_artifact", [False, True])
def test_int4_keeps_the_input_scales_of_its_start(llama, cached, tmp_path, monkeypatch, is_artifact):
    monkeypatch.setattr("autodeploy.loader.calibration.input_scales_for", lambda x: torch.linspace(0.5, 2, len(x)))
    with LLM(llama.new_folder, quantize="int4") as llm:
        new = answers(llm)
    with LLM(llama.old_folder, quantize="int4") as llm:
        assert isinstance(llm._source.read(Q_PROJ), QuantizedWeight)
        artifact = llm.save(tmp_path / "artifact")
    with LLM(artifact) if is_artifact else LLM(llama.old_folder, quantize="int4") as llm:
        llm.update_weights({Q_PROJ: llama.new[Q_PROJ]})
        llm.update_weights(llama.new)
        assert answers(llm) == new
        with pytest.raises(OptionError, match="too large to quantize"):
            llm.update_weights({Q_PROJ: llama.new[Q_PROJ] * 1e20})


@heavy
def test_float32_is_not_rounded_behind_the_users_back(llama):
    with LLM(llama.old_folder, dtype="float32") as llm:
        llm.update_weights({name: tensor.float() for name, tensor in llama.new.items()})
        with pytest.raises(OptionError, match="would be rounded to the checkpoint's bfloat16"):
            llm.update_weights({Q_PROJ: llama.new[Q_PROJ].float() * 1.001})


@heavy
def test_sleep_returns_the_memory(tmp_path):
    def resident():
        return psutil.Process().memory_info().rss

    versions = Versions(tmp_path, "llama", torch.float32, hidden_size=768, intermediate_size=4096, head_dim=512)
    with LLM(versions.old_folder, max_batch_size=16) as llm:
        tiny.generate(llm, tiny.prompts(*[380] * 16), max_tokens=1)
        llm.update_weights(changed(versions.old))
        tiny.generate(llm, tiny.prompts(*[380] * 16), max_tokens=1)
        awake = resident()
        llm.sleep(1)
        dozing = resident()
        llm.sleep(2)
        assert awake - dozing > 0.9 * 16 * 380 * llm.report.memory["kv_cache"] / llm.report.kv_cache_tokens
        assert dozing - resident() > 0.9 * llm.report.memory["weights"]


@heavy
@pytest.mark.parametrize("mode", ["graph", "transformers"])
def test_a_vision_encoder_is_updated_too(tmp_path, mode):
    tiny_vision.save(tmp_path / "old", "llava")
    old = load_file(tmp_path / "old/model.safetensors")
    new = changed(old)
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    save_file(new, tmp_path / "new/model.safetensors", {"format": "pt"})
    prompts = [tiny_vision.chat(tiny_vision.make_image(0), "What is it?")]
    with LLM(tmp_path / "new", mode=mode) as llm:
        expected = answers(llm, prompts)
    with LLM(tmp_path / "old", mode=mode) as llm:
        before = answers(llm, prompts)
        llm.update_weights({key: tensor for key, tensor in new.items() if "projector" in key})
        assert answers(llm, prompts) not in (before, expected)
        llm.sleep(2)
        llm.update_weights(new)
        llm.wake_up()
        assert answers(llm, prompts) == expected
        if mode == "graph":  # An encoder that stays as it is, is not loaded again.
            llm._executor._calls.put(lambda engine: setattr(engine.runner.vision_encoder, "load_again", None))
        llm.update_weights(new)
        assert answers(llm, prompts) == expected


@heavy
def test_lora_applies_to_the_new_weights_and_dora_is_refused(llama, tmp_path):
    def answer(llm, request):
        params = SamplingParams(max_tokens=3, logprobs=2, ignore_eos=True)
        return llm.generate([5, 6], params, use_tqdm=False, lora_request=request).outputs

    lora = LoRARequest("lora", 1, adapters.save(tmp_path / "lora", llama.old_folder))
    dora = LoRARequest("dora", 2, adapters.save(tmp_path / "dora", llama.old_folder, use_dora=True))
    with LLM(llama.new_folder, enable_lora=True) as llm:
        expected = answer(llm, lora)
    with LLM(llama.old_folder, enable_lora=True) as llm:
        assert answer(llm, dora) != answer(llm, lora) != expected
        llm.sleep(2)
        llm.update_weights(llama.new)
        llm.wake_up()
        assert answer(llm, lora) == expected
        with pytest.raises(RequestError, match="DoRA adapter, whose norms"):
            answer(llm, dora)


@heavy
def test_dora_is_refused_if_the_weights_change_while_its_request_is_prepared(llama, tmp_path, monkeypatch):
    dora = LoRARequest("dora", 1, adapters.save(tmp_path, llama.old_folder, use_dora=True))
    with LLM(llama.old_folder, enable_lora=True) as llm:
        submit = llm._executor.submit
        monkeypatch.setattr(llm._executor, "submit", lambda requests: [llm.update_weights(llama.new), submit(requests)])
        with pytest.raises(RequestError, match="DoRA adapter, whose norms"):
            llm.generate_async([5, 6], SamplingParams(max_tokens=3), dora)


@heavy
def test_a_checkpoint_that_came_quantized_sleeps_but_takes_only_its_floats():
    with LLM(ROOT / "tests/data/quantized/gptq-4", skip_tokenizer_init=True) as llm:
        prompts = [[1, 2, 3]]
        before = answers(llm, prompts)
        with pytest.raises(OptionError, match=r"came quantized \(gptq\)"):
            llm.update_weights({Q_PROJ: llm._source.read_original(Q_PROJ)})
        llm.sleep(2)
        llm.wake_up()
        assert answers(llm, prompts) == before
        llm.update_weights({NORM: 2 * llm._source.read_original(NORM)})
        assert answers(llm, prompts) != before


@heavy
def test_the_example_of_grpo_raises_the_reward(llama, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["grpo.py", str(llama.old_folder), "--steps=8", "--learning-rate=0.02"])
    main = runpy.run_path(str(EXAMPLES / "grpo.py"))["main"]
    main.__globals__["reward"] = lambda output: -output.length / 24  # A random model never says "the".
    main()
    lines = [line for line in capsys.readouterr().out.split("\n") if line.startswith("After ")]
    rewards = [float(line.partition(" is ")[2].partition(":")[0]) for line in lines]
    assert len(rewards) == 9
    assert rewards[-1] > rewards[0] + 0.5


@heavy
def test_a_draft_head_that_shares_the_targets_weights_changes_no_answer(tmp_path):
    target = draft_heads.EAGLE3 / "target"
    new = changed(load_file(target / "model.safetensors"))
    shutil.copytree(target, tmp_path, dirs_exist_ok=True)
    save_file(new, tmp_path / "model.safetensors", {"format": "pt"})
    prompts = [list(range(40))]
    with LLM(tmp_path, skip_tokenizer_init=True) as llm:
        expected = answers(llm, prompts)
    with draft_heads.drafting(
        target, draft_heads.eagle3(draft_heads.EAGLE3 / "llama"), skip_tokenizer_init=True
    ) as llm:
        assert answers(llm, prompts) != expected
        llm.sleep(2)
        llm.update_weights(new)
        llm.wake_up()
        assert answers(llm, prompts) == expected


@heavy
def test_a_classifier_is_updated_with_its_head(tmp_path):
    config = BertConfig(vocab_size=tiny.VOCAB, intermediate_size=64, num_labels=3, **tiny.SIZES)
    for seed, name in enumerate(["old", "new"]):
        torch.manual_seed(seed)
        module = BertForSequenceClassification(config)
        module.save_pretrained(tmp_path / name)
        tiny.tokenizer().save_pretrained(tmp_path / name)
    with LLM(tmp_path / "new") as llm:
        expected = repr(llm.classify("Some text"))
    with LLM(tmp_path / "old") as llm:
        assert repr(llm.classify("Some text")) != expected
        llm.sleep(2)
        llm.update_weights(module.state_dict())
        llm.wake_up()
        assert repr(llm.classify("Some text")) == expected
