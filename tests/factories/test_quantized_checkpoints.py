"""Pre-quantized checkpoints. make_quantized.py wrote them with each format's own library."""

import json
import logging
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.clip import modeling_clip

from autodeploy import LLM, CheckpointError, LlmArgs
from autodeploy.factories.formats import parse_quant_config
from autodeploy.factories.formats.layer import QuantizedLayer
from autodeploy.factories.tensor_index import StoredTensor
from tests.scripts.make_quantized import CHECKPOINTS, FOLDER, dequantized, digest
from tests.support import tiny, tiny_vision

PROMPTS = [[2, 3, 5, 7, 11, 13, 17, 19, 23], [9]]
UP = "model.layers.0.mlp.up_proj"
EXPERT = "model.layers.0.block_sparse_moe.experts.1.w1"
STACKS = ["model.layers.0.mlp.experts.gate_up_proj", "model.layers.0.mlp.experts.down_proj"]
KV_TENSORS = ("k_scale", "k_bias")
needs_flat_vision_encoder = pytest.mark.skipif(
    hasattr(modeling_clip, "CLIPVisionTransformer"), reason="ct-llava has names that this transformers does not read"
)


def open_model(folder):
    return LlmArgs(model=folder).create_factory().open_model()


def located(layer):
    """The weight that a layer of a checkpoint is in, and a function that takes it out."""
    if re.search(r"experts\.\w+_proj$", layer):
        return layer, lambda stack: stack
    expert = re.fullmatch(r"(.*experts)\.(\d)\.(\w+)", layer.replace("block_sparse_moe", "mlp"))
    if expert:
        prefix, index, projection = expert.groups()
        half = {"w1": 0, "gate_proj": 0, "w3": 1, "up_proj": 1}.get(projection)
        if half is None:
            return f"{prefix}.down_proj", lambda stack: stack[int(index)]
        return f"{prefix}.gate_up_proj", lambda stack: stack[int(index)].chunk(2)[half]
    layer = re.sub(r"^language_model\.model", "model.language_model", layer)
    layer = re.sub(r"^(vision_tower|multi_modal_projector)(\.vision_model)?", r"model.\1", layer)
    return f"{layer}.weight", lambda weight: weight


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=needs_flat_vision_encoder if name == "ct-llava" else ()) for name in CHECKPOINTS]
)
def test_weights_equal_those_that_the_formats_library_dequantizes(name, caplog):
    model = open_model(FOLDER / name)
    digests = json.loads((FOLDER / name / "expected.json").read_text())["digests"]
    as_floats = STACKS if name == "gptq-experts-desc-act" else []
    assert {*model.kinds, *as_floats} == {located(layer)[0] for layer in digests} > set()
    for layer, expected in digests.items():
        key, take = located(layer)
        weight = model.read(key)
        is_transposed = (
            name == "gptq-gpt2" or ".feed_forward.experts" in key or ("fp4-stacked" in name and key in STACKS)
        )
        assert digest(take(weight.mT if is_transposed else weight)) == expected, layer
        assert model.read(key, (0, 1, 2)).equal(weight[1:2])
        if key not in as_floats:
            quantized = model.read_coded(key)
            assert quantized.kind == model.kinds[key]
            assert quantized.weight().equal(weight)
    assert "does not use" not in caplog.text
    assert ("held as floats" in caplog.text) == bool(as_floats)


def test_the_checkpoints_have_what_they_are_there_for():
    def quantized(name, layer=UP):
        return open_model(FOLDER / name).read_coded(f"{layer}.weight")

    assert (quantized("gptq-4").zeros, quantized("gptq-4").group_size) == (None, 32)
    assert quantized("gptq-4-desc-act-asymmetric").group_size is quantized("ct-actorder").group_size is None
    assert quantized("gptq-4-desc-act-asymmetric", "model.layers.0.self_attn.v_proj").zeros.min() == -8  # It borrows.
    assert quantized("gptq-8-rows-asymmetric", "model.layers.0.mlp.down_proj").group_size == 128
    assert quantized("ct-fp8-block").groups.bincount().tolist() == [48, 16]
    for name in ("gptq-v2-mixed", "ct-packed-mixed"):
        assert set(open_model(FOLDER / name).kinds.values()) == {"int4", "int8"}


def edited(tmp_path, name, config=None, tensors=None):
    """A copy, with fields of its quantization_config replaced, and a function applied to its tensors."""
    folder = shutil.copytree(FOLDER / name, tmp_path / name)
    whole = json.loads((folder / "config.json").read_text())
    for path, value in (config or {}).items():
        *parents, last = path.split(".")
        fields = whole["quantization_config"]
        for parent in parents:
            fields = fields[parent]
        fields[last] = value
    (folder / "config.json").write_text(json.dumps(whole))
    weights = load_file(FOLDER / name / "model.safetensors")
    for key, change in (tensors or {}).items():
        weights[key] = change(weights.get(key))
    save_file({key: x.contiguous() for key, x in weights.items() if x is not None}, folder / "model.safetensors")
    return folder


def read_all(folder):
    model = open_model(folder)
    return {name: model.read(name) for name in model.module.state_dict()}


WEIGHTS = "config_groups.group_0.weights"
BAD_CONFIGS = {
    r"quantized \(bitsandbytes\), which is not": ("awq", {"quant_method": "bitsandbytes"}),
    r"\(gptq\).*bits is 3": ("gptq-4", {"bits": 3}),
    r"checkpoint_format is 'marlin'": ("gptq-4", {"checkpoint_format": "marlin"}),
    r"is_marlin_format is True": ("gptq-4", {"is_marlin_format": True}),
    r"pack_dtype is 'int16'": ("gptq-4", {"pack_dtype": "int16"}),
    r"rotation is 'hadamard'": ("gptq-4", {"rotation": "hadamard"}),
    r"dynamic.*bits is 2": ("gptq-4", {"dynamic": {"up_proj": {"bits": 2}}}),
    r"group_size is 0": ("gptq-4", {"group_size": 0}),
    r"do not fit.*qweight \[16, 64\]": ("gptq-4", {"bits": 8}),
    r"do not fit.*scales \[4, 64\]": ("gptq-4", {"group_size": 64}),
    r"version is 'gemv'": ("awq", {"version": "GEMV"}),
    r"backend is 'llm-awq'": ("awq", {"backend": "llm-awq"}),
    r"do not fit.*qweight \[128, 8\]": ("awq", {"quant_method": "gptq"}),
    r"format is 'nvfp4-pack-quantized'": ("ct-int8", {"format": "nvfp4-pack-quantized"}),
    r"sparsity_config.format is 'sparse-24-bitmask'": ("ct-int8", {"sparsity_config": {"format": "sparse-24-bitmask"}}),
    r"transform_config is": ("ct-int8", {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}),
    r"num_bits is 2": ("ct-experts", {f"{WEIGHTS}.num_bits": 2}),
    r"strategy is 'tensor_group'": ("ct-experts", {f"{WEIGHTS}.strategy": "tensor_group"}),
    r"floats must be": ("ct-experts", {f"{WEIGHTS}.type": "float"}),
    r"no weight_zero_point": ("ct-experts", {f"{WEIGHTS}.symmetric": False}),
    r"no weight_g_idx": ("ct-experts", {f"{WEIGHTS}.actorder": "group"}),
    r"beyond the 4 bits": ("ct-int8", {f"{WEIGHTS}.num_bits": 4}),
    r"do not fit.*weight_scale_inv": ("fp8-experts", {"weight_block_size": [32, 16]}),
    r"do not fit.*weight_scale_inv \[4, 2\]": ("fp8-experts", {"weight_block_size": None}),
    r"\(modelopt\).*quant_algo is 'NVFP4_AWQ'": ("modelopt-nvfp4", {"quant_algo": "NVFP4_AWQ"}),
    r"up.quant_algo is 'W4A8_AWQ'": ("modelopt-mixed", {"quantized_layers.up": {"quant_algo": "W4A8_AWQ"}}),
}
BAD_TENSORS = {
    r"up_proj in .* no qzeros": ("gptq-4", f"{UP}.qzeros", lambda x: None),
    r"up_proj in .* no g_idx": ("gptq-4-desc-act-asymmetric", f"{UP}.g_idx", lambda x: None),
    r"g_idx names a group outside": ("gptq-4", f"{UP}.g_idx", lambda x: x + 1),
    r"a scale is not a finite": ("awq", f"{UP}.scales", lambda x: x / 0),
    r"qweight in a type other": ("awq", f"{UP}.qweight", lambda x: x.float()),
    r"has weight, which is not": ("awq", f"{UP}.weight", lambda x: torch.zeros(128, 64)),
    r"up_proj\.bias in .* is not zero": ("awq", f"{UP}.bias", lambda x: torch.ones(128)),
    r"activation function that AWQ has scaled": ("awq", "model.layers.0.mlp.act.scales", lambda x: torch.ones(128)),
    r"up_proj in .* has weight in a type other": ("ct-int8", f"{UP}.weight", lambda x: x.half()),
    r"up_proj\.weight in .* is quantized in a way": ("ct-fp8-block", f"{UP}.weight_scale", lambda x: None),
    r"w1\.weight is quantized in a way": ("fp8-experts", f"{EXPERT}.weight_scale_inv", lambda x: None),
    r"FP8 with zero points": ("ct-fp8-tensor", f"{UP}.weight_zero_point", lambda x: torch.ones(1)),
    r"has weight_global_scale": ("ct-int8", f"{UP}.weight_global_scale", lambda x: torch.ones(1)),
    r"do not fit.*weight_shape": ("ct-actorder", f"{UP}.weight_shape", lambda x: x * 2),
    r"has pre_quant_scale": ("modelopt-mixed", f"{UP}.pre_quant_scale", lambda x: torch.ones(64)),
    r"but no weight_scale_2": ("modelopt-mixed", f"{UP}.weight_scale_2", lambda x: None),
    r"up_proj in .* a scale is not a finite": ("modelopt-mixed", f"{UP}.weight_scale_2", lambda x: x / 0),
    r"do not fit.*weight_scale \[128, 2\]": ("modelopt-mixed", f"{UP}.weight_scale", lambda x: x[:, :2]),
    r"down_proj in .* a scale is not a finite": ("mxfp4-stacked", f"{STACKS[1]}_scales", lambda x: x | 255),
    r"down_proj in .* do not fit": ("mxfp4-stacked", f"{STACKS[1]}_scales", lambda x: x[:1]),
    r"lacks 1 of the weights": ("mxfp4-stacked", f"{STACKS[1]}_scales", lambda x: None),
    r"down_proj in .* is quantized in a way": ("fp8-stacked", f"{STACKS[1]}_scale_inv", lambda x: None),
}


@pytest.mark.parametrize("reason", [*BAD_CONFIGS, *BAD_TENSORS])
def test_what_is_not_supported_or_does_not_fit_is_rejected_by_name(tmp_path, reason):
    if reason in BAD_CONFIGS:
        folder = edited(tmp_path, *BAD_CONFIGS[reason])
    else:
        name, key, change = BAD_TENSORS[reason]
        folder = edited(tmp_path, name, tensors={key: change})
    with pytest.raises(CheckpointError, match=reason) as caught:
        read_all(folder)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("name", ["gptq-4", "ct-fp8-block"])
def test_the_index_decides_between_copies_of_quantized_tensors(tmp_path, name):
    folder = edited(tmp_path, name)
    weights = load_file(FOLDER / name / "model.safetensors")
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    strays = {key: torch.zeros_like(tensor) for key, tensor in weights.items()}
    save_file(strays | {"unused": torch.zeros(3)}, folder / "b.safetensors")
    weight_map = dict.fromkeys(weights, "a.safetensors") | {"unused": "b.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    torch.testing.assert_close(read_all(folder), read_all(FOLDER / name), rtol=0, atol=0)


def test_a_config_that_does_not_say_it_is_quantized(tmp_path):
    path = edited(tmp_path, "awq") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": None}))
    with pytest.raises(CheckpointError, match="has no quantization_config"):
        open_model(path.parent)


@pytest.mark.parametrize(
    ("name", "config", "tensors"),
    [
        ("gptq-4", {}, {f"{UP}.g_idx": lambda x: None, f"{UP}.bias": lambda x: torch.zeros(128)}),
        ("ct-int8", {"ignore": ["gate_up_proj"], "sparsity_config": {"format": "dense"}, "transform_config": {}}, {}),
        ("ct-int8", {}, {f"{UP}.weight_zero_point": lambda x: torch.zeros(128, 1, dtype=torch.int8)}),
        ("ct-fp8-tensor", {"quant_method": "fp8"}, {f"{UP}.weight_scale": lambda x: x.reshape(())}),
        ("fp8-stacked", {}, {STACKS[0]: lambda x: x.mT, f"{STACKS[0]}_scale_inv": lambda x: x.mT}),
        ("fp8-scale-fp4-experts", {}, {"model.layers.0.self_attn.q_proj.scale": lambda x: x.view(torch.uint8)}),
        ("modelopt-nvfp4", {}, {f"model.layers.0.self_attn.k_proj.{x}": lambda x: torch.ones(1) for x in KV_TENSORS}),
    ],
)
def test_the_habits_of_other_writers_change_nothing(tmp_path, caplog, name, config, tensors):
    torch.testing.assert_close(
        read_all(edited(tmp_path, name, config, tensors)), read_all(FOLDER / name), atol=0, rtol=0
    )
    assert "does not use" not in caplog.text


@pytest.mark.parametrize(
    ("stated", "has_file"),
    [
        (None, True),
        ({"quant_method": "modelopt"}, True),
        ({"quant_method": "modelopt_fp4", "quant_algo": "nvfp4"}, False),
        ({"quant_algo": "NVFP4", "kv_cache_scheme": "FP8"}, False),
        ({"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}, False),
    ],
)
def test_the_settings_of_modelopt_are_found_wherever_its_releases_put_them(tmp_path, stated, has_file):
    path = edited(tmp_path, "modelopt-nvfp4") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": stated}))
    if not has_file:
        path.with_name("hf_quant_config.json").unlink()
    assert LlmArgs(model=path.parent).create_factory().get_quant_config()["quant_method"] == "modelopt"
    assert set(open_model(path.parent).kinds.values()) == {"nvfp4"}


def test_floats_of_which_modelopt_has_quantized_only_the_cache_are_floats(editable_checkpoint):
    settings = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (editable_checkpoint / "hf_quant_config.json").write_text(json.dumps(settings))
    assert not open_model(editable_checkpoint).kinds


@pytest.mark.parametrize(("grid", "block"), [((2, 3), (128, 128)), ((1, 1), (200, 300)), ((2, 1), (100, 300))])
def test_without_a_block_size_the_scales_tell_it(grid, block):
    codes = torch.ones(200, 300).to(torch.float8_e4m3fn)
    scales = torch.arange(1.0, grid[0] * grid[1] + 1).view(grid)
    tensors = {"weight": codes, "weight_scale_inv": scales}
    layer = QuantizedLayer("", "", {name: StoredTensor(x.clone, x.shape, x.dtype) for name, x in tensors.items()})
    weight = parse_quant_config({"quant_method": "fp8"}, "").weight(layer).read()
    assert weight.equal(torch.kron(scales, torch.ones(block))[:200, :300])


def test_schemes_for_activations_and_the_cache_get_one_line(tmp_path, caplog):
    scales = {"model.layers.0.self_attn.k_scale": lambda x: torch.ones(1)}
    folder = edited(tmp_path, "ct-fp8-tensor", {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}, scales)
    factory = LlmArgs(model=folder).create_factory()
    factory.open_model()
    factory.open_model()
    (line,) = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert "scheme for activations and the KV cache is not applied" in line


def heavy(*values):
    return pytest.param(*values, marks=pytest.mark.heavy)


def assert_follows(name, tolerance=1e-3, dtype="float32", **options):
    with LLM(FOLDER / name, skip_tokenizer_init=True, dtype=dtype, mode="graph", **options) as llm:
        results = tiny.generate(llm, PROMPTS, max_tokens=4, logprobs=5)
    for result in results:
        tiny.assert_follows(dequantized(FOLDER / name), result, tolerance, same_tokens=tolerance <= 1e-3)
    return llm.report


def bytes_in_floats(name):
    return sum(weight.nbytes for weight in dequantized(FOLDER / name).parameters())


OFTEN = ("gptq-4-desc-act-asymmetric", "gptq-gpt2", "ct-packed-mixed", "fp8-experts", "mxfp4-stacked")
TEXT = [name if name in OFTEN else heavy(name) for name in CHECKPOINTS if name != "ct-llava"]


@pytest.mark.parametrize("name", TEXT)
def test_logprobs_are_those_of_transformers_on_the_dequantized_weights_which_stay_compact(name):
    report = assert_follows(name)
    assert report.memory["weights"] < bytes_in_floats(name) / 2 or name == "gptq-experts-desc-act"


@pytest.mark.parametrize("name", ["awq", *map(heavy, ["gptq-8-rows-asymmetric", "ct-actorder"])])
def test_integer_matmuls_stay_near_them(name):
    """They round their inputs to 8 bits, which is as many as bfloat16 has."""
    assert_follows(name, 16 * torch.finfo(torch.bfloat16).eps, dtype="auto")


@pytest.mark.parametrize("name", ["ct-experts", heavy("gptq-gpt2")])
def test_in_plain_pytorch(name):
    assert assert_follows(name, compile_backend="torch-simple").kernels == "pytorch"


@pytest.mark.parametrize(
    "name",
    [
        "gptq-4-desc-act-asymmetric",
        *map(heavy, ["gptq-gpt2", "ct-experts", "ct-fp8-block", "modelopt-nvfp4", "mxfp4-stacked"]),
    ],
)
def test_two_ranks(name):
    report = assert_follows(name, world_size=2)
    assert max(rank.weight_bytes for rank in report.ranks) < bytes_in_floats(name) / 3


@needs_flat_vision_encoder
def test_a_vision_language_model_takes_images(tmp_path):
    quantized, floats = (tiny_vision.save(tmp_path / name, "llava") for name in ("quantized", "floats"))
    shutil.copytree(FOLDER / "ct-llava", quantized, dirs_exist_ok=True)
    dequantized(quantized).save_pretrained(floats)
    prompt = tiny_vision.chat(tiny_vision.make_image(0), "What?")
    with LLM(quantized, dtype="float32", mode="graph") as llm:
        tiny_vision.Reference(floats).assert_same(prompt, tiny.generate(llm, prompt, max_tokens=4, logprobs=5))
