"""Writes the checkpoints in tests/data/quantized, each with its format's own library, which the tests then do not need.

usage: make_quantized.py [NAME ...]

Beside each goes expected.json: the library's version, and a digest of each weight as that library dequantizes it from
the saved file, in float32. It needs gptqmodel, autoawq, llmcompressor and nvidia-modelopt. "ct-actorder" needs
compressed-tensors 0.13 instead, since later releases dropped that layout. On a machine with two cores, set
GPTQMODEL_CPU_WORKERS=2.
"""

import copy
import hashlib
import json
import re
import shutil
import sys
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from tests.support import tiny
from tests.support.paths import DATA

FOLDER = DATA / "quantized"
VOCAB = 32
SIZES = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "max_position_embeddings": 64}
SIZES |= {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
DENSE = SIZES | {"num_key_value_heads": 2, "intermediate_size": 128}
EXPERTS = DENSE | {"intermediate_size": 64, "num_local_experts": 2, "num_experts_per_tok": 2}
MODELS = {"llama": DENSE, "qwen2": DENSE, "gpt2": SIZES | {"n_inner": 64}, "mixtral": EXPERTS}
MODELS["llama4_text"] = EXPERTS | {"head_dim": 16, "intermediate_size": 32, "num_experts_per_tok": 1}
MODELS["gpt_oss"] = EXPERTS | {"head_dim": 16, "intermediate_size": 32, "rope_parameters": {"rope_type": "default"}}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def digest(matrix):
    return hashlib.sha256((matrix.float().contiguous() + 0.0).numpy().tobytes()).hexdigest()[:16]  # -0 + 0 is 0.


def dequantized(folder):
    """transformers' own module in float32, with the weights that the digests vouch for."""
    from autodeploy import LlmArgs

    module = LlmArgs(model=folder).create_factory().load_model(torch.float32, torch.device("cpu"))
    del module.config.quantization_config
    return module


def samples():
    return torch.randint(2, VOCAB, (16, 48), generator=torch.Generator().manual_seed(0))


def save_floats(folder, family):
    if family == "llava":
        text = DENSE | {"model_type": "llama", "hidden_size": 32, "intermediate_size": 32, "vocab_size": 270}
        text["max_position_embeddings"] = 128
        config = transformers.LlavaConfig(
            text_config=text, vision_config=TOWER | {"image_size": 48, "patch_size": 8}, image_token_index=259
        )
        torch.manual_seed(0)
        model = transformers.LlavaForConditionalGeneration(config)
        for parameter in model.parameters():
            parameter.data = torch.randn_like(parameter) * (0.12 if parameter.ndim > 1 else 0.7)
    else:
        model = tiny.model(family, **MODELS[family])
    for name, weight in model.named_parameters():
        if name.endswith("v_proj.weight"):  # A row with no negative value has the lowest zero point.
            weight.data[3] = weight.data[3].abs()
    model.half().save_pretrained(folder)
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(1)
    tokenizer.save_pretrained(folder)


def layers_of(folder, mark):
    tensors = load_file(folder / "model.safetensors")
    for layer in [key.removesuffix(mark) for key in tensors if key.endswith(f".{mark}")]:
        yield layer[:-1], {key.removeprefix(layer): x for key, x in tensors.items() if key.startswith(layer)}


def gptq(source, folder, **options):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(**{"group_size": 32, "desc_act": False} | options, device="cpu", offload_to_disk=False)
    model = GPTQModel.load(str(source), config)
    model.quantize([{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in samples()])
    model.save(str(folder))
    loaded, weights = GPTQModel.load(str(folder), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16).model, {}
    for name, module in loaded.named_modules():
        if hasattr(module, "qweight"):
            module.scales = module.scales.float()
            weights[name] = module.dequantize_weight().T
    return "gptqmodel", weights


def awq(source, folder):
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    model = AutoAWQForCausalLM.from_pretrained(str(source), device_map="cpu")
    config = {
        "w_bit": 4,
        "q_group_size": 32,
        "zero_point": True,
        "version": "GEMM",
        "modules_to_not_convert": ["k_proj"],
    }
    model.quantize(tiny.tokenizer(), config, calib_data=samples().tolist(), max_calib_seq_len=48, apply_clip=False)
    model.save_quantized(str(folder))
    layers = layers_of(folder, "qweight")
    return "autoawq", {k: dequantize_gemm(x["qweight"], x["qzeros"], x["scales"].float(), 4, 32).T for k, x in layers}


def decompressed(folder):
    from compressed_tensors import BaseCompressor, QuantizationConfig

    config = QuantizationConfig(**json.loads((folder / "config.json").read_text())["quantization_config"])
    weights, schemes = {}, list(config.config_groups.values())
    for name, tensors in layers_of(folder, "weight_scale"):
        scheme = next((x for x in schemes if re.match(x.targets[0].removeprefix("re:"), name)), schemes[0])
        tensors["weight_scale"] = tensors["weight_scale"].float()
        compressor = BaseCompressor.get_value_from_registry(scheme.format or config.format)
        if hasattr(compressor, "decompress_weight"):  # Release 0.13
            weights[name] = compressor().decompress_weight(tensors, scheme.weights)
        else:
            weights[name] = compressor.decompress(tensors, scheme)["weight"]
    return weights


def compressed(source, folder, calibrated=False, **recipe):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    is_llava = "llava" in (source / "config.json").read_text()
    auto = transformers.AutoModelForImageTextToText if is_llava else transformers.AutoModelForCausalLM
    model, data = auto.from_pretrained(source), {}
    if calibrated:
        rows = {"input_ids": samples().tolist(), "attention_mask": torch.ones_like(samples()).tolist()}
        data = {"dataset": Dataset.from_dict(rows), "num_calibration_samples": 16, "pipeline": "basic"}
    modifier = QuantizationModifier(**{"ignore": ["lm_head"]} | recipe)
    oneshot(model=model, processor=transformers.AutoTokenizer.from_pretrained(source), recipe=modifier, **data)
    model.save_pretrained(folder, save_compressed=True)
    return "llmcompressor compressed-tensors", decompressed(folder)


def compressed_with_g_idx(source, folder):
    """The order and the scales are ours. The library rounds, packs and describes."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, QuantizationStatus, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    scheme = group(4, "group", group_size=32, symmetric=False, actorder="group")
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    for module in model.modules():
        if hasattr(module, "weight_g_idx"):
            order = torch.randperm(module.in_features, generator=torch.Generator().manual_seed(0))
            groups = module.weight[:, order].unflatten(1, (-1, 32))
            scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), module.quantization_scheme.weights)
            module.weight_scale.data, module.weight_zero_point.data = scales, zeros
            module.weight_g_idx.data, module.quantization_status = (
                order.argsort().int() // 32,
                QuantizationStatus.FROZEN,
            )
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return "compressed-tensors", decompressed(folder)


def fp8(source, folder):
    """Its quantizer wants a GPU, so its two conversions are called here."""
    from types import SimpleNamespace

    from safetensors.torch import save_file
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config, tensors = transformers.AutoConfig.from_pretrained(source), load_file(source / "model.safetensors")
    config.quantization_config = transformers.FineGrainedFP8Config(weight_block_size=(16, 32))
    for key in [key for key in tensors if ".experts." in key or "_proj" in key]:
        tensors |= Fp8Quantize(SimpleNamespace(quantization_config=config.quantization_config)).convert(
            {key: [tensors[key]]}
        )
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    undo = Fp8Dequantize(None)._dequantize_one
    return "transformers", {
        k: undo(x["weight"], x["weight_scale_inv"]) for k, x in layers_of(folder, "weight_scale_inv")
    }


def packed_mxfp4(weight):
    """The bytes and the scales of [..., outputs, inputs], from ModelOpt. That of transformers wants a GPU."""
    from modelopt.torch.quantization.qtensor import MXFP4QTensor

    packed, scales = MXFP4QTensor.quantize(weight.float().contiguous(), 32)
    return packed._quantized_data, scales.view(*weight.shape[:-1], -1)


def save_with(source, folder, tensors, quantization_config):
    from safetensors.torch import save_file

    config = transformers.AutoConfig.from_pretrained(source)
    config.quantization_config = quantization_config
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")


def mxfp4(source, folder):
    """The layout in which gpt-oss is published."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, weights = load_file(source / "model.safetensors"), {}
    for key in [key for key in tensors if re.search(r"experts\.\w+_proj$", key)]:
        packed, scales = packed_mxfp4(tensors.pop(key).mT)
        tensors |= {f"{key}_blocks": packed.unflatten(-1, (-1, 16)), f"{key}_scales": scales}
        weights[key] = convert_moe_packed_tensors(tensors[f"{key}_blocks"], scales, dtype=torch.float32).mT
    save_with(source, folder, tensors, {"quant_method": "mxfp4"})
    return "nvidia-modelopt transformers", weights


def fp8_variant(source, folder, stacked):
    """Stacked experts; or else, as in DeepSeek V4, scales of one byte that are named `scale`, and experts in FP4."""
    from types import SimpleNamespace

    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=(16, 32), scale_fmt="float" if stacked else "ue8m0")
    quantize = Fp8Quantize(SimpleNamespace(quantization_config=config))
    tensors, weights = load_file(source / "model.safetensors"), {}
    if stacked:
        tensors = transformers.AutoModelForCausalLM.from_pretrained(source).state_dict()
    for key in [key for key in tensors if ".experts." in key or "_proj" in key]:
        codes, scales = quantize.convert({key: [tensors[key]]}).values()
        layer = key.removesuffix(".weight")
        scale_key = f"{key}_scale_inv" if stacked else f"{layer}.scale"
        if ".experts." in key and not stacked:
            codes, scales = packed_mxfp4(tensors[key])
            codes, scales = codes.view(torch.int8), scales.view(torch.float8_e8m0fnu)
        tensors |= {key: codes, scale_key: scales}
        weights[layer] = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    save_with(source, folder, tensors, config)
    return "transformers" if stacked else "nvidia-modelopt transformers", weights


def modelopt(source, folder, recipe, **recipes_by_layer):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    config = copy.deepcopy(getattr(mtq, f"{recipe}_CFG"))
    for layer, other in recipes_by_layer.items():
        for entry in getattr(mtq, f"{other}_CFG")["quant_cfg"]:
            if entry["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
                config["quant_cfg"].append(entry | {"quantizer_name": f"*{layer}{entry['quantizer_name']}"})
    mtq.quantize(model, config, lambda model: model(samples()))
    export_hf_checkpoint(model, export_dir=folder)

    tensors, floats = load_file(folder / "model.safetensors"), load_file(source / "model.safetensors")
    weights = {}
    for key in [key for key in tensors if key.endswith("weight_scale")]:
        layer = key.removesuffix("weight_scale")[:-1]
        name = layer if layer in tensors else f"{layer}.weight"
        codes, scales, original = tensors[name], tensors[key], floats[name].float()
        if codes.ndim == 3:  # A stack is [experts, inputs, outputs].
            codes, scales, original = codes.mT.contiguous(), scales.mT if scales.ndim else scales, original.mT
        weights[layer] = modelopt_dequantized(codes, scales, tensors.get(f"{key}_2"), original.shape)
        assert (weights[layer] - original).norm() < 0.15 * original.norm()
    return "nvidia-modelopt", weights


def modelopt_dequantized(codes, scales, global_scale, shape):
    from modelopt.torch.quantization import qtensor

    if global_scale is not None:
        weight = qtensor.NVFP4QTensor(shape, torch.float32, codes)
        return weight.dequantize(scale=scales, double_scale=global_scale, block_sizes={-1: 16})
    if codes.dtype == torch.uint8:
        return qtensor.MXFP4QTensor(shape, torch.float32, codes).dequantize(scale=scales, block_sizes={-1: 32})
    weight = qtensor.FP8QTensor(shape, torch.float32, codes)
    if scales.ndim == 4:
        return weight.dequantize(scale=scales[:, 0, :, 0], block_sizes={-1: 128, -2: 128})
    return weight.dequantize(scale=scales[:, None] if scales.ndim else scales)


def group(bits, strategy, targets="Linear", activations=None, **more):
    weights = {"num_bits": bits, "strategy": strategy} | more
    return {"targets": [targets], "weights": weights, "input_activations": activations}


def groups(*each, **recipe):
    return partial(compressed, config_groups={f"group_{n}": x for n, x in enumerate(each)}, **recipe)


FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
BY_TOKEN = FP8 | {"strategy": "token", "dynamic": True}
CHECKPOINTS = {
    "gptq-4": ("qwen2", partial(gptq, bits=4)),
    "gptq-4-desc-act-asymmetric": ("llama", partial(gptq, bits=4, sym=False, desc_act=True)),
    "gptq-8-rows-asymmetric": ("llama", partial(gptq, bits=8, sym=False, group_size=-1, act_group_aware=False)),
    "gptq-v2-mixed": (
        "llama",
        partial(gptq, bits=4, sym=False, format="gptq_v2", dynamic={r".*\.up_proj": {"bits": 8, "group_size": 64}}),
    ),
    "gptq-gpt2": ("gpt2", partial(gptq, bits=4)),
    "gptq-experts": ("mixtral", partial(gptq, bits=4)),
    "gptq-experts-desc-act": ("mixtral", partial(gptq, bits=4, desc_act=True)),
    "awq": ("llama", awq),
    "ct-packed-mixed": (
        "llama",
        groups(
            group(4, "group", "re:.*mlp.*_proj", group_size=32, symmetric=False),
            group(8, "channel", "re:.*attn.*_proj"),
            group(4, "group", "re:.*embed_tokens", group_size=16),
            ignore=["lm_head", "re:.*k_proj"],
        ),
    ),
    "ct-actorder": ("llama", compressed_with_g_idx),
    "ct-int8": ("llama", partial(compressed, scheme="W8A8", targets="Linear")),
    "ct-fp8-tensor": (
        "llama",
        partial(compressed, calibrated=True, scheme="FP8", targets="Linear"),
    ),
    "ct-fp8-block": ("llama", groups(group(8, "block", activations=BY_TOKEN, type="float", block_structure=[48, 48]))),
    "ct-experts": ("mixtral", groups(group(4, "group", group_size=32), ignore=["lm_head", "re:.*gate$"])),
    "ct-transposed-experts": ("llama4_text", groups(group(4, "channel"), ignore=["lm_head", "re:.*router"])),
    "ct-llava": ("llava", partial(compressed, scheme="FP8_DYNAMIC", targets="Linear")),
    "fp8-experts": ("mixtral", fp8),
    "fp8-stacked": ("mixtral", partial(fp8_variant, stacked=True)),
    "fp8-scale-fp4-experts": ("mixtral", partial(fp8_variant, stacked=False)),
    "mxfp4-stacked": ("gpt_oss", mxfp4),
    "modelopt-fp8-stacked": ("llama4_text", partial(modelopt, recipe="FP8_DEFAULT")),
    "modelopt-nvfp4": ("mixtral", partial(modelopt, recipe="NVFP4_DEFAULT")),
    "modelopt-nvfp4-stacked": ("gpt_oss", partial(modelopt, recipe="NVFP4_DEFAULT")),
    "modelopt-mixed": (
        "llama",
        partial(
            modelopt,
            recipe="NVFP4_DEFAULT",
            self_attn="FP8_PER_CHANNEL_PER_TOKEN",
            o_proj="MXFP4_DEFAULT",
            down_proj="FP8_2D_BLOCKWISE_WEIGHT_ONLY",
        ),
    ),
}


def make(name):
    family, quantize = CHECKPOINTS[name]
    with tempfile.TemporaryDirectory() as scratch:
        source, saved = Path(scratch, "floats"), Path(scratch, "quantized")
        save_floats(source, family)
        libraries, weights = quantize(source, saved)
        (FOLDER / name).mkdir(parents=True, exist_ok=True)
        for file in ("config.json", "model.safetensors", "hf_quant_config.json"):
            if (saved / file).exists():
                shutil.copyfile(saved / file, FOLDER / name / file)
    expected = {
        "written_by": {x: version(x) for x in libraries.split()},
        "digests": {k: digest(x) for k, x in weights.items()},
    }
    (FOLDER / name / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    for name in sys.argv[1:] or CHECKPOINTS:
        make(name)
