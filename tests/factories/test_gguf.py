"""Models in GGUF files. make_gguf.py wrote those in tests/data with llama.cpp's converter."""

import re
import sys
from pathlib import Path

import gguf
import numpy
import pytest
import torch
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import load_file
from transformers import Olmo3Config

from autodeploy import LLM, CheckpointError, LlmArgs, OptionError
from autodeploy.factories import rearrange
from autodeploy.factories.gguf.architectures import ARCHITECTURES
from autodeploy.factories.gguf.blocks import stored_tensor
from autodeploy.factories.gguf.file import GgufFile
from autodeploy.loader import packed_entry, snapshot_entry
from autodeploy.shim.openllm.store import Store
from tests.scripts.make_gguf import FOLDER, MODELS, PROMPT
from tests.support import gguf_models, tiny
from tests.support.jobs import succeeds
from tests.support.mock_hub import COMMIT, mock_hub

KEPT_TYPES = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"]
Q4_K_M = {"attn_v": "Q6_K", "ffn_down": "Q6_K", "ffn_down_exps": "Q6_K", "token_embd": "Q6_K"}
CHAT = {"messages": [{"role": "user", "content": "Grüß dich"}]}


def factory_of(model, **options):
    return LlmArgs(model=model, **options).create_factory()


def module_of(model):
    module = factory_of(model).load_model(torch.float32, torch.device("cpu"))
    module.set_experts_implementation("eager")
    return module


def edited(name, folder, metadata=None, tensors=None):
    """A copy of a converted file with some keys and tensors changed, or removed by None."""
    old_metadata, old_tensors = gguf_models.read(FOLDER / f"{name}.gguf")
    return gguf_models.write(folder / "model.gguf", old_metadata | (metadata or {}), old_tensors | (tensors or {}))


def answer(llm):
    return tiny.generate(llm, [CHAT], max_tokens=5, temperature=0, logprobs=2)[0]


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    return gguf_models.write(tmp_path_factory.mktemp("gguf") / "tiny-Q4_K_M.gguf", *gguf_models.llama("Q4_K", **Q4_K_M))


@pytest.mark.parametrize("name", MODELS)
def test_the_module_gives_the_logits_of_the_model_that_was_converted(name):
    if name == "olmo3" and "rope_type" in Olmo3Config().rope_parameters:
        with pytest.raises(CheckpointError, match="needs a later release of transformers"):
            module_of(FOLDER / "olmo3.gguf")
        return
    logits = tiny.logits_of(module_of(FOLDER / f"{name}.gguf"), PROMPT)[-4:]
    torch.testing.assert_close(logits, load_file(FOLDER / "logits.safetensors")[name], atol=2e-5, rtol=0)


def test_every_architecture_has_a_converted_file():
    assert {GgufFile([path]).architecture for path in FOLDER.glob("*.gguf")} == ARCHITECTURES.keys()


@pytest.mark.heavy
@pytest.mark.parametrize("name", MODELS)
def test_the_engine_runs_a_converted_file_to_its_full_length(name):
    path = FOLDER / f"{name}.gguf"
    with LLM(path, mode="graph", dtype="float32", skip_tokenizer_init=True) as llm:
        (result,) = tiny.generate(llm, [PROMPT], max_tokens=4, temperature=0, logprobs=2, detokenize=False)
        assert llm.report.max_seq_len == 256
    tiny.assert_follows(module_of(path), result, 2e-4)


@pytest.mark.parametrize(("name", "layers", "scalar"), [("gemma2", 46, 8), ("gemma2", 62, 4), ("gemma3", 62, 8)])
def test_the_largest_gemmas_scale_attention_by_their_hidden_size(tmp_path, name, layers, scalar):
    config = factory_of(edited(name, tmp_path, {f"{name}.block_count": layers})).config
    assert config.query_pre_attn_scalar == scalar


def test_gemma_2_has_its_window_where_the_file_does_not_say(tmp_path):
    config = factory_of(edited("gemma2", tmp_path, {"gemma2.attention.sliding_window": None})).config
    assert (config.sliding_window, config.layer_types[0]) == (4096, "sliding_attention")


def test_keys_and_values_that_a_layer_takes_from_another_may_be_stored_all_the_same(tmp_path):
    unused = {"blk.3.attn_k.weight": numpy.ones((16, 16), numpy.float32)}
    assert factory_of(edited("gemma4", tmp_path, {}, unused)).open_model()


def test_older_files_get_the_rope_that_the_converter_did_not_write_then(tmp_path):
    rope = factory_of(edited("gemma3", tmp_path, {"gemma3.rope.freq_base_swa": None})).config.rope_parameters
    assert rope["sliding_attention"]["rope_theta"] == 10000
    rope = factory_of(edited("gpt-oss", tmp_path, {"gpt-oss.rope.scaling.yarn_truncate": None})).config.rope_parameters
    assert rope["truncate"] is False


@pytest.mark.parametrize("type_name", KEPT_TYPES)
def test_blocks_keep_the_values_that_the_package_dequantizes(tmp_path, type_name):
    blocks = gguf_models.random_blocks(type_name, 3, 700, 512)
    path = gguf_models.write(tmp_path / "a.gguf", {}, {"stack": blocks})
    weight = stored_tensor(GgufFile([path]).tensors["stack"]).quantized.read()
    assert weight.dequantize().equal(torch.from_numpy(gguf.dequantize(*blocks)))


def test_other_types_are_widened_with_a_warning(tmp_path, caplog):
    metadata, tensors = gguf_models.llama("Q8_0", ffn_up="Q2_K", ffn_down="IQ3_S")
    model = factory_of(gguf_models.write(tmp_path / "a.gguf", metadata, tensors)).open_model()
    assert "has weights in IQ3_S, Q2_K, for which there is no kernel" in caplog.text
    assert len(model.kinds) == 7
    for ours, theirs in ("up_proj", "ffn_up"), ("down_proj", "ffn_down"):
        expected = torch.from_numpy(gguf.dequantize(*tensors[f"blk.0.{theirs}.weight"])).half()
        assert model.read(f"model.layers.0.mlp.{ours}.weight").equal(expected)


def test_quantized_weights_are_rearranged_as_floats_are(tmp_path):
    blocks = gguf_models.random_blocks("Q4_K", 2, 6, 512)
    floats = gguf.dequantize(*blocks)
    tensors = GgufFile([gguf_models.write(tmp_path / "a.gguf", {}, {"blocks": blocks, "floats": floats})]).tensors
    heads = torch.arange(512).view(4, 128)[[2, 0, 3, 1]].flatten()

    def rearranged(name):
        entry = stored_tensor(tensors[name])
        joined = rearrange.concatenated([entry, rearrange.selected(entry, 0, torch.tensor([1, 0]))], dim=1)
        return rearrange.selected(rearrange.interleaved(joined, dim=1), 2, heads).transposed()

    weight = rearranged("blocks").quantized.read()
    assert weight.weight().equal(rearranged("floats").read())
    assert weight.group_size == 32


def test_a_quantized_file_is_served_verified_and_saved(quantized, tmp_path):
    with LLM(quantized, mode="graph", dtype="float32") as llm:
        result = answer(llm)
        assert llm.report.quantization == "gguf"
        assert set(llm._source.quant_types.values()) == {"q4_k", "q6_k"}
        artifact = llm.save(tmp_path / "artifact")
    prompt = tiny.tokenizer().apply_chat_template(CHAT["messages"], add_generation_prompt=True)
    assert result.prompt_token_ids == prompt["input_ids"]
    floats = gguf_models.write(tmp_path / "floats.gguf", *gguf_models.read(quantized))
    tiny.assert_follows(module_of(floats), result, 1e-3)
    assert sum(file.stat().st_size for file in artifact.glob("weights-*")) < 1.2 * quantized.stat().st_size
    with LLM(artifact, dtype="float32") as llm:
        assert answer(llm).outputs[0].logprobs == result.outputs[0].logprobs


@pytest.mark.heavy
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("experts", [0, 4])
@pytest.mark.parametrize("type_name", ["Q4_K", "Q5_0", "MXFP4"])
def test_ranks_and_experts_agree_with_the_floats(tmp_path, type_name, experts, ranks):
    path = gguf_models.write(tmp_path / "a.gguf", *gguf_models.llama(type_name, experts, **Q4_K_M))
    with LLM(path, mode="graph", dtype="float32", tensor_parallel_size=ranks) as llm:
        result = answer(llm)
    tiny.assert_follows(module_of(gguf_models.write(tmp_path / "b.gguf", *gguf_models.read(path))), result, 1e-3)


def test_a_file_in_floats_can_be_quantized_and_cut_short(tmp_path, quantized):
    with pytest.raises(OptionError, match=r"already quantized \(gguf\)"):
        LLM(quantized, quantize="int8")
    factory = factory_of(FOLDER / "gemma3.gguf", model_kwargs={"num_hidden_layers": 2, "eos_token_id": 5})
    assert len(factory.open_model().module.model.layers) == 2
    assert factory.get_eos_token_ids() == [5]
    assert not factory.get_quant_config()
    assert factory.open_model().dtype == torch.bfloat16


def test_the_cache_and_the_snapshot_follow_every_part_of_a_split_file(tmp_path, monkeypatch):
    monkeypatch.setattr(packed_entry, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(snapshot_entry, "_EXTENSIBLE_MODULES", ())
    metadata, tensors = gguf_models.llama("Q8_0")
    gguf_models.write(tmp_path / "a.gguf", metadata, tensors, split_max_tensors=4)
    options = {"cache_dir": str(tmp_path / "cache"), "cache_max_gb": 1, "num_threads": 1}

    def start(**more):
        with LLM(tmp_path / "a-00002-of-00003.gguf", **options | more) as llm:
            assert llm.factory.model.endswith("a-00001-of-00003.gguf")
            origin = "snapshot" if "snapshot" in llm.report.seconds else llm.report.origin
            return origin, tiny.chosen_logprobs(answer(llm).outputs[0])

    _, first = start()
    assert start() == ("snapshot", first)
    assert start(max_batch_size=3) == ("cache", first)

    tensors["token_embd.weight"] = gguf_models.random_blocks("Q8_0", tiny.VOCAB, 256, seed=1)
    gguf_models.write(tmp_path / "b.gguf", metadata, tensors, split_max_tensors=4)
    (tmp_path / "b-00003-of-00003.gguf").replace(tmp_path / "a-00003-of-00003.gguf")
    origin, second = start()
    assert origin != "snapshot"
    assert second != first

    (tmp_path / "a-00003-of-00003.gguf").unlink()
    with pytest.raises(CheckpointError, match=r"a-00003-of-00003.gguf' is missing"):
        start()
    with pytest.raises(CheckpointError, match="one part of a split file"):
        LLM((tmp_path / "b-00001-of-00003.gguf").rename(tmp_path / "renamed.gguf"))


@pytest.mark.heavy
def test_a_start_from_a_snapshot_imports_no_torch(tmp_path):
    path = gguf_models.write(tmp_path / "a.gguf", *gguf_models.llama("Q8_0"))
    start = f"autodeploy.LLM({str(path)!r}, cache_dir={str(tmp_path)!r}, cache_max_gb=1).generate('a')"
    setup = "import autodeploy.loader.packed_entry as entry; entry.MIN_WEIGHTS = 0"
    succeeds(sys.executable, "-c", f"{setup}; import autodeploy; {start}")
    succeeds(sys.executable, "-c", f"import sys, autodeploy; {start}; assert 'torch' not in sys.modules")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    repo = tmp_path / "model"
    (repo / "Q4_K_M").mkdir(parents=True)
    content = gguf_models.read(FOLDER / "qwen2.gguf")
    gguf_models.write(repo / "Q4_K_M/tiny-Q4_K_M.gguf", *content, split_max_tensors=10)
    for name in ("tiny.q4_k", "tiny-BF16", "tiny-F16", "mmproj-F16", "tiny-Q8_0", "tiny-UD-Q8_0"):
        gguf_models.write(repo / f"{name}.gguf", *content)
    (repo / ".gitattributes").touch()
    with mock_hub(tmp_path, tmp_path / "cache", monkeypatch) as server:
        yield server


@pytest.mark.parametrize(
    ("quant", "files"),
    [
        ("Q4_K_M", [f"Q4_K_M/tiny-Q4_K_M-0000{index}-of-00002.gguf" for index in (1, 2)]),
        ("Q4_K", ["tiny.q4_k.gguf"]),
        ("f16", ["tiny-F16.gguf"]),
        ("UD-Q8_0", ["tiny-UD-Q8_0.gguf"]),
        ("tiny-Q8_0.gguf", ["tiny-Q8_0.gguf"]),
    ],
)
def test_only_the_named_quantization_is_downloaded_and_then_works_offline(hub, monkeypatch, quant, files):
    for is_offline in False, True:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        factory = factory_of(f"owner/model:{quant}")
        assert factory.open_model().module.config.model_type == "qwen2"
        assert factory.source_revision == COMMIT
        assert sorted(name for name in hub.downloads if name.endswith(".gguf")) == files


def test_a_file_that_another_program_has_cached_works_offline(hub, monkeypatch):
    factory_of("owner/model:F16").prefetch_checkpoint()
    path = hf_hub_download("owner/model", "tiny-BF16.gguf")
    Path(path).with_name(".gitattributes").unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert factory_of("owner/model:BF16").config.model_type == "qwen2"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/model", "holds GGUF files: .* as in 'owner/model:Q4_K_M/tiny-Q4_K_M-00001-of-00002.gguf'"),
        ("owner/model:Q8_0", "several files in Q8_0: tiny-Q8_0.gguf, tiny-UD-Q8_0.gguf"),
        ("owner/model:Q5_K_M", "no GGUF file in Q5_K_M. It has .*tiny-F16.gguf"),
        ("owner/typo:Q8_0", "Check the spelling"),
        ("owner/model/tiny-F16.gguf", "There is no file .* 'owner/repo:Q4_K_M'"),
    ],
)
def test_a_name_that_does_not_settle_the_file_is_explained(hub, name, message):
    with pytest.raises(CheckpointError, match=message):
        LLM(name)
    assert not [file for file in hub.downloads if file.endswith(".gguf")]


ONES = numpy.ones(4, numpy.float32)
REFUSED = {
    "has the architecture 'rwkv7'": ("llama", {"general.architecture": "rwkv7"}),
    "is the vision encoder": ("llama", {"general.architecture": "clip"}),
    "is a LoRA adapter": ("llama", {"general.type": "adapter"}),
    "lacks the key llama.block_count": ("llama", {"llama.block_count": None}),
    "sets qwen3.pooling_type to 3": ("qwen3", {"qwen3.pooling_type": 3}),
    "sets qwen3.attention.causal to False": ("qwen3", {"qwen3.attention.causal": False}),
    "sets llama.attention.sliding_window to 8": ("llama", {"llama.attention.sliding_window": 8}),
    "sets llama.attention.value_length to 4": ("llama", {"llama.attention.value_length": 4}),
    "sets gemma2.attention.head_count_kv to [1, 2]": ("gemma2", {"gemma2.attention.head_count_kv": [1, 2]}),
    "sets qwen3moe.expert_gating_func to 2": ("qwen3moe", {"qwen3moe.expert_gating_func": 2}),
    "sets llama.rope.dimension_count to 4": ("llama", {"llama.rope.dimension_count": 4}),
    "sets llama.rope.scaling.type to 'longrope'": ("llama", {"llama.rope.scaling.type": "longrope"}),
    "sets llama.rope.scaling.factor to 2.0": ("llama3", {"llama.rope.scaling.factor": 2.0}),
    "sets qwen2.rope.scaling.yarn_attn_factor to 0.9": ("qwen2", {"qwen2.rope.scaling.yarn_attn_factor": 0.9}),
    "sets granite.rope.scaling.finetuned to False": ("granite", {"granite.rope.scaling.finetuned": False}),
    "describes no model": ("llama", {"llama.attention.head_count": 0}),
    "has no rope_freqs.weight": ("gemma4", {}, {"rope_freqs.weight": None}),
    "has only one of LongRoPE's": ("phi3", {}, {"rope_factors_long.weight": None}),
    "has the tensor blk.0.ffn_up.scale": ("llama", {}, {"blk.0.ffn_up.scale": ONES}),
    "has blk.0.attn_q.bias in the shape [4]": ("llama", {}, {"blk.0.attn_q.bias": ONES}),
    "lacks 1 of the weights": ("llama", {}, {"blk.0.ffn_up.weight": None}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_no_config_can_say_is_refused_by_name(tmp_path, message):
    name, *changes = REFUSED[message]
    with pytest.raises(CheckpointError, match=re.escape(message)):
        factory_of(edited(name, tmp_path, *changes)).open_model()


def test_a_damaged_file_is_named(quantized, tmp_path):
    content = quantized.read_bytes()
    path = tmp_path / "cut.gguf"
    for damaged in b"", b"<!DOCTYPE html>", content[:30], content[:2000], content[:-100]:
        path.write_bytes(damaged)
        with pytest.raises(CheckpointError, match=r"cut.gguf' is damaged"):
            LLM(path)

    type_offset = content.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 2 * 8
    path.write_bytes(content[:type_offset] + bytes([139]) + content[type_offset + 1 :])
    with pytest.raises(CheckpointError, match="a type that the package gguf does not know"):
        LLM(path)


@pytest.mark.parametrize(("type_name", "byte"), [("Q8_0", 1), ("Q4_K", 3), ("MXFP4", 0)])
def test_a_scale_that_is_no_number_is_named(tmp_path, type_name, byte):
    blocks = gguf_models.random_blocks(type_name, 2, 256)
    blocks[0][1, byte] = 255
    tensor = GgufFile([gguf_models.write(tmp_path / "a.gguf", {}, {"matrix": blocks})]).tensors["matrix"]
    with pytest.raises(CheckpointError, match="a scale of matrix is not a finite number"):
        stored_tensor(tensor).read()


def test_the_store_of_openllm_refuses_a_file(quantized):
    with pytest.raises(CheckpointError, match="store holds folders"):
        Store(LlmArgs(model=quantized), None)


def test_a_file_is_known_by_its_content_too(quantized, tmp_path):
    blob = tmp_path / "sha256-0123"
    blob.symlink_to(quantized)
    assert factory_of(blob).config.hidden_size == 256
