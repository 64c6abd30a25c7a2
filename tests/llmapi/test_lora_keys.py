"""Adapters that have other names for the model's layers, or parts that change nothing, against PEFT."""

import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForMaskedLM

from autodeploy import LLM, CheckpointError, LoRARequest, SamplingParams
from tests.llmapi import test_plain_encoders
from tests.support import adapters, tiny, tiny_vision

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PARAMS = SamplingParams(max_tokens=4, logprobs=3, ignore_eos=True)
QWEN3_5_TEXT = tiny_vision.TEXT | {
    "head_dim": 24,
    "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 1, 1]},
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}


def train(folder, module, is_trained=lambda name: "lora_" in name, save_embedding_layers="auto", **config):
    """Saves an adapter of which only some tensors have moved from their start, and returns PEFT's model."""
    torch.manual_seed(0)
    model = peft.get_peft_model(module, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | config))
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and is_trained(name):
            parameter.data += torch.randn_like(parameter) * 0.1
    model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return model.eval()


def assert_as_peft(llm, folder, expected):
    result = llm.generate(tiny.prompts(20)[0], PARAMS, use_tqdm=False, lora_request=LoRARequest("a", 1, folder))
    tiny.assert_follows(expected, result, 1e-3)


def rename(folder, old, new):
    file = folder / "adapter_model.safetensors"
    tensors = load_file(file)
    assert any(old in key for key in tensors)
    save_file({key.replace(old, new): tensor.clone() for key, tensor in tensors.items()}, file)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("base"), "llama", attention_bias=True)


@pytest.fixture(scope="module")
def adapted(base):
    with LLM(base, lora_config={"max_cpu_gb": 1e-4}) as llm:
        yield llm


def is_query(name):
    return "q_proj.lora_" in name and not name.endswith(".bias")


@pytest.mark.parametrize(
    "config",
    [
        {"save_embedding_layers": True},
        {"modules_to_save": ["norm", "lm_head"], "save_embedding_layers": True},
        {"modules_to_save": ["no_such_head"]},
        {"target_modules": ["embed_tokens", "q_proj"]},
        {"bias": "all"},
        {"bias": "lora_only"},
        {"lora_bias": True, "target_modules": ["q_proj"]},
    ],
    ids=str,
)
def test_parts_that_were_not_trained_are_no_reason_to_refuse(adapted, base, tmp_path, config):
    expected = train(tmp_path, tiny.reference(base), is_query, **config)
    assert_as_peft(adapted, tmp_path, expected)


@pytest.mark.parametrize(("config", "key"), [({"modules_to_save": ["norm"]}, "model.norm"), ({"bias": "all"}, "bias")])
def test_a_part_that_was_trained_ever_so_little_is_refused(adapted, base, tmp_path, config, key):
    train(tmp_path, tiny.reference(base), is_query, **config)
    file = tmp_path / "adapter_model.safetensors"
    save_file({name: x * 1.001 if key in name else x.clone() for name, x in load_file(file).items()}, file)
    with pytest.raises(CheckpointError, match=f"replaces the weights.*{next(iter(config))}"):
        adapted.load_adapter("a", tmp_path)


def test_an_adapter_of_the_model_without_its_head(adapted, base, tmp_path):
    expected = tiny.reference(base)
    train(tmp_path, expected.model, rank_pattern={r"^layers\.0\.mlp\.up_proj": 2})
    assert_as_peft(adapted, tmp_path, expected)


def test_the_cache_is_bounded_in_bytes_and_keeps_an_adapter_of_any_size(adapted, base, tmp_path):
    small = adapters.save(tmp_path / "small", base)  # 32 kB, in a cache of 100.
    paths = [str(shutil.copytree(small, tmp_path / str(number))) for number in range(4)]
    for path in paths:
        adapted.load_adapter("a", path)
    assert set(adapted._adapters._cache) == set(paths[1:])
    large = adapted.load_adapter("a", adapters.save(tmp_path / "large", base, r=16))
    assert set(adapted._adapters._cache) == {large.path}


@pytest.mark.heavy
def test_qwen3_5_takes_adapters_of_its_text_class_and_of_its_image_class(tmp_path, monkeypatch):
    fields, *processing = tiny_vision.FAMILIES["qwen3_vl"]
    tower = {name: value for name, value in fields["vision_config"].items() if "deepstack" not in name}
    fields = fields | {"text_config": QWEN3_5_TEXT, "vision_config": tower}
    monkeypatch.setitem(tiny_vision.FAMILIES, "qwen3_5", (fields, *processing))
    folder = tiny_vision.save(tmp_path / "base", "qwen3_5")

    def load(auto_class):
        return auto_class.from_pretrained(folder, attn_implementation="eager")

    of_text = train(tmp_path / "text", load(AutoModelForCausalLM))
    on_texts = train(tmp_path / "on-texts", load(AutoModelForImageTextToText), lambda name: "visual" not in name)
    on_images = train(tmp_path / "on-images", load(AutoModelForImageTextToText))
    for origin in ("capture", "cache"):
        with LLM(folder, enable_lora=True, cache_dir=tmp_path / "cache", cache_max_gb=1) as llm:
            assert (llm.report.origin, llm.factory.auto_class) == (origin, "AutoModelForImageTextToText")
            assert_as_peft(llm, tmp_path / "text", of_text)
            assert_as_peft(llm, tmp_path / "on-texts", on_texts)
            with pytest.raises(CheckpointError, match=r"visual.* does not run as a plain linear layer"):
                llm.load_adapter("a", tmp_path / "on-images")
            llm.save(tmp_path / "artifact")
    with LLM(tmp_path / "artifact", enable_lora=True) as llm:
        assert_as_peft(llm, tmp_path / "text", of_text)
    with LLM(folder, enable_lora=True, model_factory="AutoModelForCausalLM") as llm:  # No image can reach the encoder.
        assert_as_peft(llm, tmp_path / "on-images", on_images)


@pytest.mark.heavy
def test_the_names_of_an_earlier_release_of_transformers(tmp_path):
    folder = tiny_vision.save(tmp_path / "base", "llava")
    module = AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")
    expected = train(tmp_path / "old", module, lambda name: "language_model" in name, use_dora=True)
    alone = shutil.copytree(tmp_path / "old", tmp_path / "alone")
    rename(tmp_path / "old", "model.language_model.", "language_model.model.")
    rename(tmp_path / "old", "model.model.vision_tower.", "model.vision_tower.vision_model.")
    rename(alone, "language_model.", "")  # As for the language model that this one was made from.
    with LLM(folder, enable_lora=True) as llm:
        assert_as_peft(llm, tmp_path / "old", expected)
        with pytest.raises(CheckpointError, match="another model"):
            llm.load_adapter("a", alone)


@pytest.mark.heavy
def test_an_encoder_takes_an_adapter_that_was_trained_with_its_head(tmp_path):
    folder = test_plain_encoders.save(tmp_path / "base", AutoModelForMaskedLM, "bert")
    trained = train(tmp_path / "lora", AutoModelForMaskedLM.from_pretrained(folder), target_modules=["query", "dense"])
    (prompt,) = tiny.prompts(20)
    expected = trained(input_ids=torch.tensor([prompt]), output_hidden_states=True).hidden_states[-1][0].mean(0)
    with LLM(folder, enable_lora=True) as llm:
        vector = llm.embed(prompt, lora_request=LoRARequest("a", 1, tmp_path / "lora"))
    torch.testing.assert_close(vector, expected.detach(), atol=1e-4, rtol=0)
