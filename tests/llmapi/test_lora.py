"""Adapters, against PEFT."""

import json
import shutil
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from autodeploy import LLM, CheckpointError, DemoLLM, LoRARequest, OptionError, RequestError, SamplingParams
from autodeploy.engine.request import Request
from autodeploy.executor.remote import RemoteExecutor
from autodeploy.ops.lora import Adapter
from tests.support import adapters, tiny
from tests.support.served_weights import with_served_weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

KINDS = {
    "plain": {},
    "some layers": {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1], "r": 70},
    "patterns": {"use_rslora": True, "rank_pattern": {"q_proj": 1, r"0\.mlp\..*": 9}, "alpha_pattern": {"k_proj": 20}},
    "dora": {"use_dora": True},
    "head": {"target_modules": ["lm_head", "o_proj"]},
}
PARAMS = SamplingParams(max_tokens=6, logprobs=3, ignore_eos=True)


@pytest.fixture(scope="module")
def loras(checkpoint, tmp_path_factory):
    folders = {
        name: adapters.save(tmp_path_factory.mktemp("lora"), checkpoint, seed, **config)
        for seed, (name, config) in enumerate(KINDS.items())
    }
    return {name: LoRARequest(name, number, folder) for number, (name, folder) in enumerate(folders.items())}


@pytest.fixture(scope="module")
def adapted(checkpoint):
    with LLM(checkpoint, lora_config={"max_loras": 3, "max_cpu_loras": 2}, max_num_tokens=48) as llm:
        yield llm


def assert_as_peft(llm, base, requests):
    """In one batch. All have the same prompt, so that blocks shared between adapters would show."""
    prompts = tiny.prompts(70) * len(requests) + tiny.prompts(*[4] * len(requests))
    results = llm.generate(prompts, PARAMS, use_tqdm=False, lora_request=requests * 2)
    for number, request in enumerate(requests):
        module = adapters.reference(base(), request and request.path)
        for result in results[number :: len(requests)]:
            tiny.assert_follows(module, result, 1e-3)
    assert len({tuple(tiny.chosen_logprobs(x.outputs[0])) for x in results}) == len(results)


def test_more_adapters_than_slots_share_batches_with_the_base_model(adapted, checkpoint, loras):
    adapted.get_stats(0)
    assert_as_peft(adapted, lambda: checkpoint, [None, *loras.values()])
    assert max(step["inflightBatchingStats"]["numScheduledRequests"] for step in adapted.get_stats()) >= 5
    assert len(adapted._adapters._cache) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"world_size": 2},
        pytest.param({"data_parallel_size": 2}, marks=pytest.mark.heavy),
        {"compile_backend": "torch-simple"},
        {"runtime": "demollm", "world_size": 0},
        {"quantize": "int4", "dtype": "float32"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_with_other_options(checkpoint, loras, options):
    with LLM(checkpoint, lora_config={"max_loras": 2}, **options) as llm:
        assert isinstance(llm, DemoLLM) == ("runtime" in options)
        base = (lambda: with_served_weights(llm, checkpoint)) if "quantize" in options else lambda: checkpoint
        names = ["plain", "patterns"] if "quantize" in options else ["plain", "head", "dora"]
        assert_as_peft(llm, base, [None, *map(loras.get, names)])


def test_an_adapter_travels_again_after_a_send_that_broke_off():
    control, adapter = Mock(failure=None), Adapter(b"digest", {"weight": None})
    executor, request = RemoteExecutor(control), Request(1, [1], PARAMS, 2, b"", False, print, adapter=adapter)
    control.broadcast_async.side_effect = [KeyboardInterrupt, None, None]
    with pytest.raises(KeyboardInterrupt):
        executor.submit([request])
    executor.submit([request, request])
    assert [bool(sent.adapter) for sent in control.broadcast_async.call_args.args[0].requests] == [True, False]


@pytest.mark.parametrize("family", ["gpt2", "phi3"])
def test_transposed_and_joined_weights(tmp_path, family):
    base = tiny.save(tmp_path / "base", family)
    request = LoRARequest("a", 1, adapters.save(tmp_path / "lora", base, use_dora=True))
    with LLM(base, enable_lora=True) as llm:
        assert_as_peft(llm, lambda: base, [None, request])


def test_adapters_load_change_and_unload_while_a_request_runs(adapted, checkpoint, loras, tmp_path):
    folder = shutil.copytree(loras["plain"].path, tmp_path / "lora")
    request = adapted.load_adapter("mine", folder)
    assert adapted.adapters == {"mine": request}
    running = adapted.generate_async([5, 6], SamplingParams(max_tokens=150, logprobs=1, ignore_eos=True), request)
    shutil.copytree(loras["dora"].path, folder, dirs_exist_ok=True)
    changed = adapted.generate([5, 6], PARAMS, use_tqdm=False, lora_request=LoRARequest("mine", 999))
    adapted.unload_adapter("mine")
    tiny.assert_follows(adapters.reference(checkpoint, loras["plain"].path), running.result(), 1e-3)
    tiny.assert_follows(adapters.reference(checkpoint, folder), changed, 1e-3)
    with pytest.raises(RequestError, match="'mine' is not known"):
        adapted.generate([5], lora_request=LoRARequest("mine", 999))
    with pytest.raises(OptionError, match="No adapter is loaded as 'mine'"):
        adapted.unload_adapter("mine")


def test_an_aborted_request_frees_its_slot(adapted, loras):
    long = SamplingParams(max_tokens=390, ignore_eos=True)
    results = [adapted.generate_async([5], long, request) for request in loras.values()]
    for result in reversed(results):
        result.abort()
    assert all(result.result().finished for result in results)
    assert len(adapted.generate([[5]] * 5, PARAMS, use_tqdm=False, lora_request=list(loras.values()))) == 5


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"target_modules": ["embed_tokens", "q_proj"]}, "embed_tokens"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
    ],
)
def test_what_peft_can_save_and_is_not_supported_is_refused(adapted, checkpoint, tmp_path, config, message):
    with pytest.raises(CheckpointError, match=message):
        adapted.load_adapter("a", adapters.save(tmp_path, checkpoint, **config))
    assert not adapted.adapters


Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"peft_type": "IA3"}, {}, "IA3"),
        ({"a_later_variant": {"x": 1}}, {}, "a_later_variant"),
        ({"r": 5}, {}, r"need .*\[5, "),
        ({"lora_alpha": "x"}, {}, "damaged"),
        ({"use_dora": True}, {}, "lora_magnitude_vector"),
        ({}, {f"{Q}.lora_A.weight": torch.ones(4, 80)}, r"\[4, 80\]"),
        ({}, {f"{Q}.lora_A.weight": torch.full((4, 72), torch.nan)}, "not finite"),
        ({}, {f"{Q}.base_layer.weight": torch.ones(72, 72)}, "replaces the weights"),
        ({}, {f"{Q.replace('0', '7')}.lora_A.weight": torch.ones(4, 72)}, "no layer model.layers.7"),
    ],
)
def test_a_bad_adapter_fails_its_own_request_alone(adapted, loras, tmp_path, config, tensors, message):
    folder = shutil.copytree(loras["plain"].path, tmp_path / "lora")
    settings, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | config))
    save_file({name: x.clone() for name, x in load_file(weights).items()} | tensors, weights)
    requests = [LoRARequest("bad", 50, folder), loras["plain"]]
    bad, good = adapted.generate([[1], [2]], PARAMS, use_tqdm=False, lora_request=requests, return_errors=True)
    assert good.outputs[0].length == 6
    with pytest.raises(RequestError, match=message):
        raise bad


def test_refusals_name_the_fix(llm, checkpoint, loras, tmp_path):
    with pytest.raises(RequestError, match="enable_lora=True"):
        llm.generate([1], lora_request=loras["plain"])
    with pytest.raises(OptionError, match="neither an existing folder"):
        LoRARequest("a", 1, tmp_path / "absent")
    with pytest.raises(OptionError, match="cannot honour enable_lora"):
        LLM(checkpoint, enable_lora=True, mode="transformers")


def test_the_start_checks_the_adapters_that_it_is_given(checkpoint, loras):
    with pytest.raises(OptionError, match=r"rank 70.*max_lora_rank"):
        LLM(checkpoint, lora_config={"lora_dir": [loras["some layers"].path], "max_lora_rank": 8})
