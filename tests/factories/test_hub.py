"""What is downloaded from the Hub, what is refused before that, and what works from transformers' cache."""

import json
import shutil

import pytest
from huggingface_hub import constants, snapshot_download
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoTokenizer

from autodeploy import LLM, CheckpointError, DeploymentError, LlmArgs, OptionError
from autodeploy.loader.opening import check_before_download
from tests.factories.test_checkpoints import assert_same_weights, edit_config, open_model, to_bin
from tests.support import tiny, tiny_vision
from tests.support.mock_hub import mock_hub

NAME = "owner/model"
DRAFT_TYPO = {"decoding_type": "DraftTarget", "max_draft_len": 2, "speculative_model": "owner/typo"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub(tmp_path, tmp_path / "cache", monkeypatch) as server:
        yield server


@pytest.fixture
def sharded(reference, tmp_path):
    reference.save_pretrained(tmp_path / "model", max_shard_size="100KB")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def downloaded_weights(hub):
    return [name for name in hub.downloads if name.endswith((".safetensors", ".bin", ".gguf", ".onnx"))]


def test_named_templates_are_downloaded_and_other_subfolders_are_not(hub, editable_checkpoint):
    for name in ("additional_chat_templates/tool_use.jinja", "original/params.json"):
        (editable_checkpoint / name).parent.mkdir()
        (editable_checkpoint / name).write_text("With tools.")
    tokenizer = LlmArgs(model=NAME).create_factory().init_tokenizer()
    assert tokenizer.chat_template == {"default": tiny.TEMPLATE, "tool_use": "With tools."}
    assert "original/params.json" not in hub.downloads
    assert tokenizer.chat_template == AutoTokenizer.from_pretrained(NAME).chat_template


@pytest.mark.parametrize("revision", [None, "c" * 40])
def test_offline_what_transformers_has_cached_is_enough(hub, sharded, reference, monkeypatch, revision):
    for name in ("LICENSE.txt", "trainer_state.json"):
        (sharded / name).write_text("{}")
    AutoModelForCausalLM.from_pretrained(NAME)
    AutoTokenizer.from_pretrained(NAME)
    assert "LICENSE.txt" not in hub.downloads
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    factory = LlmArgs(model=NAME, revision=revision).create_factory()
    assert factory.init_tokenizer().chat_template == tiny.TEMPLATE
    assert_same_weights(factory.open_model(), reference)


def test_the_cache_is_used_when_the_hub_is_down(hub, sharded, reference):
    (sharded / "LICENSE.txt").write_text("")
    AutoModelForCausalLM.from_pretrained(NAME)
    hub.shutdown()
    hub.server_close()
    assert_same_weights(open_model(NAME), reference)


def test_offline_weights_that_are_not_cached_are_an_error(hub, sharded, monkeypatch):
    snapshot_download(NAME, allow_patterns=["*.json", "model-00001*"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match=r"not in the cache|The shard .* is missing"):
        open_model(NAME)


def test_a_single_file_is_preferred_to_an_index_beside_it(hub, sharded, tmp_path):
    shutil.copy(tiny.save(tmp_path / "other", mlp_bias=True) / "model.safetensors", sharded)
    edit_config(sharded, mlp_bias=True)
    model = open_model(NAME)
    assert downloaded_weights(hub) == ["model.safetensors"]
    assert_same_weights(model, tiny.reference(NAME))


def test_bin_shards_are_downloaded_if_there_is_nothing_else(hub, editable_checkpoint, reference):
    to_bin(editable_checkpoint, 2)
    assert_same_weights(open_model(NAME), reference)


@pytest.mark.parametrize(
    ("fields", "options", "error", "reason"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, {}, CheckpointError, r"quantized \(hqq\)"),
        ({"quantization_config": {"load_in_4bit": True}}, {}, CheckpointError, "bitsandbytes"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 5}}, {}, CheckpointError, "bits is 5"),
        ({"quantization_config": {"quant_method": "fp8"}}, {"quantize": "int8"}, OptionError, "already quantized"),
        ({"model_type": "no_such_type"}, {}, CheckpointError, "no_such_type"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, {}, OptionError, "trust_remote_code"),
        ({}, {"model_kwargs": {"num_hiden_layers": 1}}, OptionError, "Did you mean 'num_hidden_layers'"),
        ({}, {"model_kwargs": {"hidden_act": "sillu"}}, DeploymentError, "sillu"),
        ({}, {"max_seq_len": 401}, OptionError, "exceeds the 400"),
        ({}, {"tokenizer": "owner/typo"}, CheckpointError, "owner/typo"),
        ({}, {"speculative_config": DRAFT_TYPO}, CheckpointError, "speculative_model cannot be used.*owner/typo"),
    ],
)
def test_what_the_config_rules_out_costs_no_download(hub, editable_checkpoint, fields, options, error, reason):
    edit_config(editable_checkpoint, **fields)
    with pytest.raises(error, match=reason):
        LLM(NAME, **options)
    assert not downloaded_weights(hub)


def test_the_options_of_a_vision_language_model_are_checked_before_its_download(hub, tmp_path):
    tiny_vision.save(tmp_path / "model", "gemma3")
    for options, reason in (({"max_seq_len": 10**7}, "exceeds the"), ({"quantize": "gptq"}, "holds floats")):
        with pytest.raises(OptionError, match=reason):
            check_before_download(LlmArgs(model=NAME, **options))
    check_before_download(LlmArgs(model=NAME))
    assert not downloaded_weights(hub)


def test_modules_that_cannot_embed_cost_no_download(hub, editable_checkpoint):
    (editable_checkpoint / "modules.json").write_text('[{"type": "Router", "path": ""}]')
    with pytest.raises(CheckpointError, match="its modules are Router"):
        LLM(NAME)
    assert not downloaded_weights(hub)


def test_quantization_that_is_recorded_beside_the_config_costs_no_download(hub, editable_checkpoint):
    (editable_checkpoint / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    with pytest.raises(CheckpointError, match=r"modelopt.*W4A8_AWQ"):
        LLM(NAME)
    assert not downloaded_weights(hub)


@pytest.mark.parametrize(
    ("model_type", "architecture", "kind"),
    [
        ("whisper", "WhisperForConditionalGeneration", "an encoder-decoder model for speech"),
        ("t5", "T5ForConditionalGeneration", "an encoder-decoder model"),
        ("bart", "BartForConditionalGeneration", "an encoder-decoder model"),
        ("wav2vec2", "Wav2Vec2ForCTC", "a speech or audio model"),
        ("moshi", "MoshiForConditionalGeneration", "a speech or audio model"),
        ("vit", "ViTForImageClassification", "a vision model"),
        ("dinov2", "Dinov2Model", "a vision model"),
        ("clip", "CLIPModel", "a vision model"),
        ("bart", "BartForSequenceClassification", "an encoder-decoder model"),
        ("wav2vec2", "Wav2Vec2ForSequenceClassification", "a speech or audio model"),
        ("llama", "LlamaForQuestionAnswering", "a model with a head for question answering"),
        ("qwen2", "Qwen2ForRewardModel", "a model with a head for reward"),
    ],
)
def test_a_kind_of_model_that_cannot_run_is_named(hub, tmp_path, model_type, architecture, kind):
    CONFIG_MAPPING[model_type](architectures=[architecture]).save_pretrained(tmp_path / "model")
    (tmp_path / "model" / "model.safetensors").write_text("Never read.")
    for name in (NAME, tmp_path / "model"):
        for options in ({}, {"model_factory": "AutoModelForCausalLM"}, {"skip_tokenizer_init": True}):
            with pytest.raises(CheckpointError, match=f"is {kind}.*{architecture}"):
                LLM(name, **options)
    assert not downloaded_weights(hub)


def test_an_encoder_does_not_generate(tmp_path):
    CONFIG_MAPPING["bert"](architectures=["BertForMaskedLM"]).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="an encoder-only model"):
        LLM(tmp_path, model_factory="AutoModelForCausalLM")


def test_model_kwargs_can_say_that_a_classifier_is_to_generate(editable_checkpoint, reference):
    edit_config(editable_checkpoint, architectures=["LlamaForSequenceClassification"])
    model = open_model(editable_checkpoint, model_kwargs={"architectures": ["LlamaForCausalLM"]})
    assert_same_weights(model, reference)


@pytest.mark.parametrize(
    ("files", "kind"),
    [
        ({"model-Q4_K_M.gguf": ""}, "GGUF"),
        ({"model-Q4_K_M.gguf": "", "config.json": {"model_type": "llama"}}, "GGUF"),
        ({"model.onnx": "", "config.json": {"model_type": "gpt2"}}, "ONNX"),
        ({"model_index.json": {}}, "diffusion"),
        ({"config.json": {"_diffusers_version": "0.30"}}, "diffusion"),
        ({"config.json": {"architecture": "resnet18", "pretrained_cfg": {}}}, "a vision model"),
        ({"adapter_config.json": {}, "adapter_model.safetensors": ""}, "is an adapter"),
    ],
)
def test_another_format_is_named(hub, tmp_path, files, kind):
    (tmp_path / "model").mkdir()
    for file, content in files.items():
        (tmp_path / "model" / file).write_text(json.dumps(content))
    for name in (NAME, tmp_path / "model"):
        with pytest.raises(CheckpointError, match=kind):
            LLM(name)
    assert not downloaded_weights(hub)
