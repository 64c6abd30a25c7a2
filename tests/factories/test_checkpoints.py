"""Checkpoints in floats: their file formats, damaged ones, the Hub and overrides of their config."""

import json
import os
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from safetensors.torch import load_file, save_file

from autodeploy import LLM, CheckpointError, DeploymentError, LlmArgs, OptionError
from autodeploy.store import hub
from tests.support import tiny


def open_model(folder, **options):
    return LlmArgs(model=folder, **options).create_factory().open_model()


def assert_same_weights(model, expected):
    assert all(model.read(name).equal(weight) for name, weight in expected.state_dict().items())


def edit_config(folder, **fields):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))


def to_bin(folder, shards):
    weights = load_file(folder / "model.safetensors")
    names = {key: "pytorch_model.bin" if shards == 1 else f"part-{n % shards}.bin" for n, key in enumerate(weights)}
    for file in set(names.values()):
        torch.save({key: weights[key].clone() for key in names if names[key] == file}, folder / file)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": names}))
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize("shards", [1, 3])
def test_bin_weights(editable_checkpoint, reference, shards):
    to_bin(editable_checkpoint, shards)
    (editable_checkpoint / "model.safetensors.index.json").write_text(
        '{"weight_map": {"a": "not-fetched.safetensors"}}'
    )
    assert_same_weights(open_model(editable_checkpoint), reference)


def test_sharded_safetensors_and_a_missing_shard(reference, tmp_path):
    reference.save_pretrained(tmp_path, max_shard_size="100KB")
    assert_same_weights(open_model(tmp_path), reference)
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(CheckpointError, match=f"{shard.name}' is missing"):
        open_model(tmp_path)


def test_keys_that_transformers_converts_on_load(tmp_path):
    tiny.save(tmp_path, "mixtral", num_local_experts=11)
    assert_same_weights(open_model(tmp_path), tiny.reference(tmp_path))


def test_a_head_is_tied_only_if_the_config_says_so(editable_checkpoint):
    assert "lm_head.weight" not in load_file(editable_checkpoint / "model.safetensors")
    edit_config(editable_checkpoint, tie_word_embeddings=False)
    with pytest.raises(CheckpointError, match=r"lacks 1 of the weights.*lm_head.weight"):
        LLM(editable_checkpoint)


def test_a_stored_head_that_differs_wins_over_the_tie_as_in_transformers(tmp_path):
    edit_config(tiny.save(tmp_path, tie_word_embeddings=False), tie_word_embeddings=True)
    with LLM(tmp_path) as llm:
        tiny.assert_follows(tiny.reference(tmp_path), tiny.generate(llm, [1, 2], max_tokens=3, logprobs=5), 1e-3)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-200])


def replace_weight(folder, change):
    weights = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    weights["model.norm.weight"] = change(weights["model.norm.weight"])
    save_file(weights, folder / "model.safetensors")


DAMAGE = {
    r"model\.safetensors' is damaged": lambda folder: truncate(folder / "model.safetensors"),
    r"safetensors' is damaged \(": lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs"),
    r"pytorch_model\.bin' is damaged": lambda folder: (to_bin(folder, 1), truncate(folder / "pytorch_model.bin")),
    r"has no model\.safetensors": lambda folder: (folder / "model.safetensors").unlink(),
    r"config\.json' is missing": lambda folder: (folder / "config.json").unlink(),
    r"/config\.json' is damaged": lambda folder: truncate(folder / "config.json"),
    r"generation_config\.json' is damaged": lambda folder: (folder / "generation_config.json").write_text("{"),
    r"tokenizer\.json' is damaged": lambda folder: truncate(folder / "tokenizer.json"),
    r"skip_tokenizer_init": lambda folder: [path.unlink() for path in folder.glob("tokenizer*")],
    r"gate_proj\.weight has the shape \[100, 72\]": lambda folder: edit_config(folder, intermediate_size=64),
    r"cannot use.*no_such_type": lambda folder: edit_config(folder, model_type="no_such_type"),
    r"quantized \(fp8\), but no": lambda folder: edit_config(folder, quantization_config={"quant_method": "fp8"}),
    r"weights are probably damaged": lambda folder: replace_weight(folder, lambda weight: weight * torch.nan),
    r"norm\.weight in .* is quantized": lambda folder: replace_weight(folder, lambda weight: weight.to(torch.int8)),
    r"eos_token_id is '</s>'": lambda folder: (folder / "generation_config.json").write_text(
        '{"eos_token_id": "</s>"}'
    ),
}


@pytest.mark.parametrize("reason", DAMAGE)
def test_a_damaged_checkpoint_gives_one_line_that_names_the_cause(editable_checkpoint, reason):
    DAMAGE[reason](editable_checkpoint)
    with pytest.raises((CheckpointError, DeploymentError), match=reason) as caught:
        LLM(editable_checkpoint)
    assert "\n" not in str(caught.value)


def test_a_bin_file_runs_no_code(editable_checkpoint, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    to_bin(editable_checkpoint, 1)
    torch.save({"weight": MakesAFolder()}, editable_checkpoint / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="damaged"):
        open_model(editable_checkpoint)
    assert not (tmp_path / "made").exists()


def test_a_checkpoints_own_code_runs_only_when_trusted(editable_checkpoint, tmp_path):
    (editable_checkpoint / "own.py").write_text(
        f"import pathlib\nimport transformers\npathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    edit_config(
        editable_checkpoint,
        model_type="own",
        auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
    )
    with pytest.raises(OptionError, match="trust_remote_code=True"):
        LLM(editable_checkpoint)
    assert not (tmp_path / "ran").exists()
    with LLM(editable_checkpoint, trust_remote_code=True) as llm:
        assert llm.report.verified
    assert (tmp_path / "ran").exists()


def test_model_kwargs_and_random_weights_need_only_a_config(tmp_path):
    tiny.save(tmp_path, "qwen3")
    (tmp_path / "model.safetensors").unlink()
    with LLM(tmp_path, skip_loading_weights=True, model_kwargs={"num_hidden_layers": 1, "vocab_size": 300}) as llm:
        assert tiny.generate(llm, [299]).outputs[0].length == 32
    assert (llm.report.matches["match_attention"], llm.factory.vocab_size_padded, llm.report.verified) == (1, 300, True)


def test_the_factory_can_also_load_the_plain_module(checkpoint, reference):
    factory = LlmArgs(model=checkpoint).create_factory()
    module = factory.build_model("meta")
    assert all(parameter.is_meta for parameter in module.parameters())
    factory.load_or_random_init(module, "cpu")
    torch.testing.assert_close(tiny.logits_of(module, [1, 2, 3]), tiny.logits_of(reference, [1, 2, 3]))


@pytest.mark.parametrize("error", [GatedRepoError, RepositoryNotFoundError])
def test_a_gated_private_or_misspelt_name_gives_one_line_that_names_the_token(monkeypatch, error):
    def refuse(*args, **kwargs):
        raise error("401 Client Error.\n\nMore lines.", response=Mock(headers={}))

    monkeypatch.setattr(hub, "snapshot_download", refuse)
    with pytest.raises(CheckpointError, match=r"'owner/modle'.*spelling.*HF_TOKEN[^\n]*$"):
        LLM("owner/modle")


def test_a_path_that_is_no_folder(checkpoint):
    with pytest.raises(CheckpointError, match="neither an existing folder"):
        LLM(checkpoint / "absent")
    with pytest.raises(CheckpointError, match="is a file"):
        LLM(checkpoint / "config.json")


OFFLINE = """
import socket, pytest
from autodeploy import LLM, CheckpointError
def refuse(*args): raise SystemExit("a network call")
socket.socket.connect = socket.getaddrinfo = refuse
assert LLM("owner/tiny").report.max_seq_len == 400
assert LLM("owner/tiny", revision="short").report.max_seq_len == 99
with pytest.raises(CheckpointError, match="not in the cache, and HF_HUB_OFFLINE"): LLM("owner/other")
"""


@pytest.mark.heavy
def test_offline_a_cached_name_loads_at_each_revision_without_the_network(tmp_path):
    repository = tmp_path / "models--owner--tiny"
    (repository / "refs").mkdir(parents=True)
    for name, commit, length in (("main", "a" * 40, 400), ("short", "b" * 40, 99)):
        (repository / "refs" / name).write_text(commit)
        tiny.save(repository / "snapshots" / commit, max_position_embeddings=length)
    to_bin(repository / "snapshots" / ("b" * 40), 1)
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    assert subprocess.run([sys.executable, "-c", OFFLINE], env=environment, check=False).returncode == 0


@pytest.mark.parametrize("older_file", [False, True])
@pytest.mark.parametrize(
    "overrides",
    [{"rope_parameters": {"factor": 2.0, "rope_theta": 5.0}}, {"rope_scaling": {"factor": 2.0}, "rope_theta": 5.0}],
)
def test_rope_overrides_apply_in_either_spelling(editable_checkpoint, older_file, overrides):
    rope = {"rope_type": "linear", "factor": 8.0}
    older = {"rope_parameters": None, "rope_scaling": rope, "rope_theta": 9.0}
    edit_config(editable_checkpoint, **older if older_file else {"rope_parameters": rope | {"rope_theta": 9.0}})
    config = LlmArgs(model=editable_checkpoint, model_kwargs=overrides).create_factory().config
    assert config.rope_parameters.items() >= {"rope_type": "linear", "factor": 2.0, "rope_theta": 5.0}.items()


def test_derived_fields_follow_an_override_and_a_lost_override_is_rejected(tmp_path):
    def config(**overrides):
        return LlmArgs(model=tmp_path, model_kwargs=overrides).create_factory().config

    tiny.save(tmp_path, "qwen2")
    windowed = config(use_sliding_window=True, sliding_window=4, max_window_layers=1)
    assert windowed.layer_types == ["full_attention", "sliding_attention"]
    with pytest.raises(OptionError, match="sets sliding_window, but"):
        config(sliding_window=4)
